//! All vclusters on a host, from the host's objects alone, in a fixed number of requests.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::ObjectMeta, jiff::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::installation::{Workload, label};
use crate::{
    client::{Cluster, Scope, chart_release, watch::Collection},
    leadership::{ControlPlanePod, DaemonPod, LeaseExt, lease_name},
    sync::{
        ApiError,
        health::State,
        pod::{MANAGED_BY, RawObject},
        text::printable,
    },
};

#[derive(Clone, Copy, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Handover {
    None,
    /// Some of its pods have the plugin.
    Partial,
    Plugin,
    WithFallback,
}

/// Its JSON is a public interface.
#[derive(Serialize)]
pub struct Row {
    pub namespace: String,
    pub name: String,
    pub handover: Handover,
    pub state: State,
    pub writer: Option<String>,
    /// When the writer took the Lease. For a frozen vcluster, when it was last renewed.
    pub since: Option<Timestamp>,
}

/// By namespace, and by name or by the label `release`.
type Index<T> = BTreeMap<(String, String), Vec<T>>;

async fn pods<T>(
    host: &Cluster,
    scope: &Scope,
    labels: &str,
    read: fn(&RawObject) -> Option<T>,
) -> Result<Index<(String, T)>, ApiError> {
    #[derive(Deserialize)]
    struct Labelled {
        metadata: ObjectMeta,
    }
    let mut index = Index::new();
    for json in
        host.items::<Box<RawValue>>(&scope.pods(Some(format!("{labels},release,!{MANAGED_BY}")))).await?
    {
        let (Ok(raw), Ok(Labelled { metadata })) =
            (RawObject::new(json.get().as_bytes()), serde_json::from_str(json.get()))
        else {
            continue;
        };
        let key = (raw.id.namespace.clone(), label(&metadata, "release").to_owned());
        index.entry(key).or_default().extend(read(&raw).map(|pod| (raw.id.name.clone(), pod)));
    }
    Ok(index)
}

async fn control_planes(host: &Cluster, scope: &Scope) -> Result<Index<(String, ControlPlanePod)>, ApiError> {
    pods(host, scope, "app=vcluster", |raw| Some(ControlPlanePod::of(raw))).await
}

pub async fn handover_of(host: &Cluster, workload: &Workload) -> Result<Handover, ApiError> {
    let key = (workload.namespace().to_owned(), workload.release().to_owned());
    let pods = control_planes(host, &Scope::Namespace(key.0.clone())).await?.remove(&key);
    Ok(handover(workload, &pods.unwrap_or_default()))
}

pub async fn rows(host: &Cluster, scope: &Scope) -> Result<(Vec<Row>, Timestamp), ApiError> {
    let mut leases = Collection::of("apis/coordination.k8s.io/v1", "leases", scope, None);
    leases.selector = Some(("fieldSelector", "metadata.namespace!=kube-node-lease".to_owned()));
    let (workloads, control_planes, daemons, leases, now) = tokio::try_join!(
        Workload::of_vclusters(host, scope),
        control_planes(host, scope),
        pods(host, scope, "app.kubernetes.io/component=daemon", DaemonPod::of),
        host.items::<Lease>(&leases),
        host.time()
    )?;
    let name = |lease: &Lease| lease.metadata.namespace.clone().zip(lease.metadata.name.clone());
    let leases: BTreeMap<_, _> = leases.iter().filter_map(|lease| Some((name(lease)?, lease))).collect();
    let row = |workload: &Workload| {
        let key = |name: String| (workload.namespace().to_owned(), name);
        let control_plane =
            control_planes.get(&key(workload.release().to_owned())).map_or(&[][..], Vec::as_slice);
        let daemons = daemons.get(&key(chart_release(workload.release()))).map_or(&[][..], Vec::as_slice);
        Row::of(
            workload,
            handover(workload, control_plane),
            daemons,
            leases.get(&key(lease_name(workload.release()))).copied(),
            now,
        )
    };
    let mut rows: Vec<_> = workloads.iter().map(row).collect();
    rows.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    Ok((rows, now))
}

/// By the pods that run, or with none by those that would.
fn handover(workload: &Workload, pods: &[(String, ControlPlanePod)]) -> Handover {
    let has = |kind| pods.iter().any(|(_, pod)| *pod == kind);
    let [plain, with_fallback] = [false, true].map(|fallback| has(ControlPlanePod::Plugin { fallback }));
    match (has(ControlPlanePod::Stock), plain, with_fallback) {
        (true, false, false) => Handover::None,
        (true, ..) => Handover::Partial,
        (_, _, true) => Handover::WithFallback,
        (_, true, _) => Handover::Plugin,
        _ if workload.has_fallback() => Handover::WithFallback,
        _ if workload.plugin().is_some() => Handover::Plugin,
        _ => Handover::None,
    }
}

impl Row {
    fn of(
        workload: &Workload,
        handover: Handover,
        daemons: &[(String, DaemonPod)],
        lease: Option<&Lease>,
        now: Timestamp,
    ) -> Self {
        let spec = lease.and_then(|lease| lease.spec.as_ref());
        let [acquired, renewed] = [
            spec.and_then(|spec| spec.acquire_time.as_ref()),
            spec.and_then(|spec| spec.renew_time.as_ref()),
        ]
        .map(|time| time.map(|time| time.0));
        let is_alive = |lease: &&Lease| {
            let age = renewed.map(|renewed| now.duration_since(renewed).as_secs_f64());
            age.is_some_and(|age| age <= lease.duration().as_secs_f64())
                && lease.holder_writes() != Some(false)
        };
        let holder = lease.filter(is_alive).and_then(LeaseExt::holder);
        let unelected =
            daemons.iter().find(|(_, daemon)| daemon.writes_unelected(handover == Handover::WithFallback));
        let (state, writer, since) = match (handover, holder, unelected) {
            _ if workload.spec.replicas == Some(0) => (State::ScaledToZero, None, None),
            (Handover::None, ..) => (State::NotAdopted, Some("vcluster".to_owned()), None),
            (Handover::Partial, ..) => (State::RollingOut, None, None),
            (_, Some(holder), _) => {
                let state = if holder.is_fallback() { State::Fallback } else { State::Syncing };
                (state, Some(printable(&holder.describe())), acquired)
            }
            (.., Some((pod, _))) => (State::Syncing, Some(format!("daemon/{pod}")), None),
            _ => (State::Frozen, None, renewed),
        };
        Self {
            namespace: workload.namespace().to_owned(),
            name: workload.release().to_owned(),
            handover,
            state,
            writer,
            since,
        }
    }
}
