//! The watches of both clusters' pods, taken together.

use std::{
    ops::{Index, IndexMut},
    time::Instant,
};

use fastrand::Rng;

use super::Watcher;
use crate::sync::{ApiError, Side};

/// Names the watch of the virtual cluster's pods, or of one host namespace's.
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
    pub fn new(host_namespaces: usize, rng: &mut Rng) -> Self {
        Self {
            virtual_pods: Watcher::new(rng.fork()),
            host_pods: (0..host_namespaces).map(|_| Watcher::of_host_pods(rng.fork())).collect(),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Watcher> {
        std::iter::once(&self.virtual_pods).chain(&self.host_pods)
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = (PodWatch, &mut Watcher)> {
        let hosts = self.host_pods.iter_mut().enumerate().map(|(index, host)| (PodWatch::Host(index), host));
        std::iter::once((PodWatch::Virtual, &mut self.virtual_pods)).chain(hosts)
    }

    /// The index of the first host namespace that is left out, with its error.
    pub fn forbidden_namespace(&self) -> Option<(usize, &ApiError)> {
        let index = self.host_pods.iter().position(|watcher| self.is_left_out(watcher))?;
        Some((index, self.host_pods[index].error()?))
    }

    /// A forbidden namespace is left out, so that it does not hold up the others. If all are forbidden, none is left
    /// out, or the checks below would pass with no host watch at all.
    fn is_left_out(&self, host_watcher: &Watcher) -> bool {
        let is_forbidden = |watcher: &Watcher| watcher.error().is_some_and(|error| error.code() == Some(403));
        is_forbidden(host_watcher) && !self.host_pods.iter().all(is_forbidden)
    }

    fn host_watchers_that_count(&self) -> impl Iterator<Item = &Watcher> {
        self.host_pods.iter().filter(|watcher| !self.is_left_out(watcher))
    }

    /// Every watch that is not left out has been live at least once.
    pub fn have_synced(&self) -> bool {
        self.virtual_pods.has_been_live() && self.host_watchers_that_count().all(Watcher::has_been_live)
    }

    pub fn all_live(&self) -> bool {
        self.virtual_pods.is_live() && self.host_watchers_that_count().all(Watcher::is_live)
    }

    /// Whether everything that happened in that cluster before `time` has been delivered.
    pub fn are_caught_up(&self, side: Side, time: Instant) -> bool {
        match side {
            Side::Virtual => self.virtual_pods.is_caught_up(time),
            Side::Host => self.host_watchers_that_count().all(|watcher| watcher.is_caught_up(time)),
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
