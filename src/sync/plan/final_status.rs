//! The write with which the plugin ends a virtual pod, when no writer has done so in time.

use super::{ClaimNames, History, Pair, Storable, Update, claims, ownership, up};
use crate::sync::pod::{Authors, Pod};

/// What [`plan`] needs of a finished host pod. Custom conditions are dropped, since a tenant can make them huge.
pub fn essentials(mut h: Pod) -> Pod {
    h.status.conditions.retain(|condition| !ownership::is_custom(&condition.type_));
    Pod { authors: Authors::default(), ..h }
}

/// The plugin knows neither the rules nor the claims' names, so custom conditions and claims stay as they are.
pub fn plan(v: &Pod, h: Pod) -> Option<Update> {
    let pair = Pair {
        virtual_pod: v.clone(),
        host_pod: h,
        host_gone: false,
        claims: ClaimNames::new(),
        history: History::default(),
        beside_vcluster: true,
    };
    if v.status.is_finished() || v.controlled_by_another || pair.predates_restore() {
        return None;
    }
    let mut wanted = up::status(&pair, None);
    for field in claims::FIELDS {
        wanted.set_field(field, v.status.fields.get(field).cloned());
    }
    Update::between(&v.status, wanted, &Storable::default())
}
