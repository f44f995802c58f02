//! What the hooks and the writer ask of the world. The simulation gives them a modelled one.

use std::time::Duration;

use bytes::Bytes;

use crate::sync::{ApiError, Now, PodId, Side, plan::Patch};

pub trait Servers {
    fn now(&self) -> Now;
    /// Whichever pod has that name now.
    async fn get_pod(&self, side: Side, pod: &PodId, timeout: Duration) -> Result<Option<Bytes>, ApiError>;
    /// Returns the pod as it is stored.
    async fn patch_status(
        &self,
        side: Side,
        pod: &PodId,
        patch: Patch,
        timeout: Duration,
    ) -> Result<Bytes, ApiError>;
    async fn claim_virtual_name(&self, namespace: &str, name: &str) -> Result<Option<String>, ApiError>;
    /// Changes the virtual Node and changes it back, unless it has gone.
    async fn touch_node(&self, name: &str, uid: &str) -> Result<(), ApiError>;
    /// The names under which vcluster may have made the host pod.
    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId>;
}
