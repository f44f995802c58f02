//! What a tenant wrote under a type that is not its own.

use std::collections::BTreeMap;

use super::{History, MAX_CONDITIONS, Owner, Pair, Rules, ownership};
use crate::sync::{Side, pod::Author};

#[derive(Debug, PartialEq)]
pub struct Refusal {
    pub type_: String,
    pub owner: Owner,
    /// The field manager on the virtual pod.
    pub writer: Option<String>,
}

pub fn of(pair: &Pair, rules: Option<&Rules>) -> Vec<Refusal> {
    let v = &pair.virtual_pod;
    let owners = ownership::of(pair, rules);
    let on_host: BTreeMap<_, _> =
        pair.host_pod.status.distinct_conditions().map(|c| (&c.type_, &c.status)).collect();
    let mut refusals = Vec::new();
    for condition in v.status.distinct_conditions() {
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

/// The refusals that have not been reported. They count as reported from now on.
pub fn take_new(pair: &Pair, rules: Option<&Rules>, history: &mut History) -> Vec<Refusal> {
    let mut refusals = of(pair, rules);
    refusals.retain(|refusal| history.report_refusal(&refusal.type_));
    refusals
}
