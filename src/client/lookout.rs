//! The collections that the fallback follows.

use super::{Scope, lease, pods::chart_release, watch::Collection};
use crate::{
    controller::Lookout,
    leadership::{FIRST_RELEASE, VERSION_LABEL, lease_name},
    sync::pod::MANAGED_BY,
};

pub fn collection(lookout: Lookout, namespace: &str, vcluster: &str) -> Collection {
    let (release, lease) = (chart_release(vcluster), lease_name(vcluster));
    let scope = &Scope::Namespace(namespace.to_owned());
    match lookout {
        Lookout::Lease => Collection::named("leases", lease::collection(namespace), &lease),
        // A Lease, because no tenant can make one on the host, and vcluster's quota does not count them.
        Lookout::Release => {
            Collection::of("apis/coordination.k8s.io/v1", "leases", scope, Some(format!("release={release}")))
        }
        Lookout::Pods => {
            scope.pods(Some(format!("release in ({vcluster},{release}),{MANAGED_BY}!={vcluster}")))
        }
        Lookout::FirstRelease => Collection::of(
            "apis/apps/v1",
            "deployments",
            scope,
            Some(format!("release={release},{VERSION_LABEL}={FIRST_RELEASE}")),
        ),
    }
}
