//! A standby's watch on the Lease, which saves polling it. It is optional: the rights of 0.1.0 do not allow it.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::Elector;
use crate::sync::watch::{Event, Frame, Request, Watcher};

const ASK_FOR_RIGHTS_AGAIN: Duration = Duration::from_secs(600);

pub struct LeaseWatch {
    watcher: Watcher,
    denied_at: Option<Instant>,
}

impl LeaseWatch {
    pub fn new(rng: Rng) -> Self {
        Self { watcher: Watcher::new(rng), denied_at: None }
    }

    /// Errors go unreported: the elector then polls, and reports its own.
    pub fn receive(&mut self, frame: &Frame, elector: &mut Elector, now: Instant) {
        match self.watcher.receive(frame, now) {
            Some(Event::Changed(raw)) => elector.watched(serde_json::from_slice(raw.json).ok(), now),
            Some(Event::Deleted(_)) => elector.watched(None, now),
            Some(Event::Interrupted(Some(error))) if error.code() == Some(403) => self.denied_at = Some(now),
            _ => {}
        }
    }

    /// The next request if one is due, or else when one will be. A watch that is not renewed ends by itself.
    pub fn poll(&mut self, elector: &Elector, now: Instant) -> (Option<Request>, Option<Instant>) {
        let is_denied = self.denied_at.is_some_and(|denied| now - denied < ASK_FOR_RIGHTS_AGAIN);
        // The fallback has a watch of its own.
        if is_denied || elector.is_fallback() || !elector.stands_by(now) {
            return (None, None);
        }
        (self.watcher.poll(now), self.watcher.wake_at())
    }
}
