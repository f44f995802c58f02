//! The rest of the status, pairing, and pods that are odd.

use crate::scene::*;

#[tokio::test]
async fn the_whole_status_comes_up_with_changes_and_removals() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.pair("web").await;
    let changes = [
        json!({"reason": "Why", "message": "text"}),
        json!({"podIP": "198.51.100.9", "podIPs": [{"ip": "198.51.100.9"}, {"ip": "2001:db8::9"}]}),
        json!({"reason": null, "message": null, "podIP": null, "podIPs": null, "startTime": null}),
    ];
    for change in changes {
        let on_h = h.try_patch("kubelet", MERGE, change).await.unwrap();
        v.until("the host's status", |on_v| on_v["status"] == on_h["status"]).await;
    }
    v.patch("tenant", json!({"message": "forged", "hostIP": "192.0.2.99", "hostIPs": null})).await;
    v.until("the undo", |pod| pod["status"]["message"].is_null() && pod["status"]["hostIP"] == "192.0.2.1")
        .await;
}

#[tokio::test]
async fn injected_containers_and_the_hosts_qos_class_stay_down() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let container = |name| json!({"name": name, "image": "x"});
    let mut pod = virtual_pod("web");
    pod["spec"]["containers"] = json!([container("app")]);
    pod["spec"]["initContainers"] = json!([container("setup")]);
    let inject = |h: &mut Value| {
        let mesh = json!({"name": "mesh", "image": "x", "resources": {"requests": {"cpu": "1"}}});
        h["spec"]["containers"] = json!([mesh, container("app")]);
        h["spec"]["initContainers"] = json!([container("mesh-init"), container("setup")]);
    };
    let Pair { v, h } = scene.custom_pair(&pod, inject).await;
    let debug = async |pod: &PodRef, names: &[&'static str]| {
        let spec = json!({"ephemeralContainers": names.iter().copied().map(container).collect::<Vec<_>>()});
        pod.api.merge(&format!("{}/ephemeralcontainers", pod.path()), json!({"spec": spec})).await;
    };
    debug(&v, &["debug"]).await;
    debug(&h, &["admin-debug", "debug"]).await;
    let statuses = |names: [&str; 2]| names.map(container_status);
    let status = json!({"containerStatuses": statuses(["mesh", "app"]), "initContainerStatuses": statuses(["mesh-init", "setup"]),
        "ephemeralContainerStatuses": statuses(["admin-debug", "debug"]), "phase": "Running"});
    let on_h = h.patch("kubelet", status).await;

    let on_v = v.until("the phase", |pod| pod["status"]["phase"] == "Running").await;
    for list in ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses"] {
        assert_eq!(on_v["status"][list], json!([on_h["status"][list][1]]));
    }
    assert_eq!([&on_v["status"]["qosClass"], &on_h["status"]["qosClass"]], ["BestEffort", "Burstable"]);
}

#[tokio::test]
async fn conditions_take_the_hosts_order_with_the_next_write_and_not_before() {
    let scene = Scene::new().await;
    let Pair { v, h } = scene.pair("web").await;
    let _daemon = scene.daemon(&[]).await;
    let on_h = h.get().await;
    v.until("the host's status", |pod| pod["status"] == on_h["status"]).await;

    let mut conditions = on_h["status"]["conditions"].as_array().unwrap().clone();
    conditions
        .push(json!({"type": GATE, "status": "True", "lastProbeTime": TIME, "lastTransitionTime": TIME}));
    conditions.reverse();
    let [up, _] = scene.at_rest().await;
    v.try_patch("tenant", MERGE, json!({"conditions": conditions})).await.unwrap();
    h.shows(GATE, "True").await;
    assert_eq!(scene.at_rest().await[0], up);
    h.patch("kubelet", json!({"message": "next"})).await;
    conditions.reverse();
    assert_eq!(
        v.until("the write", |pod| pod["status"]["message"] == "next").await["status"]["conditions"],
        json!(conditions)
    );
}

#[tokio::test]
async fn injected_devices_and_volumes_and_a_refused_sub_field_alone_stay_behind() {
    let flags = &["--feature-gates=ResourceHealthStatus=true,DRAExtendedResource=true"];
    let flavor = || Flavor { minor: Some("1.34"), flags };
    let scene = Scene::private(flavor(), flavor()).await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let mut pod = virtual_pod("web");
    let mut second = pod["spec"]["containers"][0].clone();
    (second["name"], second["ports"]) = ("second".into(), Value::Null);
    pod["spec"]["containers"].as_array_mut().unwrap().push(second);
    pod["spec"]["resourceClaims"] = json!([{"name": "gpu", "resourceClaimName": "gpu"}]);
    pod["spec"]["containers"][0]["resources"]["limits"]["tenant.io/own"] = "1".into();
    let inject = |h: &mut Value| {
        h["spec"]["containers"][0]["resources"]["limits"]["host.io/injected"] = "1".into();
        // The pod declares this claim, but on the virtual side no container uses it.
        h["spec"]["containers"][1]["resources"]["claims"] = json!([{"name": "gpu"}]);
    };
    let Pair { v, h } = scene.custom_pair(&pod, inject).await;

    let health = |name| json!({"name": name, "resources": [{"resourceID": "0", "health": "Healthy"}]});
    let mut expected = ["app", "second"].map(container_status);
    expected.iter_mut().for_each(|container| container["lastState"] = json!({}));
    expected[0]["allocatedResourcesStatus"] = json!([health("tenant.io/own")]);
    let mut status = running("True");
    status["containerStatuses"] = json!(expected);
    let [app, second] = &mut status["containerStatuses"].as_array_mut().unwrap()[..] else { unreachable!() };
    app["allocatedResourcesStatus"] = json!([health("host.io/injected"), health("tenant.io/own")]);
    app["volumeMounts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "host-secret", "mountPath": "/injected"}));
    second["allocatedResourcesStatus"] = json!([health("claim:gpu")]);
    let request = json!({"containerName": "app", "resourceName": "host.io/injected", "requestName": "r"});
    status["extendedResourceClaimStatus"] =
        json!({"resourceClaimName": "on-host", "requestMappings": [request]});
    let mut on_h = h.patch("kubelet", status).await;
    assert!(on_h["status"]["extendedResourceClaimStatus"].is_object());

    let on_v = v.shows("Ready", "True").await;
    assert_eq!(on_v["status"]["containerStatuses"], json!(expected));
    assert_eq!(on_v["status"]["extendedResourceClaimStatus"], Value::Null);
    let [up, _] = scene.at_rest().await;
    let mut containers = on_h["status"]["containerStatuses"].take();
    (containers[1]["restartCount"], expected[1]["restartCount"]) = (1.into(), 1.into());
    h.patch("kubelet", json!({"containerStatuses": containers})).await;
    v.until("the restart", |pod| pod["status"]["containerStatuses"] == json!(expected)).await;
    assert_eq!(scene.at_rest().await[0], up + 1);
    daemon.refreshes(1).await;
    let summary = daemon.summary(|_| true).await;
    assert_eq!(json!([summary["healthy"], summary["failing"], summary["drifted"]]), json!([true, 0, 0]));
    assert_eq!(daemon.warnings().len(), 1);
}

#[tokio::test]
async fn observed_generations_never_exceed_the_receivers() {
    let scene = Scene::newest().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("web").await;
    v.api.merge(&v.path(), json!({"spec": {"activeDeadlineSeconds": 900}})).await;
    let ahead = scene.synced("ahead").await;
    for pod in [&ahead.v, &ahead.h] {
        pod.api.merge(&pod.path(), json!({"spec": {"activeDeadlineSeconds": 900}})).await;
    }
    let observed =
        |kind, generation| json!([{"type": kind, "status": "True", "observedGeneration": generation}]);
    v.patch("tenant", json!({"conditions": observed(GATE, 2)})).await;
    ahead.h.patch("kubelet", json!({"observedGeneration": 7, "conditions": observed("Ready", 7)})).await;

    assert_eq!(find(&h.shows(GATE, "True").await, GATE).unwrap()["observedGeneration"], 1);
    scene.at_rest().await;
    let on_v = ahead.v.shows("Ready", "True").await;
    assert_eq!(
        [&on_v["status"]["observedGeneration"], &find(&on_v, "Ready").unwrap()["observedGeneration"]],
        [2, 2]
    );
    scene.at_rest().await;
}

#[tokio::test]
async fn a_nominated_node_shows_until_the_virtual_pod_is_bound() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.custom_pair(&virtual_pod("web"), |h| h["spec"]["nodeName"] = Value::Null).await;
    h.patch("scheduler", json!({"nominatedNodeName": "n1"})).await;
    v.until("the nomination", |pod| pod["status"]["nominatedNodeName"] == "n1").await;
    v.api
        .create(
            &format!("{}/binding", v.path()),
            json!({"metadata": {"name": "web"}, "target": {"name": "n1"}}),
        )
        .await;
    h.patch("scheduler", json!({"nominatedNodeName": "n2", "message": "later"})).await;
    let on_v = v.until("the message", |pod| pod["status"]["message"] == "later").await;
    assert_eq!(on_v["status"]["nominatedNodeName"], Value::Null);
}

#[tokio::test]
async fn resource_claims_come_up_under_their_virtual_names_only() {
    let scene = Scene::newest().await;
    let daemon = scene.daemon(&[]).await;
    let claim = json!({"metadata": {"name": "gpu-on-host", "annotations": {"vcluster.loft.sh/object-name": "my-gpu"}}, "spec": {}});
    scene
        .host
        .create(
            &format!("/apis/resource.k8s.io/v1/namespaces/{}/resourceclaims", scene.host_namespace),
            claim,
        )
        .await;
    let wants = |names: &[&str]| {
        names.iter().map(|name| json!({"name": name, "resourceClaimTemplateName": "t"})).collect()
    };
    let mut pod = virtual_pod("web");
    pod["spec"]["resourceClaims"] = wants(&["gpu", "unnamed"]);
    let Pair { v, h } = scene
        .custom_pair(&pod, |h| h["spec"]["resourceClaims"] = wants(&["gpu", "unnamed", "injected"]))
        .await;
    let statuses = ["gpu", "unnamed", "injected"]
        .map(|name| json!({"name": name, "resourceClaimName": format!("{name}-on-host")}));
    h.patch("kubelet", json!({"resourceClaimStatuses": statuses, "phase": "Running"})).await;

    let on_v = v.until("the rest of the status", |pod| pod["status"]["phase"] == "Running").await;
    assert!(!on_v.to_string().contains("on-host"));
    assert!(text(&daemon.logs_once("resource claim").await["error"]).contains("get resourceclaims"));

    scene.grant_on_host(&[("resource.k8s.io", "resourceclaims", "get")]).await;
    let expected = json!([{"name": "gpu", "resourceClaimName": "my-gpu"}]);
    v.until("the claim", |pod| pod["status"]["resourceClaimStatuses"] == expected).await;
    h.patch("kubelet", json!({"resourceClaimStatuses": null})).await;
    v.until("the claim to go", |pod| pod["status"]["resourceClaimStatuses"].is_null()).await;
}

#[tokio::test]
async fn a_finished_pod_stays_finished_unless_someone_else_finished_it() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("job").await;
    let phase = async |wanted: &str| v.until(wanted, |pod| pod["status"]["phase"] == wanted).await;
    v.patch("tenant", json!({"phase": "Succeeded"})).await;
    phase("Running").await;
    h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    let finished = phase("Succeeded").await;

    daemon.stop().await;
    h.patch("kubelet", json!({"phase": "Running", "message": "again"})).await;
    let _daemon = scene.daemon(&[]).await;
    scene.at_rest().await;
    assert_eq!(v.get().await, finished);
    h.patch("kubelet", json!({"phase": "Failed"})).await;
    assert_eq!(phase("Failed").await["status"]["message"], "again");
}

#[tokio::test]
async fn status_flows_while_both_pods_terminate() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let mut pod = virtual_pod("web");
    pod["spec"]["nodeName"] = "n1".into();
    let pair = scene.custom_pair(&pod, |_| {}).await;
    for pod in [&pair.v, &pair.h] {
        assert!(
            pod.api.try_delete(&pod.path(), 600).await.unwrap()["metadata"]["deletionTimestamp"].is_string()
        );
    }
    round_trip(&pair, "True").await;
}

#[tokio::test]
async fn a_host_pod_that_fails_and_vanishes_at_once_leaves_its_last_status() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    for outage in [false, true] {
        let Pair { v, h } = scene.synced(&format!("job-{outage}")).await;
        if outage {
            scene.virt_proxy.on_pod_writes(Fault::Answer(500));
        }
        h.patch("kubelet", json!({"phase": "Failed", "reason": "Evicted"})).await;
        h.delete().await;
        scene.at_rest().await;
        scene.virt_proxy.heal();
        v.until("the last status", |pod| {
            pod["status"]["phase"] == "Failed" && pod["status"]["reason"] == "Evicted"
        })
        .await;
    }
}

#[tokio::test]
async fn only_the_label_and_all_three_annotations_pair_pods() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let spoilers = [
        ("labels", "managed-by", json!("another")),
        ("annotations", "object-uid", json!("another")),
        ("annotations", "object-name", json!("another")),
        ("annotations", "object-namespace", Value::Null),
    ];
    for (map, key, value) in spoilers {
        let spoil = |h: &mut Value| h["metadata"][map][format!("vcluster.loft.sh/{key}")] = value;
        let pair = scene.custom_pair(&virtual_pod(key), spoil).await;
        pair.h.patch("kubelet", running("True")).await;
        pair.v.set("tenant", GATE, "True").await;
    }
    assert_eq!(scene.at_rest().await, [0, 0]);
    round_trip(
        &scene.custom_pair(&virtual_pod("web"), |h| h["metadata"]["name"] = "any-name".into()).await,
        "True",
    )
    .await;
}

#[tokio::test]
async fn host_pods_are_found_in_listed_namespaces_or_all() {
    let mut scene = Scene::new().await;
    let elsewhere = Site { host_namespace: format!("{}-b", scene.host_namespace), ..scene.clone() };
    scene.host.create_namespace(&elsewhere.host_namespace).await;
    scene.host.grant("syncer", Some(&elsewhere.host_namespace), POD_RIGHTS).await;
    let pairs = [scene.pair("here").await, elsewhere.pair("there").await];
    let daemon = scene
        .daemon(&["--host-namespace", &scene.host_namespace, "--host-namespace", &elsewhere.host_namespace])
        .await;
    tokio::join!(round_trip(&pairs[0], "True"), round_trip(&pairs[1], "True"));

    daemon.stop().await;
    scene.spoil().host.admin().grant("syncer", None, POD_RIGHTS).await;
    let _daemon = scene.daemon(&["--all-host-namespaces"]).await;
    tokio::join!(round_trip(&pairs[0], "False"), round_trip(&pairs[1], "False"));
}

#[tokio::test]
async fn of_two_host_pods_the_newer_is_followed_until_it_terminates() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let Pair { v, .. } = scene.synced("web").await;
    // Creation times have whole seconds.
    sleep(SECOND).await;
    let mut twin = host_pod(&v.get().await);
    twin["metadata"]["name"] = "twin".into();
    let twin = scene.host_only(&twin).await;
    twin.patch("kubelet", running("True")).await;
    v.shows("Ready", "True").await;
    assert_eq!(daemon.logs_once("more than one host pod").await["followed"], twin.id());
    daemon.summary(|summary| summary["duplicated_on_host"] == 1).await;
    twin.api.try_delete(&twin.path(), 600).await.unwrap();
    v.shows("Ready", "False").await;
}

#[tokio::test]
async fn odd_pods_sync_and_their_text_stays_text() {
    let scene = Scene::new().await;
    let flags = ["--log-format=text", "--log-level=trace", "--refresh-interval=200ms"];
    let daemon = scene.spawn(&flags);
    let Pair { v, h } = scene.synced("web").await;
    let nasty = "x\n2026-01-01T00:00:00Z ERROR forged\u{1b}[2J\u{9b}\u{202e}\"\\";
    let mut conditions = v.get().await["status"]["conditions"].take();
    let odd = [
        json!({"type": GATE, "status": nasty}),
        condition(GATE, "True"),
        json!({"type": "empty", "status": ""}),
    ];
    conditions.as_array_mut().unwrap().extend(odd);
    v.try_patch("tenant", MERGE, json!({"conditions": conditions})).await.unwrap();
    h.shows(GATE, nasty).await;
    h.shows("empty", "").await;

    h.set("kubelet", "ContainersReady", "False").await;
    let on_v = v.shows("ContainersReady", "False").await;
    assert_eq!(
        on_v["status"]["conditions"].as_array().unwrap().iter().filter(|c| c["type"] == GATE).count(),
        2
    );
    assert_eq!(scene.at_rest().await[1], 1);
    let log = daemon.process.log();
    assert!(log.contains("forged") && !log.contains(['\u{1b}', '\u{9b}', '\u{202e}']), "{log}");
    assert!(!log.contains("\n2026-01-01") && !log.contains(SECRET) && !log.contains("syncer-token"), "{log}");
}

#[tokio::test]
async fn a_pod_that_its_own_server_cannot_read_back_syncs() {
    let scene = Scene::new().await;
    let (odd, sound) = (scene.pair("odd").await, scene.pair("sound").await);
    // Stored as the year -1, which neither Go nor a typed client can parse again.
    let timeless = json!({"type": GATE, "status": "True", "lastTransitionTime": "0000-01-01T00:00:00+01:00"});
    odd.v.patch("tenant", json!({"conditions": [timeless]})).await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    round_trip(&sound, "True").await;
    tokio::join!(odd.h.shows(GATE, "True"), odd.v.shows("Ready", "False"));
    scene.at_rest().await;
    assert_eq!(daemon.warnings(), [] as [Value; 0]);
}

#[tokio::test]
async fn a_forged_container_exit_is_undone_though_the_server_forbids_that_transition() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let mut pod = virtual_pod("job");
    pod["spec"]["restartPolicy"] = "Never".into();
    let Pair { v, h } = scene.custom_pair(&pod, |_| {}).await;
    let on_h = h.patch("kubelet", running("True")).await;
    v.shows("Ready", "True").await;
    let mut exited = container_status("app");
    exited["state"] = json!({"terminated": {"exitCode": 0}});
    v.patch("tenant", json!({"containerStatuses": [exited]})).await;
    v.until("the host's status", |pod| pod["status"] == on_h["status"]).await;
}

#[tokio::test]
async fn a_last_status_arrives_though_the_watch_was_broken_at_that_moment() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&[]).await;
    let Pair { v, h } = scene.synced("job").await;
    scene.host_proxy.inject(|_| Some(Fault::Answer(502)));
    scene.host_proxy.cut();
    daemon.logs_once("cannot watch").await;
    h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    h.delete().await;
    scene.host_proxy.heal();
    v.until("the last status", |pod| pod["status"]["phase"] == "Succeeded").await;
}
