//! A real vcluster: stock, with the plugin alone, and with the chart's daemons.

use std::{ops::Range, path::Path, process::Command, time::Duration};

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    BINARY,
    changes::{Bench, Direction, Measured},
    figures::{Figure, Figures},
    fill::{floor_pairs, name},
    new_pods::{self, Started},
    support::{
        SECOND,
        daemon::Daemon,
        lab::Flavor,
        pods::{Pair, text},
        process::plugin_process,
        vcluster::Vcluster,
    },
};

const NODES: usize = 10;
const NEW_PODS: usize = 200;
/// Kubernetes' limit.
const FULL_NODE: usize = 110;
const PAIRS: usize = 1000;
/// A whole number of watches, and one refresh.
const REST: Duration = Duration::from_secs(60);
const AUDITED: Flavor = Flavor {
    minor: None,
    flags: &[
        concat!("--audit-policy-file=", env!("CARGO_MANIFEST_DIR"), "/benches/sync/audit.yaml"),
        "--audit-log-path=audit.log",
    ],
};

/// What is compared with stock.
struct Costs {
    /// With the number of pods on the node.
    lone_changes: [(usize, Duration); 2],
    directions: [Measured; 2],
}

pub async fn measure(figures: &Figures) {
    figures.begin("Stock vcluster");
    let vcluster = Vcluster::start_on(AUDITED, None, json!({})).await;
    let (on_one_node, stock_new_pods) = start_new_pods(&vcluster, figures).await;
    let stock = changes(&vcluster, &on_one_node, None, figures).await;
    drop(vcluster);
    let record_new_pods = |took| {
        figures.record("200 new pods, created until Ready ÷ stock", Figure::Ratio(took, stock_new_pods));
    };

    figures.begin("vcluster with the plugin alone");
    record_new_pods(start_new_pods(&with_plugin().await, figures).await.1);

    figures.begin("vcluster with the plugin and the chart's daemons");
    let vcluster = with_plugin().await;
    crate::install(&vcluster.site.host).await;
    let start = async |mode| {
        let mut command = vcluster.command(Path::new(&*BINARY), "run");
        let daemon = Daemon::spawn(command.arg("--leader-elect"));
        daemon.in_mode(mode).await;
        daemon
    };
    let (leader, standby) = (start("writing").await, start("standby").await);
    let (on_one_node, took) = start_new_pods(&vcluster, figures).await;
    record_new_pods(took);
    at_rest(&vcluster, figures).await;
    drop(standby);
    let ours = changes(&vcluster, &on_one_node, Some(&leader), figures).await;
    for ((pods, ours), (_, stock)) in ours.lone_changes.into_iter().zip(stock.lone_changes) {
        let name = format!("all CPU for a lone change, on a node with {pods} pods ÷ stock");
        figures.record(&name, Figure::Ratio(ours, stock));
    }
    for (direction, (ours, stock)) in Direction::BOTH.iter().zip(ours.directions.iter().zip(stock.directions))
    {
        figures.record(&format!("{direction}, median lag ÷ stock"), Figure::Ratio(ours.lag, stock.lag));
        let name = format!("{direction}, all CPU a change in a burst ÷ stock");
        figures.record(&name, Figure::Ratio(ours.cpu_in_burst, stock.cpu_in_burst));
    }
}

async fn with_plugin() -> Vcluster {
    let lines = Command::new(&*BINARY).args(["plugin", "values", "--image", "unused"]).output().unwrap();
    let values = serde_saphyr::from_slice(&lines.stdout).unwrap();
    Vcluster::start_on(AUDITED, Some(Path::new(&*BINARY)), values).await
}

async fn start(vcluster: &Vcluster, numbers: Range<usize>, node: fn(usize) -> usize) -> Started {
    new_pods::start(&vcluster.site, numbers.map(|n| (name(n), format!("node-{}", node(n)))).collect()).await
}

/// Returns the pods of one node, and the time. Each node has a pod already, so that none has to be made.
async fn start_new_pods(vcluster: &Vcluster, figures: &Figures) -> (Vec<Pair>, Duration) {
    let first = start(vcluster, 0..NODES, |number| number).await.pairs;
    sleep(2 * SECOND).await;
    let new = start(vcluster, NODES..NODES + NEW_PODS, |number| number % NODES).await;
    figures.record("200 new pods, writes of the kubelet that were lost", Figure::Number(new.lost.into()));
    (first.into_iter().chain(new.pairs).filter(|pair| pair.v.name.ends_with('0')).collect(), new.took)
}

async fn at_rest(vcluster: &Vcluster, figures: &Figures) {
    let requests = || {
        let log = std::fs::read_to_string(vcluster.host.file("audit.log")).unwrap();
        let entries = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let ours = entries.filter(|entry| text(&entry["userAgent"]).starts_with("pod-status-syncer/"));
        ours.map(|entry| entry["user"]["username"] == "syncer").collect::<Vec<_>>()
    };
    sleep(2 * SECOND).await;
    let before = requests().len();
    sleep(REST).await;
    let by_daemons = requests().split_off(before);
    let rate = |count: usize| Figure::Number(count as f64 / REST.as_secs_f64());
    let daemons = by_daemons.iter().filter(|is_daemon| **is_daemon).count();
    figures.record("host requests a second from two resting replicas", rate(daemons));
    figures.record("the same, with the fallback's", rate(by_daemons.len()));
}

async fn changes(vcluster: &Vcluster, few: &[Pair], daemon: Option<&Daemon>, figures: &Figures) -> Costs {
    let mut processes = vec![("vcluster", vcluster.process.as_ref().unwrap().id())];
    if let Some(daemon) = daemon {
        let plugin = vcluster.plugin_pid();
        let [spare, fallback] = ["spare", "fallback"].map(|child| plugin_process(plugin, child).unwrap());
        processes.extend([("the plugin", plugin), ("the spare", spare), ("the fallback", fallback)]);
        processes.push(("the daemon", daemon.process.id()));
    }
    let (site, floor) = (&vcluster.site, &floor_pairs(&vcluster.site).await);
    let bench = Bench { site, pairs: few, floor, processes, daemon, figures };
    let on_few = bench.until_quiet().await;

    let mut pairs = start(vcluster, PAIRS..PAIRS + FULL_NODE, |_| NODES).await.pairs;
    let on_full = Bench { pairs: &pairs, ..bench.clone() }.until_quiet().await;
    pairs.extend(start(vcluster, PAIRS + FULL_NODE..2 * PAIRS, |_| NODES).await.pairs);
    sleep(2 * SECOND).await;
    let directions = Bench { pairs: &pairs, ..bench.clone() }.both_directions().await;
    bench.processes.iter().for_each(|(name, pid)| figures.peak_memory(name, *pid));
    Costs { lone_changes: [(few.len(), on_few), (FULL_NODE, on_full)], directions }
}
