//! Sets the kstatus conditions of a PodStatusSync.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};

use crate::sync::health::Verdict;

const READY: &str = "Ready";
const RECONCILING: &str = "Reconciling";
const STALLED: &str = "Stalled";

pub struct Conditions<'a> {
    pub list: &'a mut Vec<Condition>,
    pub generation: i64,
    pub now: Timestamp,
}

impl Conditions<'_> {
    fn get(&mut self, type_: &str) -> Option<&mut Condition> {
        self.list.iter_mut().find(|condition| condition.type_ == type_)
    }

    fn set(&mut self, type_: &str, holds: bool, reason: &str, message: &str) {
        let mut condition = Condition {
            type_: type_.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            reason: reason.to_owned(),
            message: message.to_owned(),
            observed_generation: Some(self.generation),
            last_transition_time: Time(self.now),
        };
        let Some(current) = self.get(type_) else { return self.list.push(condition) };
        if current.status == condition.status {
            condition.last_transition_time = current.last_transition_time.clone();
        }
        *current = condition;
    }

    /// A reconcile has begun. kstatus forbids `Stalled` at the same time.
    pub fn reconciling(&mut self, reason: &str, message: &str) {
        self.set(RECONCILING, true, reason, message);
        self.set(STALLED, false, "NotStalled", "");
    }

    /// A reconcile has ended, in health or in an error.
    pub fn conclude(&mut self, verdict: &Verdict) {
        let reason = verdict.reason.name();
        let message = &verdict.message;
        self.set(READY, verdict.is_ready(), reason, message);
        self.set(RECONCILING, false, "Reconciled", "");
        if verdict.reason.is_stalled() {
            self.set(STALLED, true, reason, message);
        } else {
            self.set(STALLED, false, "NotStalled", "");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sync::health::Reason;

    #[test]
    fn the_transition_time_moves_only_with_the_status() {
        let mut list = Vec::new();
        for (second, reason, ready_since, stalled_since) in [
            (1, Reason::InSync, 1, 1),
            (2, Reason::InSync, 1, 1),
            (3, Reason::LastingDrift, 3, 1),
            (4, Reason::PluginDead, 3, 4),
            (5, Reason::InSync, 5, 5),
        ] {
            let now = Timestamp::from_second(second).unwrap();
            let mut conditions = Conditions { list: &mut list, generation: second, now };
            conditions.conclude(&Verdict::new(reason, "why"));
            let mut since = |type_| conditions.get(type_).unwrap().last_transition_time.0.as_second();
            assert_eq!([since(READY), since(STALLED), since(RECONCILING)], [ready_since, stalled_since, 1]);
        }
    }
}
