//! The reads that no write waits for: of skipped pods, and of pairs that the refresher doubts.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use super::{
    Context, Engine, Permit,
    action::{Action, Purpose, Read},
    cache::{Cached, Key},
};
use crate::sync::{
    pod::Side,
    rate_limit::{Rate, TokenBucket},
};

/// Pairs a second. Each pair costs one request to each cluster.
const RATE: Rate = Rate::new(10, 10);
/// Doubtful pairs are read for as long as they are not Ready, so over time they get far fewer requests. A watch that
/// has gone silent does not depend on these reads: it times out, and the pods are listed again.
const DOUBTFUL_RATE: Rate = Rate::every(Duration::from_millis(1500), 40);
/// How long the cache's guest has for its writes, once its pods have been read.
const GUEST_STAY: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Rechecks {
    keys: VecDeque<Key>,
    last: Option<Key>,
    pace: TokenBucket,
    doubtful_pace: TokenBucket,
    under_way: usize,
    /// `None` until the guest has been read.
    guest_leaves_at: Option<Instant>,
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
        let may_invite = matches!(context.permit, Permit::Granted { .. }) && context.watchers.all_live();
        loop {
            if self.rechecks.under_way > 0 {
                return None;
            }
            let mut ready_at = self.rechecks.pace.next(RATE, now).max(self.host_limiter.ready_at(now));
            let guest_leaves_at = self.end_overlong_stay(context);
            let invites = may_invite && guest_leaves_at.is_none() && self.cache.has_pods_to_invite();
            if !invites && self.readable_skipped_pod(context).is_none() {
                if self.rechecks.keys.is_empty() {
                    return guest_leaves_at;
                }
                ready_at = ready_at.max(self.rechecks.doubtful_pace.next(DOUBTFUL_RATE, now));
            }
            if ready_at > now {
                return Some(guest_leaves_at.map_or(ready_at, |at| at.min(ready_at)));
            }
            let reads =
                if invites { Some(self.reads_of_next_guest(context)) } else { self.next_reads(context) };
            let Some(reads) = reads else { return guest_leaves_at };
            self.rechecks.pace.take(RATE, now);
            self.rechecks.under_way += reads.len();
            if reads.iter().any(|read| read.side == Side::Host) {
                self.host_limiter.take(now);
            }
            self.actions.extend(reads.into_iter().map(Action::Read));
        }
    }

    /// Returns when the guest has to leave, if there still is one.
    fn end_overlong_stay(&mut self, context: &Context) -> Option<Instant> {
        let (guest, now) = (self.cache.guest()?.clone(), context.now.instant);
        let leaves_at = *self.rechecks.guest_leaves_at.get_or_insert(now + GUEST_STAY);
        if now < leaves_at {
            return Some(leaves_at);
        }
        self.cache.dismiss_guest(true);
        self.review(&guest, None, context);
        None
    }

    fn reads_of_next_guest(&mut self, context: &Context) -> Vec<Read> {
        self.rechecks.guest_leaves_at = None;
        let Some((key, record)) = self.cache.invite_guest() else { return Vec::new() };
        let skipped = record.waiting_for_room().map(|(_, cached)| cached);
        skipped.filter_map(|cached| Read::of(&key, cached, Purpose::Readmit, context)).collect()
    }

    fn is_readable(&self, cached: &Cached, context: &Context) -> bool {
        let is_paused = self.writers[cached.watch.side()].queue.is_paused(context.now.instant);
        context.watchers[cached.watch].is_live() && !is_paused
    }

    fn readable_skipped_pod(&self, context: &Context) -> Option<(&Key, &Cached)> {
        self.cache.readmissible().filter(|(_, cached)| self.is_readable(cached, context))
    }

    /// `None` if nothing that waits can be read now.
    fn next_reads(&mut self, context: &Context) -> Option<Vec<Read>> {
        if let Some((key, cached)) = self.readable_skipped_pod(context) {
            return Some(Read::of(key, cached, Purpose::Readmit, context).into_iter().collect());
        }
        let key = self.rechecks.keys.pop_front()?;
        self.rechecks.last = Some(key.clone());
        self.rechecks.doubtful_pace.take(DOUBTFUL_RATE, context.now.instant);
        let pods = Side::BOTH.into_iter().filter_map(|side| self.cache.record(&key)?.cached(side));
        let pods = pods.filter(|cached| self.is_readable(cached, context));
        Some(pods.filter_map(|cached| Read::of(&key, cached, Purpose::Recheck, context)).collect())
    }
}
