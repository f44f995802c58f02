//! Which fields of a virtual pod's spec were edited, and whether the host pod has those edits yet.

use crate::sync::{
    Pod,
    pod::{Digest, FieldValue, OBSERVED_GENERATION},
};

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

pub(super) fn has_no_unobserved_edit(v: &Pod) -> bool {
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

    /// Whether there is proof that the host pod `h` has every edit of the virtual pod `v`.
    pub fn are_on_host(&self, v: &Pod, h: &Pod) -> bool {
        if has_no_unobserved_edit(v) {
            return true;
        }
        // Deletion counts as a generation too.
        if v.is_terminating() && !h.is_terminating() {
            return false;
        }
        v.declared.mutable.iter().all(|(field, value)| {
            let on_host = h.declared.mutable.get(field);
            match self.list.iter().find(|edit| edit.field == field) {
                _ if on_host == Some(value) => true,
                None => self.complete || every_generation_was_copied(v, h),
                Some(edit) if edit.earlier.contains(&on_host) => false,
                Some(edit) if self.complete && edit.is_translated_to(value, on_host) => true,
                Some(_) => every_generation_was_copied(v, h),
            }
        })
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

/// Where vcluster alone writes the host pod's spec, each host generation copies at least one edit.
fn every_generation_was_copied(v: &Pod, h: &Pod) -> bool {
    let edits = |pod: &Pod| pod.generation.saturating_sub(i64::from(pod.is_terminating()));
    h.authors.vcluster_alone_wrote_spec && edits(h) == edits(v)
}
