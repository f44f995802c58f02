//! Jittered exponential delays. The only user of the `backoff` crate; see deny.toml.

use std::time::Duration;

use backoff::{ExponentialBackoffBuilder, backoff::Backoff as _};
use fastrand::Rng;

#[derive(Clone, Copy)]
pub struct Backoff {
    first: Duration,
    longest: Duration,
}

/// Capped low: a server that is back must be in use again within seconds.
pub const WATCH: Backoff = Backoff { first: Duration::from_millis(100), longest: Duration::from_secs(3) };
pub const POD: Backoff = Backoff { first: Duration::from_millis(250), longest: Duration::from_secs(15) };
pub const RIVAL: Backoff = Backoff { first: Duration::from_secs(1), longest: Duration::from_secs(30) };

/// The deadline of a write rises with each timeout. A webhook that fails open takes 10 s by default and 30 s at most,
/// and a server gives up after 60 s. The first deadline is short, to find a dead connection soon.
pub fn write_deadline(earlier_timeouts: u32) -> Duration {
    Duration::from_secs(match earlier_timeouts {
        0 => 15,
        1 => 40,
        _ => 65,
    })
}

impl Backoff {
    /// The wait after a failure that follows `earlier` failures in a row, within 25% either way. The jitter is added
    /// here, because the crate's jitter cannot be seeded.
    pub fn delay(self, earlier: u32, rng: &mut Rng) -> Duration {
        let mut delays = ExponentialBackoffBuilder::new()
            .with_initial_interval(self.first)
            .with_max_interval(self.longest)
            .with_multiplier(2.0)
            .with_randomization_factor(0.0)
            .with_max_elapsed_time(None)
            .build();
        let delay = std::iter::from_fn(|| delays.next_backoff()).nth(earlier.min(16) as usize);
        let milliseconds = delay.unwrap_or(self.longest).as_millis() as u64;
        Duration::from_micros(milliseconds * rng.u64(750..=1250))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_cap_and_are_jittered() {
        let rng = &mut Rng::with_seed(1);
        for (earlier, seconds) in [(0, 0.25), (1, 0.5), (4, 4.0), (u32::MAX, 15.0)] {
            let delays: Vec<_> = (0..20).map(|_| POD.delay(earlier, rng).as_secs_f64() / seconds).collect();
            assert!(delays.iter().all(|ratio| (0.74..=1.26).contains(ratio)), "{earlier}: {delays:?}");
            assert!(delays.iter().any(|ratio| *ratio != delays[0]));
        }
    }
}
