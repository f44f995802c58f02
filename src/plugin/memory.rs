//! The pods that vcluster has just read, by version. vcluster reads a pod right before it needs it, so few are kept.

use std::{collections::HashMap, sync::Arc};

use lru::LruCache;

use crate::sync::pod::{RawObject, Side};

const BUDGET_BYTES: usize = 4 << 20;
/// vcluster's ten workers may still need this many, so a few huge pods do not push them out.
const IN_USE: usize = 64;
/// Holds both halves of the largest pod for each of those workers.
const LIMIT_BYTES: usize = 32 << 20;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct PodVersion {
    side: Side,
    pub uid: String,
    number: u64,
}

impl PodVersion {
    pub fn of(side: Side, pod: &RawObject) -> Option<Self> {
        Some(Self { side, uid: pod.id.uid.clone(), number: pod.version()? })
    }
}

pub struct Memory {
    /// As JSON.
    reads: LruCache<PodVersion, Arc<str>>,
    /// The highest version among `reads` of each virtual pod, by UID. That need not be the version last read: a long
    /// list passes old versions to the hook well after the pod syncer has read new ones.
    newest: HashMap<String, u64>,
    bytes: usize,
}

impl Default for Memory {
    fn default() -> Self {
        Self { reads: LruCache::unbounded(), newest: HashMap::new(), bytes: 0 }
    }
}

impl Memory {
    /// The first text seen for a version stays: a later read could carry the false status that we showed.
    pub fn remember(&mut self, version: PodVersion, json: &str) {
        if version.side == Side::Virtual {
            let newest = self.newest.entry(version.uid.clone()).or_default();
            *newest = version.number.max(*newest);
        }
        self.reads.get_or_insert(version, || {
            self.bytes += json.len();
            json.into()
        });
        while self.bytes > if self.reads.len() > IN_USE { BUDGET_BYTES } else { LIMIT_BYTES }
            && let Some((oldest, json)) = self.reads.pop_lru()
        {
            self.bytes -= json.len();
            if oldest.side == Side::Virtual && self.newest.get(&oldest.uid) == Some(&oldest.number) {
                self.newest.remove(&oldest.uid);
            }
        }
    }

    /// Looks up the version that an update names, and makes it the newest, since the pod syncer holds that version.
    /// After a restore of etcd, it can be lower than a version seen before.
    pub fn take_for_update(&mut self, version: PodVersion) -> Option<Arc<str>> {
        let json = self.reads.get(&version)?.clone();
        if version.side == Side::Virtual {
            self.newest.insert(version.uid, version.number);
        }
        Some(json)
    }

    /// Does not count as a use, so that a version which vcluster no longer reads is forgotten in time.
    pub fn newest_virtual_pod(&self, uid: &str) -> Option<Arc<str>> {
        let number = *self.newest.get(uid)?;
        self.reads.peek(&PodVersion { side: Side::Virtual, uid: uid.to_owned(), number }).cloned()
    }
}
