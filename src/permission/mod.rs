//! The one place that says whether pods may be written. No I/O, locks or clock.
//!
//! ```text
//! guard: has vcluster handed over? ─┐
//! elector: does this replica lead? ─┼─▶ Mode ─▶ Permit
//! watchers: are the caches whole? ──┘
//! ```

mod elector;
mod guard;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use elector::{Elector, LeaseOutcome, LeaseRequest};
pub use guard::{Guard, HandoverFault, Probe};

use crate::{
    api::ApiError,
    engine::Permit,
    health::{Mode, Reason, Verdict},
    watch::{PodWatch, PodWatchers, Watcher},
};

/// How long a leader goes on without the virtual cluster: long enough to report the outage first.
const CUT_OFF_LIMIT: Duration = Duration::from_secs(10);

pub struct Permission {
    pub dry_run: bool,
    /// `None` for the sole writer.
    pub guard: Option<Guard>,
    /// `None` without leader election.
    pub elector: Option<Elector>,
}

/// What keeps sync from working, whatever the pods look like.
pub enum Obstacle<'a> {
    CannotRead(&'a ApiError),
    Starting,
    Handover(HandoverFault),
}

impl Obstacle<'_> {
    pub fn reason(&self) -> Reason {
        match self {
            Self::CannotRead(error) => Reason::cannot_read(error),
            Self::Starting => Reason::Starting,
            Self::Handover(HandoverFault::PluginDead) => Reason::PluginDead,
            Self::Handover(_) => Reason::HandoverMissing,
        }
    }

    pub fn verdict(&self) -> Verdict {
        let message = match self {
            Self::CannotRead(error) => error.to_string(),
            Self::Starting => "listing pods".to_owned(),
            Self::Handover(fault) => fault.to_string(),
        };
        Verdict::new(self.reason(), message)
    }
}

impl Permission {
    pub fn leads(&self, now: Instant) -> bool {
        !self.dry_run && self.elector.as_ref().is_none_or(|elector| elector.leading_since(now).is_some())
    }

    pub fn mode(&self, watchers: &PodWatchers, now: Instant) -> Mode {
        match &self.guard {
            _ if !watchers.have_synced() => Mode::Starting,
            _ if self.dry_run => Mode::DryRun,
            _ if !self.leads(now) => Mode::Standby,
            Some(guard) if guard.fault().is_some() => Mode::Observing,
            Some(guard) if !guard.is_handed_over(&watchers[PodWatch::Virtual]) => Mode::Paused,
            _ => Mode::Writing,
        }
    }

    pub fn permit(&self, watchers: &PodWatchers, now: Instant) -> Permit {
        match self.mode(watchers, now) {
            Mode::Writing => Permit::Granted {
                leading_since: self.elector.as_ref().and_then(|elector| elector.leading_since(now)),
            },
            Mode::DryRun => Permit::LogOnly,
            _ => Permit::Denied,
        }
    }

    pub fn obstacle<'a>(&'a self, watchers: &'a PodWatchers) -> Option<Obstacle<'a>> {
        let error = (watchers.iter().find_map(Watcher::error))
            .or_else(|| self.guard.as_ref()?.error())
            .or_else(|| self.elector.as_ref()?.error());
        (error.map(Obstacle::CannotRead))
            .or_else(|| (!watchers.have_synced()).then_some(Obstacle::Starting))
            .or_else(|| self.guard.as_ref()?.fault().map(Obstacle::Handover))
    }

    /// A replica that cannot see the virtual cluster must leave the Lease to one that can.
    pub fn is_fit_to_lead(&self, watchers: &PodWatchers, now: Instant) -> bool {
        let cut_off = watchers[PodWatch::Virtual].broken().map(|(_, since)| now - since);
        watchers.have_synced() && cut_off.is_none_or(|lasted| lasted < CUT_OFF_LIMIT && self.leads(now))
    }
}
