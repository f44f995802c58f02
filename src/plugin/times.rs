//! Times that vcluster can encode but not decode. No I/O.
//!
//! An API server stores a time whose year, in UTC, is outside 0 to 9999, and vcluster gets the time as protobuf. In a
//! hook's reply that time would fail every reconcile of the pod, its deletion too.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

const EARLIEST: &str = "0000-01-01T00:00:00Z";
const LATEST: &str = "9999-12-31T23:59:59Z";
const AFTER_THE_YEAR: &str = "-01-01T00:00:00Z";

/// A tenant chooses times only in `status` and `managedFields`. Elsewhere, text that looks like a time must stay.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WithTimes<'a> {
    metadata: Option<Box<WithTimes<'a>>>,
    #[serde(borrow)]
    managed_fields: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
}

/// The object with each time that is out of range moved into range. `None` if there is no such time.
pub fn repaired(object: &str) -> Option<String> {
    let ends = memchr::memmem::find_iter(object.as_bytes(), b"Z\"");
    let mut texts = ends.filter_map(|end| object[..=end].rsplit('"').next());
    texts.find(|text| nearest_in_range(text).is_some())?;

    let WithTimes { metadata, status, .. } = serde_json::from_str(object).ok()?;
    let mut repaired = object.to_owned();
    for member in [status, metadata?.managed_fields].into_iter().flatten() {
        let pieces = member.get().split_inclusive("Z\"");
        let in_range: String =
            pieces.map(|piece| with_last_time_in_range(piece).map_or(piece.into(), Cow::from)).collect();
        repaired = repaired.replace(member.get(), &in_range);
    }
    (repaired != object).then_some(repaired)
}

/// For JSON that ends in `"key":"value"`. A quote inside a string is escaped, so no string passes for such a member.
fn with_last_time_in_range(json: &str) -> Option<String> {
    let (up_to_key, value) = json.strip_suffix('"')?.rsplit_once(r#"":""#)?;
    let is_time = ["time", "Time", "At"].iter().any(|ending| up_to_key.ends_with(ending));
    let time = nearest_in_range(value).filter(|_| is_time)?;
    Some(format!(r#"{up_to_key}":"{time}""#))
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
    use serde_json::{Value, json};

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
        for text in ["€€€€€€Z", r#""startTime":"10000-01-01T00:59:59Z"#, "10000-01-01T00:59:59Z"]
        {
            assert_eq!(repaired(&pod("2026-01-02T03:04:05Z", text).to_string()), None, "{text}");
        }
    }
}
