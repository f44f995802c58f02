//! Who wrote which part of a status, boiled down from `managedFields`.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{
    Deserialize, Serialize,
    de::{IgnoredAny, MapAccess},
};

use super::members::{Members, Object};

/// Stored on users' pods, and read back to tell what we created: it can never change.
pub const FIELD_MANAGER: &str = "pod-status-syncer";
const VCLUSTER_MANAGER: &str = "vcluster";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Authors {
    conditions: BTreeMap<String, ConditionAuthors>,
    pub syncer_set_phase: bool,
    /// The last manager, ours aside, to set a status field other than a condition.
    pub field_editor: Option<String>,
    /// vcluster is the only manager of the spec.
    pub vcluster_alone_wrote_spec: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct ConditionAuthors {
    syncer_created: bool,
    other_wrote: bool,
    editor: Option<String>,
}

/// One entry of `managedFields`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Entry<'a> {
    #[serde(borrow)]
    manager: Cow<'a, str>,
    #[serde(borrow)]
    time: Cow<'a, str>,
    #[serde(rename = "fieldsV1")]
    fields: Owned,
}

#[derive(Default, Deserialize)]
struct Owned {
    #[serde(default, rename = "f:status")]
    status: Object<OwnedStatus>,
    #[serde(rename = "f:spec")]
    spec: Option<IgnoredAny>,
}

#[derive(Default)]
struct OwnedStatus {
    conditions: OwnedConditions,
    phase: bool,
    any_field: bool,
}

/// Each type, and whether the entry owns its `f:type`.
#[derive(Default)]
struct OwnedConditions(Vec<(String, bool)>);

#[derive(Deserialize)]
struct OwnedCondition {
    #[serde(rename = "f:type")]
    kind: Option<IgnoredAny>,
}

impl<'de> Members<'de> for OwnedStatus {
    fn read<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        if key == "f:conditions" {
            Object(self.conditions) = map.next_value()?;
        } else {
            map.next_value::<IgnoredAny>()?;
            self.phase |= key == "f:phase";
            self.any_field |= key != ".";
        }
        Ok(())
    }
}

impl<'de> Members<'de> for OwnedConditions {
    fn read<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        #[derive(Deserialize)]
        struct Key {
            r#type: String,
        }
        let owned: OwnedCondition = map.next_value()?;
        let key = key.strip_prefix("k:").and_then(|key| serde_json::from_str::<Key>(key).ok());
        self.0.extend(key.map(|key| (key.r#type, owned.kind.is_some())));
        Ok(())
    }
}

impl From<Vec<Entry<'_>>> for Authors {
    fn from(mut entries: Vec<Entry<'_>>) -> Self {
        entries.sort_by(|a, b| a.time.cmp(&b.time));
        let mut spec_managers = entries.iter().filter(|entry| entry.fields.spec.is_some()).peekable();
        let vcluster_alone_wrote_spec =
            spec_managers.peek().is_some() && spec_managers.all(|entry| entry.manager == VCLUSTER_MANAGER);
        let mut authors = Self { vcluster_alone_wrote_spec, ..Self::default() };
        for Entry { manager, fields: Owned { status: Object(status), .. }, .. } in entries {
            let syncer = manager == FIELD_MANAGER || manager == VCLUSTER_MANAGER;
            let foreign = (manager != FIELD_MANAGER).then_some(&*manager);
            for (kind, created) in status.conditions.0 {
                let condition = authors.conditions.entry(kind).or_default();
                condition.syncer_created |= syncer && created;
                condition.other_wrote |= !syncer;
                if foreign.is_some() && (condition.editor.is_none() || !created) {
                    condition.editor = foreign.map(str::to_owned);
                }
            }
            authors.syncer_set_phase |= syncer && status.phase;
            if foreign.is_some() && status.any_field {
                authors.field_editor = foreign.map(str::to_owned);
            }
        }
        authors
    }
}

impl Authors {
    pub fn syncer_created(&self, kind: &str) -> bool {
        self.conditions.get(kind).is_some_and(|authors| authors.syncer_created)
    }

    pub fn only_syncers_wrote(&self, kind: &str) -> bool {
        self.conditions.get(kind).is_some_and(|authors| authors.syncer_created && !authors.other_wrote)
    }

    pub fn someone_else_wrote(&self, kind: &str) -> bool {
        self.conditions.get(kind).is_some_and(|authors| authors.other_wrote)
    }

    /// The last manager, ours aside, to edit a condition, or else to create it.
    pub fn condition_editor(&self, kind: &str) -> Option<&str> {
        self.conditions.get(kind)?.editor.as_deref()
    }
}
