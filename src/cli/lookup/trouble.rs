//! Why a container or a pod does not run. No I/O.

use k8s_openapi::api::core::v1::{ContainerStatus, Pod};

use crate::sync::printable;

/// The reasons for which any container waits while it starts.
const STARTING: [&str; 2] = ["ContainerCreating", "PodInitializing"];
const CANNOT_PULL: [&str; 4] = ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];

/// Its text follows the name of a container or a pod.
#[derive(thiserror::Error, Debug)]
pub enum Trouble {
    #[error("cannot pull its image: {0}")]
    CannotPull(String),
    #[error("cannot start: {0}")]
    CannotStart(String),
    #[error("ends with exit code {exit_code}: {said}")]
    Ends { exit_code: i32, said: String },
    #[error("has no node: {0}")]
    Unscheduled(String),
}

impl Trouble {
    pub fn of_container(container: &ContainerStatus) -> Option<Self> {
        let state = container.state.clone().unwrap_or_default();
        if container.ready || state.terminated.as_ref().is_some_and(|end| end.exit_code == 0) {
            return None;
        }
        let waiting = state.waiting.unwrap_or_default();
        let reason = waiting.reason.filter(|reason| !STARTING.contains(&reason.as_str()));
        let cannot_pull = reason.as_deref().is_some_and(|reason| CANNOT_PULL.contains(&reason));
        let last_end = state.terminated.or(container.last_state.clone().and_then(|state| state.terminated));
        if !cannot_pull && let Some(end) = last_end {
            let log = end.message.unwrap_or_default();
            let said =
                log.lines().rfind(|line| line.to_lowercase().contains("error")).or(end.reason.as_deref());
            return Some(Self::Ends { exit_code: end.exit_code, said: printable(said.unwrap_or_default()) });
        }
        let cause =
            printable(&[Some(reason?), waiting.message].into_iter().flatten().collect::<Vec<_>>().join(": "));
        Some(if cannot_pull { Self::CannotPull(cause) } else { Self::CannotStart(cause) })
    }

    /// `None` also for a pod that is only starting or stopping.
    pub fn of_pod(pod: &Pod) -> Option<Self> {
        let status = pod.status.as_ref()?;
        if let Some(trouble) = status.container_statuses.iter().flatten().find_map(Self::of_container) {
            return Some(trouble);
        }
        let scheduled =
            status.conditions.iter().flatten().find(|condition| condition.type_ == "PodScheduled")?;
        let message = printable(scheduled.message.as_deref().unwrap_or_default());
        (scheduled.status == "False").then_some(Self::Unscheduled(message))
    }
}

/// An evicted pod of a Deployment stays until someone deletes it.
pub fn is_live(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    pod.metadata.deletion_timestamp.is_none() && phase != Some("Failed")
}

/// All of its containers are.
pub fn is_ready(pod: &Pod) -> bool {
    let containers = pod.status.as_ref().and_then(|status| status.container_statuses.as_ref());
    is_live(pod) && containers.is_some_and(|containers| containers.iter().all(|container| container.ready))
}
