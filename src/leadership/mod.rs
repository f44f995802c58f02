//! The one place that says whether pods may be written. No I/O, locks or clock.
//!
//! ```text
//! guard: has vcluster handed over? ─┐
//! elector: does this replica lead? ─┼─▶ Mode ─▶ Permit
//! watchers: are the caches whole? ──┘
//! ```

mod elector;
mod guard;
mod lease;
mod lease_watch;
mod pods;
mod scale;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

use fastrand::Rng;

pub use elector::{Candidate, Elector, Goal, LeaseOutcome, LeaseRequest, TERM};
pub use guard::{Answer, Guard, HandoverFault, Probe, Question};
pub use lease::{Identity, LastRules, LeaseExt, lease_name};
pub use pods::{ControlPlanePod, DaemonPod, FALLBACK_FLAG, FIRST_RELEASE, PLUGIN_NAME, VERSION_LABEL};

use self::{lease_watch::LeaseWatch, scale::Scale};
use crate::sync::{
    ApiError,
    engine::Permit,
    health::{Mode, Reason, State, Verdict},
    watch::{PodWatch, PodWatchers, Watcher},
};

/// How long a leader goes on although it cannot write: long enough to report the outage first.
const CUT_OFF_LIMIT: Duration = Duration::from_secs(10);
/// Long enough for a fallback that works to list its pods and take the Lease.
const VACANCY_LIMIT: Duration = Duration::from_secs(20);
const ASK_FOR_LEASE_RIGHTS_AGAIN: Duration = Duration::from_secs(30);

pub const NAMESPACES_MISSING: &str = "vcluster's sync.toHost.namespaces puts pods in host namespaces that this \
    daemon does not watch; add them with --host-namespace or --all-host-namespaces (in the chart, \
    extraHostNamespaces or allHostNamespaces)";

#[derive(Clone)]
pub struct Settings {
    /// In how many namespaces to look for vcluster's pods. `None` for the sole writer.
    pub control_plane_namespaces: Option<usize>,
    pub dry_run: bool,
    /// Without this, the Lease is used only beside a fallback.
    pub leader_elect: bool,
    pub candidate: Candidate,
}

#[derive(Clone, Copy, PartialEq)]
enum Election {
    Required,
    /// No fallback has been seen.
    Unneeded,
    Joined,
    /// This daemon has no rights to the Lease, so it is the plugin's to say whether it may write.
    Denied(Instant),
}

pub struct Permission {
    dry_run: bool,
    /// `None` for the sole writer.
    pub guard: Option<Guard>,
    pub elector: Elector,
    pub lease_watch: LeaseWatch,
    election: Election,
    pub scale: Scale,
    /// For the fallback: as of when it knows that no daemon writes without the Lease.
    pub cleared_as_of: Option<Instant>,
}

/// What keeps sync from working, whatever the pods look like.
pub enum Obstacle<'a> {
    CannotRead(&'a ApiError),
    /// The plugin's answer to a daemon that has no rights to the Lease.
    LeaseDemanded(&'a ApiError),
    Starting,
    Handover(HandoverFault),
    NamespacesMissing,
}

impl Obstacle<'_> {
    pub fn reason(&self) -> Reason {
        match self {
            Self::CannotRead(error) => Reason::cannot_read(error),
            Self::LeaseDemanded(_) => Reason::AccessDenied,
            Self::Starting => Reason::Starting,
            Self::Handover(HandoverFault::PluginDead) => Reason::PluginDead,
            Self::Handover(_) => Reason::HandoverMissing,
            Self::NamespacesMissing => Reason::NamespacesMissing,
        }
    }

    pub fn verdict(&self) -> Verdict {
        let message = match self {
            Self::CannotRead(error) | Self::LeaseDemanded(error) => error.to_string(),
            Self::Starting => "listing pods".to_owned(),
            Self::Handover(fault) => fault.to_string(),
            Self::NamespacesMissing => NAMESPACES_MISSING.to_owned(),
        };
        Verdict::new(self.reason(), message)
    }
}

impl Permission {
    pub fn new(settings: Settings, rng: &mut Rng) -> Self {
        let is_fallback = settings.candidate.identity.is_fallback();
        Self {
            dry_run: settings.dry_run,
            guard: settings
                .control_plane_namespaces
                .map(|namespaces| Guard::new(namespaces, is_fallback, rng)),
            elector: Elector::new(settings.candidate),
            lease_watch: LeaseWatch::new(rng.fork()),
            election: if settings.leader_elect { Election::Required } else { Election::Unneeded },
            scale: Scale::default(),
            cleared_as_of: None,
        }
    }

    /// Whether it writes only while it holds the Lease, which is true of a dry run too.
    pub fn uses_lease(&self) -> bool {
        self.dry_run || matches!(self.election, Election::Required | Election::Joined)
    }

    /// Has a daemon without `--leader-elect` use the Lease while there is a fallback to share it with.
    pub fn join_or_leave_election(&mut self, now: Instant) {
        let Some(guard) = &mut self.guard else { return };
        let next = match self.election {
            Election::Unneeded if guard.sees_fallback() || guard.demands_lease() => Election::Joined,
            Election::Denied(since) if guard.demands_lease() && now - since >= ASK_FOR_LEASE_RIGHTS_AGAIN => {
                Election::Joined
            }
            Election::Joined if self.elector.error().is_some_and(ApiError::is_denied) => {
                Election::Denied(now)
            }
            _ => return,
        };
        self.election = next;
        guard.forget_answer();
    }

    pub fn leading_since(&self, now: Instant) -> Option<Instant> {
        self.elector.leading_since(now)
    }

    pub fn leads(&self, now: Instant) -> bool {
        let is_refused = self.guard.as_ref().is_some_and(Guard::demands_lease);
        if self.uses_lease() { self.leading_since(now).is_some() } else { !is_refused }
    }

    pub fn sees_fallback(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::sees_fallback)
    }

    pub fn misses_namespaces(&self) -> bool {
        self.guard.as_ref().is_some_and(Guard::misses_namespaces)
    }

    pub fn mode(&self, watchers: &PodWatchers, now: Instant) -> Mode {
        match &self.guard {
            _ if !watchers.have_synced() => Mode::Starting,
            _ if self.dry_run => Mode::DryRun,
            _ if !self.leads(now) => Mode::Standby,
            Some(guard) if guard.fault().is_some() => Mode::Observing,
            Some(guard) if !guard.is_handed_over(&watchers[PodWatch::Virtual]) => Mode::Paused,
            _ if self.elector.is_fallback() && self.cleared_as_of < self.leading_since(now) => Mode::Paused,
            _ => Mode::Writing,
        }
    }

    pub fn permit(&self, watchers: &PodWatchers, now: Instant) -> Permit {
        match self.mode(watchers, now) {
            Mode::Writing => Permit::Granted {
                leading_since: self.leading_since(now),
                misses_namespaces: self.misses_namespaces(),
            },
            Mode::DryRun => Permit::LogOnly,
            _ => Permit::Denied,
        }
    }

    /// `denied_since` is since when writes have lacked rights.
    pub fn state(&self, watchers: &PodWatchers, denied_since: Option<Instant>, now: Instant) -> State {
        let guard = self.guard.as_ref();
        let (has_stock, has_plugin) = (
            guard.is_some_and(|guard| guard.stock_replica().is_some()),
            guard.is_some_and(Guard::sees_plugin_pod),
        );
        let is_absent = guard.and_then(Guard::fault).is_some_and(|fault| fault != HandoverFault::PluginDead);
        let sees_both = watchers[PodWatch::Virtual].error().is_none();
        match (self.mode(watchers, now), self.elector.rival(now)) {
            _ if self.scale.is_zero() => State::ScaledToZero,
            _ if has_stock && has_plugin => State::RollingOut,
            _ if is_absent && !has_plugin => State::NotAdopted,
            (Mode::Writing, _) if denied_since.is_some() => State::Frozen,
            (Mode::Writing, _) if self.elector.is_fallback() => State::Fallback,
            (Mode::Writing, _) if sees_both && !self.misses_namespaces() => State::Syncing,
            (_, Some(rival)) if rival.is_fallback() => State::Fallback,
            (_, Some(_)) => State::Standby,
            _ if guard.is_some_and(Guard::demands_lease) => State::Fallback,
            (Mode::DryRun, _) if guard.is_none() => State::NotAdopted,
            _ => State::Frozen,
        }
    }

    pub fn obstacle<'a>(&'a self, watchers: &'a PodWatchers) -> Option<Obstacle<'a>> {
        let error = (watchers.iter().find_map(Watcher::error))
            .or_else(|| self.guard.as_ref()?.error())
            .or_else(|| self.elector.error());
        let demand = self.guard.as_ref().and_then(Guard::lease_demand);
        let obstacle = |error| match demand == Some(error) {
            true => Obstacle::LeaseDemanded(error),
            false => Obstacle::CannotRead(error),
        };
        (error.map(obstacle))
            .or_else(|| (!watchers.have_synced()).then_some(Obstacle::Starting))
            .or_else(|| self.guard.as_ref()?.fault().map(Obstacle::Handover))
            .or_else(|| self.misses_namespaces().then_some(Obstacle::NamespacesMissing))
    }

    /// What to do about the Lease. A replica that cannot write must leave it to one that can.
    pub fn goal(&self, watchers: &PodWatchers, denied_since: Option<Instant>, now: Instant) -> Goal {
        let (guard, virtual_pods) = (self.guard.as_ref(), &watchers[PodWatch::Virtual]);
        let broken_since = |watcher: &Watcher| watcher.broken().map(|(_, since)| since);
        let can_write = guard.is_none_or(|guard| guard.is_handed_over(virtual_pods));
        // Only a fallback has other rights and other namespaces, and can do better for that.
        let beside_fallback = guard.filter(|guard| guard.sees_fallback() && guard.stock_replica().is_none());
        let troubled_since = match beside_fallback {
            Some(guard) => {
                let denied_since = denied_since.filter(|_| !self.elector.is_fallback());
                watchers
                    .iter()
                    .filter_map(broken_since)
                    .chain(guard.troubled_since())
                    .chain(denied_since)
                    .min()
            }
            None => broken_since(virtual_pods),
        };
        let leads = self.leading_since(now).is_some();
        let is_abandoned = self.elector.vacant_since().is_some_and(|since| now - since >= VACANCY_LIMIT);
        match troubled_since {
            _ if !matches!(self.election, Election::Required | Election::Joined) => Goal::Leave,
            _ if self.dry_run || !watchers.have_synced() => Goal::Follow,
            _ if self.elector.is_fallback() && guard.is_some_and(|guard| guard.fault().is_some()) => {
                Goal::Follow
            }
            // There is nobody to leave it to, and someone has to report that.
            _ if self.scale.is_zero() => Goal::Lead,
            Some(since) if leads && now - since < CUT_OFF_LIMIT => Goal::Lead,
            // The fallback has not come, and some pods are better than none.
            Some(_) if can_write && is_abandoned => Goal::Lead,
            Some(_) => Goal::Follow,
            None if can_write && denied_since.is_none() => Goal::Write,
            None if leads || (beside_fallback.is_none() && !self.elector.is_fallback()) => Goal::Lead,
            None => Goal::Follow,
        }
    }
}
