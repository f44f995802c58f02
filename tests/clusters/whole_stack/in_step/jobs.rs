//! A Job's outcome is that of its work, while no daemon writes and across a pause.

use super::{Stopped, a_daemon_writes};
use crate::{
    scene::*,
    whole_stack::{
        faults::{self, briefly, delete_gracefully, signal_daemons},
        ledger::{Ledger, ending},
        scenario::JOBS,
        stack::Stack,
    },
};

/// Starts a Job whose work ends when the ledger releases it.
async fn start_held(stack: &Stack, ledger: &Ledger, name: &str, spec: Value) -> Pair {
    ledger.hold(name);
    stack.virt.create(JOBS, ledger.job(name, 0, spec)).await;
    let pair = stack.running(name, 1).await.remove(0);
    eventually("the work to start", async || ledger.record(name).starts() == 1).await;
    pair
}

async fn job(stack: &Stack, name: &str) -> Option<Value> {
    briefly(stack.virt.try_get(&format!("{JOBS}/{name}"))).await.ok()
}

async fn ended(stack: &Stack, name: &str) -> Value {
    within(60 * SECOND, &format!("the Job {name} to end"), async || {
        job(stack, name).await.filter(|job| ending(job).is_some())
    })
    .await
}

fn assert_complete(job: &Value, ledger: &Ledger, starts: usize) {
    let record = ledger.record(text(&job["metadata"]["name"]));
    assert_eq!(ending(job), Some("Complete"), "{record:?}, {}", job["status"]);
    assert!(record.done_by().is_some() && record.starts() == starts, "{record:?}");
}

async fn succeeds(h: &PodRef) {
    h.until("the phase Succeeded", |pod| pod["status"]["phase"] == "Succeeded").await;
}

/// The daemons get the signal, the Job's pod succeeds, and the host removes it 3 s later.
pub async fn a_job_completes_once(stack: &Stack, name: &str, how: Signal) {
    a_daemon_writes(stack).await;
    let ledger = Ledger::new();
    let Pair { h, .. } = start_held(stack, &ledger, name, json!({"backoffLimit": 0})).await;
    let daemons = signal_daemons(stack, how).await;
    let _stopped = (how == Signal::STOP).then(|| Stopped(daemons));
    ledger.release(name);
    succeeds(&h).await;
    sleep(3 * SECOND).await;
    delete_gracefully(&h).await.unwrap();
    assert_complete(&ended(stack, name).await, &ledger, 1);
}

/// The deadline passes before the Lease of a stopped daemon runs out.
pub async fn a_job_meets_its_deadline(stack: &Stack) {
    a_daemon_writes(stack).await;
    let (ledger, name) = (Ledger::new(), "deadline");
    let spec = json!({"backoffLimit": 0, "activeDeadlineSeconds": 12});
    let Pair { h, .. } = start_held(stack, &ledger, name, spec).await;
    let _stopped = Stopped(signal_daemons(stack, Signal::STOP).await);
    ledger.release(name);
    succeeds(&h).await;
    assert_complete(&ended(stack, name).await, &ledger, 1);
}

/// The pods exit 0 on SIGTERM, with their work undone.
pub async fn paused_jobs_run_again(stack: &Stack) {
    a_daemon_writes(stack).await;
    let ledger = Ledger::new();
    let jobs = [
        ("paused-a", "TerminatingOrFailed"),
        ("paused-b", "TerminatingOrFailed"),
        ("paused-c", "Failed"),
        ("paused-d", "Failed"),
    ];
    for (name, policy) in jobs {
        start_held(stack, &ledger, name, json!({"backoffLimit": 1, "podReplacementPolicy": policy})).await;
    }
    ledger.during(faults::pause(stack)).await;
    assert_eq!(ledger.quitters(), jobs.len(), "pods that exited 0 on SIGTERM");
    faults::resume(stack).await;

    for (name, _) in jobs {
        within(180 * SECOND, &format!("the Job {name} to run again"), async || {
            let job = job(stack, name).await?;
            assert_eq!(ending(&job), None, "{name} has ended with its work undone");
            (ledger.record(name).starts() > 1).then_some(())
        })
        .await;
        ledger.release(name);
    }
    for (name, _) in jobs {
        assert_complete(&ended(stack, name).await, &ledger, 2);
    }
}
