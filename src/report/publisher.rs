//! Keeps one PodStatusSync's status current, and passes on what its spec and annotation ask for.
//!
//! ```text
//! object ─▶ Reconciling ─▶ ReconcileRequest ─▶ refresher ─▶ RefreshResult with the same RequestId ─▶ Ready
//! ```

use std::{ops::ControlFlow, time::Duration};

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::watch, time::sleep};
use tracing::{info, warn};

use super::{
    conditions::Conditions,
    resource::{PodStatusSync, SyncSpec, SyncStatus},
};
use crate::{
    client::{Cluster, Collection},
    leadership::Identity,
    sync::{
        Verb,
        health::{Reason, ReconcileRequest, RefreshResult, RequestId, Verdict},
        log, parse,
        pod::RawObject,
        retry,
        watch::{Event, Mirror},
    },
};

const REQUESTED_AT: &str = "pod-status-syncer.dev/requestedAt";
/// The least time between two heartbeats, however short the refresh interval is.
const HEARTBEAT_SECONDS: i64 = 30;

#[derive(Clone, Debug, Default)]
struct SyncObject {
    id: RequestId,
    resource_version: String,
    interval: Option<Result<Duration, &'static str>>,
    status: SyncStatus,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Stored {
    metadata: ObjectMeta,
    spec: SyncSpec,
    /// Decoded apart from the rest, so that a status which someone has mangled is simply written anew.
    status: serde_json::Value,
}

impl SyncObject {
    fn read(raw: &RawObject) -> Self {
        let Stored { metadata, spec, status } = serde_json::from_slice(raw.json).unwrap_or_default();
        Self {
            id: RequestId {
                uid: raw.id.uid.clone(),
                generation: metadata.generation.unwrap_or(0),
                request: metadata.annotations.unwrap_or_default().remove(REQUESTED_AT),
            },
            resource_version: raw.resource_version.clone(),
            interval: spec.interval.as_deref().map(parse::duration),
            status: serde_json::from_value(status).unwrap_or_default(),
        }
    }

    fn has_new_request(&self) -> bool {
        self.id.request.is_some() && self.id.request != self.status.last_handled_reconcile_at
    }

    fn reconcile_request(&self) -> ReconcileRequest {
        let interval = self.interval.and_then(Result::ok);
        ReconcileRequest { id: self.id.clone(), relist: self.has_new_request(), interval }
    }

    /// The status to write, if it differs. There is no result before the first sync.
    fn next_status(
        &self,
        result: Option<&RefreshResult>,
        writer: &Identity,
        now: Timestamp,
    ) -> Option<SyncStatus> {
        let mut status = self.status.clone();
        let generation = self.id.generation;
        let observed = status.observed_generation.unwrap_or(0).max(0);
        let mut conditions = Conditions { list: &mut status.conditions, generation, now };
        match result {
            Some(result) if result.id == self.id => {
                let invalid = self.interval.and_then(Result::err);
                let invalid =
                    invalid.map(|hint| Verdict::new(Reason::InvalidSpec, format!("spec.interval: {hint}")));
                conditions.conclude(invalid.as_ref().unwrap_or(&result.verdict));
                status.observed_generation = Some(generation);
                status.summary = Some(result.summary.clone());
                status.last_handled_reconcile_at =
                    self.id.request.clone().or(status.last_handled_reconcile_at);
                status.state = Some(<&str>::from(result.state).to_owned());
                status.writer = Some(writer.to_string());
                self.set_heartbeat(&mut status, result);
            }
            _ => {
                if observed != generation && (observed > 0 || result.is_some()) {
                    let message = format!("moving from generation {observed} to generation {generation}");
                    conditions.reconciling("NewGeneration", &message);
                } else if self.has_new_request() {
                    conditions.reconciling("Requested", "relisting and syncing all pods");
                }
            }
        }
        (status != self.status).then_some(status)
    }

    /// The heartbeat goes along with any other change, or else when it is due. It has the result's time, so that one
    /// result causes one write at most.
    fn set_heartbeat(&self, status: &mut SyncStatus, result: &RefreshResult) {
        let second = result.time.as_second();
        let interval = i64::try_from(result.interval.as_secs()).unwrap_or_default().max(HEARTBEAT_SECONDS);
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
}

impl Publisher<'_> {
    /// Runs for ever.
    pub async fn run(
        &self,
        requests: &watch::Sender<ReconcileRequest>,
        mut results: watch::Receiver<Option<RefreshResult>>,
        may_write: impl Fn() -> bool,
    ) {
        let (seen, mut objects) = watch::channel(None::<SyncObject>);
        let publish = async {
            let mut failures = 0;
            loop {
                let object = objects.borrow_and_update().clone();
                let result = results.borrow_and_update().clone();
                let written = match &object {
                    Some(object) if may_write() => self.write(object, result.as_ref()).await,
                    _ => true,
                };
                failures = if written { 0 } else { failures + 1 };
                let request = object.as_ref().map(SyncObject::reconcile_request).unwrap_or_default();
                if request.id != requests.borrow().id {
                    requests.send_replace(request);
                }
                tokio::select! {
                    _ = objects.changed() => {}
                    _ = results.changed() => {}
                    () = sleep(retry::POD.delay(failures, &mut fastrand::Rng::new())), if !written => {}
                }
            }
        };
        tokio::join!(self.follow(&seen), publish);
    }

    fn collection(&self) -> Collection {
        Collection::inside::<PodStatusSync>(self.namespace)
    }

    async fn follow(&self, seen: &watch::Sender<Option<SyncObject>>) {
        let collection = self.collection().named(self.name);
        let name = format!("{}/{}", self.namespace, self.name);
        let mut objects = Mirror::default();
        let mut was_present = None;
        let mut update = |object: Option<SyncObject>| {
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
            objects.apply(&event, SyncObject::read);
            match event {
                Event::ListDone | Event::Changed(_) | Event::Deleted(_) => {
                    update(objects.items.values().next().cloned())
                }
                Event::Interrupted(Some(error)) if error.is_not_found() => update(None),
                Event::Interrupted(Some(error)) => log::failed(error, "cannot watch; retrying"),
                _ => {}
            }
            ControlFlow::Continue(())
        };
        collection.follow(self.host, sink).await
    }

    /// Returns `false` if the write should be tried again.
    async fn write(&self, object: &SyncObject, result: Option<&RefreshResult>) -> bool {
        let Some(status) = object.next_status(result, self.identity, Timestamp::now()) else { return true };
        let patch = json!([
            {"op": "add", "path": "/metadata/resourceVersion", "value": object.resource_version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        let call = self.collection().call(Verb::JsonPatch, self.name).status().with(&patch);
        match self.host.send(&call).await {
            // After a conflict, the watch brings the newer object.
            Err(error) if !error.is_stale() => {
                log::failed(&error, "cannot update the PodStatusSync; sync goes on");
                false
            }
            _ => true,
        }
    }
}
