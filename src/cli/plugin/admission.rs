//! Chooses the resources and the security context of the plugin's init container, and tries vcluster's pod with them
//! by a server-side dry run.

use k8s_openapi::{
    DeepMerge,
    api::core::v1::{
        Container, EmptyDirVolumeSource, PersistentVolumeClaimVolumeSource, Pod, PodSpec,
        ResourceRequirements, SecurityContext, Volume,
    },
    apimachinery::pkg::{api::resource::Quantity, apis::meta::v1::OwnerReference},
};

use super::values::{HelmValues, VOLUME};
use crate::{
    cli::{
        Error, Result,
        lookup::{Vcluster, WorkloadObject},
    },
    client::{Admission, Collection},
    leadership::{PLUGIN_NAME, plugins_container},
    sync::parse,
};

/// The user of our image.
const USER: i64 = 65532;
/// Enough to copy one file, and less than any vcluster needs.
const SMALL: [(&str, &str); 3] = [("cpu", "50m"), ("memory", "128Mi"), ("ephemeral-storage", "128Mi")];

/// `helm upgrade --reuse-values` keeps each key of the present values that the new ones leave out.
fn merged<T: DeepMerge + Clone + Default>(present: Option<&T>, new: T) -> T {
    let mut merged = present.cloned().unwrap_or_default();
    merged.merge_from(new);
    merged
}

/// vcluster's own, which whatever admits that container also admits.
fn vclusters_resources(vcluster: &Container, present: Option<&Container>) -> ResourceRequirements {
    let own = ResourceRequirements { claims: None, ..vcluster.resources.clone().unwrap_or_default() };
    let mut resources = merged(present.and_then(|present| present.resources.as_ref()), own);
    // A limit that is kept from the present values must not be below a new request.
    for (name, limit) in resources.limits.iter_mut().flatten() {
        if let Some(request) = resources.requests.as_ref().and_then(|requests| requests.get(name))
            && parse::quantity(&request.0) > parse::quantity(&limit.0)
        {
            limit.clone_from(request);
        }
    }
    resources
}

/// An init container ends before the others start. So with no more than vcluster's own container has, it adds nothing
/// to what the pod takes from a quota or a node, also once vcluster is made smaller. The pod's QoS class stays.
fn capped(mut resources: ResourceRequirements) -> ResourceRequirements {
    for amounts in [&mut resources.requests, &mut resources.limits].into_iter().flatten() {
        for (name, small) in SMALL {
            if let Some(amount) = amounts.get_mut(name)
                && parse::quantity(&amount.0) > parse::quantity(small)
            {
                *amount = Quantity(small.to_owned());
            }
        }
    }
    resources
}

/// Whether a quota refuses the pod only because it is full, and not overdrawn. The new pod takes as much as an old one,
/// so it then fits in that one's place. `refusal` ends with: `, used: a=3,b=4, limited: a=3,b=5`.
fn is_only_full(refusal: &str) -> bool {
    let amounts = |label: &str| {
        let list = refusal.split_once("exceeded quota: ")?.1.split_once(label)?.1.split(' ').next()?;
        let amounts = list.split_terminator(',').map(|entry| parse::quantity(entry.split_once('=')?.1));
        amounts.collect::<Option<Vec<_>>>()
    };
    let [Some(used), Some(limited)] = [", used: ", ", limited: "].map(amounts) else { return false };
    used.iter().zip(limited).all(|(used, limit)| *used <= limit)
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
    let hardened = as_vcluster_over(Some(&restricted));
    let own = as_vcluster_over(present);
    [restricted, with_user, hardened, own]
}

/// The API server admits a container that must not run as root and is told to. Only the kubelet refuses it.
fn contradicts_its_user(admitted: &[u8]) -> bool {
    let Ok(Pod { spec: Some(pod), .. }) = &serde_json::from_slice(admitted) else { return false };
    let context = plugins_container(pod).and_then(|ours| ours.security_context.as_ref());
    context.is_some_and(|context| context.run_as_non_root == Some(true) && user(pod, context) == Some(0))
}

/// The pod that the workload's controller would make, with `plugin` in place of any that it has now.
fn pod_of(workload: &WorkloadObject, old_pod: Option<&Pod>, plugin: Option<Container>) -> Pod {
    let name = workload.name();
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
        let annotations = metadata.annotations.get_or_insert_default();
        annotations.insert("openshift.io/required-scc".to_owned(), constraint.clone());
    }
    // Some policies refuse a pod that has no controller.
    metadata.owner_references = Some(vec![OwnerReference {
        api_version: "apps/v1".to_owned(),
        kind: if workload.is_stateful_set { "StatefulSet" } else { "ReplicaSet" }.to_owned(),
        name: name.to_owned(),
        uid: workload.metadata.uid.clone().unwrap_or_default(),
        controller: Some(true),
        block_owner_deletion: None,
    }]);
    Pod { metadata, spec: Some(spec), status: None }
}

/// `image` is what the node will pull.
pub(super) async fn fit_container(vcluster: &Vcluster, values: &mut HelmValues, image: &str) -> Result<()> {
    let workload = vcluster.workload()?;
    let pod = workload.pod().ok_or("vcluster's workload has no pod template")?;
    let container = workload.vclusters_container().ok_or("vcluster's pod template has no container")?;
    let present = workload.plugin();
    let own = vclusters_resources(container, present);

    let mut first_refusal = None;
    for context in security_contexts(pod, container, present, values.plugin.security_context.clone()) {
        // A LimitRange may have a minimum.
        for resources in [capped(own.clone()), own.clone()] {
            values.plugin.resources = resources;
            values.plugin.security_context = context.clone();
            match try_pod(vcluster, Some(values.plugin.container(image)), &mut values.tried_as_caller).await?
            {
                Admission::Admitted(pod) if contradicts_its_user(&pod) => break,
                Admission::Admitted(_) => return Ok(()),
                Admission::Refused(message) if values.plugin.resources == own => {
                    first_refusal.get_or_insert(message);
                    break;
                }
                Admission::Refused(_) => {}
            }
        }
    }
    if let Admission::Refused(message) = try_pod(vcluster, None, &mut values.tried_as_caller).await? {
        return Err(Error::unfit(
            format!("the host refuses a new pod of vcluster even without the plugin: {message}"),
            "mend that first, since the hand-over restarts vcluster",
        ));
    }
    let message = first_refusal.unwrap_or_else(|| "it is made to run as root, and told not to".to_owned());
    Err(Error::unfit(
        format!("the host refuses vcluster's pod with the plugin: {message}"),
        format!("have that rule admit the init container {PLUGIN_NAME}"),
    ))
}

/// As the controller that will make the pod, since a rule may exempt the caller.
async fn try_pod(
    vcluster: &Vcluster,
    plugin: Option<Container>,
    as_caller: &mut Option<String>,
) -> Result<Admission> {
    let workload = vcluster.workload()?;
    let old_pods: Vec<_> = vcluster.control_plane()?.live_pods().collect();
    let pod = pod_of(workload, old_pods.first().copied(), plugin);
    let call = Collection::inside::<Pod>(workload.namespace()).create(&pod);
    let controller = match workload.is_stateful_set {
        true => "system:serviceaccount:kube-system:statefulset-controller",
        false => "system:serviceaccount:kube-system:replicaset-controller",
    };
    let admission = match vcluster.host.dry_run(call.clone().impersonating(controller)).await {
        Err(error) if error.code() == Some(403) => {
            *as_caller =
                Some(format!("you may not impersonate {controller}, so vcluster's pod was tried as you"));
            vcluster.host.dry_run(call).await?
        }
        admission => admission?,
    };
    // A dry run counts the new pod beside the old ones. Only a Deployment of one replica does so in its rollout.
    let deletes_first = old_pods.len() > usize::from(!workload.is_stateful_set);
    Ok(match admission {
        // The quota comes last in admission, so all else has admitted the pod.
        Admission::Refused(refusal) if deletes_first && is_only_full(&refusal) => {
            Admission::Admitted(serde_json::to_vec(&pod).unwrap_or_default().into())
        }
        admission => admission,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_cap_raises_nothing_adds_no_limit_and_keeps_a_pod_guaranteed() {
        let both = |amounts: Value| json!({"requests": amounts, "limits": amounts});
        for (own, expected) in [
            (json!({}), json!({})),
            (both(json!({"cpu": "2", "memory": "4Gi"})), both(json!({"cpu": "50m", "memory": "128Mi"}))),
            (
                json!({"requests": {"cpu": "1m", "memory": "1Gi"}}),
                json!({"requests": {"cpu": "1m", "memory": "128Mi"}}),
            ),
        ] {
            assert_eq!(json!(capped(serde_json::from_value(own).unwrap())), expected);
        }
    }

    #[test]
    fn an_old_pod_makes_room_only_in_a_quota_that_is_not_overdrawn() {
        for (amounts, is_full) in [
            ("pods=1, used: pods=3, limited: pods=3", true),
            ("pods=1, used: pods=4, limited: pods=3", false),
            ("cpu=300m,pods=1, used: cpu=1900m,pods=3, limited: cpu=2,pods=3", true),
            ("cpu=300m,pods=1, used: cpu=2100m,pods=3, limited: cpu=2,pods=3", false),
            ("pods=1", false),
        ] {
            let refusal = format!("pods \"p\" is forbidden: exceeded quota: q, requested: {amounts}");
            assert_eq!(is_only_full(&refusal), is_full, "{amounts}");
        }
    }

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
            assert_eq!(
                json!(vclusters_resources(&container(&own), Some(&container(&present)))),
                expected,
                "{present}"
            );
        }
    }
}
