//! Keeps the store equal to what the servers say.

use futures::future::join_all;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    Clusters, Syncer,
    gate::Link,
    store::{Feed, Now, Store},
};
use crate::{
    cluster::{
        Scope,
        feed::{Collection, Event},
    },
    pod::{Pod, PodId, RawObject, Side},
};

pub const UNDECODABLE: &str = "skipping a pod that cannot be decoded";
pub const TOO_LARGE: &str = "skipping a pod with a huge status: the memory for such pods is used up";

impl Clusters {
    pub(super) fn feeds(&self) -> impl Iterator<Item = (Feed, &Scope, Collection)> {
        let hosts = self.host_scopes.iter().enumerate();
        let hosts =
            hosts.map(|(index, scope)| (Feed::Host(index), scope, scope.host_pods_of(&self.vcluster)));
        [(Feed::Virtual, &Scope::All, Scope::All.pods(None))].into_iter().chain(hosts)
    }
}

impl Syncer {
    /// Runs for ever.
    pub(super) async fn follow_pods(&self) {
        let feeds = self.clusters.feeds().map(async |(feed, scope, collection)| {
            let sink = |event: Event| self.apply(feed, scope, event);
            self.clusters.api[feed.side()].follow(&collection, self.relist.subscribe(), sink).await;
        });
        join_all(feeds).await;
    }

    fn apply(&self, feed: Feed, scope: &Scope, event: Event) {
        let (store, side) = (&mut *self.store.lock(), feed.side());
        match event {
            Event::ListStarted => store.begin_list(feed),
            // Taken even if older than the cache: the server may have been restored.
            Event::Listed(raw) => self.take(store, feed, raw),
            Event::ListDone => store.unlisted(feed).iter().for_each(|id| self.remove(store, side, id)),
            Event::Changed(raw) | Event::Deleted(raw) => {
                let id = &raw.id;
                // The reply to our own write has usually brought this version already.
                if store.version(side, id).is_none_or(|(cached, _)| raw.version() > Some(cached)) {
                    self.take(store, feed, raw);
                }
                if matches!(event, Event::Deleted(_)) {
                    self.remove(store, side, id);
                }
            }
            Event::Watching => self.connected(store, feed, scope),
            Event::Interrupted(error) => {
                self.metrics.watch_restarted(side);
                error.inspect(|error| self.repeats.warn(error, "cannot watch; retrying"));
                self.gate
                    .update(Instant::now(), |state| state.feeds.entry(feed).or_default().interrupt(error));
            }
        }
    }

    fn connected(&self, store: &mut Store, feed: Feed, scope: &Scope) {
        let side = feed.side();
        let mut before = None;
        self.gate.update(Instant::now(), |state| {
            before = state.feeds.insert(feed, Link::Live);
            state.epoch += u64::from(feed == Feed::Virtual);
        });
        before.as_ref().and_then(Link::error).inspect(|error| self.repeats.recovered(error));
        info!(
            cluster = side.name(),
            server = self.clusters.api[side].server,
            namespace = scope.name(),
            "connected"
        );
        // What failed while the server was away need not sit out its backoff.
        store.forgive(side).iter().for_each(|key| self.queues[side].push(key));
    }

    fn take(&self, store: &mut Store, feed: Feed, raw: &RawObject) {
        match raw.to_pod() {
            Ok(pod) => self.put(store, feed, pod),
            Err(_) => self.skip(store, feed.side(), &raw.id, UNDECODABLE),
        }
    }

    fn skip(&self, store: &mut Store, side: Side, id: &PodId, why: &str) {
        if self.repeats.is_first(format!("skipped {side} pod {id}")) {
            warn!(cluster = side.name(), pod = %id, "{why}");
        }
        self.remove(store, side, id);
    }

    fn put(&self, store: &mut Store, feed: Feed, pod: Pod) {
        let is_new_host = feed != Feed::Virtual && store.version(Side::Host, &pod.id).is_none();
        let Ok((key, former)) = store.put(feed, &pod, Now::read()) else {
            return self.skip(store, feed.side(), &pod.id, TOO_LARGE);
        };
        if is_new_host && let Some(record) = store.record(&key).filter(|record| record.live_hosts() > 1) {
            let followed = record.pod(Side::Host).map(|host| host.id.to_string());
            warn!(pod = key.to_string(), host_pod = %pod.id, followed, "more than one host pod claims this pod");
        }
        former.inspect(|former| self.review(store, former));
        let pair = store.record(&key).and_then(|record| record.pair_with(Some((feed.side(), pod))));
        self.review_pair(store, &key, pair);
    }

    fn remove(&self, store: &mut Store, side: Side, id: &PodId) {
        if let Some(key) = store.delete(side, id, Instant::now()) {
            Side::BOTH.iter().for_each(|side| self.queues[*side].forget(&key));
            self.review(store, &key);
        }
    }

    /// Takes a server's reply about a pod that was cached at `version` when the request began,
    /// unless the watch has brought something since. `None` means that the pod is gone.
    pub(super) fn absorb(&self, store: &mut Store, side: Side, id: &PodId, version: u64, reply: Option<Pod>) {
        let Some((_, feed)) = store.version(side, id).filter(|(cached, _)| *cached == version) else {
            return;
        };
        match reply {
            Some(pod) if pod.resource_version == version => {}
            Some(pod) => {
                if pod.resource_version < version {
                    warn!(cluster = side.name(), "a pod went back in time, as after a restore; relisting");
                    self.relist.send_replace(());
                }
                self.put(store, feed, pod);
            }
            None => self.remove(store, side, id),
        }
    }
}
