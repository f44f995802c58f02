//! The three lists of container statuses in a pod's status, read as JSON so that unknown fields pass through.

use std::{borrow::Cow, collections::BTreeMap};

use serde::Deserialize;
use serde_json::value::RawValue;

use crate::sync::pod::{Digest, Status};

pub const LISTS: [&str; 3] = ["initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses"];

/// One container's status, by sub-field.
pub type Members<'a> = BTreeMap<String, Cow<'a, RawValue>>;

/// A container's status, or any other list entry that has a name.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub struct ListEntry<'a> {
    pub name: String,
    pub volume_mounts: Vec<&'a RawValue>,
    pub allocated_resources_status: Vec<&'a RawValue>,
}

/// A value of one container's sub-field that the virtual cluster's server called invalid.
#[derive(Clone, Debug, PartialEq)]
pub struct InvalidValue {
    pub container: String,
    pub field: String,
    pub value: Digest,
}

pub fn name(entry: &RawValue) -> String {
    serde_json::from_str::<ListEntry>(entry.get()).unwrap_or_default().name
}

pub fn members(entry: &RawValue) -> Members<'_> {
    let members: BTreeMap<String, &RawValue> = serde_json::from_str(entry.get()).unwrap_or_default();
    members.into_iter().map(|(name, value)| (name, Cow::Borrowed(value))).collect()
}

pub fn entries<'a>(status: &'a Status, field: &str) -> Vec<&'a RawValue> {
    status.field(field).unwrap_or_default()
}

impl InvalidValue {
    /// The value in `sent` at a path such as `status.containerStatuses[0].user.linux.uid`.
    pub fn at(path: &str, sent: &Status) -> Option<Self> {
        let (list, rest) = path.strip_prefix("status.")?.split_once('[')?;
        let (index, rest) = rest.split_once("].")?;
        let field = rest.split(['.', '[']).next()?;
        // A container's state is refused for the transition, not the value. `Update::without` handles that case.
        if !LISTS.contains(&list) || matches!(field, "name" | "state") {
            return None;
        }
        let entry = *entries(sent, list).get(index.parse::<usize>().ok()?)?;
        let value = Digest::of(members(entry).get(field)?.get());
        Some(Self { container: name(entry), field: field.to_owned(), value })
    }

    pub fn is_held_by(&self, status: &Status) -> bool {
        let mut containers = LISTS.into_iter().flat_map(|list| entries(status, list));
        let container =
            containers.find(|entry| name(entry) == self.container).map(members).unwrap_or_default();
        container.get(&self.field).is_some_and(|value| Digest::of(value.get()) == self.value)
    }

    pub fn is_of_the_same_field(&self, other: &Self) -> bool {
        self.container == other.container && self.field == other.field
    }
}
