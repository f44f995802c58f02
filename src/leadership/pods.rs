//! What the pods of vcluster and of the chart say about who may be writing pod status.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::sync::pod::{Pod, RawObject};

/// The plugin's name in vcluster's values, and so that of its init container.
pub const PLUGIN_NAME: &str = "pod-status-syncer";
/// Of `plugin install`.
pub const FALLBACK_FLAG: &str = "--fallback";
/// The release whose daemons know of no fallback.
pub const FIRST_RELEASE: &str = "0.1.0";
pub const VERSION_LABEL: &str = "app.kubernetes.io/version";

/// Why a container waits that has never been made, and will not be until someone acts.
const STUCK: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    metadata: Metadata,
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    args: Vec<String>,
    env: Vec<Variable>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Variable {
    name: String,
    value: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    state: State,
}

#[derive(Default, Deserialize)]
struct State {
    waiting: Option<Waiting>,
    running: Option<serde::de::IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Waiting {
    reason: String,
}

/// How one of vcluster's own pods deals with pod status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ControlPlanePod {
    /// Once it can run, that shows here seconds before vcluster is up.
    CannotRun,
    Stock,
    Plugin {
        fallback: bool,
    },
}

impl ControlPlanePod {
    pub fn of(raw: &RawObject) -> Self {
        let (Ok(pod), Ok(Manifest { spec, .. })) = (raw.to_pod(), serde_json::from_slice(raw.json)) else {
            return Self::Stock;
        };
        match spec.init_containers.iter().find(|container| container.name == PLUGIN_NAME) {
            _ if !can_run(&pod) => Self::CannotRun,
            Some(plugin) => Self::Plugin { fallback: plugin.args.iter().any(|arg| arg == FALLBACK_FLAG) },
            None => Self::Stock,
        }
    }
}

fn can_run(pod: &Pod) -> bool {
    let [init, main] = ["initContainerStatuses", "containerStatuses"]
        .map(|list| pod.status.field::<Vec<ContainerStatus>>(list).unwrap_or_default());
    let is_stuck = |container: &ContainerStatus| {
        container.state.waiting.as_ref().is_some_and(|why| STUCK.contains(&&*why.reason))
    };
    let never_started = main.iter().all(|container| container.state.waiting.is_some());
    pod.bound && !pod.status.is_finished() && !(never_started && init.iter().chain(&main).any(is_stuck))
}

/// A pod of the chart whose daemon is running, and not as a dry run.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DaemonPod {
    pub of_first_release: bool,
    /// It writes whoever holds the Lease.
    pub ignores_lease: bool,
    leader_elect: bool,
    pub ready: bool,
}

impl DaemonPod {
    /// It writes, and no Lease shows that.
    pub fn writes_unelected(&self, beside_fallback: bool) -> bool {
        self.ready && !self.leader_elect && (self.ignores_lease || !beside_fallback)
    }

    pub fn of(raw: &RawObject) -> Option<Self> {
        const DAEMON: &str = "daemon";
        let Manifest { metadata: Metadata { labels }, spec } = serde_json::from_slice(raw.json).ok()?;
        labels.get("app.kubernetes.io/component").filter(|component| *component == DAEMON)?;
        let status = raw.to_pod().ok()?.status;
        let statuses = status.field::<Vec<ContainerStatus>>("containerStatuses")?;
        statuses.iter().find(|container| container.name == DAEMON && container.state.running.is_some())?;
        let daemon = spec.containers.iter().find(|container| container.name == DAEMON)?;
        let has = |flag: &str| {
            let name = crate::controller::parse::variable(flag);
            let value = daemon.env.iter().rfind(|variable| variable.name == name);
            value.is_some_and(|variable| variable.value == "true")
                || daemon.args.contains(&format!("--{flag}"))
        };
        let of_first_release = labels.get(VERSION_LABEL).is_some_and(|version| version == FIRST_RELEASE);
        let leader_elect = has("leader-elect");
        let ignores_lease = !leader_elect && (of_first_release || has("sole-writer"));
        (!has("dry-run")).then_some(Self {
            of_first_release,
            ignores_lease,
            leader_elect,
            ready: status.is_ready(),
        })
    }
}
