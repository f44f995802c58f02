//! The log lines about a replica as a whole.

use std::mem::discriminant;

use clap::ValueEnum;
use parking_lot::Mutex;
use tracing::{error, info, warn};

use super::{
    Refresh, Report, Reporter, Standing,
    logging::{self, LogLevel},
};
use crate::{
    leadership::{HandoverFault, LOG_LEVEL},
    sync::{
        health::{Mode, State},
        pod::Json,
        release::VclusterVersion,
        text::printable,
        watch::PodWatch,
    },
};

pub const NAMESPACES_MISSING: &str = "vcluster's sync.toHost.namespaces puts pods in host namespaces that this \
    daemon does not watch; add them with --host-namespace or --all-host-namespaces (in the chart, \
    extraHostNamespaces or allHostNamespaces)";

impl Reporter<'_> {
    pub(super) fn log(&self, report: &Report) {
        let (subjects, repeats) = (&self.subjects, &self.pod_log.repeats);
        match report {
            Report::Pod(report) => self.log_pod(report),
            Report::Connected(watch, earlier_error) => {
                if let Some(error) = earlier_error {
                    repeats.recovered(error);
                }
                let namespace = match watch {
                    PodWatch::Virtual => "*",
                    PodWatch::Host(index) => subjects.host_scopes[*index].name(),
                };
                let side = watch.side();
                info!(cluster = side.name(), server = subjects.api[side].server, namespace, "connected");
            }
            Report::PodWatchInterrupted(_, Some(error)) | Report::WatchFailed(error) => {
                repeats.warn(error, "cannot watch; retrying");
            }
            Report::PodWatchInterrupted(_, None) => {}
            Report::UndecodableObject(side) => {
                warn!(cluster = side.name(), resource = "pods", "skipping an object that cannot be decoded");
            }
            Report::Standing { before, now } => self.log_standing(before.as_ref(), now),
            Report::Rules(rules) => {
                self.rules_in_force.replace(rules.clone());
                if self.has_logged_rules.get() {
                    self.log_rules();
                }
            }
            Report::ProbeFailed(error) => repeats.warn(error, "cannot confirm the hand-over; retrying"),
            Report::LeaseFailed(error) => repeats.warn(error, "cannot take or renew the Lease; retrying"),
            Report::Refreshed(refresh) => self.log_summary(refresh),
        }
    }

    /// Logs each part of the standing that is new.
    fn log_standing(&self, before: Option<&Standing>, now: &Standing) {
        if before.map_or(Mode::Starting, |before| before.mode) != now.mode {
            info!(mode = <&str>::from(now.mode), "{}", describe(now.mode));
        }
        match now.mode {
            Mode::Writing | Mode::DryRun if !self.has_logged_rules.get() => self.log_rules(),
            Mode::Standby => self.has_logged_rules.set(false),
            _ => {}
        }
        if now.misses_namespaces && !before.is_some_and(|before| before.misses_namespaces) {
            error!("{NAMESPACES_MISSING}");
        }
        let earlier_fault = before.and_then(|before| before.fault.as_ref()).map(discriminant);
        match now.fault.as_ref().filter(|fault| Some(discriminant(*fault)) != earlier_fault) {
            Some(fault @ HandoverFault::PluginDead) => error!("{fault}"),
            // Each refresh logs this.
            Some(HandoverFault::Lost) => {}
            Some(fault) => warn!("{fault}"),
            None => {}
        }
    }

    fn log_rules(&self) {
        self.has_logged_rules.set(true);
        let rules = self.rules_in_force.borrow();
        let from = match *rules == *self.subjects.rules {
            true => "this daemon's flags",
            false => "this daemon's flags and the plugin's config",
        };
        info!(event = "rules", rules = %Json::of(&*rules).text(), from, "these rules are in force");
    }

    fn log_summary(&self, Refresh { result, mode, vcluster_version, .. }: &Refresh) {
        let (summary, verdict) = (&result.summary, &result.verdict);
        let not_ready = summary.not_ready_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.reason));
        let drifted =
            summary.drifted_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.fields.join(", ")));
        let has_wrong_selector = *mode == Mode::Writing && summary.control_plane_pods == Some(0);
        if has_wrong_selector && self.pod_log.repeats.is_first("no control-plane pod".to_owned()) {
            warn!(
                selector = self.subjects.control_plane_selector,
                "no control-plane pod matches the selector, so a replica without the plugin would go unnoticed; \
                 check --control-plane-selector and --control-plane-namespace"
            );
        }
        if result.state == State::Lost {
            error!("{}; run `pod-status-syncer check -n {}`", HandoverFault::Lost, self.subjects.namespace);
        }
        if let Some((problem, cure)) = vcluster_version.as_ref().and_then(VclusterVersion::problem)
            && self.pod_log.repeats.is_first(problem.clone())
        {
            warn!("{problem}; {cure}");
        }
        let repeated_errors = self.pod_log.repeats.sweep();
        let left_out = self.pod_log.stories.sweep();
        info!(
            mode = <&str>::from(mode),
            state = <&str>::from(result.state),
            healthy = verdict.is_ready(),
            reason = verdict.reason.name(),
            cause = (!verdict.is_ready()).then_some(verdict.message.as_str()),
            pairs = summary.pairs,
            ready = summary.ready,
            not_ready = summary.not_ready,
            finished = summary.finished,
            drifted = summary.drifted,
            failing = summary.failing,
            missing_on_host = summary.missing_on_host,
            orphaned_on_host = summary.orphaned_on_host,
            duplicated_on_host = summary.duplicated_on_host,
            unscheduled = summary.unscheduled,
            skipped = summary.skipped,
            held_by_host_gate = summary.held_by_host_gate,
            held_by_tenant_gate = summary.held_by_tenant_gate,
            control_plane_pods = summary.control_plane_pods,
            repeated_errors,
            lines_left_out = (left_out > 0).then_some(left_out),
            dropped_log_lines = Some(self.metrics.dropped_log_lines()).filter(|lines| *lines > 0),
            first_not_ready = not_ready,
            first_drifted = drifted,
            first_skipped = summary.skipped_pods.first(),
            "summary"
        );
    }
}

/// `text` is the value of the Lease's annotation, whether or not that has changed.
pub fn follow_log_level(text: Option<&str>) {
    static LAST: Mutex<Option<String>> = Mutex::new(None);
    if std::mem::replace(&mut *LAST.lock(), text.map(str::to_owned)).as_deref() == text {
        return;
    }
    let level = text.map(|text| LogLevel::from_str(text.trim(), true));
    logging::set_level(level.clone().and_then(Result::ok));
    match (text, level) {
        (Some(text), Some(Ok(_))) => {
            info!(to = text.trim(), annotation = LOG_LEVEL, "the Lease sets the log level")
        }
        (Some(text), _) => warn!(
            value = printable(text),
            annotation = LOG_LEVEL,
            "the Lease names no log level; write error, warn, info, debug or trace"
        ),
        (None, _) => info!("the log level is the configured one again"),
    }
}

fn describe(mode: Mode) -> &'static str {
    match mode {
        Mode::Starting => "listing pods",
        Mode::Writing => "syncing pod status",
        Mode::Paused => "writes wait until the watches are up and the hand-over is confirmed",
        Mode::Observing => "observing only: no pod is written",
        Mode::Standby => "standing by with warm caches",
        Mode::DryRun => "dry run: writes are only logged",
    }
}
