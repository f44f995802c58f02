//! Nodes appear, change and vanish as they do on stock vcluster, which goes through the same steps.

use std::time::Duration;

use futures::future::join_all;

use super::{
    scenario::pod,
    stack::{FAKE_NODES, Stack, VIRTUAL_SCHEDULER},
};
use crate::scene::*;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mode {
    Fake,
    Real,
    /// vcluster then syncs all of the host's Nodes.
    Scheduler,
}

const NODE: &str = "/api/v1/nodes/n1";
/// Well below the minute after which the plugin checks a Node of its own accord.
const SOON: Duration = Duration::from_secs(20);

/// Longer than the time for which the plugin spares no reconcile of a Node that has changed.
async fn settle() {
    sleep(4 * SECOND).await;
}

async fn node_until(stack: &Stack, limit: Duration, what: &str, holds: impl Fn(Option<&Value>) -> bool) {
    let what = format!("{what}, in {}", stack.host_namespace);
    within(limit, &what, async || holds(stack.virt.try_get(NODE).await.ok().as_ref()).then_some(())).await;
}

async fn start(stack: &Stack, pod: Value, phase: &str) -> Pair {
    let (v, stored) = stack.virtual_only(&pod).await;
    v.until(phase, |pod| pod["status"]["phase"] == phase).await;
    node_until(stack, SOON, "the Node", |node| node.is_some()).await;
    settle().await;
    stack.pair_of(&stored).await
}

async fn changes(stack: &Stack, mode: Mode) {
    let addresses = stack.virt.get(NODE).await["status"]["addresses"].take();
    let forged = json!({"status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.99"}]}});
    stack.virt.merge(&format!("{NODE}/status"), forged).await;
    node_until(stack, SOON, "the true addresses", |node| node.unwrap()["status"]["addresses"] == addresses)
        .await;
    settle().await;

    let key = format!("example.com/{}", stack.host_namespace);
    stack.host.merge(NODE, json!({"metadata": {"labels": {&key: "set"}}})).await;
    settle().await;
    let is_labelled = |node: Option<&Value>| node.unwrap()["metadata"]["labels"][&key] == "set";
    node_until(stack, SOON, "the host's label", |node| is_labelled(node) == (mode != Mode::Fake)).await;
    settle().await;

    stack.virt.delete(NODE).await;
    node_until(stack, SOON, "the Node to return", |node| node.is_some()).await;
    settle().await;
}

/// Returns the Node's labels and annotations, less the labels that [`changes`] sets.
async fn scenario(stack: &Stack, mode: Mode) -> [Value; 2] {
    let is_left_empty = async |limit, how: &str| {
        settle().await;
        node_until(stack, limit, how, |node| node.is_some() == (mode == Mode::Scheduler)).await;
    };
    let (first, last) =
        (start(stack, pod("first"), "Running").await, start(stack, pod("last"), "Running").await);
    changes(stack, mode).await;
    let mut metadata = stack.virt.get(NODE).await["metadata"].take();
    assert_eq!(metadata["labels"]["vcluster.loft.sh/fake-node"] == "true", mode == Mode::Fake);
    metadata["labels"].as_object_mut().unwrap().retain(|key, _| !key.starts_with("example.com/"));

    for Pair { v, .. } in [first, last] {
        assert_eq!(stack.virt.get(NODE).await["metadata"]["uid"], metadata["uid"]);
        stack.kubectl(&["delete", "pod", &v.name]).await;
    }
    is_left_empty(SOON, "after a graceful deletion").await;

    // A finished host pod goes at once, so vcluster never reads it as terminating.
    let mut finishes = pod("finished");
    finishes["spec"]["restartPolicy"] = "Never".into();
    finishes["spec"]["containers"][0]["command"] = json!(["true"]);
    start(stack, finishes, "Succeeded").await.v.delete().await;
    is_left_empty(SOON, "after a finished pod").await;

    start(stack, pod("lost"), "Running").await.h.delete().await;
    is_left_empty(SOON, "after the loss of a host pod").await;

    let Pair { v, h } = start(stack, pod("vanished"), "Running").await;
    let paths = [v.path(), h.path()];
    // vcluster may be the quicker to delete either half.
    drop(tokio::join!(v.api.try_delete(&paths[0], 0), h.api.try_delete(&paths[1], 0)));
    is_left_empty(60 * SECOND + SOON, "after the loss of both halves").await;
    ["labels", "annotations"].map(|key| metadata[key].take())
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn fake_and_real_nodes_and_those_of_the_virtual_scheduler_behave_as_on_stock() {
    for (mode, lines) in [(Mode::Fake, FAKE_NODES), (Mode::Real, ""), (Mode::Scheduler, VIRTUAL_SCHEDULER)] {
        let namespaces = ["stock", "ours"].map(|name| format!("{name}-{mode:?}").to_lowercase());
        let stacks: [Stack; 2] =
            tokio::join!(Stack::install(&namespaces[0], lines), Stack::with_syncer(&namespaces[1], lines))
                .into();
        let nodes = join_all(stacks.iter().map(|stack| scenario(stack, mode))).await;
        assert_eq!(nodes[0], nodes[1], "{mode:?}: stock's Node, then ours");
        println!("{mode:?}: as on stock");
        join_all(stacks.map(Stack::uninstall)).await;
    }
}
