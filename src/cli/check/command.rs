//! The command line that `check` prints. Each of its steps runs only if the one before has succeeded. No I/O.

use crate::{
    cli::{
        flags::RuleFlags,
        lookup::Vcluster,
        plugin::image::{ImageFlags, chosen_image},
    },
    sync::{Rules, plan::Pattern},
};

/// `None` unless `helm upgrade` with vcluster's own chart is the way to change this vcluster. It would replace a
/// parent chart, which shows by `global` in the values.
fn version_for_helm(vcluster: &Vcluster) -> Option<String> {
    let workload = vcluster.workload().ok()?;
    let has_parent = vcluster.values().ok()?.are_of_a_parent_chart();
    workload.chart_version().filter(|_| workload.helm_release() == Some(workload.release()) && !has_parent)
}

pub fn hands_over_by_helm(vcluster: &Vcluster) -> bool {
    version_for_helm(vcluster).is_some()
}

/// Adds to the chart's `hostConditions`. `None` unless the chart is a release of its own, which helm may change.
pub fn command_to_guard(vcluster: &Vcluster, gates: &[Pattern]) -> Option<String> {
    let daemon = vcluster.daemon.as_ref()?;
    let has_own_release = daemon.fallback_settings().ok()??.has_own_release;
    let release = daemon.workload.helm_release().filter(|_| has_own_release)?;
    let rules = daemon.rules().ok()?.plus(&Rules { host_conditions: gates.to_vec(), ..Rules::default() });
    let value = format!("hostConditions={{{}}}", Pattern::join(&rules.host_conditions));
    let upgrade = ["helm", "upgrade", release, "charts/pod-status-syncer", "-n", daemon.workload.namespace()];
    Some(
        vcluster
            .host_flags
            .command_line(&[&upgrade[..], &["--reuse-values", "--wait", "--set", &value]].concat()),
    )
}

/// Gives the plugin's `config` these rules. Where helm is not the way, it only prints the values.
pub fn command_to_hand_over(
    vcluster: &Vcluster,
    vcluster_name: Option<&String>,
    image: &ImageFlags,
    rules: &Rules,
) -> String {
    let namespace = vcluster.namespace.as_str();
    let placeholder = if chosen_image(vcluster, image).is_none() { Some("IMAGE") } else { None };
    let secrets = image.pull_secrets().map(|names| Vec::from_iter(names).join(","));
    let rule_flags = RuleFlags::between(&vcluster.plugins_rules().unwrap_or_default(), rules);
    let mut words = vec!["pod-status-syncer", "plugin", "values", "-n", namespace];
    for (flag, value) in [
        ("--vcluster-name", vcluster_name.map(String::as_str)),
        ("--image", image.image.as_deref().or(placeholder)),
        ("--image-pull-secret", secrets.as_deref()),
    ] {
        words.extend(value.into_iter().flat_map(|value| [flag, value]));
    }
    words.extend(rule_flags.iter().map(String::as_str));
    let values = vcluster.host_flags.command_line(&words);
    let Some(version) = version_for_helm(vcluster) else { return values };

    let upgrade = ["helm", "upgrade", &vcluster.name, "vcluster", "--repo", "https://charts.loft.sh"];
    let flags = ["--version", &version, "-n", namespace, "--reuse-values", "-f", "-"];
    let helm = vcluster.host_flags.command_line(&[&upgrade[..], &flags].concat());
    // In a plain pipe, helm would run after a refusal too.
    format!(r#"values=$({values}) && printf %s "$values" | {helm}"#)
}
