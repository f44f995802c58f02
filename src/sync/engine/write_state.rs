//! What has been tried for one pod in one direction, and so when it may next be written.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::sync::{
    ApiError, Failure,
    plan::Sent,
    pod::Digest,
    rate_limit::{Pace, Rate},
    retry,
};

/// Far above what a pod needs, and low enough that one pod cannot use up `--host-qps`.
const POD_RATE: Rate = Rate::new(20, 100);
/// After a conflict the watch normally brings the newer pod within milliseconds.
const WATCH_PATIENCE: Duration = Duration::from_secs(1);
/// How often a write is repeated before whoever undoes it counts as a rival.
const UNDOS_TOLERATED: u32 = 2;
const SLOW_FAILURE: Duration = Duration::from_secs(2);
const RIVAL_MEMORY: Duration = Duration::from_secs(30);
/// The deadline of a write, which rises with each timeout. A webhook that fails open takes 10 s by default
/// and 30 s at most, and a server gives up after 60 s. The first must still find a dead connection soon.
const DEADLINE_SECONDS: [u64; 3] = [15, 40, 65];

/// A write that is due: what it sets, and the version of the pod that it was planned against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attempt {
    pub intent: u64,
    pub version: u64,
}

#[derive(Debug, PartialEq)]
pub enum Admission<'a> {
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
    /// The last write failed, and took its time about it.
    pub failed_slowly: bool,
    /// Which source pod was read from its server, by the digest of its UID, and when.
    pub source_read: Option<(Digest, Instant)>,
    /// When the pod was first found stranded.
    pub stranded_since: Option<Instant>,
    /// A write that ends it has been sent.
    pub ending: bool,
    pub sent: Sent,
    /// Failed reads of claims in a row, and when to try again.
    pub claims_retry: Option<(u32, Instant)>,
    deadline_step: usize,
    pace: Pace,
    last: Option<Written>,
    hold: Option<Hold>,
    failure: Option<Failed>,
}

struct Written {
    intent: u64,
    /// When the same write may be made again.
    repeat_at: Instant,
    undos: u32,
}

struct Failed {
    error: ApiError,
    intent: u64,
    until: Instant,
    count: u32,
}

enum Hold {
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
    pub fn mark(&mut self, drifted: bool, now: Instant) {
        self.drifted_since = drifted.then(|| self.drifted_since.unwrap_or(now));
    }

    pub fn in_sync(&mut self) {
        (self.drifted_since, self.hold, self.failure) = (None, None, None);
    }

    /// Whether a new state would do just the same.
    pub fn is_idle(&self, now: Instant) -> bool {
        let pending = self.drifted_since.is_some() || self.claims_retry.is_some() || self.ending;
        let remembers = self.last.as_ref().is_some_and(|last| now - last.repeat_at <= RIVAL_MEMORY);
        !pending && !remembers && self.hold.is_none() && self.failure.is_none()
    }

    /// Returns whether there was any hold.
    pub fn reset_backoff(&mut self) -> bool {
        self.hold.take().is_some() | self.failure.take().is_some()
    }

    /// Holds apply to a repeat only: a new change is worth a try at once.
    pub fn admit(&self, attempt: Attempt, now: Instant) -> Admission<'_> {
        match &self.hold {
            Some(Hold::NoOp(futile)) if *futile == attempt => return Admission::NoOp,
            Some(Hold::PartlyInvalid(refused, error)) if *refused == attempt => {
                return Admission::WriteValidPart(error);
            }
            &Some(Hold::Outdated { version, until: Some(until), .. }) if version == attempt.version => {
                return if now < until { Admission::Wait(until) } else { Admission::Reread };
            }
            _ => {}
        }
        if let Some(failed) =
            self.failure.as_ref().filter(|failed| failed.intent == attempt.intent && now < failed.until)
        {
            return Admission::Retry(failed.until);
        }
        if let Some(last) =
            self.contested(now).filter(|last| last.intent == attempt.intent && now < last.repeat_at)
        {
            return Admission::Rival(last.repeat_at);
        }
        match self.pace.next(POD_RATE, now) {
            at if at > now => Admission::Wait(at),
            _ => Admission::Write,
        }
    }

    pub fn deadline(&self) -> Duration {
        Duration::from_secs(DEADLINE_SECONDS[self.deadline_step])
    }

    pub fn begin(&mut self, attempt: Attempt, now: Instant) {
        self.pace.take(POD_RATE, now);
        self.hold.take_if(|hold| matches!(hold, Hold::PartlyInvalid(..)));
        self.last.take_if(|last| last.intent != attempt.intent || now - last.repeat_at > RIVAL_MEMORY);
    }

    /// The same write twice running means that someone undid the first. A tenant that flips its
    /// gate causes alternating writes instead.
    pub fn wrote(&mut self, attempt: Attempt, began: Instant, now: Instant, rng: &mut Rng) {
        let undos = self.last.as_ref().map_or(0, |last| last.undos.saturating_add(1));
        let delay = undos.checked_sub(UNDOS_TOLERATED).map(|earlier| retry::RIVAL.delay(earlier, rng));
        self.last =
            Some(Written { intent: attempt.intent, repeat_at: began + delay.unwrap_or_default(), undos });
        (self.hold, self.failure, self.failed_slowly) = (None, None, false);
        self.drifted_since = self.drifted_since.map(|_| began);
        if (now - began).as_secs() < DEADLINE_SECONDS[0] {
            self.deadline_step = 0;
        }
    }

    pub fn futile(&mut self, attempt: Attempt) {
        (self.last, self.hold) = (None, Some(Hold::NoOp(attempt)));
    }

    pub fn partly_invalid(&mut self, attempt: Attempt, error: ApiError) {
        self.hold = Some(Hold::PartlyInvalid(attempt, error));
    }

    /// Conflicts with a pod that has not changed come from admission control, and are backed off from.
    pub fn outdated(&mut self, attempt: Attempt, now: Instant, rng: &mut Rng) {
        let earlier = match self.hold {
            Some(Hold::Outdated { version, earlier, .. }) if version == attempt.version => {
                earlier.saturating_add(1)
            }
            _ => 0,
        };
        let until = Some(now + retry::POD.delay(earlier, rng).max(WATCH_PATIENCE));
        (self.hold, self.failure) = (Some(Hold::Outdated { version: attempt.version, until, earlier }), None);
    }

    pub fn read_again(&mut self) {
        if let Some(Hold::Outdated { until, .. }) = &mut self.hold {
            *until = None;
        }
    }

    /// Returns when to try again.
    pub fn failed(
        &mut self,
        attempt: Attempt,
        error: ApiError,
        began: Instant,
        now: Instant,
        rng: &mut Rng,
    ) -> Instant {
        self.failed_slowly = now - began >= SLOW_FAILURE;
        if error.failure == Failure::TimedOut && error.is_write() {
            self.deadline_step = (self.deadline_step + 1).min(DEADLINE_SECONDS.len() - 1);
        }
        let earlier = self.failure().map_or(0, |(_, count)| count);
        let until = now + retry::POD.delay(earlier, rng).max(error.retry_after().unwrap_or_default());
        let failed = Failed { error, intent: attempt.intent, until, count: earlier.saturating_add(1) };
        (self.hold, self.failure) = (None, Some(failed));
        until
    }

    pub fn claim_read_failed(&mut self, now: Instant, rng: &mut Rng) {
        let earlier = self.claims_retry.map_or(0, |(count, _)| count);
        self.claims_retry = Some((earlier.saturating_add(1), now + retry::POD.delay(earlier, rng)));
    }

    /// The last error, and the number of failures in a row.
    pub fn failure(&self) -> Option<(&ApiError, u32)> {
        self.failure.as_ref().map(|failed| (&failed.error, failed.count))
    }

    pub fn retry_at(&self) -> Option<Instant> {
        self.failure.as_ref().map(|failed| failed.until)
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
    use crate::sync::{Verb, pod::Side};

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
        assert!(matches!(after_writes([1, 1, 1], now).admit(attempt(1, 0), now), Admission::Rival(_)));
        assert_eq!(after_writes([1, 1, 1], now).admit(attempt(2, 0), now), Admission::Write);
        assert_eq!(after_writes([1, 1, 1], now).admit(attempt(1, 0), now + RIVAL_MEMORY), Admission::Write);
        assert_eq!(after_writes([1, 2, 1, 2, 1], now).admit(attempt(1, 0), now), Admission::Write);
    }

    #[test]
    fn a_hot_pod_waits() {
        let now = Instant::now();
        assert_eq!(
            after_writes(0..100, now).admit(attempt(0, 0), now),
            Admission::Wait(now + Duration::from_millis(50))
        );
    }

    #[test]
    fn a_hold_stops_the_repeat_but_not_a_new_change() {
        let (mut state, now, rng) = (WriteState::default(), Instant::now(), &mut Rng::with_seed(1));
        state.failed(attempt(1, 7), timed_out(), now, now, rng);
        assert!(matches!(state.admit(attempt(1, 8), now), Admission::Retry(_)));
        assert_eq!(state.admit(attempt(2, 7), now), Admission::Write);

        state.outdated(attempt(1, 7), now, rng);
        assert_eq!(state.admit(attempt(2, 7), now), Admission::Wait(now + WATCH_PATIENCE));
        assert_eq!(state.admit(attempt(2, 7), now + WATCH_PATIENCE), Admission::Reread);
        assert_eq!(state.admit(attempt(1, 8), now), Admission::Write);

        for _ in 0..4 {
            state.read_again();
            assert_eq!(state.admit(attempt(1, 7), now), Admission::Write);
            state.outdated(attempt(1, 7), now, rng);
        }
        assert!(matches!(state.admit(attempt(1, 7), now + 2 * WATCH_PATIENCE), Admission::Wait(_)));

        state.futile(attempt(1, 7));
        assert_eq!(state.admit(attempt(1, 7), now), Admission::NoOp);
        assert_eq!(state.admit(attempt(1, 8), now), Admission::Write);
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
