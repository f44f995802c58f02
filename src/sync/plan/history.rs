//! What the two pods' current versions do not show. A restart loses the history, and each use is safe without it.

use super::{MAX_CONDITIONS, container_lists::InvalidValue, edits::Edits};
use crate::sync::{
    Pod,
    pod::{Digest, Status},
};

#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) edits: Edits,
    /// The UID of the host pod that the virtual pod had when it last showed a status.
    pub(super) ran_as: Option<Digest>,
    /// The UID of the host pod that was seen finished before anyone had deleted it.
    pub(super) finished_by_itself: Option<Digest>,
    /// The virtual pod's deletion began with a grace period. vcluster gives none to a pod without a host pod.
    pub(super) deleted_with_grace: bool,
    /// The virtual pod was deleted first, and vcluster then deleted the host pod.
    pub(super) deleted_by_tenant: bool,
    /// Boxed, since few pods need one.
    rare: Option<Box<RareHistory>>,
}

#[derive(Clone, Debug, Default)]
struct RareHistory {
    /// Each value with the virtual pod's generation, since an edit of the spec can make the value valid.
    invalid_values: Vec<(InvalidValue, i64)>,
    /// The types whose refusal has been reported to the tenant and in the log.
    reported: Vec<Digest>,
}

impl History {
    /// For each new version of the virtual pod. `before` and `h` are called only if needed.
    pub fn virtual_pod_changed(
        &mut self,
        v: &Pod,
        before: impl FnOnce() -> Option<Pod>,
        host_uid: Option<&str>,
        h: impl FnOnce() -> Option<Pod>,
    ) {
        self.edits.record(v, before, h);
        if let Some(rare) = &mut self.rare {
            rare.invalid_values.retain(|(_, generation)| *generation == v.generation);
        }
        self.deleted_with_grace =
            v.deletion.is_some_and(|deletion| self.deleted_with_grace || !deletion.forced);
        if !v.is_restored() {
            self.ran_as = host_uid.map(Digest::of).or(self.ran_as);
        }
    }

    /// For each new version of a host pod. `v` is called only if needed.
    pub fn host_pod_changed(&mut self, h: &Pod, v: impl FnOnce() -> Option<Pod>) {
        let uid = h.id.uid.as_str();
        if h.has_finished_by_itself() {
            self.finished_by_itself = Some(Digest::of(uid));
        }
        if self.ran_as.is_none() && v().is_some_and(|v| v.has_started()) {
            self.ran_as = Some(Digest::of(uid));
        }
    }

    /// For each new version of either pod.
    pub fn pair_changed(&mut self, v: &Pod, h: &Pod, host_gone: bool) {
        match (v.deletion, h.deletion) {
            (Some(_), None) if !host_gone => self.deleted_by_tenant = true,
            // One watch can lag behind the other. The two servers' clocks decide where they are clearly apart.
            (Some(v), Some(h)) if v.requested.abs_diff(h.requested) > 1 => {
                self.deleted_by_tenant = v.requested < h.requested;
            }
            _ => {}
        }
    }

    /// A tenant can make up any number of types, so at most [`MAX_CONDITIONS`] are reported for one pod.
    pub fn should_report_refusal(&self, type_: &str) -> bool {
        let reported = self.rare.as_ref().map_or(&[][..], |rare| &rare.reported);
        reported.len() < MAX_CONDITIONS && !reported.contains(&Digest::of(type_))
    }

    /// Returns whether the refusal is news. It counts as reported from now on.
    pub(super) fn report_refusal(&mut self, type_: &str) -> bool {
        let is_new = self.should_report_refusal(type_);
        if is_new {
            self.rare.get_or_insert_default().reported.push(Digest::of(type_));
        }
        is_new
    }

    /// Leaves the containers' sub-fields among the `invalid` paths of `sent` out of later plans, for as long as they
    /// keep their values. Returns whether any of the values is newly known to be invalid.
    pub fn refuse(&mut self, invalid: &[String], sent: &Status, v: &Pod) -> bool {
        let mut any_new = false;
        for value in invalid.iter().filter_map(|path| InvalidValue::at(path, sent)) {
            // The virtual pod's own value is sent in place of an invalid one, so it must not replace that record.
            if !self.invalid_values().any(|known| *known == value) && !value.is_held_by(&v.status) {
                let invalid_values = &mut self.rare.get_or_insert_default().invalid_values;
                invalid_values.retain(|(known, _)| !known.is_of_the_same_field(&value));
                invalid_values.push((value, v.generation));
                any_new = true;
            }
        }
        any_new
    }

    pub(super) fn invalid_values(&self) -> impl Iterator<Item = &InvalidValue> {
        self.rare.iter().flat_map(|rare| &rare.invalid_values).map(|(value, _)| value)
    }
}
