//! A small collection of objects, which a watcher keeps synced.

use std::{collections::BTreeMap, time::Instant};

use fastrand::Rng;

use super::{Event, Frame, Watcher};
use crate::sync::pod::{PodId, RawObject};

pub struct Informer<T> {
    pub watcher: Watcher,
    pub items: BTreeMap<PodId, T>,
    listed: BTreeMap<PodId, T>,
}

impl<T> Informer<T> {
    pub fn new(rng: &mut Rng) -> Self {
        Self { watcher: Watcher::new(rng.fork()), items: BTreeMap::new(), listed: BTreeMap::new() }
    }

    /// Changes arrive, and the watcher has caught up since its last interruption.
    pub fn is_reliable(&self) -> bool {
        self.watcher.is_live() && !self.watcher.is_behind()
    }

    pub fn receive<'a>(
        &mut self,
        frame: &'a Frame,
        now: Instant,
        decode: impl FnOnce(&RawObject) -> T,
    ) -> Option<Event<'a>> {
        let event = self.watcher.receive(frame, now)?;
        match &event {
            Event::ListStarted => self.listed.clear(),
            Event::Listed(raw) => drop(self.listed.insert(raw.id.clone(), decode(raw))),
            Event::ListDone => self.items = std::mem::take(&mut self.listed),
            Event::Changed(raw) => drop(self.items.insert(raw.id.clone(), decode(raw))),
            Event::Deleted(raw) => drop(self.items.remove(&raw.id)),
            Event::Interrupted(_) => self.watcher.catch_up(now),
            Event::Connected(_) | Event::Replayed(_) | Event::Undecodable => {}
        }
        Some(event)
    }
}
