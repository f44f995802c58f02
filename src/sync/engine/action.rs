//! What the engine asks for. Each request comes back with its reply, so nothing else tracks it.

use std::time::{Duration, Instant};

use super::{
    Context,
    cache::{Cached, Key, Skip},
    work::Work,
    write_state::Attempt,
};
use crate::sync::{
    ApiError,
    plan::{Patch, Refusal, Update, Withheld},
    pod::{Pod, PodId, Side},
    watch::PodWatch,
};

pub enum Action {
    Write(Box<Write>),
    Read(Read),
    ReadClaim(ClaimRead),
    /// Have this cluster's watches deliver all that happened before then.
    CatchUp(Side, Instant),
    /// This watch has missed something.
    Relist(PodWatch),
    Report(PodReport),
}

/// A patch of one pod's status.
pub struct Write {
    pub side: Side,
    pub key: Key,
    pub work: Work,
    pub update: Update,
    pub deadline: Duration,
    pub(super) attempt: Attempt,
    /// Why the whole was refused, if this is only its valid part.
    pub(super) refusal: Option<ApiError>,
    pub(super) origin: Origin,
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
pub(super) struct Origin {
    pub watch: PodWatch,
    pub lists: u64,
    /// No reply can be older.
    pub version: u64,
    pub sent: Instant,
}

impl Origin {
    pub fn of(cached: &Cached, context: &Context) -> Self {
        let (watch, version) = (cached.watch, if cached.unlisted { 0 } else { cached.version });
        Self { watch, lists: context.watchers[watch].lists(), version, sent: context.now.instant }
    }
}

pub struct Read {
    pub side: Side,
    pub pod: PodId,
    pub(super) key: Key,
    pub(super) purpose: Purpose,
    pub(super) origin: Origin,
}

impl Read {
    pub(super) fn of(key: &Key, cached: &Cached, purpose: Purpose, context: &Context) -> Option<Self> {
        let (side, origin) = (cached.watch.side(), Origin::of(cached, context));
        Some(Self { side, pod: cached.id()?, key: key.clone(), purpose, origin })
    }
}

#[derive(Clone, Copy)]
pub enum Purpose {
    /// A write to this pod conflicted, and the watch has not said why.
    Conflict,
    /// This write to the other pod waits for proof that its source is current.
    Source(Attempt),
    /// This write to the pod need not wait until a relist gets to it.
    Unlisted(Attempt),
    Recheck,
    /// The pod was skipped, and there is room for it now, for good or as the cache's guest.
    Readmit,
}

/// A resource claim on the host.
pub struct ClaimRead {
    pub namespace: String,
    pub name: String,
    pub(super) key: Key,
}

/// Something that happened, for the log and the metrics.
pub enum PodReport {
    /// With the time since the change was seen, and the error that this write got over.
    Wrote {
        write: Box<Write>,
        lag: Option<Duration>,
        recovered: Option<ApiError>,
    },
    WouldWrite(Box<Write>),
    /// A write was not taken. It is `lasting` unless the next one is sent at once.
    WriteRejected {
        side: Side,
        key: Key,
        error: ApiError,
        lasting: bool,
    },
    FieldRefused {
        key: Key,
        error: ApiError,
    },
    Rewritten {
        side: Side,
        key: Key,
        leftover: Box<Update>,
    },
    Unstorable {
        side: Side,
        path: String,
    },
    Rival(Box<Write>),
    StrandedPodEnded(Key),
    OverLimits {
        key: Key,
        withheld: Withheld,
    },
    /// Once for each pod and type.
    ConditionsRefused {
        key: Key,
        host_pod: PodId,
        refusals: Vec<Refusal>,
    },
    /// The host pod's records do not say who wrote this condition.
    Untraced {
        key: Key,
        host_pod: PodId,
        kind: String,
    },
    Skipped {
        side: Side,
        pod: PodId,
        why: Skip,
    },
    DuplicateHost {
        key: Key,
        host_pod: PodId,
        followed: Option<PodId>,
    },
    WentBackInTime(Side),
    ReadFailed(ApiError),
    ClaimReadFailed(ApiError),
}
