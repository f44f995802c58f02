//! Everything that goes into a replica, and everything that comes out.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;

use crate::{
    api::ApiError,
    engine::{self, ClaimRead, Read, Write, cache::Key},
    health::{Demand, Mode, Notice, Report},
    permission::{HandoverFault, LeaseOutcome, LeaseRequest, Probe},
    pod::{Pod, Side},
    watch::{Frame, PodWatch, Request},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WatchId {
    Pods(PodWatch),
    /// vcluster's own pods in one host namespace.
    ControlPlane(usize),
}

impl WatchId {
    pub fn side(self) -> Side {
        match self {
            Self::Pods(watch) => watch.side(),
            Self::ControlPlane(_) => Side::Host,
        }
    }
}

pub enum Input {
    /// The time that the replica asked to be woken at has come.
    Wake,
    Frame(WatchId, Frame),
    Written(Box<Write>, Result<Box<Pod>, ApiError>),
    /// `None` if that pod is gone.
    Read(Read, Result<Option<Box<Pod>>, ApiError>),
    /// With the claim's name in the virtual cluster, if it has one.
    ClaimRead(ClaimRead, Result<Option<String>, ApiError>),
    Probed(u64, Probe),
    Lease(Result<Option<Arc<Lease>>, ApiError>),
    Demand(Demand),
    Stop,
}

/// Each request must be answered by its input, with an error if need be.
pub enum Effect {
    /// Replaces that watch's connection, whose frames must not be passed on any more.
    Connect(WatchId, Request),
    Write(Box<Write>),
    Read(Read),
    ReadClaim(ClaimRead),
    Probe(u64),
    Lease(LeaseRequest),
    Tell(News),
    /// Always the last.
    Exit,
}

/// For logs, metrics, Events and the PodStatusSync. Nothing comes back from those.
pub enum News {
    Pod(engine::Note),
    /// With the error that this ends.
    Connected(PodWatch, Option<ApiError>),
    WatchInterrupted(WatchId, Option<ApiError>),
    UndecodableObject(Side),
    Mode(Mode),
    HandoverFault(HandoverFault),
    ProbeFailed(ApiError),
    /// The plugin answers, but no control-plane pod is in sight.
    NoControlPlanePods,
    Lease(LeaseOutcome),
    Relisting,
    Refreshed(Box<Refresh>),
}

pub struct Refresh {
    pub report: Report,
    pub mode: Mode,
    pub notices: Vec<(Key, Notice)>,
    pub interval: Duration,
}
