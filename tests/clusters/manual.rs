//! Holds the manual to the program: the commands that it shows with their output are run, and its links must lead
//! somewhere. The test plays vcluster and the kubelet. tests/stack/run.sh runs the commands that need those for real.

use std::{cell::Cell, fs, path::PathBuf};

use crate::{
    scene::*,
    support::{
        lab::{kubeconfig, token},
        process::Process,
    },
};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const WARM: &str = "example.com/warm";
const HOSTS_GATE: &str = "lb.example.com/healthy";

fn pages_in(directory: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(format!("{ROOT}/{directory}")).unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "md")).collect()
}

fn pages_for_users() -> Vec<String> {
    let pages = pages_in("docs").into_iter().chain([format!("{ROOT}/README.md").into()]);
    pages.map(|page| fs::read_to_string(page).unwrap()).collect()
}

/// The commands in the `sh` blocks under a heading, each on one line.
pub fn commands(page: &str, heading: &str) -> Vec<String> {
    let blocks = blocks(page, heading, "sh\n").concat();
    words(&blocks.replace("\\\n", "").replace("&&\n", "&& ").replace("\n  |", " |"))
}

fn blocks(page: &str, heading: &str, language: &str) -> Vec<String> {
    let page = fs::read_to_string(format!("{ROOT}/{page}")).unwrap();
    let section = page.split_once(&format!("# {heading}\n")).unwrap().1.split("\n## ").next().unwrap();
    section.split("```").filter_map(|block| block.strip_prefix(language)).map(str::to_owned).collect()
}

#[test]
fn the_pages_for_users_stay_short() {
    let words: usize = pages_for_users().iter().map(|page| page.split_whitespace().count()).sum();
    assert!(words < 5000, "{words}");
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |line: &str| {
        let words = line.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    let mut broken = Vec::new();
    for page in
        ["", "docs", "docs/reference", "docs/contributing", "charts/pod-status-syncer"].map(pages_in).concat()
    {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_heading = || {
                let text = fs::read_to_string(&target).unwrap();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            if !target.exists() || !(wanted.is_empty() || has_heading()) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

/// Times, durations and UIDs differ from run to run. vcluster's version is the reader's own.
fn without_what_varies(output: &str) -> Vec<String> {
    let word = |word: &str| {
        let is_time = word.starts_with(|c: char| c.is_ascii_digit()) && word.ends_with(['Z', 's']);
        let key = ["uid=", "lag_ms=", "waited_s="].into_iter().find(|key| word.starts_with(key));
        if is_time { "TIME" } else { key.unwrap_or(word) }.to_owned()
    };
    let output = output.replace("0.36.1", "VERSION");
    output.lines().map(|line| line.split_whitespace().map(word).collect::<Vec<_>>().join(" ")).collect()
}

struct Reader<'a> {
    scene: &'a Scene,
    blocks_run: Cell<usize>,
    /// All are shown at the end, so that one run is enough to bring the manual up to date.
    mismatches: Cell<Vec<String>>,
}

impl Reader<'_> {
    async fn type_in(&self, line: &str) -> Output {
        let home = self.scene.file("");
        // With no kubelet, the daemon's log comes from its file.
        let prelude =
            r#"kubectl() { if [ "$3" = logs ]; then cat ~/daemon.log; else command kubectl "$@"; fi; }"#;
        let mut shell = command("bash", &["-c", &format!("{prelude}\n{line}")]);
        shell.env_clear().current_dir(ROOT).env("HOME", &home).env("KUBECONFIG", self.scene.file("usual"));
        shell.env("PATH", format!("{}:{}", home.display(), std::env::var("PATH").unwrap()));
        run(shell).await
    }

    async fn follow(&self, page: &str, heading: &str) {
        let mut steps = Vec::<(String, String)>::new();
        for block in blocks(page, heading, "console\n") {
            self.blocks_run.update(|count| count + 1);
            for line in block.replace("\\\n", "").lines() {
                match line.strip_prefix("$ ") {
                    Some(command) => steps.push((command.to_owned(), String::new())),
                    None => steps.last_mut().unwrap().1 += &format!("{line}\n"),
                }
            }
        }
        for (line, expected) in steps {
            let Output { stdout, stderr, .. } = self.type_in(&line).await;
            if without_what_varies(&stdout) != without_what_varies(&expected) || !stderr.is_empty() {
                let mismatch = format!("{page}\n$ {line}\n{stdout}{stderr}");
                self.mismatches.set([self.mismatches.take(), vec![mismatch]].concat());
            }
        }
    }
}

async fn start_container(h: &PodRef, name: &str) {
    let mut status = running("False");
    status["containerStatuses"][0] = json!({"name": name, "ready": true, "state": {"running": {}}});
    status["qosClass"].take();
    h.patch("kubelet", status).await;
}

async fn play_vcluster_and_kubelet(site: &Site) {
    let v = within(60 * SECOND, "the pod", async || site.virt.items(&site.virtual_pods()).await.pop()).await;
    let h = site.host_only(&host_pod(&v)).await;
    PodRef::of(&site.virt, &v).bind().await;
    start_container(&h, "web").await;
    h.shows(WARM, "True").await;
    h.set("kubelet", "Ready", "True").await;
}

/// The chart's pod, once it has pulled its image.
async fn add_daemon_pod(site: &Site) {
    let deployment = site.host.get("/apis/apps/v1/namespaces/team/deployments/s-pod-status-syncer").await;
    let mut pod = deployment["spec"]["template"].clone();
    pod["metadata"]["name"] = "s-pod-status-syncer-7c9d-x2kqp".into();
    pod["spec"]["nodeName"] = "n1".into();
    site.host_only(&pod)
        .await
        .patch("kubelet", json!({"containerStatuses": [container_status("daemon")]}))
        .await;
}

#[tokio::test]
#[ignore = "needs helm and kubectl; .ci/run runs it"]
async fn tools_the_output_that_the_manual_shows_is_the_programs() {
    let mut scene = Scene::private(Flavor::default(), Flavor::default()).await;
    let site = Site::prepare(scene.virt.clone(), scene.host.clone(), "shop", "team").await;
    let mut config = kubeconfig(scene.lab().host.address(), token("admin"), "default");
    let virtual_cluster = json!({"name": "demo", "cluster": scene.lab().virt.address()});
    config["clusters"].as_array_mut().unwrap().push(virtual_cluster);
    let contexts = [("host", "lab"), ("demo", "demo")]
        .map(|(name, cluster)| json!({"name": name, "context": {"cluster": cluster, "user": "lab"}}));
    (config["contexts"], config["current-context"]) = (json!(contexts), "host".into());
    scene.write("usual", config.to_string());
    for name in ["pod-status-syncer", "kubectl-pod_status"] {
        std::os::unix::fs::symlink(BINARY, scene.file(name)).unwrap();
    }
    let reader = Reader { scene: &scene, blocks_run: Cell::new(0), mismatches: Cell::default() };

    // A stock vcluster, with its chart's labels and default resources.
    scene.virt_proxy.set_plugin(false);
    install_vcluster(&site, &scene.virt_proxy.url, None).await;
    let workload = "/apis/apps/v1/namespaces/team/statefulsets/demo";
    let resources = json!({"requests": {"cpu": "200m", "ephemeral-storage": "1Gi", "memory": "256Mi"},
        "limits": {"ephemeral-storage": "10Gi", "memory": "4Gi"}});
    let containers = json!([{"name": "syncer", "image": "vcluster:0.36.1", "resources": resources}]);
    let metadata =
        json!({"labels": {"chart": "vcluster-0.36.1"}, "annotations": {"meta.helm.sh/release-name": "demo"}});
    site.host
        .merge(
            workload,
            json!({"metadata": metadata, "spec": {"template": {"spec": {"containers": containers}}}}),
        )
        .await;
    for install in commands("docs/install.md", "Install the chart") {
        assert_eq!(reader.type_in(&install.replace(" --wait", "")).await.code, 0);
    }
    add_daemon_pod(&site).await;
    let stock_pod = site.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
    let mut daemon = scene.command("run", &["--host-namespace=team", "--admin-address=127.0.0.1:0"]);
    let daemon =
        Process::start(daemon.env("HOSTNAME", "s-pod-status-syncer-7c9d-x2kqp"), &scene.file("daemon.log"))
            .unwrap();
    eventually("the Lease", async || daemon.log().contains("took the Lease")).await;
    reader.follow("docs/install.md", "Install the chart").await;

    let values: Value =
        serde_saphyr::from_str(&reader.type_in("pod-status-syncer plugin values -n team").await.stdout)
            .unwrap();
    let plugin = &values["plugins"]["pod-status-syncer"];
    let containers = json!([{"name": "pod-status-syncer", "image": plugin["image"], "args": plugin["args"]}]);
    site.host.merge(workload, json!({"spec": {"template": {"spec": {"initContainers": containers}}}})).await;
    put_values(&site, values).await;
    stock_pod.delete().await;
    let mut pod = control_plane_pod("demo-0", "pod-status-syncer");
    pod["spec"]["initContainers"] = containers;
    site.host_only(&pod).await;
    scene.virt_proxy.set_plugin(true);
    eventually("a writer", async || {
        reader.type_in("pod-status-syncer list -n team").await.stdout.contains("syncing")
    })
    .await;
    reader.follow("docs/install.md", "Verify").await;

    tokio::join!(reader.follow("docs/tasks.md", "Use a readiness gate"), play_vcluster_and_kubelet(&site));
    let api = json!({"metadata": {"name": "api"}, "spec": {"containers": [{"name": "api", "image": "api"}]}});
    let Pair { v, h } = site
        .custom_pair(&api, |h| h["spec"]["readinessGates"] = json!([{"conditionType": HOSTS_GATE}]))
        .await;
    h.patch("lb", json!({"conditions": [{"type": HOSTS_GATE, "status": "False", "reason": "Registering"}]}))
        .await;
    start_container(&h, "api").await;
    v.shows("ContainersReady", "True").await;
    eventually("the story", async || daemon.log().contains(r#"event="ready""#)).await;
    reader.follow("docs/tasks.md", "Protect a condition type").await;
    reader.follow("docs/troubleshooting.md", "A pod is not Ready").await;
    reader.follow("docs/troubleshooting.md", "A pod or a rollout was slow").await;

    let mismatches = reader.mismatches.take();
    assert!(mismatches.is_empty(), "the program prints:\n\n{}", mismatches.join("\n"));
    assert_eq!(reader.blocks_run.get(), pages_for_users().concat().matches("```console").count());
    assert!(
        reader
            .type_in("kubectl pod-status --help")
            .await
            .stdout
            .contains("Usage: kubectl pod-status <COMMAND>")
    );
}

#[tokio::test]
#[ignore = "needs jq; .ci/run runs it"]
async fn tools_the_uninstall_removes_only_our_values_and_stops_at_any_failure() {
    let secrets = |names: &[&str]| {
        let names: Value = names.iter().map(|name| json!({"name": name})).collect();
        json!({"advanced": {"serviceAccount": {"imagePullSecrets": names}}})
    };
    let plugins = json!({"other": {}, "pod-status-syncer": {"config": {"addedPullSecrets": ["ours"]}}});
    let values = json!({"plugins": plugins, "controlPlane": secrets(&["mirror", "ours"])});
    let uninstall = async |chart: &str, values: &str| {
        let stubs = r#"kubectl() { :; }; helm() { case "$1 $2" in
            "get metadata") echo "{\"chart\": \"$CHART\", \"version\": \"0.33.2\"}";;
            "get values") [ "$VALUES" ] && echo "$VALUES";; *) echo "$*" >&2; cat;; esac; }"#;
        let mut shell =
            command("sh", &["-c", &format!("{stubs}\n{}", commands("docs/tasks.md", "Uninstall")[0])]);
        shell.envs([("CHART", chart), ("VALUES", values)]);
        run(shell).await
    };
    let Output { stdout, stderr, .. } = uninstall("vcluster", &values.to_string()).await;
    assert_eq!(
        stdout.parse::<Value>().unwrap(),
        json!({"plugins": {"other": {}}, "controlPlane": secrets(&["mirror"])})
    );
    assert!(stderr.contains("--version 0.33.2 "), "{stderr}");
    let bare = uninstall("vcluster", r#"{"plugins": {"pod-status-syncer": {}}}"#).await;
    assert_eq!(bare.stdout.parse::<Value>().unwrap(), json!({"plugins": {}}));
    for (chart, values) in [("a-parent", "{}"), ("vcluster", "")] {
        let Output { code, stderr, .. } = uninstall(chart, values).await;
        assert_eq!((code, &*stderr), (1, ""));
    }
}
