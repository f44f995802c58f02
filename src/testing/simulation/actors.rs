//! Tenants, host controllers and operators. They reach the servers directly.
//!
//! Each value that they write is `<virtual pod's UID>.<serial>`, so that a copy shows its origin and age.

use std::rc::Rc;

use super::{
    checker::{Verdict, virtual_uid},
    contest::{self, CONTESTED_GATE},
    faults::Target,
    model::{Condition, Pod, Status, Stored},
    vcluster::GRACE,
    workloads,
    world::{BUSY_UNTIL, Step, World},
};
use crate::sync::{Rules, Side};

pub const SLOTS: usize = 3;
pub const NAMES: [&str; SLOTS] = ["a", "b", "c"];

pub const GATE: &str = "gate";
/// The tenant's, and sometimes removed.
pub const EXTRA: &str = "extra";
pub const READY: &str = "Ready";
/// A gate that the tenant declares and the host sets.
pub const HOST_GATE: &str = "lb";
pub const HOST_ONLY: &str = "audit";
/// The host's, which the rules of every other daemon show to the tenant.
pub const SHARED: &str = "zone";
pub const RESERVED: &str = "reserved";

pub const STOCK: &str = "vcluster-stock";
const PLUGIN: &str = "pod-status-syncer";
/// From a control-plane pod's binding until vcluster runs in it.
const VCLUSTER_STARTS_IN: u64 = 3000;

#[derive(Debug)]
pub enum Act {
    Random,
    /// A host tool writes back the conditions of this version of a pod.
    WriteBack(Rc<Stored>),
    /// A move in the contest for this pod's conditions.
    Contest(usize),
    /// By the Job controller or the kubelet.
    Tend(Side, usize),
    /// The host removes the pod with this UID, which has succeeded.
    CleanUp(usize, String),
    /// The kubelet reports on the pod, if it runs.
    Report(usize),
    ExpectFinalStatus(usize, String),
    ExpectCopied {
        side: Side,
        slot: usize,
        type_: &'static str,
        serial: u64,
    },
    BeginRollout,
    BindStockReplica,
    StockReplicaLeads,
    RollBack,
}

#[derive(Default)]
pub struct Actors {
    pub serial: u64,
    pub plugin_answers: bool,
    pub stock_vcluster_syncs: bool,
    /// Until when the plugin may not know that the stock replica has gone.
    pub stock_noticed_until: u64,
    rolling_out: bool,
}

/// In the plugin's config.
pub fn configured_rules() -> Rules {
    Rules { reserved_conditions: vec![RESERVED.parse().unwrap()], ..Rules::default() }
}

/// A daemon can start with other rules than the last, as after an upgrade.
pub fn rules_of_daemon(shares: bool) -> Rules {
    Rules { host_conditions: Vec::from_iter(shares.then(|| SHARED.parse().unwrap())), ..configured_rules() }
}

pub fn is_control_plane(pod: &Pod) -> bool {
    pod.init_container.is_some()
}

pub fn describe(pod: &Pod) -> String {
    let conditions: Vec<_> =
        pod.status.conditions.iter().map(|c| format!("{}={}:{}", c.type_, c.status, c.reason)).collect();
    let deleted = pod.deleted_at.map_or(String::new(), |_| format!(" deleted({})", pod.grace));
    let bound = if pod.bound { "" } else { " unbound" };
    let started = if pod.status.start_time.is_some() { " started" } else { "" };
    let phase = pod.status.phase.as_deref().unwrap_or("-");
    format!(
        "{} {} v{}{deleted}{bound}{started} {phase} [{}]",
        pod.name,
        pod.uid,
        pod.version,
        conditions.join(" ")
    )
}

pub fn pending() -> Status {
    Status { phase: Some("Pending".to_owned()), ..Status::default() }
}

pub fn set_condition(status: &mut Status, type_: &str, is_true: bool, reason: String) {
    let truth = if is_true { "True" } else { "False" };
    let new = Condition { type_: type_.to_owned(), status: truth.to_owned(), reason, ..Condition::default() };
    match status.conditions.iter_mut().find(|condition| condition.type_ == type_) {
        Some(condition) => *condition = new,
        None => status.conditions.push(new),
    }
}

pub fn plan(world: &mut World) {
    world.actors.plugin_answers = true;
    world.create_control_plane_pod(super::plugin::OWN_POD, PLUGIN);
    contest::plan(world);
    // Half of the acts follow another closely, while its copy is still under way.
    let mut at = 1000;
    while at < BUSY_UNTIL {
        world.after(at, Step::Act(Act::Random));
        at += if world.rng.bool() { world.rng.u64(..20) } else { world.rng.u64(..2800) };
    }
}

impl World {
    pub fn is_up(&self, side: Side) -> bool {
        self.now >= self.down_until[side]
    }

    /// Tells the watches, vcluster, and whoever tends that pod.
    pub fn changed(&mut self, side: Side, name: &str) {
        for slot in 0..self.processes.len() {
            let watches: Vec<_> = self.processes[slot]
                .connections
                .keys()
                .filter(|watch| watch.side() == side)
                .copied()
                .collect();
            watches.into_iter().for_each(|watch| self.send_changes(slot, watch));
        }
        if side == Side::Host {
            self.inform_plugin();
        }
        if let Some(slot) = NAMES.iter().position(|known| *known == name) {
            self.inform_vcluster(side, slot);
            self.tend_soon(side, slot);
        }
    }

    /// Unless another pod has its name by now.
    pub fn delete_pod(&mut self, who: &str, side: Side, pod: &Pod, grace: i64) {
        let (second, server) = (self.second(), &mut self.servers[side]);
        let revision = server.revision;
        if server.pod(&pod.name).is_some_and(|current| current.uid == pod.uid) {
            server.delete_with_grace(&pod.name, second, grace).unwrap();
        }
        if server.revision != revision {
            self.acted(who, side, &pod.name);
        }
    }

    pub fn acted(&mut self, who: &str, side: Side, name: &str) {
        let pod = self.trace.as_ref().and_then(|_| self.servers[side].pod(name).map(describe));
        self.log(|| format!("{who}: {side} {}", pod.unwrap_or_else(|| format!("{name} is gone"))));
        self.changed(side, name);
    }

    pub fn act(&mut self, act: Act) -> Verdict {
        match act {
            Act::Random => self.act_randomly(),
            Act::WriteBack(read) => self.write_back(&read),
            Act::Contest(slot) => self.contest(slot),
            Act::Tend(side, slot) => return self.tend(side, slot),
            Act::ExpectFinalStatus(slot, uid) => return self.check_final_status_is_prompt(slot, &uid),
            Act::ExpectCopied { side, slot, type_, serial } => {
                return self.check_nothing_stays_behind(side, slot, type_, serial);
            }
            on_host if !self.is_up(Side::Host) => self.after(1000, Step::Act(on_host)),
            Act::Report(slot) => {
                let h = self.servers[Side::Host].pod(NAMES[slot]).filter(|h| !h.status.is_finished());
                if let Some(uid) = h.map(|h| virtual_uid(h).to_owned()) {
                    self.actors.serial += 1;
                    let report = |status: &mut Status| workloads::report(status, &uid, self.actors.serial);
                    self.servers[Side::Host].update_status(NAMES[slot], "host", report).unwrap();
                    self.acted("kubelet", Side::Host, NAMES[slot]);
                }
            }
            Act::CleanUp(slot, uid) => {
                let h = Pod { name: NAMES[slot].to_owned(), uid, ..Pod::default() };
                self.delete_pod("cleaner", Side::Host, &h, GRACE);
            }
            rollout => self.roll_out(rollout),
        }
        Ok(())
    }

    fn act_randomly(&mut self) {
        let (slot, side) = (self.rng.usize(..SLOTS), self.rng.choice(Side::BOTH).unwrap());
        let (name, second) = (NAMES[slot], self.second());
        self.actors.serial += 1;
        let serial = self.actors.serial;
        if self.servers[Side::Virtual].pod(name).is_none() && self.is_up(Side::Virtual) {
            let (uid, gates, status) = (format!("v{serial}"), &[GATE, HOST_GATE, CONTESTED_GATE], pending());
            let pod = Pod {
                name: name.to_owned(),
                uid,
                created: second,
                finalizer: true,
                // Such a pod names its node, or has a virtual scheduler.
                bound: self.rng.u8(..3) == 0,
                gates,
                status,
                ..Pod::default()
            };
            self.servers[Side::Virtual].store(pod, false);
            return self.acted("tenant", Side::Virtual, name);
        }
        let Some(pod) =
            self.servers[side].pod(name).filter(|pod| self.is_up(side) && !pod.status.is_finished())
        else {
            return;
        };
        let uid = pod.runs.as_ref().map_or(&pod.uid, |(_, uid)| uid).clone();
        let pod = pod.clone();
        // Just before a tenant's change, so that the list is often outdated.
        if side == Side::Virtual && self.rng.u8(..4) == 0 {
            self.read_list(slot);
        }
        let who = if side == Side::Virtual { "tenant" } else { "host" };
        let server = &mut self.servers[side];
        let type_ = match (side, self.rng.u8(..18)) {
            (_, 0) => {
                let grace = self.rng.choice([0, GRACE, GRACE]).unwrap();
                return self.delete_pod(who, side, &pod, grace);
            }
            (Side::Virtual, 1 | 2) => {
                server
                    .update_status(name, who, |status| status.conditions.retain(|c| c.type_ != EXTRA))
                    .unwrap();
                self.checker.removed(&uid, serial);
                return self.acted(who, side, name);
            }
            (Side::Host, 1..=3) if pod.deleted_at.is_none() => {
                let succeed = |status: &mut Status| {
                    workloads::report(status, &uid, serial);
                    status.phase = Some("Succeeded".to_owned());
                };
                server.update_status(name, who, succeed).unwrap();
                self.checker.succeeded.entry(uid).or_insert(self.now);
                self.acted(who, side, name);
                let stays = self.rng.choice([0, 0, 300, 3000, 8000]).unwrap();
                self.lasts_for(stays);
                return self.after(stays, Step::Act(Act::CleanUp(slot, pod.uid)));
            }
            // As a network plugin does, just before the kubelet reports.
            (Side::Host, 16) if pod.deleted_at.is_none() => {
                server.store(Pod { note: serial, ..pod }, false);
                self.checker.annotated_at.insert(uid, self.now);
                let delay = self.rng.u64(..1000);
                self.after(delay, Step::Act(Act::Report(slot)));
                return self.acted(who, side, name);
            }
            (Side::Host, 17) => SHARED,
            (Side::Virtual, 3) => READY,
            (_, 4) => RESERVED,
            (Side::Virtual, 5..=7) => EXTRA,
            (Side::Virtual, _) => GATE,
            (Side::Host, 5) => HOST_ONLY,
            (Side::Host, 6 | 7) => HOST_GATE,
            (Side::Host, _) => READY,
        };
        let reason = format!("{uid}.{serial}");
        let is_true = type_ != GATE || self.rng.u8(..3) > 0;
        let takes_ready_back = !is_true && self.rng.bool();
        let set = |status: &mut Status| {
            if (side, type_) == (Side::Host, READY) {
                return workloads::report(status, &uid, serial);
            }
            // As in-place updaters do.
            if takes_ready_back {
                set_condition(status, READY, false, reason.clone());
            }
            set_condition(status, type_, is_true, reason);
        };
        server.update_status(name, who, set).unwrap();
        self.acted(who, side, name);
        if side == Side::Host {
            self.checker.host_wrote_at.entry((uid, type_)).or_insert(self.now);
        }
        self.expect_copy(side.other(), slot, type_, serial);
    }

    /// `vcluster pause` deletes every host pod once vcluster has stopped.
    pub fn delete_host_pods(&mut self) {
        for name in NAMES {
            if let Some(h) = self.servers[Side::Host].pod(name).cloned() {
                self.delete_pod("pause", Side::Host, &h, GRACE);
            }
        }
    }

    /// Half of the virtual cluster's restores are `vcluster restore`, which also starts every pod anew.
    pub fn restored(&mut self, side: Side) {
        self.checker.note_restore(self.actors.serial);
        self.mark_pods_as_restored();
        let starts_anew = side == Side::Virtual && self.is_up(Side::Host) && self.rng.bool();
        for (slot, name) in NAMES.into_iter().enumerate() {
            if starts_anew {
                self.restart_pod(name);
            }
            self.tend_soon(side, slot);
        }
        match side {
            Side::Virtual => self.restart_vcluster(0, 500),
            Side::Host => self.freeze_cache(side, 500),
        }
        if side == Side::Host {
            self.rules_recorded(self.lease().and_then(|lease| lease.record.rules.read()));
            self.actors.stock_vcluster_syncs = false;
            self.after(1, Step::Act(Act::RollBack));
        }
        self.lasts_for(3000);
    }

    pub fn mark_pods_as_restored(&mut self) {
        for (side, name) in Side::BOTH.into_iter().flat_map(|side| NAMES.map(|name| (side, name))) {
            self.checker.restored.extend(self.servers[side].pod(name).map(|pod| virtual_uid(pod).to_owned()));
        }
    }

    fn restart_pod(&mut self, name: &str) {
        let second = self.second();
        if let Ok(ended) = self.servers[Side::Host]
            .update_status(name, "host", |status| status.phase = Some("Failed".to_owned()))
        {
            self.servers[Side::Host].delete(&ended.pod.name, second).unwrap();
            self.acted("restore", Side::Host, name);
        }
        if let Some(v) = self.servers[Side::Virtual].pod(name).filter(|v| v.deleted_at.is_none()) {
            let reset = Pod { bound: false, status: Status::default(), ..v.clone() };
            self.servers[Side::Virtual].store(reset, false);
            self.acted("restore", Side::Virtual, name);
        }
    }

    fn create_control_plane_pod(&mut self, name: &str, init_container: &'static str) {
        let (uid, bound) = (format!("{name}{}", self.now), init_container == PLUGIN);
        let pod = Pod {
            name: name.to_owned(),
            uid,
            bound,
            init_container: Some(init_container),
            has_fallback: self.plugin.has_fallback,
            status: pending(),
            ..Pod::default()
        };
        self.servers[Side::Host].store(pod, false);
        self.acted("rollout", Side::Host, name);
    }

    /// Someone takes the plugin out of vcluster's values, and later puts it back.
    fn roll_out(&mut self, act: Act) {
        self.log(|| format!("{act:?}"));
        let stock = self.servers[Side::Host].pod(STOCK).cloned();
        let (delay, next) = match (act, stock) {
            (Act::BeginRollout, None) if !self.actors.rolling_out => {
                self.actors.rolling_out = true;
                self.create_control_plane_pod(STOCK, "kubernetes");
                // Some are never scheduled, and must stop nothing.
                if self.rng.u8(..4) == 0 {
                    return;
                }
                (self.rng.u64(..2000), Act::BindStockReplica)
            }
            (Act::BindStockReplica, Some(stock)) => {
                self.servers[Side::Host].store(Pod { bound: true, ..stock }, false);
                self.checker.policy_changed_at = self.now;
                self.acted("rollout", Side::Host, STOCK);
                (VCLUSTER_STARTS_IN, Act::StockReplicaLeads)
            }
            (Act::StockReplicaLeads, Some(stock)) if stock.bound => {
                self.checker.counts.note("stock vclusters");
                self.actors.stock_vcluster_syncs = true;
                // With several replicas, one with the plugin may go on answering.
                if self.rng.bool() {
                    self.actors.plugin_answers = false;
                    self.cut(Target::All, Side::Virtual);
                }
                (self.rng.u64(1000..12_000), Act::RollBack)
            }
            (Act::RollBack, stock) => {
                (self.actors.stock_vcluster_syncs, self.actors.plugin_answers) = (false, true);
                self.checker.policy_changed_at = self.now;
                let plugin_is_back_at = self.checker.plugin_hindered_until.into_iter().max().unwrap();
                self.actors.stock_noticed_until = self.now.max(plugin_is_back_at) + 100;
                if stock.is_some() {
                    let second = self.second();
                    self.servers[Side::Host].delete(STOCK, second).unwrap();
                    self.acted("rollout", Side::Host, STOCK);
                }
                return;
            }
            _ => return,
        };
        self.lasts_for(delay + 1);
        self.after(delay, Step::Act(next));
    }
}
