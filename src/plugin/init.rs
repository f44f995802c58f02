//! What vcluster tells a plugin at its start. That includes credentials, so no error quotes any of it.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;

use crate::{
    client::{
        Source,
        values::{Site, Values},
    },
    sync::pod::Side,
};

/// The kubeconfigs and vcluster's values are in base64.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Init {
    pub port: u16,
    syncer_config: Option<String>,
    workload_config: Option<String>,
    current_namespace: Option<String>,
    config: Option<String>,
}

impl Init {
    pub fn source(&self, side: Side) -> Option<Source> {
        let encoded = if side == Side::Virtual { &self.syncer_config } else { &self.workload_config };
        let text = String::from_utf8(BASE64_STANDARD.decode(encoded.as_ref()?).ok()?).ok()?;
        Some(Source { text: Some(text.into()), ..Source::new(side) })
    }

    pub fn site(&self) -> Option<Site> {
        let values: Values =
            serde_json::from_slice(&BASE64_STANDARD.decode(self.config.as_ref()?).ok()?).ok()?;
        values.site(self.current_namespace.as_ref()?)
    }
}
