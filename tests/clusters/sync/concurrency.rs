//! The invariants about concurrent writers, and what a change costs.

use futures::StreamExt;
use tokio::sync::watch;

use crate::scene::*;

/// Sets a gate, `Ready` and a host condition at the same instant, `rounds` times on each pair.
/// Returns in how many tries a write was lost, and in how many the host's condition leaked.
pub async fn simultaneous_writes(pairs: &[Pair], rounds: usize) -> (usize, usize) {
    let one_pair = async |Pair { v, h }: &Pair| {
        let (mut lost, mut leaked) = (0, 0);
        for round in 0..rounds {
            let mark = format!("Round{round}");
            let marked = |kinds: &[&str]| {
                let conditions =
                    kinds.iter().map(|kind| json!({"type": kind, "status": "True", "reason": mark}));
                json!({"conditions": conditions.collect::<Vec<_>>()})
            };
            tokio::join!(
                v.patch("tenant", marked(&[GATE])),
                h.patch("kubelet", marked(&["Ready", "host/only"]))
            );
            let has =
                |pod: &Value, kind| find(pod, kind).is_some_and(|condition| condition["reason"] == mark);
            let (on_v, on_h) = within(60 * SECOND, "both writes to arrive or be lost", async || {
                let (on_v, on_h) = tokio::join!(v.get(), h.get());
                let up = has(&on_v, "Ready") || !has(&on_h, "Ready");
                let down = has(&on_h, GATE) || !has(&on_v, GATE);
                (up && down).then_some((on_v, on_h))
            })
            .await;
            lost += usize::from(!(has(&on_v, GATE) && has(&on_h, "Ready") && has(&on_h, "host/only")));
            leaked += usize::from(find(&on_v, "host/only").is_some());
        }
        (lost, leaked)
    };
    let counts: Vec<_> = futures::stream::iter(pairs).map(one_pair).buffer_unordered(5).collect().await;
    counts.into_iter().fold((0, 0), |sum, (lost, leaked)| (sum.0 + lost, sum.1 + leaked))
}

#[tokio::test]
async fn three_hundred_simultaneous_writes_lose_and_leak_nothing() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    assert_eq!(simultaneous_writes(&scene.pairs(10).await, 30).await, (0, 0));
    scene.at_rest().await;
}

#[tokio::test]
async fn one_change_is_one_write_and_no_read() {
    let scene = Scene::new().await;
    let pair = scene.pair("web").await;
    let daemon = scene.daemon(&[]).await;
    daemon.refreshes(1).await;
    let [up, down] = scene.at_rest().await;
    let reads = || {
        [&scene.virt_proxy, &scene.host_proxy]
            .map(|proxy| proxy.seen(|r| matches!(r.verb, "get" | "list")).len())
    };
    let reads_before = reads();
    for status in ["True", "False"].repeat(10) {
        pair.v.set("tenant", GATE, status).await;
        pair.h.shows(GATE, status).await;
        pair.h.set("kubelet", "Ready", status).await;
        pair.v.shows("Ready", status).await;
    }
    pair.h.api.merge(&pair.h.path(), json!({"metadata": {"labels": {"new": "label"}}})).await;
    assert_eq!(scene.at_rest().await, [up + 20, down + 20]);
    assert_eq!(reads(), reads_before);
    assert_eq!(daemon.warnings(), [] as [Value; 0]);
}

#[tokio::test]
async fn a_delayed_write_spares_a_concurrent_change_and_a_recreated_pod() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let (edited, recreated) = (scene.synced("edited").await, scene.synced("recreated").await);
    let [up, down] = scene.at_rest().await;
    let (release, released) = watch::channel(false);
    for proxy in [&scene.virt_proxy, &scene.host_proxy] {
        proxy.on_pod_writes(Fault::HoldUntil(released.clone()));
    }
    for pair in [&edited, &recreated] {
        pair.v.set("tenant", GATE, "True").await;
        pair.h.set("kubelet", "Ready", "True").await;
    }
    eventually("four writes under way", async || scene.writes() == [up + 2, down + 2]).await;
    edited.v.set("tenant", "mine", "True").await;
    edited.h.set("auditor", "audit", "True").await;
    tokio::join!(recreated.v.delete(), recreated.h.delete());
    let successor = scene.custom_pair(&virtual_pod("recreated"), |_| {}).await;
    release.send_replace(true);

    assert_eq!(status_of(&edited.v.shows("Ready", "True").await, "mine"), Some("True"));
    assert_eq!(status_of(&edited.h.shows(GATE, "True").await, "audit"), Some("True"));
    scene.at_rest().await;
    assert_eq!([successor.v.status_of("Ready").await, successor.h.status_of(GATE).await], [None, None]);
}

#[tokio::test]
async fn nothing_is_written_until_both_caches_are_whole() {
    let scene = Scene::new().await;
    let pair = scene.pair("web").await;
    pair.v.set("tenant", GATE, "True").await;
    scene.host_proxy.inject(|request| (request.verb == "watch").then_some(Fault::Answer(403)));
    let daemon = scene.spawn(&[]);
    daemon.logs_once("cannot watch").await;
    let admin = daemon.admin().await;
    assert_eq!(scene.at_rest().await, [0, 0]);
    assert_eq!(
        (admin.try_get("/healthz").await.is_ok(), admin.try_get("/readyz").await.unwrap_err().0),
        (true, 503)
    );
    scene.host_proxy.heal();
    pair.h.shows(GATE, "True").await;
    assert_eq!(admin.get("/readyz").await, "ok\n");
}

#[tokio::test]
async fn a_refused_pod_and_a_stuck_direction_delay_nothing_else() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--workers=2"]).await;
    let pairs = scene.pairs(6).await;
    refuse_writes_to(&pairs[0].h).await;
    pairs[0].v.set("tenant", GATE, "True").await;
    assert_eq!(daemon.logs_once("cannot write").await["pod"], pairs[0].v.id());
    round_trip(&pairs[1], "True").await;

    let (_never, released) = watch::channel(false);
    scene.host_proxy.on_pod_writes(Fault::HoldUntil(released));
    for pair in &pairs {
        pair.v.set("tenant", GATE, "False").await;
        pair.h.set("kubelet", "Ready", "Unknown").await;
    }
    scene.all_virtual("Ready", "Unknown").await;
    assert_eq!(
        daemon.metric(r#"writes_total{direction="down",outcome="error"}"#).await,
        0.0,
        "up had to wait"
    );
}

#[tokio::test]
async fn a_server_that_rewrites_a_write_gets_it_once() {
    let flags = &[
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
    ];
    let scene = Scene::private(Flavor { minor: Some("1.34"), flags }, Flavor::default()).await;
    const GROUP: &str = "/apis/admissionregistration.k8s.io/v1beta1";
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods/status"]});
    let mutation = json!({"patchType": "JSONPatch",
        "jsonPatch": {"expression": "[JSONPatch{op: 'add', path: '/status/message', value: 'rewritten'}]"}});
    let policy = json!({"metadata": {"name": "p"},
        "spec": {"matchConstraints": {"resourceRules": [rule]}, "reinvocationPolicy": "Never", "mutations": [mutation]}});
    scene.virt.create(&format!("{GROUP}/mutatingadmissionpolicies"), policy).await;
    let binding = json!({"metadata": {"name": "p"}, "spec": {"policyName": "p"}});
    scene.virt.create(&format!("{GROUP}/mutatingadmissionpolicybindings"), binding).await;
    let pair = scene.pair("web").await;
    let rewritten = |pod: Value| pod["status"]["message"] == "rewritten";
    eventually("the policy", async || {
        pair.v.try_patch("tenant", MERGE, json!({})).await.is_ok_and(rewritten)
    })
    .await;

    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    assert_eq!(daemon.logs_once("stored something else").await["fields"], "message");
    daemon.refreshes(5).await;
    assert_eq!(scene.writes(), [1, 0]);
    round_trip(&pair, "True").await;
}

#[tokio::test]
async fn a_deployment_becomes_available_only_after_its_gate_is_set() {
    let mut scene = Scene::new().await;
    let _controllers = scene.spoil().virt.start_controller_manager("deployment,replicaset").unwrap();
    let _daemon = scene.daemon(&[]).await;
    let mut template = virtual_pod("");
    template["metadata"] = json!({"labels": {"app": "shop"}});
    let deployments = format!("/apis/apps/v1/namespaces/{}/deployments", scene.namespace);
    let spec = json!({"selector": {"matchLabels": {"app": "shop"}}, "template": template});
    scene.virt.create(&deployments, json!({"metadata": {"name": "shop"}, "spec": spec})).await;
    let available = async || {
        status_of(&scene.virt.get(&format!("{deployments}/shop")).await, "Available") == Some("True")
    };

    let pod =
        within(60 * SECOND, "the pod", async || scene.virt.items(&scene.virtual_pods()).await.pop()).await;
    let (v, h) = (PodRef::of(&scene.virt, &pod), scene.host_only(&host_pod(&pod)).await);
    v.bind().await;
    h.patch("kubelet", running("False")).await;
    let kubelet = async {
        h.shows(GATE, "True").await;
        h.set("kubelet", "Ready", "True").await;
    };
    let tenant = async {
        v.shows("ContainersReady", "True").await;
        sleep(2 * SECOND).await;
        assert!(!available().await);
        v.set("tenant", GATE, "True").await;
        eventually("Available", available).await;
    };
    tokio::join!(kubelet, tenant);
}
