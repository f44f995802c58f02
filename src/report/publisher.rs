//! Keeps one PodStatusSync's status current, and passes on what its spec and annotation ask for.
//!
//! ```text
//! object ─▶ Reconciling ─▶ Demand ─▶ refresher ─▶ Report with the same Stamp ─▶ Ready
//! ```

use std::{ops::ControlFlow, time::Duration};

use k8s_openapi::jiff::Timestamp;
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
    api::{Verb, retry},
    cluster::{Call, Cluster, watch::Collection},
    duration,
    health::{Demand, Reason, Report, Stamp, Verdict},
    pod::RawObject,
    watch::Event,
};

#[derive(Clone, Debug)]
struct Object {
    stamp: Stamp,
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
            stamp: Stamp {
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

    fn demand(&self) -> Demand {
        let interval = self.interval.clone().and_then(Result::ok);
        Demand { stamp: self.stamp.clone(), relist: self.has_new_request(), interval }
    }

    /// The status to write, if it differs. There is no report before the first sync.
    fn next_status(&self, report: Option<&Report>, now: Timestamp) -> Option<SyncStatus> {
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
}

pub struct Publisher<'a> {
    pub host: &'a Cluster,
    pub namespace: &'a str,
    pub name: &'a str,
    pub repeats: &'a Repeats,
}

impl Publisher<'_> {
    /// Runs for ever.
    pub async fn run(
        &self,
        demands: &watch::Sender<Demand>,
        mut reports: watch::Receiver<Option<Report>>,
        may_write: impl Fn() -> bool,
    ) {
        let (seen, mut objects) = watch::channel(None::<Object>);
        let publish = async {
            let mut failures = 0;
            loop {
                let object = objects.borrow_and_update().clone();
                let report = reports.borrow_and_update().clone();
                let written = match &object {
                    Some(object) if may_write() => self.write(object, report.as_ref()).await,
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
        let selector = Some(("fieldSelector", format!("metadata.name={}", self.name)));
        let collection = Collection { resource: "podstatussyncs", path: self.path(), selector };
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
                Event::Interrupted(None) | Event::Connected(_) | Event::Undecodable => {}
            }
            ControlFlow::Continue(())
        };
        self.host.follow(&collection, sink).await
    }

    /// Returns `false` if the write should be tried again.
    async fn write(&self, object: &Object, report: Option<&Report>) -> bool {
        let Some(status) = object.next_status(report, Timestamp::now()) else { return true };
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
            _ => true,
        }
    }
}
