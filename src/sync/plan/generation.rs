//! Translates `observedGeneration`. The two pods count generations apart, so their specs decide:
//! the virtual pod's generation is observed once the host pod holds its edits, and is itself observed.
//!
//! Rollouts and `kubectl wait` act on the result. So an edit counts as held by the host pod only with proof.

use super::{Pair, up::OBSERVED_GENERATION};
use crate::sync::pod::{Digest, FieldValue, Pod};

/// After more unobserved edits of one field than this, the oldest values are forgotten.
const EARLIER_VALUES_KEPT: usize = 8;

/// The edits of a virtual pod that were seen since its generation was last observed.
#[derive(Clone, Debug, Default)]
pub(super) struct Edits {
    /// No generation was missed, so a field that is not listed differs only by translation.
    complete: bool,
    list: Vec<Edit>,
}

#[derive(Clone, Debug)]
struct Edit {
    field: Digest,
    /// A host pod that has one of these values is behind.
    earlier: Vec<Option<FieldValue>>,
    /// The host pod's value when the last edit was seen.
    on_host: Option<FieldValue>,
}

fn has_no_unobserved_edit(v: &Pod) -> bool {
    v.generation <= v.status.field(OBSERVED_GENERATION).unwrap_or(0).max(1)
}

impl Edits {
    /// Records a new version of the virtual pod. `before` and `h` are called only if needed.
    pub fn record(&mut self, v: &Pod, before: impl FnOnce() -> Option<Pod>, h: impl FnOnce() -> Option<Pod>) {
        if has_no_unobserved_edit(v) {
            *self = Self { complete: true, list: Vec::new() };
            return;
        }
        let Some(before) = before() else {
            self.complete = false;
            return;
        };
        if before.generation == v.generation {
            return;
        }
        self.complete &= v.generation.checked_sub(before.generation) == Some(1);
        let mut known = std::mem::take(&mut self.list);
        let h = h();
        for (field, value) in v.declared.mutable.iter() {
            let edit = known.extract_if(.., |edit| edit.field == field).next();
            let former = before.declared.mutable.get(field);
            if former == Some(value) {
                self.list.extend(edit);
                continue;
            }
            let on_host = h.as_ref().and_then(|h| h.declared.mutable.get(field));
            let mut earlier = edit.map(|edit| edit.earlier).unwrap_or_default();
            earlier.insert(0, former);
            self.complete &= earlier.len() <= EARLIER_VALUES_KEPT;
            earlier.truncate(EARLIER_VALUES_KEPT);
            self.list.push(Edit { field, earlier, on_host });
        }
    }
}

impl Edit {
    /// vcluster or the host may translate an image. Given every edit of the image, says whether `on_host` can only be
    /// the translation of `value`.
    fn is_translated_to(&self, value: FieldValue, on_host: Option<FieldValue>) -> bool {
        let Some(name) = value.image_name else { return false };
        let has_name = |image: &Option<FieldValue>| image.and_then(|image| image.image_name) == Some(name);
        let followed_the_only_edit =
            self.earlier.len() == 1 && self.on_host.is_some() && on_host != self.on_host;
        let has_the_new_name = has_name(&on_host) && !self.earlier.iter().any(has_name);
        followed_the_only_edit || has_the_new_name
    }
}

impl Pair {
    /// Why the virtual pod's latest edit is not observed yet. `None` if it is, or if the host reports no generations.
    pub fn why_edit_is_unobserved(&self) -> Option<&'static str> {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        if has_no_unobserved_edit(v) || v.is_terminating() || h.status.is_finished() {
            None
        } else if !self.edits_are_held() {
            Some("is not seen on the host pod: vcluster has not copied it, or the host has changed it")
        } else if h.status.field::<i64>(OBSERVED_GENERATION)? < h.generation {
            Some("is on the host pod, and the kubelet has not observed it yet")
        } else {
            None
        }
    }

    fn edits_are_held(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        if has_no_unobserved_edit(v) {
            return true;
        }
        // Deletion counts as a generation too.
        if v.is_terminating() && !h.is_terminating() {
            return false;
        }
        v.declared.mutable.iter().all(|(field, value)| self.edit_is_held(field, value))
    }

    fn edit_is_held(&self, field: Digest, value: FieldValue) -> bool {
        let (edits, on_host) = (&self.history.edits, self.host_pod.declared.mutable.get(field));
        if on_host == Some(value) {
            return true;
        }
        let Some(edit) = edits.list.iter().find(|edit| edit.field == field) else {
            return edits.complete || self.every_generation_was_copied();
        };
        if edit.earlier.contains(&on_host) {
            return false;
        }
        (edits.complete && edit.is_translated_to(value, on_host)) || self.every_generation_was_copied()
    }

    /// Where vcluster alone writes the host pod's spec, each host generation copies at least one edit.
    fn every_generation_was_copied(&self) -> bool {
        let edits = |pod: &Pod| pod.generation.saturating_sub(i64::from(pod.is_terminating()));
        self.host_pod.authors.vcluster_alone_wrote_spec && edits(&self.host_pod) == edits(&self.virtual_pod)
    }
}

pub(super) struct Generations {
    edits_held: bool,
    virtual_pod: i64,
    host_pod: i64,
}

impl Generations {
    pub fn of(pair: &Pair) -> Self {
        Self {
            edits_held: pair.edits_are_held(),
            virtual_pod: pair.virtual_pod.generation,
            host_pod: pair.host_pod.generation,
        }
    }

    /// What the virtual pod, which shows `current`, should show for the host's `observed`. API servers put the old
    /// value back when a write clears the field, so the field is never cleared.
    pub fn translate(&self, observed: i64, current: i64) -> i64 {
        let translated = if observed <= 0 {
            current
        } else if self.edits_held && observed >= self.host_pod {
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
