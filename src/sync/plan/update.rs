//! The difference between a status and the wanted one, and the patch that closes it.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::Value;

use super::Storable;
use crate::sync::{
    Json, Pod,
    pod::{Condition, Status},
    printable,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash, derive_more::Display)]
pub enum Difference {
    #[display("conditions[{}]", printable(_0))]
    Condition(String),
    #[display("{}", printable(_0))]
    Field(String),
}

#[derive(Clone, Debug)]
pub struct Update {
    pub wanted: Status,
    /// What certainly differs. Empty if the write would only correct the receipt, or add `unconfirmed` fields.
    pub differences: Vec<Difference>,
    /// Paths that the pod lacks, and that its server is not yet known to store or to drop.
    pub unconfirmed: BTreeSet<String>,
    /// Equal for two updates that set the same things to the same values.
    pub intent: u64,
}

/// A JSON patch of `pods/status`.
#[derive(Clone)]
pub struct Patch(pub String);

impl Update {
    pub fn between(current: &Status, wanted: Status, storable: &Storable) -> Option<Self> {
        let mut comparison = Comparison { storable, unconfirmed: BTreeSet::new() };
        let mut differences = Vec::new();
        let mut intent = DefaultHasher::new();

        if current.conditions != wanted.conditions {
            for (type_, [have, want]) in paired_conditions(current, &wanted) {
                // Only the newer fields need the comparison that knows what a server stores.
                let generation = |condition: &&Condition| condition.observed_generation;
                let plain = want.iter().all(|c| c.unknown.is_none())
                    && have.iter().map(generation).eq(want.iter().map(generation));
                if have != want
                    && (plain || comparison.differs("conditions", &as_value(&have), &as_value(&want)))
                {
                    (type_, want).hash(&mut intent);
                    differences.push(Difference::Condition(type_.to_owned()));
                }
            }
        }
        for (name, have, want) in changed_fields(current, &wanted) {
            let [have_value, want_value] = [have, want].map(|json| json.map(Json::value).unwrap_or_default());
            if comparison.differs(name, &have_value, &want_value) {
                (name, want).hash(&mut intent);
                differences.push(Difference::Field(name.to_owned()));
            }
        }

        let unconfirmed = comparison.unconfirmed;
        unconfirmed.hash(&mut intent);
        let needed = !differences.is_empty() || !unconfirmed.is_empty();
        needed.then(|| Self { wanted, differences, unconfirmed, intent: intent.finish() })
    }

    /// The types that the write changes or removes.
    pub fn conditions(&self) -> impl Iterator<Item = &str> {
        self.differences.iter().filter_map(|difference| match difference {
            Difference::Condition(type_) => Some(type_.as_str()),
            Difference::Field(_) => None,
        })
    }

    /// A JSON patch that replaces whole fields, and fails on any other version of the pod. A merge patch would keep
    /// cleared fields and join lists of addresses.
    pub fn patch(&self, pod: &Pod) -> Patch {
        let mut operations = Vec::new();
        let mut set = |path: &str, json: &str| {
            operations.push(format!(r#"{{"op":"add","path":{},"value":{json}}}"#, Json::of(&path).text()));
        };
        set("/metadata/uid", Json::of(&pod.id.uid).text());
        set("/metadata/resourceVersion", &format!(r#""{}""#, pod.resource_version));
        // Conditions are sent even if they look unchanged: the pod may hold a time that its server cannot read back.
        set("/status/conditions", self.wanted.conditions_json().text());
        for (name, have, want) in changed_fields(&pod.status, &self.wanted) {
            // Some servers restore a list that is null, taking it for an old client's omission.
            let cleared = if have.is_some_and(|json| json.text().starts_with('[')) { "[]" } else { "null" };
            let path = format!("/status/{}", name.replace('~', "~0").replace('/', "~1"));
            set(&path, want.map_or(cleared, Json::text));
        }
        Patch(format!("[{}]", operations.join(",")))
    }

    /// What can still be written after a server called `invalid` fields (`status.podIPs[1]`) invalid.
    ///
    /// The invalid fields keep their values, so that one bad field does not hold back the rest. A container state is
    /// refused for the transition, not the value: clearing the list lets the next write through.
    pub fn without(&self, invalid: &[String], current: &Status, storable: &Storable) -> Option<Self> {
        let mut wanted = self.wanted.clone();
        for path in invalid {
            let name = path.strip_prefix("status.")?.split(['.', '[']).next()?;
            if name == "conditions" {
                wanted.conditions.clone_from(&current.conditions);
            } else if path.ends_with("].state") {
                wanted.set_field(name, None);
            } else {
                let singular = name.strip_suffix("IPs").map(|stem| format!("{stem}IP"));
                for name in singular.as_deref().into_iter().chain([name]) {
                    wanted.set_field(name, current.fields.get(name).cloned());
                }
            }
        }
        Self::between(current, wanted, storable)
            .filter(|rest| !rest.differences.is_empty() && rest.intent != self.intent)
    }

    /// An older server drops the fields that it does not know, and answers 200. Learns from the status that a server
    /// has `stored` for this update, and returns the paths that it has dropped.
    pub fn learn_fields(&self, stored: &Status, storable: &mut Storable) -> BTreeSet<String> {
        let dropped = match Self::between(stored, self.wanted.clone(), storable) {
            // Admission control has changed values, and may have removed fields too.
            Some(lost) if !lost.differences.is_empty() => return BTreeSet::new(),
            Some(lost) => lost.unconfirmed,
            None => BTreeSet::new(),
        };
        self.unconfirmed.iter().for_each(|path| storable.record(path, true));
        dropped.iter().for_each(|path| storable.record(path, false));
        dropped
    }

    pub fn describe(&self) -> String {
        let differences = self.differences.iter().map(Difference::to_string);
        printable(&differences.chain(self.unconfirmed.iter().cloned()).collect::<Vec<_>>().join(", "))
    }
}

/// Conditions by type, current and wanted. Their order alone is no reason for a write.
fn paired_conditions<'a>(
    current: &'a Status,
    wanted: &'a Status,
) -> BTreeMap<&'a str, [Vec<&'a Condition>; 2]> {
    let mut pairs = BTreeMap::<_, [Vec<_>; 2]>::new();
    for (index, status) in [current, wanted].into_iter().enumerate() {
        for condition in &status.conditions {
            pairs.entry(condition.type_.as_str()).or_default()[index].push(condition);
        }
    }
    pairs
}

fn as_value(conditions: &[&Condition]) -> Value {
    conditions.iter().map(|condition| serde_json::to_value(condition.wire()).unwrap_or_default()).collect()
}

fn changed_fields<'a>(
    current: &'a Status,
    wanted: &'a Status,
) -> Vec<(&'a str, Option<&'a Json>, Option<&'a Json>)> {
    // Most changes are of conditions, and one pass over both maps is quicker than looking each name up.
    if current.fields == wanted.fields {
        return Vec::new();
    }
    let removed = current.fields.keys().filter(|name| !wanted.fields.contains_key(*name));
    let names = wanted.fields.keys().chain(removed);
    let fields = names.map(|name| (name.as_str(), current.fields.get(name), wanted.fields.get(name)));
    fields.filter(|(_, have, want)| have != want).collect()
}

struct Comparison<'a> {
    storable: &'a Storable,
    unconfirmed: BTreeSet<String>,
}

impl Comparison<'_> {
    /// Null counts as absent. Does not stop at the first difference, so that one write probes every unconfirmed field.
    fn differs(&mut self, path: &str, have: &Value, want: &Value) -> bool {
        if have == want {
            return false;
        }
        match (have, want) {
            (Value::Null, _) => self.storable.stores(path).unwrap_or_else(|| {
                self.unconfirmed.insert(path.to_owned());
                false
            }),
            (Value::Array(have), Value::Array(want)) if have.len() == want.len() => {
                let path = format!("{path}[]");
                have.iter().zip(want).filter(|(have, want)| self.differs(&path, have, want)).count() > 0
            }
            (Value::Object(have_map), Value::Object(want_map)) => {
                let keys = want_map.keys().chain(have_map.keys().filter(|key| !want_map.contains_key(*key)));
                let differing =
                    keys.filter(|key| self.differs(&format!("{path}.{key}"), &have[*key], &want[*key]));
                differing.count() > 0
            }
            _ => true,
        }
    }
}
