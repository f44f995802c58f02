//! Who wrote which part of a status, boiled down from `managedFields`.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// Stored on users' pods, and read back to tell what we created: it can never change.
pub const FIELD_MANAGER: &str = "pod-status-syncer";
const VCLUSTER_MANAGER: &str = "vcluster";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Authors {
    conditions: BTreeMap<String, ConditionAuthors>,
    pub syncer_set_phase: bool,
    /// The last manager, ours aside, to set a status field other than a condition.
    pub field_editor: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct ConditionAuthors {
    syncer_created: bool,
    other_wrote: bool,
    editor: Option<String>,
}

#[derive(Deserialize)]
struct Entry<'a> {
    #[serde(borrow, default)]
    manager: Cow<'a, str>,
    #[serde(borrow, default)]
    time: Cow<'a, str>,
    #[serde(borrow, default, rename = "fieldsV1")]
    fields: Owned<'a>,
}

#[derive(Default, Deserialize)]
struct Owned<'a> {
    #[serde(borrow, default, rename = "f:status")]
    status: Keys<'a>,
}

type Keys<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Deserialize)]
struct ConditionKey {
    #[serde(rename = "type")]
    kind: String,
}

fn keys(raw: &RawValue) -> Keys<'_> {
    serde_json::from_str(raw.get()).unwrap_or_default()
}

impl Authors {
    /// A tenant can write `managedFields`, so what makes no sense is no record rather than an error.
    pub(super) fn decode(managed_fields: &RawValue) -> Self {
        let mut entries: Vec<Entry> = serde_json::from_str(managed_fields.get()).unwrap_or_default();
        entries.sort_by(|a, b| a.time.cmp(&b.time));
        let mut authors = Self::default();
        for Entry { manager, mut fields, .. } in entries {
            let syncer = manager == FIELD_MANAGER || manager == VCLUSTER_MANAGER;
            let foreign = (manager != FIELD_MANAGER).then_some(&*manager);
            for (key, owned) in fields.status.remove("f:conditions").map(keys).unwrap_or_default() {
                let key = key.strip_prefix("k:").and_then(|key| serde_json::from_str(key).ok());
                let Some(ConditionKey { kind }) = key else { continue };
                let owned = keys(owned);
                let condition = authors.conditions.entry(kind).or_default();
                condition.syncer_created |= syncer && owned.contains_key("f:type");
                condition.other_wrote |= !syncer;
                if foreign.is_some() && (condition.editor.is_none() || !owned.contains_key("f:type")) {
                    condition.editor = foreign.map(str::to_owned);
                }
            }
            authors.syncer_set_phase |= syncer && fields.status.contains_key("f:phase");
            if foreign.is_some() && fields.status.keys().any(|key| key != ".") {
                authors.field_editor = foreign.map(str::to_owned);
            }
        }
        authors
    }

    pub fn syncer_created(&self, kind: &str) -> bool {
        self.conditions.get(kind).is_some_and(|authors| authors.syncer_created)
    }

    pub fn only_syncers_wrote(&self, kind: &str) -> bool {
        self.conditions.get(kind).is_some_and(|authors| authors.syncer_created && !authors.other_wrote)
    }

    /// The last manager, ours aside, to edit a condition, or else to create it.
    pub fn condition_editor(&self, kind: &str) -> Option<&str> {
        self.conditions.get(kind)?.editor.as_deref()
    }
}
