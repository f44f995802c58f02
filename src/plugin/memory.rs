//! True statuses by pod version. vcluster reads a pod right before it writes it, so few are needed.

use std::collections::HashMap;

use lru::LruCache;

use super::{object::Object, resources::Resources};
use crate::sync::pod::{RawObject, Side};

const BUDGET_BYTES: usize = 6 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 320;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Version {
    side: Side,
    pub uid: String,
    resource_version: String,
}

impl Version {
    /// Reads no more than the first members of the metadata.
    pub fn of_virtual_pod(json: &str) -> Option<Self> {
        let RawObject { id, resource_version, .. } = RawObject::new(json.as_bytes()).ok()?;
        Some(Self { side: Side::Virtual, uid: id.uid, resource_version })
    }

    fn of(side: Side, pod: &Object) -> Self {
        Self { side, uid: pod.id.uid.clone(), resource_version: pod.resource_version.clone() }
    }

    fn weight(&self, read: &Read) -> usize {
        let text = self.uid.len() + self.resource_version.len() + read.status.len() + read.resources.bytes();
        ENTRY_OVERHEAD_BYTES + text
    }
}

/// One version of a pod, as vcluster read it.
pub struct Read {
    pub status: Box<str>,
    pub resources: Resources,
    pub is_terminating: bool,
    pub is_finished: bool,
    /// The digest of all but the status.
    pub rest: u64,
}

pub struct Memory {
    reads: LruCache<Version, Read>,
    /// The highest version among `reads` of each virtual pod, by UID. Not the last one read:
    /// a long list passes old versions to the hook well after the pod syncer has read new ones.
    newest: HashMap<String, String>,
    bytes: usize,
}

impl Default for Memory {
    fn default() -> Self {
        Self { reads: LruCache::unbounded(), newest: HashMap::new(), bytes: 0 }
    }
}

impl Memory {
    /// The first status seen for a version stays: a later one could be one that we put there.
    pub fn remember(&mut self, side: Side, pod: &Object) {
        let version = Version::of(side, pod);
        if self.read_again(&version) {
            return;
        }
        let read = Read {
            status: pod.status.into(),
            resources: pod.resources.clone(),
            is_terminating: pod.is_terminating,
            is_finished: pod.is_finished(),
            rest: pod.digest_without_status(),
        };
        self.bytes += version.weight(&read);
        while self.bytes > BUDGET_BYTES
            && let Some((oldest, forgotten)) = self.reads.pop_lru()
        {
            self.bytes -= oldest.weight(&forgotten);
            if oldest.side == Side::Virtual && self.newest.get(&oldest.uid) == Some(&oldest.resource_version)
            {
                self.newest.remove(&oldest.uid);
            }
        }
        self.note_if_newest(&version);
        self.reads.put(version, read);
    }

    /// Returns whether the version is known. Then this is all that [`Self::remember`] would do.
    pub fn read_again(&mut self, version: &Version) -> bool {
        let is_known = self.reads.promote(version);
        if is_known {
            self.note_if_newest(version);
        }
        is_known
    }

    fn note_if_newest(&mut self, Version { side, uid, resource_version }: &Version) {
        // Versions are decimal numbers.
        let is_older = |known: &String| (known.len(), known) < (resource_version.len(), resource_version);
        if *side == Side::Virtual && self.newest.get(uid).is_none_or(is_older) {
            self.newest.insert(uid.clone(), resource_version.clone());
        }
    }

    /// From now on the pod's status is shown on no host pod.
    pub fn forget(&mut self, side: Side, pod: &Object) {
        if side == Side::Virtual {
            self.newest.remove(&pod.id.uid);
        }
    }

    /// For an update, which also shows the version that the pod syncer holds. After a restore of etcd
    /// that is lower than one seen before.
    pub fn recall(&mut self, side: Side, pod: &Object) -> Option<&Read> {
        let read = self.reads.get(&Version::of(side, pod))?;
        if side == Side::Virtual {
            self.newest.insert(pod.id.uid.clone(), pod.resource_version.clone());
        }
        Some(read)
    }

    /// Does not count as a use, so that a version which vcluster no longer reads is forgotten in time.
    pub fn newest_virtual_pod(&self, uid: &str) -> Option<&Read> {
        let resource_version = self.newest.get(uid)?.clone();
        let version = Version { side: Side::Virtual, uid: uid.to_owned(), resource_version };
        self.reads.peek(&version)
    }
}
