//! A small collection of objects, which a watcher keeps synced.

use std::{collections::BTreeMap, time::Instant};

use fastrand::Rng;

use super::{Event, Frame, Watcher};
use crate::sync::pod::{PodId, RawObject};

/// The objects that a watch has shown.
pub struct Mirror<T> {
    pub items: BTreeMap<PodId, T>,
    listed: BTreeMap<PodId, T>,
}

impl<T> Default for Mirror<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), listed: BTreeMap::new() }
    }
}

impl<T> Mirror<T> {
    pub fn apply(&mut self, event: &Event, decode: impl FnOnce(&RawObject) -> T) {
        match event {
            Event::ListStarted => self.listed.clear(),
            Event::Listed(raw) => drop(self.listed.insert(raw.id.clone(), decode(raw))),
            Event::ListDone => self.items = std::mem::take(&mut self.listed),
            Event::Changed(raw) => drop(self.items.insert(raw.id.clone(), decode(raw))),
            Event::Deleted(raw) => drop(self.items.remove(&raw.id)),
            Event::Interrupted(_) | Event::Connected(_) | Event::Replayed(_) | Event::Undecodable => {}
        }
    }
}

pub struct Informer<T> {
    pub watcher: Watcher,
    mirror: Mirror<T>,
}

impl<T> Informer<T> {
    pub fn new(rng: &mut Rng) -> Self {
        Self { watcher: Watcher::new(rng.fork()), mirror: Mirror::default() }
    }

    pub fn items(&self) -> &BTreeMap<PodId, T> {
        &self.mirror.items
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
        self.mirror.apply(&event, decode);
        if matches!(event, Event::Interrupted(_)) {
            self.watcher.catch_up(now);
        }
        Some(event)
    }
}
