//! Leader election among daemons, as a state machine. Every write of the Lease is a compare-and-swap.
//!
//! ```text
//! read ─┬─ vacant, ours, or unchanged for 15 s ─▶ claim ─▶ renew every 2 s ─▶ release
//!       └─ another's ─▶ read again
//! ```
//!
//! No clocks are compared: each daemon times what it has itself seen, on its own monotonic clock.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use tracing::{info, warn};

use super::{
    lease::{Identity, LEASE_DURATION, Lease, RecordedRules},
    tables::Goal,
};
use crate::sync::{ApiError, Now, Rules};

/// How long a renewal lets the leader write. The rest of the Lease's duration is the margin for a successor.
pub const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// For a daemon that wants the Lease, and for one that only reports who leads.
const FAST_POLL: Duration = Duration::from_secs(1);
const SLOW_POLL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub enum LeaseRequest {
    Get,
    Create(Box<Lease>),
    Update(Box<Lease>),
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
}

pub struct Elector {
    identity: Identity,
    /// The rules to record.
    rules: RecordedRules,
    is_beside_plugin: bool,
    goal: Goal,
    step: Step,
    /// The Lease may name this daemon, and so must be released. Only a term gives the right to write.
    pub has_claim: bool,
    term: Option<Range<Instant>>,
    /// The Lease, and since when it has been just so. Stays if the Lease is deleted, as the holder does not know that yet.
    last_seen: Option<(Lease, Instant)>,
    /// Why this daemon has no term, if that is for an error.
    pub error: Option<ApiError>,
}

impl Elector {
    pub fn new(identity: Identity, rules: &Rules, is_beside_plugin: bool) -> Self {
        Self {
            identity,
            rules: RecordedRules::of(Some(rules)),
            is_beside_plugin,
            goal: Goal::Leave,
            step: Step::ReadAt(None),
            has_claim: false,
            term: None,
            last_seen: None,
            error: None,
        }
    }

    /// Whether another daemon holds the Lease, and may not be replaced yet.
    pub fn has_rival(&self, now: Instant) -> bool {
        let Some((lease, since)) = &self.last_seen else { return false };
        now < *since + LEASE_DURATION && lease.daemon().is_some_and(|holder| *holder != self.identity)
    }

    /// Since when this daemon has led without a gap. A term ends by the clock alone.
    pub fn leading_since(&self, now: Instant) -> Option<Instant> {
        self.term.as_ref().filter(|term| now < term.end).map(|term| term.start)
    }

    /// Giving up the Lease ends the term at once. The release follows, so that a standby need not wait.
    pub fn set_goal(&mut self, goal: Goal) {
        if goal.wants_lease() != self.goal.wants_lease() {
            self.term = None;
            self.error = None;
        }
        // The plugin goes by the Lease, so that shows a new goal at once.
        if goal != self.goal
            && let Step::ReadAt(at) | Step::WriteAt(at, _) = &mut self.step
        {
            *at = None;
        }
        self.goal = goal;
    }

    fn has_requests(&self) -> bool {
        self.goal != Goal::Leave || self.has_claim
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let request_at = match self.step {
            Step::ReadAt(at) | Step::WriteAt(at, _) if self.has_requests() => at,
            _ => None,
        };
        let term_ends_at = self.term.as_ref().map(|term| term.end).filter(|end| now < *end);
        request_at.into_iter().chain(term_ends_at).min()
    }

    /// The next request, if one is due.
    pub fn poll(&mut self, now: Now) -> Option<LeaseRequest> {
        if !self.has_requests() {
            return None;
        }
        match &mut self.step {
            Step::ReadAt(at) if at.is_none_or(|at| at <= now.instant) => {
                self.step = Step::Reading;
                Some(LeaseRequest::Get)
            }
            Step::WriteAt(at, lease) if at.is_none_or(|at| at <= now.instant) => {
                let lease = lease.take();
                if self.goal.wants_lease() {
                    Some(self.claim(lease, now))
                } else {
                    self.release(lease, now.instant)
                }
            }
            _ => None,
        }
    }

    fn claim(&mut self, stored: Option<Box<Lease>>, now: Now) -> LeaseRequest {
        let request = if stored.is_some() { LeaseRequest::Update } else { LeaseRequest::Create };
        let mut lease = stored.unwrap_or_default();
        if lease.holder.as_ref() != Some(&self.identity) {
            lease.holder = Some(self.identity.clone());
            lease.acquired = Some(now.wall);
            lease.transitions = Some(lease.transitions.map_or(0, |count| count.saturating_add(1)));
            // Whoever held the Lease in between may have written, whatever is left of this daemon's term.
            self.term = None;
        }
        self.has_claim = true;
        lease.renewed = Some(now.wall);
        lease.record.writing = Some(self.goal == Goal::Lead);
        lease.record.version = Some(env!("CARGO_PKG_VERSION").to_owned());
        lease.record.rules = self.rules.clone();
        // The plugin's loss must show even if the plugin could not record itself.
        if self.is_beside_plugin && self.goal == Goal::Lead {
            lease.plugin.get_or_insert_default();
        }
        // The term counts from before the request: others may see the Lease from that moment on.
        self.step = Step::Claiming { sent: now.instant };
        request(lease)
    }

    fn release(&mut self, stored: Option<Box<Lease>>, now: Instant) -> Option<LeaseRequest> {
        let Some(mut lease) = stored.filter(|lease| lease.holder.as_ref() == Some(&self.identity)) else {
            self.step = Step::ReadAt(Some(now + SLOW_POLL));
            self.has_claim = false;
            return None;
        };
        lease.holder = None;
        self.step = Step::Releasing;
        Some(LeaseRequest::Update(lease))
    }

    /// Takes the reply to the last request. `None` is the reply for a Lease that does not exist. Returns an error that
    /// keeps this daemon from a Lease that it wants.
    pub fn answered(
        &mut self,
        reply: Result<Option<Box<Lease>>, ApiError>,
        now: Instant,
    ) -> Option<ApiError> {
        let asked_pause = reply.as_ref().err().and_then(ApiError::retry_after).unwrap_or_default();
        let pause = asked_pause.max(if self.goal == Goal::Follow { SLOW_POLL } else { FAST_POLL });
        let answered_step = std::mem::replace(&mut self.step, Step::ReadAt(Some(now + pause)));
        let lease = match reply {
            Ok(lease) => lease,
            Err(error) => return self.failed(error, now),
        };
        self.error = None;
        // The whole Lease is compared, since a restored server hands out the same resource version again.
        let last_seen = self.last_seen.as_ref().map(|(lease, _)| lease);
        if let Some(changed) = lease.as_deref().filter(|lease| last_seen != Some(lease)) {
            self.last_seen = Some((changed.clone(), now));
        }
        match answered_step {
            Step::Reading if self.has_rival(now) => (self.has_claim, self.term) = (false, None),
            Step::Reading if !self.goal.wants_lease() && !self.has_claim => {}
            Step::Claiming { sent } if self.goal.wants_lease() => {
                let since = self.leading_since(now);
                if since.is_none() {
                    info!(identity = self.identity.0, "took the Lease");
                }
                self.term = Some(since.unwrap_or(now)..sent + TERM);
                self.step = Step::WriteAt(Some(now + RENEW_EVERY), lease);
            }
            // If the goal changed while a claim was under way, the release follows at once.
            Step::Reading | Step::Claiming { .. } => self.step = Step::WriteAt(None, lease),
            Step::Releasing => self.has_claim = false,
            // No request is under way in these steps.
            Step::ReadAt(_) | Step::WriteAt(..) => {}
        }
        None
    }

    fn failed(&mut self, error: ApiError, now: Instant) -> Option<ApiError> {
        if error.code() == Some(409) {
            // The plugin or a person may have annotated the Lease. If a rival has it, the read ends the term.
            self.step = Step::ReadAt(Some(now + FAST_POLL / 2));
        } else if self.goal.wants_lease() {
            self.error = if self.leading_since(now).is_some() { None } else { Some(error.clone()) };
            return Some(error);
        } else {
            self.abandon_claim();
        }
        None
    }

    pub fn abandon_claim(&mut self) {
        if std::mem::take(&mut self.has_claim) {
            warn!("could not release the Lease; a standby takes over when it runs out");
        }
    }
}
