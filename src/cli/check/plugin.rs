//! Checks that the plugin is there, runs, has current values, and cannot be taken out by accident.

use k8s_openapi::{
    api::{
        admissionregistration::v1::ValidatingAdmissionPolicyBinding,
        apps::v1::{Deployment, StatefulSet},
        core::v1::Container,
    },
    jiff::Timestamp,
};
use serde_json::json;

use super::{
    daemon,
    finding::{Checked, Finding},
};
use crate::{
    cli::lookup::{REMOVABLE, Vcluster, WorkloadObject},
    client::{Admission, Collection, optional},
    leadership::{Handover, HandoverFault, PLUGIN_NAME, RECORD, lease_name},
    plugin::PluginKeys,
    sync::{Json, Rules, Scope, Verb, parse},
};

/// As in charts/keep-plugin.yaml.
const POLICY: &str = "pod-status-syncer-keep-plugin";

/// Whether the plugin makes vcluster's pod ask for more than vcluster's own container does.
fn is_oversized(workload: &WorkloadObject) -> bool {
    let requests = |container: Option<&Container>| container?.resources.clone()?.requests;
    let own = requests(workload.vclusters_container()).unwrap_or_default();
    let mut ours = requests(workload.plugin()).into_iter().flatten();
    // The values for any vcluster ask for this much, as vcluster's own init container does.
    let least = |name: &str| if name == "cpu" { "50m" } else { "128Mi" };
    ours.any(|(name, amount)| {
        let room = [own.get(&name).map_or("0", |own| &own.0), least(&name)];
        room.into_iter().all(|room| parse::quantity(&amount.0) > parse::quantity(room))
    })
}

pub fn values(vcluster: &Vcluster) -> Checked {
    let workload = vcluster.workload()?;
    let lease = vcluster.lease()?;
    let lease_name = lease_name(&vcluster.name);
    let kubectl = |words: &[&str]| vcluster.host_flags.kubectl(&vcluster.namespace, words);
    if workload.handover() == Handover::None
        && let Some(daemon) = &vcluster.daemon
        && daemon.flags.as_ref()?.config.writes_alone()
    {
        return Ok(vec![Finding::attention(
            "the daemon is the sole writer beside vcluster's own sync, which deletes from the host each condition that it hides",
            "set soleWriter=false at once, and take --sole-writer and its variable out of extraArgs and extraEnv",
        )]);
    }
    let mut findings = vec![match (workload.handover(), vcluster.plugin_keys()?) {
        (Handover::None, _) if lease.plugin.is_some() => {
            let delete = kubectl(&["delete", "lease", &lease_name]);
            Finding::outdated_values(HandoverFault::Lost.to_string())
                .extend_hint(&format!("or, if you meant to remove the plugin, run: {delete}"))
        }
        (Handover::None, None) => Finding::ok("vcluster has no plugin yet, and syncs status itself"),
        (Handover::None, Some(_)) => Finding::outdated_values(format!(
            "vcluster's pods have no init container called {PLUGIN_NAME}, so no daemon would write"
        )),
        (_, None) => Finding::outdated_values(
            "vcluster's values have lost the plugin's config and rights, as after an upgrade that was refused",
        )
        .extend_hint("or roll that upgrade back"),
        (Handover::Plugin, _) => {
            Finding::outdated_values("the plugin has no fallback, so status stands still while no daemon runs")
        }
        (_, Some(keys)) if !keys.problems.is_empty() => Finding::attention(
            format!("the plugin's config is bad: {}", keys.problems.join("; ")),
            "correct it in vcluster's values",
        ),
        _ if is_oversized(workload) => {
            Finding::outdated_values("the plugin's init container asks for more resources than vcluster does")
        }
        _ if !daemon::skew(vcluster).is_empty() => Finding::ok("the fallback is on"),
        _ if lacks_settings_of_chart(vcluster) => {
            Finding::ok("the fallback is on, though it has not all of the chart's settings")
        }
        _ => Finding::ok("the plugin's values are current, and the fallback is on"),
    }];
    if let Some(rules) = vcluster.plugins_rules().ok().filter(|rules| *rules != Rules::default()) {
        let rules = Json::of(&rules).text().to_owned();
        findings.push(Finding::ok(format!("only `plugin values` lifts these rules of its config: {rules}")));
    }
    if vcluster.daemon.is_none()
        && let Ok(rules) = vcluster.daemons_rules()
        && rules != Rules::default()
    {
        let rules = Json::of(&rules).text().to_owned();
        let lift = kubectl(&["annotate", "lease", &lease_name, &format!("{RECORD}-")]);
        let message = format!("the last daemon's rules stay in force: {rules}; to lift them: {lift}");
        findings.push(Finding::ok(message));
    }
    Ok(findings)
}

pub fn lacks_settings_of_chart(vcluster: &Vcluster) -> bool {
    let (Some(daemon), Ok(Some(keys))) = (&vcluster.daemon, vcluster.plugin_keys()) else {
        return false;
    };
    let Ok(Some(chart)) = daemon.fallback_settings() else { return false };
    let of_chart = PluginKeys::parse(Json::of(&chart.config).text());
    chart.enabled
        && keys != PluginKeys { rules: keys.rules.clone(), problems: keys.problems.clone(), ..of_chart }
}

/// Has findings only for what is wrong with vcluster's pods.
pub fn pods(vcluster: &Vcluster) -> Checked {
    let control_plane = vcluster.control_plane()?;
    let mut findings = Vec::new();
    if let Some((cause, cure)) = control_plane.failed_start(vcluster.workload()?, &vcluster.host_flags) {
        findings.push(Finding::attention(cause, cure));
    } else if control_plane.handover(Timestamp::now()) == Some(Handover::Partial) {
        let message = "vcluster runs pods with the plugin and without, so tenants see the host's conditions, and no rule is sure to hold";
        findings.push(Finding::attention(message, "finish its rollout, or roll it back"));
    }
    if let Some(problem) = control_plane.why_rules_are_unknown() {
        findings.push(Finding::attention(problem, "see the other findings, and the plugin's log"));
    }
    Ok(findings)
}

/// The policy is optional, since only a cluster's admin can apply it.
pub async fn policy(vcluster: &Vcluster) -> Checked {
    let workload = vcluster.workload()?;
    let is_in_force = match refuses_removal(vcluster, workload).await {
        Some(is_refused) => is_refused,
        None => {
            let call =
                Collection::of::<ValidatingAdmissionPolicyBinding>(&Scope::All).call(Verb::Get, POLICY);
            let binding = optional(vcluster.host.send(&call).await)?;
            binding.is_some() && workload.annotation(REMOVABLE).is_none()
        }
    };
    Ok(vec![Finding::ok(match (is_in_force, workload.annotation(REMOVABLE)) {
        (true, _) => "keep-plugin is in force, and refuses an upgrade that would drop the plugin".to_owned(),
        (false, Some(_)) => format!("keep-plugin is not in force while vcluster has the annotation {REMOVABLE}"),
        (false, None) => "keep-plugin is not in force, so an upgrade of vcluster can drop the plugin; apply charts/keep-plugin.yaml".to_owned(),
    })])
}

/// By a dry run, which the admin of a namespace may make. `None` if there is no plugin to remove, or no such right.
async fn refuses_removal(vcluster: &Vcluster, workload: &WorkloadObject) -> Option<bool> {
    let containers = workload.pod()?.init_containers.as_ref()?;
    let index = containers.iter().position(|container| container.name == PLUGIN_NAME)?;
    let patch = json!([{"op": "remove", "path": format!("/spec/template/spec/initContainers/{index}")}]);
    let collection = match workload.is_stateful_set {
        true => Collection::inside::<StatefulSet>(workload.namespace()),
        false => Collection::inside::<Deployment>(workload.namespace()),
    };
    match vcluster.host.dry_run(collection.call(Verb::JsonPatch, workload.name()).with(&patch)).await.ok()? {
        Admission::Admitted(_) => Some(false),
        // Another rule may have refused first.
        Admission::Refused(message) => message.contains(POLICY).then_some(true),
    }
}
