//! The planner: from two pods to the status that each should have. No I/O, no clock.
//!
//! ```text
//! Pair ─▶ ownership ─▶ up / down ─▶ wanted Status ─▶ Update (what differs) ─▶ patch
//! ```

pub mod beside_stock;
pub mod claims;
mod container_lists;
mod containers;
mod down;
mod edits;
pub mod generation;
mod history;
#[cfg(test)]
mod in_step_tests;
mod kubelet_text;
mod metadata_copy;
pub mod ownership;
#[cfg(test)]
mod ownership_tests;
mod pair;
#[cfg(test)]
mod properties;
mod ready_message;
pub mod refusals;
mod rules;
mod storable;
pub mod stranded;
#[cfg(test)]
pub mod tests;
mod up;
mod update;

pub use down::withheld;
pub use history::History;
pub use metadata_copy::{MetadataCopy, USUAL_COPY};
pub use ownership::Owner;
pub use pair::{ClaimNames, KUBELETS_MOMENT, Pair};
pub use rules::{MAX_CONDITIONS, MAX_TEXT_BYTES, Pattern, Rule, Rules};
pub use storable::Storable;
pub use update::{Difference, Patch, Update};

use crate::sync::Side;

impl Pair {
    /// The write that `target` needs, if any.
    pub fn plan(&self, target: Side, rules: Option<&Rules>, storable: &Storable) -> Option<Update> {
        match target {
            Side::Virtual => Update::between(&self.virtual_pod.status, up::wanted(self, rules)?, storable),
            Side::Host if self.host_gone => None,
            Side::Host => down::update(self, rules.filter(|rules| !rules.upward_only)?, storable),
        }
    }
}
