//! `check`: what the hand-over or a change of rules would do, and whether the protection holds. It changes nothing.

mod advice;
mod command;
mod conditions;
mod daemon;
mod finding;
mod fleet;
mod plugin;
mod report;
mod rights;
mod setup;

use std::{process::ExitCode, sync::Arc};

use clap::Args;

use self::{
    advice::Advice,
    conditions::Census,
    finding::{Checked, Finding, Outcome},
    report::Report,
};
use super::{
    Error, Result,
    flags::{CommonFlags, NamespaceFlag},
    lookup::{IfAbsent, Vcluster, writer},
    memory::MemoryFlag,
    output::OutputFlag,
    plugin::{
        fit::fit,
        image::{ImageFlags, chosen_image},
    },
    snapshot::Snapshot,
};
use crate::{
    client::Cluster,
    controller::{Config, task::Clusters},
    leadership::{Handover, RecordedRules},
    sync::{Rules, Side, plan::Pattern, release::VclusterVersion},
};

const ALL_OR_ONE: &str =
    "-A finds each vcluster itself; leave out the flags that name one, or its kubeconfig";

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    target: NamespaceFlag,

    /// Check every vcluster on the host
    #[arg(short = 'A', long)]
    all_namespaces: bool,

    /// Judge this version of vcluster in place of the one that runs, as before an upgrade
    #[arg(long, value_name = "VERSION")]
    vcluster_version: Option<VclusterVersion>,

    #[command(flatten)]
    output: OutputFlag,

    #[command(flatten)]
    memory: MemoryFlag,

    #[command(flatten)]
    image: ImageFlags,

    #[command(flatten)]
    common: CommonFlags,
}

/// What the virtual cluster shows.
struct Inside {
    writer: Checked,
    /// With the number of pods that were left out.
    census: Result<(Census, i64)>,
    jobs: Result<()>,
}

impl Check {
    pub async fn execute(self) -> Result<ExitCode> {
        self.common.logs.start();
        if self.all_namespaces {
            if self.common.names_one_vcluster() {
                return Err(ALL_OR_ONE.into());
            }
            let check = async |vcluster, budget| self.check(vcluster, budget).await;
            return fleet::check_all(&self.common.host, self.memory.budget()?, &self.output, check).await;
        }
        let vcluster = self.common.locate(self.target.namespace.as_deref(), IfAbsent::Fail).await?;
        let report = self.check(vcluster, self.memory.budget()?).await?;
        self.output.show(&report, report.tables(), report.safe)
    }

    /// An error means that the two clusters have nothing to do with each other.
    async fn check(&self, mut vcluster: Vcluster, budget: Option<usize>) -> Result<Report> {
        let daemon_lookup = vcluster.find_daemon().await;
        let rules_in_force = rules_in_force(&vcluster, &daemon_lookup);
        let config = self.common.config_for(&vcluster, rules_in_force.clone().unwrap_or_default());
        let rules = config.rules.clone();
        let (mut report, inside) = tokio::join!(
            self.check_host(&vcluster, &daemon_lookup, &rules),
            self.look_inside(&vcluster.host, config, budget)
        );
        let Inside { writer, census, jobs } = inside?;
        report.add("writer", writer);
        if let Err(cause) = jobs {
            report.add("conditions", Err(format!("the Jobs' podFailurePolicy was not read: {cause}").into()));
        }
        let mut unguarded = Vec::new();
        match census {
            Ok((census, skipped)) => {
                let advice = Advice::of(&census, &rules, skipped);
                report.add("conditions", Ok(advice.findings));
                (report.values, unguarded) = (Some(advice.advised), advice.unguarded);
                report.conditions = census.into_usages();
            }
            Err(cause) => report.add("conditions", Err(cause)),
        }
        if let Err(cause) = &rules_in_force
            && !self.common.rules.give_host_and_reserved_lists()
        {
            let cause = format!("the rules in force cannot be read, so only the flags count: {cause}");
            report.add("rules", Err(cause.into()));
            // The advice would wipe the rules that could not be read.
            (report.values, unguarded) = (None, Vec::new());
        }
        report.rules_afterwards = rules_in_force.ok();
        if daemon_lookup.is_ok() {
            self.propose_command(&vcluster, unguarded, &mut report).await;
        }
        report.conclude();
        Ok(report)
    }

    async fn check_host(&self, vcluster: &Vcluster, daemon_lookup: &Result<()>, rules: &Rules) -> Report {
        let mut report = Report::default();
        let (rights, health, policy) = tokio::join!(
            rights::check(vcluster, rules.upward_only),
            daemon::health(vcluster),
            plugin::policy(vcluster)
        );
        let is_failing = health.iter().flatten().any(|finding| finding.result == Outcome::Attention);
        // What depends on the daemon is not known if the daemon cannot be looked up.
        let if_found = |checked: Checked| daemon_lookup.clone().and(checked);
        report.add("version", setup::version(vcluster, self.vcluster_version.as_ref()));
        report.add("configuration", setup::configuration(vcluster));
        report.add("namespaces", if_found(setup::namespaces(vcluster)));
        report.add("rights", if_found(rights));
        report.add("daemon", if_found(health));
        report.add("daemon", Ok(daemon::skew(vcluster)));
        if is_failing && let Some(daemon) = &vcluster.daemon {
            report.add("quota", daemon::quotas(vcluster, daemon).await);
            report.add("network", daemon::network_policies(vcluster, daemon).await);
        }
        report.add("plugin", if_found(plugin::values(vcluster)));
        report.add("plugin", plugin::pods(vcluster));
        report.add("policy", policy);
        report
    }

    /// What the host alone shows is worth having, so a virtual cluster that cannot be read is only a finding.
    async fn look_inside(
        &self,
        host: &Arc<Cluster>,
        config: Config,
        budget: Option<usize>,
    ) -> Result<Inside> {
        let unreachable =
            |cause: Error| Inside { writer: Err(cause.clone()), census: Err(cause), jobs: Ok(()) };
        let clusters =
            match self.common.with_virtual_cluster(host.clone(), config, true, IfAbsent::Fail).await {
                Ok(clusters) => clusters,
                Err(cause) => return Ok(unreachable(cause)),
            };
        let Clusters { api, config } = &clusters;
        // A list would wait far longer for a server that hangs.
        if let Err(error) = api[Side::Virtual].time().await {
            return Ok(unreachable(error.into()));
        }
        let mut census = Census::default();
        let (writer, jobs, snapshot) = tokio::join!(
            writer(&clusters),
            conditions::awaited_by_jobs(&api[Side::Virtual]),
            Snapshot::take(&clusters, budget, None, |pair| census.add(pair, &config.rules))
        );
        let writer = match writer {
            Ok(writer) => Ok(vec![Finding::ok(format!("pod status is written by {writer}"))]),
            Err(cause) if cause.may_pass() => {
                Ok(vec![Finding::attention(cause.to_string(), "follow docs/troubleshooting.md")])
            }
            Err(cause) => Err(cause),
        };
        let jobs = jobs.map(|awaited| census.awaited_by_jobs = awaited);
        if let Ok(snapshot) = &snapshot {
            snapshot.check_match(&clusters).await?;
        }
        let census = snapshot.map(|snapshot| (census, snapshot.summary.skipped));
        Ok(Inside { writer, census, jobs })
    }

    /// A rule goes into the chart where that is possible, since vcluster then needs no restart.
    async fn propose_command(&self, vcluster: &Vcluster, unguarded: Vec<Pattern>, report: &mut Report) {
        let guards = Rules { host_conditions: unguarded, ..Rules::default() };
        let for_chart = command::command_to_guard(vcluster, &guards.host_conditions)
            .filter(|_| guards != Rules::default());
        let present = vcluster.plugins_rules().unwrap_or_default();
        let mut config =
            if vcluster.daemon.is_none() { self.common.rules.over(present.clone()) } else { present.clone() };
        if for_chart.is_none() {
            config = config.plus(&guards);
        }
        let mut steps = Vec::new();
        let mut effects = Vec::new();
        let mut lacks = "";
        if let Some(command) = for_chart {
            steps.push(command);
            effects.push("guards the host's gates in the chart");
            report.rules_afterwards = report.rules_afterwards.take().map(|rules| rules.plus(&guards));
        }
        let is_due = config != present
            || vcluster.workload().is_ok_and(|workload| workload.handover() == Handover::None)
            || report.findings.iter().any(|named| named.finding.calls_for_new_values)
            || plugin::lacks_settings_of_chart(vcluster);
        let findings = if is_due { self.try_hand_over(vcluster).await } else { Vec::new() };
        if is_due && findings.iter().all(|finding| finding.result != Outcome::Attention) {
            // A namespace may have several vclusters.
            let name = self.common.vcluster_name.as_ref().or(self.all_namespaces.then_some(&vcluster.name));
            steps.push(command::command_to_hand_over(vcluster, name, &self.image, &config));
            effects.push(match command::hands_over_by_helm(vcluster) {
                true => "gives vcluster the plugin's values, and restarts it",
                false => "prints the plugin's values; put them into vcluster's, wherever those are kept",
            });
            report.rules_afterwards = report.rules_afterwards.take().map(|rules| rules.plus(&config));
            if chosen_image(vcluster, &self.image).is_none() {
                lacks = ". Put your image in place of IMAGE";
            }
        }
        report.add("hand-over", Ok(findings));
        report.command = (!steps.is_empty()).then(|| steps.join(" && "));
        report.command_does = format!("This {}{lacks}", effects.join(", and then "));
    }

    async fn try_hand_over(&self, vcluster: &Vcluster) -> Vec<Finding> {
        let image = chosen_image(vcluster, &self.image);
        // vcluster's own image stands in for one that is not known, so that all else can be tried.
        let workload = vcluster.workload().ok();
        let stand_in = workload.and_then(|workload| workload.vclusters_container()?.image.as_deref());
        let tried = image.or(stand_in).unwrap_or_default();
        let values = match fit(vcluster, tried, &self.image, &self.common.rules).await {
            Ok(values) => values,
            Err(Error::Unfit { cause, fix }) => return vec![Finding::attention(cause, fix)],
            Err(cause) => return vec![Finding::unchecked(cause)],
        };
        let admission = match values.tried_as_caller {
            Some(cause) => Finding::unchecked(cause),
            None => Finding::ok("a dry run admits vcluster's pod with the plugin"),
        };
        let image_name = image.unwrap_or("the plugin's image");
        if image.is_some() && values.is_image_proven {
            return vec![admission, Finding::ok(format!("{image_name} runs where vcluster does"))];
        }
        let mut proof = Finding::unchecked(format!("no pod has run {image_name} where vcluster runs"));
        proof.hint = Some("the command below tries the image first, and stops if it does not run".to_owned());
        vec![admission, proof]
    }
}

/// A daemon that has recorded no rules yet will lead by its flags.
fn rules_in_force(vcluster: &Vcluster, daemon_lookup: &Result<()>) -> Result<Rules> {
    if vcluster.lease()?.record.rules == RecordedRules::Absent {
        daemon_lookup.clone()?;
        if let Some(daemon) = &vcluster.daemon {
            return Ok(daemon.rules()?.plus(&vcluster.plugins_rules()?));
        }
    }
    vcluster.rules()
}
