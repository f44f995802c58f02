//! Checks that a resource quota leaves room for the daemon.

use k8s_openapi::api::core::v1::ResourceQuota;

use super::{Checked, Daemon, Finding, Installation, Readable};
use crate::{
    client::{Cluster, Collection},
    leadership::Handover,
    sync::quantity,
};

/// The chart's defaults.
const REPLICAS: u32 = 1;
const EACH_POD: [(&str, &str); 8] = [
    ("pods", "1"),
    ("count/pods", "1"),
    ("cpu", "20m"),
    ("requests.cpu", "20m"),
    ("limits.cpu", "500m"),
    ("memory", "32Mi"),
    ("requests.memory", "32Mi"),
    ("limits.memory", "128Mi"),
];
const MOVE_OUT: &str = "install the chart in another namespace with vcluster.namespace";

/// The resources of which there is too little left for so many pods.
fn exhausted(quota: &ResourceQuota, pods: u32) -> impl Iterator<Item = &'static str> {
    let is_exhausted = move |(resource, each): (&'static str, &str)| {
        let status = quota.status.as_ref()?;
        let [hard, used] =
            [&status.hard, &status.used].map(|amounts| quantity::parse(&amounts.as_ref()?.get(resource)?.0));
        (pods > 0 && used.unwrap_or(0.0) + quantity::parse(each)? * f64::from(pods) > hard? + 1e-6)
            .then_some(resource)
    };
    EACH_POD.into_iter().filter_map(is_exhausted)
}

pub async fn check(
    host: &Cluster,
    installation: &Installation,
    daemon: &Readable<Option<Daemon>>,
) -> Checked {
    let handover = installation.workload.as_ref()?.handover();
    let daemon = daemon.as_ref()?.as_ref().map(|daemon| &daemon.workload);
    let namespace = daemon.map_or(installation.namespace.as_str(), |daemon| daemon.namespace());
    if daemon.is_none() && handover == Handover::WithFallback {
        return Ok(vec![Finding::ok("the fallback needs no room in a quota")]);
    }
    let collection = Collection::inside::<ResourceQuota>(namespace);
    let quotas: Vec<ResourceQuota> = host.items(&collection).await.map_err(|error| error.to_string())?;
    let pods = daemon
        .map_or(REPLICAS, |daemon| daemon.spec.replicas.unwrap_or(1).saturating_sub(daemon.status.replicas));
    let mut findings = Vec::new();
    for quota in &quotas {
        let (name, resources) =
            (quota.metadata.name.as_deref().unwrap_or_default(), exhausted(quota, pods).collect::<Vec<_>>());
        if !resources.is_empty() {
            let message = format!(
                "the quota {name} has too little {} left for {pods} more pods of the daemon",
                resources.join(", ")
            );
            findings.push(Finding::attention(message, format!("raise it, or {MOVE_OUT}")));
        }
    }
    let is_exposed = namespace == installation.namespace && handover == Handover::Plugin;
    if is_exposed && !quotas.is_empty() {
        let message = "a tenant can fill the quota and lock the daemon out, and there is no fallback";
        findings.push(Finding::attention(message, format!("switch the fallback on, or {MOVE_OUT}")));
    }
    if findings.is_empty() {
        findings.push(Finding::ok(format!("no quota in {namespace} keeps the daemon out")));
    }
    Ok(findings)
}
