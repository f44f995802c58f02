//! What the hooks do to a pod. They reach the clock and the servers through [`Servers`], so the simulation runs this
//! same code. A reply of `None` leaves the pod as it is.
//!
//! When vcluster reads a tenant's host pod, it gets the virtual pod's status in place of the true one, and so finds
//! nothing to copy. A hook cannot tell its callers apart, so no other pod is ever altered on a read: nothing in vcluster
//! but the pod syncer reads a host pod's status or resources.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::{
    memory::Memory,
    nodes::Nodes,
    object::{HookError, HookPod, ReplyForm},
    servers::Servers,
    times,
    writer::Writer,
};
use crate::sync::{Now, Pair, Pod, Side, log, pod::RawObject};

/// An update goes on without the server's answer after this long.
const READ_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Hooks {
    memory: Mutex<Memory>,
    pub writer: Writer,
    /// Set only where Nodes may be labelled.
    pub nodes: Option<Nodes>,
}

#[derive(Default)]
pub struct ReadOutcome {
    pub reply: Option<String>,
    /// To be passed to [`Writer::in_step`] before vcluster gets the reply.
    pub in_step: Option<Pair>,
}

fn parse(json: &str) -> Option<HookPod<'_>> {
    HookPod::parse(json).ok()?
}

impl Hooks {
    pub fn new(writer: Writer, may_label_nodes: bool) -> Self {
        Self { memory: Memory::new().into(), writer, nodes: may_label_nodes.then(Nodes::default) }
    }

    /// Changes nothing, since the kubelet proxy's `/pods` returns these reads to tenants.
    ///
    /// Returns true if the read is to be passed again in a moment. Another reader's newer version must not come between
    /// the pod syncer's two reads: the host pod would show the newer status, and the pod syncer would try to copy it.
    pub fn read_virtual(&self, json: &str, now: Instant) -> bool {
        // A read of the metadata alone has no spec. Inside a JSON string, these quotes would be escaped.
        let is_whole = memchr::memmem::find(json.as_bytes(), br#"},"spec":{"#).is_some();
        let Some(v) = RawObject::new(json.as_bytes()).ok().filter(|_| is_whole) else { return false };
        let Some(version) = v.version() else { return false };
        let mut memory = self.memory.lock();
        let must_wait = memory.is_between_reads(&v.id.uid, version, now);
        if !must_wait {
            memory.remember(Side::Virtual, &v.id.uid, version, json, now);
        }
        must_wait
    }

    /// vcluster's pod syncer reads the virtual pod and then the host pod, and is shown the same status on both.
    ///
    /// A read never fails, or vcluster could not even delete the pod. An update of a pod that the plugin cannot handle
    /// does fail, which keeps that pod's status safe.
    pub fn read_host(&self, json: &str, form: ReplyForm, now: Now) -> Option<ReadOutcome> {
        let h = parse(json).filter(|h| !h.controlled_by_another)?;
        self.memory.lock().remember(Side::Host, &h.id.uid, h.version, json, now.instant);
        let id = h.belongs_to.as_ref()?;
        if let Some(nodes) = &self.nodes {
            nodes.host_pod_read(&h, id, now.instant);
        }
        let v_json = self.memory.lock().newest_virtual_pod(&id.uid);
        let v = v_json.as_deref().and_then(parse);
        if v.as_ref().is_some_and(|v| v.controlled_by_another) {
            return None;
        }
        let in_step = self.writer.pair_read(id, v.as_ref(), &h, now);
        Some(ReadOutcome { reply: v.and_then(|v| h.shown_beside(&v, form).ok()?), in_step })
    }

    /// No deletion is ever refused.
    pub async fn delete(&self, side: Side, json: &str, servers: &impl Servers) {
        let Ok(pod) = Pod::decode(json.as_bytes()) else { return };
        if side == Side::Virtual && !pod.controlled_by_another {
            self.writer.before_deletion(&pod, servers).await;
        }
        let virtual_pod = if side == Side::Host { pod.belongs_to } else { Some(pod.id) };
        if let (Some(nodes), Some(virtual_pod)) = (&self.nodes, virtual_pod) {
            nodes.drop_pod(&virtual_pod, servers.now().instant);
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
        let Some(pod) = HookPod::parse(json)? else { return Ok(None) };
        let as_read = self.memory.lock().take_for_update(side, &pod.id.uid, pod.version);
        let as_read = as_read.as_deref().and_then(parse).filter(|read| !read.controlled_by_another);
        if as_read.is_none() && pod.controlled_by_another {
            return Ok(None);
        }
        let stored = servers.get_pod(side, &pod.id, READ_TIMEOUT).await.unwrap_or_else(|error| {
            log::failed(&error, "cannot read a pod, so vcluster may have to repeat its update");
            None
        });
        let stored = str::from_utf8(stored.as_deref().unwrap_or_default()).unwrap_or_default();
        let repaired = times::repaired(stored);
        let stored = parse(repaired.as_deref().unwrap_or(stored)).filter(|stored| stored.id == pod.id);
        let current = stored.filter(|stored| {
            stored.version == pod.version
                || as_read.as_ref().is_some_and(|read| read.differs_only_in_status(stored))
        });
        pod.as_update_of(&current.or(as_read).ok_or(HookError::Forgotten)?).map(Some)
    }
}

#[cfg(test)]
mod tests;
