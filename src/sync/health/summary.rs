//! The state of all pods, in counts and short lists.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::sync::PodId;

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

/// Puts `pod` into a list that keeps the first ten pods by name. `entry` makes its entry from its name.
fn list<T>(entries: &mut Vec<T>, name_of: fn(&T) -> &str, pod: &PodId, entry: impl FnOnce(String) -> T) {
    let name = (pod.namespace.as_str(), pod.name.as_str());
    let place = entries.partition_point(|other| name_of(other).split_once('/').unwrap_or_default() <= name);
    if place < MAX_LISTED {
        entries.insert(place, entry(pod.to_string()));
        entries.truncate(MAX_LISTED);
    }
}

impl Summary {
    pub fn add_not_ready(&mut self, pod: &PodId, reason: impl FnOnce() -> String) {
        self.not_ready += 1;
        self.not_ready_truncated = self.not_ready_pods.len() == MAX_LISTED;
        list(&mut self.not_ready_pods, |entry| &entry.pod, pod, |pod| NotReadyPod { pod, reason: reason() });
    }

    pub fn add_drifted(&mut self, pod: &PodId, fields: &[impl ToString]) {
        self.drifted += 1;
        self.drifted_truncated = self.drifted_pods.len() == MAX_LISTED;
        let fields = fields.iter().take(20).map(ToString::to_string).collect();
        list(&mut self.drifted_pods, |entry| &entry.pod, pod, |pod| DriftedPod { pod, fields });
    }

    pub fn add_unscheduled(&mut self, pod: &PodId, reason: String) {
        self.unscheduled += 1;
        list(&mut self.unscheduled_pods, |entry| &entry.pod, pod, |pod| NotReadyPod { pod, reason });
    }

    pub fn add_skipped(&mut self, pod: &PodId) {
        self.skipped += 1;
        list(&mut self.skipped_pods, String::as_str, pod, String::from);
    }

    pub fn add_missing(&mut self, pod: &PodId) {
        self.missing_on_host += 1;
        list(&mut self.missing_pods, String::as_str, pod, String::from);
    }

    pub fn add_orphaned(&mut self, host_pod: &PodId) {
        self.orphaned_on_host += 1;
        list(&mut self.orphaned_pods, String::as_str, host_pod, String::from);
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
