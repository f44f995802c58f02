//! The slim pod: what the planner needs of a pod, and nothing else. No I/O.
//!
//! ```text
//! server JSON ─▶ RawObject ─▶ Pod ◀─▶ Packed
//!                (borrowed)           (in the cache)
//! ```

mod authorship;
mod container;
mod decode;
mod members;
mod packed;
mod parts;
mod receipt;
mod side;
mod spec;
mod status;

use derive_more::Display;
use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use authorship::{Author, Authors, FIELD_MANAGER};
pub use container::{ContainerState, ContainerStatus};
pub use decode::{Marks, OBJECT_NAME, RawObject};
pub use packed::Packed;
use parts::Parts;
pub use receipt::{COPIED_FROM_HOST, RECEIPT, Receipt};
pub use side::{PerSide, Side};
pub use spec::{Declared, Digest, FieldValue};
pub use status::{Condition, Json, OBSERVED_GENERATION, Status};

/// The label that marks a host pod as a given vcluster's.
pub const MANAGED_BY: &str = "vcluster.loft.sh/managed-by";

/// One incarnation of a pod: a recreated pod has the same name and another id.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display)]
#[display("{namespace}/{name}")]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deletion {
    /// When the pod was first deleted, in seconds since the Unix epoch.
    pub requested: i64,
    /// When the grace period ends, in seconds since the Unix epoch.
    pub deadline: i64,
    /// There is no grace period at all.
    pub forced: bool,
}

impl Deletion {
    /// A kubelet that runs kills a pod's containers when the grace period ends, and reports that within seconds.
    pub fn is_overdue(self, now: Timestamp) -> bool {
        now.as_second() > self.deadline.saturating_add(30)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub id: PodId,
    pub resource_version: u64,
    pub generation: i64,
    /// Seconds since the Unix epoch.
    pub created: i64,
    pub deletion: Option<Deletion>,
    pub bound: bool,
    /// The virtual pod that this pod's annotations name. Meaningful on the host only.
    pub belongs_to: Option<PodId>,
    /// Marked as another controller's, so that vcluster does not sync it.
    pub controlled_by_another: bool,
    /// A sum over the labels and annotations that vcluster copies. A copied change adds the same to both pods' sums.
    pub metadata: u32,
    pub declared: Declared,
    pub status: Status,
    pub authors: Authors,
}

impl Pod {
    pub fn is_terminating(&self) -> bool {
        self.deletion.is_some()
    }

    /// A kubelet has accepted the pod. vcluster deletes a started virtual pod for which it sees no host pod.
    pub fn has_started(&self) -> bool {
        self.status.fields.contains_key("startTime")
    }

    pub fn has_finished_by_itself(&self) -> bool {
        !self.is_terminating() && self.status.is_finished()
    }

    /// A server gives each new pod a phase, so a pod without one has had its status cleared by `vcluster restore`.
    pub fn is_restored(&self) -> bool {
        !self.status.fields.contains_key("phase") && !self.is_terminating()
    }

    /// When the pod was created or, if later, scheduled, in Unix seconds. From then on vcluster can make a host pod.
    pub fn schedulable_since(&self) -> i64 {
        let scheduled = self.status.condition("PodScheduled").filter(|scheduled| scheduled.is_true());
        scheduled.and_then(Condition::changed_at).unwrap_or(0).max(self.created)
    }

    pub fn has_gate(&self, type_: &str) -> bool {
        self.declared.readiness_gates.iter().any(|gate| gate == type_)
    }
}
