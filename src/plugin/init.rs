//! What vcluster tells a plugin when it starts. It holds credentials, so no error quotes it.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use crate::{
    client::{
        Inline, Source,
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
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    syncer_config: Option<String>,
    workload_config: Option<String>,
}

impl Credentials {
    pub fn source(&self, side: Side) -> Option<Source> {
        let encoded = if side == Side::Virtual { &self.syncer_config } else { &self.workload_config };
        let text = String::from_utf8(BASE64_STANDARD.decode(encoded.as_ref()?).ok()?).ok()?;
        Some(Source { inline: Some(Inline::new(text.into())), ..Source::new(side) })
    }
}

impl Init {
    pub fn site(&self) -> Option<Site> {
        let values: Values =
            serde_json::from_slice(&BASE64_STANDARD.decode(self.config.as_ref()?).ok()?).ok()?;
        let (vcluster, namespace) = (values.name.clone(), self.current_namespace.clone()?);
        let host_scopes = values.host_scopes(&vcluster, &namespace);
        let virtual_scheduler = values.has_virtual_scheduler();
        let synced_namespaces = values.synced_namespaces(&vcluster);
        (!vcluster.is_empty()).then_some(Site {
            vcluster,
            namespace,
            host_scopes,
            synced_namespaces,
            virtual_scheduler,
        })
    }
}
