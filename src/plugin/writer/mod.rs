//! Decides which writes the plugin makes. It plans as the daemon does, but from what vcluster reads.
//!
//! ```text
//! vcluster reads a pair ─▶ plan ─┬─ a first or final status ─▶ in_step ──────────────────────┬─▶ send
//!                                └─ any other difference ─▶ backlog ─▶ catch_up: read both ──┘
//! ```

mod requests;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    backlog::{Backlog, Known},
    surroundings::{Policy, Surroundings},
};
use crate::{
    report::PodLog,
    sync::{
        Now,
        plan::{Pair, Storable, Update},
        pod::{Digest, PerSide, Pod, PodId, RawObject, Side},
        rate_limit::Rate,
        watch::Event,
    },
};

/// How long a difference is left to another writer, and how long vcluster has for a copy of metadata.
const DELAY: Duration = Duration::from_secs(2);

pub struct Writer {
    has_fallback: bool,
    pub surroundings: Mutex<Surroundings>,
    pub backlog: Mutex<Backlog>,
    storable: Mutex<PerSide<Storable>>,
    pub log: PodLog,
    /// The backlog has a new note.
    pub noted: Notify,
}

impl Writer {
    pub fn new(has_fallback: bool, surroundings: Surroundings, host_rate: Rate, rng: fastrand::Rng) -> Self {
        let (storable, log, noted) = Default::default();
        let backlog = Backlog::new(host_rate, rng).into();
        Self { has_fallback, surroundings: surroundings.into(), backlog, storable, log, noted }
    }

    /// The hooks slow vcluster down, so it may never read a host pod that finishes and goes at once.
    pub fn finished_pod_watched(&self, namespace: &str, event: &Event, now: Instant) {
        self.surroundings.lock().finished_pods_watched(namespace, event, now);
        if let Event::Listed(raw) | Event::Changed(raw) | Event::Replayed(raw) | Event::Deleted(raw) = event
            && let Ok(h) = raw.to_pod()
            && let Some(id) = h.belongs_to.as_ref().filter(|_| !h.controlled_by_another)
        {
            self.backlog.lock().saw_host_pod(id, &h, now);
        }
    }

    /// Call this after each change of the surroundings. A daemon that leads looks at all pods itself.
    pub fn follow_policy(&self, now: Now) {
        let (policy, daemon_leads) = self.situation(now);
        if let Some(policy) =
            policy.filter(|policy| policy.rules.is_some() && !daemon_leads && self.has_fallback)
        {
            self.backlog.lock().replan(&policy, now.instant);
            self.noted.notify_one();
        }
    }

    fn situation(&self, now: Now) -> (Option<Arc<Policy>>, bool) {
        let mut surroundings = self.surroundings.lock();
        (surroundings.policy(now), surroundings.daemon_leads(now.instant))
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
    pub fn pair_read(&self, id: &PodId, v: Option<&RawObject>, h: &RawObject, now: Now) -> Option<Pair> {
        let (policy, daemon_leads) = self.situation(now);
        let (mut backlog, now) = (self.backlog.lock(), now.instant);
        let known = backlog.known(id, now);
        // Versions would not do, since a restored server hands them out again.
        let digests = PerSide::of(Digest::of(v.map(|v| v.json)), Digest::of(h.json));
        if let Some((planned, under)) = &known.planned
            && policy.as_ref().is_some_and(|policy| Arc::ptr_eq(under, policy))
            && planned[Side::Host] == digests[Side::Host]
            && (v.is_none() || planned[Side::Virtual] == digests[Side::Virtual])
        {
            return None;
        }
        let (v, h) = (v.and_then(|v| v.to_pod().ok()), h.to_pod().ok()?);
        let versions = PerSide::of(v.as_ref().map_or(0, |v| v.resource_version), h.resource_version);
        let is_outdated = Side::BOTH.into_iter().any(|side| versions[side] < known.newest[side]);
        known.newest[Side::Host] = known.newest[Side::Host].max(h.resource_version);
        known.host_pod = Some(h.id.clone());
        if v.is_some() || !daemon_leads {
            known.planned = policy.clone().map(|policy| (digests, policy));
        }
        if let Some(v) = v.as_ref().filter(|_| !is_outdated) {
            backlog.saw_virtual_pod(v, now);
        }
        backlog.saw_host_pod(id, &h, now);
        self.noted.notify_one();
        match (v, policy) {
            (Some(v), Some(policy)) if !is_outdated => {
                return self.triage(&mut backlog, (v, h), &policy, daemon_leads, now);
            }
            // A reconcile with newer pods normally follows.
            (Some(_), _) => {
                Side::BOTH.into_iter().for_each(|side| backlog.note((id.clone(), side), now + DELAY))
            }
            // vcluster's round of all pods reads the two halves far apart.
            (None, _) if self.has_fallback && !daemon_leads => backlog.note_unsure(id, now),
            (None, _) => {}
        }
        None
    }

    fn triage(
        &self,
        backlog: &mut Backlog,
        (v, h): (Pod, Pod),
        policy: &Policy,
        daemon_leads: bool,
        now: Instant,
    ) -> Option<Pair> {
        let id = v.id.clone();
        let known = backlog.known(&id, now);
        let mut pair = known.pair(v, h, false);
        known.history.pair_changed(&pair);
        known.metadata_copy.observe(&pair, DELAY, now);
        if self.has_fallback && !daemon_leads {
            self.log.refused(
                &id,
                &pair.host_pod.id,
                &known.history.new_refusals(&pair, policy.rules.as_ref()),
            );
        }
        pair.history = known.history.clone();
        let due = if daemon_leads || policy.is_beside_stock { now + DELAY } else { now };
        let mut is_due_in_step = false;
        for side in Side::BOTH {
            let (turn, known) = ((id.clone(), side), backlog.known(&id, now));
            let lacks_claims = side == Side::Virtual && !pair.unresolved_claims().is_empty();
            if !lacks_claims && self.plan(&pair, side, policy, known).is_none() {
                backlog.in_sync(&turn);
            } else if let Some(until) = known.metadata_copy.awaited_until(&pair, side, DELAY, now) {
                backlog.note(turn, until.max(due));
            } else if side == Side::Virtual && pair.needs_first_or_final_status() {
                backlog.begin(turn);
                is_due_in_step = true;
            } else {
                backlog.note(turn, due);
            }
        }
        is_due_in_step.then_some(pair)
    }
}
