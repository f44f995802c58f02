//! The spare: a second process that takes the plugin's place when the plugin is killed or hangs.
//!
//! vcluster never restarts a dead plugin, and syncs no pods without it. But vcluster dials the same socket again, so
//! whoever listens there is the plugin. The plugin restarts a spare that dies, and a spare that has taken over
//! starts a spare of its own. So either of the two can be lost at any time.

use std::{os::unix::process::parent_id, path::PathBuf, time::Duration};

use rustix::process::{Pid, Signal, kill_process, test_kill_process};
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    time::{sleep, timeout},
};
use tracing::warn;

use super::{init::Init, supervisor::send_pulses};

/// Half of the time that vcluster gives a hook. Replacing a plugin that was only slow costs vcluster a retry.
const HUNG_AFTER: Duration = Duration::from_secs(5);
const EXIT_POLL: Duration = Duration::from_millis(10);

/// The socket that vcluster dials, and the processes at its two ends.
#[derive(Clone, Serialize, Deserialize)]
pub struct Endpoint {
    /// Holds the socket. A plugin that ends by design removes the directory, and then the spare ends too.
    pub directory: PathBuf,
    pub vcluster_pid: u32,
    /// The process that serves.
    pub plugin_pid: u32,
}

/// All that the spare needs to take over. It comes through a pipe, since it holds credentials.
#[derive(Serialize, Deserialize)]
pub struct Succession {
    pub endpoint: Endpoint,
    pub init: Init,
}

fn pid(number: u32) -> Option<Pid> {
    Pid::from_raw(number.try_into().ok()?)
}

impl Endpoint {
    pub fn socket(&self) -> PathBuf {
        self.directory.join("plugin.sock")
    }

    pub fn vcluster_runs(&self) -> bool {
        pid(self.vcluster_pid).is_some_and(|vcluster| test_kill_process(vcluster).is_ok())
    }
}

/// Returns once the plugin has ended, and its socket and port are free. `None` if the plugin needs no successor.
pub async fn wait_for_succession() -> Option<Succession> {
    let mut input = BufReader::new(tokio::io::stdin()).lines();
    let mut succession: Succession = serde_json::from_str(&input.next_line().await.ok()??).ok()?;
    let silence = async {
        loop {
            match timeout(HUNG_AFTER, input.next_line()).await {
                Ok(Ok(Some(_))) => {}
                Ok(_) => return "it has ended",
                Err(_) => return "it hangs",
            }
        }
    };
    let cause = tokio::select! {
        cause = silence => cause,
        never = send_pulses() => match never {},
    };
    let endpoint = &mut succession.endpoint;
    // While the plugin is this process's parent, no other process can have its number.
    while parent_id() == endpoint.plugin_pid {
        kill_process(pid(endpoint.plugin_pid)?, Signal::KILL).ok();
        sleep(EXIT_POLL).await;
    }
    if !endpoint.directory.exists() {
        return None;
    }
    warn!(cause, "the spare takes the plugin's place");
    endpoint.plugin_pid = std::process::id();
    Some(succession)
}
