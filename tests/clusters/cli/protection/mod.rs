//! A rule holds until it is lifted where it was set, or else the commands say why it does not.

mod policy;
mod walk;

use crate::{plugin::fallback::goes_down, scene::*};

async fn list(scene: &Scene) -> (i32, Value) {
    let output = run(from_laptop(scene, "admin", &["list", "-n", &scene.host_namespace, "-o", "json"])).await;
    (output.code, output.stdout.parse::<Value>().expect(&output.stderr)["vclusters"][0].take())
}

async fn until_recorded(bench: &BesidePlugin) {
    let is_recorded =
        |lease: Value| lease["metadata"]["annotations"]["pod-status-syncer.dev/plugin"].is_string();
    eventually("the plugin's record", async || {
        bench.host.try_get(&lease_path(bench)).await.is_ok_and(is_recorded)
    })
    .await;
}

#[tokio::test]
async fn the_rules_of_the_plugin_and_of_a_daemon_add_up_for_both_writers() {
    let mut bench = BesidePlugin::start(scene_for_plugin().await, "reservedConditions: [of-plugin]").await;
    install_vcluster(&bench, &bench.virt_proxy.url, Some(&["--fallback"])).await;
    let daemon = bench.leading_daemon(&["--reserved-condition=of-chart"]).await;
    let pair = bench.synced("web").await;
    bench.until_daemon_writes(&pair).await;
    assert!(!goes_down(&pair, "of-plugin").await && !goes_down(&pair, "of-chart").await);
    assert_eq!(list(&bench).await.1["rules"]["reservedConditions"], json!(["of-chart", "of-plugin"]));
    assert_eq!(bench.run("status", &["--reserved-condition=of-chart"]).await.code, 0);

    // The daemon takes up a new config with no restart, also for pods that do not change.
    assert!(goes_down(&pair, "later").await);
    bench
        .restart(json!({"plugins": {"pod-status-syncer": {"config": {"reservedConditions": ["later"]}}}}))
        .await;
    pair.h.loses("later").await;
    bench.until_daemon_writes(&pair).await;
    assert!(goes_down(&pair, "of-plugin").await && !goes_down(&pair, "later").await);
    assert!(
        text(&daemon.logs_once("these rules are in force").await["rules"])
            .contains(r#"["of-chart","later"]"#)
    );
}

#[tokio::test]
async fn in_a_rollout_the_plugin_takes_its_record_back_as_soon_as_the_old_replica_has_gone() {
    const RECORD: &str = "pod-status-syncer.dev/plugin";
    let scene = scene_for_plugin().await;
    let old_replica = scene.host_only(&control_plane_pod("demo-old", "pod-status-syncer")).await;
    let bench = BesidePlugin::start(scene, "reservedConditions: [new]").await;
    until_recorded(&bench).await;
    let record = async || bench.host.get(&lease_path(&bench)).await["metadata"]["annotations"][RECORD].take();
    let (new, old) = (record().await, json!(r#"{"rules": {"known": {}}, "version": "0.4.0"}"#));
    bench.host.merge(&lease_path(&bench), json!({"metadata": {"annotations": {RECORD: old}}})).await;
    sleep(3 * SECOND).await;
    assert_eq!(record().await, old, "the two must not keep undoing each other");

    old_replica.delete().await;
    // Beside the old replica it would wait a minute.
    within(30 * SECOND, "the new record", async || (record().await == new).then_some(())).await;
}

#[tokio::test]
async fn a_daemon_writes_nothing_until_it_has_the_plugins_rules() {
    let scene = scene_for_plugin().await;
    let read_only = [VCLUSTERS_RIGHTS, &[("coordination.k8s.io", "leases", "list watch")]];
    scene.host.grant("other", Some(&scene.host_namespace), &read_only.concat()).await;
    let bench = BesidePlugin::start(scene, "reservedConditions: [guard]").await;
    let daemon = bench.spawn(&[]);
    daemon.summary(|summary| summary["reason"] == "RulesUnknown" && summary["state"] == "fallback").await;
    let pair = bench.synced("web").await;
    assert!(!goes_down(&pair, "guard").await);
    assert_eq!(bench.writers(), ["fallback"]);

    grant_printed_rights(&bench, &bench.host_namespace).await;
    bench.until_daemon_writes(&pair).await;
    assert!(!goes_down(&pair, "guard").await);
}

#[tokio::test]
async fn a_vcluster_that_has_lost_the_plugin_fails_every_command_until_the_lease_is_deleted() {
    for has_daemon in [false, true] {
        let mut bench = BesidePlugin::start(scene_for_plugin().await, "").await;
        let daemon = has_daemon.then(|| bench.spawn(&["--refresh-interval=1s"]));
        until_recorded(&bench).await;
        install_vcluster(&bench, &bench.virt_proxy.url, None).await;
        bench.restart_as_stock().await;

        let (code, row) = list(&bench).await;
        assert_eq!((code, &row["state"], &row["rules"]), (1, &json!("lost"), &Value::Null));
        let found = problems(&check_as(&bench, "admin", &[]).await);
        assert!(found[0].starts_with("plugin attention vcluster has lost the plugin"), "{found:?}");
        let as_helm_test = [
            "wait",
            "--for-writer",
            "--skip-control-plane-lease",
            "--timeout=2s",
            "-n",
            &bench.host_namespace,
        ];
        let waited = run(from_laptop(&bench, "admin", &as_helm_test)).await;
        assert!(waited.code == 1 && waited.stderr.contains("lost the plugin"), "{}", waited.stderr);
        if let Some(daemon) = &daemon {
            eventually("a line at each refresh", async || daemon.logged("lost the plugin").len() > 2).await;
            assert_eq!(daemon.metric(r#"state{state="lost"}"#).await, 1.0);
        }

        bench.host.delete(&lease_path(&bench)).await;
        if let Some(daemon) = &daemon {
            daemon.summary(|summary| summary["state"] == "not-adopted").await;
        }
        let (code, row) = list(&bench).await;
        assert_eq!((code, &row["state"]), (0, &json!("not-adopted")));
    }
}

#[tokio::test]
async fn an_init_container_that_keeps_vcluster_down_is_named_with_the_way_back() {
    let scene = Scene::bare().await;
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    let workload = format!("/apis/apps/v1/namespaces/{}/statefulsets/demo", scene.host_namespace);
    scene
        .host
        .merge(&workload, json!({"metadata": {"annotations": {"meta.helm.sh/release-name": "demo"}}}))
        .await;
    let pod = scene.host_only(&control_plane_pod("demo-0", "pod-status-syncer")).await;
    let crashed = json!({"terminated": {"exitCode": 2, "message": "error: unexpected argument"}});
    for (status, cause) in [
        (json!({"state": {"waiting": {"reason": "ImagePullBackOff"}}}), "cannot pull its image"),
        (
            json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": crashed}),
            "ends with exit code 2",
        ),
    ] {
        let mut status = status;
        status["name"] = "pod-status-syncer".into();
        pod.patch("kubelet", json!({"initContainerStatuses": [status]})).await;
        for command in ["list", "check"] {
            let Output { code, stdout, .. } =
                run(from_laptop(&scene, "admin", &[command, "-n", &scene.host_namespace, "--context=lab"]))
                    .await;
            let rollback = format!("helm rollback demo -n {} --kube-context lab", scene.host_namespace);
            let names_it = stdout.contains(&format!("the init container pod-status-syncer {cause}"));
            assert!(code == 1 && names_it && stdout.contains(&rollback), "{stdout}");
        }
    }
}
