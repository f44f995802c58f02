//! What the Lease says. Replicas of all releases meet in it, so all of this is a stored format.

use std::time::Duration;

use k8s_openapi::api::coordination::v1::Lease;
use serde::{Deserialize, Serialize};

use crate::sync::{plan::Rules, pod::Json};

pub const LEASE_SECONDS: i32 = 15;

const RECORD: &str = "pod-status-syncer.dev/record";
const WANTED_BY: &str = "pod-status-syncer.dev/wanted-by";
/// No pod's name has an underscore.
const FALLBACK_MARK: &str = "_fallback_";

pub fn lease_name(vcluster: &str) -> String {
    format!("pod-status-syncer-{vcluster}")
}

/// A holder of the Lease. The random part keeps a restarted container from taking its former self's
/// term for its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity(pub String);

impl Identity {
    pub fn daemon(pod: &str, random: u64) -> Self {
        Self(format!("{pod}_{random:016x}"))
    }

    pub fn fallback(pod: &str, random: u64) -> Self {
        Self(format!("{pod}{FALLBACK_MARK}{random:016x}"))
    }

    pub fn is_fallback(&self) -> bool {
        self.0.contains(FALLBACK_MARK)
    }

    pub fn pod(&self) -> &str {
        self.0.split('_').next().unwrap_or_default()
    }

    /// For people: `daemon/POD` or `fallback/POD`.
    pub fn describe(&self) -> String {
        format!("{}/{}", if self.is_fallback() { "fallback" } else { "daemon" }, self.pod())
    }
}

/// The rules of the last daemon that held the Lease. A fallback passes them on as it found them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum LastRules {
    NoDaemon,
    Unknown,
    Known(Rules),
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// Release 0.1.0 leaves annotations as they are, but counts its takeovers, which outdates this.
    transition: Option<i32>,
    writing: bool,
    rules: LastRules,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    delivered: Option<u64>,
}

fn transitions(lease: &Lease) -> Option<i32> {
    lease.spec.as_ref()?.lease_transitions
}

fn record(lease: &Lease) -> Option<Record> {
    let record: Record = serde_json::from_str(lease.metadata.annotations.as_ref()?.get(RECORD)?).ok()?;
    (record.transition == transitions(lease)).then_some(record)
}

pub trait LeaseExt {
    fn holder(&self) -> Option<Identity>;
    fn duration(&self) -> Duration;
    fn last_rules(&self) -> LastRules;
    /// Whether its holder was able to write pods when it last renewed. `None` if it does not say.
    fn holder_writes(&self) -> Option<bool>;
    /// A version of the host. Each host pod that was deleted before it has had its last status copied.
    fn delivered(&self) -> Option<u64>;
    /// A daemon has asked a fallback for it.
    fn is_wanted(&self) -> bool;
    fn ask_for(&mut self, asker: &str);
    fn release(&mut self);
    /// With each claim, which also settles any request.
    fn record(&mut self, rules: &LastRules, writing: bool, delivered: Option<u64>);
}

impl LeaseExt for Lease {
    fn holder(&self) -> Option<Identity> {
        self.spec.as_ref()?.holder_identity.clone().filter(|holder| !holder.is_empty()).map(Identity)
    }

    fn duration(&self) -> Duration {
        let seconds = self.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
        Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into())
    }

    fn last_rules(&self) -> LastRules {
        record(self).map_or(LastRules::Unknown, |record| record.rules)
    }

    fn holder_writes(&self) -> Option<bool> {
        record(self).map(|record| record.writing)
    }

    fn delivered(&self) -> Option<u64> {
        // The first release says nothing, but was alive when it wrote this.
        record(self)
            .map_or_else(|| self.metadata.resource_version.as_ref()?.parse().ok(), |record| record.delivered)
    }

    fn is_wanted(&self) -> bool {
        self.metadata.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(WANTED_BY))
    }

    fn ask_for(&mut self, asker: &str) {
        self.metadata.annotations.get_or_insert_default().insert(WANTED_BY.to_owned(), asker.to_owned());
    }

    fn release(&mut self) {
        self.spec.get_or_insert_default().holder_identity = None;
    }

    fn record(&mut self, rules: &LastRules, writing: bool, delivered: Option<u64>) {
        let record = Record { transition: transitions(self), writing, rules: rules.clone(), delivered };
        let annotations = self.metadata.annotations.get_or_insert_default();
        annotations.insert(RECORD.to_owned(), Json::of(&record).text().to_owned());
        annotations.remove(WANTED_BY);
    }
}
