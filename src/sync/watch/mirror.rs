//! The objects that a watch of a small collection has shown.

use std::collections::BTreeMap;

use super::Event;
use crate::sync::{PodId, pod::RawObject};

#[derive(Default)]
pub struct Mirror<T> {
    pub items: BTreeMap<PodId, T>,
    listed: BTreeMap<PodId, T>,
}

impl<T> Mirror<T> {
    pub fn apply(&mut self, event: &Event, decode: impl FnOnce(&RawObject) -> T) {
        match event {
            Event::ListStarted => self.listed.clear(),
            Event::Listed(raw) => drop(self.listed.insert(raw.id.clone(), decode(raw))),
            Event::ListDone => self.items = std::mem::take(&mut self.listed),
            Event::Changed(raw) => drop(self.items.insert(raw.id.clone(), decode(raw))),
            Event::Deleted(raw) => drop(self.items.remove(&raw.id)),
            Event::Interrupted(_) | Event::Connected(_) | Event::Replayed(_) => {}
        }
    }
}
