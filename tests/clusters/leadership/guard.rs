//! One writer only. The proxy answers the probe here; real_vcluster.rs has the real thing.

use crate::scene::*;

/// Changes both pods, and checks that neither change is copied.
async fn assert_writes_nothing(scene: &Scene, pair: &Pair, status: &str) {
    let before = scene.at_rest().await;
    tokio::join!(pair.v.set("tenant", GATE, status), pair.h.set("kubelet", "Ready", status));
    assert_eq!(scene.at_rest().await, before);
}

#[tokio::test]
async fn it_observes_until_the_hand_over_and_reports_a_dead_plugin() {
    let scene = Scene::bare().await;
    let pair = scene.pair("web").await;
    let daemon = scene.spawn(&["--refresh-interval=200ms"]);
    daemon.logs_once("enable the plugin").await;
    assert_writes_nothing(&scene, &pair, "True").await;
    daemon
        .summary(|s| s["mode"] == "observing" && s["reason"] == "HandoverMissing" && s["drifted"] == 1)
        .await;
    assert_eq!(daemon.admin().await.get("/readyz").await, "ok\n");
    assert_eq!((daemon.warnings().len(), scene.writes()), (1, [0, 0]));

    answer_probe(&scene, 200);
    tokio::join!(pair.h.shows(GATE, "True"), pair.v.shows("Ready", "True"));

    answer_probe(&scene, 502);
    daemon.logs_once("restart vcluster").await;
    daemon.summary(|summary| summary["reason"] == "PluginDead").await;
    // A vcluster without its plugin syncs no pods at all, so it cannot be writing status.
    round_trip(&pair, "False").await;

    answer_probe(&scene, 404);
    daemon.logs_once("has lost the plugin").await;
    assert_writes_nothing(&scene, &pair, "True").await;
}

#[tokio::test]
async fn one_failed_probe_proves_nothing() {
    let scene = Scene::new().await;
    let (daemon, pair) = (scene.daemon(&[]).await, scene.synced("web").await);
    let probes = || scene.virt_proxy.all_seen(Seen::is_probe).len();
    for (fault, status) in [(Fault::Answer(503), "True"), (Fault::Hang, "False"), (Fault::LoseReply, "True")]
    {
        let (fault, before) = (std::sync::Mutex::new(Some(fault)), probes());
        scene
            .virt_proxy
            .inject(move |request| if request.is_probe() { fault.lock().unwrap().take() } else { None });
        eventually("the probe after the failed one", async || probes() > before + 1).await;
        round_trip(&pair, status).await;
    }
    assert_eq!(daemon.warnings(), [] as [Value; 0]);
    assert_eq!((daemon.logged("syncing pod status").len(), daemon.logged("took the Lease").len()), (1, 1));
}

#[tokio::test]
async fn a_sole_writer_needs_no_hand_over_and_uses_the_lease_only_if_told_to() {
    let scene = Scene::bare().await;
    let (first, pair) = (scene.daemon(&["--sole-writer"]).await, scene.pair("web").await);
    round_trip(&pair, "True").await;
    assert_eq!(scene.virt_proxy.all_seen(Seen::is_probe).len(), 0);
    assert_eq!(scene.host_proxy.all_seen(|request| request.path.contains("/leases")).len(), 0);
    drop(first);

    let flags = ["--sole-writer", "--leader-elect"];
    let (leader, standby) = (scene.daemon(&flags).await, scene.spawn(&flags));
    standby.in_mode("standby").await;
    leader.process.signal(Signal::TERM);
    standby.in_mode("writing").await;
    round_trip(&pair, "False").await;
}

#[tokio::test]
async fn one_forbidden_namespace_of_200_holds_up_no_other_and_is_named() {
    let scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let path = install_status_resource(&scene).await;
    let mut namespaces = vec![scene.host_namespace.clone()];
    namespaces.extend((1..200).map(|number| format!("n{number}")));
    scene.host.grant("syncer", None, POD_RIGHTS).await;
    let mut pairs = vec![scene.pair("web").await];
    for name in ["n7", "n199"] {
        pairs.push(Site::prepare(scene.virt.clone(), scene.host.clone(), name, name).await.pair("web").await);
    }
    let forbidden = pairs.remove(1);
    scene.host_proxy.inject(|request| request.path.contains("/namespaces/n7/").then_some(Fault::Answer(403)));
    let daemon = scene.daemon(&["--host-namespace", &namespaces.join(","), "--status-resource=main"]).await;
    for pair in &pairs {
        round_trip(pair, "True").await;
    }
    // No host pod of it is in sight, but it is not stranded.
    scene.virt.merge(&forbidden.v.path(), json!({"metadata": {"finalizers": ["example.com/hold"]}})).await;
    forbidden.v.delete().await;
    // The final status of a deleted host pod waits for the watches to catch up, which one of them never does.
    pairs[1].h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    pairs[1].h.delete().await;
    pairs[1].v.until("the final status", |pod| pod["status"]["phase"] == "Succeeded").await;
    let object = with_reason(&scene, &path, "AccessDenied").await;
    assert!(
        text(&find(&object, "Ready").unwrap()["message"]).starts_with("pods in n7 are not synced"),
        "{object}"
    );
    assert_eq!(daemon.admin().await.get("/readyz").await, "ok\n");
    sleep(3 * SECOND).await;
    assert_eq!(forbidden.v.get().await["status"]["phase"], "Pending");

    scene.host_proxy.heal();
    forbidden.v.shows("Ready", "False").await;
    with_reason(&scene, &path, "InSync").await;
}

#[tokio::test]
async fn after_a_broken_watch_writes_wait_for_a_new_answer() {
    let scene = Scene::bare().await;
    answer_probe(&scene, 200);
    let daemon = scene.spawn(&[]);
    let pair = scene.synced("web").await;
    let probes = || scene.virt_proxy.all_seen(Seen::is_probe).len();
    daemon.summary(|_| true).await;
    let before = probes();
    scene.virt_proxy.inject(|request| request.is_probe().then_some(Fault::Hang));
    scene.virt_proxy.cut();
    eventually("a new probe", async || probes() > before).await;
    assert_writes_nothing(&scene, &pair, "True").await;
    answer_probe(&scene, 200);
    scene.virt_proxy.cut();
    pair.h.shows(GATE, "True").await;
}

#[tokio::test]
async fn one_stock_replica_stops_writes_but_a_tenant_cannot_pose_as_one() {
    let scene = Scene::bare().await;
    answer_probe(&scene, 200);
    scene.host_only(&control_plane_pod("demo-0", "pod-status-syncer")).await;
    let mut impostor = control_plane_pod("impostor", "kubernetes");
    impostor["metadata"]["labels"]["vcluster.loft.sh/managed-by"] = VCLUSTER.into();
    scene.host_only(&impostor).await;
    let daemon = scene.spawn(&[]);
    let pair = scene.synced("web").await;

    let stock = scene.host_only(&control_plane_pod("demo-1", "kubernetes")).await;
    daemon.logs_once("demo-1 lacks the init container").await;
    stock.api.try_delete(&stock.path(), 600).await.unwrap();
    assert_writes_nothing(&scene, &pair, "True").await;
    stock.delete().await;
    pair.h.shows(GATE, "True").await;
}

#[tokio::test]
async fn a_dry_run_says_what_it_would_write_and_writes_nothing_at_all() {
    let scene = Scene::bare().await;
    let pair = scene.pair("web").await;
    pair.v.set("tenant", GATE, "True").await;
    let daemon = scene.spawn(&["--dry-run", "--refresh-interval=200ms"]);
    assert_eq!(daemon.logs_once("would write a condition").await["type"], GATE);
    assert!(text(&daemon.logs_once("would write status").await["fields"]).contains("podIP"));
    daemon.refreshes(5).await;
    assert_eq!(daemon.logged("would write").len(), 2);
    for proxy in [&scene.virt_proxy, &scene.host_proxy] {
        assert_eq!(proxy.all_seen(|request| !matches!(request.verb, "get" | "list" | "watch")).len(), 0);
    }
}

#[tokio::test]
async fn a_stock_replica_that_cannot_run_stops_nothing() {
    let scene = Scene::bare().await;
    answer_probe(&scene, 200);
    let mut pod = control_plane_pod("demo-1", "kubernetes");
    pod["spec"]["nodeName"] = Value::Null;
    let stock = scene.host_only(&pod).await;
    let daemon = scene.spawn(&[]);
    let pair = scene.synced("web").await;

    stock
        .api
        .create(
            &format!("{}/binding", stock.path()),
            json!({"metadata": {"name": "demo-1"}, "target": {"name": "n1"}}),
        )
        .await;
    daemon.in_mode("observing").await;
    let waiting = json!([{"name": "syncer", "state": {"waiting": {"reason": "ImagePullBackOff"}}}]);
    stock.patch("kubelet", json!({"containerStatuses": waiting})).await;
    round_trip(&pair, "True").await;
    stock.patch("kubelet", json!({"containerStatuses": [container_status("syncer")]})).await;
    daemon.in_mode("observing").await;
}

#[tokio::test]
async fn a_stock_replica_on_a_lost_node_stops_nothing_once_it_is_well_past_its_deletion() {
    let scene = Scene::new().await;
    let stock = scene.host_only(&control_plane_pod("demo-1", "kubernetes")).await;
    stock.api.try_delete(&stock.path(), 1).await.unwrap();
    let (daemon, pair) = (scene.spawn(&[]), scene.pair("web").await);
    daemon.in_mode("observing").await;
    round_trip(&pair, "True").await;
    assert!(stock.get().await["metadata"]["deletionTimestamp"].is_string());
}

#[tokio::test]
async fn a_selector_that_matches_no_pod_is_warned_of_and_shows_in_the_summary() {
    let scene = Scene::bare().await;
    answer_probe(&scene, 200);
    let daemon = scene.spawn(&["--refresh-interval=200ms"]);
    assert!(
        text(&daemon.logs_once("no control-plane pod matches").await["selector"]).contains("release=demo")
    );
    daemon.summary(|summary| summary["control_plane_pods"] == 0).await;
    round_trip(&scene.pair("web").await, "True").await;
    scene.host_only(&control_plane_pod("demo-0", "pod-status-syncer")).await;
    daemon.summary(|summary| summary["control_plane_pods"] == 1).await;
    assert_eq!(daemon.warnings().len(), 1);
}
