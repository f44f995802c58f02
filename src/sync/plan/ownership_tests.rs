//! Who owns a condition, and how the host pod's records come to say so.

use serde_json::{Value, json};

use super::{
    tests::{pair, rules, wanted},
    *,
};
use crate::{
    sync::{
        Verb,
        pod::{Author, FIELD_MANAGER as US},
    },
    testing::fixture::Fixture,
};

const MERGED: &str = "ancient-changes";

/// `history` is the creator and then the editor of the status, if any. `applied` stands for our apply, and `-` for no record.
fn with(pod: Fixture, type_: &str, value: &str, history: &str) -> Fixture {
    let mut managers = history.split_whitespace().map(|manager| if manager == "us" { US } else { manager });
    let Some(creator) = managers.next() else { return pod };
    let pod = pod.raw_condition(json!({"type": type_, "status": value}));
    match (creator, managers.next()) {
        ("-", _) => pod,
        ("applied", None) => pod.applied(type_, &["status"]),
        ("applied", Some(editor)) => pod.applied(type_, &[]).edited_by(type_, editor),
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
        ("tenant/a", "", "us lb", Owner::Withdrawn, "", "", false),
        ("a", "tenant", MERGED, Owner::Untraced, "v", "h", true),
        ("gate", "tenant", "-", Owner::Untraced, "v", "h", true),
        ("gate", "tenant", "applied ancient-changes", Owner::Untraced, "v", "h", true),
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
        assert_eq!(pair.owners(Some(&rules()))[type_], owner, "{case:?}");
        assert_eq!([ends(Side::Virtual), ends(Side::Host)], [v_ends, h_ends], "{case:?}");
        assert_eq!(pair.refusals(Some(&rules())).len(), usize::from(is_refused), "{case:?}");
    }
}

#[test]
fn a_copy_that_was_seen_beside_the_hosts_own_does_not_go_down_once_the_host_has_removed_that() {
    for case @ (history, on_host, expected) in [
        ("vcluster", "True", Owner::HostGate),
        (MERGED, "True", Owner::HostGate),
        ("-", "True", Owner::HostGate),
        (MERGED, "False", Owner::Tenant),
        ("tenant", "True", Owner::Tenant),
    ] {
        let v = |value| with(Fixture::new().gate("gate"), "gate", value, history);
        let mut removed = pair(&v("True"), &Fixture::new());
        assert_eq!(removed.owners(Some(&rules()))["gate"], Owner::Tenant, "{case:?}");
        removed.history.pair_changed(&pair(&v("True"), &with(Fixture::new(), "gate", on_host, "lb")));
        assert_eq!(removed.owners(Some(&rules()))["gate"], expected, "{case:?}");
        removed.virtual_pod = v("Changed").pod();
        assert_eq!(removed.owners(Some(&rules()))["gate"], Owner::Tenant, "{case:?}");
    }
}

#[test]
fn what_an_outer_syncer_copied_is_not_taken_for_a_tenants() {
    let synced = || Fixture::new().phase("Running", "vcluster");
    let outer = pair(&with(synced(), "a", "True", "vcluster"), &Fixture::new());
    assert_eq!(outer.owners(Some(&rules()))["a"], Owner::Leaked);
    for (history, expected) in
        [("vcluster", Owner::HostShared), ("us", Owner::HostShared), ("applied", Owner::Revoked)]
    {
        let inner = pair(&Fixture::new(), &with(synced(), "shared/a", "True", history));
        assert_eq!(inner.owners(Some(&rules()))["shared/a"], expected, "{history}");
    }
    for case @ (on_v, on_h, expected) in [
        ("", "vcluster", Owner::HostGate),
        ("us", "us", Owner::HostGate),
        ("", "applied", Owner::Withdrawn),
        ("tenant", "us", Owner::Tenant),
    ] {
        let inner = pair(
            &with(Fixture::new().gate("gate"), "gate", "True", on_v),
            &with(synced(), "gate", "True", on_h),
        );
        assert_eq!(inner.owners(Some(&rules()))["gate"], expected, "{case:?}");
        let update = inner.plan(Side::Host, Some(&rules()), &Storable::default());
        assert_eq!(update.is_some_and(|update| update.is_pin()), expected == Owner::Tenant, "{case:?}");
    }
}

#[test]
fn an_author_is_recalled_only_for_a_value_that_is_unchanged_or_ours() {
    let sent = pair(&with(Fixture::new(), "a", "sent", "tenant"), &Fixture::new());
    let sent = Sent::of(&sent.plan(Side::Host, Some(&rules()), &Storable::default()).unwrap());
    for case @ (side, before, value, expected) in [
        (Side::Host, "us", "old", Author::Syncer),
        (Side::Host, "lb", "old", Author::Other),
        (Side::Host, "us", "new", Author::Unknown),
        (Side::Host, "us", "sent", Author::Syncer),
        (Side::Host, "", "sent", Author::Syncer),
        (Side::Host, "lb", "sent", Author::Unknown),
        (Side::Host, MERGED, "sent", Author::Unknown),
        (Side::Virtual, "us", "old", Author::Syncer),
        (Side::Virtual, "us", "new", Author::Unknown),
        (Side::Virtual, "tenant", "sent", Author::Syncer),
    ] {
        for records in [MERGED, "-"] {
            let mut pod = with(Fixture::new(), "a", value, records).pod();
            recall_authors(&mut pod, side, Some(&sent), || {
                Some(with(Fixture::new(), "a", "old", before).pod())
            });
            assert_eq!(pod.authors.of("a", side), expected, "{case:?}");
        }
    }
}

#[test]
fn a_condition_is_created_by_an_apply_and_patched_until_its_record_is_at_risk() {
    let crowd = |pod: Fixture| (0..8).fold(pod, |pod, number| pod.spec_written_by(&format!("tool{number}")));
    for case @ (type_, on_v, on_h, is_crowded, expected) in [
        ("a", "new", "", false, Some(Verb::Apply)),
        ("a", "new", "applied", false, Some(Verb::JsonPatch)),
        ("a", "new", "applied", true, Some(Verb::Apply)),
        ("a", "old", "us", false, None),
        ("a", "old", "us", true, Some(Verb::Apply)),
        ("a", "old", "vcluster", true, Some(Verb::Apply)),
        ("a", "old", "applied us", true, Some(Verb::Apply)),
        ("a", "old", "applied", true, None),
        ("a", "old", MERGED, true, None),
        ("a", "", "applied", true, Some(Verb::JsonPatch)),
        ("tenant/a", "new", "lb", true, Some(Verb::JsonPatch)),
        ("tenant/a", "old", "lb us", true, None),
    ] {
        let v = with(Fixture::new(), type_, on_v, if on_v.is_empty() { "" } else { "tenant" });
        let h = with(Fixture::new(), type_, "old", on_h);
        let pair = pair(&v, &if is_crowded { crowd(h) } else { h });
        let update = pair.plan(Side::Host, Some(&rules()), &Storable::default());
        assert_eq!(update.as_ref().map(|update| update.patch(&pair.host_pod).verb), expected, "{case:?}");
        assert!(update.is_none_or(|update| update.is_pin() == (on_v == "old")), "{case:?}");
    }
}

#[test]
fn an_apply_states_no_more_of_the_hosts_condition_than_our_record_holds() {
    let taken = json!({"type": "taken", "status": "False", "reason": "Mine", "message": "the host's"});
    let h = Fixture::new().raw_condition(taken).applied("taken", &["reason"]).edited_by("taken", "lb");
    let pair = pair(&with(Fixture::new(), "a", "\u{85}", "tenant"), &with(h, "own", "True", "lb"));
    let body =
        pair.plan(Side::Host, Some(&rules()), &Storable::default()).unwrap().patch(&pair.host_pod).body;
    let expected = json!([{"type": "taken", "reason": "Mine"}, {"type": "a", "status": "\u{85}",
        "lastProbeTime": null, "lastTransitionTime": null}]);
    assert_eq!(serde_json::from_str::<Value>(&body).unwrap()["status"]["conditions"], expected);
    assert!(body.is_ascii(), "{body}");
}
