//! True statuses by pod version. vcluster reads a pod right before it writes it, so few are needed.

use std::collections::HashMap;

use lru::LruCache;

use super::object::Object;
use crate::pod::Side;

const BUDGET_BYTES: usize = 6 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 320;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Version {
    side: Side,
    uid: String,
    resource_version: String,
}

impl Version {
    fn of(side: Side, pod: &Object) -> Self {
        Self { side, uid: pod.id.uid.clone(), resource_version: pod.resource_version.clone() }
    }

    fn weight(&self, status: &str) -> usize {
        ENTRY_OVERHEAD_BYTES + self.uid.len() + self.resource_version.len() + status.len()
    }
}

/// One version of a pod, as vcluster read it.
pub struct Read {
    pub status: Box<str>,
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
        if !self.reads.promote(&version) {
            self.bytes += version.weight(pod.status);
            while self.bytes > BUDGET_BYTES
                && let Some((oldest, read)) = self.reads.pop_lru()
            {
                self.bytes -= oldest.weight(&read.status);
                if oldest.side == Side::Virtual
                    && self.newest.get(&oldest.uid) == Some(&oldest.resource_version)
                {
                    self.newest.remove(&oldest.uid);
                }
            }
            self.reads.put(version, Read { status: pod.status.into(), rest: pod.digest_without_status() });
        }
        // Versions are decimal numbers.
        let is_older =
            |known: &String| (known.len(), known) < (pod.resource_version.len(), &pod.resource_version);
        if side == Side::Virtual && self.newest.get(&pod.id.uid).is_none_or(is_older) {
            self.newest.insert(pod.id.uid.clone(), pod.resource_version.clone());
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
    pub fn newest_virtual_status(&self, uid: &str) -> Option<&str> {
        let resource_version = self.newest.get(uid)?.clone();
        let version = Version { side: Side::Virtual, uid: uid.to_owned(), resource_version };
        self.reads.peek(&version).map(|read| &*read.status)
    }
}
