//! The state of sync as values: the summary, the verdict on it, and what is worth telling a tenant.

pub mod explain;
mod summary;
mod verdict;

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

pub use summary::{NotReadyPod, Summary};
pub use verdict::{Mode, Reason, State, Verdict};

use crate::sync::pod::Side;

/// Something about one pod that its tenant should know.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TenantEvent {
    SyncFailing(Side),
    ConditionsRefused(Vec<String>),
    ConditionsLimited,
    HostPodMissing,
    Stranded,
}

/// The part of a PodStatusSync that asks for work.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RequestId {
    pub uid: String,
    pub generation: i64,
    pub request: Option<String>,
}

/// What a PodStatusSync asks of the refresher.
#[derive(Clone, Debug, Default)]
pub struct ReconcileRequest {
    pub stamp: RequestId,
    pub relist: bool,
    pub interval: Option<Duration>,
}

/// The outcome of a refresh that began after the demand with this stamp.
#[derive(Clone, Debug)]
pub struct RefreshResult {
    pub stamp: RequestId,
    pub summary: Summary,
    pub verdict: Verdict,
    pub state: State,
    pub time: Timestamp,
    /// Until the next one.
    pub interval: Duration,
}
