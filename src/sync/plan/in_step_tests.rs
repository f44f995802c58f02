//! What goes up only at the right moment: see docs/reference/in-step.md.

use serde_json::json;

use super::{
    Pair, Storable, final_status,
    tests::{pair, wanted},
};
use crate::{
    sync::pod::{FIELD_MANAGER as US, Side},
    testing::fixture::Fixture,
};

#[test]
fn the_start_time_waits_for_vclusters_binding_or_for_the_end() {
    for case @ (beside_vcluster, node, phase, is_shown) in [
        (true, "", "Running", false),
        (true, "n1", "Running", true),
        (true, "", "Failed", true),
        (false, "", "Running", true),
    ] {
        let h = Fixture::new().field("startTime", json!("2030-01-01T00:00:00Z")).phase(phase, "kubelet");
        let pair = Pair { beside_vcluster, ..pair(&Fixture::new().spec("nodeName", json!(node)), &h) };
        assert_eq!(wanted(&pair, Side::Virtual).fields.contains_key("startTime"), is_shown, "{case:?}");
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
fn the_plugins_final_status_touches_no_custom_condition_and_no_claim() {
    let claims = json!([{"resourceClaimName": "mine"}]);
    let v = Fixture::new().condition("leaked", "v", US).condition("own", "v", "tenant");
    let v = v.field("nodeAllocatableResourceClaimStatuses", claims.clone());
    let h = Fixture::new().phase("Failed", "kubelet").condition("DisruptionTarget", "True", "kubelet");
    let h = final_status::essentials(h.condition("own", "h", US).condition("secret", "h", "lb").pod());
    let status = final_status::plan(&v.pod(), h.clone()).unwrap().wanted;
    let conditions: Vec<_> = status.conditions.iter().map(|c| format!("{}={}", c.type_, c.status)).collect();
    assert_eq!(conditions, ["DisruptionTarget=True", "leaked=v", "own=v"]);
    assert_eq!(status.field("nodeAllocatableResourceClaimStatuses"), Some(claims));
    assert_eq!(status.field("phase"), Some("Failed"));
    assert!(final_status::plan(&v.phase("Succeeded", US).pod(), h).is_none());
}
