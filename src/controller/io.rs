//! Everything that goes into a controller, and everything that comes out.

use crate::{
    leadership::{Lease, LeaseRequest, Probe, ProbeReply},
    sync::{
        ApiError, Pod, Side,
        engine::{ClaimRead, Read, Write},
        health::{ReconcileRequest, Report},
        watch::{Frame, PodWatch, Request},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum WatchId {
    Pods(PodWatch),
    /// vcluster's own pods.
    ControlPlane,
}

impl WatchId {
    pub fn side(self) -> Side {
        match self {
            Self::Pods(watch) => watch.side(),
            Self::ControlPlane => Side::Host,
        }
    }
}

/// In a reply, `Ok(None)` stands for an object that does not exist.
pub enum Input {
    /// The time has come at which the controller asked to be called.
    Wake,
    Frame(WatchId, Frame),
    Written(Box<Write>, Result<Box<Pod>, ApiError>),
    Read(Read, Result<Option<Box<Pod>>, ApiError>),
    /// With the claim's name in the virtual cluster, if it has one.
    ClaimRead(ClaimRead, Result<Option<String>, ApiError>),
    Probed(Probe, ProbeReply),
    /// vcluster's wanted replicas, if they could be read.
    ScaleRead(Option<i32>),
    Lease(Result<Option<Box<Lease>>, ApiError>),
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
    Probe(Probe),
    ReadScale,
    Lease(LeaseRequest),
    Report(Report),
    /// Always the last effect.
    Exit,
}
