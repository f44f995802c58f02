//! Rate limits. A limit's whole state is one instant, so that every pod can have its own.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    spacing: Duration,
    burst: u32,
}

impl Rate {
    pub const fn new(per_second: u32, burst: u32) -> Self {
        let per_second = if per_second == 0 { 1 } else { per_second as u64 };
        Self { spacing: Duration::from_nanos(1_000_000_000 / per_second), burst }
    }

    pub const fn every(spacing: Duration, burst: u32) -> Self {
        Self { spacing, burst }
    }
}

/// A token bucket, stored as the time at which it will be full again.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenBucket(Option<Instant>);

impl TokenBucket {
    /// The earliest time for the next request: `now`, unless the burst is used up.
    pub fn next(self, rate: Rate, now: Instant) -> Instant {
        let owed = self.0.map_or(Duration::ZERO, |full_at| full_at.saturating_duration_since(now));
        now + owed.saturating_sub(rate.spacing * rate.burst.saturating_sub(1))
    }

    pub fn take(&mut self, rate: Rate, now: Instant) {
        self.0 = Some(self.0.map_or(now, |full_at| full_at.max(now)) + rate.spacing);
    }
}

/// A bucket that carries its own rate.
pub struct Limiter {
    rate: Rate,
    bucket: TokenBucket,
}

impl Limiter {
    pub fn new(rate: Rate) -> Self {
        Self { rate, bucket: TokenBucket::default() }
    }

    pub fn ready_at(&self, now: Instant) -> Instant {
        self.bucket.next(self.rate, now)
    }

    pub fn take(&mut self, now: Instant) {
        self.bucket.take(self.rate, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_free_then_requests_are_spaced_and_rest_earns_one_burst_at_most() {
        let (rate, mut bucket) = (Rate::new(10, 3), TokenBucket::default());
        for now in [Instant::now(), Instant::now() + Duration::from_secs(3600)] {
            let waits = [(); 5].map(|()| {
                let wait = bucket.next(rate, now) - now;
                bucket.take(rate, now);
                wait.as_millis()
            });
            assert_eq!(waits, [0, 0, 0, 100, 200]);
        }
    }
}
