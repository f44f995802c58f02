//! The Lease as this replica last saw it, and when another holder's claim runs out.
//! No clocks are compared: each replica times what it has itself seen, on its own monotonic clock.

use std::time::{Duration, Instant};

use k8s_openapi::jiff::Timestamp;

use super::{Identity, Lease, Role, lease::LEASE_DURATION};
use crate::sync::pod::{ContainerStatus, Pod};

/// A holder renews every 2 s, so a Lease that is unchanged for this long has missed a renewal.
pub const RENEWAL_OVERDUE: Duration = Duration::from_millis(2500);

/// What the host has shown of the holder's pod.
#[derive(Clone, Copy, PartialEq)]
enum HolderPod {
    /// A daemon may run in another namespace, or in no pod at all, so this proves nothing.
    NeverFound,
    Found,
    Ended,
    /// The holder renewed after its pod had ended, as after a forced deletion. So the pod says nothing of the holder.
    Outlived,
}

pub struct Sighting {
    pub lease: Lease,
    /// Since when the Lease has been just so.
    pub since: Instant,
    holder_pod: HolderPod,
}

impl Sighting {
    /// The whole Lease is compared, since a restored server hands out the same resource version again.
    pub fn after(earlier: Option<Self>, lease: Lease, observer: &Identity, now: Instant) -> Self {
        // vcluster's pod runs one fallback at a time, so another fallback of this pod is a predecessor.
        let is_predecessor = |holder: &Identity| {
            (holder.role, observer.role) == (Role::Fallback, Role::Fallback) && holder.pod() == observer.pod()
        };
        let holder_pod = match earlier {
            Some(earlier) if earlier.lease == lease => return earlier,
            Some(earlier) if earlier.lease.holder == lease.holder => {
                let has_renewed = lease.renewed > earlier.lease.renewed;
                if has_renewed && earlier.holder_has_ended() {
                    HolderPod::Outlived
                } else {
                    earlier.holder_pod
                }
            }
            _ if lease.holder.as_ref().is_some_and(is_predecessor) => HolderPod::Ended,
            _ => HolderPod::NeverFound,
        };
        Self { lease, since: now, holder_pod }
    }

    pub fn holder_has_ended(&self) -> bool {
        self.holder_pod == HolderPod::Ended
    }

    /// When the holder may be replaced: once its term is over, or sooner if its pod shows that it has ended. Even
    /// then it must miss a renewal first, since a process can outlive a pod that was deleted by force.
    pub fn runs_out(&self) -> Instant {
        self.since + if self.holder_has_ended() { RENEWAL_OVERDUE } else { LEASE_DURATION }
    }

    /// `pod` is the one with the holder's name in the Lease's namespace, if there is one.
    pub fn holder_pod_read(&mut self, holder: &Identity, pod: Option<&Pod>) {
        let is_settled = matches!(self.holder_pod, HolderPod::Ended | HolderPod::Outlived);
        if is_settled || self.lease.holder.as_ref() != Some(holder) {
            return;
        }
        let has_ended = match pod {
            // Both times are by the clock of the holder's node.
            Some(pod) => {
                self.lease.acquired.is_some_and(|acquired| last_exit(pod, holder.role) > Some(acquired))
            }
            // A fallback always runs in the Lease's namespace.
            None => self.holder_pod == HolderPod::Found || holder.role == Role::Fallback,
        };
        if has_ended {
            self.holder_pod = HolderPod::Ended;
        } else if pod.is_some() {
            self.holder_pod = HolderPod::Found;
        }
    }
}

/// When the role's container last ended.
fn last_exit(pod: &Pod, role: Role) -> Option<Timestamp> {
    let containers: Vec<ContainerStatus> = pod.status.field("containerStatuses")?;
    let container = containers.into_iter().find(|container| container.name == role.container())?;
    container.state.terminated.or(container.last_state.terminated)?.finished_at?.parse().ok()
}
