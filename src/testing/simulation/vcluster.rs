//! vcluster's pod syncer: its own caches, which lag, its rules for creating, binding and deleting,
//! and the plugin's real hooks in between.

use std::{cell::RefCell, rc::Rc};

use bytes::Bytes;
use futures::FutureExt;

use super::{
    actors::{GATE, HOST_GATE, NAMES, SLOTS, pending},
    checker::Verdict,
    model::{Pod, Stored},
    network::{error, refused, unreachable},
    world::{Step, Time, World},
};
use crate::{
    plugin::{
        hooks::Hooks,
        servers::{ServerError, Servers},
    },
    sync::{
        Verb,
        plan::Patch,
        pod::{PerSide, PodId, Side},
    },
};

pub const GRACE: i64 = 30;
/// The longest that a change normally takes to reach a cache.
const USUAL_LAG: Time = 400;
/// vcluster's backoff goes on doubling, which would only make the seeds longer.
const LONGEST_BACKOFF: Time = 5000;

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
    DeliverFinalStatuses,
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
    /// vcluster has read a host pod of that name, and not deleted the virtual pod since.
    had_host: [bool; SLOTS],
    is_queued: [bool; SLOTS],
    failures: [u32; SLOTS],
    /// vcluster's controllers start after its API does.
    starts_at: Time,
    hooks: Rc<Hooks>,
    plugin_down_until: Time,
    /// Until when the plugin's own requests fail.
    pub plugin_cut_off_until: PerSide<Time>,
}

/// The servers as the hooks reach them. A request takes no time.
struct Direct<'a> {
    world: RefCell<&'a mut World>,
    verdict: RefCell<Verdict>,
}

impl Direct<'_> {
    fn reach(&self, side: Side) -> Result<(), ServerError> {
        let mut world = self.world.borrow_mut();
        if world.is_up(side) && world.now >= world.vcluster.plugin_cut_off_until[side] {
            return Ok(());
        }
        world.checker.plugin_was_cut_off = true;
        Err(error(side, Verb::Get, unreachable()).into())
    }
}

impl Servers for Direct<'_> {
    async fn get_pod(&self, side: Side, pod: &PodId) -> Result<Option<Bytes>, ServerError> {
        self.reach(side)?;
        Ok(self.world.borrow().servers[side].get(&pod.name).map(|stored| stored.json.clone()))
    }

    async fn patch_virtual_status(&self, pod: &PodId, patch: Patch) -> Result<(), ServerError> {
        self.reach(Side::Virtual)?;
        let mut world = self.world.borrow_mut();
        world.checker.counts.note("final statuses from the plugin");
        match world.patch(None, Side::Virtual, &pod.name, &patch) {
            Ok(reply) => reply
                .map(drop)
                .map_err(|refusal| error(Side::Virtual, Verb::JsonPatch, refused(refusal)).into()),
            Err(broken) => {
                *self.verdict.borrow_mut() = Err(broken);
                Ok(())
            }
        }
    }

    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId> {
        vec![virtual_pod.clone()]
    }
}

/// Whether a reconcile got through. If not, it is tried again.
type Done = Result<bool, String>;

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
        self.lasts_for(lasts);
        self.after(lasts, Step::Vcluster(Event::Relist(side)));
    }

    /// vcluster's controllers start anew after `delay`, with fresh caches and a fresh plugin.
    pub fn restart_vcluster(&mut self, delay: Time) {
        let vcluster = &mut self.vcluster;
        (vcluster.had_host, vcluster.starts_at) = ([false; SLOTS], vcluster.starts_at.max(self.now + delay));
        self.replace_plugin(0);
        for side in Side::BOTH {
            self.vcluster.caches[side].pods = Default::default();
            self.vcluster.caches[side].frozen_until = 0;
            self.freeze_cache(side, self.vcluster.starts_at - self.now);
        }
    }

    pub fn replace_plugin(&mut self, takes: Time) {
        self.vcluster.hooks = Rc::new(Hooks::new(true));
        self.vcluster.plugin_down_until = self.now + takes;
        self.checker.read_finished.clear();
        self.lasts_for(takes);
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
            Event::Reconcile(slot) => {
                self.vcluster.is_queued[slot] = false;
                let earlier = self.vcluster.failures[slot];
                self.vcluster.failures[slot] = 0;
                if !self.reconcile(slot)? {
                    self.vcluster.failures[slot] = earlier + 1;
                    let backoff = (100 << earlier.min(10)).min(LONGEST_BACKOFF);
                    self.after(backoff, Step::Vcluster(Event::Retry(slot, earlier + 1)));
                }
            }
            Event::Retry(slot, failures) if failures == self.vcluster.failures[slot] => self.enqueue(slot),
            Event::Retry(..) => {}
            Event::DeliverFinalStatuses => {
                let (now, mut rng) = (self.instant(), self.rng.fork());
                self.through_plugin(async |hooks, servers| {
                    hooks.final_statuses.deliver_due(servers, now, &mut rng).await
                })?;
                self.await_final_statuses();
            }
        }
        Ok(())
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

    fn await_final_statuses(&mut self) {
        if let Some(due) = self.vcluster.hooks.final_statuses.next_due() {
            let delay = due.saturating_duration_since(self.instant()).as_millis() as Time;
            self.after(delay + 1, Step::Vcluster(Event::DeliverFinalStatuses));
        }
    }

    fn through_plugin<T>(&mut self, call: impl AsyncFnOnce(&Hooks, &Direct) -> T) -> Result<T, String> {
        let hooks = self.vcluster.hooks.clone();
        let servers = Direct { world: RefCell::new(self), verdict: RefCell::new(Ok(())) };
        let mut call = std::pin::pin!(call(&hooks, &servers));
        // A set of concurrent futures may yield although all of them are ready.
        let outcome = std::iter::repeat_with(|| call.as_mut().now_or_never()).flatten().next().unwrap();
        servers.verdict.replace(Ok(())).map(|()| outcome)
    }

    fn reconcile(&mut self, slot: usize) -> Done {
        let Vcluster { caches, starts_at, plugin_down_until, hooks, .. } = &self.vcluster;
        if Side::BOTH.into_iter().any(|side| caches[side].listed_at < *starts_at) {
            return Ok(true);
        }
        if self.now < *plugin_down_until {
            return Ok(false);
        }
        let [v, h] = Side::BOTH.map(|side| caches[side].pods[slot].clone());
        let due = hooks.final_statuses.next_due();
        for (side, pod) in [(Side::Virtual, &v), (Side::Host, &h)] {
            if let Some(pod) = pod {
                hooks.read(side, str::from_utf8(&pod.json).unwrap(), self.instant());
            }
        }
        if hooks.final_statuses.next_due() != due {
            self.await_final_statuses();
        }

        match (v, h) {
            (None, None) => {
                self.vcluster.had_host[slot] = false;
                Ok(true)
            }
            (Some(v), Some(h)) if h.pod.runs.as_ref().is_some_and(|(_, uid)| *uid == v.pod.uid) => {
                self.sync(slot, &v, &h.pod)
            }
            (_, Some(h)) => Ok(self.delete_host_pod(slot, &h.pod, GRACE)),
            (Some(v), None) => self.sync_to_host(slot, &v),
        }
    }

    fn sync(&mut self, slot: usize, stored: &Stored, h: &Pod) -> Done {
        let v = &stored.pod;
        self.vcluster.had_host[slot] |= h.deleted_at.is_none();
        if h.deleted_at.is_none() && h.status.is_finished() {
            self.vcluster_read_final_status(slot, &v.uid);
        }
        match (v.deleted_at, h.deleted_at) {
            (None, Some(_)) => self.delete_virtual_pod(slot, stored, GRACE),
            (Some(_), Some(_)) if v.grace != h.grace => self.delete_virtual_pod(slot, stored, h.grace),
            (Some(_), None) => Ok(self.delete_host_pod(slot, h, v.grace)),
            (None, None) if !v.bound => {
                if !self.is_up(Side::Virtual) {
                    return Ok(false);
                }
                if let Some(v) = self.current(Side::Virtual, v).filter(|v| !v.bound && v.deleted_at.is_none())
                {
                    self.servers[Side::Virtual].store(Pod { bound: true, ..v }, false);
                    self.acted("vcluster", Side::Virtual, NAMES[slot]);
                }
                Ok(true)
            }
            _ => Ok(true),
        }
    }

    fn sync_to_host(&mut self, slot: usize, stored: &Stored) -> Done {
        let v = &stored.pod;
        let is_for_the_start_time = !self.vcluster.had_host[slot] && v.deleted_at.is_none();
        if !is_for_the_start_time || v.status.start_time.is_some() {
            let was_alive = self.current(Side::Virtual, v).is_some_and(|v| v.deleted_at.is_none());
            let is_deleted = self.delete_virtual_pod(slot, stored, 0)?;
            if is_deleted && was_alive {
                self.check_deletion_without_host_pod(v, is_for_the_start_time)?;
            }
            return Ok(is_deleted);
        }
        if !self.is_up(Side::Host) || self.servers[Side::Host].pod(&v.name).is_some() {
            return Ok(false);
        }
        self.actors.serial += 1;
        let is_deleted = self.current(Side::Virtual, v).is_none_or(|v| v.deleted_at.is_some());
        self.checker.host_pod_created(&v.uid, self.actors.serial, is_deleted);
        let h = Pod {
            name: v.name.clone(),
            uid: format!("h{}", self.actors.serial),
            created: self.second(),
            bound: true,
            gates: &[GATE, HOST_GATE],
            runs: Some((v.name.clone(), v.uid.clone())),
            status: pending(),
            ..Pod::default()
        };
        self.servers[Side::Host].store(h, false);
        self.acted("vcluster", Side::Host, &v.name);
        // vcluster waits for its cache to show the pod, and tries again if that takes too long.
        let shows_in_time = self.vcluster.caches[Side::Host].frozen_until == 0;
        if shows_in_time {
            self.list_into_cache(Side::Host);
            self.vcluster.had_host[slot] = true;
        }
        Ok(shows_in_time)
    }

    /// `pod` as its server has it now.
    fn current(&self, side: Side, pod: &Pod) -> Option<Pod> {
        self.servers[side].pod(&pod.name).filter(|current| current.uid == pod.uid).cloned()
    }

    fn delete_host_pod(&mut self, slot: usize, h: &Pod, grace: i64) -> bool {
        if !self.is_up(Side::Host) {
            return false;
        }
        self.vcluster.had_host[slot] = false;
        self.delete_pod("vcluster", Side::Host, h, grace);
        true
    }

    fn delete_virtual_pod(&mut self, slot: usize, stored: &Stored, grace: i64) -> Done {
        let (json, now) = (str::from_utf8(&stored.json).unwrap(), self.instant());
        let verdict =
            self.through_plugin(async |hooks, servers| hooks.delete_virtual(json, servers, now).await)?;
        if let Err(hold) = verdict {
            self.log(|| format!("the plugin holds the deletion of {}: {hold:?}", stored.pod.name));
            self.checker.counts.note("held deletions");
            return Ok(false);
        }
        if !self.is_up(Side::Virtual) {
            return Ok(false);
        }
        self.check_final_status(slot, &stored.pod.uid, "before vcluster deleted it")?;
        self.vcluster.had_host[slot] = false;
        self.delete_pod("vcluster", Side::Virtual, &stored.pod, grace);
        Ok(true)
    }
}
