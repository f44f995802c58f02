//! Status that vcluster and the Job controller act on must be neither early nor late. These tests play vcluster.

mod hooks;

use futures::StreamExt;

use crate::scene::*;

fn job_pod(name: &str) -> Value {
    let mut pod = virtual_pod(name);
    pod["metadata"]["finalizers"] = json!(["example.com/job"]);
    (pod["spec"]["nodeName"], pod["spec"]["restartPolicy"]) = ("n1".into(), "Never".into());
    pod
}

async fn running_job(scene: &Scene, name: &str) -> Pair {
    let pair = scene.custom_pair(&job_pod(name), |_| {}).await;
    pair.h.patch("kubelet", running("True")).await;
    pair
}

pub fn success() -> Value {
    let mut container = container_status("app");
    (container["state"], container["ready"]) = (json!({"terminated": {"exitCode": 0}}), false.into());
    json!({"phase": "Succeeded", "conditions": [condition("Ready", "False")], "containerStatuses": [container]})
}

async fn phase(pod: &PodRef) -> Value {
    pod.get().await["status"]["phase"].take()
}

async fn take_watch_down(proxy: &Proxy) {
    let lists = || proxy.seen(Seen::is_pod_list).len();
    let before = lists();
    proxy.inject(|_| Some(Fault::Answer(502)));
    proxy.cut();
    eventually("a relist to fail", async || lists() > before).await;
}

/// The kubelet's last report on a pod whose container ended on SIGTERM.
pub fn terminated() -> Value {
    let mut status = success();
    status["phase"] = "Failed".into();
    status["containerStatuses"][0]["state"]["terminated"]["exitCode"] = 143.into();
    status
}

fn exit_code(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]["state"]["terminated"]["exitCode"]
}

#[tokio::test]
async fn a_pod_gets_no_status_before_vcluster_has_bound_it() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.unbound_pair(&virtual_pod("web"), |_| {}).await;
    let untouched = v.get().await;
    h.patch("kubelet", running("True")).await;
    scene.synced("later").await;
    scene.at_rest().await;
    assert_eq!(v.get().await, untouched);
    v.bind().await;
    v.until("the start time", |pod| pod["status"]["startTime"] == TIME).await;
}

#[tokio::test]
async fn a_true_exit_code_is_kept_where_vcluster_never_saw_the_host_pod_terminate() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = running_job(&scene, "job").await;
    v.shows("Ready", "True").await;
    h.api.try_delete(&h.path(), 30).await.unwrap();
    h.patch("kubelet", terminated()).await;
    h.delete().await;
    sleep(BETWEEN_DELETIONS).await;
    v.delete().await;
    let ended = v.shows("DisruptionTarget", "True").await;
    assert_eq!([&ended["status"]["phase"], exit_code(&ended)], [&json!("Failed"), &json!(143)]);
}

#[tokio::test]
async fn a_tenants_deletion_of_an_unschedulable_pod_is_no_disruption() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let mut pod = job_pod("job");
    pod["spec"]["nodeName"] = Value::Null;
    let Pair { v, h } = scene.custom_pair(&pod, |h| h["spec"]["nodeName"] = Value::Null).await;
    h.set("scheduler", "PodScheduled", "False").await;
    v.shows("PodScheduled", "False").await;
    v.delete().await;
    h.delete().await;
    let ended = v.until("the end", |pod| pod["status"]["phase"] == "Failed").await;
    assert_eq!(find(&ended, "DisruptionTarget"), None);
}

#[tokio::test]
async fn a_host_pod_that_is_deleted_while_it_runs_is_a_disruption_unless_vcluster_followed() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for (name, unreachable) in
        [("seen", None), ("paused", Some(&scene.virt_proxy)), ("replayed", Some(&scene.host_proxy))]
    {
        let (cut_short, followed) =
            (running_job(&scene, name).await, running_job(&scene, &format!("{name}-followed")).await);
        let done = running_job(&scene, &format!("{name}-done")).await;
        for Pair { v, .. } in [&cut_short, &followed, &done] {
            v.shows("Ready", "True").await;
        }
        followed.v.api.try_delete(&followed.v.path(), 600).await.unwrap();
        followed.v.set("tenant", GATE, "True").await;
        followed.h.shows(GATE, "True").await;
        if let Some(proxy) = unreachable {
            take_watch_down(proxy).await;
        }
        for Pair { h, .. } in [&cut_short, &followed] {
            h.api.try_delete(&h.path(), 30).await.unwrap();
        }
        for Pair { h, .. } in [&cut_short, &followed, &done] {
            h.patch("kubelet", success()).await;
            h.delete().await;
        }
        unreachable.inspect(|proxy| proxy.heal());

        for Pair { v, .. } in [&done, &followed] {
            v.until("the final status", |pod| pod["status"]["phase"] == "Succeeded").await;
        }
        assert_eq!(phase(&cut_short.v).await, "Running", "{name}");
        cut_short.v.delete().await;
        let ended = cut_short.v.shows("DisruptionTarget", "True").await;
        assert_eq!(ended["status"]["phase"], "Failed", "{name}");
    }
}

#[tokio::test]
async fn a_host_pod_that_finished_before_a_deletion_that_lingers_has_succeeded() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let linger = |h: &mut Value| h["metadata"]["finalizers"] = json!(["example.com/hold"]);
    let Pair { v, h } = scene.custom_pair(&job_pod("job"), linger).await;
    h.patch("kubelet", running("True")).await;
    v.shows("Ready", "True").await;
    take_watch_down(&scene.host_proxy).await;
    h.patch("kubelet", success()).await;
    h.delete().await;
    scene.host_proxy.heal();
    v.until("the final status", |pod| pod["status"]["phase"] == "Succeeded").await;
}

#[tokio::test]
async fn ready_stays_false_from_the_write_that_closes_a_gate_until_the_kubelet_has_seen_that() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let pair @ Pair { v, h } = &scene.synced("web").await;
    round_trip(pair, "True").await;
    let closed = v
        .patch("updater", json!({"conditions": [condition(GATE, "False"), condition("Ready", "False")]}))
        .await;
    h.shows(GATE, "False").await;
    h.patch("kubelet", json!({"message": "the rest goes on"})).await;
    v.until("the message", |pod| pod["status"]["message"].is_string()).await;
    h.set("kubelet", "Ready", "False").await;
    v.set("updater", GATE, "True").await;
    h.shows(GATE, "True").await;
    h.set("kubelet", "Ready", "True").await;

    let version = text(&closed["metadata"]["resourceVersion"]);
    let versions =
        v.api.watch(&format!("{}?timeoutSeconds=60&", scene.virtual_pods()), version).await.unwrap();
    let versions = versions.map(|line| serde_json::from_str::<Value>(&line).unwrap()["object"].take());
    let ready = versions.filter(|pod| std::future::ready(status_of(pod, "Ready") == Some("True")));
    let first = std::pin::pin!(ready).next().await.unwrap();
    assert_eq!(status_of(&first, GATE), Some("True"));
}

#[tokio::test]
async fn ready_stays_true_from_the_write_that_opens_a_gate_until_the_kubelet_has_had_its_moment() {
    let with_daemon = Scene::new().await;
    let _daemon = with_daemon.daemon(&[]).await;
    let with_plugin = BesidePlugin::start(scene_for_plugin().await, "").await;
    let run = async |scene: &Scene| {
        let Pair { v, h } = scene.synced("web").await;
        let unready = json!({"type": "Ready", "status": "False", "reason": "ReadinessGatesNotReady"});
        h.patch("kubelet", json!({"conditions": [unready]})).await;
        v.until("the reason", |pod| find(pod, "Ready").unwrap()["reason"].is_string()).await;
        let both = json!({"conditions": [condition(GATE, "True"), condition("Ready", "True")]});
        let opened = v.patch("updater", both).await;
        h.shows(GATE, "True").await;
        sleep(SECOND).await;
        assert_eq!(v.get().await, opened);
        // This kubelet never reports.
        v.shows("Ready", "False").await;
    };
    tokio::join!(run(&with_daemon), run(&with_plugin));
}

#[tokio::test]
async fn a_replayed_deletion_that_is_older_than_the_cache_changes_nothing() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let (Pair { v, h }, last) = (scene.synced("web").await, scene.synced("last").await);
    take_watch_down(&scene.host_proxy).await;
    for value in [Value::Null, VCLUSTER.into()] {
        h.api.merge(&h.path(), json!({"metadata": {"labels": {"vcluster.loft.sh/managed-by": value}}})).await;
    }
    h.set("kubelet", "Ready", "True").await;
    last.h.patch("kubelet", success()).await;
    last.h.delete().await;
    scene.host_proxy.heal();
    last.v.until("the end of the replay", |pod| pod["status"]["phase"] == "Succeeded").await;
    scene.at_rest().await;
    assert_eq!(v.status_of("Ready").await.as_deref(), Some("True"));
    v.set("tenant", GATE, "True").await;
    h.shows(GATE, "True").await;
}
