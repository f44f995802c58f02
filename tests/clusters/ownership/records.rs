//! Owners stay what they are when `managedFields` are merged or wiped.

use super::{at_rest, gated, with_gates};
use crate::scene::*;

#[derive(Clone, Copy, Debug)]
enum Loss {
    Merge,
    Wipe,
}

impl Loss {
    async fn strike(self, pod: &PodRef) {
        match self {
            Self::Merge => pod.merge_records().await,
            Self::Wipe => pod.wipe_records().await,
        }
    }
}

#[tokio::test]
async fn our_copy_of_the_hosts_gate_is_never_taken_for_the_tenants() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    for loss in [Loss::Merge, Loss::Wipe] {
        let pair = gated(&scene, &format!("{loss:?}").to_lowercase(), &[GATE]).await;
        for status in ["True", "False"] {
            pair.h.set("lb", GATE, status).await;
            assert_eq!(at_rest(&pair, GATE).await, [status; 2], "{loss:?}");
            loss.strike(&pair.v).await;
        }
        pair.h.unset("lb", GATE).await;
        assert_eq!(at_rest(&pair, GATE).await, [""; 2], "{loss:?}");
    }
    assert_eq!(daemon.logged("refused").len(), 0);

    let pair = gated(&scene, "restart", &[GATE]).await;
    pair.h.set("lb", GATE, "True").await;
    pair.v.shows(GATE, "True").await;
    drop(daemon);
    pair.v.merge_records().await;
    pair.h.set("lb", GATE, "False").await;
    let daemon = scene.daemon(&[]).await;
    assert_eq!(at_rest(&pair, GATE).await, ["False"; 2]);

    pair.v.merge_records().await;
    drop(daemon);
    let _daemon = scene.daemon(&[]).await;
    pair.h.unset("lb", GATE).await;
    assert_eq!(at_rest(&pair, GATE).await, [""; 2]);
}

#[tokio::test]
async fn a_cleared_text_is_cleared_and_a_removed_condition_leaves_no_record() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for (name, bystanders) in [("plain", 0), ("crowded", 6)] {
        let Pair { v, h } = gated(&scene, name, &[GATE]).await;
        h.annotate(bystanders).await;
        for (round, text) in [Value::Null, "Why".into(), Value::Null].into_iter().enumerate() {
            let status = round.to_string();
            let on_virtual =
                v.patch("tenant", json!({"conditions": [{"type": GATE, "status": status, "reason": text, "message": text}]})).await;
            assert_eq!(find(&h.shows(GATE, &status).await, GATE), find(&on_virtual, GATE), "{name}");
        }
        v.unset("tenant", GATE).await;
        let records = h.loses(GATE).await["metadata"]["managedFields"].to_string();
        assert!(!records.contains(GATE), "{records}");
    }
    assert_eq!(scene.at_rest().await[1], 8);
}

#[tokio::test]
async fn a_tenants_gate_stays_its_own_through_a_merge_or_a_wipe_and_a_restart() {
    let scene = Scene::new().await;
    let mut daemon = scene.daemon(&[]).await;
    for loss in [Loss::Merge, Loss::Wipe] {
        for restarts in [false, true] {
            let pair = gated(&scene, &format!("{loss:?}-{restarts}").to_lowercase(), &[GATE]).await;
            for status in ["False", "Unknown", "True"] {
                pair.v.set("tenant", GATE, status).await;
                pair.h.shows(GATE, status).await;
                if status != "False" {
                    loss.strike(&pair.h).await;
                }
            }
            if restarts {
                scene.at_rest().await;
                drop(daemon);
                daemon = scene.daemon(&[]).await;
            }
            pair.v.unset("tenant", GATE).await;
            assert_eq!(at_rest(&pair, GATE).await, [""; 2], "{loss:?}, {restarts}");
            assert_eq!(daemon.warnings(), [] as [Value; 0]);
        }
    }
}

#[tokio::test]
async fn a_merge_while_no_daemon_runs_costs_only_a_value_that_was_patched_and_the_log_says_so() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let pair = gated(&scene, "web", &[GATE]).await;
    for (kind, status) in [(GATE, "True"), ("patched", "False"), ("patched", "True")] {
        pair.v.set("tenant", kind, status).await;
        pair.h.shows(kind, status).await;
    }
    drop(daemon);
    pair.h.merge_records().await;
    pair.v.unset("tenant", GATE).await;
    pair.v.set("tenant", "patched", "False").await;

    let daemon = scene.daemon(&[]).await;
    assert_eq!([at_rest(&pair, GATE).await, at_rest(&pair, "patched").await], [["", ""], ["False", "True"]]);
    assert_eq!(daemon.logs_once("no longer say who wrote").await["type"], "patched");
    assert_eq!(daemon.logs_once("refused").await["rule"], "untraced");
    drop(daemon);
    let _daemon = scene.daemon(&["--tenant-condition=patched"]).await;
    pair.h.shows("patched", "False").await;
}

#[tokio::test]
async fn the_hosts_edit_of_our_condition_holds_through_a_merge_and_a_restart() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let pair = gated(&scene, "web", &[]).await;
    pair.v.set("tenant", "taken", "True").await;
    pair.h.shows("taken", "True").await;
    pair.h.set("lb", "taken", "False").await;
    pair.h.merge_records().await;
    assert_eq!(at_rest(&pair, "taken").await, ["True", "False"]);
    drop(daemon);
    let _daemon = scene.daemon(&[]).await;
    assert_eq!(at_rest(&pair, "taken").await, ["True", "False"]);
}

#[tokio::test]
async fn a_change_costs_one_write_however_crowded_the_records_are() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("web").await;
    let flip = async || {
        for status in ["False", "True"] {
            v.set("tenant", GATE, status).await;
            h.shows(GATE, status).await;
        }
        scene.at_rest().await[1]
    };
    assert_eq!(flip().await, 2);
    // The last of these makes the records crowded, which costs one pin.
    h.annotate(5).await;
    assert_eq!(scene.at_rest().await[1], 3);
    h.merge_records().await;
    assert_eq!(flip().await, 5);
}

#[tokio::test]
async fn an_apply_takes_any_text_and_any_pod_that_a_patch_takes() {
    for minor in ["1.30", "1.34"] {
        let flavor = || Flavor { minor: Some(minor), ..Flavor::default() };
        let scene = Scene::private(flavor(), flavor()).await;
        let daemon = scene.daemon(&[]).await;
        let mut pod = with_gates("web", &[GATE]);
        // Servers take these, though their schema has each key once.
        pod["spec"]["containers"][0]["env"] =
            json!([{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]);
        pod["spec"]["containers"][0]["ports"] = json!([{"containerPort": 80}, {"containerPort": 80}]);
        let Pair { v, h } = scene.custom_pair(&pod, |_| {}).await;
        let odd: String = ('\0'..='\u{ff}')
            .chain("\u{2028}\u{2029}\u{feff}\u{fffd}\u{fffe}\u{ffff}😀\u{10ffff}".chars())
            .collect();
        for (number, text) in [&odd, " # a: [b, {c}] \n\n- *d ", "null"].into_iter().enumerate() {
            let kind = format!("odd-{number}");
            let condition =
                json!({"type": kind, "status": text, "reason": text, "message": text, "lastProbeTime": TIME});
            let on_virtual = v.patch("tenant", json!({"conditions": [condition]})).await;
            assert_eq!(find(&h.shows(&kind, text).await, &kind), find(&on_virtual, &kind), "{minor}");
        }
        assert!(h.get().await["metadata"]["managedFields"].to_string().contains("Apply"));
        assert_eq!((scene.at_rest().await[1], daemon.warnings()), (3, vec![]));
    }
}
