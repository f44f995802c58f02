//! The sync loop. Everything here runs on one thread, and holds no lock across an `await`.
//!
//! ```text
//! feeds ─▶ store ─▶ review ─▶ queue (up)   ─▶ writer ─┬─ gate ─▶ virtual pod
//!            ▲            └─▶ queue (down) ─▶ writer ─┴─ gate ─▶ host pod
//!            └── refresher ─▶ survey ─▶ report
//! ```

mod changelog;
mod daemon;
mod election;
mod feeds;
mod gate;
mod guard;
mod lane;
mod queue;
mod refresher;
mod reread;
pub mod snapshot;
mod store;
mod stranded;
mod survey;
mod turnstile;
mod writer;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use self::{
    gate::Gate,
    queue::Queue,
    store::{Key, Store},
    turnstile::Turnstiles,
};
use crate::{
    cluster::{
        Cluster, Scope,
        pace::{Limiter, Rate},
    },
    plan::{Pair, Rules},
    pod::{PerSide, Side},
    report::{
        Mode, Repeats,
        metrics::{Metrics, Readings},
    },
};

/// The two clusters, and which of their pods and conditions are whose.
pub struct Clusters {
    pub api: PerSide<Cluster>,
    pub vcluster: String,
    pub host_scopes: Vec<Scope>,
    pub rules: Rules,
}

pub struct Settings {
    pub sole_writer: bool,
    pub dry_run: bool,
    pub leader_elect: bool,
    pub refresh_interval: Duration,
    pub workers: u16,
    pub host_rate: Rate,
    pub status_resource: Option<String>,
    /// Where the Lease and the PodStatusSync are.
    pub home_namespace: String,
    pub control_plane_scopes: Vec<Scope>,
    pub control_plane_selector: String,
}

pub struct Syncer {
    pub clusters: Clusters,
    settings: Settings,
    store: Mutex<Store>,
    /// By the side written to.
    queues: PerSide<Arc<Queue>>,
    /// Virtual pods that may be stranded.
    unpaired: Mutex<BTreeSet<Key>>,
    gate: Gate,
    host_limiter: Limiter,
    turnstiles: PerSide<Turnstiles>,
    relist: watch::Sender<()>,
    repeats: Repeats,
    metrics: Metrics,
}

impl Syncer {
    pub fn new(clusters: Clusters, settings: Settings) -> Self {
        Self {
            store: Mutex::default(),
            queues: PerSide::default(),
            unpaired: Mutex::default(),
            gate: Gate::new(&settings, clusters.host_scopes.len()),
            host_limiter: Limiter::new(settings.host_rate),
            turnstiles: PerSide::new(|_| Turnstiles::new(settings.workers)),
            relist: watch::Sender::new(()),
            repeats: Repeats::default(),
            metrics: Metrics::new(),
            clusters,
            settings,
        }
    }

    pub fn caches_are_whole(&self) -> bool {
        self.mode() != Mode::Starting
    }

    fn mode(&self) -> Mode {
        self.gate.read().mode(Instant::now())
    }

    pub fn encode_metrics(&self) -> String {
        self.metrics.encode(&Readings {
            mode: self.mode(),
            queue_depth: PerSide::new(|side| self.queues[side].depth()),
            last_contact: PerSide::new(|side| self.clusters.api[side].last_contact()),
        })
    }

    /// Plans one pair after a change, and queues it for each side that needs a write.
    fn review(&self, store: &mut Store, key: &Key) {
        self.review_pair(store, key, store.pair(key));
    }

    fn review_pair(&self, store: &mut Store, key: &Key, pair: Option<Pair>) {
        let Some(pair) = pair else {
            self.unpaired.lock().insert(key.clone());
            return store.unpaired(key);
        };
        let now = Instant::now();
        if let Some(second) = pair.changes_at() {
            self.queues[Side::Virtual]
                .push_at(key, now + Duration::from_secs((second - pair.now).unsigned_abs().min(60)));
        }
        for side in Side::BOTH {
            match pair.plan(side, &self.clusters.rules, &store.storable[side]) {
                None if side == Side::Host || pair.unresolved_claims().is_empty() => {
                    store.in_sync(side, key);
                    if pair.host_gone {
                        self.unpaired.lock().insert(key.clone());
                    }
                }
                update => {
                    let drifted = update.is_some_and(|update| !update.subjects.is_empty());
                    store.with_lane(side, key, |lane| lane.mark(drifted, now));
                    self.queues[side].push(key);
                }
            }
        }
        if pair.may_exceed_limits() {
            self.warn_of_limits(store, key, &pair);
        }
    }

    /// Waits until neither queue has work, or `limit` has passed.
    async fn settle(&self, limit: Duration) {
        let deadline = Instant::now() + limit;
        while Side::BOTH.iter().any(|side| self.queues[*side].depth() > 0) && Instant::now() < deadline {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}
