//! Who owns a condition, and how the receipt comes to say so.

use serde_json::json;

use super::{
    tests::{pair, rules, wanted},
    *,
};
use crate::{
    sync::pod::{COPIED_FROM_HOST, FIELD_MANAGER as US, RECEIPT, Receipt},
    testing::fixture::Fixture,
};

const MERGED: &str = "ancient-changes";

/// `history` has the creator and then the editor of the status, if any. `applied` stands for an apply of format 3, and
/// `-` for no record. `receipt` adds one that matches, `old-receipt` one that differs, and `mark` marks a copy.
fn with(pod: Fixture, type_: &str, value: &str, history: &str) -> Fixture {
    let (marks, managers): (Vec<_>, Vec<_>) =
        history.split_whitespace().partition(|word| ["receipt", "old-receipt", "mark"].contains(word));
    let mut managers = managers.into_iter().map(|manager| if manager == "us" { US } else { manager });
    let Some(creator) = managers.next() else { return pod };
    let condition = json!({"type": type_, "status": value, "lastProbeTime": marks.contains(&"mark").then_some(COPIED_FROM_HOST)});
    let pod = match marks.first() {
        Some(&"receipt") => pod.receipt_for(condition.clone()),
        Some(&"old-receipt") => pod.receipt_for(json!({"type": type_, "status": "old"})),
        _ => pod,
    };
    let pod = pod.raw_condition(condition);
    match (creator, managers.next()) {
        ("-", _) => pod,
        ("applied", None) => pod.applied(US, &[type_]),
        ("applied", Some(editor)) => pod.applied(US, &[type_]).edited_by(type_, editor),
        (_, editor) => pod.created_by(type_, creator).edited_by(type_, editor.unwrap_or(creator)),
    }
}

#[test]
fn each_row_decides_what_both_pods_end_with() {
    // The type, its history on V and on H, the owner, whose value V and H end with, and whether V's is refused.
    let cases = [
        ("Ready", "tenant", "kubelet", Owner::BuiltIn, "h", "h", false),
        ("PodResizePending", "us", "", Owner::BuiltIn, "", "", false),
        ("DisruptionTarget", "tenant", "kubelet", Owner::Disruption, "h", "h", false),
        ("DisruptionTarget", "tenant", "", Owner::Disruption, "v", "", false),
        ("DisruptionTarget", "us", "", Owner::Disruption, "", "", false),
        ("reserved/a", "tenant", "us", Owner::Revoked, "v", "", false),
        ("reserved/a", "", "applied", Owner::Revoked, "", "", false),
        ("reserved/a", "tenant", "lb vcluster", Owner::Revoked, "v", "", false),
        ("shared/a", "tenant", "us", Owner::Revoked, "v", "", false),
        ("host-gate", "tenant", "vcluster", Owner::Revoked, "v", "", false),
        ("shared/a", "", "lb", Owner::HostShared, "h", "h", false),
        ("shared/a", "tenant", "", Owner::HostShared, "", "", true),
        ("reserved/gate", "us", "lb", Owner::Leaked, "", "h", false),
        ("reserved/a", "vcluster", "lb", Owner::Leaked, "", "h", false),
        ("reserved/gate", "vcluster", "", Owner::Leaked, "", "", false),
        ("a", "vcluster", "lb", Owner::Leaked, "", "h", false),
        ("a", "us", "", Owner::Leaked, "", "", false),
        ("reserved/gate", "", "lb", Owner::Reserved, "", "h", false),
        ("reserved/a", "tenant", "lb", Owner::Reserved, "v", "h", true),
        ("reserved/a", "tenant", "applied lb", Owner::Reserved, "v", "h", true),
        ("reserved/a", "tenant", MERGED, Owner::Reserved, "v", "h", true),
        ("host-gate", "tenant", "", Owner::Reserved, "v", "", true),
        ("tenant/host-gate", "tenant", "lb", Owner::Reserved, "v", "h", true),
        ("a", "tenant", "", Owner::Tenant, "v", "v", false),
        ("a", "-", "", Owner::Tenant, "v", "v", false),
        ("a", MERGED, "applied", Owner::Tenant, "v", "v", false),
        ("a", "vcluster", "vcluster", Owner::Tenant, "v", "v", false),
        ("a", "tenant", "applied us", Owner::Tenant, "v", "v", false),
        ("a", "vcluster", "", Owner::Tenant, "v", "v", false),
        ("gate", "vcluster", "", Owner::Tenant, "v", "v", false),
        ("gate", "applied", "", Owner::Tenant, "v", "v", false),
        ("tenant/a", "tenant", "lb", Owner::Tenant, "v", "v", false),
        ("tenant/a", "tenant", MERGED, Owner::Tenant, "v", "v", false),
        ("a", "", "us", Owner::Withdrawn, "", "", false),
        ("a", "", "vcluster", Owner::Withdrawn, "", "", false),
        ("gate", "", "applied", Owner::Withdrawn, "", "", false),
        ("gate", "tenant", "receipt us tool", Owner::Tenant, "v", "v", false),
        ("gate", "tenant", "receipt tool", Owner::Tenant, "v", "v", false),
        ("gate", "-", "receipt -", Owner::Tenant, "v", "v", false),
        ("gate", "tenant", "old-receipt us", Owner::Tenant, "v", "v", false),
        ("gate", "receipt us", "", Owner::Tenant, "v", "v", false),
        ("gate", "mark us tenant", "", Owner::Tenant, "v", "v", false),
        ("a", "", "receipt ancient-changes", Owner::Withdrawn, "", "", false),
        ("tenant/a", "", "receipt lb us", Owner::Withdrawn, "", "", false),
        ("reserved/a", "tenant", "receipt -", Owner::Revoked, "v", "", false),
        ("gate", "tenant", "old-receipt us lb", Owner::HostGate, "h", "h", true),
        ("gate", "tenant", "old-receipt -", Owner::HostGate, "h", "h", true),
        ("reserved/a", "tenant", "mark vcluster", Owner::Revoked, "v", "", false),
        ("gate", "tenant", "-", Owner::HostGate, "h", "h", true),
        ("gate", "receipt tenant", "lb", Owner::HostGate, "h", "h", true),
        ("gate", "mark -", "", Owner::HostGate, "", "", false),
        ("gate", "mark ancient-changes", "", Owner::HostGate, "", "", false),
        ("a", "tenant", MERGED, Owner::Refused, "v", "h", true),
        ("gate", "", "lb", Owner::HostGate, "h", "h", false),
        ("gate", "us", "lb", Owner::HostGate, "h", "h", false),
        ("gate", "us", MERGED, Owner::HostGate, "h", "h", false),
        ("gate", MERGED, "lb", Owner::HostGate, "h", "h", false),
        ("gate", "tenant", "lb", Owner::HostGate, "h", "h", true),
        ("gate", "tenant", "applied lb", Owner::HostGate, "h", "h", true),
        ("gate", "tenant us", "", Owner::HostGate, "", "", false),
        ("a", "tenant", "lb", Owner::Refused, "v", "h", true),
        ("a", "vcluster tenant", "lb us", Owner::Refused, "v", "h", true),
        ("a", "-", "us lb", Owner::Refused, "v", "h", true),
        ("a", "", "lb", Owner::HostOnly, "", "h", false),
        ("a", "", "us lb", Owner::HostOnly, "", "h", false),
        ("tenant/a", "", "lb us", Owner::HostOnly, "", "h", false),
    ];
    for case @ (type_, on_v, on_h, owner, v_ends, h_ends, is_refused) in cases {
        let v = Fixture::new().gate("gate").gate("reserved/gate");
        let h = v.clone().gate("host-gate").gate("tenant/host-gate");
        let pair = pair(&with(v, type_, "v", on_v), &with(h, type_, "h", on_h));
        let ends = |side| wanted(&pair, side).condition(type_).map(|c| c.status.clone()).unwrap_or_default();
        assert_eq!(ownership::of(&pair, Some(&rules()))[type_], owner, "{case:?}");
        assert_eq!([ends(Side::Virtual), ends(Side::Host)], [v_ends, h_ends], "{case:?}");
        assert_eq!(refusals::of(&pair, Some(&rules())).len(), usize::from(is_refused), "{case:?}");
    }
}

#[test]
fn what_an_outer_syncer_copied_is_not_taken_for_a_tenants() {
    let synced = || Fixture::new().phase("Running", "vcluster");
    let outer = pair(&with(synced(), "a", "True", "vcluster"), &Fixture::new());
    assert_eq!(ownership::of(&outer, Some(&rules()))["a"], Owner::Leaked);
    for (history, expected) in [
        ("vcluster", Owner::HostShared),
        ("us", Owner::HostShared),
        ("applied", Owner::Revoked),
        ("receipt us", Owner::Revoked),
    ] {
        let inner = pair(&Fixture::new(), &with(synced(), "shared/a", "True", history));
        assert_eq!(ownership::of(&inner, Some(&rules()))["shared/a"], expected, "{history}");
    }
    for case @ (on_v, on_h, expected) in [
        ("", "vcluster", Owner::HostGate),
        ("us", "us", Owner::HostGate),
        ("", "applied", Owner::Withdrawn),
        ("", "receipt us", Owner::Withdrawn),
        ("tenant", "us", Owner::Tenant),
        ("tenant", "old-receipt mark us", Owner::HostGate),
    ] {
        let inner = pair(
            &with(Fixture::new().gate("gate"), "gate", "True", on_v),
            &with(synced(), "gate", "True", on_h),
        );
        assert_eq!(ownership::of(&inner, Some(&rules()))["gate"], expected, "{case:?}");
    }
}

#[test]
fn an_apply_takes_a_pushed_condition_over_unless_it_states_the_receipt_too() {
    for (types, expected) in [(&["gate"][..], Owner::HostGate), (&["gate", RECEIPT], Owner::Tenant)] {
        let h = with(Fixture::new(), "gate", "True", "receipt us").applied("lb", types);
        let pair = pair(&with(Fixture::new().gate("gate"), "gate", "True", "tenant"), &h);
        assert_eq!(ownership::of(&pair, Some(&rules()))["gate"], expected, "{types:?}");
    }
}

#[test]
fn a_receipt_that_a_tenant_may_have_sent_down_or_that_is_another_pods_counts_for_nothing() {
    let h = || with(Fixture::new(), "a", "False", "receipt lb");
    for (index, (h, expected)) in [
        (h(), Owner::Tenant),
        (h().applied(US, &[RECEIPT]), Owner::Refused),
        (h().condition_owned_by("vcluster", RECEIPT, json!({"f:message": {}})), Owner::Refused),
        (h().metadata("uid", json!("another")), Owner::Refused),
    ]
    .into_iter()
    .enumerate()
    {
        let pair = pair(&with(Fixture::new(), "a", "True", "tenant"), &h);
        assert_eq!(ownership::of(&pair, Some(&rules()))["a"], expected, "case {index}");
    }
}

#[test]
fn the_receipt_comes_with_a_change_unless_it_names_too_much_or_records_are_about_to_merge() {
    // V's value, H's history, what the write is said to change, and whether H ends with a receipt.
    for case @ (on_v, on_h, described, has_receipt) in [
        ("new", "", Some("conditions[a]"), true),
        ("new", "vcluster", Some("conditions[a]"), true),
        ("old", "vcluster", None, false),
        ("old", "applied us", None, false),
        ("old", "receipt tool", None, true),
        ("", "receipt us", Some("conditions[a]"), false),
    ] {
        let v = with(Fixture::new(), "a", on_v, if on_v.is_empty() { "" } else { "tenant" });
        let pair = pair(&v, &with(Fixture::new(), "a", "old", on_h));
        let update = pair.plan(Side::Host, Some(&rules()), &Storable::default());
        assert_eq!(update.map(|update| update.describe()).as_deref(), described, "{case:?}");
        assert_eq!(wanted(&pair, Side::Host).condition(RECEIPT).is_some(), has_receipt, "{case:?}");
    }
    let crowded =
        (0..8).fold(with(Fixture::new(), "a", "old", "us"), |h, n| h.spec_written_by(&format!("tool{n}")));
    let at_risk = pair(&with(Fixture::new(), "a", "old", "tenant"), &crowded);
    assert!(wanted(&at_risk, Side::Host).condition(RECEIPT).is_some());
    let taken = pair(
        &with(Fixture::new(), "a", "old", "tenant"),
        &with(Fixture::new(), "a", "new", "old-receipt us lb"),
    );
    assert_eq!(wanted(&taken, Side::Host).conditions.len(), 1);
    assert!(taken.plan(Side::Host, None, &Storable::default()).is_none(), "the rules are not known");
}

#[test]
fn a_refusal_does_not_tell_a_tenant_whether_it_has_guessed_the_hosts_reason() {
    let with_reason = |reason, manager| {
        let gate = json!({"type": "gate", "status": "False", "reason": reason});
        Fixture::new().gate("gate").raw_condition(gate).edited_by("gate", manager)
    };
    let refusals = |guess| {
        refusals::of(&pair(&with_reason(guess, "tenant"), &with_reason("Secret", "lb")), Some(&rules()))
    };
    assert_eq!(refusals("Secret"), refusals("Other"));
}

#[test]
fn the_receipt_has_a_fixed_form() {
    let condition = json!({"type": "a.io/gate", "status": "True", "reason": "Warm", "message": "é",
        "lastProbeTime": null, "lastTransitionTime": "2030-01-01T00:00:00Z", "observedGeneration": 2});
    let pushed = Fixture::new().raw_condition(condition).pod().status.conditions;
    assert_eq!(
        json!(Receipt::of("u1", &pushed).condition().unwrap().wire()),
        json!({"type": "pod-status-syncer.dev/pushed", "status": "True", "message": r#"{"a.io/gate":"3Df4wd4xLftJPJOh"}"#,
            "lastProbeTime": null, "lastTransitionTime": null})
    );
}

#[test]
fn ready_waits_for_the_kubelet_only_where_the_tenants_gates_are_all_that_it_lacks() {
    // The histories of V's `Ready` and gate, that of H's gate, which is False, and the reason of H's `Ready`.
    for case @ (ready, on_v, on_h, reason, expected) in [
        ("tenant", "tenant", "", "ReadinessGatesNotReady", true),
        ("us tenant", "tenant", "receipt us", "ReadinessGatesNotReady", true),
        ("tenant", "tenant", "", "ContainersNotReady", false),
        ("us", "tenant", "", "ReadinessGatesNotReady", false),
        ("tenant", "", "", "ReadinessGatesNotReady", false),
        ("tenant", "tenant", "lb", "ReadinessGatesNotReady", false),
        ("tenant", "mark us", "", "ReadinessGatesNotReady", false),
    ] {
        let started = Fixture::new().gate("gate").field("startTime", json!("2030-01-01T00:00:00Z"));
        let v = with(with(started.clone(), "Ready", "True", ready), "gate", "True", on_v);
        let h = with(started, "gate", "False", on_h)
            .raw_condition(json!({"type": "Ready", "status": "False", "reason": reason}));
        assert_eq!(pair(&v, &h).awaits_kubelet(), expected, "{case:?}");
        assert!(!pair(&v, &h.gate("injected")).awaits_kubelet(), "{case:?}");
    }
}
