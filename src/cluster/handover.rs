//! Asks a vcluster whether it has handed pod status over.

use super::{ApiError, Call, Cluster};
use crate::pod::Pod;

pub const PROBE_PATH: &str = "/pod-status-syncer/handover";
pub const INIT_CONTAINER: &str = "pod-status-syncer";

#[derive(Clone, Debug, PartialEq)]
pub enum Probe {
    Present,
    Absent,
    /// vcluster forwards the probe, and nothing is behind it.
    PluginDead,
    Unanswered(ApiError),
}

impl Cluster {
    pub async fn probe_handover(&self) -> Probe {
        match self.send(&Call::get(PROBE_PATH, PROBE_PATH.to_owned())).await {
            Ok(_) => Probe::Present,
            Err(error) => match error.code() {
                Some(403 | 404) => Probe::Absent,
                Some(500..) => Probe::PluginDead,
                _ => Probe::Unanswered(error),
            },
        }
    }
}

/// Whether a control-plane pod may be running vcluster's own status sync.
pub fn runs_stock_vcluster(pod: &Pod) -> bool {
    !pod.status.is_finished() && !pod.declared.init_containers.iter().any(|name| name == INIT_CONTAINER)
}
