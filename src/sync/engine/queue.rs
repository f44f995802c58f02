//! A work queue for one direction: first in, first out, with each pod queued once and one request per pod at a time.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use strum::VariantArray;

/// After this many failures with no success between, the server is at fault and not the pods.
const OUTAGE_AFTER: u32 = 32;
const RETRY_SPACING_IN_OUTAGE: Duration = Duration::from_millis(100);

/// A kind of request. Each class but `Ordinary` has a limit, so that no class takes every worker or all memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, VariantArray)]
pub enum Class {
    /// A write that only corrects a receipt, or finds out whether the server stores a field. One pod finds out for all.
    FieldProbe,
    /// A request for a huge pod, which is in memory several times over meanwhile.
    Huge,
    /// A write whose last attempt failed after keeping a worker for seconds.
    Slow,
    /// A read from the host, on a worker that is meant for the virtual cluster.
    HostRead,
    Ordinary,
    /// A request that is not known to bring any change. These come last, so that they hold up none.
    Background,
}

/// Where a pod waits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// For a worker that may take this class.
    Ready(Class),
    /// For its turn among the retries, now that its backoff is over.
    Retry,
    /// For the permit or a watch to change.
    Parked,
}

struct Running {
    class: Class,
    /// The pod was added again while its request ran.
    dirty: bool,
}

#[derive(Default)]
pub struct WorkQueue<Key> {
    workers: usize,
    /// By place, and then in order of arrival.
    waiting: BTreeMap<(Place, u64), Key>,
    places: BTreeMap<Key, (Place, u64)>,
    arrivals: u64,
    ready: usize,
    running: BTreeMap<Key, Running>,
    timers: BTreeSet<(Instant, Key)>,
    /// When each pod's timer fires, and whether the timer is for a retry.
    due: BTreeMap<Key, (Instant, bool)>,
    failures_in_a_row: u32,
    next_retry: Option<Instant>,
    paused_until: Option<Instant>,
}

impl<Key: Clone + Default + Ord> WorkQueue<Key> {
    pub fn new(workers: u16) -> Self {
        Self { workers: workers.into(), ..Self::default() }
    }

    pub fn add(&mut self, key: &Key) {
        if let Some(running) = self.running.get_mut(key) {
            running.dirty = true;
        } else if !matches!(self.places.get(key), Some((Place::Ready(class), _)) if *class != Class::Background)
        {
            self.place(key, Place::Ready(Class::Ordinary));
        }
    }

    pub fn add_at(&mut self, key: &Key, at: Instant) {
        self.schedule(key, at, false);
    }

    /// Like [`Self::add_at`], but in an outage all retries together are held to a low rate.
    pub fn retry_at(&mut self, key: &Key, at: Instant) {
        self.schedule(key, at, true);
    }

    /// Queues the pod until a worker may take this class.
    pub fn add_for(&mut self, key: &Key, class: Class) {
        self.place(key, Place::Ready(class));
    }

    /// Queues the pod behind all others, unless it is due for a turn already.
    pub fn add_last(&mut self, key: &Key) {
        if !self.places.contains_key(key) && !self.due.contains_key(key) && !self.running.contains_key(key) {
            self.place(key, Place::Ready(Class::Background));
        }
    }

    pub fn park(&mut self, key: &Key) {
        self.place(key, Place::Parked);
    }

    pub fn unpark_all(&mut self) {
        while let Some(key) = self.take_first(Place::Parked) {
            self.add(&key);
        }
    }

    /// The pod needs nothing more.
    pub fn forget(&mut self, key: &Key) {
        self.leave(key);
        self.cancel_timer(key);
        self.running.entry(key.clone()).and_modify(|running| running.dirty = false);
    }

    /// The next pod to look at. `may_ask_host` says whether the host's rate limit has room.
    pub fn next(&mut self, may_ask_host: bool, now: Instant) -> Option<Key> {
        self.fire_timers(now);
        if self.is_paused(now) {
            return None;
        }
        let class = Class::VARIANTS.iter().find(|class| {
            self.first(Place::Ready(**class)).is_some() && self.has_room(**class, may_ask_host)
        })?;
        self.take_first(Place::Ready(*class))
    }

    pub fn has_room(&self, class: Class, may_ask_host: bool) -> bool {
        let limit = match class {
            Class::HostRead if !may_ask_host => 0,
            Class::FieldProbe | Class::Huge | Class::Background => 1,
            Class::Slow | Class::HostRead => self.workers.div_ceil(4),
            Class::Ordinary => return self.running.len() < self.workers,
        };
        self.running.len() < self.workers
            && self.running.values().filter(|running| running.class == class).count() < limit
    }

    /// The pod has a worker to itself until [`Self::done`].
    pub fn start(&mut self, key: &Key, class: Class) {
        self.running.insert(key.clone(), Running { class, dirty: false });
    }

    pub fn done(&mut self, key: &Key) {
        if self.running.remove(key).is_some_and(|running| running.dirty) {
            self.add(key);
        }
    }

    pub fn succeeded(&mut self) {
        self.failures_in_a_row = 0;
        self.next_retry = None;
    }

    /// A server that asks for a pause means all writes, not this one pod's.
    pub fn failed(&mut self, pause_until: Option<Instant>) {
        self.failures_in_a_row = self.failures_in_a_row.saturating_add(1);
        self.paused_until = self.paused_until.max(pause_until);
    }

    pub fn is_paused(&self, now: Instant) -> bool {
        self.paused_until.is_some_and(|until| until > now)
    }

    /// Pods that wait for a worker or have one.
    pub fn depth(&self) -> usize {
        self.ready + self.running.len()
    }

    pub fn has_waiting(&self) -> bool {
        self.ready > 0
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let retry = self.first(Place::Retry).map(|_| self.next_retry.unwrap_or(now));
        let resume = self.paused_until.filter(|until| *until > now);
        [self.timers.first().map(|(at, _)| *at), retry, resume].into_iter().flatten().min()
    }

    pub fn fire_timers(&mut self, now: Instant) {
        while let Some((_, key)) = self.timers.first().filter(|(at, _)| *at <= now).cloned() {
            let is_retry = self.cancel_timer(&key);
            if is_retry && !self.places.contains_key(&key) && !self.running.contains_key(&key) {
                self.place(&key, Place::Retry);
            } else {
                self.add(&key);
            }
        }
        while self.next_retry.is_none_or(|at| at <= now)
            && let Some(key) = self.take_first(Place::Retry)
        {
            self.add(&key);
            self.next_retry = (self.failures_in_a_row >= OUTAGE_AFTER).then(|| now + RETRY_SPACING_IN_OUTAGE);
        }
    }

    fn schedule(&mut self, key: &Key, at: Instant, is_retry: bool) {
        if self.due.get(key).is_none_or(|(earlier, _)| at < *earlier) {
            self.cancel_timer(key);
            self.due.insert(key.clone(), (at, is_retry));
            self.timers.insert((at, key.clone()));
        }
    }

    /// Returns whether the timer was for a retry.
    fn cancel_timer(&mut self, key: &Key) -> bool {
        let Some((at, is_retry)) = self.due.remove(key) else { return false };
        self.timers.remove(&(at, key.clone()));
        is_retry
    }

    fn place(&mut self, key: &Key, place: Place) {
        self.leave(key);
        self.arrivals += 1;
        self.ready += usize::from(matches!(place, Place::Ready(_)));
        self.places.insert(key.clone(), (place, self.arrivals));
        self.waiting.insert((place, self.arrivals), key.clone());
    }

    fn leave(&mut self, key: &Key) {
        if let Some(spot) = self.places.remove(key) {
            self.waiting.remove(&spot);
            self.ready -= usize::from(matches!(spot, (Place::Ready(_), _)));
        }
    }

    fn first(&self, place: Place) -> Option<&Key> {
        self.waiting.range((place, 0)..=(place, u64::MAX)).next().map(|(_, key)| key)
    }

    fn take_first(&mut self, place: Place) -> Option<Key> {
        let key = self.first(place)?.clone();
        self.leave(&key);
        Some(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::{PodId, engine::cache::Key};

    fn keys<const N: usize>() -> [Key; N] {
        std::array::from_fn(|number| Key::new(PodId { name: number.to_string(), ..PodId::default() }))
    }

    fn drain(queue: &mut WorkQueue<Key>, now: Instant) -> Vec<Key> {
        std::iter::from_fn(|| queue.next(true, now)).collect()
    }

    #[test]
    fn changes_coalesce_and_a_busy_pod_goes_to_the_back() {
        let ([hot, calm], queue, now) = (keys(), &mut WorkQueue::new(2), Instant::now());
        (0..3).for_each(|_| queue.add(&hot));
        assert_eq!(drain(queue, now), std::slice::from_ref(&hot));
        queue.start(&hot, Class::Ordinary);
        (0..3).for_each(|_| queue.add(&hot));
        assert_eq!(queue.next(true, now), None);
        queue.add(&calm);
        queue.done(&hot);
        assert_eq!(drain(queue, now), [calm, hot]);
    }

    #[test]
    fn a_pod_that_is_added_last_overtakes_none_and_loses_no_place() {
        let ([unsure, changed, later], queue, now) = (keys(), &mut WorkQueue::new(4), Instant::now());
        queue.add_last(&unsure);
        queue.add(&changed);
        queue.add_at(&later, now + Duration::from_secs(1));
        [&changed, &later].into_iter().for_each(|key| queue.add_last(key));
        assert_eq!(drain(queue, now), [changed, unsure]);
    }

    #[test]
    fn a_full_class_holds_up_no_other() {
        let ([first, second, plain], queue, now) = (keys(), &mut WorkQueue::new(4), Instant::now());
        queue.start(&first, Class::Slow);
        queue.add_for(&second, Class::Slow);
        queue.add(&plain);
        assert_eq!(drain(queue, now), [plain]);
        queue.done(&first);
        assert_eq!(drain(queue, now), [second]);
    }

    #[test]
    fn in_an_outage_retries_are_spaced_until_one_succeeds() {
        let (keys, queue, now) = (keys::<4>(), &mut WorkQueue::new(4), Instant::now());
        (0..OUTAGE_AFTER).for_each(|_| queue.failed(None));
        keys.iter().for_each(|key| queue.retry_at(key, now));
        assert_eq!(drain(queue, now).len(), 1);
        assert_eq!(queue.wake_at(now), Some(now + RETRY_SPACING_IN_OUTAGE));
        assert_eq!(drain(queue, now + RETRY_SPACING_IN_OUTAGE).len(), 1);
        queue.succeeded();
        assert_eq!(drain(queue, now + RETRY_SPACING_IN_OUTAGE).len(), 2);
    }
}
