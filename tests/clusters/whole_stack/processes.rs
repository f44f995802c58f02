//! Finds the processes of one stack, where two stacks share the node.

use std::fs;

use super::stack::Stack;
use crate::scene::*;

const PLUGIN: &str = "/plugins/pod-status-syncer/plugin";

struct Found {
    pid: u32,
    parent: u32,
    /// The arguments, with spaces between them.
    command: String,
}

/// `None` for a process of another pod, or one that has ended.
fn read(pid: u32, pods: &[Value]) -> Option<Found> {
    let file = |name: &str| fs::read_to_string(format!("/proc/{pid}/{name}")).ok();
    // The kubelet mounts this file, from the pod's own directory, into each container.
    let mounts = file("mountinfo")?;
    pods.iter().find(|pod| mounts.contains(&format!("{}/etc-hosts ", text(&pod["metadata"]["uid"]))))?;
    let parent = file("status")?.lines().find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?;
    Some(Found { pid, parent, command: file("cmdline")?.replace('\0', " ").trim_end().to_owned() })
}

fn running_in(pods: &[Value], program: &str) -> Vec<Found> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter_map(|pid| read(pid, pods)).filter(|found| found.command.starts_with(program)).collect()
}

fn pids(found: impl IntoIterator<Item = Found>) -> Vec<u32> {
    found.into_iter().map(|found| found.pid).collect()
}

fn is_fallback(found: &Found) -> bool {
    found.command.ends_with(" plugin fallback")
}

pub async fn vcluster(stack: &Stack) -> u32 {
    within(60 * SECOND, "vcluster's process", async || {
        pids(running_in(&stack.control_plane_pods().await, "/vcluster start")).pop()
    })
    .await
}

/// At least one. The kubelet may take a while to restart a daemon that was killed before.
pub async fn daemons(stack: &Stack) -> Vec<u32> {
    within(120 * SECOND, "a daemon's process", async || {
        let found = pids(running_in(&stack.daemon_pods().await, "/pod-status-syncer run"));
        (!found.is_empty()).then_some(found)
    })
    .await
}

pub async fn fallback(stack: &Stack) -> u32 {
    within(60 * SECOND, "the fallback's process", async || {
        pids(running_in(&stack.control_plane_pods().await, PLUGIN).into_iter().filter(is_fallback)).pop()
    })
    .await
}

/// The process that serves the hooks. A spare keeps its command line when it takes over, so only its
/// parent tells it from the next spare.
pub async fn serving_plugin(stack: &Stack) -> u32 {
    within(30 * SECOND, "one plugin process that serves", async || {
        let all = running_in(&stack.control_plane_pods().await, PLUGIN);
        let has_plugin_parent = |found: &Found| all.iter().any(|other| other.pid == found.parent);
        let serving: Vec<_> =
            all.iter().filter(|found| !is_fallback(found) && !has_plugin_parent(found)).collect();
        (serving.len() == 1).then(|| serving[0].pid)
    })
    .await
}
