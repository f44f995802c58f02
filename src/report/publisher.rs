//! Keeps one PodStatusSync's status current, and passes on what its spec and annotation ask for.
//!
//! ```text
//! object ─▶ Reconciling ─▶ ReconcileRequest ─▶ refresher ─▶ RefreshResult with the same RequestId ─▶ Ready
//! ```

use std::{ops::ControlFlow, time::Duration};

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::Resource;
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use super::{
    conditions::Conditions,
    repeats::Repeats,
    resource::{PodStatusSync, SyncSpec, SyncStatus},
};
use crate::{
    client::{Call, Cluster, watch::Collection},
    leadership::Identity,
    sync::{
        Verb, duration,
        health::{Reason, ReconcileRequest, RefreshResult, RequestId, Verdict},
        pod::RawObject,
        retry,
        watch::Event,
    },
};

/// However short the refresh interval is.
const HEARTBEAT_SECONDS: i64 = 30;

#[derive(Clone, Debug)]
struct Object {
    stamp: RequestId,
    resource_version: String,
    interval: Option<Result<Duration, String>>,
    status: SyncStatus,
}

#[derive(Default, Deserialize)]
struct Annotations {
    #[serde(rename = "pod-status-syncer.dev/requestedAt")]
    requested_at: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    generation: i64,
    annotations: Annotations,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: Metadata,
    spec: SyncSpec,
    /// Read apart: a status that someone has mangled is simply written anew.
    status: serde_json::Value,
}

impl Object {
    fn read(raw: &RawObject) -> Self {
        let Stored { metadata, spec, status } = serde_json::from_slice(raw.json).unwrap_or_default();
        Self {
            stamp: RequestId {
                uid: raw.id.uid.clone(),
                generation: metadata.generation,
                request: metadata.annotations.requested_at,
            },
            resource_version: raw.resource_version.clone(),
            interval: spec.interval.as_deref().map(duration::parse),
            status: serde_json::from_value(status).unwrap_or_default(),
        }
    }

    fn has_new_request(&self) -> bool {
        self.stamp.request.is_some() && self.stamp.request != self.status.last_handled_reconcile_at
    }

    fn demand(&self) -> ReconcileRequest {
        let interval = self.interval.clone().and_then(Result::ok);
        ReconcileRequest { stamp: self.stamp.clone(), relist: self.has_new_request(), interval }
    }

    /// The status to write, if it differs. There is no report before the first sync.
    fn next_status(
        &self,
        report: Option<&RefreshResult>,
        writer: &Identity,
        now: Timestamp,
    ) -> Option<SyncStatus> {
        let mut status = self.status.clone();
        let generation = self.stamp.generation;
        let observed = status.observed_generation.unwrap_or(0).max(0);
        let mut conditions = Conditions { list: &mut status.conditions, generation, now };
        match report {
            Some(report) if report.stamp == self.stamp => {
                let invalid = self.interval.clone().and_then(Result::err);
                let invalid =
                    invalid.map(|cure| Verdict::new(Reason::InvalidSpec, format!("spec.interval: {cure}")));
                conditions.conclude(invalid.as_ref().unwrap_or(&report.verdict));
                status.observed_generation = Some(generation);
                status.summary = Some(report.summary.clone());
                status.last_handled_reconcile_at =
                    self.stamp.request.clone().or(status.last_handled_reconcile_at);
                status.state = Some(<&str>::from(report.state).to_owned());
                status.writer = Some(writer.describe());
                self.beat(&mut status, report);
            }
            _ if observed != generation && (observed > 0 || report.is_some()) => {
                let message = format!("moving from generation {observed} to generation {generation}");
                conditions.reconciling("NewGeneration", &message);
            }
            _ if self.has_new_request() => {
                conditions.reconciling("Requested", "relisting and syncing all pods")
            }
            _ => {}
        }
        (status != self.status).then_some(status)
    }

    /// With any other change, or when it is due. It has the report's time, so one report is one write at most.
    fn beat(&self, status: &mut SyncStatus, report: &RefreshResult) {
        let second = report.time.as_second();
        let interval = i64::try_from(report.interval.as_secs()).unwrap_or_default().max(HEARTBEAT_SECONDS);
        let last = self.status.heartbeat_time.as_ref().map(|time| time.0.as_second());
        if *status != self.status || last.is_none_or(|last| (second - last).abs() >= HEARTBEAT_SECONDS) {
            let at = |second| Timestamp::from_second(second).ok().map(Time);
            (status.heartbeat_time, status.stale_time) =
                (at(second), at(second + 2 * interval + HEARTBEAT_SECONDS));
        }
    }
}

pub struct Publisher<'a> {
    pub host: &'a Cluster,
    pub namespace: &'a str,
    pub name: &'a str,
    pub identity: &'a Identity,
    pub repeats: &'a Repeats,
}

impl Publisher<'_> {
    /// Runs for ever.
    pub async fn run(
        &self,
        demands: &watch::Sender<ReconcileRequest>,
        mut reports: watch::Receiver<Option<RefreshResult>>,
        may_write: impl Fn() -> bool,
    ) {
        let (seen, mut objects) = watch::channel(None::<Object>);
        let publish = async {
            let (mut failures, mut last_written) = (0, None);
            loop {
                let object = objects.borrow_and_update().clone();
                let report = reports.borrow_and_update().clone();
                let written = match &object {
                    Some(object) if may_write() => {
                        self.write(object, report.as_ref(), &mut last_written).await
                    }
                    _ => true,
                };
                failures = if written { 0 } else { failures + 1 };
                let demand = object.as_ref().map(Object::demand).unwrap_or_default();
                if demand.stamp != demands.borrow().stamp {
                    demands.send_replace(demand);
                }
                tokio::select! {
                    _ = objects.changed() => {}
                    _ = reports.changed() => {}
                    () = sleep(retry::POD.delay(failures, &mut fastrand::Rng::new())), if !written => {}
                }
            }
        };
        tokio::join!(self.follow(&seen), publish);
    }

    fn path(&self) -> String {
        PodStatusSync::url_path(&(), Some(self.namespace))
    }

    async fn follow(&self, seen: &watch::Sender<Option<Object>>) {
        let collection = Collection::named("podstatussyncs", self.path(), self.name);
        let name = format!("{}/{}", self.namespace, self.name);
        let (mut listed, mut was_present) = (None, None);
        let mut update = |object: Option<Object>| {
            match (was_present.replace(object.is_some()), &object) {
                (None | Some(true), None) => warn!(
                    name,
                    "the PodStatusSync does not exist; sync goes on without it. Install the CRD \
                     (pod-status-syncer crd | kubectl apply -f -) and create the object"
                ),
                (None | Some(false), Some(_)) => info!(name, "reporting to the PodStatusSync"),
                _ => {}
            }
            seen.send_replace(object);
        };
        let sink = |event: Event| {
            match event {
                Event::ListStarted => listed = None,
                Event::Listed(raw) => listed = Some(Object::read(&raw)),
                Event::ListDone => update(listed.take()),
                Event::Changed(raw) => update(Some(Object::read(&raw))),
                Event::Deleted(_) => update(None),
                Event::Interrupted(Some(error)) if error.is_not_found() => update(None),
                Event::Interrupted(Some(error)) => self.repeats.warn(error, "cannot watch; retrying"),
                Event::Interrupted(None) | Event::Connected(_) | Event::Replayed(_) | Event::Undecodable => {}
            }
            ControlFlow::Continue(())
        };
        self.host.follow(&collection, sink).await
    }

    /// Returns `false` if the write should be tried again.
    async fn write(
        &self,
        object: &Object,
        report: Option<&RefreshResult>,
        last_written: &mut Option<SyncStatus>,
    ) -> bool {
        let status = object.next_status(report, self.identity, Timestamp::now());
        // An older CRD drops the fields that it lacks, and they would be written again.
        let is_pruned =
            |status: &SyncStatus| object.status.writer.is_none() && last_written.as_ref() == Some(status);
        let Some(status) = status.filter(|status| !is_pruned(status)) else { return true };
        let patch = json!([
            {"op": "add", "path": "/metadata/resourceVersion", "value": object.resource_version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let path = format!("{}/{}/status", self.path(), self.name);
        match self.host.send(&Call::write(Verb::JsonPatch, "podstatussyncs/status", &path, &patch)).await {
            // After a conflict, the watch brings the newer object.
            Err(error) if !error.is_stale() => {
                self.repeats.warn(&error, "cannot update the PodStatusSync; sync goes on");
                false
            }
            result => {
                *last_written = result.is_ok().then_some(status);
                true
            }
        }
    }
}
