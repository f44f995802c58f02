//! Keeps the author of a condition known when a pod's records are merged or wiped.

use std::collections::{BTreeMap, BTreeSet};

use super::{Update, distinct, ownership};
use crate::sync::pod::{Author, Digest, Pod, Side};

/// The conditions that our last write to a pod changed.
#[derive(Default)]
pub struct Sent(Vec<Digest>);

impl Sent {
    pub fn of(update: &Update) -> Self {
        let changed: BTreeSet<_> = update.conditions().filter(|kind| !ownership::is_built_in(kind)).collect();
        let sent = update.wanted.conditions.iter().filter(|condition| changed.contains(&*condition.kind));
        Self(sent.map(Digest::of).collect())
    }
}

/// A condition keeps its author for as long as it keeps its value, and one that we have just sent is ours.
/// `before` is the pod's former version, and is asked for only if needed.
pub fn recall_authors(pod: &mut Pod, side: Side, sent: Option<&Sent>, before: impl FnOnce() -> Option<Pod>) {
    let untraced: Vec<_> = distinct(&pod.status)
        .filter(|condition| !ownership::is_built_in(&condition.kind))
        .filter(|condition| pod.authors.of(&condition.kind, side) == Author::Unknown)
        .collect();
    if untraced.is_empty() {
        return;
    }
    let Some(before) = before() else { return };
    let former: BTreeMap<_, _> =
        distinct(&before.status).map(|condition| (&condition.kind, condition)).collect();
    for condition in untraced {
        let kind = &condition.kind;
        let former_author = former.get(kind).map(|_| before.authors.of(kind, side));
        // On the host, no value that a tenant chooses may turn the host's condition into ours.
        let could_be_ours = side == Side::Virtual || matches!(former_author, None | Some(Author::Syncer));
        let author = if former.get(kind) == Some(&condition) {
            before.authors.of(kind, side)
        } else if could_be_ours && sent.is_some_and(|sent| sent.0.contains(&Digest::of(condition))) {
            Author::Syncer
        } else {
            Author::Unknown
        };
        if author != Author::Unknown {
            pod.authors.recall(kind, author);
        }
    }
}
