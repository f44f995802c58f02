//! The plugin as a process, beside a scene's daemons.

use std::time::{Duration, Instant};

use base64::{Engine, prelude::BASE64_STANDARD};

use super::reconciler::Reconciler;
use crate::{
    scene::*,
    support::{
        lab::{kubeconfig, token},
        plugin::Plugin,
    },
};

/// What vcluster's own role has of all that the plugin needs.
pub const VCLUSTERS_RIGHTS: &[(&str, &str, &str)] =
    &[("", "pods", "get list watch patch"), ("", "pods/status", "patch")];
pub const PRINTED_RIGHTS: &[(&str, &str, &str)] =
    &[("coordination.k8s.io", "leases", "list watch create update")];

pub struct BesidePlugin {
    reconciler: Option<Reconciler>,
    pub plugin: Plugin,
    /// The plugin's own, to the virtual cluster and to the host.
    pub proxies: [Proxy; 2],
    pub scene: Scene,
}

impl std::ops::Deref for BesidePlugin {
    type Target = Scene;

    fn deref(&self) -> &Scene {
        &self.scene
    }
}

pub async fn grant_printed_rights(scene: &Scene, namespace: &str) {
    scene.host.grant("other", Some(namespace), &[VCLUSTERS_RIGHTS, PRINTED_RIGHTS].concat()).await;
}

pub async fn scene_for_plugin() -> Scene {
    let scene = Scene::new().await;
    grant_printed_rights(&scene, &scene.host_namespace).await;
    scene
}

/// Daemons and commands see on vcluster's pod that it has a fallback.
async fn show_fallback(scene: &Scene) {
    let mut pod = control_plane_pod("demo-0", "pod-status-syncer");
    pod["spec"]["initContainers"][0]["args"] =
        json!(["plugin", "install", "/plugins/pod-status-syncer", "--fallback"]);
    scene.host.try_delete(&format!("{}/demo-0", scene.host_pods()), 0).await.ok();
    scene.host_only(&pod).await.set("kubelet", "Ready", "True").await;
}

async fn launch(scene: &Scene, proxies: &[Proxy; 2], flag: &str, mut values: Value, config: &str) -> Plugin {
    let kubeconfigs = [(&proxies[0], "admin"), (&proxies[1], "other")]
        .map(|(proxy, user)| kubeconfig(proxied(&proxy.url), token(user), "").to_string());
    values["name"] = VCLUSTER.into();
    let init = json!({"currentNamespace": scene.host_namespace, "config": BASE64_STANDARD.encode(values.to_string())});
    if flag == "--fallback" {
        show_fallback(scene).await;
    }
    Plugin::launch(&under_test(), flag, Some(kubeconfigs), init, config).await
}

/// Returns how long a change took to go both ways.
pub async fn time_round_trip(pair: &Pair, status: &str, since: Instant) -> Duration {
    round_trip(pair, status).await;
    let took = since.elapsed();
    println!("{status}: {took:.1?}");
    took
}

impl BesidePlugin {
    pub async fn start(scene: Scene, config: &str) -> Self {
        Self::with(scene, "--fallback", json!({}), config).await.reconciling()
    }

    pub fn reconciling(mut self) -> Self {
        self.reconciler = Some(Reconciler::start(&self.plugin, &self.scene));
        self
    }

    /// `values` are vcluster's. No hook is called but by the test.
    pub async fn with(mut scene: Scene, flag: &str, mut values: Value, config: &str) -> Self {
        let proxies = [Proxy::start(&scene.lab().virt).await, Proxy::start(&scene.lab().host).await];
        values["plugins"]["pod-status-syncer"] = json!({});
        let plugin = launch(&scene, &proxies, flag, values, config).await;
        let bench = Self { reconciler: None, plugin, proxies, scene };
        bench.forward_probes();
        bench
    }

    /// A new pod of vcluster, with these values. They may lack the plugin, though the pod has it.
    pub async fn restart(&mut self, values: Value) {
        self.stop().await;
        let config = values["plugins"]["pod-status-syncer"]["config"].to_string();
        self.plugin = launch(&self.scene, &self.proxies, "--fallback", values, &config).await;
        self.reconciler = Some(Reconciler::start(&self.plugin, &self.scene));
        self.forward_probes();
        self.virt_proxy.cut();
    }

    /// A new pod of vcluster without the plugin.
    pub async fn restart_as_stock(&mut self) {
        self.stop().await;
        self.host.delete(&format!("{}/demo-0", self.host_pods())).await;
        self.host_only(&control_plane_pod("demo-0", "kubernetes")).await;
        self.virt_proxy.set_plugin(false);
        self.virt_proxy.heal();
        self.virt_proxy.cut();
    }

    async fn stop(&mut self) {
        if self.reconciler.take().is_some() {
            for pid in [self.plugin.child().await, self.plugin.pid()].into_iter().rev() {
                crate::support::process::signal(pid, Signal::KILL);
            }
        }
    }

    fn probe_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.plugin.port)
    }

    pub fn forward_probes(&self) {
        let url = self.probe_url();
        self.virt_proxy.inject(move |request| request.is_probe().then(|| Fault::Forward(url.clone())));
    }

    /// What anyone gets who can reach vcluster.
    pub async fn probe(&self, query: &str) -> Result<Value, u16> {
        let reply =
            Api::plain(&self.probe_url()).try_get(&format!("/pod-status-syncer/handover{query}")).await;
        reply.map_err(|(code, _)| code)
    }

    pub async fn holder(&self) -> String {
        let lease = self.host.try_get(&lease_path(self)).await;
        text(&lease.unwrap_or_default()["spec"]["holderIdentity"]).to_owned()
    }

    pub async fn leading_daemon(&self, flags: &[&str]) -> Daemon {
        let daemon = self.spawn(flags);
        daemon.in_mode("writing").await;
        daemon
    }

    /// Waits until the plugin has seen that a daemon leads, and so leaves it the next write.
    pub async fn until_daemon_writes(&self, pair: &Pair) {
        let requests = || self.proxies[1].seen(|request| request.verb != "watch").len();
        eventually("the plugin to stand back", async || {
            let before = requests();
            round_trip(pair, &format!("Value{}", fastrand::u32(..))).await;
            sleep(SECOND / 2).await;
            requests() == before
        })
        .await;
    }

    /// Who wrote pods, in order, with each run of writes given once.
    pub fn writers(&self) -> Vec<&'static str> {
        let [virt, host] = &self.proxies;
        let all = [
            ("fallback", virt),
            ("fallback", host),
            ("daemon", &self.virt_proxy),
            ("daemon", &self.host_proxy),
        ];
        let writes = all
            .map(|(who, proxy)| proxy.seen(Seen::is_pod_write).into_iter().map(move |seen| (seen.at, who)));
        let mut writes: Vec<_> = writes.into_iter().flatten().collect();
        writes.sort();
        let mut writers: Vec<_> = writes.into_iter().map(|(_, who)| who).collect();
        writers.dedup();
        writers
    }
}

pub fn leases(scene: &Scene) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", scene.host_namespace)
}

pub fn lease_path(scene: &Scene) -> String {
    format!("{}/pod-status-syncer-demo", leases(scene))
}

/// The commands go by the Lease, which a daemon updates a moment after it has begun to write.
pub async fn until_lease_shows_a_writer(scene: &Scene) {
    eventually("the Lease to show a writer", async || {
        let lease = scene.host.try_get(&lease_path(scene)).await.unwrap_or_default();
        let record = lease["metadata"]["annotations"]["pod-status-syncer.dev/record"].as_str();
        record.is_some_and(|record| record.contains(r#""writing":true"#))
    })
    .await;
}
