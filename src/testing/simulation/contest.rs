//! A hostile tenant and a host controller write the same condition types, while records are merged and wiped.
//! Invariant 18 says who wins.

use super::{
    actors::{Act, NAMES, SLOTS, describe, set_condition},
    checker::{Verdict, require},
    model::{Condition, Pod, Records},
    world::{BUSY_UNTIL, Step, World},
};
use crate::sync::{Side, pod::FIELD_MANAGER};

/// Only the virtual pod declares it, so that it has no say in `Ready`.
pub const CONTESTED_GATE: &str = "guard";
const CONTESTED: [&str; 2] = [CONTESTED_GATE, "check"];
const HOST: &str = "host";
const POSES: [&str; 5] = ["tenant", "tenant", HOST, "vcluster", FIELD_MANAGER];

/// In a third of the seeds, over one pod.
pub fn plan(world: &mut World) {
    if world.rng.u8(..3) > 0 {
        return;
    }
    let (slot, mut at) = (world.rng.usize(..SLOTS), 1000);
    while at < BUSY_UNTIL {
        world.after(at, Step::Act(Act::Contest(slot)));
        at += if world.rng.bool() { world.rng.u64(..20) } else { world.rng.u64(..3000) };
    }
}

impl World {
    pub fn contest(&mut self, slot: usize) {
        let (name, side) = (NAMES[slot], self.rng.choice(Side::BOTH).unwrap());
        if !self.is_up(side) || self.servers[side].pod(name).is_none_or(|pod| pod.status.is_finished()) {
            return;
        }
        self.actors.serial += 1;
        let (type_, is_true) = (self.rng.choice(CONTESTED).unwrap(), self.rng.bool());
        let manager = if side == Side::Host { HOST } else { self.rng.choice(POSES).unwrap() };
        let (server, reason) = (&mut self.servers[side], format!("{side}{}", self.actors.serial));
        let stored = match self.rng.u8(..16) {
            0 | 1 => server.change_records(name, Records::merge),
            2 if is_true => server.change_records(name, Records::wipe),
            2..=6 => {
                server.update_status(name, manager, |status| status.conditions.retain(|c| c.type_ != type_))
            }
            _ => server.update_status(name, manager, |status| set_condition(status, type_, is_true, reason)),
        };
        stored.unwrap();
        self.acted(&format!("the contest, as {manager}"), side, name);
    }

    pub fn check_hosts_conditions(&mut self, before: &Pod, after: &Pod) -> Verdict {
        for type_ in CONTESTED.into_iter().filter(|type_| before.records.was_ever_changed_by(type_, HOST)) {
            self.checker.counts.note("writes beside a contested condition of the host");
            require(before.status.find(type_) == after.status.find(type_), || {
                format!("18: the host's {type_} was changed: {} became {}", describe(before), describe(after))
            })?;
        }
        Ok(())
    }
}

pub fn shows_status_alone(copy: Option<&Condition>, gate: Option<&Condition>) -> bool {
    copy.map(|copy| (&copy.status, &*copy.reason)) == gate.map(|gate| (&gate.status, ""))
}

/// A contested condition that has not come to rest where it should.
pub fn unsettled(v: &Pod, h: &Pod, was_beside_stock: bool) -> Option<&'static str> {
    CONTESTED.into_iter().find(|type_| {
        let [on_virtual, on_host] = [v, h].map(|pod| pod.status.find(type_));
        let is_the_hosts = h.records.was_ever_changed_by(type_, HOST);
        if is_the_hosts && *type_ == CONTESTED_GATE {
            !shows_status_alone(on_virtual, on_host)
        } else if is_the_hosts {
            // Beside a stock replica the host's value also goes into a tenant's own entry, as it does on stock.
            let is_tenants =
                ["tenant", HOST, "vcluster"].iter().any(|pose| v.records.was_ever_changed_by(type_, pose));
            on_virtual == on_host
                && !(was_beside_stock && (is_tenants || v.records.have_lost_track_of(type_)))
        } else {
            on_virtual != on_host
        }
    })
}
