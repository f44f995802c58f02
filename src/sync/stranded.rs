//! Ends stranded virtual pods, once a fresh list of the host has shown no pod for them.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tracing::warn;

use super::{
    Syncer,
    store::{Feed, Key},
};
use crate::{
    plan::stranded,
    pod::{Pod, Side},
    report::{
        Mode,
        events::{self, Notice},
    },
};

impl Syncer {
    fn stranded_pod(&self, key: &Key) -> Option<Pod> {
        let store = self.store.lock();
        let pod = store.record(key).filter(|record| record.feed(Side::Host).is_none())?.pod(Side::Virtual)?;
        stranded::from(&pod).map(|_| pod)
    }

    /// Runs for ever.
    pub(super) async fn end_stranded_pods(&self) {
        loop {
            sleep(Duration::from_secs(2)).await;
            let mut keys = std::mem::take(&mut *self.unpaired.lock());
            keys.retain(|key| self.stranded_pod(key).is_some());
            self.unpaired.lock().extend(keys.iter().cloned());
            let due = |pod: &Pod| stranded::from(pod) <= Some(Timestamp::now().as_second());
            keys.retain(|key| self.stranded_pod(key).is_some_and(|pod| due(&pod)));
            if keys.is_empty() || self.mode() != Mode::Writing {
                continue;
            }
            self.resync().await;
            for key in keys {
                self.end_stranded_pod(&key).await;
            }
        }
    }

    async fn end_stranded_pod(&self, key: &Key) -> Option<()> {
        let pod = self.stranded_pod(key).filter(|_| self.gate.read().all_live())?;
        let update = stranded::plan(&pod, &self.store.lock().storable[Side::Virtual])?;
        self.gate.read().permit(Feed::Virtual, Instant::now())?;
        let api = &self.clusters.api[Side::Virtual];
        let stored = api.patch_status(&pod.id, update.patch(&pod), None).await.ok()?;
        self.absorb(&mut self.store.lock(), Side::Virtual, &pod.id, pod.resource_version, Some(stored));
        self.metrics.stranded_pod_ended();
        warn!(pod = %key, "ended a stranded pod: it is being deleted, and its host pod is gone");
        events::send(api, key, &Notice::Stranded).await.ok()
    }
}
