//! The alerts, for a whole host and as the chart narrows them, evaluated by promtool.

use crate::{chart::render, scene::*, support::process::scratch};

const DAEMON: &str =
    r#"namespace="team",job="s-pod-status-syncer",vcluster="demo",vcluster_namespace="team""#;
const DEPLOYMENT: &str = r#"namespace="team",deployment="s-pod-status-syncer""#;
const LEASE: &str = r#"namespace="team",lease="pod-status-syncer-demo""#;

/// Each with its name and labels, and its values for each minute in promtool's notation.
type Series = Vec<(String, &'static str)>;

fn of_daemon(metric: &str, labels: &str, values: &'static str) -> Series {
    vec![(format!("pod_status_syncer_{metric}{{{DAEMON},{labels}}}"), values)]
}

fn states(of_replicas: &[&str]) -> Series {
    let series =
        |(instance, state)| of_daemon("state", &format!(r#"instance="{instance}",state="{state}""#), "1x40");
    of_replicas.iter().enumerate().flat_map(series).collect()
}

fn pods(state: &str, values: &'static str) -> Series {
    of_daemon("pods", &format!(r#"state="{state}""#), values)
}

/// What kube-state-metrics shows of a release with these values.
async fn release(values: &str, available: &'static str) -> Series {
    let objects = render(values).await;
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    let settings = &deployment["metadata"]["annotations"]["pod-status-syncer.dev/fallback"];
    let annotation = format!("annotation_pod_status_syncer_dev_fallback={settings}");
    vec![
        (format!("kube_deployment_status_replicas_available{{{DEPLOYMENT}}}"), available),
        (format!("kube_deployment_annotations{{{DEPLOYMENT},{annotation}}}"), "1x40"),
    ]
}

/// The same of vcluster's pod, which has the plugin for as long as `plugin` has values.
fn vclusters_pod(name: &str, plugin: &'static str) -> Series {
    let pod = format!(r#"namespace="team",pod="{name}""#);
    vec![
        (format!(r#"kube_pod_container_info{{{pod},container="syncer"}}"#), "1x40"),
        (format!(r#"kube_pod_init_container_info{{{pod},container="pod-status-syncer"}}"#), plugin),
    ]
}

/// Each case has its series, and the alerts that fire after 39 minutes.
async fn expect(rules: &Value, cases: &[(Vec<Series>, &[&str])]) {
    let tests = cases.iter().enumerate().map(|(case, (series, alerts))| {
        let series = series.iter().flatten().map(|(name, values)| json!({"series": name, "values": values}));
        let labels = alerts.iter().map(|alert| format!(r#"{{alertname="PodStatusSyncer{alert}"}}"#));
        let expected: Value = labels.map(|labels| json!({"labels": labels, "value": 1})).collect();
        let firing = r#"count by (alertname) (ALERTS{alertstate="firing"})"#;
        json!({"name": format!("case {case}"), "interval": "1m", "input_series": series.collect::<Value>(),
            "promql_expr_test": [{"expr": firing, "eval_time": "39m", "exp_samples": expected}]})
    });
    let (directory, tests) = (scratch(), json!({"rule_files": ["rules"], "tests": tests.collect::<Value>()}));
    std::fs::write(directory.path().join("rules"), rules["spec"].to_string()).unwrap();
    std::fs::write(directory.path().join("tests"), tests.to_string()).unwrap();
    let mut promtool = command("promtool", &["test", "rules", "tests"]);
    promtool.current_dir(&directory);
    let Output { code, stdout, stderr } = run(promtool).await;
    assert_eq!(code, 0, "{stdout}{stderr}");
}

async fn charts_rules(values: &str) -> Value {
    let objects = render(&format!("prometheusRule.enabled=true,{values}")).await;
    objects.into_iter().find(|object| object["kind"] == "PrometheusRule").unwrap()
}

#[tokio::test]
#[ignore = "needs helm and promtool; .ci/run runs it"]
async fn tools_each_alert_fires_for_its_fault_and_for_no_other() {
    let (lease, renewed) =
        (format!("kube_lease_owner{{{LEASE}}}"), format!("kube_lease_renew_time{{{LEASE}}}"));
    let (plugins_lease, daemons_lease) =
        (vec![(lease.clone(), "1x40")], vec![(lease, "1x40"), (renewed, "1x40")]);
    let unhealthy = || of_daemon("ready_reason", r#"reason="HandoverMissing""#, "1x40");
    let lag = |le: &str, values| {
        of_daemon("sync_lag_seconds_bucket", &format!(r#"direction="up",le="{le}""#), values)
    };
    let refused = |values| of_daemon("conditions_refused_total", r#"instance="0""#, values);
    let paused = || states(&["scaled-to-zero"]);
    let cases: &[(Vec<Series>, &[&str])] = &[
        (vec![], &[]),
        (vec![states(&["syncing", "frozen"]), release("", "1x40").await], &[]),
        (vec![states(&["not-adopted"]), unhealthy()], &[]),
        (vec![states(&["scaled-to-zero", "frozen"])], &[]),
        (vec![states(&["frozen", "standby"])], &["NotWriting"]),
        (vec![states(&["fallback"]), release("", "0x40").await], &["DaemonDown"]),
        (vec![release("", "0x40").await], &["DaemonAbsent"]),
        (vec![release("fallback.enabled=false", "0x40").await], &["Absent", "DaemonAbsent"]),
        (vec![release("fallback.enabled=false", "0x40").await, paused()], &[]),
        (vec![states(&["rolling-out"])], &["RolloutStuck"]),
        (vec![states(&["syncing"]), unhealthy()], &["Unhealthy"]),
        (vec![lag("4", "0x40"), lag("8", "0+9x40"), lag("+Inf", "0+9x40")], &["Slow"]),
        (vec![lag("4", "0+9x40"), lag("8", "0+9x40"), lag("+Inf", "0+9x40")], &[]),
        (vec![states(&["lost", "lost"]), unhealthy()], &["Lost"]),
        // With no daemon.
        (vec![vclusters_pod("demo-0", "1x40"), plugins_lease.clone()], &[]),
        (vec![vclusters_pod("demo-0", "_"), plugins_lease.clone()], &["Lost"]),
        (vec![vclusters_pod("demo-7c9d8b6f5-x2kqp", "1x9 stale"), daemons_lease.clone()], &["Lost"]),
        (vec![vclusters_pod("demo-0", "1x9 stale"), daemons_lease.clone(), states(&["not-adopted"])], &[]),
        (vec![vclusters_pod("demo-0", "_"), daemons_lease], &[]),
        (vec![vclusters_pod("demo-0", "1x9 stale")], &[]),
        (vec![plugins_lease.clone()], &[]),
        (vec![vclusters_pod("demo-0-x-shop-x-demo", "_"), plugins_lease], &[]),
        (vec![pods("held_by_host_gate", "2x40")], &["PodsHeldByHost"]),
        (vec![pods("held_by_host_gate", "0x34 2x6"), pods("not_ready", "9x40")], &[]),
        (vec![pods("held_by_tenant_gate", "2x40")], &["PodsHeldByTenant"]),
        (vec![refused("0x30 1x10")], &["ConditionsRefused"]),
        (vec![refused("0 1x40")], &[]),
        (vec![pods("missing_on_host", "2x40")], &["PodsUnpaired"]),
        (vec![pods("missing_on_host", "2x40"), pods("held_by_host_gate", "2x40"), paused()], &[]),
    ];
    let for_the_host: Value = serde_saphyr::from_str(include_str!("../../../charts/alerts.yaml")).unwrap();
    expect(&for_the_host, cases).await;
    expect(&charts_rules("").await, cases).await;

    // The rules of another release see none of this.
    let quiet: Vec<_> = cases.iter().map(|(series, _)| (series.clone(), &[][..])).collect();
    expect(&charts_rules("vcluster.name=other,fullnameOverride=other").await, &quiet).await;

    let without_annotation = vec![release("", "0x40").await.swap_remove(0)];
    for values in ["fallback.enabled=false", "soleWriter=true"] {
        expect(
            &charts_rules(values).await,
            &[(vec![without_annotation.clone()], &["Absent", "DaemonAbsent"])],
        )
        .await;
    }
}
