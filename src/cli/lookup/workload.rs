//! The StatefulSets and Deployments of vclusters and daemons.

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentCondition, StatefulSet},
        core::v1::{Container, PersistentVolumeClaim, Pod, PodSpec, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::core::Selector;
use serde::Deserialize;

use crate::{
    client::{Cluster, Collection},
    leadership::{Handover, plugins_container},
    sync::{
        ApiError, Scope, parse,
        pod::MANAGED_BY,
        release::{VclusterVersion, vclusters_container},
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
        let (mut all, more) = tokio::try_join!(sets.items::<Self>(host), deployments.items::<Self>(host))?;
        all.iter_mut().for_each(|set| set.is_stateful_set = true);
        all.extend(more);
        all.retain(|workload| parse::vcluster_name(workload.release()).is_ok());
        Ok(all)
    }

    /// Of any of its revisions.
    pub async fn pods(&self, host: &Cluster) -> Result<Vec<Pod>, ApiError> {
        let Ok(selector) = Selector::try_from(self.spec.selector.clone()) else { return Ok(Vec::new()) };
        // Tenants' pods keep their labels, and must not pass for the workload's.
        let labels = format!("{selector},!{MANAGED_BY}");
        Collection::inside::<Pod>(self.namespace()).labels(labels).items(host).await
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

    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }

    /// As kubectl takes it.
    pub fn reference(&self) -> String {
        format!("{}/{}", if self.is_stateful_set { "statefulset" } else { "deployment" }, self.name())
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    /// `None` unless running helm is the way to change this workload. Flux would undo it, and Argo CD has no release.
    pub fn helm_release(&self) -> Option<&str> {
        let is_of_flux = !label(&self.metadata, "helm.toolkit.fluxcd.io/name").is_empty();
        self.annotation("meta.helm.sh/release-name").filter(|_| !is_of_flux)
    }

    pub fn is_scaled_to_zero(&self) -> bool {
        self.spec.replicas == Some(0)
    }

    pub fn vclusters_container(&self) -> Option<&Container> {
        vclusters_container(self.pod()?)
    }

    pub fn chart_version(&self) -> Option<String> {
        Some(label(&self.metadata, "chart").strip_prefix("vcluster-")?.replace('_', "+"))
    }

    pub fn vcluster_version(&self) -> Option<VclusterVersion> {
        VclusterVersion::of_pod(self.pod()?).or_else(|| self.chart_version()?.parse().ok())
    }

    pub fn plugin_image(&self) -> Option<&str> {
        self.plugin()?.image.as_deref()
    }

    pub fn plugin(&self) -> Option<&Container> {
        plugins_container(self.pod()?)
    }

    /// By the pod template.
    pub fn handover(&self) -> Handover {
        self.pod().map_or(Handover::None, Handover::of_pod)
    }
}
