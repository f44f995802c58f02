//! Both clusters read once, and compared by the daemon's own store, planner and survey.

use futures::future::try_join_all;
use parking_lot::Mutex;
use tracing::warn;

use super::{
    Clusters,
    feeds::{TOO_LARGE, UNDECODABLE},
    store::{Now, Store},
    survey::Survey,
};
use crate::{
    cluster::ApiError,
    plan::{Pair, Subject},
    pod::{RawObject, Side},
    report::{Summary, explain},
};

pub struct Snapshot<'a> {
    clusters: &'a Clusters,
    store: Store,
    pub summary: Summary,
}

pub enum Found {
    /// With what differs.
    Pair(Box<Pair>, Vec<Subject>),
    /// Not synced, by design or not, and why.
    Unpaired { by_design: bool, reason: String },
}

impl<'a> Snapshot<'a> {
    pub async fn take(clusters: &'a Clusters) -> Result<Self, ApiError> {
        let store = Mutex::new(Store::default());
        let lists = clusters.feeds().map(async |(feed, _, collection)| {
            let keep = |raw: &RawObject| {
                let pod = raw.to_pod().map_err(|_| UNDECODABLE);
                if let Err(why) =
                    pod.and_then(|pod| store.lock().put(feed, &pod, Now::read()).map_err(|_| TOO_LARGE))
                {
                    warn!(cluster = feed.side().name(), pod = %raw.id, "{why}");
                }
            };
            clusters.api[feed.side()].list(&collection, keep).await
        });
        try_join_all(lists).await?;

        let keys: Vec<_> = store.lock().keys_after(None).cloned().collect();
        for key in keys {
            let Some(pair) = store.lock().pair(&key) else { continue };
            for name in pair.unresolved_claims() {
                let virtual_name =
                    clusters.api[Side::Host].claim_virtual_name(&pair.host_pod.id.namespace, &name).await?;
                store.lock().record_mut(&key).map(|record| record.claims.insert(name, virtual_name));
            }
        }
        let summary = Survey::take(&store, &clusters.rules).await.summary;
        Ok(Self { clusters, store: store.into_inner(), summary })
    }

    /// `None` if the virtual cluster has no such pod.
    pub fn find(&self, namespace: &str, name: &str) -> Option<Found> {
        let named = self.store.keys_after(None).filter(|key| key.namespace == namespace && key.name == name);
        let record = named
            .filter_map(|key| self.store.record(key))
            .find(|record| record.feed(Side::Virtual).is_some())?;
        let Some(pair) = record.pair() else {
            let by_design =
                explain::why_unpaired(&record.pod(Side::Virtual)?, record.pod(Side::Host).as_ref());
            let missing = || "no host pod belongs to this pod".to_owned();
            return Some(Found::Unpaired {
                by_design: by_design.is_some(),
                reason: by_design.unwrap_or_else(missing),
            });
        };
        let updates =
            Side::BOTH.map(|side| pair.plan(side, &self.clusters.rules, &self.store.storable[side]));
        let subjects = updates.into_iter().flatten().flat_map(|update| update.subjects).collect();
        Some(Found::Pair(Box::new(pair), subjects))
    }
}
