//! `wait`: until the virtual control plane is active.

use std::{process::ExitCode, time::Duration};

use clap::Args;
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::{
    Fatal,
    flags::{CommonFlags, ControlPlaneFlags},
};
use crate::{
    cluster::control_plane::{ControlPlane, Inactive},
    duration,
    pod::Side,
    runtime::Clusters,
};

#[derive(Args)]
pub struct Wait {
    /// When to give up
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = duration::parse)]
    timeout: Duration,

    /// The time between two looks
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration::parse)]
    poll_interval: Duration,

    #[command(flatten)]
    common: CommonFlags,

    #[command(flatten)]
    control_plane: ControlPlaneFlags,
}

impl Wait {
    pub async fn execute(self) -> Result<ExitCode, Fatal> {
        self.common.logs.start();
        let clusters = self.common.open().await?;
        let mut control_plane = self.control_plane.resolve(&self.common, &clusters);
        let mut reason = "a cluster has not answered yet".to_owned();
        match timeout(
            self.timeout,
            until_active(&mut control_plane, &clusters, self.poll_interval, &mut reason),
        )
        .await
        {
            Ok(result) => result.map(|()| ExitCode::SUCCESS),
            Err(_) => {
                error!(reason, "timed out after {}", humantime::format_duration(self.timeout));
                Ok(ExitCode::FAILURE)
            }
        }
    }
}

pub async fn until_active(
    control_plane: &mut ControlPlane,
    clusters: &Clusters,
    poll: Duration,
    last_reason: &mut String,
) -> Result<(), Fatal> {
    while let Err(inactive) =
        control_plane.check(&clusters.api[Side::Host], &clusters.api[Side::Virtual]).await
    {
        match inactive {
            Inactive::Hopeless(reason) => return Err(reason.into()),
            Inactive::Yet(reason) => *last_reason = reason,
        }
        info!(reason = last_reason.as_str(), "waiting for the control plane");
        sleep(poll).await;
    }
    info!("the control plane is active");
    Ok(())
}
