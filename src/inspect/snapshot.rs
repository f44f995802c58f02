//! Both clusters read once, and compared by the daemon's own cache, planner and scan.
//! Pods that do not fit the memory budget together are taken in parts, with one pair of lists for each.

use std::{
    cell::RefCell,
    hash::{BuildHasher, RandomState},
    ops::RangeInclusive,
};

use futures::future::try_join_all;
use serde::Deserialize;

use super::installation::label;
use crate::{
    client::{Scope, control_plane::Namespaced, retry_if_throttled},
    controller::task::{Clusters, now},
    leadership::Probe,
    report,
    sync::{
        ApiError,
        engine::{
            cache::{Cache, Key, State, Version},
            scan::{Scan, View},
        },
        health::{Summary, explain},
        plan::{Pair, Storable, Subject},
        pod::{MANAGED_BY, PerSide, Side},
        text::printable,
        watch::{Event, PodWatch},
    },
};

pub enum Found {
    /// With what differs.
    Pair(Box<Pair>, Vec<Subject>),
    /// Not synced, by design or not, and why.
    Unpaired { by_design: bool, reason: String },
}

#[derive(Default)]
pub struct Snapshot {
    pub summary: Summary,
    /// The pod that was asked for, if the virtual cluster has it.
    pub found: Option<Found>,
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
                let (pod, number) = (raw.to_pod().ok(), raw.version().unwrap_or_default());
                let put = self
                    .cache
                    .put(&Version { watch, id: &raw.id, number, pod: pod.as_ref(), deleted: false }, now());
                if !self.holds(&put.key) {
                    return self.cache.forget(&put.key);
                }
                put.skip.inspect(|why| report::skipped(watch.side(), &raw.id, *why));
                // The first of a pair is counted twice, until the next count.
                self.bytes += self.cache.record(&put.key).map_or(0, |record| record.bytes());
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
            self.bytes = self.cache.records_after(None).map(|(_, record)| record.bytes()).sum();
            if self.bytes <= self.budget / 10 * 9 || self.cache.records_after(None).nth(1).is_none() {
                return;
            }
            let (start, end) = (*self.range.start(), *self.range.end());
            if start == end {
                return;
            }
            self.range = start..=start.midpoint(end);
            let keys = self.cache.records_after(None).map(|(key, _)| key).filter(|key| !self.holds(key));
            keys.cloned().collect::<Vec<_>>().iter().for_each(|key| self.cache.forget(key));
        }
    }

    async fn read(self, clusters: &Clusters) -> Result<Self, ApiError> {
        let part = RefCell::new(self);
        let watches = (0..clusters.host_scopes.len()).map(PodWatch::Host).chain([PodWatch::Virtual]);
        let lists = watches.map(async |watch| {
            clusters.api[watch.side()]
                .list(&clusters.pods(watch), |event| part.borrow_mut().keep(watch, event))
                .await
        });
        try_join_all(lists).await?;
        let mut part = part.into_inner();

        let mut claims = Vec::new();
        for (key, record) in part.cache.records_after(None) {
            let State::Pair(pair) = record.state(None, false) else { continue };
            for name in pair.unresolved_claims() {
                let read = async || {
                    clusters.api[Side::Host].claim_virtual_name(&pair.host_pod.id.namespace, &name).await
                };
                let virtual_name = retry_if_throttled(read).await?;
                claims.push((key.clone(), name, virtual_name));
            }
        }
        for (key, name, virtual_name) in claims {
            part.cache.record_mut(&key).map(|record| record.claims.insert(name, virtual_name));
        }
        Ok(part)
    }
}

impl Snapshot {
    pub async fn take(
        clusters: &Clusters,
        budget: Option<usize>,
        wanted: Option<&Namespaced>,
        mut visit: impl FnMut(&Pair),
    ) -> Result<Self, ApiError> {
        let (mut snapshot, mut storable) = (Self::default(), PerSide::default());
        let (hasher, budget, mut range) = (RandomState::new(), budget.unwrap_or(usize::MAX), 0..=u32::MAX);
        let probe = clusters.api[Side::Virtual].probe_handover(true, &clusters.host_scopes).await;
        let beside_vcluster = matches!(probe, Probe::Present(_));
        let virtual_scheduler = matches!(probe, Probe::Present(answer) if answer.virtual_scheduler);
        loop {
            let part = Part { cache: Cache::default(), range, hasher: hasher.clone(), bytes: 0, budget };
            let Part { cache, range: read, .. } = part.read(clusters).await?;
            let mut scan = Scan::new(&cache, storable);
            let view = View {
                cache: &cache,
                writers: None,
                rules: Some(&clusters.rules),
                beside_vcluster,
                virtual_scheduler,
                now: now(),
            };
            snapshot.summary.merge(
                std::iter::repeat_with(|| scan.step(&view)).flatten().next().unwrap_or_default().summary,
            );
            storable = scan.storable().clone();
            for (key, record) in cache.records_after(None) {
                let state = record.state(None, beside_vcluster);
                snapshot.count(&state, &view, &mut visit);
                snapshot.has_host_pods |= record.cached(Side::Host).is_some();
                let is_wanted =
                    wanted.is_some_and(|pod| (&pod.namespace, &pod.name) == (&key.namespace, &key.name));
                if is_wanted && record.cached(Side::Virtual).is_some() {
                    snapshot.found = Some(explain(state, &view, &storable));
                }
            }
            let Some(next) = read.end().checked_add(1) else { return Ok(snapshot) };
            range = next..=next.saturating_add(read.end() - read.start());
        }
    }

    fn count(&mut self, state: &State, view: &View, visit: &mut impl FnMut(&Pair)) {
        match state {
            State::Pair(pair) => visit(pair),
            State::VirtualOnly(pod) if pod.is_terminating() || pod.status.is_finished() => {}
            State::VirtualOnly(pod) if explain::why_unscheduled(pod, view.virtual_scheduler).is_none() => {
                self.alone[Side::Virtual] += 1
            }
            State::HostOnly { terminating: false } => self.alone[Side::Host] += 1,
            _ => {}
        }
    }

    /// With no pair at all, the flags more likely name two clusters that have nothing to do with each other.
    pub async fn check_match(&self, clusters: &Clusters) -> Result<(), String> {
        #[derive(Deserialize)]
        struct Labelled {
            metadata: k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta,
        }
        let Clusters { api, vcluster, namespace, .. } = clusters;
        if self.summary.pairs + self.summary.skipped > 0 {
            return Ok(());
        }
        if self.alone[Side::Host] > 0 {
            return Err(format!(
                "none of the {} host pods of {vcluster} belongs to a pod in the virtual cluster at {}; \
                 is that another vcluster? Check --virtual-kubeconfig and --virtual-context",
                self.alone[Side::Host],
                api[Side::Virtual].server
            ));
        }
        if self.has_host_pods {
            return Ok(());
        }
        let control_planes =
            Scope::Namespace(namespace.clone()).pods(Some(format!("app=vcluster,release,!{MANAGED_BY}")));
        let pods: Vec<Labelled> = api[Side::Host].items(&control_planes).await.unwrap_or_default();
        let names: std::collections::BTreeSet<_> =
            pods.iter().map(|pod| label(&pod.metadata, "release")).collect();
        let looks_at_home = Scope::Namespace(namespace.clone()).is_within(&clusters.host_scopes);
        match names.first() {
            _ if names.contains(vcluster.as_str()) && (looks_at_home || self.alone[Side::Virtual] == 0) => {
                Ok(())
            }
            _ if names.contains(vcluster.as_str()) => Err(format!(
                "the virtual cluster has pods, but the host namespaces that were given have none of {vcluster}; \
                 did you mean --host-namespace {namespace}?"
            )),
            Some(other) => Err(format!(
                "the namespace {namespace} has no vcluster {vcluster}; did you mean --vcluster-name {}?",
                printable(other)
            )),
            None if self.alone[Side::Virtual] > 0 => Err(format!(
                "the virtual cluster has pods, but {namespace} on the host has none of a vcluster {vcluster}; \
                 check --vcluster-name, and -n or --host-namespace. `list -A` shows all vclusters"
            )),
            None => Ok(()),
        }
    }
}

fn explain(state: State, view: &View, storable: &PerSide<Storable>) -> Found {
    let (by_design, reason) = match state {
        State::Pair(pair) => {
            let updates = Side::BOTH.map(|side| pair.plan(side, view.rules, &storable[side]));
            let subjects = updates.into_iter().flatten().flat_map(|update| update.subjects).collect();
            return Found::Pair(pair, subjects);
        }
        State::AnotherControllers => {
            (true, "another controller syncs this pod (vcluster.loft.sh/controlled-by)".to_owned())
        }
        State::VirtualOnly(pod)
            if let Some(reason) = explain::why_unscheduled(&pod, view.virtual_scheduler) =>
        {
            (true, reason)
        }
        State::Skipped => (false, "this pod is skipped: it is too large, or cannot be decoded".to_owned()),
        _ => (false, "no host pod belongs to this pod".to_owned()),
    };
    Found::Unpaired { by_design, reason }
}
