//! The hand-over guard: the evidence that vcluster no longer writes pod status itself.
//!
//! The plugin must have answered the probe since the virtual watch last connected, and the Lease must have its rules.
//! And none of vcluster's pods can run without the plugin: in a rollout, one pod can answer while a stock pod leads.

use std::time::{Duration, Instant};

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;

use super::{
    handover::{ControlPlanePod, Handover, PLUGIN_NAME},
    lease::Lease,
};
use crate::sync::{
    ApiError, PodId, Rules, Scope,
    engine::PluginInfo,
    watch::{Event, Frame, Mirror, Watcher},
};

/// A dead plugin breaks no watch. Each probe costs vcluster about as much as half a change of a pod.
const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBE_AGAIN: Duration = Duration::from_secs(1);
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// Failures count only once they last this long, which is longer than one probe or a restart of the plugin takes.
const LASTING_FAILURE: Duration = Duration::from_secs(10);

/// `Ok(None)` if vcluster has no plugin to pass the probe to.
pub type ProbeReply = Result<Option<PluginInfo>, ApiError>;

/// One probe, which comes back with its reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Probe {
    /// The virtual watcher's count of contacts. After a new contact, another vcluster process may be answering.
    contact: u64,
    sent: Instant,
}

/// Who answered a probe.
#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Plugin { contact: u64 },
    StockVcluster,
}

/// What the guard knows about the hand-over.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evidence {
    Confirmed,
    Unconfirmed,
    /// vcluster may be writing pod status.
    Refuted,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum HandoverFault {
    #[error("the hand-over plugin has died, and was not started again; restart vcluster")]
    PluginDead,
    #[error(
        "vcluster has not handed pod status over; enable the plugin by adding plugins.{PLUGIN_NAME} to vcluster's \
         values (docs/install.md){}",
        if *.is_vcluster { "" } else { ", or pass --sole-writer if nothing else copies pod status" }
    )]
    NoPlugin { is_vcluster: bool },
    #[error(
        "vcluster has lost the plugin, so no rule holds, and tenants can overwrite the host's conditions"
    )]
    Lost,
    #[error(
        "the Lease lacks the plugin's rules, so only the plugin writes; that is normal in a rollout of vcluster"
    )]
    RulesUnknown,
    #[error(
        "control-plane pod {0} lacks the init container {PLUGIN_NAME}, so vcluster may be syncing pod status \
         itself; nothing is written until all its pods have the plugin"
    )]
    StockReplica(PodId),
}

pub struct Guard {
    /// By the wall clock, as of the controller's last turn.
    pub now: Timestamp,
    watched_scopes: Vec<Scope>,
    /// Of vcluster's own pods.
    pub watcher: Watcher,
    pub control_plane: Mirror<ControlPlanePod>,
    /// The last probe, and when the next is due. `None` for that time while the probe is under way.
    last_probe: Option<(Probe, Option<Instant>)>,
    last_answer: Option<Answer>,
    /// What the plugin said last, even if it has gone since.
    pub plugin: Option<PluginInfo>,
    /// By the Lease.
    pub had_plugin: bool,
    /// The checksum of the plugin's rules on the Lease. `None` if those cannot be read.
    recorded_checksum: Option<u16>,
    /// When the first of the probes was sent that have all failed since.
    failing_since: Option<Instant>,
    /// The last of those errors, once they have lasted.
    lasting_error: Option<ApiError>,
}

impl Guard {
    pub fn new(watched_scopes: Vec<Scope>, rng: &mut Rng) -> Self {
        Self {
            now: Timestamp::UNIX_EPOCH,
            watched_scopes,
            watcher: Watcher::new(rng.fork()),
            control_plane: Mirror::default(),
            last_probe: None,
            last_answer: None,
            plugin: None,
            had_plugin: false,
            recorded_checksum: Some(Rules::default().checksum()),
            failing_since: None,
            lasting_error: None,
        }
    }

    pub fn receive<'a>(&mut self, frame: &'a Frame, now: Instant) -> Option<Event<'a>> {
        let event = self.watcher.receive(frame, now)?;
        self.control_plane.apply(&event, |raw| ControlPlanePod::of(raw, &self.watched_scopes));
        if matches!(event, Event::Interrupted(_)) {
            self.watcher.catch_up(now);
        }
        Some(event)
    }

    /// Returns the plugin's rules, if they can be read.
    pub fn lease_read(&mut self, lease: &Lease) -> Option<Rules> {
        let rules = lease.plugins_rules().read();
        self.had_plugin = lease.plugin.is_some();
        self.recorded_checksum = rules.as_ref().map(Rules::checksum);
        rules
    }

    fn knows_plugins_rules(&self) -> bool {
        let Some(recorded) = self.recorded_checksum else { return false };
        self.plugin.and_then(|plugin| plugin.rules_checksum).is_none_or(|running| running == recorded)
    }

    /// When the next probe is due. `None` while one is under way, or while no answer would count.
    pub fn probe_at(&self, virtual_pods: &Watcher, now: Instant) -> Option<Instant> {
        if !virtual_pods.is_in_contact() {
            return None;
        }
        match self.last_probe {
            Some((probe, next_at)) if probe.contact == virtual_pods.contacts() => next_at,
            _ => Some(now),
        }
    }

    /// The next probe, if one is due.
    pub fn poll(&mut self, virtual_pods: &Watcher, now: Instant) -> Option<Probe> {
        if self.probe_at(virtual_pods, now)? > now {
            return None;
        }
        // Failures before and after a time without probes are not one lasting failure.
        if self.last_probe.is_some_and(|(last, _)| now - last.sent > LASTING_FAILURE) {
            self.forget_failures();
        }
        let probe = Probe { contact: virtual_pods.contacts(), sent: now };
        self.last_probe = Some((probe, None));
        Some(probe)
    }

    /// A failed probe leaves the last answer in force: an error cannot show that vcluster writes status again.
    pub fn probed(&mut self, probe: Probe, reply: ProbeReply, now: Instant) {
        if self.last_probe != Some((probe, None)) {
            return;
        }
        let pause = if matches!(reply, Ok(Some(_))) { PROBE_EVERY } else { PROBE_AGAIN };
        self.last_probe = Some((probe, Some(now + pause)));
        match reply {
            Ok(plugin) => {
                let from_plugin = Answer::Plugin { contact: probe.contact };
                self.last_answer = Some(if plugin.is_some() { from_plugin } else { Answer::StockVcluster });
                self.plugin = plugin.or(self.plugin);
                self.forget_failures();
            }
            Err(error) => {
                if now - *self.failing_since.get_or_insert(probe.sent) >= LASTING_FAILURE {
                    self.lasting_error = Some(error);
                }
            }
        }
    }

    fn forget_failures(&mut self) {
        self.failing_since = None;
        self.lasting_error = None;
    }

    pub fn evidence(&self, virtual_pods: &Watcher) -> Evidence {
        if self.lacks_plugin() || self.stock_pod().is_some() {
            return Evidence::Refuted;
        }
        let plugin_is_there = self.last_answer == Some(Answer::Plugin { contact: virtual_pods.contacts() });
        let is_current = virtual_pods.is_in_contact() && self.pod_count().is_some();
        if plugin_is_there && is_current && self.knows_plugins_rules() {
            Evidence::Confirmed
        } else {
            Evidence::Unconfirmed
        }
    }

    fn lacks_plugin(&self) -> bool {
        self.last_answer == Some(Answer::StockVcluster)
    }

    fn stock_pod(&self) -> Option<&PodId> {
        let mut pods = self.control_plane.items.iter();
        pods.find(|(_, pod)| pod.handover(self.now) == Some(Handover::None)).map(|(id, _)| id)
    }

    /// How many pods vcluster has. `None` while that is not known.
    pub fn pod_count(&self) -> Option<usize> {
        let is_current = self.watcher.is_live() && !self.watcher.is_behind();
        is_current.then_some(self.control_plane.items.len())
    }

    /// How many pods vcluster has, once the plugin has answered.
    pub fn pod_count_once_answered(&self) -> Option<usize> {
        self.pod_count().filter(|_| matches!(self.last_answer, Some(Answer::Plugin { .. })))
    }

    /// By vcluster's pods, or by the probe where the selector matches none.
    pub fn handover(&self) -> Handover {
        match Handover::of_pods(self.control_plane.items.values(), self.now) {
            Some(handover @ (Handover::None | Handover::Partial | Handover::WithFallback)) => handover,
            None if self.lacks_plugin() => Handover::None,
            _ if self.plugin.is_some_and(|plugin| plugin.fallback) => Handover::WithFallback,
            _ => Handover::Plugin,
        }
    }

    pub fn fallback_runs(&self) -> bool {
        self.control_plane.items.values().any(ControlPlanePod::runs_fallback) && !self.plugin_is_dead()
    }

    pub fn misses_namespaces(&self) -> bool {
        self.control_plane.items.values().any(|pod| pod.uses_unwatched_namespace)
    }

    /// vcluster answers the probe with a 5xx when nothing listens behind it.
    pub fn plugin_is_dead(&self) -> bool {
        self.lasting_error.as_ref().is_some_and(ApiError::is_server_error)
    }

    pub fn fault(&self) -> Option<HandoverFault> {
        if self.plugin_is_dead() {
            Some(HandoverFault::PluginDead)
        } else if !self.lacks_plugin() {
            let stock_replica = self.stock_pod().cloned().map(HandoverFault::StockReplica);
            stock_replica.or((!self.knows_plugins_rules()).then_some(HandoverFault::RulesUnknown))
        } else if self.had_plugin {
            Some(HandoverFault::Lost)
        } else {
            Some(HandoverFault::NoPlugin { is_vcluster: self.pod_count() != Some(0) })
        }
    }

    /// The probe's lasting error, unless that error only shows a dead plugin.
    pub fn probe_failure(&self) -> Option<&ApiError> {
        self.lasting_error.as_ref().filter(|_| !self.plugin_is_dead())
    }
}
