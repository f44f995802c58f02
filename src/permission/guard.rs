//! The one-writer guard: the evidence that vcluster has handed pod status over.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde::Deserialize;

use crate::{
    api::ApiError,
    pod::{Pod, PodId, RawObject},
    watch::{Event, Frame, Watcher},
};

/// The plugin's name in vcluster's values, and so that of its init container.
const PLUGIN_NAME: &str = "pod-status-syncer";

/// A dead plugin breaks no watch, so only asking finds it.
const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBE_AGAIN: Duration = Duration::from_secs(2);

/// Why a container waits that has never been made, and will not be until someone acts.
const STUCK: [&str; 5] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
];

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Present,
    Absent,
    /// vcluster forwards the probe, and nothing is behind it.
    PluginDead,
    Unanswered(ApiError),
}

impl Probe {
    pub fn of(reply: Result<(), ApiError>) -> Self {
        let Err(error) = reply else { return Self::Present };
        match error.code() {
            Some(403 | 404) => Self::Absent,
            Some(500..) => Self::PluginDead,
            _ => Self::Unanswered(error),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum HandoverFault {
    PluginDead,
    NoPlugin,
    StockReplica(PodId),
}

impl fmt::Display for HandoverFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PluginDead => f.write_str("the hand-over plugin has died; restart vcluster"),
            Self::NoPlugin => write!(
                f,
                "vcluster has not handed pod status over; enable the plugin by adding plugins.{PLUGIN_NAME} \
                 to vcluster's values (docs/install.md), or pass --sole-writer if nothing else copies pod status"
            ),
            Self::StockReplica(pod) => write!(
                f,
                "control-plane pod {pod} lacks the init container {PLUGIN_NAME}; finish rolling out the plugin"
            ),
        }
    }
}

/// The control-plane pods of one namespace, each with whether it may be running vcluster's own status sync.
/// In a rollout, a replica with the plugin can answer the probe while a stock one leads.
struct ControlPlane {
    watcher: Watcher,
    pods: BTreeMap<PodId, bool>,
    listed: BTreeMap<PodId, bool>,
}

pub struct Guard {
    control_planes: Vec<ControlPlane>,
    /// An answer counts only for the connection of the virtual watch during which it was asked for.
    answer: Option<(Probe, u64)>,
    /// The connection of the last question, and when it was answered.
    asked: Option<(u64, Option<Instant>)>,
    ask_again: bool,
}

impl Guard {
    pub fn new(namespaces: usize, rng: &mut Rng) -> Self {
        let control_plane = |_| ControlPlane {
            watcher: Watcher::new(rng.fork()),
            pods: BTreeMap::new(),
            listed: BTreeMap::new(),
        };
        Self {
            control_planes: (0..namespaces).map(control_plane).collect(),
            answer: None,
            asked: None,
            ask_again: false,
        }
    }

    pub fn watchers(&mut self) -> impl Iterator<Item = &mut Watcher> {
        self.control_planes.iter_mut().map(|control_plane| &mut control_plane.watcher)
    }

    pub fn receive<'a>(&mut self, namespace: usize, frame: &'a Frame, now: Instant) -> Option<Event<'a>> {
        let ControlPlane { watcher, pods, listed } = &mut self.control_planes[namespace];
        let event = watcher.receive(frame, now)?;
        let is_stock = |raw: &RawObject| raw.to_pod().map_or(true, |pod| may_run_stock_vcluster(&pod));
        match &event {
            Event::ListStarted => listed.clear(),
            Event::Listed(raw) => drop(listed.insert(raw.id.clone(), is_stock(raw))),
            Event::ListDone => *pods = std::mem::take(listed),
            Event::Changed(raw) => drop(pods.insert(raw.id.clone(), is_stock(raw))),
            Event::Deleted(raw) => drop(pods.remove(&raw.id)),
            // A stock replica may start meanwhile, and show only at the end of the backlog.
            Event::Interrupted(_) => watcher.catch_up(now),
            Event::Connected(_) | Event::Undecodable => {}
        }
        Some(event)
    }

    pub fn ask_again(&mut self) {
        self.ask_again = true;
    }

    /// When the next probe is due. `None` while one is under way, or none would count.
    pub fn probe_at(&self, virtual_pods: &Watcher, now: Instant) -> Option<Instant> {
        match self.asked {
            _ if !virtual_pods.is_live() => None,
            Some((connection, answered)) if connection == virtual_pods.connections() => {
                let pause = if self.is_handed_over(virtual_pods) { PROBE_EVERY } else { PROBE_AGAIN };
                answered.map(|answered| if self.ask_again { now } else { answered + pause })
            }
            _ => Some(now),
        }
    }

    /// If a probe is due, the connection that it is for.
    pub fn poll(&mut self, virtual_pods: &Watcher, now: Instant) -> Option<u64> {
        self.probe_at(virtual_pods, now).filter(|at| *at <= now)?;
        (self.asked, self.ask_again) = (Some((virtual_pods.connections(), None)), false);
        Some(virtual_pods.connections())
    }

    pub fn probed(&mut self, connection: u64, probe: Probe, now: Instant) {
        if self.asked == Some((connection, None)) {
            (self.asked, self.answer) = (Some((connection, Some(now))), Some((probe, connection)));
        }
    }

    pub fn is_handed_over(&self, virtual_pods: &Watcher) -> bool {
        virtual_pods.is_live() && self.control_plane_pods(virtual_pods).is_some() && self.fault().is_none()
    }

    /// How many there are, once the plugin has answered and that is known.
    pub fn control_plane_pods(&self, virtual_pods: &Watcher) -> Option<usize> {
        let present = matches!(self.answer, Some((Probe::Present, connection)) if connection == virtual_pods.connections());
        let counts = self.control_planes.iter().map(|ControlPlane { watcher, pods, .. }| {
            (watcher.is_live() && !watcher.is_behind()).then_some(pods.len())
        });
        counts.sum::<Option<usize>>().filter(|_| present)
    }

    pub fn fault(&self) -> Option<HandoverFault> {
        match self.answer {
            Some((Probe::PluginDead, _)) => Some(HandoverFault::PluginDead),
            Some((Probe::Absent, _)) => Some(HandoverFault::NoPlugin),
            _ => {
                let mut pods = self.control_planes.iter().flat_map(|control_plane| &control_plane.pods);
                pods.find(|(_, is_stock)| **is_stock).map(|(pod, _)| HandoverFault::StockReplica(pod.clone()))
            }
        }
    }

    pub fn error(&self) -> Option<&ApiError> {
        let unanswered = match &self.answer {
            Some((Probe::Unanswered(error), _)) => Some(error),
            _ => None,
        };
        self.control_planes.iter().find_map(|control_plane| control_plane.watcher.error()).or(unanswered)
    }
}

/// A pod that cannot run does not count. Once it can, that shows here seconds before vcluster is up.
pub(super) fn may_run_stock_vcluster(pod: &Pod) -> bool {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Container {
        state: State,
    }
    #[derive(Default, Deserialize)]
    struct State {
        waiting: Option<Waiting>,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Waiting {
        reason: String,
    }

    if !pod.bound
        || pod.status.is_finished()
        || pod.declared.init_containers.iter().any(|name| name == PLUGIN_NAME)
    {
        return false;
    }
    let [init, main] = ["initContainerStatuses", "containerStatuses"]
        .map(|list| pod.status.field::<Vec<Container>>(list).unwrap_or_default());
    let is_stuck = |container: &Container| {
        container.state.waiting.as_ref().is_some_and(|why| STUCK.contains(&&*why.reason))
    };
    !(main.iter().all(|container| container.state.waiting.is_some())
        && init.iter().chain(&main).any(is_stuck))
}
