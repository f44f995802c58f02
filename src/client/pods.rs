//! The requests about pods and their resource claims.

use std::{collections::BTreeMap, time::Duration};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{ApiError, Call, Cluster, Failure, watch::Collection};
use crate::{
    leadership::DaemonPod,
    sync::{
        plan::Patch,
        pod::{MANAGED_BY, OBJECT_NAME, Pod, PodId, RawObject},
    },
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Scope {
    Namespace(String),
    All,
}

impl Scope {
    pub fn pods(&self, label_selector: Option<String>) -> Collection {
        Collection::of("api/v1", "pods", self, label_selector)
    }

    pub fn host_pods_of(&self, vcluster: &str) -> Collection {
        self.pods(Some(format!("{MANAGED_BY}={vcluster}")))
    }

    pub fn is_within(&self, watched: &[Self]) -> bool {
        watched.contains(self) || watched.contains(&Self::All)
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Namespace(namespace) => namespace,
            Self::All => "*",
        }
    }
}

/// The value of the label `release` on all that the chart makes. vcluster rewrites that key on tenants' objects.
pub fn chart_release(vcluster: &str) -> String {
    format!("{vcluster}-syncer")
}

fn path(pod: &PodId) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", pod.namespace, pod.name)
}

/// Turns "not found" into `None`.
pub(super) fn optional<T>(result: Result<T, ApiError>) -> Result<Option<T>, ApiError> {
    result.map(Some).or_else(|error| if error.is_not_found() { Ok(None) } else { Err(error) })
}

impl Cluster {
    async fn fetch_pod(&self, call: &Call) -> Result<Pod, ApiError> {
        Pod::decode(&self.send(call).await?).map_err(|_| self.error(call, Failure::Malformed))
    }

    /// `None` if that incarnation of the pod is gone.
    pub async fn get_pod(&self, id: &PodId) -> Result<Option<Pod>, ApiError> {
        let pod = optional(self.fetch_pod(&Call::get("pods", path(id))).await)?;
        Ok(pod.filter(|pod| pod.id == *id))
    }

    pub async fn get_pod_json(&self, id: &PodId, deadline: Duration) -> Result<Option<Bytes>, ApiError> {
        optional(self.send(&Call::get("pods", path(id)).within(deadline)).await)
    }

    pub async fn daemon_pods(&self, namespace: &str, vcluster: &str) -> Result<Vec<DaemonPod>, ApiError> {
        let selector = format!("release={}", chart_release(vcluster));
        let items: Vec<Box<RawValue>> =
            self.items(&Scope::Namespace(namespace.to_owned()).pods(Some(selector))).await?;
        Ok(items
            .iter()
            .filter_map(|item| DaemonPod::of(&RawObject::new(item.get().as_bytes()).ok()?))
            .collect())
    }

    /// Returns the pod as the server stored it.
    pub async fn patch_status(&self, id: &PodId, patch: Patch, deadline: Duration) -> Result<Pod, ApiError> {
        let call = Call::write_text(patch.verb, "pods/status", &format!("{}/status", path(id)), patch.body);
        self.fetch_pod(&call.within(deadline)).await
    }

    /// The name that a host resource claim has in the virtual cluster, if it has one.
    pub async fn claim_virtual_name(&self, namespace: &str, name: &str) -> Result<Option<String>, ApiError> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Group {
            preferred_version: Version,
        }
        #[derive(Deserialize)]
        struct Version {
            version: String,
        }
        #[derive(Deserialize)]
        struct Claim {
            metadata: Metadata,
        }
        #[derive(Deserialize)]
        struct Metadata {
            #[serde(default)]
            annotations: BTreeMap<String, String>,
        }

        // The group has had another version in almost every release.
        const GROUP: &str = "/apis/resource.k8s.io";
        let group = optional(self.fetch(&Call::get("resourceclaims", GROUP.to_owned())).await)?;
        let Some(Group { preferred_version: Version { version } }) = group else { return Ok(None) };
        let path = format!("{GROUP}/{version}/namespaces/{namespace}/resourceclaims/{name}");
        let claim: Option<Claim> = optional(self.fetch(&Call::get("resourceclaims", path)).await)?;
        Ok(claim.and_then(|mut claim| claim.metadata.annotations.remove(OBJECT_NAME)))
    }
}
