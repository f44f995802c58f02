//! Leader election among daemons, as a state machine. Every write of the Lease is a compare-and-swap.
//!
//! ```text
//! read ─┬─ vacant, ours, or unchanged for 15 s ─▶ claim ─▶ renew every 2 s ─▶ release
//!       └─ another's ─▶ read again
//! ```
//!
//! The [`Goal`] says whether to hold the Lease, and whether to record there that this daemon can write all pods.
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

/// How long a renewal lets the leader write pods. It is shorter than [`LEASE_DURATION`], so that the leader has stopped
/// before another daemon takes over.
pub const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// For a daemon that wants the Lease.
const FAST_POLL: Duration = Duration::from_secs(1);
/// For a daemon that only reports who leads.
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
    /// A claim, a renewal or a release. It holds the Lease as last read or written, unless there is no Lease yet.
    WriteAt(Option<Instant>, Option<Box<Lease>>),
    Claiming {
        sent: Instant,
        goal: Goal,
    },
    Releasing,
}

pub struct Elector {
    identity: Identity,
    /// This daemon's rules about condition types, which the plugin reads from the Lease.
    rules: RecordedRules,
    /// False for a sole writer.
    is_beside_plugin: bool,
    goal: Goal,
    step: Step,
    /// The Lease might name this daemon, even if a claim got no reply, and so must be released.
    pub may_hold_lease: bool,
    /// The time in which this daemon may write pods.
    term: Option<Range<Instant>>,
    /// The Lease, and when it last changed. Kept after its deletion, since another daemon's term may still be running.
    last_seen: Option<(Lease, Instant)>,
    /// The error, if any, that keeps this daemon from leading.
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
            may_hold_lease: false,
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

    /// Since when this daemon has led without a gap. A term runs out even if no reply arrives.
    pub fn leading_since(&self, now: Instant) -> Option<Instant> {
        self.term.as_ref().filter(|term| now < term.end).map(|term| term.start)
    }

    /// Giving up the Lease ends the term at once. The release follows, so that a standby need not wait.
    pub fn set_goal(&mut self, goal: Goal) {
        if goal.wants_lease() != self.goal.wants_lease() {
            self.term = None;
            self.error = None;
        }
        // The plugin reads the goal from the Lease, so the next request is due at once.
        if goal != self.goal
            && let Step::ReadAt(at) | Step::WriteAt(at, _) = &mut self.step
        {
            *at = None;
        }
        self.goal = goal;
    }

    fn needs_requests(&self) -> bool {
        self.goal != Goal::Leave || self.may_hold_lease
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let request_at = match self.step {
            Step::ReadAt(at) | Step::WriteAt(at, _) if self.needs_requests() => at,
            _ => None,
        };
        let term_ends_at = self.term.as_ref().map(|term| term.end).filter(|end| now < *end);
        request_at.into_iter().chain(term_ends_at).min()
    }

    /// The next request, if one is due.
    pub fn poll(&mut self, now: Now) -> Option<LeaseRequest> {
        if !self.needs_requests() {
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
        self.may_hold_lease = true;
        lease.renewed = Some(now.wall);
        lease.record.writing = Some(self.goal == Goal::Lead);
        lease.record.version = Some(env!("CARGO_PKG_VERSION").to_owned());
        lease.record.rules = self.rules.clone();
        // A record of the plugin is what later shows that vcluster has lost it. The plugin may have failed to write one.
        if self.is_beside_plugin && self.goal == Goal::Lead {
            lease.plugin.get_or_insert_default();
        }
        // The term's end counts from the sending, since others may see the renewal from that moment on.
        self.step = Step::Claiming { sent: now.instant, goal: self.goal };
        request(lease)
    }

    fn release(&mut self, stored: Option<Box<Lease>>, now: Instant) -> Option<LeaseRequest> {
        let Some(mut lease) = stored.filter(|lease| lease.holder.as_ref() == Some(&self.identity)) else {
            self.step = Step::ReadAt(Some(now + SLOW_POLL));
            self.may_hold_lease = false;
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
        // The whole Lease is compared, since a resource version can come again after a restore of etcd.
        let last_seen = self.last_seen.as_ref().map(|(lease, _)| lease);
        if let Some(changed) = lease.as_deref().filter(|lease| last_seen != Some(lease)) {
            self.last_seen = Some((changed.clone(), now));
        }
        match answered_step {
            Step::Reading if self.has_rival(now) => (self.may_hold_lease, self.term) = (false, None),
            Step::Reading if !self.goal.wants_lease() && !self.may_hold_lease => {}
            Step::Claiming { sent, goal } if self.goal.wants_lease() => {
                let since = self.leading_since(now);
                if since.is_none() {
                    info!(identity = self.identity.0, "took the Lease");
                }
                self.term = Some(since.unwrap_or(now)..sent + TERM);
                // The Lease must not go on showing a goal that has changed meanwhile.
                self.step = Step::WriteAt((goal == self.goal).then_some(now + RENEW_EVERY), lease);
            }
            // If the goal changed while a claim was under way, the release follows at once.
            Step::Reading | Step::Claiming { .. } => self.step = Step::WriteAt(None, lease),
            Step::Releasing => self.may_hold_lease = false,
            // No request is under way in these steps.
            Step::ReadAt(_) | Step::WriteAt(..) => {}
        }
        None
    }

    fn failed(&mut self, error: ApiError, now: Instant) -> Option<ApiError> {
        if error.code() == Some(409) {
            // The conflict may be only an annotation, so the term goes on. The next read ends it if a rival has the Lease.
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
        if std::mem::take(&mut self.may_hold_lease) {
            warn!("could not release the Lease; a standby takes over when it runs out");
        }
    }
}
