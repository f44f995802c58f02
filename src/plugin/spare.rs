//! The spare: a second process that takes the plugin's place when that is killed or hangs.
//!
//! vcluster never tenant_events a dead plugin, and syncs no pods without it. But it dials the same socket again, so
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

/// Where the plugin serves, and whom.
#[derive(Clone, Serialize, Deserialize)]
pub struct Post {
    /// Holds the socket. A plugin that ends by design removes it.
    pub directory: PathBuf,
    pub vcluster_pid: u32,
    /// The process that serves.
    pub plugin_pid: u32,
}

/// Through a pipe, since it holds credentials.
#[derive(Serialize, Deserialize)]
pub struct Succession {
    pub post: Post,
    pub init: Init,
}

fn pid(number: u32) -> Option<Pid> {
    Pid::from_raw(number.try_into().ok()?)
}

impl Post {
    pub fn socket(&self) -> PathBuf {
        self.directory.join("plugin.sock")
    }

    pub fn vcluster_runs(&self) -> bool {
        pid(self.vcluster_pid).is_some_and(|vcluster| test_kill_process(vcluster).is_ok())
    }
}

/// Returns once the plugin has ended, and its socket and port are free. `None` if nothing is to follow it.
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
        () = send_pulses() => return None,
    };
    let post = &mut succession.post;
    // While the plugin is this process's parent, no other process can have its number.
    while parent_id() == post.plugin_pid {
        kill_process(pid(post.plugin_pid)?, Signal::KILL).ok();
        sleep(EXIT_POLL).await;
    }
    if !post.directory.exists() {
        return None;
    }
    warn!(cause, "the spare takes the plugin's place");
    post.plugin_pid = std::process::id();
    Some(succession)
}
