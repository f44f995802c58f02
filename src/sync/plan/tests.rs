use serde_json::{Value, json};

use super::*;
use crate::{
    sync::pod::{FIELD_MANAGER as US, Status},
    testing::fixture::Fixture,
};

pub fn rules() -> Rules {
    Rules {
        host_conditions: vec!["shared/*".parse().unwrap()],
        reserved_conditions: vec!["reserved/*".parse().unwrap()],
        tenant_conditions: vec!["tenant/*".parse().unwrap()],
        ..Rules::default()
    }
}

pub fn pair(v: &Fixture, h: &Fixture) -> Pair {
    Pair {
        virtual_pod: v.pod(),
        host_pod: h.pod(),
        host_gone: false,
        claims: ClaimNames::new(),
        history: History::default(),
        beside_vcluster: false,
    }
}

pub fn wanted(pair: &Pair, side: Side) -> Status {
    let update = pair.plan(side, Some(&rules()), &Storable::default());
    update.map_or_else(|| pair.pod(side).status.clone(), |update| update.wanted)
}

#[test]
fn gates_go_first_and_text_is_cut_on_a_character() {
    let v = (0..70).fold(Fixture::new().gate("gate"), |v, n| v.condition(&format!("c{n}"), "True", "tenant"));
    let v = v.raw_condition(json!({"type": "gate", "status": "True", "message": "€".repeat(2000)}));
    let pair = pair(&v, &Fixture::new().gate("gate").condition("c69", "True", US));
    let host = wanted(&pair, Side::Host);
    assert_eq!(host.conditions.len(), MAX_CONDITIONS + 1, "with the receipt");
    assert_eq!(host.condition("gate").unwrap().message.len(), 4095);
    assert_eq!(host.condition("c69"), None);
    assert_eq!(withheld(&pair, &rules()), Some(down::Withheld { over_limit: 7, text_cut: true }));
}

#[test]
fn the_largest_patch_fits_a_request() {
    for text in ["\u{1}", "\u{7f}", "\"", "x"].map(|character| character.repeat(5000)) {
        let condition = |n| json!({"type": format!("c{n}"), "status": text, "reason": text, "message": text});
        let pair =
            pair(&(0..70).map(condition).fold(Fixture::new(), Fixture::raw_condition), &Fixture::new());
        let update = pair.plan(Side::Host, Some(&rules()), &Storable::default()).unwrap();
        assert!(update.patch(&pair.host_pod).0.len() < 2 << 20);
    }
}

#[test]
fn field_rules() {
    let v = Fixture::new()
        .spec("nodeName", json!("n1"))
        .spec("volumes", json!([{"name": "mine"}]))
        .spec("resourceClaims", json!([{"name": "a"}, {"name": "b"}]));
    let claim = |name, claim| json!({"name": name, "resourceClaimName": claim});
    let cases = [
        ("qosClass", json!("BestEffort"), json!("Burstable"), json!("BestEffort")),
        (
            "containerStatuses",
            Value::Null,
            json!([{"name": "mesh"}, {"name": "app"}]),
            json!([{"name": "app"}]),
        ),
        ("initContainerStatuses", Value::Null, json!([{"name": "app"}]), Value::Null),
        ("observedGeneration", Value::Null, json!(5), json!(1)),
        ("observedGeneration", json!(9), Value::Null, json!(1)),
        ("nominatedNodeName", Value::Null, json!("n2"), Value::Null),
        ("extendedResourceClaimStatus", Value::Null, json!({"resourceClaimName": "a-x-demo"}), Value::Null),
        (
            "volumeHealth",
            Value::Null,
            json!([{"name": "injected"}, {"name": "mine"}]),
            json!([{"name": "mine"}]),
        ),
        (
            "containerStatuses",
            Value::Null,
            json!([{"name": "app", "future": 1, "volumeMounts": [{"name": "injected"}],
                "allocatedResourcesStatus": [{"name": "claim:a/x"}, {"name": "claim:on-host/x"}, {"name": "a.io/b"}]}]),
            json!([{"name": "app", "future": 1, "allocatedResourcesStatus": [{"name": "claim:a/x"}]}]),
        ),
        (
            "nodeAllocatableResourceClaimStatuses",
            Value::Null,
            json!([{"resourceClaimName": "a-x-demo", "containers": ["mesh", "app"], "future": 1},
                {"resourceClaimName": "unread"}]),
            json!([{"resourceClaimName": "mine", "containers": ["app"], "future": 1}]),
        ),
        (
            "volumeHealth",
            Value::Null,
            json!([{"name": "mine", "healthConditions": [{"status": "Degraded", "reason": "R", "message": "array 7"}]}]),
            json!([{"name": "mine", "healthConditions": [{"status": "Degraded", "reason": "R"}]}]),
        ),
        (
            "containerStatuses",
            Value::Null,
            json!([{"name": "app", "allocatedResourcesStatus": [{"name": "claim:a",
                "resources": [{"resourceID": "0", "health": "Unhealthy", "message": "rack 7"}]}]}]),
            json!([{"name": "app", "allocatedResourcesStatus": [{"name": "claim:a",
                "resources": [{"resourceID": "0", "health": "Unhealthy"}]}]}]),
        ),
        (
            "message",
            Value::Null,
            json!("Container mesh was using 1Gi"),
            json!("Container (host's) was using 1Gi"),
        ),
        ("future", Value::Null, json!({"a": 1}), json!({"a": 1})),
        ("message", json!("stale"), Value::Null, Value::Null),
        (
            "resourceClaimStatuses",
            Value::Null,
            json!([claim("a", "a-x-demo"), claim("b", "unread"), claim("c", "a-x-demo")]),
            json!([claim("a", "mine")]),
        ),
    ];
    for (name, on_v, on_h, expected) in cases {
        let mut pair = pair(&v.clone().field(name, on_v), &Fixture::new().field(name, on_h));
        pair.claims.insert("a-x-demo".into(), Some("mine".into()));
        assert_eq!(wanted(&pair, Side::Virtual).field::<Value>(name).unwrap_or_default(), expected, "{name}");
    }
}

#[test]
fn sums_over_all_containers_go_up_only_if_they_count_no_injected_one() {
    for case @ (has_injected, has_own, goes_up) in
        [(false, false, true), (true, false, false), (true, true, true)]
    {
        let v = Fixture::new()
            .spec("resources", if has_own { json!({"limits": {"cpu": "1"}}) } else { json!({}) });
        let injected = if has_injected { json!([{"name": "mesh"}]) } else { json!([]) };
        let h = v.clone().spec("initContainers", injected).field("allocatedResources", json!({"cpu": "1"}));
        let pair = pair(&v, &h.field("resources", json!({"requests": {"cpu": "1"}})));
        let fields = wanted(&pair, Side::Virtual).fields;
        assert_eq!(
            ["allocatedResources", "resources"].map(|name| fields.contains_key(name)),
            [goes_up; 2],
            "{case:?}"
        );
    }
}

#[test]
fn only_a_syncers_final_phase_is_final() {
    for (on_v, by, on_h, expected) in [
        ("Failed", US, "Running", "Failed"),
        ("Succeeded", "vcluster", "Pending", "Succeeded"),
        ("Succeeded", "ancient-changes", "Running", "Succeeded"),
        ("Succeeded", US, "Failed", "Failed"),
        ("Failed", "tenant", "Running", "Running"),
    ] {
        let pair = pair(&Fixture::new().phase(on_v, by), &Fixture::new().phase(on_h, "kubelet"));
        assert_eq!(wanted(&pair, Side::Virtual).field("phase"), Some(expected));
    }
}

#[test]
fn a_field_that_the_server_drops_is_tried_once_and_is_never_drift() {
    let containers = |entry| Fixture::new().field("containerStatuses", json!([entry]));
    let pair = pair(&containers(json!({"name": "app"})), &containers(json!({"name": "app", "user": {}})));
    let mut storable = Storable::default();
    let probe = pair.plan(Side::Virtual, Some(&rules()), &storable).unwrap();
    assert_eq!((probe.differences.len(), probe.describe().as_str()), (0, "containerStatuses[].user"));

    storable.record("containerStatuses[].user", false);
    assert!(pair.plan(Side::Virtual, Some(&rules()), &storable).is_none());

    storable.record("containerStatuses[].user", true);
    assert_eq!(pair.plan(Side::Virtual, Some(&rules()), &storable).unwrap().describe(), "containerStatuses");
}

#[test]
fn an_invalid_field_does_not_hold_back_the_rest() {
    let h = Fixture::new().field("podIP", json!("x")).field("podIPs", json!([{"ip": "x"}]));
    let pair = pair(&Fixture::new(), &h.phase("Running", "kubelet"));
    let storable = Storable::default();
    let update = pair.plan(Side::Virtual, Some(&rules()), &storable).unwrap();
    let without = |path: &str| update.without(&[path.to_owned()], &pair.virtual_pod.status, &storable);
    assert_eq!(without("status.podIPs[0]").unwrap().describe(), "phase");
    assert!(without("status.hostIP").is_none());
    assert!(without("metadata.labels").is_none());
}

#[test]
fn a_refused_sub_field_keeps_its_value_until_the_host_has_another() {
    let with_user = |user, restarts| {
        Fixture::new()
            .field("containerStatuses", json!([{"name": "app", "user": user, "restartCount": restarts}]))
    };
    let mut refused = pair(&with_user("old", 0), &with_user("bad", 1));
    let mut refuse = |path: &str| {
        let sent = wanted(&refused, Side::Virtual);
        refused.history.refuse(&[path.to_owned()], &sent, &refused.virtual_pod)
    };
    for path in
        ["status.podIPs[0].ip", "status.containerStatuses[0].state", "status.containerStatuses[1].user", ""]
    {
        assert!(!refuse(path), "{path}");
    }
    assert!(refuse("status.containerStatuses[0].user.linux.uid"));
    assert!(!refuse("status.containerStatuses[0].user"), "the pod's own value is refused too");
    let containers = |status: Status| status.field::<Value>("containerStatuses");
    assert_eq!(containers(wanted(&refused, Side::Virtual)), containers(with_user("old", 1).pod().status));
    refused.host_pod = with_user("good", 1).pod();
    assert_eq!(containers(wanted(&refused, Side::Virtual)), containers(with_user("good", 1).pod().status));
}

#[test]
fn a_restored_pod_follows_no_host_pod_from_before() {
    let restored = Fixture::new().field("phase", Value::Null);
    let host = |uid| Fixture::host(uid).spec("nodeName", json!("n1"));
    for (v, h, gone, followed) in [
        (restored.clone(), host("old"), true, false),
        (restored.clone(), host("unknown").deleted(30), false, false),
        (restored.clone(), host("old"), false, false),
        (restored.clone().spec("nodeName", json!("n1")), host("old"), false, true),
        (restored.clone(), host("new"), false, true),
        (restored.deleted(0), host("old"), true, true),
        (Fixture::new(), host("old"), true, true),
    ] {
        let mut pair = Pair { host_gone: gone, ..pair(&v, &h) };
        pair.history.virtual_pod_changed(&Fixture::new().pod(), || None, Some("old"), || None);
        assert_eq!(!pair.predates_restore(), followed, "{pair:?}");
    }
}
