//! A vcluster in a pod, installed as its users install it, on the cluster that tests/stack/run.sh starts.

use std::{env, fs};

use crate::{
    scene::*,
    support::{
        lab::start_etcd,
        process::{Process, free_port, scratch},
        vcluster::{prepare, secret_in, setting},
    },
};

pub const NODE_IP: &str = "192.0.2.1";
/// What the node's DNS answers for `demo.team`.
const SERVICE_IP: &str = "203.0.113.2";
const CHART: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/charts/pod-status-syncer");

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Install {
    Stock,
    WithSyncer,
}

pub struct Stack {
    pub site: Site,
    directory: tempfile::TempDir,
    _etcd: Process,
}

impl std::ops::Deref for Stack {
    type Target = Site;

    fn deref(&self) -> &Site {
        &self.site
    }
}

pub async fn succeed(program: &str, args: &[&str]) -> String {
    let output = run(command(program, args)).await;
    assert_eq!(output.code, 0, "{program} {args:?}: {}", output.stderr);
    output.stdout
}

/// The lines for vcluster's values, cut from the notes as a user would.
fn printed_lines(notes: &str) -> String {
    let from_plugins = notes.lines().skip_while(|line| *line != "plugins:");
    from_plugins.take_while(|line| !line.is_empty()).map(|line| format!("{line}\n")).collect()
}

impl Stack {
    pub async fn install(install: Install) -> Self {
        let (pki, directory) = (setting("STACK_PKI"), scratch());
        let host = Api::from_yaml(&fs::read_to_string(env::var("KUBECONFIG").unwrap()).unwrap());
        let namespace = if install == Install::Stock { "stock" } else { "team" };
        let file = |name: &str| directory.path().join(name).display().to_string();

        let endpoint = format!("{NODE_IP}:{}", free_port());
        let [certificate, key] = ["tls.crt", "tls.key"].map(|name| pki.join(name).display().to_string());
        let (url, peer) = (format!("https://{endpoint}"), format!("http://127.0.0.1:{}", free_port()));
        let flags = ["--cert-file", &certificate, "--key-file", &key];
        let etcd = start_etcd(file("etcd").as_ref(), &url, &peer, &flags).unwrap();

        let image = |repository, tag| json!({"registry": "localhost", "repository": repository, "tag": tag});
        let tls = json!({"caFile": "/etcd/ca.crt", "certFile": "/etcd/tls.crt", "keyFile": "/etcd/tls.key"});
        let mut values = json!({
            "telemetry": {"enabled": false},
            "sync": {"fromHost": {"nodes": {"enabled": true}},
                     "toHost": {"pods": {"rewriteHosts": {"initContainer": {"image": image("sleep", "1")}}}}},
            "controlPlane": {
                "service": {"spec": {"type": "NodePort"}},
                "coredns": {"enabled": false},
                "distro": {"k8s": {"image": image("kubernetes", "v1.34.0")}},
                "backingStore": {"etcd": {"external": {"enabled": true, "endpoint": endpoint, "tls": tls}}},
                "statefulSet": {
                    "image": image("vcluster", "test"),
                    "resources": {"requests": {"cpu": "1m", "ephemeral-storage": "0"}},
                    "persistence": {"addVolumes": [{"name": "pki", "hostPath": {"path": pki}}],
                                    "addVolumeMounts": [{"name": "pki", "mountPath": "/etcd"}]}}}});
        let mut plugin = String::new();
        if install == Install::WithSyncer {
            values["controlPlane"]["service"]["spec"]["clusterIP"] = SERVICE_IP.into();
            let flags = ["install", "s", CHART, "-n", namespace, "--set", "vcluster.name=demo"];
            plugin = printed_lines(&succeed("helm", &flags).await);
        }
        fs::write(file("values.json"), values.to_string()).unwrap();
        fs::write(file("plugin.yaml"), plugin).unwrap();
        let chart = setting("VCLUSTER_CHART").display().to_string();
        let flags =
            ["-n", namespace, "--create-namespace", "-f", &file("values.json"), "-f", &file("plugin.yaml")];
        succeed("helm", &[&["install", VCLUSTER, &chart][..], &flags].concat()).await;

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
        let stack = Self { site, directory, _etcd: etcd };
        if install == Install::WithSyncer {
            stack.scale_daemon(2).await;
        }
        stack
    }

    pub async fn scale_daemon(&self, replicas: usize) {
        let deployment = "/apis/apps/v1/namespaces/team/deployments/s-pod-status-syncer";
        self.host.merge(deployment, json!({"spec": {"replicas": replicas}})).await;
        let pods = format!("{}?labelSelector=release=demo-syncer", self.host_pods());
        within(180 * SECOND, "the daemon's pods", async || {
            let pods = self.host.items(&pods).await;
            (pods.len() == replicas && pods.iter().all(|pod| status_of(pod, "Ready") == Some("True")))
                .then_some(())
        })
        .await;
    }

    /// In the virtual cluster.
    pub async fn kubectl(&self, args: &[&str]) -> String {
        let kubeconfig = self.directory.path().join("kubeconfig").display().to_string();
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
        succeed("helm", &["uninstall", VCLUSTER, "-n", &self.host_namespace]).await;
        self.host.delete(&self.host_pods()).await;
    }
}
