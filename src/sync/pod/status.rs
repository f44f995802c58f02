//! Pod status. Conditions are typed; every other field stays JSON, so unknown ones pass through.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize, de::MapAccess};
use serde_json::{Map, Value, value::RawValue};

use super::members::Members;

pub const OBSERVED_GENERATION: &str = "observedGeneration";

/// Valid JSON text. Text is small, and usually equal on both sides, so most comparisons need no parsing.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Json(String);

impl Json {
    pub fn of(value: &impl Serialize) -> Self {
        // Only maps with non-string keys fail to serialize, and this crate has none.
        Self(serde_json::to_string(value).unwrap_or_else(|_| "null".to_owned()))
    }

    pub fn text(&self) -> &str {
        &self.0
    }

    pub fn parse<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        serde_json::from_str(&self.0).ok()
    }

    pub fn value(&self) -> Value {
        self.parse().unwrap_or_default()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Condition {
    pub type_: String,
    /// Any text: the API server does not restrict it.
    pub status: String,
    pub reason: String,
    pub message: String,
    pub last_probe_time: Option<String>,
    pub last_transition_time: Option<String>,
    pub observed_generation: i64,
    /// An object of the fields that this build does not know.
    pub unknown: Option<Json>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WireCondition<'a> {
    #[serde(rename = "type")]
    type_: Cow<'a, str>,
    status: Cow<'a, str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reason: Cow<'a, str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    message: Cow<'a, str>,
    last_probe_time: Option<Cow<'a, str>>,
    last_transition_time: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "is_zero")]
    observed_generation: i64,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// Seconds since the Unix epoch, or 0 if `time` does not parse.
pub(super) fn seconds(time: &str) -> i64 {
    time.parse().map_or(0, Timestamp::as_second)
}

fn is_zero(number: &i64) -> bool {
    *number == 0
}

/// Through a zone offset, a server accepts a time in the year -1 or 10000, which it cannot read back. The server then
/// refuses every patch of that pod that leaves the time in.
fn writable(time: Option<Cow<'_, str>>) -> Option<String> {
    time.filter(|time| time.find('-') == Some(4)).map(Cow::into_owned)
}

impl From<WireCondition<'_>> for Condition {
    fn from(wire: WireCondition<'_>) -> Self {
        Self {
            type_: wire.type_.into_owned(),
            status: wire.status.into_owned(),
            reason: wire.reason.into_owned(),
            message: wire.message.into_owned(),
            last_probe_time: writable(wire.last_probe_time),
            last_transition_time: writable(wire.last_transition_time),
            observed_generation: wire.observed_generation,
            unknown: (!wire.unknown.is_empty()).then(|| Json::of(&wire.unknown)),
        }
    }
}

impl Condition {
    /// The condition as the API spells it.
    pub fn wire(&self) -> impl Serialize + '_ {
        WireCondition {
            type_: Cow::from(&self.type_),
            status: Cow::from(&self.status),
            reason: Cow::from(&self.reason),
            message: Cow::from(&self.message),
            last_probe_time: self.last_probe_time.as_ref().map(Cow::from),
            last_transition_time: self.last_transition_time.as_ref().map(Cow::from),
            observed_generation: self.observed_generation,
            unknown: self.unknown.as_ref().and_then(Json::parse).unwrap_or_default(),
        }
    }

    /// In Unix seconds.
    pub fn changed_at(&self) -> Option<i64> {
        self.last_transition_time.as_deref().map(seconds)
    }

    /// The reason and the message in brackets, after a space. Empty if the condition has neither.
    pub fn why(&self) -> String {
        match (self.reason.as_str(), self.message.as_str()) {
            ("", "") => String::new(),
            (only, "") | ("", only) => format!(" ({only})"),
            (reason, message) => format!(" ({reason}: {message})"),
        }
    }

    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub conditions: Vec<Condition>,
    /// Everything but `conditions`, by API name.
    pub fields: BTreeMap<String, Json>,
}

impl<'de> Members<'de> for Status {
    fn read<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        if key == "conditions" {
            let conditions: Option<Vec<WireCondition>> = map.next_value()?;
            self.conditions = conditions.into_iter().flatten().map(Condition::from).collect();
        } else if let Some(value) = map.next_value::<Option<&RawValue>>()? {
            self.fields.insert(key.to_owned(), Json(value.get().to_owned()));
        }
        Ok(())
    }
}

impl Status {
    /// The first condition of a type, which is the one that the kubelet reads.
    pub fn condition(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    /// Leaves out all but the first condition of each type.
    pub fn distinct_conditions(&self) -> impl Iterator<Item = &Condition> {
        let mut seen = BTreeSet::new();
        self.conditions.iter().filter(move |condition| seen.insert(&condition.type_))
    }

    pub fn conditions_json(&self) -> Json {
        Json::of(&self.conditions.iter().map(Condition::wire).collect::<Vec<_>>())
    }

    pub fn field<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        self.fields.get(name)?.parse()
    }

    pub fn set_field(&mut self, name: &str, value: Option<Json>) {
        match value {
            Some(value) => self.fields.insert(name.to_owned(), value),
            None => self.fields.remove(name),
        };
    }

    /// Servers omit a list that is empty.
    pub fn set_list(&mut self, name: &str, entries: &[impl Serialize]) {
        self.set_field(name, (!entries.is_empty()).then(|| Json::of(&entries)));
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(Condition::is_true)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.field("phase"), Some("Succeeded" | "Failed"))
    }
}
