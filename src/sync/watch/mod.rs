//! List, then watch, for ever, as a state machine. No I/O; time is passed in.
//!
//! ```text
//! poll ─▶ Request ─▶ (connection) ─▶ Frame ─▶ receive ─▶ Event
//! ```
//!
//! Unlike client-go's reflector, a watcher can say whether it has caught up, and it delivers the final state of objects
//! that were deleted while it was disconnected.

mod backoff;
mod mirror;
mod pods;
#[cfg(test)]
mod tests;
mod watcher;

use std::time::Duration;

use bytes::Bytes;

pub use mirror::Mirror;
pub use pods::{PodWatch, PodWatchers};
pub use watcher::Watcher;

use crate::sync::{ApiError, pod::RawObject};

/// Each request replaces the watcher's connection.
#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    /// A limit of 0 asks for everything.
    List {
        limit: u32,
        token: String,
    },
    /// A list of one item, for the sake of its version.
    Version,
    Watch {
        from: u64,
        seconds: u64,
    },
}

impl Request {
    /// How long to wait for the headers, and then for each further byte.
    pub fn timeouts(&self) -> (Duration, Duration) {
        let (headers, silence) = match self {
            // This request stands in for a watch, and must notice a silent connection as soon as a watch would.
            Self::Version => (10, 10),
            Self::List { .. } => (20, 20),
            // The server ends each watch on time, which is the only heartbeat that it offers.
            Self::Watch { seconds, .. } => (10, seconds + 5),
        };
        (Duration::from_secs(headers), Duration::from_secs(silence))
    }
}

/// What a connection brings. `PageEnd`, `WatchEnd` and `Failed` end the connection.
#[derive(Debug)]
pub enum Frame {
    Opened,
    /// An item of a list, or an object that was added or modified.
    Object(Bytes),
    Deleted(Bytes),
    Bookmark(Bytes),
    PageEnd {
        version: u64,
        token: String,
    },
    WatchEnd,
    Failed(ApiError),
}

pub enum Event<'a> {
    /// An object that is not `Listed` between this event and `ListDone` no longer exists.
    ListStarted,
    Listed(RawObject<'a>),
    ListDone,
    /// Changes arrive from now on. Holds the error that the watcher has recovered from, if any.
    Connected(Option<ApiError>),
    Changed(RawObject<'a>),
    Deleted(RawObject<'a>),
    /// A version from before the last list, which only a replay of deletions brings.
    Replayed(RawObject<'a>),
    /// Changes no longer arrive. There is no error where the server merely ended the watch.
    Interrupted(Option<&'a ApiError>),
}
