//! What the Lease says. Replicas of different releases meet in the Lease, so all of this is a stored format.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1 as api,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Identity;
use crate::sync::plan::Rules;

/// Every release writes this. Any other duration on a Lease is ignored, or a dead holder could keep it for days.
pub const LEASE_DURATION: Duration = Duration::from_secs(15);

const RECORD: &str = "pod-status-syncer.dev/record";
const WANTED_BY: &str = "pod-status-syncer.dev/wanted-by";
pub const LOG_LEVEL: &str = "pod-status-syncer.dev/log-level";

pub fn lease_name(vcluster: &str) -> String {
    format!("pod-status-syncer-{vcluster}")
}

pub fn command_to_remove_rules(namespace: &str, vcluster: &str) -> String {
    format!("kubectl -n {namespace} annotate lease {} {RECORD}-", lease_name(vcluster))
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "api::Lease")]
pub struct Lease {
    /// Without the two annotations that the fields below hold.
    pub metadata: ObjectMeta,
    pub holder: Option<Identity>,
    pub acquired: Option<Timestamp>,
    pub renewed: Option<Timestamp>,
    pub transitions: Option<i32>,
    /// The pod of a daemon that asks the fallback to release the Lease.
    pub wanted_by: Option<String>,
    pub record: Record,
}

/// What a holder tells its successors and the commands, as JSON in an annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// A copy of `leaseTransitions`, without which a replica of 0.2.0 ignores the record.
    pub transition: Option<i32>,
    /// Whether the holder could write all pods when it last renewed. A Lease of format 1 does not say.
    pub writing: Option<bool>,
    pub rules: RecordedRules,
    /// A resource version of the host. Each host pod that ended before it has had its final status copied.
    pub delivered: Option<u64>,
    /// The holder's release.
    pub version: Option<String>,
    /// How many daemons have taken the Lease since one last released it, the last of them included. A daemon that
    /// has held it for long counts only itself.
    pub unreleased_terms: u32,
}

/// The rules of the last daemon that held the Lease. A fallback leaves them as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RecordedRules {
    #[default]
    NoDaemon,
    /// The record was damaged, or a fallback of 0.2.0 could not read the rules.
    Unknown,
    /// Kept as JSON, so that the rules of a later release survive a fallback that cannot read them.
    Known(Value),
}

impl Record {
    /// Of a damaged record only the rules are saved. To forget those could drop a guard.
    fn read(text: &str) -> Self {
        let record: Value = serde_json::from_str(text).unwrap_or_default();
        let rules = || RecordedRules::deserialize(&record["rules"]).unwrap_or(RecordedRules::Unknown);
        Self::deserialize(&record).unwrap_or_else(|_| Self { rules: rules(), ..Self::default() })
    }
}

impl RecordedRules {
    /// A daemon's rules, or else `configured`. `None` if the rules that are in force cannot be read.
    pub fn or(&self, configured: Option<&Rules>) -> Option<Rules> {
        match self {
            Self::NoDaemon => configured.cloned(),
            Self::Unknown => None,
            Self::Known(rules) => Rules::deserialize(rules).ok(),
        }
    }
}

impl Lease {
    /// An operator sets this, so it can be any text.
    pub fn log_level(&self) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(LOG_LEVEL).map(String::as_str)
    }

    /// For a command that looks only once. `now` is by the host's clock.
    pub fn is_renewed(&self, now: Timestamp) -> bool {
        self.holder.is_some()
            && self
                .renewed
                .is_some_and(|renewed| now.duration_since(renewed).unsigned_abs() <= LEASE_DURATION)
    }

    /// Who writes pod status, for such a command.
    pub fn writer(&self, now: Timestamp) -> Option<&Identity> {
        if self.is_renewed(now) && self.record.writing != Some(false) { self.holder.as_ref() } else { None }
    }
}

/// A bad time or a damaged record is tolerated, since nobody could take over a Lease that cannot be read.
impl TryFrom<Value> for Lease {
    type Error = serde_json::Error;

    fn try_from(mut object: Value) -> Result<Self, Self::Error> {
        let mut take = |path| object.pointer_mut(path).map(Value::take).unwrap_or_default();
        let acquired = Timestamp::deserialize(take("/spec/acquireTime")).ok();
        let renewed = Timestamp::deserialize(take("/spec/renewTime")).ok();
        // These hold times too. A server keeps them if an update leaves them out.
        take("/metadata/managedFields");

        let api::Lease { mut metadata, spec } = serde_json::from_value(object)?;
        let spec = spec.unwrap_or_default();
        let annotations = metadata.annotations.get_or_insert_default();
        let wanted_by = annotations.remove(WANTED_BY);
        let record =
            annotations.remove(RECORD).filter(|text| !text.is_empty()).map(|text| Record::read(&text));
        // Format 1 has no record, but its holder was at work when it wrote this version.
        let delivered = metadata.resource_version.as_ref().and_then(|version| version.parse().ok());
        Ok(Self {
            metadata,
            holder: spec.holder_identity.filter(|holder| !holder.is_empty()).map(Identity::parse),
            acquired,
            renewed,
            transitions: spec.lease_transitions,
            wanted_by,
            record: record.unwrap_or(Record { delivered, ..Record::default() }),
        })
    }
}

impl From<Lease> for api::Lease {
    fn from(mut lease: Lease) -> Self {
        lease.record.transition = lease.transitions;
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.insert(RECORD.to_owned(), json!(lease.record).to_string());
        if let Some(daemon) = lease.wanted_by {
            annotations.insert(WANTED_BY.to_owned(), daemon);
        }
        let spec = api::LeaseSpec {
            holder_identity: lease.holder.map(|holder| holder.text),
            acquire_time: lease.acquired.map(MicroTime),
            renew_time: lease.renewed.map(MicroTime),
            lease_duration_seconds: LEASE_DURATION.as_secs().try_into().ok(),
            lease_transitions: lease.transitions,
            ..api::LeaseSpec::default()
        };
        Self { metadata: lease.metadata, spec: Some(spec) }
    }
}
