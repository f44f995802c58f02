//! The product's invariants, checked against what the servers hold. 6, 15 and 17 have tests of their own.
//!
//! 1. No write loses a concurrent change to anything that its writer owns.
//! 2. No write lands on a recreated pod of the same name.
//! 3. One change costs one write. At rest there are none. Correcting the receipt can cost one more.
//! 4. A daemon writes nothing until both caches are whole. A missing pod is reported, and never acted on unless it
//!    is stranded.
//! 5. One failing pod, or one failing direction, delays no other.
//! 6. Logs, events and metrics hold no pod specs or credentials. Tenant text in them is escaped.
//! 7. One daemon at a time: none starts a write without the Lease, a sole writer aside, or beside a stock vcluster
//!    that a watch has shown. Beside one, the plugin's writes cost the host pod no condition.
//! 8. No status goes back: no write restores a value older than one that was copied before, unless a server was
//!    restored or a host tool has put an even older one back.
//! 9. The final status of a host pod that finished by itself arrives, as long as one writer lives and the host
//!    keeps that history.
//! 10. The plugin writes by the rules that are in force, or by none.
//! 11. vcluster never deletes a virtual pod whose host pod exists because of a status that we wrote.
//! 12. Once vcluster has read a host pod that finished by itself, the virtual pod has that final status within 3 s
//!     and before vcluster deletes it, if its server takes the write. That needs no daemon.
//! 13. A host pod that is deleted while it runs, and is gone before vcluster has begun to delete the virtual pod,
//!     ends the virtual pod as a disruption, whatever its exit code.
//! 14. No write turns the virtual pod's `Ready` to True while one of its gates is not True, but for a gate whose
//!     value it does not show, or that nobody has set.
//! 15. vcluster can decode every reply of the plugin, and no hook refuses a deletion.
//! 16. A pod that is not ending gets its `startTime` after its node, and a status after any annotation that the
//!     host pod had first and that vcluster copies within 2 s.
//! 17. The plugin's child is replaced when it exits or hangs, with nobody acting.
//! 18. No tenant changes or removes a condition that a host controller has written, unless `--tenant-condition`
//!     names it.
//! 19. vcluster finds no status to copy.
//! 20. The daemon and the plugin never undo each other's writes.
//! 21. Nothing stays behind: with the fallback on, a change crosses within 3 s of vcluster's reading it, whatever
//!     befalls the daemon.
//! 22. Of a gate that the host owns, only the status goes up, unless `--host-condition` names it.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    actors::{EXTRA, GATE, HOST_GATE, HOST_ONLY, NAMES, READY, RESERVED, SHARED, SLOTS, describe},
    contest,
    model::Pod,
    two_writers::LastWrite,
    workloads::gates_are_met,
    world::{Time, World},
};
use crate::sync::{Rules, Side, engine::Write, pod::RECEIPT};

pub type Verdict = Result<(), String>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Writer {
    /// With its slot.
    Daemon(usize),
    Plugin,
}

/// How often each thing happened that the checks are about.
#[derive(Debug, Default)]
pub struct Counts(pub BTreeMap<&'static str, u64>);

impl Counts {
    pub const KINDS: usize = 27;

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
    pub rules_in_force: Rules,
    /// The write that is being checked was planned without the rules.
    pub write_lacks_rules: bool,
    /// When the tenant last set each pod's gate.
    pub gate_set_at: [Time; SLOTS],
    /// When the rules in force last changed, or a stock replica came or went.
    pub policy_changed_at: Time,
    /// Nothing is wrong but for the first pod.
    pub only_first_pod_fails: bool,
    /// Until when a fault may keep the plugin, or vcluster's reconciles, from each pod. Each exemption that rests on a
    /// fault ends with these.
    pub plugin_hindered_until: [Time; SLOTS],
    pub daemons_hindered_until: Time,
    /// When a daemon or the plugin last listed or first read pods, and so may have had no history of them.
    pub last_start: Time,
    plugin_started: Time,
    /// The virtual pods that vcluster has read through the plugin that runs now.
    pub plugin_knows: BTreeSet<String>,
    pub last_writes: BTreeMap<(Side, String), LastWrite>,
    /// The serial of the newest value that was copied, by virtual pod and condition.
    pub copied: BTreeMap<(String, &'static str), u64>,
    /// The same keys, where a host tool has since put an older value back.
    pub written_back: BTreeSet<(String, &'static str)>,
    /// When the tenant removed its extra condition.
    removals: BTreeSet<(String, u64)>,
    /// The virtual pods whose host pod succeeded by itself, and when.
    pub succeeded: BTreeMap<String, Time>,
    /// The pods of `succeeded` whose host pod vcluster has read as finished, through the plugin that runs now, and when.
    pub read_finished: BTreeMap<String, Time>,
    /// The same, by that plugin's own watch.
    pub watched_finished: BTreeSet<String>,
    /// When the deletion hook was called for a pod whose end the plugin knew.
    pub final_status_due_since: [Option<Time>; SLOTS],
    /// When that hook was last called for each virtual pod.
    pub deleted_at: BTreeMap<String, Time>,
    /// When each host pod got its latest annotation, and when vcluster first read each annotation that it has to copy.
    pub annotated_at: BTreeMap<String, Time>,
    pub note_read_at: BTreeMap<(String, u64), Time>,
    /// The annotation of each virtual pod, as vcluster last read it.
    pub note_in_cache: BTreeMap<String, u64>,
    /// When the host first wrote each type.
    pub host_wrote_at: BTreeMap<(String, &'static str), Time>,
    /// The virtual pods that existed while a stock replica could run, and so may have got all of the host's conditions.
    pub beside_stock: BTreeSet<String>,
    /// The virtual pods of which either half existed before or after a restore.
    pub restored: BTreeSet<String>,
    pub deleted_without_host_pod: BTreeSet<String>,
    /// The virtual pods for which vcluster, from a cache that lagged, made a host pod after their end or deletion.
    pub run_needlessly: BTreeSet<String>,
    /// The serial at which each virtual pod got its latest host pod, which has none of the values from before.
    host_pod_since: BTreeMap<String, u64>,
    run_twice: BTreeSet<String>,
    /// A restore may take back any value up to this serial.
    restored_at: u64,
}

impl Checker {
    pub fn removed(&mut self, uid: &str, serial: u64) {
        self.removals.insert((uid.to_owned(), serial));
    }

    pub fn plugin_forgot(&mut self, now: Time) {
        self.read_finished.clear();
        self.watched_finished.clear();
        self.plugin_knows.clear();
        (self.last_start, self.plugin_started) = (now, now);
    }

    pub fn host_pod_created(&mut self, uid: &str, serial: u64, is_deleted: bool) {
        if is_deleted || self.succeeded.contains_key(uid) {
            self.run_needlessly.insert(uid.to_owned());
        }
        if self.host_pod_since.insert(uid.to_owned(), serial).is_some() {
            self.run_twice.insert(uid.to_owned());
        }
    }

    fn host_pod_was_replaced(&self, uid: &str) -> bool {
        self.restored.contains(uid) || self.run_twice.contains(uid)
    }

    /// The serial up to which a restore, or a new host pod, may have taken values away.
    pub fn forgotten_until(&self, uid: &str) -> u64 {
        let restored_at = if self.restored.contains(uid) { self.restored_at } else { 0 };
        restored_at.max(self.host_pod_since.get(uid).copied().unwrap_or(0))
    }

    /// Whether a virtual pod may have got a host pod after its end, from a restore or from vcluster.
    pub fn may_have_run_again(&self, uid: &str) -> bool {
        self.restored.contains(uid) || self.run_needlessly.contains(uid)
    }

    pub fn note_restore(&mut self, serial: u64) {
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
        Side::Virtual => [&[READY], &[GATE, EXTRA, RESERVED, HOST_ONLY]],
        Side::Host => [&[GATE, EXTRA], &[READY, HOST_GATE, RESERVED, HOST_ONLY]],
    }
}

pub fn value<'a>(pod: &'a Pod, type_: &str) -> Option<&'a str> {
    pod.status.find(type_).map(|condition| condition.reason.as_str())
}

pub fn origin(value: &str) -> Option<(&str, u64)> {
    value.split_once('.').and_then(|(uid, serial)| Some((uid, serial.parse().ok()?)))
}

pub fn virtual_uid(pod: &Pod) -> &str {
    pod.runs.as_ref().map_or(&pod.uid, |(_, uid)| uid)
}

fn is_ended_as_stranded(pod: &Pod) -> bool {
    value(pod, READY) == Some("PodFailed")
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
        let may_not_know = self.now < process.unaware_until;
        require(!self.actors.stock_vcluster_syncs || may_not_know, || {
            format!("7: r{slot} writes beside stock vcluster")
        })
    }

    /// Beside a stock replica the virtual pod gets all of the host's conditions, unmarked, as it does on stock.
    fn may_be_copied_as_on_stock(&self, side: Side, target: &Pod, type_: &str) -> bool {
        let (checker, uid) = (&self.checker, virtual_uid(target));
        if !checker.beside_stock.contains(uid) {
            return false;
        }
        let other = self.servers[side.other()].pod(&target.name);
        match (side, type_) {
            (Side::Virtual, RESERVED | HOST_ONLY) => true,
            (Side::Virtual, _) => other.is_none() || checker.may_have_run_again(uid),
            // Such a copy goes down to a host pod that was restored or made anew, if no record shows that it is one.
            (Side::Host, _) => {
                let Some(v) = other.filter(|_| target.status.find(type_).is_none()) else { return false };
                let Some((_, serial)) = value(v, type_).and_then(origin) else { return false };
                serial <= checker.forgotten_until(uid) && v.records.have_lost_track_of(type_)
            }
        }
    }

    pub fn stock_replica_may_run(&self) -> bool {
        self.servers[Side::Host].pod(super::actors::STOCK).is_some_and(|stock| stock.bound)
            || self.now < self.actors.stock_noticed_until
    }

    pub fn check_write(&mut self, writer: Writer, side: Side, before: &Pod, after: &Pod) -> Verdict {
        self.checker.counts.note(if writer == Writer::Plugin {
            "writes of the plugin"
        } else {
            "writes of a daemon"
        });
        if self.stock_replica_may_run() {
            self.checker.beside_stock.insert(virtual_uid(after).to_owned());
        }
        self.check_no_fight(writer, side, before, after)?;
        if (writer, side) == (Writer::Plugin, Side::Virtual) {
            self.check_beside_stock(after)?;
        }
        let change = || format!("{side} {} became {}", describe(before), describe(after));
        require(before.version != after.version, || format!("3: a write changed nothing: {}", change()))?;
        let ([copied, own], uid) = (kinds(side), virtual_uid(after));
        let own = own.iter().filter(|type_| !self.may_be_copied_as_on_stock(side, before, type_));
        let mut lost = own.filter(|type_| before.status.find(type_) != after.status.find(type_));
        require(lost.next().is_none(), || format!("1: a write touched what is not ours: {}", change()))?;
        let progress = |pod: &Pod| (pod.status.is_finished(), pod.status.start_time.is_some());
        let may_change_phase = side == Side::Virtual
            && (progress(before) <= progress(after)
                || (!before.status.is_finished() && self.checker.host_pod_was_replaced(uid)));
        require(before.status.phase == after.status.phase || may_change_phase, || {
            format!("1: a phase was lost: {}", change())
        })?;

        if is_ended_as_stranded(after) && !is_ended_as_stranded(before) {
            self.checker.counts.note("stranded pods");
            let h = self.servers[Side::Host].pod(&after.name);
            let still_runs = h.is_some_and(|h| virtual_uid(h) == uid && !h.status.is_finished());
            // vcluster will delete a second host pod that it has yet to see, since the virtual pod is force-deleted.
            let came_later = self.checker.may_have_run_again(uid)
                || (self.checker.run_twice.contains(uid) && before.grace == 0);
            let is_stranded = before.deleted_at.is_some() && (!still_runs || came_later);
            return require(is_stranded, || format!("4: a pod was ended that is not stranded: {}", change()));
        }
        let has_hosts_reason = |pod| value(pod, HOST_GATE).is_some_and(|reason| !reason.is_empty());
        let is_private =
            side == Side::Host || !has_hosts_reason(after) || self.checker.beside_stock.contains(uid);
        require(is_private, || format!("22: the reason of a host's gate went up: {}", change()))?;
        match side {
            Side::Virtual => self.check_write_is_in_step(before, after)?,
            Side::Host => self.check_hosts_conditions(before, after)?,
        }
        if before.status.phase.is_none() && before.deleted_at.is_none() {
            let from_before = after.status.is_finished() && !self.checker.succeeded.contains_key(uid);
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
            // After a tool's outdated list, a write need only be newer than what that list has left.
            if serial < *newest
                && *newest > forgotten
                && checker.written_back.contains(&(uid.to_owned(), type_))
            {
                let held = value(before, type_).and_then(origin).map_or(0, |(_, held)| held);
                require(serial >= held || value(after, type_).is_none(), || {
                    format!("8: a list was taken further back: {}", change())
                })?;
                continue;
            }
            checker.written_back.remove(&(uid.to_owned(), type_));
            // A pod that a restore has brought back may yet get the end that it had before.
            let is_former_end =
                checker.restored.contains(uid) && after.status.is_finished() && serial <= forgotten;
            require(serial >= *newest || *newest <= forgotten || is_former_end, || {
                format!("8: an older value was put back: {}", change())
            })?;
            *newest = serial;
        }
        Ok(())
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
                // No kubelet looks at a finished pod's gates again, so its `Ready` may be held back for good.
                let holds_ready = h.status.is_finished() && !gates_are_met(&h.status);
                let copied = Side::BOTH.into_iter().flat_map(|side| kinds(side)[0]);
                let mut copied = copied.filter(|type_| **type_ != READY || !holds_ready);
                let is_shared = self.checker.rules_in_force.rule_for(SHARED).is_some();
                let has_lost_track = |type_| v.records.have_lost_track_of(type_);
                let agree = (&v.status.phase, &v.status.start_time)
                    == (&h.status.phase, &h.status.start_time)
                    && copied.all(|type_| v.status.find(type_) == h.status.find(type_))
                    && contest::shows_status_alone(v.status.find(HOST_GATE), h.status.find(HOST_GATE))
                    && v.status.find(RECEIPT).is_none()
                    && (v.status.find(SHARED) == h.status.find(SHARED).filter(|_| is_shared)
                        || has_lost_track(SHARED))
                    && (v.status.find(HOST_ONLY).is_none() || has_lost_track(HOST_ONLY))
                    && contest::unsettled(v, h, self.checker.beside_stock.contains(&v.uid)).is_none();
                // A host that is restored brings pods back whose end is final on the virtual side.
                let ran_again = self.checker.may_have_run_again(&v.uid);
                let is_another_run = ran_again && v.status.start_time != h.status.start_time;
                let keeps_its_end = v.status.is_finished() && (!h.status.is_finished() || is_another_run);
                (!agree && !keeps_its_end).then(|| format!("{} against {}", describe(v), describe(h)))
            }
            // vcluster shows the plugin a stranded pod only once, and leaves such a pod hanging itself.
            [Some(v), None]
                if self.processes.is_empty()
                    && self
                        .checker
                        .deleted_at
                        .get(&v.uid)
                        .is_some_and(|at| *at <= self.checker.plugin_started && v.deleted_at.is_some()) =>
            {
                None
            }
            [Some(pod), None] | [None, Some(pod)] => Some(format!("{} hangs", describe(pod))),
            [None, None] => None,
        })
    }
}
