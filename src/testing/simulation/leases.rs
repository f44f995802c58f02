//! The Lease on the host.

use serde_json::json;

use super::{model::Refusal, world::World};
use crate::{
    leadership::{Lease, LeaseRequest},
    sync::{Rules, Side},
};

impl World {
    pub fn lease(&self) -> Option<Box<Lease>> {
        self.servers[Side::Host].lease().map(|lease| serde_json::from_value(json!(lease)).unwrap())
    }

    pub fn request_lease(&mut self, request: LeaseRequest) -> Result<Option<Box<Lease>>, Refusal> {
        let host = &mut self.servers[Side::Host];
        match request {
            LeaseRequest::Get => return Ok(self.lease()),
            LeaseRequest::Create(new) => host.create_lease((*new).into())?,
            LeaseRequest::Update(new) => host.update_lease((*new).into())?,
        };
        let lease = self.lease().unwrap();
        self.rules_recorded(lease.record.rules.read());
        self.inform_plugin();
        Ok(Some(lease))
    }

    pub fn rules_recorded(&mut self, rules: Option<Rules>) {
        let rules = rules.unwrap_or_default().plus(&super::actors::configured_rules());
        if rules != self.checker.rules_in_force {
            self.log(|| format!("the rules in force are {rules:?}"));
            self.checker.rules_in_force = rules;
            self.checker.policy_changed_at = self.now;
        }
    }
}
