//! One walk over the unsettled entries of the cache, a stride at a time. A scan changes nothing, and returns findings.

use std::time::{Duration, Instant};

use super::{
    cache::{Cache, Cached, Entry, EntryState, Key, Settled},
    outbox::{LASTING_FAILURES, Outbox, SLOW_WRITE},
    write_state::WriteState,
};
use crate::sync::{
    ApiError, Now, Pair, PerSide, Rules, Side,
    health::{
        Reason, Summary, TenantEvent, Verdict, explain,
        gates::{self, GateOf, Wait},
    },
    plan::{self, Storable, Update, refusals},
};

/// Entries between two pauses for the watches and writes: about a millisecond's work.
const STRIDE: usize = 32;
/// A change younger than this is on its way, not drift.
pub const IN_TRANSIT: Duration = Duration::from_secs(1);
/// For how many seconds a gate must have held a pod before its tenant is told, and before the summary counts it.
const HELD_UNTIL_EVENT: i64 = 30;
const HELD_UNTIL_COUNTED: i64 = 300;

#[derive(Default)]
pub struct Findings {
    pub summary: Summary,
    /// Pods that should have a counterpart and have none, however young they are.
    pub alone: PerSide<usize>,
    pub tenant_events: Vec<(Key, TenantEvent)>,
    /// Pairs to read from the servers again, in order.
    pub(super) doubtful: Vec<Key>,
    /// Pairs that need a write that nothing has queued.
    pub(super) overlooked: Vec<Key>,
    /// Pairs with a refusal that nothing has reported.
    pub(super) unreported: Vec<Key>,
    /// Deleted host pods whose final status has no virtual pod to go to.
    pub(super) undeliverable: Vec<Key>,
    failure: Option<ApiError>,
    slow: Option<Side>,
    oldest_drift: Option<(Duration, Key)>,
}

pub struct Scan {
    /// The entries that were unsettled when the scan began, and that it has yet to look at. All others were counted
    /// at that moment, so each pair counts once.
    keys: std::vec::IntoIter<Key>,
    findings: Findings,
    /// The pairs that the last stride found settled. Valid only until the cache next changes.
    pub(super) settled: Vec<(Key, Settled)>,
}

/// What a scan looks at. The `status` command has no outboxes.
pub struct View<'a> {
    pub cache: &'a Cache,
    pub outboxes: Option<&'a PerSide<Outbox>>,
    pub rules: &'a Rules,
    pub beside_vcluster: bool,
    pub virtual_scheduler: bool,
    pub now: Now,
}

impl View<'_> {
    /// The write that `side` needs. Without an outbox, no field is known to be storable that an older server may drop.
    fn plan(&self, pair: &Pair, side: Side) -> Option<Update> {
        match self.outboxes {
            Some(outboxes) => pair.plan(side, Some(self.rules), &outboxes[side].storable),
            None => pair.plan(side, Some(self.rules), &Storable::default()),
        }
    }
}

impl Scan {
    /// Adds to `summary`, which may count other pods already.
    pub fn new(cache: &Cache, mut summary: Summary) -> Self {
        let mut keys = Vec::new();
        for (key, entry) in cache.entries() {
            match entry.settled {
                Some(Settled::Ready) => summary.ready += 1,
                Some(Settled::Finished) => summary.finished += 1,
                None => keys.push(key.clone()),
            }
            summary.pairs += i64::from(entry.settled.is_some());
        }
        let findings = Findings { summary, ..Findings::default() };
        Self { keys: keys.into_iter(), findings, settled: Vec::new() }
    }

    /// Takes one stride, and returns the findings after the last.
    pub fn step(&mut self, view: &View) -> Option<Findings> {
        self.settled.clear();
        for key in self.keys.by_ref().take(STRIDE) {
            let Some(entry) = view.cache.entry(&key) else { continue };
            if let Some(settled) = self.findings.add(&key, entry, view) {
                self.settled.push((key, settled));
            }
        }
        if self.keys.len() > 0 {
            return None;
        }
        let is_slow =
            |side: &Side| view.outboxes.is_some_and(|outboxes| outboxes[*side].is_slow(view.now.instant));
        Some(Findings { slow: Side::BOTH.into_iter().find(is_slow), ..std::mem::take(&mut self.findings) })
    }
}

impl Findings {
    fn add(&mut self, key: &Key, entry: &Entry, view: &View) -> Option<Settled> {
        let states = PerSide::from_fn(|side| view.outboxes.and_then(|outboxes| outboxes[side].state(key)));
        let failing = self.add_failures(key, &states);
        self.summary.duplicated_on_host += i64::from(entry.live_hosts() > 1);
        let is_overdue = view.now.instant >= entry.alone_from;
        match entry.state(None, view.beside_vcluster) {
            EntryState::Pair(pair) => {
                let settled = self.add_pair(key, &pair, failing, view);
                let needs_write = self.add_drift(key, &pair, &states, view);
                if !needs_write && !pair.host_gone && entry.live_hosts() == 1 {
                    return settled;
                }
            }
            EntryState::Skipped => {
                self.summary.add_skipped(key);
                // There may be room for it by now.
                self.doubtful.push(key.clone());
            }
            EntryState::VirtualOnly(pod) if pod.is_terminating() || pod.status.is_finished() => {}
            EntryState::VirtualOnly(pod)
                if let Some(reason) = explain::why_unscheduled(&pod, view.virtual_scheduler) =>
            {
                self.summary.add_unscheduled(key, reason);
            }
            EntryState::VirtualOnly(_) => {
                self.alone[Side::Virtual] += 1;
                if is_overdue {
                    self.summary.add_missing(key);
                    self.tenant_events.push((key.clone(), TenantEvent::HostPodMissing));
                }
            }
            EntryState::HostOnly { terminating: false } => {
                self.alone[Side::Host] += 1;
                if is_overdue && let Some(host_pod) = entry.cached(Side::Host).and_then(Cached::id) {
                    self.summary.add_orphaned(&host_pod);
                }
            }
            EntryState::FinalStatusOnly if is_overdue => self.undeliverable.push(key.clone()),
            _ => {}
        }
        None
    }

    fn add_failures(&mut self, key: &Key, states: &PerSide<Option<&WriteState>>) -> bool {
        let mut failing = states[Side::Virtual].is_some_and(|state| state.claims_retry.is_some());
        for side in Side::BOTH {
            let Some(failed) = states[side].and_then(|state| state.failure.as_ref()) else { continue };
            failing = true;
            if failed.count >= LASTING_FAILURES {
                self.tenant_events.push((key.clone(), TenantEvent::SyncFailing(side)));
                if self.failure.as_ref().is_none_or(|first| failed.error.is_refusal() && !first.is_refusal())
                {
                    self.failure = Some(failed.error.clone());
                }
            }
        }
        self.summary.failing += i64::from(failing);
        failing
    }

    /// Returns what the pair counts as, if it needs neither a recheck nor a tenant Event.
    fn add_pair(&mut self, key: &Key, pair: &Pair, failing: bool, view: &View) -> Option<Settled> {
        let rules = view.rules;
        self.summary.pairs += 1;
        let counted = if pair.host_pod.status.is_finished() {
            self.summary.finished += 1;
            Some(Settled::Finished)
        } else if explain::is_ready(pair) {
            self.summary.ready += 1;
            pair.claims.values().all(Option::is_some).then_some(Settled::Ready)
        } else {
            self.summary.add_not_ready(key, || explain::why_not_ready(pair, rules));
            if let Some(wait) = gates::wait(pair, rules) {
                self.add_wait(key, wait, view.now);
            }
            None
        };
        if failing || counted.is_none() {
            self.doubtful.push(key.clone());
        }

        let events_before = self.tenant_events.len();
        if plan::withheld(pair, rules).is_some() {
            self.tenant_events.push((key.clone(), TenantEvent::ConditionsLimited));
        }
        let refused: Vec<_> =
            refusals::of(pair, Some(rules)).into_iter().map(|refusal| refusal.type_).collect();
        if refused.iter().any(|type_| pair.history.should_report_refusal(type_)) {
            self.unreported.push(key.clone());
        }
        if !refused.is_empty() {
            self.tenant_events.push((key.clone(), TenantEvent::ConditionsRefused(refused)));
        }
        if failing || self.tenant_events.len() > events_before { None } else { counted }
    }

    fn add_wait(&mut self, key: &Key, Wait { since, gate_of }: Wait, now: Now) {
        let seconds = now.wall.as_second().saturating_sub(since);
        let count = i64::from(seconds >= HELD_UNTIL_COUNTED);
        match gate_of {
            GateOf::Tenant => self.summary.held_by_tenant_gate += count,
            GateOf::Host { shown } => {
                self.summary.held_by_host_gate += count;
                if seconds >= HELD_UNTIL_EVENT {
                    self.tenant_events.push((key.clone(), TenantEvent::WaitingForHost(shown)));
                }
            }
        }
    }

    /// Returns whether either side needs a write.
    fn add_drift(
        &mut self,
        key: &Key,
        pair: &Pair,
        states: &PerSide<Option<&WriteState>>,
        view: &View,
    ) -> bool {
        let mut differences = Vec::new();
        let mut needs_write = false;
        for side in Side::BOTH {
            let Some(update) = view.plan(pair, side) else { continue };
            needs_write = true;
            if update.differences.is_empty() {
                continue;
            }
            let age = drift_age(states[side], view.now.instant).unwrap_or_else(|| {
                self.overlooked.push(key.clone());
                IN_TRANSIT
            });
            if age >= IN_TRANSIT {
                differences.extend(update.differences);
            }
            if self.oldest_drift.as_ref().is_none_or(|(oldest, _)| age > *oldest) {
                self.oldest_drift = Some((age, key.clone()));
            }
        }
        if !differences.is_empty() {
            self.summary.add_drifted(key, &differences);
        }
        needs_write
    }

    /// A tenant's own unready pods do not affect the verdict.
    pub fn verdict(&self, lasting: Duration) -> Verdict {
        if let Some(error) = &self.failure {
            Verdict::cannot_write(error)
        } else if let Some(side) = self.slow {
            Verdict::slow_writes(side, SLOW_WRITE)
        } else if let Some((age, pod)) = &self.oldest_drift
            && *age >= lasting
        {
            Verdict::new(Reason::LastingDrift, format!("pod status stays out of sync, for example on {pod}"))
        } else if let Some(pod) = self.summary.skipped_pods.first() {
            let message =
                format!("pods are too large to keep in memory, or cannot be decoded, for example {pod}");
            Verdict::new(Reason::PodsSkipped, message)
        } else if self.summary.control_plane_pods == Some(0) {
            let message = "pod status is in sync, but no control-plane pod matches the selector, so rollouts are not guarded";
            Verdict::new(Reason::InSync, message)
        } else {
            Verdict::new(Reason::InSync, "pod status is in sync")
        }
    }
}

fn drift_age(state: Option<&WriteState>, now: Instant) -> Option<Duration> {
    // Each of our writes ends the drift for a moment, but a rival brings it back.
    if state?.has_rival(now) { Some(Duration::MAX) } else { state?.drifted_since.map(|since| now - since) }
}

#[cfg(test)]
mod tests;
