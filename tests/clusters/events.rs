//! What tenants are told.

use crate::scene::*;

pub const EVENT_RIGHTS: (&str, &str, &str) = ("", "events", "create get patch");

pub async fn events_on(pod: &PodRef) -> Vec<Value> {
    pod.api
        .items(&format!(
            "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid={}",
            pod.namespace, pod.uid
        ))
        .await
}

pub async fn event_on(pod: &PodRef, reason: &str) -> Value {
    within(60 * SECOND, reason, async || {
        events_on(pod).await.into_iter().find(|event| event["reason"] == reason)
    })
    .await
}

#[tokio::test]
async fn lasting_trouble_becomes_one_counted_event_that_names_nothing_of_the_host() {
    let scene = Scene::new().await;
    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[EVENT_RIGHTS]].concat()).await;
    let daemon = scene.daemon(&["--refresh-interval=200ms", "--reserved-condition=reserved/*"]).await;
    let [failing, refused, limited, sound] = scene.pairs(4).await.try_into().ok().unwrap();
    refuse_writes_to(&failing.h).await;
    failing.v.set("tenant", GATE, "True").await;
    refused.v.set("tenant", "reserved/a", "True").await;
    limited
        .v
        .patch(
            "tenant",
            json!({"conditions": [{"type": GATE, "status": "True", "message": "x".repeat(5000)}]}),
        )
        .await;

    for (pair, reason) in
        [(&failing, "StatusSyncFailing"), (&refused, "ConditionRefused"), (&limited, "ConditionsLimited")]
    {
        let event = event_on(&pair.v, reason).await.to_string();
        for host_detail in [&pair.h.name, &scene.host_namespace, &scene.host_proxy.url, "host policy 17"] {
            assert!(!event.contains(host_detail), "{event}");
        }
    }
    eventually("a repeat", async || event_on(&refused.v, "ConditionRefused").await["count"] != 1).await;
    let events = events_on(&refused.v).await;
    assert!(events.len() == 1 && text(&events[0]["message"]).contains("reserved/a"), "{events:?}");
    assert!(events[0]["count"].as_u64().unwrap() as usize <= 1 + daemon.logged("summary").len() / 5);
    assert_eq!(events_on(&sound.v).await.len(), 0);
}

#[tokio::test]
async fn events_keep_to_their_rate_and_missing_rights_cost_one_warning() {
    let scene = Scene::new().await;
    let pairs = scene.pairs(40).await;
    for pair in &pairs {
        pair.v.set("tenant", "reserved/a", "True").await;
    }
    let started = std::time::Instant::now();
    let daemon = scene.daemon(&["--refresh-interval=200ms", "--reserved-condition=reserved/*"]).await;
    let sent = || scene.virt_proxy.seen(|request| request.path.contains("/events")).len();
    eventually("more than a burst", async || sent() > 26).await;
    round_trip(&pairs[0], "True").await;
    assert!(sent() as u64 <= 26 + started.elapsed().as_secs());
    let warnings = daemon.warnings();
    assert!(
        warnings.len() == 1 && text(&warnings[0]["error"]).contains("forbids create events"),
        "{warnings:?}"
    );
}
