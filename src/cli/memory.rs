//! How much memory a command may take. Under `kubectl exec` the command shares the daemon's limit.

use std::{fs, path::Path};

use clap::Args;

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
    pub fn budget(&self) -> Result<Option<usize>, String> {
        self.max_memory.map_or_else(|| budget_in(Path::new("/sys/fs/cgroup")), |bytes| Ok(Some(bytes)))
    }
}

fn budget_in(cgroup: &Path) -> Result<Option<usize>, String> {
    // The layouts of cgroup v2 and v1. Cached files do not count, since the kernel drops those first.
    let layouts = [
        ("memory.max", "memory.stat", "anon "),
        ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss "),
    ];
    let free = layouts.into_iter().find_map(|(limit, stat, key)| {
        let limit: u64 = fs::read_to_string(cgroup.join(limit)).ok()?.trim().parse().ok()?;
        let stat = fs::read_to_string(cgroup.join(stat)).ok()?;
        Some(limit.saturating_sub(stat.lines().find_map(|line| line.strip_prefix(key)?.parse().ok())?))
    });
    // The pods get half of the rest, as the daemon may grow meanwhile.
    let budget = free.map(|free| free.checked_sub(2 * FIXED_BYTES).map(|spare| FIXED_BYTES / 4 + spare / 2));
    let too_little = "this container has under 16 MiB of memory left; run the command from your own machine with -n, or give --max-memory";
    budget.map(|bytes| Ok(usize::try_from(bytes.ok_or(too_little)?).unwrap_or(usize::MAX))).transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_about_half_of_what_the_container_has_left() {
        for (files, expected) in [
            ([("memory.max", "134217728\n"), ("memory.stat", "file 9\nanon 67108864\n")], Ok(Some(26))),
            (
                [("memory/memory.limit_in_bytes", "134217728\n"), ("memory/memory.stat", "total_rss 0\n")],
                Ok(Some(58)),
            ),
            ([("memory.max", "max\n"), ("memory.stat", "anon 1\n")], Ok(None)),
            ([("memory.max", "134217728\n"), ("memory.stat", "anon 130000000\n")], Err(())),
        ] {
            let cgroup = tempfile::tempdir().unwrap();
            fs::create_dir(cgroup.path().join("memory")).unwrap();
            files.iter().for_each(|(name, text)| fs::write(cgroup.path().join(name), text).unwrap());
            assert_eq!(
                budget_in(cgroup.path()).map(|bytes| bytes.map(|bytes| bytes >> 20)).map_err(drop),
                expected
            );
        }
    }
}
