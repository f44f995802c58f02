//! The planner: from two pods to the status that each should have. No I/O, no clock.
//!
//! ```text
//! Pair ─▶ ownership ─▶ up / down ─▶ wanted Status ─▶ Update (what differs) ─▶ patch
//! ```

mod down;
mod ownership;
#[cfg(test)]
mod properties;
mod storable;
#[cfg(test)]
mod tests;
mod up;
mod update;

use std::collections::{BTreeMap, BTreeSet};

pub use down::{MAX_CONDITIONS, MAX_TEXT_BYTES};
pub use ownership::{Owner, Pattern, Rules};
pub use storable::Storable;
pub use update::{Subject, Update};

use crate::pod::{Condition, Pod, Side, Status};

/// Host resource claims by name, each with its virtual name if it has one.
pub type ClaimNames = BTreeMap<String, Option<String>>;

/// A virtual pod and the host pod that it runs as.
#[derive(Clone, Debug)]
pub struct Pair {
    pub virtual_pod: Pod,
    pub host_pod: Pod,
    /// The host pod is deleted: this is its last status.
    pub host_gone: bool,
    pub claims: ClaimNames,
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
    pub fn plan(&self, target: Side, rules: &Rules, storable: &Storable) -> Option<Update> {
        let wanted = match target {
            Side::Virtual => up::status(self, rules),
            Side::Host if self.host_gone => return None,
            Side::Host => down::status(self, rules),
        };
        Update::between(&self.pod(target).status, wanted, storable)
    }
}

/// The `observedGeneration` for a receiving pod, which counts generations by itself.
/// API servers put the old value back when a write clears it, so that is not attempted.
fn observed_generation(source: i64, current: i64, receiver: &Pod) -> i64 {
    if source > 0 { source } else { current }.min(receiver.generation)
}

/// The receiver's conditions with `copies` put in and the `removed` types taken out.
/// What stays keeps its place, so that a write disturbs nothing that it need not.
fn merge_conditions(
    receiver: &Pod,
    copies: Vec<Condition>,
    removed: impl Fn(&str) -> bool,
) -> Vec<Condition> {
    let index: BTreeMap<String, usize> =
        copies.iter().enumerate().map(|(index, copy)| (copy.kind.clone(), index)).collect();
    let mut copies: Vec<_> = copies.into_iter().map(Some).collect();
    let received = |mut copy: Condition, current: i64| {
        copy.observed_generation = observed_generation(copy.observed_generation, current, receiver);
        copy
    };
    let mut merged = Vec::new();
    for current in &receiver.status.conditions {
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

/// Each type once, as the kubelet reads a list that repeats one.
fn distinct(status: &Status) -> impl Iterator<Item = &Condition> {
    let mut seen = BTreeSet::new();
    status.conditions.iter().filter(move |condition| seen.insert(&condition.kind))
}
