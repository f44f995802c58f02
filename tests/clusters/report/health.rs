//! What the daemon says of the vcluster as a whole: its state, the heartbeat, and whether anything writes.

use k8s_openapi::jiff::Timestamp;

use crate::{cli::wait::with_workload, scene::*};

const WORKLOAD_RIGHTS: (&str, &str, &str) = ("apps", "statefulsets", "get");

async fn in_state(daemon: &Daemon, state: &str) {
    daemon.summary(|summary| summary["state"] == state).await;
    assert_eq!(daemon.metric(&format!("state{{state=\"{state}\"}}")).await, 1.0);
}

#[tokio::test]
async fn only_a_vcluster_whose_status_stands_still_is_frozen() {
    let (scene, workload) = with_workload("statefulsets", VCLUSTER, 1).await;
    scene.grant_on_host(&[WORKLOAD_RIGHTS]).await;
    let stock = scene.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    let daemon = scene.spawn(&["--leader-elect"]);
    in_state(&daemon, "not-adopted").await;
    let adopted = scene.host_only(&control_plane_pod("demo-1", "pod-status-syncer")).await;
    in_state(&daemon, "rolling-out").await;
    stock.delete().await;
    answer_probe(&scene, 200);
    in_state(&daemon, "syncing").await;
    answer_probe(&scene, 502);
    in_state(&daemon, "frozen").await;

    scene.virt_proxy.inject(|_| Some(Fault::LoseReply));
    scene.virt_proxy.cut();
    scene.host.merge(&workload, json!({"spec": {"replicas": 0}})).await;
    adopted.delete().await;
    in_state(&daemon, "scaled-to-zero").await;
    daemon.summary(|summary| summary["reason"] == "VirtualUnreachable").await;
    // A new pod is ready though it cannot list, or `helm upgrade --wait` would time out.
    for flag in ["--leader-elect", "--wait-for-control-plane", "--sole-writer"] {
        let new = scene.spawn(&[flag]);
        eventually(flag, async || new.admin().await.try_get("/readyz").await.is_ok()).await;
        assert_eq!(new.metric("state{state=\"scaled-to-zero\"}").await, 1.0);
    }

    // vcluster comes back without the plugin.
    scene.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    scene.virt_proxy.heal();
    daemon.logs_once("has lost the plugin").await;
    in_state(&daemon, "lost").await;
    assert!(!daemon.process.log().contains("--sole-writer"));
}

#[tokio::test]
async fn the_heartbeat_names_the_writer_and_goes_on_while_nothing_else_changes() {
    let scene = Scene::new().await;
    let path = install_status_resource(&scene).await;
    let mut command = scene.command("run", &["--status-resource=main", "--refresh-interval=1s"]);
    let daemon = Daemon::spawn(command.env("HOSTNAME", "s-1"));
    daemon.refreshes(3).await;
    let writes = || scene.host_proxy.seen(|request| request.verb == "patch").len();
    let (first, written) = (scene.host.get(&path).await["status"].take(), writes());
    assert_eq!([&first["writer"], &first["state"]], ["daemon/s-1", "syncing"]);
    let second = |time: &Value| text(time).parse::<Timestamp>().unwrap().as_second();
    assert_eq!(second(&first["staleTime"]) - second(&first["heartbeatTime"]), 90);

    let next = within(60 * SECOND, "a heartbeat", async || {
        Some(scene.host.get(&path).await["status"].take()).filter(|status| *status != first)
    })
    .await;
    assert!(second(&next["heartbeatTime"]) - second(&first["heartbeatTime"]) >= 30);
    assert_eq!((&next["conditions"], writes()), (&first["conditions"], written + 1));
}

#[tokio::test]
async fn wait_for_writer_fails_only_if_the_hand_over_is_on_and_nothing_writes() {
    let (scene, _) = with_workload("statefulsets", VCLUSTER, 1).await;
    scene.grant_on_host(&[WORKLOAD_RIGHTS]).await;
    scene.host_only(&control_plane_pod("demo-0", "pod-status-syncer")).await;
    async fn expect(scene: &Scene, code: i32, part: &str) {
        let timeout = if code == 0 { "--timeout=60s" } else { "--timeout=3s" };
        let output = scene
            .run("wait", &["--for-writer", "--skip-control-plane-lease", "--poll-interval=200ms", timeout])
            .await;
        assert!(
            output.code == code && output.stderr.lines().last().unwrap().contains(part),
            "{}",
            output.stderr
        );
    }
    expect(&scene, 0, "has not handed over").await;
    answer_probe(&scene, 200);
    expect(&scene, 1, "nothing writes it").await;

    // This one holds the Lease, and is not handed over to.
    let mut scene = scene;
    let direct = Proxy::start(&scene.lab().virt).await;
    direct.set_plugin(false);
    let mut observer = scene.spawn(&["--leader-elect", "--virtual-server", &direct.url]);
    observer.in_mode("observing").await;
    expect(&scene, 1, "nothing writes it").await;
    direct.inject(|request| request.is_probe().then_some(Fault::Answer(200)));
    expect(&scene, 0, "daemon/").await;

    let pair = scene.synced("web").await;
    let rights = [POD_RIGHTS[0], LEASE_RIGHTS, WORKLOAD_RIGHTS];
    scene.host.grant("syncer", Some(&scene.host_namespace), &rights).await;
    sleep(SECOND).await;
    pair.v.set("tenant", GATE, "True").await;
    observer.summary(|summary| summary["state"] == "frozen" && summary["reason"] == "WritesRefused").await;
    sleep(3 * SECOND).await;
    expect(&scene, 1, "nothing writes it").await;
    scene.grant_on_host(&[WORKLOAD_RIGHTS]).await;
    expect(&scene, 0, "daemon/").await;
    in_state(&observer, "syncing").await;
    observer.process.signal(Signal::TERM);
    observer.process.exited().await;
    expect(&scene, 1, "nothing writes it").await;

    grant_printed_rights(&scene, &scene.host_namespace).await;
    let bench = BesidePlugin::start(scene, "").await;
    expect(&bench, 0, "fallback/demo-0").await;
}

#[tokio::test]
async fn upward_only_needs_no_right_to_write_host_pods() {
    let scene = Scene::new().await;
    scene.host.grant("syncer", Some(&scene.host_namespace), &[POD_RIGHTS[0], LEASE_RIGHTS]).await;
    let daemon = scene.daemon(&["--upward-only", "--refresh-interval=200ms"]).await;
    let pair = scene.synced("web").await;
    pair.v.set("tenant", GATE, "True").await;
    pair.h.set("kubelet", "Ready", "True").await;
    assert_eq!(status_of(&pair.v.shows("Ready", "True").await, GATE), Some("True"));
    daemon.refreshes(8).await;
    daemon.summary(|summary| summary["reason"] == "InSync" && summary["drifted"] == 0).await;
    assert_eq!((scene.writes()[1], scene.run("status", &["--upward-only"]).await.code), (0, 0));
}
