//! What the hooks do to a pod. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer};
use serde_json::value::{RawValue, to_raw_value};

use super::memory::{Memory, Version};
use crate::pod::Side;

pub const HOOKS: [&str; 4] = ["GetVirtual", "GetPhysical", "UpdateVirtual", "UpdatePhysical"];

/// vcluster needs the phase for node capacity, and the start time so as not to run a pod twice.
const VISIBLE: [&str; 3] = ["phase", "startTime", "qosClass"];

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    /// Without the parser's own words, which may quote the pod.
    #[error("pod-status-syncer: the object is not a pod in JSON")]
    Malformed,
    #[error("pod-status-syncer: the status of this version of the pod is not known; read the pod again")]
    Forgotten,
}

impl From<serde_json::Error> for HookError {
    fn from(_: serde_json::Error) -> Self {
        Self::Malformed
    }
}

type Fields<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    #[serde(default)]
    uid: String,
    #[serde(default)]
    resource_version: String,
}

/// Returns the changed pod, or `None` to leave it as it is.
pub fn mutate(memory: &mut Memory, hook: &str, object: &str) -> Result<Option<String>, HookError> {
    let (reading, side) = match hook {
        "GetVirtual" => (true, Side::Virtual),
        "GetPhysical" => (true, Side::Host),
        "UpdateVirtual" => (false, Side::Virtual),
        "UpdatePhysical" => (false, Side::Host),
        _ => return Ok(None),
    };
    let mut pod: Fields = serde_json::from_str(object)?;
    let Metadata { uid, resource_version } =
        serde_json::from_str(pod.get("metadata").ok_or(HookError::Malformed)?.get())?;
    // Metadata alone was read or is patched: there is no status to hide, or to lose.
    if !pod.contains_key("status") && !pod.contains_key("spec") {
        return Ok(None);
    }
    if uid.is_empty() || resource_version.is_empty() {
        return Err(HookError::Malformed);
    }
    let version = Version { side, uid, resource_version };
    let given = pod.get("status").map(|status| status.get()).filter(|text| *text != "null").unwrap_or("{}");
    let current: Fields = serde_json::from_str(given)?;

    let wanted = if reading {
        memory.remember(version, given);
        let mut visible = current.clone();
        visible.retain(|name, _| VISIBLE.contains(&name.as_str()));
        visible
    } else {
        serde_json::from_str(memory.recall(&version).ok_or(HookError::Forgotten)?)?
    };
    let status = to_raw_value(&Overwrite { current: &current, wanted: &wanted })?;
    pod.insert("status".to_owned(), &status);
    Ok(Some(serde_json::to_string(&pod)?))
}

/// JSON that leaves `wanted` when Go decodes it over `current`, as vcluster does with our reply.
struct Overwrite<'a> {
    current: &'a Fields<'a>,
    wanted: &'a Fields<'a>,
}

impl Serialize for Overwrite<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        use serde::ser::SerializeMap;
        let mut map = serializer.serialize_map(None)?;
        for (name, current) in self.current {
            let wanted = self.wanted.get(name);
            match current.get().bytes().next() {
                _ if wanted.is_some_and(|wanted| wanted.get() == current.get()) => {}
                // Go would merge into the old elements, so the key comes twice: first to drop them.
                Some(b'[' | b'{') => map.serialize_entry(name, &())?,
                _ if wanted.is_some() => {}
                // Null clears a pointer such as a time, but leaves a plain string or number as it is.
                Some(b'"') if !name.ends_with("Time") => map.serialize_entry(name, "")?,
                Some(b'-' | b'0'..=b'9') => map.serialize_entry(name, &0)?,
                Some(b't') => map.serialize_entry(name, &false)?,
                _ => map.serialize_entry(name, &())?,
            }
        }
        self.wanted.iter().try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        map.end()
    }
}
