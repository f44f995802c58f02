//! What the Lease says. Replicas of different releases meet in the Lease, so all of this is a stored format.

use std::{fmt, time::Duration};

use k8s_openapi::{
    api::coordination::v1 as api,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::sync::{Rules, printable};

/// Every release writes this. Any other duration on a Lease is ignored, or a dead holder could keep it for days.
pub const LEASE_DURATION: Duration = Duration::from_secs(15);

pub const RECORD: &str = "pod-status-syncer.dev/record";
const PLUGINS_RECORD: &str = "pod-status-syncer.dev/plugin";
pub const LOG_LEVEL: &str = "pod-status-syncer.dev/log-level";

pub fn lease_name(vcluster: &str) -> String {
    format!("pod-status-syncer-{vcluster}")
}

/// A Lease's `holderIdentity`: `POD_RANDOM`. The random part keeps a restarted container from taking its predecessor's
/// term for its own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity(pub String);

/// For people: `daemon/POD`.
impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "daemon/{}", printable(self.0.split('_').next().unwrap_or_default()))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(try_from = "Value", into = "api::Lease")]
pub struct Lease {
    /// Without the annotations that `record` and `plugin` hold.
    pub metadata: ObjectMeta,
    pub holder: Option<Identity>,
    pub acquired: Option<Timestamp>,
    pub renewed: Option<Timestamp>,
    pub transitions: Option<i32>,
    /// Of the last daemon that held the Lease.
    pub record: Record,
    /// `None` if this vcluster has never had the plugin.
    pub plugin: Option<Record>,
}

/// What a daemon or the plugin tells the other and the commands, as JSON in an annotation.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Record {
    /// Whether the holder could write all pods when it last renewed. A Lease of format 1 does not say.
    pub writing: Option<bool>,
    pub rules: RecordedRules,
    pub version: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum RecordedRules {
    #[default]
    #[serde(rename = "noDaemon")]
    Absent,
    /// The record was damaged, or its writer could not read its own rules.
    Unknown,
    /// Kept as JSON, since a later release may record rules that this one cannot read.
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
    /// `None` stands for rules that cannot be read, here and in the result of [`Self::read`].
    pub fn of(rules: Option<&Rules>) -> Self {
        rules.map_or(Self::Unknown, |rules| Self::Known(json!(rules)))
    }

    pub fn read(&self) -> Option<Rules> {
        match self {
            Self::Absent => Some(Rules::default()),
            Self::Unknown => None,
            Self::Known(rules) => Rules::deserialize(rules).ok(),
        }
    }
}

impl Lease {
    pub fn plugins_rules(&self) -> &RecordedRules {
        self.plugin.as_ref().map_or(&RecordedRules::Absent, |plugin| &plugin.rules)
    }

    /// An operator sets this, so it can be any text.
    pub fn log_level(&self) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(LOG_LEVEL).map(String::as_str)
    }

    /// Formats 2 and 3 can name a fallback as the holder. That gives way to any daemon that takes the Lease.
    pub fn daemon(&self) -> Option<&Identity> {
        self.holder.as_ref().filter(|holder| !holder.0.contains("_fallback_"))
    }

    /// The daemon that could write all pods when it last renewed the Lease.
    pub fn writing_daemon(&self) -> Option<&Identity> {
        self.daemon().filter(|_| self.record.writing != Some(false))
    }

    /// For a command that looks only once. `now` is by the host's clock.
    pub fn is_renewed(&self, now: Timestamp) -> bool {
        self.holder.is_some() && self.is_recent(now)
    }

    /// A daemon that wrote has just released the Lease, as in any failover or upgrade.
    pub fn is_changing_hands(&self, now: Timestamp) -> bool {
        self.holder.is_none() && self.record.writing == Some(true) && self.is_recent(now)
    }

    fn is_recent(&self, now: Timestamp) -> bool {
        self.renewed.is_some_and(|renewed| now.duration_since(renewed).unsigned_abs() <= LEASE_DURATION)
    }

    /// The daemon that writes pod status, for such a command.
    pub fn writer(&self, now: Timestamp) -> Option<&Identity> {
        self.writing_daemon().filter(|_| self.is_renewed(now))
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
        let mut read = |key| Some(Record::read(&annotations.remove(key).filter(|text| !text.is_empty())?));
        Ok(Self {
            record: read(RECORD).unwrap_or_default(),
            plugin: read(PLUGINS_RECORD),
            metadata,
            holder: spec.holder_identity.filter(|holder| !holder.is_empty()).map(Identity),
            acquired,
            renewed,
            transitions: spec.lease_transitions,
        })
    }
}

impl From<Lease> for api::Lease {
    fn from(mut lease: Lease) -> Self {
        let annotations = lease.metadata.annotations.get_or_insert_default();
        annotations.insert(RECORD.to_owned(), json!(lease.record).to_string());
        annotations.extend(lease.plugin.map(|plugin| (PLUGINS_RECORD.to_owned(), json!(plugin).to_string())));
        let spec = api::LeaseSpec {
            holder_identity: lease.holder.map(|holder| holder.0),
            acquire_time: lease.acquired.map(MicroTime),
            renew_time: lease.renewed.map(MicroTime),
            lease_duration_seconds: LEASE_DURATION.as_secs().try_into().ok(),
            lease_transitions: lease.transitions,
            ..api::LeaseSpec::default()
        };
        Self { metadata: lease.metadata, spec: Some(spec) }
    }
}
