//! What tenants are told.

use crate::scene::*;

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

#[tokio::test]
async fn a_pod_that_the_host_holds_gets_an_event_that_names_only_a_shared_gate() {
    let scene = Scene::new().await;
    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[EVENT_RIGHTS]].concat()).await;
    let daemon = scene.daemon(&["--refresh-interval=1s", "--host-condition=shared"]).await;
    let behind = async |name: &str, gate: &str, is_own_gate_met: bool| {
        let gates = json!([{"conditionType": GATE}, {"conditionType": gate}]);
        let pair = scene.custom_pair(&virtual_pod(name), |h| h["spec"]["readinessGates"] = gates).await;
        if is_own_gate_met {
            pair.v.set("tenant", GATE, "True").await;
        }
        pair.h
            .patch(
                "lb",
                json!({"conditions": [{"type": gate, "status": "False", "message": "2 targets left"}]}),
            )
            .await;
        let mut status = running("False");
        for condition in status["conditions"].as_array_mut().unwrap() {
            condition["lastTransitionTime"] = "2020-01-01T00:00:00Z".into();
        }
        pair.h.patch("kubelet", status).await;
        pair
    };
    let (own, young) = (behind("own", "secret", false).await, scene.pair("young").await);
    let (shared, secret) = (behind("shared", "shared", true).await, behind("secret", "secret", true).await);
    for pair in [&shared, &secret] {
        let long_ago = json!({"type": GATE, "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"});
        pair.v.patch("tenant", json!({"conditions": [long_ago]})).await;
    }
    assert!(
        text(&event_on(&shared.v, "WaitingForHost").await["message"]).contains(": shared (2 targets left).")
    );
    let message = event_on(&secret.v, "WaitingForHost").await["message"].to_string();
    assert!(
        message.contains("ask your platform team")
            && !message.contains("secret")
            && !message.contains("targets")
    );
    daemon
        .summary(|summary| {
            summary["held_by_host_gate"] == 2 && summary["held_by_tenant_gate"].as_u64() >= Some(1)
        })
        .await;
    assert_eq!([events_on(&own.v).await, events_on(&young.v).await].concat(), [] as [Value; 0]);

    for status in ["True", "False"] {
        own.h.set("lb", "secret", status).await;
    }
    let line = daemon.logs_once("a readiness gate of the host has closed").await;
    assert_eq!([&line["event"], &line["type"], &line["pod"]], ["host_gate_closed", "secret", &own.v.id()]);
    assert!(
        text(&line["state"]).starts_with("False") && text(&line["state"]).ends_with("written by lb"),
        "{line}"
    );
}
