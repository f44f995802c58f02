//! Why a pod is not Ready, for operators: the answer may name the host's own gates and containers.

use crate::sync::{
    plan::Pair,
    pod::{Author, ContainerState, ContainerStatus, Pod, Side},
    text::printable,
};

pub fn is_ready(pair: &Pair) -> bool {
    pair.virtual_pod.status.is_ready() && pair.host_pod.status.is_ready()
}

pub fn why_not_ready(pair: &Pair) -> String {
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
    causes.extend(unmet_gates(pair).take(10));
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

fn containers(pod: &Pod, field: &str, noun: &str) -> Vec<String> {
    let containers: Vec<ContainerStatus> = pod.status.field(field).unwrap_or_default();
    let describe = |ContainerStatus { name, state, .. }| match state {
        ContainerState { waiting: Some(detail), .. } => {
            format!("{noun} {name} is waiting: {}", detail.reason)
        }
        ContainerState { terminated: Some(detail), .. } => {
            format!("{noun} {name} exited with {}", detail.exit_code)
        }
        _ => format!("{noun} {name} is not ready"),
    };
    containers.into_iter().filter(|container| !container.ready).map(describe).collect()
}

fn unmet_gates(pair: &Pair) -> impl Iterator<Item = String> {
    let (v, h) = (&pair.virtual_pod, &pair.host_pod);
    h.declared.readiness_gates.iter().filter_map(move |gate| {
        let state = match h.status.condition(gate) {
            Some(condition) if condition.is_true() => return None,
            Some(condition) => &condition.status,
            None => "not set",
        };
        Some(if !v.has_gate(gate) {
            format!("the host's readiness gate {gate} is {state}")
        } else if v.status.condition(gate).is_some_and(|condition| condition.is_true()) {
            format!("readiness gate {gate} is True on the virtual pod, but {state} on the host")
        } else {
            format!("readiness gate {gate} is {state}")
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
            (gated(), gated().condition("g", "\n", "x"), r"readiness gate g is \n"),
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
            let pair = pair(&v, &h);
            assert!(why_not_ready(&pair).starts_with(expected), "{}", why_not_ready(&pair));
        }
    }
}
