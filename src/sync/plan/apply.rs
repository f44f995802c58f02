//! When a write to the host pod is a server-side apply, and which fields the apply states.
//!
//! The record of an apply is never merged, so it proves for good that a condition is ours. But an apply costs the
//! server up to a third more than a patch. So a condition is created by an apply, and changed by patches until the
//! pod's records are at risk. An apply that only restates what the pod has is a *pin*.

use std::{collections::BTreeMap, fmt::Write};

use serde::Serialize;

use super::{Owner, ownership::Owners};
use crate::sync::pod::{Author, Condition, Json, Parts, Pod, Side, Status};

/// An empty reason or message is not stated. Our record would hold that field even after the condition's removal,
/// and a host controller's apply would conflict with it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct AppliedCondition<'a> {
    r#type: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_probe_time: Option<Option<&'a str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    last_transition_time: Option<Option<&'a str>>,
    /// An apply fails on a field that the server does not know. A server without this field has no pod generations.
    #[serde(skip_serializing_if = "Option::is_none")]
    observed_generation: Option<i64>,
}

impl<'a> AppliedCondition<'a> {
    fn of(condition: &'a Condition, parts: Parts) -> Self {
        let has = |part| parts.contains(part);
        let generation = condition.observed_generation;
        Self {
            r#type: &condition.type_,
            status: has(Parts::STATUS).then_some(&condition.status),
            reason: (has(Parts::REASON) && !condition.reason.is_empty()).then_some(&condition.reason),
            message: (has(Parts::MESSAGE) && !condition.message.is_empty()).then_some(&condition.message),
            last_probe_time: has(Parts::LAST_PROBE_TIME).then_some(condition.last_probe_time.as_deref()),
            last_transition_time: has(Parts::LAST_TRANSITION_TIME)
                .then_some(condition.last_transition_time.as_deref()),
            observed_generation: (has(Parts::OBSERVED_GENERATION) && generation > 0).then_some(generation),
        }
    }
}

/// The conditions to apply so that `host` has `wanted`. `None` if a patch will do, or if only a patch can.
pub(super) fn conditions(host: &Pod, wanted: &Status, owners: &Owners) -> Option<Json> {
    let authors = &host.authors;
    let mut unvisited: BTreeMap<_, _> = host.status.conditions.iter().map(|c| (&c.type_, c)).collect();
    // An apply would join two conditions of one type.
    if unvisited.len() < host.status.conditions.len() {
        return None;
    }
    let mut stated = Vec::new();
    let mut is_needed = false;
    for condition in &wanted.conditions {
        let type_ = &condition.type_;
        let current = unvisited.remove(type_);
        let is_changed = current != Some(condition);
        let is_ours = owners.get(type_.as_str()) == Some(&Owner::Tenant)
            && (current.is_none() || authors.of(type_, Side::Host) == Author::Syncer);
        let has_unknown_fields = condition.unknown.is_some() || current.is_some_and(|c| c.unknown.is_some());
        let cannot_clear = |part, text: &str| text.is_empty() && authors.updated(type_).contains(part);
        let needs_patch = !is_ours
            || has_unknown_fields
            || cannot_clear(Parts::REASON, &condition.reason)
            || cannot_clear(Parts::MESSAGE, &condition.message);
        if is_changed && needs_patch {
            return None;
        }
        if is_ours {
            // Where the host is a vcluster too, only an apply tells our conditions from those of the host's syncer.
            let is_at_risk = authors.are_crowded || authors.is_recalled(type_) || authors.syncer_set_phase;
            is_needed |= current.is_none() || (is_at_risk && (is_changed || !authors.is_pinned(type_)));
            stated.push(AppliedCondition::of(condition, Parts::ALL));
        } else if authors.applied(type_).contains(Parts::TYPE) {
            // The server removes what an apply no longer states, even a condition that the host has taken over. To
            // state more than our record holds would hide which fields the host wrote.
            stated.push(AppliedCondition::of(condition, authors.applied(type_)));
        }
    }
    // An apply cannot remove a condition that another record also holds.
    (is_needed && unvisited.is_empty()).then(|| Json::of(&stated))
}

/// JSON allows these characters. A server reads an apply as YAML, which refuses them or takes them for line ends.
pub(super) fn needs_yaml_escape(character: char) -> bool {
    matches!(character, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// The UID and the resource version make the apply fail on any other version of the pod.
pub(super) fn body(pod: &Pod, conditions: &Json) -> String {
    let [name, uid] = [&pod.id.name, &pod.id.uid].map(Json::of);
    let mut body = format!(
        r#"{{"apiVersion":"v1","kind":"Pod","metadata":{{"name":{},"uid":{},"resourceVersion":"{}"}},"status":{{"conditions":"#,
        name.text(),
        uid.text(),
        pod.resource_version
    );
    for character in conditions.text().chars() {
        if needs_yaml_escape(character) {
            write!(body, r"\u{:04x}", u32::from(character)).ok();
        } else {
            body.push(character);
        }
    }
    body + "}}"
}
