//! PodStatusSync.

use futures::StreamExt;

use crate::scene::*;

const FLAGS: [&str; 2] = ["--status-resource=main", "--refresh-interval=200ms"];

fn kstatus(object: &Value) -> [Option<&str>; 3] {
    ["Ready", "Reconciling", "Stalled"].map(|kind| status_of(object, kind))
}

/// Patches the object, and returns the next two versions that the daemon writes.
async fn two_answers(scene: &Scene, path: &str, patch: Value) -> [Value; 2] {
    let patched = scene.host.merge(path, patch).await;
    let lines = scene
        .host
        .watch(&format!("{}?", status_resources(scene)), text(&patched["metadata"]["resourceVersion"]))
        .await;
    let objects = lines.unwrap().map(|line| serde_json::from_str::<Value>(&line).unwrap()["object"].take());
    tokio::time::timeout(60 * SECOND, objects.take(2).collect::<Vec<_>>()).await.unwrap().try_into().unwrap()
}

#[tokio::test]
async fn the_summary_is_published_and_ten_refreshes_write_nothing() {
    let scene = Scene::new().await;
    let path = install_status_resource(&scene).await;
    let pairs = scene.pairs(12).await;
    let mut crashing = container_status("app");
    (crashing["ready"], crashing["state"]) =
        (false.into(), json!({"waiting": {"reason": "CrashLoopBackOff"}}));
    pairs[0].h.patch("kubelet", json!({"containerStatuses": [crashing]})).await;
    let daemon = scene.daemon(&FLAGS).await;
    scene.at_rest().await;

    let object = with_reason(&scene, &path, "InSync").await;
    assert_eq!(kstatus(&object), [Some("True"), Some("False"), Some("False")]);
    let summary = &object["status"]["summary"];
    assert_eq!(
        [&summary["pairs"], &summary["notReady"], &object["status"]["observedGeneration"]],
        [12, 12, 1]
    );
    assert_eq!(
        (summary["notReadyPods"].as_array().unwrap().len(), &summary["notReadyTruncated"]),
        (10, &json!(true))
    );
    assert!(text(&summary["notReadyPods"][0]["reason"]).contains("app is waiting: CrashLoopBackOff"));

    let writes = || {
        [&scene.virt_proxy, &scene.host_proxy]
            .map(|p| p.seen(|r| !matches!(r.verb, "get" | "list" | "watch")).len())
    };
    daemon.refreshes(2).await;
    let before = writes();
    daemon.refreshes(10).await;
    assert_eq!(writes(), before);

    round_trip(&pairs[1], "True").await;
    eventually("the new count", async || scene.host.get(&path).await["status"]["summary"]["ready"] == 1)
        .await;
    assert_eq!(scene.host.get(&path).await["status"]["conditions"], object["status"]["conditions"]);

    let table = http::Request::get(&path).header("accept", "application/json;as=Table;v=v1;g=meta.k8s.io");
    let table: Value = scene.host.0.request(table.body(Vec::new()).unwrap()).await.unwrap();
    assert_eq!(
        table["rows"][0]["cells"].as_array().unwrap()[..7],
        json!(["main", "True", "InSync", 12, 11, 0, 0]).as_array().unwrap()[..]
    );
}

#[tokio::test]
async fn a_status_of_either_stored_format_opens_whole() {
    const THEN: &str = "2026-01-01T00:00:00Z";
    let condition = |name, status| json!({"type": name, "status": status, "reason": "InSync", "message": "", "observedGeneration": 1, "lastTransitionTime": THEN});
    let format_1 = json!({
        "observedGeneration": 1,
        "lastHandledReconcileAt": "monday",
        "conditions": [condition("Ready", "True"), condition("Reconciling", "False"), condition("Stalled", "False")],
        "summary": {"pairs": 7, "notReady": 1, "notReadyPods": [{"pod": "a/b", "reason": "gone"}]},
    });
    let mut format_2 = format_1.clone();
    for (key, value) in
        [("state", "syncing"), ("writer", "daemon/old"), ("heartbeatTime", THEN), ("staleTime", THEN)]
    {
        format_2[key] = value.into();
    }
    for status in [format_1, format_2] {
        let scene = Scene::new().await;
        let path = install_status_resource(&scene).await;
        scene
            .host
            .merge(
                &path,
                json!({"metadata": {"annotations": {"pod-status-syncer.dev/requestedAt": "monday"}}}),
            )
            .await;
        scene.host.merge(&format!("{path}/status"), json!({"status": status})).await;
        let _daemon = scene.daemon(&FLAGS).await;
        let is_rewritten = |object: &Value| object["status"]["summary"]["pairs"] == 0;
        let object = within(60 * SECOND, "the summary", async || {
            Some(scene.host.get(&path).await).filter(is_rewritten)
        })
        .await;
        let status = &object["status"];
        assert_eq!([&status["lastHandledReconcileAt"], &status["state"]], ["monday", "syncing"]);
        for name in ["Ready", "Reconciling", "Stalled"] {
            assert_eq!(find(&object, name).unwrap()["lastTransitionTime"], THEN, "{name}");
        }
    }
}

#[tokio::test]
async fn a_new_generation_or_request_is_reconciling_first() {
    let scene = Scene::new().await;
    let path = install_status_resource(&scene).await;
    let daemon = scene.daemon(&["--status-resource=main", "--refresh-interval=1h"]).await;
    let pair = scene.synced("web").await;
    with_reason(&scene, &path, "InSync").await;

    let [begun, ended] = two_answers(&scene, &path, json!({"spec": {"interval": "2h"}})).await;
    assert_eq!(find(&begun, "Reconciling").unwrap()["message"], "moving from generation 1 to generation 2");
    assert_eq!(
        [status_of(&begun, "Reconciling"), status_of(&ended, "Reconciling")],
        [Some("True"), Some("False")]
    );
    assert_eq!([&begun["status"]["observedGeneration"], &ended["status"]["observedGeneration"]], [1, 2]);
    assert_eq!(find(&ended, "Ready").unwrap()["observedGeneration"], 2);

    // Only a relist can find this change in time.
    scene.virt_proxy.silence();
    pair.v.set("tenant", GATE, "True").await;
    let request = json!({"metadata": {"annotations": {"pod-status-syncer.dev/requestedAt": "now"}}});
    let [begun, ended] = two_answers(&scene, &path, request).await;
    assert_eq!(
        [status_of(&begun, "Reconciling"), status_of(&ended, "Reconciling")],
        [Some("True"), Some("False")]
    );
    assert_eq!(
        [&begun, &ended].map(|object| object["status"]["lastHandledReconcileAt"].as_str()),
        [None, Some("now")]
    );
    assert_eq!(pair.h.status_of(GATE).await.as_deref(), Some("True"));
    let lists = |proxy: &Proxy| proxy.seen(Seen::is_pod_list).len();
    assert_eq!([lists(&scene.virt_proxy), lists(&scene.host_proxy)], [2, 2]);

    scene.host.merge(&path, json!({"spec": {"interval": "100ms"}})).await;
    daemon.refreshes(5).await;
    assert_eq!(lists(&scene.virt_proxy), 2);
    assert!(
        scene
            .host
            .call(http::Method::PATCH, &path, MERGE, &json!({"spec": {"interval": "soon"}}))
            .await
            .is_err()
    );
    scene.host.merge(&path, json!({"spec": {"interval": "0s"}})).await;
    assert_eq!(status_of(&with_reason(&scene, &path, "InvalidSpec").await, "Stalled"), Some("True"));
}

#[tokio::test]
async fn ready_names_each_cause_and_nothing_is_written_before_the_first_sync() {
    let scene = Scene::bare().await;
    let path = install_status_resource(&scene).await;
    let pair = scene.pair("web").await;
    scene.virt_proxy.inject(|_| Some(Fault::LoseReply));
    let daemon = scene.spawn(&FLAGS);
    daemon.refreshes(3).await;
    assert_eq!(scene.host.get(&path).await["status"], json!({"observedGeneration": -1}));
    let expect = async |reason, stalled, part: &str| {
        let object = with_reason(&scene, &path, reason).await;
        assert_eq!(kstatus(&object), [Some("False"), Some("False"), Some(stalled)]);
        assert!(text(&find(&object, "Ready").unwrap()["message"]).contains(part), "{object}");
    };

    scene.virt_proxy.heal();
    expect("HandoverMissing", "True", "enable the plugin").await;
    let drifted = async || scene.host.get(&path).await["status"]["summary"]["driftedPods"][0].clone();
    eventually("the drifted pod", async || drifted().await["pod"] == pair.v.id()).await;
    assert!(drifted().await["fields"].as_array().unwrap().contains(&json!("conditions[Ready]")));
    answer_probe(&scene, 502);
    expect("PluginDead", "True", "restart vcluster").await;
    scene.virt_proxy.inject(|_| Some(Fault::LoseReply));
    scene.virt_proxy.cut();
    expect("VirtualUnreachable", "False", &scene.virt_proxy.url).await;
    answer_probe(&scene, 200);
    with_reason(&scene, &path, "InSync").await;

    scene.host_proxy.on_pod_writes(Fault::Answer(500));
    pair.v.set("tenant", GATE, "True").await;
    expect("WritesFailing", "False", "500").await;
    scene.host_proxy.on_pod_writes(Fault::Answer(403));
    expect("WritesRefused", "True", "patch pods/status").await;
    scene.host_proxy.on_pod_writes(Fault::Answer(409));
    expect("LastingDrift", "False", &pair.v.id()).await;
    scene.host_proxy.heal();
    with_reason(&scene, &path, "InSync").await;
}

#[tokio::test]
async fn without_the_crd_sync_goes_on_and_one_warning_says_so() {
    let scene = Scene::new().await;
    scene.host.try_delete(CRD, 0).await.ok();
    eventually("the CRD to be gone", async || scene.host.try_get(CRD).await.is_err()).await;
    grant_status_resource(&scene).await;
    let daemon = scene.daemon(&FLAGS).await;
    round_trip(&scene.pair("web").await, "True").await;
    daemon.refreshes(5).await;

    let path = install_status_resource(&scene).await;
    with_reason(&scene, &path, "InSync").await;
    let warnings = daemon.warnings();
    assert!(warnings.len() == 1 && text(&warnings[0]["message"]).contains("does not exist"), "{warnings:?}");
}

#[tokio::test]
#[ignore = "needs kubectl; .ci/run runs it"]
async fn tools_kubectl_waits_for_ready() {
    let mut scene = Scene::new().await;
    install_status_resource(&scene).await;
    let _daemon = scene.daemon(&FLAGS).await;
    let namespace = scene.host_namespace.clone();
    let mut wait =
        command("kubectl", &["wait", "--for=condition=Ready", "podstatussync/main", "--timeout=60s"]);
    wait.env("KUBECONFIG", scene.lab().host.write_kubeconfig("admin", &namespace))
        .arg("--cache-dir")
        .arg(scene.file("cache"));
    let output = run(wait).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
}
