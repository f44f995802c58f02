//! When the periodic comparison of all pods is due, as a state machine.

use std::time::{Duration, Instant};

use crate::sync::{
    engine::scan::{IN_TRANSIT, Scan},
    health::{Mode, Reason, ReconcileRequest, RequestId, State},
    watch::PodWatchers,
};

/// Lets a blip pass before it is reported, and lets what a list found out of sync count as drift.
const CALM_DOWN: Duration = IN_TRANSIT;
const RESYNC_LIMIT: Duration = Duration::from_secs(120);

/// The mode, the obstacle to sync and the state. A change in any of them starts a refresh.
pub type Headline = (Mode, Option<Reason>, State);

enum RefreshStep {
    Idle {
        until: Instant,
    },
    Relisting {
        until: Instant,
    },
    /// Waits until `calm_at`, and then for the queues to empty.
    Settling {
        calm_at: Instant,
        until: Instant,
    },
}

pub enum Due {
    Relist,
    Scan,
}

pub struct Refresher {
    /// Rests while a scan is under way.
    step: RefreshStep,
    pub scan: Option<Scan>,
    default_interval: Duration,
    /// The request that the refresh under way answers, and any request that has come since.
    request: ReconcileRequest,
    pub next_request: Option<ReconcileRequest>,
    reported: Headline,
}

impl Refresher {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            step: RefreshStep::Idle { until: now + interval },
            scan: None,
            default_interval: interval,
            request: ReconcileRequest::default(),
            next_request: None,
            reported: (Mode::Starting, Some(Reason::Starting), State::Frozen),
        }
    }

    pub fn interval(&self) -> Duration {
        self.request.interval.unwrap_or(self.default_interval)
    }

    pub fn poll(
        &mut self,
        headline: Headline,
        watchers: &PodWatchers,
        queues_are_empty: bool,
        now: Instant,
    ) -> Option<Due> {
        if self.scan.is_some() {
            return None;
        }
        let (mode, obstacle, _) = headline;
        let settle =
            |limit| RefreshStep::Settling { calm_at: now + CALM_DOWN, until: now + CALM_DOWN + limit };
        match self.step {
            RefreshStep::Idle { until } => match self.next_request.take() {
                Some(request) => {
                    self.request = request;
                    if !self.request.relist {
                        return Some(Due::Scan);
                    }
                    self.step = RefreshStep::Relisting { until: now + RESYNC_LIMIT };
                    if mode != Mode::Starting {
                        return Some(Due::Relist);
                    }
                }
                None if headline != self.reported => self.step = settle(2 * CALM_DOWN),
                None if now >= until => return Some(Due::Scan),
                None => {}
            },
            RefreshStep::Relisting { until } => {
                let has_listed = watchers.all_live() && mode != Mode::Paused;
                if has_listed || obstacle.is_some_and(|reason| reason != Reason::Starting) || now >= until {
                    self.step = settle(RESYNC_LIMIT);
                }
            }
            RefreshStep::Settling { calm_at, until } => {
                if now >= until || (now >= calm_at && queues_are_empty) {
                    return Some(Due::Scan);
                }
            }
        }
        None
    }

    /// Returns which request the refresh answers.
    pub fn finish(&mut self, headline: Headline, now: Instant) -> RequestId {
        let until = if self.next_request.is_some() { now } else { now + self.interval() };
        self.step = RefreshStep::Idle { until };
        self.reported = headline;
        self.request.id.clone()
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        if self.scan.is_some() {
            return now;
        }
        match self.step {
            RefreshStep::Settling { calm_at, .. } if now < calm_at => calm_at,
            RefreshStep::Idle { until }
            | RefreshStep::Relisting { until }
            | RefreshStep::Settling { until, .. } => until,
        }
    }
}
