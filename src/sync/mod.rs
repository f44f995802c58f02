//! Which status each pod should have, and which write comes next. No I/O, locks or clock.
//!
//! ```text
//! watch ─▶ engine ─▶ writes
//!           ├─ pod: what the cache keeps of a pod
//!           ├─ plan: who owns a condition, and the patch that follows from that
//!           └─ health: the summary of all pods, and the verdict on it
//! ```

pub mod engine;
mod error;
pub mod health;
pub mod log;
pub mod parse;
pub mod plan;
pub mod pod;
pub mod rate_limit;
pub mod release;
pub mod retry;
mod scope;
mod text;
pub mod watch;

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;

pub use error::{ApiError, Failure};
pub use plan::{Owner, Pair, Rules};
pub use pod::{Json, PerSide, Pod, PodId, Side};
pub use scope::Scope;
pub use text::printable;

/// The time, which the pure parts are given and never read.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    /// Only for times that are stored in objects.
    pub wall: Timestamp,
}

impl Now {
    /// The instant at which the wall clock will show `second`, but at most an hour away.
    pub fn at_second(self, second: i64) -> Instant {
        let seconds = second.saturating_sub(self.wall.as_second()).clamp(0, 3600);
        self.instant + Duration::from_secs(seconds.unsigned_abs())
    }
}

/// Shown as RBAC spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    #[strum(to_string = "patch")]
    JsonPatch,
    /// A server-side apply.
    #[strum(to_string = "patch")]
    Apply,
    Delete,
}
