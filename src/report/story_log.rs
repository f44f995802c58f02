//! The lines that tell a pod's story. Each has a stable `event`. Tenant text passes through `printable` on its way in.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tracing::{Level, enabled};

use super::flapping::{Flapping, LeftOut};
use crate::sync::{
    health::story::Milestone,
    plan::{Pair, Update},
    pod::{PodId, Side, Status},
    text::printable,
};

/// Logs a line with the three fields by which a pod's lines are found. `$host_pod` is an `Option<&PodId>`.
macro_rules! about_pod {
    ($level:ident, $pod:expr, $host_pod:expr, $($rest:tt)+) => {
        tracing::$level!(pod = %$pod, uid = %$pod.uid, host_pod = %$crate::report::HostPod($host_pod), $($rest)+)
    };
}
pub(crate) use about_pod;

pub struct HostPod<'a>(pub Option<&'a PodId>);

impl std::fmt::Display for HostPod<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Some(host_pod) => host_pod.fmt(f),
            None => f.write_str("<none>"),
        }
    }
}

pub fn condition_status(status: &Status, type_: &str) -> String {
    status.condition(type_).map_or_else(|| "<none>".to_owned(), |condition| printable(&condition.status))
}

#[derive(Default)]
pub struct StoryLog(Mutex<Flapping>);

impl StoryLog {
    /// Whoever has raised the level to `debug` wants every line.
    pub fn admits(&self, pod: &PodId, host_pod: Option<&PodId>, is_rare: bool) -> bool {
        enabled!(Level::DEBUG)
            || (enabled!(Level::INFO) && self.0.lock().admits(pod, host_pod, is_rare, Instant::now()))
    }

    pub fn reached(&self, pod: &PodId, host_pod: Option<&PodId>, milestone: &Milestone) {
        let is_rare = matches!(milestone, Milestone::Disrupted { .. } | Milestone::Finished { .. });
        if !self.admits(pod, host_pod, is_rare) {
            return;
        }
        match milestone {
            Milestone::Ready { waited_seconds, last } => {
                about_pod!(
                    info,
                    pod,
                    host_pod,
                    event = "ready",
                    waited_s = waited_seconds,
                    last,
                    "the pod is Ready"
                );
            }
            Milestone::NotReady { cause } => {
                about_pod!(info, pod, host_pod, event = "not_ready", cause, "the pod is no longer Ready");
            }
            Milestone::HostGateClosed { gate, state } => {
                let event = "host_gate_closed";
                about_pod!(
                    info,
                    pod,
                    host_pod,
                    event,
                    "type" = gate,
                    state,
                    "a readiness gate of the host has closed"
                );
            }
            Milestone::Disrupted { phase, reason } => {
                about_pod!(info, pod, host_pod, event = "disrupted", phase, reason, "the pod is disrupted");
            }
            Milestone::Finished { phase, reason } => {
                about_pod!(info, pod, host_pod, event = "finished", phase, reason, "the pod has finished");
            }
        }
    }

    /// For one of the conditions that a write to the host pod has changed.
    pub fn went_down(
        &self,
        Pair { virtual_pod: v, host_pod: h, .. }: &Pair,
        update: &Update,
        type_: &str,
        lag: Option<Duration>,
    ) {
        if !self.admits(&v.id, Some(&h.id), false) {
            return;
        }
        let (event, message, condition) = match update.wanted.condition(type_) {
            Some(pushed) => ("condition_pushed", "pushed a condition", Some(pushed)),
            None => ("condition_removed", "removed a condition", h.status.condition(type_)),
        };
        about_pod!(
            info,
            v.id,
            Some(&h.id),
            event,
            cluster = Side::Host.name(),
            "type" = printable(type_),
            old = condition_status(&h.status, type_),
            new = condition_status(&update.wanted, type_),
            reason = condition.map(|condition| printable(&condition.reason)),
            // managedFields keep no record of who removed something.
            writer = printable(v.authors.condition_editor(type_).unwrap_or("<unknown>")),
            lag_ms = lag.map(|lag| u64::try_from(lag.as_millis()).unwrap_or(u64::MAX)),
            "{message}"
        );
    }

    /// Logs which pods' lines were left out since the last sweep, and returns the number of those lines.
    pub fn sweep(&self) -> u64 {
        let (total, by_pod) = self.0.lock().sweep(Instant::now());
        for LeftOut { pod, host_pod, lines } in by_pod {
            about_pod!(
                info,
                pod,
                host_pod.as_ref(),
                event = "lines_left_out",
                lines,
                "the pod changes too often to log all of it"
            );
        }
        total
    }
}
