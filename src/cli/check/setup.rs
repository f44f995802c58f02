//! Checks of vcluster's version, its values and the plugin's Helm values.

use std::ops::RangeInclusive;

use k8s_openapi::jiff::Timestamp;

use super::{Checked, Daemon, Finding, Installation, Readable};
use crate::{
    cli::lookup::{control_planes, is_sole_writer},
    client::Cluster,
    leadership::{Handover, PLUGIN_NAME, command_to_remove_rules},
    plugin::PluginKeys,
    sync::{Scope, plan::Rules, pod::Json, text::printable},
};

/// Minor versions of 0.x, as in docs/reference/support.md.
const SUPPORTED: RangeInclusive<u32> = 29..=37;

pub fn version(installation: &Installation) -> Checked {
    let found = installation.workload.as_ref()?.vcluster_release();
    let (text, version) = found.ok_or("neither its image nor its chart names a release of vcluster")?;
    let (text, (oldest, newest)) = (printable(text), SUPPORTED.into_inner());
    Ok(vec![match version {
        (0, minor) if SUPPORTED.contains(&minor) => Finding::ok(format!("vcluster {text} is supported")),
        (0, minor) if minor < oldest => Finding::attention(
            format!("vcluster {text} is not supported"),
            format!("upgrade it to v0.{oldest} or later"),
        ),
        _ => Finding::attention(
            format!("vcluster {text} is newer than v0.{newest}, the last that this release knows"),
            "try the plugin on a vcluster of that version that does not matter",
        ),
    }])
}

pub fn configuration(installation: &Installation) -> Checked {
    let values = installation.values.as_ref()?;
    let mut findings = Vec::new();
    if values.host_scopes(&installation.vcluster, &installation.namespace).is_empty() {
        findings.push(Finding::attention(
            "this vcluster runs no pods on the host",
            "do not install the plugin or the daemon here",
        ));
    }
    for path in values.status_patches() {
        let message =
            format!("the patch of {} in sync.toHost.pods has no effect with the plugin", printable(path));
        findings.push(Finding::attention(message, "remove it, or leave this vcluster as it is"));
    }
    for name in values.plugins().into_keys().filter(|name| *name > PLUGIN_NAME) {
        let message =
            format!("the plugin {} runs after ours, and can undo its work if it hooks pods", printable(name));
        findings.push(Finding::attention(message, format!("give it a name that sorts before {PLUGIN_NAME}")));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("nothing in vcluster's values stands in the way"));
    }
    Ok(findings)
}

pub fn namespaces(installation: &Installation, daemon: &Readable<Option<Daemon>>) -> Checked {
    installation.values.as_ref()?;
    let names = |scopes: &[Scope]| printable(&scopes.iter().map(Scope::name).collect::<Vec<_>>().join(", "));
    let mut needed = installation.host_scopes();
    let Some(daemon) = daemon.as_ref()? else {
        let advice = if needed == [Scope::Namespace(installation.namespace.clone())] {
            ""
        } else {
            ", which a daemon must watch too"
        };
        return Ok(vec![Finding::ok(format!("vcluster puts pods in {}{advice}", names(&needed)))]);
    };
    let all = names(&needed);
    let watched = daemon.flags.as_ref()?.common.host_scopes().unwrap_or_default();
    needed.retain(|scope| !scope.is_within(&watched));
    let message = format!("vcluster puts pods in {}, which the daemon does not watch", names(&needed));
    Ok(vec![match &needed[..] {
        [] => Finding::ok(format!("the daemon watches {all}")),
        [Scope::All] => Finding::attention(message, "set allHostNamespaces=true"),
        _ => Finding::attention(message, "add that to extraHostNamespaces"),
    }])
}

pub fn plugin(
    installation: &Installation,
    daemon: &Readable<Option<Daemon>>,
    rules_in_force: &Readable<Rules>,
) -> Checked {
    let handover = installation.workload.as_ref()?.handover();
    if handover == Handover::None
        && let Some(daemon) = daemon.as_ref()?
        && is_sole_writer(daemon.flags.as_ref()?)
    {
        return Ok(vec![Finding::attention(
            "the daemon is the sole writer beside vcluster's own sync, which deletes from the host each condition that it hides",
            "set soleWriter=false at once, and take --sole-writer and its variable out of extraArgs and extraEnv",
        )]);
    }
    let keys = installation.plugin_keys()?;
    let configured = keys.as_ref().map_or(Some(Rules::default()), |keys| keys.rules.clone());
    let finding = match (handover, keys) {
        (Handover::None, None) => Finding::ok("vcluster has no plugin yet, and syncs status itself"),
        (Handover::None, Some(_)) => Finding::outdated_values(
            format!("vcluster's pods have no init container called {PLUGIN_NAME}, so no daemon would write"),
        ),
        (Handover::Plugin, _) => Finding::outdated_values(
            "the plugin has no fallback, so status stands still while no daemon runs",
        ),
        (_, Some(keys)) if !keys.problems.is_empty() => Finding::attention(
            format!("the plugin's config is bad: {}", keys.problems.join("; ")),
            "correct it in vcluster's values",
        ),
        (Handover::WithFallback, _) if configured.as_ref() == Some(rules_in_force.as_ref()?) => {
            Finding::ok(if lacks_settings_of_chart(installation, daemon) {
                "the fallback is on and has the rules, though not all of the chart's other settings"
            } else {
                "the plugin's values are current, and the fallback is on"
            })
        }
        _ => Finding::outdated_values(
            "the plugin's config has other rules than the daemon; the daemon's are in force, for the fallback too",
        )
        .extend_hint(&format!(
            "or, if the daemon is gone for good and its rules are to go too, run: {}",
            command_to_remove_rules(&installation.namespace, &installation.vcluster)
        )),
    };
    Ok(vec![finding])
}

pub fn lacks_settings_of_chart(installation: &Installation, daemon: &Readable<Option<Daemon>>) -> bool {
    let (Ok(Some(daemon)), Ok(Some(keys))) = (daemon, installation.plugin_keys()) else { return false };
    let Ok(Some(chart)) = daemon.fallback_settings() else { return false };
    let of_chart = PluginKeys::parse(Json::of(&chart.config).text());
    chart.enabled
        && keys != PluginKeys { rules: keys.rules.clone(), problems: keys.problems.clone(), ..of_chart }
}

/// Has a finding only while a rollout is under way.
pub async fn rollout(host: &Cluster, Installation { namespace, vcluster, .. }: &Installation) -> Checked {
    let all = control_planes(host, &Scope::Namespace(namespace.clone()))
        .await
        .map_err(|error| error.to_string())?;
    let pods = all.get(&(namespace.clone(), vcluster.clone()));
    if pods.and_then(|pods| pods.handover(Timestamp::now())) != Some(Handover::Partial) {
        return Ok(Vec::new());
    }
    let message = "vcluster runs pods with the plugin and without, so tenants see the host's conditions, and no rule is sure to hold";
    Ok(vec![Finding::attention(message, "finish its rollout, or roll it back")])
}
