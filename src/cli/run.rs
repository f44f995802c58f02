//! `run`: the daemon.

use std::{process::ExitCode, sync::Arc, time::Duration};

use futures::StreamExt;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    time::sleep,
};
use tokio_stream::wrappers::SignalStream;
use tracing::{info, warn};

use super::{Result, flags::Run, lookup::IfAbsent, wait};
use crate::{
    client::{follow_kubeconfig, follow_secret},
    controller::{
        WatchId,
        task::{Clusters, aside},
    },
    leadership::Identity,
    report::{Metrics, admin, logging},
    sync::{
        PerSide, Side,
        health::{Standing, State},
        watch::PodWatch,
    },
};

const CONTROL_PLANE_POLL: Duration = Duration::from_secs(2);
const SCALE_POLL: Duration = Duration::from_secs(5);

impl Run {
    pub async fn execute(mut self) -> Result<ExitCode> {
        let pod = std::env::var("HOSTNAME").unwrap_or_else(|_| "pod-status-syncer".to_owned());
        self.config.identity = Identity(format!("{pod}_{:016x}", fastrand::u64(..)));
        self.common.host.prefers_in_cluster = true;
        let [terminate, interrupt] = [SignalKind::terminate(), SignalKind::interrupt()].map(signal);
        let mut signals =
            futures::stream::select(SignalStream::new(terminate?), SignalStream::new(interrupt?));
        let stop = Notify::new();
        let second_signal = async {
            signals.next().await;
            stop.notify_one();
            signals.next().await;
            warn!("second signal: exiting without draining");
        };
        tokio::select! {
            result = self.serve(&stop) => result?,
            () = second_signal => {}
        }
        Ok(ExitCode::SUCCESS)
    }

    async fn serve(&self, stop: &Notify) -> Result<()> {
        if let Some(name) = &self.common.vcluster_name {
            logging::name_vcluster(name);
        }
        let metrics = Arc::new(Metrics::new(self.common.logs.start_without_blocking()));
        let address = self.admin_address;
        let admin_address = admin::serve(address, metrics.clone()).map_err(|error| {
            format!("--admin-address {address}: {error}; choose a free port on an address of this machine")
        })?;
        let mut clusters = tokio::select! {
            clusters = self.common.open(self.config.clone(), IfAbsent::Wait) => clusters?,
            () = stop.notified() => return Ok(()),
        };
        self.control_plane.apply_to(&mut clusters.config);
        clusters.config.servers = PerSide::from_fn(|side| clusters.api[side].server.clone());
        info!(
            version = env!("CARGO_PKG_VERSION"),
            host_server = clusters.api[Side::Host].server,
            virtual_server = clusters.api[Side::Virtual].server,
            sole_writer = self.config.sole_writer,
            %admin_address,
            "starting"
        );

        let sync = async {
            if self.wait_for_control_plane {
                let mut last_reason = String::new();
                tokio::select! {
                    () = report_scale(&clusters, &metrics) => {}
                    result = wait::until_active(&clusters, &self.control_plane, CONTROL_PLANE_POLL, &mut last_reason) => result?,
                    () = stop.notified() => return Ok(()),
                }
            }
            clusters.run(metrics, stop.notified()).await;
            info!("stopped");
            Ok(())
        };
        tokio::select! {
            result = sync => result,
            () = aside(follow_credentials(&clusters)) => Ok(()),
        }
    }
}

/// Runs for ever.
async fn follow_credentials(clusters: &Clusters) {
    let host = &clusters.api[Side::Host];
    let virtual_cluster = &clusters.api[Side::Virtual];
    tokio::join!(
        follow_kubeconfig(host, clusters.collection(WatchId::Pods(PodWatch::Host(0)))),
        follow_kubeconfig(virtual_cluster, clusters.collection(WatchId::Pods(PodWatch::Virtual))),
        follow_secret(virtual_cluster, host),
    );
}

/// Tells a vcluster that is scaled to 0 from one that is frozen, until the controller starts. Runs for ever.
async fn report_scale(Clusters { api, config }: &Clusters, metrics: &Metrics) {
    let workload = config.control_plane_workload();
    loop {
        sleep(SCALE_POLL).await;
        if let Ok(replicas) = api[Side::Host].replicas(&config.namespace, &workload).await {
            let state = if replicas == Some(0) { State::ScaledToZero } else { State::Frozen };
            metrics.set_standing(Standing { state, ..Standing::AT_START });
        }
    }
}
