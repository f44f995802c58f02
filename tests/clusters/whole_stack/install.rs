//! The ways to install that the manual gives, on hosts that have their own rules.

use std::fs;

use super::{
    outages::{SHARED, exchange, gated_pair},
    stack::{CHART, DAEMON, Stack, host, succeed},
};
use crate::{manual::commands, scene::*, support::vcluster::setting};

const VCLUSTERS_CHART: &str = "vcluster --repo https://charts.loft.sh";

/// In the repository, with the program under test as `pod-status-syncer`. The lab has no network, so vcluster's chart
/// comes from a directory.
async fn try_line(line: &str) -> Output {
    let line = line.replace(VCLUSTERS_CHART, &setting("VCLUSTER_CHART").display().to_string());
    let prelude = format!(
        "set -o pipefail; cd '{}'; pod-status-syncer() {{ '{}' \"$@\"; }}",
        env!("CARGO_MANIFEST_DIR"),
        under_test()
    );
    run_within(300 * SECOND, command("bash", &["-c", &format!("{prelude}\n{line}")])).await
}

async fn type_in(line: &str) -> String {
    let Output { code, stdout, stderr } = try_line(line).await;
    assert_eq!(code, 0, "{line}: {stdout}{stderr}");
    stdout
}

async fn printed_command(flags: &str) -> String {
    let report = try_line(&format!("pod-status-syncer check -n team -o json {flags}")).await.stdout;
    report.parse::<Value>().unwrap()["command"].as_str().expect(&report).to_owned()
}

async fn until_state(state: &str) {
    let has_it = async || {
        try_line("pod-status-syncer list -n team").await.stdout.contains(&format!(" {state} ")).then_some(())
    };
    within(180 * SECOND, state, has_it).await;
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
    let [policy, install, check] = &commands("README.md", "Install")[..] else { panic!() };
    // tests/install.sh does that.
    assert_eq!(commands("README.md", "Find out on your own vcluster")[0], "cargo install --locked --path .");

    let stack = Stack::install("team", "").await;
    let pair = gated_pair(&stack).await;
    type_in(policy).await;
    let notes = type_in(&format!("{install} --set logFormat=json --set 'hostConditions={{{SHARED}}}'")).await;
    assert!(notes.contains(check), "{notes}");
    // A vcluster from source names no release, and its chart has the version 0.0.1.
    let report = type_in(&format!("{check} --vcluster-version 0.36.1")).await;
    let hand_over = report.lines().last().unwrap();
    assert!(report.contains("This is safe") && hand_over.contains("--version 0.0.1 "), "{report}");

    type_in(hand_over).await;
    assert_started_with_the_plugin(&stack).await;
    stack.led_by(DAEMON).await;
    exchange(&pair).await;
    let listed = succeed(&under_test(), &["list", "-n", "team"]).await;
    let versions = [env!("CARGO_PKG_VERSION"); 2].join(" ");
    assert!(words(&listed)[1].contains(&versions), "{listed}");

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
        type_in(&line).await;
    }
    stack.wait_for_rollout().await;
    assert!(succeed(&under_test(), &["list", "-n", "team"]).await.contains("not-adopted"));
    type_in("kubectl delete -f charts/keep-plugin.yaml").await;
    stack.uninstall().await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn a_bad_image_is_refused_and_no_upgrade_drops_a_rule_unseen() {
    const GUARD: &str = "lb.example.com/healthy";
    let stack = Stack::install("team", "").await;
    let pair = gated_pair(&stack).await;
    let is_guarded = async || {
        // The NodePort follows a new pod a moment after that is Ready.
        eventually("vcluster's API", async || pair.v.api.try_get(&pair.v.path()).await.is_ok()).await;
        let forged = format!("Forged{}", fastrand::u32(..));
        pair.v.set("tenant", GUARD, &forged).await;
        exchange(&pair).await;
        pair.h.status_of(GUARD).await != Some(forged)
    };
    let before = stack.control_plane_pods().await;
    let Output { code, stderr, .. } = try_line(&printed_command("--image localhost/mistyped:1").await).await;
    assert!(code == 1 && stderr.contains("cannot pull its image"), "{stderr}");
    assert_eq!(stack.control_plane_pods().await[0]["metadata"]["uid"], before[0]["metadata"]["uid"]);

    let image = "--image localhost/mirror/pod-status-syncer:1";
    type_in(
        &printed_command(&format!("{image} --reserved-condition {GUARD} --host-condition {SHARED}")).await,
    )
    .await;
    assert_started_with_the_plugin(&stack).await;
    stack.release(CHART, "team", "replicaCount=1").await;
    until_state("syncing").await;
    assert!(is_guarded().await);

    // The policy refuses, and vcluster restarts before anyone has rolled back.
    type_in("kubectl apply -f charts/keep-plugin.yaml").await;
    eventually("the policy", async || {
        try_line("pod-status-syncer check -n team").await.stdout.contains("is in force")
    })
    .await;
    let from_a_file =
        format!("helm upgrade demo {VCLUSTERS_CHART} -n team --wait -f {}", stack.file("values.json"));
    let Output { code, stderr, .. } = try_line(&from_a_file).await;
    assert!(code != 0 && stderr.contains("would take the plugin"), "{stderr}");
    type_in("kubectl -n team delete pod -l app=vcluster").await;
    stack.wait_for_rollout().await;
    assert!(is_guarded().await);
    for command in ["list", "check"] {
        let Output { code, stdout, .. } = try_line(&format!("pod-status-syncer {command} -n team")).await;
        assert!(code == 1 && stdout.contains("cannot read the rules"), "{stdout}");
    }
    type_in("helm rollback demo -n team --wait").await;
    eventually("the rights", async || try_line("pod-status-syncer list -n team").await.code == 0).await;
    assert!(is_guarded().await);

    type_in("kubectl delete -f charts/keep-plugin.yaml").await;
    eventually("the policy to go", async || try_line(&from_a_file).await.code == 0).await;
    until_state("lost").await;
    stack.wait_for_rollout().await;
    type_in("helm upgrade s charts/pod-status-syncer -n team --reuse-values --set test.timeout=15s").await;
    assert!(!stack.helm_test_passes("team").await);
    type_in("kubectl -n team delete pod s-pod-status-syncer-test").await;
    type_in(&printed_command("").await).await;
    stack.wait_for_rollout().await;
    until_state("syncing").await;
    assert!(is_guarded().await);
    stack.uninstall().await;
}

async fn the_story_goes_on_in_vclusters_log(stack: &Stack, Pair { v, .. }: &Pair) {
    let (logs, jq) = crate::report::story::documented_query(&v.id());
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
        // The plugin's values lack this log level, so `check` has a command to print.
        let ours = json!({"hostConditions": [SHARED], "logLevel": "debug"});
        let values = json!({"vcluster": lab, "pod-status-syncer": ours});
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
