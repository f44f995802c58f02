//! The virtual cluster's kubeconfig, read from a Secret on the host.

use std::{fmt, ops::ControlFlow};

use k8s_openapi::api::core::v1::Secret;
use secrecy::SecretString;
use tracing::warn;

use super::{ApiError, Call, Cluster, control_plane::Namespaced, kubeconfig::Inline, watch::Collection};
use crate::sync::{text::printable, watch::Event};

#[derive(Clone, Debug)]
pub struct SecretKey {
    pub secret: Namespaced,
    pub key: String,
}

#[derive(Debug, thiserror::Error)]
pub enum SecretError {
    #[error("there is no such Secret; vcluster creates vc-<name> once it is up")]
    Absent,
    #[error("it has no such key; give --virtual-kubeconfig-key one of: {0}")]
    NoKey(String),
    #[error("{0}")]
    Api(ApiError),
}

impl SecretError {
    pub fn api(&self) -> Option<&ApiError> {
        if let Self::Api(error) = self { Some(error) } else { None }
    }
}

impl fmt::Display for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "--virtual-kubeconfig-secret {}/{}", self.secret.namespace, self.secret.name)
    }
}

impl SecretKey {
    fn collection(&self) -> String {
        format!("/api/v1/namespaces/{}/secrets", self.secret.namespace)
    }

    fn text(&self, secret: Secret) -> Result<SecretString, SecretError> {
        let data = secret.data.unwrap_or_default();
        let keys = || printable(&data.keys().cloned().collect::<Vec<_>>().join(", "));
        let bytes = data.get(&self.key).ok_or_else(|| SecretError::NoKey(keys()))?;
        Ok(String::from_utf8_lossy(&bytes.0).into_owned().into())
    }
}

impl Cluster {
    pub async fn read_secret(&self, source: &SecretKey) -> Result<SecretString, SecretError> {
        let call = Call::get("secrets", format!("{}/{}", source.collection(), source.secret.name));
        match self.fetch(&call).await {
            Ok(secret) => source.text(secret),
            Err(error) if error.is_not_found() => Err(SecretError::Absent),
            Err(error) => Err(SecretError::Api(error)),
        }
    }

    /// Runs for ever. What was last read stays in use while the Secret is gone.
    pub async fn follow_secret(&self, source: &SecretKey, kubeconfig: &Inline) {
        let mut warned = false;
        let sink = |event: Event| {
            match event {
                Event::Listed(raw) | Event::Changed(raw) => {
                    match serde_json::from_slice(raw.json).map(|secret| source.text(secret)) {
                        Ok(Ok(text)) => kubeconfig.replace(text),
                        _ => warn!(
                            key = source.key,
                            "the kubeconfig's Secret has lost its key; keeping the old one"
                        ),
                    }
                }
                Event::Connected(_) => warned = false,
                Event::Interrupted(Some(error)) if !std::mem::replace(&mut warned, true) => {
                    warn!(error = error.to_string(), "cannot watch the kubeconfig's Secret; retrying");
                }
                _ => {}
            }
            ControlFlow::Continue(())
        };
        self.follow(&Collection::named("secrets", source.collection(), &source.secret.name), sink).await
    }
}
