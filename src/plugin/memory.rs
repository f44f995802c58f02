//! True statuses by pod version. vcluster reads a pod right before it writes the pod, so few versions are needed.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use lru::LruCache;

use super::{object::HookPod, resources::Resources};
use crate::sync::pod::{RawObject, Side};

const BUDGET_BYTES: usize = 6 << 20;
/// A reconcile may still need what was read this recently, so a few huge pods do not push that out.
const IN_USE_FOR: Duration = Duration::from_secs(2);
/// Holds both halves of the largest pod for each of vcluster's ten workers.
const LIMIT_BYTES: usize = 32 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 320;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PodVersion {
    side: Side,
    pub uid: String,
    resource_version: String,
}

impl PodVersion {
    /// Reads no more than the first members of the metadata.
    pub fn of_virtual_pod(json: &str) -> Option<Self> {
        let RawObject { id, resource_version, .. } = RawObject::new(json.as_bytes()).ok()?;
        Some(Self { side: Side::Virtual, uid: id.uid, resource_version })
    }

    fn of(side: Side, pod: &HookPod) -> Self {
        Self { side, uid: pod.id.uid.clone(), resource_version: pod.resource_version.clone() }
    }

    fn weight(&self, read: &RememberedPod) -> usize {
        let text = self.uid.len() + self.resource_version.len() + read.status.len() + read.resources.bytes();
        ENTRY_OVERHEAD_BYTES + text
    }
}

/// One version of a pod, as vcluster read it.
pub struct RememberedPod {
    pub status: Box<str>,
    pub resources: Resources,
    pub is_terminating: bool,
    pub is_finished: bool,
    pub digest_without_status: u64,
    read_at: Instant,
}

pub struct Memory {
    reads: LruCache<PodVersion, RememberedPod>,
    /// The highest version among `reads` of each virtual pod, by UID. That need not be the version last read: a long
    /// list passes old versions to the hook well after the pod syncer has read new ones.
    newest: HashMap<String, String>,
    bytes: usize,
}

impl Default for Memory {
    fn default() -> Self {
        Self { reads: LruCache::unbounded(), newest: HashMap::new(), bytes: 0 }
    }
}

impl Memory {
    /// The first status seen for a version stays: a later read could carry the false status that we showed.
    pub fn remember(&mut self, side: Side, pod: &HookPod, now: Instant) {
        let version = PodVersion::of(side, pod);
        if self.read_again(&version, now) {
            return;
        }
        let read = RememberedPod {
            status: pod.status.into(),
            resources: pod.resources.clone(),
            is_terminating: pod.is_terminating,
            is_finished: pod.is_finished(),
            digest_without_status: pod.digest_without_status(),
            read_at: now,
        };
        self.bytes += version.weight(&read);
        while self.is_too_full(now)
            && let Some((oldest, forgotten)) = self.reads.pop_lru()
        {
            self.bytes -= oldest.weight(&forgotten);
            if oldest.side == Side::Virtual && self.newest.get(&oldest.uid) == Some(&oldest.resource_version)
            {
                self.newest.remove(&oldest.uid);
            }
        }
        self.track_newest(&version);
        self.reads.put(version, read);
    }

    fn is_too_full(&self, now: Instant) -> bool {
        let is_oldest_in_use =
            self.reads.peek_lru().is_some_and(|(_, oldest)| now - oldest.read_at < IN_USE_FOR);
        self.bytes > if is_oldest_in_use { LIMIT_BYTES } else { BUDGET_BYTES }
    }

    /// Returns whether the version is known. If so, [`Self::remember`] has nothing more to do for it.
    pub fn read_again(&mut self, version: &PodVersion, now: Instant) -> bool {
        let Some(read) = self.reads.get_mut(version) else { return false };
        read.read_at = now;
        self.track_newest(version);
        true
    }

    fn track_newest(&mut self, PodVersion { side, uid, resource_version }: &PodVersion) {
        // Versions are decimal numbers.
        let is_older = |known: &String| (known.len(), known) < (resource_version.len(), resource_version);
        if *side == Side::Virtual && self.newest.get(uid).is_none_or(is_older) {
            self.newest.insert(uid.clone(), resource_version.clone());
        }
    }

    /// From now on the pod's status is shown on no host pod.
    pub fn forget(&mut self, side: Side, pod: &HookPod) {
        if side == Side::Virtual {
            self.newest.remove(&pod.id.uid);
        }
    }

    /// Looks up the version that an update names, and makes it the newest, since the pod syncer holds that version.
    /// After a restore of etcd, it can be lower than a version seen before.
    pub fn recall(&mut self, side: Side, pod: &HookPod) -> Option<&RememberedPod> {
        let read = self.reads.get(&PodVersion::of(side, pod))?;
        if side == Side::Virtual {
            self.newest.insert(pod.id.uid.clone(), pod.resource_version.clone());
        }
        Some(read)
    }

    /// Does not count as a use, so that a version which vcluster no longer reads is forgotten in time.
    pub fn newest_virtual_pod(&self, uid: &str) -> Option<&RememberedPod> {
        let resource_version = self.newest.get(uid)?.clone();
        let version = PodVersion { side: Side::Virtual, uid: uid.to_owned(), resource_version };
        self.reads.peek(&version)
    }
}
