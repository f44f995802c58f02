//! Decides which writes the plugin makes. It plans as the daemon does, but from what vcluster reads.
//!
//! ```text
//! vcluster reads a pair ─▶ plan ─┬─ a first or final status ─▶ in_step ──────────────────────┬─▶ send
//!                                └─ any other difference ─▶ backlog ─▶ catch_up: read both ──┘
//! ```

mod requests;

use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{
    backlog::{Backlog, Known},
    object::HookPod,
    surroundings::{Policy, Surroundings},
};
use crate::sync::{
    Now, Pair, PerSide, Pod, PodId, Side,
    engine::cache::Key,
    log,
    plan::{KUBELETS_MOMENT, Storable, Update, claims, refusals},
    pod::Digest,
    rate_limit::Rate,
    watch::Event,
};

/// How long a difference is left to another writer, and how long vcluster has for a copy of metadata.
const DELAY: Duration = Duration::from_secs(2);
/// Nearly all of the 10 s that vcluster gives a hook. Stock vcluster waits for a slow write too.
pub const WRITE_PATIENCE: Duration = Duration::from_millis(9500);

pub struct Writer {
    has_fallback: bool,
    pub surroundings: Mutex<Surroundings>,
    pub backlog: Mutex<Backlog>,
    storable: Mutex<PerSide<Storable>>,
    rng: Mutex<Rng>,
    /// A turn may be due sooner than the backlog last said.
    pub backlog_changed: Notify,
}

impl Writer {
    pub fn new(has_fallback: bool, surroundings: Surroundings, host_rate: Rate, rng: Rng) -> Self {
        Self {
            has_fallback,
            surroundings: Mutex::new(surroundings),
            backlog: Mutex::new(Backlog::new(host_rate)),
            storable: Mutex::default(),
            rng: Mutex::new(rng),
            backlog_changed: Notify::new(),
        }
    }

    fn known(&self, id: &Key) -> MappedMutexGuard<'_, Known> {
        MutexGuard::map(self.backlog.lock(), |backlog| backlog.known(id))
    }

    /// A pod that was noted before keeps its earlier time.
    fn note(&self, id: &Key, side: Side, due: Instant) {
        self.known(id).planned = PerSide::default();
        self.backlog.lock().queue.add_at(&(id.clone(), side), due);
        self.backlog_changed.notify_one();
    }

    fn daemon_leads(&self, now: Instant) -> bool {
        self.surroundings.lock().daemon_leads(now)
    }

    /// The hooks slow vcluster down, so it may never read a host pod that finishes and goes at once.
    pub fn finished_pod_watched(&self, namespace: &str, event: &Event, now: Instant) {
        self.surroundings.lock().finished_pods_watched(namespace, event, now);
        if let Event::Listed(raw) | Event::Changed(raw) | Event::Replayed(raw) | Event::Deleted(raw) = event
            && let Ok(h) = raw.to_pod()
            && let Some(id) = h.belongs_to.clone().filter(|_| !h.controlled_by_another)
        {
            self.backlog.lock().saw_host_pod(&id.into(), &h);
        }
    }

    /// Call this after each change of the surroundings. A daemon that leads looks at all pods itself.
    pub fn apply_policy(&self, now: Now) {
        let policy = self.surroundings.lock().policy(now).filter(|policy| policy.rules.is_some());
        if let Some(policy) = policy.filter(|_| self.has_fallback && !self.daemon_leads(now.instant)) {
            self.backlog.lock().replan(&policy);
            self.backlog_changed.notify_one();
        }
    }

    fn plan(&self, pair: &Pair, side: Side, policy: &Policy, known: &Known) -> Option<Update> {
        let is_plugins = self.has_fallback || (side == Side::Virtual && pair.needs_first_or_final_status());
        if !is_plugins || pair.predates_restore() {
            return None;
        }
        let update = policy.plan(pair, side, &self.storable.lock()[side])?;
        let attempt = Digest::of((update.intent, pair.pod(side).resource_version));
        (known.no_op[side] != Some(attempt)).then_some(update)
    }

    /// vcluster has read the host pod of `id`, and normally the virtual pod just before. Returns the pair if it is due
    /// for [`Self::in_step`].
    pub fn pair_read(&self, id: &PodId, v: Option<&HookPod>, h: &HookPod, now: Now) -> Option<Pair> {
        let id = &Key::new(id.clone());
        let daemon_leads = self.daemon_leads(now.instant);
        let policy = self.surroundings.lock().policy(now);
        let mut backlog = self.backlog.lock();
        let awaits_reconcile = backlog.vcluster_is_starting && backlog.known(id).newest[Side::Virtual] == 0;
        let is_compared_elsewhere = daemon_leads || awaits_reconcile;
        let known = backlog.known(id);
        // vcluster's lists, and its round of all pods, read the host pod long after the virtual pod.
        let digests =
            PerSide::from_array([v.map_or(known.planned[Side::Virtual], HookPod::digest), h.digest()]);
        let is_planned = policy.is_some() && known.planned_under == policy && known.planned == digests;
        if is_planned || (v.is_none() && is_compared_elsewhere && h.version == known.newest[Side::Host]) {
            return None;
        }
        let is_newest_host_pod = h.version >= known.newest[Side::Host];
        let is_outdated = !is_newest_host_pod || v.is_some_and(|v| v.version < known.newest[Side::Virtual]);
        let h = Pod::decode(h.json.as_bytes()).ok()?;
        let v = v.and_then(|v| Pod::decode(v.json.as_bytes()).ok());
        known.newest[Side::Host] = known.newest[Side::Host].max(h.resource_version);
        known.host_pod = Some(h.id.clone());
        if v.is_some() || !is_compared_elsewhere {
            known.planned = digests;
            known.planned_under.clone_from(&policy);
        }
        if let Some(v) = v.as_ref().filter(|_| !is_outdated) {
            known.saw_virtual_pod(v);
        }
        backlog.saw_host_pod(id, &h);
        if v.is_none() && self.has_fallback && !is_compared_elsewhere {
            // There may be a difference, though none was seen.
            Side::BOTH.into_iter().for_each(|side| backlog.queue.add_last(&(id.clone(), side)));
            self.backlog_changed.notify_one();
        }
        let pair = backlog.known(id).pair(v?, h, false);
        if is_newest_host_pod {
            backlog.known(id).metadata_copy.observe(&pair, DELAY, now.instant);
        }
        drop(backlog);
        let Some(policy) = policy.filter(|_| !is_outdated) else {
            // A reconcile with newer pods normally follows.
            Side::BOTH.into_iter().for_each(|side| self.note(id, side, now.instant + DELAY));
            return None;
        };
        self.triage(id, pair, &policy, now.instant)
    }

    fn triage(&self, id: &Key, mut pair: Pair, policy: &Policy, now: Instant) -> Option<Pair> {
        let daemon_leads = self.daemon_leads(now);
        let mut known = self.known(id);
        known.history.pair_changed(&pair.virtual_pod, &pair.host_pod, pair.host_gone);
        if self.has_fallback && !daemon_leads {
            let refusals = refusals::take_new(&pair, policy.rules.as_ref(), &mut known.history);
            log::refused(&pair, &refusals);
        }
        pair.history.clone_from(&known.history);
        drop(known);
        let due = if daemon_leads || policy.is_beside_stock { now + DELAY } else { now };
        let mut is_due_in_step = false;
        for side in Side::BOTH {
            let lacks_claims = side == Side::Virtual && !claims::unresolved(&pair).is_empty();
            let is_in_sync = !lacks_claims && self.plan(&pair, side, policy, &self.known(id)).is_none();
            let awaited_until = self.known(id).metadata_copy.awaited_until(&pair, side, DELAY, now);
            if is_in_sync {
                self.known(id).failures[side] = 0;
                self.backlog.lock().queue.forget(&(id.clone(), side));
            } else if awaited_until.is_none() && side == Side::Virtual && pair.needs_first_or_final_status() {
                self.backlog.lock().queue.forget(&(id.clone(), side));
                is_due_in_step = true;
            } else if side == Side::Virtual && pair.awaits_kubelet() {
                self.note(id, side, now + KUBELETS_MOMENT);
            } else {
                self.note(id, side, awaited_until.unwrap_or(now).max(due));
            }
        }
        is_due_in_step.then_some(pair)
    }
}
