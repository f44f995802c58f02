//! The two things that can call for a write.

use super::cache::State;
use crate::sync::{
    plan::{Pair, Rules, Storable, Update, stranded},
    pod::{Pod, Side},
};

pub enum Work {
    Pair(Box<Pair>),
    /// A virtual pod without a host pod, which is stranded from the second `from` on.
    Stranded {
        pod: Box<Pod>,
        from: i64,
        now: i64,
    },
}

impl Work {
    pub fn of(state: State, now: i64) -> Option<Self> {
        match state {
            State::Pair(pair) => Some(Self::Pair(pair)),
            State::VirtualOnly(pod) => stranded::from(&pod).map(|from| Self::Stranded { pod, from, now }),
            _ => None,
        }
    }

    pub fn pair(&self) -> Option<&Pair> {
        match self {
            Self::Pair(pair) => Some(pair),
            Self::Stranded { .. } => None,
        }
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

    pub fn plan(&self, side: Side, rules: Option<&Rules>, storable: &Storable) -> Option<Update> {
        match self {
            Self::Pair(pair) => pair.plan(side, rules, storable),
            Self::Stranded { pod, from, now }
                if side == Side::Virtual && from <= now && !pod.status.is_finished() =>
            {
                stranded::plan(pod, storable)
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

    /// A host claim that must be read before the plan for `side` is whole.
    pub fn unresolved_claim(&self, side: Side) -> Option<String> {
        self.pair().filter(|_| side == Side::Virtual)?.unresolved_claims().pop()
    }
}
