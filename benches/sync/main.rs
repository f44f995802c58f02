//! `cargo bench`: the release binary between real API servers. docs/performance.md has the method.

mod changes;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::{
    path::Path,
    sync::LazyLock,
    time::{Duration, Instant},
};

use changes::{Bench, median};
use clap::Parser;
use futures::{StreamExt, stream};
use serde_json::{Value, json};
use support::{
    SECOND,
    api::Api,
    daemon::{self, Daemon},
    lab::{Flavor, Lab},
    plugin::Plugin,
    pods::{POD_RIGHTS, Pair, Site, running, text, virtual_pod},
    process::{cpu_time, memory_kib},
    vcluster::Vcluster,
    within,
};

/// `SYNCER_UNDER_TEST` names another build, such as the image's.
static BINARY: LazyLock<String> = LazyLock::new(|| {
    std::env::var("SYNCER_UNDER_TEST").unwrap_or_else(|_| env!("CARGO_BIN_EXE_pod-status-syncer").to_owned())
});
const PATIENCE: Duration = Duration::from_secs(3600);
const FLOOR_PAIRS: usize = 20;

#[derive(Parser)]
struct Flags {
    /// The numbers of pairs to measure at, rising
    #[arg(long, value_delimiter = ',', default_value = "1000,10000")]
    pairs: Vec<usize>,
    /// Only the runs against the vcluster in VCLUSTER_BIN
    #[arg(long)]
    only_vcluster: bool,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let flags = Flags::parse();
    if !flags.bench {
        return println!("The benchmark measures a release build: run `cargo bench`.");
    }
    if !flags.only_vcluster {
        daemon_alone(&flags.pairs).await;
    }
    if std::env::var_os("VCLUSTER_BIN").is_some() {
        beside_vcluster(None).await;
        beside_vcluster(Some(Path::new(&*BINARY))).await;
    } else {
        println!("\nVCLUSTER_BIN is not set, so vcluster is not measured.");
    }
}

/// Pods like all others, which no syncer acts on.
async fn floor_pairs(site: &Site) -> Vec<Pair> {
    let mut pairs = Vec::new();
    for number in 0..FLOOR_PAIRS {
        let mut pod = virtual_pod(&format!("floor-{number}"));
        pod["metadata"]["labels"]["vcluster.loft.sh/controlled-by"] = "nobody".into();
        let disown = |h: &mut Value| h["metadata"]["labels"]["vcluster.loft.sh/managed-by"] = "nobody".into();
        let pair = site.custom_pair(&pod, disown).await;
        tokio::join!(pair.v.patch("kubelet", running("False")), pair.h.patch("kubelet", running("False")));
        pairs.push(pair);
    }
    pairs
}

async fn idle(daemon: &Daemon) {
    daemon.in_mode("writing").await;
    let depth = async |direction| daemon.metric(&format!("queue_depth{{direction=\"{direction}\"}}")).await;
    within(PATIENCE, "empty queues", async || (depth("up").await + depth("down").await == 0.0).then_some(()))
        .await;
}

/// Reads every page of a list and decodes nothing.
async fn read_all(api: &Api, path: &str) {
    let mut token = String::new();
    loop {
        let request =
            http::Request::get(format!("{path}?limit=500&continue={token}")).body(Vec::new()).unwrap();
        let page = api.0.request_text(request).await.unwrap();
        let Some((_, rest)) = page.split_once(r#""continue":""#) else { return };
        token = rest.split('"').next().unwrap().to_owned();
    }
}

async fn daemon_alone(sizes: &[usize]) {
    let lab = Lab::start(Flavor::default(), Flavor::default()).await.unwrap();
    let site = Site::prepare(lab.virt.admin(), lab.host.admin(), "shop", "team").await;
    let status = status_resource(&site).await;
    let (virt, host) =
        (lab.virt.write_kubeconfig("syncer", "shop"), lab.host.write_kubeconfig("syncer", "team"));
    let start = || {
        Daemon::spawn(
            daemon::command(&*BINARY, "run", &virt, &host).args(["--sole-writer", "--status-resource=bench"]),
        )
    };
    println!(
        "Flags: --sole-writer, JSON logs, and --status-resource to time refreshes and relists apart. All others are defaults."
    );
    let (floor, mut pairs) = (floor_pairs(&site).await, Vec::new());
    plugin_calls(&floor[0].h.get().await).await;

    for &size in sizes {
        let first = start();
        let more = stream::iter(pairs.len()..size).map(async |number| {
            let pair = site.custom_pair(&virtual_pod(&format!("pod-{number:05}")), |_| {}).await;
            pair.h.patch("kubelet", running("True")).await;
            pair
        });
        pairs.extend(more.buffered(16).collect::<Vec<_>>().await);
        idle(&first).await;
        drop(first);
        println!("\n{size} pairs; a host pod is {} bytes of JSON", pairs[0].h.get().await.to_string().len());

        let began = Instant::now();
        let (virtual_pods, host_pods) = (site.virtual_pods(), site.host_pods());
        tokio::join!(read_all(&site.virt, &virtual_pods), read_all(&site.host, &host_pods));
        let (listing, began, daemon) = (began.elapsed(), Instant::now(), start());
        let admin = daemon.admin().await;
        within(PATIENCE, "/readyz", async || admin.try_get("/readyz").await.ok()).await;
        println!("  start-up: {:.2?} to /readyz; floor {listing:.2?} to read both lists", began.elapsed());
        let refreshed = async || daemon.logged("summary").pop().filter(|summary| summary["pairs"] == size);
        within(PATIENCE, "the first whole refresh", refreshed).await;

        let bench = Bench {
            site: &site,
            pairs: &pairs,
            floor: &floor,
            processes: vec![("daemon", daemon.process.id())],
            daemon: Some(&daemon),
        };
        bench.both_directions().await;
        bench.under_flood(text(&daemon.logs_once("starting").await["admin_address"])).await;

        let (writes, request) = (bench.writes().await, size.to_string());
        for (hours, when) in [(1, "after those changes"), (2, "with nothing changed")] {
            let (spec, cpu) =
                (json!({"interval": format!("{hours}h{size}ms")}), cpu_time(daemon.process.id()));
            let changed = site.host.merge(&status, json!({"spec": spec})).await;
            let refreshed = async || {
                (site.host.get(&status).await["status"]["observedGeneration"]
                    == changed["metadata"]["generation"])
                    .then_some(())
            };
            within(PATIENCE, "a refresh", refreshed).await;
            println!("  a refresh {when}: {:.2?} of CPU", cpu_time(daemon.process.id()).saturating_sub(cpu));
        }
        site.host
            .merge(
                &status,
                json!({"metadata": {"annotations": {"pod-status-syncer.dev/requestedAt": request}}}),
            )
            .await;
        let handled = async || {
            (site.host.get(&status).await["status"]["lastHandledReconcileAt"] == request).then_some(())
        };
        within(PATIENCE, "the relist", handled).await;
        tokio::time::sleep(5 * SECOND).await;
        println!("  at rest, through a relist and a refresh: {} writes", bench.writes().await - writes);
        let (peak, allowed) =
            (memory_kib(daemon.process.id(), "VmHWM") as f64 / 1024.0, 20.0 + size as f64 * 4.0 / 1024.0);
        println!("  peak memory: {peak:.1} MiB; target {allowed:.1} MiB");
    }
}

async fn status_resource(site: &Site) -> String {
    let crd = serde_saphyr::from_str(include_str!("../../charts/podstatussyncs.crd.yaml")).unwrap();
    site.host.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd).await;
    let rights = [POD_RIGHTS, &[("pod-status-syncer.dev", "*", "list watch patch")]].concat();
    site.host.grant("syncer", Some("team"), &rights).await;
    let collection = "/apis/pod-status-syncer.dev/v1alpha1/namespaces/team/podstatussyncs";
    let object = json!({"apiVersion": "pod-status-syncer.dev/v1alpha1", "kind": "PodStatusSync", "metadata": {"name": "bench"}, "spec": {"interval": "1h"}});
    within(PATIENCE, "the CRD", async || site.host.try_create(collection, &object).await.ok()).await;
    format!("{collection}/bench")
}

async fn plugin_calls(pod: &Value) {
    let (plugin, mut pod) = (Plugin::start(&BINARY).await, pod.clone());
    let mut times = [Vec::new(), Vec::new()];
    for version in 0..2000 {
        pod["metadata"]["resourceVersion"] = version.to_string().into();
        for (hook, times) in ["GetPhysical", "UpdatePhysical"].into_iter().zip(&mut times) {
            let (object, began) = (pod.to_string(), Instant::now());
            plugin.mutate(hook, object).await.unwrap();
            times.push(began.elapsed());
        }
    }
    let [get, update] = times.map(median);
    println!("Plugin, median gRPC call: get {get:.2?}, update {update:.2?}; target 1ms");
}

async fn beside_vcluster(plugin: Option<&Path>) {
    let vcluster = Vcluster::start(plugin, json!({})).await;
    let pid = vcluster.process.as_ref().unwrap().id();
    let daemon = plugin.map(|binary| Daemon::spawn(&mut vcluster.command(binary, "run")));
    let floor = floor_pairs(&vcluster.site).await;
    let before = memory_kib(pid, "VmRSS");
    let pairs = stream::iter(0..1000).map(async |number| {
        let pair = vcluster.pair(&format!("pod-{number:05}")).await;
        pair.h.set("kubelet", "Ready", "True").await;
        let settled =
            |pod: &Value| pod["spec"]["nodeName"] == "n1" && text(&pod["status"]["phase"]) == "Running";
        pair.v.until("a node and a status", settled).await;
        pair
    });
    let pairs: Vec<_> = pairs.buffered(8).collect().await;

    println!(
        "\n{}, 1000 pairs",
        if plugin.is_some() { "vcluster with the plugin and the daemon" } else { "Stock vcluster" }
    );
    let mut processes = vec![("vcluster", pid)];
    if let Some(daemon) = &daemon {
        processes.extend([("plugin", vcluster.plugin_pid()), ("daemon", daemon.process.id())]);
    }
    let bench =
        Bench { site: &vcluster.site, pairs: &pairs, floor: &floor, processes, daemon: daemon.as_ref() };
    bench.both_directions().await;
    println!("  vcluster's memory before the pods: {} MiB", before / 1024);
    for (name, pid) in &bench.processes {
        println!("  peak memory of {name}: {:.1} MiB", memory_kib(*pid, "VmHWM") as f64 / 1024.0);
    }
}
