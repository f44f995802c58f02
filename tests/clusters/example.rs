//! Runs the commands of the first worked example, and compares their output. The test plays vcluster and the kubelet.

use crate::{
    discovery::install_vcluster,
    guard::answer_probe,
    scene::*,
    support::lab::{kubeconfig, token},
};

const PAGE: &str = include_str!("../../docs/readiness-gates.md");
const WARM: &str = "example.com/warm";

/// Each command, and what it prints.
fn steps() -> Vec<(String, String)> {
    let first = PAGE.split("\n## ").nth(1).unwrap();
    let mut steps = Vec::<(String, String)>::new();
    for line in first.split("```").filter_map(|block| block.strip_prefix("console\n")).flat_map(str::lines) {
        match (line.strip_prefix("$ "), steps.last_mut()) {
            (Some(command), _) => steps.push((command.to_owned(), String::new())),
            (None, Some((command, _))) if command.ends_with('\\') => *command += &format!("\n{line}"),
            (None, last) => last.unwrap().1 += &format!("{line}\n"),
        }
    }
    steps
}

async fn play_vcluster_and_kubelet(site: &Site) {
    let v = within(60 * SECOND, "the pod", async || site.virt.items(&site.virtual_pods()).await.pop()).await;
    let h = site.host_only(&host_pod(&v)).await;
    let mut status = running("False");
    status["containerStatuses"][0] = json!({"name": "web", "ready": true, "state": {"running": {}}});
    status["qosClass"].take();
    h.patch("kubelet", status).await;
    h.shows(WARM, "True").await;
    h.set("kubelet", "Ready", "True").await;
}

#[tokio::test]
#[ignore = "needs kubectl; .ci/run runs it"]
async fn tools_the_first_worked_example_does_what_it_says() {
    let mut scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let site = Site::prepare(scene.virt.clone(), scene.host.clone(), "shop", "team").await;
    install_vcluster(&site, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    answer_probe(&scene, 200);
    let _daemon = scene.daemon(&["--host-namespace=team"]).await;

    let mut config = kubeconfig(scene.lab().host.address(), token("admin"), "default");
    config["clusters"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "demo", "cluster": scene.lab().virt.address()}));
    let contexts = [("host", "lab"), ("demo", "demo")]
        .map(|(name, cluster)| json!({"name": name, "context": {"cluster": cluster, "user": "lab"}}));
    (config["contexts"], config["current-context"]) = (json!(contexts), "host".into());
    std::os::unix::fs::symlink(BINARY, scene.file("kubectl-pod_status")).unwrap();
    let shell = |line: &str| {
        let mut shell = command("sh", &["-c", line]);
        shell
            .env_clear()
            .env("HOME", scene.file(""))
            .env("KUBECONFIG", scene.write("usual", config.to_string()));
        shell.env("PATH", format!("{}:{}", scene.file("").display(), std::env::var("PATH").unwrap()));
        run(shell)
    };
    let follow = async {
        assert!(steps().len() >= 5);
        for (line, expected) in steps() {
            let Output { stdout, stderr, .. } = shell(&line).await;
            assert_eq!((stdout, stderr), (expected, String::new()), "{line}");
        }
    };
    tokio::join!(follow, play_vcluster_and_kubelet(&site));
    assert!(shell("kubectl pod-status --help").await.stdout.contains("Usage: kubectl pod-status <COMMAND>"));
}
