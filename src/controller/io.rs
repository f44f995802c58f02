//! Everything that goes into a replica, and everything that comes out.

use std::{sync::Arc, time::Instant};

use k8s_openapi::api::coordination::v1::Lease;

use crate::{
    leadership::{HandoverFault, LeaseOutcome, LeaseRequest, Probe, Question},
    sync::{
        ApiError, Now, engine,
        engine::{ClaimRead, Read, Write, cache::Key},
        health::{Mode, ReconcileRequest, RefreshResult, State, TenantEvent},
        plan::Rules,
        pod::{Pod, Side},
        watch::{Frame, PodWatch, Request},
    },
};

/// A daemon's replica, or the fallback.
pub trait Machine {
    /// Returns when to call again with [`Input::Wake`], if nothing else has happened by then.
    fn handle(&mut self, input: Input, now: Now, effects: &mut Vec<Effect>) -> Instant;
    fn leads(&self, now: Instant) -> bool;
    fn queue_depth(&self, side: Side) -> usize;
}

/// What the fallback follows on the host, in vcluster's namespace. A standby follows the Lease too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Lookout {
    Lease,
    /// vcluster's and the chart's.
    Pods,
    /// The object that exists for as long as a release of the chart does.
    Release,
    /// The Deployment of the first release's chart, which has no such object.
    FirstRelease,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WatchId {
    Pods(PodWatch),
    /// vcluster's own pods in one host namespace.
    ControlPlane(usize),
    Lookout(Lookout),
}

impl WatchId {
    pub fn side(self) -> Side {
        match self {
            Self::Pods(watch) => watch.side(),
            Self::ControlPlane(_) | Self::Lookout(_) => Side::Host,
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
    Probed(Question, Probe),
    /// vcluster's wanted replicas, if they could be read.
    Scale(Option<usize>),
    /// With whether the plugin released the Lease.
    HandedBack(bool),
    Lease(Result<Option<Arc<Lease>>, ApiError>),
    ReconcileRequest(ReconcileRequest),
    Stop,
}

/// Each request must be answered by its input, with an error if need be.
pub enum Effect {
    /// Replaces that watch's connection, whose frames must not be passed on any more.
    Connect(WatchId, Request),
    Write(Box<Write>),
    Read(Read),
    ReadClaim(ClaimRead),
    Probe(Question),
    ReadScale,
    /// Have the plugin release the Lease, which this replica could not.
    HandBack,
    Lease(LeaseRequest),
    Report(Report),
    /// Always the last.
    Exit,
}

/// For logs, metrics, Events and the PodStatusSync. Nothing comes back from those.
pub enum Report {
    Pod(engine::PodReport),
    /// With the error that this ends.
    Connected(PodWatch, Option<ApiError>),
    WatchInterrupted(WatchId, Option<ApiError>),
    UndecodableObject(Side),
    Mode(Mode),
    State(State),
    NamespacesMissing,
    /// The fallback starts to list pods.
    Warming(Option<Rules>, Origin),
    /// It is about to exit, so as to start anew and cold.
    Cooling(Cause),
    HandedBack,
    HandoverFault(HandoverFault),
    ProbeFailed(ApiError),
    /// The plugin answers, but no control-plane pod is in sight.
    NoControlPlanePods,
    Lease(LeaseOutcome),
    Relisting,
    Refreshed(Box<Refresh>),
}

pub struct Refresh {
    pub report: RefreshResult,
    pub mode: Mode,
    pub tenant_events: Vec<(Key, TenantEvent)>,
}

/// Where the fallback's rules come from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Daemon,
    Config,
    /// These three leave the rules unknown.
    FirstRelease,
    BadConfig,
    Unreadable,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    LeaseWanted,
    LeaseChanged,
    DaemonIgnoresLease,
    RulesChanged,
}
