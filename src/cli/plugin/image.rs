//! Makes sure, as far as the host can tell, that vcluster's pod will be able to pull the plugin's image.

use std::collections::BTreeSet;

use clap::Args;
use k8s_openapi::api::core::v1::{LocalObjectReference, Pod, PodSpec, Secret, ServiceAccount};
use serde_json::json;

use super::values::HelmValues;
use crate::{
    cli::{
        Error, Result,
        environment::CommaList,
        lookup::{
            Daemon, Vcluster, WorkloadObject,
            trouble::{is_live, is_ready},
        },
    },
    sync::{parse, printable},
};

#[derive(Args)]
pub struct ImageFlags {
    /// The plugin's image, as vcluster's nodes pull it; by default the daemon's, or else the plugin's present one
    #[arg(long, value_parser = image)]
    pub image: Option<String>,

    /// A Secret that the plugin's image needs. vcluster gives it to tenants' pods too. Repeatable; empty for none
    #[arg(long, value_name = "NAME", value_parser = |text: &str| CommaList::parse(text, parse::name))]
    image_pull_secret: Vec<CommaList<String>>,
}

impl ImageFlags {
    /// `None` if the flag was not given.
    pub fn pull_secrets(&self) -> Option<BTreeSet<String>> {
        CommaList::join(&self.image_pull_secret).map(BTreeSet::from_iter)
    }
}

fn image(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./:@[]".contains(c);
    if text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[') && text.chars().all(allowed) {
        Ok(text.to_owned())
    } else {
        Err("write an image such as registry.example.com/pod-status-syncer:TAG")
    }
}

/// vcluster's chart puts its `defaultImageRegistry` in front of any plugin's image, even a fully qualified one.
fn below_registry<'a>(image: &'a str, registry: &str) -> Result<&'a str> {
    if let Some(rest) = image.strip_prefix(registry).and_then(|rest| rest.strip_prefix('/')) {
        return Ok(rest);
    }
    let name = printable(image.rsplit('/').next().unwrap_or_default());
    let registry = printable(registry);
    let image = printable(image);
    Err(Error::unfit(
        format!(
            "vcluster pulls every image from its defaultImageRegistry {registry}, and {image} is not there"
        ),
        format!("copy the image to that registry, and give --image {registry}/{name}"),
    ))
}

fn has_image(pod: &Pod, image: &str) -> bool {
    let mut containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    containers.any(|container| container.image.as_deref() == Some(image))
}

/// Whether a scheduler chooses among the same nodes for both.
fn is_placed_alike(one: &PodSpec, other: &PodSpec) -> bool {
    let [one, other] = [one, other].map(|pod| {
        let affinity = pod.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let selector = pod.node_selector.as_ref().filter(|selector| !selector.is_empty());
        let tolerations = pod.tolerations.as_deref().unwrap_or_default();
        (affinity, selector, tolerations, &pod.runtime_class_name, &pod.node_name)
    });
    one == other
}

fn node(pod: &Pod) -> Option<&String> {
    pod.spec.as_ref()?.node_name.as_ref()
}

fn names(secrets: &[LocalObjectReference]) -> impl Iterator<Item = String> {
    secrets.iter().map(|secret| secret.name.clone())
}

fn listed<'a>(names: impl Iterator<Item = &'a String>) -> String {
    printable(&names.cloned().collect::<Vec<_>>().join(","))
}

/// `None` if neither a flag nor the host names one.
pub fn chosen_image<'a>(vcluster: &'a Vcluster, flags: &'a ImageFlags) -> Option<&'a str> {
    let of_daemon = vcluster.daemon.as_ref().and_then(|daemon| daemon.image());
    let of_plugin = vcluster.workload().ok().and_then(WorkloadObject::plugin_image);
    flags.image.as_deref().or(of_daemon).or(of_plugin)
}

pub(super) async fn fit_image(
    vcluster: &Vcluster,
    values: &mut HelmValues,
    flags: &ImageFlags,
) -> Result<()> {
    let image = values.plugin.image.clone();
    let registry = vcluster.values()?.default_image_registry();
    if !registry.is_empty() {
        values.plugin.image = below_registry(&image, &registry)?.to_owned();
    }
    let workload = vcluster.workload()?;
    values.is_image_proven = vcluster.control_plane()?.has_run(&image);
    let mut daemons_secrets = BTreeSet::new();
    if let Some(daemon) = &vcluster.daemon {
        let mut pods = daemon.workload.pods(&vcluster.host).await?;
        pods.retain(|pod| is_live(pod) && has_image(pod, &image));
        values.is_image_proven |= runs_beside_vcluster(vcluster, &daemon.workload, &pods)?;
        daemons_secrets = pull_secrets_of(vcluster, &daemon.workload).await?;
    }
    let like = vcluster.daemon.as_ref().and_then(Daemon::container).or(workload.plugin());
    if let Some(policy) = like.and_then(|container| container.image_pull_policy.clone()) {
        values.plugin.image_pull_policy = policy;
    }
    match flags.pull_secrets() {
        Some(given) => bring_pull_secrets(vcluster, values, given).await,
        None => require_pull_secrets(vcluster, daemons_secrets).await,
    }
}

/// In another namespace or on other nodes, other rules and registries may apply.
fn runs_beside_vcluster(vcluster: &Vcluster, daemon: &WorkloadObject, pods: &[Pod]) -> Result<bool> {
    let workload = vcluster.workload()?;
    let has_same_nodes =
        daemon.pod().zip(workload.pod()).is_some_and(|(one, other)| is_placed_alike(one, other));
    let vclusters_nodes: Vec<_> = vcluster.control_plane()?.live_pods().filter_map(node).collect();
    let is_beside =
        |pod: &Pod| has_same_nodes || node(pod).is_some_and(|node| vclusters_nodes.contains(&node));
    Ok(daemon.namespace() == workload.namespace() && pods.iter().all(is_ready) && pods.iter().any(is_beside))
}

/// Those of a workload's pod template or, as Kubernetes chooses them, else those of its service account.
async fn pull_secrets_of(vcluster: &Vcluster, workload: &WorkloadObject) -> Result<BTreeSet<String>> {
    if let Some(secrets @ [_, ..]) = workload.pod().and_then(|pod| pod.image_pull_secrets.as_deref()) {
        return Ok(names(secrets).collect());
    }
    let name = workload.service_account_name();
    let account = vcluster.host.get::<ServiceAccount>(workload.namespace(), name).await?.unwrap_or_default();
    // OpenShift gives each service account a secret of its own, for the built-in registry.
    Ok(names(&account.image_pull_secrets.unwrap_or_default())
        .filter(|name| !name.contains("-dockercfg-"))
        .collect())
}

/// Where vcluster's values list any, each upgrade puts that list in place of the service account's own.
fn pull_secrets_in_values(vcluster: &Vcluster) -> Result<BTreeSet<String>> {
    let account = vcluster.values()?.service_account();
    let listed = account.image_pull_secrets.as_deref().filter(|_| account.enabled != Some(false));
    Ok(names(listed.unwrap_or_default()).collect())
}

/// A secret is never brought unasked, since tenants could then pull whatever it opens.
async fn require_pull_secrets(vcluster: &Vcluster, needed: BTreeSet<String>) -> Result<()> {
    if needed.is_empty() {
        return Ok(());
    }
    let workload = vcluster.workload()?;
    let in_values = pull_secrets_in_values(vcluster)?;
    let may_patch = in_values.is_empty();
    let present = if may_patch { pull_secrets_of(vcluster, workload).await? } else { in_values };
    if needed.is_subset(&present) {
        return require_secrets_exist(vcluster, &needed).await;
    }
    let missing = listed(needed.difference(&present));
    let mut fix = format!(
        "give --image-pull-secret {missing}, by which tenants' pods get it too, or --image-pull-secret= if the \
         image needs no secret"
    );
    if may_patch {
        let all: Vec<_> = present.union(&needed).map(|name| json!({"name": name})).collect();
        let patch = printable(&json!({"imagePullSecrets": all}).to_string());
        let words = ["patch", "serviceaccount", workload.service_account_name(), "-p", &patch];
        fix += &format!(
            ". Or give it to vcluster's pod alone: {}",
            vcluster.host_flags.kubectl(workload.namespace(), &words)
        );
    }
    Err(Error::unfit(format!("the daemon pulls with the Secret {missing}, which vcluster's pod lacks"), fix))
}

async fn bring_pull_secrets(
    vcluster: &Vcluster,
    values: &mut HelmValues,
    given: BTreeSet<String>,
) -> Result<()> {
    if given.is_empty() {
        return Ok(());
    }
    let by_hand = "add the Secret to that account's imagePullSecrets, and drop --image-pull-secret";
    if vcluster.values()?.service_account().enabled == Some(false) {
        let cause =
            "vcluster's chart does not make its service account, so values cannot bring a pull secret";
        return Err(Error::unfit(cause, by_hand));
    }
    require_secrets_exist(vcluster, &given).await?;
    let in_values = pull_secrets_in_values(vcluster)?;
    let all = &in_values | &given;
    let present = pull_secrets_of(vcluster, vcluster.workload()?).await?;
    if !present.is_subset(&all) {
        let dropped = listed(present.difference(&all));
        let cause =
            format!("vcluster's service account would lose the pull secret {dropped}, which its values lack");
        return Err(Error::unfit(cause, format!("name that one too, or {by_hand}")));
    }
    values.add_pull_secrets(&given, &in_values);
    Ok(())
}

/// The daemon may be in another namespace.
async fn require_secrets_exist(vcluster: &Vcluster, secrets: &BTreeSet<String>) -> Result<()> {
    let namespace = &vcluster.namespace;
    for name in secrets {
        if vcluster.host.get::<Secret>(namespace, &parse::name(name)?).await?.is_none() {
            let cause = format!("vcluster's namespace {namespace} has no Secret {name}");
            return Err(Error::unfit(cause, "create it there"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_image_inside_the_default_registry_loses_that_prefix() {
        for (image, registry, expected) in [
            ("mirror.io/tools/syncer:1", "mirror.io", Some("tools/syncer:1")),
            ("mirror.io:5000/a/syncer:1", "mirror.io:5000/a", Some("syncer:1")),
            ("mirror.io.example.com/syncer:1", "mirror.io", None),
            ("mirror.io/ab/syncer:1", "mirror.io/a", None),
            ("syncer:1", "mirror.io", None),
        ] {
            assert_eq!(below_registry(image, registry).ok(), expected, "{image}");
        }
    }
}
