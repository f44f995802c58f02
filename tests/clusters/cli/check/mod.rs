//! The `check` command.

mod daemon;
mod fleet;
mod guards;

use crate::scene::*;

/// Exactly these problems: each with its start, and a part of the rest.
pub async fn expect(scene: &Scene, flags: &[&str], expected: &[(&str, &str)]) -> Value {
    let report = check_as(scene, "admin", flags).await;
    let found = problems(&report);
    let agree = found
        .iter()
        .zip(expected)
        .all(|(found, (start, part))| found.starts_with(start) && found.contains(part));
    assert!(agree && found.len() == expected.len(), "{found:#?}");
    report
}

pub async fn stock() -> Scene {
    let scene = Scene::bare().await;
    install_vcluster(&scene, &scene.virt_proxy.url, None).await;
    scene
}

#[tokio::test]
async fn it_lists_each_condition_type_and_warns_of_rules_that_would_leave_pods_unready() {
    const WARM: &str = "shop.io/warm";
    const AUDIT: &str = "platform.io/audited";
    let scene = stock().await;
    for name in ["a", "b", "c"] {
        let mut pod = virtual_pod(name);
        pod["spec"]["readinessGates"] = json!([{"conditionType": WARM}]);
        let Pair { v, h } = scene.unbound_pair(&pod, |_| {}).await;
        // As stock vcluster leaves them.
        v.set("warmer", WARM, "True").await;
        h.set("vcluster", WARM, "True").await;
        h.set("auditor", AUDIT, "True").await;
        v.set("vcluster", AUDIT, "True").await;
    }
    let report = expect(&scene, &[], &[]).await;
    let expected = json!([
        {"type": AUDIT, "writers": ["host/auditor"], "pods": 3, "gateOn": 0, "owners": {"leaked": 3}},
        {"type": WARM, "writers": ["tenant/warmer"], "pods": 3, "gateOn": 3, "owners": {"tenant": 3}}]);
    assert_eq!(report["conditions"], expected);
    let table =
        words(&run(from_laptop(&scene, "admin", &["check", "-n", &scene.host_namespace])).await.stdout);
    assert_eq!(
        table[1..3],
        [
            format!("{AUDIT} host/auditor 3 no is removed from the virtual pod"),
            format!("{WARM} tenant/warmer 3 yes goes down")
        ]
    );
    let advised = table.iter().position(|line| line.starts_with("These rules are not in force")).unwrap();
    assert_eq!(
        table[advised + 1..][..2],
        ["hostConditions: []", &format!(r#"reservedConditions: ["{AUDIT}"]"#)]
    );
    let reserving = expect(&scene, &["--reserved-condition", AUDIT], &[]).await;
    assert!(reserving["findings"].to_string().contains("on 3 pods, and will not any more"), "{reserving}");

    let pushed = (
        "conditions attention the host holds a tenant's value of shop.io/warm on 3 pods",
        "removes that value",
    );
    for (flag, key) in
        [("--reserved-condition", "reservedConditions"), ("--host-condition", "hostConditions")]
    {
        let stuck =
            ("conditions attention the rule *.io/*", "shop.io/warm, which would leave 3 pods unready");
        assert_eq!(expect(&scene, &[flag, "*.io/*"], &[pushed, stuck]).await["values"][key], json!([AUDIT]));
        expect(&scene, &[flag, AUDIT], &[]).await;
    }
    for guard in [WARM, "shop.io/*"] {
        let waiting =
            ("conditions attention the readiness gate shop.io/warm is declared on 3 pods,", "keep the rule");
        let report = expect(&scene, &["--reserved-condition", guard], &[pushed, waiting]).await;
        assert_eq!(report["values"]["reservedConditions"], json!([guard, AUDIT]));
    }
    expect(&scene, &["--upward-only"], &[("conditions attention upwardOnly", "3 pods unready")]).await;

    let inject = |h: &mut Value| h["spec"]["readinessGates"] = json!([{"conditionType": "lb.io/in"}]);
    scene.custom_pair(&virtual_pod("d"), inject).await;
    let report =
        expect(&scene, &[], &[("conditions attention no rule guards lb.io/in", "hostConditions")]).await;
    let advised = ["hostConditions", "reservedConditions"].map(|rule| &report["values"][rule]);
    assert_eq!(advised, [&json!(["lb.io/in"]), &json!([AUDIT])]);
    assert!(text(&report["command"]).ends_with(" --host-condition lb.io/in"), "{report}");
    let mut forger = virtual_pod("e");
    forger["spec"]["readinessGates"] = json!([{"conditionType": "lb.io/in"}]);
    scene.custom_pair(&forger, |_| {}).await.v.set("tenant", "lb.io/in", "True").await;
    let report = expect(
        &scene,
        &["--reserved-condition=lb.io/*"],
        &[("conditions attention the readiness gate lb.io/in is declared on 1 pod,", "keep the rule")],
    )
    .await;
    assert_eq!(report["values"]["reservedConditions"], json!(["lb.io/*", AUDIT]));
    for proxy in [&scene.virt_proxy, &scene.host_proxy] {
        assert_eq!(
            proxy
                .seen(|request| !matches!(request.verb, "get" | "list")
                    && !request.is_dry_run
                    && !request.path.ends_with("accessreviews"))
                .len(),
            0
        );
    }
}

#[tokio::test]
async fn it_names_what_stands_in_the_way_before_the_install() {
    let scene = stock().await;
    let mut old = vcluster_workload(VCLUSTER, None);
    old["spec"]["template"]["spec"]["containers"][0]["image"] = "vcluster:0.24.1".into();
    put(&scene, "apis/apps/v1", "statefulsets", "StatefulSet", old).await;
    let pods = json!({"enabled": true, "patches": [{"path": "spec.x"}, {"path": "status.podIP"}]});
    put_values(&scene, json!({"sync": {"toHost": {"pods": pods}}, "plugins": {"early": {}, "zebra": {}}}))
        .await;
    let [hard, used] =
        [("10", "2"), ("8", "1600m")].map(|(pods, cpus)| json!({"pods": pods, "limits.cpu": cpus}));
    let quota = put(
        &scene,
        "api/v1",
        "resourcequotas",
        "ResourceQuota",
        json!({"metadata": {"name": "vc"}, "spec": {"hard": hard}}),
    )
    .await;
    scene.host.merge(&format!("{quota}/status"), json!({"status": {"hard": hard, "used": used}})).await;
    let expected = [
        ("version attention vcluster 0.24.1", "upgrade it to v0.29"),
        ("configuration attention the patch of status.podIP", "remove it"),
        ("configuration attention the plugin zebra", "sorts before"),
        ("hand-over attention the host refuses a new pod of vcluster even without", "specify limits.cpu"),
    ];
    assert_eq!(expect(&scene, &[], &expected).await["command"], Value::Null);
}

#[tokio::test]
async fn it_judges_a_version_of_vcluster_before_the_upgrade_and_a_daemon_warns_beside_it() {
    let scene = stock().await;
    expect(&scene, &["--vcluster-version=v0.37.2"], &[]).await;
    let too_new = ("version attention vcluster 0.99.0 is newer", "try the plugin");
    expect(&scene, &["--vcluster-version=0.99.0"], &[too_new]).await;

    let mut pod = control_plane_pod("demo-0", "pod-status-syncer");
    pod["spec"]["containers"] =
        json!([{"name": "mesh", "image": "mesh:0.30.0"}, {"name": "syncer", "image": "vcluster:0.99.0"}]);
    scene.host_only(&pod).await;
    scene.virt_proxy.set_plugin(true);
    scene.daemon(&[]).await.logs_once("vcluster 0.99.0 is newer").await;
}

#[tokio::test]
async fn a_sole_writer_a_rollout_and_unreadable_rules_are_never_safe() {
    let scene = stock().await;
    let has = async |part: &str| {
        let report = check_as(&scene, "admin", &[]).await;
        assert!(problems(&report).iter().any(|problem| problem.contains(part)), "{report}");
        report
    };
    put_values(
        &scene,
        json!({"plugins": {"pod-status-syncer": {"config": {"reservedConditions": ["a"], "hostCondition": ["b"]}}}}),
    )
    .await;
    assert_eq!(has("rules unchecked").await["values"], Value::Null);
    for (name, init_container) in [("demo-0", "kubernetes"), ("demo-1", "pod-status-syncer")] {
        scene.host_only(&control_plane_pod(name, init_container)).await;
    }
    has("finish its rollout").await;
    install_daemon(&scene, &[("SOLE_WRITER", "true")]).await;
    has("set soleWriter=false").await;
}

#[tokio::test]
async fn it_names_what_is_wrong_with_an_install() {
    let scene = stock().await;
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&[])).await;
    let config = |config: Value| json!({"plugins": {"pod-status-syncer": {"config": config}}});
    let mut values = config(json!({}));
    values["sync"] =
        json!({"toHost": {"namespaces": {"enabled": true, "mappings": {"byName": {"a": "default"}}}}});
    put_values(&scene, values).await;
    install_daemon(&scene, &[("HOST_NAMESPACE", &scene.host_namespace), ("RESERVED_CONDITION", "a")]).await;
    answer_probe(&scene, 200);
    let (no_rights, frozen) = (
        ("rights attention the daemon may not", "patch pods/status"),
        ("writer attention", "nothing writes it"),
    );
    let not_ready = ("daemon attention the daemon is not Ready", "it has no pod");
    let too_few = ("namespaces attention vcluster puts pods in default", "extraHostNamespaces");
    expect(
        &scene,
        &[],
        &[
            too_few,
            no_rights,
            ("rights attention the plugin may not", "watch leases"),
            not_ready,
            ("plugin attention the plugin has no fallback", "plugin values"),
            frozen,
        ],
    )
    .await;

    let accounts = json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "Group", "name": format!("system:serviceaccounts:{}", scene.host_namespace)});
    let admin =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"});
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    put_values(&scene, config(json!({"reservedCondition": ["a"]}))).await;
    let bad = ("plugin attention the plugin's config is bad: reservedCondition", "correct it");
    let no_lease = ("rights attention the plugin may not", "watch leases");
    let unfit = ("hand-over unchecked the plugin's config is bad", "correct that");
    expect(&scene, &[], &[no_rights, no_lease, not_ready, bad, frozen, ("rules unchecked", "bad"), unfit])
        .await;

    let binding = json!({"metadata": {"name": "all"}, "roleRef": admin, "subjects": [accounts]});
    put(&scene, "apis/rbac.authorization.k8s.io/v1", "rolebindings", "RoleBinding", binding).await;
    let _daemon = scene.spawn(&["--leader-elect", "--reserved-condition=a"]);
    until_lease_shows_a_writer(&scene).await;
    add_daemon_pod(&scene, "s-0", json!({"ready": true, "state": {"running": {}}})).await;
    // A rule of the chart needs no hand-over.
    put_values(&scene, config(json!({}))).await;
    let report = expect(&scene, &[], &[]).await;
    assert_eq!([&report["safe"], &report["command"]], [&json!(true), &Value::Null]);
}

#[tokio::test]
async fn it_sees_a_rollout_of_the_daemon_that_fails_and_a_plugin_of_another_release() {
    let scene = stock().await;
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    let deployment = install_daemon(&scene, &[]).await;
    let of_the_daemon = async || {
        let mut found = problems(&check_as(&scene, "admin", &[]).await);
        found.retain(|problem| problem.starts_with("daemon "));
        found
    };
    add_daemon_pod(&scene, "old", json!({"ready": true, "state": {"running": {}}})).await;
    add_daemon_pod(&scene, "starting", json!({"state": {"waiting": {"reason": "ContainerCreating"}}})).await;
    assert!(of_the_daemon().await[0].starts_with("daemon attention the daemon is not Ready"));

    let ended = json!({"terminated": {"exitCode": 2, "message": "error: unexpected argument\n\nUsage: run"}});
    add_daemon_pod(
        &scene,
        "new",
        json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": ended}),
    )
    .await;
    let refused =
        json!([{"type": "ReplicaFailure", "status": "True", "message": "minimum cpu usage is 50m"}]);
    scene.host.merge(&format!("{deployment}/status"), json!({"status": {"conditions": refused}})).await;
    let containers = json!([{"name": "daemon", "image": "pod-status-syncer:0.4.0", "args": ["run"]}]);
    scene.host.merge(&deployment, json!({"spec": {"template": {"spec": {"containers": containers}}}})).await;
    let found = of_the_daemon().await;
    let expected = [
        "pod new ends with exit code 2: error: unexpected argument;",
        "cannot be created: minimum cpu usage is 50m",
        "the daemon is of 0.4.0, and the plugin of 0.3.0",
    ];
    assert!(
        found.len() == 3 && found.iter().zip(expected).all(|(found, part)| found.contains(part)),
        "{found:#?}"
    );
}

#[tokio::test]
async fn what_it_may_not_read_is_unchecked() {
    let scene = stock().await;
    let workloads = [("apps", "statefulsets", "list"), ("apps", "deployments", "list")];
    scene.host.grant("other", Some(&scene.host_namespace), &workloads).await;
    let report = check_as(&scene, "other", &[]).await;
    let findings = report["findings"].as_array().unwrap();
    assert_eq!(
        (&findings[0]["check"], &findings[0]["result"], findings.len()),
        (&json!("version"), &json!("ok"), 11)
    );
    assert!(
        findings[1..]
            .iter()
            .all(|finding| finding["result"] == "unchecked" && text(&finding["message"]).contains("403")),
        "{report}"
    );
    assert_eq!(report["values"], Value::Null);

    let reads = [
        ("", "secrets", "get"),
        ("rbac.authorization.k8s.io", "rolebindings", "list"),
        ("coordination.k8s.io", "leases", "get list create update"),
    ];
    scene
        .host
        .grant("other", Some(&scene.host_namespace), &[&workloads[..], &reads, &POD_RIGHTS[..1]].concat())
        .await;
    let found = problems(&check_as(&scene, "other", &[]).await);
    assert!(
        found[0].starts_with("rights attention your user")
            && found[0].contains("may not patch pods/status in"),
        "{found:?}"
    );
    assert_eq!(run(from_laptop(&scene, "admin", &["check", "-n", "default"])).await.code, 2);
}
