//! `list`: one line a vcluster, from the host's objects alone, with no request for any one vcluster.
//! The JSON and YAML shapes here are a public interface.

use std::{collections::BTreeMap, process::ExitCode};

use clap::Args;
use k8s_openapi::{
    api::{coordination::v1 as coordination, core::v1::Namespace},
    jiff::Timestamp,
};
use serde::Serialize;

use super::{
    Result,
    flags::HostFlags,
    lookup::{ControlPlane, Daemon, WorkloadObject},
    output::{OutputFlag, table},
};
use crate::{
    client::{Cluster, Collection},
    leadership::{self, Handover, HandoverFault, Lease, WrittenBy, lease_name},
    sync::{ApiError, Rules, Scope, Verb, health::State, parse, printable, release::ImageVersion},
};

const HEADER: [&str; 9] = [
    "NAMESPACE",
    "NAME",
    "HAND-OVER",
    "STATE",
    "WRITER",
    "SINCE",
    "WRITER-VERSION",
    "PLUGIN-VERSION",
    "VCLUSTER-VERSION",
];

#[derive(Args)]
pub struct List {
    /// The namespace to look in; by default the context's
    #[arg(short, long, value_name = "NAME", value_parser = parse::namespace)]
    namespace: Option<String>,

    /// Look in every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    host: HostFlags,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Listing {
    vclusters: Vec<Row>,
    /// Daemons whose vcluster is gone.
    orphaned_daemons: Vec<Orphan>,
    /// By the host's clock.
    #[serde(skip)]
    now: Timestamp,
}

#[derive(Serialize)]
struct Orphan {
    namespace: String,
    /// Of its Deployment.
    name: String,
    /// NAMESPACE/NAME.
    vcluster: String,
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
    vcluster_version: Option<String>,
    /// The rules in force, as the Lease shows them.
    rules: Option<Rules>,
    /// What is wrong, as far as the host's objects show.
    cause: Option<String>,
    #[serde(skip)]
    cure: Option<String>,
}

impl List {
    pub async fn execute(self) -> Result<ExitCode> {
        let host = self.host.open().await?;
        let namespace = self.namespace.clone().unwrap_or_else(|| host.namespace.clone());
        let scope = if self.all_namespaces { Scope::All } else { Scope::Namespace(namespace.clone()) };
        let listing = self.read(&host, &scope).await?;
        let mut text = if listing.vclusters.is_empty() && !self.all_namespaces {
            let call = Collection::of::<Namespace>(&Scope::All).call(Verb::Get, &namespace);
            if host.send(&call).await.is_err_and(|error| error.is_not_found()) {
                let hint = "`list -A` shows where vclusters are";
                return Err(format!("the host has no namespace {namespace}; {hint}").into());
            }
            format!("No vcluster in the namespace {namespace}. Try -A.\n")
        } else {
            table(HEADER, listing.vclusters.iter().map(|row| row.cells(listing.now)))
        };
        for Row { namespace, name, state, cause, cure, .. } in &listing.vclusters {
            let Some(cause) = cause else { continue };
            let check = self.host.command_line(&["pod-status-syncer", "check", "-n", namespace]);
            let cure = cure.clone().unwrap_or(format!("run: {check}"));
            let verdict = if *state == State::Frozen { " is frozen" } else { "" };
            text += &format!("\n{namespace}/{name}{verdict}: {cause}; {cure}\n");
        }
        for Orphan { namespace, name, vcluster } in &listing.orphaned_daemons {
            text += &format!(
                "\nThe daemon {namespace}/{name} serves {vcluster}, which is gone; uninstall its release.\n"
            );
        }
        let all_are_well = listing.vclusters.iter().all(|row| row.cause.is_none());
        self.output.show(&listing, text, all_are_well)
    }

    async fn read(&self, host: &Cluster, scope: &Scope) -> Result<Listing, ApiError> {
        let leases =
            Collection::of::<coordination::Lease>(scope).fields("metadata.namespace!=kube-node-lease");
        let (workloads, mut control_planes, daemons, leases, now) = tokio::try_join!(
            WorkloadObject::of_vclusters(host, scope),
            ControlPlane::all(host, scope),
            Daemon::of_charts(host, scope),
            leases.items::<Lease>(host),
            host.time()
        )?;
        let name = |lease: &Lease| lease.metadata.namespace.clone().zip(lease.metadata.name.clone());
        let mut leases: BTreeMap<_, _> =
            leases.into_iter().filter_map(|lease| Some((name(&lease)?, lease))).collect();
        let mut vclusters = Vec::new();
        for workload in &workloads {
            let namespace = workload.namespace().to_owned();
            let name = workload.release().to_owned();
            let lease = leases.remove(&(namespace.clone(), lease_name(&name))).unwrap_or_default();
            let pods = control_planes.remove(&(namespace, name)).unwrap_or_default();
            let mut row = Row::of(workload, &pods, &lease, now);
            if let Some((cause, cure)) = pods.failed_start(workload, &self.host) {
                (row.cause, row.cure) = (Some(cause), Some(cure));
            }
            vclusters.push(row);
        }
        vclusters.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));

        let mut orphaned_daemons = Vec::new();
        for daemon in &daemons {
            let Some((its_namespace, name)) = daemon.vcluster() else { continue };
            let was_searched = scope.namespace().is_none_or(|searched| searched == its_namespace);
            let exists = vclusters.iter().any(|row| row.namespace == its_namespace && row.name == name);
            if was_searched && !exists {
                let vcluster = format!("{its_namespace}/{name}");
                let namespace = daemon.workload.namespace().to_owned();
                let name = daemon.workload.name().to_owned();
                orphaned_daemons.push(Orphan { namespace, name, vcluster });
            }
        }
        Ok(Listing { vclusters, orphaned_daemons, now })
    }
}

impl Row {
    fn of(workload: &WorkloadObject, pods: &ControlPlane, lease: &Lease, now: Timestamp) -> Self {
        // While no pod can run, the pods that would run count.
        let handover = pods.handover(now).unwrap_or(workload.handover());
        let writer = match (lease.writer(now), pods.fallback()) {
            (Some(_), _) => WrittenBy::Daemon,
            (None, Some(_)) => WrittenBy::Fallback,
            (None, None) if lease.is_changing_hands(now) => WrittenBy::Daemon,
            (None, None) => WrittenBy::Nobody,
        };
        let state = leadership::state(workload.is_scaled_to_zero(), handover, lease.plugin.is_some(), writer);
        let plugin_version =
            workload.plugin_image().and_then(ImageVersion::of).map(|version| version.to_string());
        let (writer, since, writer_version) = match state {
            State::NotAdopted | State::Lost => (Some("vcluster".to_owned()), None, None),
            State::Syncing => {
                let daemon = lease.writer(now).map(ToString::to_string);
                (daemon, lease.acquired, lease.record.version.as_deref().map(printable))
            }
            State::Fallback => (pods.fallback(), lease.renewed, plugin_version.clone()),
            State::Frozen => (None, lease.renewed, None),
            _ => (None, None, None),
        };
        let cause = match state {
            State::Frozen => Some(why_frozen(workload, handover, lease.is_renewed(now)).to_owned()),
            State::Lost => Some(HandoverFault::Lost.to_string()),
            _ => pods.why_rules_are_unknown(),
        };
        let rules = match (handover, lease.record.rules.read(), lease.plugins_rules().read()) {
            (Handover::None | Handover::Partial, ..) => None,
            (_, of_daemon, of_plugin) => of_daemon.zip(of_plugin).map(|(one, other)| one.plus(&other)),
        };
        Self {
            namespace: workload.namespace().to_owned(),
            name: workload.release().to_owned(),
            handover,
            state,
            writer,
            since,
            writer_version,
            plugin_version,
            vcluster_version: workload.vcluster_version().map(|version| version.to_string()),
            rules,
            cause,
            cure: None,
        }
    }

    fn cells(&self, now: Timestamp) -> [String; HEADER.len()] {
        let since = self.since.map(|since| age(now.as_second() - since.as_second()));
        let cells = [
            Some(self.namespace.as_str()),
            Some(&self.name),
            Some(self.handover.into()),
            Some(self.state.into()),
            self.writer.as_deref(),
            since.as_deref(),
            self.writer_version.as_deref(),
            self.plugin_version.as_deref(),
            self.vcluster_version.as_deref(),
        ];
        cells.map(|cell| cell.unwrap_or("<none>").to_owned())
    }
}

fn why_frozen(workload: &WorkloadObject, handover: Handover, is_held: bool) -> &'static str {
    if workload.status.ready_replicas == 0 || handover == Handover::WithFallback {
        "vcluster has no pod that is Ready"
    } else if is_held {
        "the Lease's holder cannot write all pods, and its log says why"
    } else {
        "no daemon renews the Lease, and the plugin has no fallback"
    }
}

/// As kubectl shows an age.
fn age(seconds: i64) -> String {
    let mut units = [("d", 86_400), ("h", 3600), ("m", 60)].into_iter();
    let (unit, length) = units.find(|(_, length)| seconds >= 2 * length).unwrap_or(("s", 1));
    format!("{}{unit}", seconds.max(0) / length)
}
