//! When the periodic look at everything is due, as a state machine.

use std::time::{Duration, Instant};

use crate::sync::{
    engine::scan::{IN_TRANSIT, Scan},
    health::{Mode, Reason, ReconcileRequest, RequestId, State},
};

/// Lets a blip pass before it is reported, and lets what a list found out of sync count as drift.
const CALM_DOWN: Duration = IN_TRANSIT;
const RESYNC_LIMIT: Duration = Duration::from_secs(120);
/// Drift is lasting after one refresh interval, within these bounds.
const SHORTEST_LASTING: Duration = Duration::from_secs(5);
const LONGEST_LASTING: Duration = Duration::from_secs(30);

/// A change in this is reported at once.
pub type Headline = (Mode, Option<Reason>, State);

/// What the refresher waits on.
pub struct Situation {
    pub headline: Headline,
    pub watches_are_live: bool,
    pub queues_are_empty: bool,
}

enum Phase {
    Idle {
        until: Instant,
    },
    Relisting {
        until: Instant,
    },
    /// For `CALM_DOWN`, and then for the queues.
    Settling {
        from: Instant,
        until: Instant,
    },
    Scanning(Box<Scan>),
}

pub enum Due {
    Relist,
    Scan,
}

pub struct Refresher {
    phase: Phase,
    default_interval: Duration,
    /// The demand that the refresh under way answers, and one that came since.
    demand: ReconcileRequest,
    next_demand: Option<ReconcileRequest>,
    reported: Headline,
}

impl Refresher {
    pub fn new(interval: Duration, now: Instant) -> Self {
        Self {
            phase: Phase::Idle { until: now + interval },
            default_interval: interval,
            demand: ReconcileRequest::default(),
            next_demand: None,
            reported: (Mode::Starting, Some(Reason::Starting), State::Frozen),
        }
    }

    pub fn demand(&mut self, demand: ReconcileRequest) {
        self.next_demand = Some(demand);
    }

    pub fn interval(&self) -> Duration {
        self.demand.interval.unwrap_or(self.default_interval)
    }

    pub fn lasting_drift(&self) -> Duration {
        self.interval().clamp(SHORTEST_LASTING, LONGEST_LASTING)
    }

    pub fn poll(&mut self, situation: &Situation, now: Instant) -> Option<Due> {
        let (mode, obstacle, _) = situation.headline;
        let settle = |limit| Phase::Settling { from: now + CALM_DOWN, until: now + CALM_DOWN + limit };
        match self.phase {
            Phase::Idle { until } => match self.next_demand.take() {
                Some(demand) => {
                    self.demand = demand;
                    if !self.demand.relist {
                        return Some(Due::Scan);
                    }
                    self.phase = Phase::Relisting { until: now + RESYNC_LIMIT };
                    return (mode != Mode::Starting).then_some(Due::Relist);
                }
                None if situation.headline != self.reported => self.phase = settle(2 * CALM_DOWN),
                None if now >= until => return Some(Due::Scan),
                None => {}
            },
            Phase::Relisting { until } => {
                let listed = situation.watches_are_live && mode != Mode::Paused;
                if listed || obstacle.is_some_and(|reason| reason != Reason::Starting) || now >= until {
                    self.phase = settle(RESYNC_LIMIT);
                }
            }
            Phase::Settling { from, until }
                if now >= until || (now >= from && situation.queues_are_empty) =>
            {
                return Some(Due::Scan);
            }
            Phase::Settling { .. } | Phase::Scanning(_) => {}
        }
        None
    }

    pub fn begin(&mut self, scan: Scan) {
        self.phase = Phase::Scanning(Box::new(scan));
    }

    pub fn scan(&mut self) -> Option<&mut Scan> {
        match &mut self.phase {
            Phase::Scanning(scan) => Some(scan),
            _ => None,
        }
    }

    /// Returns what the refresh answers.
    pub fn finish(&mut self, headline: Headline, now: Instant) -> RequestId {
        let until = if self.next_demand.is_some() { now } else { now + self.interval() };
        (self.phase, self.reported) = (Phase::Idle { until }, headline);
        self.demand.stamp.clone()
    }

    pub fn wake_at(&self, now: Instant) -> Instant {
        match self.phase {
            Phase::Settling { from, .. } if now < from => from,
            Phase::Idle { until } | Phase::Relisting { until } | Phase::Settling { until, .. } => until,
            Phase::Scanning(_) => now,
        }
    }
}
