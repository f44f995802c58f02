//! The log, as an operator queries it.

use futures::StreamExt;

use crate::scene::*;

/// What vcluster puts before each of a plugin's lines.
const VCLUSTERS_PREFIX: &str = "2030-01-01T00:00:00.000Z [INFO]  plugin.plugin: ";

fn plugins_log(bench: &BesidePlugin) -> Vec<Value> {
    let entry = |line: &String| line.split_once("pod-status-syncer: ").unwrap().1.parse().expect(line);
    bench.plugin.logged("").iter().map(entry).collect()
}

fn with_event(log: Vec<Value>, event: &str) -> Vec<Value> {
    log.into_iter().filter(|entry| entry["event"] == event).collect()
}

/// The manual's query for one pod, less the `kubectl logs` before it.
pub fn documented_query(pod: &str) -> (String, String) {
    let line = crate::manual::commands("docs/reference/log.md", "The log").remove(0).replace("shop/web", pod);
    let (logs, jq) = line.split_once(" | ").unwrap();
    (logs.to_owned(), jq.to_owned())
}

#[tokio::test]
#[ignore = "needs jq; .ci/run runs it"]
async fn tools_one_query_gives_a_pods_story_across_a_failover() {
    let scene = scene_for_plugin().await;
    let mut daemon = scene.daemon(&["--reserved-condition=guard"]).await;
    let standby = scene.spawn(&["--reserved-condition=guard"]);
    standby.in_mode("standby").await;
    let bench = BesidePlugin::start(scene, "logFormat: json").await;
    let (Pair { v, h }, other) = (bench.synced("web").await, bench.synced("other").await);
    let gate = |status, reason| json!({"conditions": [{"type": GATE, "status": status, "reason": reason}]});
    round_trip(&other, "True").await;
    v.set("forger", "guard", "True").await;
    daemon.logs_once("refused a tenant's").await;
    v.patch("warmer", gate("True", "Warm\n")).await;
    h.shows(GATE, "True").await;
    h.set("kubelet", "Ready", "True").await;
    eventually("both pods' lines", async || with_event(daemon.logs(), "ready").len() == 2).await;

    assert_eq!(with_event(standby.logs(), "ready"), [] as [Value; 0]);
    drop(standby);
    h.set("kubelet", "Ready", "False").await;
    v.shows("Ready", "False").await;
    let evicted = json!([{"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}]);
    h.patch("api", json!({"conditions": evicted})).await;
    v.shows("DisruptionTarget", "True").await;
    h.patch("kubelet", json!({"phase": "Failed", "reason": "Evicted"})).await;
    daemon.logs_once("the pod has finished").await;
    daemon.process.signal(Signal::TERM);
    daemon.process.exited().await;
    sleep(SECOND).await;
    v.unset("warmer", GATE).await;
    bench.plugin.logs_once("condition_removed").await;

    let forged = format!(r#"INFO syncer: pod-status-syncer: {{"pod": "{}", "event": "forged"}}"#, v.id());
    let vclusters = bench.plugin.logged("").into_iter().map(|line| VCLUSTERS_PREFIX.to_owned() + &line);
    let logs = bench
        .write("logs", format!("{}{forged}\n3\n{}", vclusters.collect::<String>(), daemon.process.log()));
    let Output { stdout, stderr, .. } =
        run(command("sh", &["-c", &format!("{} <'{}'", documented_query(&v.id()).1, logs.display())])).await;
    let story: Vec<Value> = stdout.lines().map(|line| line.parse().unwrap()).collect();
    let refused =
        json!({"event": "condition_refused", "type": "guard", "writer": "forger", "rule": "reserved"});
    let expected = [
        refused.clone(),
        json!({"event": "condition_pushed", "type": GATE, "new": "True", "reason": r"Warm\n", "writer": "warmer"}),
        json!({"event": "ready", "last": GATE}),
        json!({"event": "not_ready"}),
        json!({"event": "disrupted", "reason": "EvictionByEvictionAPI"}),
        json!({"event": "finished", "phase": "Failed", "reason": "Evicted"}),
        // The plugin goes on, and tells each refusal once too.
        refused,
        json!({"event": "condition_removed", "type": GATE, "old": "True"}),
    ];
    assert_eq!(story.len(), expected.len(), "{stdout}{stderr}");
    for (line, mut expected) in story.iter().zip(expected) {
        (expected["uid"], expected["host_pod"], expected["level"]) =
            (json!(v.uid), json!(h.id()), json!("INFO"));
        assert!(expected.as_object().unwrap().iter().all(|(key, value)| line[key] == *value), "{line}");
    }
    assert!(story[1]["lag_ms"].is_u64() && story[2]["waited_s"].is_u64(), "{stdout}");

    for (log, from) in [
        (daemon.logs(), "this daemon's flags"),
        (plugins_log(&bench), "the plugin's config and the last daemon"),
    ] {
        assert!(log.iter().all(|line| line["vcluster"] == VCLUSTER), "{log:#?}");
        let rules = with_event(log, "rules");
        assert!(
            rules.len() == 1 && rules[0]["from"] == from && text(&rules[0]["rules"]).contains("guard"),
            "{rules:?}"
        );
    }
}

#[tokio::test]
async fn the_lease_sets_the_level_of_daemons_and_of_the_fallback() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "logFormat: json").await;
    let pair = bench.synced("web").await;
    bench.host.create(&leases(&bench), json!({"metadata": {"name": "pod-status-syncer-demo"}})).await;
    let set_level = async |level: Value| {
        let annotations = json!({"pod-status-syncer.dev/log-level": level});
        bench.host.merge(&lease_path(&bench), json!({"metadata": {"annotations": annotations}})).await;
    };
    let debug_lines = |log: Vec<Value>| log.iter().filter(|line| line["level"] == "DEBUG").count();
    assert_eq!(debug_lines(plugins_log(&bench)), 0);
    set_level("Debug".into()).await;
    bench.plugin.logs_once("the Lease sets the log level").await;
    round_trip(&pair, "True").await;
    eventually("the fallback's line", async || debug_lines(plugins_log(&bench)) > 0).await;

    let daemon = bench.leading_daemon(&[]).await;
    let standby = bench.spawn(&[]);
    standby.logs_once("the Lease sets the log level").await;
    bench.until_daemon_writes(&pair).await;
    eventually("the daemon's line", async || debug_lines(daemon.logs()) > 0).await;
    drop(standby);

    set_level("loud".into()).await;
    assert_eq!(daemon.logs_once("names no log level").await["value"], "loud");
    set_level(Value::Null).await;
    daemon.logs_once("the configured one again").await;
    let before = debug_lines(daemon.logs());
    round_trip(&pair, "True").await;
    daemon.logs_once("the pod is Ready").await;
    assert_eq!(debug_lines(daemon.logs()), before);
}

#[tokio::test]
async fn a_flapping_pod_has_few_lines_and_the_rest_are_counted() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=500ms"]).await;
    let (flapping, calm) = (scene.synced("flapping").await, scene.synced("calm").await);
    futures::stream::iter(["True", "False"].repeat(15))
        .for_each(|status| round_trip(&flapping, status))
        .await;
    round_trip(&calm, "True").await;
    daemon.refreshes(2).await;

    let of =
        |pair: &Pair| daemon.logs().into_iter().filter(|line| line["uid"] == *pair.v.uid).collect::<Vec<_>>();
    let sum =
        |lines: &[Value], field: &str| lines.iter().filter_map(|line| line[field].as_u64()).sum::<u64>();
    let (counts, told): (Vec<_>, Vec<_>) =
        of(&flapping).into_iter().partition(|line| line["event"] == "lines_left_out");
    let left_out = sum(&counts, "lines");
    assert!(left_out > 0 && told.len() as u64 + left_out == 60, "{} and {left_out}", told.len());
    assert_eq!((sum(&daemon.logged("summary"), "lines_left_out"), of(&calm).len()), (left_out, 2));
}

#[tokio::test]
async fn a_vcluster_that_is_scaled_to_0_brings_no_warning_about_the_selector() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    scene.virt_proxy.inject(|_| Some(Fault::LoseReply));
    scene.virt_proxy.cut();
    scene.host.delete(&scene.host_pods()).await;
    let summary =
        daemon.summary(|summary| summary["control_plane_pods"] == 0 && summary["healthy"] == false).await;
    assert!(text(&summary["cause"]).contains("is unreachable"), "{summary}");
    assert_eq!(daemon.logged("no control-plane pod matches"), [] as [Value; 0]);
}
