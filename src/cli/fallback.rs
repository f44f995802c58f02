//! `plugin fallback`: the process that the plugin supervises.

use std::{
    net::{Ipv6Addr, SocketAddr},
    process::ExitCode,
    sync::Arc,
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    signal::unix::{SignalKind, signal},
};
use tracing::warn;

use super::{Fatal, admin, logging::LogFlags, run};
use crate::{
    client::{Cluster, Scope, control_plane, control_plane::Workload},
    controller::{
        task,
        task::{Clusters, Settings},
    },
    plugin::{Config, Launch, send_pulses},
    report::{metrics::Metrics, serve::serve},
    sync::{
        duration,
        pod::{PerSide, Side},
        rate_limit::Rate,
    },
};

pub async fn execute() -> Result<ExitCode, Fatal> {
    // The plugin has said what is wrong with it.
    let config = Config::from_environment();
    let metrics = Arc::new(Metrics::new(LogFlags::in_vcluster(config.log_level).start_without_blocking()));
    // Where the kernel kills a single process for memory, let it be this one.
    std::fs::write("/proc/self/oom_score_adj", "1000").ok();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let mut input = BufReader::new(tokio::io::stdin()).lines();
    let launch = input.next_line().await?.and_then(|line| serde_json::from_str(&line).ok());
    let (clusters, settings) = prepare(launch.ok_or("only the plugin starts this command")?, &config).await?;
    if let Some(port) = config.admin_port {
        let listener = admin::listen(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port.get())));
        if let Err(error) = listener.and_then(|listener| serve(listener, admin::routes(metrics.clone()))) {
            warn!(port, %error, "the fallback serves no metrics; choose a free adminPort in its config");
        }
    }

    let plugin_has_gone = async { while let Ok(Some(_)) = input.next_line().await {} };
    let stop = async {
        tokio::select! {
            () = plugin_has_gone => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    tokio::select! {
        () = task::run(&clusters, &settings, metrics, stop) => {}
        () = clusters.keep_clients_fresh() => {}
        () = send_pulses() => {}
    }
    Ok(ExitCode::SUCCESS)
}

async fn prepare(
    Launch { identity, site, credentials }: Launch,
    config: &Config,
) -> Result<(Clusters, Settings), Fatal> {
    let open =
        async |side| Ok::<_, Fatal>(Cluster::new(credentials.source(side).ok_or("no credentials")?).await?);
    let settings = Settings {
        identity,
        sole_writer: false,
        rules_are_known: !config.has_bad_rule,
        dry_run: false,
        leader_elect: true,
        virtual_scheduler: site.virtual_scheduler,
        refresh_interval: config
            .refresh_interval
            .map_or_else(|| duration::parse(run::REFRESH_INTERVAL), Ok)?,
        workers: config.workers.unwrap_or(run::WORKERS),
        host_rate: Rate::new(
            config.host_qps.unwrap_or(run::HOST_QPS),
            config.host_burst.unwrap_or(run::HOST_BURST),
        ),
        status_resource: config.status_resource(),
        home_namespace: site.namespace.clone(),
        control_plane_scopes: vec![Scope::Namespace(site.namespace.clone())],
        control_plane_selector: control_plane::selector(
            &site.vcluster,
            config.control_plane_selector.as_deref(),
        ),
        control_plane_workload: Workload::any(&site.vcluster),
    };
    let api = PerSide::of(open(Side::Virtual).await?, open(Side::Host).await?);
    Ok((
        Clusters {
            api,
            vcluster: site.vcluster,
            namespace: site.namespace,
            host_scopes: site.host_scopes,
            rules: config.rules.clone(),
        },
        settings,
    ))
}
