//! The writes that are safe while a replica of vcluster without the plugin may run, as in a rollout.
//!
//! When a virtual pod's conditions change, that replica writes them over the host pod's. So a virtual pod that lacked
//! the host's conditions would cost the host pod those. The virtual pod gets just what stock vcluster would give it,
//! which also leaves that replica nothing to undo.

use super::{Pair, Rules, Storable, Update, claims, containers, down, ownership, up};
use crate::sync::{Side, pod::RECEIPT};

/// Takes the place of [`Pair::plan`].
pub fn plan(pair: &Pair, target: Side, rules: Option<&Rules>, storable: &Storable) -> Option<Update> {
    if target == Side::Host {
        return pair.plan(target, rules, storable);
    }
    let (v, h) = (&pair.virtual_pod, &pair.host_pod);
    let filtered = up::wanted(pair, rules)?;
    // A host pod that has gone can lose nothing, and an end that is final stays.
    if pair.host_gone || filtered.fields.get("phase") != h.status.fields.get("phase") {
        return Update::between(&v.status, filtered, storable).filter(|_| pair.host_gone);
    }
    // The host pod's conditions, as they are once the tenant's have gone down.
    let mut wanted = down::status(pair, &ownership::of(pair, rules.or(Some(&Rules::default()))));
    wanted.conditions.retain(|condition| condition.type_ != RECEIPT);
    wanted.conditions.extend(v.status.condition(RECEIPT).cloned());
    if wanted.is_ready() && !filtered.is_ready() {
        up::hold_ready(&mut wanted, &v.status);
    }
    for field in claims::FIELDS.into_iter().chain(["qosClass", "nominatedNodeName"]) {
        wanted.set_field(field, filtered.fields.get(field).cloned());
    }
    containers::drop_injected(&v.declared, &mut wanted);
    Update::between(&v.status, wanted, storable)
}
