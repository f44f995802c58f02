//! `status`: both clusters compared once. The JSON and YAML shapes here are a public interface.

mod pod;
mod subject;
mod watch;
mod workload;

use std::process::ExitCode;

use clap::Args;
use futures::{StreamExt, stream};
use serde::Serialize;

use self::{
    pod::PodView,
    subject::{Kind, Subject},
    workload::WorkloadView,
};
use super::{
    Result,
    flags::{CommonFlags, NamespaceFlag},
    lookup::{IfAbsent, is_plugin_dead, writer},
    memory::MemoryFlag,
    output::{OutputFlag, table},
    snapshot::{Found, Snapshot},
};
use crate::{
    controller::task::Clusters,
    sync::{
        PodId, Side,
        health::{NotReadyPod, Summary},
        printable,
    },
};

const WATCH_NEEDS_A_POD: &str = "--watch follows one pod; name it, as in: status --watch shop/web";

#[derive(Args)]
pub struct Status {
    /// Explain one pod, by its name on either side or as NAMESPACE/NAME; or the pods of NAMESPACE/KIND/NAME, where the
    /// kind is deployment, statefulset or job
    #[arg(value_name = "POD")]
    subject: Option<Subject>,

    /// Then print a line for each change of that pod on either side, until stopped
    #[arg(short, long)]
    watch: bool,

    #[command(flatten)]
    target: NamespaceFlag,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    memory: MemoryFlag,

    #[command(flatten)]
    common: CommonFlags,
}

impl Status {
    pub async fn execute(self) -> Result<ExitCode> {
        if self.watch && self.subject.as_ref().is_none_or(|subject| subject.kind != Kind::Pod) {
            return Err(WATCH_NEEDS_A_POD.into());
        }
        self.common.logs.start();
        let clusters = self.common.find(self.target.namespace.as_deref(), IfAbsent::Fail).await?;
        let Some(mut subject) = self.subject.clone() else { return self.show_all(&clusters).await };
        while subject.kind == Kind::Pod {
            let is_wanted = |_, pod: &PodId| subject.is_pod(pod);
            let snapshot = Snapshot::take(&clusters, self.memory.budget()?, Some(&is_wanted), |_| {}).await?;
            match subject.other_reading() {
                Some(other) if snapshot.found.is_empty() => subject = other,
                _ => return self.show_pod(&clusters, snapshot, &subject).await,
            }
        }
        self.show_workload(&clusters, &subject).await
    }

    async fn show_all(&self, clusters: &Clusters) -> Result<ExitCode> {
        let budget = self.memory.budget()?;
        let (snapshot, writer) =
            tokio::join!(Snapshot::take(clusters, budget, None, |_| {}), writer(clusters));
        let snapshot = snapshot?;
        snapshot.check_match(clusters).await?;
        let (writer, said) = match writer {
            Ok(writer) => (Some(writer.clone()), writer),
            Err(cause) if cause.may_pass() => (None, format!("none: {cause}")),
            Err(cause) => (None, format!("not known: {cause}")),
        };
        let plugin_dead = writer.is_none() && is_plugin_dead(&clusters.api[Side::Virtual]).await;
        let in_sync = snapshot.summary.drifted == 0;
        let overview = Overview { in_sync, writer, plugin_dead, summary: &snapshot.summary };
        let tables = format!("{}\nWriter: {said}\n", overview.tables());
        self.output.show(&overview, tables, in_sync && !plugin_dead)
    }

    async fn show_pod(&self, clusters: &Clusters, snapshot: Snapshot, subject: &Subject) -> Result<ExitCode> {
        let mismatch = snapshot.check_match(clusters).await.err();
        let found = choose(snapshot.found, subject)?;
        let mut view = PodView::of(&found, clusters, mismatch).await;
        view.plugin_dead = is_plugin_dead(&clusters.api[Side::Virtual]).await;
        if !self.watch {
            return self.output.show(&view, view.tables(), view.in_sync && !view.plugin_dead);
        }
        self.output.stream(&view, view.tables() + "\n")?;
        watch::follow(clusters, &found.key, &found.pods, &self.output).await?;
        Ok(ExitCode::SUCCESS)
    }

    async fn show_workload(&self, clusters: &Clusters, subject: &Subject) -> Result<ExitCode> {
        if self.watch {
            return Err(WATCH_NEEDS_A_POD.into());
        }
        let (name, uids) = subject.pods(&clusters.api[Side::Virtual]).await?;
        let is_wanted = |side, pod: &PodId| side == Side::Virtual && uids.contains(&pod.uid);
        let snapshot = Snapshot::take(clusters, self.memory.budget()?, Some(&is_wanted), |_| {}).await?;
        snapshot.check_match(clusters).await?;
        let pods = stream::iter(&snapshot.found).map(|found| PodView::of(found, clusters, None)).buffered(16);
        let view = WorkloadView::of(name, pods.collect().await);
        self.output.show(&view, view.tables(), view.in_sync)
    }
}

/// NAMESPACE/NAME is first of all a virtual pod's, and a name alone a host pod's.
fn choose(mut found: Vec<Found>, subject: &Subject) -> Result<Found> {
    let is_named_first = |found: &Found| match subject.namespace {
        Some(_) => found.named_side == Side::Virtual,
        None => found.pods[Side::Host].as_ref().is_some_and(|host_pod| subject.is_pod(&host_pod.id)),
    };
    if found.iter().any(is_named_first) {
        found.retain(is_named_first);
    }
    let pods = printable(&found.iter().map(|found| found.key.to_string()).collect::<Vec<_>>().join(", "));
    let namespace = subject.namespace.as_ref().map(|namespace| format!("{namespace}/")).unwrap_or_default();
    match found.pop() {
        Some(only) if found.is_empty() || subject.namespace.is_some() => Ok(only),
        Some(_) => Err(format!("several pods have that name; write one of: {pods}").into()),
        None => Err(format!("the vcluster has no pod {namespace}{}, on either side", subject.name).into()),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Overview<'a> {
    in_sync: bool,
    writer: Option<String>,
    plugin_dead: bool,
    summary: &'a Summary,
}

impl Overview<'_> {
    fn tables(&self) -> String {
        let s = self.summary;
        let counts = [
            s.pairs,
            s.ready,
            s.not_ready,
            s.finished,
            s.drifted,
            s.missing_on_host,
            s.orphaned_on_host,
            s.duplicated_on_host,
        ];
        let header =
            ["PAIRS", "READY", "NOT-READY", "FINISHED", "DRIFTED", "MISSING", "ORPHANED", "DUPLICATED"];
        let mut text = table(header, [counts.map(|count| count.to_string())]);
        let reasons = |pods: &[NotReadyPod]| -> Vec<_> {
            pods.iter().map(|pod| [pod.pod.clone(), pod.reason.clone()]).collect()
        };
        let all = |pods: &[String], reason: &str| {
            pods.iter().map(|pod| [printable(pod), reason.to_owned()]).collect()
        };
        let drifted: Vec<_> =
            s.drifted_pods.iter().map(|pod| [pod.pod.clone(), pod.fields.join(", ")]).collect();
        let missing = all(&s.missing_pods, "it has no host pod; name it to see why");
        let orphaned = all(&s.orphaned_pods, "this host pod has no virtual pod");
        for (header, rows, total) in [
            (["NOT-READY", "REASON"], reasons(&s.not_ready_pods), s.not_ready),
            (["UNSCHEDULED", "REASON"], reasons(&s.unscheduled_pods), s.unscheduled),
            (["DRIFTED", "FIELDS"], drifted, s.drifted),
            (["MISSING", "REASON"], missing, s.missing_on_host),
            (["ORPHANED", "REASON"], orphaned, s.orphaned_on_host),
            (["SKIPPED", "REASON"], all(&s.skipped_pods, "too large, or cannot be decoded"), s.skipped),
        ] {
            let more = usize::try_from(total).unwrap_or(0).saturating_sub(rows.len());
            if !rows.is_empty() {
                text += &format!("\n{}", table(header, rows));
            }
            if more > 0 {
                text += &format!("... and {more} more\n");
            }
        }
        text
    }
}
