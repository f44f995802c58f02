//! The two marks by which a writer knows its own copies, whatever becomes of `managedFields`. Both are stored formats.
//!
//! On the host pod, the *receipt* lists the conditions that were pushed. It is a condition itself, so a tool that writes
//! back an outdated list of conditions also writes back the receipt that fits that list.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use sha2::{Digest, Sha256};

use super::{Condition, Json, Status};

pub const RECEIPT: &str = "pod-status-syncer.dev/pushed";
/// The `lastProbeTime` of the virtual pod's copy of a host's gate. Go would store the time 0 as none.
pub const COPIED_FROM_HOST: &str = "1970-01-01T00:00:01Z";

/// A digest of each pushed value, by type.
#[derive(Default, PartialEq)]
pub struct Receipt(BTreeMap<String, String>);

/// The UID makes a receipt worthless on any other pod.
fn digest(uid: &str, condition: &Condition) -> String {
    let Condition { status, reason, message, last_probe_time, last_transition_time, .. } = condition;
    let value = Json::of(&(uid, status, reason, message, last_probe_time, last_transition_time));
    BASE64_URL_SAFE_NO_PAD.encode(&Sha256::digest(value.text())[..12])
}

impl Receipt {
    /// A receipt that cannot be read names nothing.
    pub fn in_status(status: &Status) -> Self {
        let entries =
            status.condition(RECEIPT).and_then(|receipt| serde_json::from_str(&receipt.message).ok());
        Self(entries.unwrap_or_default())
    }

    pub fn of(uid: &str, pushed: &[Condition]) -> Self {
        Self(pushed.iter().map(|condition| (condition.type_.clone(), digest(uid, condition))).collect())
    }

    pub fn matches(&self, uid: &str, condition: &Condition) -> bool {
        self.0.get(&condition.type_).is_some_and(|pushed| *pushed == digest(uid, condition))
    }

    pub fn is_part_of(&self, other: &Self) -> bool {
        self.0.iter().all(|(type_, pushed)| other.0.get(type_) == Some(pushed))
    }

    /// `None` if nothing was pushed.
    pub fn condition(&self) -> Option<Condition> {
        let message = (!self.0.is_empty()).then(|| Json::of(&self.0).text().to_owned())?;
        Some(Condition {
            type_: RECEIPT.to_owned(),
            status: "True".to_owned(),
            message,
            ..Condition::default()
        })
    }
}
