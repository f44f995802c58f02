//! `status` and `wait` with nothing but the host's kubeconfig.

use crate::{
    scene::*,
    support::lab::{kubeconfig, token},
};

async fn status(scene: &Scene, flags: &[&str]) -> Value {
    let Output { stdout, stderr, .. } = run(from_laptop(
        scene,
        "admin",
        &[&["status", "-n", &scene.host_namespace, "-o", "json"], flags].concat(),
    ))
    .await;
    assert_eq!(stderr, "");
    serde_json::from_str(&stdout).unwrap()
}

#[tokio::test]
async fn a_namespace_is_enough_to_find_the_vcluster_its_rules_and_its_writer() {
    let scene = Scene::bare().await;
    install_vcluster(&scene, &scene.virt_proxy.url, None).await;
    let pod = scene.pair("web").await.v.id();
    let owner = async |flags: &[&str]| {
        let report = status(&scene, &[&[&*pod], flags].concat()).await;
        report["conditions"].as_array().unwrap().iter().find(|condition| condition["type"] == GATE).unwrap()["owner"].clone()
    };
    assert_eq!(owner(&[]).await, "tenant");
    assert!(text(&status(&scene, &[]).await["writer"]).starts_with("vcluster"));

    put_values(&scene, json!({"plugins": {"pod-status-syncer": {"config": {"hostConditions": [GATE]}}}}))
        .await;
    assert_eq!(owner(&[]).await, "host-shared");
    // Only `check` reads a daemon's flags.
    install_daemon(&scene, &[("RESERVED_CONDITION", "a,example.com/*")]).await;
    assert_eq!([owner(&[]).await, owner(&["--host-condition="]).await], ["host-shared", "tenant"]);

    answer_probe(&scene, 200);
    assert_eq!(status(&scene, &[]).await["writer"], Value::Null);
    let _daemon = Daemon::spawn(scene.command("run", &["--reserved-condition", GATE]).env("HOSTNAME", "s-1"));
    until_lease_shows_a_writer(&scene).await;
    assert_eq!([owner(&[]).await, status(&scene, &[]).await["writer"].take()], ["host-shared", "daemon/s-1"]);

    scene.host_only(&control_plane_pod("demo-0", "pod-status-syncer")).await;
    let wait = from_laptop(
        &scene,
        "admin",
        &["wait", "-n", &scene.host_namespace, "--skip-control-plane-lease", "--for-writer"],
    );
    scene.host_proxy.inject(|request| request.path.ends_with("/statefulsets").then_some(Fault::Answer(503)));
    let recover = async {
        sleep(SECOND).await;
        scene.host_proxy.heal();
    };
    assert_eq!(tokio::join!(run(wait), recover).0.code, 0);
}

#[tokio::test]
async fn the_virtual_cluster_can_be_a_context_of_the_usual_kubeconfig() {
    let scene = Scene::bare().await;
    scene.pair("web").await;
    let mut config = kubeconfig(proxied(&scene.host_proxy.url), token("syncer"), &scene.host_namespace);
    config["clusters"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "demo", "cluster": proxied(&scene.virt_proxy.url)}));
    config["contexts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "demo", "context": {"cluster": "demo", "user": "lab"}}));
    let mut status =
        command(BINARY, &["status", "--vcluster-name=demo", "--virtual-context=demo", "-o", "yaml"]);
    status.env_clear().env("KUBECONFIG", scene.write("usual", config.to_string()));
    let output = run(status).await;
    assert!(output.stdout.contains("pairs: 1"), "{}", output.stderr);
}

#[tokio::test]
async fn flags_that_pair_nothing_are_an_error_with_a_hint() {
    let scene = Scene::bare().await;
    let namespace = &*scene.host_namespace;
    let expect = async |args: &[&str], hint: &str| {
        let Output { code, stderr, .. } =
            run(from_laptop(&scene, "admin", &[&["status"], args].concat())).await;
        assert!(code == 2 && stderr.contains(hint), "{args:?}: {stderr}");
    };
    expect(&["-n", namespace], "has no vcluster in the namespace").await;
    install_vcluster(&scene, "https://localhost:8443", None).await;
    expect(&["-n", namespace, "--vcluster-name=dmeo"], "one of: demo").await;
    expect(&["-n", namespace], "has no pod that is Ready").await;
    let secret = format!("--virtual-kubeconfig-secret={namespace}/vc-demo");
    expect(&["-n", namespace, "--vcluster-name=demo", &secret], "has no pod that is Ready").await;
    put(&scene, "apis/apps/v1", "statefulsets", "StatefulSet", vcluster_workload("second", None)).await;
    expect(&["-n", namespace], "one of: demo, second").await;

    let pair = scene.pair("web").await;
    scene.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    let file = format!("--virtual-kubeconfig={}", scene.file("virtual").display());
    expect(
        &[&file, "--vcluster-name=dmeo", "--host-namespace", namespace],
        "did you mean --vcluster-name demo?",
    )
    .await;
    expect(&[&file, "--vcluster-name=demo", "--host-namespace=default"], "check --vcluster-name, and -n")
        .await;
    let elsewhere = [&file, "--vcluster-name=demo", "-n", namespace, "--host-namespace=default"];
    expect(&elsewhere, &format!("did you mean --host-namespace {namespace}?")).await;
    let mistyped = ["status", &file, "--vcluster-name=dmeo", "--host-namespace", namespace, &pair.v.id()];
    let Output { code, stdout, .. } = run(from_laptop(&scene, "admin", &mistyped)).await;
    assert!(code == 1 && stdout.contains("did you mean --vcluster-name demo?"), "{stdout}");
    // The same pod in another vcluster has another UID.
    pair.v.delete().await;
    scene.virtual_only(&virtual_pod("web")).await;
    expect(&[&file, "--vcluster-name=demo", "--host-namespace", namespace], "is that another vcluster?")
        .await;
    // All that is wrong now is that vcluster has made no host pod.
    pair.h.delete().await;
    assert_eq!(scene.run("status", &[]).await.code, 0);
}

#[tokio::test]
async fn in_little_memory_it_reads_in_parts_and_finds_and_names_the_same() {
    let scene = Scene::bare().await;
    let pairs = scene.pairs(120).await;
    pairs[7].h.delete().await;
    pairs[9].v.delete().await;
    let report = async |flags: &[&str]| {
        serde_json::from_str::<Value>(&scene.run("status", &[&["-o", "json"], flags].concat()).await.stdout)
            .unwrap()
    };
    let whole = within(60 * SECOND, "the grace to end", async || {
        Some(report(&[]).await).filter(|report| {
            report["summary"]["missingOnHost"] == 1 && report["summary"]["orphanedOnHost"] == 1
        })
    })
    .await;
    let summary = &whole["summary"];
    assert_eq!(
        [&summary["missingPods"][0], &summary["orphanedPods"][0]],
        [&json!(pairs[7].v.id()), &json!(pairs[9].h.id())]
    );
    let table = scene.run("status", &[]).await.stdout;
    assert!(
        table.contains(&format!("{}   it has no host pod", pairs[7].v.id()))
            && table.contains(&pairs[9].h.id()),
        "{table}"
    );

    let lists = || scene.virt_proxy.seen(|request| request.verb == "list").len();
    let before = lists();
    assert_eq!(report(&["--max-memory=64Ki"]).await, whole);
    assert!(lists() - before >= 4);
    let pod = pairs[60].v.id();
    assert_eq!(report(&["--max-memory=64Ki", &pod]).await, report(&[&pod]).await);
}
