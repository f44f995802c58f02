//! Virtual pods that have no host pod, or none to follow: stranded, restored, unscheduled, another's.

use std::time::Instant;

use crate::scene::*;

fn finalized(name: &str) -> Value {
    let mut pod = virtual_pod(name);
    (pod["metadata"]["finalizers"], pod["spec"]["nodeName"]) = (json!(["example.com/hold"]), "n1".into());
    pod
}

async fn running_pair(scene: &Scene, pod: &Value) -> Pair {
    let pair = scene.custom_pair(pod, |_| {}).await;
    pair.h.patch("kubelet", running("True")).await;
    pair.v.shows("Ready", "True").await;
    pair
}

#[tokio::test]
async fn a_job_whose_pod_vanishes_gets_a_new_one_within_30s() {
    let mut scene = Scene::new().await;
    let _controllers = scene.spoil().virt.start_controller_manager("job").unwrap();
    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[EVENT_RIGHTS]].concat()).await;
    let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", scene.namespace);
    let pods_of = async |job: &str| {
        scene.virt.items(&format!("{}?labelSelector=job={job}", scene.virtual_pods())).await
    };
    let mut daemon = scene.daemon(&[]).await;
    let mut pairs = Vec::new();
    for job in ["unseen", "virtual", "host"] {
        let mut template = finalized("");
        (template["metadata"], template["spec"]["restartPolicy"]) =
            (json!({"labels": {"job": job}}), "Never".into());
        let ignore = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
        // A tenant's own deletion is no disruption, so it counts as a failure.
        let spec = json!({"template": template, "backoffLimit": u8::from(job == "virtual"), "podReplacementPolicy": "Failed",
            "podFailurePolicy": {"rules": [ignore]}});
        scene.virt.create(&jobs, json!({"metadata": {"name": job}, "spec": spec})).await;
        let v = within(60 * SECOND, "its pod", async || pods_of(job).await.pop()).await;
        let pair = Pair { v: PodRef::of(&scene.virt, &v), h: scene.host_only(&host_pod(&v)).await };
        pair.h.patch("kubelet", running("True")).await;
        pair.v.shows("Ready", "True").await;
        pairs.push((job, pair));
    }

    // vcluster answers the loss of either pod by deleting the other with no grace.
    let mut vanished = Vec::new();
    for (job, Pair { v, h }) in &pairs {
        vanished.push(Instant::now());
        if *job == "unseen" {
            daemon.stop().await;
            h.patch("kubelet", json!({"phase": "Failed"})).await;
            tokio::join!(h.delete(), v.delete());
            daemon = scene.daemon(&[]).await;
        } else {
            let [first, second] = if *job == "virtual" { [v, h] } else { [h, v] };
            first.delete().await;
            sleep(BETWEEN_DELETIONS).await;
            second.delete().await;
        }
    }
    for ((job, Pair { v, .. }), vanished) in pairs.iter().zip(vanished) {
        eventually("a new pod", async || {
            pods_of(job).await.iter().any(|pod| pod["metadata"]["uid"] != v.uid)
        })
        .await;
        assert!(vanished.elapsed() < 30 * SECOND, "{job} took {:?}", vanished.elapsed());
        assert_eq!(event_on(v, "HostPodDeleted").await["count"], 1);
    }
    eventually("a line for each pod", async || daemon.logged("stranded").len() >= 3).await;
    assert_eq!((daemon.logged("stranded").len(), daemon.metric("stranded_pods_ended_total").await), (3, 3.0));
}

#[tokio::test]
async fn only_a_deleted_pod_with_no_grace_left_and_no_host_pod_is_ended() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let mut pairs = Vec::new();
    for name in ["stranded", "grace-runs-out", "in-grace", "not-deleted", "host-lives", "succeeded"] {
        pairs.push(running_pair(&scene, &finalized(name)).await);
    }
    let [stranded, runs_out, in_grace, not_deleted, host_lives, succeeded] = &pairs[..] else {
        unreachable!()
    };
    succeeded.h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    for pair in [succeeded, in_grace, not_deleted, runs_out, stranded] {
        pair.h.delete().await;
    }
    sleep(BETWEEN_DELETIONS).await;
    for (pair, grace) in [(succeeded, 0), (in_grace, 600), (host_lives, 0), (runs_out, 3), (stranded, 0)] {
        pair.v.api.try_delete(&pair.v.path(), grace).await.unwrap();
    }

    for pair in [stranded, runs_out] {
        let pod = pair.v.until("the end", |pod| pod["status"]["phase"] == "Failed").await;
        let conditions =
            ["Ready", "ContainersReady", "DisruptionTarget"].map(|kind| status_of(&pod, kind).unwrap());
        assert_eq!(conditions, ["False", "False", "True"]);
        let container = &pod["status"]["containerStatuses"][0];
        let ended = &container["state"]["terminated"];
        assert_eq!(
            json!([container["ready"], container["state"]["running"], ended["exitCode"], ended["startedAt"]]),
            json!([false, null, 137, TIME])
        );
    }
    scene.at_rest().await;
    for (pair, phase) in
        [(in_grace, "Running"), (not_deleted, "Running"), (host_lives, "Running"), (succeeded, "Succeeded")]
    {
        assert_eq!(pair.v.get().await["status"]["phase"], phase, "{}", pair.v.name);
    }
}

#[tokio::test]
async fn a_silent_host_watch_does_not_make_a_pod_look_stranded() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    scene.host_proxy.silence();
    let Pair { v, h } = scene.custom_pair(&finalized("job"), |_| {}).await;
    h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    h.delete().await;
    v.delete().await;
    let ended = v.until("an end", |pod| pod["status"]["phase"] != "Pending").await;
    assert_eq!((text(&ended["status"]["phase"]), status_of(&ended, "DisruptionTarget")), ("Succeeded", None));
}

#[tokio::test]
async fn the_end_that_the_garbage_collector_gave_a_deleted_pod_stays() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = running_pair(&scene, &finalized("web")).await;
    v.api.try_delete(&v.path(), 600).await.unwrap();
    v.patch("kube-controller-manager", json!({"phase": "Failed"})).await;
    scene.at_rest().await;
    h.patch("kubelet", json!({"phase": "Succeeded", "message": "done"})).await;
    assert_eq!(
        v.until("the rest", |pod| pod["status"]["message"] == "done").await["status"]["phase"],
        "Failed"
    );
}

#[tokio::test]
async fn a_restored_pod_stays_clean_and_follows_its_new_host_pod() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    for seen_at_once in [false, true] {
        // A restore takes the pod's node away too, which no request can do.
        let Pair { v, h } = scene.unbound_pair(&virtual_pod(&format!("web-{seen_at_once}")), |_| {}).await;
        h.patch("kubelet", running("True")).await;
        v.patch("pod-status-syncer", running("True")).await;
        round_trip(&scene.pair(&format!("first-{seen_at_once}")).await, "True").await;
        if !seen_at_once {
            scene.virt_proxy.inject(|_| Some(Fault::Answer(502)));
            scene.virt_proxy.cut();
            daemon.logs_once("cannot watch").await;
        }
        let reset = json!([{"op": "replace", "path": "/status", "value": {}}]);
        let status = format!("{}/status", v.path());
        let clean =
            v.api.call(http::Method::PATCH, &status, "application/json-patch+json", &reset).await.unwrap();
        h.patch("kubelet", json!({"phase": "Failed"})).await;
        h.delete().await;
        scene.virt_proxy.heal();
        round_trip(&scene.pair(&format!("other-{seen_at_once}")).await, "True").await;
        scene.at_rest().await;
        assert_eq!(v.get().await, clean);

        let on_h = scene.host_only(&host_pod(&clean)).await.patch("kubelet", running("True")).await;
        v.bind().await;
        v.until("the new host pod's status", |pod| pod["status"] == on_h["status"]).await;
    }
}

#[tokio::test]
async fn pods_that_wait_for_the_virtual_scheduler_or_are_another_controllers_are_not_missing() {
    let scene = Scene::new().await;
    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[EVENT_RIGHTS]].concat()).await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let mut pod = virtual_pod("gated");
    pod["spec"]["schedulingGates"] = json!([{"name": "queue"}]);
    let (gated, _) = scene.virtual_only(&pod).await;
    let (too_big, _) = scene.virtual_only(&virtual_pod("too-big")).await;
    let verdict =
        json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no room"});
    too_big.patch("kube-scheduler", json!({"conditions": [verdict]})).await;

    let mark = |pod: &mut Value| pod["metadata"]["labels"]["vcluster.loft.sh/controlled-by"] = "other".into();
    let mut pod = virtual_pod("marked");
    mark(&mut pod);
    let unmark = |h: &mut Value| h["metadata"]["labels"]["vcluster.loft.sh/controlled-by"] = "".into();
    let foreign =
        [scene.custom_pair(&pod, unmark).await, scene.custom_pair(&virtual_pod("on-host"), mark).await];
    for Pair { v, h } in &foreign {
        tokio::join!(v.set("tenant", GATE, "True"), h.patch("kubelet", running("True")));
    }
    let (missing, _) = scene.virtual_only(&virtual_pod("missing")).await;

    event_on(&missing, "HostPodMissing").await;
    let counts =
        |s: &Value| ["missing_on_host", "orphaned_on_host", "unscheduled"].map(|count| s[count].clone());
    assert_eq!(counts(&daemon.summary(|_| true).await), [1, 0, 2]);
    assert_eq!(scene.writes(), [0, 0]);
    for (v, reason) in [
        (&gated, "not scheduled: SchedulingGated"),
        (&too_big, "not scheduled: Unschedulable: no room"),
        (&foreign[0].v, "another controller"),
        (&foreign[1].v, "another controller"),
    ] {
        assert_eq!(events_on(v).await, [] as [Value; 0]);
        let Output { code, stdout, .. } = scene.run("status", &[&v.id()]).await;
        assert!(code == 0 && stdout.contains(reason), "{stdout}");
    }
    assert!(scene.run("status", &[]).await.stdout.contains("not scheduled: Unschedulable: no room"));

    // However long they have waited, vcluster gets its time once they go on.
    gated.api.merge(&gated.path(), json!({"spec": {"schedulingGates": null}})).await;
    too_big.bind().await;
    assert_eq!(counts(&daemon.summary(|summary| summary["unscheduled"] == 0).await), [1, 0, 0]);
    assert!(!scene.run("status", &[]).await.stdout.contains(&too_big.id()));
    tokio::join!(event_on(&gated, "HostPodMissing"), event_on(&too_big, "HostPodMissing"));
}
