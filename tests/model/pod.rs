//! A pod in the model, with the record of which manager set which part of its status.

use std::fmt::Write;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(rename = "lastTransitionTime", skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Status {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub phase: Option<String>,
    #[serde(rename = "startTime", skip_serializing_if = "Option::is_none")]
    pub start_time: Option<String>,
    pub conditions: Vec<Condition>,
}

impl Status {
    pub fn find(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase.as_deref(), Some("Succeeded" | "Failed"))
    }
}

/// Who last set a condition's type, status and reason.
#[derive(Clone, Debug)]
pub struct Owners {
    kind: String,
    managers: [Option<&'static str>; 3],
}

#[derive(Clone, Debug, Default)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    pub version: u64,
    pub created: i64,
    /// When the grace period ends.
    pub deleted_at: Option<i64>,
    pub grace: i64,
    pub finalizer: bool,
    pub bound: bool,
    pub gates: &'static [&'static str],
    pub init_container: Option<&'static str>,
    /// The name and UID of the virtual pod that it runs.
    pub runs: Option<(String, String)>,
    pub status: Status,
    pub has_fallback: bool,
    pub owners: Vec<Owners>,
    pub phase_owner: Option<&'static str>,
}

impl Pod {
    /// A manager comes to own what it changes, and nothing that it leaves as it was.
    pub fn with_status(&self, status: Status, manager: &'static str) -> Self {
        let owners = status.conditions.iter().map(|new| {
            let old =
                self.status.find(&new.kind).zip(self.owners.iter().find(|owners| owners.kind == new.kind));
            let owner = |index: usize, value: fn(&Condition) -> &String| match old {
                _ if value(new).is_empty() => None,
                Some((old, owners)) if value(old) == value(new) => owners.managers[index],
                _ => Some(manager),
            };
            let managers = [owner(0, |c| &c.kind), owner(1, |c| &c.status), owner(2, |c| &c.reason)];
            Owners { kind: new.kind.clone(), managers }
        });
        let phase_owner = if status.phase == self.status.phase { self.phase_owner } else { Some(manager) };
        let Self { name, uid, runs, .. } = self;
        Self {
            name: name.clone(),
            uid: uid.clone(),
            runs: runs.clone(),
            owners: owners.collect(),
            phase_owner,
            status,
            ..*self
        }
    }

    pub fn json(&self) -> String {
        let mut json = String::with_capacity(1024);
        self.write_json(&mut json).unwrap();
        json
    }

    fn write_json(&self, json: &mut String) -> std::fmt::Result {
        let Self { name, uid, version, .. } = self;
        let time = |second| Timestamp::from_second(second).unwrap();
        write!(
            json,
            r#"{{"metadata":{{"name":"{name}","namespace":"ns","uid":"{uid}","resourceVersion":"{version}","#
        )?;
        write!(json, r#""creationTimestamp":"{}","#, time(self.created))?;
        if let Some(second) = self.deleted_at {
            let (time, grace) = (time(second), self.grace);
            write!(json, r#""deletionTimestamp":"{time}","deletionGracePeriodSeconds":{grace},"#)?;
        }
        if let Some((name, uid)) = &self.runs {
            const KEY: &str = "vcluster.loft.sh/object";
            write!(
                json,
                r#""annotations":{{"{KEY}-name":"{name}","{KEY}-namespace":"ns","{KEY}-uid":"{uid}"}},"#
            )?;
        }
        json.push_str(r#""managedFields":["#);
        let mut managers: Vec<_> = self
            .owners
            .iter()
            .flat_map(|owners| owners.managers)
            .chain([self.phase_owner])
            .flatten()
            .collect();
        managers.sort_unstable();
        managers.dedup();
        for manager in managers {
            write!(json, r#"{{"manager":"{manager}","fieldsV1":{{"f:status":{{"f:conditions":{{"#)?;
            for owners in self.owners.iter().filter(|owners| owners.managers.contains(&Some(manager))) {
                write!(json, r#""k:{{\"type\":\"{}\"}}":{{"#, owners.kind)?;
                let fields = [r#""f:type":{},"#, r#""f:status":{},"#, r#""f:reason":{},"#]
                    .into_iter()
                    .zip(owners.managers);
                json.extend(fields.filter(|(_, owner)| *owner == Some(manager)).map(|(field, _)| field));
                close(json, "},");
            }
            close(json, if self.phase_owner == Some(manager) { r#"},"f:phase":{}}}},"# } else { "}}}}," });
        }
        close(json, r#"]},"spec":{"restartPolicy":"Never","#);
        json.push_str(if self.bound { r#""nodeName":"n1","# } else { "" });
        if let Some(name) = self.init_container {
            let args = if self.has_fallback { r#""--fallback""# } else { "" };
            write!(json, r#""initContainers":[{{"name":"{name}","args":[{args}]}}],"#)?;
        }
        json.push_str(r#""readinessGates":["#);
        self.gates.iter().try_for_each(|gate| write!(json, r#"{{"conditionType":"{gate}"}},"#))?;
        close(json, r#"]},"status":"#);
        write!(json, "{}}}", serde_json::to_string(&self.status).unwrap())
    }
}

/// Ends a list whose members each wrote a comma.
fn close(json: &mut String, end: &str) {
    json.truncate(json.trim_end_matches(',').len());
    json.push_str(end);
}
