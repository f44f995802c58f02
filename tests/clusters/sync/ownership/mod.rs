//! The rows of docs/reference/rules.md, and the limits.

mod hosts;
mod receipt;
mod upgrade;

use crate::scene::*;

/// A running pair whose pods declare just these gates.
async fn gated(scene: &Scene, name: &str, gates: &[&str]) -> Pair {
    let pair = scene.custom_pair(&with_gates(name, gates), |_| {}).await;
    pair.h.patch("kubelet", running("False")).await;
    pair
}

pub fn with_gates(name: &str, gates: &[&str]) -> Value {
    let mut pod = virtual_pod(name);
    pod["spec"]["readinessGates"] = gates.iter().map(|kind| json!({"conditionType": kind})).collect();
    pod
}

/// The status of a type on the virtual pod and on the host pod, once the daemon has seen all that was written.
async fn at_rest(pair: &Pair, kind: &str) -> [String; 2] {
    for _ in 0..2 {
        let mark = fastrand::u32(..).to_string();
        tokio::join!(pair.v.set("tenant", "mark", &mark), pair.h.set("kubelet", "Initialized", &mark));
        tokio::join!(pair.h.shows("mark", &mark), pair.v.shows("Initialized", &mark));
    }
    [pair.v.status_of(kind).await, pair.h.status_of(kind).await].map(Option::unwrap_or_default)
}

const BUILT_IN: [&str; 9] = [
    "Ready",
    "ContainersReady",
    "Initialized",
    "PodScheduled",
    "PodReadyToStartContainers",
    "PodResizePending",
    "PodResizeInProgress",
    "PodResizePreemptionDisabled",
    "AllContainersRestarting",
];

#[tokio::test]
async fn built_in_conditions_come_up_go_away_and_cannot_be_forged() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("web").await;
    for kind in BUILT_IN {
        h.set("kubelet", kind, "Unknown").await;
        v.shows(kind, "Unknown").await;
        v.set("tenant", kind, "True").await;
        v.shows(kind, "Unknown").await;
        h.unset("kubelet", kind).await;
        v.loses(kind).await;
        v.set("tenant", kind, "True").await;
        v.loses(kind).await;
    }
    assert_eq!(scene.at_rest().await[1], 0);
}

#[tokio::test]
async fn disruption_target_comes_up_and_never_goes_down() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let (own, copied) = (scene.synced("own").await, scene.synced("copied").await);
    own.v.set("evictor", "DisruptionTarget", "True").await;
    round_trip(&own, "True").await;
    assert_eq!(own.v.status_of("DisruptionTarget").await.as_deref(), Some("True"));
    assert_eq!(own.h.status_of("DisruptionTarget").await, None);
    own.h.set("kubelet", "DisruptionTarget", "False").await;
    own.v.shows("DisruptionTarget", "False").await;

    copied.h.set("kubelet", "DisruptionTarget", "True").await;
    copied.v.shows("DisruptionTarget", "True").await;
    copied.h.unset("kubelet", "DisruptionTarget").await;
    copied.v.loses("DisruptionTarget").await;
}

#[tokio::test]
async fn shared_host_conditions_come_up() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&["--host-condition=lb.io/*", "--host-condition=Exact"]).await;
    let Pair { v, h } = scene.synced("web").await;
    for kind in ["lb.io/healthy", "Exact"] {
        h.set("lb", kind, "False").await;
        v.shows(kind, "False").await;
        v.set("tenant", kind, "True").await;
        v.shows(kind, "False").await;
        h.unset("lb", kind).await;
        v.loses(kind).await;
    }
    assert_eq!(scene.at_rest().await[1], 0);
}

#[tokio::test]
async fn a_declared_gate_that_the_host_sets_shows_its_status_alone() {
    let scene = Scene::new().await;
    let flags = ["--host-condition=shared", "--reserved-condition=reserved"];
    let _daemon = scene.daemon(&flags).await;
    let mut pod = virtual_pod("web");
    let kinds = ["shared", "reserved", GATE];
    pod["spec"]["readinessGates"] = kinds.map(|kind| json!({"conditionType": kind})).into();
    let Pair { v, h } = scene.custom_pair(&pod, |_| {}).await;
    let report =
        |kind| json!({"type": kind, "status": "True", "reason": "Registered", "message": "in pool 7"});
    h.patch("lb", json!({"conditions": kinds.map(report)})).await;
    let on_v = v.shows(GATE, "True").await;
    let shown = kinds.map(|kind| find(&on_v, kind).map(|c| [text(&c["reason"]), text(&c["message"])]));
    assert_eq!(shown, [Some(["Registered", "in pool 7"]), None, Some(["", ""])]);
    let explained = scene.run("status", &[&[&*v.id()], &flags[..]].concat()).await;
    assert!(explained.code == 0 && explained.stdout.contains("host-gate"), "{}", explained.stdout);

    h.set("lb", GATE, "False").await;
    v.shows(GATE, "False").await;
    h.unset("lb", GATE).await;
    v.loses(GATE).await;
    h.set("lb", GATE, "False").await;
    v.shows(GATE, "False").await;
    assert_eq!(scene.at_rest().await[1], 0);
}

#[tokio::test]
async fn what_vcluster_leaked_leaves_the_virtual_pod_only() {
    let scene = Scene::new().await;
    let Pair { v, h } = scene.pair("web").await;
    for kind in ["host/leaked", "reserved/leaked"] {
        h.set("auditor", kind, "True").await;
        v.set("vcluster", kind, "True").await;
    }
    v.set("vcluster", "pushed/earlier", "True").await;
    h.set("vcluster", "pushed/earlier", "True").await;

    let daemon = scene.daemon(&["--reserved-condition=reserved/*"]).await;
    for kind in ["host/leaked", "reserved/leaked"] {
        v.loses(kind).await;
        assert_eq!(h.status_of(kind).await.as_deref(), Some("True"));
    }
    assert_eq!(v.status_of("pushed/earlier").await.as_deref(), Some("True"));
    assert_eq!(scene.at_rest().await, [1, 0]);
    assert_eq!(daemon.logged("removed a leaked").len(), 2);
}

#[tokio::test]
async fn a_tenant_can_neither_read_nor_satisfy_the_hosts_own() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&["--reserved-condition=*.host/*"]).await;
    let mut pod = virtual_pod("web");
    pod["spec"]["readinessGates"] = json!([{"conditionType": GATE}, {"conditionType": "a.host/named"}]);
    let inject = |h: &mut Value| {
        h["spec"]["readinessGates"].as_array_mut().unwrap().push(json!({"conditionType": "injected"}))
    };
    let pair = scene.custom_pair(&pod, inject).await;
    for kind in ["a.host/named", "injected"] {
        pair.h.set("lb", kind, "False").await;
        round_trip(&pair, "True").await;
        assert_eq!(pair.v.status_of(kind).await, None);
        pair.v.set("tenant", kind, "True").await;
        round_trip(&pair, "False").await;
        assert_eq!(pair.h.status_of(kind).await.as_deref(), Some("False"));
        assert_eq!(pair.v.status_of(kind).await.as_deref(), Some("True"));
    }
}

#[tokio::test]
async fn tenant_conditions_go_down_whole() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("web").await;
    let full = json!({"type": GATE, "status": "False", "reason": "Warming", "message": "soon",
        "lastProbeTime": "2020-01-01T00:00:00Z", "lastTransitionTime": "2021-01-01T00:00:00Z"});
    let cleared =
        json!({"type": GATE, "status": "True", "reason": null, "message": null, "lastProbeTime": null});
    for (change, status) in [(full, "False"), (cleared, "True")] {
        let on_v = v.patch("tenant", json!({"conditions": [change]})).await;
        assert_eq!(find(&h.shows(GATE, status).await, GATE), find(&on_v, GATE));
    }
    let line = within(SECOND * 9, "the line", async || daemon.logged("pushed").get(1).cloned()).await;
    let fields = ["pod", "host_pod", "type", "old", "new"].map(|field| text(&line[field]).to_owned());
    assert_eq!(fields, [&v.id(), &h.id(), GATE, "False", "True"]);
    assert_eq!(daemon.warnings(), [] as [Value; 0]);
}

#[tokio::test]
async fn what_left_the_virtual_pod_leaves_the_host_pod() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("web").await;
    for kind in ["live", "while-down"] {
        v.set("tenant", kind, "True").await;
        h.shows(kind, "True").await;
    }
    v.unset("tenant", "live").await;
    h.loses("live").await;
    assert_eq!(daemon.logs_once("removed a condition").await["old"], "True");

    daemon.stop().await;
    v.unset("tenant", "while-down").await;
    h.set("vcluster", "by-vcluster", "True").await;
    let _daemon = scene.daemon(&[]).await;
    h.loses("while-down").await;
    h.loses("by-vcluster").await;
}

#[tokio::test]
async fn host_conditions_stay_hidden_whoever_the_tenant_poses_as() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let pair = scene.synced("web").await;
    let before = scene.at_rest().await;
    let secret = pair
        .h
        .patch("auditor", json!({"conditions": [{"type": "audit", "status": "True", "reason": "Hush"}]}))
        .await;
    assert_eq!(scene.at_rest().await, before);
    for manager in ["vcluster", "pod-status-syncer"] {
        pair.v.set(manager, "audit", "False").await;
        assert!(!pair.v.loses("audit").await.to_string().contains("Hush"));
    }
    assert_eq!(find(&pair.h.get().await, "audit"), find(&secret, "audit"));
}

#[tokio::test]
async fn limits_let_the_gate_through_and_warn_once() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let Pair { v, h } = scene.synced("web").await;
    let long = "é".repeat(50_000);
    let mut conditions: Vec<_> = (0..100).map(|n| condition(&format!("c{n}"), "True")).collect();
    conditions.push(json!({"type": GATE, "status": "True", "reason": long, "message": long}));
    v.patch("tenant", json!({"conditions": conditions})).await;

    let on_h = h.shows(GATE, "True").await;
    assert_eq!(on_h["status"]["conditions"].as_array().unwrap().len(), 5 + 64 + 1, "with the receipt");
    assert_eq!(["reason", "message"].map(|field| text(&find(&on_h, GATE).unwrap()[field]).len()), [4096; 2]);
    v.set("tenant", GATE, "False").await;
    h.shows(GATE, "False").await;
    assert_eq!(scene.at_rest().await[1], 2);
    assert_eq!(find(&v.get().await, GATE).unwrap()["message"], long);
    let warnings = daemon.logged("over the limit");
    assert!(
        warnings.len() == 1 && warnings[0]["pod"] == v.id() && text(&warnings[0]["message"]).contains("64")
    );
}
