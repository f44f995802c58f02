//! Checks that the daemon's pods run, and that the daemon and the plugin are of one release.

use k8s_openapi::api::core::v1::Pod;

use super::{Checked, Daemon, Finding, Installation, Readable};
use crate::{
    cli::lookup::{ImageVersion, WorkloadObject},
    client::Cluster,
    sync::text::printable,
};

/// The reasons for which any container waits while it starts.
const STARTING: [&str; 2] = ["ContainerCreating", "PodInitializing"];

/// Why a pod does not run, unless it is only starting or stopping.
fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    if pod.metadata.deletion_timestamp.is_some() || status.phase.as_deref() == Some("Failed") {
        return None;
    }
    for container in status.container_statuses.iter().flatten().filter(|container| !container.ready) {
        let state = container.state.clone().unwrap_or_default();
        let last_end = state.terminated.or(container.last_state.clone().and_then(|state| state.terminated));
        if let Some(end) = last_end {
            let said = end.message.unwrap_or_default();
            let said =
                said.lines().rfind(|line| line.to_lowercase().contains("error")).or(end.reason.as_deref());
            return Some(format!(
                "keeps ending, with exit code {}: {}",
                end.exit_code,
                said.unwrap_or_default()
            ));
        }
        if let Some(reason) = state.waiting.and_then(|waiting| waiting.reason)
            && !STARTING.contains(&reason.as_str())
        {
            return Some(format!("cannot start: {reason}"));
        }
    }
    let mut conditions = status.conditions.iter().flatten();
    let unscheduled =
        conditions.find(|condition| condition.type_ == "PodScheduled" && condition.status == "False")?;
    Some(format!("has no node: {}", unscheduled.message.as_deref().unwrap_or_default()))
}

/// Has no finding while there is no daemon.
pub async fn pods(host: &Cluster, daemon: &Readable<Option<Daemon>>) -> Checked {
    let Some(daemon) = daemon.as_ref()? else { return Ok(Vec::new()) };
    let mut findings = Vec::new();
    for pod in daemon.workload.pods(host).await.map_err(|error| error.to_string())? {
        let Some(trouble) = trouble(&pod) else { continue };
        let (namespace, name) = (daemon.workload.namespace(), pod.metadata.name.unwrap_or_default());
        findings.push(Finding::attention(
            format!("the daemon's pod {name} {}", printable(&trouble)),
            format!("correct the release, or roll it back; see: kubectl -n {namespace} describe pod {name}"),
        ));
    }
    let conditions = &daemon.workload.status.conditions;
    if let Some(failure) =
        conditions.iter().find(|condition| condition.type_.as_deref() == Some("ReplicaFailure"))
    {
        findings.push(Finding::attention(
            format!(
                "the daemon's pods cannot be created: {}",
                printable(failure.message.as_deref().unwrap_or_default())
            ),
            "set the chart's values to meet that rule, such as `resources`",
        ));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("no pod of the daemon is failing"));
    }
    Ok(findings)
}

/// Has a finding only if the images show that the releases differ.
pub fn skew(installation: &Installation, daemon: &Readable<Option<Daemon>>) -> Vec<Finding> {
    let (Ok(vcluster), Ok(Some(daemon))) = (&installation.workload, daemon) else { return Vec::new() };
    match [daemon.image(), WorkloadObject::plugin_image(vcluster)].map(|image| ImageVersion::of(image?)) {
        [Some(daemon), Some(plugin)] if daemon.differs_from(&plugin) => {
            vec![Finding::outdated_values(format!("the daemon is of {daemon}, and the plugin of {plugin}"))]
        }
        _ => Vec::new(),
    }
}
