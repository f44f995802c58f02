//! The fallback: a replica that exists only while no daemon leads. No I/O, locks or clock.
//!
//! ```text
//! Cold ── the Lease is free or stale ─▶ Confirming ─▶ Warm (a replica) ─▶ Exit
//!                                          └──── a daemon is back ─────────┘
//! ```
//!
//! It never turns cold again: it exits, which gives all its memory back, and the plugin starts another.

pub mod admission;
mod lookout;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use k8s_openapi::api::coordination::v1::Lease;

use self::lookout::{Lookouts, Release};
use crate::{
    controller::{Cause, Effect, Input, Machine, Origin, Replica, Report, Settings, WatchId},
    leadership::{Identity, LastRules, LeaseExt},
    sync::{
        Now,
        health::{Mode, State},
        plan::Rules,
        pod::Side,
    },
};

const IDLE: Duration = Duration::from_secs(60);

enum Phase {
    Cold,
    /// The watches may be silent, so they are listed anew from this time on.
    Confirming(Instant),
    Warm(Box<Warm>),
}

struct Warm {
    replica: Replica,
    rules: Option<Rules>,
    /// The Lease as it was found, and what it said of the rules.
    found: Option<Arc<Lease>>,
    last_rules: LastRules,
    /// The term for which the chart's pods were listed anew.
    term: Option<Instant>,
    is_leaving: bool,
}

pub struct Fallback {
    /// With the rules from the plugin's `config`, which are unknown if that is bad.
    settings: Settings,
    lookouts: Lookouts,
    phase: Phase,
    /// What was last told while there was no replica to tell it.
    state: Option<State>,
    rng: Rng,
}

/// A failover must not change who owns a condition.
fn rules_in_force(release: Release, last: &LastRules, configured: &Option<Rules>) -> (Option<Rules>, Origin) {
    match (release, last) {
        (Release::Unreadable, _) => (None, Origin::Unreadable),
        (Release::First, _) | (Release::Later, LastRules::Unknown) => (None, Origin::FirstRelease),
        (Release::Later, LastRules::Known(rules)) => (Some(rules.clone()), Origin::Daemon),
        _ => (configured.clone(), if configured.is_none() { Origin::BadConfig } else { Origin::Config }),
    }
}

impl Machine for Fallback {
    fn handle(&mut self, input: Input, now: Now, effects: &mut Vec<Effect>) -> Instant {
        let input = match input {
            Input::Frame(WatchId::Lookout(lookout), frame) => {
                effects.extend(self.lookouts.receive(lookout, &frame, now.instant).map(Effect::Report));
                Input::Wake
            }
            input => input,
        };
        let mut stays = true;
        let mut wake_at = None;
        if !matches!(self.phase, Phase::Warm(_)) {
            stays = !matches!(input, Input::Stop) && self.warm_up(now.instant, effects);
            wake_at = self.lookouts.due_at(self.identity()).filter(|due| *due > now.instant);
        }
        if let Phase::Warm(warm) = &mut self.phase {
            wake_at = Some(warm.handle(input, &mut self.lookouts, &self.settings, now, effects));
        }
        if matches!(effects.last(), Some(Effect::Exit)) || !stays {
            effects.extend((!stays).then_some(Effect::Exit));
            return now.instant + IDLE;
        }
        let watch_at = self.lookouts.poll(!matches!(self.phase, Phase::Cold), now.instant, effects);
        wake_at.into_iter().chain(watch_at).min().unwrap_or(now.instant + IDLE)
    }

    fn leads(&self, now: Instant) -> bool {
        self.replica().is_some_and(|replica| replica.leads(now))
    }

    fn queue_depth(&self, side: Side) -> usize {
        self.replica().map_or(0, |replica| replica.queue_depth(side))
    }
}

impl Fallback {
    /// The seed fixes all jitter.
    pub fn new(settings: Settings, seed: u64, now: Instant) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self { settings, lookouts: Lookouts::new(&mut rng, now), phase: Phase::Cold, state: None, rng }
    }

    fn identity(&self) -> &Identity {
        &self.settings.permission.candidate.identity
    }

    fn replica(&self) -> Option<&Replica> {
        match &self.phase {
            Phase::Warm(warm) => Some(&warm.replica),
            _ => None,
        }
    }

    /// Takes the next step towards a replica, if one is due. Returns `false` if it was taken in vain.
    fn warm_up(&mut self, now: Instant, effects: &mut Vec<Effect>) -> bool {
        let state = if self.lookouts.see_no_writer() { State::Frozen } else { State::Standby };
        effects.extend(self.state.is_none().then_some(Effect::Report(Report::Mode(Mode::Cold))));
        if self.state.replace(state) != Some(state) {
            effects.push(Effect::Report(Report::State(state)));
        }
        let is_due = self.lookouts.due_at(self.identity()).is_some_and(|due| due <= now);
        match self.phase {
            Phase::Cold if is_due && self.lookouts.are_reliable() => {
                self.lookouts.relist();
                self.phase = Phase::Confirming(now);
            }
            Phase::Confirming(_) if !is_due => return false,
            Phase::Confirming(since) if self.lookouts.are_caught_up(since) => {
                if let Some(release) = self.lookouts.release() {
                    self.start_replica(release, now, effects);
                }
            }
            _ => {}
        }
        true
    }

    fn start_replica(&mut self, release: Release, now: Instant, effects: &mut Vec<Effect>) {
        let found = self.lookouts.lease().cloned();
        // The rules of a release that is gone must not come back with the next one.
        let recorded = found.as_ref().filter(|_| release != Release::None);
        let last_rules = recorded.map_or(LastRules::NoDaemon, |lease| lease.last_rules());
        let (rules, origin) = rules_in_force(release, &last_rules, &self.settings.rules);
        let mut settings = Settings {
            rules: rules.clone(),
            replay_from: found.as_ref().and_then(|lease| lease.delivered()),
            ..self.settings.clone()
        };
        let candidate = &mut settings.permission.candidate;
        (candidate.rules, candidate.rival) = (last_rules.clone(), self.lookouts.rival(self.identity()));
        let replica = Replica::new(settings, self.rng.u64(..), now);
        effects.extend(
            [Report::Warming(rules.clone(), origin), Report::Mode(Mode::Starting)].map(Effect::Report),
        );
        self.phase =
            Phase::Warm(Box::new(Warm { replica, rules, found, last_rules, term: None, is_leaving: false }));
    }
}

impl Warm {
    fn handle(
        &mut self,
        input: Input,
        lookouts: &mut Lookouts,
        settings: &Settings,
        now: Now,
        effects: &mut Vec<Effect>,
    ) -> Instant {
        if let Some(cause) = self.cause_to_leave(&input, lookouts, settings).filter(|_| !self.is_leaving) {
            effects.push(Effect::Report(Report::Cooling(cause)));
            self.is_leaving = true;
            self.replica.stop(now.instant);
        }
        self.replica.permission().cleared_as_of = lookouts.cleared_as_of();
        let wake_at = self.replica.handle(input, now, effects);
        // The plugin lets such a daemon write only after it has seen its pod, and then the Lease without
        // a fallback. So of the two, one always sees the other.
        let term = self.replica.permission().leading_since(now.instant);
        if std::mem::replace(&mut self.term, term) != term && term.is_some() {
            lookouts.relist_pods();
        }
        wake_at
    }

    fn cause_to_leave(&self, input: &Input, lookouts: &Lookouts, settings: &Settings) -> Option<Cause> {
        // The watch may be silent, and the elector must not act on a Lease that was not looked at here.
        let read = match input {
            Input::Lease(Ok(lease)) => lease.as_ref(),
            _ => None,
        };
        let is_ours =
            |lease: &Lease| lease.holder().as_ref() == Some(&settings.permission.candidate.identity);
        let mut changed =
            read.into_iter().chain(lookouts.lease()).filter(|lease| self.found.as_ref() != Some(lease));
        let rules = |release| rules_in_force(release, &self.last_rules, &settings.rules).0;
        match changed.find(|lease| !is_ours(lease) || lease.is_wanted()) {
            Some(lease) if is_ours(lease) => Some(Cause::LeaseWanted),
            Some(_) => Some(Cause::LeaseChanged),
            None if lookouts.sees_daemon_that_ignores_lease() => Some(Cause::DaemonIgnoresLease),
            None => lookouts
                .release()
                .filter(|release| rules(*release) != self.rules)
                .map(|_| Cause::RulesChanged),
        }
    }
}
