//! The `wait` command, and `run --wait-for-control-plane`.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::scene::*;

pub async fn with_workload(kind: &str, name: &str, replicas: u32) -> (Scene, String) {
    let scene = Scene::bare().await;
    scene.grant_on_host(&[("apps", "statefulsets", "get"), ("apps", "deployments", "get")]).await;
    scene
        .virt
        .grant("syncer", None, &[POD_RIGHTS, &[("coordination.k8s.io", "leases", "get")]].concat())
        .await;
    let mut template = control_plane_pod("", "kubernetes");
    template["metadata"] = json!({"labels": template["metadata"]["labels"]});
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": template["metadata"]["labels"]}, "template": template});
    let path = format!("/apis/apps/v1/namespaces/{}/{kind}", scene.host_namespace);
    scene.host.create(&path, json!({"metadata": {"name": name}, "spec": spec})).await;
    (scene, format!("{path}/{name}"))
}

async fn renew(scene: &Scene, lease: &str, seconds_from_now: i64) {
    let (namespace, name) = lease.split_once('/').unwrap();
    let time = format!("{:.6}", Timestamp::now() + SignedDuration::from_secs(seconds_from_now));
    let lease = json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": name}, "spec": {"renewTime": time}});
    scene
        .virt
        .apply(&format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases/{name}"), lease)
        .await;
}

async fn expect(scene: &Scene, flags: &[&str], code: i32, part: &str) {
    let timeout = if code == 1 { "--timeout=1500ms" } else { "--timeout=60s" };
    let output = scene.run("wait", &[&[timeout, "--poll-interval=100ms"], flags].concat()).await;
    assert!(
        output.code == code && output.stderr.lines().last().unwrap().contains(part),
        "{part}: {}",
        output.stderr
    );
    assert!(
        code != 1 || output.stderr.matches("waiting for the control plane").count() > 1,
        "{}",
        output.stderr
    );
}

#[tokio::test]
async fn it_waits_for_exactly_the_wanted_pods() {
    let (scene, workload) = with_workload("statefulsets", VCLUSTER, 0).await;
    let flags = ["--skip-control-plane-lease"];
    expect(&scene, &flags, 1, "scaled to 0").await;
    scene.host.merge(&workload, json!({"spec": {"replicas": 1}})).await;
    expect(&scene, &flags, 1, "0 control-plane pods exist, 1 wanted").await;
    let first = scene.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    expect(&scene, &flags, 0, "is active").await;
    let second = scene.host_only(&control_plane_pod("demo-1", "kubernetes")).await;
    expect(&scene, &flags, 1, "2 control-plane pods exist, 1 wanted").await;
    second.delete().await;
    first.api.try_delete(&first.path(), 600).await.unwrap();
    expect(&scene, &flags, 1, "demo-0 is terminating").await;
}

#[tokio::test]
async fn the_lease_must_be_fresh_or_advance() {
    let (scene, _) = with_workload("deployments", "other", 1).await;
    let mut pod = control_plane_pod("other-0", "kubernetes");
    pod["metadata"]["labels"] = json!({"role": "plane"});
    scene.host_only(&pod).await;
    let lease = format!("{}/heartbeat", scene.namespace);
    let flags = [
        "--control-plane-workload=deployment/other",
        "--control-plane-selector=role=plane",
        "--control-plane-lease",
        &lease,
    ];
    expect(&scene, &flags, 1, "does not exist").await;
    for skew in [-3600, 3600] {
        renew(&scene, &lease, skew).await;
        expect(&scene, &flags, 1, "has not been renewed").await;
    }
    let skewed_clock = async {
        loop {
            renew(&scene, &lease, -3600).await;
            sleep(SECOND / 5).await;
        }
    };
    tokio::select! { () = skewed_clock => {}, () = expect(&scene, &flags, 0, "is active") => {} }
    renew(&scene, &lease, 3).await;
    expect(&scene, &flags, 0, "is active").await;
}

#[tokio::test]
async fn only_what_cannot_succeed_ends_it_with_2() {
    let (scene, _) = with_workload("statefulsets", VCLUSTER, 1).await;
    scene.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    expect(&scene, &["--control-plane-workload=absent"], 2, "--control-plane-workload").await;
    let refusing = format!("--virtual-server=http://127.0.0.1:{}", crate::support::process::free_port());
    expect(&scene, &[&refusing], 1, "Connection refused").await;
    scene.virt.grant("syncer", None, &[]).await;
    expect(&scene, &[], 2, "forbids get leases").await;
    scene.virt_proxy.inject(|_| Some(Fault::Answer(401)));
    expect(&scene, &[], 2, "rejects the credentials").await;
    let daemon = scene.run("run", &["--wait-for-control-plane", "--admin-address=127.0.0.1:0"]).await;
    assert_eq!(daemon.code, 2);
}

#[tokio::test]
async fn the_daemon_starts_once_a_real_controller_manager_runs() {
    let (mut scene, _) = with_workload("statefulsets", VCLUSTER, 1).await;
    scene.hand_over().await;
    let pair = scene.pair("web").await;
    let daemon = scene.spawn(&["--wait-for-control-plane"]);
    assert!(
        text(&daemon.logs_once("waiting for the control plane").await["reason"])
            .contains("kube-controller-manager")
    );
    assert_eq!((daemon.admin().await.get("/healthz").await, scene.at_rest().await), (json!("ok\n"), [0, 0]));
    let _controllers = scene.spoil().virt.start_controller_manager("ttl").unwrap();
    pair.v.shows("Ready", "False").await;
}
