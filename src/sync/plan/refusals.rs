//! What a tenant wrote under a type that is not its own.

use std::collections::BTreeMap;

use super::{MAX_CONDITIONS, Owner, Pair, Rules, distinct};
use crate::sync::pod::{Author, Side};

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub kind: String,
    pub owner: Owner,
    /// The field manager on the virtual pod.
    pub writer: Option<String>,
}

impl Pair {
    pub fn refusals(&self, rules: Option<&Rules>) -> Vec<Refusal> {
        let (v, owners) = (&self.virtual_pod, self.owners(rules));
        let on_host: BTreeMap<_, _> =
            distinct(&self.host_pod.status).map(|c| (&c.kind, (&c.status, &c.reason))).collect();
        let mut refusals = Vec::new();
        for condition in distinct(&v.status) {
            let kind = &condition.kind;
            let Some(&owner) = owners.get(kind.as_str()) else { continue };
            let differs = on_host.get(kind) != Some(&(&condition.status, &condition.reason));
            let is_refused = match owner {
                // Whatever the host's value is, or a tenant could find it out by guessing.
                Owner::Reserved | Owner::Refused | Owner::Untraced => true,
                // The virtual pod's may be a mere copy that is about to be brought up to date.
                Owner::HostShared | Owner::HostGate => {
                    differs && v.authors.of(kind, Side::Virtual) == Author::Other
                }
                _ => false,
            };
            if is_refused && refusals.len() < MAX_CONDITIONS {
                let writer = v.authors.condition_editor(kind).map(str::to_owned);
                refusals.push(Refusal { kind: kind.clone(), owner, writer });
            }
        }
        refusals
    }

    /// Custom conditions that count as the host's only because the host pod's records do not say who wrote them.
    pub fn untraced_on_host(&self, rules: Option<&Rules>) -> impl Iterator<Item = &str> {
        let h = &self.host_pod;
        distinct(&h.status).map(|condition| condition.kind.as_str()).filter(move |kind| {
            super::ownership::is_custom(kind)
                && h.authors.of(kind, Side::Host) == Author::Unknown
                && rules.is_none_or(|rules| rules.rule_for(kind).is_none())
        })
    }
}
