//! What `status` says of a workload: its pods, grouped by cause. The JSON and YAML shapes here are a public interface.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::Serialize;

use super::pod::PodView;
use crate::cli::output::table;

const PODS_SHOWN: usize = 3;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadView {
    workload: String,
    pods: usize,
    ready: usize,
    pub in_sync: bool,
    /// Why the other pods are not Ready, the commonest cause first.
    causes: Vec<Cause>,
}

#[derive(Serialize)]
struct Cause {
    reason: String,
    pods: Vec<String>,
}

impl WorkloadView {
    pub fn of(workload: String, pods: Vec<PodView>) -> Self {
        let mut by_reason = BTreeMap::<_, Vec<_>>::new();
        for pod in &pods {
            if let Some(reason) = &pod.reason {
                by_reason.entry(reason.clone()).or_default().push(pod.pod.clone());
            }
        }
        let mut causes: Vec<_> = by_reason.into_iter().map(|(reason, pods)| Cause { reason, pods }).collect();
        causes.sort_by_key(|cause| Reverse(cause.pods.len()));
        let ready = pods.iter().filter(|pod| pod.reason.is_none()).count();
        Self { workload, pods: pods.len(), ready, in_sync: pods.iter().all(|pod| pod.in_sync), causes }
    }

    pub fn tables(&self) -> String {
        let in_sync = if self.in_sync { "yes" } else { "no" }.to_owned();
        let head = [self.workload.clone(), self.pods.to_string(), self.ready.to_string(), in_sync];
        let mut text = table(["WORKLOAD", "PODS", "READY", "IN-SYNC"], [head]);
        let row = |Cause { reason, pods }: &Cause| {
            let more = if pods.len() > PODS_SHOWN { ",..." } else { "" };
            [pods.len().to_string(), reason.clone(), pods[..pods.len().min(PODS_SHOWN)].join(",") + more]
        };
        if !self.causes.is_empty() {
            text += &format!("\n{}", table(["NOT-READY", "REASON", "PODS"], self.causes.iter().map(row)));
        }
        text
    }
}
