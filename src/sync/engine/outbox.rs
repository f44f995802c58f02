//! The writes to one cluster: which pods wait, what was tried for each, and which fields the cluster's server stores.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use tracing::info;

use super::{
    Context,
    action::{Action, ClaimRead, Purpose, Read, RequestOrigin, Write},
    cache::{Entry, Key},
    decide::{Case, Planned, Step},
    queue::{Class, WorkQueue},
    work::Work,
    write_state::{Attempt, WriteState},
};
use crate::sync::{
    ApiError, Failure, Pod, Rules, Side,
    health::Report,
    log::{self, about_pod},
    plan::{Difference, History, Storable, Update},
    printable,
};

/// A healthy server takes milliseconds.
pub const SLOW_WRITE: Duration = Duration::from_secs(5);
/// Single failures are normal, and the retry handles them.
pub const LASTING_FAILURES: u32 = 3;
/// How long one slow write marks the server as slow, if no other write follows.
const SLOW_WRITE_MEMORY: Duration = Duration::from_secs(120);
/// How long a denial counts while the write is not tried again, as in a replica that has lost the Lease.
const DENIAL_MEMORY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Outbox {
    side: Side,
    pub queue: WorkQueue<Key>,
    pub storable: Storable,
    /// Only for pods that were written lately, or need a write.
    states: BTreeMap<Key, WriteState>,
    /// When each write that is under way was sent.
    in_flight: BTreeMap<Key, Instant>,
    /// When the last write ended, if it was slow.
    slow_write: Option<Instant>,
    /// The latest pod whose writes keep failing for lack of rights.
    denied: Option<Key>,
    rng: Rng,
}

/// What became of a pod that had its turn.
pub enum TurnOutcome {
    /// Nothing more can be written.
    Done,
    Waiting,
    /// The turn started a request to this cluster.
    Asked(Side),
}

impl Outbox {
    pub fn new(side: Side, workers: u16, rng: Rng) -> Self {
        Self { side, queue: WorkQueue::new(workers), rng, ..Self::default() }
    }

    pub fn state(&self, key: &Key) -> Option<&WriteState> {
        self.states.get(key)
    }

    pub fn is_slow(&self, now: Instant) -> bool {
        self.slow_write.is_some_and(|ended| now - ended < SLOW_WRITE_MEMORY)
            || self.in_flight.values().any(|sent| now - *sent >= SLOW_WRITE)
    }

    /// A denial ends when a write succeeds, or the denied write is no longer needed.
    pub fn lacks_rights(&self, now: Instant) -> bool {
        let failure = self.denied.as_ref().and_then(|key| self.state(key)?.failure.as_ref());
        failure.is_some_and(|failed| failed.error.lacks_rights() && now < failed.retry_at + DENIAL_MEMORY)
    }

    /// Plans one pod after a change. Queues the pod and returns true if it needs a write or a read of a claim.
    pub fn review(&mut self, key: &Key, work: Option<&Work>, context: &Context) -> bool {
        let update = work.and_then(|work| work.plan(self.side, context.rules, &self.storable));
        let needs_claim = work.is_some_and(|work| work.unresolved_claim(self.side).is_some());
        if let Some(state) = self.states.get_mut(key) {
            if !needs_claim {
                state.claims_retry = None;
            }
            if !matches!(work, Some(Work::Stranded { .. })) {
                state.stranded_since = None;
            }
        }
        if update.is_none() && !needs_claim {
            self.in_sync(key, work, context);
            return false;
        }
        let state = self.states.entry(key.clone()).or_default();
        if let Some(version) = work.map(|work| work.target(self.side).resource_version)
            && state.target_seen.is_none_or(|(seen, _)| seen != version)
        {
            state.target_seen = Some((version, context.now.instant));
        }
        match update {
            Some(update) => state.mark_drift(!update.differences.is_empty(), context.now.instant),
            None => state.in_sync(),
        }
        self.queue.add(key);
        true
    }

    fn in_sync(&mut self, key: &Key, work: Option<&Work>, context: &Context) {
        self.states.entry(key.clone()).and_modify(WriteState::in_sync);
        self.denied.take_if(|denied| denied == key);
        self.queue.forget(key);
        if let Some(second) = work.and_then(|work| work.changes_at(self.side)) {
            self.queue.add_at(key, context.now.at_second(second));
        }
    }

    /// Whether a write that ends this stranded pod was sent. Returns true only once.
    pub fn take_ending(&mut self, key: &Key) -> bool {
        self.states.get_mut(key).is_some_and(|state| std::mem::take(&mut state.ending))
    }

    pub fn remove(&mut self, key: &Key) {
        self.denied.take_if(|denied| denied == key);
        self.states.remove(key);
        self.queue.forget(key);
    }

    pub fn drop_idle_states(&mut self, now: Instant) {
        self.states.retain(|key, state| !state.is_idle(now) || self.in_flight.contains_key(key));
    }

    /// Writes that failed while the server was away need not sit out their backoff.
    pub fn reset_backoff(&mut self) {
        for (key, state) in &mut self.states {
            if state.reset_backoff() {
                self.queue.add(key);
            }
        }
    }

    /// Takes the next step for a pod from the queue. The write is planned only now, so changes coalesce.
    pub fn take_turn(
        &mut self,
        key: &Key,
        (entry, work): (&Entry, Work),
        may_ask_host: bool,
        context: &Context,
        actions: &mut Vec<Action>,
    ) -> TurnOutcome {
        let side = self.side;
        let now = context.now.instant;
        let state = self.states.entry(key.clone()).or_default();
        if matches!(work, Work::Stranded { from, now, .. } if from <= now) {
            state.stranded_since.get_or_insert(now);
        }
        let step = Case { side, work: &work, entry, state, storable: &self.storable, context }.next_step();
        let class = match step {
            Step::Write(class, _) | Step::Read(class, ..) => Some(class),
            Step::ReadClaim(_) => Some(Class::HostRead),
            _ => None,
        };
        if let Some(class) = class {
            if !self.queue.has_room(class, may_ask_host) {
                self.queue.add_for(key, class);
                return TurnOutcome::Waiting;
            }
            self.queue.start(key, class);
        }

        match step {
            Step::InSync => {
                self.in_sync(key, Some(&work), context);
                return TurnOutcome::Done;
            }
            Step::NoOp => return TurnOutcome::Done,
            Step::Park => self.queue.park(key),
            Step::AwaitHost(since) => {
                self.queue.park(key);
                actions.push(Action::CatchUp(Side::Host, since));
            }
            Step::Wait(at) => self.queue.add_at(key, at),
            Step::Retry(at) => self.queue.retry_at(key, at),
            Step::BackOffFromRival(at, planned) => {
                self.queue.add_at(key, at);
                log_rival(side, key, &work, &planned.update);
            }
            Step::LogOnly(planned) => {
                state.mark_no_op(planned.attempt);
                log_dry_run(side, key, &work, &planned.update);
            }
            Step::Write(_, Planned { update, attempt, refusal }) => {
                let deadline = state.deadline();
                let drifted_since = state.drifted_since;
                state.begin(attempt, now);
                state.ending |= work.pair().is_none();
                self.in_flight.insert(key.clone(), now);
                if let Some(target) = entry.cached(side) {
                    let key = key.clone();
                    let origin = RequestOrigin::of(target, context);
                    let write =
                        Write { side, key, work, update, deadline, attempt, refusal, origin, drifted_since };
                    actions.push(Action::Write(Box::new(write)));
                }
                return TurnOutcome::Asked(side);
            }
            Step::Read(_, from, purpose) => {
                let read = entry.cached(from).and_then(|cached| Read::of(key, cached, purpose, context));
                actions.extend(read.map(Action::Read));
                return TurnOutcome::Asked(from);
            }
            Step::ReadClaim(name) => {
                let namespace = work.target(Side::Host).id.namespace.clone();
                actions.push(Action::ReadClaim(ClaimRead { namespace, name, key: key.clone() }));
                return TurnOutcome::Asked(Side::Host);
            }
        }
        TurnOutcome::Waiting
    }

    pub fn wrote(
        &mut self,
        mut write: Box<Write>,
        stored: &Pod,
        context: &Context,
        actions: &mut Vec<Action>,
    ) {
        let now = context.now.instant;
        self.finish(&write, now);
        self.queue.succeeded();
        self.denied = None;
        let lost = (stored.status != write.update.wanted || !write.update.unconfirmed.is_empty())
            .then(|| Update::between(&stored.status, write.update.wanted.clone(), &self.storable));
        let lost_values = lost.iter().flatten().any(|lost| !lost.differences.is_empty());
        // A write of only the valid part has not ended the drift.
        let lag = write.drifted_since.filter(|_| write.refusal.is_none()).map(|since| now - since);
        actions.push(Action::Report(Report::Wrote(self.side, lag)));
        if let Some(pair) = write.work.pair() {
            log::wrote(self.side, pair, &write.update, Some(context.rules), lag);
        }
        if let Some(error) = write.refusal.clone() {
            // The full update is tried again next. If the server did not keep even the valid part, the two writes would
            // alternate for ever, so that case backs off.
            if lost_values {
                self.failed(&write.key, write.attempt, error, write.origin.sent, now);
            }
            return;
        }

        let state = self.states.entry(write.key.clone()).or_default();
        if let Some(failed) = &state.failure {
            actions.push(Action::Report(Report::Recovered(failed.error.clone())));
        }
        state.wrote(write.attempt, write.origin.sent, now, &mut self.rng);
        if lost.is_some() {
            for path in write.update.learn_fields(&stored.status, &mut self.storable) {
                let cluster = self.side.name();
                let field = printable(&path);
                info!(cluster, field, "this server does not store a status field; ignoring it");
            }
            self.avoid_no_op_repeat(&mut write, stored, context.rules);
        }
    }

    /// Admission control may rewrite a value, and would do so again.
    fn avoid_no_op_repeat(&mut self, write: &mut Write, stored: &Pod, rules: &Rules) {
        let before = std::mem::replace(write.work.target_mut(self.side), stored.clone());
        let leftover = write.work.plan(self.side, rules, &self.storable);
        *write.work.target_mut(self.side) = before;
        if let Some(leftover) = leftover {
            let attempt = Attempt { intent: leftover.intent, version: stored.resource_version };
            self.states.entry(write.key.clone()).or_default().mark_no_op(attempt);
            let cluster = self.side.name();
            let fields = leftover.describe();
            let message = "the server stored something else than it was sent";
            about_pod!(warn, write.key, write.work.host_pod(), cluster, fields, "{message}");
        }
    }

    pub fn write_failed(
        &mut self,
        write: &Write,
        error: ApiError,
        history: Option<&mut History>,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        let Write { side, ref key, ref update, attempt, origin, .. } = *write;
        self.finish(write, now);
        if error.failure == Failure::TimedOut {
            self.slow_write = Some(now);
        }
        let state = self.states.entry(key.clone()).or_default();
        // Invalid fields are left out only upwards: the host takes nothing but conditions, which stand or fall
        // together.
        let invalid =
            if side == Side::Virtual && write.refusal.is_none() { error.invalid_fields() } else { &[] };
        let mut lasting = false;
        if error.is_stale() {
            state.outdated(attempt, now, &mut self.rng);
        } else if history.is_some_and(|history| history.refuse(invalid, &update.wanted, write.target())) {
            let message = "leaving a refused field out of a container's status";
            about_pod!(warn, key, write.work.host_pod(), error = error.to_string(), "{message}");
        } else if update.without(invalid, &write.target().status, &self.storable).is_some() {
            state.partly_invalid(attempt, error.clone());
        } else {
            lasting = true;
            log::write_failed(side, key, write.work.host_pod(), &error);
            let failures = self.failed(key, attempt, error.clone(), origin.sent, now);
            if error.lacks_rights() && failures >= LASTING_FAILURES {
                self.denied = Some(key.clone());
            }
        }
        if !lasting {
            self.queue.add(key);
        }
        actions.push(Action::Report(Report::WriteRejected(side, error)));
    }

    fn finish(&mut self, write: &Write, now: Instant) {
        self.in_flight.remove(&write.key);
        self.queue.done(&write.key);
        self.slow_write = (now - write.origin.sent >= SLOW_WRITE).then_some(now);
    }

    /// Returns the number of failures in a row. The pod gets a retry timer and is not queued now: in a long queue its
    /// backoff would pass unseen, and it would escape the limit on retries.
    fn failed(&mut self, key: &Key, attempt: Attempt, error: ApiError, sent: Instant, now: Instant) -> u32 {
        let pause = if error.is_overload() && error.side == self.side { error.retry_after() } else { None };
        self.queue.failed(pause.map(|pause| now + pause));
        let state = self.states.entry(key.clone()).or_default();
        let failed = state.failed(attempt, error, sent, now, &mut self.rng);
        self.queue.retry_at(key, failed.retry_at);
        failed.count
    }

    /// `taken` says whether the cache now has the pod as it was read, or newer.
    pub fn read_done(&mut self, read: &Read, taken: Result<bool, ApiError>, now: Instant) {
        self.queue.done(&read.key);
        let state = self.states.entry(read.key.clone()).or_default();
        match (read.purpose, taken) {
            (Purpose::Source(attempt) | Purpose::Unlisted(attempt), Err(error)) => {
                self.failed(&read.key, attempt, error, now, now);
                return;
            }
            (Purpose::Source(_) | Purpose::Unlisted(_), Ok(false)) => return self.queue.park(&read.key),
            (Purpose::Source(attempt), Ok(true)) => state.source_read_for = Some(attempt.version),
            _ => state.read_again(),
        }
        self.queue.add(&read.key);
    }

    pub fn claim_read_done(&mut self, key: &Key, succeeded: bool, now: Instant) {
        self.queue.done(key);
        let state = self.states.entry(key.clone()).or_default();
        if succeeded {
            state.claims_retry = None;
        } else {
            state.claim_read_failed(now, &mut self.rng);
        }
    }
}

fn log_dry_run(side: Side, key: &Key, work: &Work, update: &Update) {
    if side == Side::Host
        && let Some(pair) = work.pair()
    {
        for type_ in update.conditions().take(log::LINES_PER_WRITE) {
            log::condition(side, pair, update, type_, "would write a condition");
        }
    } else if !update.differences.is_empty() {
        let fields = update.describe();
        about_pod!(info, key, work.host_pod(), cluster = side.name(), fields, "would write status");
    }
}

fn log_rival(side: Side, key: &Key, work: &Work, update: &Update) {
    let authors = &work.target(side).authors;
    let rival = update.differences.iter().find_map(|difference| match difference {
        Difference::Condition(type_) => authors.condition_editor(type_),
        Difference::Field(_) => authors.field_editor.as_deref(),
    });
    // managedFields keep no trace of who removed something.
    let rival = printable(rival.unwrap_or("<unknown>"));
    let message = "another writer keeps undoing our writes; backing off on this pod";
    let fields = update.describe();
    about_pod!(warn, key, work.host_pod(), cluster = side.name(), rival, fields, "{message}");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::Verb;

    #[test]
    fn a_denial_that_is_not_tried_again_is_forgotten() {
        let (mut outbox, key, now) =
            (Outbox::new(Side::Host, 1, Rng::with_seed(1)), Key::default(), Instant::now());
        let error = ApiError::new(Side::Host, "", Verb::JsonPatch, "", Failure::from_status(403, None, b""));
        outbox.failed(&key, Attempt { intent: 1, version: 1 }, error, now, now);
        outbox.denied = Some(key);
        let denied_after = |time| outbox.lacks_rights(now + time);
        assert_eq!([DENIAL_MEMORY, 2 * DENIAL_MEMORY].map(denied_after), [true, false]);
    }
}
