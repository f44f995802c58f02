//! `plugin values -n`, and what `check` says with the same code. tests/stack/run.sh starts vclusters with the result.

mod admission;
mod image;
mod trial;

use crate::{cli::check::expect, scene::*};

const IMAGE: &str = "--image=registry.example.com/syncer:1";

/// With the path of vcluster's StatefulSet, which has these further fields.
async fn vcluster(more: Value) -> (Scene, String) {
    let scene = Scene::bare().await;
    install_vcluster(&scene, &scene.virt_proxy.url, None).await;
    let path = format!("/apis/apps/v1/namespaces/{}/statefulsets/{VCLUSTER}", scene.host_namespace);
    scene.host.merge(&path, more).await;
    (scene, path)
}

async fn values(scene: &Scene, flags: &[&str]) -> Output {
    let args = [&["plugin", "values", "-n", &scene.host_namespace, "--skip-image-trial"], flags].concat();
    run(from_laptop(scene, "admin", &args)).await
}

async fn plugin(scene: &Scene, flags: &[&str]) -> Value {
    let Output { code, stdout, stderr } = values(scene, flags).await;
    assert_eq!(code, 0, "{stderr}");
    serde_saphyr::from_str::<Value>(&stdout).unwrap()["plugins"]["pod-status-syncer"].take()
}

/// `check` must say the same.
async fn is_refused(scene: &Scene, flags: &[&str], parts: &[&str]) {
    let Output { code, stdout, stderr } = values(scene, flags).await;
    assert!(
        code == 1 && stdout.is_empty() && parts.iter().all(|part| stderr.contains(part)),
        "{code}: {stderr}"
    );
    let report = check_as(scene, "admin", flags).await;
    let finding =
        report["findings"].as_array().unwrap().iter().find(|finding| finding["check"] == "hand-over");
    let finding = finding.unwrap();
    assert_eq!([&finding["result"], &report["command"]], [&json!("attention"), &Value::Null]);
    assert_eq!(format!("error: {}; {}\n", text(&finding["message"]), text(&finding["cure"])), stderr);
}

#[tokio::test]
async fn check_prints_the_command_with_vclusters_own_version() {
    let of_helm =
        json!({"labels": {"chart": "vcluster-0.33.2"}, "annotations": {"meta.helm.sh/release-name": "demo"}});
    let (scene, workload) = vcluster(json!({"metadata": of_helm})).await;
    let values_alone = format!("pod-status-syncer plugin values -n {}", scene.host_namespace);
    let helm = format!(
        "helm upgrade demo vcluster --repo https://charts.loft.sh --version 0.33.2 -n {} --reuse-values -f -",
        scene.host_namespace
    );
    let command = async |flags: &[&str]| expect(&scene, flags, &[]).await["command"].take();
    let line = |flags: &str, helms: &str| {
        format!(r#"values=$({values_alone} {flags}) && printf %s "$values" | {helm}{helms}"#)
    };
    assert_eq!(command(&[]).await, line("--image IMAGE", ""));
    assert_eq!(
        command(&["--image=a:1", "--context=lab", "--reserved-condition=a.io/*"]).await,
        line("--image a:1 --reserved-condition 'a.io/*' --context lab", " --kube-context lab")
    );
    // After a refusal, helm does not run.
    let stubs = "pod-status-syncer() { return 1; }; helm() { echo upgraded; }";
    let printed = command(&["--image=a:1"]).await;
    let refused = run(crate::scene::command("bash", &["-c", &format!("{stubs}; {}", text(&printed))])).await;
    assert_eq!((refused.code, &*refused.stdout), (1, ""));
    let Output { code, stderr, .. } = values(&scene, &[]).await;
    assert!(code == 2 && stderr.contains("give --image"), "{stderr}");

    // `helm upgrade` would replace a parent chart, and Flux would undo it.
    put_values(&scene, json!({"global": {}})).await;
    assert_eq!(command(&["--image=a:1"]).await, format!("{values_alone} --image a:1"));
    put_values(&scene, json!({})).await;
    scene
        .host
        .merge(&workload, json!({"metadata": {"labels": {"helm.toolkit.fluxcd.io/name": "demo"}}}))
        .await;
    assert_eq!(command(&["--image=a:1"]).await, format!("{values_alone} --image a:1"));
}

#[tokio::test]
async fn it_keeps_the_config_that_counts_and_overwrites_what_helm_would_keep() {
    let (scene, _) = vcluster(json!({})).await;
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    let config = json!({"hostQps": 4, "reservedConditions": ["a"], "tenantConditions": ["b"],
        "refreshInterval": "1m", "workers": 4, "adminPort": 8089, "statusResource": {}, "resources": {}});
    put_values(&scene, json!({"plugins": {"pod-status-syncer": {"config": config}}})).await;
    let printed = plugin(&scene, &["--tenant-condition="]).await;
    let expected =
        json!({"hostQps": 4, "hostConditions": [], "reservedConditions": ["a"], "tenantConditions": []});
    assert_eq!([&printed["image"], &printed["config"]], [&json!("pod-status-syncer:0.3.0"), &expected]);

    put_values(&scene, json!({"plugins": {"pod-status-syncer": {"config": {"reserved": ["a"]}}}})).await;
    let Output { code, stdout, stderr } = values(&scene, &[]).await;
    assert!(code == 2 && stdout.is_empty() && stderr.contains("reserved: there is no such key"), "{stderr}");
}

#[tokio::test]
async fn the_rights_hold_after_a_restore_under_another_name() {
    let (scene, workload) = vcluster(json!({})).await;
    scene.host.delete(&workload).await;
    put(&scene, "apis/apps/v1", "statefulsets", "StatefulSet", vcluster_workload("before", None)).await;
    let secret = json!({"metadata": {"name": "vc-config-before"}, "stringData": {"config.yaml": "{}"}});
    put(&scene, "api/v1", "secrets", "Secret", secret).await;
    let rules = plugin(&scene, &[IMAGE]).await["rbac"]["role"]["extraRules"].take();

    let group = "apis/rbac.authorization.k8s.io/v1";
    put(&scene, group, "roles", "Role", json!({"metadata": {"name": "printed"}, "rules": rules})).await;
    let binding = json!({"metadata": {"name": "printed"}, "roleRef": {"kind": "Role", "name": "printed"},
        "subjects": [{"kind": "User", "name": "other"}]});
    put(&scene, group, "rolebindings", "RoleBinding", binding).await;
    scene.host.grant("other", Some(&scene.host_namespace), VCLUSTERS_RIGHTS).await;
    scene.hand_over().await;
    let bench = BesidePlugin::start(scene, "").await;
    round_trip(&bench.pair("web").await, "True").await;
    assert_eq!(bench.writers(), ["fallback"]);
}

#[tokio::test]
async fn in_a_cluster_role_the_rights_name_our_lease_and_check_tells_of_a_restore() {
    let (scene, _) = vcluster(json!({})).await;
    let with_namespace_sync = json!({"sync": {"toHost": {"namespaces": {"enabled": true}}}});
    put_values(&scene, with_namespace_sync).await;
    let expected = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"],
        "resourceNames": ["pod-status-syncer-demo"], "verbs": ["list", "watch", "update"]},
        {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["create"]}]);
    assert_eq!(plugin(&scene, &[IMAGE]).await["rbac"]["role"]["extraRules"], expected);
    let offline = run(command(BINARY, &["plugin", "values", IMAGE, "--vcluster-name=demo"])).await.stdout;
    let offline: Value = serde_saphyr::from_str(&offline).unwrap();
    assert_eq!(offline["plugins"]["pod-status-syncer"]["rbac"]["role"]["extraRules"], expected);

    install_vcluster(&scene, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    let report = check_as(&scene, "admin", &[]).await;
    let rights = report["findings"].as_array().unwrap().iter().find(|finding| finding["check"] == "rights");
    assert!(text(&rights.unwrap()["cure"]).contains("restore under another name"), "{report}");
    assert!(text(&report["command"]).starts_with("pod-status-syncer plugin values"));
}

#[tokio::test]
async fn a_vcluster_in_which_the_plugin_could_not_work_is_refused() {
    let (scene, workload) = vcluster(json!({})).await;
    for (vclusters_values, cause) in [
        (json!({"privateNodes": {"enabled": true}}), "runs no pods on the host"),
        (json!({"plugin": {"pod-status-syncer": {"version": "v2"}}}), "older key"),
        (json!({"rbac": {"role": {"overwriteRules": [{}]}}}), "may not list leases"),
        (json!({"rbac": {"role": {"enabled": false}}}), "may not list leases"),
    ] {
        put_values(&scene, vclusters_values).await;
        is_refused(&scene, &[IMAGE], &[cause]).await;
    }
    put_values(&scene, json!({})).await;
    scene.host.merge(&workload, json!({"spec": {"replicas": 0}})).await;
    is_refused(&scene, &[IMAGE], &["paused", "resume it first"]).await;
    scene.host.merge(&workload, json!({"spec": {"replicas": 1}})).await;
    let containers =
        json!([{"name": "mesh", "image": "mesh:1.20.0"}, {"name": "syncer", "image": "vcluster:0.20.4"}]);
    scene.host.merge(&workload, json!({"spec": {"template": {"spec": {"containers": containers}}}})).await;
    is_refused(&scene, &[IMAGE], &["upgrade vcluster first"]).await;
}

#[tokio::test]
async fn other_plugins_are_read_as_helm_and_vcluster_read_them() {
    let (scene, _) = vcluster(json!({})).await;
    // As Helm writes these strings and keys.
    let odd = "{a: 1e999, b: .iNf, c: 99999999999999999999, <<: x, 0o1: =, d: 1.5e+300}";
    let text = format!(
        "plugins: {{early: {{config: {odd}}}, removed: null}}\n\
         plugin: {{sidecar: {{image: x}}, tail: {{version: v2, config: {odd}}}}}\n"
    );
    put_values_text(&scene, &text).await;
    expect(&scene, &[], &[("configuration attention the plugin tail runs after ours", "sorts before")]).await;
    plugin(&scene, &[IMAGE]).await;
}

#[tokio::test]
async fn an_upgrade_lifts_no_rule_that_0_3_0_copied_and_revives_no_permission() {
    let (scene, _) = vcluster(json!({})).await;
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    let record = json!({"rules": {"known": {"reservedConditions": ["a/*"], "hostConditions": ["shown"]}}, "version": "0.3.0"});
    let lease = json!({"metadata": {"name": "pod-status-syncer-demo",
        "annotations": {"pod-status-syncer.dev/record": record.to_string()}}});
    put(&scene, "apis/coordination.k8s.io/v1", "leases", "Lease", lease).await;
    let copied = |config: Value| json!({"plugins": {"pod-status-syncer": {"config": config}}});
    let current = json!({"reservedConditions": ["a/*", "older"], "hostConditions": ["shown"]});
    put_values(&scene, copied(current.clone())).await;
    assert_eq!(plugin(&scene, &[]).await["config"], current);
    let lifted = plugin(&scene, &["--reserved-condition=", "--host-condition="]).await;
    assert_eq!(lifted["config"], json!({"reservedConditions": [], "hostConditions": []}));

    put_values(&scene, copied(json!({"tenantConditions": ["a/gate"], "upwardOnly": true}))).await;
    is_refused(&scene, &[], &["--tenant-condition a/gate --upward-only=true"]).await;
    let config = plugin(&scene, &["--tenant-condition=", "--upward-only=false"]).await["config"].take();
    assert_eq!([&config["tenantConditions"], &config["upwardOnly"]], [&json!([]), &json!(false)]);
}
