//! The plugin's two processes. vcluster never restarts a plugin, and syncs no pods without it. But it dials the same
//! socket again. So the process that vcluster starts only holds that socket, and replaces its child when necessary.
//!
//! ```text
//! parent ── the socket, as standard input ──────────────────────────────────────────▶ child
//!        ── what vcluster told an earlier child, and that child's last pulse ───────▶
//!        ◀─ what vcluster tells this child, and each second its watch's position ───┘
//! ```

use std::{
    env,
    io::{self, BufRead, BufReader, ErrorKind, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::{
            net::{UnixListener, UnixStream},
            process::{CommandExt, parent_id},
        },
    },
    process::Command,
    sync::atomic::Ordering::Relaxed,
    time::Duration,
};

use rustix::process::{Pid, test_kill_process};
use tokio_stream::wrappers::UnixListenerStream;
use tracing::error;

use super::{background::FINISHED_PODS_VERSION, service};

const PULSE: Duration = Duration::from_secs(1);
/// Half of the time that vcluster gives a hook. Pulses are counted, and no time is measured: a pause of the whole
/// container stops the parent too, and so costs one pulse at most.
const MISSED_PULSES: u32 = 5;
/// So that a child which cannot start does not spin.
const RESTART_PAUSE: Duration = Duration::from_millis(250);
/// vcluster deletes a pod as soon as a new child answers, so the child first gets the final statuses that it has missed.
const REPLAY: Duration = Duration::from_millis(500);

pub fn started_by_vcluster() -> bool {
    env::args_os().len() == 1 && env::var_os("VCLUSTER_PLUGIN").is_some_and(|value| value == "vcluster")
}

/// Returns once a child has ended by design: vcluster has gone, or has asked the plugin to shut down.
pub fn run_parent() -> io::Result<()> {
    let directory = tempfile::Builder::new().prefix("pod-status-syncer").tempdir()?;
    let socket = directory.path().join("plugin.sock");
    let listener = UnixListener::bind(&socket)?;
    writeln!(io::stdout(), "1|1|unix|{}|grpc", socket.display())?;
    let vcluster = parent_id();
    let mut init = "\n".to_owned();
    let mut pulse = "0\n".to_owned();
    loop {
        match run_one_child(&listener, vcluster, &mut init, &mut pulse) {
            Ok(()) => return Ok(()),
            Err(cause) => error!(%cause, "the plugin has stopped, and is started again"),
        }
        std::thread::sleep(RESTART_PAUSE);
    }
}

/// `init` holds credentials, so it goes through a socket and not through the environment.
fn run_one_child(
    socket: &UnixListener,
    vcluster: u32,
    init: &mut String,
    pulse: &mut String,
) -> io::Result<()> {
    let (mut link, childs_end) = UnixStream::pair()?;
    link.set_read_timeout(Some(PULSE))?;
    // In a group of its own, since Ctrl-C must not end the plugin before vcluster has shut down.
    let mut child = Command::new(env::current_exe()?)
        .args(["plugin", "serve", &vcluster.to_string()])
        .stdin(OwnedFd::from(socket.try_clone()?))
        .stdout(OwnedFd::from(childs_end))
        .process_group(0)
        .spawn()?;
    // An error means that the child has ended, and its status says why.
    write!(link, "{init}{pulse}").ok();
    let mut link = BufReader::new(link);
    let mut line = String::new();
    let mut missed = 0;
    while missed < MISSED_PULSES {
        match link.read_line(&mut line) {
            Ok(1..) if line.ends_with("}\n") => *init = std::mem::take(&mut line),
            Ok(1..) if line.ends_with('\n') => (*pulse, missed) = (std::mem::take(&mut line), 0),
            Err(error) if error.kind() == ErrorKind::WouldBlock => missed += 1,
            _ => {
                let status = child.wait()?;
                return if status.success() {
                    Ok(())
                } else {
                    Err(io::Error::other(format!("it ended with {status}")))
                };
            }
        }
    }
    child.kill()?;
    child.wait()?;
    Err(io::Error::other("it did not answer"))
}

/// Serves for as long as vcluster runs, even if the parent is killed.
pub async fn run_child(vcluster: i32) -> io::Result<()> {
    let vcluster = Pid::from_raw(vcluster).ok_or(io::Error::other("only the plugin starts this command"))?;
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    listener.set_nonblocking(true)?;
    let connections = UnixListenerStream::new(tokio::net::UnixListener::from_std(listener)?);
    let mut lines = BufReader::new(UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?)).lines();
    let init = lines.next().transpose()?.unwrap_or_default();
    FINISHED_PODS_VERSION
        .store(lines.next().transpose()?.unwrap_or_default().parse().map_err(io::Error::other)?, Relaxed);
    if !init.is_empty() {
        // Without the probe no daemon writes, but vcluster needs the hooks all the same.
        if let Err(error) = service::start(&init) {
            error!(error = error.message(), "the plugin answers no probe; restart vcluster");
        }
        tokio::time::sleep(REPLAY).await;
    }
    // The kernel's parent-death signal would also fire when one of Go's threads ends.
    let pulse_while_vcluster_runs = async {
        while test_kill_process(vcluster).is_ok() {
            writeln!(io::stdout(), "{}", FINISHED_PODS_VERSION.load(Relaxed)).ok();
            tokio::time::sleep(PULSE).await;
        }
    };
    let server = tonic::transport::Server::builder().add_routes(service::routes().await);
    tokio::select! {
        result = server.serve_with_incoming(connections) => result.map_err(io::Error::other)?,
        () = pulse_while_vcluster_runs => {}
    }
    Ok(())
}
