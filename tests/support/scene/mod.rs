//! What one test has to itself: two servers, fresh namespaces, and a proxy in front of each.

mod beside_plugin;
mod installed;
mod reconciler;
mod reports;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering},
    },
};

pub use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};
pub use tokio::time::sleep;

pub use self::{beside_plugin::*, installed::*, reports::*};
pub use crate::support::{
    SECOND,
    api::{APPLY, Api, MERGE},
    daemon::Daemon,
    eventually,
    lab::Flavor,
    pods::*,
    process::Signal,
    proxy::{Fault, Proxy, Seen, proxied},
    within,
};
use crate::support::{
    binaries, daemon,
    lab::{Lab, kubeconfig, token},
    process::scratch,
};

pub const BINARY: &str = env!("CARGO_BIN_EXE_pod-status-syncer");
/// Makes it plain which of a pair's pods was deleted first. Either watch can lag, and the times of deletion have whole
/// seconds only.
pub const BETWEEN_DELETIONS: std::time::Duration = std::time::Duration::from_secs(2);

/// Servers take seconds to start, so tests hand them on.
static IDLE: Mutex<Vec<(Lab, String)>> = Mutex::new(Vec::new());
static AT_ONCE: Semaphore = Semaphore::const_new(6);
/// A server that starts takes a whole core, and the tests that run meanwhile assert the promised times.
static STARTING: Semaphore = Semaphore::const_new(1);
static SERIAL: AtomicUsize = AtomicUsize::new(0);

pub struct Scene {
    lab: Option<Lab>,
    reusable: bool,
    site: Site,
    pub virt_proxy: Proxy,
    pub host_proxy: Proxy,
    directory: tempfile::TempDir,
    _permit: SemaphorePermit<'static>,
}

impl std::ops::Deref for Scene {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

/// It can be what `cargo install` built, or the image's binary.
pub fn under_test() -> String {
    std::env::var("SYNCER_UNDER_TEST").unwrap_or_else(|_| BINARY.to_owned())
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

pub async fn run(command: Command) -> Output {
    run_within(90 * SECOND, command).await
}

pub async fn run_within(limit: std::time::Duration, command: Command) -> Output {
    let output = tokio::process::Command::from(command).kill_on_drop(true).output();
    let output =
        tokio::time::timeout(limit, output).await.expect("the command ends").expect("the command exists");
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Output { code: output.status.code().unwrap(), stdout, stderr }
}

async fn start_lab(virt: Flavor, host: Flavor) -> Lab {
    let _turn = STARTING.acquire().await.unwrap();
    Lab::start(virt, host).await.unwrap()
}

pub fn command(program: &str, args: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(args);
    command
}

impl Scene {
    /// As a real install is: vcluster has a pod with the plugin, which answers the probe.
    pub async fn new() -> Self {
        Self::unadopted().await.adopted().await
    }

    /// With no pod of vcluster, and nothing behind the probe.
    pub async fn bare() -> Self {
        let scene = Self::unadopted().await;
        scene.virt_proxy.set_plugin(false);
        scene
    }

    async fn adopted(self) -> Self {
        self.hand_over().await;
        self
    }

    pub async fn hand_over(&self) {
        self.virt_proxy.set_plugin(true);
        self.host_only(&control_plane_pod("demo-0", "pod-status-syncer")).await;
    }

    async fn unadopted() -> Self {
        let permit = AT_ONCE.acquire().await.unwrap();
        let idle = IDLE.lock().unwrap().pop();
        let Some((lab, leftovers)) = idle else {
            return Self::on(start_lab(Flavor::default(), Flavor::default()).await, true, permit).await;
        };
        // A daemon sees every virtual pod. Host pods are confined to their test's namespace.
        let virt = lab.virt.admin();
        for pod in virt.items(&leftovers).await.iter().filter(|pod| pod["metadata"]["finalizers"].is_array())
        {
            virt.merge(&PodRef::of(&virt, pod).path(), json!({"metadata": {"finalizers": null}})).await;
        }
        virt.delete(&leftovers).await;
        Self::on(lab, true, permit).await
    }

    /// Servers that no other test gets afterwards.
    pub async fn private(virt: Flavor, host: Flavor) -> Self {
        let permit = AT_ONCE.acquire().await.unwrap();
        Self::on(start_lab(virt, host).await, false, permit).await.adopted().await
    }

    /// For fields that only newer servers store.
    pub async fn newest() -> Self {
        let newest = Flavor { minor: Some("1.34"), ..Flavor::default() };
        let [wanted, shared] =
            [newest.minor, None].map(|minor| binaries::find("kube-apiserver", minor).unwrap());
        if wanted == shared { Self::new().await } else { Self::private(newest.clone(), newest).await }
    }

    async fn on(lab: Lab, reusable: bool, permit: SemaphorePermit<'static>) -> Self {
        let serial = SERIAL.fetch_add(1, Ordering::Relaxed);
        let (namespace, host_namespace) = (format!("app{serial}"), format!("team{serial}"));
        let scene = Self {
            site: Site::prepare(lab.virt.admin(), lab.host.admin(), &namespace, &host_namespace).await,
            virt_proxy: Proxy::start(&lab.virt).await,
            host_proxy: Proxy::start(&lab.host).await,
            lab: Some(lab),
            reusable,
            directory: scratch(),
            _permit: permit,
        };
        scene.kubeconfig("virtual", &scene.virt_proxy);
        scene.kubeconfig("host", &scene.host_proxy);
        scene
    }

    /// Keeps these servers from later tests.
    pub fn spoil(&mut self) -> &mut Lab {
        self.reusable = false;
        self.lab()
    }

    pub fn lab(&mut self) -> &mut Lab {
        self.lab.as_mut().unwrap()
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    /// Replaces a file in one step, as the kubelet does with a mounted Secret.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.file("next"), content).unwrap();
        fs::rename(self.file("next"), self.file(name)).unwrap();
        self.file(name)
    }

    pub fn kubeconfig(&self, name: &str, proxy: &Proxy) -> PathBuf {
        self.write(name, kubeconfig(proxied(&proxy.url), token("syncer"), &self.host_namespace).to_string())
    }

    pub fn command(&self, subcommand: &str, flags: &[&str]) -> Command {
        self.command_with(&self.file("host"), subcommand, flags)
    }

    pub fn command_with(&self, host: &Path, subcommand: &str, flags: &[&str]) -> Command {
        let mut command = daemon::command(under_test(), subcommand, &self.file("virtual"), host);
        command.args(flags);
        command
    }

    pub async fn run(&self, subcommand: &str, flags: &[&str]) -> Output {
        run(self.command(subcommand, flags)).await
    }

    pub fn spawn(&self, flags: &[&str]) -> Daemon {
        Daemon::spawn(&mut self.command("run", flags))
    }

    /// A daemon that is writing.
    pub async fn daemon(&self, flags: &[&str]) -> Daemon {
        let daemon = self.spawn(flags);
        daemon.logs_once("syncing pod status").await;
        daemon
    }

    /// A running pair whose status has come up.
    pub async fn synced(&self, name: &str) -> Pair {
        let pair = self.pair(name).await;
        pair.v.shows("Ready", "False").await;
        pair
    }

    pub async fn grant_on_host(&self, more: &[(&str, &str, &str)]) {
        self.host
            .grant("syncer", Some(&self.host_namespace), &[POD_RIGHTS, &[LEASE_RIGHTS], more].concat())
            .await;
    }

    /// Writes to virtual and to host pods.
    pub fn writes(&self) -> [usize; 2] {
        [self.virt_proxy.pod_writes(), self.host_proxy.pod_writes()]
    }

    /// Waits for a second without a write, and returns [`Self::writes`].
    pub async fn at_rest(&self) -> [usize; 2] {
        within(60 * SECOND, "writes to stop", async || {
            let before = self.writes();
            sleep(SECOND).await;
            (self.writes() == before).then_some(before)
        })
        .await
    }

    pub async fn until_all(&self, pods: (&Api, String), kind: &str, status: &str) {
        eventually(&format!("{kind}={status} on all of {}", pods.1), async || {
            let tenants = format!("{}?labelSelector=app!=vcluster", pods.1);
            pods.0.items(&tenants).await.iter().all(|pod| status_of(pod, kind) == Some(status))
        })
        .await;
    }

    pub async fn all_virtual(&self, kind: &str, status: &str) {
        self.until_all((&self.virt, self.virtual_pods()), kind, status).await;
    }

    pub async fn all_host(&self, kind: &str, status: &str) {
        self.until_all((&self.host, self.host_pods()), kind, status).await;
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if self.reusable && !std::thread::panicking() {
            IDLE.lock().unwrap().extend(self.lab.take().map(|lab| (lab, self.site.virtual_pods())));
        }
    }
}

/// Shows that both directions work now.
pub async fn round_trip(pair: &Pair, status: &str) {
    tokio::join!(pair.v.set("tenant", GATE, status), pair.h.set("kubelet", "Ready", status));
    tokio::join!(pair.h.shows(GATE, status), pair.v.shows("Ready", status));
}

/// Has the server refuse the daemon's status writes to one pod, and waits until it does.
pub async fn refuse_writes_to(pod: &PodRef) {
    const GROUP: &str = "/apis/admissionregistration.k8s.io/v1";
    let name = format!("{}-{}", pod.namespace, pod.name);
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods/status"]});
    let allowed = format!(
        "object.metadata.uid != '{}' || !(request.options.fieldManager in ['pod-status-syncer'])",
        pod.uid
    );
    let policy = json!({"metadata": {"name": name}, "spec": {"failurePolicy": "Ignore",
        "matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": allowed, "message": "host policy 17"}]}});
    pod.api.create(&format!("{GROUP}/validatingadmissionpolicies"), policy).await;
    let binding =
        json!({"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}});
    pod.api.create(&format!("{GROUP}/validatingadmissionpolicybindings"), binding).await;
    eventually("the policy to hold", async || {
        pod.try_patch("pod-status-syncer", MERGE, json!({})).await.is_err()
    })
    .await;
}
