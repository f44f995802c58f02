//! `run`: the daemon.

use std::{net::SocketAddr, process::ExitCode, sync::Arc, time::Duration};

use clap::{Args, builder::BoolishValueParser};
use futures::StreamExt;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::Notify,
    time::sleep,
};
use tokio_stream::wrappers::SignalStream;
use tracing::{info, warn};

use super::{
    Result,
    flags::{CommonFlags, ControlPlaneFlags},
    lookup::IfAbsent,
    parsers, wait,
};
use crate::{
    controller::{
        Config, WatchId,
        task::{Clusters, aside},
    },
    leadership::Identity,
    report::{Metrics, Standing, admin, logging},
    sync::{
        health::State,
        pod::{PerSide, Side},
        watch::PodWatch,
    },
};

const CONTROL_PLANE_POLL: Duration = Duration::from_secs(2);
const SCALE_POLL: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub config: Config,

    /// Start once the virtual control plane is active, as `wait` defines it
    #[arg(long, value_parser = BoolishValueParser::new())]
    wait_for_control_plane: bool,

    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8080", value_parser = parsers::address)]
    admin_address: SocketAddr,

    #[command(flatten)]
    pub common: CommonFlags,

    #[command(flatten)]
    pub control_plane: ControlPlaneFlags,
}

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
        clusters.config.servers = PerSide::new(|side| clusters.api[side].server.clone());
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
    let (host, virtual_cluster) = (&clusters.api[Side::Host], &clusters.api[Side::Virtual]);
    tokio::join!(
        host.follow_kubeconfig(clusters.collection(WatchId::Pods(PodWatch::Host(0)))),
        virtual_cluster.follow_kubeconfig(clusters.collection(WatchId::Pods(PodWatch::Virtual))),
        virtual_cluster.follow_secret_on(host),
    );
}

/// Tells a vcluster that is scaled to 0 from one that is frozen, until the controller starts. Runs for ever.
async fn report_scale(Clusters { api, config }: &Clusters, metrics: &Metrics) {
    loop {
        sleep(SCALE_POLL).await;
        if let Ok(replicas) =
            api[Side::Host].replicas(&config.namespace, &config.control_plane_workload()).await
        {
            let state = if replicas == Some(0) { State::ScaledToZero } else { State::Frozen };
            metrics.set_standing(Standing { state, ..Standing::AT_START });
        }
    }
}
