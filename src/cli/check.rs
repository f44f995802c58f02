//! `check`: what the hand-over or a change of rules would do. The JSON and YAML shapes here are a public interface.

use std::{io, process::ExitCode};

use clap::Args;
use serde::Serialize;

use super::{
    Fatal,
    flags::{CommonFlags, NamespaceFlag},
    open::{Absent, Target},
    output::{MemoryFlag, OutputFlag},
    table::table,
};
use crate::{
    client::control_plane::LookupError,
    inspect,
    inspect::{
        Checked, Finding, Outcome,
        conditions::{Census, Usage},
        network, quota, rights, setup,
        snapshot::Snapshot,
    },
    sync::{plan::Rules, pod::Json},
};

const PODS_SHOWN: usize = 20;

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    target: NamespaceFlag,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    memory: MemoryFlag,

    #[command(flatten)]
    common: CommonFlags,
}

#[derive(Serialize)]
struct Named {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Default, Serialize)]
struct Report {
    safe: bool,
    conditions: Vec<Usage>,
    findings: Vec<Named>,
    /// For the chart, or for the plugin's `config`. There are none unless the conditions and the rules could be read.
    values: Option<Rules>,
}

impl Check {
    pub async fn execute(self) -> Result<ExitCode, Fatal> {
        self.common.logs.start();
        let (target, installation) =
            self.common.locate(self.target.namespace.as_deref(), Absent::Fail).await?;
        let (host, installation) = (&target.host, &installation);
        let (rights, quota, network, rollout) = tokio::join!(
            rights::check(host, installation, target.rules.upward_only),
            quota::check(host, installation),
            network::check(host, installation),
            setup::rollout(host, installation)
        );
        let mut report = Report::default();
        report.add("version", setup::version(installation));
        report.add("configuration", setup::configuration(installation));
        report.add("namespaces", setup::namespaces(installation));
        report.add("rights", rights);
        report.add("quota", quota);
        report.add("network", network);
        report.add("plugin", setup::plugin(installation));
        report.add("plugin", rollout);
        let unknown_rules = installation.rules().err().filter(|_| !self.common.rules.give_both_lists());
        if let Some(cause) = &unknown_rules {
            report.add(
                "rules",
                Err(format!("the rules in force cannot be read, so only the flags count: {cause}")),
            );
        }
        self.look_inside(target, &mut report).await?;
        // They would wipe the rules that could not be read.
        report.values.take_if(|_| unknown_rules.is_some());
        report.safe = report.findings.iter().all(|named| named.finding.result == Outcome::Ok);
        self.output.show(&report, report.tables()?, report.safe)
    }

    /// What the host alone shows is worth having, so a virtual cluster that cannot be read is only a finding.
    async fn look_inside(&self, target: Target, report: &mut Report) -> Result<(), Fatal> {
        let clusters = match self.common.open_virtual(&target, Absent::Fail).await {
            Ok(virtual_cluster) => target.with(virtual_cluster),
            Err(cause) => {
                ["writer", "conditions"]
                    .into_iter()
                    .for_each(|check| report.add(check, Err(cause.to_string())));
                return Ok(());
            }
        };
        let writer = match inspect::writer(&clusters).await {
            Ok(writer) => Finding::ok(format!("pod status is written by {writer}")),
            Err(LookupError::Retryable(cause)) => {
                Finding::attention(cause, "follow the runbook in docs/operations.md")
            }
            Err(LookupError::Fatal(cause)) => Finding::unchecked(cause),
        };
        report.add("writer", Ok(vec![writer]));

        let mut census = Census::default();
        match Snapshot::take(&clusters, self.memory.budget()?, None, |pair| census.add(pair, &clusters.rules))
            .await
        {
            Ok(snapshot) => {
                snapshot.check_match(&clusters).await?;
                let (findings, values) = census.judge(&clusters.rules, snapshot.summary.skipped);
                report.add("conditions", Ok(findings));
                (report.conditions, report.values) = (census.into_usages(), Some(values));
            }
            Err(error) => report.add("conditions", Err(error.to_string())),
        }
        Ok(())
    }
}

fn cells(usage: &Usage) -> [String; 5] {
    let writers = usage.writers.iter().cloned().collect::<Vec<_>>().join(",");
    let gate = match usage.gate_on {
        0 => "no".to_owned(),
        pods if pods == usage.pods => "yes".to_owned(),
        pods => format!("on {pods}"),
    };
    let effects = usage.owners.iter().map(|(owner, pods)| match *pods == usage.pods {
        true => owner.effect().to_owned(),
        false => format!("{} on {pods}", owner.effect()),
    });
    let writers = if writers.is_empty() { "<none>".to_owned() } else { writers };
    [usage.r#type.clone(), writers, usage.pods.to_string(), gate, effects.collect::<Vec<_>>().join("; ")]
}

impl Report {
    fn add(&mut self, check: &'static str, checked: Checked) {
        let findings = checked.unwrap_or_else(|cause| vec![Finding::unchecked(cause)]);
        self.findings.extend(findings.into_iter().map(|finding| Named { check, finding }));
    }

    fn tables(&self) -> io::Result<String> {
        let mut text = String::new();
        if !self.conditions.is_empty() {
            text = table(
                ["CONDITION", "WRITTEN-BY", "PODS", "GATE", "WITH-THESE-RULES"],
                self.conditions.iter().map(cells),
            )? + "\n";
        }
        let mut rows = Vec::new();
        for Named { check, finding } in &self.findings {
            rows.push([
                (*check).to_owned(),
                <&str>::from(finding.result).to_owned(),
                finding.message.clone(),
            ]);
            let mut details: Vec<_> =
                finding.pods.iter().take(PODS_SHOWN).map(|pod| format!("pod: {pod}")).collect();
            if finding.pods.len() > PODS_SHOWN {
                details.push("... and more, which -o json lists".to_owned());
            }
            details.extend(finding.cure.iter().map(|cure| format!("cure: {cure}")));
            rows.extend(details.into_iter().map(|detail| [String::new(), String::new(), detail]));
        }
        text += &table(["CHECK", "RESULT", "FINDING"], rows)?;
        text += if self.safe { "\nThis is safe.\n" } else { "\nThis needs attention.\n" };
        if let Some(values) = &self.values {
            let [host, reserved] = [&values.host_conditions, &values.reserved_conditions].map(Json::of);
            text += &format!(
                "\nValues to set:\nhostConditions: {}\nreservedConditions: {}\n",
                host.text(),
                reserved.text()
            );
            if !values.tenant_conditions.is_empty() {
                text += &format!("tenantConditions: {}\n", Json::of(&values.tenant_conditions).text());
            }
            text += if values.upward_only { "upwardOnly: true\n" } else { "" };
        }
        Ok(text)
    }
}
