//! `wait`: until the virtual control plane is active.

use std::{process::ExitCode, time::Duration};

use clap::Args;
use k8s_openapi::{api::coordination::v1 as coordination, jiff::Timestamp};
use tokio::time::{sleep, timeout};
use tracing::{error, info};

use super::{
    Error, Result,
    flags::{CommonFlags, ControlPlaneFlags, NamespaceFlag},
    lookup::{IfAbsent, writer},
};
use crate::{
    client::{Cluster, Collection, NamespacedName, optional},
    controller::{WatchId, task::Clusters},
    leadership::Lease,
    sync::{Side, Verb, parse},
};

/// How close to this machine's clock a renewal must be, to count without a second one.
const FRESH: Duration = Duration::from_secs(4);

#[derive(Args)]
pub struct Wait {
    /// When to give up
    #[arg(long, value_name = "DURATION", default_value = "90s", value_parser = parse::duration)]
    timeout: Duration,

    /// The time between two checks
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse::duration)]
    poll_interval: Duration,

    /// Also wait until something writes pod status: vcluster itself, a daemon or the fallback
    #[arg(long)]
    for_writer: bool,

    #[command(flatten)]
    target: NamespaceFlag,

    #[command(flatten)]
    common: CommonFlags,

    #[command(flatten)]
    control_plane: ControlPlaneFlags,
}

impl Wait {
    pub async fn execute(self) -> Result<ExitCode> {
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

    async fn wait(&self, reason: &mut String) -> Result<()> {
        let mut clusters = self.common.find(self.target.namespace.as_deref(), IfAbsent::Wait).await?;
        self.control_plane.apply_to(&mut clusters.config);
        until_active(&clusters, &self.control_plane, self.poll_interval, reason).await?;
        if self.for_writer {
            let writer =
                until("a writer", async || writer(&clusters).await, self.poll_interval, reason).await?;
            info!(writer, "pod status is being written");
        }
        Ok(())
    }
}

pub async fn until_active(
    clusters: &Clusters,
    flags: &ControlPlaneFlags,
    poll: Duration,
    last_reason: &mut String,
) -> Result<()> {
    let mut last_renewal = None;
    let check = async || {
        check_pods(clusters).await?;
        if flags.skip_control_plane_lease {
            return Ok(());
        }
        check_lease(&clusters.api[Side::Virtual], &flags.control_plane_lease, &mut last_renewal).await
    };
    until("the control plane", check, poll, last_reason).await?;
    info!("the control plane is active");
    Ok(())
}

async fn until<T>(
    what: &str,
    mut check: impl AsyncFnMut() -> Result<T>,
    poll: Duration,
    last_reason: &mut String,
) -> Result<T> {
    loop {
        match check().await {
            Ok(found) => return Ok(found),
            Err(error) if error.may_pass() => *last_reason = error.to_string(),
            Err(error) => return Err(error),
        }
        info!(reason = last_reason.as_str(), "waiting for {what}");
        sleep(poll).await;
    }
}

async fn check_pods(clusters: &Clusters) -> Result<()> {
    let host = &clusters.api[Side::Host];
    let namespace = &clusters.config.namespace;
    let workload = clusters.config.control_plane_workload();
    let Some(wanted) = host.replicas(namespace, &workload).await? else {
        return Err(Error::Invalid(format!(
            "the host has no {workload} in {namespace}; check --vcluster-name, --control-plane-namespace and \
             --control-plane-workload"
        )));
    };
    let mut pods = clusters.collection(WatchId::ControlPlane).collect(host, |raw| raw.to_pod().ok()).await?;
    // An evicted pod of a Deployment stays until someone deletes it, and is no replica.
    pods.retain(|pod| pod.is_terminating() || !pod.status.is_finished());
    // Neither is a pod on a lost node, which stays Terminating until someone forces it out.
    pods.retain(|pod| !pod.deletion.is_some_and(|deletion| deletion.is_overdue(Timestamp::now())));
    Err(Error::NotYet(if wanted == 0 {
        format!("the {workload} is scaled to 0 replicas")
    } else if let Some(pod) = pods.iter().find(|pod| pod.is_terminating()) {
        format!("control-plane pod {} is terminating", pod.id)
    } else if pods.len().try_into() != Ok(wanted) {
        format!("{} control-plane pods exist, {wanted} wanted", pods.len())
    } else {
        return Ok(());
    }))
}

/// The holder's clock may disagree with this machine's, and then only a second renewal shows that it is alive.
async fn check_lease(
    cluster: &Cluster,
    name: &NamespacedName,
    last_renewal: &mut Option<Timestamp>,
) -> Result<()> {
    let call = Collection::inside::<coordination::Lease>(&name.namespace).call(Verb::Get, &name.name);
    let lease: Option<Lease> = optional(cluster.fetch(&call).await)?;
    let Some(renewed) = lease.and_then(|lease| lease.renewed) else {
        return Err(Error::NotYet(format!(
            "Lease {name} does not exist or was never renewed (--skip-control-plane-lease if this vcluster keeps none)"
        )));
    };
    let has_advanced = last_renewal.replace(renewed).is_some_and(|before| renewed > before);
    if has_advanced || Timestamp::now().duration_since(renewed).unsigned_abs() <= FRESH {
        return Ok(());
    }
    Err(Error::NotYet(format!("Lease {name} has not been renewed since {renewed:.0}")))
}
