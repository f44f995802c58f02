//! `list`: one line a vcluster, from the host's objects alone, in a fixed number of requests.
//! The JSON and YAML shapes here are a public interface.

use std::{collections::BTreeMap, process::ExitCode};

use clap::{Args, builder::BoolishValueParser};
use k8s_openapi::{api::coordination::v1 as coordination, jiff::Timestamp};
use serde::Serialize;

use super::{
    Fatal,
    flags::HostFlags,
    lookup::{ControlPlane, ImageVersion, WorkloadObject, control_planes},
    output::{OutputFlag, table},
};
use crate::{
    client::{Cluster, Collection, retry_if_throttled},
    leadership::{self, Handover, Lease, Writer, lease_name},
    sync::{ApiError, Scope, health::State, parse, text::printable},
};

#[derive(Args)]
pub struct List {
    /// The namespace to look in; by default the context's
    #[arg(short, long, value_name = "NAME", value_parser = parse::namespace)]
    namespace: Option<String>,

    /// Look in every namespace
    #[arg(short = 'A', long, value_parser = BoolishValueParser::new())]
    all_namespaces: bool,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    host: HostFlags,
}

#[derive(Serialize)]
struct Listing {
    vclusters: Vec<Row>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    namespace: String,
    name: String,
    handover: Handover,
    state: State,
    writer: Option<String>,
    /// When the daemon that writes took the Lease. If none writes, when the Lease was last renewed.
    since: Option<Timestamp>,
    /// The release of the daemon that writes, as it has recorded on the Lease. For the fallback, the plugin's version.
    writer_version: Option<String>,
    /// The tag or digest of the plugin's image.
    plugin_version: Option<String>,
    /// Why a vcluster is frozen, as far as the host's objects show.
    cause: Option<String>,
}

impl List {
    pub async fn execute(self) -> Result<ExitCode, Fatal> {
        let host = self.host.open().await?;
        let namespace = self.namespace.unwrap_or_else(|| host.namespace.clone());
        let scope = if self.all_namespaces { Scope::All } else { Scope::Namespace(namespace) };
        let (vclusters, now) = retry_if_throttled(async || rows(&host, &scope).await).await?;
        let cells = |row: &Row| {
            let since = row.since.map(|since| age(now.as_second() - since.as_second()));
            let [writer, since, writer_version, plugin_version] =
                [row.writer.clone(), since, row.writer_version.clone(), row.plugin_version.clone()]
                    .map(|cell| cell.unwrap_or_else(|| "<none>".to_owned()));
            let [handover, state] = [row.handover.into(), row.state.into()].map(|name: &str| name.to_owned());
            [
                row.namespace.clone(),
                row.name.clone(),
                handover,
                state,
                writer,
                since,
                writer_version,
                plugin_version,
            ]
        };
        let mut text = match &scope {
            Scope::Namespace(name) if vclusters.is_empty() => {
                format!("No vcluster in the namespace {name}. Try -A.\n")
            }
            _ => table(
                [
                    "NAMESPACE",
                    "NAME",
                    "HAND-OVER",
                    "STATE",
                    "WRITER",
                    "SINCE",
                    "WRITER-VERSION",
                    "PLUGIN-VERSION",
                ],
                vclusters.iter().map(cells),
            )?,
        };
        for Row { namespace, name, cause, .. } in &vclusters {
            if let Some(cause) = cause {
                text += &format!(
                    "\n{namespace}/{name} is frozen: {cause}. Run: pod-status-syncer check -n {namespace}\n"
                );
            }
        }
        let none_frozen = vclusters.iter().all(|row| row.state != State::Frozen);
        self.output.show(&Listing { vclusters }, text, none_frozen)
    }
}

/// Also returns the time by the host's clock.
async fn rows(host: &Cluster, scope: &Scope) -> Result<(Vec<Row>, Timestamp), ApiError> {
    let leases = Collection::of::<coordination::Lease>(scope).fields("metadata.namespace!=kube-node-lease");
    let (workloads, control_planes, leases, now) = tokio::try_join!(
        WorkloadObject::of_vclusters(host, scope),
        control_planes(host, scope),
        host.items::<Lease>(&leases),
        host.time()
    )?;
    let name = |lease: &Lease| lease.metadata.namespace.clone().zip(lease.metadata.name.clone());
    let leases: BTreeMap<_, _> = leases.iter().filter_map(|lease| Some((name(lease)?, lease))).collect();
    let mut rows = Vec::new();
    for workload in &workloads {
        let (namespace, name) = (workload.namespace().to_owned(), workload.release().to_owned());
        let lease = leases.get(&(namespace.clone(), lease_name(&name)));
        let holder = lease.and_then(|lease| lease.writer(now));
        let pods = control_planes.get(&(namespace.clone(), name.clone()));
        // While no pod can run, the pods that would run count.
        let handover = pods.and_then(|pods| pods.handover(now)).unwrap_or(workload.handover());
        let fallback = pods.and_then(ControlPlane::fallback);
        let writer = match (holder, &fallback) {
            (Some(_), _) => Writer::Daemon,
            (None, Some(_)) => Writer::Fallback,
            (None, None) => Writer::Nobody,
        };
        let state = leadership::state(workload.spec.replicas == Some(0), handover, writer);
        let plugin_version =
            workload.plugin_image().and_then(ImageVersion::of).map(|version| version.to_string());
        let (writer, since, writer_version) = match (state, lease) {
            (State::NotAdopted, _) => (Some("vcluster".to_owned()), None, None),
            (State::Syncing, Some(lease)) => (
                holder.map(ToString::to_string),
                lease.acquired,
                lease.record.version.as_deref().map(printable),
            ),
            (State::Fallback, _) => (fallback, lease.and_then(|lease| lease.renewed), plugin_version.clone()),
            (State::Frozen, _) => (None, lease.and_then(|lease| lease.renewed), None),
            _ => (None, None, None),
        };
        let is_held = lease.is_some_and(|lease| lease.is_renewed(now));
        let cause = (state == State::Frozen).then(|| why_frozen(workload, handover, is_held));
        rows.push(Row {
            namespace,
            name,
            handover,
            state,
            writer,
            since,
            writer_version,
            plugin_version,
            cause,
        });
    }
    rows.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    Ok((rows, now))
}

fn why_frozen(workload: &WorkloadObject, handover: Handover, is_held: bool) -> String {
    if workload.status.ready_replicas == 0 || handover == Handover::WithFallback {
        "vcluster has no pod that is Ready".to_owned()
    } else if is_held {
        "the Lease's holder cannot write all pods, and its log says why".to_owned()
    } else {
        "no daemon renews the Lease, and the plugin has no fallback".to_owned()
    }
}

/// As kubectl shows an age.
fn age(seconds: i64) -> String {
    let mut units = [("d", 86_400), ("h", 3600), ("m", 60)].into_iter();
    let (unit, length) = units.find(|(_, length)| seconds >= 2 * length).unwrap_or(("s", 1));
    format!("{}{unit}", seconds.max(0) / length)
}
