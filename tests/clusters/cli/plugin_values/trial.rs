//! The short-lived pod that proves an image. A real controller runs the Job, and the test plays the kubelet.

use super::{admission::require, *};

#[tokio::test]
async fn an_image_is_proven_by_running_it_where_vcluster_runs_and_the_pod_is_removed() {
    let mut scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let _controllers = scene.lab().host.start_controller_manager("job,garbagecollector").unwrap();
    scene.virt_proxy.set_plugin(false);
    install_vcluster(&scene, &scene.virt_proxy.url, None).await;
    let workload = format!("/apis/apps/v1/namespaces/{}/statefulsets/demo", scene.host_namespace);
    let placed = json!({"nodeSelector": {"pool": "control"}, "tolerations": [{"operator": "Exists"}]});
    scene.host.merge(&workload, json!({"spec": {"template": {"spec": placed}}})).await;

    let report = check_as(&scene, "admin", &[IMAGE]).await;
    let unchecked = report["findings"].as_array().unwrap().iter().filter(|finding| finding["result"] != "ok");
    let unchecked: Vec<_> = unchecked.map(|finding| json!([finding["result"], finding["message"]])).collect();
    assert_eq!(
        unchecked,
        [json!(["unchecked", "no pod has run registry.example.com/syncer:1 where vcluster runs"])]
    );

    let trials = format!("{}?labelSelector=job-name", scene.host_pods());
    let values =
        || run(from_laptop(&scene, "admin", &["plugin", "values", "-n", &scene.host_namespace, IMAGE]));
    for (state, code, said) in [
        (
            json!({"waiting": {"reason": "ErrImagePull", "message": "not found"}}),
            1,
            "cannot pull its image: ErrImagePull: not found",
        ),
        (json!({"terminated": {"exitCode": 255, "reason": "Error"}}), 1, "ends with exit code 255"),
        (json!({"terminated": {"exitCode": 0}}), 0, "trying"),
    ] {
        let kubelet = async {
            let pod = within(60 * SECOND, "the trial", async || scene.host.items(&trials).await.pop()).await;
            let spec = &pod["spec"];
            assert_eq!(
                [&spec["nodeSelector"], &spec["serviceAccountName"]],
                [&placed["nodeSelector"], &json!("vc-demo")]
            );
            assert!(
                pod["metadata"]["labels"]["app"].is_null()
                    && spec["tolerations"][0] == placed["tolerations"][0]
            );
            let pod = PodRef::of(&scene.host, &pod);
            pod.patch(
                "kubelet",
                json!({"containerStatuses": [{"name": "pod-status-syncer", "state": state}]}),
            )
            .await;
            let is_deleted = |found: Value| found["metadata"]["deletionTimestamp"].is_string();
            eventually("its deletion", async || pod.api.try_get(&pod.path()).await.map_or(true, is_deleted))
                .await;
            pod.api.try_delete(&pod.path(), 0).await.ok();
        };
        let (output, ()) = tokio::join!(values(), kubelet);
        assert!(output.code == code && output.stderr.contains(said), "{}", output.stderr);
        assert_eq!(output.stdout.is_empty(), code != 0);
        eventually("the pod to go", async || scene.host.items(&trials).await.is_empty()).await;
    }

    require(&scene, "object.metadata.ownerReferences[0].kind != 'Job'").await;
    let Output { code, stderr, .. } = values().await;
    assert!(code == 1 && stderr.contains("rule {17}") && stderr.contains("--skip-image-trial"), "{stderr}");
}
