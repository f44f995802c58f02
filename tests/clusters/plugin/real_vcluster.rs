//! Against a real vcluster. See docs/contributing/testing.md for how to run these.

use std::path::Path;

use futures::{StreamExt, future::join_all};

use crate::{
    plugin::in_step::{success, terminated},
    scene::*,
    support::{
        process::{plugin_process, signal},
        vcluster::{Vcluster, bind_host_pod, secret, status_updates},
    },
    sync::concurrency::simultaneous_writes,
};

const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";

fn plugin() -> Option<&'static Path> {
    Some(Path::new(BINARY))
}

/// The YAML in the manual that begins so.
fn documented(start: &str) -> Value {
    let mut blocks = include_str!("../../../docs/reference/support.md")
        .split("```")
        .filter_map(|block| block.strip_prefix("yaml\n"));
    serde_saphyr::from_str(blocks.find(|block| block.starts_with(start)).unwrap()).unwrap()
}

async fn plugin_values() -> Value {
    let lines = run(command(BINARY, &["plugin", "values", "--image=pod-status-syncer"])).await.stdout;
    serde_saphyr::from_str(&lines).unwrap()
}

fn daemon(vcluster: &Vcluster) -> Daemon {
    Daemon::spawn(vcluster.command(Path::new(BINARY), "run").arg("--refresh-interval=1s"))
}

async fn bound_pairs(vcluster: &Vcluster, count: usize) -> Vec<Pair> {
    let mut pairs = Vec::new();
    for number in 0..count {
        let pair = vcluster.pair(&format!("web-{number}")).await;
        pair.v
            .until("a node and a status", |pod| {
                pod["spec"]["nodeName"] == "n1" && pod["status"]["phase"] == "Running"
            })
            .await;
        pairs.push(pair);
    }
    pairs
}

async fn gone(pod: &PodRef) {
    eventually("a pod to go", async || {
        pod.api.try_get(&pod.path()).await.is_err_and(|(code, _)| code == 404)
    })
    .await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART"]
async fn with_the_plugin_nothing_is_lost_and_vcluster_does_the_rest_of_its_work() {
    let mut values = plugin_values().await;
    values["exportKubeConfig"] = documented("exportKubeConfig:")["exportKubeConfig"].take();
    let mut vcluster = Vcluster::start(plugin(), values).await;
    let Site { virt, host, .. } = &vcluster.site;
    let workloads = host.items("/apis/apps/v1/deployments").await;
    let init_containers = workloads[0]["spec"]["template"]["spec"]["initContainers"].as_array().unwrap();
    assert!(init_containers.iter().any(|container| container["name"] == "pod-status-syncer"));
    virt.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", documented("apiVersion: rbac")).await;
    std::fs::write(vcluster.host.file("virtual.kubeconfig"), secret(host, "vc-demo-syncer", "config").await)
        .unwrap();
    host.grant("syncer", Some("team"), &[POD_RIGHTS, &[LEASE_RIGHTS]].concat()).await;
    let daemon = daemon(&vcluster);
    daemon.in_mode("writing").await;
    let pairs = bound_pairs(&vcluster, 10).await;
    assert_eq!(simultaneous_writes(&pairs, 30).await, (0, 0));
    let by_vcluster = async || [status_updates(virt).await, status_updates(host).await];
    println!("vcluster's status writes up and down, after the 300: {:?}", by_vcluster().await);

    sleep(SECOND).await;
    let before = (daemon.writes().await, by_vcluster().await);
    for (pair, status) in pairs.iter().zip(["False", "Unknown"].repeat(5)) {
        pair.v.set("tenant", GATE, status).await;
        pair.h.shows(GATE, status).await;
        pair.h.set("kubelet", "Ready", status).await;
        pair.v.shows("Ready", status).await;
    }
    sleep(SECOND).await;
    assert_eq!((daemon.writes().await, by_vcluster().await), (before.0 + 20.0, before.1));

    let Pair { v, h } = &pairs[0];
    let before = (v.get().await["status"].take(), h.get().await["status"].take());
    v.api.merge(&v.path(), json!({"metadata": {"labels": {"down": "1"}}})).await;
    h.until("the label", |pod| pod["metadata"]["labels"]["down"] == "1").await;
    h.api.merge(&h.path(), json!({"metadata": {"annotations": {"up": "1"}}})).await;
    v.until("the annotation", |pod| pod["metadata"]["annotations"]["up"] == "1").await;
    assert_eq!((v.get().await["status"].take(), h.get().await["status"].take()), before);

    v.api.try_delete(&v.path(), 30).await.unwrap();
    h.until("termination", |pod| pod["metadata"]["deletionTimestamp"].is_string()).await;
    h.delete().await;
    gone(v).await;

    // This Job counts a pod as failed only once it has seen the phase.
    let mut template = virtual_pod("");
    (template["metadata"], template["spec"]["restartPolicy"]) =
        (json!({"labels": {"job": "yes"}}), "Never".into());
    let virt = vcluster.site.virt.clone();
    let spec = json!({"template": template, "backoffLimit": 0, "podReplacementPolicy": "Failed"});
    virt.create(JOBS, json!({"metadata": {"name": "job"}, "spec": spec})).await;
    let pods = format!("{}?labelSelector=job", vcluster.site.virtual_pods());
    let job = vcluster
        .run(PodRef::of(&virt, &within(60 * SECOND, "its pod", async || virt.items(&pods).await.pop()).await))
        .await;
    job.v
        .until("a node and a status", |pod| {
            pod["spec"]["nodeName"] == "n1" && pod["status"]["phase"] == "Running"
        })
        .await;
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": job.h.name}});
    job.h.api.create(&format!("{}/eviction", job.h.path()), eviction).await;
    job.v.shows("DisruptionTarget", "True").await;
    job.h.patch("kubelet", json!({"phase": "Failed"})).await;
    job.h.delete().await;
    eventually("the Job to fail", async || {
        status_of(&virt.get(&format!("{JOBS}/job")).await, "Failed") == Some("True")
    })
    .await;
    gone(&job.v).await;

    vcluster.restart(plugin()).await;
    round_trip(&pairs[1], "True").await;
    round_trip(&vcluster.pair("after-restart").await, "True").await;
    assert_eq!(pairs[1].v.status_of("host/only").await, None);
    assert!(pairs[1].h.status_of("host/only").await.is_some());

    signal(plugin_process(vcluster.plugin_pid()).unwrap(), Signal::KILL);
    round_trip(&vcluster.pair("after-the-plugins-death").await, "True").await;
}

/// Jobs of one pod, which run. They fail at the first failure, but not on exit code 143.
async fn running_jobs(vcluster: &Vcluster, name: &str) -> Vec<Pair> {
    let Site { virt, .. } = &vcluster.site;
    let mut template = virtual_pod("");
    (template["metadata"], template["spec"]["restartPolicy"]) =
        (json!({"labels": {"job": name}}), "Never".into());
    let ignore_143 =
        json!({"rules": [{"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}}]});
    for number in 0..10 {
        let spec = json!({"template": template, "backoffLimit": 0, "podFailurePolicy": ignore_143});
        virt.create(JOBS, json!({"metadata": {"name": format!("{name}-{number}")}, "spec": spec})).await;
    }
    let path = format!("{}?labelSelector=job={name}", vcluster.site.virtual_pods());
    let pods = within(60 * SECOND, "the pods", async || {
        Some(virt.items(&path).await).filter(|pods| pods.len() == 10)
    })
    .await;
    let run = async |pod| {
        let pair = vcluster.run(PodRef::of(virt, pod)).await;
        pair.v.shows("Ready", "False").await;
        pair
    };
    join_all(pods.iter().map(run)).await
}

async fn while_stopped(vcluster: &Vcluster, work: impl Future) {
    let process = vcluster.process.as_ref().unwrap();
    process.signal(Signal::STOP);
    tokio::join!(work, sleep(2 * SECOND));
    process.signal(Signal::CONT);
}

async fn jobs_end_as_their_host_pods_did(vcluster: &Vcluster) {
    let end = async |Pair { h, .. }: &Pair, status| {
        h.patch("kubelet", status).await;
        h.delete().await;
    };
    let (done, cut_short) = (running_jobs(vcluster, "done").await, running_jobs(vcluster, "cut").await);
    let evict = async |pair: &Pair| {
        pair.h.api.try_delete(&pair.h.path(), 30).await.unwrap();
        end(pair, terminated()).await;
    };
    let ends = async {
        tokio::join!(
            join_all(done.iter().map(|pair| end(pair, success()))),
            join_all(cut_short.iter().map(evict))
        )
    };
    while_stopped(vcluster, ends).await;
    join_all(done.iter().chain(&cut_short).map(|pair| gone(&pair.v))).await;
    let virt = &vcluster.site.virt;
    eventually("each Job to complete or to run again", async || {
        let jobs = virt.items(JOBS).await;
        assert_eq!(jobs.iter().find(|job| job["status"]["failed"].is_number()), None);
        let count = |field: &str| jobs.iter().filter(|job| job["status"][field] == 1).count();
        [count("succeeded"), count("active")] == [10, 10]
    })
    .await;
}

/// 150 pods start at once, and the host annotates each just before it runs.
async fn status_follows_the_node_and_the_annotation(vcluster: &Vcluster) {
    let site = &vcluster.site;
    let path = format!("{}?labelSelector=wave&", site.virtual_pods());
    let mut versions = Box::pin(site.virt.watch(&path, "").await.unwrap());
    let start = async |number| {
        let mut pod = virtual_pod(&format!("wave-{number}"));
        pod["metadata"]["labels"]["wave"] = "yes".into();
        let h = bind_host_pod(site, &site.virtual_only(&pod).await.0, "n1").await;
        h.api.merge(&h.path(), json!({"metadata": {"annotations": {"example.com/network": "set"}}})).await;
        sleep(SECOND).await;
        h.patch("kubelet", running("True")).await;
    };
    let check = async {
        let mut started = std::collections::BTreeSet::new();
        while started.len() < 150 {
            let pod = versions.next().await.unwrap().parse::<Value>().unwrap()["object"].take();
            if pod["status"]["podIP"].is_string() {
                assert_eq!(
                    [&pod["spec"]["nodeName"], &pod["metadata"]["annotations"]["example.com/network"]],
                    ["n1", "set"]
                );
                started.insert(pod["metadata"]["name"].to_string());
            }
        }
    };
    tokio::join!(futures::stream::iter(0..150).for_each_concurrent(50, start), check);
}

async fn a_pod_that_is_made_again_runs(vcluster: &Vcluster) {
    for number in 0..10 {
        let name = format!("again-{number}");
        let Pair { v, h } = vcluster.pair(&name).await;
        v.shows("Ready", "False").await;
        h.delete().await;
        sleep(SECOND / 5).await;
        v.api.try_delete(&v.path(), 0).await.ok();
        vcluster.pair(&name).await.v.shows("Ready", "False").await;
    }
}

async fn is_in_step(with_daemon: bool) {
    let vcluster = Vcluster::start(plugin(), plugin_values().await).await;
    let daemon = with_daemon.then(|| daemon(&vcluster));
    if let Some(daemon) = &daemon {
        daemon.in_mode("writing").await;
    }
    assert_eq!(simultaneous_writes(&bound_pairs(&vcluster, 10).await, 30).await, (0, 0));
    jobs_end_as_their_host_pods_did(&vcluster).await;
    a_pod_that_is_made_again_runs(&vcluster).await;
    status_follows_the_node_and_the_annotation(&vcluster).await;
    let Site { virt, host, .. } = &vcluster.site;
    assert_eq!([status_updates(virt).await, status_updates(host).await], [0, 0]);
    let warnings = virt.items("/api/v1/events?fieldSelector=type=Warning").await;
    assert_eq!(warnings.iter().find(|event| text(&event["message"]).contains("has been modified")), None);
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART"]
async fn status_is_in_step_with_the_daemon() {
    is_in_step(true).await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART"]
async fn status_is_in_step_with_the_plugin_alone() {
    is_in_step(false).await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART"]
async fn vcluster_starts_after_a_pod_in_its_manifests_is_renamed() {
    let mut pod = virtual_pod("first-name");
    (pod["apiVersion"], pod["kind"], pod["metadata"]["namespace"]) =
        ("v1".into(), "Pod".into(), "kube-system".into());
    pod["spec"]["serviceAccountName"] = "own".into();
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "own", "namespace": "kube-system"}});
    let mut values = plugin_values().await;
    values["experimental"]["deploy"]["vcluster"]["manifests"] = format!("{account}\n---\n{pod}").into();
    let mut vcluster = Vcluster::start(plugin(), values).await;
    let virt = vcluster.site.virt.clone();
    let has_only = async |name: &str| {
        let pods = virt.try_get("/api/v1/namespaces/kube-system/pods").await.unwrap_or_default();
        pods["items"][0]["metadata"]["name"] == name && pods["items"][1].is_null()
    };
    eventually("the pod", async || has_only("first-name").await).await;
    let config = vcluster.host.file("vcluster.yaml");
    std::fs::write(&config, std::fs::read_to_string(&config).unwrap().replace("first-name", "second-name"))
        .unwrap();
    vcluster.restart(plugin()).await;
    eventually("the renamed pod", async || has_only("second-name").await).await;
    round_trip(&vcluster.pair("web").await, "True").await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART"]
async fn stock_vcluster_is_observed_then_taken_over_then_handed_back() {
    let mut vcluster = Vcluster::start(None, json!({})).await;
    let daemon = daemon(&vcluster);
    let pairs = bound_pairs(&vcluster, 11).await;
    let (Pair { v, h }, contested) = pairs.split_first().unwrap();
    let (lost, leaked) = simultaneous_writes(contested, 30).await;
    println!("stock vcluster: of 300 simultaneous writes, {lost} lost and {leaked} leaked");
    v.set("tenant", GATE, "True").await;
    h.shows(GATE, "True").await;
    sleep(SECOND).await;
    h.set("auditor", "host/only", "True").await;
    v.shows("host/only", "True").await;
    daemon.summary(|summary| summary["reason"] == "HandoverMissing" && summary["drifted"] != 0).await;
    let managed = |pod: Value| pod["metadata"]["managedFields"].to_string().contains("pod-status-syncer");
    for pair in &pairs {
        assert!(!managed(pair.v.get().await) && !managed(pair.h.get().await));
    }

    let before = h.get().await;
    vcluster.restart(plugin()).await;
    assert_eq!(status_of(&v.loses("host/only").await, GATE), Some("True"));
    sleep(5 * SECOND).await;
    let after = h.get().await;
    assert_eq!(
        [&after["status"], &after["metadata"]["uid"], &after["spec"]],
        [&before["status"], &before["metadata"]["uid"], &before["spec"]]
    );
    assert!(after["metadata"]["deletionTimestamp"].is_null());
    v.unset("tenant", GATE).await;
    h.loses(GATE).await;

    vcluster.restart(None).await;
    v.shows("host/only", "True").await;
    daemon.in_mode("observing").await;
    sleep(5 * SECOND).await;
    assert_eq!(
        [h.status_of("host/only").await, v.status_of("host/only").await],
        [Some("True".into()), Some("True".into())]
    );
}
