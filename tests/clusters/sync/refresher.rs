//! The refresher and its summary.

use crate::scene::*;

#[tokio::test]
async fn the_summary_counts_every_state_and_spares_pods_that_just_came_or_went() {
    let scene = Scene::new().await;
    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[("", "events", "create get patch")]].concat()).await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let pairs = scene.pairs(5).await;
    round_trip(&pairs[0], "True").await;
    pairs[1].h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    pairs[3].h.delete().await;
    pairs[4].v.delete().await;
    scene.virtual_only(&virtual_pod("new")).await;

    let counts = |summary: &Value| {
        ["pairs", "ready", "not_ready", "finished", "drifted", "missing_on_host", "orphaned_on_host"]
            .map(|count| summary[count].as_u64().unwrap())
    };
    daemon.summary(|summary| counts(summary) == [3, 1, 1, 1, 0, 0, 0]).await;
    let writes = scene.at_rest().await;
    let summary = daemon.summary(|summary| counts(summary) == [3, 1, 1, 1, 0, 2, 1]).await;
    assert_eq!(summary["healthy"], true);
    assert_eq!(summary["first_not_ready"], format!("{}: readiness gate {GATE} is not set", pairs[2].v.id()));

    // Missing pods are reported, to their tenant too, and not acted on.
    assert_eq!(scene.writes(), writes);
    event_on(&pairs[3].v, "HostPodMissing").await;
}

#[tokio::test]
async fn it_heals_what_a_silent_watch_missed_and_reads_only_doubtful_pods() {
    let scene = Scene::new().await;
    let [waiting, ready, finished] = scene.pairs(3).await.try_into().ok().unwrap();
    ready.h.set("kubelet", "Ready", "True").await;
    finished.h.patch("kubelet", json!({"phase": "Failed"})).await;
    let daemon = scene.daemon(&["--refresh-interval=2s"]).await;
    daemon.summary(|summary| summary["not_ready"] == 1).await;
    scene.at_rest().await;

    // A new leader reads each pod that it writes before its watches have caught up.
    let since = std::time::Instant::now();
    // The watch's own connection is the only one that stays silent.
    scene.host_proxy.silence();
    waiting.h.set("kubelet", "Ready", "True").await;
    waiting.v.shows("Ready", "True").await;
    assert_eq!(scene.host_proxy.seen(Seen::is_pod_list).len(), 1, "a relist healed it instead");
    for (proxy, pod) in [(&scene.host_proxy, &waiting.h), (&scene.virt_proxy, &waiting.v)] {
        let reads = proxy.seen(|request| request.verb == "get" && request.at > since);
        assert!(!reads.is_empty() && reads.iter().all(|read| read.path == pod.path()), "{reads:?}");
    }
}

#[tokio::test]
async fn second_looks_keep_to_their_rate_and_reach_every_pod() {
    let scene = Scene::new().await;
    let pairs = scene.pairs(50).await;
    let daemon = scene.daemon(&["--refresh-interval=100ms"]).await;
    // A new leader reads each pod that it writes, so the reads are counted for a second one, which has nothing to write.
    scene.at_rest().await;
    daemon.process.signal(Signal::TERM);
    let _daemon = scene.daemon(&["--refresh-interval=1s"]).await;
    let started = std::time::Instant::now();
    let reads = || {
        let is_of_a_pair = |request: &Seen| pairs.iter().any(|pair| request.path == pair.h.path());
        scene
            .host_proxy
            .seen(|request| request.verb == "get" && request.at > started && is_of_a_pair(request))
    };
    let is_read = |pair: &Pair| reads().iter().any(|read| read.path == pair.h.path());
    eventually("every pod to be read", async || pairs.iter().all(is_read)).await;
    let (count, took) = (reads().len(), started.elapsed());
    assert!(count as f64 <= 41.0 + took.as_secs_f64() / 1.5, "{count} reads in {took:?}");
}
