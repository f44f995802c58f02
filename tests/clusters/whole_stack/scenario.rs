//! What tenants do in a vcluster. Each part waits for its outcome, and so fails where that differs.

use futures::{StreamExt, future::join_all};

use super::stack::Stack;
use crate::scene::*;

pub const HOST_GATE: &str = "lb.example.com/registered";
pub const JOBS: &str = "/apis/batch/v1/namespaces/default/jobs";
pub const STARTED: usize = 15;

fn container(name: &str) -> Value {
    json!({"name": name, "image": "localhost/sleep:1"})
}

pub fn pod(app: &str) -> Value {
    json!({"metadata": {"name": app, "labels": {"app": app}}, "spec": {"containers": [container("app")]}})
}

fn template(app: &str) -> Value {
    json!({"metadata": {"labels": {"app": app}}, "spec": pod(app)["spec"]})
}

/// Its pods run until they are deleted, unless there is a `command`. A disruption does not count against it.
pub fn job(app: &str, command: Option<&str>) -> Value {
    let mut template = template(app);
    template["spec"]["restartPolicy"] = "Never".into();
    let until_killed = ["sh", "-c", "trap 'exit 143' TERM; sleep 86400 & wait"];
    template["spec"]["containers"][0]["command"] =
        command.map_or(json!(until_killed), |command| json!([command]));
    let ignore = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
    json!({"metadata": {"name": app}, "spec": {"template": template, "backoffLimit": 0,
        "podReplacementPolicy": "Failed", "podFailurePolicy": {"rules": [ignore]}}})
}

pub async fn evict(pod: &PodRef) {
    let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}});
    pod.api.create(&format!("{}/eviction", pod.path()), eviction).await;
}

async fn until(stack: &Stack, path: &str, holds: impl Fn(&Value) -> bool) {
    eventually(path, async || holds(&stack.virt.get(path).await)).await;
}

async fn start_pods(stack: &Stack, app: &str) -> Vec<Pair> {
    for number in 0..STARTED {
        let mut pod = pod(app);
        pod["metadata"]["name"] = format!("{app}-{number}").into();
        stack.virtual_only(&pod).await;
        sleep(SECOND / 2).await;
    }
    stack.running(app, STARTED).await
}

pub async fn plain_pods(stack: &Stack) {
    for Pair { v, h } in start_pods(stack, "plain").await {
        eventually("equal statuses", async || v.get().await["status"] == h.get().await["status"]).await;
    }
    let on_node = stack.virt.items("/api/v1/nodes/n1/proxy/pods").await;
    let plain: Vec<_> = on_node.iter().filter(|pod| pod["metadata"]["labels"]["app"] == "plain").collect();
    assert_eq!(plain.len(), STARTED);
    for pod in plain {
        let status = &pod["status"];
        assert!(status["podIP"].is_string() && status["containerStatuses"].is_array(), "{status}");
        assert_eq!(status_of(pod, "Ready"), Some("True"));
    }
}

/// Plays a network plugin, at moments that are spread over the first status writes of a pod.
pub async fn annotated_pods(stack: &Stack) {
    let pods = format!("{}?labelSelector=app=annotated&fieldSelector=spec.nodeName=n1&", stack.host_pods());
    let events =
        stack.host.watch(&pods, "0").await.unwrap().map(|line| serde_json::from_str::<Value>(&line).unwrap());
    let bound = events.filter(|event| std::future::ready(event["type"] == "ADDED")).take(STARTED);
    let annotate = bound.enumerate().for_each_concurrent(None, async |(number, event)| {
        sleep(SECOND / 200 * number as u32).await;
        let h = PodRef::of(&stack.host, &event["object"]);
        h.api
            .merge(&h.path(), json!({"metadata": {"annotations": {"network.example.com/address": "set"}}}))
            .await;
    });
    for Pair { v, .. } in tokio::join!(start_pods(stack, "annotated"), annotate).0 {
        v.until("the annotation", |pod| {
            pod["metadata"]["annotations"]["network.example.com/address"] == "set"
        })
        .await;
    }
}

async fn deployment_with_gates(stack: &Stack) {
    let deployments = "/apis/apps/v1/namespaces/default/deployments";
    let mut template = template("gated");
    template["spec"]["readinessGates"] = json!([{"conditionType": GATE}, {"conditionType": HOST_GATE}]);
    let spec = json!({"replicas": 2, "selector": {"matchLabels": {"app": "gated"}}, "template": template});
    stack.virt.create(deployments, json!({"metadata": {"name": "gated"}, "spec": spec})).await;
    // One write at a time, since stock vcluster loses one of two.
    for Pair { v, h } in stack.running("gated", 2).await {
        sleep(SECOND).await;
        v.set("tenant", GATE, "True").await;
        h.shows(GATE, "True").await;
        sleep(2 * SECOND).await;
        h.set("lb", HOST_GATE, "True").await;
        v.shows("Ready", "True").await;
    }
    until(stack, &format!("{deployments}/gated"), |deployment| {
        deployment["status"]["availableReplicas"] == 2
    })
    .await;
    let table = stack.kubectl(&["get", "pods", "-l", "app=gated", "-o", "wide", "--no-headers"]).await;
    assert!(table.lines().count() == 2 && table.lines().all(|line| line.ends_with(" 2/2")), "{table}");
}

async fn stateful_set(stack: &Stack) {
    let sets = "/apis/apps/v1/namespaces/default/statefulsets";
    let spec = json!({"replicas": 2, "serviceName": "set", "selector": {"matchLabels": {"app": "set"}},
        "template": template("set")});
    stack.virt.create(sets, json!({"metadata": {"name": "set"}, "spec": spec})).await;
    until(stack, &format!("{sets}/set"), |set| set["status"]["readyReplicas"] == 2).await;
}

async fn jobs(stack: &Stack) {
    for (app, command, outcome) in [("succeeds", "true", "Complete"), ("fails", "false", "Failed")] {
        stack.virt.create(JOBS, job(app, Some(command))).await;
        until(stack, &format!("{JOBS}/{app}"), |job| status_of(job, outcome) == Some("True")).await;
    }
    // On the host, as a drain does. Its replacement shows that the Job saw the disruption.
    stack.virt.create(JOBS, job("evicted", None)).await;
    let first = stack.running("evicted", 1).await.remove(0);
    evict(&first.h).await;
    eventually("the pod to go", async || first.v.api.try_get(&first.v.path()).await.is_err()).await;
    stack.running("evicted", 1).await;
}

async fn sidecars_and_an_ephemeral_container(stack: &Stack) {
    let mut pod = pod("sidecars");
    let (mut setup, mut sidecar) = (container("setup"), container("sidecar"));
    (setup["command"], sidecar["restartPolicy"]) = (json!(["true"]), "Always".into());
    pod["spec"]["initContainers"] = json!([setup, sidecar]);
    pod["spec"]["containers"] = json!([container("app"), container("helper")]);
    let (v, _) = stack.virtual_only(&pod).await;
    v.shows("Ready", "True").await;
    let debug = json!({"spec": {"ephemeralContainers": [container("debug")]}});
    v.api.merge(&format!("{}/ephemeralcontainers", v.path()), debug).await;
    v.until("the ephemeral container", |pod| {
        pod["status"]["ephemeralContainerStatuses"][0]["state"]["running"].is_object()
    })
    .await;
}

/// Without its licensed claim sync, vcluster passes the claim's name on as it is.
async fn resource_claim(stack: &Stack) {
    for (api, namespace) in [(&stack.virt, &stack.namespace), (&stack.host, &stack.host_namespace)] {
        let claims = format!("/apis/resource.k8s.io/v1/namespaces/{namespace}/resourceclaims");
        api.create(&claims, json!({"metadata": {"name": "device"}, "spec": {}})).await;
    }
    let mut pod = pod("claim");
    pod["spec"]["resourceClaims"] = json!([{"name": "device", "resourceClaimName": "device"}]);
    stack.virtual_only(&pod).await.0.shows("Ready", "True").await;
}

async fn image_edit(stack: &Stack) {
    let (v, _) = stack.virtual_only(&pod("edited")).await;
    v.shows("Ready", "True").await;
    stack.kubectl(&["set", "image", "pod/edited", "app=localhost/sleep:2"]).await;
    v.until("the restart", |pod| pod["status"]["containerStatuses"][0]["restartCount"] == 1).await;
    stack.kubectl(&["wait", "--for=condition=Ready", "pod/edited", "--timeout=30s"]).await;
}

pub async fn workloads(stack: &Stack) {
    use futures::FutureExt;
    join_all([
        deployment_with_gates(stack).boxed_local(),
        stateful_set(stack).boxed_local(),
        jobs(stack).boxed_local(),
        sidecars_and_an_ephemeral_container(stack).boxed_local(),
        resource_claim(stack).boxed_local(),
        image_edit(stack).boxed_local(),
    ])
    .await;
}
