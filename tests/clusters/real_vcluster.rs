//! Against a real vcluster. See docs/contributing/testing.md for how to run these.

use std::path::Path;

use crate::{
    concurrency::simultaneous_writes,
    scene::*,
    support::{
        process::signal,
        vcluster::{Vcluster, secret, status_updates},
    },
};

fn plugin() -> Option<&'static Path> {
    Some(Path::new(BINARY))
}

/// The YAML in the security page that begins so.
fn documented(start: &str) -> Value {
    let mut blocks =
        include_str!("../../docs/security.md").split("```").filter_map(|block| block.strip_prefix("yaml\n"));
    serde_saphyr::from_str(blocks.find(|block| block.starts_with(start)).unwrap()).unwrap()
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
    let lines = run(command(BINARY, &["plugin", "values", "--image=pod-status-syncer"])).await.stdout;
    let mut values: Value = serde_saphyr::from_str(&lines).unwrap();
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
    let (virt, jobs) = (vcluster.site.virt.clone(), "/apis/batch/v1/namespaces/default/jobs");
    let spec = json!({"template": template, "backoffLimit": 0, "podReplacementPolicy": "Failed"});
    virt.create(jobs, json!({"metadata": {"name": "job"}, "spec": spec})).await;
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
        status_of(&virt.get(&format!("{jobs}/job")).await, "Failed") == Some("True")
    })
    .await;
    gone(&job.v).await;

    vcluster.restart(plugin()).await;
    round_trip(&pairs[1], "True").await;
    round_trip(&vcluster.pair("after-restart").await, "True").await;
    assert_eq!(pairs[1].v.status_of("host/only").await, None);
    assert!(pairs[1].h.status_of("host/only").await.is_some());

    signal(vcluster.plugin_pid(), Signal::KILL);
    round_trip(&vcluster.pair("after-the-plugins-death").await, "True").await;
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
