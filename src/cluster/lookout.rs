//! The collections that the fallback follows.

use super::{Scope, lease, pods::chart_release, watch::Collection};
use crate::{
    permission::{FIRST_RELEASE, VERSION_LABEL, lease_name},
    pod::MANAGED_BY,
    replica::Lookout,
};

pub fn collection(lookout: Lookout, namespace: &str, vcluster: &str) -> Collection {
    let (release, lease) = (chart_release(vcluster), lease_name(vcluster));
    match lookout {
        Lookout::Lease => Collection::named("leases", lease::collection(namespace), &lease),
        // A Lease, because no tenant can make one on the host, and vcluster's quota does not count them.
        Lookout::Release => Collection {
            resource: "leases",
            path: lease::collection(namespace),
            selector: Some(("labelSelector", format!("release={release}"))),
        },
        Lookout::Pods => Scope::Namespace(namespace.to_owned())
            .pods(Some(format!("release in ({vcluster},{release}),{MANAGED_BY}!={vcluster}"))),
        Lookout::FirstRelease => Collection {
            resource: "deployments",
            path: format!("/apis/apps/v1/namespaces/{namespace}/deployments"),
            selector: Some(("labelSelector", format!("release={release},{VERSION_LABEL}={FIRST_RELEASE}"))),
        },
    }
}
