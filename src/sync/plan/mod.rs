//! The planner: from two pods to the status that each should have. No I/O, no clock.
//!
//! ```text
//! Pair ─▶ ownership ─▶ up / down ─▶ wanted Status ─▶ Update (what differs) ─▶ patch
//! ```

mod apply;
mod claims;
mod containers;
mod down;
pub mod final_status;
mod generation;
mod history;
#[cfg(test)]
mod in_step_tests;
mod ownership;
#[cfg(test)]
mod ownership_tests;
#[cfg(test)]
mod properties;
mod ready_message;
mod recall;
mod refusals;
mod rules;
mod storable;
pub mod stranded;
#[cfg(test)]
pub mod tests;
mod up;
mod update;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

pub use down::{MAX_CONDITIONS, MAX_TEXT_BYTES, Withheld};
pub use history::History;
pub use ownership::Owner;
pub use recall::{Sent, recall_authors};
pub use refusals::Refusal;
pub use rules::{Pattern, Rule, Rules};
pub use storable::Storable;
pub use update::{Patch, Subject, Update};

use crate::sync::pod::{Condition, Json, Pod, Side, Status};

/// Host resource claims by name, each with its virtual name if it has one.
pub type ClaimNames = BTreeMap<String, Option<String>>;

/// A virtual pod and the host pod that it runs as.
#[derive(Clone, Debug)]
pub struct Pair {
    pub virtual_pod: Pod,
    pub host_pod: Pod,
    /// The host pod is deleted, and `host_pod` holds its final status.
    pub host_gone: bool,
    pub claims: ClaimNames,
    pub history: History,
    /// vcluster binds the virtual pod once its own cache has the host pod. False under `--sole-writer`.
    pub beside_vcluster: bool,
}

impl Pair {
    pub fn pod(&self, side: Side) -> &Pod {
        match side {
            Side::Virtual => &self.virtual_pod,
            Side::Host => &self.host_pod,
        }
    }

    pub fn pod_mut(&mut self, side: Side) -> &mut Pod {
        match side {
            Side::Virtual => &mut self.virtual_pod,
            Side::Host => &mut self.host_pod,
        }
    }

    /// The write that `target` needs, if any.
    pub fn plan(&self, target: Side, rules: Option<&Rules>, storable: &Storable) -> Option<Update> {
        match target {
            Side::Virtual if self.end_is_a_disruption() => None,
            Side::Virtual => Update::between(&self.virtual_pod.status, up::status(self, rules), storable),
            Side::Host if self.host_gone || rules.is_some_and(|rules| rules.upward_only) => None,
            Side::Host => down::update(self, rules, storable),
        }
    }
}

/// The first condition of each type, which is the one that the kubelet reads.
fn distinct(status: &Status) -> impl Iterator<Item = &Condition> {
    let mut seen = BTreeSet::new();
    status.conditions.iter().filter(move |condition| seen.insert(&condition.type_))
}

/// Servers omit a list that is empty.
fn list(entries: &[impl Serialize]) -> Option<Json> {
    (!entries.is_empty()).then(|| Json::of(&entries))
}
