//! Checks of vcluster's version and its values.

use super::finding::{Checked, Finding};
use crate::{
    cli::lookup::Vcluster,
    leadership::PLUGIN_NAME,
    sync::{Scope, printable, release::VclusterVersion},
};

/// `planned` is a version to which vcluster is to be upgraded.
pub fn version(vcluster: &Vcluster, planned: Option<&VclusterVersion>) -> Checked {
    let version = match planned {
        Some(planned) => Some(planned.clone()),
        None => vcluster.workload()?.vcluster_version(),
    };
    let version = version.ok_or("neither its image nor its chart names a release of vcluster")?;
    Ok(vec![match version.problem() {
        Some((problem, cure)) => Finding::attention(problem, cure),
        None => Finding::ok(format!("vcluster {version} is supported")),
    }])
}

pub fn configuration(vcluster: &Vcluster) -> Checked {
    let values = vcluster.values()?;
    let mut findings = Vec::new();
    if values.host_scopes(&vcluster.name, &vcluster.namespace).is_empty() {
        let message = "this vcluster runs no pods on the host";
        findings.push(Finding::attention(message, "do not install the plugin or the daemon here"));
    }
    for path in values.status_patches() {
        let message =
            format!("the patch of {} in sync.toHost.pods has no effect with the plugin", printable(&path));
        findings.push(Finding::attention(message, "remove it, or leave this vcluster as it is"));
    }
    for name in values.plugins().into_keys().filter(|name| name.as_str() > PLUGIN_NAME) {
        let name = printable(&name);
        let message = format!("the plugin {name} runs after ours, and can undo its work if it hooks pods");
        findings.push(Finding::attention(message, format!("give it a name that sorts before {PLUGIN_NAME}")));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("nothing in vcluster's values stands in the way"));
    }
    Ok(findings)
}

pub fn namespaces(vcluster: &Vcluster) -> Checked {
    vcluster.values()?;
    let names = |scopes: &[Scope]| printable(&scopes.iter().map(Scope::name).collect::<Vec<_>>().join(", "));
    let mut needed = vcluster.host_scopes();
    let Some(daemon) = &vcluster.daemon else {
        let advice = if needed == [Scope::Namespace(vcluster.namespace.clone())] {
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
