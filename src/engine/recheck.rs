//! Which pairs the refresher has read from the servers again, one at a time and in rotation.

use std::{collections::VecDeque, time::Instant};

use super::cache::Key;
use crate::api::pace::{Pace, Rate};

/// Pairs a second, each one request to either cluster.
const RATE: Rate = Rate::new(10, 10);

#[derive(Default)]
pub struct Rechecks {
    keys: VecDeque<Key>,
    last: Option<Key>,
    pace: Pace,
    under_way: usize,
}

impl Rechecks {
    /// `keys` is sorted. It is taken up where the old list was left, so that every pair gets its turn
    /// even when one refresh is too short for all.
    pub fn replace(&mut self, mut keys: Vec<Key>) {
        let done = keys.partition_point(|key| Some(key) <= self.last.as_ref());
        keys.rotate_left(done);
        self.keys = keys.into();
    }

    pub fn has_waiting(&self) -> bool {
        !self.keys.is_empty()
    }

    /// When the next reads may start. `None` while some are under way.
    pub fn ready_at(&self, now: Instant) -> Option<Instant> {
        (self.under_way == 0).then(|| self.pace.next(RATE, now))
    }

    pub fn next(&mut self) -> Option<Key> {
        self.last = Some(self.keys.pop_front()?);
        self.last.clone()
    }

    pub fn started(&mut self, reads: usize, now: Instant) {
        self.pace.take(RATE, now);
        self.under_way += reads;
    }

    pub fn read_done(&mut self) {
        self.under_way -= 1;
    }
}
