//! Whether vcluster's pod can pull the plugin's image.

use super::*;

#[tokio::test]
async fn the_default_registry_is_not_doubled() {
    let (scene, _) = vcluster(json!({})).await;
    put_values(
        &scene,
        json!({"controlPlane": {"advanced": {"defaultImageRegistry": "registry.example.com"}}}),
    )
    .await;
    assert_eq!(plugin(&scene, &[IMAGE]).await["image"], "syncer:1");
    is_refused(
        &scene,
        &["--image=other.example.com/a/syncer:1"],
        &["give --image registry.example.com/syncer:1"],
    )
    .await;
}

#[tokio::test]
async fn the_daemon_proves_an_image_only_while_all_its_pods_run_it() {
    let (scene, _) = vcluster(json!({})).await;
    install_daemon(&scene, &[]).await;
    let is_proven = async || !values(&scene, &[]).await.stderr.contains("warning: no pod has run x");
    assert!(!is_proven().await);
    add_daemon_pod(&scene, "s-1", json!({"imageID": "x@sha256:0", "ready": true, "state": {"running": {}}}))
        .await;
    // On vcluster's node.
    scene.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    assert!(is_proven().await);
    add_daemon_pod(&scene, "s-2", json!({"state": {"waiting": {"reason": "ImagePullBackOff"}}})).await;
    assert!(!is_proven().await);
    plugin(&scene, &[IMAGE]).await;
}

#[tokio::test]
async fn a_pull_secret_reaches_tenants_only_on_request() {
    let (scene, _) = vcluster(json!({})).await;
    let secrets = json!({"imagePullSecrets": [{"name": "private"}]});
    scene
        .host
        .merge(&install_daemon(&scene, &[]).await, json!({"spec": {"template": {"spec": secrets}}}))
        .await;
    is_refused(
        &scene,
        &[],
        &["patch serviceaccount vc-demo", "--image-pull-secret private", "tenants' pods"],
    )
    .await;
    plugin(&scene, &["--image-pull-secret="]).await;

    let bring = ["--image-pull-secret=private"];
    is_refused(&scene, &bring, &["has no Secret private"]).await;
    put(&scene, "api/v1", "secrets", "Secret", json!({"metadata": {"name": "private"}})).await;
    let account = |account: Value| json!({"controlPlane": {"advanced": {"serviceAccount": account}}});
    put_values(&scene, account(json!({"enabled": false}))).await;
    is_refused(&scene, &bring, &["does not make its service account"]).await;
    put_values(&scene, account(json!({"imagePullSecrets": [{"name": "mirror"}]}))).await;
    let Output { stdout, stderr, .. } = values(&scene, &bring).await;
    let expected = account(json!({"imagePullSecrets": [{"name": "mirror"}, {"name": "private"}]}));
    assert_eq!(serde_saphyr::from_str::<Value>(&stdout).unwrap()["controlPlane"], expected["controlPlane"]);
    assert!(stdout.contains("addedPullSecrets:\n      - private\n"), "{stdout}");
    assert!(stderr.contains("to tenants' pods too"), "{stderr}");

    // The next upgrade would undo a patch, now that the values have a list.
    let patched =
        json!({"metadata": {"name": "vc-demo"}, "imagePullSecrets": [{"name": "private"}, {"name": "own"}]});
    put(&scene, "api/v1", "serviceaccounts", "ServiceAccount", patched).await;
    let Output { code, stderr, .. } = values(&scene, &[]).await;
    assert!(code == 1 && !stderr.contains("kubectl"), "{stderr}");
    is_refused(&scene, &bring, &["would lose the pull secret own"]).await;

    put_values(&scene, json!({})).await;
    let Output { code, stdout, .. } = values(&scene, &[]).await;
    assert!(code == 0 && !stdout.contains("imagePullSecrets"), "{stdout}");
    scene.host.delete(&format!("/api/v1/namespaces/{}/secrets/private", scene.host_namespace)).await;
    is_refused(&scene, &[], &["has no Secret private"]).await;
}
