//! The invariants that keep status in step with vcluster and the Job controller: 9, and 11 to 14.

use super::{
    actors::{Act, GATE, NAMES, READY, describe},
    checker::{Verdict, require, virtual_uid},
    model::Pod,
    workloads::{gates_are_met, is_true, job_waits_for_the_end},
    world::{Step, Time, World},
};
use crate::sync::pod::Side;

const FINAL_STATUS_WITHIN: Time = 3000;

fn has_succeeded(pod: &Pod) -> bool {
    pod.status.phase.as_deref() == Some("Succeeded")
}

impl World {
    /// vcluster has deleted a virtual pod for which its cache had no host pod.
    pub fn check_deletion_without_host_pod(&mut self, v: &Pod, is_for_the_start_time: bool) -> Verdict {
        self.checker.deleted_without_host_pod.insert(v.uid.clone());
        let h = self.servers[Side::Host].pod(&v.name).filter(|h| virtual_uid(h) == v.uid);
        // A restore can bring a host pod back.
        require(h.is_none() || !is_for_the_start_time || self.checker.has_restored(), || {
            format!("11: vcluster deleted {} for its start time, though its host pod exists", describe(v))
        })
    }

    /// Stock vcluster would have copied that status now.
    pub fn vcluster_read_final_status(&mut self, slot: usize, uid: &str) {
        if !self.checker.read_finished.contains_key(uid) {
            self.checker.read_finished.insert(uid.to_owned(), self.now);
            self.after(FINAL_STATUS_WITHIN, Step::Act(Act::ExpectFinalStatus(slot, uid.to_owned())));
        }
    }

    pub fn check_final_status_is_prompt(&mut self, slot: usize, uid: &str) -> Verdict {
        let is_due =
            self.checker.read_finished.get(uid).is_some_and(|at| at + FINAL_STATUS_WITHIN <= self.now);
        if !is_due || self.checker.plugin_was_cut_off {
            return Ok(());
        }
        self.check_final_status(slot, uid, "within 3 s")
    }

    pub fn check_final_status(&mut self, slot: usize, uid: &str, when: &str) -> Verdict {
        let Some(v) = self.servers[Side::Virtual].pod(NAMES[slot]).filter(|v| v.uid == uid) else {
            return Ok(());
        };
        if !self.checker.read_finished.contains_key(uid) || self.checker.has_restored() {
            return Ok(());
        }
        self.checker.counts.note("final statuses that vcluster read");
        // A pod that the tenant had deleted may have ended as stranded already.
        require(has_succeeded(v) || (v.deleted_at.is_some() && v.status.is_finished()), || {
            format!("12: {} did not get its final status {when}", describe(v))
        })
    }

    /// For a write that does not end a stranded pod.
    pub fn check_write_is_in_step(&mut self, before: &Pod, after: &Pod) -> Verdict {
        let (checker, change) =
            (&mut self.checker, || format!("{} became {}", describe(before), describe(after)));
        let was_cut_short = !checker.succeeded.contains(&after.uid) && !checker.has_restored();
        if was_cut_short && after.status.is_finished() && !before.status.is_finished() {
            checker.counts.note("ends of deleted host pods");
            let is_in_step =
                before.deleted_at.is_some() && !checker.deleted_without_host_pod.contains(&after.uid);
            require(is_in_step, || format!("13: a disruption was reported as an end: {}", change()))?;
        }
        // A restore can leave a gate that nobody has set, which holds nothing back.
        let lost_its_gate = checker.has_restored() && after.status.find(GATE).is_none();
        let became_ready = is_true(&after.status, READY) && !is_true(&before.status, READY);
        if became_ready && !after.status.is_finished() && !lost_its_gate {
            checker.counts.note("pods made Ready");
            require(gates_are_met(&after.status), || format!("14: Ready despite a gate: {}", change()))?;
        }
        Ok(())
    }

    /// The Job controller counts this pod, and never takes that back.
    pub fn check_count(&mut self, v: &Pod) -> Verdict {
        let checker = &mut self.checker;
        if !checker.expects_final_statuses || !checker.succeeded.contains(&v.uid) || !job_waits_for_the_end(v)
        {
            return Ok(());
        }
        checker.counts.note("last statuses");
        require(has_succeeded(v) || checker.run_needlessly.contains(&v.uid), || {
            format!("9: a last status was lost: {}", describe(v))
        })
    }
}
