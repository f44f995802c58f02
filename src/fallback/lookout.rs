//! What the fallback follows on the host, and when that calls for it.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use fastrand::Rng;
use k8s_openapi::api::coordination::v1::Lease;

use crate::{
    controller::{Effect, Lookout, Report, WatchId},
    leadership::{DaemonPod, Identity, LeaseExt, TERM},
    sync::{
        ApiError,
        watch::{Event, Frame, Informer, Watcher},
    },
};

/// A daemon's standby looks twice a second, and gets the Lease first.
const HEAD_START: Duration = Duration::from_secs(1);
/// For a daemon that has asked for the Lease, or that runs unseen and recovers from an outage of the host.
const LONG_HEAD_START: Duration = Duration::from_secs(3);
/// Daemons spread their lists after an outage of the host, and a fallback that came first would add its own.
const RECOVERY_HEAD_START: Duration = Duration::from_secs(10);
/// Longer than the time between two renewals.
const GONE_AFTER: Duration = Duration::from_secs(3);

/// Which release of the chart exists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Release {
    None,
    First,
    Later,
    /// The rights to tell are missing.
    Unreadable,
}

pub struct Lookouts {
    leases: Informer<Option<Arc<Lease>>>,
    pods: Informer<Option<DaemonPod>>,
    release: Informer<()>,
    first_release: Informer<()>,
    /// The Lease, and since when it has been so. It stays if the Lease is deleted: its holder does not know.
    sighting: Option<(Arc<Lease>, Instant)>,
    started: Instant,
    /// When the host last came back.
    recovered: Option<Instant>,
}

impl Lookouts {
    pub fn new(rng: &mut Rng, now: Instant) -> Self {
        Self {
            leases: Informer::new(rng),
            pods: Informer::new(rng),
            release: Informer::new(rng),
            first_release: Informer::new(rng),
            sighting: None,
            started: now,
            recovered: None,
        }
    }

    pub fn receive(&mut self, lookout: Lookout, frame: &Frame, now: Instant) -> Option<Report> {
        let event = match lookout {
            Lookout::Lease => self.leases.receive(frame, now, |raw| serde_json::from_slice(raw.json).ok()),
            Lookout::Pods => self.pods.receive(frame, now, DaemonPod::of),
            Lookout::Release => self.release.receive(frame, now, |_| ()),
            Lookout::FirstRelease => self.first_release.receive(frame, now, |_| ()),
        };
        if let Some(lease) =
            self.leases.items.values().flatten().next().filter(|lease| self.lease() != Some(lease))
        {
            self.sighting = Some((lease.clone(), now));
        }
        match event? {
            Event::Connected(Some(_)) if lookout == Lookout::Lease => self.recovered = Some(now),
            Event::Interrupted(error) => {
                return Some(Report::WatchInterrupted(WatchId::Lookout(lookout), error.cloned()));
            }
            _ => {}
        }
        None
    }

    /// Starts the requests that are due, and returns when more will be.
    pub fn poll(&mut self, with_releases: bool, now: Instant, effects: &mut Vec<Effect>) -> Option<Instant> {
        let watchers = [
            (Lookout::Lease, &mut self.leases.watcher),
            (Lookout::Pods, &mut self.pods.watcher),
            (Lookout::Release, &mut self.release.watcher),
            (Lookout::FirstRelease, &mut self.first_release.watcher),
        ];
        let wakes =
            watchers.into_iter().take(if with_releases { 4 } else { 2 }).filter_map(|(lookout, watcher)| {
                effects.extend(
                    watcher.poll(now).map(|request| Effect::Connect(WatchId::Lookout(lookout), request)),
                );
                watcher.wake_at()
            });
        wakes.min()
    }

    pub fn relist(&mut self) {
        self.leases.watcher.relist();
        self.relist_pods();
    }

    pub fn relist_pods(&mut self) {
        self.pods.watcher.relist();
    }

    pub fn are_reliable(&self) -> bool {
        self.leases.is_reliable() && self.pods.is_reliable()
    }

    /// The fallback cannot look, or it stays away from a daemon that is not well.
    pub fn see_no_writer(&self) -> bool {
        self.leases.watcher.error().or(self.pods.watcher.error()).is_some()
            || self.pods.items.values().flatten().any(|daemon| daemon.ignores_lease && !daemon.ready)
    }

    pub fn are_caught_up(&self, time: Instant) -> bool {
        self.leases.watcher.is_caught_up(time) && self.pods.watcher.is_caught_up(time)
    }

    pub fn lease(&self) -> Option<&Arc<Lease>> {
        self.sighting.as_ref().map(|(lease, _)| lease)
    }

    pub fn sees_daemon_that_ignores_lease(&self) -> bool {
        self.pods.items.values().flatten().any(|daemon| daemon.ignores_lease)
    }

    /// As of when no daemon writes without the Lease.
    pub fn cleared_as_of(&self) -> Option<Instant> {
        let is_clear = self.pods.is_reliable() && !self.sees_daemon_that_ignores_lease();
        self.pods.watcher.caught_up_as_of().filter(|_| is_clear)
    }

    /// `None` while that is not known yet.
    pub fn release(&self) -> Option<Release> {
        let has_listed = |watcher: &Watcher| watcher.caught_up_as_of().is_some();
        let mut unlisted =
            [&self.release.watcher, &self.first_release.watcher].into_iter().filter(|w| !has_listed(w));
        match unlisted.next() {
            Some(watcher) => watcher.error().is_some_and(ApiError::is_denied).then_some(Release::Unreadable),
            None if !self.first_release.items.is_empty() => Some(Release::First),
            None if !self.release.items.is_empty() => Some(Release::Later),
            None => Some(Release::None),
        }
    }

    /// When to start a replica, unless something changes.
    pub fn due_at(&self, identity: &Identity) -> Option<Instant> {
        let due = self.sighting.as_ref().map(|(lease, since)| {
            *since
                + match lease.holder() {
                    None if lease.is_wanted() => LONG_HEAD_START,
                    None => HEAD_START,
                    // A fallback of this plugin that crashed: the plugin has seen it end.
                    Some(holder) if holder == *identity => Duration::ZERO,
                    Some(holder) if self.is_gone(&holder, identity) => GONE_AFTER,
                    Some(_) => TERM,
                }
        });
        let has_daemon = self.pods.items.values().any(Option::is_some);
        let head_start = if has_daemon { RECOVERY_HEAD_START } else { LONG_HEAD_START };
        let not_before = self.recovered.map_or(self.started, |recovered| recovered + head_start);
        due.max(Some(not_before)).filter(|_| !self.sees_daemon_that_ignores_lease())
    }

    /// The Lease, and when it may be taken from its holder.
    pub fn rival(&self, identity: &Identity) -> Option<(Arc<Lease>, Instant)> {
        let (lease, since) = self.sighting.as_ref()?;
        let holder = lease.holder().filter(|holder| holder != identity)?;
        let lasts = if self.is_gone(&holder, identity) { GONE_AFTER } else { lease.duration() + HEAD_START };
        Some((lease.clone(), *since + lasts))
    }

    /// vcluster ends without letting its plugin release the Lease, and its successor should not have to wait.
    fn is_gone(&self, holder: &Identity, identity: &Identity) -> bool {
        let exists = |pod: &str| self.pods.items.keys().any(|id| id.name == pod);
        let is_replaced = holder.pod() == identity.pod() || !exists(holder.pod());
        // Unless it shows this very pod, the list says nothing of vcluster's.
        holder.is_fallback() && is_replaced && exists(identity.pod())
    }
}
