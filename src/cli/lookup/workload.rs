//! The StatefulSets and Deployments of vclusters and daemons, and vclusters' own pods.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentCondition, StatefulSet},
        core::v1::{Container, PersistentVolumeClaim, Pod, PodSpec, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
    jiff::Timestamp,
};
use kube::core::{PartialObjectMeta, Selector};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::ImageVersion;
use crate::{
    client::{Cluster, Collection},
    leadership::{ControlPlanePod, Handover, PLUGIN_NAME},
    sync::{
        ApiError, Scope, parse,
        pod::{MANAGED_BY, RawObject},
    },
};

/// A StatefulSet or a Deployment.
#[derive(Deserialize)]
pub struct WorkloadObject {
    pub metadata: ObjectMeta,
    pub spec: WorkloadSpec,
    #[serde(default)]
    pub status: WorkloadStatus,
    /// The items of a list do not say their kind.
    #[serde(skip)]
    pub is_stateful_set: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadSpec {
    pub replicas: Option<u32>,
    pub selector: LabelSelector,
    #[serde(default)]
    pub volume_claim_templates: Vec<PersistentVolumeClaim>,
    pub template: PodTemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct WorkloadStatus {
    /// The pods that exist.
    pub replicas: u32,
    pub ready_replicas: u32,
    /// A StatefulSet's have some of the same fields.
    pub conditions: Vec<DeploymentCondition>,
}

pub fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> &'a str {
    metadata.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str)
}

impl WorkloadObject {
    pub async fn of_vclusters(host: &Cluster, scope: &Scope) -> Result<Vec<Self>, ApiError> {
        let sets = Collection::of::<StatefulSet>(scope).labels("app=vcluster,release");
        let deployments = Collection::of::<Deployment>(scope).labels("app=vcluster,release");
        let (mut all, more) = tokio::try_join!(host.items::<Self>(&sets), host.items::<Self>(&deployments))?;
        all.iter_mut().for_each(|set| set.is_stateful_set = true);
        all.extend(more);
        all.retain(|workload| parse::vcluster_name(workload.release()).is_ok());
        Ok(all)
    }

    /// Of any of its revisions.
    pub async fn pods(&self, host: &Cluster) -> Result<Vec<Pod>, ApiError> {
        let Ok(selector) = Selector::try_from(self.spec.selector.clone()) else { return Ok(Vec::new()) };
        // Tenants' pods keep their labels, and must not pass for the workload's.
        host.items(&Collection::inside::<Pod>(self.namespace()).labels(format!("{selector},!{MANAGED_BY}")))
            .await
    }

    pub fn release(&self) -> &str {
        label(&self.metadata, "release")
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn pod(&self) -> Option<&PodSpec> {
        self.spec.template.spec.as_ref()
    }

    pub fn service_account_name(&self) -> &str {
        self.pod().and_then(|pod| pod.service_account_name.as_deref()).unwrap_or("default")
    }

    /// As a user name.
    pub fn service_account(&self) -> String {
        format!("system:serviceaccount:{}:{}", self.namespace(), self.service_account_name())
    }

    /// The image of the first container.
    pub fn image(&self) -> Option<&str> {
        self.pod()?.containers.first()?.image.as_deref()
    }

    /// By vcluster's image, or else by its chart: the text, and its major and minor number.
    pub fn vcluster_release(&self) -> Option<(&str, (u32, u32))> {
        let tag = self.image().and_then(|image| ImageVersion::of(image)?.tag).unwrap_or_default();
        let chart = label(&self.metadata, "chart").trim_start_matches("vcluster-");
        [tag, chart].into_iter().find_map(|text| {
            let mut numbers = text.trim_start_matches('v').split('.').map(str::parse);
            let release = (numbers.next()?.ok()?, numbers.next()?.ok()?);
            // A build from source calls itself 0.0.1.
            if release == (0, 0) { None } else { Some((text, release)) }
        })
    }

    pub fn plugin_image(&self) -> Option<&str> {
        self.plugin()?.image.as_deref()
    }

    pub fn plugin(&self) -> Option<&Container> {
        self.pod()?.init_containers.iter().flatten().find(|container| container.name == PLUGIN_NAME)
    }

    /// By the pod template.
    pub fn handover(&self) -> Handover {
        Handover::of_pod(self.plugin().map(|plugin| plugin.args.as_deref().unwrap_or_default()))
    }
}

/// One vcluster's own pods, by name.
#[derive(Default)]
pub struct ControlPlane(BTreeMap<String, ControlPlanePod>);

impl ControlPlane {
    /// `None` if none of the pods can run.
    pub fn handover(&self, now: Timestamp) -> Option<Handover> {
        Handover::of_pods(self.0.values(), now)
    }

    /// `fallback/POD`. Of several replicas, which are all named, the one that leads writes.
    pub fn fallback(&self) -> Option<String> {
        let pods: Vec<_> =
            self.0.iter().filter(|(_, pod)| pod.runs_fallback()).map(|(name, _)| &**name).collect();
        (!pods.is_empty()).then(|| format!("fallback/{}", pods.join(",")))
    }
}

/// By the vcluster's namespace and name.
pub async fn control_planes(
    host: &Cluster,
    scope: &Scope,
) -> Result<BTreeMap<(String, String), ControlPlane>, ApiError> {
    let collection = Collection::of::<Pod>(scope).labels(format!("app=vcluster,release,!{MANAGED_BY}"));
    let mut all = BTreeMap::<_, ControlPlane>::new();
    for json in host.items::<Box<RawValue>>(&collection).await? {
        let Ok(raw) = RawObject::new(json.get().as_bytes()) else { continue };
        let Ok(pod) = serde_json::from_slice::<PartialObjectMeta>(raw.json) else { continue };
        let vcluster = (raw.id.namespace.clone(), label(&pod.metadata, "release").to_owned());
        all.entry(vcluster).or_default().0.insert(raw.id.name.clone(), ControlPlanePod::of(&raw, &[]));
    }
    Ok(all)
}
