//! A host tool that writes back a whole list of conditions which it read a moment ago.

use std::rc::Rc;

use super::{
    actors::{Act, EXTRA, GATE, NAMES, set_condition},
    checker::{value, virtual_uid},
    model::{Condition, Pod, Stored},
    world::{Step, World},
};
use crate::sync::Side;

const TOOL: &str = "tool";

/// What the host's controllers and its kubelet have written.
fn of_the_host(pod: &Pod) -> impl Iterator<Item = &Condition> {
    pod.status.conditions.iter().filter(|condition| pod.records.was_ever_changed_by(&condition.type_, "host"))
}

impl World {
    pub fn read_list(&mut self, slot: usize) {
        if let Some(read) = self.servers[Side::Host].get(NAMES[slot]).cloned() {
            let delay = self.rng.u64(..3000);
            self.lasts_for(delay);
            self.after(delay, Step::Act(Act::WriteBack(read)));
        }
    }

    /// A list that would cost the host a write of its own is not written, since no syncer could mend that.
    pub fn write_back(&mut self, read: &Rc<Stored>) {
        let Some(current) = self.current(Side::Host, &read.pod).filter(|_| self.is_up(Side::Host)) else {
            return;
        };
        if !of_the_host(&current).eq(of_the_host(&read.pod)) {
            return;
        }
        if current.status.conditions != read.pod.status.conditions {
            self.checker.counts.note("outdated lists");
        }
        for type_ in
            [GATE, EXTRA].into_iter().filter(|type_| value(&current, type_) != value(&read.pod, type_))
        {
            self.checker.written_back.insert((virtual_uid(&current).to_owned(), type_));
        }
        self.actors.serial += 1;
        self.servers[Side::Host]
            .update_status(&current.name, TOOL, |status| {
                status.conditions.clone_from(&read.pod.status.conditions);
                set_condition(status, TOOL, true, self.actors.serial.to_string());
            })
            .unwrap();
        self.acted("a tool writes back its list", Side::Host, &current.name);
    }
}
