//! Ends a virtual pod that is being deleted and has no host pod, as Kubernetes ends a pod whose node is gone. Nothing
//! else would end the pod, and a Job waits for a pod to end before it starts a replacement.

use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::{History, Storable, Update, container_lists::LISTS};
use crate::sync::{
    Json, Pod,
    pod::{Condition, Deletion, Status},
};

pub const REASON: &str = "HostPodDeleted";
pub const MESSAGE: &str = "The pod was removed from its node before its end was reported.";

/// What a kubelet reports for a container that it cannot find any more.
const LOST_REASON: &str = "ContainerStatusUnknown";
const LOST_EXIT_CODE: i32 = 137;

/// The Unix time from which `v` is stranded if it has no host pod. `None` if `v` cannot be stranded.
pub fn from(v: &Pod) -> Option<i64> {
    let Deletion { deadline, forced, .. } = v.deletion?;
    (!v.status.is_finished() && !v.controlled_by_another).then_some(if forced { 0 } else { deadline })
}

pub fn plan(v: &Pod, history: &History, storable: &Storable) -> Option<Update> {
    Update::between(&v.status, fail(v.status.clone(), v, history)?, storable)
}

/// Makes a failure of the last `status` that is known of `v`. Containers that have ended keep their exit codes.
/// Dated by the deletion, so that every writer and every retry plans the same write. `None` if `v` is not deleted.
pub(super) fn fail(mut status: Status, v: &Pod, history: &History) -> Option<Status> {
    let time = Timestamp::from_second(v.deletion?.deadline).ok()?.to_string();
    status.set_field("phase", Some(Json::of(&"Failed")));
    if status.condition("PodReadyToStartContainers").is_some() {
        set_condition(&mut status, "PodReadyToStartContainers", "False", "", "", &time);
    }
    for type_ in ["Ready", "ContainersReady"] {
        set_condition(&mut status, type_, "False", "PodFailed", "", &time);
    }
    // A Job may be set to fail on a disruption. A pod that had no node was not disturbed in any work.
    let is_disrupted = v.bound && !history.deleted_by_tenant;
    // An eviction's own reason says more than ours, so it stays.
    if is_disrupted && !status.condition("DisruptionTarget").is_some_and(Condition::is_true) {
        set_condition(&mut status, "DisruptionTarget", "True", REASON, MESSAGE, &time);
    }
    for field in LISTS {
        let mut containers: Vec<Map<String, Value>> = status.field(field).unwrap_or_default();
        for container in &mut containers {
            terminate(container, &time);
        }
        status.set_list(field, &containers);
    }
    Some(status)
}

fn set_condition(pod: &mut Status, type_: &str, status: &str, reason: &str, message: &str, time: &str) {
    if pod.condition(type_).is_none() {
        pod.conditions.push(Condition { type_: type_.to_owned(), ..Condition::default() });
    }
    for condition in pod.conditions.iter_mut().filter(|condition| condition.type_ == type_) {
        if condition.status != status {
            condition.last_transition_time = Some(time.to_owned());
        }
        condition.status = status.into();
        condition.reason = reason.into();
        condition.message = message.into();
    }
}

fn terminate(container: &mut Map<String, Value>, finished_at: &str) {
    let state = container.get("state").unwrap_or(&Value::Null);
    if state["terminated"].is_null() {
        let end = json!({
            "exitCode": LOST_EXIT_CODE,
            "reason": LOST_REASON,
            "message": MESSAGE,
            "startedAt": state["running"]["startedAt"],
            "finishedAt": finished_at,
        });
        container.insert("state".to_owned(), json!({"terminated": end}));
        container.insert("ready".to_owned(), false.into());
        container.insert("started".to_owned(), false.into());
    }
}
