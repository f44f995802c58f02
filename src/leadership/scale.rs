//! Tells a vcluster that is scaled to 0 from one that is broken.

use std::time::{Duration, Instant};

const READ_EVERY: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct ScaleCheck {
    /// When vcluster's workload was last read. `None` while vcluster is up.
    last_read: Option<Instant>,
    pub is_zero: bool,
}

impl ScaleCheck {
    /// Returns whether to read the workload now. `is_down` says that vcluster has no pod and does not answer.
    pub fn poll(&mut self, is_down: bool, now: Instant) -> bool {
        if !is_down {
            *self = Self::default();
        } else if self.last_read.is_none_or(|read| now - read >= READ_EVERY) {
            self.last_read = Some(now);
            return true;
        }
        false
    }

    /// `replicas` is `None` if the workload could not be read.
    pub fn answered(&mut self, replicas: Option<i32>) {
        self.is_zero = self.last_read.is_some() && replicas == Some(0);
    }
}
