//! Requests to both API servers, with vcluster's own credentials.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use bytes::Bytes;
use k8s_openapi::api::core::v1::{Node, Pod};
use serde_json::json;
use tokio::sync::OnceCell;
use tracing::warn;

use super::{
    init::Credentials,
    nodes::{NodeMetadata, VirtualNodes},
};
use crate::{
    client::{Call, Cluster, Collection, ConfigError, optional, values::Site},
    leadership::HOST_NAMESPACES,
    sync::{
        ApiError, Scope, Verb,
        plan::Patch,
        pod::{PerSide, PodId, Side},
        retry,
    },
};

/// A hook goes on without the answer after this long. vcluster gives a whole hook 10 s.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
const WRITE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("vcluster gave the plugin no credentials")]
    NoCredentials,
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl ServerError {
    /// Whether waiting cannot help. A 401 or 403 does not count, since a server that has just started may deny anyone.
    pub fn is_lasting(&self) -> bool {
        matches!(self, Self::NoCredentials | Self::Config(_))
    }
}

/// What the hooks ask of the two clusters.
pub trait Servers {
    /// Whichever pod has that name now.
    async fn get_pod(&self, side: Side, pod: &PodId) -> Result<Option<Bytes>, ServerError>;
    async fn patch_virtual_status(&self, pod: &PodId, patch: Patch) -> Result<(), ServerError>;
    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId>;
}

/// The default has neither credentials nor a site, as before vcluster has initialized the plugin.
#[derive(Default)]
pub struct Clients {
    credentials: Credentials,
    site: Option<Site>,
    clusters: PerSide<OnceCell<Cluster>>,
    last_read_failed: PerSide<AtomicBool>,
}

impl Clients {
    pub fn new(credentials: Credentials, site: Option<Site>) -> Self {
        Self { credentials, site, ..Self::default() }
    }

    async fn send(&self, side: Side, call: &Call) -> Result<Result<Bytes, ApiError>, ServerError> {
        let cluster = self.clusters[side].get_or_try_init(|| self.credentials.open(side)).await?;
        match cluster.send(call).await {
            // The token in a file may have been replaced.
            Err(error) if error.code() == Some(401) => cluster.reload(None).await?,
            result => return Ok(result),
        }
        Ok(cluster.send(call).await)
    }

    /// With namespace sync, tells daemons where the host pods are, in a place that only the host's side can read.
    pub async fn announce_host_namespaces(&self, own_pod: &str) {
        let Some(Site { namespace, host_scopes, .. }) = &self.site else { return };
        if host_scopes.iter().all(|scope| scope.name() == namespace) {
            return;
        }
        let annotations =
            json!({HOST_NAMESPACES: host_scopes.iter().map(Scope::name).collect::<Vec<_>>().join(",")});
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": own_pod, "annotations": annotations}});
        let call = Collection::inside::<Pod>(namespace).call(Verb::Apply, own_pod).with(&pod);
        for failures in 0.. {
            let Ok(Err(error)) = self.send(Side::Host, &call).await else { return };
            if failures == 0 {
                warn!(%error, "cannot annotate vcluster's pod, so no daemon would notice a namespace that it misses");
            }
            tokio::time::sleep(retry::POD.delay(failures, &mut fastrand::Rng::new())).await;
        }
    }
}

impl Servers for Clients {
    async fn get_pod(&self, side: Side, pod: &PodId) -> Result<Option<Bytes>, ServerError> {
        let result =
            optional(self.send(side, &Call::get_pod(&pod.namespace, &pod.name).within(READ_TIMEOUT)).await?);
        let has_warned = self.last_read_failed[side].swap(result.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&result, has_warned) {
            warn!(%error, "cannot read a pod, so vcluster may have to repeat its update or its deletion");
        }
        Ok(result?)
    }

    async fn patch_virtual_status(&self, pod: &PodId, patch: Patch) -> Result<(), ServerError> {
        self.send(Side::Virtual, &Call::patch_status(pod, patch).within(WRITE_TIMEOUT)).await??;
        Ok(())
    }

    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId> {
        self.site.as_ref().map(|site| site.host_pod_names(virtual_pod)).unwrap_or_default()
    }
}

impl VirtualNodes for Clients {
    async fn has_node(&self, name: &str) -> Result<bool, ServerError> {
        let call = Collection::of::<Node>(&Scope::All).call(Verb::Get, name);
        Ok(optional(self.send(Side::Virtual, &call.within(READ_TIMEOUT)).await?)?.is_some())
    }

    async fn touch_node(&self, NodeMetadata { name, uid, .. }: &NodeMetadata) -> Result<(), ServerError> {
        // The second apply removes what the first added. The UID keeps either from creating a Node.
        let annotations = json!({"pod-status-syncer.dev/reconcile": ""});
        for metadata in
            [json!({"name": name, "uid": uid, "annotations": annotations}), json!({"name": name, "uid": uid})]
        {
            let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata});
            let call = Collection::of::<Node>(&Scope::All).call(Verb::Apply, name).with(&node);
            match self.send(Side::Virtual, &call.within(WRITE_TIMEOUT)).await? {
                Err(error) if error.is_stale() => break,
                result => result?,
            };
        }
        Ok(())
    }
}
