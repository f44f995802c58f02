//! `observedGeneration`, which the two pods count apart.

use crate::scene::*;

pub async fn edit_image(pod: &PodRef, image: &str) {
    let patch = json!([{"op": "replace", "path": "/spec/containers/0/image", "value": image}]);
    let manager = if pod.name.ends_with(VCLUSTER) { "vcluster" } else { "tenant" };
    let path = format!("{}?fieldManager={manager}", pod.path());
    pod.api.call(http::Method::PATCH, &path, "application/json-patch+json", &patch).await.unwrap();
}

/// The kubelet reports on the host pod as it is now. Returns what the virtual pod then shows.
async fn observe(scene: &Scene, Pair { v, h }: &Pair) -> i64 {
    let on_h = h.get().await;
    let (generation, mark) = (&on_h["metadata"]["generation"], &on_h["metadata"]["resourceVersion"]);
    let ready = json!({"type": "Ready", "status": "True", "observedGeneration": generation});
    h.patch("kubelet", json!({"observedGeneration": generation, "message": mark, "conditions": [ready]}))
        .await;
    v.until("the report", |pod| pod["status"]["message"] == *mark).await;
    scene.at_rest().await;
    shown(v).await
}

async fn shown(v: &PodRef) -> i64 {
    let pod = v.get().await;
    assert_eq!(pod["status"]["observedGeneration"], find(&pod, "Ready").unwrap()["observedGeneration"]);
    pod["status"]["observedGeneration"].as_i64().unwrap()
}

#[tokio::test]
async fn it_follows_the_specs_and_not_the_numbers() {
    let scene = Scene::newest().await;
    let daemon = scene.daemon(&[]).await;

    let merged @ Pair { v, h } = &scene.synced("two-edits-as-one").await;
    edit_image(v, "second").await;
    edit_image(v, "third").await;
    assert_eq!(observe(&scene, merged).await, 1);
    edit_image(h, "third").await;
    scene.at_rest().await;
    assert_eq!(shown(v).await, 1, "the kubelet has not seen it");
    assert_eq!(observe(&scene, merged).await, 3);

    let behind @ Pair { v, h } = &scene.synced("one-edit-of-two").await;
    edit_image(v, "second").await;
    edit_image(v, "third").await;
    // The copy of the first edit is then dated after the last edit.
    sleep(2 * SECOND).await;
    edit_image(h, "second").await;
    assert_eq!(observe(&scene, behind).await, 1);

    let mut pod = virtual_pod("gate-removed-early");
    pod["spec"]["schedulingGates"] = json!([{"name": "queue"}]);
    let (v, _) = scene.virtual_only(&pod).await;
    let ungated = v.api.merge(&v.path(), json!({"spec": {"schedulingGates": null}})).await;
    v.bind().await;
    let early = &Pair { v, h: scene.host_only(&host_pod(&ungated)).await };
    assert_eq!(observe(&scene, early).await, 2);

    let ahead @ Pair { v, h } = &scene.synced("host-edit").await;
    h.api.merge(&h.path(), json!({"spec": {"activeDeadlineSeconds": 900}})).await;
    assert_eq!(observe(&scene, ahead).await, 1);
    edit_image(v, "second").await;
    assert_eq!(observe(&scene, ahead).await, 1);
    h.api.merge(&h.path(), json!({"spec": {"activeDeadlineSeconds": 800}})).await;
    assert_eq!(observe(&scene, ahead).await, 1);

    daemon.stop().await;
    let writes = scene.writes();
    let _daemon = scene.daemon(&[]).await;
    assert_eq!(scene.at_rest().await, writes);
    for (pair, expected) in [(merged, 3), (behind, 1), (early, 2), (ahead, 1)] {
        assert_eq!(observe(&scene, pair).await, expected, "{} after a restart", pair.v.name);
    }
    edit_image(&ahead.h, "second").await;
    assert_eq!(observe(&scene, ahead).await, 2);
}

#[tokio::test]
async fn a_translated_image_gets_there_too_even_across_a_restart() {
    let scene = Scene::newest().await;
    let daemon = scene.daemon(&[]).await;
    let translate = |h: &mut Value| h["spec"]["containers"][0]["image"] = "mirror/first".into();
    let pair @ Pair { v, h } = &scene.custom_pair(&virtual_pod("web"), translate).await;
    assert_eq!(observe(&scene, pair).await, 1);
    edit_image(v, "second").await;
    edit_image(v, "third").await;
    assert_eq!(observe(&scene, pair).await, 1);
    edit_image(h, "mirror/second").await;
    assert_eq!(observe(&scene, pair).await, 1);
    edit_image(h, "mirror/third").await;
    assert_eq!(observe(&scene, pair).await, 3);

    daemon.stop().await;
    edit_image(v, "fourth").await;
    let daemon = scene.daemon(&[]).await;
    assert_eq!(observe(&scene, pair).await, 3);
    daemon.stop().await;
    edit_image(h, "mirror/fourth").await;
    let _daemon = scene.daemon(&[]).await;
    assert_eq!(observe(&scene, pair).await, 4);
}

#[tokio::test]
async fn an_edit_of_the_pods_own_resources_is_not_observed_as_vcluster_does_not_copy_it() {
    let scene = Scene::newest().await;
    let daemon = scene.daemon(&[]).await;
    // These servers cannot resize a pod's own resources, so the two pods differ from the start. The daemon
    // that restarts cannot tell that from a resize.
    let mut pod = virtual_pod("web");
    pod["spec"]["resources"] = json!({"limits": {"cpu": "2", "memory": "1Gi"}});
    let smaller = |h: &mut Value| h["spec"]["resources"]["limits"]["cpu"] = "1".into();
    let pair = &scene.custom_pair(&pod, smaller).await;
    assert_eq!(observe(&scene, pair).await, 1);
    daemon.stop().await;
    for image in ["another", text(&pod["spec"]["containers"][0]["image"])] {
        edit_image(&pair.v, image).await;
    }
    let _daemon = scene.daemon(&[]).await;
    assert_eq!(observe(&scene, pair).await, 1);
}
