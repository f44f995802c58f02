//! What vcluster's chart and ours put on the host.

use super::*;

pub fn answer_probe(scene: &Scene, code: u16) {
    scene.virt_proxy.inject(move |request| request.is_probe().then_some(Fault::Answer(code)));
}

pub fn control_plane_pod(name: &str, init_container: &str) -> Value {
    json!({"metadata": {"name": name, "labels": {"app": "vcluster", "release": VCLUSTER}}, "spec": {"nodeName": "n1",
        "initContainers": [{"name": init_container, "image": "x"}], "containers": [{"name": "syncer", "image": "x"}]}})
}

/// A StatefulSet or Deployment as vcluster's chart, or ours, labels it.
pub fn workload(name: &str, labels: Value, pod: Value) -> Value {
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    json!({"metadata": {"name": name, "labels": labels}, "spec": {"selector": {"matchLabels": labels}, "template": template}})
}

/// `plugin` has the arguments of the plugin's init container.
pub fn vcluster_workload(name: &str, plugin: Option<&[&str]>) -> Value {
    let init = plugin
        .map(|args| json!([{"name": "pod-status-syncer", "image": "pod-status-syncer:0.3.0", "args": args}]));
    let pod = json!({"serviceAccountName": "vc-demo", "nodeName": "n1", "initContainers": init,
        "containers": [{"name": "syncer", "image": "registry.example.com:5000/vcluster:0.36.1"}]});
    workload(name, json!({"app": "vcluster", "release": name}), pod)
}

pub async fn put(site: &Site, group: &str, resource: &str, kind: &str, mut object: Value) -> String {
    let path = format!(
        "/{group}/namespaces/{}/{resource}/{}",
        site.host_namespace,
        text(&object["metadata"]["name"])
    );
    (object["apiVersion"], object["kind"]) = (group.split_once('/').unwrap().1.into(), kind.into());
    site.host.apply(&path, object).await;
    path
}

pub async fn put_values(site: &Site, values: Value) {
    put_values_text(site, &values.to_string()).await;
}

pub async fn put_values_text(site: &Site, yaml: &str) {
    let secret = json!({"metadata": {"name": "vc-config-demo"}, "stringData": {"config.yaml": yaml}});
    put(site, "api/v1", "secrets", "Secret", secret).await;
}

/// What vcluster's chart and vcluster put on the host.
pub async fn install_vcluster(site: &Site, server: &str, plugin: Option<&[&str]>) {
    put(site, "apis/apps/v1", "statefulsets", "StatefulSet", vcluster_workload(VCLUSTER, plugin)).await;
    let config = kubeconfig(proxied(server), token("admin"), "").to_string();
    put(
        site,
        "api/v1",
        "secrets",
        "Secret",
        json!({"metadata": {"name": "vc-demo"}, "stringData": {"config": config}}),
    )
    .await;
    let plugins = if plugin.is_some() { json!({"pod-status-syncer": {}}) } else { json!({}) };
    put_values(site, json!({"plugins": plugins})).await;
}

/// Our chart's Deployment, with these flags.
pub async fn install_daemon(site: &Site, flags: &[(&str, &str)]) -> String {
    let env: Vec<_> = flags
        .iter()
        .map(|(name, value)| json!({"name": format!("POD_STATUS_SYNCER_{name}"), "value": value}))
        .collect();
    let pod = json!({"serviceAccountName": "s", "containers": [{"name": "daemon", "image": "x", "args": ["run"], "env": env}]});
    put(
        site,
        "apis/apps/v1",
        "deployments",
        "Deployment",
        workload("s", json!({"release": "demo-syncer"}), pod),
    )
    .await
}

/// A pod of the Deployment that `install_daemon` makes, with this status of its container.
pub async fn add_daemon_pod(scene: &Scene, name: &str, mut container: Value) {
    let pod = json!({"metadata": {"name": name, "labels": {"release": "demo-syncer"}},
        "spec": {"nodeName": "n1", "containers": [{"name": "daemon", "image": "x"}]}});
    container["name"] = "daemon".into();
    scene.host_only(&pod).await.patch("kubelet", json!({"containerStatuses": [container]})).await;
}

pub const CRD: &str =
    "/apis/apiextensions.k8s.io/v1/customresourcedefinitions/podstatussyncs.pod-status-syncer.dev";

pub fn status_resources(scene: &Scene) -> String {
    format!("/apis/pod-status-syncer.dev/v1alpha1/namespaces/{}/podstatussyncs", scene.host_namespace)
}

pub async fn grant_status_resource(scene: &Scene) {
    let group = "pod-status-syncer.dev";
    scene
        .grant_on_host(&[(group, "podstatussyncs", "list watch"), (group, "podstatussyncs/status", "patch")])
        .await;
}

/// Installs the CRD and an object that has no spec, and returns the object's path.
pub async fn install_status_resource(scene: &Scene) -> String {
    let crd = serde_saphyr::from_str(&run(command(BINARY, &["crd"])).await.stdout).unwrap();
    scene.host.apply(CRD, crd).await;
    let object = json!({"apiVersion": "pod-status-syncer.dev/v1alpha1", "kind": "PodStatusSync", "metadata": {"name": "main"}});
    eventually("the CRD", async || scene.host.try_create(&status_resources(scene), &object).await.is_ok())
        .await;
    grant_status_resource(scene).await;
    format!("{}/main", status_resources(scene))
}
