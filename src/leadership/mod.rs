//! Which daemon may write pods. No I/O, locks or clock.
//!
//! ```text
//! guard:    has vcluster handed over? ─┐
//! elector:  is the Lease ours? ────────┼─▶ tables ─▶ Mode ─▶ Permit
//! watchers: have the caches synced? ───┘
//! ```
//!
//! Beside a plugin, only the daemon that holds the Lease writes. A sole writer has no guard, and uses the Lease only if told to.

mod elector;
mod guard;
mod handover;
mod lease;
mod scale;
mod tables;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use elector::{Elector, LeaseRequest, TERM};
pub use guard::{Evidence, Guard, HandoverFault, PROBE_TIMEOUT, Probe, ProbeReply};
pub use handover::{
    ControlPlanePod, FALLBACK_FLAG, HOST_NAMESPACES, Handover, PLUGIN_NAME, PROBLEM, plugins_container,
};
pub use lease::{Identity, LOG_LEVEL, Lease, RECORD, Record, RecordedRules, lease_name};
pub use scale::ScaleCheck;
pub use tables::{Goal, WrittenBy, state};

use self::tables::Link;
use crate::sync::{
    engine::Permit,
    health::{Mode, State},
    watch::{PodWatch, PodWatchers},
};

/// How long a leader keeps the Lease although it is cut off: long enough to report the outage first.
const CUT_OFF_LIMIT: Duration = Duration::from_secs(10);

pub struct Leadership {
    pub is_dry_run: bool,
    /// False only for a sole writer without `--leader-elect`.
    pub uses_lease: bool,
    /// `None` for a sole writer.
    pub guard: Option<Guard>,
    pub elector: Elector,
    pub scale: ScaleCheck,
}

/// What the rest of the controller knows, as far as leadership depends on it.
pub struct Situation<'a> {
    pub watchers: &'a PodWatchers,
    pub writes_lack_rights: bool,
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
        let has_synced = situation.watchers.have_synced();
        tables::mode(has_synced, self.is_dry_run, self.leads(situation.now), self.evidence(situation))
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
        let may_miss = |guard: &Guard| guard.misses_namespaces() || guard.pod_count() == Some(0);
        watchers.forbidden_namespace().is_some() || self.guard.as_ref().is_some_and(may_miss)
    }

    /// Whether status would stand still for some pods even if this daemon alone wrote.
    fn is_impaired(&self, situation: &Situation) -> bool {
        situation.writes_lack_rights
            || self.guard.as_ref().is_some_and(|guard| guard.misses_namespaces() || guard.plugin_is_dead())
    }

    pub fn state(&self, situation: &Situation) -> State {
        let writes = self.mode(situation) == Mode::Writing
            && !self.is_impaired(situation)
            && situation.watchers[PodWatch::Virtual].error().is_none();
        let writer = if writes {
            WrittenBy::Daemon
        } else if self.elector.has_rival(situation.now) {
            WrittenBy::Rival
        } else if self.guard.as_ref().is_some_and(Guard::fallback_runs) {
            WrittenBy::Fallback
        } else {
            WrittenBy::Nobody
        };
        let handover = match &self.guard {
            Some(guard) => guard.handover(),
            None if self.is_dry_run => Handover::None,
            None => Handover::Plugin,
        };
        let had_plugin = self.guard.as_ref().is_some_and(|guard| guard.had_plugin);
        state(self.scale.is_zero, handover, had_plugin, writer)
    }

    pub fn goal(&self, situation: &Situation) -> Goal {
        if !self.uses_lease {
            return Goal::Leave;
        }
        let Situation { watchers, now, .. } = *situation;
        let link = match watchers[PodWatch::Virtual].broken() {
            _ if self.scale.is_zero => Link::ScaledToZero,
            Some((_, since)) if self.leads(now) && now - since < CUT_OFF_LIMIT => Link::JustLost,
            Some(_) => Link::Lost,
            None => Link::Up,
        };
        let can_write_all = self.evidence(situation) == Evidence::Confirmed && !self.is_impaired(situation);
        tables::goal(watchers.have_synced() && !self.is_dry_run, link, can_write_all)
    }
}
