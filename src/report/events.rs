//! Events on virtual pods: the only thing we say that a tenant can read. They name nothing of the host.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use serde_json::json;
use tokio::{sync::watch, time::Instant};
use tracing::warn;

use crate::{
    cluster::{
        ApiError, Call, Cluster, Verb,
        pace::{Limiter, Rate},
    },
    plan::{MAX_CONDITIONS, MAX_TEXT_BYTES, stranded},
    pod::{FIELD_MANAGER, PodId, Side},
    text::printable,
};

const RATE: Rate = Rate::new(1, 25);
const REFRESHES_BETWEEN_REPEATS: u32 = 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Notice {
    SyncFailing(Side),
    ConditionsReserved(Vec<String>),
    ConditionsLimited,
    HostPodMissing,
    Stranded,
}

impl Notice {
    fn reason(&self) -> &'static str {
        match self {
            Self::SyncFailing(_) => "StatusSyncFailing",
            Self::ConditionsReserved(_) => "ConditionRefused",
            Self::ConditionsLimited => "ConditionsLimited",
            Self::HostPodMissing => "HostPodMissing",
            Self::Stranded => stranded::REASON,
        }
    }

    fn message(&self) -> String {
        match self {
            Self::SyncFailing(Side::Virtual) => {
                "This pod's status cannot be updated and may be out of date. The sync keeps trying."
                    .to_owned()
            }
            Self::SyncFailing(Side::Host) => {
                "This pod's conditions cannot be delivered to its node. The sync keeps trying.".to_owned()
            }
            Self::ConditionsReserved(kinds) => {
                format!(
                    "The platform reserves these condition types, so they have no effect: {}",
                    printable(&kinds.join(", "))
                )
            }
            Self::ConditionsLimited => format!(
                "Only {MAX_CONDITIONS} custom conditions reach the node, readiness gates first, \
                 each with at most {MAX_TEXT_BYTES} bytes of reason and of message."
            ),
            Self::HostPodMissing => "Nothing runs this pod, so its status cannot change.".to_owned(),
            Self::Stranded => format!("{} It counts as failed.", stranded::MESSAGE),
        }
    }
}

/// All that is worth saying after one refresh.
#[derive(Default)]
pub struct Notices {
    pub list: Vec<(Arc<PodId>, Notice)>,
    pub refresh_interval: Duration,
}

/// Runs for ever. Each pod has at most one Event for each reason, whose count rises.
pub async fn record(cluster: &Cluster, mut notices: watch::Receiver<Arc<Notices>>) {
    let limiter = Limiter::new(RATE);
    let mut quiet_until = HashMap::<(Arc<PodId>, &str), Instant>::new();
    let mut warned = false;
    while notices.changed().await.is_ok() {
        let latest = notices.borrow_and_update().clone();
        quiet_until.retain(|_, until| *until > Instant::now());
        for (pod, notice) in &latest.list {
            let key = (pod.clone(), notice.reason());
            if quiet_until.contains_key(&key) {
                continue;
            }
            limiter.turn().await;
            quiet_until.insert(key, Instant::now() + latest.refresh_interval * REFRESHES_BETWEEN_REPEATS);
            match send(cluster, pod, notice).await {
                Ok(()) => warned = false,
                Err(error) if !std::mem::replace(&mut warned, true) => {
                    warn!(error = error.to_string(), "cannot record Events for tenants; sync goes on");
                }
                Err(_) => {}
            }
            if notices.has_changed().unwrap_or(true) {
                break;
            }
        }
    }
}

pub async fn send(cluster: &Cluster, pod: &PodId, notice: &Notice) -> Result<(), ApiError> {
    // The name is the same after a restart or a failover, so the count carries on.
    let mut hasher = DefaultHasher::new();
    (&pod.uid, notice.reason()).hash(&mut hasher);
    let stem = pod.name[..pod.name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    let name = format!("{stem}.{:016x}", hasher.finish());
    let events = format!("/api/v1/namespaces/{}/events", pod.namespace);
    let now = Some(Time(Timestamp::now()));
    let event = Event {
        metadata: ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() },
        involved_object: ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            namespace: Some(pod.namespace.clone()),
            name: Some(pod.name.clone()),
            uid: Some(pod.uid.clone()),
            ..ObjectReference::default()
        },
        type_: Some("Warning".to_owned()),
        reason: Some(notice.reason().to_owned()),
        message: Some(notice.message()),
        source: Some(EventSource { component: Some(FIELD_MANAGER.to_owned()), host: None }),
        reporting_component: Some(FIELD_MANAGER.to_owned()),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    };
    match cluster.send(&Call::write(Verb::Create, "events", &events, &event)).await {
        Err(error) if error.code() == Some(409) => {}
        result => return result.map(drop),
    }

    let path = format!("{events}/{name}");
    let earlier: Event = cluster.fetch(&Call::get("events", path.clone())).await?;
    let patch = json!([
        {"op": "add", "path": "/count", "value": earlier.count.unwrap_or(1).saturating_add(1)},
        {"op": "add", "path": "/lastTimestamp", "value": event.last_timestamp},
        {"op": "add", "path": "/message", "value": event.message},
    ]);
    cluster.send(&Call::write(Verb::JsonPatch, "events", &path, &patch)).await.map(drop)
}
