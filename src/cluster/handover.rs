//! Asks a vcluster whether it has handed pod status over.

use super::{Call, Cluster};
use crate::permission::Probe;

pub const PROBE_PATH: &str = "/pod-status-syncer/handover";

impl Cluster {
    pub async fn probe_handover(&self) -> Probe {
        Probe::of(self.send(&Call::get(PROBE_PATH, PROBE_PATH.to_owned())).await.map(drop))
    }
}
