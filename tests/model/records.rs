//! A pod's `managedFields` in the model: which manager holds which part of its status.

use std::fmt::Write;

use super::pod::{Condition, Status, close};

const PARTS: [&str; 3] = ["type", "status", "reason"];
const MERGED: &str = "ancient-changes";

/// For each of [`PARTS`] of one condition.
#[derive(Clone, Debug, Default, PartialEq)]
struct Holders {
    type_: String,
    updaters: [Option<&'static str>; 3],
    /// No server keeps this: it outlasts merges and wipes, so that a test can tell what really happened.
    ever_changed_by: Vec<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    conditions: Vec<Holders>,
    phase: Option<&'static str>,
    /// Once its records are wiped, a server keeps none until someone applies.
    is_wiped: bool,
}

fn parts(condition: &Condition) -> [&String; 3] {
    [&condition.type_, &condition.status, &condition.reason]
}

impl Records {
    fn of(&self, type_: &str) -> Option<&Holders> {
        self.conditions.iter().find(|holders| holders.type_ == type_)
    }

    pub fn was_ever_changed_by(&self, type_: &str, manager: &str) -> bool {
        self.of(type_).is_some_and(|holders| holders.ever_changed_by.contains(&manager))
    }

    /// Some part of the condition has no record that names a manager.
    pub fn have_lost_track_of(&self, type_: &str) -> bool {
        self.of(type_).is_some_and(|holders| self.is_wiped || holders.updaters.contains(&Some(MERGED)))
    }

    /// Ten more managers annotate the pod.
    pub fn merge(&mut self) {
        let updaters = self.conditions.iter_mut().flat_map(|holders| &mut holders.updaters);
        updaters.chain([&mut self.phase]).flatten().for_each(|manager| *manager = MERGED);
    }

    pub fn wipe(&mut self) {
        for holders in &mut self.conditions {
            holders.updaters = Default::default();
        }
        (self.phase, self.is_wiped) = (None, true);
    }

    /// A manager comes to hold what it changes, and nothing that it leaves as it was.
    pub fn after_update(&self, old: &Status, new: &Status, manager: &'static str) -> Self {
        let holder = Some(manager).filter(|_| !self.is_wiped);
        let mut conditions = Vec::with_capacity(new.conditions.len());
        for condition in &new.conditions {
            let before = old.find(&condition.type_);
            let fresh = || Holders { type_: condition.type_.clone(), ..Holders::default() };
            let mut holders = self.of(&condition.type_).cloned().unwrap_or_else(fresh);
            for (part, value) in parts(condition).into_iter().enumerate() {
                if before.map(|before| parts(before)[part]) != Some(value) {
                    holders.updaters[part] = holder.filter(|_| !value.is_empty());
                }
            }
            if before != Some(condition) && !holders.ever_changed_by.contains(&manager) {
                holders.ever_changed_by.push(manager);
            }
            conditions.push(holders);
        }
        Self { conditions, phase: if new.phase == old.phase { self.phase } else { holder }, ..*self }
    }

    /// Each entry ends with a comma.
    pub fn write_json(&self, json: &mut String) -> std::fmt::Result {
        let updaters = self.conditions.iter().flat_map(|holders| holders.updaters).chain([self.phase]);
        let mut managers: Vec<_> = updaters.flatten().collect();
        managers.sort_unstable();
        managers.dedup();
        for manager in managers {
            write!(json, r#"{{"manager":"{manager}","#)?;
            let held = |holders: &Holders| holders.updaters.map(|updater| updater == Some(manager));
            self.write_fields(json, held, self.phase == Some(manager))?;
        }
        Ok(())
    }

    fn write_fields(
        &self,
        json: &mut String,
        held: impl Fn(&Holders) -> [bool; 3],
        phase: bool,
    ) -> std::fmt::Result {
        json.push_str(r#""fieldsV1":{"f:status":{"f:conditions":{"#);
        for holders in self.conditions.iter().filter(|holders| held(holders).contains(&true)) {
            write!(json, r#""k:{{\"type\":\"{}\"}}":{{"#, holders.type_)?;
            for (part, _) in PARTS.into_iter().zip(held(holders)).filter(|(_, is_held)| *is_held) {
                json.extend([r#""f:"#, part, r#"":{},"#]);
            }
            close(json, "},");
        }
        close(json, if phase { r#"},"f:phase":{}}}},"# } else { "}}}}," });
        Ok(())
    }
}
