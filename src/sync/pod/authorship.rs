//! Who wrote which part of a status, boiled down from `managedFields` and from our own marks.
//!
//! A server keeps one record for each field manager. A change moves the changed fields to the writer's record.
//! Beyond ten records of updates, the server merges the oldest into one that names nobody. It never merges
//! the record of a server-side apply.

use std::{borrow::Cow, collections::BTreeMap};

use serde::{
    Deserialize, Serialize,
    de::{IgnoredAny, MapAccess},
};

use super::{
    COPIED_FROM_HOST, Parts, RECEIPT, Receipt, Side, Status,
    members::{ByMember, Members},
};

/// Stored on users' pods, and read back to tell what we created, so this name can never change.
pub const FIELD_MANAGER: &str = "pod-status-syncer";
const VCLUSTER_MANAGER: &str = "vcluster";
const APPLY: &str = "Apply";
/// The server's own names for merged records, and for what a pod held when its records had been wiped.
const ANONYMOUS_MANAGERS: [&str; 2] = ["ancient-changes", "before-first-apply"];
/// With this many records of updates, three more managers make the server merge the oldest.
const CROWDED_RECORDS: usize = 8;

/// Who wrote a condition.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Author {
    /// vcluster or we copied the condition from the other pod.
    Syncer,
    /// The condition is no copy: a host controller wrote it on the host pod, or the tenant on the virtual pod.
    Original,
    /// The condition has no mark of ours, and its records were merged or wiped.
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Authors {
    conditions: BTreeMap<String, Managers>,
    /// A manager other than a syncer has set the phase.
    pub someone_else_set_phase: bool,
    /// If set on a host pod, the host is itself a vcluster.
    pub syncer_set_phase: bool,
    /// The last manager, ours aside, to set a status field other than a condition.
    pub field_editor: Option<String>,
    /// Stock vcluster has copied status to this pod at some time.
    pub vcluster_set_a_field: bool,
    pub vcluster_alone_wrote_spec: bool,
    /// The server may soon merge managers.
    pub are_crowded: bool,
}

/// The parts of one condition that each kind of record holds.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct Managers {
    patched_by_us: Parts,
    /// Only format 3 has such managers.
    applied_by_us: Parts,
    vcluster: Parts,
    others: Parts,
    anonymous: Parts,
    /// Another manager has applied the condition, and not as a part of a whole list that it had read.
    is_applied_on_purpose: bool,
    matches_receipt: bool,
    is_marked_as_copy: bool,
    editor: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct ManagedFieldsEntry<'a> {
    #[serde(borrow)]
    manager: Cow<'a, str>,
    #[serde(borrow)]
    operation: Cow<'a, str>,
    #[serde(borrow)]
    time: Cow<'a, str>,
    #[serde(rename = "fieldsV1")]
    fields: OwnedFields,
}

#[derive(Default, Deserialize)]
struct OwnedFields {
    #[serde(default, rename = "f:status")]
    status: ByMember<OwnedStatus>,
    #[serde(rename = "f:spec")]
    spec: Option<IgnoredAny>,
}

#[derive(Default)]
struct OwnedStatus {
    conditions: OwnedConditions,
    phase: bool,
    any_field: bool,
}

#[derive(Default)]
struct OwnedConditions(Vec<(String, Parts)>);

impl<'de> Members<'de> for OwnedStatus {
    fn read<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        if key == "f:conditions" {
            ByMember(self.conditions) = map.next_value()?;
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
        let ByMember::<Parts>(parts) = map.next_value()?;
        if let Some(key) = key.strip_prefix("k:").and_then(|key| serde_json::from_str::<Key>(key).ok()) {
            // If a type is in the list twice, its record names none of its fields.
            self.0.push((key.r#type, if parts.is_empty() { Parts::ENTRY } else { parts }));
        }
        Ok(())
    }
}

impl From<Vec<ManagedFieldsEntry<'_>>> for Authors {
    fn from(mut entries: Vec<ManagedFieldsEntry<'_>>) -> Self {
        entries.sort_by(|a, b| a.time.cmp(&b.time));
        let mut spec_managers = entries.iter().filter(|entry| entry.fields.spec.is_some()).peekable();
        let mut authors = Self {
            vcluster_alone_wrote_spec: spec_managers.peek().is_some()
                && spec_managers.all(|entry| entry.manager == VCLUSTER_MANAGER),
            are_crowded: entries.iter().filter(|entry| entry.operation != APPLY).count() >= CROWDED_RECORDS,
            ..Self::default()
        };
        for entry in entries {
            let is_apply = entry.operation == APPLY;
            let manager = entry.manager;
            let ByMember(status) = entry.fields.status;
            let is_ours = manager == FIELD_MANAGER;
            let is_syncer = is_ours || manager == VCLUSTER_MANAGER;
            let holds_receipt = status.conditions.0.iter().any(|(type_, _)| type_ == RECEIPT);
            for (type_, parts) in status.conditions.0 {
                let managers = authors.conditions.entry(type_).or_default();
                *managers.of_manager(&manager, is_apply) |= parts;
                managers.is_applied_on_purpose |= is_apply && !is_syncer && !holds_receipt;
                if !is_ours && (managers.editor.is_none() || !parts.contains(Parts::TYPE)) {
                    managers.editor = Some(manager.to_string());
                }
            }
            if is_syncer {
                authors.syncer_set_phase |= status.phase;
            } else if !ANONYMOUS_MANAGERS.contains(&&*manager) {
                authors.someone_else_set_phase |= status.phase;
            }
            authors.vcluster_set_a_field |= status.any_field && manager == VCLUSTER_MANAGER;
            if !is_ours && status.any_field {
                authors.field_editor = Some(manager.to_string());
            }
        }
        authors
    }
}

impl Managers {
    fn of_manager(&mut self, manager: &str, is_apply: bool) -> &mut Parts {
        match manager {
            FIELD_MANAGER if is_apply => &mut self.applied_by_us,
            FIELD_MANAGER => &mut self.patched_by_us,
            VCLUSTER_MANAGER => &mut self.vcluster,
            _ if ANONYMOUS_MANAGERS.contains(&manager) => &mut self.anonymous,
            _ => &mut self.others,
        }
    }

    fn syncers(&self) -> Parts {
        self.patched_by_us | self.applied_by_us | self.vcluster
    }

    /// A tool that writes back an outdated list becomes the manager of what it changes, so the receipt comes first.
    fn author_on_host(&self, host_is_a_vcluster: bool) -> Author {
        if self.is_applied_on_purpose {
            Author::Original
        } else if self.matches_receipt {
            Author::Syncer
        } else if !self.others.is_empty() || (host_is_a_vcluster && self.is_marked_as_copy) {
            Author::Original
        } else if !self.syncers().is_empty() && self.syncers().covers(self.anonymous) {
            // Stock vcluster, and formats 1 to 3, push with no receipt.
            Author::Syncer
        } else {
            Author::Unknown
        }
    }

    /// Who holds the value decides, not who created the condition: our copy of a gate may have replaced the tenant's.
    fn author_on_virtual(&self) -> Author {
        let is_from_inner_vcluster = self.matches_receipt || !self.applied_by_us.is_empty();
        // Whoever holds the mark too has only written back an outdated copy.
        let is_edited = self.others.intersects(Parts::VALUE)
            && !(self.is_marked_as_copy && self.others.contains(Parts::LAST_PROBE_TIME));
        if is_edited || (is_from_inner_vcluster && !self.is_marked_as_copy) {
            Author::Original
        } else if self.is_marked_as_copy || !self.syncers().is_empty() {
            Author::Syncer
        } else if self.anonymous.is_empty() && !self.others.is_empty() {
            Author::Original
        } else {
            Author::Unknown
        }
    }
}

impl Authors {
    pub(super) fn read_marks(&mut self, uid: &str, status: &Status) {
        let receipt =
            if self.may_have_forged_receipt() { Receipt::default() } else { Receipt::in_status(status) };
        for condition in status.distinct_conditions() {
            let matches_receipt = receipt.matches(uid, condition);
            let is_marked_as_copy = condition.last_probe_time.as_deref() == Some(COPIED_FROM_HOST);
            if matches_receipt || is_marked_as_copy {
                let managers = self.conditions.entry(condition.type_.clone()).or_default();
                managers.matches_receipt = matches_receipt;
                managers.is_marked_as_copy = is_marked_as_copy;
            }
        }
    }

    /// Stock vcluster and format 3 push a tenant's condition of the receipt's type like any other. We never apply one.
    fn may_have_forged_receipt(&self) -> bool {
        self.holds(RECEIPT, |managers| {
            managers.vcluster.contains(Parts::MESSAGE) || !managers.applied_by_us.is_empty()
        })
    }

    /// The syncer that wrote the condition was pushing it, and was not an outer vcluster's that copied it up.
    pub fn proves_a_push(&self, type_: &str) -> bool {
        self.holds(type_, |managers| managers.matches_receipt || !managers.applied_by_us.is_empty())
    }

    fn holds(&self, type_: &str, test: impl FnOnce(&Managers) -> bool) -> bool {
        self.conditions.get(type_).is_some_and(test)
    }

    /// The author of a condition that the pod has.
    pub fn of(&self, type_: &str, side: Side) -> Author {
        match (self.conditions.get(type_), side) {
            (None, _) => Author::Unknown,
            (Some(managers), Side::Host) => managers.author_on_host(self.syncer_set_phase),
            (Some(managers), Side::Virtual) => managers.author_on_virtual(),
        }
    }

    pub fn syncer_created(&self, type_: &str) -> bool {
        self.holds(type_, |managers| managers.syncers().contains(Parts::TYPE))
    }

    pub fn syncer_wrote(&self, type_: &str) -> bool {
        self.holds(type_, |managers| !managers.syncers().is_empty())
    }

    /// A syncer has set the condition's status, and no other manager holds that field.
    pub fn syncer_set_status(&self, type_: &str) -> bool {
        self.holds(type_, |managers| {
            managers.syncers().contains(Parts::STATUS) && !managers.others.contains(Parts::STATUS)
        })
    }

    /// Someone else created the condition, and a syncer has replaced its status since.
    pub fn syncer_overwrote(&self, type_: &str) -> bool {
        self.syncer_set_status(type_) && !self.syncer_created(type_)
    }

    /// vcluster has written the condition, and we have not.
    pub fn vcluster_is_the_syncer_of(&self, type_: &str) -> bool {
        self.holds(type_, |managers| !managers.vcluster.is_empty() && managers.patched_by_us.is_empty())
    }

    pub fn someone_else_wrote(&self, type_: &str) -> bool {
        self.holds(type_, |managers| !managers.others.is_empty())
    }

    /// The last manager, ours aside, to edit a condition, or else to create it.
    pub fn condition_editor(&self, type_: &str) -> Option<&str> {
        self.conditions.get(type_)?.editor.as_deref()
    }
}
