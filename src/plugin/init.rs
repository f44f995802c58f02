//! What vcluster tells a plugin at its start. That includes credentials, so no error quotes any of it.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use super::servers::ServerError;
use crate::{
    client::{
        Cluster, Source,
        values::{Site, Values},
    },
    sync::pod::Side,
};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Init {
    pub port: u16,
    #[serde(flatten)]
    pub credentials: Credentials,
    current_namespace: Option<String>,
    /// vcluster's values, as JSON in base64.
    config: Option<String>,
}

/// Kubeconfigs in base64.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    syncer_config: Option<String>,
    workload_config: Option<String>,
}

impl Credentials {
    pub fn source(&self, side: Side) -> Option<Source> {
        let encoded = if side == Side::Virtual { &self.syncer_config } else { &self.workload_config };
        let text = String::from_utf8(BASE64_STANDARD.decode(encoded.as_ref()?).ok()?).ok()?;
        Some(Source { text: Some(text.into()), ..Source::new(side) })
    }

    pub async fn open(&self, side: Side) -> Result<Cluster, ServerError> {
        Ok(Cluster::new(self.source(side).ok_or(ServerError::NoCredentials)?).await?)
    }
}

impl Init {
    pub fn values(&self) -> Option<Values> {
        serde_json::from_slice(&BASE64_STANDARD.decode(self.config.as_ref()?).ok()?).ok()
    }

    pub fn site(&self) -> Option<Site> {
        let values = self.values()?;
        let namespace = self.current_namespace.clone()?;
        if values.name.is_empty() {
            return None;
        }
        Some(Site {
            host_scopes: values.host_scopes(&values.name, &namespace),
            synced_namespaces: values.synced_namespaces(&values.name),
            virtual_scheduler: values.has_virtual_scheduler(),
            vcluster: values.name,
            namespace,
        })
    }
}
