//! `check -A`. The JSON and YAML shapes here are a public interface.

use std::process::ExitCode;

use futures::{StreamExt, stream};
use serde::Serialize;

use super::{finding::Outcome, report::Report};
use crate::{
    cli::{
        Result,
        flags::HostFlags,
        lookup::{Vcluster, WorkloadObject},
        output::OutputFlag,
    },
    sync::Scope,
};

/// So many vclusters would have to hang before the others wait.
const AT_ONCE: usize = 32;

#[derive(Serialize)]
struct Fleet {
    safe: bool,
    vclusters: Vec<Verdict>,
}

#[derive(Serialize)]
struct Verdict {
    namespace: String,
    name: String,
    #[serde(flatten)]
    report: Report,
}

/// `check` judges one vcluster, whose pods may take that much memory.
pub async fn check_all(
    host_flags: &HostFlags,
    budget: Option<usize>,
    output: &OutputFlag,
    check: impl AsyncFn(Vcluster, Option<usize>) -> Result<Report>,
) -> Result<ExitCode> {
    let host = &host_flags.open().await?;
    let workloads = WorkloadObject::of_vclusters(host, &Scope::All).await?;
    let budget = budget.map(|bytes| bytes / workloads.len().clamp(1, AT_ONCE));
    let widths = workloads.iter().map(|workload| workload.namespace().len() + workload.release().len() + 1);
    let width = widths.max().unwrap_or(0).max("VCLUSTER".len());
    let judge = async |workload: WorkloadObject| {
        let namespace = workload.namespace().to_owned();
        let name = workload.release().to_owned();
        let vcluster = Vcluster::of(host, host_flags, namespace.clone(), name.clone(), Ok(workload)).await;
        let report = check(vcluster, budget).await.unwrap_or_else(|cause| {
            let mut report = Report::default();
            report.add("conditions", Err(cause));
            report
        });
        Verdict { namespace, name, report }
    };

    // Each line is printed when its verdict is known, so a vcluster that hangs delays no other.
    output.show_early(&format!("{:width$}   VERDICT\n", "VCLUSTER"))?;
    let mut checks = stream::iter(workloads).map(judge).buffer_unordered(AT_ONCE);
    let mut vclusters = Vec::new();
    while let Some(verdict) = checks.next().await {
        let vcluster = format!("{}/{}", verdict.namespace, verdict.name);
        let word = if verdict.report.safe { "safe" } else { "attention" };
        output.show_early(&format!("{vcluster:width$}   {word}\n"))?;
        vclusters.push(verdict);
    }
    vclusters.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
    let mut text = String::new();
    for Verdict { namespace, name, report } in vclusters.iter().filter(|verdict| !verdict.report.safe) {
        let findings = report.finding_table(|finding| finding.result != Outcome::Ok);
        text += &format!("\n{namespace}/{name} needs attention:\n{findings}{}", report.command_text());
    }
    let safe = vclusters.iter().all(|verdict| verdict.report.safe);
    output.show(&Fleet { safe, vclusters }, text, safe)
}
