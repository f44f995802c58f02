//! The one-writer guard: the evidence that vcluster has handed pod status over.

use std::{
    fmt,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde::{Deserialize, Serialize};

use super::pods::{ControlPlanePod, PLUGIN_NAME};
use crate::sync::{
    ApiError,
    pod::PodId,
    watch::{Event, Frame, Informer, Watcher},
};

/// A dead plugin breaks no watch, so only asking finds it.
const PROBE_EVERY: Duration = Duration::from_secs(10);
/// A daemon that is cut off must find that out soon enough for the fallback to step in.
const PROBE_BESIDE_FALLBACK: Duration = Duration::from_secs(4);
const PROBE_AGAIN: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Question {
    /// An answer counts only for the virtual watcher's contact during which it was asked for.
    contact: u64,
    /// The asker writes only while it holds the Lease.
    pub uses_lease: bool,
}

/// What the plugin says of itself. Anyone who can reach vcluster can ask, so it names nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Answer {
    pub fallback: bool,
    /// vcluster puts pods in a host namespace that the asker does not watch.
    pub namespaces_missing: bool,
    pub virtual_scheduler: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Present(Answer),
    Absent,
    /// vcluster forwards the probe, and nothing is behind it.
    PluginDead,
    Unanswered(ApiError),
}

impl Probe {
    pub fn of(reply: Result<Answer, ApiError>) -> Self {
        reply.map_or_else(
            |error| match error.code() {
                Some(403 | 404) => Self::Absent,
                Some(500..) => Self::PluginDead,
                _ => Self::Unanswered(error),
            },
            Self::Present,
        )
    }

    /// The plugin has a fallback, and cannot let the asker write without the Lease.
    pub fn demands_lease(&self) -> bool {
        matches!(self, Self::Unanswered(error) if error.code() == Some(409))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum HandoverFault {
    PluginDead,
    /// With whether there is any sign of a vcluster.
    NoPlugin {
        is_vcluster: bool,
    },
    /// The plugin was there, and is gone.
    TakenBack,
    StockReplica(PodId),
}

impl fmt::Display for HandoverFault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PluginDead => f.write_str("the hand-over plugin has died; if its spare does not take over within seconds, restart vcluster"),
            Self::NoPlugin { is_vcluster } => {
                write!(
                    f,
                    "vcluster has not handed pod status over; enable the plugin by adding plugins.{PLUGIN_NAME} \
                     to vcluster's values (docs/install.md)"
                )?;
                f.write_str(if *is_vcluster {
                    ""
                } else {
                    ", or pass --sole-writer if nothing else copies pod status"
                })
            }
            Self::TakenBack => f.write_str(
                "vcluster has taken pod status back; uninstall the daemon, or enable the plugin again",
            ),
            Self::StockReplica(pod) => write!(
                f,
                "control-plane pod {pod} lacks the init container {PLUGIN_NAME}, so vcluster may be syncing pod \
                 status itself; nothing is written until all its pods have the plugin"
            ),
        }
    }
}

pub struct Guard {
    /// One for each namespace. In a rollout, a replica with the plugin can answer the probe while a stock one leads.
    control_planes: Vec<Informer<ControlPlanePod>>,
    /// The fallback needs no probe: the plugin is its parent.
    is_inside_plugin: bool,
    answer: Option<(Probe, Question)>,
    /// The last question, when it was sent, and when it was answered.
    asked: Option<(Question, Instant, Option<Instant>)>,
    ask_again: bool,
    /// The last time that the plugin answered at all.
    last_answer: Option<Answer>,
    /// When the first of the questions was sent that have not been answered well since.
    doubted_since: Option<Instant>,
}

impl Guard {
    pub fn new(namespaces: usize, is_inside_plugin: bool, rng: &mut Rng) -> Self {
        Self {
            control_planes: (0..namespaces).map(|_| Informer::new(rng)).collect(),
            is_inside_plugin,
            answer: None,
            asked: None,
            ask_again: false,
            last_answer: None,
            doubted_since: None,
        }
    }

    pub fn watchers(&mut self) -> impl Iterator<Item = &mut Watcher> {
        self.control_planes.iter_mut().map(|control_plane| &mut control_plane.watcher)
    }

    pub fn receive<'a>(&mut self, namespace: usize, frame: &'a Frame, now: Instant) -> Option<Event<'a>> {
        self.control_planes[namespace].receive(frame, now, ControlPlanePod::of)
    }

    pub fn ask_again(&mut self) {
        self.ask_again = true;
    }

    /// What was answered, or is about to be, no longer counts.
    pub fn forget_answer(&mut self) {
        (self.asked, self.answer) = (None, None);
    }

    /// When the next probe is due. `None` while one is under way, or none would count.
    pub fn probe_at(&self, virtual_pods: &Watcher, now: Instant) -> Option<Instant> {
        match self.asked {
            _ if self.is_inside_plugin || !virtual_pods.is_in_contact() => None,
            Some((question, _, answered)) if question.contact == virtual_pods.contacts() => {
                let pause = match self.is_handed_over(virtual_pods) {
                    true if self.sees_fallback() => PROBE_BESIDE_FALLBACK,
                    true => PROBE_EVERY,
                    false => PROBE_AGAIN,
                };
                answered.map(|answered| if self.ask_again { now } else { answered + pause })
            }
            _ => Some(now),
        }
    }

    /// The probe, if one is due.
    pub fn poll(&mut self, virtual_pods: &Watcher, uses_lease: bool, now: Instant) -> Option<Question> {
        self.probe_at(virtual_pods, now).filter(|at| *at <= now)?;
        let question = Question { contact: virtual_pods.contacts(), uses_lease };
        (self.asked, self.ask_again) = (Some((question, now, None)), false);
        Some(question)
    }

    pub fn probed(&mut self, question: Question, probe: Probe, now: Instant) {
        let Some((_, sent, answered @ None)) = self.asked.as_mut().filter(|(asked, ..)| *asked == question)
        else {
            return;
        };
        *answered = Some(now);
        if let Probe::Present(answer) = probe {
            self.last_answer = Some(answer);
        }
        let is_well = matches!(probe, Probe::Present(answer) if !answer.namespaces_missing);
        self.doubted_since = self.doubted_since.or(Some(*sent)).filter(|_| !is_well);
        self.answer = Some((probe, question));
    }

    pub fn is_handed_over(&self, virtual_pods: &Watcher) -> bool {
        virtual_pods.is_in_contact()
            && self.control_plane_pods(virtual_pods).is_some()
            && self.fault().is_none()
    }

    /// How many there are, once the plugin has answered and that is known.
    pub fn control_plane_pods(&self, virtual_pods: &Watcher) -> Option<usize> {
        let present = matches!(self.answer, Some((Probe::Present(_), question)) if question.contact == virtual_pods.contacts());
        self.count_pods().filter(|_| present || self.is_inside_plugin)
    }

    /// `None` while that is not known.
    pub fn count_pods(&self) -> Option<usize> {
        self.control_planes.iter().map(|store| store.is_reliable().then_some(store.items.len())).sum()
    }

    fn pods(&self) -> impl Iterator<Item = (&PodId, ControlPlanePod)> {
        self.control_planes.iter().flat_map(|store| &store.items).map(|(id, pod)| (id, *pod))
    }

    pub fn stock_replica(&self) -> Option<&PodId> {
        self.pods().find(|(_, pod)| *pod == ControlPlanePod::Stock).map(|(id, _)| id)
    }

    pub fn sees_plugin_pod(&self) -> bool {
        self.pods().any(|(_, pod)| matches!(pod, ControlPlanePod::Plugin { .. }))
    }

    /// In a rollout, the replica that answers the probe may be one without it.
    pub fn sees_fallback(&self) -> bool {
        self.last_answer.is_some_and(|answer| answer.fallback)
            || self.pods().any(|(_, pod)| pod == ControlPlanePod::Plugin { fallback: true })
    }

    pub fn sees_virtual_scheduler(&self) -> bool {
        self.last_answer.is_some_and(|answer| answer.virtual_scheduler)
    }

    pub fn lease_demand(&self) -> Option<&ApiError> {
        match &self.answer {
            Some((probe @ Probe::Unanswered(error), _)) if probe.demands_lease() => Some(error),
            _ => None,
        }
    }

    pub fn demands_lease(&self) -> bool {
        self.lease_demand().is_some()
    }

    pub fn misses_namespaces(&self) -> bool {
        matches!(self.answer, Some((Probe::Present(answer), _)) if answer.namespaces_missing)
    }

    /// Since when the probe or a control-plane watch has been failing.
    pub fn troubled_since(&self) -> Option<Instant> {
        let broken = self.control_planes.iter().filter_map(|store| store.watcher.broken());
        broken.map(|(_, since)| since).chain(self.doubted_since).min()
    }

    pub fn fault(&self) -> Option<HandoverFault> {
        match self.answer {
            Some((Probe::PluginDead, _)) => Some(HandoverFault::PluginDead),
            Some((Probe::Absent, _)) if self.last_answer.is_some() => Some(HandoverFault::TakenBack),
            Some((Probe::Absent, _)) => {
                Some(HandoverFault::NoPlugin { is_vcluster: self.count_pods() != Some(0) })
            }
            _ => self.stock_replica().cloned().map(HandoverFault::StockReplica),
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
