//! What has been tried for one pod in one direction, and so when the pod may next be written.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::sync::{
    ApiError, Failure,
    rate_limit::{Rate, TokenBucket},
    retry,
};

/// Far above what a pod needs, and low enough that one pod cannot use up `--host-qps`.
const POD_RATE: Rate = Rate::new(20, 100);
/// After a conflict the watch normally brings the newer pod within milliseconds.
const WATCH_TIMEOUT: Duration = Duration::from_secs(1);
/// How often a write is repeated before whoever undoes it counts as a rival.
const UNDOS_TOLERATED: u32 = 2;
const SLOW_FAILURE: Duration = Duration::from_secs(2);
const RIVAL_MEMORY: Duration = Duration::from_secs(30);

/// A write that is due: what it sets, and the version of the pod that it was planned against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attempt {
    pub intent: u64,
    pub version: u64,
}

/// Whether an attempt may be sent now.
#[derive(Debug, PartialEq)]
pub enum Clearance<'a> {
    Write,
    /// The server called some fields of this very write invalid. The rest is due.
    WriteValidPart(&'a ApiError),
    /// The server took this very write and stored something else. Repeating it changes nothing.
    NoOp,
    /// The cached pod is known to be outdated, and the watch is late.
    Reread,
    Wait(Instant),
    Retry(Instant),
    Rival(Instant),
}

#[derive(Default)]
pub struct WriteState {
    /// When the oldest change that is not written yet was seen.
    pub drifted_since: Option<Instant>,
    /// The last write failed, and kept a worker for seconds.
    pub failed_slowly: bool,
    /// The version of the pod that needs a write, and when that version was first seen to need one.
    pub target_seen: Option<(u64, Instant)>,
    /// The version of the pod after which its source was last read from the server.
    pub source_read_for: Option<u64>,
    /// When the pod was first found stranded.
    pub stranded_since: Option<Instant>,
    /// A write that ends the stranded pod has been sent.
    pub ending: bool,
    /// Failed reads of claims in a row, and when to try again.
    pub claims_retry: Option<(u32, Instant)>,
    /// Timeouts since the last quick write.
    timeouts: u32,
    pub failure: Option<Failed>,
    pace: TokenBucket,
    last: Option<Written>,
    obstacle: Option<Obstacle>,
}

struct Written {
    intent: u64,
    /// When the same write may be made again.
    repeat_at: Instant,
    undos: u32,
}

/// The last failure of a write, or of a read that the write waited for.
pub struct Failed {
    pub error: ApiError,
    /// Failures in a row.
    pub count: u32,
    pub retry_at: Instant,
    intent: u64,
}

enum Obstacle {
    NoOp(Attempt),
    PartlyInvalid(Attempt, ApiError),
    /// `until` is `None` once the pod has been read again.
    Outdated {
        version: u64,
        until: Option<Instant>,
        earlier: u32,
    },
}

impl WriteState {
    pub fn mark_drift(&mut self, drifted: bool, now: Instant) {
        self.drifted_since = drifted.then(|| self.drifted_since.unwrap_or(now));
    }

    pub fn in_sync(&mut self) {
        self.drifted_since = None;
        self.reset_backoff();
    }

    /// Whether the state can be dropped, because a default one would behave the same.
    pub fn is_idle(&self, now: Instant) -> bool {
        let pending = self.drifted_since.is_some() || self.claims_retry.is_some() || self.ending;
        let remembers = self.last.as_ref().is_some_and(|last| now - last.repeat_at <= RIVAL_MEMORY);
        !pending && !remembers && self.obstacle.is_none() && self.failure.is_none()
    }

    /// Returns whether there was an obstacle or a failure to clear.
    pub fn reset_backoff(&mut self) -> bool {
        self.obstacle.take().is_some() | self.failure.take().is_some()
    }

    /// Obstacles and backoffs stop only a repeat: a new change is worth a try at once.
    pub fn clearance(&self, attempt: Attempt, now: Instant) -> Clearance<'_> {
        match &self.obstacle {
            Some(Obstacle::NoOp(no_op)) if *no_op == attempt => return Clearance::NoOp,
            Some(Obstacle::PartlyInvalid(refused, error)) if *refused == attempt => {
                return Clearance::WriteValidPart(error);
            }
            &Some(Obstacle::Outdated { version, until: Some(until), .. }) if version == attempt.version => {
                return if now < until { Clearance::Wait(until) } else { Clearance::Reread };
            }
            _ => {}
        }
        if let Some(failed) =
            self.failure.as_ref().filter(|failed| failed.intent == attempt.intent && now < failed.retry_at)
        {
            return Clearance::Retry(failed.retry_at);
        }
        if let Some(last) =
            self.contested(now).filter(|last| last.intent == attempt.intent && now < last.repeat_at)
        {
            return Clearance::Rival(last.repeat_at);
        }
        let at = self.pace.next(POD_RATE, now);
        if at > now { Clearance::Wait(at) } else { Clearance::Write }
    }

    pub fn deadline(&self) -> Duration {
        retry::write_deadline(self.timeouts)
    }

    pub fn begin(&mut self, attempt: Attempt, now: Instant) {
        self.pace.take(POD_RATE, now);
        self.obstacle.take_if(|obstacle| matches!(obstacle, Obstacle::PartlyInvalid(..)));
        self.last.take_if(|last| last.intent != attempt.intent || now - last.repeat_at > RIVAL_MEMORY);
    }

    /// The same write twice in a row means that someone undid the first. A tenant that flips its gate causes
    /// alternating writes instead.
    pub fn wrote(&mut self, attempt: Attempt, began: Instant, now: Instant, rng: &mut Rng) {
        let undos = self.last.as_ref().map_or(0, |last| last.undos.saturating_add(1));
        let delay = undos.checked_sub(UNDOS_TOLERATED).map(|earlier| retry::RIVAL.delay(earlier, rng));
        self.last =
            Some(Written { intent: attempt.intent, repeat_at: began + delay.unwrap_or_default(), undos });
        self.reset_backoff();
        self.failed_slowly = false;
        self.drifted_since = self.drifted_since.map(|_| began);
        if now - began < retry::write_deadline(0) {
            self.timeouts = 0;
        }
    }

    pub fn mark_no_op(&mut self, attempt: Attempt) {
        self.last = None;
        self.obstacle = Some(Obstacle::NoOp(attempt));
    }

    pub fn partly_invalid(&mut self, attempt: Attempt, error: ApiError) {
        self.obstacle = Some(Obstacle::PartlyInvalid(attempt, error));
    }

    /// Repeated conflicts on one version of a pod come from admission control, so the wait grows with each.
    pub fn outdated(&mut self, attempt: Attempt, now: Instant, rng: &mut Rng) {
        let earlier = match self.obstacle {
            Some(Obstacle::Outdated { version, earlier, .. }) if version == attempt.version => {
                earlier.saturating_add(1)
            }
            _ => 0,
        };
        let until = Some(now + retry::POD.delay(earlier, rng).max(WATCH_TIMEOUT));
        self.obstacle = Some(Obstacle::Outdated { version: attempt.version, until, earlier });
        self.failure = None;
    }

    pub fn read_again(&mut self) {
        if let Some(Obstacle::Outdated { until, .. }) = &mut self.obstacle {
            *until = None;
        }
    }

    pub fn failed(
        &mut self,
        attempt: Attempt,
        error: ApiError,
        began: Instant,
        now: Instant,
        rng: &mut Rng,
    ) -> &Failed {
        self.failed_slowly = now - began >= SLOW_FAILURE;
        if error.failure == Failure::TimedOut && error.is_write() {
            self.timeouts = self.timeouts.saturating_add(1);
        }
        let earlier = self.failure.as_ref().map_or(0, |failed| failed.count);
        let retry_at = now + retry::POD.delay(earlier, rng).max(error.retry_after().unwrap_or_default());
        self.obstacle = None;
        let count = earlier.saturating_add(1);
        self.failure.insert(Failed { error, count, retry_at, intent: attempt.intent })
    }

    pub fn claim_read_failed(&mut self, now: Instant, rng: &mut Rng) {
        let earlier = self.claims_retry.map_or(0, |(count, _)| count);
        self.claims_retry = Some((earlier.saturating_add(1), now + retry::POD.delay(earlier, rng)));
    }

    pub fn has_rival(&self, now: Instant) -> bool {
        self.contested(now).is_some()
    }

    fn contested(&self, now: Instant) -> Option<&Written> {
        self.last
            .as_ref()
            .filter(|last| last.undos >= UNDOS_TOLERATED && now - last.repeat_at <= RIVAL_MEMORY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::{Side, Verb};

    fn attempt(intent: u64, version: u64) -> Attempt {
        Attempt { intent, version }
    }

    fn timed_out() -> ApiError {
        ApiError::new(Side::Host, "", Verb::JsonPatch, "", Failure::TimedOut)
    }

    fn after_writes(intents: impl IntoIterator<Item = u64>, now: Instant) -> WriteState {
        let mut state = WriteState::default();
        for intent in intents {
            state.begin(attempt(intent, 0), now);
            state.wrote(attempt(intent, 0), now, now, &mut Rng::with_seed(1));
        }
        state
    }

    #[test]
    fn repeats_mean_a_rival_and_flips_do_not() {
        let now = Instant::now();
        assert!(matches!(after_writes([1, 1, 1], now).clearance(attempt(1, 0), now), Clearance::Rival(_)));
        assert_eq!(after_writes([1, 1, 1], now).clearance(attempt(2, 0), now), Clearance::Write);
        assert_eq!(
            after_writes([1, 1, 1], now).clearance(attempt(1, 0), now + RIVAL_MEMORY),
            Clearance::Write
        );
        assert_eq!(after_writes([1, 2, 1, 2, 1], now).clearance(attempt(1, 0), now), Clearance::Write);
    }

    #[test]
    fn a_hot_pod_waits() {
        let now = Instant::now();
        assert_eq!(
            after_writes(0..100, now).clearance(attempt(0, 0), now),
            Clearance::Wait(now + Duration::from_millis(50))
        );
    }

    #[test]
    fn a_hold_stops_the_repeat_but_not_a_new_change() {
        let (mut state, now, rng) = (WriteState::default(), Instant::now(), &mut Rng::with_seed(1));
        state.failed(attempt(1, 7), timed_out(), now, now, rng);
        assert!(matches!(state.clearance(attempt(1, 8), now), Clearance::Retry(_)));
        assert_eq!(state.clearance(attempt(2, 7), now), Clearance::Write);

        state.outdated(attempt(1, 7), now, rng);
        assert_eq!(state.clearance(attempt(2, 7), now), Clearance::Wait(now + WATCH_TIMEOUT));
        assert_eq!(state.clearance(attempt(2, 7), now + WATCH_TIMEOUT), Clearance::Reread);
        assert_eq!(state.clearance(attempt(1, 8), now), Clearance::Write);

        for _ in 0..4 {
            state.read_again();
            assert_eq!(state.clearance(attempt(1, 7), now), Clearance::Write);
            state.outdated(attempt(1, 7), now, rng);
        }
        assert!(matches!(state.clearance(attempt(1, 7), now + 2 * WATCH_TIMEOUT), Clearance::Wait(_)));

        state.mark_no_op(attempt(1, 7));
        assert_eq!(state.clearance(attempt(1, 7), now), Clearance::NoOp);
        assert_eq!(state.clearance(attempt(1, 8), now), Clearance::Write);
    }

    #[test]
    fn the_deadline_rises_with_timeouts_until_a_write_is_quick() {
        let (mut state, now, rng) = (WriteState::default(), Instant::now(), &mut Rng::with_seed(1));
        let deadlines = [(); 4].map(|()| {
            let deadline = state.deadline().as_secs();
            state.failed(attempt(1, 7), timed_out(), now, now, rng);
            deadline
        });
        assert_eq!(deadlines, [15, 40, 65, 65]);
        for (took, deadline) in [(30, 65), (1, 15)] {
            state.wrote(attempt(1, 7), now, now + Duration::from_secs(took), rng);
            assert_eq!(state.deadline().as_secs(), deadline);
        }
    }
}
