//! Overloaded servers, rival writers and hot pods.

use std::time::Instant;

use crate::scene::*;

async fn set_all_gates(pairs: &[Pair], status: &str) {
    futures::future::join_all(pairs.iter().map(|pair| pair.v.set("tenant", GATE, status))).await;
}

#[tokio::test]
async fn retry_after_pauses_every_write() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&["--workers=4"]).await;
    let pairs = scene.pairs(30).await;
    scene.at_rest().await;
    scene.host_proxy.on_pod_writes(Fault::TooManyRequests { retry_after: 2 });
    let started = Instant::now();
    set_all_gates(&pairs, "True").await;
    sleep(5 * SECOND).await;
    let sent = scene.writes()[1] as u64;
    assert!((1..=4 * (1 + started.elapsed().as_secs() / 2)).contains(&sent), "{sent} writes");
    scene.host_proxy.heal();
    scene.all_host(GATE, "True").await;
}

#[tokio::test]
async fn server_errors_are_retried_at_a_bounded_rate() {
    let scene = Scene::new().await;
    let pairs = scene.pairs(100).await;
    // Slow answers and one worker make the queue longer than the first backoff.
    scene.virt_proxy.inject(|request| {
        request.is_pod_write().then(|| {
            std::thread::sleep(SECOND / 200);
            Fault::Answer(503)
        })
    });
    let started = Instant::now();
    let daemon = scene.daemon(&["--refresh-interval=500ms", "--workers=1"]).await;
    eventually("every first attempt", async || scene.writes()[0] >= 100).await;
    sleep(3 * SECOND).await;
    let sent = scene.writes()[0] as f64;
    assert!(sent <= 132.0 + 10.0 * started.elapsed().as_secs_f64(), "{sent} writes");
    scene.virt_proxy.heal();
    scene.all_virtual("Ready", "False").await;
    round_trip(&pairs[0], "True").await;
    assert_eq!(daemon.logged("cannot write").len(), 1);
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_does_no_harm() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let pair = scene.synced("web").await;
    pair.h.set("auditor", "audit", "True").await;
    scene.virt_proxy.on_pod_writes(Fault::LoseReply);
    scene.host_proxy.on_pod_writes(Fault::LoseReply);
    for status in ["True", "False", "True"] {
        round_trip(&pair, status).await;
    }
    scene.at_rest().await;
    assert_eq!(scene.host_proxy.seen(|request| request.is_pod_write() && request.code == Some(200)).len(), 3);
    assert_eq!(pair.h.status_of("audit").await.as_deref(), Some("True"));
    daemon.summary(|summary| summary["failing"] == 0 && summary["healthy"] == true).await;
}

#[tokio::test]
async fn a_rival_is_named_and_backed_off_from_but_a_flipping_tenant_is_not() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms", "--tenant-condition", GATE]).await;
    let (contested, calm) = (scene.synced("contested").await, scene.synced("calm").await);
    for status in ["True", "False"].repeat(15) {
        calm.v.set("tenant", GATE, status).await;
        calm.h.shows(GATE, status).await;
    }
    assert_eq!(daemon.warnings(), [] as [Value; 0]);

    contested.v.set("tenant", GATE, "True").await;
    let mut undone = 0;
    let rival = async {
        loop {
            contested.h.shows(GATE, "True").await;
            contested.h.set("stubborn-operator", GATE, "False").await;
            undone += 1;
        }
    };
    let started = Instant::now();
    let watcher = async {
        let warning = daemon.logs_once("keeps undoing").await;
        assert_eq!([&warning["rival"], &warning["pod"]], ["stubborn-operator", &contested.v.id()]);
        daemon.summary(|summary| summary["reason"] == "LastingDrift").await;
        round_trip(&calm, "True").await;
        sleep(3 * SECOND).await;
    };
    tokio::select! { () = rival => {}, () = watcher => {} }
    assert!(
        f64::from(undone) <= 4.0 + (1.0 + started.elapsed().as_secs_f64() / 0.75).log2(),
        "{undone} rounds"
    );
    contested.h.shows(GATE, "True").await;
    assert_eq!(daemon.logged("keeps undoing").len(), 1);
}

#[tokio::test]
async fn a_hot_pod_coalesces_keeps_to_host_qps_and_starves_no_other() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&["--host-qps=10", "--host-burst=2"]).await;
    let pairs = scene.pairs(6).await;
    let (hot, others) = pairs.split_first().unwrap();
    let mut changes = 0;
    let flip = async {
        let mut ticks = tokio::time::interval(SECOND / 100);
        loop {
            ticks.tick().await;
            changes += 1;
            hot.v.set("tenant", GATE, &format!("Value{changes}")).await;
        }
    };
    let meanwhile = async {
        sleep(2 * SECOND).await;
        set_all_gates(others, "True").await;
        futures::future::join_all(others.iter().map(|pair| pair.h.shows(GATE, "True"))).await;
    };
    tokio::select! { () = flip => {}, () = meanwhile => {} }
    scene.at_rest().await;
    assert_eq!(hot.h.status_of(GATE).await, hot.v.status_of(GATE).await);

    let requests = scene.host_proxy.seen(|request| request.path.contains("/pods/"));
    let span = requests.last().unwrap().at - requests[0].at;
    assert!(
        requests.len() as f64 <= 3.0 + 10.0 * span.as_secs_f64(),
        "{} requests in {span:?}",
        requests.len()
    );
    assert!(scene.writes()[1] < changes, "{:?} writes for {changes} changes", scene.writes());
}

/// Each upward write to a pod that keeps changing first reads the host pod, and that counts against `--host-qps`.
#[tokio::test]
async fn upward_writes_that_keep_failing_leave_host_qps_for_downward_ones() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&["--host-qps=5", "--host-burst=1"]).await;
    let (hot, calm) = (scene.synced("hot").await, scene.synced("calm").await);
    scene.virt_proxy.on_pod_writes(Fault::Answer(409));
    hot.h.set("kubelet", "Ready", "Unknown").await;
    let change = async {
        for number in 0.. {
            hot.v.set("tenant", "Initialized", &number.to_string()).await;
            sleep(SECOND / 50).await;
        }
    };
    let meanwhile = async {
        sleep(SECOND).await;
        calm.v.set("tenant", GATE, "True").await;
        calm.h.shows(GATE, "True").await;
    };
    tokio::select! { () = change => {}, () = meanwhile => {} }
}

#[tokio::test]
async fn pods_whose_writes_hang_cannot_keep_every_worker() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--workers=4"]).await;
    let (stuck, sound) = (scene.pairs(4).await, scene.synced("sound").await);
    let hangs = |request: &Seen| request.is_pod_write() && request.path.contains("/pod-");
    scene.host_proxy.inject(move |request| hangs(request).then_some(Fault::Hang));
    set_all_gates(&stuck, "True").await;
    eventually("the first retry", async || scene.host_proxy.seen(hangs).len() > 4).await;
    sleep(SECOND).await;
    round_trip(&sound, "True").await;
    let timed_out = daemon.metric(r#"writes_total{direction="down",outcome="error"}"#).await;
    assert_eq!((timed_out, scene.host_proxy.seen(hangs).len()), (4.0, 5));
}

#[tokio::test]
async fn hoarded_connections_to_the_admin_port_are_dropped() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let address = text(&daemon.logs_once("starting").await["admin_address"]).to_owned();
    let mut hoard = Vec::new();
    for _ in 0..200 {
        hoard.push(tokio::net::TcpStream::connect(&address).await.unwrap());
        hoard.last_mut().unwrap().write_all(b"GET /healthz HTTP/1.1\r\nX: ").await.unwrap();
    }
    assert_eq!(daemon.admin().await.get("/healthz").await, "ok\n");
    let closed = tokio::time::timeout(10 * SECOND, hoard[0].read(&mut [0])).await;
    assert!(matches!(closed, Ok(Ok(0) | Err(_))), "{closed:?}");
}
