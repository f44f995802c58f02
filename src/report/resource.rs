//! The PodStatusSync resource. Users store these objects: fields may be added, never changed.

use k8s_openapi::{
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, JSON},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use kube::{CustomResource, CustomResourceExt};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::sync::health::Summary;

/// How the daemon that reports here refreshes.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "pod-status-syncer.dev",
    version = "v1alpha1",
    kind = "PodStatusSync",
    shortname = "pss",
    namespaced,
    status = "SyncStatus",
    doc = "The health of pod status sync between one virtual cluster and its host.",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].status"}"#,
    printcolumn = r#"{"name":"Reason","type":"string","jsonPath":".status.conditions[?(@.type==\"Ready\")].reason"}"#,
    printcolumn = r#"{"name":"Pairs","type":"integer","jsonPath":".status.summary.pairs"}"#,
    printcolumn = r#"{"name":"Not-Ready","type":"integer","jsonPath":".status.summary.notReady"}"#,
    printcolumn = r#"{"name":"Drifted","type":"integer","jsonPath":".status.summary.drifted"}"#,
    printcolumn = r#"{"name":"Failing","type":"integer","jsonPath":".status.summary.failing"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"State","type":"string","jsonPath":".status.state"}"#,
    printcolumn = r#"{"name":"Heartbeat","type":"date","jsonPath":".status.heartbeatTime"}"#,
    printcolumn = r#"{"name":"Writer","type":"string","jsonPath":".status.writer"}"#,
    printcolumn = r#"{"name":"Message","type":"string","priority":1,
        "jsonPath":".status.conditions[?(@.type==\"Ready\")].message"}"#
)]
pub struct SyncSpec {
    /// Overrides --refresh-interval, such as 90s or 1m30s.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"))]
    pub interval: Option<String>,
}

/// Written by the daemon that leads.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SyncStatus {
    /// The generation that this status describes; -1 until a daemon has reported.
    pub observed_generation: Option<i64>,
    /// The last value of the annotation pod-status-syncer.dev/requestedAt that was acted on.
    pub last_handled_reconcile_at: Option<String>,
    /// Ready, Reconciling and Stalled, as kstatus defines them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The last refresh.
    pub summary: Option<Summary>,
    /// Whether pod status flows: syncing, fallback, not-adopted, lost, rolling-out, scaled-to-zero or frozen.
    pub state: Option<String>,
    /// Who wrote this: daemon/POD.
    pub writer: Option<String>,
    /// When the writer last confirmed it.
    pub heartbeat_time: Option<Time>,
    /// From this time on it is stale, and says nothing of the present.
    pub stale_time: Option<Time>,
}

pub fn definition() -> CustomResourceDefinition {
    let mut crd = PodStatusSync::crd();
    let schemas = crd.spec.versions.iter_mut().filter_map(|v| v.schema.as_mut()?.open_api_v3_schema.as_mut());
    for properties in schemas.filter_map(|schema| schema.properties.as_mut()) {
        // With no `observedGeneration` to compare, kstatus would call an object `Current` that no daemon serves.
        for (name, default) in [("spec", json!({})), ("status", json!({"observedGeneration": -1}))] {
            properties.entry(name.to_owned()).or_default().default = Some(JSON(default));
        }
    }
    crd
}
