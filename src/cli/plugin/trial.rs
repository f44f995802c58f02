//! Proves the plugin's image by running its init container once, in a pod that is placed as vcluster's is.
//!
//! A Job makes that pod. So it meets the rules that a controller meets, and it goes even if this command is killed.

use std::time::Duration;

use k8s_openapi::{
    api::{
        batch::v1::{Job, JobSpec},
        core::v1::{Affinity, EmptyDirVolumeSource, Event, Pod, PodSpec, PodTemplateSpec, Volume},
    },
    apimachinery::pkg::apis::meta::v1::{DeleteOptions, ObjectMeta},
};
use tokio::time::{sleep, timeout};

use super::values::{HelmValues, VOLUME};
use crate::{
    cli::{
        Error, Result,
        lookup::{Vcluster, trouble::Trouble},
    },
    client::Collection,
    sync::{Verb, printable},
};

const PATIENCE: Duration = Duration::from_secs(120);
const POLL: Duration = Duration::from_millis(500);
const SKIP: &str = "give --skip-image-trial if you know that vcluster's pod can run the image";

/// The pod has none of vcluster's labels, or it would count as a replica. Nor has it vcluster's priority or its token.
fn job(name: &str, vcluster: &PodSpec, values: &HelmValues, image: &str) -> Job {
    let vcluster = vcluster.clone();
    let node_affinity = vcluster.affinity.and_then(|affinity| affinity.node_affinity);
    let empty_dir = Some(EmptyDirVolumeSource::default());
    let brought = Some(values.pull_secrets.clone()).filter(|secrets| !secrets.is_empty());
    let pod = PodSpec {
        containers: vec![values.plugin.container(image)],
        volumes: Some(vec![Volume { name: VOLUME.to_owned(), empty_dir, ..Volume::default() }]),
        restart_policy: Some("Never".to_owned()),
        automount_service_account_token: Some(false),
        image_pull_secrets: vcluster.image_pull_secrets.or(brought),
        service_account_name: vcluster.service_account_name,
        security_context: vcluster.security_context,
        affinity: Some(Affinity { node_affinity, ..Affinity::default() }),
        node_name: vcluster.node_name,
        node_selector: vcluster.node_selector,
        tolerations: vcluster.tolerations,
        runtime_class_name: vcluster.runtime_class_name,
        scheduler_name: vcluster.scheduler_name,
        ..PodSpec::default()
    };
    let spec = JobSpec {
        template: PodTemplateSpec { metadata: None, spec: Some(pod) },
        backoff_limit: Some(0),
        active_deadline_seconds: (2 * PATIENCE).as_secs().try_into().ok(),
        ttl_seconds_after_finished: Some(60),
        ..JobSpec::default()
    };
    let metadata = ObjectMeta { name: Some(name.to_owned()), ..ObjectMeta::default() };
    Job { metadata, spec: Some(spec), status: None }
}

/// `image` is what the node will pull.
pub async fn run_trial(vcluster: &Vcluster, values: &HelmValues, image: &str) -> Result<()> {
    let workload = vcluster.workload()?;
    let pod = workload.pod().ok_or("vcluster's workload has no pod template")?;
    let name = format!("pod-status-syncer-trial-{:08x}", fastrand::u32(..));
    let jobs = Collection::inside::<Job>(workload.namespace());
    let created = vcluster.host.send(&jobs.create(&job(&name, pod, values, image))).await;
    created.map_err(|error| format!("the image cannot be tried: {error}; or {SKIP}"))?;

    let mut waits_for = "was not made".to_owned();
    let outcome = timeout(PATIENCE, follow_trial(vcluster, &name, &mut waits_for)).await;
    let with_its_pod =
        DeleteOptions { propagation_policy: Some("Background".to_owned()), ..DeleteOptions::default() };
    // If this fails, the Job's own deadline removes it.
    vcluster.host.send(&jobs.call(Verb::Delete, &name).with(&with_its_pod)).await.ok();
    let seconds = PATIENCE.as_secs();
    outcome.map_err(|_| {
        format!("after {seconds} s, the pod that tries the image {waits_for}; try again, or {SKIP}")
    })?
}

async fn follow_trial(vcluster: &Vcluster, job: &str, waits_for: &mut String) -> Result<()> {
    let namespace = &vcluster.namespace;
    // A tenant's pod can have any label, but not this owner.
    let pods = Collection::inside::<Pod>(namespace).labels(format!("job-name={job}"));
    let is_the_jobs =
        |pod: &Pod| pod.metadata.owner_references.iter().flatten().any(|owner| owner.name == job);
    let refusals = Collection::inside::<Event>(namespace)
        .fields(format!("involvedObject.name={job},reason=FailedCreate"));
    loop {
        sleep(POLL).await;
        let Some(pod) = pods.items::<Pod>(&vcluster.host).await?.into_iter().find(is_the_jobs) else {
            let Some(refusal) = refusals.items::<Event>(&vcluster.host).await?.pop() else { continue };
            let refusal = printable(&refusal.message.unwrap_or_default());
            let cause = format!("the host refuses the pod that tries the image: {refusal}");
            return Err(Error::unfit(cause, format!("have that rule admit it, or {SKIP}")));
        };
        match Trouble::of_pod(&pod) {
            Some(trouble @ Trouble::Unscheduled(_)) => *waits_for = trouble.to_string(),
            Some(trouble) => {
                let cause = format!("a pod with the plugin's image {trouble}, so vcluster would not start");
                return Err(Error::unfit(cause, "correct --image, or give --image-pull-secret"));
            }
            None if has_succeeded(&pod) => return Ok(()),
            None => *waits_for = "has not finished".to_owned(),
        }
    }
}

/// By our container alone, since an injected sidecar may never end.
fn has_succeeded(pod: &Pod) -> bool {
    let mut containers = pod.status.iter().flat_map(|status| &status.container_statuses).flatten();
    let ours = containers.find(|container| container.name == crate::leadership::PLUGIN_NAME);
    ours.and_then(|ours| ours.state.as_ref()?.terminated.as_ref()).is_some_and(|end| end.exit_code == 0)
}
