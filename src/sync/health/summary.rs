//! The state of all pods, in counts and short lists.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const MAX_LISTED: usize = 10;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Summary {
    /// Virtual pods that have a host pod: ready + notReady + finished.
    pub pairs: i64,
    /// Pairs that are Ready on both sides.
    pub ready: i64,
    /// Unfinished pairs that are not.
    pub not_ready: i64,
    /// Of those, pairs that only the host's readiness gates have held for 5 minutes.
    pub held_by_host_gate: i64,
    /// Of those, pairs whose containers have been ready for 5 minutes, and that a tenant's readiness gate holds.
    pub held_by_tenant_gate: i64,
    /// Pairs that succeeded or failed.
    pub finished: i64,
    /// Pairs that need a write.
    pub drifted: i64,
    /// Pairs whose last sync failed.
    pub failing: i64,
    /// Virtual pods without a host pod.
    pub missing_on_host: i64,
    /// The first ten of them, as NAMESPACE/NAME.
    pub missing_pods: Vec<String>,
    /// Host pods without a virtual pod.
    pub orphaned_on_host: i64,
    /// The first ten of them, as NAMESPACE/NAME on the host.
    pub orphaned_pods: Vec<String>,
    /// Virtual pods that more than one host pod claims.
    pub duplicated_on_host: i64,
    /// Virtual pods that wait for the virtual cluster's scheduler, and so have no host pod yet.
    pub unscheduled: i64,
    /// The first ten of them, by name.
    pub unscheduled_pods: Vec<NotReadyPod>,
    /// Pods that are not synced because one half is too large or cannot be decoded.
    pub skipped: i64,
    /// The first ten of them, as NAMESPACE/NAME.
    pub skipped_pods: Vec<String>,
    /// vcluster's own pods, once its plugin has answered. At 0, a replica without the plugin would go unnoticed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub control_plane_pods: Option<i64>,
    /// The first ten pods that are not Ready, by name.
    pub not_ready_pods: Vec<NotReadyPod>,
    /// Whether notReadyPods was cut short.
    pub not_ready_truncated: bool,
    /// The first ten drifted pods, by name.
    pub drifted_pods: Vec<DriftedPod>,
    /// Whether driftedPods was cut short.
    pub drifted_truncated: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NotReadyPod {
    /// NAMESPACE/NAME in the virtual cluster.
    pub pod: String,
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct DriftedPod {
    /// NAMESPACE/NAME in the virtual cluster.
    pub pod: String,
    /// The status fields and conditions that differ, twenty at most.
    pub fields: Vec<String>,
}

fn add(count: &mut i64, pods: &mut Vec<String>, pod: &impl ToString) {
    *count += 1;
    if pods.len() < MAX_LISTED {
        pods.push(pod.to_string());
    }
}

fn merge<T>(entries: &mut Vec<T>, more: Vec<T>, pod: fn(&T) -> &String) {
    entries.extend(more);
    entries.sort_by(|a, b| pod(a).split_once('/').cmp(&pod(b).split_once('/')));
    entries.truncate(MAX_LISTED);
}

impl Summary {
    pub fn add_not_ready(&mut self, pod: &impl ToString, reason: impl FnOnce() -> String) {
        self.not_ready += 1;
        self.not_ready_truncated = self.not_ready_pods.len() == MAX_LISTED;
        if !self.not_ready_truncated {
            self.not_ready_pods.push(NotReadyPod { pod: pod.to_string(), reason: reason() });
        }
    }

    pub fn add_unscheduled(&mut self, pod: &impl ToString, reason: String) {
        self.unscheduled += 1;
        if self.unscheduled_pods.len() < MAX_LISTED {
            self.unscheduled_pods.push(NotReadyPod { pod: pod.to_string(), reason });
        }
    }

    pub fn add_skipped(&mut self, pod: &impl ToString) {
        add(&mut self.skipped, &mut self.skipped_pods, pod);
    }

    pub fn add_missing(&mut self, pod: &impl ToString) {
        add(&mut self.missing_on_host, &mut self.missing_pods, pod);
    }

    pub fn add_orphaned(&mut self, host_pod: &impl ToString) {
        add(&mut self.orphaned_on_host, &mut self.orphaned_pods, host_pod);
    }

    /// Adds the summary of other pods.
    pub fn merge(&mut self, other: Self) {
        self.pairs += other.pairs;
        self.ready += other.ready;
        self.not_ready += other.not_ready;
        self.held_by_host_gate += other.held_by_host_gate;
        self.held_by_tenant_gate += other.held_by_tenant_gate;
        self.finished += other.finished;
        self.drifted += other.drifted;
        self.failing += other.failing;
        self.missing_on_host += other.missing_on_host;
        self.orphaned_on_host += other.orphaned_on_host;
        self.duplicated_on_host += other.duplicated_on_host;
        self.unscheduled += other.unscheduled;
        self.skipped += other.skipped;
        merge(&mut self.missing_pods, other.missing_pods, |pod| pod);
        merge(&mut self.orphaned_pods, other.orphaned_pods, |pod| pod);
        merge(&mut self.skipped_pods, other.skipped_pods, |pod| pod);
        merge(&mut self.unscheduled_pods, other.unscheduled_pods, |entry| &entry.pod);
        merge(&mut self.not_ready_pods, other.not_ready_pods, |entry| &entry.pod);
        merge(&mut self.drifted_pods, other.drifted_pods, |entry| &entry.pod);
        self.not_ready_truncated = self.not_ready > MAX_LISTED as i64;
        self.drifted_truncated = self.drifted > MAX_LISTED as i64;
    }

    pub fn add_drifted(&mut self, pod: &impl ToString, fields: &[impl ToString]) {
        self.drifted += 1;
        self.drifted_truncated = self.drifted_pods.len() == MAX_LISTED;
        if !self.drifted_truncated {
            let fields = fields.iter().take(20).map(ToString::to_string).collect();
            self.drifted_pods.push(DriftedPod { pod: pod.to_string(), fields });
        }
    }

    /// Every count but `pairs`, under its metric label.
    pub fn states(&self) -> [(&'static str, i64); 12] {
        [
            ("ready", self.ready),
            ("not_ready", self.not_ready),
            ("held_by_host_gate", self.held_by_host_gate),
            ("held_by_tenant_gate", self.held_by_tenant_gate),
            ("finished", self.finished),
            ("drifted", self.drifted),
            ("failing", self.failing),
            ("missing_on_host", self.missing_on_host),
            ("orphaned_on_host", self.orphaned_on_host),
            ("duplicated_on_host", self.duplicated_on_host),
            ("unscheduled", self.unscheduled),
            ("skipped", self.skipped),
        ]
    }
}
