//! A keyed queue for one direction: first in, first out, each pod once, and one worker to a pod.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, sleep_until},
};

use super::store::Key;

/// After this many failures with no success between, the server is at fault and not the pods.
const OUTAGE_AFTER: u32 = 32;
const RETRY_SPACING_IN_OUTAGE: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, PartialEq)]
enum Slot {
    Waiting,
    Running,
    RunningAndChanged,
}

#[derive(Default)]
struct State {
    order: VecDeque<Key>,
    slots: BTreeMap<Key, Slot>,
    timers: BTreeMap<Key, Instant>,
    /// Waiting for the gate to open.
    parked: BTreeSet<Key>,
    failures_in_a_row: u32,
    paused_until: Option<Instant>,
}

#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    waiting: Notify,
    retry_turn: tokio::sync::Mutex<()>,
}

impl Queue {
    pub fn push(&self, key: &Key) {
        let state = &mut *self.state.lock();
        match state.slots.entry(key.clone()) {
            Entry::Occupied(mut slot) if *slot.get() == Slot::Running => {
                *slot.get_mut() = Slot::RunningAndChanged
            }
            Entry::Occupied(_) => {}
            Entry::Vacant(slot) => {
                slot.insert(Slot::Waiting);
                state.order.push_back(key.clone());
                self.waiting.notify_one();
            }
        }
    }

    /// The caller has the key to itself until [`Self::done`].
    pub async fn next(&self) -> Key {
        loop {
            if let Some(key) = self.pop() {
                return key;
            }
            self.waiting.notified().await;
        }
    }

    fn pop(&self) -> Option<Key> {
        let mut state = self.state.lock();
        let key = state.order.pop_front()?;
        state.slots.insert(key.clone(), Slot::Running);
        state.parked.remove(&key);
        Some(key)
    }

    pub fn done(&self, key: &Key) {
        let changed = self.state.lock().slots.remove(key) == Some(Slot::RunningAndChanged);
        if changed {
            self.push(key);
        }
    }

    pub fn depth(&self) -> usize {
        self.state.lock().slots.len()
    }

    pub fn push_at(self: &Arc<Self>, key: &Key, at: Instant) {
        self.schedule(key, at, false);
    }

    /// Like [`Self::push_at`], but in an outage all retries together are held to a low rate.
    pub fn retry_at(self: &Arc<Self>, key: &Key, at: Instant) {
        self.schedule(key, at, true);
    }

    fn schedule(self: &Arc<Self>, key: &Key, at: Instant, retry: bool) {
        let mut state = self.state.lock();
        if state.timers.get(key).is_some_and(|earlier| *earlier <= at) {
            return;
        }
        state.timers.insert(key.clone(), at);
        let (queue, key) = (self.clone(), key.clone());
        tokio::spawn(async move {
            sleep_until(at).await;
            if retry {
                let _turn = queue.retry_turn.lock().await;
                if queue.state.lock().failures_in_a_row >= OUTAGE_AFTER {
                    sleep(RETRY_SPACING_IN_OUTAGE).await;
                }
            }
            let current = queue.state.lock().timers.get(&key) == Some(&at);
            if current {
                queue.state.lock().timers.remove(&key);
                queue.push(&key);
            }
        });
    }

    pub fn park(&self, key: &Key) {
        self.state.lock().parked.insert(key.clone());
    }

    pub fn unpark_all(&self) {
        let parked = std::mem::take(&mut self.state.lock().parked);
        parked.iter().for_each(|key| self.push(key));
    }

    pub fn forget(&self, key: &Key) {
        self.state.lock().parked.remove(key);
    }

    pub fn succeeded(&self) {
        self.state.lock().failures_in_a_row = 0;
    }

    /// A server that asks for a pause means all writes, not this one pod's.
    pub fn failed(&self, pause_until: Option<Instant>) {
        let mut state = self.state.lock();
        state.failures_in_a_row = state.failures_in_a_row.saturating_add(1);
        state.paused_until = state.paused_until.max(pause_until);
    }

    pub fn paused_until(&self, now: Instant) -> Option<Instant> {
        self.state.lock().paused_until.filter(|until| *until > now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pod::PodId;

    #[test]
    fn changes_coalesce_and_a_busy_pod_goes_to_the_back() {
        let [hot, calm] =
            ["hot", "calm"].map(|name| Arc::new(PodId { name: name.into(), ..PodId::default() }));
        let queue = Queue::default();
        (0..3).for_each(|_| queue.push(&hot));
        assert_eq!(queue.pop(), Some(hot.clone()));
        (0..3).for_each(|_| queue.push(&hot));
        assert_eq!(queue.pop(), None);
        queue.push(&calm);
        queue.done(&hot);
        assert_eq!([queue.pop(), queue.pop(), queue.pop()], [Some(calm), Some(hot), None]);
    }
}
