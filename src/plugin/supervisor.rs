//! Keeps the plugin's children running: the fallback, in a process of its own so that nothing in it can harm
//! the plugin, and the spare.
//!
//! ```text
//! plugin ── one line of JSON on standard input ───────────▶ child
//!        ◀─ a pulse on standard output, twice a second ───┤
//!        ── the answer to each pulse, on standard input ──▶
//! ```

use std::{
    io::{self, Write},
    process::{ExitStatus, Stdio},
    time::{Duration, Instant},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::{self, Command},
    time::{sleep, timeout},
};
use tracing::error;

use super::{fallback::Launch, spare::Succession};
use crate::sync::{pod::Json, retry};

const PULSE: Duration = Duration::from_millis(500);
const STUCK_AFTER: Duration = Duration::from_secs(15);
/// A run that lasted this long was healthy, and the next failure starts a new backoff.
const HEALTHY: Duration = Duration::from_secs(30);
/// The wait after an exit by design, so that even such exits cannot spin.
const RESTART_PAUSE: Duration = Duration::from_millis(100);

pub enum Child {
    Fallback { launch: Launch, memory_limit: u64 },
    Spare(Succession),
}

impl Child {
    /// The name is also the child's subcommand of `plugin`.
    fn name(&self) -> &'static str {
        match self {
            Self::Fallback { .. } => "fallback",
            Self::Spare(_) => "spare",
        }
    }

    fn first_line(&self) -> String {
        let json = match self {
            Self::Fallback { launch, .. } => Json::of(launch),
            Self::Spare(succession) => Json::of(succession),
        };
        format!("{}\n", json.text())
    }
}

#[derive(Debug, thiserror::Error)]
enum ChildFailure {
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
pub async fn supervise(child: Child) {
    let (mut failures, mut logged_cause) = (0, String::new());
    loop {
        let started = Instant::now();
        let result = run(&child).await;
        if started.elapsed() >= HEALTHY {
            failures = 0;
            logged_cause.clear();
        }
        let Err(failure) = result else {
            sleep(RESTART_PAUSE).await;
            continue;
        };
        if logged_cause != failure.to_string() {
            logged_cause = failure.to_string();
            error!(cause = logged_cause, "the {} has stopped, and will be started again", child.name());
        }
        sleep(retry::POD.delay(failures, &mut fastrand::Rng::new())).await;
        failures = failures.saturating_add(1);
    }
}

/// Returns only once the process has ended.
async fn run(child: &Child) -> Result<(), ChildFailure> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["plugin", child.name()]).stdin(Stdio::piped()).stdout(Stdio::piped());
    // The spare must outlive a plugin that fails.
    command.kill_on_drop(matches!(child, Child::Fallback { .. }));
    let mut process = command.spawn()?;
    let watched = watch(&mut process, child).await;
    if watched.is_err() {
        process.start_kill().ok();
    }
    let status = process.wait().await?;
    watched.and(if status.success() { Ok(()) } else { Err(ChildFailure::Ended(status)) })
}

async fn watch(process: &mut process::Child, child: &Child) -> Result<(), ChildFailure> {
    let (Some(pid), Some(input), Some(output)) = (process.id(), &mut process.stdin, &mut process.stdout)
    else {
        return Ok(());
    };
    let mut line = child.first_line();
    loop {
        let exchange = async {
            // An error means that the child has ended, and its status says why.
            input.write_all(line.as_bytes()).await.ok();
            output.read(&mut [0; 64]).await
        };
        if timeout(STUCK_AFTER, exchange).await.map_err(|_| ChildFailure::Stuck)?? == 0 {
            return Ok(());
        }
        // The limit is kept from here: the kernel's answer to a full container is to kill all that is in it.
        if let &Child::Fallback { memory_limit, .. } = child
            && resident_bytes(pid).is_some_and(|bytes| bytes > memory_limit)
        {
            return Err(ChildFailure::Memory(memory_limit >> 20));
        }
        "\n".clone_into(&mut line);
    }
}

/// The child's side.
pub async fn send_pulses() -> std::convert::Infallible {
    loop {
        io::stdout().write_all(b"\n").ok();
        sleep(PULSE).await;
    }
}

fn resident_bytes(pid: u32) -> Option<u64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?.split_whitespace().next()?;
    Some(kib.parse::<u64>().ok()? << 10)
}
