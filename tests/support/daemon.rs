//! The daemon as a process, seen as an operator sees it: through logs, probes and metrics.

use std::{path::Path, process::Command};

use serde_json::Value;

use super::{
    SECOND,
    api::Api,
    pods::{VCLUSTER, text},
    process::{Process, Signal, scratch},
    within,
};

/// `subcommand` with the flags that every command needs, and no say for this machine's settings.
pub fn command(binary: impl AsRef<Path>, subcommand: &str, virt: &Path, host: &Path) -> Command {
    let mut command = Command::new(binary.as_ref());
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap_or_default());
    command.args([subcommand, "--vcluster-name", VCLUSTER]);
    command.arg("--virtual-kubeconfig").arg(virt).arg("--host-kubeconfig").arg(host);
    command
}

pub struct Daemon {
    pub process: Process,
    /// Unless set, a change that only a refresh has found fails the test.
    pub may_need_a_refresh: bool,
    _directory: tempfile::TempDir,
}

impl Daemon {
    pub fn spawn(command: &mut Command) -> Self {
        // Through the environment, so that a test's own flags win.
        command
            .env("POD_STATUS_SYNCER_LOG_FORMAT", "json")
            .env("POD_STATUS_SYNCER_ADMIN_ADDRESS", "127.0.0.1:0");
        let directory = scratch();
        Self {
            process: Process::start(command, &directory.path().join("log")).unwrap(),
            may_need_a_refresh: false,
            _directory: directory,
        }
    }

    /// Unlike a drop, which kills it, this has it give up its Lease. The next daemon then need not wait.
    pub async fn stop(mut self) {
        self.process.signal(Signal::TERM);
        self.process.exited().await;
    }

    pub fn logs(&self) -> Vec<Value> {
        let log = self.process.log();
        let whole_lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole_lines
            .map(|line| serde_json::from_str(line).unwrap_or_else(|_| panic!("not JSON: {line}")))
            .collect()
    }

    /// The entries whose message holds `part`.
    pub fn logged(&self, part: &str) -> Vec<Value> {
        self.logs().into_iter().filter(|entry| text(&entry["message"]).contains(part)).collect()
    }

    pub fn warnings(&self) -> Vec<Value> {
        self.logs()
            .into_iter()
            .filter(|entry| entry["level"] == "WARN" || entry["level"] == "ERROR")
            .collect()
    }

    pub async fn logs_once(&self, part: &str) -> Value {
        within(60 * SECOND, &format!("the log line {part:?}"), async || self.logged(part).pop()).await
    }

    /// A summary that `holds`: the latest, or one to come. None is missed between two polls.
    pub async fn summary(&self, holds: impl Fn(&Value) -> bool) -> Value {
        let outdated = self.logged("summary").len().saturating_sub(1);
        let found = async || self.logged("summary").into_iter().skip(outdated).rfind(&holds);
        within(60 * SECOND, "a summary", found).await
    }

    pub async fn refreshes(&self, count: usize) {
        let wanted = self.logged("summary").len() + count;
        super::eventually("refreshes", async || self.logged("summary").len() >= wanted).await;
    }

    pub async fn admin(&self) -> Api {
        Api::plain(&format!("http://{}", text(&self.logs_once("starting").await["admin_address"])))
    }

    pub async fn metrics(&self) -> String {
        text(&self.admin().await.get("/metrics").await).to_owned()
    }

    /// `series` as it is exposed, less the prefix.
    pub async fn metric(&self, series: &str) -> f64 {
        let (metrics, start) = (self.metrics().await, format!("pod_status_syncer_{series} "));
        let value = metrics.lines().find_map(|line| line.strip_prefix(&start));
        value.unwrap_or_else(|| panic!("no {series} in {metrics}")).parse().unwrap()
    }

    /// Attempts to write a pod, whatever their outcome.
    pub async fn writes(&self) -> f64 {
        let metrics = self.metrics().await;
        let series = metrics.lines().filter(|line| line.starts_with("pod_status_syncer_writes_total"));
        series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
    }

    pub async fn is_in_mode(&self, mode: &str) -> bool {
        self.metric(&format!("mode{{mode=\"{mode}\"}}")).await == 1.0
    }

    pub async fn in_mode(&self, mode: &str) {
        super::eventually(&format!("the mode {mode}"), async || self.is_in_mode(mode).await).await;
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the daemon's log ends with:\n{}", self.process.log_tail());
        } else if !self.may_need_a_refresh {
            let log = self.process.log();
            let missed: Vec<_> = log.lines().filter(|line| line.contains("no event had brought")).collect();
            assert!(missed.is_empty(), "only a refresh found these changes: {missed:#?}");
        }
    }
}
