//! Who owns a condition. docs/ownership.md has the same table.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;
use wildmatch::WildMatch;

use super::Pair;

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

pub(super) fn is_custom(kind: &str) -> bool {
    kind != DISRUPTION && !BUILT_IN.contains(&kind)
}

/// A condition type, or a glob over types.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(WildMatch);

impl Pattern {
    pub fn matches(&self, kind: &str) -> bool {
        self.0.matches(kind)
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.0.to_string()
    }
}

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./*?".contains(c);
        if text.is_empty() || !text.chars().all(allowed) || text.matches('/').count() > 1 {
            return Err("write a condition type such as example.com/ready, or a glob with * and ? \
                        such as 'example.com/*'");
        }
        Ok(Self(WildMatch::new(text)))
    }
}

/// Stored on the Lease. A rule that a later release adds makes the whole unreadable here, as it should.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rules {
    pub host_conditions: Vec<Pattern>,
    pub reserved_conditions: Vec<Pattern>,
    pub upward_only: bool,
    /// The others are not known, so only what none of them affects is copied.
    #[serde(skip)]
    pub unknown: bool,
}

impl Rules {
    pub fn unknown() -> Self {
        Self { unknown: true, ..Self::default() }
    }
}

/// The rows of the ownership table, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum Owner {
    BuiltIn,
    Disruption,
    Undecided,
    HostShared,
    HostGate,
    Leaked,
    Reserved,
    Tenant,
    Withdrawn,
    HostOnly,
}

impl Owner {
    pub fn goes_up(self) -> bool {
        matches!(self, Self::BuiltIn | Self::Disruption | Self::HostShared | Self::HostGate)
    }
}

pub type Owners<'a> = BTreeMap<&'a str, Owner>;

impl Pair {
    /// For people: a gate that nobody has set yet is the tenant's to set.
    pub fn shown_owner(&self, kind: &str, owner: Owner) -> Owner {
        let is_unset = self.virtual_pod.has_gate(kind) && self.host_pod.status.condition(kind).is_none();
        if owner == Owner::HostOnly && is_unset { Owner::Tenant } else { owner }
    }

    /// The owner of every condition type on either pod, and of every readiness gate.
    pub fn owners(&self, rules: &Rules) -> Owners<'_> {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        // Sets, because a tenant can have thousands of conditions.
        let on_virtual: BTreeSet<_> = v.status.conditions.iter().map(|c| c.kind.as_str()).collect();
        let [virtual_gates, host_gates] = [v, h]
            .map(|pod| pod.declared.readiness_gates.iter().map(String::as_str).collect::<BTreeSet<_>>());
        let matches = |patterns: &[Pattern], kind| patterns.iter().any(|pattern| pattern.matches(kind));

        let owner = |kind| {
            if BUILT_IN.contains(&kind) {
                return Owner::BuiltIn;
            }
            let pushed = h.authors.syncer_created(kind);
            let present = on_virtual.contains(kind);
            let mere_copy = present && !pushed && v.authors.only_syncers_wrote(kind);
            let only_the_hosts = !present && !pushed && h.status.condition(kind).is_some();
            let reserved = || matches(&rules.reserved_conditions, kind);
            if kind == DISRUPTION {
                Owner::Disruption
            } else if rules.unknown {
                Owner::Undecided
            } else if matches(&rules.host_conditions, kind) {
                Owner::HostShared
            } else if virtual_gates.contains(kind) && (mere_copy || only_the_hosts) && !reserved() {
                Owner::HostGate
            } else if mere_copy {
                Owner::Leaked
            } else if reserved() || (host_gates.contains(kind) && !virtual_gates.contains(kind)) {
                Owner::Reserved
            } else if present {
                Owner::Tenant
            } else if pushed {
                Owner::Withdrawn
            } else {
                Owner::HostOnly
            }
        };

        let conditions = v.status.conditions.iter().chain(&h.status.conditions);
        let gates = virtual_gates.iter().chain(&host_gates).copied();
        let mut owners = Owners::new();
        for kind in conditions.map(|condition| condition.kind.as_str()).chain(gates) {
            owners.entry(kind).or_insert_with(|| owner(kind));
        }
        owners
    }
}
