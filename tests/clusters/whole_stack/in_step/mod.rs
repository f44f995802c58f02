//! vcluster and the Job controller act on the status that we write. In each case here, a status that came
//! early or late, or a plugin that failed, would cost a tenant its pods or its work.

mod conditions;
mod host_outage;
mod jobs;
mod plugin;

use std::panic::AssertUnwindSafe;

use futures::FutureExt;
use rustix::process::{Pid, kill_process};

use super::stack::{DAEMON, Stack};
use crate::scene::*;

/// Cases share a stack, which is slow to install. One that fails does not keep the next from running.
#[derive(Default)]
struct Cases {
    failed: Vec<&'static str>,
}

impl Cases {
    async fn run(&mut self, name: &'static str, case: impl Future<Output = ()>) {
        println!("{name}:");
        if AssertUnwindSafe(case).catch_unwind().await.is_err() {
            self.failed.push(name);
        }
    }

    /// After a failure the stack stays, as tests/stack/run.sh then prints its logs.
    async fn finish(self, stack: Stack) {
        assert!(self.failed.is_empty(), "these cases failed: {:#?}", self.failed);
        stack.uninstall().await;
    }
}

/// Processes that were stopped. They go on when this is dropped, also after a case has failed.
struct Stopped(Vec<u32>);

impl Drop for Stopped {
    fn drop(&mut self) {
        for pid in &self.0 {
            // A stopped process may have been replaced meanwhile.
            kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), Signal::CONT).ok();
        }
    }
}

/// Waits until a living daemon leads. The Lease can still name one that an earlier case has killed.
pub async fn a_daemon_writes(stack: &Stack) {
    stack.scale_daemon(1).await;
    let before = stack.lease().await;
    within(180 * SECOND, "a daemon to renew the Lease", async || {
        let lease = stack.lease().await;
        (lease["renewTime"] != before["renewTime"] && text(&lease["holderIdentity"]).contains(DAEMON))
            .then_some(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn jobs_end_as_their_work_did() {
    use jobs::a_job_completes_once;
    let (stack, mut cases) = (Stack::with_syncer("jobs", "").await, Cases::default());
    cases.run("The daemons are stopped", a_job_completes_once(&stack, "stopped", Signal::STOP)).await;
    cases.run("The host pod stays, and the Job has a deadline", jobs::a_job_meets_its_deadline(&stack)).await;
    // The kubelet restarts a container at once the first time, and after 10 s the second.
    cases.run("The daemons restart at once", a_job_completes_once(&stack, "restart", Signal::KILL)).await;
    cases.run("The daemons stay down", a_job_completes_once(&stack, "down", Signal::KILL)).await;
    cases.run("A pause", jobs::paused_jobs_run_again(&stack)).await;
    cases.finish(stack).await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn tenants_conditions_take_effect_and_block_nothing() {
    let (stack, mut cases) = (Stack::with_syncer("conditions", "").await, Cases::default());
    cases.run("One write sets a gate and Ready to False", conditions::ready_stays_false(&stack)).await;
    cases.run("One write sets both to True", conditions::ready_stays_true(&stack)).await;
    cases.run("A condition of the year 10000", conditions::an_undecodable_pod_is_deleted(&stack)).await;
    cases.finish(stack).await;
}
