//! What the hooks do to a pod. No I/O. Each returns `None` to leave it as it is.
//!
//! A hook cannot tell its callers apart, so only one thing is ever shown falsely: the status of a
//! tenant's host pod, which nothing in vcluster but the pod syncer reads.

use super::{
    memory::Memory,
    object::{HookError, Object},
};
use crate::pod::Side;

pub const HOOKS: [&str; 4] = ["GetVirtual", "GetPhysical", "UpdateVirtual", "UpdatePhysical"];

#[derive(Clone, Copy)]
pub enum Hook {
    Get(Side),
    /// Of the status or of the rest: vcluster does not say which.
    Update(Side),
}

impl Hook {
    pub fn named(name: &str) -> Option<Self> {
        let hooks = Side::BOTH.map(Self::Get).into_iter().chain(Side::BOTH.map(Self::Update));
        hooks.zip(HOOKS).find(|(_, known)| *known == name).map(|(hook, _)| hook)
    }
}

/// The pod syncer reads the virtual pod and then the host pod. It finds the same status on both.
/// Returns the status to show.
pub fn read<'a>(memory: &'a mut Memory, side: Side, pod: &Object) -> Option<&'a str> {
    if pod.controlled_by_another {
        memory.forget(side, pod);
        return None;
    }
    memory.remember(side, pod);
    let virtual_pod = pod.belongs_to.as_ref().filter(|_| side == Side::Host)?;
    memory.newest_virtual_status(&virtual_pod.uid).filter(|shown| *shown != pod.status)
}

/// Whatever status vcluster holds, the server is sent the one that it has. `stored` is the pod as its
/// server has it now, if that could be read.
///
/// A conflict becomes a Warning on the tenant's pod. So where nothing but the status has changed since
/// vcluster read the pod, the update is made against the stored version.
pub fn update(
    memory: &mut Memory,
    side: Side,
    pod: &Object,
    stored: Option<&Object>,
) -> Result<Option<String>, HookError> {
    let read = memory.recall(side, pod);
    if read.is_none() && pod.controlled_by_another {
        return Ok(None);
    }
    let current = stored.filter(|stored| stored.id == pod.id).filter(|stored| {
        stored.resource_version == pod.resource_version
            || read.is_some_and(|read| read.rest == stored.digest_without_status())
    });
    match (current, read) {
        (Some(stored), _) => pod.reply(stored.status, &stored.resource_version).map(Some),
        (None, Some(read)) => pod.reply(&read.status, &pod.resource_version).map(Some),
        (None, None) => Err(HookError::Forgotten),
    }
}

#[cfg(test)]
mod tests;
