//! `check`: what the hand-over or a change of rules would do. The JSON and YAML shapes here are a public interface.

mod advice;
mod conditions;
mod daemon;
mod finding;
mod network;
mod quota;
mod rights;
mod setup;

use std::{io, process::ExitCode};

use clap::Args;
use serde::Serialize;

use self::{
    conditions::{Census, Usage},
    finding::{Checked, Finding, Outcome},
};
use super::{
    Fatal,
    flags::{CommonFlags, NamespaceFlag},
    lookup::{Daemon, IfAbsent, Installation, LookupError, Readable, writer},
    memory::MemoryFlag,
    output::{OutputFlag, table},
    plugin::{
        fit::{FitError, Target},
        image::ImageFlags,
    },
    snapshot::Snapshot,
};
use crate::{
    controller::task::Clusters,
    leadership::{Handover, RecordedRules},
    sync::{
        plan::Rules,
        pod::{Json, Side},
    },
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
    image: ImageFlags,

    #[command(flatten)]
    common: CommonFlags,
}

#[derive(Serialize)]
struct NamedFinding {
    check: &'static str,
    #[serde(flatten)]
    finding: Finding,
}

#[derive(Default, Serialize)]
struct CheckReport {
    safe: bool,
    conditions: Vec<Usage>,
    findings: Vec<NamedFinding>,
    /// The rules to set, in the chart or in the plugin's `config`. `None` unless the conditions and the rules could be read.
    values: Option<Rules>,
    /// Gives vcluster the plugin's values. `None` while those are current.
    command: Option<String>,
    #[serde(skip)]
    command_runs_helm: bool,
    #[serde(skip)]
    rules_in_force: Option<Rules>,
}

impl Check {
    pub async fn execute(self) -> Result<ExitCode, Fatal> {
        self.common.logs.start();
        let (host, installation) =
            self.common.locate(self.target.namespace.as_deref(), IfAbsent::Fail).await?;
        let daemon = Daemon::find(&host, &installation).await.map_err(|error| error.to_string());
        let rules_in_force = rules_in_force(&installation, &daemon);
        let config = self.common.config_for(&installation, rules_in_force.clone().unwrap_or_default());
        let rules = config.rules.clone();
        let (rights, quota, network, rollout, daemons_pods) = tokio::join!(
            rights::check(&host, &installation, &daemon, rules.upward_only),
            quota::check(&host, &installation, &daemon),
            network::check(&host, &installation, &daemon),
            setup::rollout(&host, &installation),
            daemon::pods(&host, &daemon)
        );
        let mut report = CheckReport::default();
        report.add("version", setup::version(&installation));
        report.add("configuration", setup::configuration(&installation));
        report.add("namespaces", setup::namespaces(&installation, &daemon));
        report.add("rights", rights);
        report.add("quota", quota);
        report.add("network", network);
        report.add("daemon", daemons_pods);
        report.add("daemon", Ok(daemon::skew(&installation, &daemon)));
        report.add("plugin", setup::plugin(&installation, &daemon, &rules_in_force));
        report.add("plugin", rollout);
        let are_values_outdated = report.calls_for_new_values(&installation)
            || setup::lacks_settings_of_chart(&installation, &daemon);
        if let (Ok(daemon), true) = (&daemon, are_values_outdated) {
            let target = Target { host: &host, installation: &installation, daemon: daemon.as_ref() };
            report.add("hand-over", self.try_hand_over(&target).await);
            let command = target.command(&self.common, &self.image);
            (report.command, report.command_runs_helm) = (Some(command.line), command.runs_helm);
        }
        let knows_rules = rules_in_force.is_ok() || self.common.rules.give_host_and_reserved_lists();
        report.rules_in_force = rules_in_force.clone().ok();
        if let (Err(cause), false) = (rules_in_force, knows_rules) {
            report.add(
                "rules",
                Err(format!("the rules in force cannot be read, so only the flags count: {cause}")),
            );
        }
        // What the host alone shows is worth having, so a virtual cluster that cannot be read is only a finding.
        match self.common.with_virtual_cluster(host, config, true, IfAbsent::Fail).await {
            Ok(clusters) => self.look_inside(&clusters, &rules, &mut report).await?,
            Err(cause) => {
                report.add("writer", Err(cause.to_string()));
                report.add("conditions", Err(cause.to_string()));
            }
        }
        // The advised values would wipe the rules that could not be read.
        if !knows_rules {
            report.values = None;
        }
        report.safe = report.findings.iter().all(|named| named.finding.result == Outcome::Ok);
        self.output.show(&report, report.tables()?, report.safe)
    }

    async fn try_hand_over(&self, target: &Target<'_>) -> Checked {
        let (image, proviso) = match target.image(&self.image) {
            Some(image) => (image, ""),
            // vcluster's own image stands in for ours, so that all else can be tried.
            None => (
                target.installation.workload.as_ref()?.image().unwrap_or_default(),
                "; its image is not known yet, and was not tried",
            ),
        };
        Ok(vec![match target.fit(image, &self.image, &self.common.rules).await {
            Ok(_) => Finding::ok(format!("a dry run admits vcluster's pod with the plugin{proviso}")),
            Err(FitError::Unfit { cause, fix }) => Finding::attention(cause, fix),
            Err(FitError::Failed(cause)) => Finding::unchecked(cause),
        }])
    }

    async fn look_inside(
        &self,
        clusters: &Clusters,
        rules: &Rules,
        report: &mut CheckReport,
    ) -> Result<(), Fatal> {
        let writer = match writer(clusters).await {
            Ok(writer) => Finding::ok(format!("pod status is written by {writer}")),
            Err(LookupError::Retryable(cause)) => Finding::attention(cause, "follow docs/troubleshooting.md"),
            Err(LookupError::Fatal(cause)) => Finding::unchecked(cause),
        };
        report.add("writer", Ok(vec![writer]));

        let mut census = Census::default();
        match Snapshot::take(clusters, self.memory.budget()?, None, |pair| census.add(pair, rules)).await {
            Ok(snapshot) => {
                snapshot.check_match(clusters).await?;
                if let Err(error) = census.add_jobs(&clusters.api[Side::Virtual]).await {
                    report
                        .add("conditions", Err(format!("the Jobs' podFailurePolicy was not read: {error}")));
                }
                let (findings, values) = census.judge(rules, snapshot.summary.skipped);
                report.add("conditions", Ok(findings));
                report.conditions = census.into_usages();
                report.values = Some(values);
            }
            Err(error) => report.add("conditions", Err(error.to_string())),
        }
        Ok(())
    }
}

/// A daemon that has recorded no rules yet will lead by its flags.
fn rules_in_force(installation: &Installation, daemon: &Readable<Option<Daemon>>) -> Readable<Rules> {
    if *installation.recorded_rules.as_ref()? == RecordedRules::NoDaemon
        && let Some(daemon) = daemon.as_ref()?
    {
        return daemon.rules();
    }
    installation.rules()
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

impl CheckReport {
    fn add(&mut self, check: &'static str, checked: Checked) {
        let findings = checked.unwrap_or_else(|cause| vec![Finding::unchecked(cause)]);
        self.findings.extend(findings.into_iter().map(|finding| NamedFinding { check, finding }));
    }

    fn calls_for_new_values(&self, installation: &Installation) -> bool {
        installation.workload.as_ref().is_ok_and(|workload| workload.handover() == Handover::None)
            || self.findings.iter().any(|named| named.finding.calls_for_new_values)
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
        for NamedFinding { check, finding } in &self.findings {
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
            details.extend(finding.hint.iter().map(|hint| format!("cure: {hint}")));
            rows.extend(details.into_iter().map(|detail| [String::new(), String::new(), detail]));
        }
        text += &table(["CHECK", "RESULT", "FINDING"], rows)?;
        text += if self.safe { "\nThis is safe.\n" } else { "\nThis needs attention.\n" };
        if let Some(values) = &self.values
            && self.values != self.rules_in_force
        {
            let [host, reserved] = [&values.host_conditions, &values.reserved_conditions].map(Json::of);
            text += &format!(
                "\nThese rules are not in force yet. To use them, set these values in the chart, or with no chart in the plugin's config:\nhostConditions: {}\nreservedConditions: {}\n",
                host.text(),
                reserved.text()
            );
            if !values.tenant_conditions.is_empty() {
                text += &format!("tenantConditions: {}\n", Json::of(&values.tenant_conditions).text());
            }
            text += if values.upward_only { "upwardOnly: true\n" } else { "" };
        }
        if let Some(command) = &self.command {
            text += if self.command_runs_helm {
                "\nThis gives vcluster the plugin's values, and restarts it:\n"
            } else {
                "\nPut the output of this into vcluster's values, wherever those are kept:\n"
            };
            text += &format!("{command}\n");
        }
        Ok(text)
    }
}
