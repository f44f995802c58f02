//! A slow world: backlogs, hanging webhooks, shed requests, and readers that do not read.

use std::{
    process::Stdio,
    sync::atomic::{AtomicUsize, Ordering},
    time::Instant,
};

use futures::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{scene::*, support::process::free_port};

fn noise(bytes: usize) -> String {
    std::iter::repeat_with(fastrand::alphanumeric).take(bytes).collect()
}

fn small_pod(name: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {}}, "spec": {"containers": [{"name": "app", "image": "x"}]}})
}

async fn break_the_host_watch(scene: &Scene) {
    let lists = || scene.host_proxy.seen(Seen::is_pod_list).len();
    let before = lists();
    scene.host_proxy.inject(|_| Some(Fault::Answer(502)));
    scene.host_proxy.cut();
    eventually("a relist to fail", async || lists() > before).await;
}

async fn succeed_and_vanish(Pair { h, .. }: &Pair) {
    h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    h.delete().await;
}

#[tokio::test]
async fn a_last_status_arrives_though_its_replay_is_refused() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let refusals = [
        (Fault::TooManyRequests { retry_after: 1 }, 1),
        (Fault::Answer(503), 1),
        (Fault::Answer(500), 4),
        (Fault::LoseReply, 1),
    ];
    for (number, (fault, times)) in refusals.into_iter().enumerate() {
        let job = scene.synced(&format!("job-{number}")).await;
        break_the_host_watch(&scene).await;
        succeed_and_vanish(&job).await;
        let refused = AtomicUsize::new(0);
        scene.host_proxy.inject(move |request| {
            (request.verb == "watch" && refused.fetch_add(1, Ordering::Relaxed) < times)
                .then(|| fault.clone())
        });
        job.v.until("the last status", |pod| pod["status"]["phase"] == "Succeeded").await;
    }
}

#[tokio::test]
async fn a_last_status_arrives_from_behind_1600_changes_to_large_pods() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let (job, mut large) = (scene.synced("job").await, Vec::new());
    for number in 0..8 {
        let pad = |h: &mut Value| h["metadata"]["annotations"]["pad"] = noise(50_000).into();
        large.push(scene.custom_pair(&small_pod(&format!("large-{number}")), pad).await);
    }
    scene.at_rest().await;
    break_the_host_watch(&scene).await;
    let churn = stream::iter(&large).for_each_concurrent(None, async |pair| {
        for change in 0..200 {
            pair.h.try_patch("kubelet", MERGE, json!({"message": change.to_string()})).await.unwrap();
        }
    });
    churn.await;
    succeed_and_vanish(&job).await;
    scene.host_proxy.heal();
    job.v.until("the last status", |pod| pod["status"]["phase"] == "Succeeded").await;
}

#[tokio::test]
async fn a_write_lands_behind_a_webhook_that_hangs_and_the_reason_names_slow_writes() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let Pair { v, h } = scene.synced("web").await;
    let never_answers = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let webhooks = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";
    let webhook = json!({"name": "hangs.example.com", "failurePolicy": "Ignore", "sideEffects": "None",
        "admissionReviewVersions": ["v1"], "clientConfig": {"url": format!("https://{}", never_answers.local_addr().unwrap())},
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": scene.host_namespace}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods/status"]}]});
    scene
        .host
        .create(webhooks, json!({"metadata": {"name": scene.host_namespace}, "webhooks": [webhook]}))
        .await;
    let hangs = async || tokio::time::timeout(2 * SECOND, h.patch("kubelet", json!({}))).await.is_err();
    eventually("the webhook to hold", hangs).await;

    v.set("tenant", GATE, "True").await;
    daemon.summary(|summary| summary["reason"] == "WritesSlow").await;
    h.shows(GATE, "True").await;
    assert_eq!(scene.at_rest().await[1], 1);
    let summaries = daemon.logged("summary");
    let mut reasons: Vec<_> = summaries
        .iter()
        .map(|summary| text(&summary["reason"]))
        .skip_while(|reason| *reason == "Starting")
        .collect();
    reasons.dedup();
    // Both take 5 s, and the drift begins a moment before the write.
    assert!(
        matches!(reasons[..], ["InSync", "WritesSlow"] | ["InSync", "LastingDrift", "WritesSlow"]),
        "{reasons:?}"
    );

    scene.host.delete(&format!("{webhooks}/{}", scene.host_namespace)).await;
    eventually("the webhook to go", async || !hangs().await).await;
    v.set("tenant", GATE, "False").await;
    daemon.summary(|summary| summary["reason"] == "InSync").await;
}

#[tokio::test]
async fn with_every_fifth_request_shed_3000_pods_are_still_listed() {
    let mut scene = Scene::new().await;
    scene.spoil();
    let create = async |number| drop(scene.virtual_only(&small_pod(&format!("pod-{number}"))).await);
    stream::iter(0..3000).for_each_concurrent(16, create).await;
    let pair = scene.pair("web").await;
    for (fault, status) in
        [(Fault::TooManyRequests { retry_after: 1 }, "True"), (Fault::Answer(503), "False")]
    {
        let requests = AtomicUsize::new(0);
        scene
            .virt_proxy
            .inject(move |_| (requests.fetch_add(1, Ordering::Relaxed) % 5 == 4).then(|| fault.clone()));
        let lists = || scene.virt_proxy.seen(Seen::is_pod_list).len();
        let before = lists();
        let _daemon = scene.daemon(&[]).await;
        assert_eq!(lists() - before, 8, "seven pages, one of them twice");
        round_trip(&pair, status).await;
        let Output { code, stderr, .. } = scene.run("status", &[]).await;
        assert_eq!(code, 0, "{stderr}");
    }
}

#[tokio::test]
async fn after_one_timeout_status_waits_before_no_later_page() {
    let mut scene = Scene::new().await;
    scene.spoil();
    let create = async |number| drop(scene.virtual_only(&small_pod(&format!("pod-{number}"))).await);
    stream::iter(0..1001).for_each_concurrent(16, create).await;
    scene.virt_proxy.inject(|request| request.is_probe().then_some(Fault::Hang));
    scene.run("status", &[]).await;
    let pages = scene.virt_proxy.seen(Seen::is_pod_list);
    assert_eq!(pages.len(), 3);
    assert!(pages[2].at - pages[0].at < 4 * SECOND, "{:?}", pages[2].at - pages[0].at);
}

#[tokio::test]
async fn a_change_does_not_wait_for_a_long_relist_of_its_target() {
    let mut scene = Scene::new().await;
    scene.spoil();
    let create = async |number| drop(scene.custom_pair(&small_pod(&format!("pod-{number}")), |_| {}).await);
    stream::iter(0..501).for_each_concurrent(16, create).await;
    let _daemon = scene.daemon(&[]).await;
    // On the second page.
    let Pair { v, h } = scene.synced("web").await;
    for (proxy, source, target, kind) in
        [(&scene.host_proxy, &v, &h, GATE), (&scene.virt_proxy, &h, &v, "Ready")]
    {
        proxy.inject(|request| request.is_later_page.then_some(Fault::Hang));
        let pages = || proxy.seen(|request| request.is_later_page).len();
        let before = pages();
        proxy.cut();
        eventually("the second page", async || pages() > before).await;
        let reads = || proxy.seen(|request| request.verb == "get" && request.path == target.path()).len();
        let before = reads();
        for status in ["False", "True"] {
            source
                .patch("someone", json!({"conditions": [{"type": kind, "status": status, "reason": status}]}))
                .await;
            target.until(status, |pod| find(pod, kind).is_some_and(|found| found["reason"] == status)).await;
        }
        assert_eq!(reads() - before, 1, "the cached pod may be from before a restore, but only at first");
        proxy.heal();
        proxy.cut();
        round_trip(&Pair { v: v.clone(), h: h.clone() }, "False").await;
        // A pod does not become Ready while its gate is False.
        v.set("tenant", GATE, "True").await;
    }
}

#[tokio::test]
async fn sync_and_sigterm_work_while_nobody_reads_the_log() {
    let scene = Scene::new().await;
    let address = format!("127.0.0.1:{}", free_port());
    // At `info`, most lines about one pod would be left out.
    let flags = ["--admin-address", &address, "--log-level=debug"];
    let mut command = tokio::process::Command::from(scene.command("run", &flags));
    let mut daemon =
        command.stderr(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let (Pair { v, h }, admin) = (scene.synced("web").await, Api::plain(&format!("http://{address}")));
    for round in 0..90 {
        let conditions: Vec<_> =
            (0..60).map(|number| condition(&format!("c{number}"), &round.to_string())).collect();
        v.patch("tenant", json!({"conditions": conditions})).await;
        h.shows("c0", &round.to_string()).await;
    }
    assert_eq!(admin.get("/healthz").await, "ok\n");
    let metrics = admin.get("/metrics").await;
    let dropped = text(&metrics)
        .lines()
        .find_map(|line| line.strip_prefix("pod_status_syncer_log_lines_dropped_total "));
    assert!(dropped.unwrap().parse::<u32>().unwrap() > 0);

    let pid = rustix::process::Pid::from_raw(daemon.id().unwrap() as i32).unwrap();
    rustix::process::kill_process(pid, Signal::TERM).unwrap();
    assert_eq!(tokio::time::timeout(30 * SECOND, daemon.wait()).await.unwrap().unwrap().code(), Some(0));
}

#[tokio::test]
async fn a_huge_pod_stays_when_it_changes_and_a_skipped_one_is_reported_is_left_to_the_fallback_and_comes_back()
 {
    let mut scene = scene_for_plugin().await;
    scene.spoil();
    let scene = BesidePlugin::start(scene, "").await;
    let daemon = scene.daemon(&["--refresh-interval=3s"]).await;
    let mut pairs = Vec::new();
    for number in 0..33 {
        let pair = scene.custom_pair(&small_pod(&format!("pod-{number:02}")), |_| {}).await;
        pair.v
            .patch(
                "tenant",
                json!({"conditions": [{"type": "huge", "status": "True", "message": noise(1 << 20)}]}),
            )
            .await;
        pair.h.shows("huge", "True").await;
        pairs.push(pair);
    }
    let (held, skipped) = (&pairs[0], &pairs[32]);
    let summary = daemon.summary(|summary| summary["skipped"] == 1 && summary["drifted"] == 0).await;
    assert_eq!(
        json!([summary["first_skipped"], summary["orphaned_on_host"], summary["pairs"], summary["reason"]]),
        json!([skipped.v.id(), 0, 32, "PodsSkipped"])
    );

    held.v.api.merge(&held.v.path(), json!({"metadata": {"labels": {"new": "label"}}})).await;
    round_trip(held, "True").await;
    round_trip(skipped, "True").await;
    assert_eq!(daemon.logged("skipping a pod").len(), 1);

    // What is left of the budget goes to smaller pods, until an ordinary pod's termination messages do not fit.
    for (number, kib) in [128, 64, 32, 16, 16, 12, 12, 10, 10, 9, 9].into_iter().enumerate() {
        let (v, _) = scene.virtual_only(&small_pod(&format!("filler-{number}"))).await;
        v.patch("tenant", json!({"message": noise(kib << 10)})).await;
    }
    for vanishes in [false, true] {
        let Pair { v, h } = scene.synced(&format!("job-{vanishes}")).await;
        let mut container = container_status("app");
        for state in ["state", "lastState"] {
            container[state] = json!({"terminated": {"exitCode": 0, "message": noise(12 << 10)}});
        }
        let end = json!({"phase": "Succeeded", "conditions": [condition("Ready", "Unknown")], "containerStatuses": [container]});
        let on_h = h.patch("kubelet", end).await;
        if vanishes {
            h.delete().await;
        }
        v.until("the final status", |pod| pod["status"] == on_h["status"]).await;
        let is_skipped = async || daemon.logged("skipping a pod").iter().any(|line| line["pod"] == h.id());
        eventually("the daemon to skip the host pod", is_skipped).await;
    }
    let writes = scene.at_rest().await;
    daemon.refreshes(1).await;
    assert_eq!(scene.writes(), writes);

    for pair in &pairs[..2] {
        pair.v.delete().await;
    }
    daemon.summary(|summary| summary["skipped"] == 0 && summary["reason"] == "InSync").await;
}

#[tokio::test]
async fn connections_that_pipeline_requests_get_a_bounded_share() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let pair = scene.synced("web").await;
    let address = text(&daemon.logs_once("starting").await["admin_address"]).to_owned();
    let (started, replies) = (Instant::now(), AtomicUsize::new(0));
    let flood = stream::iter(0..128).for_each_concurrent(None, async |_| {
        let mut socket = tokio::net::TcpStream::connect(&address).await.unwrap();
        socket.write_all(&b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n".repeat(1000)).await.unwrap();
        let mut buffer = vec![0; 64 << 10];
        while let Ok(bytes @ 1..) = socket.read(&mut buffer).await {
            replies.fetch_add(
                memchr::memmem::find_iter(&buffer[..bytes], b"HTTP/1.1 200").count(),
                Ordering::Relaxed,
            );
        }
    });
    let sync = async {
        eventually("the flood to begin", async || replies.load(Ordering::Relaxed) > 256).await;
        for status in ["True", "False"].repeat(10) {
            round_trip(&pair, status).await;
        }
    };
    tokio::select! { () = flood => panic!("the connections were closed"), () = sync => {} }
    assert!(replies.into_inner() as f64 <= 1.0 + 100.0 * started.elapsed().as_secs_f64());

    // Nor does a new connection for each request get more.
    let started = Instant::now();
    let scrapes = stream::iter(0..300).for_each_concurrent(32, async |_| {
        let (mut socket, mut reply) = (tokio::net::TcpStream::connect(&address).await.unwrap(), Vec::new());
        socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
        socket.read_to_end(&mut reply).await.unwrap();
        assert!(reply.starts_with(b"HTTP/1.0 200"));
    });
    scrapes.await;
    assert!(300.0 <= 1.0 + 100.0 * started.elapsed().as_secs_f64());
}

#[tokio::test]
async fn a_webhooks_429_holds_up_its_own_pod_alone() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let (refused, sound) = (scene.synced("refused").await, scene.synced("sound").await);
    let body = json!({"message": "admission webhook \"limit.example.com\" denied the request: later",
        "details": {"causes": [{"field": "status.conditions"}]}});
    let is_refused = |request: &Seen| request.is_pod_write() && request.path.contains("/refused");
    scene.virt_proxy.inject(move |request| {
        is_refused(request).then(|| Fault::Refuse { code: 429, retry_after: 3600, body: body.clone() })
    });
    let before = scene.virt_proxy.seen(is_refused).len();
    refused.h.set("kubelet", "Ready", "True").await;
    scene.at_rest().await;
    // A pause of all writes would last a minute.
    tokio::time::timeout(40 * SECOND, round_trip(&sound, "True")).await.unwrap();
    assert_eq!(scene.virt_proxy.seen(is_refused).len(), before + 1);
}

#[tokio::test]
async fn a_failed_claim_read_stops_counting_when_the_claim_goes() {
    let scene = Scene::newest().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let mut pod = virtual_pod("web");
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimTemplateName": "t"}]);
    let Pair { h, .. } = scene.custom_pair(&pod, |_| {}).await;
    h.patch("kubelet", json!({"resourceClaimStatuses": [{"name": "gpu", "resourceClaimName": "on-host"}]}))
        .await;
    daemon.summary(|summary| summary["failing"] == 1).await;
    h.patch("kubelet", json!({"resourceClaimStatuses": null})).await;
    daemon.summary(|summary| summary["failing"] == 0).await;
}

#[tokio::test]
async fn a_failed_probe_does_not_make_status_find_drift() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    round_trip(&scene.pair("web").await, "True").await;
    scene.at_rest().await;
    scene.virt_proxy.inject(|request| request.is_probe().then_some(Fault::Answer(503)));
    let Output { stdout, .. } = scene.run("status", &["-o", "json"]).await;
    assert_eq!(stdout.parse::<Value>().unwrap()["inSync"], true, "{stdout}");
}
