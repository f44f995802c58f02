//! Makes sure, as far as the host can tell, that vcluster's pod will be able to pull the plugin's image.

use std::collections::BTreeSet;

use clap::Args;
use k8s_openapi::api::core::v1::{LocalObjectReference, Pod, Secret, ServiceAccount};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    fit::{FitError, Target},
    values::HelmValues,
};
use crate::{
    cli::{
        environment::CommaList,
        lookup::{Daemon, WorkloadObject},
    },
    client::{Collection, optional},
    controller::parse,
    sync::{Verb, text::printable},
};

const CANNOT_PULL: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];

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
    pub fn pull_secrets(&self) -> Option<Vec<String>> {
        CommaList::join(&self.image_pull_secret)
    }
}

fn image(text: &str) -> Result<String, &'static str> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./:@[]".contains(c);
    if text.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '[') && text.chars().all(allowed) {
        Ok(text.to_owned())
    } else {
        Err("write an image such as registry.example.com/pod-status-syncer:0.3.0")
    }
}

/// vcluster's chart puts its `defaultImageRegistry` in front of any plugin's image, even a fully qualified one.
fn below_registry<'a>(image: &'a str, registry: &str) -> Result<&'a str, FitError> {
    if let Some(rest) = image.strip_prefix(registry).and_then(|rest| rest.strip_prefix('/')) {
        return Ok(rest);
    }
    let (name, registry) = (printable(image.rsplit('/').next().unwrap_or_default()), printable(registry));
    Err(FitError::unfit(
        format!(
            "vcluster pulls every image from its defaultImageRegistry {registry}, and {} is not there",
            printable(image)
        ),
        format!("copy the image to that registry, and give --image {registry}/{name}"),
    ))
}

/// Whether one of these pods has pulled the image. One that has failed to is an error.
fn has_pulled(pods: &[Pod], image: &str) -> Result<bool, FitError> {
    let mut has_pulled = false;
    for pod in pods {
        let (Some(spec), Some(status)) = (&pod.spec, &pod.status) else { continue };
        for container in status.container_statuses.iter().flatten() {
            if !spec
                .containers
                .iter()
                .any(|one| one.name == container.name && one.image.as_deref() == Some(image))
            {
                continue;
            }
            let waiting =
                container.state.as_ref().and_then(|state| state.waiting.as_ref()?.reason.as_deref());
            if let Some(reason) = waiting.filter(|reason| CANNOT_PULL.contains(reason)) {
                let pod = pod.metadata.name.as_deref().unwrap_or_default();
                return Err(FitError::unfit(
                    format!(
                        "the daemon's pod {pod} cannot pull {} ({reason}), and vcluster's could not either",
                        printable(image)
                    ),
                    "correct the chart's image or imagePullSecrets",
                ));
            }
            has_pulled |= !container.image_id.is_empty();
        }
    }
    Ok(has_pulled)
}

fn names(secrets: &[LocalObjectReference]) -> impl Iterator<Item = String> {
    secrets.iter().map(|secret| secret.name.clone())
}

impl Target<'_> {
    /// `None` if neither a flag nor the host names one.
    pub fn image<'a>(&'a self, flags: &'a ImageFlags) -> Option<&'a str> {
        let of_daemon = self.daemon.and_then(|daemon| daemon.image());
        let of_plugin = self.workload().ok().and_then(WorkloadObject::plugin_image);
        flags.image.as_deref().or(of_daemon).or(of_plugin)
    }

    pub(super) async fn fit_image(
        &self,
        values: &mut HelmValues,
        flags: &ImageFlags,
    ) -> Result<(), FitError> {
        let image = values.plugin.image.clone();
        if let Some(registry) = self.values()?.default_image_registry() {
            values.plugin.image = below_registry(&image, registry)?.to_owned();
        }
        let workload = self.workload()?;
        let mut is_proven = workload.plugin_image() == Some(&image) && workload.status.ready_replicas > 0;
        let mut daemons_secrets = BTreeSet::new();
        if let Some(daemon) = self.daemon {
            is_proven |= has_pulled(&daemon.pods(self.host).await?, &image)?;
            daemons_secrets = self.pull_secrets_of(&daemon.workload).await?;
        }
        let like = self.daemon.and_then(Daemon::container).or(workload.plugin());
        if let Some(policy) = like.and_then(|container| container.image_pull_policy.clone()) {
            values.plugin.image_pull_policy = policy;
        }
        if !is_proven {
            values.warnings.push(format!(
                "no pod has been seen to pull {}; if vcluster's pod cannot, vcluster will not start",
                printable(&image)
            ));
        }
        match flags.pull_secrets() {
            Some(given) => self.bring_pull_secrets(values, given).await,
            None => self.require_pull_secrets(daemons_secrets).await,
        }
    }

    /// Those of a workload's pod template or, as Kubernetes chooses them, else those of its service account.
    async fn pull_secrets_of(&self, workload: &WorkloadObject) -> Result<BTreeSet<String>, FitError> {
        if let Some(secrets @ [_, ..]) = workload.pod().and_then(|pod| pod.image_pull_secrets.as_deref()) {
            return Ok(names(secrets).collect());
        }
        let name = workload.service_account_name();
        let call = Collection::inside::<ServiceAccount>(workload.namespace()).call(Verb::Get, name);
        let account = optional(self.host.fetch::<ServiceAccount>(&call).await)?.unwrap_or_default();
        Ok(names(&account.image_pull_secrets.unwrap_or_default()).collect())
    }

    /// A secret is never brought unasked, since tenants could then pull whatever it opens.
    async fn require_pull_secrets(&self, mut needed: BTreeSet<String>) -> Result<(), FitError> {
        // OpenShift gives each service account a secret of its own, for the built-in registry.
        needed.retain(|name| !name.contains("-dockercfg-"));
        if needed.is_empty() {
            return Ok(());
        }
        let workload = self.workload()?;
        let present = self.pull_secrets_of(workload).await?;
        if needed.is_subset(&present) {
            return Ok(());
        }
        let missing = printable(&needed.difference(&present).cloned().collect::<Vec<_>>().join(","));
        let all: Vec<_> = present.union(&needed).map(|name| json!({"name": name})).collect();
        let (namespace, account) = (workload.namespace(), workload.service_account_name());
        Err(FitError::unfit(
            format!("the daemon pulls with the Secret {missing}, which vcluster's pod lacks"),
            format!(
                "give it to that pod alone: kubectl -n {namespace} patch serviceaccount {account} -p '{}'. \
                 Or give --image-pull-secret {missing}, by which tenants' pods get it too. \
                 If the image needs no secret, give --image-pull-secret=",
                printable(&json!({"imagePullSecrets": all}).to_string())
            ),
        ))
    }

    async fn bring_pull_secrets(&self, values: &mut HelmValues, given: Vec<String>) -> Result<(), FitError> {
        if given.is_empty() {
            return Ok(());
        }
        let (namespace, account) = (&self.installation.namespace, self.values()?.service_account());
        if account.enabled == Some(false) {
            return Err(FitError::unfit(
                "vcluster's chart does not make its service account, so values cannot bring a pull secret",
                "add the Secret to that account's imagePullSecrets, and drop --image-pull-secret",
            ));
        }
        for name in &given {
            let call = Collection::inside::<Secret>(namespace).call(Verb::Get, name);
            if optional(self.host.fetch::<IgnoredAny>(&call).await)?.is_none() {
                let cause = format!("vcluster's namespace {namespace} has no Secret {name}");
                return Err(FitError::unfit(cause, "create it there"));
            }
        }
        let all: BTreeSet<_> =
            names(account.image_pull_secrets.as_deref().unwrap_or_default()).chain(given).collect();
        values.set_pull_secrets(all.into_iter().collect());
        Ok(())
    }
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
