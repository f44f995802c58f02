//! The slim pod: what the planner needs of a pod, and nothing else. No I/O.
//!
//! ```text
//! server JSON ─▶ RawObject ─▶ Pod ◀─▶ Packed
//!                (borrowed)           (in the cache)
//! ```

mod authorship;
mod decode;
#[cfg(test)]
pub mod fixture;
mod members;
mod packed;
mod status;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use authorship::{Authors, FIELD_MANAGER};
pub use decode::{OBJECT_NAME, RawObject};
pub use packed::Packed;
pub use status::{Condition, Json, Status};

/// The label that marks a host pod as a given vcluster's.
pub const MANAGED_BY: &str = "vcluster.loft.sh/managed-by";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Virtual,
    Host,
}

impl Side {
    pub const BOTH: [Self; 2] = [Self::Virtual, Self::Host];

    pub fn name(self) -> &'static str {
        match self {
            Self::Virtual => "virtual",
            Self::Host => "host",
        }
    }

    /// The direction of a write to this side.
    pub fn direction(self) -> &'static str {
        match self {
            Self::Virtual => "up",
            Self::Host => "down",
        }
    }
}

impl fmt::Display for Side {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// One value for each cluster.
#[derive(Clone, Debug, Default)]
pub struct PerSide<T>([T; 2]);

impl<T> PerSide<T> {
    pub fn new(make: impl FnMut(Side) -> T) -> Self {
        Self(Side::BOTH.map(make))
    }

    pub fn of(virtual_side: T, host_side: T) -> Self {
        Self([virtual_side, host_side])
    }
}

impl<T> std::ops::Index<Side> for PerSide<T> {
    type Output = T;

    fn index(&self, side: Side) -> &T {
        &self.0[side as usize]
    }
}

impl<T> std::ops::IndexMut<Side> for PerSide<T> {
    fn index_mut(&mut self, side: Side) -> &mut T {
        &mut self.0[side as usize]
    }
}

/// One incarnation of a pod: a recreated pod has the same name and another id.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PodId {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl fmt::Display for PodId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// The names that a spec declares. Images, commands and environment never get this far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Declared {
    pub readiness_gates: Vec<String>,
    pub init_containers: Vec<String>,
    pub containers: Vec<String>,
    pub ephemeral_containers: Vec<String>,
    pub resource_claims: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Pod {
    pub id: PodId,
    pub resource_version: u64,
    pub generation: i64,
    /// Seconds since the Unix epoch.
    pub created: i64,
    pub terminating: bool,
    pub bound: bool,
    /// The virtual pod that this one's annotations name. Meaningful on the host only.
    pub belongs_to: Option<PodId>,
    pub declared: Declared,
    pub status: Status,
    pub authors: Authors,
}

impl Pod {
    pub fn has_gate(&self, kind: &str) -> bool {
        self.declared.readiness_gates.iter().any(|gate| gate == kind)
    }
}
