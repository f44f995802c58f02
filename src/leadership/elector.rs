//! Leader election on a Lease, as a state machine. Every write is a compare-and-swap, and no clocks are
//! compared: each replica times what it has itself seen, on its own monotonic clock.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::coordination::v1::Lease,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};

use super::lease::{Identity, LEASE_SECONDS, LastRules, LeaseExt};
use crate::sync::{ApiError, Now};

/// How long a renewal lets the leader write. The rest of the lease is the margin for a successor.
pub const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const STANDBY_POLL: Duration = Duration::from_millis(500);
/// How long a watch may take to show the next renewal before it is mistrusted, and polling resumes.
const RENEWAL_IS_DUE: Duration = Duration::from_millis(2500);
const FOLLOWER_POLL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Goal {
    /// Release the Lease, and then ask nothing.
    Leave,
    /// Release it, and keep an eye on who leads.
    Follow,
    Lead,
    /// Nothing else keeps this replica from writing, so a daemon asks a fallback for the Lease.
    Write,
}

/// Who stands for election, and what it already knows.
#[derive(Clone)]
pub struct Candidate {
    pub lease: String,
    pub identity: Identity,
    pub rules: LastRules,
    /// The Lease as another replica held it, and when that runs out.
    pub rival: Option<(Arc<Lease>, Instant)>,
}

#[derive(Clone)]
pub enum LeaseRequest {
    Get,
    Create(Box<Lease>),
    Update(Box<Lease>),
}

pub enum LeaseOutcome {
    Took,
    Failed(ApiError),
    NotReleased,
}

enum Phase {
    /// Until the next request, which `None` makes at once.
    Waiting(Option<Instant>),
    Reading,
    /// With the Lease as it was read, if it exists.
    MayWrite(Option<Arc<Lease>>),
    MayAsk(Arc<Lease>),
    Asking,
    Claiming {
        sent: Instant,
    },
    Releasing,
}

#[derive(Clone, Copy)]
struct Term {
    since: Instant,
    until: Instant,
}

pub struct Elector {
    name: String,
    identity: Identity,
    rules: LastRules,
    delivered: Option<u64>,
    phase: Phase,
    /// The Lease as we last wrote it, which saves reading it before each renewal.
    held: Option<Arc<Lease>>,
    /// The Lease as another replica last held it, and when that runs out. The version alone would not do:
    /// a restored server hands the same one out again.
    rival: Option<(Arc<Lease>, Instant)>,
    term: Option<Term>,
    /// The Lease may name us, so it has to be released.
    claimed: bool,
    goal: Goal,
    /// Since when this replica has left the Lease to others, and none has taken it.
    vacant_since: Option<Instant>,
    error: Option<ApiError>,
}

impl Elector {
    pub fn new(Candidate { lease, identity, rules, rival }: Candidate) -> Self {
        Self {
            name: lease,
            identity,
            rules,
            delivered: None,
            phase: Phase::Waiting(None),
            held: None,
            rival,
            term: None,
            claimed: false,
            goal: Goal::Leave,
            vacant_since: None,
            error: None,
        }
    }

    /// For the Lease, so that a fallback knows from where on to look for last statuses.
    pub fn delivered_up_to(&mut self, host_version: u64) {
        self.delivered = Some(host_version);
    }

    pub fn is_fallback(&self) -> bool {
        self.identity.is_fallback()
    }

    /// Another replica that holds the Lease, and has renewed it lately.
    pub fn rival(&self, now: Instant) -> Option<Identity> {
        self.rival.as_ref().filter(|(_, runs_out)| now < *runs_out)?.0.holder()
    }

    /// Since when this replica has led without a gap. A term ends by the clock alone.
    pub fn leading_since(&self, now: Instant) -> Option<Instant> {
        self.term.filter(|term| now < term.until).map(|term| term.since)
    }

    /// Why there is no term, if that is for an error.
    pub fn error(&self) -> Option<&ApiError> {
        self.error.as_ref()
    }

    pub fn vacant_since(&self) -> Option<Instant> {
        self.vacant_since
    }

    pub fn has_let_go(&self) -> bool {
        !self.claimed
    }

    /// To stand down ends the term at once, and then releases the Lease so that a standby need not wait.
    pub fn set_goal(&mut self, goal: Goal) {
        let wanted_lease = self.wants_lease();
        self.goal = goal;
        self.vacant_since.take_if(|_| goal == Goal::Write);
        if wanted_lease != self.wants_lease() {
            (self.term, self.error) = (None, None);
            if let Phase::Waiting(until) = &mut self.phase {
                *until = None;
            }
        }
    }

    fn wants_lease(&self) -> bool {
        self.goal >= Goal::Lead
    }

    fn has_requests(&self) -> bool {
        self.goal != Goal::Leave || self.claimed
    }

    fn is_ours(&self, lease: &Lease) -> bool {
        lease.holder().as_ref() == Some(&self.identity)
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let request = match self.phase {
            Phase::Waiting(until) if self.has_requests() => until,
            _ => None,
        };
        request.into_iter().chain(self.term.map(|term| term.until).filter(|until| *until > now)).min()
    }

    /// The next request, if one is due.
    pub fn poll(&mut self, now: Now) -> Option<LeaseRequest> {
        let current = match &self.phase {
            Phase::Waiting(until) if *until <= Some(now.instant) && self.has_requests() => {
                let Some(held) = self.held.take() else {
                    self.phase = Phase::Reading;
                    return Some(LeaseRequest::Get);
                };
                Some(held)
            }
            Phase::MayWrite(current) => current.clone(),
            Phase::MayAsk(current) => {
                let mut lease = Lease::clone(current);
                lease.ask_for(self.identity.pod());
                self.phase = Phase::Asking;
                return Some(LeaseRequest::Update(Box::new(lease)));
            }
            _ => return None,
        };
        if self.wants_lease() { Some(self.claim(current, now)) } else { self.release(current, now.instant) }
    }

    fn claim(&mut self, current: Option<Arc<Lease>>, now: Now) -> LeaseRequest {
        let request = if current.is_some() { LeaseRequest::Update } else { LeaseRequest::Create };
        let new = || Lease {
            metadata: ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() },
            spec: None,
        };
        let mut lease = current.map_or_else(new, Arc::unwrap_or_clone);
        let delivered = self.delivered.or_else(|| lease.delivered());
        let renewing = self.is_ours(&lease);
        let spec = lease.spec.get_or_insert_default();
        if !renewing {
            spec.holder_identity = Some(self.identity.0.clone());
            spec.acquire_time = Some(MicroTime(now.wall));
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            // Whoever held it in between may have written, whatever is left of our term.
            self.term = None;
        }
        spec.renew_time = Some(MicroTime(now.wall));
        spec.lease_duration_seconds = Some(LEASE_SECONDS);
        lease.record(&self.rules, self.goal == Goal::Write, delivered);
        // The term counts from before the request: others may see the Lease from that moment on.
        (self.phase, self.claimed) = (Phase::Claiming { sent: now.instant }, true);
        request(Box::new(lease))
    }

    fn release(&mut self, current: Option<Arc<Lease>>, now: Instant) -> Option<LeaseRequest> {
        let Some(mut lease) = current.filter(|lease| self.is_ours(lease)).map(Arc::unwrap_or_clone) else {
            (self.phase, self.claimed) = (Phase::Waiting(Some(now + FOLLOWER_POLL)), false);
            return None;
        };
        lease.release();
        self.phase = Phase::Releasing;
        Some(LeaseRequest::Update(Box::new(lease)))
    }

    /// `None` is the answer for a Lease that does not exist.
    pub fn answered(
        &mut self,
        reply: Result<Option<Arc<Lease>>, ApiError>,
        now: Instant,
    ) -> Option<LeaseOutcome> {
        let pause = if self.wants_lease() { STANDBY_POLL } else { FOLLOWER_POLL };
        let phase = std::mem::replace(&mut self.phase, Phase::Waiting(Some(now + pause)));
        let lease = match reply {
            Ok(lease) => lease,
            Err(error) => return self.failed(error, now),
        };
        self.error = None;
        let is_free = matches!(phase, Phase::Reading) && self.may_take(lease.as_ref(), now);
        if matches!(phase, Phase::Reading) {
            let since = self.vacant_since.or((self.goal == Goal::Follow).then_some(now));
            self.vacant_since = since.filter(|_| is_free);
        }
        match phase {
            Phase::Reading if is_free && (self.wants_lease() || self.claimed) => {
                self.phase = Phase::MayWrite(lease);
            }
            Phase::Reading if let Some(lease) = lease.as_ref().filter(|lease| self.should_ask_for(lease)) => {
                (self.phase, self.term, self.claimed) = (Phase::MayAsk(lease.clone()), None, false);
            }
            Phase::Claiming { sent } if self.wants_lease() => {
                let since = self.leading_since(now);
                self.term = Some(Term { since: since.unwrap_or(now), until: sent + TERM });
                (self.held, self.phase) = (lease, Phase::Waiting(Some(now + RENEW_EVERY)));
                return since.is_none().then_some(LeaseOutcome::Took);
            }
            Phase::Claiming { .. } => self.phase = Phase::MayWrite(lease),
            _ => (self.term, self.claimed) = (None, false),
        }
        None
    }

    /// Whether it only waits for another replica to go, which a watch can show as well as polling does.
    pub fn stands_by(&self, now: Instant) -> bool {
        self.has_requests() && !self.claimed && self.error.is_none() && self.rival(now).is_some()
    }

    /// The Lease as a watch shows it, which may be long out of date. So it can put the next read off or bring
    /// it forward, but only a read lets the Lease be taken. `None` if it was deleted.
    pub fn watched(&mut self, lease: Option<Arc<Lease>>, now: Instant) {
        let Phase::Waiting(Some(next_read)) = self.phase else { return };
        if !self.stands_by(now) {
            return;
        }
        let renewal = lease.filter(|lease| lease.holder() == self.rival(now) && !self.should_ask_for(lease));
        self.phase = Phase::Waiting(renewal.map(|lease| {
            self.may_take(Some(&lease), now);
            if self.wants_lease() { next_read.max(now + RENEWAL_IS_DUE) } else { now + FOLLOWER_POLL }
        }));
    }

    fn failed(&mut self, error: ApiError, now: Instant) -> Option<LeaseOutcome> {
        if error.code() == Some(409) && self.is_fallback() && self.leading_since(now).is_some() {
            // A daemon's request changes the Lease too, and must not cut the drain short.
            self.phase = Phase::Waiting(None);
            return None;
        }
        if error.code() == Some(409) {
            (self.term, self.phase) = (None, Phase::Waiting(Some(now + STANDBY_POLL)));
            return None;
        }
        if !self.wants_lease() {
            // It runs out by itself.
            return std::mem::take(&mut self.claimed).then_some(LeaseOutcome::NotReleased);
        }
        self.phase = Phase::Waiting(Some(now + error.retry_after().unwrap_or_default().max(STANDBY_POLL)));
        self.error = self.leading_since(now).is_none().then(|| error.clone());
        Some(LeaseOutcome::Failed(error))
    }

    fn should_ask_for(&self, lease: &Lease) -> bool {
        let is_fallbacks = lease.holder().is_some_and(|holder| holder.is_fallback());
        self.goal == Goal::Write && !self.is_fallback() && is_fallbacks && !lease.is_wanted()
    }

    fn may_take(&mut self, lease: Option<&Arc<Lease>>, now: Instant) -> bool {
        match lease {
            Some(lease) if lease.holder().is_none() || self.is_ours(lease) => self.rival = None,
            Some(lease) if self.rival.as_ref().is_none_or(|(seen, _)| seen != lease) => {
                self.rival = Some((lease.clone(), now + lease.duration()));
            }
            // Also where the Lease was deleted: its holder does not know that yet.
            _ => {}
        }
        self.rival.as_ref().is_none_or(|(_, runs_out)| now >= *runs_out)
    }
}
