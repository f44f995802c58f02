//! What the host's admission would do to vcluster's pod.

use super::*;

/// A patch for vcluster's workload.
fn with_pod(spec: Value) -> Value {
    json!({"spec": {"template": {"spec": spec}}})
}

fn syncer(field: &str, value: Value) -> Value {
    with_pod(json!({"containers": [{"name": "syncer", "image": "vcluster:0.36.1", field: value}]}))
}

async fn admits(scene: &Scene, container: Value) -> bool {
    let pod = json!({"metadata": {"name": "p"}, "spec": {"containers": [container]}});
    scene.host.try_create(&format!("{}?dryRun=All", scene.host_pods()), &pod).await.is_ok()
}

/// Each container in the scene's namespace must meet `rule`, which says something about `c`.
pub async fn require(scene: &Scene, rule: &str) {
    const GROUP: &str = "/apis/admissionregistration.k8s.io/v1";
    let (namespace, marker) = (&scene.host_namespace, format!("marker{}", fastrand::u32(..)));
    let object = |kind: &str, spec: Value| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": namespace}, "spec": spec});
    let expression =
        format!("(object.spec.containers + object.spec.?initContainers.orValue([])).all(c, {rule})");
    let policy = json!({
        "matchConstraints": {"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}]},
        "validations": [{"expression": format!("object.metadata.name != '{marker}'"), "message": marker},
            {"expression": expression, "message": "rule {17}: you cannot do that"}]});
    let binding = json!({"policyName": namespace, "validationActions": ["Deny"]});
    let (policies, bindings) = ("validatingadmissionpolicies", "validatingadmissionpolicybindings");
    scene
        .host
        .apply(&format!("{GROUP}/{policies}/{namespace}"), object("ValidatingAdmissionPolicy", policy))
        .await;
    scene
        .host
        .apply(
            &format!("{GROUP}/{bindings}/{namespace}"),
            object("ValidatingAdmissionPolicyBinding", binding),
        )
        .await;
    let pod = json!({"metadata": {"name": marker}, "spec": {"containers": [{"name": "c", "image": "x"}]}});
    eventually("this version of the policy to hold", async || {
        let answer = scene.host.try_create(&format!("{}?dryRun=All", scene.host_pods()), &pod).await;
        answer.is_err_and(|(_, message)| message.contains(&format!("denied request: {marker}")))
    })
    .await;
}

#[tokio::test]
async fn a_limit_range_that_admits_vcluster_admits_the_plugin() {
    let own =
        json!({"requests": {"cpu": "200m", "memory": "256Mi"}, "limits": {"cpu": "200m", "memory": "256Mi"}});
    let (scene, _) = vcluster(syncer("resources", own.clone())).await;
    let limits =
        json!([{"type": "Container", "min": {"cpu": "100m"}, "maxLimitRequestRatio": {"memory": "1"}}]);
    put(
        &scene,
        "api/v1",
        "limitranges",
        "LimitRange",
        json!({"metadata": {"name": "l"}, "spec": {"limits": limits}}),
    )
    .await;
    let with = |resources: &Value| json!({"name": "c", "image": "x", "resources": resources});
    eventually("the range to hold", async || {
        !admits(&scene, with(&json!({"requests": {"cpu": "40m"}}))).await
    })
    .await;
    let printed = plugin(&scene, &[IMAGE]).await;
    assert!(admits(&scene, with(&printed["resources"])).await);
    assert_eq!(printed["resources"], own, "the pod stays Guaranteed");
    assert_eq!(scene.host.items(&scene.host_pods()).await, [] as [Value; 0]);
}

#[tokio::test]
async fn the_init_container_is_small_and_is_fitted_to_vclusters_container_behind_a_sidecar() {
    let sized =
        |name, image, requests| json!({"name": name, "image": image, "resources": {"requests": requests}});
    let sidecar = sized("mesh", "mesh:1.20.0", json!({"cpu": "1m"}));
    let pod = |cpu, memory| {
        json!([sidecar, sized("syncer", "vcluster:0.36.1", json!({"cpu": cpu, "memory": memory}))])
    };
    let (scene, workload) = vcluster(with_pod(json!({"containers": pod("2", "8Gi")}))).await;
    let small = json!({"requests": {"cpu": "50m", "memory": "128Mi"}});
    assert_eq!(plugin(&scene, &[IMAGE]).await["resources"], small);
    expect(&scene, &[], &[]).await;

    // As 0.3.0 left it, once vcluster was made smaller.
    let mut large = sized("pod-status-syncer", "x", json!({"cpu": "2", "memory": "8Gi"}));
    large["args"] = json!(["--fallback"]);
    scene
        .host
        .merge(&workload, with_pod(json!({"containers": pod("200m", "1Gi"), "initContainers": [large]})))
        .await;
    put_values(&scene, json!({"plugins": {"pod-status-syncer": {}}})).await;
    assert!(
        check_as(&scene, "admin", &[]).await.to_string().contains("asks for more resources than vcluster")
    );
    assert_eq!(plugin(&scene, &[IMAGE]).await["resources"], small);
}

#[tokio::test]
async fn a_rule_that_exempts_the_caller_is_tried_as_the_controller_or_is_unchecked() {
    let (scene, _) = vcluster(json!({})).await;
    let is_a_person = "!request.userInfo.username.startsWith('system:')";
    require(&scene, &format!("{is_a_person} || c.image.startsWith('registry.example.com')")).await;
    plugin(&scene, &[IMAGE]).await;
    is_refused(&scene, &["--image=elsewhere/syncer"], &["pod with the plugin", "rule {17}"]).await;

    scene.host.grant("other", Some(&scene.host_namespace), &[("*", "*", "*")]).await;
    let found = problems(&check_as(&scene, "other", &["--image=elsewhere/syncer"]).await);
    assert!(
        found.iter().any(|found| found.starts_with("hand-over unchecked you may not impersonate")),
        "{found:?}"
    );
}

#[tokio::test]
async fn the_security_context_is_the_strictest_that_starts() {
    let (scene, workload) = vcluster(syncer("securityContext", json!({"runAsUser": 1000}))).await;
    let user = async || {
        let context = plugin(&scene, &[IMAGE]).await["securityContext"].take();
        assert_eq!([&context["runAsNonRoot"], &context["readOnlyRootFilesystem"]], [true, true]);
        context["runAsUser"].as_u64()
    };
    assert_eq!(user().await, None);
    scene.host.merge(&workload, with_pod(json!({"securityContext": {"runAsUser": 0}}))).await;
    assert_eq!(user().await, Some(65532));
    require(&scene, "c.?securityContext.?runAsUser.orValue(0) == 1000").await;
    assert_eq!(user().await, Some(1000));

    // In place of OpenShift's `anyuid`, which admits no seccomp profile.
    let mut running = control_plane_pod("demo-0", "kubernetes");
    running["metadata"]["annotations"] = json!({"openshift.io/scc": "anyuid"});
    let is_free = "object.metadata.?annotations[?'openshift.io/required-scc'].orValue('') != 'anyuid'";
    require(&scene, &format!("{is_free} || !c.?securityContext.?seccompProfile.hasValue()")).await;
    scene.host_only(&running).await;
    assert_eq!(plugin(&scene, &[IMAGE]).await["securityContext"], json!({"runAsUser": 1000}));
}

#[tokio::test]
async fn a_rule_that_refuses_the_pod_is_named_before_any_rollout() {
    let (scene, workload) = vcluster(json!({})).await;
    // As vcluster's chart makes it by default: the pod mounts a volume that only the StatefulSet declares.
    let mut set = vcluster_workload(VCLUSTER, None);
    let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    set["spec"]["volumeClaimTemplates"] = json!([{"metadata": {"name": "data"}, "spec": claim}]);
    set["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] =
        json!([{"name": "data", "mountPath": "/data"}]);
    scene.host.delete(&workload).await;
    put(&scene, "apis/apps/v1", "statefulsets", "StatefulSet", set).await;
    require(&scene, "has(object.metadata.ownerReferences) && c.image.startsWith('registry.example.com')")
        .await;
    plugin(&scene, &[IMAGE]).await;
    is_refused(
        &scene,
        &["--image=elsewhere/syncer"],
        &["pod with the plugin", "rule {17}: you cannot do that"],
    )
    .await;
    require(&scene, "false").await;
    is_refused(&scene, &[IMAGE], &["even without the plugin", "rule {17}"]).await;

    let reads = [("*", "*", "get list")];
    scene.host.grant("other", Some(&scene.host_namespace), &reads).await;
    let Output { code, stdout, stderr } =
        run(from_laptop(&scene, "other", &["plugin", "values", "-n", &scene.host_namespace, IMAGE])).await;
    assert!(code == 2 && stdout.is_empty() && stderr.contains("forbids create pods"), "{stderr}");
}

#[tokio::test]
async fn a_full_quota_is_no_obstacle_if_the_old_pod_makes_room() {
    let (scene, _) = vcluster(json!({})).await;
    let old_pod = scene.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    let quota = json!({"metadata": {"name": "q"}, "spec": {"hard": {"pods": "3"}}});
    let quota = put(&scene, "api/v1", "resourcequotas", "ResourceQuota", quota).await + "/status";
    let usage = |pods: &str| json!({"status": {"hard": {"pods": "3"}, "used": {"pods": pods}}});
    let is_over_quota = async || values(&scene, &[IMAGE]).await.stderr.contains("exceeded quota: q");
    // Once its pod was deleted, vcluster would not get back in.
    scene.host.merge(&quota, usage("4")).await;
    eventually("the quota to hold", is_over_quota).await;
    scene.host.merge(&quota, usage("3")).await;
    eventually("room", async || values(&scene, &[IMAGE]).await.code == 0).await;
    old_pod.delete().await;
    assert!(is_over_quota().await);
}
