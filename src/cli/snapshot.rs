//! Both clusters read once, and compared by the daemon's own cache, planner and scan.
//! Pods that do not fit the memory budget together are taken in parts, with one pair of lists for each.

use std::{
    cell::RefCell,
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
};

use futures::future::try_join_all;

use super::{Error, Result, lookup::ControlPlane};
use crate::{
    controller::{
        Config, WatchId,
        task::{Clusters, now},
    },
    sync::{
        Pair, PerSide, Pod, PodId, Scope, Side,
        engine::{
            cache::{Cache, Entry, EntryState, Key, PodVersion},
            scan::{Scan, View},
        },
        health::Summary,
        plan::claims,
        printable,
        watch::{Event, PodWatch},
    },
};

/// Says whether a pod of that side is asked about.
pub type Wanted<'a> = &'a dyn Fn(Side, &PodId) -> bool;

pub struct Found {
    /// The side whose pod has the name that was asked for.
    pub named_side: Side,
    /// The virtual pod, whether or not it exists.
    pub key: Key,
    pub pods: PerSide<Option<Pod>>,
    pub state: EntryState,
    /// Whether vcluster makes a host pod only for a pod that has a node.
    pub virtual_scheduler: bool,
}

#[derive(Default)]
pub struct Snapshot {
    pub summary: Summary,
    /// The pods that were asked about.
    pub found: Vec<Found>,
    /// Pods that should have a counterpart and have none, however young they are.
    alone: PerSide<usize>,
    has_host_pods: bool,
}

/// The pods whose virtual UID hashes into a range, which is halved whenever they outgrow the budget.
struct Part {
    cache: Cache,
    range: RangeInclusive<u32>,
    hasher: RandomState,
    bytes: usize,
    budget: usize,
}

impl Part {
    fn holds(&self, key: &Key) -> bool {
        self.range.contains(&(self.hasher.hash_one(&key.uid) as u32))
    }

    fn keep(&mut self, watch: PodWatch, event: &Event) {
        match event {
            Event::ListStarted => self.cache.begin_list(watch),
            Event::Listed(raw) => {
                let pod = raw.to_pod().ok();
                let number = raw.version().unwrap_or_default();
                let version = PodVersion { watch, id: &raw.id, number, pod: pod.as_ref(), deleted: false };
                let put = self.cache.put(&version, now());
                if !self.holds(&put.key) {
                    return self.cache.forget(&put.key);
                }
                // The first pod of a pair is counted twice here, until `make_room` counts again.
                self.bytes += self.cache.entry(&put.key).map_or(0, |entry| entry.bytes());
                if self.bytes > self.budget {
                    self.make_room();
                }
            }
            Event::ListDone => drop(self.cache.end_list(watch, now())),
            _ => {}
        }
    }

    fn make_room(&mut self) {
        loop {
            self.bytes = self.cache.entries().map(|(_, entry)| entry.bytes()).sum();
            let (start, end) = self.range.clone().into_inner();
            let cannot_be_halved = start == end || self.cache.entries().nth(1).is_none();
            if self.bytes <= self.budget / 10 * 9 || cannot_be_halved {
                return;
            }
            self.range = start..=start.midpoint(end);
            let keys = self.cache.entries().map(|(key, _)| key).filter(|key| !self.holds(key));
            keys.cloned().collect::<Vec<_>>().iter().for_each(|key| self.cache.forget(key));
        }
    }

    async fn read(self, clusters: &Clusters) -> Result<Self> {
        let part = RefCell::new(self);
        let watches = (0..clusters.config.host_scopes.len()).map(PodWatch::Host).chain([PodWatch::Virtual]);
        let lists = watches.map(async |watch| {
            let keep = |event: &Event| part.borrow_mut().keep(watch, event);
            clusters.collection(WatchId::Pods(watch)).list(&clusters.api[watch.side()], keep).await
        });
        try_join_all(lists).await?;
        let mut part = part.into_inner();

        let host = &clusters.api[Side::Host];
        let mut claims = Vec::new();
        for (key, entry) in part.cache.entries() {
            let EntryState::Pair(pair) = entry.state(None, false) else { continue };
            for name in claims::unresolved(&pair) {
                let virtual_name = host.claim_virtual_name(&pair.host_pod.id.namespace, &name).await?;
                claims.push((key.clone(), name, virtual_name));
            }
        }
        for (key, name, virtual_name) in claims {
            part.cache.entry_mut(&key).map(|entry| entry.claims.insert(name, virtual_name));
        }
        Ok(part)
    }
}

impl Snapshot {
    pub async fn take(
        clusters: &Clusters,
        budget: Option<usize>,
        wanted: Option<Wanted<'_>>,
        mut visit: impl FnMut(&Pair),
    ) -> Result<Self> {
        // A failed probe does not show that there is no plugin, and a field that waits for vcluster would then look drifted.
        let plugin = clusters.api[Side::Virtual].probe().await.unwrap_or(Some(Default::default()));
        let beside_vcluster = plugin.is_some();
        let virtual_scheduler = plugin.is_some_and(|plugin| plugin.virtual_scheduler);
        let budget = budget.unwrap_or(usize::MAX);
        let hasher = RandomState::new();
        let mut snapshot = Self::default();
        let mut range = 0..=u32::MAX;
        loop {
            let part = Part { cache: Cache::default(), range, hasher: hasher.clone(), bytes: 0, budget };
            let Part { cache, range: read, .. } = part.read(clusters).await?;
            let rules = &clusters.config.rules;
            let view =
                View { cache: &cache, outboxes: None, rules, beside_vcluster, virtual_scheduler, now: now() };
            let mut scan = Scan::new(&cache, snapshot.summary);
            let findings = std::iter::repeat_with(|| scan.step(&view)).flatten().next().unwrap_or_default();
            snapshot.summary = findings.summary;
            snapshot.alone = PerSide::from_fn(|side| snapshot.alone[side] + findings.alone[side]);
            for (key, entry) in cache.entries() {
                let state = entry.state(None, beside_vcluster);
                if let EntryState::Pair(pair) = &state {
                    visit(pair);
                }
                snapshot.has_host_pods |= entry.cached(Side::Host).is_some();
                if let Some(named_side) = wanted.and_then(|wanted| named_side(wanted, key, entry)) {
                    let pods = PerSide::from_fn(|side| entry.pod(side));
                    let key = key.clone();
                    snapshot.found.push(Found { named_side, key, pods, state, virtual_scheduler });
                }
            }
            let Some(next) = read.end().checked_add(1) else { return Ok(snapshot) };
            range = next..=next.saturating_add(read.end() - read.start());
        }
    }

    /// With no pair at all, the flags more likely name two clusters that have nothing to do with each other.
    pub async fn check_match(&self, clusters: &Clusters) -> Result<()> {
        let Clusters { api, config: Config { vcluster, namespace, host_scopes, .. } } = clusters;
        if self.summary.pairs + self.summary.skipped > 0 {
            return Ok(());
        }
        if self.alone[Side::Host] > 0 {
            return Err(Error::Invalid(format!(
                "none of the {} host pods of {vcluster} belongs to a pod in the virtual cluster at {}; \
                 is that another vcluster? Check --virtual-kubeconfig and --virtual-context",
                self.alone[Side::Host],
                api[Side::Virtual].server
            )));
        }
        if self.has_host_pods {
            return Ok(());
        }
        let own_namespace = Scope::Namespace(namespace.clone());
        let found = ControlPlane::all(&api[Side::Host], &own_namespace).await.unwrap_or_default();
        let names: Vec<_> = found.into_keys().map(|(_, name)| name).collect();
        let has_pods = self.alone[Side::Virtual] > 0;
        let mismatch = match (names.contains(vcluster), names.first()) {
            (true, _) if has_pods && !own_namespace.is_within(host_scopes) => format!(
                "the virtual cluster has pods, but the host namespaces that were given have none of {vcluster}; \
                 did you mean --host-namespace {namespace}?"
            ),
            (false, Some(other)) => format!(
                "the namespace {namespace} has no vcluster {vcluster}; did you mean --vcluster-name {}?",
                printable(other)
            ),
            (false, None) if has_pods => format!(
                "the virtual cluster has pods, but {namespace} on the host has none of a vcluster {vcluster}; \
                 check --vcluster-name, and -n or --host-namespace. `list -A` shows all vclusters"
            ),
            _ => return Ok(()),
        };
        Err(mismatch.into())
    }
}

fn named_side(wanted: Wanted, key: &Key, entry: &Entry) -> Option<Side> {
    if entry.cached(Side::Virtual).is_some() && wanted(Side::Virtual, key) {
        return Some(Side::Virtual);
    }
    wanted(Side::Host, &entry.cached(Side::Host)?.id()?).then_some(Side::Host)
}
