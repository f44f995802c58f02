//! Requests to both API servers, with vcluster's own credentials.

use std::time::Duration;

use bytes::Bytes;
use k8s_openapi::api::core::v1::Node;
use serde_json::json;
use tokio::sync::OnceCell;

use super::{init::Init, servers::Servers};
use crate::{
    client::{Call, Cluster, Collection, optional, values::Site},
    controller::task::now,
    sync::{
        ApiError, Failure, Now, Scope, Verb,
        plan::Patch,
        pod::{PerSide, PodId, Side},
    },
};

pub struct Clients {
    init: Init,
    pub site: Option<Site>,
    clusters: PerSide<OnceCell<Cluster>>,
}

impl Clients {
    pub fn new(init: Init) -> Self {
        Self { site: init.site(), init, clusters: PerSide::default() }
    }

    pub async fn cluster(&self, side: Side) -> Result<&Cluster, ApiError> {
        let open = async || Cluster::new(self.init.source(side)?).await.ok();
        let cluster = self.clusters[side].get_or_try_init(async || open().await.ok_or(())).await;
        let failure =
            || Failure::Unreachable("vcluster gave the plugin no credentials that it can use".to_owned());
        cluster.map_err(|()| ApiError::new(side, "vcluster's address", Verb::Get, "pods", failure()))
    }

    pub async fn send(&self, side: Side, call: &Call) -> Result<Bytes, ApiError> {
        self.cluster(side).await?.send(call).await
    }
}

impl Servers for Clients {
    fn now(&self) -> Now {
        now()
    }

    async fn get_pod(&self, side: Side, pod: &PodId, timeout: Duration) -> Result<Option<Bytes>, ApiError> {
        optional(self.send(side, &Call::get_pod(&pod.namespace, &pod.name).within(timeout)).await)
    }

    async fn patch_status(
        &self,
        side: Side,
        pod: &PodId,
        patch: Patch,
        timeout: Duration,
    ) -> Result<Bytes, ApiError> {
        self.send(side, &Call::patch_status(pod, patch).within(timeout)).await
    }

    async fn claim_virtual_name(&self, namespace: &str, name: &str) -> Result<Option<String>, ApiError> {
        self.cluster(Side::Host).await?.claim_virtual_name(namespace, name).await
    }

    async fn touch_node(&self, name: &str, uid: &str) -> Result<(), ApiError> {
        // The second apply removes what the first added. The UID keeps either from creating a Node.
        let annotated =
            json!({"name": name, "uid": uid, "annotations": {"pod-status-syncer.dev/reconcile": ""}});
        for metadata in [annotated, json!({"name": name, "uid": uid})] {
            let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": metadata});
            let call = Collection::of::<Node>(&Scope::All).call(Verb::Apply, name).with(&node);
            match self.send(Side::Virtual, &call).await {
                Err(error) if error.is_stale() => break,
                result => result?,
            };
        }
        Ok(())
    }

    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId> {
        self.site.as_ref().map(|site| site.host_pod_names(virtual_pod)).unwrap_or_default()
    }
}
