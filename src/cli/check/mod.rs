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

use clap::{Args, builder::BoolishValueParser};

use self::{
    conditions::Census,
    finding::{Checked, Finding, Outcome},
    report::Report,
};
use super::{
    Error, Result,
    flags::{CommonFlags, NamespaceFlag},
    lookup::{Daemon, IfAbsent, Installation, Target, writer},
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
    sync::{
        plan::{Pattern, Rules},
        pod::Side,
        release::VclusterVersion,
    },
};

#[derive(Args)]
pub struct Check {
    #[command(flatten)]
    target: NamespaceFlag,

    /// Check every vcluster on the host
    #[arg(short = 'A', long, value_parser = BoolishValueParser::new())]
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
            return self.check_all().await;
        }
        let (host, installation) =
            self.common.locate(self.target.namespace.as_deref(), IfAbsent::Fail).await?;
        let report = self.check(&host, &installation, self.memory.budget()?).await?;
        self.output.show(&report, report.tables(), report.safe)
    }

    /// An error means that the two clusters have nothing to do with each other.
    async fn check(
        &self,
        host: &Arc<Cluster>,
        installation: &Installation,
        budget: Option<usize>,
    ) -> Result<Report> {
        let daemon = Daemon::find(host, installation).await;
        let found = daemon.as_ref().ok().and_then(Option::as_ref);
        let target = Target { host, host_flags: &self.common.host, installation, daemon: found };
        let rules_in_force = rules_in_force(installation, &daemon);
        let config = self.common.config_for(installation, rules_in_force.clone().unwrap_or_default());
        let rules = config.rules.clone();
        let (mut report, inside) =
            tokio::join!(self.check_host(&target, &daemon, &rules), self.look_inside(host, config, budget));

        let Inside { writer, census, jobs } = inside?;
        report.add("writer", writer);
        if let Err(cause) = jobs {
            report.add("conditions", Err(format!("the Jobs' podFailurePolicy was not read: {cause}").into()));
        }
        let mut unguarded = Vec::new();
        match census {
            Ok((census, skipped)) => {
                let advice = census.judge(&rules, skipped);
                report.add("conditions", Ok(advice.findings));
                (report.values, unguarded) = (Some(advice.advised), advice.unguarded);
                report.conditions = census.into_usages();
            }
            Err(cause) => report.add("conditions", Err(cause)),
        }
        if let (Err(cause), false) = (&rules_in_force, self.common.rules.give_host_and_reserved_lists()) {
            report.add(
                "rules",
                Err(format!("the rules in force cannot be read, so only the flags count: {cause}").into()),
            );
            // The advice would wipe the rules that could not be read.
            (report.values, unguarded) = (None, Vec::new());
        }
        report.rules_afterwards = rules_in_force.ok();
        if daemon.is_ok() {
            self.propose_command(&target, unguarded, &mut report).await;
        }
        report.conclude();
        Ok(report)
    }

    async fn check_host(
        &self,
        target: &Target<'_>,
        daemon: &Result<Option<Daemon>>,
        rules: &Rules,
    ) -> Report {
        let (installation, mut report) = (target.installation, Report::default());
        let (rights, health, policy) = tokio::join!(
            rights::check(target.host, installation, daemon, rules.upward_only),
            daemon::health(target),
            plugin::policy(target)
        );
        let is_failing = health.iter().flatten().any(|finding| finding.result == Outcome::Attention);
        // What depends on the daemon is not known if the daemon cannot be looked up.
        let if_found = |checked: Checked| daemon.as_ref().map_err(Clone::clone).and(checked);
        report.add("version", setup::version(installation, self.vcluster_version.as_ref()));
        report.add("configuration", setup::configuration(installation));
        report.add("namespaces", setup::namespaces(installation, daemon));
        report.add("rights", rights);
        report.add("daemon", if_found(health));
        report.add("daemon", Ok(daemon::skew(target)));
        if let (Some(daemon), true) = (target.daemon, is_failing) {
            report.add("quota", daemon::quotas(target, daemon).await);
            report.add("network", daemon::network_policies(target, daemon).await);
        }
        report.add("plugin", if_found(plugin::values(target)));
        report.add("plugin", plugin::pods(target));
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
    async fn propose_command(&self, target: &Target<'_>, unguarded: Vec<Pattern>, report: &mut Report) {
        let guards = Rules { host_conditions: unguarded, ..Rules::default() };
        let for_chart =
            command::command_to_guard(target, &guards.host_conditions).filter(|_| guards != Rules::default());
        let present = target.installation.plugins_rules().unwrap_or_default();
        let mut config =
            if target.daemon.is_none() { self.common.rules.over(present.clone()) } else { present.clone() };
        if for_chart.is_none() {
            config = config.plus(&guards);
        }
        let (mut steps, mut effects) = (Vec::new(), Vec::new());
        if let Some(command) = for_chart {
            steps.push(command);
            effects.push("guards the host's gates in the chart");
            report.rules_afterwards = report.rules_afterwards.take().map(|rules| rules.plus(&guards));
        }
        let is_due = config != present
            || target.workload().is_ok_and(|workload| workload.handover() == Handover::None)
            || report.findings.iter().any(|named| named.finding.calls_for_new_values)
            || plugin::lacks_settings_of_chart(target);
        let findings = if is_due { self.try_hand_over(target).await } else { Vec::new() };
        if is_due && findings.iter().all(|finding| finding.result != Outcome::Attention) {
            // A namespace may have several vclusters.
            let name = self
                .common
                .vcluster_name
                .as_ref()
                .or(self.all_namespaces.then_some(&target.installation.vcluster));
            steps.push(command::command_to_hand_over(target, name.map(String::as_str), &self.image, &config));
            effects.push(match command::hands_over_by_helm(target) {
                true => "gives vcluster the plugin's values, and restarts it",
                false => "prints the plugin's values; put them into vcluster's, wherever those are kept",
            });
            report.rules_afterwards = report.rules_afterwards.take().map(|rules| rules.plus(&config));
        }
        report.add("hand-over", Ok(findings));
        report.command = (!steps.is_empty()).then(|| steps.join(" && "));
        report.command_does = format!("This {}", effects.join(", and then "));
    }

    async fn try_hand_over(&self, target: &Target<'_>) -> Vec<Finding> {
        let image = chosen_image(target, &self.image);
        // vcluster's own image stands in for one that is not known, so that all else can be tried.
        let workload = target.workload().ok();
        let stand_in = workload.and_then(|workload| workload.vclusters_container()?.image.as_deref());
        let values = match fit(
            target,
            image.or(stand_in).unwrap_or_default(),
            &self.image,
            &self.common.rules,
        )
        .await
        {
            Ok(values) => values,
            Err(Error::Unfit { cause, fix }) => return vec![Finding::attention(cause, fix)],
            Err(cause) => return vec![Finding::unchecked(cause)],
        };
        let admission = match values.tried_as_caller {
            Some(cause) => Finding::unchecked(cause),
            None => Finding::ok("a dry run admits vcluster's pod with the plugin"),
        };
        let proof = match image {
            Some(image) if values.is_image_proven => Finding::ok(format!("{image} runs where vcluster does")),
            _ => Finding {
                hint: Some(
                    "the command below tries the image first, and stops if it does not run".to_owned(),
                ),
                ..Finding::unchecked(format!(
                    "no pod has run {} where vcluster runs",
                    image.unwrap_or("the plugin's image")
                ))
            },
        };
        vec![admission, proof]
    }
}

/// A daemon that has recorded no rules yet will lead by its flags.
fn rules_in_force(installation: &Installation, daemon: &Result<Option<Daemon>>) -> Result<Rules> {
    if installation.lease.as_ref()?.record.rules == RecordedRules::Absent
        && let Some(daemon) = daemon.as_ref()?
    {
        return Ok(daemon.rules()?.plus(&installation.plugins_rules()?));
    }
    installation.rules()
}
