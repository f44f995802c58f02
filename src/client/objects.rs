//! The requests about single objects. `Ok(None)` stands for an object that does not exist.

use std::time::Duration;

use bytes::Bytes;
use k8s_openapi::{
    api::{
        apps::v1::{Deployment, StatefulSet},
        coordination::v1 as coordination,
    },
    apimachinery::pkg::apis::meta::v1::APIGroup,
};
use kube::{
    Resource,
    core::{PartialObjectMeta, Status},
};
use serde::de::DeserializeOwned;

use super::{Call, Cluster, Collection};
use crate::{
    leadership::{Lease, LeaseRequest, PROBE_TIMEOUT, ProbeReply, lease_name},
    sync::{
        ApiError, Failure, Pod, Verb,
        pod::{MANAGED_BY, OBJECT_NAME},
        printable,
    },
};

pub const PROBE_PATH: &str = "/pod-status-syncer/handover";
const LEASE_TIMEOUT: Duration = Duration::from_secs(4);
/// Each admission webhook may take 10 s or more.
const DRY_RUN_TIMEOUT: Duration = Duration::from_secs(60);

/// The value of the label `release` on all that our chart makes. vcluster rewrites that key on tenants' objects.
pub fn chart_release(vcluster: &str) -> String {
    format!("{vcluster}-syncer")
}

/// `custom` replaces the labels that vcluster's chart gives its pods.
pub fn control_plane_selector(vcluster: &str, custom: Option<&str>) -> String {
    let labels = custom.map_or_else(|| format!("app=vcluster,release={vcluster}"), str::to_owned);
    // Tenant pods keep their labels, and must not pass for the control plane.
    format!("{labels},{MANAGED_BY}!={vcluster}")
}

/// What runs vcluster's pods, by name.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum Workload {
    #[strum(to_string = "statefulset or deployment {0}")]
    Either(String),
    #[strum(to_string = "statefulset {0}")]
    StatefulSet(String),
    #[strum(to_string = "deployment {0}")]
    Deployment(String),
}

/// A server's answer to a dry run.
pub enum Admission {
    /// With the object as the server would store it.
    Admitted(Bytes),
    Refused(String),
}

/// Turns "not found" into `None`.
pub fn optional<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    result.map(Some).or_else(|error| if error.is_not_found() { Ok(None) } else { Err(error) })
}

impl Cluster {
    pub async fn get<K>(&self, namespace: &str, name: &str) -> Result<Option<K>, ApiError>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        optional(self.fetch(&Collection::inside::<K>(namespace).call(Verb::Get, name)).await)
    }

    pub async fn fetch_pod(&self, call: &Call) -> Result<Box<Pod>, ApiError> {
        Pod::decode(&self.send(call).await?).map(Box::new).map_err(|_| self.error(call, Failure::Malformed))
    }

    pub async fn get_pod(&self, namespace: &str, name: &str) -> Result<Option<Box<Pod>>, ApiError> {
        optional(self.fetch_pod(&Call::get_pod(namespace, name)).await)
    }

    /// A refusal keeps all of its message, since a policy engine names its rule only after a line break.
    pub async fn dry_run(&self, call: Call) -> Result<Admission, ApiError> {
        let call = call.dry_run();
        let admission = async {
            let (head, body) = self.client().send(call.request()?).await?.into_parts();
            let code = head.status.as_u16();
            let body = body.collect_bytes().await?;
            if head.status.is_success() {
                return Ok(Admission::Admitted(body));
            }
            let message =
                serde_json::from_slice::<Status>(&body).map(|status| status.message).unwrap_or_default();
            let failure = Failure::from_status(code, None, &body);
            if !head.status.is_client_error() || matches!(code, 401 | 429) || failure.is_from_rbac() {
                return Err(failure);
            }
            Ok(Admission::Refused(printable(&message.split_whitespace().collect::<Vec<_>>().join(" "))))
        };
        self.finish(&call, DRY_RUN_TIMEOUT, admission).await
    }

    /// The name that a host's resource claim has in the virtual cluster, if it has one.
    pub async fn claim_virtual_name(&self, namespace: &str, name: &str) -> Result<Option<String>, ApiError> {
        // The group has had another version in almost every release.
        const GROUP: &str = "/apis/resource.k8s.io";
        let group: Option<APIGroup> =
            optional(self.fetch(&Call::new(Verb::Get, "resourceclaims", GROUP)).await)?;
        let Some(preferred) = group.and_then(|group| group.preferred_version) else { return Ok(None) };
        let path = format!("{GROUP}/{}/namespaces/{namespace}/resourceclaims/{name}", preferred.version);
        let claim: Option<PartialObjectMeta> =
            optional(self.fetch(&Call::new(Verb::Get, "resourceclaims", path)).await)?;
        Ok(claim.and_then(|claim| claim.metadata.annotations?.remove(OBJECT_NAME)))
    }

    pub async fn lease(
        &self,
        namespace: &str,
        vcluster: &str,
        request: LeaseRequest,
    ) -> Result<Option<Box<Lease>>, ApiError> {
        let leases = Collection::inside::<coordination::Lease>(namespace);
        let name = lease_name(vcluster);
        let call = match request {
            LeaseRequest::Get => {
                return optional(self.fetch(&leases.call(Verb::Get, &name).within(LEASE_TIMEOUT)).await);
            }
            LeaseRequest::Create(mut lease) => {
                lease.metadata.name = Some(name);
                leases.create(&lease)
            }
            LeaseRequest::Update(lease) => leases.call(Verb::Update, &name).with(&lease),
        };
        self.fetch(&call.within(LEASE_TIMEOUT)).await
    }

    /// Asks a vcluster whether it has the plugin. A plugin of 0.3.0 answers only an asker that says that it uses the Lease.
    pub async fn probe(&self) -> ProbeReply {
        let call = Call::new(Verb::Get, PROBE_PATH, format!("{PROBE_PATH}?lease=true")).within(PROBE_TIMEOUT);
        match self.send(&call).await {
            Ok(body) => Ok(Some(serde_json::from_slice(&body).unwrap_or_default())),
            Err(error) if matches!(error.code(), Some(403 | 404)) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// How many replicas the workload is to have.
    pub async fn replicas(&self, namespace: &str, workload: &Workload) -> Result<Option<i32>, ApiError> {
        if let Workload::StatefulSet(name) | Workload::Either(name) = workload
            && let Some(set) = self.get::<StatefulSet>(namespace, name).await?
        {
            return Ok(set.spec.replicas);
        }
        let (Workload::Deployment(name) | Workload::Either(name)) = workload else { return Ok(None) };
        Ok(self.get::<Deployment>(namespace, name).await?.and_then(|found| found.spec.replicas))
    }
}
