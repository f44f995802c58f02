//! What operators and tenants are told. All of this only observes: nothing here changes what is written to a pod.
//!
//! ```text
//!           ┌─▶ metrics, the summary in the log
//! Report ───┼─▶ Events on virtual pods
//!           └─▶ PodStatusSync (publisher) ─▶ ReconcileRequest
//! ```

pub mod admin;
mod conditions;
mod events;
mod flapping;
pub mod limits;
pub mod logging;
mod metrics;
mod publisher;
mod reporter;
pub mod resource;
pub mod serve;

pub use admin::HEARTBEAT;
pub use metrics::Metrics;
pub use publisher::Publisher;
pub use reporter::Reporter;
