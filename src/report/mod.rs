//! What operators and tenants are told. All of this only observes: nothing here changes what is written to a pod.
//!
//! ```text
//!           ┌─▶ log, metrics
//! Report ───┼─▶ Events on virtual pods
//!           └─▶ PodStatusSync (publisher) ─▶ ReconcileRequest
//! ```

pub mod admin;
mod conditions;
mod events;
mod flapping;
mod log;
pub mod logging;
mod metrics;
mod pod_log;
mod publisher;
mod repeats;
mod reporter;
pub mod resource;
pub mod serve;
mod story_log;

pub use admin::HEARTBEAT;
pub use log::{NAMESPACES_MISSING, follow_log_level};
pub use metrics::Metrics;
pub use pod_log::{PodLog, skipped};
pub use reporter::{Reporter, Subjects};
pub use story_log::HostPod;
pub(crate) use story_log::about_pod;

use crate::{
    leadership::HandoverFault,
    sync::{
        ApiError,
        engine::{PodReport, cache::Key},
        health::{Mode, RefreshResult, State, TenantEvent},
        plan::Rules,
        pod::Side,
        release::VclusterVersion,
        watch::PodWatch,
    },
};

/// Something that happened in the controller.
pub enum Report {
    Pod(PodReport),
    /// With the error that this connection ends.
    Connected(PodWatch, Option<ApiError>),
    PodWatchInterrupted(Side, Option<ApiError>),
    /// The watch of vcluster's own pods.
    WatchFailed(ApiError),
    UndecodableObject(Side),
    Standing {
        before: Option<Standing>,
        now: Standing,
    },
    /// The plugin has recorded other rules, and these are now in force.
    Rules(Rules),
    ProbeFailed(ApiError),
    LeaseFailed(ApiError),
    Refreshed(Box<Refresh>),
}

/// Whether a replica writes, and if not, why.
#[derive(Clone, PartialEq)]
pub struct Standing {
    pub mode: Mode,
    pub state: State,
    pub fault: Option<HandoverFault>,
    pub misses_namespaces: bool,
}

pub struct Refresh {
    pub result: RefreshResult,
    pub mode: Mode,
    pub tenant_events: Vec<(Key, TenantEvent)>,
    pub vcluster_version: Option<VclusterVersion>,
}
