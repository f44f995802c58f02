//! On a host of 1.35 or later, vcluster resizes each host pod whose resources differ from its virtual pod's.
//! A LimitRange with defaults makes them differ for good.

use std::collections::BTreeSet;

use super::{
    scenario::{STARTED, pod},
    stack::{Stack, host},
};
use crate::{
    scene::*,
    support::{api::STRATEGIC, vcluster::status_updates},
};

fn resources(pod: &Value) -> &Value {
    &pod["spec"]["containers"][0]["resources"]
}

async fn status_puts(stack: &Stack) -> [u64; 2] {
    [status_updates(&stack.virt).await, status_updates(&stack.host).await]
}

async fn pods_with_warnings(stack: &Stack) -> BTreeSet<String> {
    let path = "/api/v1/namespaces/default/events?fieldSelector=involvedObject.kind=Pod,type=Warning";
    let mut pods = BTreeSet::new();
    for event in stack.virt.items(path).await {
        let pod = text(&event["involvedObject"]["name"]);
        println!("  Warning on {pod}: {}: {}", event["reason"], event["message"]);
        pods.insert(pod.to_owned());
    }
    pods
}

/// Every other pod has a request of its own, to which the defaults are added.
async fn start_pods(stack: &Stack) -> Vec<Pair> {
    for number in 0..STARTED {
        let mut pod = pod("limited");
        pod["metadata"]["name"] = format!("limited-{number}").into();
        if number % 2 == 0 {
            pod["spec"]["containers"][0]["resources"] = json!({"requests": {"cpu": "10m"}});
        }
        stack.virtual_only(&pod).await;
        sleep(SECOND / 2).await;
    }
    stack.running("limited", STARTED).await
}

async fn a_label_reaches_the_host(Pair { v, h }: &Pair) {
    let before = h.get().await;
    v.api.merge(&v.path(), json!({"metadata": {"labels": {"edited": "yes"}}})).await;
    let after = h.until("the label", |pod| pod["metadata"]["labels"]["edited"] == "yes").await;
    assert_eq!(resources(&after), resources(&before));
}

async fn a_resize_reaches_the_host(Pair { v, h }: &Pair) {
    let resize =
        json!({"spec": {"containers": [{"name": "app", "resources": {"requests": {"cpu": "20m"}}}]}});
    v.api.call(http::Method::PATCH, &format!("{}/resize", v.path()), STRATEGIC, &resize).await.unwrap();
    let resized = h.until("the new request", |pod| resources(pod)["requests"]["cpu"] == "20m").await;
    assert_eq!(resources(&resized)["limits"], json!({"cpu": "100m", "memory": "64Mi"}));
}

#[tokio::test]
#[ignore = "also needs a host that reports 1.35; run HOST_CALLS_ITSELF=v1.35.0 tests/stack/run.sh resizes"]
async fn defaults_of_a_limit_range_make_vcluster_write_no_status() {
    let version = host().get("/version").await["gitVersion"].take();
    let minor: u32 = text(&version).split('.').nth(1).unwrap().parse().unwrap();
    assert!(minor >= 35, "the host reports {version}; set HOST_CALLS_ITSELF=v1.35.0 for tests/stack/run.sh");

    let stack = Stack::with_syncer("resizes", "").await;
    let defaults = json!({"type": "Container", "default": {"cpu": "100m", "memory": "64Mi"},
        "defaultRequest": {"cpu": "5m", "memory": "16Mi"}});
    let range = json!({"metadata": {"name": "defaults"}, "spec": {"limits": [defaults]}});
    stack.host.create(&format!("/api/v1/namespaces/{}/limitranges", stack.host_namespace), range).await;

    let before = status_puts(&stack).await;
    let pairs = start_pods(&stack).await;
    sleep(3 * SECOND).await;
    for Pair { v, h } in &pairs {
        assert_ne!(resources(&v.get().await), resources(&h.get().await), "{} has no defaults", h.name);
    }
    let (after, warned) = (status_puts(&stack).await, pods_with_warnings(&stack).await);
    let puts = [after[0] - before[0], after[1] - before[1]];
    println!("  status PUTs in the vcluster and on the host: {puts:?}; Warnings on {} pods", warned.len());

    let named = |name: &str| pairs.iter().find(|pair| pair.v.name == name).unwrap();
    let (with_request, without) = (named("limited-0"), named("limited-1"));
    a_label_reaches_the_host(with_request).await;
    a_label_reaches_the_host(without).await;
    a_resize_reaches_the_host(with_request).await;
    assert_eq!(puts, [0, 0], "status PUTs in the vcluster and on the host");
    assert!(warned.len() <= 1, "Warnings on {warned:?}");
    stack.uninstall().await;
}
