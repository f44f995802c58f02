//! The vcluster plugin, which makes vcluster leave pod status to the daemon or the fallback.
//!
//! ```text
//! read V    ─▶ remember its status, change nothing ─┐
//! read H    ─▶ remember its status, show V's ───────┴─▶ vcluster finds nothing to copy
//! update    ─▶ put the true status back, and follow any status write made meanwhile ─▶ API server
//! ```
//!
//! vcluster starts this binary and speaks HashiCorp's go-plugin protocol to it. With the fallback on, the
//! plugin also supervises that process.

mod config;
mod hooks;
mod init;
mod install;
mod memory;
pub mod object;
mod probe;
mod servers;
mod service;
mod supervisor;
mod turns;

use std::{env, io::Write, os::unix::process::parent_id, time::Duration};

use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
};
use tokio_stream::wrappers::UnixListenerStream;

pub use config::Config;
pub use install::install;
pub use supervisor::{Launch, PULSE};

const PARENT_POLL: Duration = Duration::from_millis(200);

pub fn started_by_vcluster() -> bool {
    env::args_os().len() == 1 && env::var_os("VCLUSTER_PLUGIN").is_some_and(|value| value == "vcluster")
}

/// Returns when vcluster has gone, or has asked for that.
pub async fn serve() -> Result<(), Box<dyn std::error::Error>> {
    let vcluster = parent_id();
    let mut terminate = signal(SignalKind::terminate())?;
    // Ctrl-C reaches the whole process group, and vcluster needs its plugin while it shuts down.
    let _ignored = signal(SignalKind::interrupt())?;

    let directory = tempfile::Builder::new().prefix("pod-status-syncer").tempdir()?;
    let socket = directory.path().join("plugin.sock");
    let connections = UnixListenerStream::new(UnixListener::bind(&socket)?);
    let plugin = service::Plugin::new();
    let server = tonic::transport::Server::builder().add_routes(plugin.routes().await);
    writeln!(std::io::stdout(), "1|1|unix|{}|grpc", socket.display())?;

    // The kernel's parent-death signal would also fire when one of Go's threads ends.
    let orphaned = async {
        while parent_id() == vcluster {
            tokio::time::sleep(PARENT_POLL).await;
        }
    };
    tokio::select! {
        result = server.serve_with_incoming(connections) => result?,
        () = orphaned => {}
        () = plugin.shutdown.notified() => {}
        _ = terminate.recv() => {}
    }
    Ok(())
}
