//! The state of sync as values: the summary of all pods, the verdict on sync, and the Events for tenants.

pub mod explain;
pub mod gates;
pub mod story;
mod summary;
mod verdict;

use std::{sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;

pub use summary::{NotReadyPod, Summary};
pub use verdict::{Mode, Reason, Standing, State, Verdict};

use crate::sync::{ApiError, PodId, Side};

/// Something that the metrics, the tenants' Events, the PodStatusSync or the log's limits must learn of.
pub enum Report {
    /// With the time since the change was seen.
    Wrote(Side, Option<Duration>),
    WriteRejected(Side, ApiError),
    /// A request that failed with this error has now succeeded.
    Recovered(ApiError),
    StrandedPodEnded(Arc<PodId>),
    /// Once for each pod and condition type.
    ConditionsRefused(Arc<PodId>, Vec<String>),
    PodWatchInterrupted(Side),
    Standing(Standing),
    Refreshed(Box<RefreshResult>, Vec<(Arc<PodId>, TenantEvent)>),
}

/// Something about one pod that its tenant should know.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TenantEvent {
    SyncFailing(Side),
    ConditionsRefused(Vec<String>),
    ConditionsLimited,
    HostPodMissing,
    Stranded,
    /// With the unmet gates that the tenant may see.
    WaitingForHost(Vec<String>),
}

/// Identifies a reconcile request: a PodStatusSync in which any of these fields changes asks for a new refresh.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestId {
    pub uid: String,
    pub generation: i64,
    pub request: Option<String>,
}

/// What a PodStatusSync asks of the refresher.
#[derive(Clone, Debug, Default)]
pub struct ReconcileRequest {
    pub id: RequestId,
    pub relist: bool,
    pub interval: Option<Duration>,
}

/// The outcome of a refresh that began after the reconcile request that `id` identifies.
#[derive(Clone, Debug)]
pub struct RefreshResult {
    pub id: RequestId,
    pub summary: Summary,
    pub verdict: Verdict,
    pub mode: Mode,
    pub state: State,
    pub time: Timestamp,
    /// The time until the next refresh.
    pub interval: Duration,
}
