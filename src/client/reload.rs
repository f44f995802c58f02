//! Replaces a cluster's credentials when their source changes, or when the server rejects them.

use std::{ops::ControlFlow, sync::atomic::Ordering, time::Duration};

use k8s_openapi::api::core::v1::Secret;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Call, Cluster, Collection, reply};
use crate::sync::{
    Failure, log,
    watch::{Event, Request},
};

const POLL: Duration = Duration::from_secs(2);

/// Runs for ever if the cluster's kubeconfig is in a Secret. The last text stays in use while the Secret is gone.
pub async fn follow_secret(cluster: &Cluster, host: &Cluster) {
    let Some(source) = cluster.loaded.lock().source.secret.clone() else { return };
    let key = &source.key;
    let sink = |event: Event| {
        match event {
            Event::Listed(raw) | Event::Changed(raw) => {
                match serde_json::from_slice(raw.json).map(|secret| source.text(secret)) {
                    Ok(Ok(text)) => cluster.loaded.lock().source.text = Some(text),
                    _ => warn!(key, "the kubeconfig's Secret has lost its key; keeping the old one"),
                }
            }
            Event::Interrupted(Some(error)) => {
                log::failed(error, "cannot watch the kubeconfig's Secret; retrying")
            }
            _ => {}
        }
        ControlFlow::Continue(())
    };
    Collection::inside::<Secret>(&source.secret.namespace).named(&source.secret.name).follow(host, sink).await
}

/// Runs for ever. New credentials are adopted only once they can list `pods`.
pub async fn follow_kubeconfig(cluster: &Cluster, pods: Collection) {
    let trial = pods.list_or_watch(&Request::Version);
    loop {
        sleep(POLL).await;
        let (source, files, adopted_digest) = {
            let loaded = cluster.loaded.lock();
            (loaded.source.clone(), loaded.files.clone(), loaded.digest)
        };
        let digest = tokio::task::spawn_blocking(move || source.digest(&files)).await.ok();
        if digest == Some(adopted_digest) {
            // A credential plugin may give a new token or certificate.
            if cluster.was_rejected.swap(false, Ordering::Relaxed) {
                reload(cluster, None).await.ok();
            }
            continue;
        }
        let reloaded = reload(cluster, Some(&trial)).await;
        let cluster = cluster.side.name();
        match reloaded {
            Ok(()) => info!(cluster, "reloaded credentials"),
            Err(error) => warn!(cluster, error, "the changed kubeconfig does not work; keeping the old one"),
        }
    }
}

/// Reads the credentials anew, and keeps the old ones if `trial` fails with the new.
async fn reload(cluster: &Cluster, trial: Option<&Call>) -> Result<(), String> {
    let source = cluster.loaded.lock().source.clone();
    let mut new = source.load().await.map_err(|error| error.0)?;
    if new.connector.server() != cluster.server {
        return Err(format!("it names another server, {}; restart to switch", new.connector.server()));
    }
    if let Some(trial) = trial {
        let answer =
            timeout(trial.timeout, reply(&new.client, trial)).await.unwrap_or(Err(Failure::TimedOut));
        answer.map_err(|failure| cluster.error(trial, failure).to_string())?;
    }
    let mut loaded = cluster.loaded.lock();
    // The Secret may have changed again meanwhile.
    new.source.text = loaded.source.text.take();
    *loaded = new;
    Ok(())
}
