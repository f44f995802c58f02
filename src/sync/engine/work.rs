//! The two things that can call for a write.

use super::cache::{Entry, EntryState};
use crate::sync::{
    Now, Pair, Pod, PodId, Rules, Side,
    plan::{History, Storable, Update, claims, stranded},
};

pub enum Work {
    Pair(Box<Pair>),
    /// A virtual pod without a host pod, which is stranded from the second `from` on.
    Stranded {
        pod: Box<Pod>,
        history: History,
        from: i64,
        now: i64,
    },
}

impl Work {
    pub fn of(state: EntryState, entry: &Entry, now: Now) -> Option<Self> {
        let now = now.wall.as_second();
        match state {
            EntryState::Pair(pair) => Some(Self::Pair(pair)),
            EntryState::VirtualOnly(pod) => stranded::from(&pod).map(|from| Self::Stranded {
                pod,
                history: entry.history.clone(),
                from,
                now,
            }),
            _ => None,
        }
    }

    pub fn host_pod(&self) -> Option<&PodId> {
        Some(&self.pair()?.host_pod.id)
    }

    pub fn pair(&self) -> Option<&Pair> {
        match self {
            Self::Pair(pair) => Some(pair),
            Self::Stranded { .. } => None,
        }
    }

    /// Whether the host pod is deleted, and kept only until the write that is due now has been made.
    pub fn is_final_status(&self) -> bool {
        self.pair().is_some_and(|pair| pair.host_gone && !pair.awaits_deletion())
    }

    pub fn target(&self, side: Side) -> &Pod {
        match self {
            Self::Pair(pair) => pair.pod(side),
            Self::Stranded { pod, .. } => pod,
        }
    }

    pub fn target_mut(&mut self, side: Side) -> &mut Pod {
        match self {
            Self::Pair(pair) => pair.pod_mut(side),
            Self::Stranded { pod, .. } => pod,
        }
    }

    pub fn plan(&self, side: Side, rules: &Rules, storable: &Storable) -> Option<Update> {
        match self {
            Self::Pair(pair) => pair.plan(side, Some(rules), storable),
            Self::Stranded { pod, history, from, now }
                if side == Side::Virtual && from <= now && !pod.status.is_finished() =>
            {
                stranded::plan(pod, history, storable)
            }
            Self::Stranded { .. } => None,
        }
    }

    /// The second at which the plan for `side` will change although no pod does.
    pub fn changes_at(&self, side: Side) -> Option<i64> {
        match self {
            Self::Stranded { from, now, .. } if side == Side::Virtual && from > now => Some(*from),
            _ => None,
        }
    }

    /// A host claim that must be read before the plan for `side` is complete.
    pub fn unresolved_claim(&self, side: Side) -> Option<String> {
        if side == Side::Virtual { claims::unresolved(self.pair()?).pop() } else { None }
    }
}
