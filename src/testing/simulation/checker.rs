//! The invariants of docs/reference/rules.md, by their numbers there, checked against what the servers hold.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    actors::{EXTRA, GATE, HOST_GATE, HOST_ONLY, NAMES, READY, RESERVED, SLOTS, configured_rules, describe},
    contest,
    model::Pod,
    workloads::gates_are_met,
    world::{Time, World},
};
use crate::{
    controller::WatchId,
    sync::{
        engine::Write,
        plan::{Rules, stranded},
        pod::Side,
    },
};

pub type Verdict = Result<(), String>;

/// How often each thing happened that the checks are about.
#[derive(Debug, Default)]
pub struct Counts(pub BTreeMap<&'static str, u64>);

impl Counts {
    pub const KINDS: usize = 20;

    pub fn note(&mut self, what: &'static str) {
        *self.0.entry(what).or_default() += 1;
    }

    pub fn add(&mut self, other: &Self) {
        other.0.iter().for_each(|(what, count)| *self.0.entry(what).or_default() += count);
    }
}

#[derive(Default)]
pub struct Checker {
    pub counts: Counts,
    pub writes_sent: u64,
    /// The rules of the last daemon that took the Lease.
    pub rules_in_force: Option<Rules>,
    /// A fallback that leads through a restore of the host keeps the rules of the last daemon, which the Lease forgets.
    pub rules_before_restores: Vec<Rules>,
    pub expects_final_statuses: bool,
    /// Nothing is wrong but for the first pod.
    pub expects_promptness: bool,
    /// The serial of the newest value that was copied, by virtual pod and condition.
    copied: BTreeMap<(String, &'static str), u64>,
    /// When the tenant removed its extra condition.
    removals: BTreeSet<(String, u64)>,
    /// The virtual pods whose host pod succeeded by itself.
    pub succeeded: BTreeSet<String>,
    /// The pods of `succeeded` whose host pod vcluster has read as finished, through the plugin that runs now, and when.
    pub read_finished: BTreeMap<String, Time>,
    pub deleted_without_host_pod: BTreeSet<String>,
    /// The virtual pods for which vcluster, from a cache that lagged, made a host pod after their end or deletion.
    pub run_needlessly: BTreeSet<String>,
    /// The virtual pods whose host pod's records ceased to show who wrote the gate.
    pub lost_records: BTreeSet<String>,
    pub plugin_was_cut_off: bool,
    /// The serial at which each virtual pod got its latest host pod, which has none of the values from before.
    host_pod_since: BTreeMap<String, u64>,
    /// A restore may take back any value up to this serial.
    restored_at: u64,
}

impl Checker {
    pub fn removed(&mut self, uid: &str, serial: u64) {
        self.removals.insert((uid.to_owned(), serial));
    }

    pub fn succeeded(&mut self, uid: &str) {
        self.succeeded.insert(uid.to_owned());
    }

    pub fn host_pod_created(&mut self, uid: &str, serial: u64, is_deleted: bool) {
        if is_deleted || self.succeeded.contains(uid) {
            self.run_needlessly.insert(uid.to_owned());
        }
        self.host_pod_since.insert(uid.to_owned(), serial);
    }

    /// The serial up to which a restore, or a new host pod, may have taken values away.
    fn forgotten_until(&self, uid: &str) -> u64 {
        self.restored_at.max(self.host_pod_since.get(uid).copied().unwrap_or(0))
    }

    /// Whether a virtual pod may have got a host pod after its end, from a restore or from vcluster.
    fn may_have_run_again(&self, uid: &str) -> bool {
        self.has_restored() || self.run_needlessly.contains(uid)
    }

    pub fn has_restored(&self) -> bool {
        self.restored_at > 0
    }

    pub fn restored(&mut self, serial: u64) {
        self.counts.note("restores");
        self.restored_at = serial;
    }
}

pub fn require(holds: bool, broken: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(broken()) }
}

/// The conditions that are copied to a side, and those that belong to its own writers.
fn kinds(side: Side) -> [&'static [&'static str]; 2] {
    match side {
        Side::Virtual => [&[READY, HOST_GATE], &[GATE, EXTRA, RESERVED, HOST_ONLY]],
        Side::Host => [&[GATE, EXTRA], &[READY, HOST_GATE, RESERVED, HOST_ONLY]],
    }
}

fn value<'a>(pod: &'a Pod, type_: &str) -> Option<&'a str> {
    pod.status.find(type_).map(|condition| condition.reason.as_str())
}

fn origin(value: &str) -> Option<(&str, u64)> {
    value.split_once('.').and_then(|(uid, serial)| Some((uid, serial.parse().ok()?)))
}

pub fn virtual_uid(pod: &Pod) -> &str {
    pod.runs.as_ref().map_or(&pod.uid, |(_, uid)| uid)
}

fn is_ended_as_stranded(pod: &Pod) -> bool {
    value(pod, "DisruptionTarget") == Some(stranded::REASON)
}

impl World {
    pub fn check_one_leader(&mut self, slot: usize) -> Verdict {
        let leads = |other: &usize| {
            self.processes[*other].replica.as_ref().is_some_and(|replica| replica.leads(self.instant()))
        };
        let other = (0..self.processes.len()).filter(|other| *other != slot).find(leads);
        require(other.is_none() || !leads(&slot), || format!("7: r{slot} and {other:?} both lead"))
    }

    pub fn check_write_start(&mut self, slot: usize, write: &Write) -> Verdict {
        self.checker.writes_sent += 1;
        self.log(|| {
            format!("r{slot} sends {} {} v{}", write.side, write.key.name, write.target().resource_version)
        });
        let process = &self.processes[slot];
        require(Side::BOTH.into_iter().all(|side| process.has_listed[side]), || {
            format!("4: r{slot} writes before it has listed")
        })?;
        let leads = process.replica.as_ref().is_some_and(|replica| replica.leads(self.instant()));
        require(leads, || format!("7: r{slot} writes without leading"))?;
        if process.is_fallback {
            self.checker.counts.note("writes of a fallback");
            let rules = self.checker.rules_in_force.clone().unwrap_or_else(configured_rules);
            let is_in_force =
                |used: &Rules| *used == rules || self.checker.rules_before_restores.contains(used);
            require(process.rules.as_ref().is_some_and(is_in_force), || {
                format!("10: r{slot} writes by {:?} after {rules:?}", process.rules)
            })?;
        }
        let may_not_know = self.now < process.unaware_until;
        require(!self.actors.stock_vcluster_syncs || may_not_know, || {
            format!("7: r{slot} writes beside stock vcluster")
        })
    }

    /// A restore or a new host pod can take a gate from its owner's pod, and leave a copy whose records do not
    /// show that it is one.
    fn may_change_hands(&self, side: Side, target: &Pod, type_: &str) -> bool {
        let (checker, uid) = (&self.checker, virtual_uid(target));
        match (side, type_) {
            (Side::Virtual, GATE) => checker.has_restored() && checker.lost_records.contains(uid),
            (Side::Host, HOST_GATE) if target.status.find(type_).is_none() => {
                let Some(v) = self.servers[Side::Virtual].pod(&target.name) else { return false };
                let Some((_, serial)) = value(v, type_).and_then(origin) else { return false };
                serial <= checker.forgotten_until(uid) && v.records.have_lost_track_of(type_)
            }
            _ => false,
        }
    }

    pub fn check_write(&mut self, side: Side, before: &Pod, after: &Pod) -> Verdict {
        self.checker.counts.note("writes");
        let change = || format!("{side} {} became {}", describe(before), describe(after));
        require(before.version != after.version, || format!("3: a write changed nothing: {}", change()))?;
        let ([copied, own], uid) = (kinds(side), virtual_uid(after));
        let own = own.iter().filter(|type_| !self.may_change_hands(side, before, type_));
        let mut lost = own.filter(|type_| before.status.find(type_) != after.status.find(type_));
        require(lost.next().is_none(), || format!("1: a write touched what is not ours: {}", change()))?;
        let may_change_phase =
            side == Side::Virtual && (!before.status.is_finished() || after.status.is_finished());
        require(before.status.phase == after.status.phase || may_change_phase, || {
            format!("1: a phase was lost: {}", change())
        })?;

        if is_ended_as_stranded(after) && !is_ended_as_stranded(before) {
            self.checker.counts.note("stranded pods");
            let has_host = self.servers[Side::Host].pod(&after.name).is_some_and(|h| virtual_uid(h) == uid);
            let came_later = self.checker.may_have_run_again(uid);
            let is_stranded = before.deleted_at.is_some() && (!has_host || came_later);
            return require(is_stranded, || format!("4: a pod was ended that is not stranded: {}", change()));
        }
        match side {
            Side::Virtual => self.check_write_is_in_step(before, after)?,
            Side::Host => self.check_hosts_conditions(before, after)?,
        }
        if before.status.phase.is_none() && before.deleted_at.is_none() {
            let from_before = after.status.is_finished() && !self.checker.succeeded.contains(uid);
            require(!from_before, || format!("a restored pod got its former host pod's end: {}", change()))?;
        }
        for type_ in copied.iter().filter(|type_| value(before, type_) != value(after, type_)) {
            let checker = &mut self.checker;
            let forgotten = checker.forgotten_until(uid);
            let newest = checker.copied.entry((uid.to_owned(), type_)).or_default();
            let serial = match value(after, type_).and_then(origin) {
                Some((of, _)) if of != uid => {
                    return Err(format!("2: a write landed on a recreated pod: {}", change()));
                }
                Some((_, serial)) => serial,
                None => {
                    let mut later =
                        checker.removals.range((uid.to_owned(), *newest)..=(uid.to_owned(), u64::MAX));
                    later.next().filter(|_| *type_ == EXTRA).map_or(0, |(_, serial)| *serial)
                }
            };
            require(serial >= *newest || *newest <= forgotten, || {
                format!("8: an older value was put back: {}", change())
            })?;
            *newest = serial;
        }
        Ok(())
    }

    pub fn check_promptness(&mut self, side: Side, slot: usize, type_: &'static str, serial: u64) -> Verdict {
        let [Some(source), Some(target)] =
            [side.other(), side].map(|side| self.servers[side].pod(NAMES[slot]))
        else {
            return Ok(());
        };
        let is_due = value(source, type_).and_then(origin) == Some((virtual_uid(target), serial));
        let verdict = require(
            !is_due || self.checker.copied.get(&(virtual_uid(target).to_owned(), type_)) >= Some(&serial),
            || format!("5: one failing pod delays {}", describe(target)),
        );
        self.checker.counts.note("prompt copies");
        verdict
    }

    /// What a restore has put back.
    pub fn rules_on_lease(&self) -> Option<Rules> {
        self.lease()?.record.rules.or(None)
    }

    /// In the end a daemon leads if there is one, and every fallback that does not lead is cold.
    pub fn fallback_unrest(&self) -> Option<String> {
        let has_daemon = self.processes.iter().any(|process| !process.is_fallback);
        self.processes.iter().filter(|process| process.is_fallback).find_map(|process| {
            let leads = process.replica.as_ref().is_some_and(|replica| replica.leads(self.instant()));
            let is_warm = process.connections.keys().any(|watch| matches!(watch, WatchId::Pods(_)));
            (is_warm && (has_daemon || !leads)).then(|| format!("r{} stays warm", process.id.0))
        })
    }

    /// What is still to be done, by anyone.
    pub fn unrest(&self) -> Option<String> {
        (0..SLOTS).find_map(|slot| match Side::BOTH.map(|side| self.servers[side].pod(NAMES[slot])) {
            _ if Side::BOTH.into_iter().any(|side| self.has_workload_to_tend(side, slot)) => {
                Some(format!("the kubelet or the Job controller is not done with {}", NAMES[slot]))
            }
            [Some(v), Some(h)] if v.deleted_at.is_some() || !v.bound || virtual_uid(h) != v.uid => {
                Some(format!("vcluster is not done with {}", describe(v)))
            }
            [Some(v), Some(h)] => {
                // The host pod then keeps its value, unless a replica saw how it came about.
                let is_untraced = |type_| {
                    h.records.have_lost_track_of(type_) && v.status.find(type_) != h.status.find(type_)
                };
                // No kubelet looks at a finished pod's gates again, so its `Ready` may be held back for good.
                let holds_ready = (h.status.is_finished() && !gates_are_met(&h.status))
                    || [GATE, HOST_GATE].into_iter().any(is_untraced);
                let copied = Side::BOTH.into_iter().flat_map(|side| kinds(side)[0]);
                let mut copied = copied.filter(|type_| match **type_ {
                    READY => !holds_ready,
                    type_ => !is_untraced(type_),
                });
                let agree = (&v.status.phase, &v.status.start_time)
                    == (&h.status.phase, &h.status.start_time)
                    && copied.all(|type_| v.status.find(type_) == h.status.find(type_))
                    && contest::unsettled(v, h).is_none();
                // A host that is restored brings pods back whose end is final on the virtual side.
                let ran_again = self.checker.may_have_run_again(&v.uid);
                let is_another_run = ran_again && v.status.start_time != h.status.start_time;
                let keeps_its_end = v.status.is_finished() && (!h.status.is_finished() || is_another_run);
                (!agree && !keeps_its_end).then(|| format!("{} against {}", describe(v), describe(h)))
            }
            [Some(pod), None] | [None, Some(pod)] => Some(format!("{} hangs", describe(pod))),
            [None, None] => None,
        })
    }
}
