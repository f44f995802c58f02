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

use super::{hooks::Hooks, servers::Servers};
use crate::pod::{Pod, PodId, Side};

/// A reconcile reads the host pod just before it deletes. For a pod that was forgotten, the host is asked.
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

pub struct Deletions {
    /// By the UID of each virtual pod whose host pod vcluster has read: whether that was terminating unfinished.
    host_pods: LruCache<String, bool>,
    held_since: BTreeMap<(String, Hold), Instant>,
}

impl Default for Deletions {
    fn default() -> Self {
        Self { host_pods: LruCache::new(HOST_PODS_REMEMBERED), held_since: BTreeMap::new() }
    }
}

impl Deletions {
    pub fn host_pod_read(&mut self, virtual_pod: &PodId, is_cut_short: bool) {
        self.host_pods.put(virtual_pod.uid.clone(), is_cut_short);
    }

    fn is_overdue(&mut self, pod: &PodId, hold: Hold, now: Instant) -> bool {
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
        let host_pod_is_cut_short = self.deletions.lock().host_pods.get(&v.id.uid).copied();
        if host_pod_is_cut_short.is_none() && may_have_host_pod(&v.id, servers).await {
            return Some(Hold::HostPodUnseen);
        }
        // A writer's watch sees every version of the host pod, where vcluster reads only the latest.
        let may_have_finished = host_pod_is_cut_short != Some(true) && can_finish(json);
        (may_have_finished && !v.status.is_finished()).then_some(Hold::EndUnseen)
    }
}

async fn may_have_host_pod(v: &PodId, servers: &impl Servers) -> bool {
    for name in servers.host_pod_names(v) {
        match servers.get_pod(Side::Host, &name).await {
            Ok(Some(json)) if belongs_to(&json).as_ref() == Some(v) => return true,
            Err(error) if !error.is_lasting() => return true,
            _ => {}
        }
    }
    false
}

fn belongs_to(host_pod: &[u8]) -> Option<PodId> {
    Pod::decode(host_pod).ok()?.belongs_to
}

fn can_finish(pod: &str) -> bool {
    #[derive(Deserialize)]
    struct Wire<'a> {
        #[serde(borrow)]
        spec: Spec<'a>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Spec<'a> {
        restart_policy: &'a str,
    }
    serde_json::from_str::<Wire>(pod).is_ok_and(|pod| pod.spec.restart_policy != "Always")
}
