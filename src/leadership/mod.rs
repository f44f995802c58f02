//! Who may write pods. No I/O, locks or clock.
//!
//! ```text
//! guard:    has vcluster handed over? ─┐
//! elector:  is the Lease ours? ────────┼─▶ tables ─▶ Mode ─▶ Permit
//! watchers: have the caches synced? ───┘
//! ```
//!
//! Beside a plugin, only the Lease's holder writes. A sole writer has no guard, and uses the Lease only if told to.

mod elector;
mod guard;
mod handover;
mod lease;
mod role;
mod scale;
mod sighting;
mod tables;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use elector::{Elector, LeaseOutcome, LeaseRequest, TERM};
pub use guard::{Evidence, Guard, HandoverFault, PROBE_TIMEOUT, PluginInfo, Probe, ProbeReply};
pub use handover::{ControlPlanePod, FALLBACK_FLAG, HOST_NAMESPACES, Handover, PLUGIN_NAME};
pub use lease::{LOG_LEVEL, Lease, RecordedRules, command_to_remove_rules, lease_name};
pub use role::{Identity, Role};
pub use scale::ScaleCheck;
pub use tables::{Caches, Goal, Writer, state};

use crate::sync::{
    engine::Permit,
    health::{Mode, State},
    watch::{PodWatch, PodWatchers},
};

/// How long a leader keeps the Lease although it is cut off: long enough to report the outage first.
const CUT_OFF_LIMIT: Duration = Duration::from_secs(10);
/// Long enough for a fallback that works to list its pods and take the Lease.
const VACANCY_LIMIT: Duration = Duration::from_secs(20);
/// How long a daemon must stay up before it takes the Lease from the fallback, after one daemon has died with it.
const FIRST_PROBATION: Duration = Duration::from_secs(30);

pub struct Leadership {
    pub is_dry_run: bool,
    /// False only for a sole writer without `--leader-elect`.
    pub uses_lease: bool,
    /// `None` for a sole writer.
    pub guard: Option<Guard>,
    pub elector: Elector,
    pub scale: ScaleCheck,
    pub started: Instant,
}

/// What the rest of the controller knows, as far as leadership depends on it.
pub struct Situation<'a> {
    pub caches: Caches,
    pub watchers: &'a PodWatchers,
    /// Since when writes have lacked rights.
    pub denied_since: Option<Instant>,
    pub now: Instant,
}

impl Leadership {
    pub fn leads(&self, now: Instant) -> bool {
        !self.uses_lease || self.elector.leading_since(now).is_some()
    }

    fn evidence(&self, situation: &Situation) -> Evidence {
        let virtual_pods = &situation.watchers[PodWatch::Virtual];
        self.guard.as_ref().map_or(Evidence::Confirmed, |guard| guard.evidence(virtual_pods))
    }

    pub fn mode(&self, situation: &Situation) -> Mode {
        tables::mode(situation.caches, self.is_dry_run, self.leads(situation.now), self.evidence(situation))
    }

    pub fn permit(&self, situation: &Situation) -> Permit {
        match self.mode(situation) {
            Mode::Writing => Permit::Granted {
                leading_since: self.elector.leading_since(situation.now),
                misses_namespaces: self.may_miss_host_pods(situation.watchers),
            },
            Mode::DryRun => Permit::LogOnly,
            _ => Permit::Denied,
        }
    }

    pub fn may_miss_host_pods(&self, watchers: &PodWatchers) -> bool {
        // Only vcluster's pods tell a daemon which host namespaces are in use.
        let is_unsure =
            |guard: &Guard| self.elector.identity.role == Role::Daemon && guard.pod_count() == Some(0);
        watchers.forbidden_namespace().is_some()
            || self.guard.as_ref().is_some_and(|guard| guard.misses_namespaces() || is_unsure(guard))
    }

    /// Whether status would stand still for some pods even while this replica writes.
    fn is_impaired(&self, situation: &Situation) -> bool {
        situation.denied_since.is_some()
            || self.guard.as_ref().is_some_and(|guard| guard.misses_namespaces() || guard.plugin_is_dead())
    }

    pub fn state(&self, situation: &Situation) -> State {
        let writes = self.mode(situation) == Mode::Writing
            && !self.is_impaired(situation)
            && situation.watchers[PodWatch::Virtual].error().is_none();
        let writer = match (writes, self.elector.rival(situation.now)) {
            (true, _) => Writer::Known(self.elector.identity.role),
            (false, Some(rival)) => Writer::Rival(rival.role),
            (false, None) => Writer::Nobody,
        };
        let handover = match &self.guard {
            Some(guard) => guard.handover(),
            None if self.is_dry_run => Handover::None,
            None => Handover::Plugin,
        };
        tables::state(self.scale.is_zero, handover, writer)
    }

    /// A replica that cannot write leaves the Lease to one that can.
    pub fn goal(&self, situation: &Situation) -> Goal {
        let (role, now, evidence) = (self.elector.identity.role, situation.now, self.evidence(situation));
        if !self.uses_lease {
            return Goal::Leave;
        }
        if situation.caches == Caches::Cold {
            return Goal::StayCold;
        }
        let is_unwanted_fallback = role == Role::Fallback && evidence == Evidence::Refuted;
        if self.is_dry_run || situation.caches == Caches::Listing || is_unwanted_fallback {
            return Goal::Follow;
        }
        // No other replica can reach a vcluster that is scaled to 0, and someone has to report that state.
        if self.scale.is_zero {
            return Goal::HoldImpaired;
        }

        let (leads, is_confirmed) = (self.leads(now), evidence == Evidence::Confirmed);
        let has_fallback =
            self.guard.as_ref().is_some_and(|guard| guard.handover() == Handover::WithFallback);
        // The fallback has not come, and syncing some pods is better than syncing none.
        let is_abandoned = self.elector.vacant_since.is_some_and(|since| now - since >= VACANCY_LIMIT);
        if let Some(since) = self.troubled_since(situation, has_fallback) {
            // Another replica may not have this trouble, so it gets its chance.
            let keeps_lease = (leads && now - since < CUT_OFF_LIMIT) || (is_confirmed && is_abandoned);
            return if keeps_lease { Goal::HoldImpaired } else { Goal::Follow };
        }
        if role == Role::Daemon && has_fallback && !leads && !is_abandoned && self.is_on_probation(now) {
            Goal::Follow
        } else if is_confirmed && !self.is_impaired(situation) {
            Goal::Hold
        } else if leads || (role == Role::Daemon && !has_fallback) {
            // No replica is known to do better, and the leader is the one that reports the problem.
            Goal::HoldImpaired
        } else {
            Goal::Follow
        }
    }

    /// Since when this replica has had a problem that another replica may not have. Daemons share their rights and
    /// their namespaces, so without a fallback only the path to vcluster can differ.
    fn troubled_since(&self, situation: &Situation, has_fallback: bool) -> Option<Instant> {
        let (Some(guard), true) = (&self.guard, has_fallback) else {
            return situation.watchers[PodWatch::Virtual].broken().map(|(_, since)| since);
        };
        let watchers = situation.watchers.iter().chain([&guard.control_plane.watcher]);
        let errors = watchers.filter_map(|watcher| watcher.broken()).chain(guard.probe_failure());
        let mut starts: Vec<Instant> = errors.map(|(_, since)| since).collect();
        if self.elector.identity.role == Role::Daemon {
            starts.extend(situation.denied_since);
        }
        if guard.misses_namespaces() {
            // The flags are wrong, which waiting does not mend. So there is no grace period.
            starts.push(self.started);
        }
        starts.into_iter().min()
    }

    /// Each daemon that dies with the Lease stops status for one takeover, so the next must first prove itself.
    fn is_on_probation(&self, now: Instant) -> bool {
        let deaths = self.elector.lease().map_or(0, |lease| lease.record.unreleased_terms);
        let Some(doublings) = deaths.checked_sub(1) else { return false };
        now - self.started < (FIRST_PROBATION * 2_u32.pow(doublings.min(5))).min(elector::STABLE_AFTER)
    }
}
