//! What the two pods' current versions do not show. A restart loses the history, and each use is safe without it.

use super::{MAX_CONDITIONS, Pair, Refusal, Rules, containers::InvalidValue, generation::Edits};
use crate::sync::pod::{Digest, Pod, Status};

#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) edits: Edits,
    /// The UID of the host pod that the virtual pod had when it last showed a status.
    ran_as: Option<Digest>,
    /// The UID of the host pod that was seen finished before anyone had deleted it.
    finished_by_itself: Option<Digest>,
    /// The virtual pod's deletion began with a grace period. vcluster gives none to a pod without a host pod.
    deleted_with_grace: bool,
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
    pub fn pair_changed(&mut self, Pair { virtual_pod: v, host_pod: h, host_gone, .. }: &Pair) {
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

    /// The refusals that have not been reported. They count as reported from now on.
    pub fn new_refusals(&mut self, pair: &Pair, rules: Option<&Rules>) -> Vec<Refusal> {
        let mut refusals = pair.refusals(rules);
        refusals.retain(|refusal| {
            let is_new = self.should_report_refusal(&refusal.type_);
            if is_new {
                self.rare.get_or_insert_default().reported.push(Digest::of(&refusal.type_));
            }
            is_new
        });
        refusals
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

impl Pair {
    /// A host pod that is deleted while it runs may exit with 0, its work undone. Its end counts as the pod's own only
    /// if the virtual pod is being deleted in step with it.
    ///
    /// A deleted pod's last version does not show whether it had finished first, so only the history can tell.
    pub(super) fn was_cut_short(&self) -> bool {
        let (h, history) = (&self.host_pod, &self.history);
        h.is_terminating()
            && h.status.is_finished()
            && !history.deleted_with_grace
            && history.finished_by_itself != Some(Digest::of(h.id.uid.as_str()))
    }

    /// The host pod has ended and gone, and its end goes up once vcluster has deleted the virtual pod.
    pub fn awaits_deletion(&self) -> bool {
        let v = &self.virtual_pod;
        self.host_gone && self.was_cut_short() && !v.is_terminating() && !v.status.is_finished()
    }

    /// vcluster deletes a virtual pod that shows a start time and has no host pod, so a restored pod must not get the
    /// old host pod's status. The old host pod may still look alive to a watch that lags. If it really is alive,
    /// vcluster binds the virtual pod to its node.
    pub fn predates_restore(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        let ran_before = || h.bound && !v.bound && self.history.ran_as == Some(Digest::of(h.id.uid.as_str()));
        v.is_restored() && (self.host_gone || h.is_terminating() || ran_before())
    }
}
