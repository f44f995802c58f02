//! `status`: both clusters compared once. The JSON and YAML shapes here are a public interface.

use std::{io, process::ExitCode};

use clap::Args;
use serde::Serialize;

use super::{
    Fatal,
    flags::{CommonFlags, NamespaceFlag},
    lookup::{IfAbsent, LookupError, is_plugin_dead, writer},
    memory::MemoryFlag,
    output::{OutputFlag, table},
    parsers,
    snapshot::{Found, Snapshot},
};
use crate::{
    client::NamespacedName,
    sync::{
        health::{NotReadyPod, Summary, explain},
        plan::{Owner, Pair, Rules, Subject},
        pod::{Pod, Side},
        text::printable,
    },
};

#[derive(Args)]
pub struct Status {
    /// Explain one virtual pod
    #[arg(value_name = "NAMESPACE/POD", value_parser = parsers::namespaced)]
    pod: Option<NamespacedName>,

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
        let pod = pod.to_string();
        let view = match snapshot.found {
            Some(Found::Pair(pair, differing)) => {
                PodView::of(&pair, &differing, clusters.config.rules.as_ref())
            }
            Some(Found::Unpaired { by_design, reason }) => {
                let reason = match matched {
                    Err(hint) if !by_design => format!("{reason}; {hint}"),
                    _ => reason,
                };
                PodView { pod, reason: Some(reason), in_sync: by_design, ..PodView::default() }
            }
            None => return Err(format!("the virtual cluster has no pod {pod}; give its virtual name").into()),
        };
        self.output.show(&view, view.tables()?, view.in_sync)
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
                all(&s.missing_pods, "it has no host pod; see its Events"),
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

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct PodView {
    pod: String,
    host_pod: Option<String>,
    ready: bool,
    /// Why the pod is not Ready.
    reason: Option<String>,
    in_sync: bool,
    drifted_fields: Vec<String>,
    conditions: Vec<ConditionView>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ConditionView {
    r#type: String,
    owner: Owner,
    r#virtual: Option<String>,
    host: Option<String>,
    readiness_gate: bool,
    in_sync: bool,
}

impl PodView {
    fn of(pair: &Pair, differing: &[Subject], rules: Option<&Rules>) -> Self {
        let (v, h) = (&pair.virtual_pod, &pair.host_pod);
        let condition = |(type_, owner): (&str, Owner)| {
            let status =
                |pod: &Pod| pod.status.condition(type_).map(|condition| printable(&condition.status));
            ConditionView {
                r#type: printable(type_),
                owner: pair.shown_owner(type_, owner),
                r#virtual: status(v),
                host: status(h),
                readiness_gate: v.has_gate(type_) || h.has_gate(type_),
                in_sync: !differing.contains(&Subject::Condition(type_.to_owned())),
            }
        };
        let ready = explain::is_ready(pair);
        Self {
            pod: v.id.to_string(),
            host_pod: Some(h.id.to_string()),
            ready,
            reason: (!ready).then(|| explain::why_not_ready(pair)),
            in_sync: differing.is_empty(),
            drifted_fields: differing.iter().map(Subject::to_string).collect(),
            conditions: pair.owners(rules).into_iter().map(condition).collect(),
        }
    }

    fn tables(&self) -> io::Result<String> {
        let cell = |text: &Option<String>| text.clone().unwrap_or_else(|| "<none>".to_owned());
        let yes = |yes: bool| if yes { "yes" } else { "no" }.to_owned();
        let head = [self.pod.clone(), cell(&self.host_pod), yes(self.ready), yes(self.in_sync)];
        let mut text = table(["POD", "HOST-POD", "READY", "IN-SYNC"], [head])?;
        if !self.conditions.is_empty() {
            let rows = self.conditions.iter().map(|c| {
                let owner = <&str>::from(c.owner).to_owned();
                [
                    c.r#type.clone(),
                    owner,
                    cell(&c.r#virtual),
                    cell(&c.host),
                    yes(c.readiness_gate),
                    yes(c.in_sync),
                ]
            });
            text +=
                &format!("\n{}", table(["CONDITION", "OWNER", "VIRTUAL", "HOST", "GATE", "IN-SYNC"], rows)?);
        }
        if let Some(reason) = &self.reason {
            text += &format!("\nNot Ready: {reason}\n");
        }
        if !self.drifted_fields.is_empty() {
            text += &format!("\nDrifted: {}\n", self.drifted_fields.join(", "));
        }
        Ok(text)
    }
}
