//! `check` never errs on the unsafe side.

use super::{expect, stock};
use crate::{scene::*, sync::ownership::with_gates};

const GUARD: &str = "zz.platform.io/approved";

#[tokio::test]
async fn a_sole_writer_beside_stock_vcluster_needs_attention_however_it_is_spelled() {
    let scene = stock().await;
    let has = async |part: &str| {
        problems(&check_as(&scene, "admin", &[]).await).iter().any(|problem| problem.contains(part))
    };
    const FOUND: &str = "plugin attention the daemon is the sole writer";
    for value in ["1", "true", "TRUE", "t", "yes", "Y", "on", "0", "off", ""] {
        let mut run = scene.command("run", &[]);
        let daemon = Daemon::spawn(run.env("POD_STATUS_SYNCER_SOLE_WRITER", value));
        let is_sole_writer = daemon.logs_once("starting").await["sole_writer"] == true;
        assert_eq!(is_sole_writer, !["0", "off", ""].contains(&value));
        install_daemon(&scene, &[("SOLE_WRITER", value)]).await;
        assert_eq!(has(FOUND).await, is_sole_writer, "{value:?}");
    }
    let harmless = install_daemon(&scene, &[("SOLE_WRITER", "$(MODE)")]).await;
    assert!(has("plugin unchecked the daemon's flags cannot be read").await);

    // Not from the chart, and beside a release of it.
    install_daemon(&scene, &[]).await;
    let mut own = scene.host.get(&harmless).await["spec"].take();
    own["template"]["spec"]["containers"][0]["args"] =
        json!(["run", "--vcluster-name", VCLUSTER, "--sole-writer"]);
    let deploy = async |spec: &Value| {
        put(
            &scene,
            "apis/apps/v1",
            "deployments",
            "Deployment",
            json!({"metadata": {"name": "z"}, "spec": spec}),
        )
        .await
    };
    deploy(&own).await;
    assert!(has(FOUND).await);
    let container = &mut own["template"]["spec"]["containers"][0];
    (container["image"], container["envFrom"]) =
        ("pod-status-syncer".into(), json!([{"configMapRef": {"name": "m"}}]));
    deploy(&own).await;
    assert!(has("plugin unchecked the daemon's container has envFrom").await);
}

#[tokio::test]
async fn a_partial_count_advises_no_less_protection() {
    let scene = stock().await;
    let flood = scene.custom_pair(&with_gates("a", &["a.io/gate"]), |_| {}).await;
    let many = (0..500).map(|number| condition(&format!("b.io/c{number}"), "True"));
    flood
        .v
        .patch(
            "tenant",
            json!({"conditions": many.chain([condition("a.io/gate", "True")]).collect::<Value>()}),
        )
        .await;
    let guarded = scene.custom_pair(&with_gates("z", &[]), |_| {}).await;
    guarded.h.set("approver", GUARD, "False").await;

    let partial = ("conditions unchecked there are over 500", "left out");
    let stuck = ("conditions attention", "keep the rules until check can count all");
    for (flag, key, kept) in [
        ("--reserved-condition=*.io/*", "reservedConditions", json!(["*.io/*"])),
        ("--host-condition=*.io/*", "hostConditions", json!(["*.io/*"])),
        ("--upward-only", "upwardOnly", json!(true)),
    ] {
        assert_eq!(expect(&scene, &[flag], &[stuck, partial]).await["values"][key], kept);
    }
    assert_eq!(expect(&scene, &[], &[partial]).await["values"]["reservedConditions"], json!([GUARD]));
}

#[tokio::test]
async fn it_names_the_pods_that_hold_a_tenants_value_of_a_reserved_type() {
    let scene = stock().await;
    let [pushed, overwritten, merged, probed, sound] = scene.pairs(5).await.try_into().ok().unwrap();
    for Pair { h, .. } in [&overwritten, &sound] {
        h.set("approver", GUARD, "False").await;
    }
    for Pair { v, h } in [&pushed, &overwritten, &merged, &probed] {
        v.set("tenant", GUARD, "True").await;
        h.set("vcluster", GUARD, "True").await;
    }
    merged.h.merge_records().await;
    probed.h.patch("approver", json!({"conditions": [{"type": GUARD, "lastProbeTime": TIME}]})).await;
    overwritten.v.unset("tenant", GUARD).await;
    sound.v.set("tenant", GUARD, "True").await;

    let flags = ["--reserved-condition", GUARD];
    let report = expect(&scene, &flags, &[("conditions attention the host holds", "recreate")]).await;
    let pods = report["findings"].as_array().unwrap().iter().find_map(|finding| finding.get("pods"));
    assert_eq!(pods, Some(&json!([&pushed, &overwritten, &merged, &probed].map(|pair| pair.v.id()))));
    let table =
        run(from_laptop(&scene, "admin", &[&["check", "-n", &scene.host_namespace], &flags[..]].concat()))
            .await;
    assert!(table.stdout.contains(&format!("pod: {}\n", merged.v.id())), "{}", table.stdout);

    // With no rule too, and though the tenant has taken its own back.
    let report = expect(&scene, &[], &[("conditions attention", "changes hands on 3 pods")]).await;
    assert!(report.to_string().contains(&overwritten.v.id()), "{report}");
}

#[tokio::test]
async fn it_adds_a_tenants_gate_to_an_allow_list_and_reads_that_list_from_the_daemon_and_the_config() {
    let scene = stock().await;
    scene.pair("web").await.v.set("tenant", GATE, "True").await;
    let report = expect(
        &scene,
        &["--reserved-condition=*"],
        &[("conditions attention the rule *", "tenantConditions")],
    )
    .await;
    let rules = json!({"hostConditions": [], "reservedConditions": ["*"], "tenantConditions": [GATE], "upwardOnly": false});
    assert_eq!(report["values"], rules);

    let mut config = rules.clone();
    config["hostQps"] = "many".into();
    install_vcluster(&scene, &scene.virt_proxy.url, Some(&["--fallback"])).await;
    put_values(&scene, json!({"plugins": {"pod-status-syncer": {"config": config}}})).await;
    let report = check_as(&scene, "admin", &[]).await;
    assert!(problems(&report).iter().any(|problem| problem.contains("config is bad: hostQps")), "{report}");
    assert_eq!(report["values"], rules);

    install_daemon(&scene, &[("RESERVED_CONDITION", "*"), ("TENANT_CONDITION", "example.com/*")]).await;
    assert_eq!(
        check_as(&scene, "admin", &[]).await["values"]["tenantConditions"],
        json!(["example.com/*", GATE])
    );
}

#[tokio::test]
async fn an_operator_that_runs_on_both_sides_is_found_whichever_wrote_first() {
    let scene = stock().await;
    let [first, second] = [scene.pair("a").await, scene.pair("b").await];
    let forged = scene.custom_pair(&with_gates("c", &[GUARD]), |_| {}).await;
    first.v.set("operator", GATE, "True").await;
    for pair in [&first, &second] {
        pair.h.set("operator", GATE, "False").await;
    }
    forged.h.set("approver", GUARD, "False").await;
    let found = ("conditions attention the same operator writes the readiness gate", "tenantConditions");
    expect(&scene, &[], &[found]).await;

    scene.hand_over().await;
    let _daemon = scene.daemon(&[]).await;
    for (pair, kind) in [(&second, GATE), (&forged, GUARD)] {
        pair.v.shows(kind, "False").await;
        pair.v.set("operator", kind, "True").await;
        pair.v.shows(kind, "False").await;
    }
    let report = check_as(&scene, "admin", &[]).await;
    assert!(
        problems(&report).iter().any(|problem| problem.contains("in the vcluster, on 2 pods")),
        "{report}"
    );
    let advised = ["tenantConditions", "reservedConditions"].map(|rule| &report["values"][rule]);
    assert_eq!(advised, [&json!([GATE]), &json!([GUARD])]);
    let settled = problems(&check_as(&scene, "admin", &["--tenant-condition", GATE]).await);
    assert!(!settled.iter().any(|problem| problem.starts_with("conditions")), "{settled:?}");
}

#[tokio::test]
async fn a_job_that_waits_for_a_condition_of_the_host_is_found() {
    const KUEUE: &str = "TerminationTarget";
    let scene = stock().await;
    let on = [KUEUE, "DisruptionTarget"].map(|kind| json!({"type": kind, "status": "True"}));
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "app", "image": "app"}]});
    let policy = json!({"rules": [{"action": "Ignore", "onPodConditions": on}]});
    let job = json!({"metadata": {"name": "train"}, "spec": {"podFailurePolicy": policy, "template": {"spec": pod}}});
    let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", scene.namespace);
    scene.virt.create(&jobs, job).await;
    let findings = expect(&scene, &[], &[]).await["findings"].to_string();
    assert!(findings.contains("/train names TerminationTarget, which no pod has now"), "{findings}");

    scene.pair("a").await.h.set("kueue", KUEUE, "True").await;
    let found = [("conditions attention the podFailurePolicy of the Job", "hostConditions")];
    let rules =
        |report: Value| ["hostConditions", "reservedConditions"].map(|rule| report["values"][rule].clone());
    assert_eq!(rules(expect(&scene, &[], &found).await), [json!([KUEUE]), json!([])]);
    assert_eq!(
        rules(expect(&scene, &["--reserved-condition", KUEUE], &found).await),
        [json!([]), json!([KUEUE])]
    );
    expect(&scene, &["--host-condition", KUEUE], &[]).await;
    scene.virt.try_delete(&format!("{jobs}/train"), 0).await.unwrap();
}
