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

use crate::api::{ApiError, Now};

const LEASE_SECONDS: i32 = 15;
/// How long a renewal lets the leader write. The rest of the lease is the margin for a successor.
const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const STANDBY_POLL: Duration = Duration::from_millis(500);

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
    identity: String,
    phase: Phase,
    /// The Lease as we last wrote it, which saves reading it before each renewal.
    held: Option<Arc<Lease>>,
    /// The Lease as another replica last held it, and when that runs out. The version alone would not do:
    /// a restored server hands the same one out again.
    rival: Option<(Arc<Lease>, Instant)>,
    term: Option<Term>,
    /// The Lease may name us, so it has to be released.
    claimed: bool,
    wants_lease: bool,
    error: Option<ApiError>,
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl Elector {
    pub fn new(name: String, identity: String) -> Self {
        let phase = Phase::Waiting(None);
        Self {
            name,
            identity,
            phase,
            held: None,
            rival: None,
            term: None,
            claimed: false,
            wants_lease: false,
            error: None,
        }
    }

    /// Since when this replica has led without a gap. A term ends by the clock alone.
    pub fn leading_since(&self, now: Instant) -> Option<Instant> {
        self.term.filter(|term| now < term.until).map(|term| term.since)
    }

    /// Why there is no term, if that is for an error.
    pub fn error(&self) -> Option<&ApiError> {
        self.error.as_ref()
    }

    pub fn has_let_go(&self) -> bool {
        !self.claimed
    }

    /// To stand down ends the term at once, and then releases the Lease so that a standby need not wait.
    pub fn set_goal(&mut self, wants_lease: bool) {
        if self.wants_lease && !wants_lease {
            (self.term, self.error) = (None, None);
            if let Phase::Waiting(until) = &mut self.phase {
                *until = None;
            }
        }
        self.wants_lease = wants_lease;
    }

    pub fn wake_at(&self, now: Instant) -> Option<Instant> {
        let request = match self.phase {
            Phase::Waiting(until) if self.wants_lease || self.claimed => until,
            _ => None,
        };
        request.into_iter().chain(self.term.map(|term| term.until).filter(|until| *until > now)).min()
    }

    /// The next request, if one is due.
    pub fn poll(&mut self, now: Now) -> Option<LeaseRequest> {
        let current = match &self.phase {
            Phase::Waiting(until) if *until <= Some(now.instant) && (self.wants_lease || self.claimed) => {
                let Some(held) = self.held.take() else {
                    self.phase = Phase::Reading;
                    return Some(LeaseRequest::Get);
                };
                Some(held)
            }
            Phase::MayWrite(current) => current.clone(),
            _ => return None,
        };
        if self.wants_lease { Some(self.claim(current, now)) } else { self.release(current) }
    }

    fn claim(&mut self, current: Option<Arc<Lease>>, now: Now) -> LeaseRequest {
        let request = if current.is_some() { LeaseRequest::Update } else { LeaseRequest::Create };
        let new = || Lease {
            metadata: ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() },
            spec: None,
        };
        let mut lease = current.map_or_else(new, Arc::unwrap_or_clone);
        let renewing = holder(&lease) == self.identity;
        let spec = lease.spec.get_or_insert_default();
        if !renewing {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time = Some(MicroTime(now.wall));
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
            // Whoever held it in between may have written, whatever is left of our term.
            self.term = None;
        }
        spec.renew_time = Some(MicroTime(now.wall));
        spec.lease_duration_seconds = Some(LEASE_SECONDS);
        // The term counts from before the request: others may see the Lease from that moment on.
        (self.phase, self.claimed) = (Phase::Claiming { sent: now.instant }, true);
        request(Box::new(lease))
    }

    fn release(&mut self, current: Option<Arc<Lease>>) -> Option<LeaseRequest> {
        let Some(mut lease) =
            current.filter(|lease| holder(lease) == self.identity).map(Arc::unwrap_or_clone)
        else {
            (self.phase, self.claimed) = (Phase::Waiting(None), false);
            return None;
        };
        lease.spec.get_or_insert_default().holder_identity = None;
        self.phase = Phase::Releasing;
        Some(LeaseRequest::Update(Box::new(lease)))
    }

    /// `None` is the answer for a Lease that does not exist.
    pub fn answered(
        &mut self,
        reply: Result<Option<Arc<Lease>>, ApiError>,
        now: Instant,
    ) -> Option<LeaseOutcome> {
        let phase = std::mem::replace(&mut self.phase, Phase::Waiting(Some(now + STANDBY_POLL)));
        let lease = match reply {
            Ok(lease) => lease,
            Err(error) => return self.failed(error, now),
        };
        self.error = None;
        match phase {
            Phase::Reading if self.may_take(lease.as_ref(), now) => self.phase = Phase::MayWrite(lease),
            Phase::Claiming { sent } if self.wants_lease => {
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

    fn failed(&mut self, error: ApiError, now: Instant) -> Option<LeaseOutcome> {
        if error.code() == Some(409) {
            self.term = None;
            return None;
        }
        if !self.wants_lease {
            // It runs out by itself.
            return std::mem::take(&mut self.claimed).then_some(LeaseOutcome::NotReleased);
        }
        self.phase = Phase::Waiting(Some(now + error.retry_after().unwrap_or_default().max(STANDBY_POLL)));
        self.error = self.leading_since(now).is_none().then(|| error.clone());
        Some(LeaseOutcome::Failed(error))
    }

    fn may_take(&mut self, lease: Option<&Arc<Lease>>, now: Instant) -> bool {
        match lease {
            Some(lease) if holder(lease).is_empty() || holder(lease) == self.identity => self.rival = None,
            Some(lease) if self.rival.as_ref().is_none_or(|(seen, _)| seen != lease) => {
                let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
                let lasts = Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into());
                self.rival = Some((lease.clone(), now + lasts));
            }
            // Also where the Lease was deleted: its holder does not know that yet.
            _ => {}
        }
        self.rival.as_ref().is_none_or(|(_, runs_out)| now >= *runs_out)
    }
}
