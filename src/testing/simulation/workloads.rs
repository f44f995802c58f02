//! The kubelet and the Job controller. Each looks at a pod soon after it has changed, and takes one step.

use k8s_openapi::jiff::Timestamp;

use super::{
    actors::{Act, GATE, HOST_GATE, NAMES, READY, set_condition},
    checker::Verdict,
    model::{Condition, Pod, Status},
    world::{Step, World},
};
use crate::sync::Side;

/// Half of the Jobs have `podReplacementPolicy: Failed`. The others count a terminating pod as failed.
pub fn job_waits_for_the_end(v: &Pod) -> bool {
    v.uid.ends_with(['0', '2', '4', '6', '8'])
}

fn job_can_count(v: &Pod) -> bool {
    v.finalizer && (v.status.is_finished() || (v.deleted_at.is_some() && !job_waits_for_the_end(v)))
}

pub fn is_true(status: &Status, type_: &str) -> bool {
    status.find(type_).is_some_and(|condition| condition.status == "True")
}

pub fn gates_are_met(status: &Status) -> bool {
    [GATE, HOST_GATE].into_iter().all(|gate| is_true(status, gate))
}

fn shows_its_gates(status: &Status) -> bool {
    status.find(READY).is_some_and(|ready: &Condition| (ready.status == "True") == gates_are_met(status))
}

fn kubelet_has_work(h: &Pod) -> bool {
    h.deleted_at.is_some() || (!h.status.is_finished() && !shows_its_gates(&h.status))
}

/// The kubelet's report on a pod that runs. The serial gives each host pod a start time of its own.
pub fn report(status: &mut Status, uid: &str, serial: u64) {
    status.phase = Some("Running".to_owned());
    status.start_time.get_or_insert_with(|| Timestamp::from_second(serial as i64).unwrap().to_string());
    set_condition(status, READY, gates_are_met(status), format!("{uid}.{serial}"));
}

impl World {
    pub fn has_workload_to_tend(&self, side: Side, slot: usize) -> bool {
        self.servers[side].pod(NAMES[slot]).is_some_and(|pod| match side {
            Side::Virtual => job_can_count(pod),
            Side::Host => kubelet_has_work(pod),
        })
    }

    pub fn tend_soon(&mut self, side: Side, slot: usize) {
        if self.has_workload_to_tend(side, slot) {
            let delay = self.rng.u64(1..if side == Side::Host { 1000 } else { 100 });
            self.after(delay, Step::Act(Act::Tend(side, slot)));
        }
    }

    pub fn tend(&mut self, side: Side, slot: usize) -> Verdict {
        if !self.has_workload_to_tend(side, slot) {
            return Ok(());
        }
        if !self.is_up(side) {
            self.after(self.down_until[side] - self.now, Step::Act(Act::Tend(side, slot)));
            return Ok(());
        }
        let pod = self.servers[side].pod(NAMES[slot]).unwrap().clone();
        if side == Side::Host {
            self.run_kubelet(&pod);
            return Ok(());
        }
        self.check_count(slot, &pod)?;
        self.servers[side].remove_finalizer(&pod.name);
        self.acted("the Job", side, &pod.name);
        Ok(())
    }

    fn run_kubelet(&mut self, h: &Pod) {
        if h.deleted_at.is_some() && h.status.is_finished() {
            return self.delete_pod("kubelet", Side::Host, h, 0);
        }
        self.actors.serial += 1;
        let (uid, serial) = (&h.runs.as_ref().unwrap().1, self.actors.serial);
        // Many programs exit with 0 on SIGTERM.
        let end = self.rng.choice(["Succeeded", "Succeeded", "Failed"]).unwrap();
        let step = |status: &mut Status| {
            if h.deleted_at.is_some() {
                status.phase = Some(end.to_owned());
                return;
            }
            if status.find(HOST_GATE).is_none() {
                set_condition(status, HOST_GATE, true, format!("{uid}.{serial}"));
            }
            report(status, uid, serial);
        };
        self.servers[Side::Host].update_status(&h.name, "host", step).unwrap();
        self.acted("kubelet", Side::Host, &h.name);
    }
}
