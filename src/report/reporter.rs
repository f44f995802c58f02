//! Passes each report on to the metrics, the Events and the PodStatusSync.

use std::{cell::Cell, sync::Arc};

use tokio::sync::watch;
use tracing::info;

use super::{events::Recorder, limits, metrics::Metrics, publisher::Publisher};
use crate::{
    client::Cluster,
    sync::health::{Mode, ReconcileRequest, RefreshResult, Report, TenantEvent},
};

pub struct Reporter {
    pub metrics: Arc<Metrics>,
    pub leads: Cell<bool>,
    events: Recorder,
    results: watch::Sender<Option<RefreshResult>>,
    pub requests: watch::Sender<ReconcileRequest>,
}

impl Reporter {
    pub fn new(metrics: Arc<Metrics>) -> Self {
        let (leads, events, results, requests) = Default::default();
        Self { metrics, leads, events, results, requests }
    }

    pub fn report(&self, report: Report) {
        match report {
            Report::Wrote(side, lag) => self.metrics.wrote(side, lag),
            Report::WriteRejected(side, error) => self.metrics.write_rejected(side, &error),
            Report::Recovered(error) => limits::recovered(&error),
            Report::StrandedPodEnded(pod) => {
                self.metrics.stranded.inc();
                self.events.once(pod, TenantEvent::Stranded);
            }
            Report::ConditionsRefused(pod, types) => {
                self.metrics.refused.inc_by(types.len() as u64);
                self.events.once(pod, TenantEvent::ConditionsRefused(types));
            }
            Report::PodWatchInterrupted(side) => self.metrics.watch_restarted(side),
            Report::Standing(standing) => self.metrics.set_standing(standing),
            Report::Refreshed(result, tenant_events) => {
                self.metrics.refreshed(&result.summary, &result.verdict);
                self.log_summary(&result);
                self.events.lasting(tenant_events, result.interval);
                // What a replica found as a standby must not be published once it leads.
                let is_outdated = matches!(result.mode, Mode::Starting | Mode::Standby);
                self.results.send_replace(if is_outdated { None } else { Some(*result) });
            }
        }
    }

    fn log_summary(&self, RefreshResult { summary, verdict, mode, state, .. }: &RefreshResult) {
        let not_ready = summary.not_ready_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.reason));
        let drifted =
            summary.drifted_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.fields.join(", ")));
        let (repeated_errors, left_out) = limits::sweep();
        info!(
            mode = <&str>::from(mode),
            state = <&str>::from(state),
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

    /// Runs for ever.
    pub async fn run(&self, virtual_cluster: &Cluster, publisher: Option<Publisher<'_>>) {
        let publish = async {
            let Some(publisher) = publisher else { return };
            publisher.run(&self.requests, self.results.subscribe(), || self.leads.get()).await;
        };
        tokio::join!(self.events.run(virtual_cluster), publish);
    }
}
