//! What the hooks do to a pod. They have no clock, and reach the servers through [`Servers`], so the simulation
//! runs this same code. A reply of `None` leaves the pod as it is.
//!
//! When vcluster reads a tenant's host pod, it gets the virtual pod's status in place of the true one, and so finds
//! nothing to copy. A hook cannot tell its callers apart, so no other pod is ever altered on a read: nothing in vcluster
//! but the pod syncer reads a host pod's status or resources.

use std::{sync::OnceLock, time::Instant};

use parking_lot::Mutex;

use super::{
    deletions::{Deletions, HostPodState},
    final_statuses::FinalStatuses,
    memory::{Memory, PodVersion},
    nodes::Nodes,
    object::{HookError, HookPod},
    servers::Servers,
    times,
};
use crate::sync::pod::{PodId, Side};

#[derive(Default)]
pub struct Hooks {
    /// No other plugin gets our reply, and none has changed the pod before us.
    pub is_alone: bool,
    memory: Mutex<Memory>,
    pub final_statuses: FinalStatuses,
    pub(super) deletions: Mutex<Deletions>,
    /// Set only where the reconciles of Nodes may be spared.
    pub(super) nodes: OnceLock<Nodes>,
}

#[derive(Default)]
pub struct ReadOutcome {
    pub reply: Option<String>,
    /// Set if a tenant's host pod was read: the virtual pod that it runs.
    pub virtual_pod: Option<PodId>,
}

impl Hooks {
    pub fn new(is_alone: bool) -> Self {
        Self { is_alone, ..Self::default() }
    }

    /// vcluster's pod syncer reads the virtual pod and then the host pod, and is shown the same status on both.
    ///
    /// A read never fails, or vcluster could not even delete the pod. An update of a pod that the plugin cannot handle
    /// does fail, which keeps that pod's status safe.
    pub fn read(&self, side: Side, json: &str, now: Instant) -> ReadOutcome {
        let repaired = times::repair(json);
        let json = repaired.as_deref().unwrap_or(json);
        // A fast path, for the reconcile of a Node, which reads all pods on that node.
        if side == Side::Virtual
            && PodVersion::of_virtual_pod(json)
                .is_some_and(|version| self.memory.lock().read_again(&version, now))
        {
            return ReadOutcome { reply: repaired, virtual_pod: None };
        }
        let Ok(Some(pod)) = HookPod::parse(json) else {
            return ReadOutcome { reply: repaired, virtual_pod: None };
        };
        if let (Side::Host, Some(nodes), Some(v)) = (side, self.nodes.get(), &pod.belongs_to) {
            match pod.keeps_node() {
                Some(node) => nodes.add_resident(node, v, now),
                None if pod.is_terminating => nodes.pod_is_being_deleted(&v.uid, now),
                None => nodes.remove_resident(&v.uid, now),
            }
        }
        // vcluster decodes a reply over the pod that it sent, so a reply may leave out the members that stay the same.
        let may_omit_unchanged = repaired.is_none() && self.is_alone;
        let reply = self.show(side, &pod, json, may_omit_unchanged, now);
        let virtual_pod = if side == Side::Host { pod.belongs_to } else { None };
        ReadOutcome { reply: reply.or(repaired), virtual_pod }
    }

    fn show(
        &self,
        side: Side,
        pod: &HookPod,
        json: &str,
        may_omit_unchanged: bool,
        now: Instant,
    ) -> Option<String> {
        let mut memory = self.memory.lock();
        if pod.controlled_by_another {
            memory.forget(side, pod);
            return None;
        }
        memory.remember(side, pod, now);
        let is_finished = pod.is_finished();
        if side == Side::Virtual {
            if is_finished {
                self.final_statuses.forget(&pod.id);
            }
            return None;
        }

        let id = pod.belongs_to.as_ref()?;
        let state = HostPodState { is_terminating: pod.is_terminating, is_finished };
        self.deletions.lock().host_pod_read(id, state);
        let v = memory.newest_virtual_pod(&id.uid)?;
        // A host pod that was deleted may have been cut short. Stock vcluster too deletes the virtual pod first.
        if is_finished && !v.is_finished && (!pod.is_terminating || v.is_terminating) {
            self.final_statuses.keep(id, json, now);
        }
        let resources = pod.resources.shown_beside(&v.resources);
        if *v.status == *pod.status && resources == pod.resources {
            return None;
        }
        if may_omit_unchanged {
            pod.short_reply(&v.status, &resources).ok()
        } else {
            pod.reply(&v.status, &resources, &pod.resource_version).ok()
        }
    }

    /// Must come before the deletion, so that the reconcile of the Node which the deletion causes is not spared.
    pub fn before_deletion(&self, side: Side, json: &str, now: Instant) {
        let (Some(nodes), Ok(Some(pod))) = (self.nodes.get(), HookPod::parse(json)) else { return };
        let virtual_pod = if side == Side::Host { pod.belongs_to } else { Some(pod.id) };
        if let Some(virtual_pod) = virtual_pod {
            nodes.pod_is_being_deleted(&virtual_pod.uid, now);
        }
    }

    /// Replaces the status and resources in vcluster's update with the true ones, so that the update changes neither.
    ///
    /// A conflict becomes a Warning on the tenant's pod. So where nothing but the status has changed since
    /// vcluster read the pod, the update is made against the stored version.
    pub async fn update(
        &self,
        side: Side,
        json: &str,
        servers: &impl Servers,
    ) -> Result<Option<String>, HookError> {
        let repaired = times::repair(json);
        let Some(pod) = HookPod::parse(repaired.as_deref().unwrap_or(json))? else { return Ok(repaired) };
        let stored = servers.get_pod(side, &pod.id).await.ok().flatten();
        let stored = stored.as_deref().and_then(|json| str::from_utf8(json).ok());
        let stored_repaired = stored.and_then(times::repair);
        let stored = stored_repaired.as_deref().or(stored).and_then(|json| HookPod::parse(json).ok()?);

        let mut memory = self.memory.lock();
        let as_vcluster_read = memory.recall(side, &pod);
        if as_vcluster_read.is_none() && pod.controlled_by_another {
            return Ok(repaired);
        }
        let current = stored.filter(|stored| stored.id == pod.id).filter(|stored| {
            stored.resource_version == pod.resource_version
                || as_vcluster_read
                    .is_some_and(|read| read.digest_without_status == stored.digest_without_status())
        });
        let reply = match (current, as_vcluster_read) {
            (Some(stored), _) => pod.reply(stored.status, &stored.resources, &stored.resource_version),
            (None, Some(read)) => pod.reply(&read.status, &read.resources, &pod.resource_version),
            (None, None) => Err(HookError::Forgotten),
        };
        reply.map(Some)
    }
}

#[cfg(test)]
mod tests;
