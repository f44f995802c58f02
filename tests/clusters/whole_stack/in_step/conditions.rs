//! Conditions that a tenant writes on a virtual pod.

use std::pin::pin;

use futures::StreamExt;

use super::{Stopped, a_daemon_writes};
use crate::{
    scene::*,
    whole_stack::{
        faults::{delete_gracefully, is_gone, signal_daemons},
        outages::gated_pair,
        scenario::pod,
        stack::Stack,
    },
};

/// An in-place updater takes a pod out of service in this way. A wrong `Ready` would last only until the
/// kubelet has seen the gate, so a watch checks each version of the pod.
pub async fn ready_stays_false(stack: &Stack) {
    let Pair { v, h } = gated_pair(stack).await;
    let path = format!("{}?fieldSelector=metadata.name={}&", stack.virtual_pods(), v.name);
    v.set("tenant", GATE, "True").await;
    v.shows("Ready", "True").await;
    for round in 1..=10 {
        let both = json!({"conditions": [condition(GATE, "False"), condition("Ready", "False")]});
        let written = v.patch("tenant", both).await;
        let versions = stack.virt.watch(&path, text(&written["metadata"]["resourceVersion"])).await.unwrap();
        h.shows("Ready", "False").await;
        sleep(SECOND / 2).await;
        v.set("tenant", GATE, "True").await;

        let versions = versions.map(|line| serde_json::from_str::<Value>(&line).unwrap()["object"].take());
        let mut ready =
            pin!(versions.filter(|pod| std::future::ready(status_of(pod, "Ready") == Some("True"))));
        let first = tokio::time::timeout(60 * SECOND, ready.next()).await;
        let first = first.expect("the pod becomes Ready again").expect("the watch lasts");
        assert_eq!(status_of(&first, GATE), Some("True"), "the gate of a Ready pod, in round {round}");
    }
}

/// The same updater puts that pod back into service.
pub async fn ready_stays_true(stack: &Stack) {
    let Pair { v, h } = stack.running("gated", 1).await.remove(0);
    let path = format!("{}?fieldSelector=metadata.name={}&timeoutSeconds=2&", stack.virtual_pods(), v.name);
    for round in 1..=8 {
        v.set("tenant", GATE, "False").await;
        v.until("the kubelet's verdict", |pod| pod["status"].to_string().contains("ReadinessGatesNotReady"))
            .await;
        let both = json!({"conditions": [condition(GATE, "True"), condition("Ready", "True")]});
        let written = v.patch("tenant", both).await;
        h.shows("Ready", "True").await;
        let versions = stack.virt.watch(&path, text(&written["metadata"]["resourceVersion"])).await.unwrap();
        for line in versions.collect::<Vec<_>>().await {
            let event: Value = serde_json::from_str(&line).unwrap();
            assert_eq!(status_of(&event["object"], "Ready"), Some("True"), "round {round}");
        }
    }
}

/// In UTC this time is in the year 10000. The API server stores it, and Go refuses to decode it.
pub async fn an_undecodable_pod_is_deleted(stack: &Stack) {
    a_daemon_writes(stack).await;
    stack.virtual_only(&pod("dated")).await;
    let Pair { v, h } = stack.running("dated", 1).await.remove(0);
    let _stopped = Stopped(signal_daemons(stack, Signal::STOP).await);

    let dated = json!({"type": GATE, "status": "True", "lastTransitionTime": "9999-12-31T23:59:59-01:00"});
    v.patch("tenant", json!({"conditions": [dated]})).await;
    sleep(SECOND).await;
    let deleted = delete_gracefully(&v).await.unwrap();
    let stored = &find(&deleted, GATE).expect("the condition is still there")["lastTransitionTime"];
    assert_eq!(stored, "10000-01-01T00:59:59Z");
    // The kubelet restarts a stopped daemon after three failed probes, 10 s apart.
    within(15 * SECOND, "the host pod to stop", async || is_gone(&h).await.then_some(())).await;
}
