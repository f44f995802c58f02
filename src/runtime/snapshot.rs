//! Both clusters read once, and compared by the daemon's own cache, planner and scan.

use std::cell::RefCell;

use futures::future::try_join_all;

use super::{Clusters, now};
use crate::{
    api::ApiError,
    cluster::retry_if_shed,
    engine::{
        cache::{Cache, State, Version},
        scan::{Scan, View},
    },
    health::{Summary, explain},
    plan::{Pair, Storable, Subject},
    pod::{PerSide, Side},
    report,
    watch::{Event, PodWatch},
};

pub struct Snapshot<'a> {
    clusters: &'a Clusters,
    cache: Cache,
    storable: PerSide<Storable>,
    pub summary: Summary,
}

pub enum Found {
    /// With what differs.
    Pair(Box<Pair>, Vec<Subject>),
    /// Not synced, by design or not, and why.
    Unpaired { by_design: bool, reason: String },
}

fn keep(cache: &mut Cache, watch: PodWatch, event: &Event) {
    match event {
        Event::ListStarted => cache.begin_list(watch),
        Event::Listed(raw) => {
            let (pod, number) = (raw.to_pod().ok(), raw.version().unwrap_or_default());
            let version = Version { watch, id: &raw.id, number, pod: pod.as_ref(), deleted: false };
            cache.put(&version, now()).skip.inspect(|why| report::skipped(watch.side(), &raw.id, *why));
        }
        Event::ListDone => drop(cache.end_list(watch, now())),
        _ => {}
    }
}

impl<'a> Snapshot<'a> {
    pub async fn take(clusters: &'a Clusters) -> Result<Self, ApiError> {
        let cache = RefCell::new(Cache::default());
        let watches = (0..clusters.host_scopes.len()).map(PodWatch::Host).chain([PodWatch::Virtual]);
        let lists = watches.map(async |watch| {
            let sink = |event: &Event| keep(&mut cache.borrow_mut(), watch, event);
            clusters.api[watch.side()].list(&clusters.pods(watch), sink).await
        });
        try_join_all(lists).await?;
        let mut cache = cache.into_inner();

        let mut claims = Vec::new();
        for (key, record) in cache.records_after(None) {
            let State::Pair(pair) = record.state(None, 0) else { continue };
            for name in pair.unresolved_claims() {
                let read = async || {
                    clusters.api[Side::Host].claim_virtual_name(&pair.host_pod.id.namespace, &name).await
                };
                let virtual_name = retry_if_shed(read).await?;
                claims.push((key.clone(), name, virtual_name));
            }
        }
        for (key, name, virtual_name) in claims {
            cache.record_mut(&key).map(|record| record.claims.insert(name, virtual_name));
        }

        let mut scan = Scan::new(PerSide::default());
        let view = View { cache: &cache, writers: None, rules: &clusters.rules, now: now() };
        let summary = loop {
            if let Some(findings) = scan.step(&view) {
                break findings.summary;
            }
        };
        Ok(Self { clusters, cache, storable: scan.storable().clone(), summary })
    }

    /// `None` if the virtual cluster has no such pod.
    pub fn find(&self, namespace: &str, name: &str) -> Option<Found> {
        let mut named =
            self.cache.records_after(None).filter(|(key, _)| key.namespace == namespace && key.name == name);
        let (_, record) = named.find(|(_, record)| record.cached(Side::Virtual).is_some())?;
        let (by_design, reason) = match record.state(None, now().wall.as_second()) {
            State::Pair(pair) => {
                let updates =
                    Side::BOTH.map(|side| pair.plan(side, &self.clusters.rules, &self.storable[side]));
                let subjects = updates.into_iter().flatten().flat_map(|update| update.subjects).collect();
                return Some(Found::Pair(pair, subjects));
            }
            State::AnotherControllers => {
                (true, "another controller syncs this pod (vcluster.loft.sh/controlled-by)".to_owned())
            }
            State::VirtualOnly(pod) if let Some(reason) = explain::why_unscheduled(&pod) => (true, reason),
            State::Skipped => {
                (false, "this pod is skipped: it is too large, or cannot be decoded".to_owned())
            }
            _ => (false, "no host pod belongs to this pod".to_owned()),
        };
        Some(Found::Unpaired { by_design, reason })
    }
}
