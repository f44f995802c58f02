//! What vcluster's own pods say about who may be writing pod status.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{self as core, Container, PodSpec},
    jiff::Timestamp,
};
use serde::Serialize;

use crate::sync::{
    Pod, Scope,
    pod::{ContainerStatus, Deletion, RawObject},
    release::VclusterVersion,
};

/// The plugin's name in vcluster's values, and so the name of its init container.
pub const PLUGIN_NAME: &str = "pod-status-syncer";
/// The flag of `plugin install` that switches the fallback on.
pub const FALLBACK_FLAG: &str = "--fallback";
/// With namespace sync, the plugin lists the host namespaces of its vcluster in this annotation on vcluster's pod.
pub const HOST_NAMESPACES: &str = "pod-status-syncer.dev/host-namespaces";
/// While the plugin cannot read the rules, this annotation on vcluster's pod says why.
pub const PROBLEM: &str = "pod-status-syncer.dev/problem";

/// The reasons for which a container waits that was never created, and will not be until someone acts.
const STUCK: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
];

/// How far a vcluster, or one of its pods, has left pod status to us. The names are part of `list`'s output.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::IntoStaticStr)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Handover {
    /// Stock vcluster syncs status itself.
    None,
    /// Some of vcluster's pods have the plugin, and some do not.
    Partial,
    Plugin,
    WithFallback,
}

impl Handover {
    /// `None` if none of the pods can run.
    pub fn of_pods<'a>(pods: impl IntoIterator<Item = &'a ControlPlanePod>, now: Timestamp) -> Option<Self> {
        pods.into_iter().filter_map(|pod| pod.handover(now)).reduce(|one, other| match (one, other) {
            (Self::None, Self::None) => Self::None,
            (Self::None | Self::Partial, _) | (_, Self::None | Self::Partial) => Self::Partial,
            (Self::Plugin, Self::Plugin) => Self::Plugin,
            _ => Self::WithFallback,
        })
    }

    pub fn of_pod(pod: &PodSpec) -> Self {
        match plugins_container(pod) {
            Some(plugin) if plugin.args.iter().flatten().any(|arg| arg == FALLBACK_FLAG) => {
                Self::WithFallback
            }
            Some(_) => Self::Plugin,
            None => Self::None,
        }
    }
}

#[derive(Default)]
pub struct ControlPlanePod {
    /// `None` if the pod cannot run. Once it can, that shows here seconds before vcluster is up.
    handover: Option<Handover>,
    pub deletion: Option<Deletion>,
    is_ready: bool,
    /// The pod has the plugin, and its vcluster puts pods in a host namespace that is not watched.
    pub uses_unwatched_namespace: bool,
    pub annotations: BTreeMap<String, String>,
    pub version: Option<VclusterVersion>,
}

impl ControlPlanePod {
    /// A pod that cannot be decoded counts as a stock pod that runs.
    pub fn of(raw: &RawObject, watched: &[Scope]) -> Self {
        let core::Pod { metadata, spec, .. } = serde_json::from_slice(raw.json).unwrap_or_default();
        let pod = raw.to_pod().ok();
        if pod.as_ref().is_some_and(|pod| !can_run(pod)) {
            return Self::default();
        }
        let spec = spec.unwrap_or_default();
        let handover = Handover::of_pod(&spec);
        let annotations = metadata.annotations.unwrap_or_default();
        let used = annotations.get(HOST_NAMESPACES).unwrap_or(&raw.id.namespace);
        let all_are_watched = used.split(',').all(|name| Scope::named(name).is_within(watched));
        Self {
            handover: Some(handover),
            deletion: pod.as_ref().and_then(|pod| pod.deletion),
            is_ready: pod.is_some_and(|pod| pod.status.is_ready()),
            uses_unwatched_namespace: handover != Handover::None && !all_are_watched,
            annotations,
            version: VclusterVersion::of_pod(&spec),
        }
    }

    /// `None` if the pod cannot run. A pod on a lost node stays Terminating until someone forces it out.
    pub fn handover(&self, now: Timestamp) -> Option<Handover> {
        self.handover.filter(|_| !self.deletion.is_some_and(|deletion| deletion.is_overdue(now)))
    }

    pub fn runs_fallback(&self) -> bool {
        self.handover == Some(Handover::WithFallback) && self.is_ready && self.deletion.is_none()
    }
}

pub fn plugins_container(pod: &PodSpec) -> Option<&Container> {
    pod.init_containers.iter().flatten().find(|container| container.name == PLUGIN_NAME)
}

fn can_run(pod: &Pod) -> bool {
    let init: Vec<ContainerStatus> = pod.status.field("initContainerStatuses").unwrap_or_default();
    let main: Vec<ContainerStatus> = pod.status.field("containerStatuses").unwrap_or_default();
    let is_stuck = |container: &ContainerStatus| {
        container.state.waiting.as_ref().is_some_and(|waiting| STUCK.contains(&&*waiting.reason))
    };
    let never_started = main.iter().all(|container| container.state.waiting.is_some());
    pod.bound && !pod.status.is_finished() && !(never_started && init.iter().chain(&main).any(is_stuck))
}
