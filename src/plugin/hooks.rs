//! What the hooks do to a pod. They have no clock, and reach the servers through [`Servers`], so the simulation
//! runs this same code. A reply of `None` leaves the pod as it is.
//!
//! A hook cannot tell its callers apart, so only a tenant's host pod is ever shown falsely: nothing in vcluster
//! but the pod syncer reads its status or its resources.

use std::time::Instant;

use parking_lot::Mutex;

use super::{
    deletions::{Deletions, LastRead},
    final_statuses::FinalStatuses,
    memory::{Memory, Version},
    object::{HookError, Object},
    servers::Servers,
    times,
};
use crate::sync::pod::{PodId, Side};

pub const HOOKS: [(&str, Hook); 5] = [
    ("GetVirtual", Hook::Get(Side::Virtual)),
    ("GetPhysical", Hook::Get(Side::Host)),
    ("UpdateVirtual", Hook::Update(Side::Virtual)),
    ("UpdatePhysical", Hook::Update(Side::Host)),
    ("DeleteVirtual", Hook::DeleteVirtual),
];

#[derive(Clone, Copy)]
pub enum Hook {
    Get(Side),
    /// Of the status or of the rest: vcluster does not say which.
    Update(Side),
    DeleteVirtual,
}

#[derive(Default)]
pub struct Hooks {
    /// No other plugin gets our reply, and none has changed the pod before us.
    pub is_alone: bool,
    memory: Mutex<Memory>,
    pub final_statuses: FinalStatuses,
    pub(super) deletions: Mutex<Deletions>,
}

/// The outcome of a read.
#[derive(Default)]
pub struct Shown {
    pub reply: Option<String>,
    /// For a tenant's host pod.
    pub virtual_pod: Option<PodId>,
}

impl Hooks {
    pub fn new(is_alone: bool) -> Self {
        Self { is_alone, ..Self::default() }
    }

    /// The pod syncer reads the virtual pod and then the host pod. It finds the same status on both.
    ///
    /// A read never fails, or vcluster could not even delete the pod. The update of a pod that the plugin cannot
    /// handle does fail, so its status is safe.
    pub fn read(&self, side: Side, json: &str, now: Instant) -> Shown {
        let repaired = times::repair(json);
        let json = repaired.as_deref().unwrap_or(json);
        // At each change of a pod, vcluster's node syncer reads all the others on that node.
        if side == Side::Virtual
            && Version::of_virtual_pod(json).is_some_and(|version| self.memory.lock().read_again(&version))
        {
            return Shown { reply: repaired, virtual_pod: None };
        }
        let Ok(Some(pod)) = Object::parse(json) else { return Shown { reply: repaired, virtual_pod: None } };
        let reply = self.show(side, &pod, json, repaired.is_none() && self.is_alone, now);
        let virtual_pod = if side == Side::Host { pod.belongs_to } else { None };
        Shown { reply: reply.or(repaired), virtual_pod }
    }

    fn show(&self, side: Side, pod: &Object, json: &str, may_be_short: bool, now: Instant) -> Option<String> {
        let mut memory = self.memory.lock();
        if pod.controlled_by_another {
            memory.forget(side, pod);
            return None;
        }
        memory.remember(side, pod);
        let is_finished = pod.is_finished();
        if side == Side::Virtual {
            if is_finished {
                self.final_statuses.forget(&pod.id);
            }
            return None;
        }

        let id = pod.belongs_to.as_ref()?;
        self.deletions.lock().host_pod_read(id, LastRead { is_terminating: pod.is_terminating, is_finished });
        let v = memory.newest_virtual_pod(&id.uid)?;
        // A host pod that was deleted may have been cut short. Stock vcluster too deletes the virtual pod first.
        if is_finished && !v.is_finished && (!pod.is_terminating || v.is_terminating) {
            self.final_statuses.keep(id, json, now);
        }
        let resources = pod.resources.shown_beside(&v.resources);
        if *v.status == *pod.status && resources == pod.resources {
            return None;
        }
        let reply = match may_be_short {
            true => pod.short_reply(&v.status, &resources),
            false => pod.reply(&v.status, &resources, &pod.resource_version),
        };
        reply.ok()
    }

    /// Whatever status and resources vcluster holds, the server is sent those that it has.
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
        let Some(pod) = Object::parse(repaired.as_deref().unwrap_or(json))? else { return Ok(repaired) };
        let stored = servers.get_pod(side, &pod.id).await.ok().flatten();
        let stored = stored.as_deref().and_then(|json| str::from_utf8(json).ok());
        let stored_repaired = stored.and_then(times::repair);
        let stored = stored_repaired.as_deref().or(stored).and_then(|json| Object::parse(json).ok()?);

        let mut memory = self.memory.lock();
        let read = memory.recall(side, &pod);
        if read.is_none() && pod.controlled_by_another {
            return Ok(repaired);
        }
        let current = stored.filter(|stored| stored.id == pod.id).filter(|stored| {
            stored.resource_version == pod.resource_version
                || read.is_some_and(|read| read.rest == stored.digest_without_status())
        });
        let reply = match (current, read) {
            (Some(stored), _) => pod.reply(stored.status, &stored.resources, &stored.resource_version),
            (None, Some(read)) => pod.reply(&read.status, &read.resources, &pod.resource_version),
            (None, None) => Err(HookError::Forgotten),
        };
        reply.map(Some)
    }
}

#[cfg(test)]
mod tests;
