//! A virtual pod with its host pod, and the stage of their life that the two are in.

use std::{collections::BTreeMap, time::Duration};

use super::{history::History, ready_message::GATES_NOT_READY};
use crate::sync::{
    Pod, Side,
    pod::{Author, Condition, Digest},
};

/// The fallback may take 2 s to push a gate, and the kubelet a second or two to report on it.
pub const KUBELETS_MOMENT: Duration = Duration::from_secs(5);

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

    /// Stock vcluster binds the virtual pod before it copies any status of a bound host pod. Controllers rely on that:
    /// an endpoint that is made for a pod without a node never gets one.
    pub(super) fn awaits_binding(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        self.beside_vcluster && h.bound && !v.bound && !v.is_terminating() && !self.host_gone
    }

    /// vcluster may have made another host pod in place of one that has gone, and the virtual pod follows that one.
    pub fn is_outdated_run(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        let may_get_another = !v.has_started() && !v.is_terminating() && !h.status.is_finished();
        self.host_gone && self.beside_vcluster && (may_get_another || self.is_another_run())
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

    /// Whether the virtual pod's status is from another host pod. vcluster makes a second if its cache missed the first.
    pub(super) fn is_another_run(&self) -> bool {
        let [v, h] = Side::BOTH.map(|side| self.pod(side).status.fields.get("startTime"));
        v.is_some() && v != h
    }

    /// A host pod that is deleted while it runs may exit with 0, its work undone. Its end counts as the pod's own only
    /// if the virtual pod is being deleted in step with it.
    ///
    /// A deleted pod's last version does not show whether it had finished first, so only the history can tell.
    pub(super) fn was_cut_short(&self) -> bool {
        let h = &self.host_pod;
        let history = &self.history;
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

    /// A tenant's controller has set `Ready` together with the last unmet gate, and the kubelet is about to agree. A
    /// write to the virtual pod then waits for [`KUBELETS_MOMENT`].
    pub fn awaits_kubelet(&self) -> bool {
        let (v, h) = (&self.virtual_pod, &self.host_pod);
        let is_set_by_tenant = |type_: &str| {
            v.status.condition(type_).is_some_and(Condition::is_true)
                && v.authors.of(type_, Side::Virtual) != Author::Syncer
        };
        let is_met_or_on_its_way = |gate: &String| match h.status.condition(gate) {
            Some(on_host) if on_host.is_true() => true,
            Some(_) if h.authors.of(gate, Side::Host) != Author::Syncer => false,
            _ => v.has_gate(gate) && is_set_by_tenant(gate),
        };
        h.status.condition("Ready").is_some_and(|ready| ready.reason == GATES_NOT_READY && !ready.is_true())
            && is_set_by_tenant("Ready")
            && !h.is_terminating()
            && !self.needs_first_or_final_status()
            && h.declared.readiness_gates.iter().all(is_met_or_on_its_way)
    }
}
