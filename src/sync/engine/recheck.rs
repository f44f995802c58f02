//! The reads that no write waits for: of the pairs that a refresh doubts, or has found skipped.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Context,
    action::{Action, Purpose, Read},
    cache::{Cache, Key},
    outbox::Outbox,
};
use crate::sync::{
    PerSide, Side,
    rate_limit::{Limiter, Rate, TokenBucket},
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

    /// Starts the next reads unless some are under way, and returns when to look for more.
    pub fn start_due(
        &mut self,
        cache: &Cache,
        outboxes: &PerSide<Outbox>,
        host_limiter: &mut Limiter,
        context: &Context,
        actions: &mut Vec<Action>,
    ) -> Option<Instant> {
        let now = context.now.instant;
        while self.under_way == 0 && !self.keys.is_empty() {
            let ready_at = self.pace.next(RATE, now).max(host_limiter.ready_at(now));
            if ready_at > now {
                return Some(ready_at);
            }
            let key = self.keys.pop_front()?;
            self.pace.take(RATE, now);
            host_limiter.take(now);
            for side in Side::BOTH {
                if let Some(cached) = cache.entry(&key).and_then(|entry| entry.cached(side))
                    && context.watchers[cached.watch].is_live()
                    && !outboxes[side].queue.is_paused(now)
                    && let Some(read) = Read::of(&key, cached, Purpose::Recheck, context)
                {
                    self.under_way += 1;
                    actions.push(Action::Read(read));
                }
            }
            self.last = Some(key);
        }
        None
    }
}
