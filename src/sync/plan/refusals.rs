//! What a tenant wrote under a type that is not its own.

use std::collections::BTreeMap;

use super::{MAX_CONDITIONS, Owner, Pair, Rules, distinct};
use crate::sync::pod::{Author, Side};

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub type_: String,
    pub owner: Owner,
    /// The field manager on the virtual pod.
    pub writer: Option<String>,
}

impl Pair {
    pub fn refusals(&self, rules: Option<&Rules>) -> Vec<Refusal> {
        let (v, owners) = (&self.virtual_pod, self.owners(rules));
        let on_host: BTreeMap<_, _> =
            distinct(&self.host_pod.status).map(|c| (&c.type_, &c.status)).collect();
        let mut refusals = Vec::new();
        for condition in distinct(&v.status) {
            let type_ = &condition.type_;
            let Some(&owner) = owners.get(type_.as_str()) else { continue };
            // To compare reasons too would let a tenant test guesses at the host's.
            let differs = on_host.get(type_) != Some(&&condition.status);
            let is_refused = match owner {
                // Refused even if both values are equal, or a tenant could find out the host's value by guessing.
                Owner::Reserved | Owner::Refused => true,
                // The virtual pod's value may be a syncer's copy that is about to be brought up to date.
                Owner::HostShared | Owner::HostGate => {
                    differs && v.authors.of(type_, Side::Virtual) == Author::Original
                }
                _ => false,
            };
            if is_refused && refusals.len() < MAX_CONDITIONS {
                let writer = v.authors.condition_editor(type_).map(str::to_owned);
                refusals.push(Refusal { type_: type_.clone(), owner, writer });
            }
        }
        refusals
    }
}
