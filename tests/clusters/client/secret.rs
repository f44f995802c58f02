//! `--virtual-kubeconfig-secret`.

use std::process::Command;

use crate::{
    scene::*,
    support::lab::{kubeconfig, token},
};

fn from_secret(scene: &Scene, subcommand: &str, flags: &[&str]) -> Command {
    let secret = format!("--virtual-kubeconfig-secret={}/vc-demo", scene.host_namespace);
    let mut command = command(BINARY, &[subcommand, "--vcluster-name=demo", &secret]);
    command.env_clear().args(flags).arg("--host-kubeconfig").arg(scene.file("host"));
    command
}

async fn store(scene: &Scene, cluster: Value, user: Value) {
    let data = json!({"config": kubeconfig(cluster, user, "default").to_string()});
    let secret =
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "vc-demo"}, "stringData": data});
    scene.host.apply(&format!("/api/v1/namespaces/{}/secrets/vc-demo", scene.host_namespace), secret).await;
}

#[tokio::test]
async fn the_daemon_waits_for_the_secret_and_follows_its_changes() {
    let scene = Scene::new().await;
    scene.grant_on_host(&[("", "secrets", "get list watch")]).await;
    let daemon = Daemon::spawn(&mut from_secret(&scene, "run", &[]));
    daemon.logs_once("waiting for the virtual cluster's kubeconfig").await;
    let server = proxied(&scene.virt_proxy.url);
    store(&scene, server.clone(), token("syncer")).await;
    let pair = scene.synced("web").await;

    store(&scene, server, token("admin")).await;
    daemon.logs_once("reloaded credentials").await;
    scene.virt.grant("syncer", None, &[]).await;
    round_trip(&pair, "True").await;
    assert!(!daemon.process.log().contains("-token"));
}

#[tokio::test]
async fn each_fault_is_named_and_a_secret_may_name_no_file_or_program() {
    let scene = Scene::new().await;
    let expect = async |flags: &[&str], part: &str| {
        let Output { code, stderr, .. } = run(from_secret(&scene, "status", flags)).await;
        assert!(
            code == 2 && stderr.contains("--virtual-kubeconfig-secret") && stderr.contains(part),
            "{stderr}"
        );
    };
    expect(&[], "forbids get secrets").await;
    scene.grant_on_host(&[("", "secrets", "get")]).await;
    expect(&[], "no such Secret").await;
    expect(&["--virtual-kubeconfig=x"], "either").await;

    let (server, file) = (proxied(&scene.virt_proxy.url), scene.write("token", "syncer-token"));
    let exec = json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [scene.file("ran")]});
    for user in [json!({"tokenFile": file}), json!({"client-key": file}), json!({"exec": exec})] {
        store(&scene, server.clone(), user).await;
        expect(&[], "names a file or a program").await;
    }
    assert!(!scene.file("ran").exists() && scene.virt_proxy.seen(|_| true).is_empty());
    store(&scene, server, token("syncer")).await;
    expect(&["--virtual-kubeconfig-key=other"], "one of: config").await;
    assert_eq!(run(from_secret(&scene, "status", &[])).await.code, 0);
}
