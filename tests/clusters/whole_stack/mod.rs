//! The same scenario on stock vcluster and with this product, compared. Run it with tests/stack/run.sh.

mod fault_run;
mod faults;
mod in_step;
mod install;
mod ledger;
mod nodes;
mod outages;
mod processes;
mod resizes;
mod scenario;
mod stack;
mod upgrades;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Instant,
};

use scenario::{JOBS, evict, job, pod};
use stack::Stack;

use crate::{scene::*, support::vcluster::status_updates};

/// What a tenant sees at the end, by workload.
#[derive(Clone, Default)]
struct Outcome {
    statuses: BTreeMap<String, Vec<Value>>,
    normal_events: BTreeMap<String, BTreeSet<String>>,
    /// For each reason, the pods that got it.
    warnings: BTreeMap<(String, String), BTreeSet<String>>,
    vcluster_status_writes: [u64; 2],
}

/// Leaves out what differs between any two runs.
fn normalize(value: &mut Value) {
    const VARYING: [&str; 8] = [
        "startTime",
        "lastProbeTime",
        "lastTransitionTime",
        "startedAt",
        "finishedAt",
        "containerID",
        "podIP",
        "podIPs",
    ];
    match value {
        Value::Object(map) => map.iter_mut().for_each(|(key, value)| match VARYING.contains(&key.as_str()) {
            true => *value = "set".into(),
            false => normalize(value),
        }),
        Value::Array(items) => items.iter_mut().for_each(normalize),
        Value::String(name) if name.starts_with("kube-api-access-") => *name = "kube-api-access".into(),
        _ => {}
    }
}

async fn play(stack: &Stack) -> Outcome {
    let on_host = status_updates(&stack.host).await;
    scenario::plain_pods(stack).await;
    scenario::annotated_pods(stack).await;
    scenario::workloads(stack).await;
    sleep(3 * SECOND).await;

    let mut outcome = Outcome {
        vcluster_status_writes: [
            status_updates(&stack.virt).await,
            status_updates(&stack.host).await - on_host,
        ],
        ..Outcome::default()
    };
    for mut pod in stack.virt.items(&stack.virtual_pods()).await {
        let mut status = pod["status"].take();
        normalize(&mut status);
        // A tenant's own conditions have no fixed place with stock vcluster.
        status["conditions"].as_array_mut().unwrap().sort_by_key(|condition| condition["type"] == GATE);
        outcome.statuses.entry(text(&pod["metadata"]["labels"]["app"]).to_owned()).or_default().push(status);
    }
    for event in
        stack.virt.items("/api/v1/namespaces/default/events?fieldSelector=involvedObject.kind=Pod").await
    {
        let (pod, reason) = (text(&event["involvedObject"]["name"]), text(&event["reason"]).to_owned());
        let app = pod.split('-').next().unwrap().to_owned();
        if event["type"] == "Warning" {
            println!("  Warning on {pod}: {reason}: {}", event["message"]);
            outcome.warnings.entry((app, reason)).or_default().insert(pod.to_owned());
        } else {
            outcome.normal_events.entry(app).or_default().insert(reason);
        }
    }
    outcome
}

/// Stock vcluster shows the volume that it injects for `/etc/hosts`. Returns how often it did.
fn drop_injected_mounts(statuses: &mut [Value]) -> usize {
    let mounts = statuses.iter_mut().map(|status| &mut status["containerStatuses"][0]["volumeMounts"]);
    let lists = mounts.filter_map(Value::as_array_mut);
    lists.map(|mounts| mounts.extract_if(.., |mount| mount["mountPath"] == "/etc/hosts").count()).sum()
}

fn compare(mut stock: Outcome, ours: &Outcome) {
    assert_eq!(drop_injected_mounts(stock.statuses.get_mut("set").unwrap()), 2);
    assert_eq!(stock.statuses.keys().collect::<Vec<_>>(), ours.statuses.keys().collect::<Vec<_>>());
    for (app, statuses) in &ours.statuses {
        assert_eq!(
            json!(statuses).to_string(),
            json!(stock.statuses[app]).to_string(),
            "{app}: ours, then stock's"
        );
    }
    assert_eq!(ours.normal_events, stock.normal_events);
    for (kind @ (app, reason), pods) in &ours.warnings {
        let allowed = match reason.as_str() {
            "SyncError" if app == "plain" => 0,
            "SyncError" if app == "annotated" => 1,
            _ => stock.warnings.get(kind).map_or(0, BTreeSet::len),
        };
        assert!(pods.len() <= allowed, "{reason} on {pods:?}");
    }
    assert!(stock.vcluster_status_writes[0] > 0);
    assert_eq!(ours.vcluster_status_writes, [0, 0]);
}

/// Stock vcluster hangs in each of these, so they run with the syncer alone.
async fn jobs_whose_pod_vanishes_go_on(stack: &Stack) {
    for how in ["forced-here", "forced-on-host", "evicted-unseen"] {
        let mut job = job(how, None);
        // A tenant's own deletion is no disruption, so it counts as a failure, as on any cluster.
        job["spec"]["backoffLimit"] = u8::from(how == "forced-here").into();
        stack.virt.create(JOBS, job).await;
        let Pair { v, h } = stack.running(how, 1).await.remove(0);
        match how {
            "forced-here" => v.delete().await,
            "forced-on-host" => h.delete().await,
            _ => {
                stack.scale_daemon(0).await;
                evict(&h).await;
                eventually("the host pod to go", async || h.api.try_get(&h.path()).await.is_err()).await;
                stack.scale_daemon(1).await;
            }
        }
        let started = Instant::now();
        eventually("the pod to go", async || v.api.try_get(&v.path()).await.is_err()).await;
        stack.running(how, 1).await;
        println!("  {how}: replaced after {:.1?}", started.elapsed());
        assert!(started.elapsed() < 30 * SECOND);
    }
}

/// Stock vcluster never shows this pod's generation as observed.
async fn a_pod_edited_before_it_had_a_host_pod_is_observed(stack: &Stack) {
    let mut pod = pod("queued");
    pod["spec"]["schedulingGates"] = json!([{"name": "example.com/queue"}]);
    let quotas = format!("/api/v1/namespaces/{}/resourcequotas", stack.host_namespace);
    stack.host.create(&quotas, json!({"metadata": {"name": "full"}, "spec": {"hard": {"pods": "0"}}})).await;
    let quota = format!("{quotas}/full");
    eventually("the quota", async || stack.host.get(&quota).await["status"]["used"].is_object()).await;
    let (v, _) = stack.virtual_only(&pod).await;
    let edited = v.api.merge(&v.path(), json!({"spec": {"schedulingGates": null}})).await;
    sleep(SECOND).await;
    stack.host.delete(&quota).await;
    stack.kubectl(&["wait", "--for=condition=Ready", "pod/queued", "--timeout=60s"]).await;
    let h = stack.pair_of(&edited).await.h.get().await;
    assert_eq!([&v.get().await["status"]["observedGeneration"], &h["metadata"]["generation"]], [2, 1]);
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn a_vcluster_with_the_syncer_is_no_worse_off_than_stock() {
    println!("Stock vcluster:");
    let stack = Stack::install("stock", "").await;
    let stock = play(&stack).await;
    stack.uninstall().await;

    println!("With the syncer:");
    let stack = Stack::with_syncer("team", "").await;
    let ours = play(&stack).await;
    println!(
        "vcluster's own status writes, up and down: {:?} stock, {:?} with the syncer",
        stock.vcluster_status_writes, ours.vcluster_status_writes
    );
    jobs_whose_pod_vanishes_go_on(&stack).await;
    a_pod_edited_before_it_had_a_host_pod_is_observed(&stack).await;
    stack.uninstall().await;

    println!("With the plugin alone:");
    let stack = Stack::install("alone", &stack::plugin_values(&[]).await).await;
    let alone = play(&stack).await;
    stack.uninstall().await;
    compare(stock.clone(), &ours);
    compare(stock, &alone);
}
