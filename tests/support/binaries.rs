//! Finds or fetches etcd and the Kubernetes servers.

use std::{
    env,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use super::envtest::Upstream;

const DEFAULT_MINOR: &str = "1.34";
pub const CONTROLLER_MANAGER: &str = "kube-controller-manager";

const CONDAS_ETCD: &str = "etcd=3.4.16";

/// The version that is fetched from each source. .ci/run names the same.
pub struct Pinned {
    conda: &'static str,
    pub envtest: &'static str,
}

pub fn pinned(minor: &str) -> Pinned {
    match minor {
        "1.30" => Pinned { conda: "1.30.3", envtest: "v1.30.0" },
        "1.34" => Pinned { conda: "1.34.3", envtest: "v1.34.1" },
        _ => panic!("no version of Kubernetes {minor} is pinned"),
    }
}

/// Straight to the terminal: the test harness would swallow `eprintln!`.
pub fn progress(message: &str) {
    writeln!(std::io::stderr(), "{message}").ok();
}

/// The places to look in, in order.
pub struct Sources {
    pub installed: Vec<PathBuf>,
    pub cache: PathBuf,
    pub conda: Option<PathBuf>,
    pub upstream: Upstream,
}

pub fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|directory| directory.join(program))
        .find(|file| file.is_file())
}

/// `minor` is a Kubernetes release such as `1.30`; without one, any installed version will do.
pub fn find(program: &str, minor: Option<&str>) -> Result<PathBuf> {
    let assets = env::var_os("KUBEBUILDER_ASSETS").map(PathBuf::from);
    let home_cache = || env::home_dir().map(|home| home.join(".cache"));
    let cache =
        env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(home_cache).unwrap_or_else(env::temp_dir);
    let sources = Sources {
        installed: assets
            .into_iter()
            .chain(env::split_paths(&env::var_os("PATH").unwrap_or_default()))
            .collect(),
        cache: cache.join("pod-status-syncer"),
        conda: ["micromamba", "mamba", "conda"].into_iter().find_map(on_path),
        upstream: Upstream::official(),
    };
    sources.find(program, minor)
}

fn is_version(file: &Path, minor: &str) -> bool {
    let output = Command::new(file).arg("--version").output();
    output.is_ok_and(|output| String::from_utf8_lossy(&output.stdout).contains(&format!(" v{minor}.")))
}

impl Sources {
    pub fn find(&self, program: &str, minor: Option<&str>) -> Result<PathBuf> {
        let mut installed = self.installed.iter().map(|directory| directory.join(program));
        if let Some(file) =
            installed.find(|file| file.is_file() && minor.is_none_or(|minor| is_version(file, minor)))
        {
            return Ok(file);
        }

        let minor = minor.unwrap_or(DEFAULT_MINOR);
        fs::create_dir_all(&self.cache)?;
        // Tests run side by side, in threads or processes.
        let lock = File::create(self.cache.join("lock"))?;
        lock.lock()?;
        let prefix = self.cache.join(minor);
        let (bin, complete) = (prefix.join("bin"), prefix.join("complete"));
        if !complete.exists() {
            self.install(minor, &prefix).with_context(|| {
                format!("cannot fetch Kubernetes {minor}; put {program} on PATH or in KUBEBUILDER_ASSETS")
            })?;
            File::create(&complete)?;
        }
        if !bin.join(program).exists() {
            self.upstream.fetch_program(minor, program, &bin)?;
        }
        Ok(bin.join(program))
    }

    fn install(&self, minor: &str, prefix: &Path) -> Result<()> {
        if let Some(conda) = &self.conda {
            fs::remove_dir_all(prefix).ok();
            match install_with(conda, minor, prefix) {
                Ok(()) => return Ok(()),
                Err(error) => progress(&format!("{error}; trying the envtest archive")),
            }
        }
        fs::remove_dir_all(prefix).ok();
        self.upstream.fetch_archive(minor, &prefix.join("bin"))
    }
}

fn install_with(conda: &Path, minor: &str, prefix: &Path) -> Result<()> {
    progress(&format!("Installing Kubernetes {minor} and etcd from conda-forge into {}", prefix.display()));
    let mut command = Command::new(conda);
    command
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(prefix);
    let status = command
        .args([&format!("kubernetes-server={}", pinned(minor).conda), CONDAS_ETCD])
        .stdout(std::io::stderr())
        .status()?;
    ensure!(status.success(), "{} failed", conda.display());
    Ok(())
}
