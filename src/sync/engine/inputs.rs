//! What the engine takes in: the events of the pod watches, the replies to its own requests, and what a refresh finds.

use tracing::warn;

use super::{
    Action, ClaimRead, Context, Engine, Read, Write,
    action::{Purpose, RequestOrigin},
    cache::{Entry, PodVersion},
    scan::{Findings, Scan, View},
};
use crate::sync::{
    ApiError, Pod, Side,
    health::Summary,
    log,
    plan::Storable,
    pod::RawObject,
    watch::{Event, PodWatch},
};

#[derive(PartialEq)]
enum Absorbed {
    Newer,
    Known,
    Unusable,
}

impl Engine {
    pub fn watched(&mut self, watch: PodWatch, event: &Event, context: &Context) {
        let side = watch.side();
        let version = |raw: &RawObject| raw.version().unwrap_or(0);
        let cached_as_new =
            |raw: &RawObject| self.cache.get(side, &raw.id).filter(|cached| cached.version >= version(raw));
        let last_version = |raw: &RawObject| self.cache.version(side, &raw.id).unwrap_or(0);
        match event {
            Event::ListStarted => {
                self.cache.begin_list(watch);
                // The server may have been upgraded meanwhile, and now store more fields.
                self.outboxes[side].storable = Storable::default();
            }
            // A read or a write has brought this version of the pod, or a newer one, since the list began.
            Event::Listed(raw) if cached_as_new(raw).is_some_and(|cached| !cached.unlisted) => {}
            // A listed pod is taken even if it is older than the cached one: the server may have been restored.
            Event::Listed(raw) => self.decode_and_put(watch, raw, false, context),
            Event::ListDone => {
                for key in self.cache.end_list(watch, context.now) {
                    self.review(&key, None, context);
                }
            }
            Event::Connected(_) => self.outboxes[side].reset_backoff(),
            // The reply to our own write has usually brought this version already.
            Event::Changed(raw) if cached_as_new(raw).is_some() => {
                self.learn_from_known_version(side, raw, context);
            }
            Event::Changed(raw) => self.decode_and_put(watch, raw, false, context),
            // The pod left the watch's selector for a while. Only a list can say whether it is back.
            Event::Deleted(raw) if last_version(raw) > version(raw) => {
                self.actions.push(Action::Relist(watch));
            }
            Event::Replayed(raw) if last_version(raw) >= version(raw) => {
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
            Event::Interrupted(_) => {}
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

    pub fn written(&mut self, write: Box<Write>, result: Result<Pod, ApiError>, context: &Context) {
        let key = write.key.clone();
        let origin = write.origin;
        if let Ok(stored) = &result
            && let Some(entry) = self.cache.entry_mut(&key)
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
                if taken == Ok(true)
                    && let Some(entry) = self.cache.entry_mut(&read.key)
                {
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
        let watch = origin.watch;
        let number = pod.resource_version;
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
        if number > cached.version && !cached.unlisted && context.watchers[watch].has_passed(number) {
            log::found_by_refresh(&pod.id);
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

    pub fn begin_scan(&self) -> Scan {
        Scan::new(&self.cache, Summary::default())
    }

    /// Takes one stride, and returns the findings after the last.
    pub fn step_scan(&mut self, scan: &mut Scan, context: &Context) -> Option<Findings> {
        let Context { rules, beside_vcluster, plugin, now, .. } = *context;
        let view = View {
            cache: &self.cache,
            outboxes: Some(&self.outboxes),
            rules,
            beside_vcluster,
            virtual_scheduler: plugin.virtual_scheduler,
            now,
        };
        let findings = scan.step(&view);
        scan.settled.iter().for_each(|(key, settled)| self.cache.settle(key, *settled));
        findings
    }

    /// After a change of the rules.
    pub fn review_all(&mut self, context: &Context) {
        let keys: Vec<_> = self.cache.entries().map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| self.review(key, None, context));
    }

    /// Acts on what a scan found.
    pub fn heal(&mut self, findings: &mut Findings, recheck: bool, context: &Context) {
        findings.overlooked.iter().for_each(|key| log::found_by_refresh(key));
        for key in findings.overlooked.iter().chain(&findings.unreported) {
            self.review(key, None, context);
        }
        for key in &findings.undeliverable {
            let Some(entry) = self.cache.entry(key).filter(|entry| entry.cached(Side::Virtual).is_none())
            else {
                continue;
            };
            // A virtual pod that is missing from the cache may well exist, until the watch has caught up.
            if context.watchers.are_caught_up(Side::Virtual, entry.alone_from) {
                self.delivered_final_status(key, context);
            } else {
                self.actions.push(Action::CatchUp(Side::Virtual, context.now.instant));
            }
        }
        self.rechecks.replace(if recheck { std::mem::take(&mut findings.doubtful) } else { Vec::new() });
        self.outboxes.values_mut().for_each(|outbox| outbox.drop_idle_states(context.now.instant));
    }
}
