//! What the engine takes from the replies to its own writes and reads.

use tracing::warn;

use super::{
    Action, ClaimRead, Context, Engine, Read, Write,
    action::{Purpose, RequestOrigin},
    cache::PodVersion,
};
use crate::sync::{
    ApiError, log,
    pod::{Pod, Side},
};

#[derive(PartialEq)]
enum Absorbed {
    Newer,
    Known,
    Unusable,
}

impl Engine {
    pub fn written(&mut self, write: Box<Write>, result: Result<Pod, ApiError>, context: &Context) {
        let (key, origin) = (write.key.clone(), write.origin);
        if let (Ok(stored), Some(entry)) = (&result, self.cache.entry_mut(&key))
            && write.work.pair().is_some()
        {
            entry.mark_not_ahead(write.side, stored.resource_version);
        }
        let outbox = &mut self.outboxes[write.side];
        match result {
            Ok(stored) => {
                outbox.wrote(write, &stored, context, &mut self.actions);
                if self.absorb(origin, stored, context) != Absorbed::Newer {
                    self.review(&key, None, context);
                }
            }
            Err(error) => {
                let history = self.cache.entry_mut(&key).map(|entry| &mut entry.history);
                outbox.write_failed(&write, error, history, context.now.instant, &mut self.actions);
            }
        }
    }

    /// `None` means that the pod is gone.
    pub fn read(&mut self, read: &Read, result: Result<Option<Pod>, ApiError>, context: &Context) {
        let now = context.now.instant;
        if let Err(error) = &result {
            log::failed(error, "cannot read a pod again");
        }
        let taken = result.map(|pod| match pod {
            Some(pod) => self.absorb(read.origin, pod, context) != Absorbed::Unusable,
            None => {
                // The pod stays cached, because only the watch can bring its final status.
                if self.cache.get(read.side, &read.pod).is_some()
                    && !self.not_found.iter().any(|(_, pod, _)| *pod == read.pod)
                {
                    self.not_found.push((read.origin.watch, read.pod.clone(), now));
                    self.actions.push(Action::CatchUp(read.side, now));
                }
                false
            }
        });
        match read.purpose {
            Purpose::Conflict | Purpose::Unlisted(_) => self.outboxes[read.side].read_done(read, taken, now),
            Purpose::Source(attempt) => {
                if let (Ok(true), Some(entry)) = (&taken, self.cache.entry_mut(&read.key)) {
                    entry.mark_not_ahead(read.side.other(), attempt.version);
                }
                self.outboxes[read.side.other()].read_done(read, taken, now);
            }
            Purpose::Recheck => {
                self.rechecks.read_done();
                // A claim may have been given its virtual name since.
                if read.side == Side::Host
                    && let Some(entry) = self.cache.entry_mut(&read.key)
                    && entry.claims.extract_if(.., |_, name| name.is_none()).count() > 0
                {
                    self.review(&read.key, None, context);
                }
            }
        }
    }

    pub fn claim_read(
        &mut self,
        read: ClaimRead,
        result: Result<Option<String>, ApiError>,
        context: &Context,
    ) {
        self.outboxes[Side::Virtual].claim_read_done(&read.key, result.is_ok(), context.now.instant);
        match (result, self.cache.entry_mut(&read.key)) {
            (Ok(virtual_name), Some(entry)) => drop(entry.claims.insert(read.name, virtual_name)),
            (Ok(_), None) => {}
            (Err(error), _) => {
                log::failed(&error, "cannot read a resource claim; its name stays off the virtual pod")
            }
        }
        self.review(&read.key, None, context);
    }

    /// Puts the pod from a reply into the cache, unless the cache has that version or a newer one.
    fn absorb(&mut self, origin: RequestOrigin, pod: Pod, context: &Context) -> Absorbed {
        let (watch, number) = (origin.watch, pod.resource_version);
        // A list that began after the request may hold an older version, and would put that version back.
        if context.watchers[watch].relists() != origin.relists {
            return Absorbed::Unusable;
        }
        let Some(cached) = self.cache.get(watch.side(), &pod.id) else { return Absorbed::Unusable };
        if number < origin.version {
            warn!(cluster = watch.side().name(), "a pod went back in time, as after a restore; relisting");
            self.actions.push(Action::Relist(watch));
            return Absorbed::Unusable;
        }
        let is_known = number < cached.version || (number == cached.version && cached.is_packed());
        if is_known && !cached.unlisted {
            return Absorbed::Known;
        }
        let key =
            self.put(&PodVersion { watch, id: &pod.id, number, pod: Some(&pod), deleted: false }, context);
        self.review(&key, Some((watch.side(), pod)), context);
        Absorbed::Newer
    }
}
