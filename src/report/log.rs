//! The log lines about the daemon as a whole.

use tracing::{error, info, warn};

use super::{Subjects, metrics::Metrics, pod_log, repeats::Repeats};
use crate::{
    controller::{Cause, Origin, Refresh, Report},
    leadership::{HandoverFault, LeaseOutcome, NAMESPACES_MISSING},
    sync::{
        ApiError,
        health::Mode,
        plan::Rules,
        pod::{Json, Side},
        watch::PodWatch,
    },
};

const FALLBACK_RIGHTS: &str = "the fallback lacks rights, so only a daemon can sync pod status; copy the rbac lines \
    that the chart or `pod-status-syncer plugin values` prints into plugins.pod-status-syncer in vcluster's values";

pub struct Log<'a> {
    pub subjects: &'a Subjects<'a>,
    pub rules: Option<&'a Rules>,
    pub repeats: &'a Repeats,
    pub metrics: &'a Metrics,
}

impl Log<'_> {
    pub fn write(&self, news: &Report) {
        let Self { subjects, repeats, .. } = self;
        match news {
            Report::Pod(note) => pod_log::write(note, self.rules, repeats),
            Report::Connected(watch, earlier) => {
                earlier.as_ref().inspect(|error| repeats.recovered(error));
                let namespace = match watch {
                    PodWatch::Virtual => "*",
                    PodWatch::Host(index) => subjects.host_scopes[*index].name(),
                };
                let side = watch.side();
                info!(cluster = side.name(), server = subjects.api[side].server, namespace, "connected");
            }
            Report::WatchInterrupted(_, Some(error)) | Report::Lease(LeaseOutcome::Failed(error))
                if self.is_fallback_without_rights(error) =>
            {
                repeats.warn(error, FALLBACK_RIGHTS);
            }
            Report::WatchInterrupted(_, Some(error)) => repeats.warn(error, "cannot watch; retrying"),
            Report::WatchInterrupted(_, None) => {}
            Report::UndecodableObject(side) => {
                warn!(cluster = side.name(), resource = "pods", "skipping an object that cannot be decoded");
            }
            Report::Mode(mode) => info!(mode = <&str>::from(mode), "{}", describe(*mode)),
            Report::State(_) => {}
            Report::NamespacesMissing => error!("{NAMESPACES_MISSING}"),
            Report::Warming(rules, origin) => warming(rules.as_ref(), *origin),
            Report::Cooling(cause) => info!(cause = cooling(*cause), "the fallback stands down"),
            Report::HandedBack => info!("the plugin has released the Lease for this replica"),
            Report::HandoverFault(fault @ HandoverFault::PluginDead) => error!("{fault}"),
            Report::HandoverFault(fault) => warn!("{fault}"),
            Report::ProbeFailed(error) => repeats.warn(error, "cannot confirm the hand-over; retrying"),
            Report::NoControlPlanePods => warn!(
                selector = subjects.control_plane_selector,
                "no control-plane pod matches the selector, so a replica without the plugin would go unnoticed; \
                 check --control-plane-selector and --control-plane-namespace"
            ),
            Report::Lease(LeaseOutcome::Took) => info!(identity = subjects.identity.0, "took the Lease"),
            Report::Lease(LeaseOutcome::Failed(error)) => {
                repeats.warn(error, "cannot take or renew the Lease; retrying")
            }
            Report::Lease(LeaseOutcome::NotReleased) => {
                warn!("could not release the Lease; a standby takes over when it runs out");
            }
            Report::Relisting => info!("relisting and syncing all pods, as requested"),
            Report::Refreshed(refresh) => self.summary(refresh),
        }
    }

    fn is_fallback_without_rights(&self, error: &ApiError) -> bool {
        self.subjects.identity.is_fallback() && error.side == Side::Host && error.code() == Some(403)
    }

    fn summary(&self, Refresh { report, mode, .. }: &Refresh) {
        let (summary, verdict) = (&report.summary, &report.verdict);
        let not_ready = summary.not_ready_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.reason));
        let drifted =
            summary.drifted_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.fields.join(", ")));
        let repeated_errors = self.repeats.sweep();
        info!(
            mode = <&str>::from(mode),
            state = <&str>::from(report.state),
            healthy = verdict.is_ready(),
            reason = verdict.reason.name(),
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
            control_plane_pods = summary.control_plane_pods,
            repeated_errors,
            dropped_log_lines = Some(self.metrics.dropped_log_lines()).filter(|lines| *lines > 0),
            first_not_ready = not_ready,
            first_drifted = drifted,
            first_skipped = summary.skipped_pods.first(),
            "summary"
        );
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
        Mode::Cold => "the fallback is cold: it follows the Lease, and holds no pods",
    }
}

fn warming(rules: Option<&Rules>, origin: Origin) {
    let known =
        |from: &str| info!(rules = %Json::of(&rules).text(), from, "no daemon leads; the fallback starts");
    let unknown = |cause: &str| {
        warn!(
            cause,
            "no daemon leads; the fallback starts, but cannot know the rules, and copies no custom condition"
        );
    };
    match origin {
        Origin::Daemon => known("the last daemon"),
        Origin::Config => known("plugins.pod-status-syncer.config"),
        Origin::FirstRelease => unknown("the daemon is of release 0.1.0; upgrade its chart"),
        Origin::BadConfig => unknown("plugins.pod-status-syncer.config is bad; correct it"),
        Origin::Unreadable => unknown("it may not list Leases or Deployments; grant that"),
    }
}

fn cooling(cause: Cause) -> &'static str {
    match cause {
        Cause::LeaseWanted => "a daemon asks for the Lease",
        Cause::LeaseChanged => "the Lease has changed hands",
        Cause::DaemonIgnoresLease => "a daemon runs that does not use the Lease",
        Cause::RulesChanged => "other rules are in force now",
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}
