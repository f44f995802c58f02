//! Starts every part, and stops them in an order that loses nothing.

use std::{sync::Arc, time::Duration};

use futures::future::join_all;
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout},
};
use tracing::{info, warn};

use super::{Syncer, refresher::Outlets};
use crate::{
    cluster::lease::Elector,
    pod::Side,
    report::{
        events,
        publisher::{Demand, Publisher},
    },
};

const DRAIN: Duration = Duration::from_secs(10);
/// A standby has the same work queued, and is waiting to do it.
const DRAIN_WITH_STANDBY: Duration = Duration::from_millis(300);
const RELEASE: Duration = Duration::from_secs(3);

#[derive(Debug, thiserror::Error)]
#[error("a part of the daemon stopped, which is a bug")]
pub struct Crashed;

impl Syncer {
    /// Runs until `stop` completes and the queues are drained.
    pub async fn run(self: &Arc<Self>, stop: impl Future<Output = ()>) -> Result<(), Crashed> {
        let mut parts = self.spawn_parts();
        let (namespace, lease) =
            (self.settings.home_namespace.clone(), format!("pod-status-syncer-{}", self.clusters.vcluster));
        let mut elector = Elector::new(&self.clusters.api[Side::Host], namespace, lease);
        let elects = self.settings.leader_elect && !self.settings.dry_run;
        let drain = async {
            stop.await;
            info!("draining");
            self.settle(if elects { DRAIN_WITH_STANDBY } else { DRAIN }).await;
            self.gate.update(Instant::now(), |state| state.stopping = true);
            self.settle(DRAIN_WITH_STANDBY).await;
        };
        tokio::select! {
            () = drain => {}
            () = self.elect(&mut elector), if elects => {}
            _ = parts.join_next() => return Err(Crashed),
        }
        parts.shutdown().await;
        if elects
            && self.caches_are_whole()
            && !matches!(timeout(RELEASE, elector.release()).await, Ok(Ok(())))
        {
            warn!("could not release the Lease; a standby takes over when it runs out");
        }
        Ok(())
    }

    fn spawn_parts(self: &Arc<Self>) -> JoinSet<()> {
        let mut parts = JoinSet::new();
        let syncer = self.clone();
        parts.spawn(async move { syncer.follow_pods().await });
        let syncer = self.clone();
        parts.spawn(async move { syncer.guard().await });
        let syncer = self.clone();
        parts.spawn(async move { syncer.report().await });
        let syncer = self.clone();
        parts.spawn(async move { syncer.end_stranded_pods().await });
        // Each direction has its own workers, so that a stuck cluster cannot hold the other's.
        for side in Side::BOTH.into_iter().flat_map(|side| (0..self.settings.workers).map(move |_| side)) {
            let syncer = self.clone();
            parts.spawn(async move { syncer.work(side).await });
        }
        parts
    }

    /// Runs for ever.
    pub async fn keep_clients_fresh(&self) {
        let trial = |side| {
            self.clusters.feeds().find(|(feed, ..)| feed.side() == side).map(|(.., pods)| pods.trial())
        };
        let clients = Side::BOTH
            .into_iter()
            .filter_map(|side| Some(self.clusters.api[side].keep_client_fresh(trial(side)?)));
        join_all(clients).await;
    }

    async fn report(&self) {
        let (outlets, demands) = (Outlets::default(), watch::Sender::<Demand>::default());
        let publish = async {
            let Some(name) = &self.settings.status_resource else { return };
            let (host, namespace) = (&self.clusters.api[Side::Host], &self.settings.home_namespace);
            let publisher = Publisher { host, namespace, name, repeats: &self.repeats };
            publisher
                .run(&demands, outlets.reports.subscribe(), || self.gate.read().leads(Instant::now()))
                .await;
        };
        tokio::join!(
            self.keep_refreshing(demands.subscribe(), &outlets),
            self.look_again(outlets.doubtful.subscribe()),
            events::record(&self.clusters.api[Side::Virtual], outlets.notices.subscribe()),
            publish,
        );
    }
}
