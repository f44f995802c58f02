//! What the engine takes from the events of a pod watch.

use super::{
    Action, Context, Engine,
    cache::{Entry, PodVersion},
};
use crate::sync::{
    plan::Storable,
    pod::{RawObject, Side},
    watch::{Event, PodWatch},
};

impl Engine {
    pub fn watched(&mut self, watch: PodWatch, event: &Event, context: &Context) {
        let side = watch.side();
        match event {
            Event::ListStarted => {
                self.cache.begin_list(watch);
                // The server may have been upgraded meanwhile, and now store more fields.
                self.outboxes[side].storable = Storable::default();
            }
            // A read or a write has brought this version of the pod, or a newer one, since the list began.
            Event::Listed(raw)
                if self
                    .cache
                    .get(side, &raw.id)
                    .is_some_and(|cached| !cached.unlisted && Some(cached.version) >= raw.version()) => {}
            // A listed pod is taken even if it is older than the cached one: the server may have been restored.
            Event::Listed(raw) => self.decode_and_put(watch, raw, false, context),
            Event::ListDone => {
                for key in self.cache.end_list(watch, context.now) {
                    self.review(&key, None, context);
                }
            }
            Event::Connected(_) => self.outboxes[side].reset_backoff(),
            // The reply to our own write has usually brought this version already.
            Event::Changed(raw)
                if self.cache.get(side, &raw.id).map(|cached| cached.version) >= raw.version() =>
            {
                self.learn_from_known_version(side, raw, context);
            }
            Event::Changed(raw) => self.decode_and_put(watch, raw, false, context),
            // The pod left the watch's selector for a while. Only a list can say whether it is back.
            Event::Deleted(raw) if self.cache.version(side, &raw.id) > raw.version() => {
                self.actions.push(Action::Relist(watch));
            }
            Event::Replayed(raw) if self.cache.version(side, &raw.id) >= raw.version() => {
                self.learn_from_known_version(side, raw, context);
            }
            // The deletion that follows cannot show that the pod had finished before it.
            Event::Replayed(raw) => {
                if raw.to_pod().is_ok_and(|pod| pod.has_finished_by_itself()) {
                    self.decode_and_put(watch, raw, true, context);
                }
            }
            Event::Deleted(raw) if side == Side::Host => self.decode_and_put(watch, raw, true, context),
            Event::Deleted(raw) => {
                if let Some(key) = self.cache.remove(side, &raw.id, context.now) {
                    self.review(&key, None, context);
                }
            }
            Event::Undecodable | Event::Interrupted(_) => {}
        }
    }

    /// For a version that is no newer than the cached one. Only an earlier version can show that a terminating host pod
    /// had finished before it was deleted.
    fn learn_from_known_version(&mut self, side: Side, raw: &RawObject, context: &Context) {
        let Some(key) = self.cache.key_of(side, &raw.id).cloned() else { return };
        if side == Side::Host
            && self.cache.entry(&key).is_some_and(Entry::follows_terminating_host_pod)
            && let Ok(pod) = raw.to_pod()
            && pod.has_finished_by_itself()
            && let Some(entry) = self.cache.entry_mut(&key)
        {
            entry.history.host_pod_changed(&pod, || None);
            self.review(&key, None, context);
        }
    }

    fn decode_and_put(&mut self, watch: PodWatch, raw: &RawObject, deleted: bool, context: &Context) {
        let pod = raw.to_pod().ok();
        let number = raw.version().unwrap_or_default();
        let key = self.put(&PodVersion { watch, id: &raw.id, number, pod: pod.as_ref(), deleted }, context);
        self.review(&key, pod.map(|pod| (watch.side(), pod)), context);
    }
}
