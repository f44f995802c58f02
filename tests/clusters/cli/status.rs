//! The `status` command.

use crate::{scene::*, support::process::Process};

#[tokio::test]
async fn it_compares_both_clusters_with_read_rights_alone() {
    let scene = Scene::new().await;
    let pairs = scene.pairs(12).await;
    let daemon = scene.daemon(&[]).await;
    round_trip(&pairs[0], "True").await;
    scene.at_rest().await;
    drop(daemon);
    scene.virt.grant("syncer", None, &[("", "pods", "list")]).await;
    scene.host.grant("syncer", Some(&scene.host_namespace), &[("", "pods", "list")]).await;
    let writes = scene.writes();

    let Output { code, stdout, .. } = scene.run("status", &[]).await;
    let lines = words(&stdout);
    assert_eq!(
        lines[..2],
        ["PAIRS READY NOT-READY FINISHED DRIFTED MISSING ORPHANED DUPLICATED", "12 1 11 0 0 0 0 0"]
    );
    assert_eq!(lines[4], format!("{} readiness gate {GATE} is not set", pairs[1].v.id()));
    assert_eq!(lines[14..16], ["... and 1 more", ""]);
    assert!(
        lines[16].starts_with("Writer: not known") && lines[16].contains("forbids get leases"),
        "{stdout}"
    );
    assert_eq!(code, 0);

    for pair in &pairs[1..] {
        pair.h.patch("kubelet", json!({"message": "new"})).await;
    }
    pairs[1].v.set("tenant", GATE, "True").await;
    let (as_json, as_yaml) =
        (scene.run("status", &["-o", "json"]).await, scene.run("status", &["-o", "yaml"]).await);
    let report: Value = serde_json::from_str(&as_json.stdout).unwrap();
    assert_eq!((as_json.code, &report), (1, &serde_saphyr::from_str::<Value>(&as_yaml.stdout).unwrap()));
    let summary = &report["summary"];
    assert_eq!(
        json!([report["inSync"], summary["drifted"], summary["driftedTruncated"]]),
        json!([false, 11, true])
    );
    assert_eq!(
        summary["driftedPods"][0],
        json!({"pod": pairs[1].v.id(), "fields": ["message", format!("conditions[{GATE}]")]})
    );
    assert_eq!(scene.writes(), writes);
}

#[tokio::test]
async fn it_explains_one_pod() {
    let scene = Scene::new().await;
    let mut pod = virtual_pod("web");
    pod["spec"]["nodeName"] = "n1".into();
    let Pair { v, h } = scene.custom_pair(&pod, |_| {}).await;
    for pod in [&v, &h] {
        pod.set("kubelet", "Ready", "False").await;
    }
    h.set("auditor", "audit", "True").await;
    v.set("tenant", "odd", "\u{1b}[2J\n").await;

    let Output { code, stdout, .. } = scene.run("status", &[&v.id(), "--reserved-condition=odd"]).await;
    let expected = [
        "POD HOST-POD READY IN-SYNC",
        &format!("{} {} no yes", v.id(), h.id()),
        "",
        "CONDITION OWNER VIRTUAL HOST GATE IN-SYNC",
        "Ready built-in False False no yes",
        "audit host-only <none> True no yes",
        "example.com/gate tenant <none> <none> yes yes",
        r"odd reserved \u{1b}[2J\n <none> no yes",
        "",
        "Not Ready: readiness gate example.com/gate is not set",
    ];
    assert_eq!((code, words(&stdout)), (0, expected.map(String::from).to_vec()));

    v.set("tenant", GATE, "True").await;
    let Output { code, stdout, .. } =
        scene.run("status", &[&v.id(), "--reserved-condition=odd", "-o", "json"]).await;
    let report: Value = serde_json::from_str(&stdout).unwrap();
    let gate = json!({"type": GATE, "owner": "tenant", "virtual": "True", "host": null, "readinessGate": true, "inSync": false});
    assert_eq!((code, &report["conditions"][2]), (1, &gate));
    assert!(text(&report["reason"]).contains("True on the virtual pod, but not set on the host"));

    h.delete().await;
    let alone = scene.run("status", &[&v.id()]).await;
    assert!(
        alone.code == 1
            && alone.stdout.contains("no host pod")
            && alone.stdout.contains("forbids list events")
    );

    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[("", "events", "list")]].concat()).await;
    for (name, reason, message) in
        [("c", "SyncError", "earlier"), ("a", "SyncError", "exceeded quota: vc\n"), ("b", "Other", "later")]
    {
        let event = json!({"metadata": {"name": name}, "type": "Warning", "reason": reason, "message": message,
            "involvedObject": {"kind": "Pod", "namespace": v.namespace, "name": v.name, "uid": v.uid}});
        scene.virt.create(&format!("/api/v1/namespaces/{}/events", v.namespace), event).await;
    }
    let said = scene.run("status", &[&v.id()]).await.stdout;
    assert!(said.ends_with("its last Event from vcluster: SyncError: exceeded quota: vc\\n\n"), "{said}");
}

#[tokio::test]
async fn it_takes_a_host_pods_name() {
    let scene = Scene::new().await;
    let Pair { v, h } = scene.pair("web").await;
    let by_virtual_name = scene.run("status", &[&v.id()]).await.stdout;
    for name in [&h.name, &h.id()] {
        assert_eq!(scene.run("status", &[name]).await.stdout, by_virtual_name);
    }
    v.delete().await;
    let Output { code, stdout, .. } = scene.run("status", &[&h.name]).await;
    assert!(
        code == 1 && stdout.contains(&v.id()) && stdout.contains("this host pod runs is gone"),
        "{stdout}"
    );
}

#[tokio::test]
async fn an_edit_that_the_host_has_not_seen_gets_a_line() {
    let scene = Scene::newest().await;
    let Pair { v, h } = scene.pair("web").await;
    h.patch("kubelet", json!({"observedGeneration": 1})).await;
    let edit = async || {
        let stdout = scene.run("status", &[&v.id()]).await.stdout;
        stdout.lines().find_map(|line| line.strip_prefix("Edit: ")).unwrap_or("none").to_owned()
    };
    assert_eq!(edit().await, "none");
    for (pod, expected) in
        [(&v, "generation 2 is not seen on the host pod"), (&h, "generation 2 is on the host pod")]
    {
        crate::sync::generations::edit_image(pod, "second").await;
        assert!(edit().await.starts_with(expected), "{}", edit().await);
    }
    h.patch("kubelet", json!({"observedGeneration": 2})).await;
    assert_eq!(edit().await, "none");
}

#[tokio::test]
async fn watch_prints_a_line_for_each_change_on_either_side() {
    let scene = Scene::new().await;
    let _daemon = scene.daemon(&[]).await;
    let (Pair { v, h }, other) = (scene.synced("web").await, scene.synced("other").await);
    let watch =
        Process::start(&mut scene.command("status", &["--watch", &h.name]), &scene.file("watch")).unwrap();
    let changes = || {
        let log = watch.log();
        let lines = words(log.split_once("is not set\n\n")?.1);
        Some(lines.iter().map(|line| line.split_once(' ').unwrap().1.to_owned()).collect::<Vec<_>>())
    };
    let prints = async |line: &str| {
        eventually(line, async || changes().is_some_and(|lines| lines.iter().any(|printed| printed == line)))
            .await;
    };
    within(60 * SECOND, "the table", async || changes()).await;
    round_trip(&other, "True").await;
    v.patch("warmer", json!({"conditions": [{"type": GATE, "status": "True", "reason": "\u{1b}"}]})).await;
    prints(&format!(r"virtual condition {GATE}: <none> -> True (\u{{1b}}), by warmer")).await;
    prints(&format!(r"host condition {GATE}: <none> -> True (\u{{1b}})")).await;
    h.set("kubelet", "Ready", "True").await;
    prints("host condition Ready: False -> True, by kubelet").await;
    prints("virtual condition Ready: False -> True").await;
    assert_eq!(changes().unwrap().len(), 4, "{}", watch.log());
    h.delete().await;
    eventually("the deletion", async || changes().unwrap().last().unwrap().ends_with("-> <none>")).await;
}

#[tokio::test]
async fn a_dead_plugin_exits_1_and_a_probe_that_fails_for_a_moment_does_not() {
    let scene = Scene::new().await;
    answer_probe(&scene, 502);
    let Output { code, stdout, .. } = scene.run("status", &["-o", "json"]).await;
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(json!([code, report["inSync"], report["pluginDead"]]), json!([1, true, true]));
    let Pair { v, .. } = scene.unbound_pair(&virtual_pod("web"), |_| {}).await;
    let Output { code, stdout, .. } = scene.run("status", &[&v.id()]).await;
    assert!(code == 1 && stdout.contains("plugin has died"), "{stdout}");

    let failures = std::sync::Mutex::new(0..3);
    scene.virt_proxy.inject(move |request| {
        (request.is_probe() && failures.lock().unwrap().next().is_some()).then_some(Fault::Answer(502))
    });
    assert_eq!(scene.run("status", &[]).await.code, 0);
}

#[tokio::test]
async fn errors_exit_2() {
    let scene = Scene::new().await;
    let expect = async |flags: &[&str], part: &str| {
        let Output { code, stderr, .. } = scene.run("status", flags).await;
        assert!(code == 2 && stderr.contains(part), "{stderr}");
    };
    expect(&["web"], "no pod web").await;
    expect(&["--watch"], "name it").await;
    expect(&["default/absent"], "no pod default/absent").await;
    expect(&["--all-host-namespaces"], "forbids list pods").await;
    scene.host_proxy.inject(|_| Some(Fault::LoseReply));
    expect(&[], &format!("{} is unreachable", scene.host_proxy.url)).await;
}

#[tokio::test]
async fn it_takes_what_a_tenant_would_paste_and_groups_a_workloads_pods_by_cause() {
    let scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let (labels, namespace) = (json!({"app": "cart"}), &scene.namespace);
    let pod = json!({"restartPolicy": "Always", "containers": [{"name": "app", "image": "app"}]});
    for resource in ["deployments", "statefulsets"] {
        let workload = workload("cart", labels.clone(), pod.clone());
        scene.virt.create(&format!("/apis/apps/v1/namespaces/{namespace}/{resource}"), workload).await;
    }
    let mut job = workload("cart", labels.clone(), pod);
    (job["spec"]["manualSelector"], job["spec"]["template"]["spec"]["restartPolicy"]) =
        (true.into(), "Never".into());
    scene.virt.create(&format!("/apis/batch/v1/namespaces/{namespace}/jobs"), job).await;
    let (pairs, _daemon) = (scene.pairs(5).await, scene.daemon(&[]).await);
    for pair in &pairs[..4] {
        scene.virt.merge(&pair.v.path(), json!({"metadata": {"labels": labels}})).await;
    }
    round_trip(&pairs[0], "True").await;
    round_trip(&pairs[1], "False").await;
    scene.at_rest().await;
    scene.virt.grant("syncer", None, &[POD_RIGHTS, &[("*", "*", "list")]].concat()).await;

    let [_, closed, first, second, _] = [0, 1, 2, 3, 4].map(|index| pairs[index].v.id());
    let Output { code, stdout, .. } = scene.run("status", &[&format!("{namespace}/deploy/cart")]).await;
    let lines = words(&stdout);
    assert_eq!((code, &lines[1]), (0, &format!("{namespace}/deployment/cart 4 1 yes")));
    assert_eq!(lines[4], format!("2 readiness gate {GATE} is not set {first},{second}"));
    assert!(
        lines[5].starts_with("1 readiness gate") && lines[5].ends_with(&closed) && lines.len() == 6,
        "{stdout}"
    );
    for pasted in ["statefulset.apps/cart", "job/cart", &format!("{namespace}/Job/cart")] {
        let report: Value = scene.run("status", &[pasted, "-o", "json"]).await.stdout.parse().unwrap();
        assert_eq!(report["causes"][0]["pods"], json!([first, second]), "{pasted}");
    }

    let name = &pairs[1].v.name;
    for pasted in [name, &format!("pod/{name}")] {
        assert!(scene.run("status", &[pasted]).await.stdout.contains(&closed), "{pasted}");
    }
    let elsewhere = Site { namespace: "default".into(), ..Site::clone(&scene) };
    elsewhere.virtual_only(&virtual_pod(name)).await;
    for (pasted, said) in
        [(&**name, format!("write one of: {closed}, default/{name}")), ("job/none", "has no job none".into())]
    {
        let Output { code, stderr, .. } = scene.run("status", &[pasted]).await;
        assert!(code == 2 && stderr.contains(&said), "{stderr}");
    }
}
