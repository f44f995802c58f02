//! A kube-apiserver with its own etcd, and a pair of them.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, bail};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    SECOND,
    api::Api,
    binaries,
    pki::Authority,
    process::{Process, Signal, free_port, scratch},
};

/// Each user's token is its name and `-token`. Only `admin` has rights of its own.
const USERS: &str = "admin-token,admin,1,system:masters\nsyncer-token,syncer,2\nother-token,other,3\n";

#[derive(Clone, Default)]
pub struct Flavor {
    pub minor: Option<&'static str>,
    pub flags: &'static [&'static str],
}

pub struct Server {
    api: Option<Process>,
    etcd: Option<Process>,
    flavor: Flavor,
    pub port: u16,
    etcd_ports: [u16; 2],
    pub authority: Authority,
    directory: tempfile::TempDir,
}

pub fn kubeconfig(cluster: Value, user: Value, namespace: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Config", "current-context": "lab",
        "clusters": [{"name": "lab", "cluster": cluster}],
        "users": [{"name": "lab", "user": user}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}]})
}

pub fn token(user: &str) -> Value {
    json!({"token": format!("{user}-token")})
}

impl Server {
    pub async fn start(flavor: Flavor) -> Result<Self> {
        let (port, etcd_ports) = (free_port(), [free_port(), free_port()]);
        let mut server = Self {
            api: None,
            etcd: None,
            flavor,
            port,
            etcd_ports,
            authority: Authority::new(),
            directory: scratch(),
        };
        let signer = rcgen::KeyPair::generate()?;
        fs::write(server.file("sa.key"), signer.serialize_pem())?;
        fs::write(server.file("sa.pub"), signer.public_key_pem())?;
        fs::write(server.file("tokens"), USERS)?;
        server.revive().await?;
        Ok(server)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.port)
    }

    fn etcd_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.etcd_ports[0])
    }

    /// The `cluster` part of a kubeconfig.
    pub fn address(&self) -> Value {
        json!({"server": self.url(), "certificate-authority-data": BASE64_STANDARD.encode(self.authority.pem())})
    }

    pub fn write_kubeconfig(&self, user: &str, namespace: &str) -> PathBuf {
        let file = self.file(&format!("{user}.kubeconfig"));
        fs::write(&file, kubeconfig(self.address(), token(user), namespace).to_string()).unwrap();
        file
    }

    pub fn admin(&self) -> Api {
        Api::new(kubeconfig(self.address(), token("admin"), "default"))
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        self.api = None;
    }

    /// Starts whatever is not running, with the current [`Self::authority`].
    pub async fn revive(&mut self) -> Result<()> {
        if self.etcd.is_none() {
            let peer = format!("http://127.0.0.1:{}", self.etcd_ports[1]);
            self.etcd = Some(start_etcd(&self.file("etcd"), &self.etcd_url(), &peer, &[])?);
        }
        if self.api.is_none() {
            self.api = Some(self.start_api()?);
        }
        let admin = self.admin();
        for _ in 0..1200 {
            if admin.try_get("/readyz").await.is_ok() {
                return Ok(());
            }
            for process in [&mut self.etcd, &mut self.api].into_iter().flatten() {
                if process.exit_status().is_some() {
                    bail!("a server exited:\n{}", process.log_tail());
                }
            }
            tokio::time::sleep(SECOND / 10).await;
        }
        bail!(
            "kube-apiserver did not become ready:\n{}",
            self.api.as_ref().map(Process::log_tail).unwrap_or_default()
        )
    }

    fn start_api(&self) -> Result<Process> {
        let identity = self.authority.issue("kube-apiserver");
        fs::write(self.file("tls.crt"), identity.certificate)?;
        fs::write(self.file("tls.key"), identity.key)?;
        fs::write(self.file("ca.crt"), self.authority.pem())?;
        let mut command = Command::new(binaries::find("kube-apiserver", self.flavor.minor)?);
        command.current_dir(self.directory.path()).args([
            &format!("--etcd-servers={}", self.etcd_url()),
            &format!("--secure-port={}", self.port),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--tls-cert-file=tls.crt",
            "--tls-private-key-file=tls.key",
            "--client-ca-file=ca.crt",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--service-account-key-file=sa.pub",
            "--service-account-signing-key-file=sa.key",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--disable-admission-plugins=ServiceAccount",
        ]);
        // Tests trade memory for time. The benchmark, which is a release build, measures a server as it is.
        if cfg!(debug_assertions) {
            command.env("GOGC", "400");
        }
        Process::start(command.args(self.flavor.flags), &self.file("api.log"))
    }

    pub fn start_controller_manager(&self, controllers: &str) -> Result<Process> {
        let mut command = Command::new(binaries::find(binaries::CONTROLLER_MANAGER, self.flavor.minor)?);
        command.arg("--kubeconfig").arg(self.write_kubeconfig("admin", "default"));
        command.args(["--secure-port=0", &format!("--controllers={controllers}")]);
        Process::start(&mut command, &self.file("controller-manager.log"))
    }

    async fn stop_and_copy(&mut self, from: &str, to: &str) -> Result<()> {
        self.kill();
        if let Some(mut etcd) = self.etcd.take() {
            etcd.signal(Signal::TERM);
            etcd.exited().await;
        }
        fs::remove_dir_all(self.file(to)).ok();
        let status = tokio::process::Command::new("cp")
            .arg("-R")
            .args([self.file(from), self.file(to)])
            .status()
            .await?;
        anyhow::ensure!(status.success(), "cannot copy etcd's data");
        self.revive().await
    }

    pub async fn back_up(&mut self) -> Result<()> {
        self.stop_and_copy("etcd", "backup").await
    }

    /// Resource versions go back to what they were, as after a restore without `--bump-revision`.
    pub async fn restore(&mut self) -> Result<()> {
        self.stop_and_copy("backup", "etcd").await
    }

    /// Discards etcd's history before `revision`.
    pub async fn compact(&self, revision: &str) {
        self.etcd().create("/v3/kv/compaction", json!({"revision": revision, "physical": true})).await;
    }

    /// Its JSON gateway.
    pub fn etcd(&self) -> Api {
        Api::plain(&self.etcd_url())
    }

    pub fn pids(&self) -> impl Iterator<Item = u32> {
        [&self.api, &self.etcd].into_iter().flatten().map(Process::id)
    }
}

pub fn start_etcd(data: &Path, url: &str, peer_url: &str, flags: &[&str]) -> Result<Process> {
    let mut command = Command::new(binaries::find("etcd", None)?);
    command.arg("--data-dir").arg(data).args(["--unsafe-no-fsync", "--quota-backend-bytes=8000000000"]);
    command.args([
        "--listen-client-urls",
        url,
        "--advertise-client-urls",
        url,
        "--listen-peer-urls",
        peer_url,
    ]);
    Process::start(command.args(flags), &data.with_extension("log"))
}

pub struct Lab {
    pub virt: Server,
    pub host: Server,
}

impl Lab {
    pub async fn start(virt: Flavor, host: Flavor) -> Result<Self> {
        // Fetched first: a download must not count against a server's time to start.
        for flavor in [&virt, &host] {
            binaries::find("kube-apiserver", flavor.minor)?;
        }
        let (virt, host) = tokio::try_join!(Server::start(virt), Server::start(host))?;
        Ok(Self { virt, host })
    }
}
