//! The one-writer guard: gathers the evidence that the gate needs, and announces what it decides.

use std::{collections::BTreeSet, time::Duration};

use futures::future::join_all;
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{error, info, warn};

use super::{Syncer, gate::Link, store::Feed};
use crate::{
    cluster::{
        feed::Event,
        handover::{Probe, runs_stock_vcluster},
    },
    pod::Side,
    report::{Mode, Reason},
};

/// A dead plugin breaks no watch, so only asking finds it.
const PROBE_EVERY: Duration = Duration::from_secs(10);
const PROBE_AGAIN: Duration = Duration::from_secs(2);

impl Syncer {
    /// Runs for ever.
    pub(super) async fn guard(&self) {
        let scopes = 0..self.gate.read().control_plane.len();
        let control_plane = join_all(scopes.map(|index| self.follow_control_plane(index)));
        tokio::join!(control_plane, self.keep_probing(), self.announce_modes());
    }

    /// An answer counts only for the watch that was open when the question was asked.
    pub(super) async fn probe(&self) {
        let (epoch, live) = {
            let state = self.gate.read();
            (state.epoch, state.is_live(Feed::Virtual))
        };
        if self.settings.sole_writer || !live {
            return;
        }
        let probe = self.clusters.api[Side::Virtual].probe_handover().await;
        if let Probe::Unanswered(error) = &probe {
            self.repeats.warn(error, "cannot confirm the hand-over; retrying");
        }

        self.gate.update(Instant::now(), |state| {
            if state.epoch == epoch {
                state.probe = Some((probe, epoch));
            }
        });
    }

    async fn keep_probing(&self) {
        loop {
            let epoch = self.gate.read().epoch;
            self.probe().await;
            let asked = Instant::now();
            timeout(PROBE_AGAIN, self.gate.wait_for(|state| state.epoch != epoch)).await.ok();
            let doubted = self.gate.wait_for(|state| state.epoch != epoch || !state.handed_over());
            timeout_at(asked + PROBE_EVERY, doubted).await.ok();
        }
    }

    /// In a rollout, a replica with the plugin can answer the probe while a stock one leads.
    async fn follow_control_plane(&self, index: usize) {
        let collection = self.settings.control_plane_scopes[index]
            .pods(Some(self.settings.control_plane_selector.clone()));
        let (mut stock, mut link) = (BTreeSet::new(), Link::Connecting);
        let sink = |event: Event| {
            match event {
                Event::ListStarted => stock.clear(),
                Event::Listed(raw) | Event::Changed(raw)
                    if raw.to_pod().map_or(true, |p| runs_stock_vcluster(&p)) =>
                {
                    stock.insert(raw.id.to_string());
                }
                Event::Listed(raw) | Event::Changed(raw) | Event::Deleted(raw) => {
                    stock.remove(&raw.id.to_string());
                }
                Event::ListDone => {}
                Event::Watching => link = Link::Live,
                Event::Interrupted(error) => {
                    link.interrupt(error);
                    error.inspect(|error| self.repeats.warn(error, "cannot watch; retrying"));
                }
            }
            self.gate.update(Instant::now(), |state| {
                let pods = &mut state.control_plane[index];
                pods.link = link.clone();
                if link == Link::Live {
                    pods.without_plugin.clone_from(&stock);
                }
            });
        };
        self.clusters.api[Side::Host].follow(&collection, self.relist.subscribe(), sink).await;
    }

    async fn announce_modes(&self) {
        let mut changes = self.gate.subscribe();
        let (mut last_mode, mut last_fault) = (Mode::Starting, None);
        while changes.changed().await.is_ok() {
            let (mode, fault, stopping) = {
                let state = changes.borrow_and_update();
                (state.mode(Instant::now()), state.handover_fault(), state.stopping)
            };
            if mode != std::mem::replace(&mut last_mode, mode) && !stopping {
                info!(mode = <&str>::from(mode), "{}", describe(mode));
            }
            match &fault {
                Some(_) if fault == last_fault => {}
                Some(fault) if fault.reason == Reason::PluginDead => error!("{}", fault.message),
                Some(fault) => warn!("{}", fault.message),
                None => {}
            }
            last_fault = fault;
            if matches!(mode, Mode::Writing | Mode::DryRun) {
                Side::BOTH.iter().for_each(|side| self.queues[*side].unpark_all());
            }
        }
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
