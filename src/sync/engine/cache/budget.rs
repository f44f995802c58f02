//! The memory that huge pods share. A tenant can give each of its pods a status of over a megabyte.
//!
//! A pod that does not fit is skipped: only its name and version are kept, until a change or a refresh finds room.
//! Meanwhile the plugin's fallback syncs it.

use super::{
    Cached, PodVersion,
    entry::{Body, excess},
};
use crate::sync::{Side, log::about_pod, pod::Packed};

const BUDGET_BYTES: usize = 32 << 20;
/// The limit for pods that are cached already: a small change must not push a pod out.
const LIMIT_FOR_SMALL_CHANGES: usize = BUDGET_BYTES + (2 << 20);
const SMALL_CHANGE_BYTES: usize = 16 << 10;
/// The limit for deleted host pods, which cannot be read again.
const LIMIT_FOR_FINAL_STATUSES: usize = LIMIT_FOR_SMALL_CHANGES + (2 << 20);

/// `earlier` is the cached version of the same pod, and `used` is what all cached pods take of the budget.
pub(super) fn admit(version: &PodVersion, earlier: Option<&Cached>, used: usize) -> Body {
    let side = version.watch.side();
    let id = version.id;
    let skipped = |why: &str| {
        let host_pod = (side == Side::Host).then_some(id);
        about_pod!(warn, id, host_pod, cluster = side.name(), "skipping a pod {why}");
        Body::Skipped(Box::new(id.clone()))
    };
    let Some(packed) = version.pod.map(Packed::new) else {
        return skipped("that cannot be decoded");
    };
    let needed = excess(&packed);
    if needed == 0 {
        return Body::Packed(packed);
    }
    let earlier = earlier.filter(|cached| cached.is_packed());
    let limit = if version.deleted {
        LIMIT_FOR_FINAL_STATUSES
    } else if earlier.is_some_and(|earlier| needed <= earlier.excess() + SMALL_CHANGE_BYTES) {
        LIMIT_FOR_SMALL_CHANGES
    } else {
        BUDGET_BYTES
    };
    if used - earlier.map_or(0, Cached::excess) + needed <= limit {
        Body::Packed(packed)
    } else {
        skipped("with a huge status: the memory for such pods is used up")
    }
}
