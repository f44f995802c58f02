//! The reads that no write waits for: of the pairs that a refresh doubts, or has found skipped.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Context, Engine,
    action::{Action, Purpose, Read},
    cache::{Cached, Key},
};
use crate::sync::{
    pod::Side,
    rate_limit::{Rate, TokenBucket},
};

/// Each pair costs one request to each cluster, for as long as it is not Ready. A watch that has gone silent does not
/// depend on these reads: it times out, and the pods are listed again.
const RATE: Rate = Rate::every(Duration::from_millis(1500), 40);

#[derive(Default)]
pub struct Rechecks {
    keys: VecDeque<Key>,
    last: Option<Key>,
    pace: TokenBucket,
    under_way: usize,
}

impl Rechecks {
    /// `keys` is sorted. The rotation goes on after the last key that was read, so that every pair gets its turn even
    /// when one refresh interval is too short for all.
    pub fn replace(&mut self, mut keys: Vec<Key>) {
        let done = keys.partition_point(|key| Some(key) <= self.last.as_ref());
        keys.rotate_left(done);
        self.keys = keys.into();
    }

    pub fn read_done(&mut self) {
        self.under_way -= 1;
    }
}

impl Engine {
    /// Starts the next reads unless some are under way, and returns when to look for more.
    pub(super) fn recheck(&mut self, context: &Context) -> Option<Instant> {
        let now = context.now.instant;
        while self.rechecks.under_way == 0 && !self.rechecks.keys.is_empty() {
            let ready_at = self.rechecks.pace.next(RATE, now).max(self.host_limiter.ready_at(now));
            if ready_at > now {
                return Some(ready_at);
            }
            let key = self.rechecks.keys.pop_front()?;
            self.rechecks.pace.take(RATE, now);
            self.host_limiter.take(now);
            for side in Side::BOTH {
                if let Some(cached) = self.cache.entry(&key).and_then(|entry| entry.cached(side))
                    && self.is_readable(cached, context)
                    && let Some(read) = Read::of(&key, cached, Purpose::Recheck, context)
                {
                    self.rechecks.under_way += 1;
                    self.actions.push(Action::Read(read));
                }
            }
            self.rechecks.last = Some(key);
        }
        None
    }

    fn is_readable(&self, cached: &Cached, context: &Context) -> bool {
        let is_paused = self.outboxes[cached.watch.side()].queue.is_paused(context.now.instant);
        context.watchers[cached.watch].is_live() && !is_paused
    }
}
