//! Servers of different versions, which store different fields.

use crate::scene::*;

async fn converges_and_rests(virt: &'static str, host: &'static str) -> (Scene, Daemon) {
    let flavor = |minor| Flavor { minor: Some(minor), ..Flavor::default() };
    let scene = Scene::private(flavor(virt), flavor(host)).await;
    let pairs = scene.pairs(40).await;
    let flags = ["--refresh-interval=200ms"];
    let daemon = scene.daemon(&flags).await;
    scene.all_virtual("Ready", "False").await;
    for pair in &pairs {
        pair.v
            .patch(
                "tenant",
                json!({"conditions": [{"type": GATE, "status": "True", "observedGeneration": 1}]}),
            )
            .await;
    }
    scene.all_host(GATE, "True").await;
    daemon.refreshes(5).await;
    assert_eq!(scene.at_rest().await, [40, 40]);
    daemon
        .summary(|summary| summary["pairs"] == 40 && summary["drifted"] == 0 && summary["healthy"] == true)
        .await;

    drop(daemon);
    let status = scene.run("status", &[]).await;
    assert_eq!((status.code, scene.writes()), (0, [40, 40]), "{}", status.stdout);

    // A new daemon has to find out again: with one write, and not one a pod.
    let daemon = scene.daemon(&flags).await;
    daemon.refreshes(5).await;
    let [up, down] = scene.at_rest().await;
    assert!(up <= 41 && down <= 41, "{up} and {down} writes");
    round_trip(&pairs[0], "Unknown").await;
    (scene, daemon)
}

#[tokio::test]
async fn an_old_virtual_cluster_on_a_new_host() {
    let (_scene, daemon) = converges_and_rests("1.30", "1.34").await;
    assert!(daemon.logged("does not store").iter().any(|entry| entry["field"] == "containerStatuses[].user"));
}

#[tokio::test]
async fn a_new_virtual_cluster_on_an_old_host() {
    converges_and_rests("1.34", "1.30").await;
}
