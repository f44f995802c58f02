//! How long a watcher waits between requests. Hundreds of daemons share one host, and lose it together.

use std::{ops::Range, time::Duration};

use fastrand::Rng;

use crate::sync::retry;

/// After a blip, about what client-go waits.
const FIRST_RELIST_MILLIS: Range<u64> = 100..2_000;
/// The widest spread with which sync is back within 10 s of the host's return.
const LATER_RELIST_MILLIS: Range<u64> = 3_000..6_000;
/// A page that takes longer shows that the server is under strain.
const SLOW_PAGE: Duration = Duration::from_secs(1);
/// Well short of the absence after which a list starts over.
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct WatchBackoff {
    /// Set for the host's pods: those lists are large, and all daemons send them to one server.
    pub spreads_lists: bool,
    failures: u32,
    rng: Rng,
}

impl WatchBackoff {
    pub fn new(rng: Rng) -> Self {
        Self { spreads_lists: false, failures: 0, rng }
    }

    pub fn succeeded(&mut self) {
        self.failures = 0;
    }

    /// `relists` says that a new list comes next, and `asked` is the wait that the server named.
    pub fn after_failure(&mut self, relists: bool, asked: Duration) -> Duration {
        let delay = if relists && self.spreads_lists {
            let millis = if self.failures == 0 { FIRST_RELIST_MILLIS } else { LATER_RELIST_MILLIS };
            Duration::from_millis(self.rng.u64(millis))
        } else {
            retry::WATCH.delay(self.failures, &mut self.rng)
        };
        self.failures = self.failures.saturating_add(1);
        // The server names the same wait to every client that it turns away, so that wait needs jitter too.
        delay.max(asked.mul_f64(1.0 + self.rng.f64() / 2.0))
    }

    /// After a slow page, pauses for as long as the page took, on average. That halves the requests that queue at a
    /// busy server, and still keeps the server busy.
    pub fn after_page(&mut self, took: Duration) -> Option<Duration> {
        let is_strained = self.spreads_lists && took > SLOW_PAGE;
        is_strained.then(|| (2 * took).min(LONGEST_PAUSE).mul_f64(self.rng.f64()))
    }
}
