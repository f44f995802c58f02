//! The milestones of a virtual pod's life, found by comparing each version with the one before.
//!
//! They come from what the cache shows and not from our writes, since a reply can be lost, and since a tenant's
//! eviction or the plugin also changes a virtual pod.

use super::{explain, gates::is_hosts_gate};
use crate::sync::{
    log::about_pod,
    plan::{Pair, Rules},
    pod::{Condition, Pod, PodId},
    text::printable,
};

const DISRUPTION: &str = "DisruptionTarget";
const CONTAINERS: &str = "ContainersReady";

#[derive(Debug, PartialEq)]
pub enum Milestone {
    /// `last` is the condition that the pod waited for longest: a readiness gate, or `ContainersReady`.
    Ready {
        waited_seconds: i64,
        last: String,
    },
    NotReady {
        cause: String,
    },
    /// A readiness gate of the host was True, and is not any more.
    HostGateClosed {
        gate: String,
        state: String,
    },
    Disrupted {
        phase: String,
        reason: String,
    },
    Finished {
        phase: String,
        reason: String,
    },
}

impl Milestone {
    pub fn log(&self, v: &PodId, h: Option<&PodId>) {
        match self {
            Self::Ready { waited_seconds: waited_s, last } => {
                about_pod!(info, v, h, event = "ready", waited_s, last, "the pod is Ready");
            }
            Self::NotReady { cause } => {
                about_pod!(info, v, h, event = "not_ready", cause, "the pod is no longer Ready");
            }
            Self::HostGateClosed { gate, state } => {
                let message = "a readiness gate of the host has closed";
                about_pod!(info, v, h, event = "host_gate_closed", "type" = gate, state, "{message}");
            }
            Self::Disrupted { phase, reason } => {
                about_pod!(info, v, h, event = "disrupted", phase, reason, "the pod is disrupted");
            }
            Self::Finished { phase, reason } => {
                about_pod!(info, v, h, event = "finished", phase, reason, "the pod has finished");
            }
        }
    }
}

/// Small, since every pod has one.
#[derive(Clone, Copy, Default)]
pub struct Story {
    has_begun: bool,
    is_ready: bool,
    has_told_disruption: bool,
    is_finished: bool,
    /// In Unix seconds.
    unready_since: u32,
    /// The first of [`needed_for_ready`] that was unmet, when any last was.
    awaited: Option<u8>,
    /// A bit for each of the host pod's last gates that is True. The host's stand after the tenant's.
    open_gates: u16,
}

fn needed_for_ready(h: &Pod) -> impl Iterator<Item = &str> {
    [CONTAINERS].into_iter().chain(h.declared.readiness_gates.iter().map(String::as_str))
}

fn is_met(pod: &Pod, type_: &str) -> bool {
    pod.status.condition(type_).is_some_and(Condition::is_true)
}

fn phase(v: &Pod) -> String {
    printable(v.status.field("phase").unwrap_or_default())
}

impl Story {
    /// For each new version of either pod. `now` is in Unix seconds.
    ///
    /// A tenant's eviction can come while no replica writes, so a disruption waits for one that `may_write`. The other
    /// milestones need a writer, and a pod's first version has none of those.
    pub fn advance(
        &mut self,
        v: &Pod,
        pair: Option<&Pair>,
        rules: Option<&Rules>,
        may_write: bool,
        now: i64,
    ) -> Vec<Milestone> {
        let before = *self;
        self.has_begun = true;
        self.is_ready = v.status.is_ready();
        self.is_finished = v.status.is_finished();
        if !self.is_ready
            && let Some(Pair { host_pod: h, .. }) = pair
        {
            // A tenant can declare thousands of gates.
            let unmet = (0..u8::MAX).zip(needed_for_ready(h)).find(|(_, type_)| !is_met(h, type_));
            self.awaited = unmet.map(|(index, _)| index).or(self.awaited);
        }

        let mut milestones = Vec::new();
        if let Some(pair) = pair {
            self.follow_gates(pair, rules, &mut milestones);
        }
        let had_finished = if before.has_begun { before.is_finished } else { self.is_finished };
        match v.status.condition(DISRUPTION).filter(|condition| condition.is_true()) {
            None => self.has_told_disruption = false,
            Some(condition) if may_write && !self.has_told_disruption && !had_finished => {
                self.has_told_disruption = true;
                milestones
                    .push(Milestone::Disrupted { phase: phase(v), reason: printable(&condition.reason) });
            }
            Some(_) => {}
        }
        if !before.has_begun {
            let since = v.status.condition("Ready").and_then(Condition::changed_at).unwrap_or(v.created);
            self.unready_since = since.try_into().unwrap_or_default();
            return milestones;
        }
        if self.is_ready && !before.is_ready {
            let waited_seconds = (now - i64::from(self.unready_since)).max(0);
            milestones.push(Milestone::Ready { waited_seconds, last: self.take_last(pair) });
        } else if !self.is_ready && before.is_ready {
            self.unready_since = now.try_into().unwrap_or_default();
            milestones.push(Milestone::NotReady { cause: why_no_longer_ready(pair, rules) });
        }
        if self.is_finished && !before.is_finished {
            milestones.push(Milestone::Finished { phase: phase(v), reason: explain::why_finished(v) });
        }
        milestones
    }

    fn follow_gates(&mut self, pair: &Pair, rules: Option<&Rules>, milestones: &mut Vec<Milestone>) {
        let (h, were_open) = (&pair.host_pod, std::mem::take(&mut self.open_gates));
        for (bit, gate) in (0..u16::BITS).zip(h.declared.readiness_gates.iter().rev()) {
            if is_met(h, gate) {
                self.open_gates |= 1 << bit;
            } else if were_open & (1 << bit) != 0
                && is_hosts_gate(pair, gate, pair.owners(rules).get(&**gate))
            {
                let state = printable(&explain::gate_state(h, gate));
                milestones.push(Milestone::HostGateClosed { gate: printable(gate), state });
            }
        }
    }

    /// What was seen counts before the conditions' own times, which many controllers leave out.
    fn take_last(&mut self, pair: Option<&Pair>) -> String {
        let Some(Pair { host_pod: h, .. }) = pair else { return "<unknown>".to_owned() };
        let last = match self.awaited.take() {
            Some(index) => needed_for_ready(h).nth(index.into()),
            None => needed_for_ready(h)
                .take(u8::MAX.into())
                .max_by_key(|type_| h.status.condition(type_).and_then(Condition::changed_at)),
        };
        printable(last.unwrap_or(CONTAINERS))
    }
}

fn why_no_longer_ready(pair: Option<&Pair>, rules: Option<&Rules>) -> String {
    match pair {
        None => "its host pod is gone".to_owned(),
        Some(pair) if pair.host_pod.status.is_ready() => {
            let writer = pair.virtual_pod.authors.condition_editor("Ready").unwrap_or("<unknown>");
            format!("the host pod is Ready, and {} changed Ready on the virtual pod", printable(writer))
        }
        Some(pair) => explain::why_not_ready(pair, rules),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Milestone::*, *};
    use crate::{sync::plan::tests::pair, testing::fixture::Fixture};

    fn with(conditions: &[(&str, &str)]) -> Fixture {
        let add = |pod: Fixture, (type_, status): &(&str, &str)| pod.condition(type_, status, "x");
        conditions.iter().fold(Fixture::new().gate("g"), add)
    }

    #[test]
    fn each_milestone_comes_once_and_ready_names_what_came_last() {
        let ready = || with(&[(CONTAINERS, "True"), ("g", "True"), ("Ready", "True")]);
        let gate_first = || with(&[(CONTAINERS, "False"), ("g", "True"), ("Ready", "False")]);
        let containers_first = || with(&[(CONTAINERS, "True"), ("Ready", "False")]);
        let evicted = || {
            containers_first().raw_condition(json!({"type": DISRUPTION, "status": "True", "reason": "Drain"}))
        };
        let failed = evicted().field("phase", json!("Failed")).field("reason", json!("Evicted"));
        let not_ready = |cause: &str| NotReady { cause: cause.to_owned() };
        let steps = [
            (ready(), vec![]),
            (containers_first(), vec![not_ready("readiness gate g is not set")]),
            (containers_first(), vec![]),
            (ready(), vec![Ready { waited_seconds: 20, last: "g".into() }]),
            (gate_first(), vec![not_ready("the host reports Ready=False")]),
            (ready(), vec![Ready { waited_seconds: 10, last: CONTAINERS.into() }]),
            (ready(), vec![]),
            (
                evicted(),
                vec![
                    Disrupted { phase: "Pending".into(), reason: "Drain".into() },
                    not_ready("readiness gate g is not set"),
                ],
            ),
            (failed.clone(), vec![Finished { phase: "Failed".into(), reason: "Evicted".into() }]),
            (failed, vec![]),
        ];
        let (mut story, rules) = (Story::default(), Rules::default());
        for (now, (pod, expected)) in (1000..).step_by(10).zip(steps) {
            let pair = pair(&pod, &pod);
            assert_eq!(
                story.advance(&pair.virtual_pod, Some(&pair), Some(&rules), true, now),
                expected,
                "at {now}"
            );
        }
    }

    #[test]
    fn a_disruption_from_a_time_without_a_writer_is_told_by_the_next() {
        let evicted = with(&[(DISRUPTION, "True")]).pod();
        let mut story = Story::default();
        let told = [false, false, true, true]
            .map(|may_write| story.advance(&evicted, None, None, may_write, 0).len());
        assert_eq!(told, [0, 0, 1, 0]);
        let long_ago = with(&[(DISRUPTION, "True")]).field("phase", json!("Failed")).pod();
        assert_eq!(Story::default().advance(&long_ago, None, None, true, 0), []);
    }

    #[test]
    fn a_replica_that_saw_no_wait_goes_by_the_conditions_times() {
        let at = |type_, status, time| json!({"type": type_, "status": status, "lastTransitionTime": time});
        let waiting = with(&[]).raw_condition(at("Ready", "False", "1970-01-01T00:00:05Z"));
        let ready = with(&[("Ready", "True")])
            .raw_condition(at("g", "True", "1970-01-01T00:00:10Z"))
            .raw_condition(at(CONTAINERS, "True", "1970-01-01T00:00:19Z"));
        let mut story = Story::default();
        let [_, milestones] =
            [&waiting, &ready].map(|v| story.advance(&v.pod(), Some(&pair(v, &ready)), None, true, 20));
        assert_eq!(milestones, [Ready { waited_seconds: 15, last: CONTAINERS.into() }]);
    }
}
