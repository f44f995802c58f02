//! Each way of losing the daemon. The limits here are the promised ones.

use std::time::Instant;

use super::{
    faults::signal_daemons,
    in_step::a_daemon_writes,
    processes,
    scenario::{evict, pod},
    stack::{CHART, DAEMON, Stack, plugin_values, succeed},
};
use crate::{scene::*, support::process::signal};

pub const SHARED: &str = "lb.example.com/zone";
const RESERVED: &str = "platform.example.com/approved";

pub async fn install_crd() {
    succeed(
        "kubectl",
        &["apply", "-f", concat!(env!("CARGO_MANIFEST_DIR"), "/charts/podstatussyncs.crd.yaml")],
    )
    .await;
}

pub fn status_path(stack: &Stack) -> String {
    format!(
        "/apis/pod-status-syncer.dev/v1alpha1/namespaces/{}/podstatussyncs/{DAEMON}",
        stack.host_namespace
    )
}

pub async fn gated_pair(stack: &Stack) -> Pair {
    let mut pod = pod("gated");
    pod["spec"]["readinessGates"] = json!([{"conditionType": GATE}]);
    stack.virtual_only(&pod).await;
    stack.running("gated", 1).await.remove(0)
}

/// A write on each side at once, both of which must arrive. vcluster's API may be away meanwhile.
pub async fn exchange(Pair { v, h }: &Pair) {
    let value = format!("Value{}", fastrand::u32(..));
    let status = json!({"conditions": [condition(GATE, &value)]});
    let write = async || v.try_patch("tenant", crate::support::api::STRATEGIC, status.clone()).await.ok();
    tokio::join!(within(180 * SECOND, "the virtual API", write), h.set("lb", SHARED, &value));
    for (pod, kind) in [(h, GATE), (v, SHARED)] {
        let has_it = async || {
            pod.api.try_get(&pod.path()).await.ok().filter(|pod| status_of(pod, kind) == Some(&value))
        };
        within(180 * SECOND, kind, has_it).await;
    }
}

/// After `event`, status still crosses both ways within 3 s.
async fn flows_after(what: &str, pair: &Pair, event: impl Future) {
    event.await;
    let started = Instant::now();
    exchange(pair).await;
    let took = started.elapsed();
    println!("  {what}: {took:.1?}");
    assert!(took < 3 * SECOND, "{what}");
}

async fn reports(stack: &Stack, state: &str, writer: &str) {
    eventually(state, async || {
        let status = stack.host.get(&status_path(stack)).await["status"].take();
        status["state"] == state && text(&status["writer"]).starts_with(writer)
    })
    .await;
}

/// A quota with no room, whatever leaves. Returns its path.
async fn set_quota(stack: &Stack, pods: usize) -> String {
    let path = format!("/api/v1/namespaces/{}/resourcequotas/full", stack.host_namespace);
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "full"}, "spec": {"hard": {"pods": pods}}});
    stack.host.apply(&path, quota).await;
    eventually("the quota", async || {
        stack.host.get(&path).await["status"]["hard"]["pods"] == json!(pods.to_string())
    })
    .await;
    path
}

/// A ReplicaSet that a quota has refused can wait 16 minutes before it tries again, unless it is edited.
async fn lift_quota(stack: &Stack, quota: &str) {
    stack.host.delete(quota).await;
    let path = format!("/apis/apps/v1/namespaces/{}/replicasets", stack.host_namespace);
    eventually("the ReplicaSets to try again", async || {
        let mut refused = stack.host.items(&path).await;
        refused.retain(|set| status_of(set, "ReplicaFailure") == Some("True"));
        for set in &refused {
            let edit = json!({"metadata": {"annotations": {"retry": set["metadata"]["resourceVersion"]}}});
            stack.host.merge(&format!("{path}/{}", text(&set["metadata"]["name"])), edit).await;
        }
        refused.is_empty()
    })
    .await;
}

/// The documented order, each step with `--wait`.
async fn adopt(stack: &Stack) {
    let namespace = &stack.host_namespace;
    stack
        .release(
            CHART,
            namespace,
            &format!("statusResource.enabled=true,dryRun=true,hostConditions={{{SHARED}}}"),
        )
        .await;
    stack.release(CHART, namespace, "dryRun=false").await;
    reports(stack, "not-adopted", "daemon/").await;
    assert!(stack.helm_test_passes(namespace).await);
    stack.hand_over(&[]).await;
    reports(stack, "syncing", "daemon/").await;
}

/// As from a laptop: first with the Service in reach, and then by a port-forward.
async fn from_outside(stack: &Stack) {
    let (binary, namespace) = (under_test(), &stack.host_namespace);
    let blocked = "table ip laptop { chain output { type filter hook output priority -200; ip daddr 203.0.113.0/24 drop; }; }";
    assert!(succeed(&binary, &["status", "-n", namespace]).await.contains("Writer: daemon/"));
    succeed("nft", &[blocked]).await;
    assert!(succeed(&binary, &["list", "-A"]).await.contains("with-fallback   syncing"));
    let report = run(command(&binary, &["check", "-n", namespace])).await.stdout;
    succeed("nft", &["delete table ip laptop"]).await;
    println!("{report}");
    // A build from source has no version.
    let doubtful = words(&report)
        .into_iter()
        .filter(|line| line.contains(" attention ") || line.contains(" unchecked "));
    let doubtful: Vec<_> = doubtful.filter(|line| !line.starts_with("version unchecked")).collect();
    assert!(doubtful.is_empty() && report.contains("written by daemon/"), "{doubtful:?}");
}

/// Through vcluster's own proxy, which turns a connection that the plugin drops into an error.
async fn flood_the_probe(stack: &Stack, pair: &Pair) {
    let (holder, started) = (stack.holder().await, Instant::now());
    let ask = async |_| {
        let mut failures = 0;
        while started.elapsed() < 20 * SECOND {
            failures += usize::from(stack.virt.try_get("/pod-status-syncer/handover").await.is_err());
            sleep(SECOND).await;
        }
        failures
    };
    let longest_exchange = async {
        let mut longest = std::time::Duration::ZERO;
        while started.elapsed() < 20 * SECOND {
            let sent = Instant::now();
            exchange(pair).await;
            longest = longest.max(sent.elapsed());
        }
        longest
    };
    let (failures, longest) = tokio::join!(futures::future::join_all((0..1000).map(ask)), longest_exchange);
    println!(
        "  1,000 askers of the probe: {} failures, the longest exchange {longest:.1?}",
        failures.iter().sum::<usize>()
    );
    let log = succeed(
        "kubectl",
        &["logs", "-n", &stack.host_namespace, "-l", "release=demo-syncer", "--since=25s"],
    )
    .await;
    assert!(stack.holder().await == holder && !log.contains("plugin has died"), "{log}");
}

async fn cut_daemons_off(stack: &Stack) {
    let addresses: Vec<_> =
        stack.daemon_pods().await.iter().map(|pod| text(&pod["status"]["podIP"]).to_owned()).collect();
    let rule = format!("ip saddr {{ {} }} tcp dport 8443 drop;", addresses.join(", "));
    succeed(
        "nft",
        &[&format!("table ip cut {{ chain forward {{ type filter hook forward priority -10; {rule} }}; }}")],
    )
    .await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn status_never_stands_still() {
    install_crd().await;
    let stack = Stack::install("outages", "").await;
    let (namespace, pair) = (&stack.host_namespace, gated_pair(&stack).await);
    adopt(&stack).await;

    // The new rule is not in vcluster's values.
    let quota = set_quota(&stack, stack.host.items(&stack.host_pods()).await.len()).await;
    stack.release(CHART, namespace, &format!("reservedConditions={{{RESERVED}}}")).await;
    lift_quota(&stack, &quota).await;
    stack.scale_daemon(1).await;
    assert!(stack.helm_test_passes(namespace).await);

    from_outside(&stack).await;
    flood_the_probe(&stack, &pair).await;

    flows_after("scaled to 0", &pair, stack.scale_daemon(0)).await;
    pair.v.set("tenant", RESERVED, "True").await;
    assert!(stack.helm_test_passes(namespace).await);
    signal(processes::serving_plugin(&stack).await, Signal::KILL);
    exchange(&pair).await;
    assert_eq!(pair.h.status_of(RESERVED).await, None);
    flows_after("a daemon comes back", &pair, stack.scale_daemon(1)).await;

    let quota = set_quota(&stack, 1).await;
    let drain = async {
        for pod in stack.daemon_pods().await {
            evict(&PodRef::of(&stack.host, &pod)).await;
        }
    };
    flows_after("evicted, and locked out by the quota", &pair, drain).await;
    pair.v.set("tenant", GATE, "True").await;
    pair.v.shows("Ready", "True").await;
    eventually("the daemon's pod to go", async || stack.daemon_pods().await.is_empty()).await;
    lift_quota(&stack, &quota).await;
    stack.scale_daemon(1).await;
    stack.led_by(DAEMON).await;

    flows_after("stopped", &pair, signal_daemons(&stack, Signal::STOP)).await;
    flows_after("woken", &pair, signal_daemons(&stack, Signal::CONT)).await;
    flows_after("killed", &pair, signal_daemons(&stack, Signal::KILL)).await;
    a_daemon_writes(&stack).await;
    flows_after("cut off", &pair, cut_daemons_off(&stack)).await;
    succeed("nft", &["delete table ip cut"]).await;
    stack.led_by(DAEMON).await;

    stack.set_replicas(VCLUSTER, 0).await;
    reports(&stack, "scaled-to-zero", "daemon/").await;
    stack.set_replicas(VCLUSTER, 1).await;
    exchange(&pair).await;
    reports(&stack, "syncing", "daemon/").await;
    assert_eq!(pair.h.status_of(RESERVED).await, None);

    flows_after("uninstalled", &pair, succeed("helm", &["uninstall", "s", "-n", namespace])).await;
    exchange(&pair).await;
    assert_eq!(pair.h.status_of(RESERVED).await, None, "an uninstall lifts no rule");

    set_quota(&stack, 1).await;
    let values =
        format!("vcluster.namespace={namespace},statusResource.enabled=true,hostConditions={{{SHARED}}}");
    let former = stack.holder().await;
    stack.release(CHART, "platform", &values).await;
    // The PodStatusSync has outlasted the former release, and so may its claim on the Lease.
    eventually("the new daemon to lead", async || ![former.as_str(), ""].contains(&&*stack.holder().await))
        .await;
    reports(&stack, "syncing", "daemon/").await;
    exchange(&pair).await;
    assert!(stack.helm_test_passes("platform").await);
    let report = run(command(&under_test(), &["check", "-n", namespace])).await.stdout;
    assert!(
        report.contains("the daemon has the rights") && report.contains("the daemon is Ready"),
        "{report}"
    );
    succeed("helm", &["uninstall", "s", "-n", "platform"]).await;
    stack.uninstall().await;
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn two_vcluster_replicas_with_no_chart_sync_through_the_loss_of_either() {
    let lines = plugin_values(&["--host-condition", SHARED]).await
        + "controlPlane: {statefulSet: {highAvailability: {replicas: 2}}}\n";
    let stack = Stack::install("replicas", &lines).await;
    let pair = gated_pair(&stack).await;
    exchange(&pair).await;
    for pod in stack.control_plane_pods().await {
        stack.host.try_delete(&PodRef::of(&stack.host, &pod).path(), 15).await.unwrap();
        succeed("kubectl", &["rollout", "status", "-n", "replicas", "deployment/demo", "--timeout=3m"]).await;
        eventually("the old pod to go", async || stack.control_plane_pods().await.len() == 2).await;
        exchange(&pair).await;
    }
    stack.uninstall().await;
}
