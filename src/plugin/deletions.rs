//! When vcluster's deletion of a virtual pod has to wait.
//!
//! vcluster decides on a deletion from its own caches, and from a status that we wrote from our caches. An error from
//! the hook makes vcluster try again later. Each reason to wait has a deadline, after which the deletion goes ahead.

use std::{
    collections::BTreeMap,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;
use serde::Deserialize;

use super::{
    hooks::Hooks,
    servers::{ServerError, Servers},
};
use crate::report::about_pod;
use crate::sync::pod::{Pod, PodId, Side};

/// Few are needed, since vcluster's reconcile reads the host pod just before it deletes the virtual pod.
const HOST_PODS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(4096).unwrap();
/// vcluster's longest backoff is 1,000 s, so a deletion that it has not retried by now is no longer wanted.
const HOLDS_REMEMBERED_FOR: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Hold {
    #[error("pod-status-syncer: the pod's final status could not be written yet")]
    FinalStatusUnwritten,
    #[error("pod-status-syncer: the host pod may exist, though vcluster's cache does not have it yet")]
    HostPodUnseen,
    #[error("pod-status-syncer: the host pod may have finished before it went; waiting for its final status")]
    FinalStatusUnseen,
}

impl Hold {
    pub fn deadline(self) -> Duration {
        Duration::from_secs(match self {
            Self::FinalStatusUnwritten => 30,
            // vcluster's cache can lag a minute behind a host that is back. No pod starts while the host is away.
            Self::HostPodUnseen => 600,
            Self::FinalStatusUnseen => 5,
        })
    }
}

/// A host pod, as vcluster last read it.
#[derive(Clone, Copy)]
pub struct HostPodState {
    pub is_terminating: bool,
    pub is_finished: bool,
}

pub struct Deletions {
    /// By the UID of the virtual pod.
    host_pods: LruCache<String, HostPodState>,
    held_since: BTreeMap<(String, Hold), Instant>,
}

impl Default for Deletions {
    fn default() -> Self {
        Self { host_pods: LruCache::new(HOST_PODS_REMEMBERED), held_since: BTreeMap::new() }
    }
}

impl Deletions {
    pub fn host_pod_read(&mut self, virtual_pod: &PodId, read: HostPodState) {
        self.host_pods.put(virtual_pod.uid.clone(), read);
    }

    fn is_overdue(&mut self, pod: &PodId, hold: Hold, now: Instant) -> bool {
        // A wait for any reason also gives a writer time to bring a final status. To refuse once more after a long wait
        // would cost as long again, because of vcluster's backoff.
        self.held_since.entry((pod.uid.clone(), Hold::FinalStatusUnseen)).or_insert(now);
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
        if hold != Hold::FinalStatusUnseen {
            let message = "vcluster's deletion of a pod waited too long, and goes ahead";
            about_pod!(warn, v.id, servers.host_pod_names(&v.id).first(), cause = %hold, "{message}");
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
        let spec = PodSpec::of(json.as_bytes());
        let last_read = self.deletions.lock().host_pods.get(&v.id.uid).copied();
        match last_read {
            // vcluster is following the deletion of a host pod that still runs.
            Some(HostPodState { is_terminating: true, is_finished: false }) => return None,
            Some(HostPodState { is_terminating: true, .. }) => {}
            // Even a host pod that was read may have entered vcluster's cache only after this reconcile looked for it.
            _ => match has_host_pod(&v.id, &spec, servers).await {
                Ok(true) => return Some(Hold::HostPodUnseen),
                Err(error) if last_read.is_none() && !error.is_lasting() => return Some(Hold::HostPodUnseen),
                _ => {}
            },
        }
        // A writer's watch sees every version of the host pod, where vcluster reads only the latest.
        let can_finish = matches!(&*spec.restart_policy, "Never" | "OnFailure");
        (can_finish && !v.status.is_finished()).then_some(Hold::FinalStatusUnseen)
    }
}

/// A host pod on another node does not count: vcluster is right to delete a virtual pod whose node differs.
async fn has_host_pod(v: &PodId, spec: &PodSpec, servers: &impl Servers) -> Result<bool, ServerError> {
    for name in servers.host_pod_names(v) {
        let Some(json) = servers.get_pod(Side::Host, &name).await? else { continue };
        if Pod::decode(&json).is_ok_and(|h| h.belongs_to.as_ref() == Some(v)) {
            return Ok(spec.node_name.is_empty() || spec.node_name == PodSpec::of(&json).node_name);
        }
    }
    Ok(false)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    node_name: String,
    restart_policy: String,
}

impl PodSpec {
    fn of(pod: &[u8]) -> Self {
        #[derive(Deserialize)]
        struct WirePod {
            spec: PodSpec,
        }
        serde_json::from_slice(pod).map(|WirePod { spec }| spec).unwrap_or_default()
    }
}
