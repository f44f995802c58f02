//! `check -A`.

use std::{
    process::Stdio,
    sync::atomic::{AtomicBool, Ordering},
    time::Instant,
};

use tokio::io::{AsyncBufReadExt, BufReader};

use crate::scene::*;

#[tokio::test]
async fn each_vcluster_gets_a_verdict_and_one_that_hangs_comes_last() {
    let mut scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let hanging = Proxy::start(&scene.lab().virt).await;
    // It passes the search for a route, which gives up much sooner than a request does.
    let has_answered = AtomicBool::new(false);
    hanging.inject(move |_| has_answered.swap(true, Ordering::Relaxed).then_some(Fault::Hang));
    let with_fallback = Some(&["--fallback"][..]);
    let admin = json!({"kind": "ClusterRole", "name": "cluster-admin"});
    let accounts = json!([{"kind": "Group", "name": "system:serviceaccounts"}]);
    let binding = json!({"metadata": {"name": "all"}, "roleRef": admin, "subjects": accounts});
    scene.host.create("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", binding).await;
    scene
        .virt_proxy
        .inject(|request| request.is_probe().then(|| Fault::Text(r#"{"fallback": true}"#.into())));
    for (namespace, server, plugin) in [
        ("a-hangs", &hanging.url, with_fallback),
        ("b-well", &scene.virt_proxy.url, with_fallback),
        ("c-no-fallback", &scene.virt_proxy.url, Some(&[])),
    ] {
        scene.host.create_namespace(namespace).await;
        install_vcluster(&Site { host_namespace: namespace.into(), ..Site::clone(&scene) }, server, plugin)
            .await;
    }

    let mut check = tokio::process::Command::from(from_laptop(&scene, "admin", &["check", "-A"]));
    let mut check = check.stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
    let (mut output, mut lines) = (BufReader::new(check.stdout.take().unwrap()).lines(), Vec::new());
    while let Some(line) = output.next_line().await.unwrap() {
        lines.push((Instant::now(), words(&line).concat()));
    }
    let (times, mut lines): (Vec<_>, Vec<_>) = lines.into_iter().unzip();
    lines[1..3].sort();
    let verdicts =
        ["VCLUSTER VERDICT", "b-well/demo safe", "c-no-fallback/demo attention", "a-hangs/demo attention"];
    assert_eq!((&lines[..4], check.wait().await.unwrap().code()), (&verdicts.map(String::from)[..], Some(1)));
    assert!(times[3] - times[2] > SECOND / 2, "the others were printed while it hung");
    let details = lines[4..].join("\n");
    assert!(!details.contains("b-well") && !details.contains(" ok "), "{details}");
    assert!(
        details.contains("plugin attention the plugin has no fallback")
            && details.contains("writer unchecked")
    );

    let report = run(from_laptop(&scene, "admin", &["check", "-A", "-o", "json"])).await.stdout;
    let report: Value = report.parse().unwrap();
    let verdicts =
        report["vclusters"].as_array().unwrap().iter().map(|one| json!([one["namespace"], one["safe"]]));
    assert_eq!(
        verdicts.collect::<Value>(),
        json!([["a-hangs", false], ["b-well", true], ["c-no-fallback", false]])
    );
    assert_eq!(run(from_laptop(&scene, "admin", &["check", "-A", "--vcluster-name=demo"])).await.code, 2);
}
