//! charts/keep-plugin.yaml on a real API server. whole_stack/install.rs has it with vcluster's chart.

use crate::scene::*;

const REMOVABLE: &str = "pod-status-syncer.dev/removable";

#[tokio::test]
async fn it_refuses_only_an_update_that_takes_the_plugin_out_and_check_says_whether_it_holds() {
    let scene = Scene::private(Flavor::default(), Flavor::default()).await;
    scene.host.grant("other", Some(&scene.host_namespace), &[("*", "*", "*")]).await;
    let said = async |user: &str| {
        let report = check_as(&scene, user, &[]).await;
        let finding =
            report["findings"].as_array().unwrap().iter().find(|finding| finding["check"] == "policy");
        text(&finding.unwrap()["message"]).to_owned()
    };
    install_vcluster(&scene, &scene.virt_proxy.url, None).await;
    assert!(said("admin").await.contains("is not in force"));
    for object in
        serde_saphyr::from_multiple::<Value>(include_str!("../../../../charts/keep-plugin.yaml")).unwrap()
    {
        let resource = text(&object["kind"])
            .to_lowercase()
            .replace("policy", "policie")
            .replace("iebinding", "ybinding");
        scene.host.create(&format!("/apis/admissionregistration.k8s.io/v1/{resource}s"), object).await;
    }
    assert!(said("admin").await.contains("is in force"));

    install_vcluster(&scene, &scene.virt_proxy.url, Some(&[])).await;
    eventually("the policy", async || said("other").await.contains("is in force")).await;
    let set = format!("/apis/apps/v1/namespaces/{}/statefulsets/demo", scene.host_namespace);
    scene.host.merge(&set, json!({"metadata": {"annotations": {REMOVABLE: "true"}}})).await;
    assert!(said("other").await.contains("not in force while"));

    let with_init =
        |containers: Value| json!({"spec": {"template": {"spec": {"initContainers": containers}}}});
    for (resource, kind) in [("statefulsets", "StatefulSet"), ("deployments", "Deployment")] {
        let path = put(&scene, "apis/apps/v1", resource, kind, vcluster_workload("other", Some(&[]))).await;
        let update = async |patch: Value| scene.host.call(http::Method::PATCH, &path, MERGE, &patch).await;
        for remaining in [Value::Null, json!([{"name": "kubernetes", "image": "x"}])] {
            let (_, message) = update(with_init(remaining)).await.unwrap_err();
            assert!(message.contains("helm rollback") && message.contains(REMOVABLE), "{message}");
        }
        update(json!({"spec": {"replicas": 0}})).await.unwrap();
        update(with_init(json!([{"name": "pod-status-syncer", "image": "newer"}]))).await.unwrap();
        update(json!({"metadata": {"annotations": {REMOVABLE: "true"}}})).await.unwrap();
        update(with_init(Value::Null)).await.unwrap();
        update(json!({"metadata": {"annotations": {REMOVABLE: null}}})).await.unwrap();
        update(json!({"spec": {"replicas": 1}})).await.unwrap();
    }
}
