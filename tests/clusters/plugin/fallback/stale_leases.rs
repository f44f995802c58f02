//! Leases that a dead holder, a person or an earlier release has left behind.

use std::time::Instant;

use super::{RESERVED, goes_down};
use crate::scene::*;

async fn put_lease(scene: &Scene, annotations: Value, spec: Value) {
    let metadata =
        json!({"name": "pod-status-syncer-demo", "annotations": annotations, "labels": {"team": "a"}});
    scene.host.create(&leases(scene), json!({"metadata": metadata, "spec": spec})).await;
}

async fn listed_state(scene: &Scene) -> Value {
    let Output { stdout, stderr, .. } =
        run(from_laptop(scene, "admin", &["list", "-n", &scene.host_namespace, "-o", "json"])).await;
    serde_json::from_str::<Value>(&stdout).expect(&stderr)["vclusters"][0]["state"].take()
}

async fn is_taken_over(spec: Value) {
    let scene = scene_for_plugin().await;
    put(&scene, "apis/apps/v1", "statefulsets", "StatefulSet", vcluster_workload(VCLUSTER, Some(&[]))).await;
    put_lease(&scene, json!({}), spec).await;
    assert_eq!(listed_state(&scene).await, "frozen");
    let bench = BesidePlugin::start(scene, "").await;
    let pair = bench.synced("web").await;
    assert!(time_round_trip(&pair, "True", Instant::now()).await < 3 * SECOND);
    let _daemon = bench.leading_daemon(&[]).await;
    eventually("list to show the writer", async || listed_state(&bench).await == "syncing").await;
}

#[tokio::test]
async fn a_dead_holder_keeps_no_lease_for_a_day() {
    let renewed = k8s_openapi::jiff::Timestamp::now() - std::time::Duration::from_secs(60);
    let spec = json!({"holderIdentity": "gone_0", "leaseDurationSeconds": 86_400, "renewTime": format!("{renewed:.6}")});
    is_taken_over(spec).await;
}

#[tokio::test]
async fn a_time_that_cannot_be_decoded_keeps_nobody_from_the_lease() {
    let time = "9999-12-31T23:59:59.000000Z";
    let spec = json!({"holderIdentity": "gone_0", "acquireTime": time, "renewTime": time});
    is_taken_over(spec).await;
}

/// The Lease as a release leaves it when it stops. Returns whether the plugin then lets the reserved type through.
async fn opens(annotations: Value) -> bool {
    let scene = scene_for_plugin().await;
    let time = "2026-01-01T00:00:00.000000Z";
    let spec =
        json!({"leaseDurationSeconds": 15, "leaseTransitions": 4, "acquireTime": time, "renewTime": time});
    put_lease(&scene, annotations, spec).await;
    let bench = BesidePlugin::start(scene, "").await;
    let went_down = goes_down(&bench.synced("web").await, RESERVED).await;
    let _daemon = bench.leading_daemon(&[]).await;
    let lease = bench.host.get(&lease_path(&bench)).await;
    assert_eq!(
        [&lease["spec"]["leaseTransitions"], &lease["metadata"]["labels"]],
        [&json!(5), &json!({"team": "a"})]
    );
    went_down
}

#[tokio::test]
async fn a_lease_of_format_1_opens_and_has_no_rules() {
    assert!(opens(Value::Null).await);
}

#[tokio::test]
async fn a_lease_of_format_2_opens_with_its_rules() {
    let rules = json!({"hostConditions": [], "reservedConditions": [RESERVED], "upwardOnly": false});
    let record = json!({"transition": 4, "writing": true, "rules": {"known": rules}, "delivered": 1});
    assert!(!opens(json!({"pod-status-syncer.dev/record": record.to_string()})).await);
}

#[tokio::test]
async fn a_lease_of_format_3_opens_with_its_rules() {
    let rules = json!({"hostConditions": [], "reservedConditions": ["*"], "tenantConditions": [GATE], "upwardOnly": false});
    let record = json!({"transition": 4, "writing": true, "rules": {"known": rules}, "delivered": 1,
        "unreleasedTerms": 2, "version": "0.3.0"});
    let annotations = json!({"pod-status-syncer.dev/record": record.to_string(), "pod-status-syncer.dev/wanted-by": "s-1_0"});
    assert!(!opens(annotations).await);
}
