//! What goes up only at the right moment: see docs/reference/plugin.md.

use serde_json::json;

use super::{
    Pair, Storable, beside_stock,
    tests::{pair, wanted},
};
use crate::{
    sync::{Side, pod::FIELD_MANAGER as US},
    testing::fixture::Fixture,
};

#[test]
fn nothing_goes_up_while_the_host_pod_is_bound_and_the_virtual_pod_is_not() {
    for case @ (beside_vcluster, nodes, phase, host_gone, goes_up) in [
        (true, ["", "n1"], "Running", false, false),
        (true, ["", "n1"], "Failed", false, false),
        (true, ["n1", "n1"], "Running", false, true),
        (true, ["", ""], "Pending", false, true),
        (false, ["", "n1"], "Running", false, true),
        // vcluster must not run a finished pod again, and must be free to run an unfinished one.
        (true, ["", "n1"], "Failed", true, true),
        (true, ["n1", "n1"], "Running", true, false),
    ] {
        let [v, h] = nodes.map(|node| Fixture::new().spec("nodeName", json!(node)));
        let h = h.field("message", json!("news")).phase(phase, "kubelet");
        let pair = Pair { beside_vcluster, host_gone, ..pair(&v, &h) };
        assert_eq!(wanted(&pair, Side::Virtual).fields.contains_key("message"), goes_up, "{case:?}");
    }
}

#[test]
fn a_host_pod_that_was_cut_short_keeps_its_exit_code_and_only_the_hosts_deletion_is_a_disruption() {
    let running = Fixture::new().spec("nodeName", json!("n1")).phase("Running", US);
    let at = |pod: Fixture, second: u32| {
        pod.deleted(0).metadata("deletionTimestamp", json!(format!("2030-01-01T00:00:0{second}Z")))
    };
    // H's phase and exit code, the seconds in which V and H were deleted, and which deletion was seen first.
    for case @ (phase, code, seconds, seen_first, is_disrupted) in [
        ("Failed", 143, [1, 1], Side::Host, true),
        ("Succeeded", 0, [1, 1], Side::Host, true),
        ("Failed", 143, [1, 1], Side::Virtual, false),
        ("Failed", 143, [5, 1], Side::Virtual, true),
        ("Failed", 143, [1, 5], Side::Host, false),
    ] {
        let containers =
            json!([{"name": "app", "ready": false, "state": {"terminated": {"exitCode": code}}}]);
        let ended = at(
            Fixture::host("h").phase(phase, "kubelet").field("containerStatuses", containers.clone()),
            seconds[1],
        );
        let deleted = at(running.clone(), seconds[0]);
        let first = if seen_first == Side::Host {
            pair(&running, &ended)
        } else {
            pair(&deleted, &Fixture::host("h"))
        };
        assert!(seen_first == Side::Virtual || Pair { host_gone: true, ..first.clone() }.awaits_deletion());
        let mut last = Pair { host_gone: true, ..pair(&deleted, &ended) };
        for seen in [first, last.clone()] {
            last.history.pair_changed(&seen.virtual_pod, &seen.host_pod, seen.host_gone);
        }
        let status = wanted(&last, Side::Virtual);
        assert_eq!(
            (status.field("phase"), status.field("containerStatuses")),
            (Some("Failed"), Some(containers)),
            "{case:?}"
        );
        assert_eq!(status.condition("DisruptionTarget").is_some(), is_disrupted, "{case:?}");
    }
}

#[test]
fn the_end_of_a_deleted_host_pod_goes_up_if_it_came_first_or_the_virtual_pod_followed() {
    let running = Fixture::new().phase("Running", US);
    let (done, deleted) =
        (Fixture::host("h").phase("Succeeded", "kubelet"), |pod: &Fixture, grace| pod.clone().deleted(grace));
    // The versions that were seen of either pod.
    for (index, (virtual_pods, host_pods, expected)) in [
        (vec![running.clone()], vec![done.clone(), deleted(&done, 0)], "Succeeded"),
        (vec![running.clone()], vec![deleted(&done, 30), deleted(&done, 0)], "Running"),
        (vec![running.clone()], vec![deleted(&done, 0)], "Running"),
        (
            vec![running.clone()],
            vec![done.clone().metadata("uid", json!("earlier")), deleted(&done, 0)],
            "Running",
        ),
        (vec![deleted(&running, 0)], vec![deleted(&done, 30)], "Running"),
        (vec![deleted(&running, 30), deleted(&running, 0)], vec![deleted(&done, 0)], "Succeeded"),
    ]
    .into_iter()
    .enumerate()
    {
        let mut pair = pair(virtual_pods.last().unwrap(), host_pods.last().unwrap());
        virtual_pods.iter().for_each(|v| pair.history.virtual_pod_changed(&v.pod(), || None, None, || None));
        host_pods.iter().for_each(|h| pair.history.host_pod_changed(&h.pod(), || None));
        assert_eq!(wanted(&pair, Side::Virtual).field("phase"), Some(expected), "case {index}");
    }
}

#[test]
fn a_final_status_is_not_replaced_by_that_of_another_host_pod() {
    let (first, second) = (json!("2030-01-01T00:00:00Z"), json!("2030-01-01T00:00:09Z"));
    // V's phase, who set it, V's start time, and the phase that V should get from a host pod that has failed.
    for case @ (phase, by, started, expected) in [
        ("Succeeded", US, &second, "Succeeded"),
        ("Succeeded", US, &first, "Failed"),
        ("Succeeded", "tenant", &second, "Failed"),
        ("Running", US, &second, "Failed"),
    ] {
        let v = Fixture::new().field("startTime", started.clone()).phase(phase, by);
        let h = Fixture::new().field("startTime", first.clone()).phase("Failed", "kubelet");
        assert_eq!(wanted(&pair(&v, &h), Side::Virtual).field("phase"), Some(expected), "{case:?}");
    }
}

#[test]
fn ready_does_not_turn_true_while_a_gate_is_unmet() {
    // The gate, its value and creator on V and on H, who set V's Ready to False, and what V's Ready becomes.
    for case @ (gate, on_v, on_h, by, expected) in [
        ("gate", Some(("False", "tenant")), Some(("True", US)), "tenant", "False"),
        ("gate", Some(("False", "tenant")), Some(("False", US)), US, "False"),
        ("gate", Some(("True", "tenant")), Some(("True", US)), "tenant", "True"),
        ("gate", None, Some(("True", US)), US, "False"),
        ("gate", None, None, "tenant", "False"),
        ("gate", None, None, US, "True"),
        ("gate", Some(("False", US)), Some(("True", "lb")), US, "True"),
        ("gate", Some(("True", US)), Some(("False", "lb")), US, "False"),
        ("reserved/gate", Some(("False", "tenant")), Some(("True", "lb")), US, "True"),
        ("reserved/gate", None, Some(("True", "lb")), "tenant", "True"),
    ] {
        let pod = |value: Option<(&str, &str)>| {
            value
                .into_iter()
                .fold(Fixture::new().gate(gate), |pod, (status, by)| pod.condition(gate, status, by))
        };
        let pair = pair(
            &pod(on_v).condition("Ready", "False", by),
            &pod(on_h).condition("Ready", "True", "kubelet"),
        );
        assert_eq!(wanted(&pair, Side::Virtual).condition("Ready").unwrap().status, expected, "{case:?}");
    }
}

#[test]
fn without_the_rules_only_a_gate_that_the_tenant_set_holds_ready_back() {
    for case @ (on_v, is_ready) in [(None, true), (Some(US), true), (Some("tenant"), false)] {
        let v = Fixture::new().gate("gate").condition("Ready", "False", US);
        let v = on_v.into_iter().fold(v, |v, by| v.condition("gate", "False", by));
        let h =
            Fixture::new().gate("gate").condition("gate", "True", "lb").condition("Ready", "True", "kubelet");
        let update = pair(&v, &h).plan(Side::Virtual, None, &Storable::default());
        assert_eq!(update.is_some_and(|update| update.wanted.is_ready()), is_ready, "{case:?}");
    }
}

#[test]
fn without_the_rules_the_message_of_ready_stays_as_a_daemon_wrote_it() {
    let message = r#"corresponding condition of pod readiness gate "shared" does not exist."#;
    let ready =
        json!({"type": "Ready", "status": "False", "reason": "ReadinessGatesNotReady", "message": message});
    let (v, h) =
        (Fixture::new().raw_condition(ready.clone()), Fixture::new().gate("shared").raw_condition(ready));
    assert!(pair(&v, &h).plan(Side::Virtual, None, &Storable::default()).is_none());
    let first = pair(&Fixture::new(), &h).plan(Side::Virtual, None, &Storable::default()).unwrap();
    assert!(!first.wanted.condition("Ready").unwrap().message.contains("shared"));
}

#[test]
fn beside_a_stock_replica_the_virtual_pod_gets_what_that_would_give_it() {
    let v = Fixture::new().condition("own", "new", "tenant").field("qosClass", json!("BestEffort"));
    let container = |name| json!({"name": name, "volumeMounts": [{"name": "injected"}]});
    let h = Fixture::new()
        .condition("secret", "h", "lb")
        .condition("own", "old", US)
        .field("qosClass", json!("Burstable"));
    let mut pair = pair(&v, &h.field("containerStatuses", json!([container("app"), container("mesh")])));
    let plan = |pair: &Pair| {
        beside_stock::plan(pair, Side::Virtual, Some(&Default::default()), &Storable::default())
    };
    let status = plan(&pair).unwrap().wanted;
    let conditions: Vec<_> = status.conditions.iter().map(|c| format!("{}={}", c.type_, c.status)).collect();
    assert_eq!(conditions, ["secret=h", "own=new"]);
    assert_eq!(status.field("containerStatuses"), Some(json!([container("app")])));
    assert_eq!(status.field("qosClass"), Some("BestEffort"));
    pair.virtual_pod.status = status;
    assert!(plan(&pair).is_none());
}
