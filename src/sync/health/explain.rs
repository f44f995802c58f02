//! Why a pod is not Ready, for operators: the answer may name the host's own gates and containers.

use crate::sync::{
    Owner, Pair, Pod, Rules, Side,
    plan::ownership,
    pod::{Author, Condition, ContainerState, ContainerStatus},
    printable,
};

pub fn is_ready(pair: &Pair) -> bool {
    pair.virtual_pod.status.is_ready() && pair.host_pod.status.is_ready()
}

pub fn why_not_ready(pair: &Pair, rules: &Rules) -> String {
    let host = &pair.host_pod;
    if host.status.is_ready() {
        return "the host pod is Ready, but that has not reached the virtual pod".to_owned();
    }
    if host.status.is_finished() {
        return format!("the pod has finished: {}", host.status.field("phase").unwrap_or(""));
    }
    let mut causes = Vec::new();
    if let Some(scheduled) = host.status.condition("PodScheduled")
        && !scheduled.is_true()
    {
        causes.push(format!("not scheduled: {}", scheduled.reason));
    }
    let init = containers(host, "initContainerStatuses", "init container");
    causes.extend(if init.is_empty() { containers(host, "containerStatuses", "container") } else { init });
    causes.extend(unmet_gates(pair, rules).take(10));
    if !causes.is_empty() {
        printable(&causes.join("; "))
    } else if host.is_terminating() {
        "the pod is terminating".to_owned()
    } else if let Some(ready) = host.status.condition("Ready") {
        printable(format!("the host reports Ready={} {}", ready.status, ready.reason).trim_end())
    } else {
        "the kubelet has not reported yet".to_owned()
    }
}

/// Why a virtual pod has no host pod yet. With a virtual scheduler, vcluster creates the host pod only once the virtual
/// pod has a node. Where no such scheduler is known, the pod's own gates or conditions may show the wait.
pub fn why_unscheduled(v: &Pod, virtual_scheduler: bool) -> Option<String> {
    const GATED: &str = "SchedulingGated";
    if v.bound {
        return None;
    }
    if v.declared.has_scheduling_gates {
        return Some(format!("not scheduled: {GATED}"));
    }
    // The server's SchedulingGated condition outlasts the gates, and a condition copied from the host says nothing
    // about the virtual cluster's scheduler.
    let verdict = v.status.condition("PodScheduled").filter(|condition| {
        !condition.is_true()
            && condition.reason != GATED
            && v.authors.of(&condition.type_, Side::Virtual) != Author::Syncer
    });
    let Some(verdict) = verdict else {
        return virtual_scheduler.then(|| "not scheduled: no scheduler has looked at it yet".to_owned());
    };
    let text = format!("not scheduled: {}: {}", verdict.reason, verdict.message);
    Some(printable(text.trim_end_matches([':', ' '])))
}

/// The pod's own reason, such as `Evicted`, or else how its containers ended.
pub fn why_finished(pod: &Pod) -> String {
    if let Some(reason) = pod.status.field::<String>("reason") {
        return printable(&reason);
    }
    let lists = ["initContainerStatuses", "containerStatuses"]
        .map(|list| pod.status.field::<Vec<ContainerStatus>>(list));
    let mut failed = lists.iter().flatten().flatten();
    match failed.find(|container| container.state.terminated.as_ref().is_some_and(|end| end.exit_code != 0)) {
        Some(container) => printable(&format!("container {} {}", container.name, describe_state(container))),
        None if pod.status.field("phase") == Some("Succeeded") => "Completed".to_owned(),
        None => "<unknown>".to_owned(),
    }
}

/// What follows a container's name in a sentence.
pub fn describe_state(container: &ContainerStatus) -> String {
    match &container.state {
        ContainerState { waiting: Some(detail), .. } => format!("is waiting: {}", detail.reason),
        ContainerState { terminated: Some(detail), .. } if detail.reason == "OOMKilled" => {
            format!("exited with {}: OOMKilled", detail.exit_code)
        }
        ContainerState { terminated: Some(detail), .. } => format!("exited with {}", detail.exit_code),
        _ if container.ready => "is ready".to_owned(),
        _ => "is not ready".to_owned(),
    }
}

fn containers(pod: &Pod, field: &str, noun: &str) -> Vec<String> {
    let containers: Vec<ContainerStatus> = pod.status.field(field).unwrap_or_default();
    let unready = containers.iter().filter(|container| !container.ready);
    unready.map(|container| format!("{noun} {} {}", container.name, describe_state(container))).collect()
}

/// Names the host controller behind a condition of the host pod, if one is.
fn written_by(h: &Pod, type_: &str) -> String {
    match h.authors.condition_editor(type_) {
        Some(manager) if h.authors.of(type_, Side::Host) != Author::Syncer => {
            format!(", written by {manager}")
        }
        _ => String::new(),
    }
}

/// What follows "is" in a sentence about a gate of the host pod.
pub fn gate_state(h: &Pod, gate: &str) -> String {
    match h.status.condition(gate) {
        Some(condition) => format!("{}{}{}", condition.status, condition.why(), written_by(h, gate)),
        None => "not set".to_owned(),
    }
}

/// A gate that a rule or the host holds back is worded so, or it would read like a write that does not arrive.
fn unmet_gates<'a>(pair: &'a Pair, rules: &'a Rules) -> impl Iterator<Item = String> {
    let (v, h) = (&pair.virtual_pod, &pair.host_pod);
    let owners = std::cell::LazyCell::new(move || ownership::of(pair, Some(rules)));
    h.declared.readiness_gates.iter().filter_map(move |gate| {
        if h.status.condition(gate).is_some_and(Condition::is_true) {
            return None;
        }
        let state = gate_state(h, gate);
        if !v.has_gate(gate) {
            return Some(format!("the host's readiness gate {gate} is {state}"));
        }
        let is_true_here = v.status.condition(gate).is_some_and(Condition::is_true);
        Some(match owners.get(gate.as_str()) {
            Some(Owner::Reserved | Owner::Leaked | Owner::Revoked | Owner::HostShared) => {
                format!("readiness gate {gate} is kept for the host, and on the host pod it is {state}")
            }
            Some(Owner::HostGate | Owner::Refused) => {
                format!("readiness gate {gate} belongs to a host controller, and is {state}")
            }
            _ if !is_true_here => format!("readiness gate {gate} is {state}"),
            _ if rules.upward_only => {
                format!(
                    "readiness gate {gate} is True on the virtual pod, and upwardOnly keeps it from the host"
                )
            }
            _ => format!("readiness gate {gate} is True on the virtual pod, but {state} on the host"),
        })
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{sync::plan::tests::pair, testing::fixture::Fixture};

    #[test]
    fn only_the_virtual_clusters_own_scheduling_counts_as_waiting() {
        let verdict = |reason, by| {
            let condition =
                json!({"type": "PodScheduled", "status": "False", "reason": reason, "message": "full"});
            Fixture::new().raw_condition(condition).created_by("PodScheduled", by)
        };
        let gated = Fixture::new().spec("schedulingGates", json!([{"name": "queue"}]));
        for (v, expected) in [
            (gated, Some("not scheduled: SchedulingGated")),
            (verdict("Unschedulable", "kube-scheduler"), Some("not scheduled: Unschedulable: full")),
            (verdict("Unschedulable", "kube-scheduler").spec("nodeName", json!("n1")), None),
            (verdict("Unschedulable", "pod-status-syncer"), None),
            (verdict("SchedulingGated", "tenant"), None),
            (Fixture::new(), None),
        ] {
            assert_eq!(why_unscheduled(&v.pod(), false).as_deref(), expected);
            assert_eq!(why_unscheduled(&v.pod(), true).is_some(), !v.pod().bound);
        }
    }

    #[test]
    fn the_cause_is_named() {
        let plain = Fixture::new;
        let gated = || Fixture::new().gate("g");
        let waiting = json!([{"name": "app", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]);
        let stuck = |field| plain().field("containerStatuses", waiting.clone()).field(field, waiting.clone());
        for (v, h, expected) in [
            (gated(), gated(), "readiness gate g is not set"),
            (
                gated(),
                gated().condition("g", "\n", "x"),
                r"readiness gate g belongs to a host controller, and is \n",
            ),
            (
                plain(),
                gated().raw_condition(
                    json!({"type": "g", "status": "False", "reason": "Draining", "message": "2 left"}),
                ),
                "the host's readiness gate g is False (Draining: 2 left)",
            ),
            (plain(), gated(), "the host's readiness gate g is not set"),
            (
                gated().condition("g", "True", "x"),
                gated(),
                "readiness gate g is True on the virtual pod, but not set",
            ),
            (plain(), stuck("containerStatuses"), "container app is waiting: CrashLoopBackOff"),
            (plain(), stuck("initContainerStatuses"), "init container app is waiting"),
            (plain(), plain().condition("PodScheduled", "False", "x"), "not scheduled"),
            (plain(), plain().condition("Ready", "True", "x"), "the host pod is Ready, but"),
            (plain(), plain(), "the kubelet has not reported yet"),
        ] {
            let cause = why_not_ready(&pair(&v, &h), &Rules::default());
            assert!(cause.starts_with(expected), "{cause}");
        }
    }

    #[test]
    fn a_gate_that_a_rule_holds_back_does_not_read_like_a_lost_write() {
        let pair = pair(&Fixture::new().gate("g").condition("g", "True", "x"), &Fixture::new().gate("g"));
        for (rules, expected) in [
            (json!({"reservedConditions": ["g"]}), "is kept for the host"),
            (json!({"hostConditions": ["g"]}), "is kept for the host"),
            (json!({"upwardOnly": true}), "upwardOnly keeps it from the host"),
        ] {
            let cause = why_not_ready(&pair, &serde_json::from_value(rules).unwrap());
            assert!(cause.contains(expected) && !cause.contains(", but "), "{cause}");
        }
    }
}
