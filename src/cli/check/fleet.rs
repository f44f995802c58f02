//! `check -A`. The JSON and YAML shapes here are a public interface.

use std::process::ExitCode;

use futures::{StreamExt, stream};
use serde::Serialize;

use super::{Check, finding::Outcome, report::Report};
use crate::{
    cli::{
        Result,
        lookup::{Installation, WorkloadObject},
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

impl Check {
    pub(super) async fn check_all(&self) -> Result<ExitCode> {
        if self.common.names_one_vcluster() {
            return Err(
                "-A finds each vcluster itself; leave out the flags that name one, or its kubeconfig".into(),
            );
        }
        let host = &self.common.host.open().await?;
        let workloads = WorkloadObject::of_vclusters(host, &Scope::All).await?;
        let budget = self.memory.budget()?.map(|bytes| bytes / workloads.len().clamp(1, AT_ONCE));
        let widths =
            workloads.iter().map(|workload| workload.namespace().len() + workload.release().len() + 1);
        let width = widths.max().unwrap_or(0).max("VCLUSTER".len());
        let check = async |workload: WorkloadObject| {
            let (namespace, name) = (workload.namespace().to_owned(), workload.release().to_owned());
            let installation = Installation::of(host, namespace.clone(), name.clone(), Ok(workload)).await;
            let report = self.check(host, &installation, budget).await.unwrap_or_else(|cause| {
                let mut report = Report::default();
                report.add("conditions", Err(cause));
                report
            });
            Verdict { namespace, name, report }
        };

        // Each line is printed when its verdict is known, so a vcluster that hangs delays no other.
        self.output.show_early(&format!("{:width$}   VERDICT\n", "VCLUSTER"))?;
        let (mut checks, mut vclusters) =
            (stream::iter(workloads).map(check).buffer_unordered(AT_ONCE), Vec::new());
        while let Some(verdict) = checks.next().await {
            let vcluster = format!("{}/{}", verdict.namespace, verdict.name);
            let word = if verdict.report.safe { "safe" } else { "attention" };
            self.output.show_early(&format!("{vcluster:width$}   {word}\n"))?;
            vclusters.push(verdict);
        }
        vclusters.sort_by(|a, b| (&a.namespace, &a.name).cmp(&(&b.namespace, &b.name)));
        let mut text = String::new();
        for Verdict { namespace, name, report } in vclusters.iter().filter(|verdict| !verdict.report.safe) {
            let findings = report.finding_table(|finding| finding.result != Outcome::Ok);
            text += &format!("\n{namespace}/{name} needs attention:\n{findings}{}", report.command_text());
        }
        let safe = vclusters.iter().all(|verdict| verdict.report.safe);
        self.output.show(&Fleet { safe, vclusters }, text, safe)
    }
}
