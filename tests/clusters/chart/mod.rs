//! The chart, rendered by helm and judged by a real API server. tests/node/ runs it on a kubelet.

mod dashboard;
mod gitops;

use std::process::Command;

use crate::{
    scene::*,
    support::lab::{Flavor, Server, kubeconfig},
};

const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/pod-status-syncer");
const EVERYTHING: &str = "podDisruptionBudget.enabled=true,networkPolicy.enabled=true,serviceMonitor.enabled=true,\
    prometheusRule.enabled=true,dashboard.enabled=true,statusResource.enabled=true,\
    topologySpreadConstraints[0].maxSkew=1,topologySpreadConstraints[0].topologyKey=zone";

fn helm(verb: &str, namespace: &str, values: &str) -> Command {
    command("helm", &[verb, "s", CHART, "-n", namespace, "--set=vcluster.name=demo", "--set", values])
}

async fn template(values: &str) -> Output {
    let mut helm = helm("template", "team", values);
    helm.arg("--kube-version=1.34.0");
    run(helm).await
}

pub async fn render(values: &str) -> Vec<Value> {
    let output = template(values).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    serde_saphyr::from_multiple(&output.stdout).unwrap()
}

fn of_kind<'a>(objects: &'a [Value], kind: &'a str) -> impl Iterator<Item = &'a Value> {
    objects.iter().filter(move |object| object["kind"] == kind)
}

fn environment(objects: &[Value]) -> Vec<(String, String)> {
    let container =
        &of_kind(objects, "Deployment").next().unwrap()["spec"]["template"]["spec"]["containers"][0];
    container["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|e| (text(&e["name"]).to_owned(), text(&e["value"]).to_owned()))
        .collect()
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_the_schema_refuses_typos_and_bad_values() {
    for (values, named) in [
        ("vcluster.name=", "set vcluster.name"),
        ("vcluster.name=Demo", "name"),
        ("vcluster.nmae=demo", "nmae"),
        ("replicas=2", "replicas"),
        ("refreshInterval=60", "refreshInterval"),
        ("refreshInterval=0s", "refreshInterval"),
        ("hostQps=0", "hostQps"),
        ("logLevel=loud", "logLevel"),
        ("reservedConditions={a b}", "reservedConditions"),
        ("resources.limits.memory=1GB", "memory"),
        ("podLabels.app=vcluster", "podLabels"),
        ("podLabels.release=demo", "podLabels"),
        ("replicaCount=2,leaderElect=false,soleWriter=true", "replicaCount=1"),
        ("fallback.enable=false", "enable"),
        ("refreshInterval=200h", "from 10ms to 168h"),
        ("refreshInterval=1ms", "from 10ms to 168h"),
        ("test.timeout=167h61m", "from 10ms to 168h"),
        ("reservedConditions={a,Ready}", "only custom types"),
        ("tenantConditions={PodScheduled}", "only custom types"),
        ("image.repository=a.io:5000/b:1", "image.tag"),
        ("image.repository=b@sha256:0", "image.digest"),
        ("commonLabels.app=vcluster", "commonLabels"),
    ] {
        let output = template(values).await;
        assert!(output.code != 0 && output.stderr.contains(named), "{values}: {}", output.stderr);
    }
    render("refreshInterval=168h,test.timeout=10ms,image.repository=a.io:5000/b,vcluster.name=,vcluster.namespace=a").await;
}

fn selectors<'a>(value: &'a Value, found: &mut Vec<&'a Value>) {
    for (key, inner) in value.as_object().into_iter().flatten() {
        if key.to_lowercase().ends_with("selector") {
            found.push(inner.get("matchLabels").unwrap_or(inner));
        }
        selectors(inner, found);
    }
    value.as_array().into_iter().flatten().for_each(|inner| selectors(inner, found));
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_no_tenant_pod_can_match_a_selector() {
    let (objects, mut found) = (render(EVERYTHING).await, Vec::new());
    objects.iter().for_each(|object| selectors(object, &mut found));
    let (vclusters, ours): (Vec<_>, Vec<_>) =
        found.into_iter().partition(|selector| selector["app"] == "vcluster");
    assert_eq!(vclusters, [&json!({"app": "vcluster", "release": "demo"})]);
    assert!(ours.len() == 7 && ours.iter().all(|selector| selector["release"] == "demo-syncer"), "{ours:?}");
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_every_flag_has_a_value_that_the_binary_accepts() {
    let values = "vcluster.tlsServerName=x,vcluster.kubeconfig.context=lab,hostConditions={a/*,b},reservedConditions={c},tenantConditions={d},\
        soleWriter=true,dryRun=true,waitForControlPlane=true,allHostNamespaces=true,extraHostNamespaces={more},hostQps=1000000,\
        controlPlane.workload=deployment/d,controlPlane.selector=a=b,controlPlane.lease=n/l,controlPlane.skipLease=true,\
        statusResource.enabled=true,upwardOnly=true";
    let apart = environment(&render(&format!("{values},vcluster.namespace=other")).await);
    let environment = environment(&render(values).await);
    let help = run(command(BINARY, &["run", "--help"])).await.stdout;
    let variables = help
        .split(|c: char| !c.is_ascii_uppercase() && c != '_')
        .filter(|word| word.starts_with("POD_STATUS"));
    let unset: Vec<_> = variables
        .filter(|variable| environment.iter().chain(&apart).all(|(name, _)| name != variable))
        .collect();
    assert_eq!(unset, ["POD_STATUS_SYNCER_HOST_KUBECONFIG", "POD_STATUS_SYNCER_HOST_CONTEXT"]);
    for subcommand in ["run", "status", "wait"] {
        let mut command = command(BINARY, &[subcommand]);
        command
            .env_clear()
            .envs(environment.clone())
            .env("HOME", "/nowhere")
            .env("POD_STATUS_SYNCER_ADMIN_ADDRESS", "127.0.0.1:0");
        let stderr = run(command).await.stderr;
        assert!(stderr.contains("--host-kubeconfig: no such file"), "{stderr}");
    }
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_rights_reach_other_namespaces_only_on_request() {
    for (values, roles, cluster_roles) in [
        ("replicaCount=2", vec!["team"], 0),
        ("extraHostNamespaces={a,team}", vec!["team", "a"], 0),
        ("allHostNamespaces=true", vec!["team"], 1),
        ("vcluster.namespace=a", vec!["a"], 0),
        ("rbac.create=false", vec![], 0),
    ] {
        let objects = render(values).await;
        assert_eq!(
            of_kind(&objects, "Role").map(|role| text(&role["metadata"]["namespace"])).collect::<Vec<_>>(),
            roles
        );
        assert_eq!(of_kind(&objects, "ClusterRole").count(), cluster_roles);
    }
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_a_namespace_admin_installs_it_and_its_role_is_enough() {
    let mut scene = Scene::new().await;
    let namespace = scene.host_namespace.clone();
    let restricted = json!({"metadata": {"labels": {"pod-security.kubernetes.io/warn": "restricted"}}});
    scene.host.merge(&format!("/api/v1/namespaces/{namespace}"), restricted).await;
    scene.host.grant("other", Some(&namespace), &[("*", "*", "*")]).await;
    let status = install_status_resource(&scene).await;
    let values = "podDisruptionBudget.enabled=true,networkPolicy.enabled=true,dashboard.enabled=true,statusResource.enabled=true";
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&[])).await;
    let mut install = helm("install", &namespace, values);
    install.env("KUBECONFIG", scene.lab().host.write_kubeconfig("other", &namespace));
    let Output { code, stdout, stderr } = run(install).await;
    assert!(code == 0 && !stderr.contains("PodSecurity"), "{stderr}");
    assert!(stdout.contains("pod-status-syncer check -n"), "{stdout}");

    let account = format!("/api/v1/namespaces/{namespace}/serviceaccounts/s-pod-status-syncer/token");
    let token = scene.host.create(&account, json!({"spec": {}})).await["status"]["token"].take();
    scene.write(
        "host",
        kubeconfig(proxied(&scene.host_proxy.url), json!({"token": token}), &namespace).to_string(),
    );
    let daemon = scene.spawn(&["--leader-elect", "--status-resource=s-pod-status-syncer"]);
    round_trip(&scene.pair("web").await, "True").await;
    let status = status.replace("/main", "/s-pod-status-syncer");
    eventually("Ready", async || status_of(&scene.host.get(&status).await, "Ready") == Some("True")).await;
    assert_eq!(daemon.warnings(), [] as [Value; 0]);
}

#[tokio::test]
#[ignore = "needs helm and promtool; .ci/run runs it"]
async fn tools_promtool_accepts_the_metrics() {
    let scene = Scene::new().await;
    let metrics = scene.write("metrics", scene.daemon(&[]).await.metrics().await);
    let Output { code, stdout, stderr } =
        run(command("sh", &["-c", &format!("promtool check metrics <'{}'", metrics.display())])).await;
    assert_eq!(code, 0, "{stdout}{stderr}");
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_a_wrong_namespace_or_name_is_named_at_once() {
    let mut scene = Scene::new().await;
    let namespace = scene.host_namespace.clone();
    install_vcluster(&scene, &scene.virt_proxy.url, None).await;
    let kubeconfig = scene.lab().host.write_kubeconfig("admin", &namespace);
    for (namespace, values, said) in [
        ("no-such", "", "the namespace no-such has no vcluster;"),
        (&namespace, "vcluster.name=dmeo", "has no vcluster dmeo; set vcluster.name to one of: demo"),
        (&namespace, "vcluster.namespace=default", "the namespace default has no vcluster;"),
        (&namespace, "vcluster.name=later,waitForControlPlane=true", ""),
        (&namespace, "vcluster.kubeconfig.secretName=not-yet", ""),
    ] {
        let mut install = helm("install", namespace, values);
        install.arg("--dry-run=server").env("KUBECONFIG", &kubeconfig);
        let Output { code, stderr, .. } = run(install).await;
        assert!((code == 0) == said.is_empty() && stderr.contains(said), "{values}: {stderr}");
    }
}

/// As the user `other`.
async fn release(scene: &mut Scene, namespace: &str, values: &str) -> Output {
    let secret = json!({"metadata": {"name": "vc-demo"}, "data": {}});
    scene.host.try_create(&format!("/api/v1/namespaces/{namespace}/secrets"), &secret).await.ok();
    let mut helm = helm("upgrade", namespace, values);
    helm.arg("--install").env("KUBECONFIG", scene.lab().host.write_kubeconfig("other", namespace));
    run(helm).await
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_the_values_of_0_3_0_change_nothing_and_upgrade_to_one_replica() {
    let ignored = "fallback.adminPort=8089,fallback.memoryLimit=512Mi,podMonitor.enabled=true,\
        podMonitor.interval=30s,podMonitor.labels.a=b";
    assert_eq!(render(&format!("{EVERYTHING},{ignored}")).await, render(EVERYTHING).await);

    let mut scene = Scene::new().await;
    let namespace = scene.host_namespace.clone();
    let kubeconfig = scene.lab().host.write_kubeconfig("admin", &namespace);
    let deployment = format!("/apis/apps/v1/namespaces/{namespace}/deployments/s-pod-status-syncer");
    // A server refuses Recreate while the object still has the fields of a rolling update.
    for (values, strategy) in [
        (format!("{ignored},replicaCount=2,waitForControlPlane=true"), "RollingUpdate"),
        ("replicaCount=1".into(), "Recreate"),
    ] {
        let mut upgrade = helm("upgrade", &namespace, &values);
        upgrade.args(["--install", "--reuse-values"]).env("KUBECONFIG", &kubeconfig);
        let Output { code, stderr, .. } = run(upgrade).await;
        assert_eq!(code, 0, "{stderr}");
        assert_eq!(scene.host.get(&deployment).await["spec"]["strategy"]["type"], strategy);
    }
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_an_upgrade_stops_a_replica_first_unless_nothing_else_writes() {
    let rolling = |surge: u8, unavailable: u8| {
        let limits = json!({"maxSurge": surge, "maxUnavailable": unavailable});
        json!({"type": "RollingUpdate", "rollingUpdate": limits})
    };
    for (values, strategy) in [
        ("", json!({"type": "Recreate"})),
        ("replicaCount=2", rolling(1, 1)),
        ("fallback.enabled=false", rolling(1, 0)),
        ("soleWriter=true", rolling(1, 0)),
        ("soleWriter=true,leaderElect=false", rolling(0, 1)),
    ] {
        let objects = render(values).await;
        assert_eq!(of_kind(&objects, "Deployment").next().unwrap()["spec"]["strategy"], strategy, "{values}");
    }
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_the_plugin_takes_the_releases_settings_and_not_its_rules() {
    let mut scene = Scene::new().await;
    install_vcluster(&scene, &scene.virt_proxy.url, None).await;
    let namespace = scene.host_namespace.clone();
    let workload = format!("/apis/apps/v1/namespaces/{namespace}/statefulsets/{VCLUSTER}");
    scene.host.merge(&workload, json!({"metadata": {"labels": {"chart": "vcluster-0.33.2"}}})).await;
    scene.host.grant("other", Some(&namespace), &[("*", "*", "*")]).await;
    let values = "reservedConditions={a/*},tenantConditions={a/b},upwardOnly=true,\
        controlPlane.selector=a=b,logFormat=json,hostQps=3,image.tag=v7,image.pullPolicy=Never";
    let notes = release(&mut scene, &namespace, values).await.stdout;
    assert!(notes.contains("pod-status-syncer check -n") && !notes.contains("helm upgrade"), "{notes}");
    let printed = async |scene: &Scene| {
        let args = ["plugin", "values", "-n", &namespace, "--skip-image-trial"];
        let output = run(from_laptop(scene, "admin", &args)).await;
        assert_eq!(output.code, 0, "{}", output.stderr);
        serde_saphyr::from_str::<Value>(&output.stdout).unwrap()["plugins"]["pod-status-syncer"].take()
    };
    let lines = printed(&scene).await;
    assert_eq!([&lines["image"], &lines["imagePullPolicy"]], ["pod-status-syncer:v7", "Never"]);
    let config = json!({"hostConditions": [], "reservedConditions": [],
        "hostQps": 3, "hostBurst": 1000, "logLevel": "info", "logFormat": "json",
        "controlPlane": {"selector": "a=b"}});
    assert_eq!(lines["config"], config);
    let containers = json!([{"name": "pod-status-syncer", "image": lines["image"], "args": lines["args"]}]);
    scene
        .host
        .merge(&workload, json!({"spec": {"template": {"spec": {"initContainers": containers}}}}))
        .await;

    let has_command = async |scene: &Scene, config: &Value| {
        put_values(scene, json!({"plugins": {"pod-status-syncer": {"config": config}}})).await;
        check_as(scene, "admin", &[]).await["command"].is_string()
    };
    let account = json!({"metadata": {"name": "vcluster"}, "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "vc-demo"}]});
    put(&scene, "apis/rbac.authorization.k8s.io/v1", "rolebindings", "RoleBinding", account).await;
    eventually("current values", async || !has_command(&scene, &lines["config"]).await).await;
    // A gate that the host injects is guarded in the chart, so vcluster need not restart.
    let inject = |h: &mut Value| h["spec"]["readinessGates"] = json!([{"conditionType": "lb.io/in"}]);
    let injected = scene.custom_pair(&virtual_pod("web"), inject).await;
    let guard = format!(
        "helm upgrade s charts/pod-status-syncer -n {namespace} --reuse-values --wait --set 'hostConditions={{lb.io/in}}'"
    );
    assert_eq!(check_as(&scene, "admin", &[]).await["command"], guard);
    tokio::join!(injected.v.delete(), injected.h.delete());
    let mut outdated = lines["config"].clone();
    outdated["logFormat"] = "text".into();
    assert!(has_command(&scene, &outdated).await);

    release(&mut scene, &namespace, "fallback.enabled=false").await;
    let refused = run(from_laptop(&scene, "admin", &["plugin", "values", "-n", &namespace])).await;
    assert!(refused.code == 1 && refused.stderr.contains("nothing would write"), "{}", refused.stderr);
    let status = format!("/apis/apps/v1/namespaces/{namespace}/deployments/s-pod-status-syncer/status");
    scene.host.merge(&status, json!({"status": {"replicas": 1, "readyReplicas": 1}})).await;
    assert_eq!(printed(&scene).await["args"], json!(["plugin", "install", "/plugins/pod-status-syncer"]));

    grant_printed_rights(&scene, &namespace).await;
    let bench = BesidePlugin::start(scene, &lines["config"].to_string()).await;
    let started = bench.plugin.logs_once("these rules are in force").await;
    let started: Value = started.split_once("pod-status-syncer: ").unwrap().1.parse().unwrap();
    assert!(text(&started["rules"]).contains(r#""reservedConditions":[]"#), "{started}");
    assert!(!bench.plugin.parent.log().contains("config is bad"));
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_a_cpu_quota_admits_the_daemon_and_the_plugin() {
    let scene = Scene::new().await;
    let namespace = &scene.host_namespace;
    let lines = run(command(BINARY, &["plugin", "values", "--image=x"])).await.stdout;
    let lines = serde_saphyr::from_str::<Value>(&lines).unwrap()["plugins"]["pod-status-syncer"].take();
    let plugin = json!({"name": "pod-status-syncer", "image": "x", "resources": lines["resources"]});
    let quotas = format!("/api/v1/namespaces/{namespace}/resourcequotas");
    let [hard, used] = ["2", "0"].map(|cpus| json!({"requests.cpu": cpus, "limits.cpu": cpus}));
    scene.host.create(&quotas, json!({"metadata": {"name": "cpu"}, "spec": {"hard": hard}})).await;
    scene.host.merge(&format!("{quotas}/cpu/status"), json!({"status": {"hard": hard, "used": used}})).await;
    let admits = async |spec: &Value| {
        let pod = json!({"metadata": {"name": "p"}, "spec": spec});
        scene.host.try_create(&format!("{}?dryRun=All", scene.host_pods()), &pod).await
    };
    eventually("the quota to hold", async || {
        admits(&json!({"containers": [{"name": "a", "image": "x"}]})).await.is_err()
    })
    .await;
    admits(&json!({"containers": [plugin]})).await.unwrap();
    for values in ["workers=1", "resources.requests.cpu=600m", "resources.requests.cpu=1"] {
        let objects = render(values).await;
        admits(&of_kind(&objects, "Deployment").next().unwrap()["spec"]["template"]["spec"]).await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_the_built_in_admin_role_is_enough_to_sync_upward_only() {
    let mut scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let _aggregation = scene.lab().host.start_controller_manager("clusterrole-aggregation").unwrap();
    let (namespace, group) = (scene.host_namespace.clone(), "rbac.authorization.k8s.io");
    let binding = json!({"metadata": {"name": "other"}, "roleRef": {"apiGroup": group, "kind": "ClusterRole", "name": "admin"},
        "subjects": [{"apiGroup": group, "kind": "User", "name": "other"}]});
    scene.host.create(&format!("/apis/{group}/v1/namespaces/{namespace}/rolebindings"), binding).await;
    eventually("the install to succeed", async || {
        release(&mut scene, &namespace, "upwardOnly=true").await.code == 0
    })
    .await;
    let refused = release(&mut scene, &namespace, "upwardOnly=false").await;
    assert!(refused.code != 0 && refused.stderr.contains("pods/status"), "{}", refused.stderr);
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_a_release_in_another_namespace_may_read_the_one_secret() {
    let objects = render("vcluster.namespace=a,networkPolicy.enabled=true,rbac.resourceClaims=false").await;
    let role = of_kind(&objects, "Role").next().unwrap();
    let rule = |resource| {
        role["rules"].as_array().unwrap().iter().find(|rule| rule["resources"] == json!([resource]))
    };
    assert_eq!(
        (&rule("secrets").unwrap()["resourceNames"], rule("resourceclaims")),
        (&json!(["vc-demo"]), None)
    );
    // `check` finds the daemon by this binding.
    let binding = of_kind(&objects, "RoleBinding").next().unwrap();
    assert_eq!(
        [&binding["metadata"]["labels"]["release"], &binding["subjects"][0]["namespace"]],
        ["demo-syncer", "team"]
    );
    let egress = &of_kind(&objects, "NetworkPolicy").next().unwrap()["spec"]["egress"];
    assert!(egress[0]["ports"].as_array().unwrap().contains(&json!({"port": 5353, "protocol": "UDP"})));
    assert_eq!(egress[1]["to"][0]["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"], "a");
}

#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_it_asks_for_resource_claims_only_where_the_host_serves_them() {
    for (minor, expected) in [("1.30", false), ("1.34", true)] {
        let host = Server::start(Flavor { minor: Some(minor), ..Flavor::default() }).await.unwrap();
        let mut helm = helm("template", "default", "waitForControlPlane=true");
        helm.args(["--dry-run=server", "--kubeconfig"]).arg(host.write_kubeconfig("admin", "default"));
        let Output { code, stdout, stderr } = run(helm).await;
        assert_eq!((code, stdout.contains("[resourceclaims]")), (0, expected), "{minor}: {stderr}");
    }
}
