//! The invariants about the daemon and the plugin together: 5, 10, 20 and 21.

use super::{
    actors::{Act, GATE, NAMES, READY, describe},
    checker::{Verdict, Writer, origin, require, value, virtual_uid},
    model::{Pod, Status},
    plugin_watches::WATCH_LAG,
    vcluster::USUAL_LAG,
    workloads::{gates_are_met, is_true},
    world::{Step, Time, World},
};
use crate::sync::Side;

/// From vcluster's read on, the promise is 3 s.
const CROSSES_WITHIN: Time = USUAL_LAG + 3000;

/// The last write to one pod.
pub struct LastWrite {
    writer: Writer,
    at: Time,
    before: Status,
    version: u64,
    source_version: Option<u64>,
    /// It put back what the other writer had just replaced, though both writers had the same view.
    was_an_undo: bool,
}

impl World {
    /// Returns whether the plugin lacks the rules.
    pub fn check_plugins_write_start(&mut self) -> Result<bool, String> {
        self.checker.writes_sent += 1;
        let surroundings = self.plugin.hooks.as_ref().unwrap().writer.surroundings.lock();
        let (used, checker) = (surroundings.rules.as_ref(), &self.checker);
        let may_not_know = self.now <= checker.policy_changed_at + WATCH_LAG;
        require(used.is_none_or(|used| *used == checker.rules_in_force) || may_not_know, || {
            format!("10: the plugin writes by {used:?} after {:?}", checker.rules_in_force)
        })?;
        Ok(used.is_none())
    }

    /// One undo can be right, since the first write may have been under way while its source changed.
    pub fn check_no_fight(&mut self, writer: Writer, side: Side, before: &Pod, after: &Pod) -> Verdict {
        let source_version = self.servers[side.other()].pod(&after.name).map(|source| source.version);
        let key = (side, after.name.clone());
        let last = self.checker.last_writes.remove(&key);
        let last =
            last.filter(|last| last.version == before.version && last.source_version == source_version);
        let last = last.filter(|last| (last.writer == Writer::Plugin) != (writer == Writer::Plugin));
        // A write under an earlier policy is rightly undone.
        let last = last.filter(|last| last.at >= self.checker.policy_changed_at);
        let mut types =
            before.status.conditions.iter().chain(&after.status.conditions).map(|condition| &condition.type_);
        let was_an_undo = last.as_ref().is_some_and(|last| {
            let is_undone = |type_| {
                after.status.find(type_) == last.before.find(type_)
                    && after.status.find(type_) != before.status.find(type_)
            };
            types.any(|type_| is_undone(type_))
        });
        if last.is_some() {
            self.checker.counts.note("writes after the other writer's");
        }
        // A first status comes from vcluster's cache, which shows what a restore has undone until it relists.
        let is_from_before_restore =
            self.checker.restored.contains(virtual_uid(after)) && self.vcluster_lags_behind_host();
        let may_disagree = is_from_before_restore
            || self.now <= self.checker.policy_changed_at + 2 * WATCH_LAG
            || self.processes.iter().any(|daemon| self.now < daemon.unaware_until);
        let is_a_fight = was_an_undo && last.is_some_and(|last| last.was_an_undo) && !may_disagree;
        let last = LastWrite {
            writer,
            at: self.now,
            before: before.status.clone(),
            version: after.version,
            source_version,
            was_an_undo: was_an_undo && !may_disagree,
        };
        self.checker.last_writes.insert(key, last);
        require(!is_a_fight, || format!("20: the two writers undo each other on {side} {}", describe(after)))
    }

    /// A stock replica would write the virtual pod's conditions over the host pod's.
    pub fn check_beside_stock(&mut self, after: &Pod) -> Verdict {
        let h = self.servers[Side::Host].pod(&after.name).filter(|h| virtual_uid(h) == after.uid);
        let Some(h) = h.filter(|_| self.actors.stock_vcluster_syncs) else { return Ok(()) };
        let slot = NAMES.iter().position(|name| *name == after.name).unwrap();
        if self.checker.plugin_hindered_until[slot] + CROSSES_WITHIN >= self.now || after.status.is_finished()
        {
            return Ok(());
        }
        self.checker.counts.note("writes beside a stock replica");
        let is_old = |type_| {
            self.checker
                .host_wrote_at
                .get(&(after.uid.clone(), type_))
                .is_some_and(|at| at + CROSSES_WITHIN < self.now)
        };
        let is_missing =
            |type_| is_old(type_) && h.status.find(type_).is_some() && after.status.find(type_).is_none();
        require(!is_missing(super::actors::HOST_ONLY), || {
            format!("7: beside stock, {} lacks a host's condition", describe(after))
        })
    }

    pub fn expect_copy(&mut self, side: Side, slot: usize, type_: &'static str, serial: u64) {
        if type_ == GATE {
            self.checker.gate_set_at[slot] = self.now;
        }
        if [(Side::Host, GATE), (Side::Virtual, READY)].contains(&(side, type_)) {
            self.after(CROSSES_WITHIN, Step::Act(Act::ExpectCopied { side, slot, type_, serial }));
        }
    }

    /// A change must cross if either writer is unhindered, whatever befalls the other, and whatever befalls other pods.
    pub fn check_nothing_stays_behind(
        &mut self,
        side: Side,
        slot: usize,
        type_: &'static str,
        serial: u64,
    ) -> Verdict {
        let [Some(v), Some(h)] = Side::BOTH.map(|side| self.servers[side].pod(NAMES[slot])) else {
            return Ok(());
        };
        let (checker, changed_at) = (&mut self.checker, self.now - CROSSES_WITHIN);
        let (source, target) = if side == Side::Host { (v, h) } else { (h, v) };
        let is_ending = [v, h].iter().any(|pod| pod.deleted_at.is_some() || pod.status.is_finished());
        let is_current =
            virtual_uid(h) == v.uid && value(source, type_).and_then(origin) == Some((&v.uid, serial));
        let is_held = match side {
            Side::Virtual => {
                let is_open = is_true(&v.status, GATE) && checker.gate_set_at[slot] < changed_at;
                is_true(&h.status, READY) && !(is_open && gates_are_met(&h.status))
            }
            Side::Host => false,
        };
        let by_plugin = self.plugin.has_fallback && checker.plugin_hindered_until[slot] < changed_at;
        let by_daemon =
            checker.only_first_pod_fails && slot > 0 && !self.processes.is_empty() && changed_at > 2000;
        if is_ending
            || !is_current
            || is_held
            || !(by_plugin || by_daemon)
            || checker.may_have_run_again(&v.uid)
            // The change is older than the host pod, so its time began later.
            || serial <= checker.forgotten_until(&v.uid)
        {
            return Ok(());
        }
        checker.counts.note(if by_daemon { "prompt copies beside a failing pod" } else { "prompt copies" });
        require(checker.copied.get(&(v.uid.clone(), type_)) >= Some(&serial), || {
            format!("{}: {type_} stays behind on {side} {}", if by_daemon { 5 } else { 21 }, describe(target))
        })
    }
}
