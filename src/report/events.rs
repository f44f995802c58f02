//! Events on virtual pods: our only output that a tenant can read. They name nothing that the rules keep private.

use std::{
    cell::RefCell,
    collections::{HashMap, HashSet, VecDeque},
    time::{Duration, Instant},
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, Time},
    jiff::Timestamp,
};
use serde_json::json;
use tokio::{sync::Notify, time::sleep_until};

use crate::{
    client::{Cluster, Collection},
    sync::{
        ApiError, PodId, Side, Verb,
        engine::cache::Key,
        health::TenantEvent,
        log,
        plan::{MAX_CONDITIONS, MAX_TEXT_BYTES, stranded},
        pod::FIELD_MANAGER,
        printable,
        rate_limit::{Limiter, Rate},
    },
};

const RATE: Rate = Rate::new(1, 25);
const REFRESHES_BETWEEN_REPEATS: u32 = 10;
/// About as many Events as [`RATE`] allows in the hour for which a server keeps an Event.
const MAX_BACKLOG: usize = 3600;

impl TenantEvent {
    fn reason(&self) -> &'static str {
        match self {
            Self::SyncFailing(_) => "StatusSyncFailing",
            Self::ConditionsRefused(_) => "ConditionRefused",
            Self::ConditionsLimited => "ConditionsLimited",
            Self::HostPodMissing => "HostPodMissing",
            Self::Stranded => stranded::REASON,
            Self::WaitingForHost(_) => "WaitingForHost",
        }
    }

    fn message(&self) -> String {
        match self {
            Self::SyncFailing(Side::Virtual) => {
                "This pod's status cannot be updated and may be out of date. The sync keeps trying.".into()
            }
            Self::SyncFailing(Side::Host) => {
                "This pod's conditions cannot be delivered to its node. The sync keeps trying.".into()
            }
            Self::ConditionsRefused(types) => format!(
                "The platform reserves these condition types, so they have no effect: {}",
                printable(&types.join(", "))
            ),
            Self::ConditionsLimited => format!(
                "Only {MAX_CONDITIONS} custom conditions reach the node, readiness gates first, \
                 each with at most {MAX_TEXT_BYTES} bytes of reason and of message."
            ),
            Self::HostPodMissing => "Nothing runs this pod, so its status cannot change.".to_owned(),
            Self::Stranded => format!("{} It counts as failed.", stranded::MESSAGE),
            Self::WaitingForHost(shown) => {
                let gates = if shown.is_empty() { String::new() } else { format!(": {}", shown.join(", ")) };
                format!(
                    "This pod's containers are ready, and so are any gates that you set. It waits for a check by the \
                     platform that runs this cluster{gates}. If that lasts, ask your platform team."
                )
            }
        }
    }
}

#[derive(Default)]
struct EventQueue {
    once: VecDeque<(Key, TenantEvent)>,
    /// The last refresh's Events that are not sent yet.
    lasting: VecDeque<(Key, TenantEvent)>,
    /// When each pod last had an Event for each reason.
    sent: HashMap<(Key, &'static str), Instant>,
}

fn subject((pod, event): &(Key, TenantEvent)) -> (Key, &'static str) {
    (pod.clone(), event.reason())
}

impl EventQueue {
    fn next(&mut self, now: Instant) -> Option<(Key, TenantEvent)> {
        let next = self.once.pop_front().or_else(|| self.lasting.pop_front())?;
        self.lasting.retain(|due| due.0 != next.0 || due.1.reason() != next.1.reason());
        self.sent.insert(subject(&next), now);
        Some(next)
    }

    /// A pod that has had no Event comes first, and then the one whose Event is oldest. So each gets its turn.
    fn refill(&mut self, mut events: Vec<(Key, TenantEvent)>, repeat_after: Duration, now: Instant) {
        let troubled: HashSet<_> = events.iter().map(subject).collect();
        self.sent.retain(|subject, sent| now < *sent + repeat_after || troubled.contains(subject));
        events.retain(|event| self.sent.get(&subject(event)).is_none_or(|sent| now >= *sent + repeat_after));
        events.sort_by_cached_key(|event| self.sent.get(&subject(event)).copied());
        self.lasting = events.into();
    }
}

/// Each pod has at most one Event for each reason, whose count rises.
#[derive(Default)]
pub struct Recorder {
    queue: RefCell<EventQueue>,
    added: Notify,
}

impl Recorder {
    pub fn once(&self, pod: Key, tenant_event: TenantEvent) {
        let once = &mut self.queue.borrow_mut().once;
        if once.len() < MAX_BACKLOG {
            once.push_back((pod, tenant_event));
        }
        self.added.notify_one();
    }

    /// Replaces the queue of lasting Events with those of a new refresh.
    pub fn lasting(&self, tenant_events: Vec<(Key, TenantEvent)>, refresh_interval: Duration) {
        let repeat_after = refresh_interval * REFRESHES_BETWEEN_REPEATS;
        self.queue.borrow_mut().refill(tenant_events, repeat_after, Instant::now());
        self.added.notify_one();
    }

    /// Runs for ever.
    pub async fn run(&self, cluster: &Cluster) {
        let mut limiter = Limiter::new(RATE);
        loop {
            sleep_until(limiter.ready_at(Instant::now()).into()).await;
            let next = self.queue.borrow_mut().next(Instant::now());
            let Some((pod, tenant_event)) = next else {
                self.added.notified().await;
                continue;
            };
            limiter.take(Instant::now());
            if let Err(error) = send(cluster, &pod, &tenant_event).await {
                log::failed(&error, "cannot record Events for tenants; sync goes on");
            }
        }
    }
}

/// The Event's name is the same after a restart, a failover or an upgrade, so that its count carries on.
fn name(pod: &PodId, tenant_event: &TenantEvent) -> String {
    let stem = pod.name[..pod.name.floor_char_boundary(180)].trim_end_matches(['.', '-']);
    format!("{stem}.{}.{}", pod.uid, tenant_event.reason().to_ascii_lowercase())
}

async fn send(cluster: &Cluster, pod: &PodId, tenant_event: &TenantEvent) -> Result<(), ApiError> {
    let name = name(pod, tenant_event);
    let events = Collection::inside::<Event>(&pod.namespace);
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
        reason: Some(tenant_event.reason().to_owned()),
        message: Some(tenant_event.message()),
        source: Some(EventSource { component: Some(FIELD_MANAGER.to_owned()), host: None }),
        reporting_component: Some(FIELD_MANAGER.to_owned()),
        count: Some(1),
        first_timestamp: now.clone(),
        last_timestamp: now,
        ..Event::default()
    };
    match cluster.send(&events.create(&event)).await {
        Err(error) if error.code() == Some(409) => {}
        result => return result.map(drop),
    }

    let earlier: Event = cluster.fetch(&events.call(Verb::Get, &name)).await?;
    let patch = json!([
        {"op": "add", "path": "/count", "value": earlier.count.unwrap_or(1).saturating_add(1)},
        {"op": "add", "path": "/lastTimestamp", "value": event.last_timestamp},
        {"op": "add", "path": "/message", "value": event.message},
    ]);
    cluster.send(&events.call(Verb::JsonPatch, &name).with(&patch)).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_of_2000_troubled_pods_has_an_event_before_any_has_a_second() {
        let pod = |number: u32| Key::new(PodId { name: format!("{number:04}"), ..PodId::default() });
        let troubled: Vec<_> = (0..2000).map(|number| (pod(number), TenantEvent::HostPodMissing)).collect();
        let (mut queue, start, mut sent) = (EventQueue::default(), Instant::now(), Vec::new());
        for second in 0..4000 {
            let now = start + Duration::from_secs(second);
            if second % 60 == 0 {
                queue.refill(troubled.clone(), Duration::from_secs(600), now);
            }
            sent.extend(queue.next(now));
        }
        assert!(sent == [troubled.clone(), troubled].concat());
    }

    #[test]
    fn a_name_is_made_of_the_pod_and_the_reason_alone() {
        let uid = "0b9a3d52-7c1e-4f6a-9d20-5e8f1a2b3c4d";
        let pod = |name: String| PodId { namespace: "ns".into(), name, uid: uid.into() };
        assert_eq!(
            name(&pod("web".into()), &TenantEvent::HostPodMissing),
            format!("web.{uid}.hostpodmissing")
        );
        let longest = name(&pod("a-".repeat(126) + "a"), &TenantEvent::ConditionsLimited);
        assert!(longest.len() <= 253 && !longest.contains("-."), "{longest}");
    }
}
