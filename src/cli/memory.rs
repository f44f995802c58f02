//! How much memory a command may take. Under `kubectl exec` the command shares the daemon's limit.

use clap::Args;
use sysinfo::System;

use super::parsers;

/// What the command takes beside its pods: its connections, and a page of a list.
const FIXED_BYTES: u64 = 8 << 20;

#[derive(Args)]
pub struct MemoryFlag {
    /// Hold at most this much of the pods in memory, and list again for the rest; by default half of what the container has left
    #[arg(long, value_name = "SIZE", value_parser = parsers::size)]
    max_memory: Option<usize>,
}

impl MemoryFlag {
    /// The bytes that the pods may take. `None` if there is no limit.
    pub fn budget(&self) -> Result<Option<usize>, &'static str> {
        if self.max_memory.is_some() {
            return Ok(self.max_memory);
        }
        // Cached files do not count, since the kernel drops those first.
        let limits = System::new().ok().and_then(|system| system.cgroup_limits());
        limits.map(|limits| share_of_pods(limits.total_memory.saturating_sub(limits.rss))).transpose()
    }
}

/// About half, as the daemon may grow meanwhile.
fn share_of_pods(free_bytes: u64) -> Result<usize, &'static str> {
    let too_little = "this container has under 16 MiB of memory left; run the command from your own machine with -n, or give --max-memory";
    let rest = free_bytes.checked_sub(2 * FIXED_BYTES).ok_or(too_little)?;
    Ok(usize::try_from(FIXED_BYTES / 4 + rest / 2).unwrap_or(usize::MAX))
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_is_about_half_of_what_the_container_has_left() {
        for (free, expected) in [(128, Some(58)), (64, Some(26)), (16, Some(2)), (15, None)] {
            assert_eq!(super::share_of_pods(free << 20).ok().map(|bytes| bytes >> 20), expected);
        }
    }
}
