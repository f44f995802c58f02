//! A pod in the model.

use std::fmt::Write;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::records::Records;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub type_: String,
    pub status: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub reason: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    #[serde(rename = "lastTransitionTime", skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    #[serde(rename = "lastProbeTime", skip_serializing_if = "Option::is_none")]
    pub probe_time: Option<String>,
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
    pub fn find(&self, type_: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == type_)
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.phase.as_deref(), Some("Succeeded" | "Failed"))
    }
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
    /// The value of an annotation that vcluster copies, or 0 for none.
    pub note: u64,
    pub records: Records,
}

impl Pod {
    pub fn updated(&self, status: Status, manager: &'static str) -> Self {
        self.with(self.records.after_update(&self.status, &status, manager), status)
    }

    pub fn with(&self, records: Records, status: Status) -> Self {
        let Self { name, uid, runs, .. } = self;
        Self { name: name.clone(), uid: uid.clone(), runs: runs.clone(), records, status, ..*self }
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
        json.push_str(r#""annotations":{"#);
        if self.note > 0 {
            write!(json, r#""note":"{}","#, self.note)?;
        }
        if let Some((name, uid)) = &self.runs {
            const KEY: &str = "vcluster.loft.sh/object";
            write!(json, r#""{KEY}-name":"{name}","{KEY}-namespace":"ns","{KEY}-uid":"{uid}""#)?;
        }
        close(json, "},");
        json.push_str(r#""managedFields":["#);
        self.records.write_json(json)?;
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
pub fn close(json: &mut String, end: &str) {
    json.truncate(json.trim_end_matches(',').len());
    json.push_str(end);
}
