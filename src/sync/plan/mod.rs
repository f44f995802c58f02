//! The planner: from two pods to the status that each should have. No I/O, no clock.
//!
//! ```text
//! Pair ─▶ ownership ─▶ up / down ─▶ wanted Status ─▶ Update (what differs) ─▶ patch
//! ```

mod beside_stock;
mod claims;
mod containers;
mod down;
mod generation;
mod history;
#[cfg(test)]
mod in_step_tests;
mod kubelet_text;
mod metadata_copy;
mod ownership;
#[cfg(test)]
mod ownership_tests;
#[cfg(test)]
mod properties;
mod ready_message;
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

pub use down::{MAX_CONDITIONS, MAX_TEXT_BYTES};
pub use history::History;
pub use metadata_copy::{MetadataCopy, USUAL_COPY};
pub use ownership::{Owner, is_custom};
pub use refusals::Refusal;
pub use rules::{Pattern, Rule, Rules};
pub use storable::Storable;
pub use up::KUBELETS_MOMENT;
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
    /// vcluster creates the host pod and binds the virtual pod. False under `--sole-writer`.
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
            Side::Virtual => Update::between(&self.virtual_pod.status, self.wanted_up(rules)?, storable),
            Side::Host if self.host_gone => None,
            Side::Host => down::update(self, rules.filter(|rules| !rules.upward_only)?, storable),
        }
    }

    /// `None` while the virtual pod is to keep the status that it has.
    fn wanted_up(&self, rules: Option<&Rules>) -> Option<Status> {
        let v = &self.virtual_pod;
        if self.awaits_binding() || self.is_outdated_run() {
            return None;
        }
        if !self.was_cut_short() {
            return Some(up::status(self, rules));
        }
        // While the host pod exists, vcluster may yet delete the virtual pod in step with it.
        if !self.host_gone || v.status.is_finished() {
            return None;
        }
        stranded::fail(up::status(self, rules), v, &self.history)
    }

    /// Stock vcluster binds the virtual pod before it copies any status of a bound host pod. Controllers rely on that:
    /// an endpoint that is made for a pod without a node never gets one.
    fn awaits_binding(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        self.beside_vcluster && h.bound && !v.bound && !v.is_terminating() && !self.host_gone
    }

    /// vcluster may have made another host pod in place of one that has gone, and the virtual pod follows that one.
    pub fn is_outdated_run(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        let may_get_another = !v.has_started() && !v.is_terminating() && !h.status.is_finished();
        self.host_gone && self.beside_vcluster && (may_get_another || up::is_another_run(self))
    }

    /// The virtual pod may need no write although its status is not from this version of the host pod.
    pub fn is_held_back(&self) -> bool {
        let progress = |pod: &Pod| (pod.has_started(), pod.status.is_ready(), pod.status.is_finished());
        self.host_gone || progress(&self.virtual_pod) != progress(&self.host_pod)
    }

    /// The virtual pod has yet to get its start time or its end. vcluster acts on both, so the plugin writes them.
    pub fn needs_first_or_final_status(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        let awaits_start = !v.has_started() && !v.is_terminating();
        !v.status.is_finished() && (awaits_start || h.status.is_finished())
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
