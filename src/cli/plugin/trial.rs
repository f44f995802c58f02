//! Chooses the resources and the security context of the plugin's init container, and tries vcluster's pod with them
//! by a server-side dry run.

use k8s_openapi::{
    DeepMerge,
    api::core::v1::{
        Container, EmptyDirVolumeSource, PersistentVolumeClaimVolumeSource, Pod, PodSpec,
        ResourceRequirements, SecurityContext, Volume,
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};

use super::{
    fit::{FitError, Target},
    quota,
    values::{PluginValues, VOLUME},
};
use crate::{cli::lookup::WorkloadObject, client::Admission, leadership::PLUGIN_NAME, sync::quantity};

/// The user of our image.
const USER: i64 = 65532;

/// `helm upgrade --reuse-values` keeps each key of the present values that the new ones leave out.
fn merged<T: DeepMerge + Clone + Default>(present: Option<&T>, new: T) -> T {
    let mut merged = present.cloned().unwrap_or_default();
    merged.merge_from(new);
    merged
}

/// vcluster's own, which whatever admits that container also admits. An init container ends before the others start,
/// so these add nothing to what the pod takes from a quota or a node, and its QoS class stays.
fn resources(vcluster: &Container, present: Option<&Container>) -> ResourceRequirements {
    let own = ResourceRequirements { claims: None, ..vcluster.resources.clone().unwrap_or_default() };
    let mut resources = merged(present.and_then(|present| present.resources.as_ref()), own);
    // A limit that is kept from the present values must not be below a new request.
    for (name, limit) in resources.limits.iter_mut().flatten() {
        if let Some(request) = resources.requests.as_ref().and_then(|requests| requests.get(name))
            && quantity::parse(&request.0) > quantity::parse(&limit.0)
        {
            limit.clone_from(request);
        }
    }
    resources
}

fn user(pod: &PodSpec, context: &SecurityContext) -> Option<i64> {
    context.run_as_user.or(pod.security_context.as_ref().and_then(|pod| pod.run_as_user))
}

/// The strictest first. None has more rights than vcluster's own container, and the last is that container's own.
fn security_contexts(
    pod: &PodSpec,
    vcluster: &Container,
    present: Option<&Container>,
    restricted: SecurityContext,
) -> [SecurityContext; 4] {
    let present = present.and_then(|present| present.security_context.as_ref());
    let restricted = merged(present, restricted);
    let with_user = SecurityContext { run_as_user: Some(USER), ..restricted.clone() };
    let as_vcluster_over = |base| {
        let mut context = merged(base, vcluster.security_context.clone().unwrap_or_default());
        if user(pod, &context) == Some(0) {
            context.run_as_non_root = Some(false);
        }
        context
    };
    let (hardened, own) = (as_vcluster_over(Some(&restricted)), as_vcluster_over(present));
    [restricted, with_user, hardened, own]
}

/// The API server admits a container that must not run as root and is told to. Only the kubelet refuses it.
fn contradicts_its_user(pod: &Pod) -> bool {
    let Some(pod) = &pod.spec else { return false };
    let ours = pod.init_containers.iter().flatten().find(|container| container.name == PLUGIN_NAME);
    ours.and_then(|container| container.security_context.as_ref())
        .is_some_and(|context| context.run_as_non_root == Some(true) && user(pod, context) == Some(0))
}

/// The pod that the workload's controller would make, with `plugin` in place of any that it has now.
fn pod_of(workload: &WorkloadObject, old_pod: Option<&Pod>, plugin: Option<Container>) -> Pod {
    let name = workload.metadata.name.clone().unwrap_or_default();
    let mut spec = workload.pod().cloned().unwrap_or_default();
    let containers = spec.init_containers.get_or_insert_default();
    containers.retain(|container| container.name != PLUGIN_NAME);
    containers.splice(..0, plugin);

    let volumes = spec.volumes.get_or_insert_default();
    if !volumes.iter().any(|volume| volume.name == VOLUME) {
        let empty_dir = Some(EmptyDirVolumeSource::default());
        volumes.push(Volume { name: VOLUME.to_owned(), empty_dir, ..Volume::default() });
    }
    for claim in workload.spec.volume_claim_templates.iter().filter_map(|claim| claim.metadata.name.clone()) {
        let source =
            PersistentVolumeClaimVolumeSource { claim_name: format!("{claim}-{name}-0"), read_only: None };
        volumes.retain(|volume| volume.name != claim);
        volumes.push(Volume { name: claim, persistent_volume_claim: Some(source), ..Volume::default() });
    }

    let mut metadata = workload.spec.template.metadata.clone().unwrap_or_default();
    metadata.name = Some(format!("{name}-dry-run"));
    // OpenShift would otherwise admit the pod by the caller's own constraints, which the controller lacks.
    if let Some(constraint) =
        old_pod.and_then(|pod| pod.metadata.annotations.as_ref()?.get("openshift.io/scc"))
    {
        metadata
            .annotations
            .get_or_insert_default()
            .insert("openshift.io/required-scc".to_owned(), constraint.clone());
    }
    // Some policies refuse a pod that has no controller.
    metadata.owner_references = Some(vec![OwnerReference {
        api_version: "apps/v1".to_owned(),
        kind: if workload.is_stateful_set { "StatefulSet" } else { "ReplicaSet" }.to_owned(),
        name,
        uid: workload.metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    }]);
    Pod { metadata, spec: Some(spec), status: None }
}

impl Target<'_> {
    /// `image` is what the node will pull.
    pub(super) async fn fit_container(&self, plugin: &mut PluginValues, image: &str) -> Result<(), FitError> {
        let workload = self.workload()?;
        let pod = workload.pod().ok_or("vcluster's workload has no pod template")?;
        let vcluster = pod.containers.first().ok_or("vcluster's pod template has no container")?;
        let present = workload.plugin();
        plugin.resources = resources(vcluster, present);
        let mut old_pods = workload.pods(self.host).await?;
        old_pods
            .retain(|pod| pod.status.as_ref().and_then(|status| status.phase.as_deref()) != Some("Failed"));

        let mut first_refusal = None;
        for context in security_contexts(pod, vcluster, present, plugin.security_context.clone()) {
            plugin.security_context = context;
            match self.try_pod(&old_pods, Some(plugin.container(image))).await? {
                Admission::Admitted(pod) if contradicts_its_user(&pod) => {}
                Admission::Admitted(_) => return Ok(()),
                Admission::Refused(message) => drop(first_refusal.get_or_insert(message)),
            }
        }
        if let Admission::Refused(message) = self.try_pod(&old_pods, None).await? {
            return Err(FitError::unfit(
                format!("the host refuses a new pod of vcluster even without the plugin: {message}"),
                "mend that first, since the hand-over restarts vcluster",
            ));
        }
        let message =
            first_refusal.unwrap_or_else(|| "it is made to run as root, and told not to".to_owned());
        Err(FitError::unfit(
            format!("the host refuses vcluster's pod with the plugin: {message}"),
            format!("have that rule admit the init container {PLUGIN_NAME}"),
        ))
    }

    async fn try_pod(&self, old_pods: &[Pod], plugin: Option<Container>) -> Result<Admission, FitError> {
        let workload = self.workload()?;
        let pod = pod_of(workload, old_pods.first(), plugin);
        // A dry run counts the new pod beside the old ones. Only a Deployment of one replica does so in its rollout.
        let deleted_first =
            if workload.is_stateful_set || old_pods.len() > 1 { old_pods.first() } else { None };
        let deleted_first = deleted_first.and_then(|old| old.spec.as_ref());
        Ok(match self.host.dry_run(&self.installation.namespace, &pod).await? {
            // The quota comes last in admission, so all else has admitted the pod.
            Admission::Refused(refusal)
                if deleted_first.is_some_and(|old| quota::fits_in_place_of(old, &refusal)) =>
            {
                Admission::Admitted(Box::new(pod))
            }
            admission => admission,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn resources_are_vclusters_own_over_what_helm_keeps() {
        let container = |resources: &Value| -> Container {
            serde_json::from_value(json!({"name": "c", "resources": resources})).unwrap()
        };
        let own = json!({"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"memory": "4Gi"}});
        let with_cpu_limit =
            |limit| json!({"requests": own["requests"], "limits": {"cpu": limit, "memory": "4Gi"}});
        for (present, expected) in [
            (json!({}), own.clone()),
            (
                json!({"requests": {"cpu": "10m"}, "limits": {"cpu": "500m", "memory": "64Mi"}}),
                with_cpu_limit("1"),
            ),
            (json!({"limits": {"cpu": "2"}}), with_cpu_limit("2")),
        ] {
            assert_eq!(json!(resources(&container(&own), Some(&container(&present)))), expected, "{present}");
        }
    }
}
