//! The periodic look at everything: it heals what the watches missed, and reports.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};
use tracing::info;

use super::{
    Syncer,
    gate::{Link, State},
    store::Key,
    survey::{IN_TRANSIT, Survey},
};
use crate::report::{
    Mode, Reason, Verdict,
    events::Notices,
    publisher::{Demand, Report},
};

/// Lets a blip pass before it is reported, and lets what a list found out of sync count as drift.
const CALM_DOWN: Duration = IN_TRANSIT;
/// Drift is lasting after one refresh interval, within these bounds.
const SHORTEST_LASTING: Duration = Duration::from_secs(5);
const LONGEST_LASTING: Duration = Duration::from_secs(30);
const RESYNC_LIMIT: Duration = Duration::from_secs(120);

/// Where each refresh goes.
#[derive(Default)]
pub struct Outlets {
    pub reports: watch::Sender<Option<Report>>,
    pub notices: watch::Sender<Arc<Notices>>,
    pub doubtful: watch::Sender<Vec<Key>>,
}

/// A change in this is reported at once.
fn headline(state: &State) -> (Mode, Option<Reason>) {
    (state.mode(Instant::now()), state.obstacle().map(|verdict| verdict.reason))
}

impl Syncer {
    /// Runs for ever.
    pub(super) async fn keep_refreshing(&self, mut demands: watch::Receiver<Demand>, outlets: &Outlets) {
        let mut reported = (Mode::Starting, Some(Reason::Starting));
        let mut interval = self.settings.refresh_interval;
        loop {
            let mut demanded = false;
            tokio::select! {
                () = sleep(interval) => {}
                Ok(()) = demands.changed() => demanded = true,
                () = self.gate.wait_for(|state| headline(state) != reported) => {
                    sleep(CALM_DOWN).await;
                    self.settle(2 * CALM_DOWN).await;
                }
            }
            demanded |= demands.has_changed().unwrap_or(false);
            let demand = demands.borrow_and_update().clone();
            interval = demand.interval.unwrap_or(self.settings.refresh_interval);
            if demanded && demand.relist {
                self.resync().await;
            }
            self.probe().await;
            reported = headline(&self.gate.read());
            self.refresh(demand, interval, outlets).await;
        }
    }

    pub(super) async fn resync(&self) {
        if self.caches_are_whole() {
            info!("relisting and syncing all pods, as requested");
            // Marked here, since the feeds themselves have not run yet when the wait below begins.
            self.gate.update(Instant::now(), |state| {
                state.feeds.values_mut().for_each(|link| link.interrupt(None))
            });
            self.relist.send_replace(());
        }
        let listed = |state: &State| {
            !state.feeds.values().any(|link| *link == Link::Connecting)
                && state.mode(Instant::now()) != Mode::Paused
        };
        let over = self.gate.wait_for(|state| {
            listed(state) || state.obstacle().is_some_and(|v| v.reason != Reason::Starting)
        });
        timeout(RESYNC_LIMIT, over).await.ok();
        sleep(CALM_DOWN).await;
        self.settle(RESYNC_LIMIT).await;
    }

    async fn refresh(&self, demand: Demand, interval: Duration, outlets: &Outlets) {
        let whole = self.caches_are_whole();
        let mut survey =
            if whole { Survey::take(&self.store, &self.clusters.rules).await } else { Survey::default() };
        // Nothing will end the drift that a dry run finds.
        let lasting = if self.settings.dry_run {
            IN_TRANSIT
        } else {
            interval.clamp(SHORTEST_LASTING, LONGEST_LASTING)
        };
        let obstacle = self.gate.read().obstacle();
        let verdict = obstacle.unwrap_or_else(|| survey.verdict(lasting));
        self.heal(&mut survey);
        self.log_summary(&survey, &verdict);
        self.metrics.refreshed(&survey.summary, &verdict);

        let mode = self.mode();
        if mode != Mode::Standby {
            outlets.doubtful.send_replace(survey.doubtful);
        }
        let list = if mode == Mode::Writing { survey.notices } else { Vec::new() };
        outlets.notices.send_replace(Arc::new(Notices { list, refresh_interval: interval }));
        if whole {
            outlets.reports.send_replace(Some(Report {
                stamp: demand.stamp,
                summary: survey.summary,
                verdict,
            }));
        }
    }

    fn heal(&self, survey: &mut Survey) {
        let store = &mut *self.store.lock();
        survey.overlooked.iter().for_each(|key| self.review(store, key));
        if self.gate.read().all_live() {
            survey.undeliverable.retain(|key| store.pair(key).is_none());
            survey.undeliverable.iter().for_each(|key| store.forget_last_status(key));
        } else {
            // A pod that is missing from a cache that is not current may well exist.
            survey.notices.clear();
        }
    }

    fn log_summary(&self, survey: &Survey, verdict: &Verdict) {
        let summary = &survey.summary;
        let not_ready = summary.not_ready_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.reason));
        let drifted =
            summary.drifted_pods.first().map(|pod| format!("{}: {}", pod.pod, pod.fields.join(", ")));
        let repeated_errors = self.repeats.sweep();
        info!(
            mode = <&str>::from(self.mode()),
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
            repeated_errors,
            first_not_ready = not_ready,
            first_drifted = drifted,
            "summary"
        );
    }
}
