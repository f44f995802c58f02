//! What a host controller has written is the host's, with no rule flags and whatever the tenant does.

use super::{at_rest, gated, with_gates};
use crate::scene::*;

const GUARD: &str = "platform.example.com/approved";
const REFUSED: &str = "refused a tenant's condition";

#[tokio::test]
async fn a_tenant_cannot_overrule_the_host_and_is_told_so_once() {
    let scene = Scene::new().await;
    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[EVENT_RIGHTS]].concat()).await;
    let leader = scene.daemon(&["--leader-elect"]).await;
    let standby = scene.spawn(&["--leader-elect"]);
    standby.in_mode("standby").await;

    for (name, gates, on_virtual, rule) in
        [("plain", &[][..], "True", "refused"), ("gated", &[GUARD], "False", "host-gate")]
    {
        let pair = gated(&scene, name, gates).await;
        let held = pair.h.set("approver", GUARD, "False").await;
        at_rest(&pair, GUARD).await;
        for _ in 0..2 {
            pair.v.set("rebel", GUARD, "True").await;
            assert_eq!(at_rest(&pair, GUARD).await, [on_virtual, "False"]);
        }
        pair.v.unset("rebel", GUARD).await;
        at_rest(&pair, GUARD).await;
        assert_eq!(find(&pair.h.get().await, GUARD), find(&held, GUARD));

        let event = event_on(&pair.v, "ConditionRefused").await;
        assert!(event["count"] == 1 && text(&event["message"]).ends_with(GUARD), "{event}");
        let others = events_on(&pair.v).await.into_iter().filter(|event| event["reason"] != "WaitingForHost");
        assert_eq!(others.count(), 1);
        let line = leader.logs_once(REFUSED).await;
        assert_eq!(
            ["event", "pod", "uid", "host_pod", "type", "writer", "rule"]
                .map(|field| text(&line[field]).to_owned()),
            ["condition_refused", &pair.v.id(), &pair.v.uid, &pair.h.id(), GUARD, "rebel", rule]
        );
    }
    eventually("both lines", async || leader.logged(REFUSED).len() >= 2).await;
    assert_eq!([leader.logged(REFUSED).len(), standby.logged(REFUSED).len()], [2, 0]);
    assert_eq!(leader.metric("conditions_refused_total").await, 2.0);
}

#[tokio::test]
async fn what_the_tenant_wrote_while_no_daemon_ran_is_refused_and_reported_too() {
    let scene = Scene::new().await;
    let pairs = [gated(&scene, "plain", &[]).await, gated(&scene, "gated", &[GUARD]).await];
    for Pair { v, h } in &pairs {
        h.set("approver", GUARD, "False").await;
        v.set("tenant", GUARD, "True").await;
    }
    let daemon = scene.daemon(&[]).await;
    eventually("a line for each pod", async || daemon.logged(REFUSED).len() == 2).await;
    assert_eq!(
        [at_rest(&pairs[0], GUARD).await, at_rest(&pairs[1], GUARD).await],
        [["True", "False"], ["False"; 2]]
    );
}

#[tokio::test]
async fn a_type_that_the_tenant_set_first_is_the_hosts_from_its_write_until_it_removes_it() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for (name, gates, on_virtual, after_removal) in
        [("plain", &[][..], "True", "True"), ("gated", &[GUARD], "False", "")]
    {
        let pair = gated(&scene, name, gates).await;
        pair.v.set("tenant", GUARD, "True").await;
        pair.h.shows(GUARD, "True").await;
        for round in 0..5 {
            let held = pair.h.set("approver", GUARD, "False").await;
            // The write that creates another condition must leave this one whole.
            pair.v.set("tenant", &format!("new-{round}"), "True").await;
            assert_eq!(at_rest(&pair, GUARD).await, [on_virtual, "False"]);
            assert_eq!(find(&pair.h.get().await, GUARD), find(&held, GUARD));
        }
        pair.h.unset("approver", GUARD).await;
        assert_eq!(at_rest(&pair, GUARD).await, [after_removal; 2]);
        pair.v.set("tenant", GUARD, "Again").await;
        pair.h.shows(GUARD, "Again").await;
    }
}

#[tokio::test]
async fn no_pose_and_no_forged_record_helps_the_tenant() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for (name, gates) in [("plain", &[][..]), ("gated", &[GUARD])] {
        let pair = gated(&scene, name, gates).await;
        let held = pair
            .h
            .patch("approver", json!({"conditions": [{"type": GUARD, "status": "False", "message": "Hush"}]}))
            .await;
        for (round, manager) in
            ["vcluster", "pod-status-syncer", "approver", "ancient-changes", "tenant"].into_iter().enumerate()
        {
            pair.v.set(manager, GUARD, "True").await;
            match round {
                0 => pair.v.merge_records().await,
                1 => pair.h.merge_records().await,
                2 => drop(pair.v.apply("pod-status-syncer", GUARD, "True").await),
                _ => pair.v.wipe_records().await,
            }
            at_rest(&pair, GUARD).await;
            assert_eq!(find(&pair.h.get().await, GUARD), find(&held, GUARD), "{name}, as {manager}");
            assert!(!pair.v.get().await.to_string().contains("Hush"));
        }
    }
}

#[tokio::test]
async fn a_tenant_condition_wins_over_the_host_unless_it_is_reserved_more_closely() {
    let scene = Scene::new().await;
    let flags = ["--reserved-condition=*,shop.io/audited", "--tenant-condition=shop.io/*,mark"];
    let _daemon = scene.daemon(&flags).await;
    let inject = |h: &mut Value| h["spec"]["readinessGates"] = json!([{"conditionType": "shop.io/injected"}]);
    let pair = scene.custom_pair(&with_gates("web", &[]), inject).await;
    for (kind, on_host) in [
        ("shop.io/warm", "True"),
        ("shop.io/audited", "False"),
        ("shop.io/injected", "False"),
        (GUARD, "False"),
    ] {
        pair.v.set("tenant", kind, "True").await;
        assert_eq!(
            at_rest(&pair, kind).await,
            ["True", if on_host == "True" { "True" } else { "" }],
            "{kind}"
        );
        pair.h.set("approver", kind, "False").await;
        assert_eq!(at_rest(&pair, kind).await, ["True", on_host], "{kind}");
    }
    pair.v.unset("tenant", "shop.io/warm").await;
    pair.h.loses("shop.io/warm").await;
}

#[tokio::test]
async fn a_tenants_value_leaves_the_host_pod_once_its_type_is_kept_for_the_host() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--tenant-condition=overwritten"]).await;
    let pair = gated(&scene, "web", &[GUARD]).await;
    pair.h.set("approver", "overwritten", "False").await;
    for kind in [GUARD, "shared", "overwritten", "taken"] {
        pair.v.set("tenant", kind, "True").await;
        pair.h.shows(kind, "True").await;
    }
    pair.h.set("approver", "taken", "False").await;
    daemon.stop().await;

    let _daemon = scene
        .daemon(&[&format!("--reserved-condition={GUARD},overwritten,taken"), "--host-condition=shared"])
        .await;
    for (kind, expected) in [
        (GUARD, ["True", ""]),
        ("shared", ["", ""]),
        ("overwritten", ["True", ""]),
        ("taken", ["True", "False"]),
    ] {
        assert_eq!(at_rest(&pair, kind).await, expected, "{kind}");
    }
}

#[tokio::test]
async fn readys_message_names_only_gates_that_the_tenant_may_see() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&["--host-condition=shared", "--reserved-condition=reserved"]).await;
    let inject = |h: &mut Value| *h = json!({"metadata": h["metadata"], "spec": with_gates("", &[GATE, "reserved", "injected", "shared"])["spec"]});
    let Pair { v, h } = scene.custom_pair(&with_gates("web", &[GATE, "reserved"]), inject).await;
    let unset = |gate| format!(r#"corresponding condition of pod readiness gate "{gate}" does not exist."#);
    let unmet = |gate| format!(r#"the status of pod readiness gate "{gate}" is not "True", but False"#);
    let hosts = || "a readiness gate of the host is not met".to_owned();
    for (round, (on_host, on_virtual)) in [
        (
            vec![unset(GATE), unmet("reserved"), unmet("injected"), unset("shared")],
            vec![unset(GATE), unset("shared"), hosts()],
        ),
        (vec![unset("injected")], vec![hosts()]),
        (vec![unmet(GATE)], vec![unmet(GATE)]),
    ]
    .into_iter()
    .enumerate()
    {
        let ready = json!({"type": "Ready", "status": round.to_string(), "reason": "ReadinessGatesNotReady", "message": on_host.join(", ")});
        h.patch("kubelet", json!({"conditions": [ready]})).await;
        assert_eq!(
            find(&v.shows("Ready", &round.to_string()).await, "Ready").unwrap()["message"],
            on_virtual.join(", ")
        );
    }
    assert_eq!(scene.at_rest().await[1], 0);
}

#[tokio::test]
async fn the_kubelets_messages_name_no_injected_container() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("web").await;
    let unmet = |kind, message| json!({"type": kind, "status": "Unknown", "message": message});
    let conditions = [
        unmet("Initialized", "containers with incomplete status: [istio-init]"),
        unmet("ContainersReady", "containers with unready status: [app istio-proxy]"),
        unmet("Ready", "containers with unready status: [app istio-proxy]"),
        unmet("DisruptionTarget", "Container istio-proxy was using 1Gi, request is 0."),
    ];
    h.patch("kubelet", json!({"conditions": conditions, "message": conditions[3]["message"]})).await;
    let shown = v.shows("Ready", "Unknown").await;
    assert_eq!(find(&shown, "Ready").unwrap()["message"], "containers with unready status: [app]");
    assert!(!shown.to_string().contains("istio"), "{shown}");
}

#[tokio::test]
async fn what_a_vcluster_inside_this_one_writes_goes_down() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let pair = gated(&scene, "web", &[GATE, GUARD]).await;
    for kind in [GATE, "note"] {
        for status in ["False", "True"] {
            pair.v.set("vcluster", kind, status).await;
            assert_eq!(at_rest(&pair, kind).await, [status; 2]);
        }
        pair.v.unset("vcluster", kind).await;
        assert_eq!(at_rest(&pair, kind).await, [""; 2]);
    }
    // The inner vcluster has release 0.3.0 of this product.
    pair.v.apply("pod-status-syncer", GUARD, "True").await;
    assert_eq!(at_rest(&pair, GUARD).await, ["True"; 2]);
    pair.v.set("pod-status-syncer", GUARD, "False").await;
    assert_eq!(at_rest(&pair, GUARD).await, ["False"; 2]);
}

#[tokio::test]
async fn inside_another_vcluster_what_its_syncer_brings_is_the_hosts() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for outer in ["vcluster", "pod-status-syncer"] {
        let pair = scene.custom_pair(&with_gates(outer, &[GATE, GUARD]), |_| {}).await;
        pair.h.patch(outer, running("False")).await;
        for status in ["False", "True"] {
            pair.h.set(outer, GUARD, status).await;
            pair.v.set("tenant", GATE, status).await;
            assert_eq!(
                [at_rest(&pair, GUARD).await, at_rest(&pair, GATE).await],
                [[status; 2]; 2],
                "{outer}"
            );
        }
        pair.h.unset(outer, GUARD).await;
        pair.v.unset("tenant", GATE).await;
        assert_eq!([at_rest(&pair, GUARD).await, at_rest(&pair, GATE).await], [[""; 2]; 2], "{outer}");
    }
}
