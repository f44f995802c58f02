//! A condition changes hands only when someone means it, whatever becomes of `managedFields`.

use futures::StreamExt;
use http::Method;

use super::{at_rest, gated, with_gates};
use crate::scene::*;

const RECEIPT: &str = "pod-status-syncer.dev/pushed";

/// Ways to write a whole list of conditions.
#[derive(Clone, Copy, Debug)]
enum Rewrite {
    MergePatch,
    Put,
    Apply,
}

impl Rewrite {
    async fn write(self, h: &PodRef, conditions: &Value) {
        let path = format!("{}/status?fieldManager=tool", h.path());
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": h.name}, "status": {}});
        let (method, path, kind) = match self {
            Self::MergePatch => (Method::PATCH, path, MERGE),
            Self::Apply => (Method::PATCH, path + "&force=true", APPLY),
            Self::Put => {
                pod = h.get().await;
                pod["metadata"]["resourceVersion"].take();
                (Method::PUT, path, "application/json")
            }
        };
        pod["status"]["conditions"] = conditions.clone();
        h.api.call(method, &path, kind, &pod).await.unwrap();
    }
}

async fn push(pair: &Pair, status: &str) -> Value {
    pair.v.set("tenant", GATE, status).await;
    pair.h.shows(GATE, status).await["status"]["conditions"].take()
}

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
async fn a_tool_that_writes_back_what_it_read_leaves_the_gate_the_tenants() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for rewrite in [Rewrite::MergePatch, Rewrite::Put, Rewrite::Apply] {
        for is_outdated in [true, false] {
            let pair = gated(&scene, &format!("{rewrite:?}-{is_outdated}").to_lowercase(), &[GATE]).await;
            let (old, current) = (push(&pair, "False").await, push(&pair, "True").await);
            rewrite.write(&pair.h, if is_outdated { &old } else { &current }).await;
            assert_eq!(at_rest(&pair, GATE).await, ["True"; 2], "{rewrite:?}, {is_outdated}");
            push(&pair, "Unknown").await;
            pair.v.unset("tenant", GATE).await;
            assert_eq!(at_rest(&pair, GATE).await, [""; 2], "{rewrite:?}, {is_outdated}");
        }
    }
}

#[tokio::test]
async fn no_gate_is_stuck_after_a_race_with_a_controller_that_patches_whole_lists_from_its_watch() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let race = async |number: usize| {
        let pair = gated(&scene, &format!("web-{number}"), &[GATE]).await;
        push(&pair, "False").await;
        let cached = std::cell::RefCell::new(pair.h.get().await);
        let path = format!("{}?fieldSelector=metadata.name={}&", scene.host_pods(), pair.h.name);
        let version = text(&cached.borrow()["metadata"]["resourceVersion"]).to_owned();
        let watch = pair.h.api.watch(&path, &version).await.unwrap().for_each(async |line| {
            cached.replace(serde_json::from_str::<Value>(&line).unwrap()["object"].take());
        });
        let controller = async {
            for round in 0..10 {
                let mut list = cached.borrow()["status"]["conditions"].as_array().unwrap().clone();
                list.retain(|condition| condition["type"] != "own");
                list.push(condition("own", &round.to_string()));
                Rewrite::MergePatch.write(&pair.h, &list.into()).await;
            }
        };
        let tenant = async {
            for round in 0..10 {
                pair.v.set("tenant", GATE, &round.to_string()).await;
            }
        };
        tokio::select! {
            _ = futures::future::join(controller, tenant) => {}
            () = watch => panic!("the watch ended"),
        }
        push(&pair, "True").await;
    };
    futures::stream::iter(0..20).for_each_concurrent(2, race).await;
}

#[tokio::test]
async fn a_deliberate_write_wins_in_every_way_also_through_a_loss_of_records_and_a_restart() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let mut taken = Vec::new();
    for (way, held) in [("patch", "False"), ("list", "False"), ("apply", "False"), ("apply", "True")] {
        for loss in [None, Some(Loss::Wipe), Some(Loss::Merge)] {
            let pair = gated(&scene, &format!("web-{}", taken.len()), &[GATE]).await;
            let list = push(&pair, "True").await.to_string();
            match way {
                "patch" => drop(pair.h.set("lb", GATE, held).await),
                "apply" => drop(pair.h.apply("lb", GATE, held).await),
                _ => {
                    let mut list: Vec<Value> = serde_json::from_str(&list).unwrap();
                    list.iter_mut().find(|condition| condition["type"] == GATE).unwrap()["status"] =
                        held.into();
                    Rewrite::MergePatch.write(&pair.h, &list.into()).await;
                }
            }
            // Only the record shows an apply that changes no value.
            if held == "True" {
                pair.h.loses(RECEIPT).await;
            }
            if let Some(loss) = loss {
                loss.strike(&pair.h).await;
            }
            pair.h.loses(RECEIPT).await;
            taken.push((pair, held, format!("{way}, {held}, {loss:?}")));
        }
    }
    daemon.stop().await;
    let _daemon = scene.daemon(&[]).await;
    for (pair, held, case) in &taken {
        pair.v.set("tenant", GATE, "Mine").await;
        assert_eq!(at_rest(pair, GATE).await, [*held; 2], "{case}");
        // The value that was once pushed is the host's too.
        pair.h.set("lb", GATE, "True").await;
        pair.v.set("tenant", GATE, "Mine").await;
        assert_eq!(at_rest(pair, GATE).await, ["True"; 2], "{case}");
    }
}

#[tokio::test]
async fn a_tenants_gate_stays_its_own_through_a_loss_of_records_that_no_daemon_saw() {
    let scene = Scene::new().await;
    for loss in [Loss::Merge, Loss::Wipe] {
        let daemon = scene.daemon(&[]).await;
        let pair = gated(&scene, &format!("{loss:?}").to_lowercase(), &[GATE]).await;
        push(&pair, "False").await;
        push(&pair, "True").await;
        daemon.stop().await;
        loss.strike(&pair.h).await;
        loss.strike(&pair.v).await;
        let daemon = scene.daemon(&[]).await;
        push(&pair, "False").await;
        pair.v.unset("tenant", GATE).await;
        assert_eq!(find(&pair.h.loses(GATE).await, RECEIPT), None, "{loss:?}");
        assert_eq!(daemon.warnings(), [] as [Value; 0]);
        daemon.stop().await;
    }
}

#[tokio::test]
async fn a_gate_that_the_host_removed_while_no_daemon_ran_stays_away() {
    let scene = Scene::new().await;
    for loss in [Loss::Merge, Loss::Wipe] {
        let daemon = scene.daemon(&[]).await;
        let pair = gated(&scene, &format!("{loss:?}").to_lowercase(), &[GATE]).await;
        pair.h.set("lb", GATE, "True").await;
        pair.v.shows(GATE, "True").await;
        loss.strike(&pair.v).await;
        daemon.stop().await;
        pair.h.unset("lb", GATE).await;
        let daemon = scene.daemon(&[]).await;
        assert_eq!(at_rest(&pair, GATE).await, [""; 2], "{loss:?}");
        push(&pair, "True").await;
        daemon.stop().await;
    }
}

#[tokio::test]
async fn the_receipt_crosses_in_neither_direction_and_is_listed_nowhere() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&["--host-condition=pod-status-syncer.dev/*"]).await;
    let pair = gated(&scene, "web", &[GATE]).await;
    push(&pair, "False").await;
    let genuine = find(&pair.h.get().await, RECEIPT).unwrap().clone();
    assert_eq!(at_rest(&pair, RECEIPT).await, ["", "True"]);
    let explained = scene.run("status", &[&pair.v.id()]).await;
    assert!(explained.stdout.contains(GATE) && !explained.stdout.contains(RECEIPT), "{}", explained.stdout);

    // The host takes the gate over, and comes to hold the very value that this receipt names.
    pair.h.set("lb", GATE, "Unknown").await;
    pair.v.shows(GATE, "Unknown").await;
    at_rest(&pair, GATE).await;
    pair.h.set("lb", GATE, "False").await;
    for manager in ["tenant", "vcluster", "pod-status-syncer"] {
        pair.v.unset(manager, RECEIPT).await;
        pair.v.patch(manager, json!({"conditions": [genuine, condition(GATE, "True")]})).await;
        assert_eq!(at_rest(&pair, GATE).await, ["False"; 2], "{manager}");
        assert!(!text(&find(&pair.h.get().await, RECEIPT).unwrap()["message"]).contains(GATE));
    }
}

/// The middle pod is the inner vcluster's host pod, and the outer one's virtual pod.
#[tokio::test]
async fn a_gate_passes_through_a_nested_vcluster_and_the_outer_host_still_wins() {
    let mut scene = Scene::new().await;
    let _outer = scene.daemon(&[]).await;
    let Pair { v: middle, h } = scene.pair("web").await;
    // The inner virtual pod is on the outer host's server, which spares a third server.
    let inner = scene.host_only(&with_gates("inner", &[GATE])).await;
    let marks = host_pod(&inner.get().await)["metadata"].take();
    let metadata = json!({"annotations": marks["annotations"], "labels": marks["labels"]});
    middle.api.merge(&middle.path(), json!({"metadata": metadata})).await;
    inner.bind().await;
    let (virt, namespace) = (scene.lab().host.write_kubeconfig("admin", ""), scene.namespace.clone());
    let host = scene.lab().virt.write_kubeconfig("admin", &namespace);
    let mut command = crate::support::daemon::command(BINARY, "run", &virt, &host);
    let inner_daemon = Daemon::spawn(command.arg("--sole-writer"));
    inner_daemon.in_mode("writing").await;

    for status in ["False", "True"] {
        inner.set("tenant", GATE, status).await;
        h.shows(GATE, status).await;
    }
    inner.unset("tenant", GATE).await;
    h.loses(GATE).await;
    inner.set("tenant", GATE, "True").await;
    let pushed = h.shows(GATE, "True").await;
    assert_ne!(find(&pushed, RECEIPT), find(&middle.get().await, RECEIPT));

    h.set("lb", GATE, "False").await;
    inner.shows(GATE, "False").await;
    inner.patch("tenant", json!({"conditions": [find(&pushed, RECEIPT), condition(GATE, "True")]})).await;
    inner.shows(GATE, "False").await;
    assert_eq!(h.loses(RECEIPT).await["status"]["conditions"].to_string().matches(GATE).count(), 1);
    assert_eq!(h.status_of(GATE).await.as_deref(), Some("False"));
}

#[tokio::test]
async fn a_cleared_text_is_cleared_and_a_removed_condition_leaves_no_record() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for (name, bystanders) in [("plain", 0), ("crowded", 12)] {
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
async fn a_receipt_matches_any_text_as_a_server_stores_it() {
    for minor in ["1.30", "1.34"] {
        let flavor = || Flavor { minor: Some(minor), ..Flavor::default() };
        let scene = Scene::private(flavor(), flavor()).await;
        let daemon = scene.daemon(&[]).await;
        let Pair { v, h } = scene.pair("web").await;
        h.wipe_records().await;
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
        assert_eq!(text(&find(&h.get().await, RECEIPT).unwrap()["message"]).matches("odd-").count(), 3);
        assert_eq!((scene.at_rest().await[1], daemon.warnings()), (3, vec![]));
    }
}
