//! Passes each report on to the log, the metrics, the Events and the PodStatusSync.

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

use tokio::sync::watch;

use super::{Metrics, Report, events::Recorder, pod_log::PodLog, publisher::Publisher};
use crate::{
    client::Cluster,
    leadership::Identity,
    sync::{
        Now, Scope,
        engine::PodReport,
        health::{Mode, ReconcileRequest, RefreshResult, TenantEvent},
        plan::Rules,
        pod::{PerSide, Side},
    },
};

/// What the reports speak of.
pub struct Subjects<'a> {
    pub api: &'a PerSide<Arc<Cluster>>,
    pub vcluster: &'a str,
    pub namespace: &'a str,
    pub host_scopes: &'a [Scope],
    pub identity: &'a Identity,
    pub rules: &'a Rules,
    pub control_plane_selector: String,
}

pub struct Reporter<'a> {
    pub(super) subjects: Subjects<'a>,
    pub(super) metrics: Arc<Metrics>,
    pub(super) rules_in_force: RefCell<Rules>,
    /// Since this replica last stood by.
    pub(super) has_logged_rules: Cell<bool>,
    pub(super) pod_log: PodLog,
    events: Recorder,
    results: watch::Sender<Option<RefreshResult>>,
    requests: watch::Sender<ReconcileRequest>,
    pub(super) leads: Cell<bool>,
}

impl<'a> Reporter<'a> {
    pub fn new(subjects: Subjects<'a>, metrics: Arc<Metrics>) -> Self {
        metrics.attach(&subjects);
        Self {
            rules_in_force: subjects.rules.clone().into(),
            subjects,
            metrics,
            has_logged_rules: Cell::new(false),
            pod_log: PodLog::default(),
            events: Recorder::default(),
            results: watch::Sender::default(),
            requests: watch::Sender::default(),
            leads: Cell::new(false),
        }
    }

    pub fn reconcile_requests(&self) -> watch::Receiver<ReconcileRequest> {
        self.requests.subscribe()
    }

    /// After each turn of the controller.
    pub fn observe(&self, leads: bool, queue_depth: PerSide<usize>, now: Now) {
        self.leads.set(leads);
        self.metrics.observe(&queue_depth, now.instant);
    }

    pub fn report(&self, report: Report) {
        self.metrics.count(&report);
        self.log(&report);
        match report {
            Report::Pod(PodReport::StrandedPodEnded(pod)) => self.events.once(pod, TenantEvent::Stranded),
            Report::Pod(PodReport::ConditionsRefused { key, refusals, .. }) => {
                let types = refusals.into_iter().map(|refusal| refusal.type_).collect();
                self.events.once(key, TenantEvent::ConditionsRefused(types));
            }
            Report::Refreshed(refresh) => {
                self.events.lasting(refresh.tenant_events, refresh.result.interval);
                // What a replica found as a standby must not be published once it leads.
                let is_outdated = matches!(refresh.mode, Mode::Starting | Mode::Standby);
                self.results.send_replace(if is_outdated { None } else { Some(refresh.result) });
            }
            _ => {}
        }
    }

    /// Runs for ever.
    pub async fn run(&self, status_resource: Option<&str>) {
        let Subjects { api, namespace, identity, .. } = self.subjects;
        let publish = async {
            let Some(name) = status_resource else { return };
            let publisher = Publisher {
                host: &api[Side::Host],
                namespace,
                name,
                identity,
                repeats: &self.pod_log.repeats,
            };
            publisher.run(&self.requests, self.results.subscribe(), || self.leads.get()).await;
        };
        tokio::join!(self.events.run(&api[Side::Virtual]), publish);
    }
}
