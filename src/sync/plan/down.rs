//! What the host pod should have: the tenant's conditions, within limits, and a receipt for them.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Difference, MAX_CONDITIONS, MAX_TEXT_BYTES, Pair, Rules, Storable, Update,
    ownership::{self, Owner, Owners},
};
use crate::sync::{
    Pod, Side,
    pod::{Author, Condition, RECEIPT, Receipt, Status},
};

/// How much of a tenant's conditions the limits keep from reaching the host pod.
#[derive(Debug, PartialEq)]
pub struct Withheld {
    pub over_limit: usize,
    pub text_cut: bool,
}

pub(super) fn update(pair: &Pair, rules: &Rules, storable: &Storable) -> Option<Update> {
    let host = &pair.host_pod;
    let owners = ownership::of(pair, Some(rules));
    let mut update = Update::between(&host.status, status(pair, &owners), storable)?;
    update
        .differences
        .retain(|difference| !matches!(difference, Difference::Condition(type_) if type_ == RECEIPT));
    // A receipt must not go on naming what the host has taken over, since the host may write that very value one day.
    let names_too_much = !Receipt::in_status(&host.status).is_part_of(&Receipt::in_status(&update.wanted));
    // A push that has no receipt gets one with the next change, so that an upgrade does not write every pod. That can
    // wait only while the pod's records show who pushed.
    let is_at_risk = host.authors.are_crowded && !host.status.is_finished();
    (!update.differences.is_empty() || !update.unconfirmed.is_empty() || names_too_much || is_at_risk)
        .then_some(update)
}

pub(super) fn status(pair: &Pair, owners: &Owners) -> Status {
    let host = &pair.host_pod;
    let mut copies: Vec<_> =
        tenant_conditions(pair, owners).into_iter().take(MAX_CONDITIONS).map(cut).collect();
    copies.extend(Receipt::of(&host.id.uid, &copies).condition());
    let conditions = merge_conditions(host, copies, |type_| match owners.get(type_) {
        Some(Owner::Withdrawn | Owner::Revoked) => true,
        // A tenant's condition that is not among the copies is over the limit.
        Some(Owner::Tenant) => host.authors.of(type_, Side::Host) == Author::Syncer,
        _ => type_ == RECEIPT,
    });
    Status { conditions, fields: host.status.fields.clone() }
}

/// The host pod's conditions with `copies` put in and the `removed` types taken out. Each remaining condition keeps its
/// place, so that a write changes as little as possible.
fn merge_conditions(host: &Pod, copies: Vec<Condition>, removed: impl Fn(&str) -> bool) -> Vec<Condition> {
    let index: BTreeMap<String, usize> =
        copies.iter().enumerate().map(|(index, copy)| (copy.type_.clone(), index)).collect();
    let mut copies: Vec<_> = copies.into_iter().map(Some).collect();
    // API servers put the old generation back when a write clears the field, so the field is never cleared.
    let received = |copy: Condition, current: i64| {
        let generation = if copy.observed_generation > 0 { copy.observed_generation } else { current };
        Condition { observed_generation: generation.min(host.generation), ..copy }
    };
    let mut merged = Vec::new();
    for current in &host.status.conditions {
        match index.get(&current.type_) {
            Some(&index) => {
                merged.extend(copies[index].take().map(|copy| received(copy, current.observed_generation)));
            }
            None if removed(&current.type_) => {}
            None => merged.push(current.clone()),
        }
    }
    merged.extend(copies.into_iter().flatten().map(|copy| received(copy, 0)));
    merged
}

/// Readiness gates first, then in the virtual pod's order.
fn tenant_conditions<'a>(pair: &'a Pair, owners: &Owners) -> Vec<&'a Condition> {
    let gates: BTreeSet<_> = pair.virtual_pod.declared.readiness_gates.iter().collect();
    let mut conditions: Vec<_> = pair.virtual_pod.status.distinct_conditions().collect();
    conditions.retain(|condition| owners.get(condition.type_.as_str()) == Some(&Owner::Tenant));
    conditions.sort_by_key(|condition| !gates.contains(&condition.type_));
    conditions
}

/// Where to cut an overlong `text`. Most control characters count as the six bytes that they take in a request.
fn cut_at(text: &str) -> Option<usize> {
    let mut bytes = 0;
    let mut over = |c: char| {
        let is_escaped = c < ' ' && !"\n\r\t".contains(c);
        bytes += if is_escaped { 6 } else { c.len_utf8() };
        bytes > MAX_TEXT_BYTES
    };
    text.char_indices().find(|(_, c)| over(*c)).map(|(at, _)| at)
}

fn cut(condition: &Condition) -> Condition {
    let mut copy = condition.clone();
    for text in [&mut copy.status, &mut copy.reason, &mut copy.message] {
        text.truncate(cut_at(text).unwrap_or(text.len()));
    }
    copy
}

fn too_long(condition: &Condition) -> bool {
    [&condition.status, &condition.reason, &condition.message].iter().any(|text| cut_at(text).is_some())
}

/// `None` if the tenant's conditions are within the limits.
pub fn withheld(pair: &Pair, rules: &Rules) -> Option<Withheld> {
    // Most pods are spared the work of finding the owners.
    let all = &pair.virtual_pod.status.conditions;
    if all.len() <= MAX_CONDITIONS && !all.iter().any(too_long) {
        return None;
    }
    let conditions = tenant_conditions(pair, &ownership::of(pair, Some(rules)));
    let over_limit = conditions.len().saturating_sub(MAX_CONDITIONS);
    let text_cut = conditions.into_iter().take(MAX_CONDITIONS).any(too_long);
    (over_limit > 0 || text_cut).then_some(Withheld { over_limit, text_cut })
}
