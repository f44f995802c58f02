//! `status`: both clusters compared once. The JSON and YAML shapes here are a public interface.

mod pod;
mod watch;

use std::{io, process::ExitCode};

use clap::{Args, builder::BoolishValueParser};
use serde::Serialize;

use self::pod::PodView;
use super::{
    Fatal,
    flags::{CommonFlags, NamespaceFlag},
    lookup::{IfAbsent, LookupError, is_plugin_dead, writer},
    memory::MemoryFlag,
    output::{OutputFlag, table},
    parsers,
    snapshot::{Found, PodName, Snapshot},
};
use crate::sync::{
    health::{NotReadyPod, Summary},
    pod::Side,
    text::printable,
};

#[derive(Args)]
pub struct Status {
    /// Explain one pod: a virtual pod's NAMESPACE/NAME, or a host pod's name, with or without its namespace
    #[arg(value_name = "POD", value_parser = parsers::pod)]
    pod: Option<PodName>,

    /// Then print a line for each change of that pod on either side, until stopped
    #[arg(short, long, value_parser = BoolishValueParser::new())]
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
    pub async fn execute(self) -> Result<ExitCode, Fatal> {
        if self.watch && self.pod.is_none() {
            return Err("--watch follows one pod; name it, as in: status --watch shop/web".into());
        }
        self.common.logs.start();
        let clusters = self.common.find(self.target.namespace.as_deref(), IfAbsent::Fail).await?;
        let snapshot = Snapshot::take(&clusters, self.memory.budget()?, self.pod.as_ref(), |_| {}).await?;
        let matched = snapshot.check_match(&clusters).await;
        let Some(pod) = &self.pod else {
            matched?;
            let (writer, said) = match writer(&clusters).await {
                Ok(writer) => (Some(writer.clone()), writer),
                Err(LookupError::Retryable(cause)) => (None, format!("none: {cause}")),
                Err(LookupError::Fatal(cause)) => (None, format!("not known: {cause}")),
            };
            let plugin_dead = writer.is_none() && is_plugin_dead(&clusters.api[Side::Virtual]).await;
            let in_sync = snapshot.summary.drifted == 0;
            let overview = Overview { in_sync, writer, plugin_dead, summary: &snapshot.summary };
            let tables = format!("{}\nWriter: {said}\n", overview.tables()?);
            return self.output.show(&overview, tables, in_sync && !plugin_dead);
        };
        let found = choose(snapshot.found, pod)?;
        let mut view = PodView::of(&found, &clusters, matched.err()).await;
        view.plugin_dead = is_plugin_dead(&clusters.api[Side::Virtual]).await;
        if !self.watch {
            return self.output.show(&view, view.tables()?, view.in_sync && !view.plugin_dead);
        }
        self.output.stream(&view, view.tables()? + "\n")?;
        watch::follow(&clusters, &found.key, &found.pods, &self.output).await?;
        Ok(ExitCode::SUCCESS)
    }
}

fn choose(mut found: Vec<Found>, name: &PodName) -> Result<Found, String> {
    if let Some(index) = found.iter().position(|found| found.named_side == Side::Virtual) {
        return Ok(found.swap_remove(index));
    }
    match (found.pop(), name) {
        (Some(only), _) if found.is_empty() => Ok(only),
        (Some(_), _) => {
            Err("host pods in several namespaces have that name; write NAMESPACE/NAME".to_owned())
        }
        (None, PodName::Namespaced(name)) => Err(format!("the vcluster has no pod {name}, on either side")),
        (None, PodName::OfHostPod(name)) => {
            Err(format!("the vcluster has no host pod {name}; for a virtual pod, write NAMESPACE/NAME"))
        }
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
    fn tables(&self) -> io::Result<String> {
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
        let mut text = table(header, [counts.map(|count| count.to_string())])?;
        let reasons = |pods: &[NotReadyPod]| -> Vec<_> {
            pods.iter().map(|pod| [pod.pod.clone(), pod.reason.clone()]).collect()
        };
        let all = |pods: &[String], reason: &str| {
            pods.iter().map(|pod| [printable(pod), reason.to_owned()]).collect()
        };
        let drifted: Vec<_> =
            s.drifted_pods.iter().map(|pod| [pod.pod.clone(), pod.fields.join(", ")]).collect();
        for (header, rows, total) in [
            (["NOT-READY", "REASON"], reasons(&s.not_ready_pods), s.not_ready),
            (["UNSCHEDULED", "REASON"], reasons(&s.unscheduled_pods), s.unscheduled),
            (["DRIFTED", "FIELDS"], drifted, s.drifted),
            (
                ["MISSING", "REASON"],
                all(&s.missing_pods, "it has no host pod; name it to see why"),
                s.missing_on_host,
            ),
            (
                ["ORPHANED", "REASON"],
                all(&s.orphaned_pods, "this host pod has no virtual pod"),
                s.orphaned_on_host,
            ),
            (["SKIPPED", "REASON"], all(&s.skipped_pods, "too large, or cannot be decoded"), s.skipped),
        ] {
            let more = usize::try_from(total).unwrap_or(0).saturating_sub(rows.len());
            if !rows.is_empty() {
                text += &format!("\n{}", table(header, rows)?);
            }
            if more > 0 {
                text += &format!("... and {more} more\n");
            }
        }
        Ok(text)
    }
}
