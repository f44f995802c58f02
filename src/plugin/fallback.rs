//! The fallback: a controller in a child process of the plugin, which leads only while no daemon does.

use std::{
    net::{Ipv6Addr, SocketAddr},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    signal::unix::{SignalKind, signal},
};
use tracing::{error, warn};

use super::{
    Error, PluginKeys,
    init::Credentials,
    supervisor::{Child, send_pulses, supervise},
};
use crate::{
    client::values::Site,
    controller::{Config, task::Clusters},
    leadership::{Identity, Role},
    report::{Metrics, admin, logging},
    sync::pod::{PerSide, Side},
};

/// What the plugin tells the fallback. It goes through a pipe, since it holds credentials.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// One plugin process gives all its fallbacks this identity. It has seen the last one end, so the next need not
    /// wait for that one's term to run out.
    identity: String,
    site: Site,
    credentials: Credentials,
}

/// The plugin's side. Returns whether there will be a fallback. Whatever is wrong here, vcluster goes on.
pub(super) fn start(site: Option<Site>, credentials: &Credentials, own_pod: &str) -> bool {
    let has_credentials = Side::BOTH.into_iter().all(|side| credentials.source(side).is_some());
    let (Some(site), true) = (site, has_credentials) else {
        error!(
            "the fallback is off: vcluster gave no name, namespace or credentials; use a supported release"
        );
        return false;
    };
    if site.host_scopes.is_empty() {
        warn!("the fallback is off: this vcluster runs no pods on the host; remove the plugin");
        return false;
    }
    let keys = PluginKeys::from_environment();
    for problem in &keys.problems {
        error!(problem, "plugins.pod-status-syncer.config is bad; correct it in vcluster's values");
    }
    let rules_are_unreadable = keys.config.rules.is_none();
    if rules_are_unreadable {
        warn!(
            "the rules in that config cannot be read, so the fallback copies no custom condition unless it has a daemon's rules"
        );
    }
    let identity = Identity::new(Role::Fallback, own_pod, fastrand::u64(..)).text;
    let launch = Launch { identity, site, credentials: credentials.clone() };
    tokio::spawn(supervise(Child::Fallback { launch, memory_limit: keys.memory_limit }));
    true
}

/// The child's side, `plugin fallback`.
pub async fn run() -> Result<(), Error> {
    // The plugin has logged any problem with the keys.
    let keys = PluginKeys::from_environment();
    let metrics = Arc::new(Metrics::new(keys.start_log()));
    // Where the kernel kills a single process for memory, let it be this one.
    std::fs::write("/proc/self/oom_score_adj", "1000").ok();
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);

    let mut input = BufReader::new(tokio::io::stdin()).lines();
    let launch = input.next_line().await?.and_then(|line| serde_json::from_str(&line).ok());
    let Launch { identity, site, credentials } = launch.ok_or("only the plugin starts this command")?;
    logging::name_vcluster(&site.vcluster);
    let clusters = Clusters {
        api: PerSide::of(credentials.open(Side::Virtual).await?, credentials.open(Side::Host).await?),
        config: Config {
            identity: Identity::parse(identity),
            vcluster: site.vcluster,
            namespace: site.namespace,
            host_scopes: site.host_scopes,
            virtual_scheduler: site.virtual_scheduler,
            ..keys.config
        },
    };
    if let Some(port) = keys.admin_port
        && let Err(error) =
            admin::serve(SocketAddr::from((Ipv6Addr::UNSPECIFIED, port.get())), metrics.clone())
    {
        warn!(port, %error, "the fallback serves no metrics; choose a free adminPort in its config");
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
        () = clusters.run(metrics, stop) => {}
        () = clusters.follow_credentials() => {}
        never = send_pulses() => match never {},
    }
    Ok(())
}
