//! Starting, stopping and being killed.

use tokio::sync::watch;

use crate::scene::*;

#[tokio::test]
async fn it_says_what_it_connected_to_and_syncs() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    round_trip(&scene.pair("web").await, "True").await;
    let mut servers: Vec<_> = daemon
        .logged("connected")
        .iter()
        .map(|e| [&e["cluster"], &e["server"]].map(|v| text(v).to_owned()))
        .collect();
    servers.sort();
    assert_eq!(servers, [["host", &scene.host_proxy.url], ["virtual", &scene.virt_proxy.url]]);
    assert_eq!(daemon.logs_once("syncing pod status").await["mode"], "writing");
}

#[tokio::test]
async fn sigterm_drains_the_queue_and_a_second_signal_does_not_wait() {
    for second_signal in [false, true] {
        let scene = Scene::new().await;
        let pairs = scene.pairs(3).await;
        let mut daemon = scene.daemon(&["--workers=1"]).await;
        let (release, released) = watch::channel(false);
        scene.host_proxy.on_pod_writes(Fault::HoldUntil(released));
        scene.all_virtual("Ready", "False").await;
        for pair in &pairs {
            pair.v.set("tenant", GATE, "True").await;
        }
        eventually("a full queue", async || daemon.metric(r#"queue_depth{direction="down"}"#).await == 3.0)
            .await;
        daemon.process.signal(Signal::TERM);
        daemon.logs_once("draining").await;
        if second_signal {
            daemon.process.signal(Signal::INT);
        } else {
            release.send_replace(true);
        }
        assert_eq!(daemon.process.exited().await.code(), Some(0));
        assert_eq!(daemon.logged("without draining").len(), usize::from(second_signal));
        assert_eq!(daemon.logged("pushed a condition").len(), if second_signal { 0 } else { 3 });
    }
}

#[tokio::test]
async fn after_kill_9_in_a_burst_it_converges_and_another_restart_changes_nothing() {
    let scene = Scene::new().await;
    let pairs = scene.pairs(60).await;
    for pair in &pairs {
        pair.v.set("tenant", GATE, "True").await;
    }
    let daemon = scene.daemon(&["--host-qps=20", "--host-burst=1"]).await;
    eventually("a part of the burst", async || scene.writes()[1] > 5).await;
    drop(daemon);
    assert!(scene.writes()[1] < 60);

    let daemon = scene.daemon(&[]).await;
    tokio::join!(scene.all_host(GATE, "True"), scene.all_virtual("Ready", "False"));
    let writes = scene.at_rest().await;
    drop(daemon);
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    daemon.refreshes(3).await;
    assert_eq!(scene.writes(), writes);
}
