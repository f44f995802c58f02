//! The log lines about the daemon as a whole.

use tracing::{error, info, warn};

use super::{Subjects, metrics::Metrics, pod_log, repeats::Repeats};
use crate::{
    health::Mode,
    permission::{HandoverFault, LeaseOutcome},
    replica::{News, Refresh},
    watch::PodWatch,
};

pub struct Log<'a> {
    pub subjects: &'a Subjects<'a>,
    pub repeats: &'a Repeats,
    pub metrics: &'a Metrics,
}

impl Log<'_> {
    pub fn write(&self, news: &News) {
        let Self { subjects, repeats, .. } = self;
        match news {
            News::Pod(note) => pod_log::write(note, subjects.rules, repeats),
            News::Connected(watch, earlier) => {
                earlier.as_ref().inspect(|error| repeats.recovered(error));
                let namespace = match watch {
                    PodWatch::Virtual => "*",
                    PodWatch::Host(index) => subjects.host_scopes[*index].name(),
                };
                let side = watch.side();
                info!(cluster = side.name(), server = subjects.api[side].server, namespace, "connected");
            }
            News::WatchInterrupted(_, Some(error)) => repeats.warn(error, "cannot watch; retrying"),
            News::WatchInterrupted(_, None) => {}
            News::UndecodableObject(side) => {
                warn!(cluster = side.name(), resource = "pods", "skipping an object that cannot be decoded");
            }
            News::Mode(mode) => info!(mode = <&str>::from(mode), "{}", describe(*mode)),
            News::HandoverFault(fault @ HandoverFault::PluginDead) => error!("{fault}"),
            News::HandoverFault(fault) => warn!("{fault}"),
            News::ProbeFailed(error) => repeats.warn(error, "cannot confirm the hand-over; retrying"),
            News::NoControlPlanePods => warn!(
                selector = subjects.control_plane_selector,
                "no control-plane pod matches the selector, so a replica without the plugin would go unnoticed; \
                 check --control-plane-selector and --control-plane-namespace"
            ),
            News::Lease(LeaseOutcome::Took) => info!(identity = subjects.identity, "took the Lease"),
            News::Lease(LeaseOutcome::Failed(error)) => {
                repeats.warn(error, "cannot take or renew the Lease; retrying")
            }
            News::Lease(LeaseOutcome::NotReleased) => {
                warn!("could not release the Lease; a standby takes over when it runs out");
            }
            News::Relisting => info!("relisting and syncing all pods, as requested"),
            News::Refreshed(refresh) => self.summary(refresh),
        }
    }

    fn summary(&self, Refresh { report, mode, .. }: &Refresh) {
        let (summary, verdict) = (&report.summary, &report.verdict);
        let not_ready = summary.not_ready_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.reason));
        let drifted =
            summary.drifted_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.fields.join(", ")));
        let repeated_errors = self.repeats.sweep();
        info!(
            mode = <&str>::from(mode),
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
    }
}
