//! A pod's `managedFields` in the model: which manager holds which part of its status.

use std::fmt::Write;

use serde::Deserialize;

use super::pod::{Condition, Status, close};

const PARTS: [&str; 3] = ["type", "status", "reason"];
const MERGED: &str = "ancient-changes";
const UNTRACKED: &str = "before-first-apply";

/// A condition in a server-side apply.
#[derive(Deserialize)]
pub struct Stated {
    #[serde(rename = "type")]
    type_: String,
    status: Option<String>,
    reason: Option<String>,
}

/// For each of [`PARTS`] of one condition.
#[derive(Clone, Debug, Default, PartialEq)]
struct Holders {
    type_: String,
    updaters: [Option<&'static str>; 3],
    /// The model has one applier at most.
    applied: [bool; 3],
    /// No server keeps this: it outlasts merges and wipes, so that a test can tell what really happened.
    ever_changed_by: Vec<&'static str>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Records {
    conditions: Vec<Holders>,
    phase: Option<&'static str>,
    applier: &'static str,
    /// Managers that hold nothing of the status.
    bystanders: usize,
    /// Once its records are wiped, a server keeps none until the next apply.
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
        self.of(type_).is_some_and(|holders| {
            let is_anonymous =
                |part: usize| [Some(MERGED), Some(UNTRACKED)].contains(&holders.updaters[part]);
            self.is_wiped || (0..PARTS.len()).any(|part| is_anonymous(part) && !holders.applied[part])
        })
    }

    /// Seven more managers annotate the pod.
    pub fn crowd(&mut self) {
        self.bystanders = if self.is_wiped { 0 } else { self.bystanders.max(7) };
    }

    /// Ten more managers annotate the pod.
    pub fn merge(&mut self) {
        self.crowd();
        let updaters = self.conditions.iter_mut().flat_map(|holders| &mut holders.updaters);
        updaters.chain([&mut self.phase]).flatten().for_each(|manager| *manager = MERGED);
    }

    pub fn wipe(&mut self) {
        for holders in &mut self.conditions {
            (holders.updaters, holders.applied) = Default::default();
        }
        (self.phase, self.bystanders, self.is_wiped) = (None, 0, true);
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
                    holders.applied[part] = false;
                }
            }
            if before != Some(condition) && !holders.ever_changed_by.contains(&manager) {
                holders.ever_changed_by.push(manager);
            }
            conditions.push(holders);
        }
        Self { conditions, phase: if new.phase == old.phase { self.phase } else { holder }, ..*self }
    }

    /// The applier holds what it states, beside whoever holds that value already. What it held and no longer states
    /// goes, unless another holds it too.
    pub fn after_apply(&self, old: &Status, stated: &[Stated], manager: &'static str) -> (Self, Status) {
        let tracked = match self.is_wiped {
            true => {
                let mut tracked = Self::default().after_update(&Status::default(), old, UNTRACKED);
                for (holders, wiped) in tracked.conditions.iter_mut().zip(&self.conditions) {
                    holders.ever_changed_by.clone_from(&wiped.ever_changed_by);
                }
                tracked
            }
            false => self.clone(),
        };
        let find = |type_: &str| stated.iter().find(|stated| stated.type_ == type_);
        let is_only_applied = |type_: &str, part: usize| {
            tracked.of(type_).is_some_and(|holders| holders.applied[part] && holders.updaters[part].is_none())
        };
        let mut status = old.clone();
        status
            .conditions
            .retain(|condition| find(&condition.type_).is_some() || !is_only_applied(&condition.type_, 0));
        for new in stated.iter().filter(|stated| old.find(&stated.type_).is_none()) {
            status.conditions.push(Condition { type_: new.type_.clone(), ..Condition::default() });
        }
        for Condition { type_, status, reason, .. } in &mut status.conditions {
            let values = find(type_).map_or([&None; 2], |stated| [&stated.status, &stated.reason]);
            for (part, (field, value)) in [status, reason].into_iter().zip(values).enumerate() {
                match value {
                    Some(value) => field.clone_from(value),
                    None if is_only_applied(type_, part + 1) => field.clear(),
                    None => {}
                }
            }
        }

        let mut records = Self { applier: manager, ..tracked.after_update(old, &status, manager) };
        for (holders, condition) in records.conditions.iter_mut().zip(&status.conditions) {
            for (part, value) in parts(condition).into_iter().enumerate() {
                if old.find(&condition.type_).map(|before| parts(before)[part]) != Some(value) {
                    holders.updaters[part] = None;
                }
            }
            holders.applied = find(&holders.type_)
                .map_or([false; 3], |stated| [true, stated.status.is_some(), stated.reason.is_some()]);
        }
        (records, status)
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
        if !self.applier.is_empty() && !self.is_wiped {
            write!(json, r#"{{"manager":"{}","operation":"Apply","#, self.applier)?;
            self.write_fields(json, |holders| holders.applied, false)?;
        }
        (0..self.bystanders).try_for_each(|number| write!(json, r#"{{"manager":"tool{number}"}},"#))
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
