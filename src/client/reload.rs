//! Replaces a cluster's credentials when their source changes, or when the server rejects them.

use std::{ops::ControlFlow, sync::atomic::Ordering, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use secrecy::SecretString;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Call, Cluster, Collection, ConfigError, SecretKey, optional, reply};
use crate::sync::{
    ApiError, Failure, Verb, log,
    text::printable,
    watch::{Event, Request},
};

const POLL: Duration = Duration::from_secs(2);

impl SecretKey {
    /// The error lists the keys that the Secret has instead.
    pub fn text(&self, secret: Secret) -> Result<SecretString, String> {
        let data = secret.data.unwrap_or_default();
        match data.get(&self.key) {
            Some(bytes) => Ok(String::from_utf8_lossy(&bytes.0).into_owned().into()),
            None => Err(printable(&data.into_keys().collect::<Vec<_>>().join(", "))),
        }
    }
}

impl Cluster {
    pub async fn get_secret(&self, SecretKey { secret, .. }: &SecretKey) -> Result<Option<Secret>, ApiError> {
        optional(
            self.fetch(&Collection::inside::<Secret>(&secret.namespace).call(Verb::Get, &secret.name)).await,
        )
    }

    /// Runs for ever if this cluster's kubeconfig is in a Secret. The last text stays in use while the Secret is gone.
    pub async fn follow_secret_on(&self, host: &Self) {
        let Some(source) = self.loaded.lock().source.secret.clone() else { return };
        let sink = |event: Event| {
            match event {
                Event::Listed(raw) | Event::Changed(raw) => {
                    match serde_json::from_slice(raw.json).map(|secret| source.text(secret)) {
                        Ok(Ok(text)) => self.loaded.lock().source.text = Some(text),
                        _ => warn!(
                            key = source.key,
                            "the kubeconfig's Secret has lost its key; keeping the old one"
                        ),
                    }
                }
                Event::Interrupted(Some(error)) => {
                    log::failed(error, "cannot watch the kubeconfig's Secret; retrying")
                }
                _ => {}
            }
            ControlFlow::Continue(())
        };
        host.follow(&Collection::inside::<Secret>(&source.secret.namespace).named(&source.secret.name), sink)
            .await
    }

    /// Runs for ever. New credentials are adopted only once they can list `pods`.
    pub async fn follow_kubeconfig(&self, pods: Collection) {
        let trial = pods.list_or_watch(&Request::Version);
        loop {
            sleep(POLL).await;
            let (source, files, adopted_digest) = {
                let loaded = self.loaded.lock();
                (loaded.source.clone(), loaded.files.clone(), loaded.digest)
            };
            let digest = tokio::task::spawn_blocking(move || source.digest(&files)).await.ok();
            if digest == Some(adopted_digest) {
                // A credential plugin may give a new token or certificate.
                if self.was_rejected.swap(false, Ordering::Relaxed) {
                    self.reload(None).await.ok();
                }
                continue;
            }
            match self.reload(Some(&trial)).await {
                Ok(()) => info!(cluster = self.side.name(), "reloaded credentials"),
                Err(ConfigError(error)) => {
                    warn!(
                        cluster = self.side.name(),
                        error, "the changed kubeconfig does not work; keeping the old one"
                    );
                }
            }
        }
    }

    /// Reads the credentials anew, and keeps the old ones if `trial` fails with the new.
    pub async fn reload(&self, trial: Option<&Call>) -> Result<(), ConfigError> {
        let source = self.loaded.lock().source.clone();
        let mut new = source.load().await?;
        if new.connector.server() != self.server {
            return Err(ConfigError(format!(
                "it names another server, {}; restart to switch",
                new.connector.server()
            )));
        }
        if let Some(trial) = trial {
            let answer =
                timeout(trial.timeout, reply(&new.client, trial)).await.unwrap_or(Err(Failure::TimedOut));
            answer.map_err(|failure| ConfigError(self.error(trial, failure).to_string()))?;
        }
        let mut loaded = self.loaded.lock();
        // The Secret may have changed again meanwhile.
        new.source.text = loaded.source.text.take();
        *loaded = new;
        Ok(())
    }
}
