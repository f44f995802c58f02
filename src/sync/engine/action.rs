//! The requests that the engine emits. Each request comes back with its reply, so no table tracks it.

use std::time::{Duration, Instant};

use super::{
    Context,
    cache::{Cached, Key},
    work::Work,
    write_state::Attempt,
};
use crate::sync::{
    ApiError, Pod, PodId, Side,
    health::Report,
    plan::{Patch, Update},
    watch::PodWatch,
};

pub enum Action {
    Write(Box<Write>),
    Read(Read),
    ReadClaim(ClaimRead),
    /// Have this cluster's watches catch up as of this time.
    CatchUp(Side, Instant),
    /// This watch has missed something.
    Relist(PodWatch),
    Report(Report),
}

/// A patch of one pod's status.
pub struct Write {
    pub side: Side,
    pub key: Key,
    pub work: Work,
    pub update: Update,
    pub deadline: Duration,
    pub(super) attempt: Attempt,
    /// Why the full update was refused, if this write is only its valid part.
    pub(super) refusal: Option<ApiError>,
    pub(super) origin: RequestOrigin,
    /// Kept here, since the write's echo may come before its reply.
    pub(super) drifted_since: Option<Instant>,
}

impl Write {
    pub fn target(&self) -> &Pod {
        self.work.target(self.side)
    }

    pub fn patch(&self) -> Patch {
        self.update.patch(self.target())
    }
}

/// What was known of a pod when a request about it was sent.
#[derive(Clone, Copy)]
pub(super) struct RequestOrigin {
    pub watch: PodWatch,
    pub relists: u64,
    /// A reply that is older than this version comes from a restored server.
    pub version: u64,
    pub sent: Instant,
}

impl RequestOrigin {
    pub fn of(cached: &Cached, context: &Context) -> Self {
        let watch = cached.watch;
        let version = if cached.unlisted { 0 } else { cached.version };
        Self { watch, relists: context.watchers[watch].relists(), version, sent: context.now.instant }
    }
}

pub struct Read {
    pub side: Side,
    pub pod: PodId,
    pub(super) key: Key,
    pub(super) purpose: Purpose,
    pub(super) origin: RequestOrigin,
}

impl Read {
    pub(super) fn of(key: &Key, cached: &Cached, purpose: Purpose, context: &Context) -> Option<Self> {
        let origin = RequestOrigin::of(cached, context);
        Some(Self { side: cached.watch.side(), pod: cached.id()?, key: key.clone(), purpose, origin })
    }
}

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A write to this pod conflicted, and the watch has not said why.
    Conflict,
    /// A write to the other pod waits for proof that this pod, its source, is not outdated.
    Source(Attempt),
    /// A relist has not reached this pod yet. After the read, the write to the pod need not wait for the list.
    Unlisted(Attempt),
    Recheck,
}

/// A resource claim on the host.
pub struct ClaimRead {
    pub namespace: String,
    pub name: String,
    pub(super) key: Key,
}
