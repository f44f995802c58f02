//! When vcluster's deletion of a virtual pod has to wait.
//!
//! vcluster decides on a deletion from its own caches, and from a status that we wrote from ours. An error from
//! the hook makes it try again later. Each reason to wait has a deadline, after which the deletion goes ahead.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;
use serde::Deserialize;
use tracing::warn;

use super::{
    hooks::Hooks,
    servers::{ServerError, Servers},
};
use crate::sync::pod::{Pod, PodId, Side};

/// A reconcile reads the host pod just before it deletes.
const HOST_PODS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// vcluster's longest backoff is 1,000 s, so by then it no longer wants that deletion.
const HOLDS_REMEMBERED_FOR: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Hold {
    #[error("pod-status-syncer: the pod's final status could not be written yet")]
    FinalStatusUnwritten,
    #[error("pod-status-syncer: the host pod may exist, though vcluster's cache does not have it yet")]
    HostPodUnseen,
    #[error("pod-status-syncer: the host pod may have finished before it went; waiting for its final status")]
    EndUnseen,
}

impl Hold {
    pub fn deadline(self) -> Duration {
        Duration::from_secs(match self {
            Self::FinalStatusUnwritten => 30,
            // vcluster's cache can lag a minute behind a host that is back. No pod starts while the host is away.
            Self::HostPodUnseen => 600,
            Self::EndUnseen => 5,
        })
    }
}

/// A host pod, as vcluster last read it.
#[derive(Clone, Copy)]
pub struct LastRead {
    pub is_terminating: bool,
    pub is_finished: bool,
}

pub struct Deletions {
    /// By the UID of the virtual pod.
    host_pods: LruCache<String, LastRead>,
    held_since: BTreeMap<(String, Hold), Instant>,
}

impl Default for Deletions {
    fn default() -> Self {
        Self { host_pods: LruCache::new(HOST_PODS_REMEMBERED), held_since: BTreeMap::new() }
    }
}

impl Deletions {
    pub fn host_pod_read(&mut self, virtual_pod: &PodId, read: LastRead) {
        self.host_pods.put(virtual_pod.uid.clone(), read);
    }

    fn is_overdue(&mut self, pod: &PodId, hold: Hold, now: Instant) -> bool {
        // Any wait gives a writer its time. After a long one, vcluster's next try would be as long in coming.
        self.held_since.entry((pod.uid.clone(), Hold::EndUnseen)).or_insert(now);
        let since = *self.held_since.entry((pod.uid.clone(), hold)).or_insert(now);
        now - since >= hold.deadline()
    }
}

impl Hooks {
    pub async fn delete_virtual(&self, json: &str, servers: &impl Servers, now: Instant) -> Result<(), Hold> {
        let Ok(v) = Pod::decode(json.as_bytes()) else { return Ok(()) };
        let Some(hold) = self.reason_to_wait(&v, json, servers).await else { return Ok(()) };
        if !self.deletions.lock().is_overdue(&v.id, hold, now) {
            return Err(hold);
        }
        if hold != Hold::EndUnseen {
            warn!(pod = %v.id, cause = %hold, "vcluster's deletion of a pod waited too long, and goes ahead");
        }
        Ok(())
    }

    pub fn forget_old_holds(&self, now: Instant) {
        self.deletions.lock().held_since.retain(|_, since| now - *since < HOLDS_REMEMBERED_FOR);
    }

    async fn reason_to_wait(&self, v: &Pod, json: &str, servers: &impl Servers) -> Option<Hold> {
        // A Job counts a pod that is deleted before it has succeeded as failed, and never takes that back.
        match self.final_statuses.deliver(&v.id, servers).await {
            Ok(true) => return None,
            Ok(false) => {}
            Err(error) => return (!error.is_lasting()).then_some(Hold::FinalStatusUnwritten),
        }
        if v.is_terminating() || v.controlled_by_another {
            return None;
        }
        let (spec, last_read) =
            (Spec::of(json.as_bytes()), self.deletions.lock().host_pods.get(&v.id.uid).copied());
        match last_read {
            // vcluster is following the deletion of a pod that still runs.
            Some(LastRead { is_terminating: true, is_finished: false }) => return None,
            Some(LastRead { is_terminating: true, .. }) => {}
            // A host pod that was read may have come into the cache only since this reconcile looked for it.
            _ => match has_host_pod(&v.id, &spec, servers).await {
                Ok(true) => return Some(Hold::HostPodUnseen),
                Err(error) if last_read.is_none() && !error.is_lasting() => return Some(Hold::HostPodUnseen),
                _ => {}
            },
        }
        // A writer's watch sees every version of the host pod, where vcluster reads only the latest.
        let can_finish = matches!(&*spec.restart_policy, "Never" | "OnFailure");
        (can_finish && !v.status.is_finished()).then_some(Hold::EndUnseen)
    }
}

/// A host pod on another node does not count, as vcluster rightly deletes the virtual pod for that.
async fn has_host_pod(v: &PodId, spec: &Spec, servers: &impl Servers) -> Result<bool, ServerError> {
    for name in servers.host_pod_names(v) {
        let Some(json) = servers.get_pod(Side::Host, &name).await? else { continue };
        if Pod::decode(&json).is_ok_and(|h| h.belongs_to.as_ref() == Some(v)) {
            return Ok(spec.node_name.is_empty() || spec.node_name == Spec::of(&json).node_name);
        }
    }
    Ok(false)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    restart_policy: String,
}

impl Spec {
    fn of(pod: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct WirePod {
            spec: Spec,
        }
        serde_json::from_slice(pod).map(|WirePod { spec }| spec).unwrap_or_default()
    }
}
