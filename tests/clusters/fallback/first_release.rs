//! The fallback beside daemons of release 0.1.0, which know nothing of it.

use super::{bench::*, takeover::while_counting};
use crate::{
    scene::*,
    support::{daemon, vcluster::setting},
};

/// What that release's chart puts on the host. Returns the daemon's pod, and the Deployment's path.
async fn install(scene: &Scene, leader_elect: bool) -> (PodRef, String) {
    let labels = json!({"release": "demo-syncer", "app.kubernetes.io/component": "daemon", "app.kubernetes.io/version": "0.1.0"});
    let env = leader_elect.then(|| json!([{"name": "POD_STATUS_SYNCER_LEADER_ELECT", "value": "true"}]));
    let metadata = json!({"name": "s", "labels": labels});
    let pod =
        json!({"metadata": metadata, "spec": {"containers": [{"name": "daemon", "image": "x", "env": env}]}});
    let deployments = format!("/apis/apps/v1/namespaces/{}/deployments", scene.host_namespace);
    let spec = json!({"selector": {"matchLabels": labels}, "template": pod});
    scene.host.create(&deployments, json!({"metadata": metadata, "spec": spec})).await;
    let pod = scene.host_only(&pod).await;
    pod.patch("kubelet", json!({"containerStatuses": [container_status("daemon")]})).await;
    (pod, format!("{deployments}/s"))
}

#[tokio::test]
async fn a_probe_alone_stops_no_fallback_but_a_daemons_pod_does() {
    let bench = Bench::start(scene().await, "").await;
    let pair = bench.synced("web").await;
    let (child, asked) =
        (bench.plugin.child(), || bench.proxies[1].seen(|request| request.verb == "get").len());
    let (before, flood) = (asked(), std::time::Instant::now());
    for query in ["", "?release=x"].repeat(50) {
        assert_eq!(bench.probe(query).await, 409);
    }
    for query in ["", "?release=x"].repeat(200) {
        tokio::time::timeout(SECOND / 200, bench.probe(query)).await.ok();
    }
    assert!(asked() - before <= 2 * (flood.elapsed().as_secs() as usize + 1));
    round_trip(&pair, "True").await;
    assert_eq!(bench.plugin.child(), child);

    let (pod, deployment) = install(&bench, false).await;
    // As a takeover by such a daemon leaves it.
    let lease = format!("{}/pod-status-syncer-demo", leases(&bench));
    eventually("the Lease to be free", async || bench.holder().await.is_empty()).await;
    bench.host.merge(&lease, json!({"spec": {"leaseTransitions": 100}})).await;
    eventually("the daemon to be admitted", async || bench.probe("").await == 200).await;
    pair.h.set("kubelet", "Ready", "False").await;
    pair.v.set("tenant", GATE, "False").await;
    sleep(4 * SECOND).await;
    assert_eq!((bench.holder().await, pair.v.status_of("Ready").await), (String::new(), Some("True".into())));

    // Its rules are not known for as long as its release exists.
    pod.delete().await;
    pair.v.shows("Ready", "False").await;
    bench.plugin.logs_once("upgrade its chart").await;
    sleep(SECOND).await;
    assert_eq!(pair.h.status_of(GATE).await.as_deref(), Some("True"));
    bench.host.delete(&deployment).await;
    pair.h.shows(GATE, "False").await;

    let child = bench.plugin.child();
    assert_eq!(bench.probe("").await, 409);
    sleep(2 * SECOND).await;
    assert_eq!(bench.plugin.child(), child);
}

#[tokio::test]
#[ignore = "needs FIRST_RELEASE_BIN; see docs/testing.md"]
async fn the_real_first_release_never_writes_beside_the_fallback() {
    for leader_elect in [true, false] {
        let bench = Bench::start(scene().await, "").await;
        let pair = bench.synced("web").await;
        let changes = async {
            let mut command = daemon::command(
                setting("FIRST_RELEASE_BIN"),
                "run",
                &bench.file("virtual"),
                &bench.file("host"),
            );
            let mut daemon = Daemon::spawn(command.args(leader_elect.then_some("--leader-elect")));
            assert!(
                text(&daemon.logs_once("cannot confirm the hand-over").await["error"])
                    .contains("has a fallback")
            );
            assert_eq!(bench.writers(), ["fallback"]);

            let (pod, deployment) = install(&bench, leader_elect).await;
            daemon.in_mode("writing").await;
            sleep(12 * SECOND).await;
            daemon.process.signal(Signal::TERM);
            daemon.process.exited().await;
            pod.delete().await;
            bench.host.delete(&deployment).await;
            bench.fallback_leads().await;
        };
        while_counting(&pair, changes).await;
        assert_eq!(bench.writers(), ["fallback", "daemon", "fallback"], "leader election: {leader_elect}");
    }
}
