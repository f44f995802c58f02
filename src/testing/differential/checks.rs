//! Each check takes any bytes, so that a fuzzer can drive it too. A check runs our parser, which must never panic.
//! Where serde_json finds the input well formed, the check compares the two results and returns `true`.

use serde_json::{Value, json, value::RawValue};

use crate::{
    client::split::{Items, Lines, watch_event},
    plugin::{object::HookPod, times},
    sync::{
        Pod, PodId,
        pod::{Packed, RawObject},
    },
};

fn parse(bytes: &[u8]) -> Option<Value> {
    serde_json::from_slice(bytes).ok()
}

/// `None` for JSON that repeats a key. Servers never do, and parsers may differ on which of the two values they take.
fn parse_strictly(bytes: &[u8]) -> Option<Value> {
    fn members(value: &Value) -> usize {
        match value {
            Value::Array(items) => items.iter().map(members).sum(),
            Value::Object(map) => map.len() + map.values().map(members).sum::<usize>(),
            _ => 0,
        }
    }
    let (mut in_string, mut escaped) = (false, false);
    let colons = bytes.iter().filter(|byte| {
        in_string ^= **byte == b'"' && !escaped;
        escaped = **byte == b'\\' && !escaped;
        **byte == b':' && !in_string
    });
    parse(bytes).filter(|value| members(value) == colons.count())
}

fn chunks(bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    bytes.chunks(1 + bytes.len() % 37)
}

pub fn list(bytes: &[u8]) -> bool {
    let (mut splitter, mut found) = (Items::default(), Vec::new());
    chunks(bytes).for_each(|chunk| splitter.push(chunk, |item| found.push(parse(item))));
    let Some(Value::Object(mut list)) = parse_strictly(bytes) else { return false };
    let Some(Value::Array(items)) = list.insert("items".to_owned(), json!([])) else { return false };
    if !items.iter().all(Value::is_object) || list.values().filter(|member| member.is_array()).count() > 1 {
        return false;
    }
    assert_eq!(found, items.into_iter().map(Some).collect::<Vec<_>>());
    assert_eq!(parse(&splitter.envelope), Some(list.into()));
    true
}

pub fn watch(bytes: &[u8]) -> bool {
    let (mut splitter, mut lines) = (Lines::default(), Vec::new());
    chunks(bytes).for_each(|chunk| splitter.push(chunk, |line| lines.push(line.to_vec())));
    let mut expected: Vec<_> = bytes.split(|byte| *byte == b'\n').collect();
    expected.pop();
    assert_eq!(lines, expected);
    let compared = lines.iter().filter(|line| {
        let found = watch_event(line).map(|(type_, object)| (type_.into_owned(), parse(object)));
        let Some(Value::Object(event)) = parse_strictly(line) else { return false };
        let (Some(Value::String(type_)), Some(object)) = (event.get("type"), event.get("object")) else {
            return false;
        };
        if event.len() > 2 {
            return false;
        }
        assert_eq!(found, Some((type_.clone(), Some(object.clone()))));
        true
    });
    compared.count() == lines.len()
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn identity(pod: &Value) -> (PodId, Option<PodId>) {
    let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| text(&pod["metadata"][key]));
    let annotation = |key| {
        pod["metadata"]["annotations"][format!("vcluster.loft.sh/object-{key}")].as_str().map(str::to_owned)
    };
    let belongs_to = || {
        Some(PodId {
            namespace: annotation("namespace")?,
            name: annotation("name")?,
            uid: annotation("uid")?,
        })
    };
    (PodId { namespace, name, uid }, belongs_to())
}

pub fn pod(bytes: &[u8]) -> bool {
    let (raw, pod) = (RawObject::new(bytes), Pod::decode(bytes));
    let (Some(json), Ok(pod)) = (parse_strictly(bytes), pod) else { return false };
    // serde reads a struct from an array too, which no server sends.
    let lists =
        ["containers", "volumes"].map(|list| json["spec"][list].as_array().cloned().unwrap_or_default());
    let conditions = json["status"]["conditions"].as_array().cloned().unwrap_or_default();
    if !lists
        .iter()
        .flatten()
        .chain(&conditions)
        .chain([&json["metadata"], &json["spec"]])
        .all(Value::is_object)
    {
        return false;
    }
    let (raw, (id, belongs_to)) = (raw.unwrap(), identity(&json));
    assert_eq!((&raw.id, &pod.id, &pod.belongs_to), (&id, &id, &belongs_to));
    assert_eq!(raw.resource_version, text(&json["metadata"]["resourceVersion"]));
    assert_eq!(
        (raw.version(), pod.bound),
        (Some(pod.resource_version), !text(&json["spec"]["nodeName"]).is_empty())
    );
    let names = lists.map(|list| list.iter().map(|entry| text(&entry["name"])).collect::<Vec<_>>());
    assert_eq!([&pod.declared.containers, &pod.declared.volumes], names.each_ref());

    let mut fields = json["status"].as_object().cloned().unwrap_or_default();
    fields.retain(|name, value| name != "conditions" && !value.is_null());
    assert_eq!(
        fields,
        pod.status
            .fields
            .iter()
            .map(|(name, json)| (name.clone(), json.value()))
            .collect::<serde_json::Map<_, _>>()
    );
    let sent = pod.status.conditions_json().value();
    assert_eq!(pod.status.conditions.len(), conditions.len());
    for (index, condition) in conditions.iter().enumerate() {
        for key in ["type", "status", "reason", "message"] {
            assert_eq!(text(&sent[index][key]), text(&condition[key]));
        }
        assert_eq!(sent[index]["future"], condition["future"]);
    }
    assert_eq!(Packed::new(&pod).unpack(), Some(pod));
    true
}

/// The input is a pod, and the status to give it.
pub fn hooks(bytes: &[u8]) -> bool {
    let Ok((pod, _)) = serde_json::from_slice::<(&RawValue, &RawValue)>(bytes) else { return false };
    times::repaired(pod.get());
    let Ok(Some(object)) = HookPod::parse(pod.get()) else { return false };
    let Some((mut expected, status @ Value::Object(_))) =
        parse_strictly(bytes).map(|mut both| (both[0].take(), both[1].take()))
    else {
        return false;
    };
    assert_eq!((object.id.clone(), object.belongs_to.clone()), identity(&expected));
    let before = std::mem::replace(&mut expected["status"], status.clone());
    for is_newer in [false, true] {
        if is_newer {
            expected["metadata"]["resourceVersion"] = (object.version ^ 1).to_string().into();
            expected["metadata"]["managedFields"] = Value::Null;
        }
        let truth = expected.to_string();
        let truth = HookPod::parse(&truth).unwrap().unwrap();
        assert!(object.differs_only_in_status(&truth));
        let reply = object.as_update_of(&truth).unwrap();
        let mut reply = parse(reply.as_bytes()).unwrap();
        // What the new status lacks must be cleared, since Go decodes the reply over the old pod.
        for name in before
            .as_object()
            .into_iter()
            .flat_map(|map| map.keys())
            .filter(|name| status.get(name).is_none())
        {
            let cleared = reply["status"].as_object_mut().unwrap().remove(name).unwrap();
            assert!([json!(null), json!(""), json!(0), json!(false)].contains(&cleared));
        }
        assert_eq!(reply, expected);
    }
    true
}
