//! The invariants that keep status in step with vcluster and the Job controller: 9, 11 to 14, and 16.

use super::{
    actors::{Act, GATE, NAMES, READY, describe},
    checker::{Verdict, origin, require, virtual_uid},
    model::Pod,
    workloads::{gates_are_met, is_true, job_waits_for_the_end},
    world::{Step, Time, World},
};
use crate::sync::Side;

const FINAL_STATUS_WITHIN: Time = 3000;

fn has_succeeded(pod: &Pod) -> bool {
    pod.status.phase.as_deref() == Some("Succeeded")
}

impl World {
    /// vcluster has read both pods. Stock vcluster would copy a final status now.
    pub fn vcluster_read(&mut self, slot: usize, v: &Pod, h: &Pod) {
        let checker = &mut self.checker;
        if checker.plugin_knows.insert(v.uid.clone()) && v.status.start_time.is_some() {
            checker.last_start = self.now;
        }
        checker.note_in_cache.insert(v.uid.clone(), v.note);
        if h.note != v.note {
            checker.note_read_at.entry((v.uid.clone(), h.note)).or_insert(self.now);
        }
        if h.deleted_at.is_none()
            && h.status.is_finished()
            && v.bound
            && !checker.read_finished.contains_key(&v.uid)
        {
            checker.read_finished.insert(v.uid.clone(), self.now);
            self.after(FINAL_STATUS_WITHIN, Step::Act(Act::ExpectFinalStatus(slot, v.uid.clone())));
        }
    }

    pub fn check_final_status_is_prompt(&mut self, slot: usize, uid: &str) -> Verdict {
        match self.checker.read_finished.get(uid) {
            Some(&at)
                if at + FINAL_STATUS_WITHIN <= self.now && self.checker.plugin_hindered_until[slot] < at =>
            {
                self.check_final_status(slot, uid, "final statuses that vcluster read")
            }
            _ => Ok(()),
        }
    }

    pub fn deletion_hook_called(&mut self, slot: usize, uid: &str) {
        let checker = &mut self.checker;
        let knows_the_end = checker.read_finished.contains_key(uid) || checker.watched_finished.contains(uid);
        checker.final_status_due_since[slot] = knows_the_end.then_some(self.now);
        checker.deleted_at.insert(uid.to_owned(), self.now);
    }

    /// vcluster is about to delete `v`.
    pub fn check_before_deletion(
        &mut self,
        slot: usize,
        v: &Pod,
        grace: i64,
        is_for_the_start_time: bool,
    ) -> Verdict {
        // A deletion that is under way does not wait for a write that has failed before.
        let since = self.checker.final_status_due_since[slot].map(|called| match v.deleted_at {
            Some(_) => self.checker.read_finished.get(&v.uid).copied().unwrap_or(0),
            None => called,
        });
        if since.is_some_and(|since| self.checker.plugin_hindered_until[slot] < since) {
            let kind = if grace == 0 && !self.checker.read_finished.contains_key(&v.uid) {
                "final statuses that only the plugin's watch saw"
            } else {
                "final statuses before a deletion"
            };
            self.check_final_status(slot, &v.uid, kind)?;
        }
        let h = self.servers[Side::Host].pod(&v.name).filter(|h| virtual_uid(h) == v.uid);
        let was_alive = self.current(Side::Virtual, v).is_some_and(|v| v.deleted_at.is_none());
        require(
            h.is_none() || !is_for_the_start_time || !was_alive || self.checker.may_have_run_again(&v.uid),
            || format!("11: vcluster deleted {} for its start time, though its host pod exists", describe(v)),
        )
    }

    fn check_final_status(&mut self, slot: usize, uid: &str, kind: &'static str) -> Verdict {
        let v = self.servers[Side::Virtual].pod(NAMES[slot]);
        let Some(v) = v.filter(|v| v.uid == uid && !self.checker.may_have_run_again(uid)) else {
            return Ok(());
        };
        self.checker.counts.note(kind);
        // A pod that the tenant had deleted may have ended as stranded already.
        require(has_succeeded(v) || (v.deleted_at.is_some() && v.status.is_finished()), || {
            format!("12: {} lacks one of the {kind}", describe(v))
        })
    }

    /// For a write that does not end a stranded pod.
    pub fn check_write_is_in_step(&mut self, before: &Pod, after: &Pod) -> Verdict {
        let (checker, change) =
            (&mut self.checker, || format!("{} became {}", describe(before), describe(after)));
        let was_cut_short =
            !checker.succeeded.contains_key(&after.uid) && !checker.restored.contains(&after.uid);
        if was_cut_short && after.status.is_finished() && !before.status.is_finished() {
            checker.counts.note("ends of deleted host pods");
            let is_in_step = !checker.deleted_without_host_pod.contains(&after.uid);
            require(before.deleted_at.is_some() && (is_in_step || !has_succeeded(after)), || {
                format!("13: a disruption was reported as an end: {}", change())
            })?;
        }
        if before.status.start_time.is_none() && after.status.start_time.is_some() {
            checker.counts.note("first statuses");
            let is_ending = after.deleted_at.is_some() || after.status.is_finished();
            require(after.bound || is_ending, || format!("16: a status came before the node: {}", change()))?;
        }
        // A restore can leave a gate that nobody has set, which holds nothing back.
        let lost_its_gate = checker.restored.contains(&after.uid) && after.status.find(GATE).is_none();
        let became_ready = is_true(&after.status, READY) && !is_true(&before.status, READY);
        if became_ready && !after.status.is_finished() && !lost_its_gate {
            checker.counts.note("pods made Ready");
            // Without the rules, the host's value of a gate is not copied. The kubelet has read it.
            let is_met =
                gates_are_met(&after.status) || (checker.write_lacks_rules && is_true(&after.status, GATE));
            require(is_met, || format!("14: Ready despite a gate: {}", change()))?;
        }
        self.check_metadata_came_first(before, after)
    }

    fn check_metadata_came_first(&mut self, before: &Pod, after: &Pod) -> Verdict {
        let uid = &after.uid;
        let h = self.servers[Side::Host]
            .pod(&after.name)
            .filter(|h| virtual_uid(h) == uid && h.deleted_at.is_none());
        let h = h.filter(|h| h.note == after.note || !self.never_copies_annotation(h));
        let checker = &mut self.checker;
        let (Some(h), Some(&annotated_at)) = (h, checker.annotated_at.get(uid)) else { return Ok(()) };
        let serial = |pod: &Pod| Some(origin(&pod.status.find(READY)?.reason)?.1);
        if serial(after) <= Some(h.note) || serial(before) == serial(after) {
            return Ok(());
        }
        // A writer that starts anew cannot tell a pending copy from one that vcluster will never make.
        let is_unknown = checker.last_start >= annotated_at || checker.may_have_run_again(uid);
        // The plugin sees a copy only once vcluster's cache has it.
        let copied = checker.note_in_cache.get(uid).map_or(after.note, |note| after.note.min(*note));
        let read_at = checker.note_read_at.range((uid.clone(), copied + 1)..=(uid.clone(), u64::MAX)).next();
        let has_given_up =
            read_at.is_some_and(|(_, at)| self.now >= at + 2000) || self.now >= annotated_at + 30_000;
        let is_ending = after.deleted_at.is_some() || h.status.is_finished();
        if is_unknown || has_given_up || is_ending || !self.plugin.has_fallback {
            return Ok(());
        }
        checker.counts.note("statuses that followed an annotation");
        require(after.note == h.note, || {
            format!("16: a status came before the annotation: {}", describe(after))
        })
    }

    /// The Job controller counts this pod, and never takes that back. Its end is lost only if both writers lose it.
    pub fn check_count(&mut self, slot: usize, v: &Pod) -> Verdict {
        let is_beside_stock = self.stock_replica_may_run();
        let checker = &mut self.checker;
        let Some(&ended) = checker.succeeded.get(&v.uid).filter(|_| job_waits_for_the_end(v)) else {
            return Ok(());
        };
        let daemons_may_lack_it =
            self.processes.is_empty() || is_beside_stock || checker.daemons_hindered_until >= ended;
        let plugin_may_lack_it = checker.plugin_hindered_until[slot] >= ended;
        if (daemons_may_lack_it && plugin_may_lack_it) || checker.may_have_run_again(&v.uid) {
            return Ok(());
        }
        checker.counts.note("last statuses");
        require(has_succeeded(v), || format!("9: a last status was lost: {}", describe(v)))
    }
}
