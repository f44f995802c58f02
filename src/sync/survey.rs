//! One walk over the store, which yields the summary and all that follows from it.

use std::{collections::BTreeSet, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::store::{Key, Record, Store};
use crate::{
    cluster::ApiError,
    plan::{Pair, Rules, Storable},
    pod::{PerSide, Side},
    report::{Reason, Summary, Verdict, events::Notice, explain},
};

/// Pairs between two pauses for the watches and writers: about a millisecond's work.
const STRIDE: usize = 32;
/// A change younger than this is on its way, not drift.
pub const IN_TRANSIT: Duration = Duration::from_secs(1);
/// One failed write is weather.
const LASTING_FAILURES: u32 = 3;

#[derive(Default)]
pub struct Survey {
    pub summary: Summary,
    pub notices: Vec<(Key, Notice)>,
    /// Pairs to read from the servers again, in order.
    pub doubtful: Vec<Key>,
    /// Pairs that need a write and that nothing has queued.
    pub overlooked: Vec<Key>,
    /// Last statuses of host pods whose virtual pod never appeared.
    pub undeliverable: Vec<Key>,
    failure: Option<ApiError>,
    oldest_drift: Option<(Duration, Key)>,
    unproven: PerSide<BTreeSet<String>>,
}

pub async fn walk(store: &Mutex<Store>, mut visit: impl FnMut(&mut Store, &Key)) {
    let mut keys = Vec::<Key>::new();
    loop {
        {
            let store = &mut *store.lock();
            keys = store.keys_after(keys.last().map(|key| &**key)).take(STRIDE).cloned().collect();
            keys.iter().for_each(|key| visit(store, key));
        }
        if keys.len() < STRIDE {
            return;
        }
        tokio::task::yield_now().await;
    }
}

impl Survey {
    pub async fn take(store: &Mutex<Store>, rules: &Rules) -> Self {
        let first = Self::pass(store, rules).await;
        // Without a write to tell, a field counts as storable once any pod of that cluster has it.
        let mut learned = false;
        for side in Side::BOTH.into_iter().filter(|side| !first.unproven[*side].is_empty()) {
            let paths = &first.unproven[side];
            walk(store, |store, key| {
                if let Some(pod) = store.record(key).and_then(|record| record.pod(side)) {
                    store.storable[side].observe(&pod.status, paths);
                }
            })
            .await;
            learned |= paths.iter().any(|path| store.lock().storable[side].stores(path).is_some());
        }
        if learned { Self::pass(store, rules).await } else { first }
    }

    async fn pass(store: &Mutex<Store>, rules: &Rules) -> Self {
        let mut survey = Self::default();
        walk(store, |store, key| {
            let (Some(record), now) = (store.record(key), Instant::now()) else { return };
            survey.summary.duplicated_on_host += i64::from(record.live_hosts() > 1);
            match record.pair() {
                Some(pair) => {
                    survey.add_state(key, record, &pair, rules);
                    survey.add_drift(key, record, &pair, rules, &store.storable, now);
                }
                None if now >= record.alone_from => survey.add_single(key, record),
                None => {}
            }
        })
        .await;
        survey
    }

    fn add_single(&mut self, key: &Key, record: &Record) {
        match (record.pod(Side::Virtual), record.pod(Side::Host)) {
            (Some(pod), _) | (_, Some(pod)) if pod.controlled_by_another => {}
            (Some(pod), _) if pod.is_terminating() || pod.status.is_finished() => {}
            (Some(pod), _) if let Some(reason) = explain::why_unscheduled(&pod) => {
                self.summary.add_unscheduled(key, reason);
            }
            (Some(_), _) => {
                self.summary.missing_on_host += 1;
                self.notices.push((key.clone(), Notice::HostPodMissing));
            }
            (None, _) if record.live_hosts() == 0 => self.undeliverable.push(key.clone()),
            (None, host) => {
                self.summary.orphaned_on_host += i64::from(host.is_some_and(|pod| !pod.is_terminating()))
            }
        }
    }

    fn add_state(&mut self, key: &Key, record: &Record, pair: &Pair, rules: &Rules) {
        self.summary.pairs += 1;
        let mut doubtful = !pair.host_pod.status.is_finished() && pair.claims.values().any(Option::is_none);
        if pair.host_pod.status.is_finished() {
            self.summary.finished += 1;
        } else if explain::is_ready(pair) {
            self.summary.ready += 1;
        } else {
            self.summary.add_not_ready(key, || explain::why_not_ready(pair));
            doubtful = true;
        }

        let mut failing = record.claims_retry.is_some();
        for side in Side::BOTH {
            let Some((error, count)) = record.lanes[side].failure() else { continue };
            failing = true;
            if count >= LASTING_FAILURES {
                self.notices.push((key.clone(), Notice::SyncFailing(side)));
                if self.failure.as_ref().is_none_or(|first| error.is_refusal() && !first.is_refusal()) {
                    self.failure = Some(error.clone());
                }
            }
        }
        self.summary.failing += i64::from(failing);
        if doubtful || failing {
            self.doubtful.push(key.clone());
        }

        let withheld = pair.withheld(rules);
        if withheld.hit_a_limit() {
            self.notices.push((key.clone(), Notice::ConditionsLimited));
        }
        if !withheld.reserved.is_empty() {
            self.notices.push((key.clone(), Notice::ConditionsReserved(withheld.reserved)));
        }
    }

    fn add_drift(
        &mut self,
        key: &Key,
        record: &Record,
        pair: &Pair,
        rules: &Rules,
        storable: &PerSide<Storable>,
        now: Instant,
    ) {
        let mut subjects = Vec::new();
        for side in Side::BOTH {
            let Some(update) = pair.plan(side, rules, &storable[side]) else { continue };
            self.unproven[side].extend(update.unproven);
            if update.subjects.is_empty() {
                continue;
            }
            let lane = &record.lanes[side];
            let age = match lane.drifted_since {
                // Each of our writes ends the drift for a moment, but not the quarrel.
                _ if lane.has_rival(now) => Duration::MAX,
                Some(since) => now - since,
                None => {
                    self.overlooked.push(key.clone());
                    IN_TRANSIT
                }
            };
            if age >= IN_TRANSIT {
                subjects.extend(update.subjects);
            }
            if self.oldest_drift.as_ref().is_none_or(|(oldest, _)| age > *oldest) {
                self.oldest_drift = Some((age, key.clone()));
            }
        }
        if !subjects.is_empty() {
            self.summary.add_drifted(key, &subjects);
        }
    }

    /// A tenant's own unready pods have no say in this.
    pub fn verdict(&self, lasting: Duration) -> Verdict {
        match (&self.failure, &self.oldest_drift) {
            (Some(error), _) => Verdict::cannot_write(error),
            (_, Some((age, pod))) if *age >= lasting => Verdict::new(
                Reason::LastingDrift,
                format!("pod status stays out of sync, for example on {pod}"),
            ),
            _ => Verdict::new(Reason::InSync, "pod status is in sync"),
        }
    }
}
