//! What goes wrong on a host: outages, restarts, drains and pauses.

use std::{fs, time::Duration};

use http::Method;

use super::{processes, stack::Stack};
use crate::{
    scene::*,
    support::{api::Refusal, process::signal, vcluster::setting},
};

/// Kills a part of the host, and lets it start again after `away`. The other half of this is `restartable`
/// in tests/node/clusters.sh.
async fn restart(part: &str, away: Duration) {
    let [pid_file, flag] =
        ["pid", "away"].map(|ending| setting("STACK_LAB").join(format!("{part}.{ending}")));
    fs::write(&flag, "").unwrap();
    signal(fs::read_to_string(&pid_file).unwrap().trim().parse().unwrap(), Signal::KILL);
    eventually(&format!("{part} to end"), async || !pid_file.exists()).await;
    sleep(away).await;
    fs::remove_file(flag).unwrap();
}

/// Returns once the host's API server is back. Every informer has backed off by then, for a random time of up
/// to a minute. The host's own parts are restarted, so that they run pods while vcluster's cache is behind.
pub async fn take_host_away(host: &Api, away: Duration) {
    restart("host", away).await;
    within(120 * SECOND, "the host's API server", async || host.try_get("/readyz").await.ok()).await;
    for part in ["kubelet", "scheduler", "controllers", "proxy"] {
        restart(part, Duration::ZERO).await;
    }
}

/// Returns the processes that got the signal.
pub async fn signal_daemons(stack: &Stack, how: Signal) -> Vec<u32> {
    let daemons = processes::daemons(stack).await;
    for pid in &daemons {
        signal(*pid, how);
    }
    daemons
}

/// With the pod's own grace period.
pub async fn delete_gracefully(pod: &PodRef) -> Result<Value, Refusal> {
    pod.api.call(Method::DELETE, &pod.path(), "application/json", &Value::Null).await
}

pub async fn is_gone(pod: &PodRef) -> bool {
    match pod.api.try_get(&pod.path()).await {
        Ok(found) => found["metadata"]["uid"] != pod.uid,
        Err((code, _)) => code == 404,
    }
}

/// The name of a host pod's virtual pod.
pub fn virtual_name(h: &Value) -> String {
    text(&h["metadata"]["annotations"]["vcluster.loft.sh/object-name"]).to_owned()
}

/// Removes each pod in the given way, and waits until all are gone. A pod may go by itself meanwhile.
async fn remove(stack: &Stack, pods: &[Value], how: impl AsyncFn(&PodRef) -> Result<Value, Refusal>) {
    let pods: Vec<_> = pods.iter().map(|pod| PodRef::of(&stack.host, pod)).collect();
    for pod in &pods {
        let answer = how(pod).await;
        assert!(matches!(answer, Ok(_) | Err((404, _))), "removing {}: {answer:?}", pod.name);
    }
    for pod in &pods {
        within(120 * SECOND, &format!("{} to go", pod.name), async || is_gone(pod).await.then_some(())).await;
    }
}

pub async fn delete_control_plane_pod(stack: &Stack) {
    remove(stack, &stack.control_plane_pods().await, delete_gracefully).await;
}

/// Evicts the tenant's host pods. Returns the names of their virtual pods.
pub async fn drain(stack: &Stack) -> Vec<String> {
    let pods = stack.host.items(&stack.tenants_host_pods()).await;
    remove(stack, &pods, async |pod| {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}});
        pod.api.try_create(&format!("{}/eviction", pod.path()), &eviction).await
    })
    .await;
    pods.iter().map(virtual_name).collect()
}

/// As `vcluster pause` does. Returns the names of the virtual pods whose host pods it deleted.
pub async fn pause(stack: &Stack) -> Vec<String> {
    stack.set_replicas(VCLUSTER, 0).await;
    within(120 * SECOND, "vcluster's pod to go", async || {
        stack.control_plane_pods().await.is_empty().then_some(())
    })
    .await;
    let pods = stack.host.items(&stack.tenants_host_pods()).await;
    remove(stack, &pods, delete_gracefully).await;
    pods.iter().map(virtual_name).collect()
}

pub async fn resume(stack: &Stack) {
    stack.set_replicas(VCLUSTER, 1).await;
}

/// A request to a vcluster whose pod has gone may never be answered, so this one gives up.
pub async fn briefly(request: impl Future<Output = Result<Value, Refusal>>) -> Result<Value, Refusal> {
    tokio::time::timeout(5 * SECOND, request).await.unwrap_or_else(|_| Err((0, "no answer".into())))
}

/// In the virtual cluster, whose API may be away for a while.
pub async fn create_patiently(stack: &Stack, path: &str, object: &Value) {
    within(300 * SECOND, &format!("vcluster to accept {}", object["metadata"]["name"]), async || {
        if let Ok(_) | Err((409, _)) = briefly(stack.virt.try_create(path, object)).await {
            return Some(());
        }
        sleep(SECOND / 2).await;
        None
    })
    .await;
}
