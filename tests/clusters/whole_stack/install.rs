//! The ways to install that the manual gives, on hosts that have their own rules.

use std::fs;

use super::{
    outages::{SHARED, exchange, gated_pair},
    stack::{DAEMON, Stack, host, succeed},
};
use crate::{manual::commands, scene::*, support::vcluster::setting};

const VCLUSTERS_CHART: &str = "vcluster --repo https://charts.loft.sh";

/// In the repository, with the program under test as `pod-status-syncer`. The lab has no network, so vcluster's chart
/// comes from a directory.
async fn type_in(line: &str) -> String {
    let line = line.replace(VCLUSTERS_CHART, &setting("VCLUSTER_CHART").display().to_string());
    let prelude = format!(
        "set -o pipefail; cd '{}'; pod-status-syncer() {{ '{}' \"$@\"; }}",
        env!("CARGO_MANIFEST_DIR"),
        under_test()
    );
    succeed("bash", &["-c", &format!("{prelude}\n{line}")]).await
}

/// The pod that runs now must have the plugin, and must have started at the first try.
async fn assert_started_with_the_plugin(stack: &Stack) -> Value {
    stack.wait_for_rollout().await;
    let pod = stack.control_plane_pods().await.remove(0);
    let plugin = &pod["status"]["initContainerStatuses"][0];
    assert_eq!([&plugin["name"], &plugin["restartCount"]], [&json!("pod-status-syncer"), &json!(0)]);
    pod
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn the_commands_of_the_readme_install_it() {
    let [get_the_program, install, hand_over] = &commands("README.md", "Install")[..] else { panic!() };
    // tests/install.sh does that.
    assert_eq!(get_the_program, "cargo install --locked --path .");

    let stack = Stack::install("team", "").await;
    let pair = gated_pair(&stack).await;
    let notes = type_in(&format!("{install} --set logFormat=json --set 'hostConditions={{{SHARED}}}'")).await;
    // A chart from source has the version 0.0.1.
    let expected = hand_over.replace("0.36.1", "0.0.1");
    assert!(notes.replace(" --vcluster-name demo", "").contains(&expected), "{notes}");
    let report = run(command(&under_test(), &["check", "-n", "team"])).await.stdout;
    assert!(report.contains(&expected) && report.contains("a dry run admits"), "{report}");

    type_in(hand_over).await;
    assert_started_with_the_plugin(&stack).await;
    stack.led_by(DAEMON).await;
    exchange(&pair).await;
    let listed = succeed(&under_test(), &["list", "-n", "team"]).await;
    let versions = [env!("CARGO_PKG_VERSION"); 2].join(" ");
    assert!(crate::status::words(&listed)[1].ends_with(&versions), "{listed}");

    stack.set_replicas(VCLUSTER, 0).await;
    eventually("vcluster to stop", async || stack.control_plane_pods().await.is_empty()).await;
    type_in(
        "helm upgrade s charts/pod-status-syncer -n team --reuse-values --set workers=8 --wait --timeout 1m",
    )
    .await;
    stack.set_replicas(VCLUSTER, 1).await;
    exchange(&pair).await;
    stack.wait_for_rollout().await;
    the_story_goes_on_in_vclusters_log(&stack, &pair).await;

    for line in commands("docs/tasks.md", "Uninstall") {
        type_in(&line.replace("vcluster.json", &stack.file("vcluster.json"))).await;
    }
    assert!(succeed(&under_test(), &["list", "-n", "team"]).await.contains("not-adopted"));
    stack.uninstall().await;
}

async fn the_story_goes_on_in_vclusters_log(stack: &Stack, Pair { v, .. }: &Pair) {
    let (logs, jq) = crate::story::documented_query(&v.id());
    let has = async |field: &str, value: &str| {
        let story = type_in(&format!("{logs} | {jq}")).await;
        story.lines().any(|line| line.parse::<Value>().unwrap()[field] == value)
    };
    stack.led_by(DAEMON).await;
    v.set("tenant", GATE, "True").await;
    eventually("the daemon's line", async || has("event", "ready").await).await;

    stack.scale_daemon(0).await;
    type_in(&commands("docs/troubleshooting.md", "A pod or a rollout was slow")[0]).await;
    eventually("the level", async || type_in(&logs).await.contains("the Lease sets the log level")).await;
    v.set("tenant", GATE, "False").await;
    eventually("the fallback's lines", async || has("new", "False").await && has("level", "DEBUG").await)
        .await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn vcluster_starts_under_a_limit_range_a_default_registry_and_a_root_user() {
    let host = host();
    host.create_namespace("strict").await;
    let limits = json!([{"type": "Container", "min": {"cpu": "50m"}, "default": {"cpu": "2"}, "defaultRequest": {"cpu": "50m"}}]);
    let range = json!({"metadata": {"name": "floor"}, "spec": {"limits": limits}});
    host.create("/api/v1/namespaces/strict/limitranges", range).await;
    let at_the_floor = json!({"requests": {"cpu": "50m"}});
    let values = json!({
        "plugins": {"other": {"config": {"a": "1e999", "b": ".iNf"}}},
        "controlPlane": {
            "advanced": {"defaultImageRegistry": "localhost"},
            "distro": {"k8s": {"resources": at_the_floor}},
            "statefulSet": {"resources": at_the_floor, "security": {"podSecurityContext": {"runAsUser": 0}}}}});
    let stack = Stack::install("strict", &values.to_string()).await;
    let pair = gated_pair(&stack).await;

    let helm = format!("helm upgrade demo {VCLUSTERS_CHART} -n strict --reuse-values -f -");
    let image = "localhost/mirror/pod-status-syncer:1";
    type_in(&format!(
        "pod-status-syncer plugin values -n strict --image {image} --host-condition {SHARED} | {helm}"
    ))
    .await;
    let pod = assert_started_with_the_plugin(&stack).await;
    assert_eq!(pod["spec"]["initContainers"][0]["image"], image);
    exchange(&pair).await;

    // The values are now found in the vcluster, and the same values restart nothing.
    type_in(&format!("pod-status-syncer plugin values -n strict | {helm}")).await;
    assert_eq!(assert_started_with_the_plugin(&stack).await["metadata"]["uid"], pod["metadata"]["uid"]);
    stack.uninstall().await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn the_umbrella_example_installs_both_in_one_command() {
    let install = async |directory: &std::path::Path| {
        let (directory, root) = (directory.display().to_string(), env!("CARGO_MANIFEST_DIR"));
        type_in(&format!("cp -r --parents examples/umbrella charts '{directory}'")).await;
        let chart = fs::read_to_string(format!("{root}/examples/umbrella/Chart.yaml")).unwrap();
        let local = format!("file://{}", setting("VCLUSTER_CHART").display());
        let chart = chart.replace("0.36.1", "0.0.1").replace("https://charts.loft.sh", &local);
        fs::write(format!("{directory}/examples/umbrella/Chart.yaml"), chart).unwrap();
        let lab: Value = fs::read_to_string(format!("{directory}/values.json")).unwrap().parse().unwrap();
        let values = json!({"vcluster": lab, "pod-status-syncer": {"hostConditions": [SHARED]}});
        fs::write(format!("{directory}/lab.json"), values.to_string()).unwrap();

        let documented = commands("docs/install.md", "GitOps").remove(0);
        type_in(&format!("cd '{directory}' && {documented} -f lab.json")).await;
    };
    let stack = Stack::install_by("team", install).await;
    assert_started_with_the_plugin(&stack).await;
    stack.led_by("demo-pod-status-syncer").await;
    exchange(&gated_pair(&stack).await).await;
    let report = run(command(&under_test(), &["check", "-n", "team"])).await.stdout;
    assert!(report.contains("wherever those are kept") && !report.contains("helm upgrade"), "{report}");
    stack.uninstall().await;
}
