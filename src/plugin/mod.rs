//! The vcluster plugin, which makes vcluster leave pod status to the daemon or the fallback.
//!
//! ```text
//! read V    ─▶ remember its status, change nothing ─┐
//! read H    ─▶ remember its status, show V's ───────┴─▶ vcluster finds nothing to copy
//! update    ─▶ put the true status back, and follow any status write made meanwhile ─▶ API server
//! delete V  ─▶ first V's final status; and not while a host pod exists that vcluster has yet to see
//! read Node ─▶ end its reconcile at once, where that reconcile could change nothing
//! ```
//!
//! vcluster starts this binary and speaks HashiCorp's go-plugin protocol to it. The plugin supervises a spare
//! that can take its place, and the fallback if that is on.

mod config;
pub mod deletions;
pub mod fallback;
mod final_statuses;
pub mod hooks;
mod init;
mod install;
mod memory;
mod nodes;
pub mod object;
mod probe;
mod resources;
pub mod servers;
mod service;
mod spare;
mod supervisor;
pub mod times;
mod turns;

use std::{env, fs, io::Write, os::unix::process::parent_id, sync::Arc, time::Duration};

use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
};
use tokio_stream::wrappers::UnixListenerStream;

pub use config::PluginKeys;
pub use install::install;

use self::{
    service::Plugin,
    spare::{Endpoint, Succession},
};

const VCLUSTER_POLL: Duration = Duration::from_millis(200);

type Error = Box<dyn std::error::Error>;

pub fn started_by_vcluster() -> bool {
    env::args_os().len() == 1 && env::var_os("VCLUSTER_PLUGIN").is_some_and(|value| value == "vcluster")
}

/// The process that vcluster starts. Returns when vcluster has gone, or has asked the plugin to shut down.
pub async fn serve() -> Result<(), Error> {
    ignore_interrupts()?;
    let directory = tempfile::Builder::new().prefix("pod-status-syncer").tempdir()?.keep();
    let endpoint = Endpoint { directory, vcluster_pid: parent_id(), plugin_pid: std::process::id() };
    let listener = UnixListener::bind(endpoint.socket())?;
    writeln!(std::io::stdout(), "1|1|unix|{}|grpc", endpoint.socket().display())?;
    serve_at(&endpoint, listener, &Plugin::new(endpoint.clone())).await
}

/// The spare, which the plugin starts. It serves in the same way once the plugin is lost.
pub async fn serve_as_spare() -> Result<(), Error> {
    ignore_interrupts()?;
    let Some(Succession { endpoint, init }) = spare::wait_for_succession().await else { return Ok(()) };
    fs::remove_file(endpoint.socket()).ok();
    let (listener, plugin) = (UnixListener::bind(endpoint.socket())?, Plugin::new(endpoint.clone()));
    // Without the probe no daemon writes, but vcluster needs the hooks all the same.
    if let Err(error) = plugin.start(init) {
        tracing::error!(error, "the plugin answers no probe; restart vcluster");
    }
    serve_at(&endpoint, listener, &plugin).await
}

/// Ctrl-C reaches the whole process group, and vcluster needs its plugin while it shuts down.
fn ignore_interrupts() -> std::io::Result<()> {
    signal(SignalKind::interrupt()).map(drop)
}

async fn serve_at(endpoint: &Endpoint, listener: UnixListener, plugin: &Arc<Plugin>) -> Result<(), Error> {
    let server = tonic::transport::Server::builder().add_routes(plugin.routes().await);
    // The kernel's parent-death signal would also fire when one of Go's threads ends.
    let orphaned = async {
        while endpoint.vcluster_runs() {
            tokio::time::sleep(VCLUSTER_POLL).await;
        }
    };
    tokio::select! {
        result = server.serve_with_incoming(UnixListenerStream::new(listener)) => result?,
        () = orphaned => {}
        () = plugin.shutdown.notified() => {}
    }
    Ok(fs::remove_dir_all(&endpoint.directory)?)
}
