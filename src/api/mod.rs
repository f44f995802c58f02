//! What the pure parts need to know of API servers, as values: time, errors, backoff and rate limits.

mod error;
pub mod pace;
pub mod retry;

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;

pub use error::{ApiError, Failure};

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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Get,
    List,
    Watch,
    Create,
    Update,
    JsonPatch,
    /// A server-side apply.
    Apply,
}

impl Verb {
    /// As RBAC spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Get => "get",
            Self::List => "list",
            Self::Watch => "watch",
            Self::Create => "create",
            Self::Update => "update",
            Self::JsonPatch | Self::Apply => "patch",
        }
    }
}
