//! When one pod may next be written in one direction. No I/O; time is passed in.

use std::time::Duration;

use tokio::time::Instant;

use crate::cluster::{
    ApiError,
    pace::{Pace, Rate},
    retry,
};

/// Far above what a pod needs, and low enough that one pod cannot use up `--host-qps`.
const POD_RATE: Rate = Rate::new(20, 100);
/// After a conflict the watch normally brings the newer pod within milliseconds.
const WATCH_PATIENCE: Duration = Duration::from_secs(1);
/// How often a write is repeated before whoever undoes it counts as a rival.
const UNDOS_TOLERATED: u32 = 2;
const SLOW: Duration = Duration::from_secs(2);
const RIVAL_MEMORY: Duration = Duration::from_secs(30);

/// A write that is due: what it sets, and the version of the pod that it was planned against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Attempt {
    pub intent: u64,
    pub version: u64,
}

#[derive(Debug, PartialEq)]
pub enum Admission {
    Write,
    /// The server took this very write and stored something else. Repeating it changes nothing.
    Settled,
    /// The cached pod is known to be outdated, and the watch is late.
    Reread,
    Wait(Instant),
    Retry(Instant),
    Rival(Instant),
}

#[derive(Default)]
pub struct Lane {
    /// When the oldest change that is not written yet was seen.
    pub drifted_since: Option<Instant>,
    /// The last write failed, and took its time about it.
    pub slow: bool,
    pace: Pace,
    last: Option<Written>,
    hold: Option<Box<Hold>>,
}

struct Written {
    intent: u64,
    /// When the same write may be made again.
    repeat_at: Instant,
    undos: u32,
}

enum Hold {
    Settled(Attempt),
    /// `until` is `None` once the pod has been read again.
    Outdated {
        version: u64,
        until: Option<Instant>,
        earlier: u32,
    },
    Failed {
        error: ApiError,
        intent: u64,
        until: Instant,
        earlier: u32,
    },
}

impl Lane {
    pub fn mark(&mut self, drifted: bool, now: Instant) {
        self.drifted_since = drifted.then(|| self.drifted_since.unwrap_or(now));
    }

    pub fn in_sync(&mut self) {
        (self.drifted_since, self.hold) = (None, None);
    }

    pub fn forgive(&mut self) -> bool {
        self.hold.take().is_some()
    }

    /// Holds apply to a repeat only: a new change is worth a try at once.
    pub fn admit(&self, attempt: Attempt, now: Instant) -> Admission {
        match self.hold.as_deref() {
            Some(Hold::Settled(settled)) if *settled == attempt => return Admission::Settled,
            Some(&Hold::Outdated { version, until: Some(until), .. }) if version == attempt.version => {
                return if now < until { Admission::Wait(until) } else { Admission::Reread };
            }
            Some(&Hold::Failed { intent, until, .. }) if intent == attempt.intent && now < until => {
                return Admission::Retry(until);
            }
            _ => {}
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

    pub fn begin(&mut self, attempt: Attempt, now: Instant) {
        self.pace.take(POD_RATE, now);
        self.last.take_if(|last| last.intent != attempt.intent || now - last.repeat_at > RIVAL_MEMORY);
    }

    /// The same write twice running means that someone undid the first. A tenant that flips its
    /// gate causes alternating writes instead.
    pub fn wrote(&mut self, attempt: Attempt, began: Instant) {
        let undos = self.last.as_ref().map_or(0, |last| last.undos.saturating_add(1));
        let delay = undos.checked_sub(UNDOS_TOLERATED).map(|earlier| retry::RIVAL.delay(earlier));
        self.last =
            Some(Written { intent: attempt.intent, repeat_at: began + delay.unwrap_or_default(), undos });
        (self.hold, self.slow) = (None, false);
        self.drifted_since = self.drifted_since.map(|_| began);
    }

    pub fn settle(&mut self, leftover: Attempt) {
        (self.last, self.hold) = (None, Some(Box::new(Hold::Settled(leftover))));
    }

    /// Conflicts with a pod that has not changed come from admission control, and are backed off from.
    pub fn outdated(&mut self, attempt: Attempt, now: Instant) {
        let earlier = match self.hold.as_deref() {
            Some(&Hold::Outdated { version, earlier, .. }) if version == attempt.version => {
                earlier.saturating_add(1)
            }
            _ => 0,
        };
        let until = Some(now + retry::POD.delay(earlier).max(WATCH_PATIENCE));
        self.hold = Some(Box::new(Hold::Outdated { version: attempt.version, until, earlier }));
    }

    pub fn read_again(&mut self) {
        if let Some(Hold::Outdated { until, .. }) = self.hold.as_deref_mut() {
            *until = None;
        }
    }

    /// Returns when to try again.
    pub fn failed(&mut self, attempt: Attempt, error: ApiError, began: Instant, now: Instant) -> Instant {
        self.slow = now - began >= SLOW;
        let earlier = self.failure().map_or(0, |(_, count)| count);
        let until = now + retry::POD.delay(earlier).max(error.retry_after().unwrap_or_default());
        self.hold = Some(Box::new(Hold::Failed { error, intent: attempt.intent, until, earlier }));
        until
    }

    /// The last error, and the number of failures in a row.
    pub fn failure(&self) -> Option<(&ApiError, u32)> {
        match self.hold.as_deref()? {
            Hold::Failed { error, earlier, .. } => Some((error, earlier.saturating_add(1))),
            _ => None,
        }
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
    use crate::{
        cluster::{Failure, Verb},
        pod::Side,
    };

    fn attempt(intent: u64, version: u64) -> Attempt {
        Attempt { intent, version }
    }

    fn after_writes(intents: impl IntoIterator<Item = u64>, now: Instant) -> Lane {
        let mut lane = Lane::default();
        for intent in intents {
            lane.begin(attempt(intent, 0), now);
            lane.wrote(attempt(intent, 0), now);
        }
        lane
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
        let (mut lane, now) = (Lane::default(), Instant::now());
        lane.failed(attempt(1, 7), ApiError::new(Side::Host, "", Verb::Get, "", Failure::TimedOut), now, now);
        assert!(matches!(lane.admit(attempt(1, 8), now), Admission::Retry(_)));
        assert_eq!(lane.admit(attempt(2, 7), now), Admission::Write);

        lane.outdated(attempt(1, 7), now);
        assert_eq!(lane.admit(attempt(2, 7), now), Admission::Wait(now + WATCH_PATIENCE));
        assert_eq!(lane.admit(attempt(2, 7), now + WATCH_PATIENCE), Admission::Reread);
        assert_eq!(lane.admit(attempt(1, 8), now), Admission::Write);

        for _ in 0..4 {
            lane.read_again();
            assert_eq!(lane.admit(attempt(1, 7), now), Admission::Write);
            lane.outdated(attempt(1, 7), now);
        }
        assert!(matches!(lane.admit(attempt(1, 7), now + 2 * WATCH_PATIENCE), Admission::Wait(_)));

        lane.settle(attempt(1, 7));
        assert_eq!(lane.admit(attempt(1, 7), now), Admission::Settled);
        assert_eq!(lane.admit(attempt(1, 8), now), Admission::Write);
    }
}
