//! Replaces a cluster's client when its credentials change or its connections go bad.

use std::{sync::atomic::Ordering, time::Duration};

use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Call, Cluster, Failure, connect, whole_reply};

const POLL: Duration = Duration::from_secs(2);

impl Cluster {
    /// Runs for ever. New credentials are adopted only once `trial` has succeeded with them.
    pub async fn keep_client_fresh(&self, trial: Call) {
        tokio::join!(self.follow_files(trial), self.reconnect_when_suspect());
    }

    async fn follow_files(&self, trial: Call) {
        let mut warned_of = None;
        loop {
            sleep(POLL).await;
            let (files, adopted) = {
                let loaded = self.loaded.lock();
                (loaded.files.clone(), loaded.fingerprint)
            };
            let source = self.source.clone();
            let current = tokio::task::spawn_blocking(move || source.fingerprint(&files)).await.ok();
            if current == Some(adopted) {
                continue;
            }
            match self.adopt(&trial).await {
                Ok(()) => info!(cluster = self.side.name(), "reloaded credentials"),
                Err(_) if warned_of == current => {}
                Err(error) => {
                    warn!(
                        cluster = self.side.name(),
                        error, "the changed kubeconfig does not work; keeping the old one"
                    );
                    warned_of = current;
                }
            }
        }
    }

    async fn adopt(&self, trial: &Call) -> Result<(), String> {
        let loaded = self.source.load().await.map_err(|error| error.to_string())?;
        if loaded.server() != self.server {
            return Err(format!("it names another server, {}; restart to switch", loaded.server()));
        }
        let client = connect::client(loaded.connection.clone()).await?;
        let reply =
            timeout(trial.deadline, whole_reply(&client, trial)).await.unwrap_or(Err(Failure::TimedOut));
        reply.map_err(|failure| self.error(trial, failure).to_string())?;
        *self.loaded.lock() = loaded;
        *self.client.lock() = client;
        Ok(())
    }

    /// When one connection goes silent, its idle siblings usually have too, and each would cost a
    /// deadline to find out. A new client also asks a credential plugin for a new certificate.
    async fn reconnect_when_suspect(&self) {
        loop {
            self.suspect.notified().await;
            let loaded = self.loaded.lock().clone();
            if let Ok(client) = connect::client(loaded.connection).await
                && self.loaded.lock().fingerprint == loaded.fingerprint
            {
                *self.client.lock() = client;
            }
            self.timed_out.store(false, Ordering::Relaxed);
            self.renewed.notify_waiters();
            sleep(POLL).await;
        }
    }

    /// After a timeout: a retry that outran the new client would draw another silent connection.
    pub(super) async fn fresh_connections(&self) {
        if self.timed_out.load(Ordering::Relaxed) {
            timeout(2 * POLL, self.renewed.notified()).await.ok();
        }
    }
}
