//! What the plugin keeps of each pod, and which pods it has to look at again. No I/O.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use super::surroundings::Policy;
use crate::sync::{
    Pair, PerSide, Pod, PodId, Side,
    engine::{
        cache::Key,
        queue::{Class, WorkQueue},
    },
    plan::{ClaimNames, History, MetadataCopy},
    pod::{Digest, Packed},
    rate_limit::{Limiter, Rate},
};

/// vcluster reads each of its pods once a minute, so a pod that it has not read for this many minutes has gone.
const FORGOTTEN_AFTER: u8 = 5;
/// Some 20,000 ordinary pods. Beyond that, the final status of a host pod that has gone is left to the daemon.
const FINAL_STATUS_BYTES: usize = 16 << 20;
const TURNS_AT_ONCE: u16 = 32;

/// One virtual pod.
#[derive(Default)]
pub struct Known {
    /// As vcluster last read it, until it is found to have gone.
    pub host_pod: Option<PodId>,
    /// The newest version of the virtual pod that was read or written, and of the host pod that vcluster has read.
    pub newest: PerSide<u64>,
    /// The pods that were last planned, unless they may differ: a restore of the host can bring the same two versions
    /// back, after a write that vcluster's cache has never shown.
    pub planned: PerSide<Digest>,
    pub planned_under: Option<Arc<Policy>>,
    /// A write that changes nothing, as admission control rewrites it: a digest of its intent and its target's version.
    pub no_op: PerSide<Option<Digest>>,
    /// Turns in a row that have not settled the pod.
    pub failures: PerSide<u32>,
    pub history: History,
    pub claims: ClaimNames,
    pub metadata_copy: MetadataCopy,
    /// The finished host pod, until the virtual pod has finished too.
    final_status: Option<Packed>,
    pub final_status_has_failed: bool,
    pub has_finished: bool,
    idle_minutes: u8,
}

impl Known {
    pub fn saw_virtual_pod(&mut self, v: &Pod) {
        self.newest[Side::Virtual] = v.resource_version;
        self.history.virtual_pod_changed(v, || None, None, || None);
        self.has_finished = v.status.is_finished();
        self.final_status.take_if(|_| self.has_finished);
    }

    pub fn final_status(&self) -> Option<Pod> {
        self.final_status.as_ref()?.unpack()
    }

    pub fn pair(&self, virtual_pod: Pod, host_pod: Pod, host_gone: bool) -> Pair {
        let claims = self.claims.clone();
        let history = self.history.clone();
        Pair { virtual_pod, host_pod, host_gone, claims, history, beside_vcluster: true }
    }
}

/// A virtual pod, and the side that is to be written.
pub type Turn = (Key, Side);

pub struct Backlog {
    pods: BTreeMap<Key, Box<Known>>,
    pub queue: WorkQueue<Turn>,
    /// For vcluster's first minute, in which it lists all pods several times and then reconciles each.
    pub vcluster_is_starting: bool,
    /// An upper bound, since a final status that has been delivered counts until the next recount.
    final_status_bytes: usize,
    host_limiter: Limiter,
}

impl Backlog {
    pub fn new(host_rate: Rate) -> Self {
        Self {
            pods: BTreeMap::new(),
            queue: WorkQueue::new(TURNS_AT_ONCE),
            vcluster_is_starting: false,
            final_status_bytes: 0,
            host_limiter: Limiter::new(host_rate),
        }
    }

    pub fn known(&mut self, id: &Key) -> &mut Known {
        let known = self.pods.entry(id.clone()).or_default();
        known.idle_minutes = 0;
        known
    }

    pub fn saw_host_pod(&mut self, id: &Key, h: &Pod) {
        if self.final_status_bytes >= FINAL_STATUS_BYTES && h.status.is_finished() {
            self.final_status_bytes =
                self.pods.values().flat_map(|known| &known.final_status).map(Packed::bytes).sum();
        }
        let has_room = self.final_status_bytes < FINAL_STATUS_BYTES;
        let known = self.known(id);
        known.history.host_pod_changed(h, || None);
        if !known.has_finished
            && known.final_status().is_none_or(|kept| kept.resource_version < h.resource_version)
        {
            if known.final_status.is_none() && h.status.is_finished() {
                known.failures = PerSide::default();
                known.final_status_has_failed = false;
            }
            // A newer host pod that has not finished is another run, which the virtual pod follows.
            known.final_status = (h.status.is_finished() && has_room).then(|| Packed::new(h));
            self.final_status_bytes += known.final_status.as_ref().map_or(0, Packed::bytes);
        }
    }

    /// For the pods that were last planned under another policy. No difference was seen there, so they wait for all others.
    pub fn replan(&mut self, policy: &Arc<Policy>) {
        for (id, known) in &mut self.pods {
            if let Some(under) = known.planned_under.as_mut().filter(|under| *under != policy) {
                under.clone_from(policy);
                known.planned = PerSide::default();
                Side::BOTH.into_iter().for_each(|side| self.queue.add_last(&(id.clone(), side)));
            }
        }
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let is_ready = self.queue.has_waiting() && self.queue.has_room(Class::Ordinary, true);
        let due = if is_ready { now } else { self.queue.wake_at(now)? };
        Some(due.max(self.host_limiter.ready_at(now)))
    }

    /// The caller must tell the queue when the turn is done.
    pub fn take_due(&mut self, now: Instant) -> Option<Turn> {
        if self.host_limiter.ready_at(now) > now {
            return None;
        }
        let turn = self.queue.next(true, now)?;
        self.host_limiter.take(now);
        self.queue.forget(&turn);
        self.queue.start(&turn, Class::Ordinary);
        Some(turn)
    }

    pub fn end_minute(&mut self) {
        self.vcluster_is_starting = false;
        self.pods.values_mut().for_each(|known| known.idle_minutes += 1);
        self.pods.retain(|_, known| known.idle_minutes <= FORGOTTEN_AFTER);
    }
}
