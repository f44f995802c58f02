//! The Lease on the host, and the plugin's part in it.

use std::sync::Arc;

use k8s_openapi::api::coordination::v1::Lease;

use super::{model::Refusal, world::World};
use crate::{
    controller::{Lookout, WatchId},
    leadership::{LeaseExt, LeaseRequest},
    sync::{pod::Side, watch::Frame},
};

impl World {
    pub fn request_lease(&mut self, request: LeaseRequest) -> Result<Option<Arc<Lease>>, Refusal> {
        let host = &mut self.servers[Side::Host];
        let before = host.lease();
        let lease = match request {
            LeaseRequest::Get => return Ok(before),
            LeaseRequest::Create(new) => host.create_lease(*new)?,
            LeaseRequest::Update(new) => host.update_lease(*new)?,
        };
        let holder = lease.holder();
        if holder != before.and_then(|before| before.holder()) {
            self.log(|| format!("the Lease goes to {holder:?}"));
            if let Some(daemon) = holder.filter(|holder| !holder.is_fallback()) {
                self.checker.rules_in_force = Some(super::actors::rules_of(&daemon));
                self.checker.rules_before_restores.clear();
            }
        } else if lease.is_wanted() {
            self.checker.counts.note("requests for the Lease");
        }
        (0..self.processes.len()).for_each(|slot| self.send_changes(slot, WatchId::Lookout(Lookout::Lease)));
        Ok(Some(lease))
    }

    /// As the plugin does for a daemon that has lost its rights.
    pub fn release_lease_for(&mut self, slot: usize) -> bool {
        let (lease, identity) = (self.servers[Side::Host].lease(), &self.processes[slot].identity);
        let theirs =
            lease.filter(|lease| self.is_up(Side::Host) && lease.holder().as_ref() == Some(identity));
        theirs.map(Arc::unwrap_or_clone).is_some_and(|mut lease| {
            lease.release();
            self.request_lease(LeaseRequest::Update(Box::new(lease))).is_ok()
        })
    }

    /// What a list or a watch of Leases has to send that is newer than `after`.
    pub fn leases(&self, watch: WatchId, after: u64) -> Option<Frame> {
        match watch {
            WatchId::Lookout(Lookout::Lease) => {
                let version = |lease: &Lease| lease.metadata.resource_version.as_ref()?.parse().ok();
                let lease = self.servers[Side::Host].lease().filter(|lease| version(lease) > Some(after))?;
                Some(Frame::Object(serde_json::to_vec(&lease).unwrap().into()))
            }
            WatchId::Lookout(Lookout::Release)
                if self.processes.iter().any(|process| !process.is_fallback) =>
            {
                Some(Frame::Object(br#"{"metadata":{"name":"release"}}"#[..].into()))
            }
            _ => None,
        }
    }
}
