//! What operators and tenants are told. These only observe: nothing here changes what is written to a pod.
//!
//! ```text
//!         ┌─▶ log, metrics
//! Report ───┼─▶ Events on virtual pods
//!         └─▶ PodStatusSync (publisher) ─▶ ReconcileRequest
//! ```

mod conditions;
mod events;
mod log;
pub mod metrics;
mod pod_log;
mod publisher;
mod repeats;
pub mod resource;
pub mod serve;

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use tokio::sync::{Notify, watch};

pub use log::LogLevel;
pub use pod_log::skipped;

use self::{events::Recorder, log::Log, metrics::Metrics, publisher::Publisher, repeats::Repeats};
use crate::{
    client::{Cluster, Scope},
    controller::Report,
    leadership::Identity,
    sync::{
        Now,
        engine::PodReport,
        health::{Mode, ReconcileRequest, RefreshResult, TenantEvent},
        plan::Rules,
        pod::{PerSide, Side},
    },
};

/// What the reports speak of.
pub struct Subjects<'a> {
    pub api: &'a PerSide<Cluster>,
    pub host_scopes: &'a [Scope],
    pub identity: &'a Identity,
    pub control_plane_selector: &'a str,
}

pub struct Reporter<'a> {
    subjects: Subjects<'a>,
    /// The fallback learns its own only when it warms up.
    rules: RefCell<Option<Rules>>,
    warming: Notify,
    metrics: Arc<Metrics>,
    repeats: Repeats,
    events: Recorder,
    reports: watch::Sender<Option<RefreshResult>>,
    demands: watch::Sender<ReconcileRequest>,
    leads: Cell<bool>,
}

impl<'a> Reporter<'a> {
    pub fn new(subjects: Subjects<'a>, rules: Rules, metrics: Arc<Metrics>) -> Self {
        let (warming, repeats, events, reports, demands, leads) = Default::default();
        Self {
            subjects,
            rules: Some(rules).into(),
            warming,
            metrics,
            repeats,
            events,
            reports,
            demands,
            leads,
        }
    }

    pub fn demands(&self) -> watch::Receiver<ReconcileRequest> {
        self.demands.subscribe()
    }

    pub fn observe(&self, leads: bool, queue_depth: PerSide<usize>, now: Now) {
        self.leads.set(leads);
        self.metrics.observe(&queue_depth, now.instant);
    }

    pub fn tell(&self, news: Report) {
        self.metrics.count(&news);
        Log {
            subjects: &self.subjects,
            rules: self.rules.borrow().as_ref(),
            repeats: &self.repeats,
            metrics: &self.metrics,
        }
        .write(&news);
        match news {
            Report::Pod(PodReport::StrandedPodEnded(pod)) => self.events.once(pod, TenantEvent::Stranded),
            Report::Pod(PodReport::ConditionsRefused { key, refusals, .. }) => {
                let kinds = refusals.into_iter().map(|refusal| refusal.kind).collect();
                self.events.once(key, TenantEvent::ConditionsRefused(kinds));
            }
            Report::Warming(rules, _) => {
                self.rules.replace(rules);
                self.warming.notify_one();
            }
            Report::Refreshed(refresh) => {
                self.events.lasting(refresh.tenant_events, refresh.report.interval);
                // What a standby found must not be published once it leads.
                let is_ours = !matches!(refresh.mode, Mode::Starting | Mode::Standby);
                self.reports.send_replace(is_ours.then_some(refresh.report));
            }
            _ => {}
        }
    }

    /// Runs for ever.
    pub async fn run(&self, namespace: &str, status_resource: Option<&str>) {
        let publish = async {
            let Some(name) = status_resource else { return };
            let Subjects { api, identity, .. } = self.subjects;
            if identity.is_fallback() {
                self.warming.notified().await;
            }
            let publisher =
                Publisher { host: &api[Side::Host], namespace, name, identity, repeats: &self.repeats };
            publisher.run(&self.demands, self.reports.subscribe(), || self.leads.get()).await;
        };
        tokio::join!(self.events.run(&self.subjects.api[Side::Virtual]), publish);
    }
}
