//! What the two pods' current versions do not tell. A restart loses it, and each use is safe without.

use super::{MAX_CONDITIONS, Pair, containers::Refusal, generation::Edits, ownership};
use crate::sync::pod::{Author, Digest, Pod, Side, Status};

#[derive(Clone, Debug, Default)]
pub struct History {
    pub(super) edits: Edits,
    /// The UID of the host pod that the virtual pod had when it last showed a status.
    ran_as: Option<Digest>,
    /// Each with the virtual pod's generation, since an edit can make the value valid.
    refusals: Vec<(Refusal, i64)>,
    /// The UID of the host pod that was seen finished before anyone had deleted it.
    finished_by_itself: Option<Digest>,
    /// The virtual pod's deletion began with a grace period. vcluster gives none where it has no host pod.
    deleted_with_grace: bool,
    /// Boxed, since few pods have any.
    types: Option<Box<Types>>,
}

#[derive(Clone, Debug, Default)]
struct Types {
    /// Values on the virtual pod that were seen to be copies of the host's, where its records leave that open.
    copies: Vec<(String, Digest)>,
    /// The tenant and the log have been told that they were refused.
    reported: Vec<Digest>,
}

/// What a copy has in common with the host's condition.
fn value(pod: &Pod, kind: &str) -> Option<Digest> {
    let condition = pod.status.condition(kind)?;
    Some(Digest::of((&condition.status, &condition.reason, &condition.last_transition_time)))
}

impl History {
    /// Call it with each new version of the virtual pod. `h` is asked for only if needed.
    pub fn virtual_pod_changed(
        &mut self,
        v: &Pod,
        before: impl FnOnce() -> Option<Pod>,
        host_uid: Option<&str>,
        h: impl FnOnce() -> Option<Pod>,
    ) {
        self.edits.record(v, before, h);
        self.refusals.retain(|(_, generation)| *generation == v.generation);
        self.deleted_with_grace =
            v.deletion.is_some_and(|deletion| self.deleted_with_grace || !deletion.forced);
        if !v.is_restored() {
            self.ran_as = host_uid.map(Digest::of).or(self.ran_as);
        }
    }

    /// Call it with each new version of a host pod. `v` is asked for only if needed.
    pub fn host_pod_changed(&mut self, h: &Pod, v: impl FnOnce() -> Option<Pod>) {
        let uid = h.id.uid.as_str();
        if h.has_finished_by_itself() {
            self.finished_by_itself = Some(Digest::of(uid));
        }
        if self.ran_as.is_none() && v().is_some_and(|v| v.status.fields.contains_key("startTime")) {
            self.ran_as = Some(Digest::of(uid));
        }
    }

    /// Call it with each new version of either pod.
    pub fn pair_changed(&mut self, Pair { virtual_pod: v, host_pod: h, .. }: &Pair) {
        if let Some(types) = &mut self.types {
            types.copies.retain(|(kind, copy)| value(v, kind) == Some(*copy));
        }
        for kind in h
            .status
            .conditions
            .iter()
            .map(|condition| &condition.kind)
            .filter(|kind| ownership::is_custom(kind))
        {
            let is_copy = match h.authors.of(kind, Side::Host) {
                Author::Syncer => false,
                _ if v.authors.vcluster_is_the_syncer_of(kind) => true,
                Author::Other => {
                    v.authors.of(kind, Side::Virtual) == Author::Unknown && value(v, kind) == value(h, kind)
                }
                Author::Unknown => false,
            };
            if is_copy
                && !self.is_known_copy(v, kind)
                && let Some(copy) = value(v, kind)
            {
                self.types.get_or_insert_default().copies.push((kind.clone(), copy));
            }
        }
    }

    pub(super) fn is_known_copy(&self, v: &Pod, kind: &str) -> bool {
        let mut copies = self.types.iter().flat_map(|types| &types.copies);
        copies.any(|(known, copy)| known == kind && value(v, kind) == Some(*copy))
    }

    /// A tenant can make up types without end, so only so many are reported for one pod.
    pub fn is_refusal_news(&self, kind: &str) -> bool {
        let reported = self.types.as_ref().map_or(&[][..], |types| &types.reported);
        reported.len() < MAX_CONDITIONS && !reported.contains(&Digest::of(kind))
    }

    pub fn refusal_reported(&mut self, kind: &str) {
        self.types.get_or_insert_default().reported.push(Digest::of(kind));
    }

    pub fn has_finished_by_itself(&self, host_uid: &str) -> bool {
        self.finished_by_itself.is_some_and(|uid| uid == Digest::of(host_uid))
    }

    /// Leaves the containers' sub-fields among the `invalid` paths of `sent` out of later plans, for as
    /// long as they keep their values. Returns whether any of them is news.
    pub fn refuse(&mut self, invalid: &[String], sent: &Status, v: &Pod) -> bool {
        let mut news = false;
        for refusal in invalid.iter().filter_map(|path| Refusal::at(path, sent)) {
            // The pod's own value is sent in place of a refused one. To refuse that too is no news.
            if !self.refusals().any(|known| *known == refusal) && !refusal.is_held_by(&v.status) {
                self.refusals.retain(|(known, _)| !known.is_of_the_same_field(&refusal));
                self.refusals.push((refusal, v.generation));
                news = true;
            }
        }
        news
    }

    pub(super) fn refusals(&self) -> impl Iterator<Item = &Refusal> {
        self.refusals.iter().map(|(refusal, _)| refusal)
    }
}

impl Pair {
    /// A host pod that is deleted while it runs may exit with 0, its work undone. Its end goes up only once
    /// the virtual pod is being deleted in step with it. Otherwise the virtual pod is left to end as stranded.
    ///
    /// A deleted pod's last version does not show whether it had finished first, so that must have been seen.
    pub(super) fn end_is_a_disruption(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        if !h.is_terminating() || !h.status.is_finished() || self.history.deleted_with_grace {
            return false;
        }
        let has_arrived = !self.host_gone && v.status.fields.get("phase") == h.status.fields.get("phase");
        !has_arrived && !self.history.has_finished_by_itself(&h.id.uid)
    }

    /// vcluster deletes a virtual pod that shows a start time and has no host pod, so a restored one must
    /// not get the old host pod's status. That pod may still look alive to a watch that lags. If it really
    /// is, vcluster binds the virtual pod to its node.
    pub fn predates_restore(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        let ran_before = || h.bound && !v.bound && self.history.ran_as == Some(Digest::of(h.id.uid.as_str()));
        v.is_restored() && (self.host_gone || h.is_terminating() || ran_before())
    }
}
