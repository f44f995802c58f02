//! The reads of single objects. None is on the path of an ordinary change.

use tokio::{sync::watch, time::Instant};

use super::{
    Syncer,
    lane::Lane,
    store::{Key, Record},
};
use crate::{
    cluster::{
        pace::{Limiter, Rate},
        retry,
    },
    plan::Pair,
    pod::Side,
};

/// Pairs a second, each one request to either cluster.
const SECOND_LOOKS: Rate = Rate::new(10, 10);

impl Syncer {
    /// Runs for ever. `wanted` is sorted, and a new list is taken up where the old one was left,
    /// so that every pair gets its turn even when one refresh is too short for all.
    pub(super) async fn look_again(&self, mut wanted: watch::Receiver<Vec<Key>>) {
        let limiter = Limiter::new(SECOND_LOOKS);
        let mut last: Option<Key> = None;
        while wanted.changed().await.is_ok() {
            let mut keys = wanted.borrow_and_update().clone();
            let done = keys.partition_point(|key| Some(key) <= last.as_ref());
            keys.rotate_left(done);
            for key in keys {
                limiter.turn().await;
                self.look_again_at(&key).await;
                last = Some(key);
                if wanted.has_changed().unwrap_or(true) {
                    break;
                }
            }
        }
    }

    async fn look_again_at(&self, key: &Key) {
        for side in Side::BOTH {
            if side == Side::Host {
                self.host_limiter.turn().await;
            }
            self.reread(side, key).await;
        }
        let store = &mut *self.store.lock();
        let Some(record) = store.record_mut(key) else { return };
        // A claim may have been given its virtual name since.
        if record.claims.extract_if(.., |_, name| name.is_none()).count() > 0 {
            self.review(store, key);
        }
    }

    async fn reread(&self, side: Side, key: &Key) {
        let cached =
            self.store.lock().record(key).and_then(|record| Some((record.pod(side)?, record.feed(side)?)));
        let Some((cached, feed)) = cached else { return };
        if !self.gate.read().is_live(feed) || self.queues[side].paused_until(Instant::now()).is_some() {
            return;
        }
        match self.clusters.api[side].get_pod(&cached.id).await {
            Ok(pod) => self.absorb(&mut self.store.lock(), side, &cached.id, cached.resource_version, pod),
            Err(error) => self.repeats.warn(&error, "cannot read a pod again"),
        }
    }

    /// After a conflict that the watch has not explained in time.
    pub(super) async fn reread_outdated(&self, side: Side, key: &Key) {
        self.reread(side, key).await;
        self.store.lock().with_lane(side, key, Lane::read_again);
        self.queues[side].push(key);
    }

    /// Status goes up without claims that cannot be read now, rather than wait for them.
    pub(super) fn claims_are_due(&self, key: &Key, record: &Record, pair: &Pair, now: Instant) -> bool {
        if pair.unresolved_claims().is_empty() {
            return false;
        }
        if let Some((_, at)) = record.claims_retry.filter(|(_, at)| now < *at) {
            self.queues[Side::Virtual].retry_at(key, at);
            return false;
        }
        let host_is_live = record.feed(Side::Host).is_some_and(|feed| self.gate.read().is_live(feed));
        if !host_is_live {
            self.queues[Side::Virtual].park(key);
        }
        host_is_live
    }

    pub(super) async fn read_claims(&self, key: &Key, pair: &Pair) {
        for name in pair.unresolved_claims() {
            self.host_limiter.turn().await;
            let result =
                self.clusters.api[Side::Host].claim_virtual_name(&pair.host_pod.id.namespace, &name).await;
            let mut store = self.store.lock();
            let Some(record) = store.record_mut(key) else { return };
            match result {
                Ok(virtual_name) => {
                    record.claims.insert(name, virtual_name);
                    record.claims_retry = None;
                }
                Err(error) => {
                    let earlier = record.claims_retry.map_or(0, |(count, _)| count);
                    record.claims_retry =
                        Some((earlier.saturating_add(1), Instant::now() + retry::POD.delay(earlier)));
                    return self
                        .repeats
                        .warn(&error, "cannot read a resource claim; its name stays off the virtual pod");
                }
            }
        }
    }
}
