//! Container and volume statuses, less the containers, volumes and devices that the host injected, and less the free
//! text of the host's drivers.

use std::borrow::Cow;

use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::{
    Pair,
    container_lists::{InvalidValue, LISTS, ListEntry, entries, members, name},
};
use crate::sync::pod::{Declared, Digest, Status};

const VOLUME_HEALTH: &str = "volumeHealth";

pub(super) fn translate(pair: &Pair, status: &mut Status) {
    let declared = &pair.virtual_pod.declared;
    for (field, names) in lists(declared) {
        let translated = entries(&pair.host_pod.status, field).into_iter().filter_map(|raw| {
            let entry: ListEntry = serde_json::from_str(raw.get()).ok()?;
            names.contains(&entry.name).then(|| translate_entry(pair, field, raw, &entry))
        });
        status.set_list(field, &translated.collect::<Vec<_>>());
    }
    let mut volumes = entries(&pair.host_pod.status, VOLUME_HEALTH);
    volumes.retain(|volume| declared.volumes.contains(&name(volume)));
    let volumes: Vec<_> =
        volumes.into_iter().map(|volume| without_messages(volume, "healthConditions")).collect();
    status.set_list(VOLUME_HEALTH, &volumes);

    // These are sums over all containers, unless the pod has resources of its own.
    let has_injected =
        lists(&pair.host_pod.declared).zip(lists(declared)).any(|(host, own)| host.1.len() > own.1.len());
    if has_injected && !declared.mutable.has_pod_resources() {
        status.set_field("resources", None);
        status.set_field("allocatedResources", None);
    }
}

/// `entry`, with no `message` in the items of its member `reports`.
fn without_messages<'a>(entry: &'a RawValue, reports: &str) -> Cow<'a, RawValue> {
    let mut value: Value = entry.get().parse().unwrap_or_default();
    let items = value.get_mut(reports).and_then(Value::as_array_mut).into_iter().flatten();
    let removed = items.filter_map(|item| item.as_object_mut()?.remove("message")).count();
    to_raw_value(&value).ok().filter(|_| removed > 0).map_or(Cow::Borrowed(entry), Cow::Owned)
}

/// Leaves each of the virtual pod's own containers as the host reports it.
pub(super) fn drop_injected(declared: &Declared, status: &mut Status) {
    for (field, names) in lists(declared) {
        let mut own: Vec<Box<RawValue>> = status.field(field).unwrap_or_default();
        own.retain(|container| names.contains(&name(container)));
        status.set_list(field, &own);
    }
}

/// Each list of container statuses, with the names that belong in it.
fn lists(declared: &Declared) -> impl Iterator<Item = (&'static str, &Vec<String>)> {
    LISTS.into_iter().zip([&declared.init_containers, &declared.containers, &declared.ephemeral_containers])
}

/// `device` is a resource's name, or `claim:<claim>` with an optional `/<request>`.
fn asks_for(declared: &Declared, container: &str, device: &str) -> bool {
    match device.strip_prefix("claim:").and_then(|rest| rest.split('/').next()) {
        Some(claim) => declared.resource_claims.iter().any(|declared| declared == claim),
        None => declared.mutable.requests(container, device),
    }
}

/// Keeps the host's JSON text if nothing is left out, since equal text is compared without being parsed.
fn translate_entry<'a>(pair: &Pair, field: &str, raw: &'a RawValue, entry: &ListEntry) -> Cow<'a, RawValue> {
    let declared = &pair.virtual_pod.declared;
    let mounts = entry.volume_mounts.iter().filter(|mount| declared.volumes.contains(&name(mount)));
    let mounts: Vec<_> = mounts.map(|mount| Cow::Borrowed(*mount)).collect();
    let devices = entry
        .allocated_resources_status
        .iter()
        .filter(|device| asks_for(declared, &entry.name, &name(device)));
    let devices: Vec<_> = devices.map(|device| without_messages(device, "resources")).collect();
    let invalid_values: Vec<_> =
        pair.history.invalid_values().filter(|invalid| invalid.container == entry.name).collect();
    let whole_devices = devices.iter().filter(|device| matches!(device, Cow::Borrowed(_))).count();
    let untouched =
        mounts.len() == entry.volume_mounts.len() && whole_devices == entry.allocated_resources_status.len();
    if untouched && invalid_values.is_empty() {
        return Cow::Borrowed(raw);
    }

    let mut wanted = members(raw);
    for (member, kept) in [("volumeMounts", mounts), ("allocatedResourcesStatus", devices)] {
        wanted.remove(member);
        if !kept.is_empty()
            && let Ok(kept) = to_raw_value(&kept)
        {
            wanted.insert(member.to_owned(), Cow::Owned(kept));
        }
    }
    let current = entries(&pair.virtual_pod.status, field).into_iter().find(|raw| name(raw) == entry.name);
    let mut current = current.map(members).unwrap_or_default();
    for InvalidValue { field, value, .. } in invalid_values {
        if wanted.get(field).is_some_and(|wanted| Digest::of(wanted.get()) == *value) {
            wanted.remove(field);
            wanted.extend(current.remove_entry(field));
        }
    }
    to_raw_value(&wanted).map_or(Cow::Borrowed(raw), Cow::Owned)
}
