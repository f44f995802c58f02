//! Finds the processes of one stack, where two stacks share the node.

use std::fs;

use super::stack::Stack;
use crate::scene::*;

/// A process's arguments, with spaces between them. `None` for a process of another pod, or one that has ended.
fn command_line(pid: u32, pods: &[Value]) -> Option<String> {
    let file = |name: &str| fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
    // The kubelet mounts this file, from the pod's own directory, into each container.
    let mounts = file("mountinfo")?;
    pods.iter().find(|pod| mounts.contains(&format!("{}/etc-hosts ", text(&pod["metadata"]["uid"]))))?;
    Some(file("cmdline")?.replace('\0', " "))
}

fn running_in(pods: &[Value], command: &str) -> Vec<u32> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| command_line(*pid, pods).is_some_and(|line| line.starts_with(command))).collect()
}

pub async fn vcluster(stack: &Stack) -> u32 {
    within(60 * SECOND, "vcluster's process", async || {
        running_in(&stack.control_plane_pods().await, "/vcluster start").pop()
    })
    .await
}

/// At least one. The kubelet may take a while to restart a daemon that was killed before.
pub async fn daemons(stack: &Stack) -> Vec<u32> {
    within(120 * SECOND, "a daemon's process", async || {
        let found = running_in(&stack.daemon_pods().await, "/pod-status-syncer run");
        (!found.is_empty()).then_some(found)
    })
    .await
}

/// The child, which serves the hooks.
pub async fn serving_plugin(stack: &Stack) -> u32 {
    within(30 * SECOND, "the plugin's child", async || {
        running_in(&stack.control_plane_pods().await, "/plugins/pod-status-syncer/plugin plugin serve").pop()
    })
    .await
}
