//! Who owns a condition. docs/reference/rules.md has the same table.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use strum::IntoStaticStr;

use super::{Pair, Rule, Rules};
use crate::sync::{
    Pod, Side,
    pod::{Author, RECEIPT},
};

const BUILT_IN: [&str; 9] = [
    "Ready",
    "ContainersReady",
    "Initialized",
    "PodScheduled",
    "PodReadyToStartContainers",
    "PodResizePending",
    "PodResizeInProgress",
    "PodResizePreemptionDisabled",
    "AllContainersRestarting",
];
const DISRUPTION: &str = "DisruptionTarget";

fn is_built_in(type_: &str) -> bool {
    BUILT_IN.contains(&type_)
}

pub fn is_custom(type_: &str) -> bool {
    type_ != DISRUPTION && !is_built_in(type_)
}

/// The rows of the ownership table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Owner {
    BuiltIn,
    Disruption,
    /// The rules are not known.
    Undecided,
    Revoked,
    HostShared,
    Leaked,
    Reserved,
    Tenant,
    Withdrawn,
    HostGate,
    Refused,
    HostOnly,
}

impl Owner {
    pub fn goes_up(self) -> bool {
        matches!(self, Self::BuiltIn | Self::Disruption | Self::HostShared | Self::HostGate)
    }
}

pub type Owners<'a> = BTreeMap<&'a str, Owner>;

/// What one pod holds of one condition type.
#[derive(Clone, Copy)]
struct TypeOnPod {
    /// `None` if the pod has no such condition.
    author: Option<Author>,
    is_gate: bool,
}

/// One pod's condition types and gates. In sets, because a tenant can have thousands of each.
struct PodTypes<'a> {
    pod: &'a Pod,
    side: Side,
    conditions: BTreeSet<&'a str>,
    gates: BTreeSet<&'a str>,
}

impl<'a> PodTypes<'a> {
    fn of(pair: &'a Pair, side: Side) -> Self {
        let pod = pair.pod(side);
        let conditions = pod.status.conditions.iter().map(|condition| condition.type_.as_str()).collect();
        let gates = pod.declared.readiness_gates.iter().map(String::as_str).collect();
        Self { pod, side, conditions, gates }
    }

    fn get(&self, type_: &str) -> TypeOnPod {
        let author = self.conditions.contains(type_).then(|| self.pod.authors.of(type_, self.side));
        TypeOnPod { author, is_gate: self.gates.contains(type_) }
    }
}

/// The owner that `status` and `check` print: a gate that nobody has set yet is the tenant's to set.
pub fn shown(pair: &Pair, type_: &str, owner: Owner) -> Owner {
    let is_unset = pair.virtual_pod.has_gate(type_) && pair.host_pod.status.condition(type_).is_none();
    if owner == Owner::HostOnly && is_unset { Owner::Tenant } else { owner }
}

/// The owner of every condition type on either pod, and of every readiness gate. The receipt has none.
pub fn of<'a>(pair: &'a Pair, rules: Option<&Rules>) -> Owners<'a> {
    let [v, h] = Side::BOTH.map(|side| PodTypes::of(pair, side));
    let mut owners = Owners::new();
    let types = [&v.conditions, &h.conditions, &v.gates, &h.gates].into_iter().flatten();
    for type_ in types.filter(|type_| **type_ != RECEIPT) {
        owners.entry(type_).or_insert_with(|| {
            if *type_ == DISRUPTION {
                Owner::Disruption
            } else if is_built_in(type_) {
                Owner::BuiltIn
            } else if let Some(rules) = rules {
                custom_owner(pair, type_, rules.rule_for(type_), v.get(type_), h.get(type_))
            } else {
                Owner::Undecided
            }
        });
    }
    owners
}

/// Only the rule and the host pod decide whether the host pod may change. The virtual pod's records,
/// which a tenant can forge, decide no more than what becomes of the virtual pod's own condition.
fn custom_owner(pair: &Pair, type_: &str, rule: Option<Rule>, v: TypeOnPod, h: TypeOnPod) -> Owner {
    let host_authors = &pair.host_pod.authors;
    let is_reserved = rule == Some(Rule::Reserved) || (h.is_gate && !v.is_gate);
    let is_copy = v.author == Some(Author::Syncer)
        // For a reserved type the answer must not depend on the host pod, or a tenant could probe for the condition.
        && (is_reserved || h.author.is_some() || !may_be_from_an_inner_vcluster(pair, type_, v.is_gate));

    // Where the host is a vcluster too, its syncer brings the real host's conditions under the same managers.
    let may_be_from_outer_host = host_authors.syncer_set_phase && !host_authors.proves_a_push(type_);

    if is_reserved || rule == Some(Rule::Host) {
        let holds_tenants_value = h.author.is_some()
            && !may_be_from_outer_host
            && (h.author == Some(Author::Syncer) || host_authors.syncer_overwrote(type_));
        return if holds_tenants_value {
            Owner::Revoked
        } else if rule == Some(Rule::Host) {
            Owner::HostShared
        } else if is_copy {
            Owner::Leaked
        } else {
            Owner::Reserved
        };
    }

    let is_set_by_tenant = v.author.is_some() && !is_copy;
    if h.author == Some(Author::Syncer) && (is_set_by_tenant || !may_be_from_outer_host) {
        if v.author.is_some() { Owner::Tenant } else { Owner::Withdrawn }
    } else if is_set_by_tenant && (h.author.is_none() || rule == Some(Rule::Tenant)) {
        Owner::Tenant
    } else if v.is_gate && (is_copy || h.author.is_some()) {
        Owner::HostGate
    } else if is_copy {
        Owner::Leaked
    } else if is_set_by_tenant {
        Owner::Refused
    } else {
        Owner::HostOnly
    }
}

/// For a condition that a syncer wrote on the virtual pod, and that the host pod lacks. A nested vcluster writes
/// its tenant's conditions under the same manager that stock vcluster used for copies of the host's conditions.
fn may_be_from_an_inner_vcluster(pair: &Pair, type_: &str, is_gate: bool) -> bool {
    let authors = &pair.virtual_pod.authors;
    authors.vcluster_is_the_syncer_of(type_) && (is_gate || !authors.vcluster_set_a_field)
}
