//! The milestones of a virtual pod's life, found by comparing each version with the one before.
//!
//! They come from what the cache shows and not from our writes, since a reply can be lost, and since a tenant's
//! eviction or the plugin also changes a virtual pod.

use super::{explain, gates::is_hosts_gate};
use crate::sync::{
    Pair, Pod, Rules,
    log::{about_pair, about_pod},
    plan::ownership,
    pod::Condition,
    printable,
};

const CONTAINERS: &str = "ContainersReady";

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
    /// The bits of those of [`last_gates`] that are True.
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

/// The host's gates stand after the tenant's, so the last ones are those that are followed.
fn last_gates(h: &Pod) -> impl Iterator<Item = (u16, &String)> {
    (0..u16::BITS).map(|place| 1 << place).zip(h.declared.readiness_gates.iter().rev())
}

fn disruption(v: &Pod) -> Option<&Condition> {
    v.status.condition("DisruptionTarget").filter(|condition| condition.is_true())
}

impl Story {
    /// For each new version of either pod. `now` is in Unix seconds.
    ///
    /// A tenant's eviction can come while no replica writes, so a disruption waits for one that `may_write`.
    pub fn advance(&mut self, v: &Pod, pair: Option<&Pair>, may_write: bool, now: i64) {
        let before = *self;
        self.has_begun = true;
        self.is_ready = v.status.is_ready();
        self.is_finished = v.status.is_finished();
        if let Some(Pair { host_pod: h, .. }) = pair {
            // A tenant can declare thousands of gates.
            let unmet = (0..u8::MAX).zip(needed_for_ready(h)).find(|(_, type_)| !is_met(h, type_));
            self.awaited = unmet.map(|(index, _)| index).or(self.awaited);
            self.open_gates = last_gates(h).filter(|(_, gate)| is_met(h, gate)).map(|(bit, _)| bit).sum();
        }
        if self.is_ready {
            self.awaited = None;
        }
        let had_finished = if before.has_begun { before.is_finished } else { self.is_finished };
        self.has_told_disruption |= may_write && !had_finished;
        self.has_told_disruption &= disruption(v).is_some();
        if !before.has_begun {
            let since = v.status.condition("Ready").and_then(Condition::changed_at).unwrap_or(v.created);
            self.unready_since = since.try_into().unwrap_or_default();
        } else if before.is_ready && !self.is_ready {
            self.unready_since = now.try_into().unwrap_or_default();
        }
    }

    /// Logs the milestones that [`Self::advance`] has passed since `before`.
    pub fn log_since(self, before: Self, v: &Pod, pair: Option<&Pair>, rules: &Rules, now: i64) {
        let h = pair.map(|pair| &pair.host_pod.id);
        if let Some(pair) = pair {
            log_closed_gates(pair, before.open_gates & !self.open_gates, rules);
        }
        if self.has_told_disruption && !before.has_told_disruption {
            let reason = disruption(v).map(|condition| printable(&condition.reason));
            about_pod!(info, v.id, h, event = "disrupted", phase = phase(v), reason, "the pod is disrupted");
        }
        if !before.has_begun {
            return;
        }
        if self.is_ready && !before.is_ready {
            let waited_s = (now - i64::from(self.unready_since)).max(0);
            let last = pair.map_or("<unknown>".to_owned(), |pair| before.last_met(&pair.host_pod));
            about_pod!(info, v.id, h, event = "ready", waited_s, last, "the pod is Ready");
        } else if !self.is_ready && before.is_ready {
            let cause = why_no_longer_ready(pair, rules);
            about_pod!(info, v.id, h, event = "not_ready", cause, "the pod is no longer Ready");
        }
        if self.is_finished && !before.is_finished {
            let reason = explain::why_finished(v);
            about_pod!(info, v.id, h, event = "finished", phase = phase(v), reason, "the pod has finished");
        }
    }

    /// The condition that the pod waited for longest. What was seen counts before the conditions' own times, which many
    /// controllers leave out.
    fn last_met(self, h: &Pod) -> String {
        let changed_at = |type_: &&str| h.status.condition(type_).and_then(Condition::changed_at);
        let last = match self.awaited {
            Some(index) => needed_for_ready(h).nth(index.into()),
            None => needed_for_ready(h).take(u8::MAX.into()).max_by_key(changed_at),
        };
        printable(last.unwrap_or(CONTAINERS))
    }
}

/// `closed` has the bits of [`last_gates`].
fn log_closed_gates(pair: &Pair, closed: u16, rules: &Rules) {
    let h = &pair.host_pod;
    for (_, gate) in last_gates(h).filter(|(bit, _)| closed & bit != 0) {
        if is_hosts_gate(pair, gate, ownership::of(pair, Some(rules)).get(&**gate)) {
            let (gate, state) = (printable(gate), printable(&explain::gate_state(h, gate)));
            let message = "a readiness gate of the host has closed";
            about_pair!(info, pair, event = "host_gate_closed", "type" = gate, state, "{message}");
        }
    }
}

fn why_no_longer_ready(pair: Option<&Pair>, rules: &Rules) -> String {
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

    use super::*;
    use crate::{
        sync::plan::tests::pair,
        testing::{fixture::Fixture, logged::fields_logged_by},
    };

    const DISRUPTION: &str = "DisruptionTarget";

    fn with(conditions: &[(&str, &str)]) -> Fixture {
        let add = |pod: Fixture, (type_, status): &(&str, &str)| pod.condition(type_, status, "x");
        conditions.iter().fold(Fixture::new().gate("g"), add)
    }

    fn tell(story: &mut Story, v: &Fixture, h: Option<&Fixture>, may_write: bool, now: i64) -> Vec<String> {
        let (before, pair) = (*story, h.map(|h| pair(v, h)));
        story.advance(&v.pod(), pair.as_ref(), may_write, now);
        fields_logged_by(|| story.log_since(before, &v.pod(), pair.as_ref(), &Rules::default(), now))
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
        let gate_is_unset = "event=not_ready cause=readiness gate g is not set";
        let steps = [
            (ready(), vec![]),
            (containers_first(), vec![gate_is_unset]),
            (containers_first(), vec![]),
            (ready(), vec!["event=ready waited_s=20 last=g"]),
            (gate_first(), vec!["event=not_ready cause=the host reports Ready=False"]),
            (ready(), vec!["event=ready waited_s=10 last=ContainersReady"]),
            (ready(), vec![]),
            (evicted(), vec!["event=disrupted phase=Pending reason=Drain", gate_is_unset]),
            (failed.clone(), vec!["event=finished phase=Failed reason=Evicted"]),
            (failed, vec![]),
        ];
        let mut story = Story::default();
        for (now, (pod, expected)) in (1000..).step_by(10).zip(steps) {
            assert_eq!(tell(&mut story, &pod, Some(&pod), true, now), expected, "at {now}");
        }
    }

    #[test]
    fn a_disruption_from_a_time_without_a_writer_is_told_by_the_next() {
        let evicted = with(&[(DISRUPTION, "True")]);
        let mut story = Story::default();
        let told =
            [false, false, true, true].map(|may_write| tell(&mut story, &evicted, None, may_write, 0).len());
        assert_eq!(told, [0, 0, 1, 0]);
        let long_ago = evicted.field("phase", json!("Failed"));
        assert_eq!(tell(&mut Story::default(), &long_ago, None, true, 0), [""; 0]);
    }

    #[test]
    fn a_replica_that_saw_no_wait_goes_by_the_conditions_times() {
        let at = |type_, status, time| json!({"type": type_, "status": status, "lastTransitionTime": time});
        let waiting = with(&[]).raw_condition(at("Ready", "False", "1970-01-01T00:00:05Z"));
        let ready = with(&[("Ready", "True")])
            .raw_condition(at("g", "True", "1970-01-01T00:00:10Z"))
            .raw_condition(at(CONTAINERS, "True", "1970-01-01T00:00:19Z"));
        let mut story = Story::default();
        let [_, told] = [&waiting, &ready].map(|v| tell(&mut story, v, Some(&ready), true, 20));
        assert_eq!(told, ["event=ready waited_s=15 last=ContainersReady"]);
    }
}
