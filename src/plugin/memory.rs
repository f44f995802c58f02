//! The pods that vcluster has just read, by version. vcluster reads a pod right before it needs it, so few are kept.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use lru::LruCache;

use crate::sync::Side;

const BUDGET_BYTES: usize = 4 << 20;
/// vcluster's ten workers may still need this many, so a few huge pods do not push them out.
const IN_USE: usize = 64;
/// Holds both halves of the largest pod for each of those workers.
const LIMIT_BYTES: usize = 32 << 20;
/// The pod syncer's two reads come from vcluster's cache, so they are normally well under a millisecond apart.
const BETWEEN_READS: Duration = Duration::from_millis(20);

struct Newest {
    version: u64,
    /// Until when a read of the host pod may be about to follow.
    awaits_host_pod: Option<Instant>,
}

pub struct Memory {
    /// JSON, by side, UID and version.
    reads: LruCache<(Side, String, u64), Arc<str>>,
    /// The highest version among `reads` of each virtual pod, by UID. That need not be the version last read: a long
    /// list passes old versions to the hook well after the pod syncer has read new ones.
    newest: HashMap<String, Newest>,
    bytes: usize,
}

impl Memory {
    pub fn new() -> Self {
        Self { reads: LruCache::unbounded(), newest: HashMap::new(), bytes: 0 }
    }

    /// The first text seen for a version stays: a later read could carry the false status that we showed.
    pub fn remember(&mut self, side: Side, uid: &str, version: u64, json: &str, now: Instant) {
        if side == Side::Virtual && self.newest.get(uid).is_none_or(|newest| newest.version <= version) {
            self.newest
                .insert(uid.to_owned(), Newest { version, awaits_host_pod: Some(now + BETWEEN_READS) });
        }
        self.reads.get_or_insert((side, uid.to_owned(), version), || {
            self.bytes += json.len();
            json.into()
        });
        while self.bytes > if self.reads.len() > IN_USE { BUDGET_BYTES } else { LIMIT_BYTES }
            && let Some(((side, uid, version), json)) = self.reads.pop_lru()
        {
            self.bytes -= json.len();
            if side == Side::Virtual && self.newest.get(&uid).is_some_and(|newest| newest.version == version)
            {
                self.newest.remove(&uid);
            }
        }
    }

    /// Whether the pod syncer may hold an older version of this virtual pod, and be about to read the host pod.
    pub fn is_between_reads(&self, uid: &str, version: u64, now: Instant) -> bool {
        let older = self.newest.get(uid).filter(|newest| newest.version < version);
        older.and_then(|older| older.awaits_host_pod).is_some_and(|until| now < until)
    }

    /// Looks up the version that an update names, and makes it the newest, since the pod syncer holds that version.
    /// After a restore of etcd, it can be lower than a version seen before.
    pub fn take_for_update(&mut self, side: Side, uid: &str, version: u64) -> Option<Arc<str>> {
        let json = self.reads.get(&(side, uid.to_owned(), version))?.clone();
        if side == Side::Virtual {
            self.newest.insert(uid.to_owned(), Newest { version, awaits_host_pod: None });
        }
        Some(json)
    }

    /// For a read of the host pod. Does not count as a use, so a version that vcluster no longer reads is forgotten.
    pub fn newest_virtual_pod(&mut self, uid: &str) -> Option<Arc<str>> {
        let newest = self.newest.get_mut(uid)?;
        newest.awaits_host_pod = None;
        self.reads.peek(&(Side::Virtual, uid.to_owned(), newest.version)).cloned()
    }
}
