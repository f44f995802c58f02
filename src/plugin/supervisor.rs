//! Keeps the fallback running, as a process of its own so that nothing in it can harm the plugin.
//!
//! ```text
//! plugin ── Launch on standard input, which then stays open ─▶ fallback
//!        ◀─ a byte on standard output, twice a second ────────┘
//! ```

use std::{
    io,
    process::{ExitStatus, Stdio},
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{Child, Command},
    time::{sleep, timeout},
};
use tracing::error;

use super::init::Credentials;
use crate::{api::retry, cluster::values::Site, permission::Identity, pod::Json};

pub const PULSE: Duration = Duration::from_millis(500);
const STUCK_AFTER: Duration = Duration::from_secs(15);
/// A run that lasted this long was healthy, and the next failure starts a new backoff.
const HEALTHY: Duration = Duration::from_secs(30);
/// After an exit by design, so that even those cannot spin.
const PAUSE: Duration = Duration::from_millis(100);

/// Through a pipe, since it holds credentials.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    /// The same for each run: the plugin has seen the last one end, so its term may be taken over at once.
    pub identity: Identity,
    pub site: Site,
    pub credentials: Credentials,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("it ended with {0}")]
    Ended(ExitStatus),
    #[error("it stood still for {STUCK_AFTER:?}")]
    Stuck,
    #[error("it took over {0} MiB; raise resources.limits.memory in plugins.pod-status-syncer.config")]
    Memory(u64),
    #[error("it cannot be started: {0}")]
    Io(#[from] io::Error),
}

/// Runs for ever.
pub async fn supervise(launch: Launch, memory_limit: u64) {
    let (mut failures, mut told) = (0, String::new());
    loop {
        let started = Instant::now();
        let result = run(&launch, memory_limit).await;
        if started.elapsed() >= HEALTHY {
            (failures, told) = (0, String::new());
        }
        let Err(failure) = result else {
            sleep(PAUSE).await;
            continue;
        };
        if std::mem::replace(&mut told, failure.to_string()) != told {
            error!(cause = told, "the fallback has stopped, and will be started again");
        }
        sleep(retry::POD.delay(failures, &mut fastrand::Rng::new())).await;
        failures = failures.saturating_add(1);
    }
}

/// Returns only once the process has ended.
async fn run(launch: &Launch, memory_limit: u64) -> Result<(), Failure> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["plugin", "fallback"]).stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    let mut child = command.spawn()?;
    let watched = watch(&mut child, launch, memory_limit).await;
    if watched.is_err() {
        child.start_kill().ok();
    }
    let status = child.wait().await?;
    watched.and(if status.success() { Ok(()) } else { Err(Failure::Ended(status)) })
}

/// The limit is kept from here: the kernel's answer to a full container is to kill all that is in it.
async fn watch(child: &mut Child, launch: &Launch, memory_limit: u64) -> Result<(), Failure> {
    let (Some(pid), Some(input), Some(output)) = (child.id(), &mut child.stdin, &mut child.stdout) else {
        return Ok(());
    };
    let line = format!("{}\n", Json::of(launch).text());
    // An error means that it has ended, and its status says why.
    timeout(STUCK_AFTER, input.write_all(line.as_bytes())).await.map_err(|_| Failure::Stuck)?.ok();
    while timeout(STUCK_AFTER, output.read(&mut [0; 64])).await.map_err(|_| Failure::Stuck)?? > 0 {
        if resident_bytes(pid).is_some_and(|bytes| bytes > memory_limit) {
            return Err(Failure::Memory(memory_limit >> 20));
        }
    }
    Ok(())
}

fn resident_bytes(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}
