//! The next step for one pod in one direction. It only looks: the caller takes the step.

use std::time::Instant;

use super::{
    Context, Permit,
    action::Purpose,
    cache::Record,
    queue::Class,
    work::Work,
    write_state::{Admission, Attempt, WriteState},
};
use crate::sync::{
    ApiError,
    plan::{Storable, Update},
    pod::{Digest, Side},
};

pub enum Step {
    InSync,
    /// A write is due, and known to change nothing.
    NoOp,
    /// Until the permit or a watch changes.
    Park,
    /// Until the host's watches have delivered all that happened before then.
    AwaitHost(Instant),
    Wait(Instant),
    Retry(Instant),
    BackOffFromRival(Instant, Planned),
    LogOnly(Planned),
    Write(Class, Planned),
    Read(Class, Side, Purpose),
    ReadClaim(String),
}

pub struct Planned {
    pub update: Update,
    pub attempt: Attempt,
    /// Why the whole was refused, if this is only its valid part.
    pub refusal: Option<ApiError>,
}

/// All that a decision about one pod depends on.
pub struct Case<'a> {
    pub side: Side,
    pub work: &'a Work,
    pub record: &'a Record,
    pub state: &'a WriteState,
    pub storable: &'a Storable,
    pub context: &'a Context<'a>,
}

impl Case<'_> {
    pub fn next_step(&self) -> Step {
        let Some(claim) = self.work.unresolved_claim(self.side) else { return self.write_step() };
        let wait_for_claim = match self.state.claims_retry {
            Some((_, at)) if self.context.now.instant < at => Step::Retry(at),
            _ if !self.is_live(Side::Host) => Step::Park,
            _ => return Step::ReadClaim(claim),
        };
        // Status goes up without claims that cannot be read now, rather than wait for them.
        match self.write_step() {
            Step::InSync | Step::NoOp if self.work.pair().is_some_and(|pair| !pair.host_gone) => {
                wait_for_claim
            }
            step => step,
        }
    }

    fn write_step(&self) -> Step {
        let Self { side, work, state, storable, context, .. } = *self;
        let Some(update) = work.plan(side, context.rules, storable) else { return Step::InSync };
        let target = work.target(side);
        let attempt = Attempt { intent: update.intent, version: target.resource_version };
        let planned = |update| Planned { update, attempt, refusal: None };
        let admission = state.admit(attempt, context.now.instant);
        let leading_since = match (&admission, context.permit) {
            (Admission::NoOp, _) => return Step::NoOp,
            (_, Permit::LogOnly) => return Step::LogOnly(planned(update)),
            (_, Permit::Granted { misses_namespaces: true, .. }) if work.pair().is_none() => {
                return Step::Park;
            }
            (_, Permit::Granted { leading_since, .. }) if self.is_in_contact(side) => leading_since,
            _ => return Step::Park,
        };
        let planned = match admission {
            Admission::NoOp => return Step::NoOp,
            Admission::Wait(at) => return Step::Wait(at),
            Admission::Retry(at) => return Step::Retry(at),
            _ if self.record.cached(side).is_some_and(|cached| cached.unlisted) => {
                return Step::Read(self.class_of_read(side), side, Purpose::Unlisted(attempt));
            }
            Admission::Rival(at) => return Step::BackOffFromRival(at, planned(update)),
            Admission::Reread => return Step::Read(self.class_of_read(side), side, Purpose::Conflict),
            Admission::Write => match self.record.yields_to_vcluster_until(side, context.now.instant) {
                Some(until) => return Step::Wait(until),
                None => planned(update),
            },
            Admission::WriteValidPart(error) => {
                match update.without(error.invalid_fields(), &target.status, storable) {
                    Some(part) => Planned { update: part, attempt, refusal: Some(error.clone()) },
                    None => planned(update),
                }
            }
        };
        self.prove_source(leading_since, attempt)
            .unwrap_or_else(|| Step::Write(self.class_of_write(&planned.update), planned))
    }

    /// The target is guarded by its resource version, but the source may be outdated. Where that could do
    /// harm, returns the step that has to come first.
    fn prove_source(&self, leading_since: Option<Instant>, attempt: Attempt) -> Option<Step> {
        let watchers = self.context.watchers;
        let Some(pair) = self.work.pair() else {
            // Only a current view shows that there is no host pod, and no last status on its way.
            let since = self.state.stranded_since.max(leading_since)?;
            return (!watchers.are_caught_up(Side::Host, since)).then_some(Step::AwaitHost(since));
        };
        // The last leader may have copied something newer than our watch has brought.
        let (since, source) = (leading_since?, self.side.other());
        let uid = Digest::of(&pair.pod(source).id.uid);
        // Such a pod may have a successor, which reading it would not show.
        let is_leaving = source == Side::Host && (pair.host_gone || pair.host_pod.is_terminating());
        match self.state.source_read {
            _ if watchers.are_caught_up(source, since) => None,
            _ if is_leaving || !self.is_live(source) => Some(Step::Park),
            Some((read, at)) if read == uid && at >= since => None,
            _ => Some(Step::Read(self.class_of_read(source), source, Purpose::Source(attempt))),
        }
    }

    fn is_live(&self, side: Side) -> bool {
        self.record.cached(side).is_some_and(|cached| self.context.watchers[cached.watch].is_live())
    }

    fn is_in_contact(&self, side: Side) -> bool {
        self.record.cached(side).is_some_and(|cached| self.context.watchers[cached.watch].is_in_contact())
    }

    fn class_of_read(&self, from: Side) -> Class {
        match (self.side, from) {
            (Side::Virtual, Side::Host) => Class::HostRead,
            _ if self.record.is_huge() => Class::Huge,
            _ => Class::Ordinary,
        }
    }

    fn class_of_write(&self, update: &Update) -> Class {
        if self.record.is_huge() {
            Class::Huge
        } else if update.is_pin() {
            Class::Pin
        } else if update.subjects.is_empty() {
            Class::FieldProbe
        } else if self.state.failed_slowly {
            Class::Slow
        } else {
            Class::Ordinary
        }
    }
}
