//! Child processes and directories that do not outlive this process, however it ends.

use std::{
    fs::{self, File},
    io::Write,
    net::TcpListener,
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU32, Ordering},
    },
};

use anyhow::{Context, Result};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process, kill_process_group};

/// Holds the process groups that are alive, and acts when its input closes.
const JANITOR: &str = r#"
groups=' '
while read -r change group; do
  case $change in
    +) groups="$groups-$group " ;;
    -) groups="${groups%% -$group *} ${groups#* -$group }" ;;
  esac
done
for group in $groups; do kill -s KILL -- "$group"; done 2>/dev/null
sleep 0.2
rm -rf "$0"
"#;

static JANITOR_PROCESS: LazyLock<(PathBuf, Mutex<Child>)> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("pss-").tempdir().expect("a temporary directory").keep();
    let mut command = Command::new("sh");
    command.args(["-c", JANITOR]).arg(&root).stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0);
    (root, Mutex::new(command.spawn().expect("sh")))
});

fn tell_janitor(change: char, group: u32) {
    let mut janitor = JANITOR_PROCESS.1.lock().unwrap();
    writeln!(janitor.stdin.as_mut().unwrap(), "{change} {group}").ok();
}

pub fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in(&JANITOR_PROCESS.0).expect("a temporary directory")
}

/// Below the ephemeral range, so that a restarted server finds its port still free.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| AtomicU32::new(fastrand::u32(..12_000)));
    let mut ports =
        std::iter::repeat_with(|| 20_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 12_000) as u16);
    ports.find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok()).unwrap()
}

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let output = File::create(log)?;
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output).process_group(0);
        let child = command.spawn().with_context(|| format!("cannot start {:?}", command.get_program()))?;
        tell_janitor('+', child.id());
        Ok(Self { child, log: log.to_owned() })
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the process is running");
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }

    pub async fn exited(&mut self) -> ExitStatus {
        super::within(60 * super::SECOND, "a process to exit", async || self.exit_status()).await
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn log_tail(&self) -> String {
        let log = self.log();
        let lines: Vec<_> = log.lines().collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.child), Signal::KILL).ok();
        self.child.wait().ok();
        tell_janitor('-', self.child.id());
    }
}

/// `VmRSS` or `VmHWM` of a process, in KiB. Linux only.
pub fn memory_kib(pid: u32, field: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).expect("Linux's /proc");
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

/// The CPU time of a process's living threads, to the nanosecond. Linux only.
pub fn cpu_time(pid: u32) -> std::time::Duration {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("Linux's /proc").flatten();
    let stats = threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
    std::time::Duration::from_nanos(
        stats.map(|stat| stat.split(' ').next().unwrap().parse::<u64>().unwrap()).sum(),
    )
}

pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).expect("the process is running");
}

/// A process's resident memory, with each shared page divided among those that share it. Linux only.
pub fn proportional_kib(pid: u32) -> u64 {
    let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).expect("Linux's /proc");
    rollup
        .lines()
        .find_map(|line| line.strip_prefix("Pss:")?.split_whitespace().next()?.parse().ok())
        .unwrap()
}

/// Linux only.
pub fn children(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().map(|pid| pid.parse().unwrap()).collect()
}

/// The child of `parent` that runs the plugin's file. Linux only.
pub fn plugin_process(parent: u32) -> Option<u32> {
    let runs_it = |pid: &u32| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("/plugin\0"))
    };
    children(parent).into_iter().find(runs_it)
}
