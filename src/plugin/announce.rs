//! What the plugin tells daemons and commands, in two places that only the host's side can read.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Map, json};
use tokio::time::sleep;

use super::{surroundings::Surroundings, writer::Writer};
use crate::{
    client::{Call, Cluster, Collection, values::Site},
    leadership::{HOST_NAMESPACES, LeaseRequest, PROBLEM},
    sync::{Scope, Verb, log, retry},
};

const POLL: Duration = Duration::from_secs(1);
/// In a rollout, two replicas have different records. Neither must keep undoing the other's.
const RECORD_AGAIN: Duration = Duration::from_secs(60);
const FAILED: &str = "the plugin cannot write its record on the Lease, or its annotations on vcluster's pod; \
    run `pod-status-syncer check`";

/// Runs for ever.
pub async fn run(writer: &Writer, host: &Cluster, site: &Site, own_pod: &str) {
    let mut recorded_at = None::<Instant>;
    let mut failures = 0;
    loop {
        sleep(POLL.max(retry::POD.delay(failures, &mut fastrand::Rng::new()))).await;
        let has_just_recorded = recorded_at.is_some_and(|at| at.elapsed() < RECORD_AGAIN);
        let record = record_on_lease(&writer.surroundings.lock(), has_just_recorded);
        let annotate = annotate_pod(&writer.surroundings.lock(), site, own_pod);
        let mut errors = Vec::new();
        if let Some(request) = record {
            match host.lease(&site.namespace, &site.vcluster, request).await {
                Ok(_) => recorded_at = Some(Instant::now()),
                Err(error) => errors.push(error),
            }
        }
        if let Some(call) = annotate {
            errors.extend(host.send(&call).await.err());
        }
        errors.retain(|error| !error.is_stale());
        errors.iter().for_each(|error| log::failed(error, FAILED));
        failures = if errors.is_empty() { 0 } else { failures.saturating_add(1) };
    }
}

/// The plugin's rules and version. The record outlasts the plugin, and so shows its loss.
fn record_on_lease(surroundings: &Surroundings, has_just_recorded: bool) -> Option<LeaseRequest> {
    let wanted = surroundings.own_record()?;
    let lease = surroundings.lease();
    let recorded = lease.and_then(|lease| lease.plugin.as_ref());
    let is_anothers = recorded.is_some_and(|recorded| recorded.version.is_some());
    let must_wait = is_anothers && has_just_recorded && !surroundings.is_only_replica();
    // An uninstall deletes the Lease while vcluster's old pod is still stopping.
    let is_stopping = surroundings.own_pod().is_some_and(|pod| pod.deletion.is_some());
    if recorded == Some(&wanted) || must_wait || is_stopping {
        return None;
    }
    let mut updated = Box::new(lease.cloned().unwrap_or_default());
    updated.plugin = Some(wanted);
    Some(if lease.is_some() { LeaseRequest::Update(updated) } else { LeaseRequest::Create(updated) })
}

/// Where the host pods are, with namespace sync, and why the rules cannot be read.
fn annotate_pod(surroundings: &Surroundings, site: &Site, own_pod: &str) -> Option<Call> {
    let names = site.host_scopes.iter().map(Scope::name).collect::<Vec<_>>().join(",");
    let namespaces = Some(names.as_str()).filter(|names| !names.is_empty() && *names != site.namespace);
    let wanted = [(HOST_NAMESPACES, namespaces), (PROBLEM, surroundings.problem)];
    let present = &surroundings.own_pod()?.annotations;
    if wanted.iter().all(|(key, value)| present.get(*key).map(String::as_str) == *value) {
        return None;
    }
    // An apply removes what only an earlier one had.
    let annotations = wanted.into_iter().filter_map(|(key, value)| Some((key.to_owned(), json!(value?))));
    let metadata = json!({"name": own_pod, "annotations": Map::from_iter(annotations)});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
    Some(Collection::inside::<Pod>(&site.namespace).call(Verb::Apply, own_pod).with(&pod))
}
