//! `wait`: until the virtual control plane is active.

use std::{process::ExitCode, time::Duration};

use clap::{Args, builder::BoolishValueParser};
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::{
    Fatal,
    flags::{CommonFlags, ControlPlaneFlags, NamespaceFlag},
    open::Absent,
};
use crate::{
    client::{
        control_plane::{ControlPlane, LookupError, Renewals},
        writer::WriterCheck,
    },
    controller::task::Clusters,
    sync::{duration, pod::Side},
};

#[derive(Args)]
pub struct Wait {
    /// When to give up
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = duration::parse)]
    timeout: Duration,

    /// The time between two looks
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = duration::parse)]
    poll_interval: Duration,

    /// Also wait until something writes pod status: vcluster itself, a daemon or the fallback
    #[arg(long, value_parser = BoolishValueParser::new())]
    for_writer: bool,

    #[command(flatten)]
    target: NamespaceFlag,

    #[command(flatten)]
    common: CommonFlags,

    #[command(flatten)]
    control_plane: ControlPlaneFlags,
}

impl Wait {
    pub async fn execute(self) -> Result<ExitCode, Fatal> {
        self.common.logs.start();
        let mut reason = "a cluster or the kubeconfig's Secret has not answered yet".to_owned();
        match timeout(self.timeout, self.wait(&mut reason)).await {
            Ok(result) => result.map(|()| ExitCode::SUCCESS),
            Err(_) => {
                error!(reason, "timed out after {}", humantime::format_duration(self.timeout));
                Ok(ExitCode::FAILURE)
            }
        }
    }

    async fn wait(&self, reason: &mut String) -> Result<(), Fatal> {
        let clusters = self.common.find(self.target.namespace.as_deref(), Absent::Wait).await?;
        let mut control_plane = self.control_plane.resolve(&clusters);
        until_active(&mut control_plane, &clusters, self.poll_interval, reason).await?;
        if self.for_writer {
            let Clusters { api, vcluster, host_scopes, .. } = &clusters;
            let (namespace, renewals) = (&control_plane.namespace, Renewals::default());
            let mut check = WriterCheck { api, vcluster, namespace, host_scopes, renewals };
            let writer = until("a writer", async || check.run().await, self.poll_interval, reason).await?;
            info!(writer, "pod status is being written");
        }
        Ok(())
    }
}

pub async fn until_active(
    control_plane: &mut ControlPlane,
    clusters: &Clusters,
    poll: Duration,
    last_reason: &mut String,
) -> Result<(), Fatal> {
    let check = async || control_plane.check(&clusters.api[Side::Host], &clusters.api[Side::Virtual]).await;
    until("the control plane", check, poll, last_reason).await?;
    info!("the control plane is active");
    Ok(())
}

async fn until<T>(
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T, LookupError>,
    poll: Duration,
    last_reason: &mut String,
) -> Result<T, Fatal> {
    loop {
        match check().await {
            Ok(found) => return Ok(found),
            Err(LookupError::Fatal(reason)) => return Err(reason.into()),
            Err(LookupError::Retryable(reason)) => *last_reason = reason,
        }
        info!(reason = last_reason.as_str(), "waiting for {what}");
        sleep(poll).await;
    }
}
