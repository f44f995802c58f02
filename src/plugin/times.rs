//! Times that vcluster can encode but not decode. No I/O.
//!
//! An API server stores a time whose year, in UTC, is outside 0 to 9999, and vcluster gets the time as protobuf. In a
//! hook's reply that time would fail every reconcile of the pod, its deletion too.

use std::{borrow::Cow, collections::BTreeMap};

use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

const EARLIEST: &str = "0000-01-01T00:00:00Z";
const LATEST: &str = "9999-12-31T23:59:59Z";
const AFTER_THE_YEAR: &str = "-01-01T00:00:00Z";

type Members = BTreeMap<String, Box<RawValue>>;

/// The object with each time that is out of range moved into range. Borrowed if there is no such time.
pub fn repair(object: &str) -> Cow<'_, str> {
    repaired(object).map_or(Cow::Borrowed(object), Cow::Owned)
}

fn repaired(pod: &str) -> Option<String> {
    let ends = memchr::memmem::find_iter(pod.as_bytes(), b"Z\"");
    let mut texts = ends.filter_map(|end| pod[..=end].rsplit('"').next());
    texts.find(|text| nearest_in_range(text).is_some())?;

    // A tenant chooses times only in `status` and `managedFields`. Elsewhere, text that looks like a time must stay.
    let mut members: Members = serde_json::from_str(pod).ok()?;
    let mut repaired = false;
    if let Some(status) = members.get_mut("status") {
        repaired |= repair_member("status", status)?;
    }
    let mut metadata: Members = serde_json::from_str(members.get("metadata")?.get()).ok()?;
    if let Some(records) = metadata.get_mut("managedFields") {
        let mut entries: Vec<Members> = serde_json::from_str(records.get()).ok()?;
        for time in entries.iter_mut().filter_map(|entry| entry.get_mut("time")) {
            repaired |= repair_member("time", time)?;
        }
        *records = to_raw_value(&entries).ok()?;
    }
    members.insert("metadata".to_owned(), to_raw_value(&metadata).ok()?);
    if repaired { serde_json::to_string(&members).ok() } else { None }
}

fn repair_member(name: &str, json: &mut Box<RawValue>) -> Option<bool> {
    let mut value = json.get().parse().ok()?;
    let repaired = repair_value(name, &mut value);
    *json = to_raw_value(&value).ok()?;
    Some(repaired)
}

/// Returns whether anything changed.
fn repair_value(name: &str, value: &mut Value) -> bool {
    let mut repaired = false;
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| repaired |= repair_value(name, item)),
        Value::Object(map) => map.iter_mut().for_each(|(name, value)| repaired |= repair_value(name, value)),
        Value::String(text) => {
            let is_time = name == "time" || name.ends_with("Time") || name.ends_with("At");
            if is_time && let Some(time) = nearest_in_range(text) {
                *text = time.to_owned();
                repaired = true;
            }
        }
        _ => {}
    }
    repaired
}

/// The nearest time that Go can decode, if `text` is a time as Go writes it and is out of range.
fn nearest_in_range(text: &str) -> Option<&'static str> {
    let (year, _) = text.split_at_checked(text.len().checked_sub(AFTER_THE_YEAR.len())?)?;
    match year.parse::<i64>().ok()? {
        ..0 => Some(EARLIEST),
        0..10_000 => None,
        _ => Some(LATEST),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn times_out_of_range_are_moved_in_and_a_tenants_text_stays() {
        let pod = |time: &str, text: &str| {
            json!({"metadata": {"annotations": {"startTime": text}, "managedFields": [{"time": time}, {}]},
                "status": {"startTime": time, "message": text, "conditions": [{"lastProbeTime": time}],
                    "containerStatuses": [{"state": {"running": {"startedAt": time}}}]}})
        };
        for (time, expected) in [
            ("10000-01-01T00:59:59Z", LATEST),
            ("292277026596-12-04T15:30:07Z", LATEST),
            ("-0001-12-31T23:00:00Z", EARLIEST),
        ] {
            let json = repaired(&pod(time, time).to_string()).unwrap();
            assert_eq!(json.parse::<Value>().unwrap(), pod(expected, time));
            assert_eq!(repaired(&json), None);
        }
        assert_eq!(repaired(&pod("2026-01-02T03:04:05Z", "€€€€€€Z").to_string()), None);
    }
}
