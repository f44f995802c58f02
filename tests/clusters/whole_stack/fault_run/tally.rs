//! What became of one side's pods and Jobs, and how ours must compare with stock's.

use std::time::Instant;

use super::side::{DEPLOYMENTS, REPLICAS, Side};
use crate::{
    scene::*,
    whole_stack::{ledger::ending, scenario::JOBS},
};

/// The lists name each case, so that a failure can be traced.
#[derive(Default)]
pub struct Tally {
    pods_run: usize,
    pods_disrupted: usize,
    /// Deleted, though neither by the tenant nor after a drain or a pause.
    pods_lost: Vec<String>,
    pods_waiting: Vec<String>,
    jobs: usize,
    jobs_done: usize,
    jobs_cleaned: usize,
    /// The work was done, and the Job failed or ran again.
    jobs_wasted: Vec<String>,
    /// The same, where the host pod went in a drain or while a vcluster could not see it.
    /// The count depends on how fast each vcluster came back, so it is shown and not compared.
    jobs_wasted_unseen: usize,
    quitters: usize,
    jobs_hollow: Vec<String>,
    jobs_open: Vec<String>,
    /// Open Jobs that wait for a terminating pod. On stock vcluster that pod may never end.
    jobs_blocked: usize,
    available: usize,
    stalls: Vec<String>,
}

impl Tally {
    pub async fn of(side: &Side, start: Instant) -> Self {
        let jobs = side.stack.virt.items(JOBS).await;
        let deployment = side.stack.virt.get(&format!("{DEPLOYMENTS}/gated")).await;
        let mut tally = Self {
            available: deployment["status"]["availableReplicas"].as_u64().unwrap_or(0) as usize,
            quitters: side.ledger.quitters(),
            stalls: side.stalls.borrow().clone(),
            ..Self::default()
        };
        tally.count_pods(side, start);
        for job in &jobs {
            tally.count_job(side, job);
        }
        tally
    }

    fn count_pods(&mut self, side: &Side, start: Instant) {
        for (name, pod) in side.pods.borrow().iter() {
            self.pods_run += usize::from(pod.running_since.is_some());
            match pod.deleted {
                Some(_) if pod.retired => {}
                Some(_) if side.disrupted.borrow().contains(name) => self.pods_disrupted += 1,
                Some(moment) => self.pods_lost.push(format!("{name} at {:.0?}", moment - start)),
                None if pod.running_since.is_none() => self.pods_waiting.push(name.clone()),
                None => {}
            }
        }
    }

    fn count_job(&mut self, side: &Side, job: &Value) {
        let name = text(&job["metadata"]["name"]);
        let (record, ending) = (side.ledger.record(name), ending(job));
        let case = format!("{name}: {}, {record:?}", ending.unwrap_or("open"));
        self.jobs += 1;
        if ending.is_none() {
            self.jobs_open.push(case.clone());
            self.jobs_blocked += usize::from(job["status"]["terminating"].as_u64() > Some(0));
        }
        let Some(pod) = record.done_by() else {
            if ending == Some("Complete") {
                self.jobs_hollow.push(case);
            }
            return;
        };
        let cleaned_blind = side.cleaned.borrow().get(pod).copied();
        self.jobs_done += 1;
        self.jobs_cleaned += usize::from(cleaned_blind == Some(false));
        if ending == Some("Failed") || record.ran_again() {
            if cleaned_blind == Some(true) || side.disrupted.borrow().contains(pod) {
                self.jobs_wasted_unseen += 1;
            } else {
                self.jobs_wasted.push(case);
            }
        }
    }

    /// But for the Jobs that stock vcluster leaves hanging.
    pub fn has_nearly_settled(&self) -> bool {
        self.available == REPLICAS
            && self.pods_waiting.is_empty()
            && self.jobs_open.len() == self.jobs_blocked
    }

    pub fn has_settled(&self) -> bool {
        self.has_nearly_settled() && self.jobs_open.is_empty()
    }

    fn rows(&self) -> [(&'static str, usize); 14] {
        [
            ("Pods that ran, Jobs' aside", self.pods_run),
            ("Pods deleted after a drain or a pause", self.pods_disrupted),
            ("Pods lost", self.pods_lost.len()),
            ("Pods that never ran", self.pods_waiting.len()),
            ("Jobs", self.jobs),
            ("Jobs whose work was done", self.jobs_done),
            ("  and whose host pod was cleaned up in vcluster's sight", self.jobs_cleaned),
            ("  that failed or ran again", self.jobs_wasted.len()),
            ("  the same, drained or out of sight (not compared)", self.jobs_wasted_unseen),
            ("Jobs' pods that exited 0 in a pause", self.quitters),
            ("Jobs that are Complete with their work undone", self.jobs_hollow.len()),
            ("Jobs that never ended", self.jobs_open.len()),
            ("Available replicas of the Deployment", self.available),
            ("Faults after which no pod started", self.stalls.len()),
        ]
    }
}

pub fn print_table(stock: &Tally, ours: &Tally) {
    println!("  {:<58}{:>6}{:>6}", "", "Stock", "Ours");
    for ((label, stock), (_, ours)) in stock.rows().into_iter().zip(ours.rows()) {
        println!("  {label:<58}{stock:>6}{ours:>6}");
    }
}

/// Each way in which ours is worse off, or in which the run proves nothing.
pub fn complaints(stock: &Tally, ours: &Tally) -> Vec<String> {
    let mut complaints = Vec::new();
    for (what, cases, allowed) in [
        ("lost pods", &ours.pods_lost, stock.pods_lost.len()),
        ("finished Jobs that failed or ran again", &ours.jobs_wasted, stock.jobs_wasted.len()),
        ("Complete Jobs with their work undone", &ours.jobs_hollow, stock.jobs_hollow.len()),
        ("pods that never ran", &ours.pods_waiting, 0),
        ("Jobs that never ended", &ours.jobs_open, 0),
        ("faults after which no pod started", &ours.stalls, 0),
        ("faults after which no pod started on stock vcluster", &stock.stalls, 0),
    ] {
        if cases.len() > allowed {
            complaints.push(format!("over {allowed} {what}: {cases:#?}"));
        }
    }
    if ours.available != REPLICAS {
        complaints.push(format!("{} of {REPLICAS} replicas are available", ours.available));
    }
    for (side, tally) in [("stock vcluster", stock), ("ours", ours)] {
        if tally.pods_run <= REPLICAS || tally.jobs_cleaned == 0 {
            complaints.push(format!("on {side}, no bare pod ran or no Job's pod was cleaned up"));
        }
    }
    complaints
}
