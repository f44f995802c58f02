//! Which entries a refresh has to look at.

use std::collections::BTreeSet;

use super::{Entry, Key};

/// All that a refresh would say about a pair, until the pair's entry changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Settled {
    Ready,
    Finished,
}

#[derive(Default)]
pub struct Ledger {
    pub unsettled: BTreeSet<Key>,
    pub ready: i64,
    pub finished: i64,
}

impl Ledger {
    pub(super) fn set(&mut self, key: &Key, entry: &mut Entry, settled: Option<Settled>) {
        if entry.settled == settled {
            return;
        }
        match entry.settled {
            Some(before) => *self.count(before) -= 1,
            None => drop(self.unsettled.remove(key)),
        }
        entry.settled = settled;
        match settled {
            Some(settled) => *self.count(settled) += 1,
            None => drop(self.unsettled.insert(key.clone())),
        }
    }

    fn count(&mut self, settled: Settled) -> &mut i64 {
        match settled {
            Settled::Ready => &mut self.ready,
            Settled::Finished => &mut self.finished,
        }
    }
}
