//! A real vcluster: stock, with the plugin alone, and with the chart's daemons.

use std::{ops::Range, path::Path, process::Command, time::Duration};

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    BINARY, Flags,
    audit::{AUDITED, our_users},
    changes::{Bench, Direction},
    densities,
    figures::{Figure, Figures},
    fill::{floor_pairs, name},
    new_pods::{self, Started},
    support::{SECOND, daemon::Daemon, pods::Site, process::plugin_process, vcluster::Vcluster},
};

const NODES: usize = 10;
const NEW_PODS: usize = 200;
const PAIRS: usize = 1000;
/// Watches are renewed this often, so a rest is measured in whole numbers of these.
const WATCH: Duration = Duration::from_secs(20);
/// vcluster reads both halves of every pod this often, to clean its cache.
const VCLUSTERS_ROUND: Duration = Duration::from_secs(60);
/// A new standby reads the Lease a few times when its first 30 s are over.
const STANDBY_SETTLES: Duration = Duration::from_secs(35);

/// What is compared with stock, by name.
pub type Costs = Vec<(String, Duration)>;

pub async fn measure(flags: &Flags, figures: &Figures) {
    let is_brief = flags.brief;
    figures.begin("Stock vcluster");
    let vcluster = start_vcluster(None, json!({}), flags).await;
    let stock = costs(&vcluster, None, is_brief, figures).await;
    drop(vcluster);
    let compare = |ours: Costs| {
        for (name, ours) in ours {
            let (_, stock) = stock.iter().find(|(other, _)| *other == name).unwrap();
            figures.record(&format!("{name} ÷ stock"), Figure::Ratio(ours, *stock));
        }
    };

    if !is_brief {
        figures.begin("vcluster with the plugin alone");
        compare(vec![start_new_pods(&with_plugin(flags).await.site, figures).await]);
    }

    figures.begin("vcluster with the plugin and the chart's daemons");
    let vcluster = with_plugin(flags).await;
    crate::install(&vcluster.site.host).await;
    let start = async |mode| {
        let daemon = Daemon::spawn(&mut vcluster.command(Path::new(&*BINARY), "run"));
        daemon.in_mode(mode).await;
        daemon
    };
    let leader = start("writing").await;
    compare(costs(&vcluster, Some(&leader), is_brief, figures).await);
    if !is_brief {
        let _standby = start("standby").await;
        at_rest(&vcluster, figures).await;
    }
}

async fn start_vcluster(plugin: Option<&Path>, mut values: Value, flags: &Flags) -> Vcluster {
    values["sync"]["fromHost"]["nodes"]["enabled"] = flags.real_nodes.into();
    let vcluster = Vcluster::start_on(AUDITED, plugin, values).await;
    for number in 0..=densities::NODE_OF_HUGE_PODS {
        vcluster
            .site
            .host
            .create("/api/v1/nodes", json!({"metadata": {"name": format!("node-{number}")}}))
            .await;
    }
    // As CoreDNS is off, this is missing, and vcluster would list all Nodes for it every second.
    let coredns = json!({"metadata": {"name": "coredns"}});
    vcluster.site.virt.create("/api/v1/namespaces/kube-system/configmaps", coredns).await;
    vcluster
}

async fn with_plugin(flags: &Flags) -> Vcluster {
    let lines = Command::new(&*BINARY).args(["plugin", "values", "--image", "unused"]).output().unwrap();
    let values = serde_saphyr::from_slice(&lines.stdout).unwrap();
    start_vcluster(Some(Path::new(&*BINARY)), values, flags).await
}

pub async fn start(site: &Site, numbers: Range<usize>, node: fn(usize) -> usize) -> Started {
    new_pods::start(site, numbers.map(|n| (name(n), format!("node-{}", node(n)))).collect()).await
}

/// Each node has a pod already, so that no Node has to be made.
async fn start_new_pods(site: &Site, figures: &Figures) -> (String, Duration) {
    start(site, 0..NODES, |number| number).await;
    sleep(2 * SECOND).await;
    let new = start(site, NODES..NODES + NEW_PODS, |number| number % NODES).await;
    figures.record("200 new pods, writes of the kubelet that were lost", Figure::Number(new.lost.into()));
    ("200 new pods, created until Ready".to_owned(), new.took)
}

async fn at_rest(vcluster: &Vcluster, figures: &Figures) {
    let requests = || our_users(&vcluster.host);
    sleep(STANDBY_SETTLES).await;
    let before = requests().len();
    sleep(2 * WATCH).await;
    let users = requests().split_off(before);
    let rate = |count: usize| Figure::Number(count as f64 / (2 * WATCH).as_secs_f64());
    let daemons = users.iter().filter(|user| *user == "syncer").count();
    figures.record("host requests a second from two resting replicas", rate(daemons));
    figures.record("the same, with the fallback's", rate(users.len()));
}

async fn costs(vcluster: &Vcluster, daemon: Option<&Daemon>, is_brief: bool, figures: &Figures) -> Costs {
    let mut processes = vec![("vcluster", vcluster.process.as_ref().unwrap().id())];
    if let Some(daemon) = daemon {
        let plugin = vcluster.plugin_pid();
        // The fallback exits once it has handed the Lease over, and the plugin starts a cold one.
        sleep(3 * SECOND).await;
        let [spare, fallback] = ["spare", "fallback"].map(|child| plugin_process(plugin, child).unwrap());
        processes.extend([("the plugin", plugin), ("the spare", spare), ("the fallback", fallback)]);
        processes.push(("the daemon", daemon.process.id()));
    }
    let (site, mut costs) = (&vcluster.site, Costs::new());
    if !is_brief {
        costs.push(start_new_pods(site, figures).await);
    }
    let bench = Bench { site, pairs: &[], floor: &floor_pairs(site).await, processes, daemon, figures };
    let mut pairs = densities::measure(&bench, &mut costs).await;
    if is_brief {
        return costs;
    }

    pairs.extend(start(site, 2 * PAIRS + pairs.len()..3 * PAIRS, |_| densities::NODE).await.pairs);
    sleep(2 * SECOND).await;
    let bench = Bench { pairs: &pairs, ..bench.clone() };
    let resting = bench.cpu_during(sleep(VCLUSTERS_ROUND)).await;
    for ((name, _), cpu) in bench.processes.iter().zip(&resting.cpu) {
        figures.record(&format!("CPU of {name} a minute at rest, with 1,200 pods"), Figure::Time(*cpu));
    }
    costs.push(("all CPU a minute at rest, with 1,200 pods".to_owned(), resting.total()));
    for (direction, measured) in Direction::BOTH.into_iter().zip(bench.both_directions().await) {
        costs.push((format!("{direction}, median lag, with 1,000 pods on the node"), measured.lag));
        costs.push((
            format!("{direction}, all CPU a change in a burst from 32 writers"),
            measured.cpu_in_burst,
        ));
        sleep(10 * SECOND).await;
        let from_eight = bench.all_at_once(direction, 8).await;
        costs.push((format!("{direction}, all CPU a change in a burst from 8 writers"), from_eight));
    }
    bench.processes.iter().for_each(|(name, pid)| figures.peak_memory(name, *pid));
    costs
}
