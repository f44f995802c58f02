//! What one change, and one pod's whole life, cost beside a real vcluster, by what else is on the node.

use std::time::Duration;

use serde_json::json;
use tokio::time::sleep;

use crate::{
    beside::{Costs, start},
    changes::{Bench, Direction},
    figures::Figure,
    new_pods,
    support::{
        SECOND,
        pods::{GATE, Pair, Site, running, status_of, virtual_pod},
        vcluster::bind_host_pod,
    },
};

/// The numbers of the first pod and of the nodes, which no other part of the benchmark uses.
const FIRST_POD: usize = 1000;
pub const NODE: usize = 10;
const NODE_OF_HUGE_PODS: usize = 11;
pub const NODE_OF_SMALL_PODS: usize = 12;
/// 110 is Kubernetes' default limit, and 250 is OpenShift's.
const DENSITIES: [usize; 3] = [21, 110, 250];
const HUGE_PODS: usize = 8;
/// In each batch.
const LIVES: usize = 2;
/// Between the steps of a pod's life.
const STEP: Duration = Duration::from_millis(250);

/// Returns the pods that it has put on [`NODE`].
pub async fn measure(bench: &Bench<'_>, costs: &mut Costs) -> Vec<Pair> {
    let mut pairs = Vec::new();
    for density in DENSITIES {
        pairs.extend(start(bench.site, FIRST_POD + pairs.len()..FIRST_POD + density, |_| NODE).await.pairs);
        let place = format!("with {density} pods on the node");
        lone_changes(&Bench { pairs: &pairs, ..bench.clone() }, &place, costs).await;
        if density == 110 {
            costs.push(lives(bench).await);
        }
    }
    beside_huge_pods(bench, costs).await;
    pairs
}

pub async fn life_alone(bench: &Bench<'_>) -> (String, Duration) {
    start(bench.site, FIRST_POD..FIRST_POD + 110, |_| NODE).await;
    sleep(5 * SECOND).await;
    lives(bench).await
}

async fn lives(bench: &Bench<'_>) -> (String, Duration) {
    let cpu = bench.cpu_beyond_rest(LIVES, async |number| life(bench.site, number).await).await;
    for ((name, _), cpu) in bench.processes.iter().zip(&cpu) {
        bench.figures.record(&format!("CPU of {name} for a pod's whole life"), Figure::Time(*cpu));
    }
    ("all CPU for a pod's whole life, with 110 pods on the node".to_owned(), cpu.iter().sum())
}

/// Stock's cost for a change falls with the size of the pods, and ours has a fixed part.
pub async fn small_pods(bench: &Bench<'_>, costs: &mut Costs) {
    let small_pod = |name: &str| {
        json!({"metadata": {"name": name}, "spec": {"automountServiceAccountToken": false,
            "readinessGates": [{"conditionType": GATE}], "containers": [{"name": "app", "image": "app"}]}})
    };
    let mut pairs = Vec::new();
    for (count, changes_a_second) in [(12, 2), (110, 10)] {
        let nodes =
            (pairs.len()..count).map(|n| (format!("small-{n}"), format!("node-{NODE_OF_SMALL_PODS}")));
        pairs.extend(new_pods::start(bench.site, nodes.collect(), small_pod).await.pairs);
        sleep(5 * SECOND).await;
        let place = format!("with {count} small pods and {changes_a_second} changes a second");
        for direction in Direction::BOTH {
            let bench = Bench { pairs: &pairs, ..bench.clone() };
            let cpu = bench.steady_changes(direction, SECOND / changes_a_second, &place).await;
            costs.push((format!("{direction}, all CPU a change, {place}"), cpu));
        }
    }
    for pair in &pairs {
        pair.h.delete().await;
    }
}

async fn lone_changes(bench: &Bench<'_>, place: &str, costs: &mut Costs) {
    sleep(3 * SECOND).await;
    for direction in Direction::BOTH {
        let lone = bench.lone_changes(direction, place).await;
        costs.push((format!("{direction}, all CPU for a lone change, {place}"), lone.cpu));
        costs.push((format!("{direction}, median lag, {place}"), lone.lag));
    }
}

async fn beside_huge_pods(bench: &Bench<'_>, costs: &mut Costs) {
    let first = FIRST_POD - DENSITIES[0] - HUGE_PODS;
    let mut pairs = start(bench.site, first..FIRST_POD, |_| NODE_OF_HUGE_PODS).await.pairs;
    let huge = pairs.split_off(DENSITIES[0]);
    let condition = |n| json!({"type": format!("example.com/huge-{n}"), "status": "True", "message": "x".repeat(100_000)});
    for pair in &huge {
        pair.v.patch("tenant", json!({"conditions": (0..10).map(condition).collect::<Vec<_>>()})).await;
    }
    sleep(3 * SECOND).await;
    lone_changes(&Bench { pairs: &pairs, ..bench.clone() }, "beside 8 pods with 1 MB of conditions", costs)
        .await;

    let events = bench.site.virt.items("/api/v1/events?fieldSelector=type=Warning").await;
    let warnings = events.iter().filter(|event| event["message"].to_string().contains("is not known"));
    bench.figures.record("Warnings that a status is not known", Figure::Number(warnings.count() as f64));
    for pair in &huge {
        pair.h.delete().await;
    }
}

/// Each step has the cluster to itself. Only the host is polled, since a request to vcluster would count as its cost.
async fn life(site: &Site, number: usize) {
    let v = site.virtual_only(&virtual_pod(&format!("brief-{number}"))).await.0;
    let h = bind_host_pod(site, &v, &format!("node-{NODE}")).await;
    for ready in ["False", "True"] {
        sleep(STEP).await;
        h.patch("kubelet", running(ready)).await;
    }
    sleep(STEP).await;
    let deleted = v.api.try_delete(&v.path(), 30).await.unwrap();
    assert_eq!(status_of(&deleted, "Ready"), Some("True"));
    h.until("termination", |pod| pod["metadata"]["deletionTimestamp"].is_string()).await;
    sleep(STEP).await;
    h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    sleep(STEP).await;
    h.delete().await;
    sleep(STEP).await;
    assert!(v.api.try_get(&v.path()).await.is_err(), "the virtual pod is still there");
}
