//! Tells a vcluster that is scaled to 0 from one that is broken.

use std::time::{Duration, Instant};

const ASK_EVERY: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Scale {
    /// When the workload was last read, while there is a suspicion.
    asked: Option<Instant>,
    is_zero: bool,
}

impl Scale {
    pub fn is_zero(&self) -> bool {
        self.is_zero
    }

    /// Whether to read vcluster's workload now. `suspected` says that it has no pod and does not answer.
    pub fn poll(&mut self, suspected: bool, now: Instant) -> bool {
        if !suspected {
            *self = Self::default();
        }
        let is_due = suspected && self.asked.is_none_or(|asked| now - asked >= ASK_EVERY);
        self.asked = if is_due { Some(now) } else { self.asked };
        is_due
    }

    /// `None` if it could not be read.
    pub fn answered(&mut self, replicas: Option<usize>) {
        self.is_zero = self.asked.is_some() && replicas == Some(0);
    }
}
