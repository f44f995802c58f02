//! The Lease on the host, and the pods of its holders.

use serde_json::json;

use super::{model::Refusal, world::World};
use crate::{
    controller::WatchId,
    leadership::{Identity, Lease, LeaseRequest, Role},
    sync::{
        pod::{Pod, Side},
        watch::Frame,
    },
};

impl World {
    pub fn lease(&self) -> Option<Box<Lease>> {
        self.servers[Side::Host].lease().map(|lease| serde_json::from_value(json!(lease)).unwrap())
    }

    pub fn request_lease(&mut self, request: LeaseRequest) -> Result<Option<Box<Lease>>, Refusal> {
        let before = self.lease();
        let host = &mut self.servers[Side::Host];
        match request {
            LeaseRequest::Get => return Ok(before),
            LeaseRequest::Create(new) => host.create_lease((*new).into())?,
            LeaseRequest::Update(new) => host.update_lease((*new).into())?,
        };
        let lease = self.lease().unwrap();
        let holder = lease.holder.clone();
        if holder != before.and_then(|before| before.holder) {
            self.log(|| format!("the Lease goes to {holder:?}"));
            if let Some(daemon) = holder.filter(|holder| holder.role == Role::Daemon) {
                self.checker.rules_in_force = Some(super::actors::rules_of(&daemon));
                self.checker.rules_before_restores.clear();
            }
        } else if lease.wanted_by.is_some() {
            self.checker.counts.note("requests for the Lease");
        }
        (0..self.processes.len()).for_each(|slot| self.send_changes(slot, WatchId::Lease));
        Ok(Some(lease))
    }

    /// What a list or a watch of the Lease has to send that is newer than `after`.
    pub fn lease_after(&self, after: u64) -> Option<Frame> {
        let lease = self.servers[Side::Host].lease()?;
        let is_newer = lease.metadata.resource_version.as_ref()?.parse::<u64>().ok()? > after;
        is_newer.then(|| Frame::Object(serde_json::to_vec(&lease).unwrap().into()))
    }

    /// The kubelet reports the end of a daemon's container a second late.
    pub fn pod_of(&mut self, holder: &Identity) -> Option<Box<Pod>> {
        let process = self.processes.iter().find(|process| process.identity.pod() == holder.pod())?;
        if holder.role == Role::Daemon && self.daemons_run_elsewhere {
            return None;
        }
        let ended = process.container_ended.filter(|second| *second < self.second());
        let terminated = ended
            .map(|second| json!({"finishedAt": k8s_openapi::jiff::Timestamp::from_second(second).unwrap()}));
        if terminated.is_some() && (process.identity != *holder || process.replica.is_none()) {
            self.checker.counts.note("holders seen to have ended");
        }
        let status =
            json!({"containerStatuses": [{"name": "daemon", "lastState": {"terminated": terminated}}]});
        let pod =
            json!({"metadata": {"name": holder.pod(), "resourceVersion": "1"}, "spec": {}, "status": status});
        Some(Box::new(Pod::decode(pod.to_string().as_bytes()).unwrap()))
    }
}
