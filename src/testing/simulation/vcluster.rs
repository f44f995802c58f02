//! vcluster's pod syncer: its own caches, which lag, its rules for creating, binding, updating and deleting,
//! and the plugin's real hooks in between. It acts on the pods as the hooks' replies leave them.

use std::{rc::Rc, time::Duration};

use super::{
    actors::{GATE, HOST_GATE, NAMES, SLOTS, describe, pending},
    checker::{Verdict, require, virtual_uid},
    model::{Pod, Stored},
    plugin::HookResult,
    replies::decode_over,
    world::{Step, Time, World},
};
use crate::{
    plugin::object::ReplyForm,
    sync::{Pair, PerSide, Side},
};

pub const GRACE: i64 = 30;
/// The longest that a change normally takes to reach a cache.
pub const USUAL_LAG: Time = 400;
/// vcluster's backoff goes on doubling, which would only make the seeds longer.
const LONGEST_BACKOFF: Time = 5000;
pub const ROUND: Time = 60_000;

pub enum Event {
    /// A cache gets a pod as it was, unless it has relisted since.
    Inform {
        side: Side,
        lists: u64,
        slot: usize,
        pod: Option<Rc<Stored>>,
    },
    Relist(Side),
    Reconcile(usize),
    /// After so many failures in a row.
    Retry(usize, u32),
    /// vcluster reads both halves of every pod that it remembers.
    Round,
}

/// How a reconcile goes on once a hook has returned. Each has the pod's slot.
pub enum AfterHook {
    Sync(usize, Box<[Pod; 2]>),
    /// With the grace period, and whether the start time is the only reason.
    Delete(usize, Box<Pod>, i64, bool),
    /// With the host pod whose annotation is being copied.
    Update(usize, Box<[Pod; 2]>),
}

#[derive(Default)]
struct Cache {
    pods: [Option<Rc<Stored>>; SLOTS],
    lists: u64,
    listed_at: Time,
    last_delivery: Time,
    /// The cache gets no change before this time, and then relists.
    frozen_until: Time,
}

#[derive(Default)]
pub struct Vcluster {
    caches: PerSide<Cache>,
    /// The annotation of the last host pod of that name that vcluster reconciled. It stays until a deletion by vcluster
    /// itself succeeds, or a round finds both pods gone.
    old_host_pod: [Option<u64>; SLOTS],
    is_queued: [bool; SLOTS],
    /// A reconcile waits for a hook.
    is_busy: [bool; SLOTS],
    failures: [u32; SLOTS],
    /// vcluster's controllers start after its API does.
    starts_at: Time,
}

impl World {
    pub fn inform_vcluster(&mut self, side: Side, slot: usize) {
        let (cache, pod) = (&mut self.vcluster.caches[side], self.servers[side].get(NAMES[slot]).cloned());
        cache.last_delivery = cache.last_delivery.max(self.now + self.rng.u64(1..USUAL_LAG));
        let (delay, lists) = (cache.last_delivery - self.now, cache.lists);
        self.after(delay, Step::Vcluster(Event::Inform { side, lists, slot, pod }));
    }

    /// As an informer that backs off after an outage.
    pub fn freeze_cache(&mut self, side: Side, lasts: Time) {
        let cache = &mut self.vcluster.caches[side];
        cache.frozen_until = cache.frozen_until.max(self.now + lasts);
        self.hinder_plugin(None, lasts);
        self.lasts_for(lasts);
        self.after(lasts, Step::Vcluster(Event::Relist(side)));
    }

    /// vcluster starts anew after `away`, with a fresh plugin. Its controllers start after `delay`, with fresh caches.
    pub fn restart_vcluster(&mut self, away: Time, delay: Time) {
        let vcluster = &mut self.vcluster;
        (vcluster.old_host_pod, vcluster.starts_at) =
            ([None; SLOTS], vcluster.starts_at.max(self.now + delay));
        self.replace_plugin(away);
        for side in Side::BOTH {
            self.vcluster.caches[side].pods = Default::default();
            self.vcluster.caches[side].frozen_until = 0;
            self.freeze_cache(side, self.vcluster.starts_at - self.now);
        }
    }

    pub fn run_vcluster(&mut self, event: Event) -> Verdict {
        match event {
            Event::Inform { side, lists, slot, pod } => {
                let cache = &mut self.vcluster.caches[side];
                if lists == cache.lists && cache.frozen_until == 0 {
                    cache.pods[slot] = pod;
                    self.enqueue(slot);
                }
            }
            Event::Relist(side) if self.now < self.vcluster.caches[side].frozen_until => {}
            Event::Relist(side) if !self.is_up(side) => {
                self.freeze_cache(side, self.down_until[side] - self.now)
            }
            Event::Relist(side) => {
                self.log(|| format!("vcluster lists {side} pods"));
                self.list_into_cache(side);
                (0..SLOTS).for_each(|slot| self.enqueue(slot));
            }
            Event::Reconcile(slot) if self.vcluster.is_busy[slot] => {}
            Event::Reconcile(slot) => {
                (self.vcluster.is_queued[slot], self.vcluster.is_busy[slot]) = (false, true);
                self.reconcile(slot)?;
            }
            Event::Retry(slot, failures) if failures == self.vcluster.failures[slot] => self.enqueue(slot),
            Event::Retry(..) => {}
            Event::Round => {
                self.after(ROUND, Step::Vcluster(Event::Round));
                self.round()?;
            }
        }
        self.take_due_turns()
    }

    fn list_into_cache(&mut self, side: Side) {
        let cache = &mut self.vcluster.caches[side];
        (cache.lists, cache.listed_at, cache.frozen_until) = (cache.lists + 1, self.now, 0);
        for (slot, name) in NAMES.into_iter().enumerate() {
            let (cached, stored) = (&mut self.vcluster.caches[side].pods[slot], self.servers[side].get(name));
            if cached.as_ref().map(Rc::as_ptr) != stored.map(Rc::as_ptr) {
                *cached = stored.cloned();
                self.enqueue(slot);
            }
        }
    }

    fn enqueue(&mut self, slot: usize) {
        if !self.vcluster.is_queued[slot] {
            self.vcluster.is_queued[slot] = true;
            let delay = self.rng.u64(..30);
            self.after(delay, Step::Vcluster(Event::Reconcile(slot)));
        }
    }

    /// Ends a reconcile. One that did not get through is tried again.
    fn done(&mut self, slot: usize, got_through: bool) -> Verdict {
        let vcluster = &mut self.vcluster;
        let earlier = vcluster.failures[slot];
        (vcluster.is_busy[slot], vcluster.failures[slot]) =
            (false, if got_through { 0 } else { earlier + 1 });
        if std::mem::take(&mut vcluster.is_queued[slot]) {
            self.enqueue(slot);
        }
        if !got_through {
            let backoff = (100 << earlier.min(10)).min(LONGEST_BACKOFF);
            self.hinder_plugin(Some(slot), backoff);
            self.after(backoff, Step::Vcluster(Event::Retry(slot, earlier + 1)));
        }
        Ok(())
    }

    /// vcluster copies only what has changed since it first read the host pod.
    pub fn never_copies_annotation(&self, h: &Pod) -> bool {
        let slot = NAMES.iter().position(|name| *name == h.name).unwrap();
        self.vcluster.old_host_pod[slot].is_none_or(|first| first == h.note)
    }

    pub fn vcluster_lags_behind_host(&self) -> bool {
        self.vcluster.caches[Side::Host].frozen_until > 0
    }

    pub fn controllers_run(&self) -> bool {
        Side::BOTH.into_iter().all(|side| self.vcluster.caches[side].listed_at >= self.vcluster.starts_at)
    }

    /// Returns the pod as vcluster then holds it, and what the hook has to write before it returns.
    fn read(&mut self, side: Side, slot: usize) -> Option<(Pod, Option<Pair>)> {
        let (stored, hooks) = (self.vcluster.caches[side].pods[slot].as_ref()?, self.plugin.hooks.as_ref()?);
        let json = str::from_utf8(&stored.json).unwrap();
        if side == Side::Virtual {
            // A read that is told to wait is passed again, and the model skips that moment.
            let mut at = self.instant();
            while hooks.read_virtual(json, at) {
                at += Duration::from_millis(20);
            }
            return Some((decode_over(&stored.pod, None), None));
        }
        let outcome = hooks.read_host(json, ReplyForm::for_object(json, true), self.clock()).unwrap();
        Some((decode_over(&stored.pod, outcome.reply.as_deref()), outcome.in_step))
    }

    fn write_in_step(&mut self, pair: Pair, after: Option<AfterHook>) -> Verdict {
        self.checker.counts.note("writes inside a read");
        self.start_task(after, async |hooks, line| {
            hooks.writer.in_step(pair, line).await;
            Ok(None)
        })
    }

    fn round(&mut self) -> Verdict {
        let remembered: Vec<_> =
            (0..SLOTS).filter(|slot| self.vcluster.old_host_pod[*slot].is_some()).collect();
        for side in [Side::Host, Side::Virtual] {
            for &slot in &remembered {
                if let Some(h) = self.vcluster.caches[Side::Host].pods[slot].as_ref() {
                    if self.plugin.hooks.is_some() && !self.checker.plugin_knows.contains(virtual_uid(&h.pod))
                    {
                        self.checker.last_start = self.now;
                    }
                    self.checker
                        .note_read_at
                        .entry((virtual_uid(&h.pod).to_owned(), h.pod.note))
                        .or_insert(self.now);
                }
                if let Some((_, Some(pair))) = self.read(side, slot) {
                    self.write_in_step(pair, None)?;
                }
                if Side::BOTH.into_iter().all(|side| self.vcluster.caches[side].pods[slot].is_none()) {
                    self.vcluster.old_host_pod[slot] = None;
                }
            }
        }
        Ok(())
    }

    fn reconcile(&mut self, slot: usize) -> Verdict {
        if !self.controllers_run() || self.plugin.hooks.is_none() {
            return self.done(slot, !self.controllers_run());
        }
        let [v, h] = Side::BOTH.map(|side| self.read(side, slot));
        let (v, (h, in_step)) = (v.map(|(v, _)| v), h.unzip());
        if let Some(h) = h.as_ref().filter(|h| h.deleted_at.is_none()) {
            self.vcluster.old_host_pod[slot].get_or_insert(h.note);
        }
        match (v, h, in_step.flatten()) {
            (Some(v), Some(h), in_step) if h.runs.as_ref().is_some_and(|(_, uid)| *uid == v.uid) => {
                let stored = self.vcluster.caches[Side::Host].pods[slot].clone().unwrap();
                self.vcluster_read(slot, &v, &stored.pod);
                match in_step {
                    Some(pair) => self.write_in_step(pair, Some(AfterHook::Sync(slot, Box::new([v, h])))),
                    None => self.sync(slot, v, h),
                }
            }
            (_, Some(h), in_step) => {
                in_step.map_or(Ok(()), |pair| self.write_in_step(pair, None))?;
                self.delete_host_pod(slot, &h, GRACE)
            }
            (Some(v), None, _) => self.sync_to_host(slot, v),
            (None, None, _) => self.done(slot, true),
        }
    }

    pub fn hook_failed(&mut self, after: &AfterHook) {
        let (AfterHook::Sync(slot, _) | AfterHook::Delete(slot, ..) | AfterHook::Update(slot, _)) = after;
        self.done(*slot, false).unwrap();
    }

    pub fn hook_returned(&mut self, after: AfterHook, result: HookResult) -> Verdict {
        let Ok(reply) = result else {
            self.hook_failed(&after);
            return Ok(());
        };
        match after {
            AfterHook::Sync(slot, pods) => {
                let [v, h] = *pods;
                self.sync(slot, v, h)
            }
            AfterHook::Delete(slot, ..) | AfterHook::Update(slot, _) if !self.is_up(Side::Virtual) => {
                self.done(slot, false)
            }
            AfterHook::Delete(slot, v, grace, is_for_the_start_time) => {
                self.check_before_deletion(slot, &v, grace, is_for_the_start_time)?;
                // A tenant's deletion that comes first is no disruption.
                let alive = self.current(Side::Virtual, &v).filter(|v| v.deleted_at.is_none() && grace == 0);
                self.checker.deleted_without_host_pod.extend(alive.map(|v| v.uid));
                self.vcluster.old_host_pod[slot] = None;
                self.delete_pod("vcluster", Side::Virtual, &v, grace);
                self.done(slot, true)
            }
            AfterHook::Update(slot, pods) => {
                let (sent, h) = (decode_over(&pods[0], reply.as_deref()), &pods[1]);
                let Some(v) = self.current(Side::Virtual, &sent).filter(|v| v.version == sent.version) else {
                    return self.done(slot, false);
                };
                // The hook cannot tell this update from one of the status.
                require(sent.status == v.status, || {
                    format!("1: an update has a false status: {}", describe(&sent))
                })?;
                self.checker.counts.note("updates by vcluster");
                self.vcluster.old_host_pod[slot] = Some(h.note);
                self.servers[Side::Virtual].store(Pod { note: sent.note, ..v }, false);
                self.acted("vcluster", Side::Virtual, NAMES[slot]);
                self.done(slot, true)
            }
        }
    }

    fn sync(&mut self, slot: usize, v: Pod, h: Pod) -> Verdict {
        require(v.status == h.status, || {
            format!("19: vcluster would copy {} to {}", describe(&h), describe(&v))
        })?;
        match (v.deleted_at, h.deleted_at) {
            (None, Some(_)) => self.delete_virtual_pod(slot, v, GRACE, false),
            (Some(_), Some(_)) if v.grace != h.grace => self.delete_virtual_pod(slot, v, h.grace, false),
            (Some(_), None) => self.delete_host_pod(slot, &h, v.grace),
            (None, None) if !v.bound => {
                let current = self.current(Side::Virtual, &v).filter(|_| self.is_up(Side::Virtual));
                if let Some(v) = current.filter(|v| !v.bound && v.deleted_at.is_none()) {
                    self.servers[Side::Virtual].store(Pod { bound: true, ..v }, false);
                    self.acted("vcluster", Side::Virtual, NAMES[slot]);
                }
                self.done(slot, self.is_up(Side::Virtual))
            }
            (None, None)
                if self.vcluster.old_host_pod[slot].is_some_and(|old| old != h.note) && v.note != h.note =>
            {
                let v = Pod { note: h.note, ..v };
                let json = v.json();
                let after = Some(AfterHook::Update(slot, Box::new([v, h])));
                self.start_task(after, async move |hooks, line| {
                    hooks.update(Side::Virtual, &json, line).await
                })
            }
            _ => self.done(slot, true),
        }
    }

    fn sync_to_host(&mut self, slot: usize, v: Pod) -> Verdict {
        let is_for_the_start_time = self.vcluster.old_host_pod[slot].is_none() && v.deleted_at.is_none();
        if !is_for_the_start_time || v.status.start_time.is_some() {
            return self.delete_virtual_pod(slot, v, 0, is_for_the_start_time);
        }
        if !self.is_up(Side::Host) || self.servers[Side::Host].pod(&v.name).is_some() {
            return self.done(slot, false);
        }
        self.actors.serial += 1;
        let is_deleted = self.current(Side::Virtual, &v).is_none_or(|v| v.deleted_at.is_some());
        self.checker.host_pod_created(&v.uid, self.actors.serial, is_deleted);
        let h = Pod {
            name: v.name.clone(),
            uid: format!("h{}", self.actors.serial),
            created: self.second(),
            bound: true,
            gates: &[GATE, HOST_GATE],
            runs: Some((v.name.clone(), v.uid.clone())),
            status: pending(),
            note: v.note,
            ..Pod::default()
        };
        self.servers[Side::Host].store(h, false);
        self.acted("vcluster", Side::Host, &v.name);
        // vcluster waits for its cache to show the pod, and tries again if that takes too long.
        let shows_in_time = self.vcluster.caches[Side::Host].frozen_until == 0;
        if shows_in_time {
            self.list_into_cache(Side::Host);
            self.vcluster.old_host_pod[slot] = Some(v.note);
        }
        self.done(slot, shows_in_time)
    }

    /// `pod` as its server has it now.
    pub fn current(&self, side: Side, pod: &Pod) -> Option<Pod> {
        self.servers[side].pod(&pod.name).filter(|current| current.uid == pod.uid).cloned()
    }

    fn delete_host_pod(&mut self, slot: usize, h: &Pod, grace: i64) -> Verdict {
        if self.is_up(Side::Host) {
            self.vcluster.old_host_pod[slot] = None;
            self.delete_pod("vcluster", Side::Host, h, grace);
        }
        self.done(slot, self.is_up(Side::Host))
    }

    fn delete_virtual_pod(
        &mut self,
        slot: usize,
        v: Pod,
        grace: i64,
        is_for_the_start_time: bool,
    ) -> Verdict {
        let json = v.json();
        self.deletion_hook_called(slot, &v.uid);
        self.start_task(
            Some(AfterHook::Delete(slot, Box::new(v), grace, is_for_the_start_time)),
            async move |hooks, line| {
                hooks.delete(Side::Virtual, &json, line).await;
                Ok(None)
            },
        )
    }
}
