//! The final statuses that vcluster has read on host pods, and that their virtual pods do not have yet.
//!
//! Stock vcluster copies a final status at once, and Jobs depend on that. A final status cannot go stale, so the plugin
//! may write it without the Lease. The plugin waits one second, in which the writer normally delivers the status.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::{StreamExt, stream};
use parking_lot::Mutex;

use super::servers::{ServerError, Servers};
use crate::{
    report::about_pod,
    sync::{
        health::explain,
        plan::{Storable, final_status},
        pod::{Packed, Pod, PodId, Side},
        retry,
    },
};

const WRITER_HEAD_START: Duration = Duration::from_secs(1);
/// Tens of thousands of ordinary pods, or 2,500 with the longest termination messages. Beyond that, a final
/// status is left to the writer.
const BUDGET_BYTES: usize = 32 << 20;
const DELIVERIES_AT_ONCE: usize = 8;
/// Each conflict means that someone else has just written the pod.
const ATTEMPTS: u32 = 3;

struct PendingStatus {
    host_pod: Packed,
    due: Instant,
    failures: u32,
}

#[derive(Default)]
struct PendingStatuses {
    /// By virtual pod.
    pending: BTreeMap<PodId, PendingStatus>,
    bytes: usize,
}

#[derive(Default)]
pub struct FinalStatuses(Mutex<PendingStatuses>);

impl FinalStatuses {
    pub(super) fn keep(&self, virtual_pod: &PodId, host_pod: &str, now: Instant) {
        let mut table = self.0.lock();
        if table.bytes > BUDGET_BYTES || table.pending.contains_key(virtual_pod) {
            return;
        }
        let Ok(host_pod) = Pod::decode(host_pod.as_bytes()) else { return };
        let host_pod = Packed::new(&final_status::essentials(host_pod));
        table.bytes += host_pod.bytes();
        let pending = PendingStatus { host_pod, due: now + WRITER_HEAD_START, failures: 0 };
        table.pending.insert(virtual_pod.clone(), pending);
    }

    pub(super) fn forget(&self, virtual_pod: &PodId) {
        let mut table = self.0.lock();
        if let Some(pending) = table.pending.remove(virtual_pod) {
            table.bytes -= pending.host_pod.bytes();
        }
    }

    #[cfg(test)]
    pub fn next_due(&self) -> Option<Instant> {
        self.0.lock().pending.values().map(|pending| pending.due).min()
    }

    pub async fn deliver_due(&self, servers: &impl Servers, now: Instant, rng: &mut Rng) {
        let mut due = Vec::new();
        for (id, pending) in self.0.lock().pending.iter_mut().filter(|(_, pending)| pending.due <= now) {
            due.push((id.clone(), pending.failures == 0));
            pending.due = now + retry::POD.delay(pending.failures, rng);
            pending.failures = pending.failures.saturating_add(1);
        }
        let deliver = |(pod, is_first_try): (PodId, bool)| async move {
            if let Err(error) = self.deliver(&pod, servers).await
                && is_first_try
            {
                let host_pod = self.host_pod(&pod).map(|host_pod| host_pod.id);
                about_pod!(warn, pod, host_pod.as_ref(), %error, "cannot write a final status; retrying");
            }
        };
        stream::iter(due).for_each_concurrent(DELIVERIES_AT_ONCE, deliver).await;
    }

    fn host_pod(&self, virtual_pod: &PodId) -> Option<Pod> {
        self.0.lock().pending.get(virtual_pod)?.host_pod.unpack()
    }

    /// Returns whether the pod had a pending final status. After an error, that status is still pending.
    pub(super) async fn deliver(&self, id: &PodId, servers: &impl Servers) -> Result<bool, ServerError> {
        let Some(host_pod) = self.host_pod(id) else { return Ok(false) };
        let mut attempts = 1;
        while let Err(error) = write(id, &host_pod, servers).await {
            if attempts == ATTEMPTS || !matches!(&error, ServerError::Api(error) if error.is_stale()) {
                return Err(error);
            }
            attempts += 1;
        }
        self.forget(id);
        Ok(true)
    }
}

async fn write(id: &PodId, host_pod: &Pod, servers: &impl Servers) -> Result<(), ServerError> {
    let stored = servers.get_pod(Side::Virtual, id).await?.and_then(|json| Pod::decode(&json).ok());
    let Some(v) = stored.filter(|v| v.id == *id) else { return Ok(()) };
    let Some(update) = final_status::plan(&v, host_pod.clone()) else { return Ok(()) };
    match servers.patch_virtual_status(id, update.patch(&v)).await {
        Err(ServerError::Api(error))
            if let Some(valid_part) =
                update.without(error.invalid_fields(), &v.status, &Storable::default()) =>
        {
            servers.patch_virtual_status(id, valid_part.patch(&v)).await?;
        }
        result => result?,
    }
    // No leader may be there to end the pod's story.
    let (phase, reason) = (host_pod.status.field::<&str>("phase"), explain::why_finished(host_pod));
    let message = "wrote a final status that no writer had written";
    about_pod!(info, id, Some(&host_pod.id), event = "finished", phase, reason, "{message}");
    Ok(())
}
