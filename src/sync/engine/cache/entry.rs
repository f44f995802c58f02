//! One virtual pod, whether or not it exists, with the host pods that name it.

use std::{cmp::Reverse, sync::Arc, time::Instant};

use crate::sync::{
    Pair, PerSide, Pod, PodId, Side,
    health::story::Story,
    plan::{ClaimNames, History, MetadataCopy},
    pod::Packed,
    watch::PodWatch,
};

/// The bytes that a pod may take in the cache without drawing on the budget for huge pods.
const ORDINARY_BYTES: usize = 8 << 10;
const OVERHEAD_BYTES: usize = 1536;
const HUGE_UNPACKED_BYTES: usize = 128 << 10;

/// The virtual pod, whether or not it exists.
pub type Key = Arc<PodId>;

/// One version of a pod, as a server gave it.
pub struct PodVersion<'a> {
    pub watch: PodWatch,
    pub id: &'a PodId,
    pub number: u64,
    /// `None` if the pod cannot be decoded.
    pub pod: Option<&'a Pod>,
    pub deleted: bool,
}

pub(super) enum Body {
    Packed(Packed),
    /// The pod cannot be decoded, or there is no room for it.
    Skipped(Box<PodId>),
}

pub struct Cached {
    pub(super) body: Body,
    pub version: u64,
    pub watch: PodWatch,
    /// Neither the list under way nor a read has shown this pod yet, so the cached version may predate a restore.
    pub unlisted: bool,
}

pub(super) fn excess(packed: &Packed) -> usize {
    packed.bytes().saturating_sub(ORDINARY_BYTES)
}

impl Cached {
    pub fn pod(&self) -> Option<Pod> {
        self.packed()?.unpack()
    }

    pub fn id(&self) -> Option<PodId> {
        match &self.body {
            Body::Packed(packed) => packed.unpack().map(|pod| pod.id),
            Body::Skipped(id) => Some(PodId::clone(id)),
        }
    }

    pub fn is_packed(&self) -> bool {
        self.packed().is_some()
    }

    pub(super) fn excess(&self) -> usize {
        self.packed().map_or(0, excess)
    }

    fn packed(&self) -> Option<&Packed> {
        match &self.body {
            Body::Packed(packed) => Some(packed),
            Body::Skipped(..) => None,
        }
    }
}

pub(super) struct HostPod {
    pub cached: Cached,
    /// Shared with the cache's index of host pods.
    pub uid: Arc<str>,
    pub created: u32,
    pub terminating: bool,
    /// Deleted, and kept until its final status has reached the virtual pod.
    pub gone: bool,
}

pub struct Entry {
    pub(super) virtual_pod: Option<Cached>,
    /// Tells a deleted virtual pod from one that is merely not cached yet, and may still need a final status.
    pub(super) virtual_deleted: bool,
    /// The host pod to follow comes first.
    pub(super) hosts: Vec<HostPod>,
    /// When the last followed host pod was created. An older host pod's final status is outdated.
    followed_created: u32,
    /// From when a pod without its counterpart is worth reporting.
    pub alone_from: Instant,
    /// Whether the virtual pod has scheduling gates, and whether it has a node.
    pub(super) scheduling: Option<(bool, bool)>,
    pub claims: ClaimNames,
    pub history: History,
    pub story: Story,
    pub over_limits: bool,
    pub saw_host_pod_go: bool,
    pub settled: Option<Settled>,
    pub metadata_copy: MetadataCopy,
    /// For each pod, the low bits of a version that holds nothing newer than the other cached pod has.
    not_ahead_at: PerSide<u32>,
    /// Another writer has left that pod different, and the other pod has not been read since.
    in_doubt: PerSide<bool>,
}

/// What an entry amounts to.
pub enum EntryState {
    Pair(Box<Pair>),
    /// The virtual pod has no host pod, or none that it may follow.
    VirtualOnly(Box<Pod>),
    HostOnly {
        terminating: bool,
    },
    /// A deleted host pod whose virtual pod has not been seen.
    FinalStatusOnly,
    AnotherControllers,
    Skipped,
}

/// All that a refresh would say about a pair, until the pair's entry changes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Settled {
    Ready,
    Finished,
}

/// What an entry has of one of its two pods.
#[allow(clippy::large_enum_variant, reason = "nearly every slot has a pod")]
enum Slot {
    Absent,
    Skipped,
    Pod(Pod),
}

impl Entry {
    pub(super) fn new(alone_from: Instant) -> Self {
        Self {
            virtual_pod: None,
            virtual_deleted: false,
            hosts: Vec::new(),
            followed_created: 0,
            alone_from,
            scheduling: None,
            claims: ClaimNames::new(),
            history: History::default(),
            story: Story::default(),
            over_limits: false,
            saw_host_pod_go: false,
            settled: None,
            metadata_copy: MetadataCopy::default(),
            not_ahead_at: PerSide::default(),
            in_doubt: PerSide::default(),
        }
    }

    /// On the host, the pod that is followed.
    pub fn cached(&self, side: Side) -> Option<&Cached> {
        match side {
            Side::Virtual => self.virtual_pod.as_ref(),
            Side::Host => self.hosts.first().map(|host| &host.cached),
        }
    }

    pub fn pod(&self, side: Side) -> Option<Pod> {
        self.cached(side)?.pod()
    }

    pub fn is_huge(&self) -> bool {
        self.all().filter_map(Cached::packed).any(|packed| packed.unpacked_bytes() > HUGE_UNPACKED_BYTES)
    }

    /// Roughly what the entry takes in memory, with its share of the indexes.
    pub fn bytes(&self) -> usize {
        OVERHEAD_BYTES + self.all().filter_map(Cached::packed).map(Packed::bytes).sum::<usize>()
    }

    /// What the entry draws on the budget for huge pods.
    pub(super) fn excess(&self) -> usize {
        self.all().map(Cached::excess).sum()
    }

    pub fn follows_terminating_host_pod(&self) -> bool {
        self.hosts.first().is_some_and(|host| host.terminating)
    }

    pub fn live_hosts(&self) -> usize {
        self.hosts.iter().filter(|host| !host.gone).count()
    }

    /// `fresh` saves unpacking a pod that has just been put.
    pub fn state(&self, mut fresh: Option<(Side, Pod)>, beside_vcluster: bool) -> EntryState {
        let mut slot = |side| {
            let Some(cached) = self.cached(side) else { return Slot::Absent };
            let is_cached_version = |(of, pod): &mut (Side, Pod)| {
                *of == side && cached.is_packed() && pod.resource_version == cached.version
            };
            match fresh.take_if(is_cached_version) {
                Some((_, pod)) => Slot::Pod(pod),
                None => cached.pod().map_or(Slot::Skipped, Slot::Pod),
            }
        };
        let host_gone = self.hosts.first().is_some_and(|host| host.gone);
        match (slot(Side::Virtual), slot(Side::Host)) {
            (Slot::Skipped, _) | (_, Slot::Skipped) => EntryState::Skipped,
            (Slot::Absent, _) if host_gone => EntryState::FinalStatusOnly,
            (Slot::Pod(pod), _) | (_, Slot::Pod(pod)) if pod.controlled_by_another => {
                EntryState::AnotherControllers
            }
            (Slot::Absent, _) => EntryState::HostOnly { terminating: self.follows_terminating_host_pod() },
            (Slot::Pod(virtual_pod), Slot::Absent) => EntryState::VirtualOnly(Box::new(virtual_pod)),
            (Slot::Pod(virtual_pod), Slot::Pod(host_pod)) => {
                let claims = self.claims.clone();
                let history = self.history.clone();
                let pair =
                    Box::new(Pair { virtual_pod, host_pod, host_gone, claims, history, beside_vcluster });
                if pair.predates_restore() {
                    EntryState::VirtualOnly(Box::new(pair.virtual_pod))
                } else {
                    EntryState::Pair(pair)
                }
            }
        }
    }

    /// Whether another writer may have copied something to this version that the other cached pod does not have yet.
    pub fn may_be_ahead(&self, side: Side, version: u64) -> bool {
        self.not_ahead_at[side] != version as u32
    }

    /// For a version that our own write has made, or after which the other pod was read.
    pub fn mark_not_ahead(&mut self, side: Side, version: u64) {
        self.not_ahead_at[side] = version as u32;
        self.in_doubt[side] = false;
    }

    /// A pod that agrees with the other is not ahead of it, unless it has differed before: then a change and its
    /// reversal may both have been copied, and a watch that lags has yet to bring them.
    pub fn compared(&mut self, pair: &Pair, side: Side, needs_write: bool) {
        let version = pair.pod(side).resource_version;
        if needs_write {
            let has_a_copy = side == Side::Host || pair.virtual_pod.has_started();
            self.in_doubt[side] |= has_a_copy && self.may_be_ahead(side, version);
        } else if !self.in_doubt[side] && (side == Side::Host || !pair.is_held_back()) {
            self.mark_not_ahead(side, version);
        }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Cached> {
        self.virtual_pod.iter().chain(self.hosts.iter().map(|host| &host.cached))
    }

    /// Puts the host pod to follow first, and drops each deleted host pod whose final status is of no use.
    pub(super) fn order_hosts(&mut self) {
        self.hosts.sort_by_key(|host| {
            (
                host.gone,
                host.terminating && !host.gone,
                Reverse((host.created, host.gone.then_some(host.cached.version))),
                host.uid.clone(),
            )
        });
        let mut is_first = true;
        self.hosts.retain(|host| {
            let useful = is_first
                && !self.virtual_deleted
                && host.created >= self.followed_created
                && host.cached.is_packed();
            is_first = false;
            !host.gone || useful
        });
        self.followed_created = self.hosts.first().map_or(self.followed_created, |host| host.created);
    }
}
