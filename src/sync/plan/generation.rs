//! Translates `observedGeneration`. The two pods count generations apart, so their specs decide:
//! the virtual pod's generation is observed once the host pod has its edits, and is itself observed.
//!
//! Rollouts and `kubectl wait` act on the result. So an edit counts as being on the host pod only with proof.

use super::{Pair, edits::has_no_unobserved_edit};
use crate::sync::pod::OBSERVED_GENERATION;

/// Why the virtual pod's latest edit is not observed yet. `None` if it is, or if the host reports no generations.
pub fn why_edit_is_unobserved(pair: &Pair) -> Option<&'static str> {
    let (v, h) = (&pair.virtual_pod, &pair.host_pod);
    if has_no_unobserved_edit(v) || v.is_terminating() || h.status.is_finished() {
        None
    } else if !pair.history.edits.are_on_host(v, h) {
        Some("is not seen on the host pod: vcluster has not copied it, or the host has changed it")
    } else if h.status.field::<i64>(OBSERVED_GENERATION)? < h.generation {
        Some("is on the host pod, and the kubelet has not observed it yet")
    } else {
        None
    }
}

pub(super) struct Generations {
    edits_are_on_host: bool,
    virtual_pod: i64,
    host_pod: i64,
}

impl Generations {
    pub fn of(pair: &Pair) -> Self {
        Self {
            edits_are_on_host: pair.history.edits.are_on_host(&pair.virtual_pod, &pair.host_pod),
            virtual_pod: pair.virtual_pod.generation,
            host_pod: pair.host_pod.generation,
        }
    }

    /// What the virtual pod, which shows `current`, should show for the host's `observed`. API servers put the old
    /// value back when a write clears the field, so the field is never cleared.
    pub fn translate(&self, observed: i64, current: i64) -> i64 {
        let translated = if observed <= 0 {
            current
        } else if self.edits_are_on_host && observed >= self.host_pod {
            self.virtual_pod
        } else {
            // Every host pod holds the first generation.
            current.max(1)
        };
        translated.min(self.virtual_pod)
    }
}

#[cfg(test)]
mod tests;
