//! Keeps the author of a condition known when a pod's records are merged or wiped.

use std::collections::{BTreeMap, BTreeSet};

use super::{Update, distinct, ownership};
use crate::sync::pod::{Author, Digest, Pod, Side};

/// The conditions that our last write to a pod changed.
#[derive(Default)]
pub struct Sent(Vec<Digest>);

impl Sent {
    pub fn of(update: &Update) -> Self {
        let changed: BTreeSet<_> =
            update.conditions().filter(|type_| !ownership::is_built_in(type_)).collect();
        let sent = update.wanted.conditions.iter().filter(|condition| changed.contains(&*condition.type_));
        Self(sent.map(Digest::of).collect())
    }
}

/// A condition keeps its author for as long as it keeps its value, and a value that we have just sent is ours. `before`
/// gives the pod's former version, and is called only if needed.
pub fn recall_authors(pod: &mut Pod, side: Side, sent: Option<&Sent>, before: impl FnOnce() -> Option<Pod>) {
    let untraced: Vec<_> = distinct(&pod.status)
        .filter(|condition| !ownership::is_built_in(&condition.type_))
        .filter(|condition| pod.authors.of(&condition.type_, side) == Author::Unknown)
        .collect();
    if untraced.is_empty() {
        return;
    }
    let Some(before) = before() else { return };
    let former: BTreeMap<_, _> =
        distinct(&before.status).map(|condition| (&condition.type_, condition)).collect();
    for condition in untraced {
        let type_ = &condition.type_;
        let former_author = former.get(type_).map(|_| before.authors.of(type_, side));
        // On the host pod, a tenant must not be able to make a host's condition ours by choosing its value.
        let could_be_ours = side == Side::Virtual || matches!(former_author, None | Some(Author::Syncer));
        let author = if former.get(type_) == Some(&condition) {
            before.authors.of(type_, side)
        } else if could_be_ours && sent.is_some_and(|sent| sent.0.contains(&Digest::of(condition))) {
            Author::Syncer
        } else {
            Author::Unknown
        };
        if author != Author::Unknown {
            pod.authors.recall(type_, author);
        }
    }
}
