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
#[cfg(test)]
mod tests;
mod watcher;

use std::{
    ops::{Index, IndexMut},
    time::{Duration, Instant},
};

use bytes::Bytes;
use fastrand::Rng;

pub use mirror::Mirror;
pub use watcher::Watcher;

use crate::sync::{
    ApiError,
    pod::{RawObject, Side},
};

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
    /// An object whose identity or version cannot be read.
    Undecodable,
    /// Changes no longer arrive. There is no error where the server merely ended the watch.
    Interrupted(Option<&'a ApiError>),
}

/// The watch of the virtual cluster's pods, or of one host namespace's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum PodWatch {
    Virtual,
    Host(usize),
}

impl PodWatch {
    pub fn side(self) -> Side {
        match self {
            Self::Virtual => Side::Virtual,
            Self::Host(_) => Side::Host,
        }
    }
}

pub struct PodWatchers {
    virtual_pods: Watcher,
    host_pods: Vec<Watcher>,
}

impl PodWatchers {
    pub fn new(host_scopes: usize, rng: &mut Rng) -> Self {
        Self {
            virtual_pods: Watcher::new(rng.fork()),
            host_pods: (0..host_scopes).map(|_| Watcher::of_host_pods(rng.fork())).collect(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Watcher> {
        std::iter::once(&self.virtual_pods).chain(&self.host_pods)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PodWatch, &mut Watcher)> {
        let hosts = self.host_pods.iter_mut().enumerate().map(|(index, host)| (PodWatch::Host(index), host));
        std::iter::once((PodWatch::Virtual, &mut self.virtual_pods)).chain(hosts)
    }

    /// The index of the first host namespace whose pods may not be listed. `None` if all namespaces are forbidden.
    pub fn forbidden_namespace(&self) -> Option<(usize, &ApiError)> {
        let index = self.host_pods.iter().position(|watcher| self.is_left_out(watcher))?;
        Some((index, self.host_pods[index].error()?))
    }

    /// One forbidden namespace must not hold up the others.
    fn is_left_out(&self, host_watcher: &Watcher) -> bool {
        let is_forbidden = |watcher: &Watcher| watcher.error().is_some_and(|error| error.code() == Some(403));
        is_forbidden(host_watcher) && !self.host_pods.iter().all(is_forbidden)
    }

    fn on_host(&self) -> impl Iterator<Item = &Watcher> {
        self.host_pods.iter().filter(|watcher| !self.is_left_out(watcher))
    }

    /// Every cache has synced at least once.
    pub fn have_synced(&self) -> bool {
        self.virtual_pods.has_been_live() && self.on_host().all(Watcher::has_been_live)
    }

    pub fn all_live(&self) -> bool {
        self.virtual_pods.is_live() && self.on_host().all(Watcher::is_live)
    }

    /// Whether everything that happened in that cluster before `time` has been delivered.
    pub fn are_caught_up(&self, side: Side, time: Instant) -> bool {
        match side {
            Side::Virtual => self.virtual_pods.is_caught_up(time),
            Side::Host => self.on_host().all(|watcher| watcher.is_caught_up(time)),
        }
    }
}

impl Index<PodWatch> for PodWatchers {
    type Output = Watcher;

    fn index(&self, watch: PodWatch) -> &Watcher {
        match watch {
            PodWatch::Virtual => &self.virtual_pods,
            PodWatch::Host(index) => &self.host_pods[index],
        }
    }
}

impl IndexMut<PodWatch> for PodWatchers {
    fn index_mut(&mut self, watch: PodWatch) -> &mut Watcher {
        match watch {
            PodWatch::Virtual => &mut self.virtual_pods,
            PodWatch::Host(index) => &mut self.host_pods[index],
        }
    }
}
