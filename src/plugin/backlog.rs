//! What the plugin keeps of each pod, and which pods it has to look at again. No I/O.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;

use super::surroundings::Policy;
use crate::sync::{
    plan::{ClaimNames, History, MetadataCopy, Pair},
    pod::{Digest, Packed, PerSide, Pod, PodId, Side},
    rate_limit::{Limiter, Rate},
    retry,
};

/// vcluster reads each of its pods once a minute, so a pod that it has not read for this long has gone.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(300);
/// Some 20,000 ordinary pods. Beyond that, the final status of a host pod that has gone is left to the daemon.
const FINAL_STATUS_BYTES: usize = 16 << 20;
const TURNS_AT_ONCE: usize = 32;

/// One virtual pod.
#[derive(Default)]
pub struct Known {
    /// As vcluster last read it.
    pub host_pod: Option<PodId>,
    /// The newest version of the virtual pod that was read or written, and of the host pod that vcluster has read.
    pub newest: PerSide<u64>,
    /// The pods that were last planned, and the policy of that plan.
    pub planned: Option<(PerSide<Digest>, Arc<Policy>)>,
    /// A write that changes nothing, as admission control rewrites it: a digest of its intent and its target's version.
    pub no_op: PerSide<Option<Digest>>,
    /// Of writes, in a row.
    pub timeouts: PerSide<u32>,
    pub history: History,
    pub claims: ClaimNames,
    pub metadata_copy: MetadataCopy,
    /// The finished host pod, until the virtual pod has finished too.
    final_status: Option<Packed>,
    pub has_finished: bool,
    read_at: Option<Instant>,
}

impl Known {
    pub fn final_status(&self) -> Option<Pod> {
        self.final_status.as_ref()?.unpack()
    }

    pub fn pair(&self, virtual_pod: Pod, host_pod: Pod, host_gone: bool) -> Pair {
        let (claims, history) = (self.claims.clone(), self.history.clone());
        Pair { virtual_pod, host_pod, host_gone, claims, history, beside_vcluster: true }
    }
}

/// A virtual pod, and the side that is to be written.
pub type Turn = (PodId, Side);

#[derive(Default)]
struct Note {
    due: Option<Instant>,
    /// No difference was seen, but there may be one. Such a pod waits for all others.
    is_unsure: bool,
    under_way: u32,
    failures: u32,
}

pub struct Backlog {
    pods: BTreeMap<PodId, Box<Known>>,
    notes: BTreeMap<Turn, Note>,
    final_status_bytes: usize,
    host_limiter: Limiter,
    rng: Rng,
}

impl Backlog {
    pub fn new(host_rate: Rate, rng: Rng) -> Self {
        let (pods, notes) = Default::default();
        Self { pods, notes, final_status_bytes: 0, host_limiter: Limiter::new(host_rate), rng }
    }

    pub fn known(&mut self, id: &PodId, now: Instant) -> &mut Known {
        let known = self.pods.entry(id.clone()).or_default();
        known.read_at = Some(now);
        known
    }

    pub fn saw_virtual_pod(&mut self, v: &Pod, now: Instant) {
        let known = self.known(&v.id, now);
        known.newest[Side::Virtual] = v.resource_version;
        known.history.virtual_pod_changed(v, || None, None, || None);
        known.has_finished = v.status.is_finished();
        if let Some(delivered) = known.final_status.take_if(|_| v.status.is_finished()) {
            self.final_status_bytes -= delivered.bytes();
        }
    }

    pub fn saw_host_pod(&mut self, id: &PodId, h: &Pod, now: Instant) {
        let has_room = self.final_status_bytes < FINAL_STATUS_BYTES;
        let known = self.known(id, now);
        known.history.host_pod_changed(h, || None);
        let is_newer = || known.final_status().is_none_or(|kept| kept.resource_version < h.resource_version);
        if !known.has_finished && is_newer() {
            // A newer host pod that has not finished is another run, which the virtual pod follows.
            let packed = (h.status.is_finished() && has_room).then(|| Packed::new(h));
            let added = packed.as_ref().map_or(0, Packed::bytes);
            let replaced =
                std::mem::replace(&mut known.final_status, packed).map_or(0, |replaced| replaced.bytes());
            self.final_status_bytes = self.final_status_bytes + added - replaced;
        }
    }

    /// A pod that was noted before keeps its earlier time.
    pub fn note(&mut self, turn: Turn, due: Instant) {
        let note = self.notes.entry(turn).or_default();
        note.due = Some(note.due.map_or(due, |earlier| earlier.min(due)));
        note.is_unsure = false;
    }

    pub fn note_unsure(&mut self, id: &PodId, now: Instant) {
        for side in Side::BOTH {
            let note = Note { due: Some(now), is_unsure: true, ..Note::default() };
            self.notes.entry((id.clone(), side)).or_insert(note);
        }
    }

    /// For the pods that were last planned under another policy.
    pub fn replan(&mut self, policy: &Arc<Policy>, now: Instant) {
        let mut outdated = Vec::new();
        for (id, known) in &mut self.pods {
            if let Some((_, under)) = known.planned.as_mut().filter(|(_, under)| under != policy) {
                under.clone_from(policy);
                outdated.push(id.clone());
            }
        }
        outdated.iter().for_each(|id| self.note_unsure(id, now));
    }

    pub fn in_sync(&mut self, turn: &Turn) {
        match self.notes.get_mut(turn) {
            Some(note) if note.under_way > 0 => note.due = None,
            _ => drop(self.notes.remove(turn)),
        }
    }

    pub fn failures(&self, turn: &Turn) -> u32 {
        self.notes.get(turn).map_or(0, |note| note.failures)
    }

    fn waiting(&self) -> impl Iterator<Item = (Instant, &Turn, &Note)> {
        let has_room = self.notes.values().filter(|note| note.under_way > 0).count() < TURNS_AT_ONCE;
        let idle = self.notes.iter().filter(move |(_, note)| has_room && note.under_way == 0);
        idle.filter_map(|(turn, note)| Some((note.due?, turn, note)))
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        Some(self.waiting().map(|(due, ..)| due).min()?.max(self.host_limiter.ready_at(now)))
    }

    /// The caller must report the end of the turn to [`Self::finish`].
    pub fn take_due(&mut self, now: Instant) -> Option<Turn> {
        let due = self.waiting().filter(|(due, ..)| *due <= now && self.host_limiter.ready_at(now) <= now);
        let turn = due.min_by_key(|(due, _, note)| (note.is_unsure, *due))?.1.clone();
        self.host_limiter.take(now);
        self.begin(turn.clone());
        Some(turn)
    }

    pub fn begin(&mut self, turn: Turn) {
        let note = self.notes.entry(turn).or_default();
        note.due = None;
        note.under_way += 1;
    }

    /// `retry_after` is the least pause before another try. `None` if none is needed.
    pub fn finish(&mut self, turn: Turn, retry_after: Option<Duration>, now: Instant) {
        let Some(note) = self.notes.get_mut(&turn) else { return };
        note.under_way -= 1;
        if let Some(pause) = retry_after {
            let due = now + retry::POD.delay(note.failures, &mut self.rng).max(pause);
            note.failures = note.failures.saturating_add(1);
            self.note(turn, due);
        } else if note.due.is_none() && note.under_way == 0 {
            self.notes.remove(&turn);
        }
    }

    pub fn forget_old_pods(&mut self, now: Instant) {
        self.pods.retain(|_, known| known.read_at.is_some_and(|at| now < at + FORGOTTEN_AFTER));
        self.final_status_bytes =
            self.pods.values().flat_map(|known| &known.final_status).map(Packed::bytes).sum();
    }
}
