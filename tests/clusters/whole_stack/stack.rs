//! A vcluster in a pod, installed as its users install it, on the cluster that tests/stack/run.sh starts.

use std::{
    env, fs,
    sync::atomic::{AtomicU8, Ordering},
};

use crate::{
    scene::*,
    support::{
        lab::start_etcd,
        process::{Process, free_port, scratch},
        vcluster::{prepare, secret_in, setting},
    },
};

pub const NODE_IP: &str = "192.0.2.1";
pub const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/pod-status-syncer");
pub const DAEMON: &str = "s-pod-status-syncer";
/// Lines for vcluster's values. With neither, it syncs the host's Node while it has pods there.
pub const FAKE_NODES: &str = "sync: {fromHost: {nodes: {enabled: false}}}\n";
pub const VIRTUAL_SCHEDULER: &str = "controlPlane: {distro: {k8s: {scheduler: {enabled: true}}}}
sync: {fromHost: {nodes: {selector: {all: true}}}}
";

/// The node's DNS gives the first for `demo.team`.
static NEXT_SERVICE_IP: AtomicU8 = AtomicU8::new(3);

pub struct Stack {
    pub site: Site,
    service_ip: String,
    directory: tempfile::TempDir,
    _etcd: Process,
}

impl std::ops::Deref for Stack {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

/// Elsewhere, `KUBECONFIG` would name the cluster of whoever runs the test.
fn assert_in_the_lab() {
    assert!(env::var_os("STACK_PKI").is_some(), "run this through tests/stack/run.sh");
}

pub fn host() -> Api {
    assert_in_the_lab();
    Api::from_yaml(&fs::read_to_string(env::var("KUBECONFIG").unwrap()).unwrap())
}

pub async fn succeed(program: &str, args: &[&str]) -> String {
    let output = run_within(300 * SECOND, command(program, args)).await;
    assert_eq!(output.code, 0, "{program} {args:?}: {}", output.stderr);
    output.stdout
}

/// The plugin's values for any vcluster, with the lab's image.
pub async fn plugin_values(flags: &[&str]) -> String {
    let image = concat!("--image=pod-status-syncer:", env!("CARGO_PKG_VERSION"));
    succeed(BINARY, &[&["plugin", "values", image], flags].concat()).await
}

async fn upgrade_vcluster(directory: &std::path::Path, namespace: &str, lines: &str) {
    let [chart, values, more] =
        [setting("VCLUSTER_CHART"), directory.join("values.json"), directory.join("more.yaml")]
            .map(|path| path.display().to_string());
    fs::write(&more, lines).unwrap();
    let flags = ["--install", "--create-namespace", "--wait", "--timeout=4m", "-f", &values, "-f", &more];
    succeed("helm", &[&["upgrade", VCLUSTER, &chart, "-n", namespace][..], &flags].concat()).await;
}

impl Stack {
    /// vcluster alone, with these lines in its values besides the lab's.
    pub async fn install(namespace: &str, lines: &str) -> Self {
        Self::install_by(namespace, async |directory| upgrade_vcluster(directory, namespace, lines).await)
            .await
    }

    /// `helm` gets a directory with the lab's values for vcluster in values.json.
    pub async fn install_by(namespace: &str, helm: impl AsyncFnOnce(&std::path::Path)) -> Self {
        let (pki, directory) = (setting("STACK_PKI"), scratch());
        let host = host();
        let last_byte = if namespace == "team" { 2 } else { NEXT_SERVICE_IP.fetch_add(1, Ordering::Relaxed) };
        let service_ip = format!("203.0.113.{last_byte}");
        let file = |name: &str| directory.path().join(name).display().to_string();

        let endpoint = format!("{NODE_IP}:{}", free_port());
        let [certificate, key] = ["tls.crt", "tls.key"].map(|name| pki.join(name).display().to_string());
        let (url, peer) = (format!("https://{endpoint}"), format!("http://127.0.0.1:{}", free_port()));
        let flags = ["--cert-file", &certificate, "--key-file", &key];
        let etcd = start_etcd(file("etcd").as_ref(), &url, &peer, &flags).unwrap();

        let image = |repository, tag| json!({"registry": "localhost", "repository": repository, "tag": tag});
        let tls = json!({"caFile": "/etcd/ca.crt", "certFile": "/etcd/tls.crt", "keyFile": "/etcd/tls.key"});
        let values = json!({
            "telemetry": {"enabled": false},
            "sync": {"fromHost": {"nodes": {"enabled": true}},
                     "toHost": {"pods": {"rewriteHosts": {"initContainer": {"image": image("sleep", "1")}}}}},
            "controlPlane": {
                "service": {"spec": {"type": "NodePort", "clusterIP": service_ip}},
                "coredns": {"enabled": false},
                "distro": {"k8s": {"image": image("kubernetes", "v1.34.0")}},
                "backingStore": {"etcd": {"external": {"enabled": true, "endpoint": endpoint, "tls": tls}}},
                "statefulSet": {
                    "image": image("vcluster", "test"),
                    "resources": {"requests": {"cpu": "1m", "ephemeral-storage": "0"}},
                    "persistence": {"addVolumes": [{"name": "pki", "hostPath": {"path": pki}}],
                                    "addVolumeMounts": [{"name": "pki", "mountPath": "/etcd"}]}}}});
        fs::write(file("values.json"), values.to_string()).unwrap();
        helm(directory.path()).await;

        // Through the node port and with the certificate verified, which needs the node's address in it.
        let service = host.get(&format!("/api/v1/namespaces/{namespace}/services/{VCLUSTER}")).await;
        let port =
            service["spec"]["ports"].as_array().unwrap().iter().find(|port| port["port"] == 443).unwrap();
        let kubeconfig = secret_in(&host, namespace, "vc-demo", "config").await;
        let kubeconfig = kubeconfig.replace("localhost:8443", &format!("{NODE_IP}:{}", port["nodePort"]));
        assert!(kubeconfig.contains(NODE_IP) && !kubeconfig.contains("insecure-skip"));
        fs::write(file("kubeconfig"), &kubeconfig).unwrap();
        let virt = Api::from_yaml(&kubeconfig);
        prepare(&virt).await;

        let site = Site { virt, host, namespace: "default".into(), host_namespace: namespace.into() };
        Self { site, service_ip, directory, _etcd: etcd }
    }

    /// vcluster with the plugin and these further lines, and our chart, once a daemon leads.
    pub async fn with_syncer(namespace: &str, lines: &str) -> Self {
        let stack = Self::install(namespace, &(plugin_values(&[]).await + lines)).await;
        stack.release(CHART, namespace, "replicaCount=1").await;
        stack.led_by(DAEMON).await;
        stack
    }

    pub async fn upgrade_vcluster(&self, lines: &str) {
        upgrade_vcluster(self.directory.path(), &self.host_namespace, lines).await;
    }

    /// With the values that are fitted to this vcluster and to the release beside it.
    pub async fn hand_over(&self, flags: &[&str]) {
        let args = [&["plugin", "values", "-n", &self.host_namespace], flags].concat();
        self.upgrade_vcluster(&succeed(&under_test(), &args).await).await;
    }

    /// Until vcluster's one pod is of its latest template, and Ready.
    pub async fn wait_for_rollout(&self) {
        succeed(
            "kubectl",
            &["rollout", "status", "-n", &self.host_namespace, "deployment/demo", "--timeout=3m"],
        )
        .await;
        eventually("the old pod to go", async || self.control_plane_pods().await.len() == 1).await;
    }

    /// Installs or upgrades a release with `--wait`.
    pub async fn release(&self, chart: &str, namespace: &str, values: &str) {
        let Self { site: Site { host_namespace, .. }, service_ip, .. } = self;
        let mut values = format!("vcluster.name=demo,{values}");
        if host_namespace != "team" {
            values += &format!(
                ",vcluster.server=https://{service_ip},vcluster.tlsServerName=demo.{host_namespace}"
            );
        }
        let flags =
            ["--install", "--create-namespace", "--wait", "--timeout=3m", "--reuse-values", "--set", &values];
        succeed("helm", &[&["upgrade", "s", chart, "-n", namespace][..], &flags].concat()).await;
    }

    pub async fn helm_test_passes(&self, namespace: &str) -> bool {
        run(command("helm", &["test", "s", "-n", namespace])).await.code == 0
    }

    pub async fn daemon_pods(&self) -> Vec<Value> {
        let selector = "release=demo-syncer,app.kubernetes.io/component=daemon";
        self.host.items(&format!("{}?labelSelector={selector}", self.host_pods())).await
    }

    pub async fn control_plane_pods(&self) -> Vec<Value> {
        self.host.items(&format!("{}?labelSelector=app=vcluster", self.host_pods())).await
    }

    /// The path of the host pods that vcluster made.
    pub fn tenants_host_pods(&self) -> String {
        format!("{}?labelSelector=vcluster.loft.sh/managed-by={VCLUSTER}", self.host_pods())
    }

    pub async fn set_replicas(&self, deployment: &str, replicas: usize) {
        let path = format!("/apis/apps/v1/namespaces/{}/deployments/{deployment}", self.host_namespace);
        // Under Helm's name, or its next upgrade would conflict.
        let object = json!({"spec": {"replicas": replicas}});
        self.host.merge(&format!("{path}/scale?fieldManager=helm"), object).await;
    }

    pub async fn scale_daemon(&self, replicas: usize) {
        self.set_replicas(DAEMON, replicas).await;
        within(180 * SECOND, "the daemon's pods", async || {
            let pods = self.daemon_pods().await;
            (pods.len() == replicas && pods.iter().all(|pod| status_of(pod, "Ready") == Some("True")))
                .then_some(())
        })
        .await;
    }

    /// The Lease's `spec`, or null.
    pub async fn lease(&self) -> Value {
        let path = format!(
            "/apis/coordination.k8s.io/v1/namespaces/{}/leases/pod-status-syncer-demo",
            self.host_namespace
        );
        self.host.try_get(&path).await.unwrap_or_default()["spec"].take()
    }

    pub async fn holder(&self) -> String {
        text(&self.lease().await["holderIdentity"]).to_owned()
    }

    pub async fn led_by(&self, holder: &str) {
        within(120 * SECOND, holder, async || self.holder().await.contains(holder).then_some(())).await;
    }

    /// A path that goes with this stack.
    pub fn file(&self, name: &str) -> String {
        self.directory.path().join(name).display().to_string()
    }

    /// In the virtual cluster.
    pub async fn kubectl(&self, args: &[&str]) -> String {
        let kubeconfig = self.file("kubeconfig");
        succeed("kubectl", &[&["--kubeconfig", &kubeconfig], args].concat()).await
    }

    pub async fn pods_of(&self, app: &str) -> Vec<Value> {
        self.virt.items(&format!("{}?labelSelector=app={app}", self.virtual_pods())).await
    }

    pub async fn pair_of(&self, v: &Value) -> Pair {
        let path = format!("{}/{}-x-default-x-{VCLUSTER}", self.host_pods(), text(&v["metadata"]["name"]));
        let h = within(60 * SECOND, &path, async || self.host.try_get(&path).await.ok()).await;
        Pair { v: PodRef::of(&self.virt, v), h: PodRef::of(&self.host, &h) }
    }

    /// The workload's pods that run and are not being deleted, once there are `count`.
    pub async fn running(&self, app: &str, count: usize) -> Vec<Pair> {
        let pods = within(90 * SECOND, &format!("{count} running pods of {app}"), async || {
            let mut pods = self.pods_of(app).await;
            pods.retain(|pod| status_of(pod, "ContainersReady") == Some("True"));
            pods.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
            (pods.len() == count).then_some(pods)
        })
        .await;
        futures::future::join_all(pods.iter().map(|pod| self.pair_of(pod))).await
    }

    /// Makes room on the node for the next stack.
    pub async fn uninstall(self) {
        succeed("helm", &["uninstall", VCLUSTER, "s", "--ignore-not-found", "-n", &self.host_namespace])
            .await;
        self.host.delete(&self.host_pods()).await;
        self.host
            .delete(&format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.host_namespace))
            .await;
    }
}
