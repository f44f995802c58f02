//! True statuses by pod version. vcluster reads a pod right before it writes it, so few are needed.

use lru::LruCache;

use crate::pod::Side;

const BUDGET_BYTES: usize = 8 << 20;
const ENTRY_OVERHEAD_BYTES: usize = 192;

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Version {
    pub side: Side,
    pub uid: String,
    pub resource_version: String,
}

pub struct Memory {
    statuses: LruCache<Version, Box<str>>,
    bytes: usize,
}

fn weight(version: &Version, status: &str) -> usize {
    ENTRY_OVERHEAD_BYTES + version.uid.len() + version.resource_version.len() + status.len()
}

impl Default for Memory {
    fn default() -> Self {
        Self { statuses: LruCache::unbounded(), bytes: 0 }
    }
}

impl Memory {
    /// The first status seen for a version stays: a later one could be one that we blanked.
    pub fn remember(&mut self, version: Version, status: &str) {
        if self.statuses.promote(&version) {
            return;
        }
        self.bytes += weight(&version, status);
        while self.bytes > BUDGET_BYTES
            && let Some((oldest, status)) = self.statuses.pop_lru()
        {
            self.bytes -= weight(&oldest, &status);
        }
        self.statuses.put(version, status.into());
    }

    pub fn recall(&mut self, version: &Version) -> Option<&str> {
        self.statuses.get(version).map(|status| &**status)
    }
}
