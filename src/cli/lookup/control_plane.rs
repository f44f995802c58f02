//! vclusters' own pods.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{ContainerStatus, Pod},
    jiff::Timestamp,
};
use kube::ResourceExt;

use super::{
    trouble::{Trouble, is_live},
    workload::{WorkloadObject, label},
};
use crate::{
    cli::flags::HostFlags,
    client::{Cluster, Collection},
    leadership::{ControlPlanePod, Handover, PLUGIN_NAME, PROBLEM, plugins_container},
    sync::{
        ApiError, Scope,
        pod::{MANAGED_BY, RawObject},
        printable,
    },
};

/// With this annotation on vcluster's workload, charts/keep-plugin.yaml lets the plugin go.
pub const REMOVABLE: &str = "pod-status-syncer.dev/removable";

/// One vcluster's pods.
#[derive(Default)]
pub struct ControlPlane {
    pub pods: Vec<Pod>,
    /// The same pods, as a daemon sees them.
    summaries: Vec<ControlPlanePod>,
}

fn plugins_status(pod: &Pod) -> Option<&ContainerStatus> {
    pod.status.as_ref()?.init_container_statuses.iter().flatten().find(|status| status.name == PLUGIN_NAME)
}

impl ControlPlane {
    /// By the vcluster's namespace and name.
    pub async fn all(host: &Cluster, scope: &Scope) -> Result<BTreeMap<(String, String), Self>, ApiError> {
        let collection = Collection::of::<Pod>(scope).labels(format!("app=vcluster,release,!{MANAGED_BY}"));
        let mut all = BTreeMap::<_, Self>::new();
        let decode = |raw: &RawObject| {
            Some((serde_json::from_slice::<Pod>(raw.json).ok()?, ControlPlanePod::of(raw, &[])))
        };
        for (pod, summary) in collection.collect(host, decode).await? {
            let vcluster = (pod.namespace().unwrap_or_default(), label(&pod.metadata, "release").to_owned());
            let control_plane = all.entry(vcluster).or_default();
            control_plane.summaries.push(summary);
            control_plane.pods.push(pod);
        }
        Ok(all)
    }

    pub async fn of(host: &Cluster, namespace: &str, vcluster: &str) -> Result<Self, ApiError> {
        let mut all = Self::all(host, &Scope::Namespace(namespace.to_owned())).await?;
        Ok(all.remove(&(namespace.to_owned(), vcluster.to_owned())).unwrap_or_default())
    }

    pub fn live_pods(&self) -> impl Iterator<Item = &Pod> {
        self.pods.iter().filter(|pod| is_live(pod))
    }

    /// `None` if none of the pods can run.
    pub fn handover(&self, now: Timestamp) -> Option<Handover> {
        Handover::of_pods(&self.summaries, now)
    }

    /// `fallback/POD`. Of several replicas, which are all named, the one that leads writes.
    pub fn fallback(&self) -> Option<String> {
        let running = self.pods.iter().zip(&self.summaries).filter(|(_, summary)| summary.runs_fallback());
        let names: Vec<_> = running.map(|(pod, _)| pod.name_any()).collect();
        (!names.is_empty()).then(|| format!("fallback/{}", names.join(",")))
    }

    /// Whether our init container has done its work with this image.
    pub fn has_run(&self, image: &str) -> bool {
        self.live_pods().any(|pod| {
            let pulled =
                pod.spec.as_ref().and_then(plugins_container).and_then(|plugin| plugin.image.as_deref());
            let end = plugins_status(pod).and_then(|status| status.state.as_ref()?.terminated.as_ref());
            pulled == Some(image) && end.is_some_and(|end| end.exit_code == 0)
        })
    }

    /// As the plugin itself says.
    pub fn why_rules_are_unknown(&self) -> Option<String> {
        let cause = printable(self.live_pods().find_map(|pod| pod.annotations().get(PROBLEM))?);
        Some(format!("the plugin cannot read the rules, and copies no custom condition: {cause}"))
    }

    /// What keeps our init container from its work, and how to get vcluster going again.
    pub fn failed_start(&self, workload: &WorkloadObject, host: &HostFlags) -> Option<(String, String)> {
        let (pod, trouble) =
            self.live_pods().find_map(|pod| Some((pod, Trouble::of_container(plugins_status(pod)?)?)))?;
        let namespace = workload.namespace();
        let pod = pod.name_any();
        let annotate = |change: &str| {
            host.kubectl(namespace, &["annotate", "--overwrite", &workload.reference(), change])
        };
        let delete = host.kubectl(namespace, &["delete", "pod", "--ignore-not-found", &pod]);
        let cure = match workload.helm_release() {
            Some(release) => {
                let roll_back = host.command_line(&["helm", "rollback", release, "-n", namespace]);
                let [allow, forbid] = ["=true", "-"].map(|change| annotate(&format!("{REMOVABLE}{change}")));
                format!("roll back: {allow} && {roll_back} && {forbid} && {delete}")
            }
            None => format!("roll vcluster's values back wherever those are kept, and then run: {delete}"),
        };
        let cause =
            format!("vcluster's pod {pod} does not start, since the init container {PLUGIN_NAME} {trouble}");
        Some((cause, cure))
    }
}
