//! What operators and tenants are told. One summary, computed once, feeds every outlet.
//!
//! ```text
//!                       ┌─▶ log line, metrics
//! Summary + Verdict ────┼─▶ PodStatusSync (publisher)
//!                       └─▶ `status`
//! Notice ─────────────────▶ Event on the virtual pod
//! ```

mod conditions;
pub mod events;
pub mod explain;
pub mod metrics;
pub mod publisher;
mod repeats;
pub mod resource;
mod summary;
mod verdict;

pub use repeats::Repeats;
pub use summary::{NotReadyPod, Summary};
pub use verdict::{Mode, Reason, Verdict};
