//! What operators and tenants are told. These only observe: nothing here changes what is written to a pod.
//!
//! ```text
//!         ┌─▶ log, metrics
//! News ───┼─▶ Events on virtual pods
//!         └─▶ PodStatusSync (publisher) ─▶ Demand
//! ```

mod conditions;
mod events;
mod log;
pub mod metrics;
mod pod_log;
mod publisher;
mod repeats;
pub mod resource;

use std::{cell::Cell, sync::Arc};

use tokio::sync::watch;

pub use pod_log::skipped;

use self::{events::Recorder, log::Log, metrics::Metrics, publisher::Publisher, repeats::Repeats};
use crate::{
    api::Now,
    cluster::{Cluster, Scope},
    engine::Note,
    health::{Demand, Mode, Notice, Report},
    plan::Rules,
    pod::{PerSide, Side},
    replica::News,
};

/// What the reports speak of.
pub struct Subjects<'a> {
    pub api: &'a PerSide<Cluster>,
    pub host_scopes: &'a [Scope],
    pub rules: &'a Rules,
    pub identity: &'a str,
    pub control_plane_selector: &'a str,
}

pub struct Reporter<'a> {
    subjects: Subjects<'a>,
    metrics: Arc<Metrics>,
    repeats: Repeats,
    events: Recorder,
    reports: watch::Sender<Option<Report>>,
    demands: watch::Sender<Demand>,
    leads: Cell<bool>,
}

impl<'a> Reporter<'a> {
    pub fn new(subjects: Subjects<'a>, metrics: Arc<Metrics>) -> Self {
        let (repeats, events, reports, demands, leads) = Default::default();
        Self { subjects, metrics, repeats, events, reports, demands, leads }
    }

    pub fn demands(&self) -> watch::Receiver<Demand> {
        self.demands.subscribe()
    }

    pub fn observe(&self, leads: bool, queue_depth: PerSide<usize>, now: Now) {
        self.leads.set(leads);
        self.metrics.observe(&queue_depth, now.instant);
    }

    pub fn tell(&self, news: News) {
        self.metrics.count(&news);
        Log { subjects: &self.subjects, repeats: &self.repeats, metrics: &self.metrics }.write(&news);
        match news {
            News::Pod(Note::StrandedPodEnded(pod)) => self.events.once(pod, Notice::Stranded),
            News::Refreshed(refresh) => {
                self.events.lasting(refresh.notices, refresh.interval);
                if refresh.mode != Mode::Starting {
                    self.reports.send_replace(Some(refresh.report));
                }
            }
            _ => {}
        }
    }

    /// Runs for ever.
    pub async fn run(&self, namespace: &str, status_resource: Option<&str>) {
        let publish = async {
            let Some(name) = status_resource else { return };
            let publisher =
                Publisher { host: &self.subjects.api[Side::Host], namespace, name, repeats: &self.repeats };
            publisher.run(&self.demands, self.reports.subscribe(), || self.leads.get()).await;
        };
        tokio::join!(self.events.run(&self.subjects.api[Side::Virtual]), publish);
    }
}
