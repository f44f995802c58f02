//! The alert rules of the chart and of a whole host, evaluated by promtool.

use crate::{chart::render, scene::*, support::process::scratch};

const DAEMON: &str =
    r#"namespace="team",job="s-pod-status-syncer",vcluster="demo",vcluster_namespace="team""#;
const DEPLOYMENT: &str = r#"namespace="team",deployment="s-pod-status-syncer""#;

/// Its name with the labels, and its values in promtool's notation.
type Series = (String, &'static str);

fn states(of_replicas: &[&str]) -> Vec<Series> {
    let series = |(instance, state)| {
        (format!(r#"pod_status_syncer_state{{{DAEMON},instance="{instance}",state="{state}"}}"#), "1x20")
    };
    of_replicas.iter().enumerate().map(series).collect()
}

/// What kube-state-metrics shows of a release with these values, and of a vcluster that has the plugin or not.
async fn release(values: &str, available: &'static str, has_plugin: bool) -> Vec<Series> {
    let objects = render(values).await;
    let deployment = objects.iter().find(|object| object["kind"] == "Deployment").unwrap();
    let settings = &deployment["metadata"]["annotations"]["pod-status-syncer.dev/fallback"];
    let annotation = format!("annotation_pod_status_syncer_dev_fallback={settings}");
    let container = if has_plugin { "pod-status-syncer" } else { "kubernetes" };
    vec![
        (format!("kube_deployment_status_replicas_available{{{DEPLOYMENT}}}"), available),
        (format!("kube_deployment_annotations{{{DEPLOYMENT},{annotation}}}"), "1x20"),
        (format!(r#"kube_pod_init_container_info{{namespace="team",container="{container}"}}"#), "1x20"),
        (r#"kube_lease_owner{namespace="team"}"#.to_owned(), "1x20"),
    ]
}

/// Each case has its series, and whether one such alert fires among the chart's rules, and among the host's.
async fn expect(values: &str, severity: &str, cases: &[(Vec<Series>, [bool; 2])]) {
    let objects = render(&format!("prometheusRule.enabled=true,{values}")).await;
    let chart = objects.iter().find(|object| object["kind"] == "PrometheusRule").unwrap();
    let host: Value = serde_saphyr::from_str(include_str!("../../charts/alerts.yaml")).unwrap();
    for (index, rules) in [chart, &host].into_iter().enumerate() {
        let tests = cases.iter().enumerate().map(|(case, (series, fires))| {
            let series: Vec<_> =
                series.iter().map(|(name, values)| json!({"series": name, "values": values})).collect();
            let firing =
                format!(r#"count(ALERTS{{severity="{severity}",alertstate="firing"}}) or vector(0)"#);
            let expected = json!([{"labels": "{}", "value": u8::from(fires[index])}]);
            json!({"name": format!("case {case}"), "interval": "1m", "input_series": series,
                "promql_expr_test": [{"expr": firing, "eval_time": "19m", "exp_samples": expected}]})
        });
        let (directory, tests) =
            (scratch(), json!({"rule_files": ["rules"], "tests": tests.collect::<Vec<_>>()}));
        std::fs::write(directory.path().join("rules"), rules["spec"].to_string()).unwrap();
        std::fs::write(directory.path().join("tests"), tests.to_string()).unwrap();
        let mut promtool = command("promtool", &["test", "rules", "tests"]);
        promtool.current_dir(&directory);
        let Output { code, stdout, stderr } = run(promtool).await;
        assert_eq!(code, 0, "{values}, rules {index}: {stdout}{stderr}");
    }
}

#[tokio::test]
#[ignore = "needs helm and promtool; .ci/run runs it"]
async fn tools_only_a_frozen_vcluster_is_critical() {
    let cases = [
        (states(&["syncing", "frozen"]), [false, false]),
        (states(&["not-adopted"]), [false, false]),
        (states(&["scaled-to-zero", "frozen"]), [false, false]),
        (states(&["fallback"]), [false, false]),
        (states(&["frozen"]), [true, true]),
        (states(&["frozen", "standby"]), [true, true]),
        (release("", "0x20", true).await, [false, false]),
        (vec![], [false, false]),
    ];
    expect("", "critical", &cases).await;
}

#[tokio::test]
#[ignore = "needs helm and promtool; .ci/run runs it"]
async fn tools_with_no_fallback_a_missing_daemon_is_critical() {
    let off = "fallback.enabled=false";
    let cases = [
        (release(off, "0x20", true).await, [true, true]),
        // The host's rules cannot tell which vcluster a Deployment serves.
        (release(off, "0x20", false).await, [false, true]),
        ([release(off, "0x20", false).await, states(&["scaled-to-zero"])].concat(), [false, false]),
        // A daemon runs, and is just not scraped.
        (release(off, "1x20", true).await, [true, false]),
        (vec![], [true, false]),
    ];
    expect(off, "critical", &cases).await;
    let sole = "soleWriter=true";
    expect(sole, "critical", &[(release(sole, "0x20", false).await, [true, false])]).await;
}

#[tokio::test]
#[ignore = "needs helm and promtool; .ci/run runs it"]
async fn tools_a_fallback_that_writes_in_a_daemons_place_is_a_warning() {
    let (up, down) = (release("", "1x20", true).await, release("", "0x20", true).await);
    let cases = [
        ([up.clone(), states(&["syncing"])].concat(), [false, false]),
        ([down.clone(), states(&["fallback"])].concat(), [true, true]),
        (down, [true, true]),
        // A daemon runs, and is just not scraped.
        (up, [true, false]),
    ];
    expect("", "warning", &cases).await;
}
