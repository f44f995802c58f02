//! What the host pod should have: the tenant's conditions, within limits.

use std::collections::{BTreeMap, BTreeSet};

use super::{Owner, Pair, Rules, distinct, ownership::Owners};
use crate::pod::{Condition, Pod, Status};

/// With [`MAX_TEXT_BYTES`], keeps a tenant from filling the host pod until the kubelet cannot write.
pub const MAX_CONDITIONS: usize = 64;
pub const MAX_TEXT_BYTES: usize = 4096;

/// What a tenant wrote that does not reach the host as written.
#[derive(Debug, Default, PartialEq)]
pub struct Withheld {
    pub reserved: Vec<String>,
    pub over_limit: usize,
    pub text_cut: bool,
}

pub(super) fn status(pair: &Pair, rules: &Rules) -> Status {
    let owners = pair.owners(rules);
    let host = &pair.host_pod;
    let copies = tenant_conditions(pair, &owners).into_iter().take(MAX_CONDITIONS).map(cut).collect();
    let conditions = merge_conditions(host, copies, |kind| match owners.get(kind) {
        Some(Owner::Withdrawn) => true,
        // Not among the copies, so it has fallen over the limit.
        Some(Owner::Tenant) => host.authors.syncer_created(kind),
        _ => false,
    });
    Status { conditions, fields: host.status.fields.clone() }
}

/// The host pod's conditions with `copies` put in and the `removed` types taken out.
/// What stays keeps its place, so that a write disturbs nothing that it need not.
fn merge_conditions(host: &Pod, copies: Vec<Condition>, removed: impl Fn(&str) -> bool) -> Vec<Condition> {
    let index: BTreeMap<String, usize> =
        copies.iter().enumerate().map(|(index, copy)| (copy.kind.clone(), index)).collect();
    let mut copies: Vec<_> = copies.into_iter().map(Some).collect();
    // API servers put the old generation back when a write clears it, so that is not attempted.
    let received = |copy: Condition, current: i64| {
        let generation = if copy.observed_generation > 0 { copy.observed_generation } else { current };
        Condition { observed_generation: generation.min(host.generation), ..copy }
    };
    let mut merged = Vec::new();
    for current in &host.status.conditions {
        match index.get(&current.kind) {
            Some(&index) => {
                merged.extend(copies[index].take().map(|copy| received(copy, current.observed_generation)));
            }
            None if removed(&current.kind) => {}
            None => merged.push(current.clone()),
        }
    }
    merged.extend(copies.into_iter().flatten().map(|copy| received(copy, 0)));
    merged
}

/// Readiness gates first, then in the virtual pod's order.
fn tenant_conditions<'a>(pair: &'a Pair, owners: &Owners) -> Vec<&'a Condition> {
    let gates: BTreeSet<_> = pair.virtual_pod.declared.readiness_gates.iter().collect();
    let mut conditions: Vec<_> = owned_on_virtual(pair, owners, Owner::Tenant).collect();
    conditions.sort_by_key(|condition| !gates.contains(&condition.kind));
    conditions
}

fn owned_on_virtual<'a>(
    pair: &'a Pair,
    owners: &Owners,
    owner: Owner,
) -> impl Iterator<Item = &'a Condition> {
    distinct(&pair.virtual_pod.status).filter(move |c| owners.get(c.kind.as_str()) == Some(&owner))
}

/// Most control characters count as the six bytes that they take in a request, which has a limit too.
fn cut_at(text: &str) -> Option<usize> {
    let mut bytes = 0;
    let mut over = |c: char| {
        bytes += if c < ' ' && !"\n\r\t".contains(c) { 6 } else { c.len_utf8() };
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

impl Withheld {
    pub fn hit_a_limit(&self) -> bool {
        self.over_limit > 0 || self.text_cut
    }
}

impl Pair {
    /// Spares ordinary pods the cost of [`Self::withheld`].
    pub fn may_exceed_limits(&self) -> bool {
        let conditions = &self.virtual_pod.status.conditions;
        conditions.len() > MAX_CONDITIONS || conditions.iter().any(too_long)
    }

    pub fn withheld(&self, rules: &Rules) -> Withheld {
        let owners = self.owners(rules);
        let conditions = tenant_conditions(self, &owners);
        Withheld {
            reserved: owned_on_virtual(self, &owners, Owner::Reserved).map(|c| c.kind.clone()).collect(),
            over_limit: conditions.len().saturating_sub(MAX_CONDITIONS),
            text_cut: conditions.iter().take(MAX_CONDITIONS).any(|condition| too_long(condition)),
        }
    }
}
