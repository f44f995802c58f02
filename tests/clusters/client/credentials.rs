//! Kubeconfigs as people save them, and as they change under a running daemon. All over TLS.

use std::os::unix::fs::PermissionsExt;

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::{
    scene::*,
    support::{
        lab::{kubeconfig, token},
        pki::Authority,
    },
};

fn client_certificate(authority: &Authority, user: &str) -> Value {
    let identity = authority.issue(user);
    json!({"client-certificate-data": BASE64_STANDARD.encode(identity.certificate),
           "client-key-data": BASE64_STANDARD.encode(identity.key)})
}

#[tokio::test]
async fn kubeconfigs_work_as_people_save_them() {
    let mut scene = Scene::new().await;
    scene.pair("web").await;
    let server = &scene.lab().virt;
    let (url, address, ca, identity) =
        (server.url(), server.address(), server.authority.pem(), server.authority.issue("syncer"));
    scene.write("ca.crt", ca);
    scene.write("me.crt", &identity.certificate);
    scene.write("me.key", &identity.key);
    scene.write("token", "syncer-token\n");
    let plugin = |name: &str, status: Value| {
        let credential = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": status});
        let script = scene.write(name, format!("cat <<'END'\n{credential}\nEND\n"));
        std::fs::set_permissions(&script, PermissionsExt::from_mode(0o755)).unwrap();
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": [script], "interactiveMode": "Never"}})
    };
    let yaml =
        |cluster: &Value, user| serde_saphyr::to_string(&kubeconfig(cluster.clone(), user, "")).unwrap();
    let plain = yaml(&address, token("syncer"));
    let relative = json!({"server": url, "certificate-authority": "ca.crt"});
    let mut several = kubeconfig(address.clone(), token("syncer"), "");
    several["contexts"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "prod", "context": {"cluster": "gone", "user": "lab"}}));
    several["current-context"] = "prod".into();
    let moved = json!({"server": "https://127.0.0.1:1", "certificate-authority": "ca.crt"});

    let cases: [(Vec<u8>, &[&str]); 11] = [
        (plain.replace('\n', "\r\n").into(), &[]),
        (format!("\u{feff}{plain}").into(), &[]),
        (format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect(), &[]),
        (
            serde_json::to_string_pretty(&kubeconfig(address.clone(), token("syncer"), ""))
                .unwrap()
                .replace("  ", "\t")
                .into(),
            &[],
        ),
        (yaml(&address, json!({"token": "syncer-token\n"})).into(), &[]),
        (yaml(&relative, json!({"client-certificate": "me.crt", "client-key": "./me.key"})).into(), &[]),
        (yaml(&relative, json!({"tokenFile": "token"})).into(), &[]),
        (yaml(&address, plugin("by-token", token("syncer"))).into(), &[]),
        (
            yaml(
                &address,
                plugin(
                    "by-cert",
                    json!({"clientCertificateData": identity.certificate, "clientKeyData": identity.key}),
                ),
            )
            .into(),
            &[],
        ),
        (several.to_string().into(), &["--virtual-context=lab"]),
        (
            yaml(&moved, token("syncer")).into(),
            &["--virtual-server", &url, "--virtual-tls-server-name=api.test"],
        ),
    ];
    for (index, (content, flags)) in cases.into_iter().enumerate() {
        scene.write("virtual", content);
        let output = scene.run("status", &[&["-o", "json"], flags].concat()).await;
        assert!(output.stdout.contains(r#""pairs": 1"#), "case {index}: {}", output.stderr);
    }
    let wrong_name =
        scene.run("status", &["--virtual-server", &url, "--virtual-tls-server-name=other.test"]).await;
    assert!(wrong_name.code == 2 && wrong_name.stderr.contains("certificate"), "{}", wrong_name.stderr);
}

#[tokio::test]
async fn the_host_follows_kubectls_rules_and_flags_come_from_the_environment() {
    let scene = Scene::new().await;
    scene.pair("web").await;
    let mut whole = kubeconfig(proxied(&scene.host_proxy.url), token("syncer"), &scene.host_namespace);
    let users = json!({"current-context": "", "users": whole["users"].take()});
    let files = [
        scene.file("absent"),
        scene.write("users", users.to_string()),
        scene.write("rest", whole.to_string()),
    ];
    let mut status = command(BINARY, &["status"]);
    status.env_clear().env("KUBECONFIG", std::env::join_paths(files).unwrap());
    status.env("POD_STATUS_SYNCER_VIRTUAL_KUBECONFIG", scene.file("virtual"));
    status.envs([("POD_STATUS_SYNCER_VCLUSTER_NAME", VCLUSTER), ("POD_STATUS_SYNCER_OUTPUT", "yaml")]);
    status.env("POD_STATUS_SYNCER_ALL_HOST_NAMESPACES", "false");
    let output = run(status).await;
    assert!(output.stdout.contains("pairs: 1"), "{}", output.stderr);
}

#[tokio::test]
async fn a_new_token_certificate_or_ca_is_picked_up_and_a_broken_file_is_not() {
    let mut scene = Scene::new().await;
    let address = scene.spoil().virt.address();
    let mount = |scene: &Scene, cluster: &Value, user| {
        scene.write("virtual", kubeconfig(cluster.clone(), user, "").to_string())
    };
    mount(&scene, &address, token("syncer"));
    // The proxy that plays the plugin speaks no TLS.
    let daemon = scene.daemon(&["--sole-writer"]).await;
    let pair = scene.synced("web").await;

    scene.write("virtual", "token: [hunter2");
    daemon.logs_once("keeping the old one").await;
    round_trip(&pair, "True").await;
    mount(&scene, &address, token("unknown"));
    eventually("a second warning", async || daemon.logged("keeping the old one").len() == 2).await;
    round_trip(&pair, "False").await;
    assert!(!daemon.process.log().contains("hunter2"));

    let certificate = client_certificate(&scene.lab().virt.authority, "third");
    for (former, user, credentials, status) in
        [("syncer", "other", token("other"), "True"), ("other", "third", certificate, "False")]
    {
        scene.virt.grant(user, None, POD_RIGHTS).await;
        scene.virt.grant(former, None, &[]).await;
        mount(&scene, &address, credentials);
        round_trip(&pair, status).await;
    }

    let server = &mut scene.lab().virt;
    server.kill();
    server.authority = Authority::new();
    server.revive().await.unwrap();
    let (address, certificate) = (server.address(), client_certificate(&server.authority, "third"));
    let pair = Pair { v: PodRef { api: server.admin(), ..pair.v }, h: pair.h };
    // The log had said only that the server is away.
    eventually("the cause", async || {
        daemon
            .logged("cannot watch")
            .iter()
            .any(|line| text(&line["error"]).contains("after the cluster was recreated"))
    })
    .await;
    assert!(!daemon.process.log().contains("close_notify"));
    mount(&scene, &address, certificate);
    round_trip(&pair, "True").await;
    assert_eq!(daemon.logged("reloaded credentials").len(), 3);
}
