//! Decides the next step for one pod in one direction. Nothing is changed here: the caller takes the step.

use std::time::{Duration, Instant};

use super::{
    Context, Permit,
    action::Purpose,
    cache::Entry,
    queue::Class,
    work::Work,
    write_state::{Attempt, Clearance, WriteState},
};
use crate::sync::{
    ApiError, Pair, Side,
    plan::{KUBELETS_MOMENT, Storable, Update},
};

/// Both writers would send each final status, and one would get a conflict.
const PLUGINS_HEAD_START: Duration = Duration::from_secs(1);

pub enum Step {
    InSync,
    /// A write is due, and it is the plugin's to make, or known to change nothing.
    NoOp,
    /// Wait until the permit or a watch changes.
    Park,
    /// Wait until the host's watches have caught up as of this time.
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
    /// Why the full update was refused, if `update` is only its valid part.
    pub refusal: Option<ApiError>,
}

/// All that a decision about one pod depends on.
pub struct Case<'a> {
    pub side: Side,
    pub work: &'a Work,
    pub entry: &'a Entry,
    pub state: &'a WriteState,
    pub storable: &'a Storable,
    pub context: &'a Context<'a>,
}

impl Case<'_> {
    pub fn next_step(&self) -> Step {
        let Some(claim) = self.work.unresolved_claim(self.side) else { return self.write_step() };
        let wait_for_claim = if let Some((_, at)) = self.state.claims_retry
            && self.context.now.instant < at
        {
            Step::Retry(at)
        } else if self.is_live(Side::Host) {
            return Step::ReadClaim(claim);
        } else {
            Step::Park
        };
        // Status goes up without claims that cannot be read now, rather than wait for them.
        match self.write_step() {
            Step::InSync | Step::NoOp if !self.work.is_final_status() => wait_for_claim,
            step => step,
        }
    }

    fn write_step(&self) -> Step {
        let Self { side, work, state, storable, context, .. } = *self;
        let Some(update) = work.plan(side, context.rules, storable) else { return Step::InSync };
        let target = work.target(side);
        let attempt = Attempt { intent: update.intent, version: target.resource_version };
        let planned = |update| Planned { update, attempt, refusal: None };
        let clearance = state.clearance(attempt, context.now.instant);
        let leading_since = match (&clearance, context.permit) {
            (Clearance::NoOp, _) => return Step::NoOp,
            (_, Permit::LogOnly) => return Step::LogOnly(planned(update)),
            _ if self.is_left_to_plugin() && !target.has_started() => return Step::NoOp,
            (_, Permit::Granted { misses_namespaces: true, .. }) if work.pair().is_none() => {
                return Step::Park;
            }
            (_, Permit::Granted { leading_since, .. }) if self.is_in_contact(side) => leading_since,
            _ => return Step::Park,
        };
        let must_wait = matches!(clearance, Clearance::Wait(_) | Clearance::Retry(_));
        if !must_wait && self.entry.cached(side).is_some_and(|cached| cached.unlisted) {
            return self.read(side, Purpose::Unlisted(attempt));
        }
        let planned = match clearance {
            Clearance::NoOp => return Step::NoOp,
            Clearance::Wait(at) => return Step::Wait(at),
            Clearance::Retry(at) => return Step::Retry(at),
            Clearance::Rival(at) => return Step::BackOffFromRival(at, planned(update)),
            Clearance::Reread => return self.read(side, Purpose::Conflict),
            Clearance::Write => match self.yields_until() {
                Some(until) => return Step::Wait(until),
                None => planned(update),
            },
            Clearance::WriteValidPart(error) => {
                match update.without(error.invalid_fields(), &target.status, storable) {
                    Some(part) => Planned { update: part, attempt, refusal: Some(error.clone()) },
                    None => planned(update),
                }
            }
        };
        self.prove_source(leading_since, attempt)
            .unwrap_or_else(|| Step::Write(self.class_of_write(&planned.update), planned))
    }

    /// The plugin writes what vcluster acts on, for as long as vcluster can read the host pod.
    fn is_left_to_plugin(&self) -> bool {
        let is_plugins = |pair: &Pair| !pair.host_gone && pair.needs_first_or_final_status();
        self.side == Side::Virtual
            && self.context.plugin.writes_in_step
            && self.work.pair().is_some_and(is_plugins)
    }

    /// Until when the plugin or vcluster is about to write the same pod, or the kubelet to make the write needless.
    fn yields_until(&self) -> Option<Instant> {
        let now = self.context.now.instant;
        if self.is_left_to_plugin() {
            return Some(self.state.drifted_since? + PLUGINS_HEAD_START).filter(|until| now < *until);
        }
        // The plugin may have a final status that this daemon has missed, and looks a second after the deletion.
        if self.work.pair().is_none() && self.context.plugin.writes_in_step && !self.entry.saw_host_pod_go {
            return Some(self.state.stranded_since? + 2 * PLUGINS_HEAD_START).filter(|until| now < *until);
        }
        if self.side == Side::Virtual && self.work.pair()?.awaits_kubelet() {
            return Some(self.state.drifted_since? + KUBELETS_MOMENT).filter(|until| now < *until);
        }
        let patience = self.context.patience_for_metadata();
        self.entry.metadata_copy.awaited_until(self.work.pair()?, self.side, patience, now)
    }

    /// The target pod is guarded by its resource version, but the source pod may be outdated. Where an outdated source
    /// could do harm, returns the step that has to come before the write.
    fn prove_source(&self, leading_since: Option<Instant>, attempt: Attempt) -> Option<Step> {
        let watchers = self.context.watchers;
        let Some(pair) = self.work.pair() else {
            // Only a watch that has caught up shows that there is no host pod, and no final status on its way.
            let since = self.state.stranded_since.max(leading_since)?;
            return (!watchers.are_caught_up(Side::Host, since)).then_some(Step::AwaitHost(since));
        };
        // The plugin or a previous leader may have copied something newer than our watch has brought.
        let source = self.side.other();
        let has_caught_up = self.state.target_seen.is_some_and(|(_, at)| watchers.are_caught_up(source, at));
        // Two pods can agree by chance, while a watch that is catching up has yet to bring a change and its reversal.
        let is_catching_up =
            self.entry.cached(source).is_some_and(|cached| watchers[cached.watch].is_behind());
        let is_proven = !self.entry.may_be_ahead(self.side, attempt.version)
            && (!is_catching_up || self.state.source_read_for == Some(attempt.version));
        // Nothing is newer than a deleted pod's last version, unless a restore has brought the pod back while the watch
        // was down. A final status cannot wait for the watch.
        let is_last = pair.host_gone && (self.is_live(source) || pair.host_pod.status.is_finished());
        if is_proven || is_last || has_caught_up {
            None
        } else if self.is_live(source) {
            Some(self.read(source, Purpose::Source(attempt)))
        } else {
            Some(Step::Park)
        }
    }

    fn is_live(&self, side: Side) -> bool {
        self.entry.cached(side).is_some_and(|cached| self.context.watchers[cached.watch].is_live())
    }

    fn is_in_contact(&self, side: Side) -> bool {
        self.entry.cached(side).is_some_and(|cached| self.context.watchers[cached.watch].is_in_contact())
    }

    fn read(&self, from: Side, purpose: Purpose) -> Step {
        let class = if self.side == Side::Virtual && from == Side::Host {
            Class::HostRead
        } else if self.entry.is_huge() {
            Class::Huge
        } else {
            Class::Ordinary
        };
        Step::Read(class, from, purpose)
    }

    fn class_of_write(&self, update: &Update) -> Class {
        if self.entry.is_huge() {
            Class::Huge
        } else if update.differences.is_empty() {
            Class::FieldProbe
        } else if self.state.failed_slowly {
            Class::Slow
        } else {
            Class::Ordinary
        }
    }
}
