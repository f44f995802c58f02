//! One walk over the unsettled records of the cache, a stride at a time. It only looks, and returns what it found.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use super::{
    cache::{Cache, Cached, Key, Ledger, Record, Settled, State},
    write_state::WriteState,
    writer::{LASTING_FAILURES, SLOW_WRITE, Writer},
};
use crate::sync::{
    ApiError, Now,
    health::{Reason, Summary, TenantEvent, Verdict, explain},
    plan::{Pair, Rules, Storable},
    pod::{PerSide, Side},
};

/// Records between two pauses for the watches and writes: about a millisecond's work.
const STRIDE: usize = 32;
/// A change younger than this is on its way, not drift.
pub const IN_TRANSIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Findings {
    pub summary: Summary,
    pub tenant_events: Vec<(Key, TenantEvent)>,
    /// Pairs to read from the servers again, in order.
    pub(super) doubtful: Vec<Key>,
    /// Pairs that need a write and that nothing has queued, or with a refusal that nothing has reported.
    pub(super) overlooked: Vec<Key>,
    /// Last statuses of host pods whose virtual pod never appeared.
    pub(super) undeliverable: Vec<Key>,
    failure: Option<ApiError>,
    slow: Option<Side>,
    oldest_drift: Option<(Duration, Key)>,
    unconfirmed: PerSide<BTreeSet<String>>,
}

enum Pass {
    Compare {
        done: usize,
        again: bool,
    },
    /// Without a write to tell, a field counts as storable once any pod of that cluster has it.
    FindStoredFields {
        after: Option<Key>,
    },
}

pub struct Scan {
    pass: Pass,
    /// The unsettled records, and the counts of all others, as of one moment: so each pair counts once.
    keys: Vec<Key>,
    others: Summary,
    /// The scan's own copy: what it presumes must not change what is written.
    storable: PerSide<Storable>,
    findings: Findings,
    settled: Vec<(Key, Settled)>,
}

/// What a scan looks at. `status` has no writers.
pub struct View<'a> {
    pub cache: &'a Cache,
    pub writers: Option<&'a PerSide<Writer>>,
    pub rules: Option<&'a Rules>,
    pub beside_vcluster: bool,
    pub virtual_scheduler: bool,
    pub now: Now,
}

impl Scan {
    pub fn new(cache: &Cache, storable: PerSide<Storable>) -> Self {
        let &Ledger { ref unsettled, ready, finished } = cache.ledger();
        let others = Summary { pairs: ready + finished, ready, finished, ..Summary::default() };
        Self {
            pass: Pass::Compare { done: 0, again: false },
            keys: unsettled.iter().cloned().collect(),
            findings: Findings { summary: others.clone(), ..Findings::default() },
            others,
            storable,
            settled: Vec::new(),
        }
    }

    pub fn storable(&self) -> &PerSide<Storable> {
        &self.storable
    }

    /// What the last stride found settled. That holds only until the cache next changes.
    pub fn settled(&self) -> &[(Key, Settled)] {
        &self.settled
    }

    /// Takes one stride, and returns the findings after the last.
    pub fn step(&mut self, view: &View) -> Option<Findings> {
        self.settled.clear();
        self.pass = match &self.pass {
            &Pass::Compare { done, again } => match self.compare(done, view) {
                done if done < self.keys.len() => Pass::Compare { done, again },
                _ if !again && self.unconfirmed().next().is_some() => Pass::FindStoredFields { after: None },
                _ => return Some(self.conclude(view)),
            },
            Pass::FindStoredFields { after } => {
                let stride: Vec<_> = view.cache.records_after(after.as_deref()).take(STRIDE).collect();
                stride.iter().for_each(|(_, record)| self.find_stored_fields(record));
                match stride.get(STRIDE - 1) {
                    Some(&(last, _)) => Pass::FindStoredFields { after: Some(last.clone()) },
                    None if self
                        .unconfirmed()
                        .any(|(side, path)| self.storable[side].stores(path).is_some()) =>
                    {
                        self.findings = Findings { summary: self.others.clone(), ..Findings::default() };
                        Pass::Compare { done: 0, again: true }
                    }
                    None => return Some(self.conclude(view)),
                }
            }
        };
        None
    }

    /// Returns how many keys are done now.
    fn compare(&mut self, done: usize, view: &View) -> usize {
        let until = self.keys.len().min(done + STRIDE);
        for key in &self.keys[done..until] {
            let Some(record) = view.cache.record(key) else { continue };
            let settled = self.findings.add(key, record, &self.storable, view);
            self.settled.extend(settled.map(|settled| (key.clone(), settled)));
        }
        until
    }

    fn unconfirmed(&self) -> impl Iterator<Item = (Side, &String)> {
        Side::BOTH
            .into_iter()
            .flat_map(|side| self.findings.unconfirmed[side].iter().map(move |path| (side, path)))
    }

    fn conclude(&mut self, view: &View) -> Findings {
        let is_slow =
            |side: &Side| view.writers.is_some_and(|writers| writers[*side].is_slow(view.now.instant));
        Findings { slow: Side::BOTH.into_iter().find(is_slow), ..std::mem::take(&mut self.findings) }
    }

    fn find_stored_fields(&mut self, record: &Record) {
        for side in Side::BOTH.into_iter().filter(|side| !self.findings.unconfirmed[*side].is_empty()) {
            if let Some(pod) = record.pod(side) {
                self.storable[side].observe(&pod.status, &self.findings.unconfirmed[side]);
            }
        }
    }
}

impl Findings {
    fn add(
        &mut self,
        key: &Key,
        record: &Record,
        storable: &PerSide<Storable>,
        view: &View,
    ) -> Option<Settled> {
        let states = PerSide::new(|side| view.writers.and_then(|writers| writers[side].state(key)));
        let failing = self.add_failures(key, &states);
        self.summary.duplicated_on_host += i64::from(record.live_hosts() > 1);
        match record.state(None, view.beside_vcluster) {
            State::Pair(pair) => {
                let settled = self.add_pair(key, &pair, failing, view.rules);
                let needs_write = self.add_drift(key, &pair, &states, storable, view);
                return settled.filter(|_| !needs_write && !pair.host_gone && record.live_hosts() == 1);
            }
            State::Skipped => self.summary.add_skipped(key),
            State::AnotherControllers => {}
            State::VirtualOnly(pod) if pod.is_terminating() || pod.status.is_finished() => {}
            State::VirtualOnly(pod)
                if let Some(reason) = explain::why_unscheduled(&pod, view.virtual_scheduler) =>
            {
                self.summary.add_unscheduled(key, reason);
            }
            _ if view.now.instant < record.alone_from => {}
            State::VirtualOnly(_) => {
                self.summary.add_missing(key);
                self.tenant_events.push((key.clone(), TenantEvent::HostPodMissing));
            }
            State::HostOnly { terminating } => {
                let host_pod = record.cached(Side::Host).filter(|_| !terminating).and_then(Cached::id);
                host_pod.inspect(|host_pod| self.summary.add_orphaned(host_pod));
            }
            State::LastStatusOnly => self.undeliverable.push(key.clone()),
        }
        None
    }

    fn add_failures(&mut self, key: &Key, states: &PerSide<Option<&WriteState>>) -> bool {
        let mut failing = states[Side::Virtual].is_some_and(|state| state.claims_retry.is_some());
        for side in Side::BOTH {
            let Some((error, count)) = states[side].and_then(WriteState::failure) else { continue };
            failing = true;
            if count >= LASTING_FAILURES {
                self.tenant_events.push((key.clone(), TenantEvent::SyncFailing(side)));
                if self.failure.as_ref().is_none_or(|first| error.is_refusal() && !first.is_refusal()) {
                    self.failure = Some(error.clone());
                }
            }
        }
        self.summary.failing += i64::from(failing);
        failing
    }

    /// Returns what the pair counts as, if there is no more to say of it.
    fn add_pair(&mut self, key: &Key, pair: &Pair, failing: bool, rules: Option<&Rules>) -> Option<Settled> {
        self.summary.pairs += 1;
        let counted = if pair.host_pod.status.is_finished() {
            self.summary.finished += 1;
            Some(Settled::Finished)
        } else if explain::is_ready(pair) {
            self.summary.ready += 1;
            pair.claims.values().all(Option::is_some).then_some(Settled::Ready)
        } else {
            self.summary.add_not_ready(key, || explain::why_not_ready(pair));
            None
        };
        let sound = counted.filter(|_| !failing);
        if sound.is_none() {
            self.doubtful.push(key.clone());
        }

        let (withheld, tenant_events) = (pair.withheld(rules), self.tenant_events.len());
        if withheld.hit_a_limit() {
            self.tenant_events.push((key.clone(), TenantEvent::ConditionsLimited));
        }
        let refused: Vec<_> = pair.refusals(rules).into_iter().map(|refusal| refusal.kind).collect();
        if refused.iter().any(|kind| pair.history.is_refusal_news(kind)) {
            self.overlooked.push(key.clone());
        }
        if !refused.is_empty() {
            self.tenant_events.push((key.clone(), TenantEvent::ConditionsRefused(refused)));
        }
        sound.filter(|_| self.tenant_events.len() == tenant_events)
    }

    /// Returns whether either side needs a write.
    fn add_drift(
        &mut self,
        key: &Key,
        pair: &Pair,
        states: &PerSide<Option<&WriteState>>,
        storable: &PerSide<Storable>,
        view: &View,
    ) -> bool {
        let (mut subjects, mut needs_write) = (Vec::new(), false);
        for side in Side::BOTH {
            let Some(update) = pair.plan(side, view.rules, &storable[side]) else { continue };
            needs_write = true;
            self.unconfirmed[side].extend(update.unconfirmed);
            if update.subjects.is_empty() {
                continue;
            }
            let age = drift_age(states[side], view.now.instant).unwrap_or_else(|| {
                self.overlooked.push(key.clone());
                IN_TRANSIT
            });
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
        needs_write
    }

    /// A tenant's own unready pods have no say in this.
    pub fn verdict(&self, lasting: Duration) -> Verdict {
        match (&self.failure, self.slow, &self.oldest_drift) {
            (Some(error), ..) => Verdict::cannot_write(error),
            (_, Some(side), _) => Verdict::slow_writes(side, SLOW_WRITE),
            (.., Some((age, pod))) if *age >= lasting => Verdict::new(
                Reason::LastingDrift,
                format!("pod status stays out of sync, for example on {pod}"),
            ),
            _ if let Some(pod) = self.summary.skipped_pods.first() => Verdict::new(
                Reason::PodsSkipped,
                format!("pods are too large to keep in memory, or cannot be decoded, for example {pod}"),
            ),
            _ if self.summary.control_plane_pods == Some(0) => Verdict::new(
                Reason::InSync,
                "pod status is in sync, but no control-plane pod matches the selector, so rollouts are not guarded",
            ),
            _ => Verdict::new(Reason::InSync, "pod status is in sync"),
        }
    }
}

fn drift_age(state: Option<&WriteState>, now: Instant) -> Option<Duration> {
    // Each of our writes ends the drift for a moment, but a rival brings it back.
    if state?.has_rival(now) { Some(Duration::MAX) } else { state?.drifted_since.map(|since| now - since) }
}

#[cfg(test)]
mod tests;
