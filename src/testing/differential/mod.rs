//! The parsers that we wrote, against serde_json, on seeded input. A failure names its seed.

mod checks;

use fastrand::Rng;
use serde_json::{Map, Value, json};

const SEEDS: u64 = 1500;

/// Pieces that look like structure, or like what a parser searches for.
const PIECES: [&str; 14] = [
    "\"",
    "\\",
    "{",
    "}",
    "[",
    "]",
    ",",
    "\n",
    "é",
    "\u{1f980}",
    "a",
    "\"resourceVersion\":\"9\"",
    "\",\"object\":",
    "\0",
];
const KEYS: [&str; 9] =
    ["resourceVersion", "metadata", "items", "status", "name", "type", "uid", "x", "f:status"];

fn text(rng: &mut Rng) -> String {
    (0..rng.u8(..5)).map(|_| rng.choice(PIECES).unwrap()).collect()
}

fn object(rng: &mut Rng, depth: u8) -> Value {
    let member = |_| {
        (if rng.bool() { text(rng) } else { rng.choice(KEYS).unwrap().to_owned() }, value(rng, depth + 1))
    };
    (0..3).map(member).collect::<Map<_, _>>().into()
}

fn value(rng: &mut Rng, depth: u8) -> Value {
    match rng.u8(..if depth < 3 { 7 } else { 5 }) {
        0 => Value::Null,
        1 => rng.bool().into(),
        2 => rng.i32(..).into(),
        3 | 4 => text(rng).into(),
        5 => (0..rng.u8(..3)).map(|_| value(rng, depth + 1)).collect(),
        _ => object(rng, depth),
    }
}

fn pod(rng: &mut Rng) -> Value {
    let named = |rng: &mut Rng| -> Value {
        (0..rng.u8(..3)).map(|_| json!({"name": text(rng), "x": value(rng, 2)})).collect()
    };
    let condition =
        |_| json!({"type": text(rng), "status": text(rng), "message": text(rng), "future": value(rng, 2)});
    let conditions: Vec<_> = (0..3).map(condition).collect();
    let mut status = object(rng, 0);
    status["conditions"] = conditions.into();
    status["message"] = text(rng).into();
    let mut annotations = json!({text(rng): text(rng), "resourceVersion": "9"});
    let mut keys = vec!["namespace", "name", "uid"];
    keys.retain(|_| rng.u8(..8) > 0);
    for key in keys {
        annotations[format!("vcluster.loft.sh/object-{key}")] = text(rng).into();
    }
    json!({"status": status, "x": value(rng, 0),
        "spec": {"containers": named(rng), "volumes": named(rng), "nodeName": text(rng), "x": value(rng, 1)},
        "metadata": {"name": text(rng), "namespace": text(rng), "uid": text(rng) + "u", "annotations": annotations,
            "resourceVersion": rng.u32(..).to_string(), "managedFields": value(rng, 0), "x": value(rng, 1)}})
}

/// Writes `value` in any way that JSON allows: members in any order and, if `loose`, with spaces and needless escapes.
fn spell(value: &Value, rng: &mut Rng, loose: bool) -> String {
    let space = |rng: &mut Rng| if loose { rng.choice(["", " ", "\t", "\r"]).unwrap() } else { "" };
    let spelled = match value {
        Value::String(text) if loose && rng.bool() => {
            format!("\"{}\"", text.encode_utf16().map(|unit| format!("\\u{unit:04x}")).collect::<String>())
        }
        Value::Array(items) => {
            format!("[{}]", items.iter().map(|item| spell(item, rng, loose)).collect::<Vec<_>>().join(","))
        }
        Value::Object(map) => {
            let mut members: Vec<_> = map
                .iter()
                .map(|(key, value)| {
                    format!("{}:{}", spell(&json!(key), rng, loose), spell(value, rng, loose))
                })
                .collect();
            rng.shuffle(&mut members);
            format!("{{{}}}", members.join(","))
        }
        other => other.to_string(),
    };
    format!("{}{spelled}{}", space(rng), space(rng))
}

/// `check` returns whether it compared anything. It must do so for the input, and must not panic on a damaged copy.
fn for_seeds(make: impl Fn(&mut Rng) -> String, check: fn(&[u8]) -> bool) {
    for seed in 0..SEEDS {
        let rng = &mut Rng::with_seed(seed);
        let mut input = make(rng).into_bytes();
        let shown = String::from_utf8_lossy(&input).into_owned();
        assert_eq!(std::panic::catch_unwind(|| check(&input)).ok(), Some(true), "seed {seed}: {shown}");
        let at = rng.usize(..input.len());
        input.splice(at..(at + rng.usize(..3)).min(input.len()), rng.choice(PIECES).unwrap().bytes());
        assert!(std::panic::catch_unwind(|| check(&input)).is_ok(), "seed {seed}, damaged at {at}: {shown}");
    }
}

fn spelled(value: Value, rng: &mut Rng) -> String {
    let loose = rng.bool();
    spell(&value, rng, loose)
}

#[test]
fn lists_split_into_the_same_items() {
    let list = |rng: &mut Rng| {
        let items: Vec<_> = (0..rng.u8(..4)).map(|_| object(rng, 0)).collect();
        spelled(json!({"kind": text(rng), "metadata": object(rng, 0), "items": items}), rng)
    };
    for_seeds(list, checks::list);
}

#[test]
fn watches_split_into_the_same_events() {
    let event = |rng: &mut Rng| {
        if rng.bool() {
            format!("{{\"type\":\"ADDED\",\"object\":{}}}\n", spelled(object(rng, 0), rng))
        } else {
            spelled(json!({"type": "DELETED", "object": object(rng, 0)}), rng) + "\n"
        }
    };
    for_seeds(|rng| (0..3).map(|_| event(rng)).collect(), checks::watch);
}

#[test]
fn pods_decode_to_the_same_values() {
    for_seeds(|rng| spelled(pod(rng), rng), checks::pod);
}

#[test]
fn hooks_change_the_status_and_nothing_else() {
    for_seeds(|rng| spelled(json!([pod(rng), pod(rng)["status"]]), rng), checks::hooks);
}
