//! Requests to both API servers, with vcluster's own credentials.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use k8s_openapi::api::core::v1::Node;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::OnceCell;

use super::servers::Servers;
use crate::{
    client::{
        Call, Cluster, Collection, Source, optional,
        values::{Site, Values},
    },
    controller::task::now,
    sync::{ApiError, Failure, Now, PerSide, PodId, Scope, Side, Verb, plan::Patch},
};

/// What vcluster tells a plugin at its start. The kubeconfigs and vcluster's values are in base64.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Init {
    pub port: u16,
    syncer_config: Option<String>,
    workload_config: Option<String>,
    current_namespace: Option<String>,
    config: Option<String>,
}

fn decode(encoded: Option<String>) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(encoded?).ok()?).ok()
}

pub struct Clients {
    pub site: Option<Site>,
    kubeconfigs: PerSide<Option<String>>,
    clusters: PerSide<OnceCell<Cluster>>,
}

impl Clients {
    pub fn new(init: Init) -> Self {
        let values = decode(init.config).and_then(|json| serde_json::from_str::<Values>(&json).ok());
        let site = values.and_then(|values| values.site(&init.current_namespace?));
        let kubeconfigs = PerSide::from_array([decode(init.syncer_config), decode(init.workload_config)]);
        Self { site, kubeconfigs, clusters: PerSide::default() }
    }

    /// The error does not say what is wrong with the kubeconfig, since that could quote credentials.
    pub async fn cluster(&self, side: Side) -> Result<&Cluster, ApiError> {
        let open = async || {
            let text = self.kubeconfigs[side].clone().ok_or(())?;
            Cluster::new(Source { text: Some(text.into()), side, ..Source::default() }).await.map_err(drop)
        };
        self.clusters[side].get_or_try_init(open).await.map_err(|()| {
            let failure =
                Failure::Misconfigured("vcluster gave the plugin no credentials that it can use".into());
            ApiError::new(side, "vcluster's address", Verb::Get, "pods", failure)
        })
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
            if let Err(error) = self.send(Side::Virtual, &call).await {
                return if error.is_stale() { Ok(()) } else { Err(error) };
            }
        }
        Ok(())
    }

    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId> {
        self.site.as_ref().map(|site| site.host_pod_names(virtual_pod)).unwrap_or_default()
    }
}
