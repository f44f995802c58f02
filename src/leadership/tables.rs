//! The decisions about leadership, each as one table over plain facts.

use super::{guard::Evidence, handover::Handover};
use crate::sync::health::{Mode, State};

/// May this daemon write? Only in [`Mode::Writing`].
pub fn mode(has_synced: bool, is_dry_run: bool, leads: bool, evidence: Evidence) -> Mode {
    match (has_synced, is_dry_run, leads, evidence) {
        (false, ..) => Mode::Starting,
        (_, true, ..) => Mode::DryRun,
        (_, _, false, _) => Mode::Standby,
        (.., Evidence::Refuted) => Mode::Observing,
        (.., Evidence::Unconfirmed) => Mode::Paused,
        (.., Evidence::Confirmed) => Mode::Writing,
    }
}

/// Who writes pod status, as far as an observer can tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WrittenBy {
    Nobody,
    /// No daemon writes, and a Ready pod of vcluster has the fallback.
    Fallback,
    /// A daemon that is known to write: the observer itself, or a holder that says so on the Lease.
    Daemon,
    /// Another daemon leads. Only the leader knows whether status flows.
    Rival,
}

/// Does the vcluster's pod status flow? Daemons and `list` report this.
pub fn state(is_scaled_to_zero: bool, handover: Handover, had_plugin: bool, writer: WrittenBy) -> State {
    match (is_scaled_to_zero, handover, writer) {
        (true, ..) => State::ScaledToZero,
        (_, Handover::None, _) if had_plugin => State::Lost,
        (_, Handover::None, _) => State::NotAdopted,
        (_, Handover::Partial, _) => State::RollingOut,
        (.., WrittenBy::Daemon) => State::Syncing,
        (.., WrittenBy::Rival) => State::Standby,
        (.., WrittenBy::Fallback) => State::Fallback,
        (.., WrittenBy::Nobody) => State::Frozen,
    }
}

/// What the elector is to do about the Lease. No goal permits a write: only [`mode`] does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// Release the Lease, and then send no request.
    Leave,
    /// Release the Lease, and keep track of who leads.
    Follow,
    /// Hold the Lease so as to report, although some or all pods cannot be written. The fallback then waits for nobody.
    LeadImpaired,
    /// Hold the Lease, and record there that status flows.
    Lead,
}

/// Between this daemon and the virtual cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Link {
    Up,
    /// This daemon leads, and has yet to report the outage.
    JustLost,
    Lost,
    ScaledToZero,
}

/// For a daemon that uses the Lease. A candidate has synced its caches, and is no dry run.
pub fn goal(is_candidate: bool, link: Link, can_write_all: bool) -> Goal {
    match (is_candidate, link, can_write_all) {
        (false, ..) => Goal::Follow,
        // Daemons share their rights and their namespaces, but another one may have a path to vcluster.
        (_, Link::Lost, _) => Goal::Follow,
        (_, Link::Up, true) => Goal::Lead,
        // No other daemon would do better, and someone has to report.
        (_, Link::Up | Link::JustLost | Link::ScaledToZero, _) => Goal::LeadImpaired,
    }
}

impl Goal {
    pub fn wants_lease(self) -> bool {
        matches!(self, Self::LeadImpaired | Self::Lead)
    }
}
