//! One vcluster with its daemon, and the way to their host.

use super::{ControlPlane, Daemon, Installation, WorkloadObject};
use crate::{
    cli::{Result, flags::HostFlags},
    client::{Cluster, values::Values},
};

pub struct Target<'a> {
    pub host: &'a Cluster,
    pub host_flags: &'a HostFlags,
    pub installation: &'a Installation,
    pub daemon: Option<&'a Daemon>,
}

impl Target<'_> {
    pub fn workload(&self) -> Result<&WorkloadObject> {
        Ok(self.installation.workload.as_ref()?)
    }

    pub fn values(&self) -> Result<&Values> {
        Ok(self.installation.values.as_ref()?)
    }

    pub fn control_plane(&self) -> Result<&ControlPlane> {
        Ok(self.installation.control_plane.as_ref()?)
    }
}
