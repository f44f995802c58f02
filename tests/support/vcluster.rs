//! A real vcluster, from `VCLUSTER_BIN` and `VCLUSTER_CHART`. Needs root, helm and kubectl.
//! It listens on fixed ports, so run it through tests/isolated.sh, and one at a time.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{
    SECOND,
    api::Api,
    binaries,
    lab::{Flavor, Server, kubeconfig, start_etcd},
    pods::{LEASE_RIGHTS, POD_RIGHTS, Pair, PodRef, Site, VCLUSTER, running, text, virtual_pod},
    process::{Process, free_port, plugin_process},
    within,
};

const NAMESPACE: &str = "team";

/// vcluster has `/data` and `/binaries` built in. Its file name becomes its field manager.
const LAUNCH: &str = r#"mkdir -p /data /binaries
mount --bind data /data && mount --bind binaries /binaries && exec ./vcluster start --config vcluster.yaml"#;

pub struct Vcluster {
    pub process: Option<Process>,
    _etcd: Process,
    pub site: Site,
    pub host: Server,
}

pub fn setting(name: &str) -> PathBuf {
    let value = env::var_os(name).unwrap_or_else(|| panic!("set {name}; see docs/contributing/testing.md"));
    fs::canonicalize(value).unwrap_or_else(|error| panic!("{name}: {error}"))
}

pub async fn secret(host: &Api, name: &str, key: &str) -> String {
    secret_in(host, NAMESPACE, name, key).await
}

/// Waits until a new vcluster can run pods.
pub async fn prepare(virt: &Api) {
    let account = "/api/v1/namespaces/default/serviceaccounts/default";
    within(180 * SECOND, account, async || virt.try_get(account).await.ok()).await;
    // vcluster creates no host pod until this Service exists.
    let dns = json!({"metadata": {"name": "kube-dns"}, "spec": {"ports": [{"port": 53}]}});
    virt.create("/api/v1/namespaces/kube-system/services", dns).await;
}

/// How often a server was sent a whole pod status. Only vcluster does that: all others patch.
pub async fn status_updates(api: &Api) -> u64 {
    let labels =
        ["apiserver_request_total{", r#"resource="pods""#, r#"subresource="status""#, r#"verb="PUT""#];
    let metrics = api.get("/metrics").await;
    assert!(text(&metrics).contains(labels[0]));
    let series = text(&metrics).lines().filter(|line| labels.iter().all(|label| line.contains(label)));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
}

pub async fn secret_in(host: &Api, namespace: &str, name: &str, key: &str) -> String {
    let path = format!("/api/v1/namespaces/{namespace}/secrets/{name}");
    let secret = within(180 * SECOND, &path, async || host.try_get(&path).await.ok()).await;
    String::from_utf8(BASE64_STANDARD.decode(text(&secret["data"][key])).unwrap()).unwrap()
}

impl Vcluster {
    /// With the plugin, if `syncer` names the binary to install it from.
    pub async fn start(syncer: Option<&Path>, extra_values: Value) -> Self {
        Self::start_on(Flavor::default(), syncer, extra_values).await
    }

    pub async fn start_on(host: Flavor, syncer: Option<&Path>, extra_values: Value) -> Self {
        assert!(env::var_os("LAB_ISOLATED").is_some(), "run this through tests/isolated.sh");
        let host = Server::start(host).await.unwrap();
        let admin = host.admin();
        admin.create_namespace(NAMESPACE).await;
        admin.grant("syncer", Some(NAMESPACE), &[POD_RIGHTS, &[LEASE_RIGHTS]].concat()).await;
        admin.create("/api/v1/nodes", json!({"metadata": {"name": "n1"}})).await;
        let etcd = Self::install_chart(&host, extra_values).await;

        fs::write(host.file("vcluster.yaml"), secret(&admin, "vc-config-demo", "config.yaml").await).unwrap();
        let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/vc-demo/token");
        let token =
            admin.create(&path, json!({"spec": {"expirationSeconds": 36_000}})).await["status"]["token"]
                .take();
        let credentials = kubeconfig(host.address(), json!({"token": token}), NAMESPACE);
        fs::write(host.file("vcluster.kubeconfig"), credentials.to_string()).unwrap();
        fs::create_dir(host.file("data")).unwrap();
        fs::create_dir(host.file("binaries")).unwrap();
        for program in ["kube-apiserver", binaries::CONTROLLER_MANAGER] {
            std::os::unix::fs::symlink(
                binaries::find(program, None).unwrap(),
                host.file("binaries").join(program),
            )
            .unwrap();
        }
        std::os::unix::fs::symlink(setting("VCLUSTER_BIN"), host.file("vcluster")).unwrap();

        let process = Some(launch(&host, syncer));
        let credentials = secret(&admin, "vc-demo", "config").await;
        fs::write(host.file("virtual.kubeconfig"), &credentials).unwrap();
        let virt = Api::from_yaml(&credentials);
        prepare(&virt).await;
        let site = Site { virt, host: admin, namespace: "default".into(), host_namespace: NAMESPACE.into() };
        Self { process, _etcd: etcd, site, host }
    }

    async fn install_chart(host: &Server, extra_values: Value) -> Process {
        let identity = host.authority.issue("etcd");
        let [ca, certificate, key] =
            ["ca.crt", "etcd.crt", "etcd.key"].map(|name| host.file(name).display().to_string());
        fs::write(&certificate, identity.certificate).unwrap();
        fs::write(&key, identity.key).unwrap();
        let (endpoint, peer) =
            (format!("127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{}", free_port()));
        let flags = ["--cert-file", &certificate, "--key-file", &key];
        let etcd =
            start_etcd(&host.file("virtual-etcd"), &format!("https://{endpoint}"), &peer, &flags).unwrap();

        let tls = json!({"caFile": ca, "certFile": certificate, "keyFile": key});
        let values = json!({"telemetry": {"enabled": false}, "controlPlane": {
            "coredns": {"enabled": false},
            "backingStore": {"etcd": {"external": {"enabled": true, "endpoint": endpoint, "tls": tls}}}}});
        fs::write(host.file("values.json"), values.to_string()).unwrap();
        fs::write(host.file("extra.json"), extra_values.to_string()).unwrap();
        let script = r#"set -o pipefail
            helm template demo "$0" -n team -f values.json -f extra.json --kube-version 1.34.0 | kubectl apply -f -"#;
        let mut install = tokio::process::Command::new("bash");
        install.args(["-c", script]).arg(setting("VCLUSTER_CHART")).current_dir(host.file(""));
        let output =
            install.env("KUBECONFIG", host.write_kubeconfig("admin", NAMESPACE)).output().await.unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        etcd
    }

    pub async fn restart(&mut self, syncer: Option<&Path>) {
        self.process = None;
        self.process = Some(launch(&self.host, syncer));
        within(180 * SECOND, "vcluster to return", async || self.site.virt.try_get("/readyz").await.ok())
            .await;
    }

    pub fn plugin_pid(&self) -> u32 {
        plugin_process(self.process.as_ref().unwrap().id()).unwrap()
    }

    pub fn command(&self, syncer: &Path, subcommand: &str) -> Command {
        let host = self.host.write_kubeconfig("syncer", NAMESPACE);
        super::daemon::command(syncer, subcommand, &self.host.file("virtual.kubeconfig"), &host)
    }

    /// Waits for vcluster to create the host pod, and then plays the scheduler and the kubelet.
    pub async fn run(&self, v: PodRef) -> Pair {
        let h = bind_host_pod(&self.site, &v, "n1").await;
        h.patch("kubelet", running("False")).await;
        Pair { v, h }
    }

    pub async fn pair(&self, name: &str) -> Pair {
        self.run(self.site.virtual_only(&virtual_pod(name)).await.0).await
    }
}

/// Waits for vcluster to create the host pod, and then plays the scheduler.
pub async fn bind_host_pod(site: &Site, v: &PodRef, node: &str) -> PodRef {
    let host = &site.host;
    let path = format!("{}/{}-x-{}-x-{VCLUSTER}", site.host_pods(), v.name, v.namespace);
    let h = PodRef::of(host, &within(600 * SECOND, &path, async || host.try_get(&path).await.ok()).await);
    let binding = json!({"metadata": {"name": h.name}, "target": {"name": node}});
    host.create(&format!("{path}/binding"), binding).await;
    h
}

fn launch(host: &Server, syncer: Option<&Path>) -> Process {
    let plugins = host.file("plugins");
    fs::remove_dir_all(&plugins).ok();
    if let Some(syncer) = syncer {
        // As the init container would, if the values have the plugin's lines.
        let fallback = fs::read_to_string(host.file("extra.json")).unwrap().contains("--fallback");
        let mut install = Command::new(syncer);
        install.args(["plugin", "install"]).arg(plugins.join("pod-status-syncer"));
        assert!(install.args(fallback.then_some("--fallback")).status().unwrap().success());
    }
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", LAUNCH]).current_dir(host.file(""));
    command
        .env("KUBECONFIG", host.file("vcluster.kubeconfig"))
        .env("PLUGIN_FOLDER", plugins)
        .env("TMPDIR", host.file(""));
    command.envs([("POD_NAME", "demo-0"), ("POD_IP", "127.0.0.1"), ("VCLUSTER_NAME", VCLUSTER)]);
    command.envs([("POD_NAMESPACE", NAMESPACE), ("NAMESPACE", NAMESPACE)]);
    Process::start(&mut command, &host.file("vcluster.log")).unwrap()
}

impl Drop for Vcluster {
    fn drop(&mut self) {
        if let Some(process) = self.process.as_ref().filter(|_| std::thread::panicking()) {
            eprintln!("--- vcluster's log ends with:\n{}", process.log_tail());
        }
    }
}
