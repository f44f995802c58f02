//! A real vcluster: stock, with the plugin alone, and with the chart's daemon.

use std::{ops::Range, path::Path, process::Command, time::Duration};

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    BINARY, Flags,
    audit::{AUDITED, our_users},
    changes::{Bench, Direction},
    densities,
    figures::{Figure, Figures},
    fill::name,
    new_pods::{self, Started},
    support::{
        SECOND,
        daemon::Daemon,
        pods::{Site, virtual_pod},
        process::{children, cpu_time, plugin_process},
        vcluster::Vcluster,
    },
};

const NODES: usize = 10;
const NEW_PODS: usize = 200;
const PAIRS: usize = 1000;
/// Watches are renewed this often, so a rest is measured in whole numbers of these.
const WATCH: Duration = Duration::from_secs(20);
/// vcluster reads both halves of every pod this often, to clean its cache.
const VCLUSTERS_ROUND: Duration = Duration::from_secs(60);
const PODS_AT_RESTART: usize = 2000;

/// What is compared with stock, by name.
pub type Costs = Vec<(String, Duration)>;

pub async fn measure(flags: &Flags, figures: &Figures) {
    let is_brief = flags.brief;
    figures.begin("Stock vcluster");
    let mut vcluster = start_vcluster(None, json!({}), flags).await;
    let mut stock = costs(&vcluster, None, is_brief, figures).await;
    if !is_brief {
        stock.push(first_pod_after_restart(&mut vcluster, None).await);
    }
    drop(vcluster);
    let compare = |ours: Costs| {
        for (name, ours) in ours {
            let (_, stock) = stock.iter().find(|(other, _)| *other == name).unwrap();
            figures.record(&format!("{name} ÷ stock"), Figure::Ratio(ours, *stock));
        }
    };

    figures.begin("vcluster with the plugin alone");
    let vcluster = with_plugin(flags).await;
    if !is_brief {
        compare(vec![start_new_pods(&vcluster.site, figures).await]);
    }
    let bench = Bench {
        site: &vcluster.site,
        pairs: &[],
        floor: &[],
        processes: processes(&vcluster, true, None),
        daemon: None,
        figures,
    };
    compare(vec![densities::life_alone(&bench).await]);
    drop(vcluster);

    figures.begin("vcluster with the plugin and the chart's daemon");
    let mut vcluster = with_plugin(flags).await;
    crate::install(&vcluster.site.host).await;
    let daemon = Daemon::spawn(&mut vcluster.command(Path::new(&*BINARY), "run"));
    daemon.in_mode("writing").await;
    compare(costs(&vcluster, Some(&daemon), is_brief, figures).await);
    if !is_brief {
        at_rest(&vcluster, figures).await;
        compare(vec![first_pod_after_restart(&mut vcluster, Some(Path::new(&*BINARY))).await]);
    }
}

/// From when vcluster's API answers again. Its first round of reconciles comes before the new pod's.
async fn first_pod_after_restart(vcluster: &mut Vcluster, plugin: Option<&Path>) -> (String, Duration) {
    let site = vcluster.site.clone();
    let count = site.virt.items(&site.virtual_pods()).await.len();
    start(&site, 10_000 + count..10_000 + PODS_AT_RESTART, |number| number % NODES).await;
    vcluster.restart(plugin).await;
    let new = start(&site, 20_000..20_001, |_| 0).await;
    ("the first new pod after a restart, with 2,000 pods".to_owned(), new.took)
}

async fn start_vcluster(plugin: Option<&Path>, mut values: Value, flags: &Flags) -> Vcluster {
    values["sync"]["fromHost"]["nodes"]["enabled"] = flags.real_nodes.into();
    let vcluster = Vcluster::start_on(AUDITED, plugin, values).await;
    for number in 0..=densities::NODE_OF_SMALL_PODS {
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
    new_pods::start(site, numbers.map(|n| (name(n), format!("node-{}", node(n)))).collect(), virtual_pod)
        .await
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
    let before = our_users(&vcluster.host).len();
    sleep(2 * WATCH).await;
    let requests = our_users(&vcluster.host).len() - before;
    let rate = Figure::Number(requests as f64 / (2 * WATCH).as_secs_f64());
    figures.record("host requests a second at rest, from the daemon and the plugin", rate);
}

fn processes(vcluster: &Vcluster, has_plugin: bool, daemon: Option<&Daemon>) -> Vec<(&'static str, u32)> {
    let mut processes = vec![("vcluster", vcluster.process.as_ref().unwrap().id())];
    if has_plugin {
        let parent = vcluster.plugin_pid();
        processes.extend([("the plugin", plugin_process(parent).unwrap()), ("the plugin's parent", parent)]);
    }
    processes.extend(daemon.map(|daemon| ("the daemon", daemon.process.id())));
    processes
}

async fn costs(vcluster: &Vcluster, daemon: Option<&Daemon>, is_brief: bool, figures: &Figures) -> Costs {
    let processes = processes(vcluster, daemon.is_some(), daemon);
    let (site, mut costs) = (&vcluster.site, Costs::new());
    let bench = Bench { site, pairs: &[], floor: &[], processes, daemon, figures };
    densities::small_pods(&bench, &mut costs).await;
    if !is_brief {
        costs.push(start_new_pods(site, figures).await);
    }
    let mut pairs = densities::measure(&bench, &mut costs).await;
    if is_brief {
        return costs;
    }

    pairs.extend(start(site, 2 * PAIRS + pairs.len()..3 * PAIRS, |_| densities::NODE).await.pairs);
    sleep(2 * SECOND).await;
    let bench = Bench { pairs: &pairs, ..bench.clone() };
    let mut servers = children(bench.processes[0].1);
    servers.retain(|pid| bench.processes.iter().all(|(_, measured)| measured != pid));
    let servers_cpu = || servers.iter().map(|pid| cpu_time(*pid)).sum::<Duration>();
    let before = servers_cpu();
    let resting = bench.cpu_during(sleep(VCLUSTERS_ROUND)).await;
    let name = "CPU of vcluster's API server and controller manager a minute at rest";
    figures.record(name, Figure::Time(servers_cpu().saturating_sub(before)));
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
