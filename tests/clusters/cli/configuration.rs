//! Bad input, and the commands that need no cluster.

use crate::{
    scene::*,
    support::{
        daemon,
        lab::{kubeconfig, token},
        process::scratch,
    },
};

#[tokio::test]
async fn bad_configuration_exits_2_with_the_flag_and_a_hint() {
    let directory = scratch();
    let (virt, host) = (directory.path().join("virtual"), directory.path().join("host"));
    let at =
        |server: &str, user| kubeconfig(json!({"server": server}), user, "team").to_string().into_bytes();
    std::fs::write(&host, at("https://localhost:1", token("hunter2"))).unwrap();
    let good = || Some(at("https://127.0.0.1:2", token("hunter2")));
    let with_user = |user| Some(at("https://127.0.0.1:2", user));
    let exec = |command: &str| {
        let env = json!([{"name": "KEY", "value": "hunter2"}]);
        with_user(
            json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": command, "env": env}}),
        )
    };
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = format!("--admin-address={}", taken.local_addr().unwrap());

    let cases = [
        (None, "", "--virtual-kubeconfig", "no such file"),
        (Some(b"users:\n- user: {token: hunter2\n".into()), "", "--virtual-kubeconfig", "at line"),
        (
            Some(b"users:\n- user: {token: hunter2, token: hunter2}\n".into()),
            "",
            "--virtual-kubeconfig",
            "duplicate mapping key `token`",
        ),
        (Some(b"users: hunter2\n".into()), "", "--virtual-kubeconfig", "wrong type"),
        (Some(b"\xff\xfea".into()), "", "--virtual-kubeconfig", "wrong type"),
        (Some(Vec::new()), "", "--virtual-kubeconfig", "no contexts"),
        (Some(at("nowhere", token("hunter2"))), "", "--virtual-kubeconfig", "https://host:6443"),
        (with_user(json!({"token": "hunter2\nx"})), "", "--virtual-kubeconfig", "line break"),
        (
            with_user(json!({"client-certificate": "gone.crt", "client-key": "gone.key"})),
            "",
            "--virtual-kubeconfig",
            "gone.crt",
        ),
        (exec("false"), "", "--virtual-kubeconfig", "credential plugin failed"),
        (exec("env"), "", "--virtual-kubeconfig", "no usable credential"),
        (exec("no-such-program"), "", "--virtual-kubeconfig", "cannot start"),
        (Some(at("https://127.0.0.1:1/", token("x"))), "", "--host-kubeconfig", "--virtual-server"),
        (good(), "--host-context=prod", "--host-context", "choose one of: lab"),
        (good(), "--virtual-context=prod", "--virtual-context", "choose one of: lab"),
        (good(), "--virtual-server=demo.team", "--virtual-server", "https://demo.team:443"),
        (good(), "--refresh-interval=60", "--refresh-interval", "1m30s"),
        (good(), "--reserved-condition=a/[b]", "--reserved-condition", "example.com/*"),
        (good(), "--host-namespace=Team", "--host-namespace", "lower-case"),
        (good(), "--workers=0", "--workers", "from 1 to 1024"),
        (good(), &taken, "--admin-address", "free port"),
    ];
    for (content, flag, named, hint) in cases {
        content.inspect(|content| std::fs::write(&virt, content).unwrap());
        let mut command = daemon::command(BINARY, "run", &virt, &host);
        command.args(flag.split_whitespace());
        let Output { code, stderr, .. } = run(command).await;
        assert!(code == 2 && stderr.contains(named) && stderr.contains(hint), "{hint}: {stderr}");
        assert!(
            stderr.matches("error:").count() == 1
                && !stderr.contains("hunter2")
                && !stderr.contains("panicked"),
            "{stderr}"
        );
    }
}

#[tokio::test]
async fn completions_and_the_crd_are_printed() {
    assert!(run(command(BINARY, &["completions", "bash"])).await.stdout.contains("--reserved-condition"));
    let crd = run(command(BINARY, &["crd"])).await.stdout;
    assert_eq!(
        crd,
        include_str!("../../../charts/podstatussyncs.crd.yaml"),
        "regenerate it with `pod-status-syncer crd`"
    );
}
