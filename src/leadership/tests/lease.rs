use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use crate::{
    leadership::{Lease, RecordedRules},
    sync::Rules,
};

const NOW: &str = "2026-01-01T00:10:00Z";

fn with_record(record: &str) -> Lease {
    let annotations = json!({"pod-status-syncer.dev/record": record, "note": "kept"});
    serde_json::from_value(json!({"metadata": {"annotations": annotations, "resourceVersion": "7"}})).unwrap()
}

#[test]
fn a_daemons_rules_hold_for_as_long_as_they_are_recorded() {
    let reserving =
        |name: &str| Rules { reserved_conditions: vec![name.parse().unwrap()], ..Rules::default() };
    for (record, expected) in [
        (
            r#"{"transition":3,"writing":true,"rules":{"known":{"reservedConditions":["daemon"]}}}"#,
            Some("daemon"),
        ),
        (r#"{"transition":3,"writing":true,"rules":"noDaemon"}"#, Some("")),
        (r#"{"transition":3,"writing":true,"rules":"unknown"}"#, None),
        (r#"{"rules":{"known":{"ruleOfALaterRelease":[]}}}"#, None),
        (
            r#"{"writing":"perhaps","delivered":-1,"rules":{"known":{"reservedConditions":["daemon"]}}}"#,
            Some("daemon"),
        ),
        (r#"{"rules":{"known":{"reservedCond"#, None),
        (r#"{"rules":7}"#, None),
        ("", Some("")),
    ] {
        let lease = with_record(record);
        let expected =
            expected.map(|type_| if type_.is_empty() { Rules::default() } else { reserving(type_) });
        assert_eq!(lease.record.rules.read(), expected, "{record}");
        let again: Lease = serde_json::from_value(json!(lease)).unwrap();
        assert_eq!((&again.record.rules, &again.metadata), (&lease.record.rules, &lease.metadata));
    }
}

#[test]
fn the_plugins_record_stands_beside_the_daemons_and_its_absence_is_kept() {
    let stored = r#"{"writing":null,"rules":{"known":{"reservedConditions":["config"]}},"version":"0.4.0"}"#;
    let lease = json!({"metadata": {"annotations": {"pod-status-syncer.dev/plugin": stored}}});
    let lease: Lease = serde_json::from_value(lease).unwrap();
    let again: Lease = serde_json::from_value(json!(lease)).unwrap();
    assert_eq!(
        (again.plugins_rules().read().map(|rules| json!(rules.reserved_conditions)), again.record.rules),
        (Some(json!(["config"])), RecordedRules::Absent)
    );
    assert_eq!(serde_json::from_value::<Lease>(json!(with_record(""))).unwrap().plugin, None);
}

#[test]
fn only_a_holder_that_has_renewed_lately_and_can_write_is_the_writer() {
    for (renewed, duration, record, writes) in [
        (json!("2026-01-01T00:09:50.000000Z"), 15, "", true),
        (json!("2026-01-01T00:09:50.000000Z"), 1, r#"{"writing":true}"#, true),
        (json!("2026-01-01T00:09:50.000000Z"), 15, r#"{"writing":false}"#, false),
        (json!("2026-01-01T00:09:00.000000Z"), 86_400, "", false),
        (json!("2026-01-02T00:10:00.000000Z"), 15, "", false),
        (json!("9999-12-31T23:59:59.000000Z"), 15, "", false),
        (json!("10000-01-01T00:00:00.000000Z"), 15, "", false),
        (Value::Null, 15, "", false),
    ] {
        let metadata = json!({"annotations": {"pod-status-syncer.dev/record": record}, "managedFields": [{"time": renewed}]});
        let spec = json!({"holderIdentity": "s-1_0", "leaseDurationSeconds": duration, "acquireTime": renewed, "renewTime": renewed});
        let lease: Lease = serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap();
        let writer = lease.writer(NOW.parse::<Timestamp>().unwrap()).map(ToString::to_string);
        assert_eq!(writer.as_deref(), writes.then_some("daemon/s-1"), "{renewed} {duration} {record}");
    }
}
