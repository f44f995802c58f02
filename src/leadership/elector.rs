//! Leader election on the Lease, as a state machine. Every write is a compare-and-swap.
//!
//! ```text
//! read ─┬─ vacant, or ours ─▶ claim ─▶ renew every 2 s ─▶ release
//!       ├─ the fallback's, and this daemon can write ─▶ ask for it
//!       └─ another's ─▶ watch it, and poll while a renewal is overdue
//! ```

use std::time::{Duration, Instant};

use fastrand::Rng;
use serde_json::json;

use super::{
    Goal, Identity, Lease, RecordedRules, Role,
    sighting::{RENEWAL_OVERDUE, Sighting},
};
use crate::sync::{
    ApiError, Now,
    plan::Rules,
    watch::{Event, Frame, Watcher},
};

/// How long a renewal lets the leader write. The rest of the Lease's duration is the margin for a successor.
pub const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const FAST_POLL: Duration = Duration::from_millis(500);
const SLOW_POLL: Duration = Duration::from_secs(5);
/// A daemon that has led for this long is not in a crash loop.
pub const STABLE_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Debug)]
pub enum LeaseRequest {
    Get,
    Create(Box<Lease>),
    Update(Box<Lease>),
}

pub enum LeaseOutcome {
    Took,
    /// A read found this other replica holding the Lease.
    HeldBy(Identity),
    Failed(ApiError),
    NotReleased,
}

/// The request that is due next, or under way. A time of `None` means at once.
enum Step {
    ReadAt(Option<Instant>),
    Reading,
    /// A claim, a renewal or a release of the Lease as it was last read or written. `None` creates it.
    WriteAt(Option<Instant>, Option<Box<Lease>>),
    Claiming {
        sent: Instant,
    },
    Releasing,
    Ask(Box<Lease>),
    Asking,
}

#[derive(Clone, Copy, PartialEq)]
enum Tenure {
    None,
    /// The Lease may name this replica and so must be released, but it gives no right to write.
    Claimed,
    Term {
        since: Instant,
        until: Instant,
    },
}

pub struct Elector {
    pub identity: Identity,
    /// The rules to record, which only a daemon has.
    rules: Option<Rules>,
    /// For [`super::lease::Record::delivered`].
    pub delivered: Option<u64>,
    goal: Goal,
    step: Step,
    tenure: Tenure,
    /// Stays if the Lease is deleted, since the holder does not know that yet.
    pub sighting: Option<Sighting>,
    /// Saves a standby from polling while the renewals come on time.
    pub watcher: Watcher,
    /// Since when this replica has left the Lease to others, and none has taken it.
    pub vacant_since: Option<Instant>,
    /// Why this replica has no term, if that is for an error.
    pub error: Option<ApiError>,
}

impl Elector {
    pub fn new(identity: Identity, rules: Option<Rules>, rng: Rng) -> Self {
        Self {
            identity,
            rules,
            delivered: None,
            goal: Goal::Leave,
            step: Step::ReadAt(None),
            tenure: Tenure::None,
            sighting: None,
            watcher: Watcher::new(rng),
            vacant_since: None,
            error: None,
        }
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.sighting.as_ref().map(|sighting| &sighting.lease)
    }

    /// Another replica that holds the Lease, and may not be replaced yet.
    pub fn rival(&self, now: Instant) -> Option<&Identity> {
        let sighting = self.sighting.as_ref()?;
        let is_valid = now < sighting.runs_out() + self.identity.role.takeover_delay();
        sighting.lease.holder.as_ref().filter(|holder| is_valid && **holder != self.identity)
    }

    /// Since when this replica has led without a gap. A term ends by the clock alone.
    pub fn leading_since(&self, now: Instant) -> Option<Instant> {
        match self.tenure {
            Tenure::Term { since, until } if now < until => Some(since),
            _ => None,
        }
    }

    pub fn has_no_claim(&self) -> bool {
        self.tenure == Tenure::None
    }

    /// Giving up the Lease ends the term at once. The release follows, so that a standby need not wait.
    pub fn set_goal(&mut self, goal: Goal, now: Instant) {
        if goal.wants_lease() != self.goal.wants_lease() {
            self.end_term();
            self.error = None;
            if let Step::ReadAt(at) | Step::WriteAt(at, _) = &mut self.step {
                *at = None;
            }
        }
        if goal == Goal::Hold && self.leading_since(now).is_some() {
            self.vacant_since = None;
        }
        self.goal = goal;
    }

    fn end_term(&mut self) {
        if self.tenure != Tenure::None {
            self.tenure = Tenure::Claimed;
        }
    }

    fn has_requests(&self) -> bool {
        self.goal != Goal::Leave || !self.has_no_claim()
    }

    /// Whether this replica only waits for another to go, which a watch shows as well as polling does.
    pub fn stands_by(&self, now: Instant) -> bool {
        self.goal != Goal::Leave && self.has_no_claim() && self.error.is_none() && self.rival(now).is_some()
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let request_at = match self.step {
            Step::ReadAt(at) | Step::WriteAt(at, _) if self.has_requests() => at,
            _ => None,
        };
        let term_ends_at = match self.tenure {
            Tenure::Term { until, .. } if now < until => Some(until),
            _ => None,
        };
        request_at.into_iter().chain(term_ends_at).min()
    }

    /// The next request, if one is due.
    pub fn poll(&mut self, now: Now) -> Option<LeaseRequest> {
        if !self.has_requests() {
            return None;
        }
        match &mut self.step {
            Step::ReadAt(at) if *at <= Some(now.instant) => {
                self.step = Step::Reading;
                Some(LeaseRequest::Get)
            }
            Step::WriteAt(at, lease) if *at <= Some(now.instant) => {
                let lease = lease.take();
                if self.goal.wants_lease() {
                    Some(self.claim(lease, now))
                } else {
                    self.release(lease, now.instant)
                }
            }
            Step::Ask(lease) => {
                let mut lease = std::mem::take(lease);
                lease.wanted_by = Some(self.identity.pod().to_owned());
                self.step = Step::Asking;
                Some(LeaseRequest::Update(lease))
            }
            _ => None,
        }
    }

    fn claim(&mut self, stored: Option<Box<Lease>>, now: Now) -> LeaseRequest {
        let request = if stored.is_some() { LeaseRequest::Update } else { LeaseRequest::Create };
        let mut lease = stored.unwrap_or_default();
        let is_takeover = lease.holder.as_ref() != Some(&self.identity);
        if is_takeover {
            lease.holder = Some(self.identity.clone());
            lease.acquired = Some(now.wall);
            lease.transitions = Some(lease.transitions.map_or(0, |count| count.saturating_add(1)));
        }
        // Whoever held the Lease in between may have written, whatever is left of this replica's term.
        if is_takeover || self.has_no_claim() {
            self.tenure = Tenure::Claimed;
        }
        lease.renewed = Some(now.wall);
        lease.wanted_by = None;

        let record = &mut lease.record;
        record.writing = Some(self.goal == Goal::Hold);
        record.delivered = self.delivered.or(record.delivered);
        record.version = Some(env!("CARGO_PKG_VERSION").to_owned());
        if self.identity.role == Role::Daemon {
            record.rules = RecordedRules::Known(json!(self.rules));
            if is_takeover {
                record.unreleased_terms = record.unreleased_terms.saturating_add(1);
            } else if self.leading_since(now.instant).is_some_and(|since| now.instant - since >= STABLE_AFTER)
            {
                record.unreleased_terms = 1;
            }
        }
        // The term counts from before the request: others may see the Lease from that moment on.
        self.step = Step::Claiming { sent: now.instant };
        request(lease)
    }

    fn release(&mut self, stored: Option<Box<Lease>>, now: Instant) -> Option<LeaseRequest> {
        let Some(mut lease) = stored.filter(|lease| lease.holder.as_ref() == Some(&self.identity)) else {
            self.step = Step::ReadAt(Some(now + SLOW_POLL));
            self.tenure = Tenure::None;
            return None;
        };
        lease.holder = None;
        if self.identity.role == Role::Daemon {
            lease.record.unreleased_terms = 0;
        }
        self.step = Step::Releasing;
        Some(LeaseRequest::Update(lease))
    }

    fn poll_interval(&self) -> Duration {
        if self.goal == Goal::Follow { SLOW_POLL } else { FAST_POLL }
    }

    /// Takes the reply to the last request. `None` is the reply for a Lease that does not exist.
    pub fn answered(
        &mut self,
        reply: Result<Option<Box<Lease>>, ApiError>,
        now: Instant,
    ) -> Option<LeaseOutcome> {
        let next_read = Step::ReadAt(Some(now + self.poll_interval()));
        let answered_step = std::mem::replace(&mut self.step, next_read);
        let lease = match reply {
            Ok(lease) => lease,
            Err(error) => return self.failed(error, now),
        };
        self.error = None;
        if let Some(lease) = &lease {
            self.saw(Lease::clone(lease), now);
        }
        match answered_step {
            Step::Reading => return self.read(lease, now),
            Step::Claiming { sent } if self.goal.wants_lease() => {
                let since = self.leading_since(now);
                self.tenure = Tenure::Term { since: since.unwrap_or(now), until: sent + TERM };
                self.step = Step::WriteAt(Some(now + RENEW_EVERY), lease);
                if since.is_none() {
                    return Some(LeaseOutcome::Took);
                }
            }
            // The goal changed while the claim was under way, so the release follows at once.
            Step::Claiming { .. } => self.step = Step::WriteAt(None, lease),
            Step::Releasing | Step::Asking => self.tenure = Tenure::None,
            // No request is under way in these steps.
            Step::ReadAt(_) | Step::WriteAt(..) | Step::Ask(_) => {}
        }
        None
    }

    fn saw(&mut self, lease: Lease, now: Instant) {
        self.sighting = Some(Sighting::after(self.sighting.take(), lease, &self.identity, now));
    }

    fn read(&mut self, lease: Option<Box<Lease>>, now: Instant) -> Option<LeaseOutcome> {
        let Some(rival) = self.rival(now).cloned() else {
            if self.goal == Goal::Follow {
                self.vacant_since.get_or_insert(now);
            }
            if self.goal.wants_lease() || !self.has_no_claim() {
                self.step = Step::WriteAt(None, lease);
            }
            return None;
        };
        self.tenure = Tenure::None;
        self.vacant_since = None;
        if let Some(lease) = lease.filter(|lease| self.should_ask_for(lease)) {
            self.step = Step::Ask(lease);
        }
        Some(LeaseOutcome::HeldBy(rival))
    }

    fn should_ask_for(&self, lease: &Lease) -> bool {
        let fallback_holds_it = lease.holder.as_ref().is_some_and(|holder| holder.role == Role::Fallback);
        let can_do_better = self.goal == Goal::Hold && self.identity.role == Role::Daemon;
        fallback_holds_it && can_do_better && lease.wanted_by.is_none()
    }

    fn failed(&mut self, error: ApiError, now: Instant) -> Option<LeaseOutcome> {
        let leads = self.leading_since(now).is_some();
        if error.code() == Some(409) {
            // A daemon's request for the Lease causes a conflict too. The fallback then keeps its term, so that it can
            // finish its writes before it releases the Lease (controller/warm_up.rs).
            if leads && self.identity.role == Role::Fallback {
                self.step = Step::ReadAt(None);
            } else {
                self.end_term();
                self.step = Step::ReadAt(Some(now + FAST_POLL));
            }
            return None;
        }
        let pause = if self.goal.wants_lease() { FAST_POLL } else { SLOW_POLL };
        self.step = Step::ReadAt(Some(now + error.retry_after().unwrap_or_default().max(pause)));
        match self.goal {
            Goal::Leave | Goal::Follow if self.has_no_claim() => None,
            // The Lease runs out by itself.
            Goal::Leave | Goal::Follow => {
                self.tenure = Tenure::None;
                Some(LeaseOutcome::NotReleased)
            }
            Goal::StayCold | Goal::HoldImpaired | Goal::Hold => {
                self.error = if leads { None } else { Some(error.clone()) };
                Some(LeaseOutcome::Failed(error))
            }
        }
    }

    /// The watch may be long out of date, so an event only moves the next read. Only a read lets the Lease be taken.
    pub fn receive<'a>(&mut self, frame: &'a Frame, now: Instant) -> Option<Event<'a>> {
        let event = self.watcher.receive(frame, now)?;
        let lease: Option<Lease> = match &event {
            Event::Changed(raw) => serde_json::from_slice(raw.json).ok(),
            Event::Deleted(_) => None,
            _ => return Some(event),
        };
        if self.stands_by(now) && matches!(self.step, Step::ReadAt(Some(_))) {
            self.step = Step::ReadAt(None);
            let is_renewal =
                |lease: &Lease| lease.holder.as_ref() == self.rival(now) && !self.should_ask_for(lease);
            if let Some(renewal) = lease.filter(is_renewal) {
                self.saw(renewal, now);
                self.step = Step::ReadAt(Some(now + RENEWAL_OVERDUE.max(self.poll_interval())));
            }
        }
        None
    }
}
