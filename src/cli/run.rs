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
    Fatal, admin,
    flags::{CommonFlags, ControlPlaneFlags},
    open::Absent,
    values, wait,
};
use crate::{
    controller::{
        parse, task,
        task::{Clusters, Settings},
    },
    inspect::DaemonFlags,
    leadership::Identity,
    report::{metrics::Metrics, serve::serve},
    sync::{duration, health::State, plan::Rules, pod::Side, rate_limit::Rate},
};

const CONTROL_PLANE_POLL: Duration = Duration::from_secs(2);
const SCALE_POLL: Duration = Duration::from_secs(5);

// The fallback has the same defaults.
pub const REFRESH_INTERVAL: &str = "1m";
pub const WORKERS: u16 = 16;
pub const HOST_QPS: u32 = 100;
pub const HOST_BURST: u32 = 1000;

#[derive(Args)]
pub struct Run {
    /// Write without the hand-over: you state that nothing else copies pod status
    #[arg(long, value_parser = BoolishValueParser::new())]
    sole_writer: bool,

    /// Log what would be written, and write nothing at all
    #[arg(long, value_parser = BoolishValueParser::new())]
    dry_run: bool,

    /// Write only while holding a Lease on the host, so that several replicas can run; beside a fallback it does anyway
    #[arg(long, value_parser = BoolishValueParser::new())]
    leader_elect: bool,

    /// Start once the virtual control plane is active, as `wait` defines it
    #[arg(long, value_parser = BoolishValueParser::new())]
    wait_for_control_plane: bool,

    /// The time between two refreshes
    #[arg(long, value_name = "DURATION", default_value = REFRESH_INTERVAL, value_parser = duration::parse)]
    refresh_interval: Duration,

    /// Writes under way at once, in each direction
    #[arg(long, value_name = "N", default_value_t = WORKERS, value_parser = parse::workers)]
    workers: u16,

    /// Requests a second to the host about single pods
    #[arg(long, value_name = "N", default_value_t = HOST_QPS, value_parser = parse::requests)]
    host_qps: u32,

    /// How many of those may go at once after a quiet spell
    #[arg(long, value_name = "N", default_value_t = HOST_BURST, value_parser = parse::requests)]
    host_burst: u32,

    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8080", value_parser = values::address)]
    admin_address: SocketAddr,

    /// A PodStatusSync on the host to report to
    #[arg(long, value_name = "NAME", value_parser = values::name)]
    status_resource: Option<String>,

    #[command(flatten)]
    common: CommonFlags,

    #[command(flatten)]
    control_plane: ControlPlaneFlags,
}

impl Run {
    pub fn into_daemon_flags(self) -> DaemonFlags {
        DaemonFlags {
            watched_scopes: self.common.host_scopes().unwrap_or_default(),
            rules: self.common.rules.over(Rules::default()),
            vcluster: self.common.vcluster_name,
            control_plane_namespace: self.control_plane.control_plane_namespace,
            is_sole_writer: self.sole_writer && !self.dry_run,
            leader_elect: self.leader_elect,
        }
    }

    pub async fn execute(self) -> Result<ExitCode, Fatal> {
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

    async fn serve(&self, stop: &Notify) -> Result<(), Fatal> {
        let metrics = Arc::new(Metrics::new(self.common.logs.start_without_blocking()));
        let listener = admin::listen(self.admin_address).map_err(|error| {
            format!(
                "--admin-address {}: {error}; choose a free port on an address of this machine",
                self.admin_address
            )
        })?;
        let admin_address = listener.local_addr()?;
        serve(listener, admin::routes(metrics.clone()))?;
        let clusters = tokio::select! {
            clusters = self.common.open(Absent::Wait) => clusters?,
            () = stop.notified() => return Ok(()),
        };
        let pod = std::env::var("HOSTNAME").unwrap_or_else(|_| "pod-status-syncer".to_owned());
        let mut control_plane = self.control_plane.resolve(&clusters);
        let settings = Settings {
            identity: Identity::daemon(&pod, fastrand::u64(..)),
            sole_writer: self.sole_writer,
            dry_run: self.dry_run,
            leader_elect: self.leader_elect,
            virtual_scheduler: false,
            rules_are_known: true,
            refresh_interval: self.refresh_interval,
            workers: self.workers,
            host_rate: Rate::new(self.host_qps, self.host_burst),
            status_resource: self.status_resource.clone(),
            home_namespace: control_plane.namespace.clone(),
            control_plane_scopes: self.control_plane.guarded_scopes(&clusters),
            control_plane_selector: control_plane.selector.clone(),
            control_plane_workload: control_plane.workload.clone(),
        };
        info!(
            version = env!("CARGO_PKG_VERSION"),
            vcluster = clusters.vcluster,
            host_server = clusters.api[Side::Host].server,
            virtual_server = clusters.api[Side::Virtual].server,
            sole_writer = self.sole_writer,
            %admin_address,
            "starting"
        );

        let sync = async {
            if self.wait_for_control_plane {
                let mut last_reason = String::new();
                tokio::select! {
                    () = report_scale(&clusters, &settings, &metrics) => {}
                    result = wait::until_active(&mut control_plane, &clusters, CONTROL_PLANE_POLL, &mut last_reason) => result?,
                    () = stop.notified() => return Ok(()),
                }
            }
            task::run(&clusters, &settings, metrics, stop.notified()).await;
            info!("stopped");
            Ok(())
        };
        tokio::select! {
            result = sync => result,
            () = clusters.keep_clients_fresh() => Ok(()),
        }
    }
}

/// While there is no replica yet to tell a vcluster that is scaled to 0 from one that is frozen. Runs for ever.
async fn report_scale(clusters: &Clusters, settings: &Settings, metrics: &Metrics) {
    loop {
        sleep(SCALE_POLL).await;
        let host = &clusters.api[Side::Host];
        if let Ok(replicas) = host.replicas(&settings.home_namespace, &settings.control_plane_workload).await
        {
            metrics.set_state(if replicas == Some(0) { State::ScaledToZero } else { State::Frozen });
        }
    }
}
