//! Checks the daemon by what it does: one that is Ready and renews its Lease has reached both servers.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    core::v1::{Pod, ResourceQuota},
    networking::v1::NetworkPolicy,
};
use kube::{Resource, ResourceExt};

use super::finding::{Checked, Finding};
use crate::{
    cli::{
        Result,
        lookup::{
            Daemon, Vcluster,
            trouble::{Trouble, is_live, is_ready},
        },
    },
    client::{Call, Collection},
    leadership::Handover,
    sync::{printable, release::ImageVersion},
};

/// Has no finding while there is no daemon.
pub async fn health(vcluster: &Vcluster) -> Checked {
    let Some(daemon) = &vcluster.daemon else { return Ok(Vec::new()) };
    if daemon.workload.is_scaled_to_zero() {
        return Ok(vec![Finding::ok("the daemon is scaled to 0")]);
    }
    let mut pods = daemon.workload.pods(&vcluster.host).await?;
    pods.retain(is_live);
    let mut findings = Vec::new();
    for pod in &pods {
        let Some(trouble) = Trouble::of_pod(pod) else { continue };
        let name = pod.name_any();
        let describe = vcluster.host_flags.kubectl(daemon.workload.namespace(), &["describe", "pod", &name]);
        let cure = format!("correct the release, or roll it back; see: {describe}");
        findings.push(Finding::attention(format!("the daemon's pod {name} {trouble}"), cure));
    }
    let mut conditions = daemon.workload.status.conditions.iter();
    if let Some(failure) = conditions.find(|condition| condition.type_.as_deref() == Some("ReplicaFailure")) {
        let cause = printable(failure.message.as_deref().unwrap_or_default());
        findings.push(Finding::attention(
            format!("the daemon's pods cannot be created: {cause}"),
            "set the chart's values to meet that rule, such as `resources`",
        ));
    }
    if !findings.is_empty() {
        return Ok(findings);
    }
    let Some(fault) = fault(vcluster, daemon, &pods).await? else {
        return Ok(vec![Finding::ok("the daemon is Ready, and has reached both servers")]);
    };
    let reason = match pods.iter().find(|pod| !is_ready(pod)).or(pods.first()) {
        Some(pod) => own_reason(vcluster, daemon, pod).await,
        None => "it has no pod".to_owned(),
    };
    let cure = "if it has only just started, run check again; otherwise mend that cause";
    Ok(vec![Finding::attention(format!("{fault}; {reason}"), cure)])
}

async fn fault(vcluster: &Vcluster, daemon: &Daemon, pods: &[Pod]) -> Result<Option<&'static str>> {
    if pods.is_empty() || !pods.iter().all(is_ready) {
        return Ok(Some("the daemon is not Ready"));
    }
    let config = &daemon.flags.as_ref()?.config;
    if !config.uses_lease() || config.dry_run {
        return Ok(None);
    }
    let lease = vcluster.lease()?;
    let workload = vcluster.workload()?;
    let now = vcluster.host.time().await?;
    let should_write = workload.handover() != Handover::None && !workload.is_scaled_to_zero();
    Ok(if !lease.is_renewed(now) {
        Some("the daemon does not renew its Lease")
    } else if should_write && lease.writer(now).is_none() {
        Some("the daemon cannot write all pods")
    } else {
        None
    })
}

async fn own_reason(vcluster: &Vcluster, daemon: &Daemon, pod: &Pod) -> String {
    let container = daemon.container().map_or("daemon", |container| &container.name);
    let call = Call::get_pod(daemon.workload.namespace(), &pod.name_any()).end_of_log(container);
    let log = match vcluster.host.send(&call).await {
        Ok(log) => String::from_utf8_lossy(&log).into_owned(),
        Err(error) => return format!("its log cannot be read: {error}"),
    };
    // A lasting fault has one warning, which may be long ago, and stands in each summary.
    let in_summary = |line: &str| {
        let (_, cause) = line.split_once(" cause=").or(line.split_once(r#""cause":"#))?;
        serde_json::Deserializer::from_str(cause).into_iter::<String>().next()?.ok()
    };
    let in_warning = |line: &str| {
        let (_, warning) = line.split_once("WARN").or(line.split_once("ERROR"))?;
        Some(warning.trim_start_matches(['"', ',', ' ']).to_owned())
    };
    for line in log.lines().rev() {
        if let Some(reason) = in_warning(line).or(in_summary(line).filter(|_| line.contains("summary"))) {
            return format!("its log says: {}", printable(&reason));
        }
    }
    "its log names no cause".to_owned()
}

/// For a daemon that is failing: names all objects of a kind in the daemon's namespace and in vcluster's.
async fn suspects<K: Resource<DynamicType = ()>>(
    vcluster: &Vcluster,
    daemon: &Daemon,
    what: &str,
    cure: &str,
) -> Checked {
    let mut names = Vec::new();
    for namespace in BTreeSet::from([daemon.workload.namespace(), &vcluster.namespace]) {
        let objects = Collection::inside::<K>(namespace);
        names.extend(objects.collect(&vcluster.host, |raw| Some(raw.id.to_string())).await?);
    }
    let finding = Finding::attention(format!("these {what}: {}", printable(&names.join(", "))), cure);
    Ok(if names.is_empty() { Vec::new() } else { vec![finding] })
}

pub async fn quotas(vcluster: &Vcluster, daemon: &Daemon) -> Checked {
    let cure =
        "if one is the cause, raise it, or install the chart in another namespace with vcluster.namespace";
    suspects::<ResourceQuota>(vcluster, daemon, "quotas may keep the daemon out", cure).await
}

pub async fn network_policies(vcluster: &Vcluster, daemon: &Daemon) -> Checked {
    let cure = format!(
        "if one is the cause, set networkPolicy.enabled in the chart, and admit the pods with release={} in \
         vcluster's policies.networkPolicy.controlPlane.ingress",
        daemon.workload.release()
    );
    suspects::<NetworkPolicy>(vcluster, daemon, "network policies may cut the daemon off", &cure).await
}

/// Has a finding only if the images show that the releases differ.
pub fn skew(vcluster: &Vcluster) -> Vec<Finding> {
    let (Ok(workload), Some(daemon)) = (vcluster.workload(), &vcluster.daemon) else { return Vec::new() };
    match [daemon.image(), workload.plugin_image()].map(|image| ImageVersion::of(image?)) {
        [Some(daemon), Some(plugin)] if daemon.differs_from(&plugin) => {
            vec![Finding::outdated_values(format!("the daemon is of {daemon}, and the plugin of {plugin}"))]
        }
        _ => Vec::new(),
    }
}
