//! The alert rules of the chart and of a whole host, evaluated by promtool.

use crate::{chart::render, scene::*, support::process::scratch};

const DAEMON: &str =
    r#"namespace="team",job="s-pod-status-syncer",vcluster="demo",vcluster_namespace="team""#;
const FALLBACK: &str = r#"namespace="team",job="fallback",vcluster="demo",vcluster_namespace="team""#;
/// The times at which the Lease was last renewed, minute by minute.
const RENEWED: &str = "0+60x20";
const STALE: &str = "0x20";

/// Its name with the labels, and its values in promtool's notation.
type Series = (String, &'static str);

fn state(target: &str, instance: u8, state: &str) -> Series {
    (format!(r#"pod_status_syncer_state{{{target},instance="{instance}",state="{state}"}}"#), "1x20")
}

/// What kube-state-metrics shows of a vcluster that has the plugin, with these renewals of the Lease.
fn adopted(owner: &str, renewals: &'static str) -> Vec<Series> {
    let pod = r#"namespace="team",pod="demo-0""#;
    vec![
        (format!(r#"kube_pod_init_container_info{{{pod},container="pod-status-syncer"}}"#), "1x20"),
        (format!(r#"kube_pod_status_ready{{{pod},condition="true"}}"#), "1x20"),
        (format!(r#"kube_pod_owner{{{pod},owner_kind="{owner}"}}"#), "1x20"),
        (r#"kube_lease_renew_time{namespace="team",lease="pod-status-syncer-demo"}"#.to_owned(), renewals),
    ]
}

fn lease(name: &str, holder: &str) -> Series {
    (format!(r#"kube_lease_owner{{namespace="team",lease="{name}",lease_holder="{holder}"}}"#), "1x20")
}

/// Each case has its series, and whether one such alert fires among the chart's rules, and among the host's.
async fn expect(alerts: &str, cases: &[(Vec<Series>, [bool; 2])]) {
    let objects = render("prometheusRule.enabled=true").await;
    let chart = objects.iter().find(|object| object["kind"] == "PrometheusRule").unwrap();
    let host: Value = serde_saphyr::from_str(include_str!("../../charts/alerts.yaml")).unwrap();
    for (index, rules) in [chart, &host].into_iter().enumerate() {
        let tests = cases.iter().enumerate().map(|(case, (series, fires))| {
            let series: Vec<_> =
                series.iter().map(|(name, values)| json!({"series": name, "values": values})).collect();
            let firing = format!(r#"count(ALERTS{{{alerts},alertstate="firing"}}) or vector(0)"#);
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
        assert_eq!(code, 0, "rules {index}: {stdout}{stderr}");
    }
}

#[tokio::test]
#[ignore = "needs helm and promtool; .ci/run runs it"]
async fn tools_only_a_frozen_vcluster_is_critical() {
    let both = |first, second| vec![state(DAEMON, 1, first), state(DAEMON, 2, second)];
    let release = vec![lease("another", "")];
    let cases = [
        (both("syncing", "frozen"), [false, false]),
        (both("not-adopted", "not-adopted"), [false, false]),
        (both("scaled-to-zero", "frozen"), [false, false]),
        (both("fallback", "fallback"), [false, false]),
        (both("frozen", "standby"), [true, true]),
        ([both("frozen", "standby"), adopted("StatefulSet", RENEWED)].concat(), [true, true]),
        (vec![state(FALLBACK, 3, "fallback")], [false, false]),
        (vec![state(FALLBACK, 3, "frozen")], [true, true]),
        (adopted("StatefulSet", RENEWED), [false, false]),
        ([adopted("StatefulSet", STALE), release.clone()].concat(), [true, true]),
        (adopted("Service", STALE), [true, false]),
        (release, [false, false]),
    ];
    expect(r#"severity="critical""#, &cases).await;
}

#[tokio::test]
#[ignore = "needs helm and promtool; .ci/run runs it"]
async fn tools_a_fallback_that_leads_in_a_daemons_place_is_a_warning() {
    let daemon = |shown| {
        let info = format!(r#"pod_status_syncer_vcluster_info{{{DAEMON},instance="1",role="daemon"}}"#);
        vec![state(DAEMON, 1, shown), (info, "1x20")]
    };
    let led_by =
        |holder| [adopted("StatefulSet", RENEWED), vec![lease("pod-status-syncer-demo", holder)]].concat();
    let deployment = |namespace: &str| {
        vec![(
            format!(
                r#"kube_deployment_spec_replicas{{namespace="{namespace}",deployment="s-pod-status-syncer"}}"#
            ),
            "2x20",
        )]
    };
    let release = deployment("team");
    let cases = [
        ([daemon("syncing"), led_by("s-1_07"), release.clone()].concat(), [false, false]),
        ([daemon("fallback"), led_by("demo-0_fallback_07"), release.clone()].concat(), [true, true]),
        ([led_by("demo-0_fallback_07"), release.clone()].concat(), [true, true]),
        // A release in another namespace.
        ([led_by("demo-0_fallback_07"), deployment("platform")].concat(), [true, true]),
        // A daemon leads, and is just not scraped.
        ([led_by("s-1_07"), release].concat(), [true, false]),
        // An install with no chart, which would not have the chart's rules.
        (led_by("demo-0_fallback_07"), [true, false]),
    ];
    expect(r#"severity="warning""#, &cases).await;
}
