//! The `list` command.

use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::scene::*;

const FALLBACK: Option<&[&str]> = Some(&["--fallback"]);

async fn add(
    scene: &Scene,
    name: &str,
    plugin: Option<&[&str]>,
    lease: Option<(&str, i64)>,
) -> (Site, String) {
    let site = Site { host_namespace: name.to_owned(), ..Site::clone(scene) };
    site.host.create_namespace(name).await;
    let workload = vcluster_workload(VCLUSTER, plugin);
    add_pod(&site, "demo-0", &workload).await;
    if let Some((holder, age)) = lease {
        let [acquired, renewed] =
            [600, age].map(|age| format!("{:.6}", Timestamp::now() - SignedDuration::from_secs(age)));
        let record = json!({"pod-status-syncer.dev/record": r#"{"version": "0.4.0"}"#});
        let spec = json!({"holderIdentity": holder, "leaseDurationSeconds": 15, "acquireTime": acquired, "renewTime": renewed});
        put(
            &site,
            "apis/coordination.k8s.io/v1",
            "leases",
            "Lease",
            json!({"metadata": {"name": "pod-status-syncer-demo", "annotations": record}, "spec": spec}),
        )
        .await;
    }
    let path = put(&site, "apis/apps/v1", "statefulsets", "StatefulSet", workload).await;
    (site, path)
}

async fn add_pod(site: &Site, name: &str, workload: &Value) -> PodRef {
    let mut pod = workload["spec"]["template"].clone();
    pod["metadata"]["name"] = name.into();
    site.host_only(&pod).await
}

#[tokio::test]
async fn it_tells_each_state_from_the_host_alone_in_a_fixed_number_of_requests() {
    let scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let rights = [
        ("", "pods", "list"),
        ("apps", "statefulsets", "list"),
        ("apps", "deployments", "list"),
        ("coordination.k8s.io", "leases", "list"),
    ];
    let list = async |flags: &[&str]| run(from_laptop(&scene, "other", &[&["list"], flags].concat())).await;
    let refused = list(&["-A"]).await;
    assert!(refused.code == 2 && refused.stderr.contains("forbids list"), "{}", refused.stderr);
    scene.host.grant("other", None, &rights).await;
    assert!(list(&[]).await.stdout.contains("Try -A"));

    let (stock, _) = add(&scene, "a-stock", None, None).await;
    // A tenant's pod cannot pass for vcluster's.
    let mut impostor = vcluster_workload(VCLUSTER, FALLBACK);
    impostor["spec"]["template"]["metadata"]["labels"]["vcluster.loft.sh/managed-by"] = VCLUSTER.into();
    add_pod(&stock, "impostor", &impostor).await;
    add(&scene, "b-daemon", Some(&[]), Some(("s-1_0", 1))).await;
    let (alone, _) = add(&scene, "c-fallback", FALLBACK, Some(("s-2_0", 600))).await;
    add_pod(&alone, "demo-1", &vcluster_workload(VCLUSTER, FALLBACK))
        .await
        .set("kubelet", "Ready", "True")
        .await;
    let (rolling, _) = add(&scene, "d-rolling", FALLBACK, None).await;
    add_pod(&rolling, "demo-1", &vcluster_workload(VCLUSTER, None)).await;
    scene
        .host
        .merge(&add(&scene, "e-asleep", FALLBACK, None).await.1, json!({"spec": {"replicas": 0}}))
        .await;

    let requests = || scene.host_proxy.all_seen(|_| true).len();
    let before = requests();
    assert_eq!(list(&["-A"]).await.code, 0);
    let for_five = requests() - before;
    add(&scene, "f-down", FALLBACK, Some(("s-3_0", 300))).await;
    let (_, no_fallback) = add(&scene, "g-off", Some(&[]), None).await;
    scene
        .host
        .merge(&format!("{no_fallback}/status"), json!({"status": {"replicas": 1, "readyReplicas": 1}}))
        .await;
    let Output { code, stdout, .. } = list(&["-A"]).await;
    let expected = [
        "NAMESPACE NAME HAND-OVER STATE WRITER SINCE WRITER-VERSION PLUGIN-VERSION VCLUSTER-VERSION",
        "a-stock demo none not-adopted vcluster <none> <none> <none> 0.36.1",
        "b-daemon demo plugin syncing daemon/s-1 10m 0.4.0 0.3.0 0.36.1",
        "c-fallback demo with-fallback fallback fallback/demo-1 10m 0.3.0 0.3.0 0.36.1",
        "d-rolling demo partial rolling-out <none> <none> <none> 0.3.0 0.36.1",
        "e-asleep demo with-fallback scaled-to-zero <none> <none> <none> 0.3.0 0.36.1",
        "f-down demo with-fallback frozen <none> 5m <none> 0.3.0 0.36.1",
        "g-off demo plugin frozen <none> <none> <none> 0.3.0 0.36.1",
        "",
        "f-down/demo is frozen: vcluster has no pod that is Ready; run: pod-status-syncer check -n f-down",
        "",
        "g-off/demo is frozen: no daemon renews the Lease, and the plugin has no fallback; run: pod-status-syncer check -n g-off",
    ];
    assert_eq!((code, words(&stdout)), (1, expected.map(String::from).to_vec()));

    for number in 1..194 {
        add(&scene, &format!("team-{number}"), FALLBACK, Some(("s_0", 1))).await;
    }
    let (before, started) = (requests(), std::time::Instant::now());
    let report: Value = serde_json::from_str(&list(&["-A", "-o", "json"]).await.stdout).unwrap();
    println!("200 vclusters in {:.2?}", started.elapsed());
    assert_eq!((report["vclusters"].as_array().unwrap().len(), requests() - before), (200, for_five));
    let one = list(&["-n", "team-193", "-o", "yaml"]).await;
    let mut row = serde_saphyr::from_str::<Value>(&one.stdout).unwrap()["vclusters"][0].take();
    assert!(text(&row["since"].take()).parse::<Timestamp>().is_ok());
    let expected = json!({"namespace": "team-193", "name": "demo", "handover": "with-fallback", "state": "syncing", "writer": "daemon/s", "since": null,
        "writerVersion": "0.4.0", "pluginVersion": "0.3.0", "vclusterVersion": "0.36.1", "cause": null,
        "rules": {"hostConditions": [], "reservedConditions": [], "upwardOnly": false}});
    assert_eq!((one.code, row), (0, expected));
}

#[tokio::test]
async fn a_failover_is_no_fault_and_a_missing_namespace_or_vcluster_is_named() {
    let scene = Scene::new().await;
    let list = async |namespace: &str| run(from_laptop(&scene, "admin", &["list", "-n", namespace])).await;
    let absent = list("no-such").await;
    assert!(absent.code == 2 && absent.stderr.contains("no namespace no-such"), "{}", absent.stderr);

    let home = scene.host_namespace.as_str();
    let deployment =
        install_daemon(&scene, &[("VCLUSTER_NAME", VCLUSTER), ("CONTROL_PLANE_NAMESPACE", home)]).await;
    scene
        .host
        .merge(&deployment, json!({"metadata": {"annotations": {"pod-status-syncer.dev/fallback": "{}"}}}))
        .await;
    assert!(
        list(home).await.stdout.contains(&format!("The daemon {home}/s serves {home}/demo, which is gone"))
    );

    install_vcluster(&scene, &scene.virt_proxy.url, Some(&[])).await;
    let mut daemon = scene.daemon(&[]).await;
    eventually("the writer", async || list(home).await.code == 0).await;
    daemon.process.signal(Signal::TERM);
    daemon.process.exited().await;
    let Output { code, stdout, .. } = list(home).await;
    assert!(code == 0 && !stdout.contains("frozen") && !stdout.contains("is gone"), "{stdout}");
}
