//! The decisions about leadership, each as one table over plain facts.

use super::{Evidence, Handover, Role};
use crate::sync::health::{Mode, State};

/// How much a replica knows of the pods.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Caches {
    /// The fallback lists no pods while a daemon leads.
    Cold,
    Listing,
    Synced,
}

/// May this replica write? Only in [`Mode::Writing`].
pub fn mode(caches: Caches, is_dry_run: bool, leads: bool, evidence: Evidence) -> Mode {
    match (caches, is_dry_run, leads, evidence) {
        (Caches::Cold, ..) => Mode::Cold,
        (Caches::Listing, ..) => Mode::Starting,
        (_, true, ..) => Mode::DryRun,
        (_, _, false, _) => Mode::Standby,
        (.., Evidence::Refuted) => Mode::Observing,
        (.., Evidence::Unconfirmed) => Mode::Paused,
        (.., Evidence::Confirmed) => Mode::Writing,
    }
}

/// Who writes pod status, as far as an observer can tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writer {
    Nobody,
    /// A replica that is known to write: the observer itself, or a holder that says so on the Lease.
    Known(Role),
    /// Another replica leads. Only the leader knows whether status flows.
    Rival(Role),
}

/// Does the vcluster's pod status flow? Replicas and `list` report this.
pub fn state(is_scaled_to_zero: bool, handover: Handover, writer: Writer) -> State {
    match (is_scaled_to_zero, handover, writer) {
        (true, ..) => State::ScaledToZero,
        (_, Handover::None, _) => State::NotAdopted,
        (_, Handover::Partial, _) => State::RollingOut,
        (.., Writer::Known(Role::Fallback) | Writer::Rival(Role::Fallback)) => State::Fallback,
        (.., Writer::Known(Role::Daemon)) => State::Syncing,
        (.., Writer::Rival(Role::Daemon)) => State::Standby,
        (.., Writer::Nobody) => State::Frozen,
    }
}

/// What the elector is to do about the Lease. No goal permits a write: only [`mode`] does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// Release the Lease, and then send no request.
    Leave,
    /// Release the Lease, and keep track of who leads.
    Follow,
    /// Keep close track of who leads, so that a cold fallback can start in time.
    StayCold,
    /// Hold the Lease although some or all pods cannot be written, since no other replica could do better.
    HoldImpaired,
    /// Hold the Lease, and record there that status flows. A daemon asks the fallback for it.
    Hold,
}

impl Goal {
    pub fn wants_lease(self) -> bool {
        matches!(self, Self::HoldImpaired | Self::Hold)
    }
}
