//! The daemon between two bare API servers.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    BINARY, PATIENCE, STATUS_RESOURCE,
    changes::{BURST_WRITERS, Bench, Direction},
    figures::{Figure, Figures, percentile},
    fill::{Template, floor_pairs},
    lists, relay, relist,
    support::{
        SECOND,
        daemon::{self, Daemon},
        lab::{Flavor, Lab},
        plugin::Plugin,
        pods::{Site, text},
        process::cpu_time,
        within,
    },
};

/// In each direction.
const BURSTS: usize = 5;
/// Two of these let the allowance of `--host-burst` fill up again.
const BURST_PAUSE: Duration = Duration::from_secs(5);

pub async fn measure(sizes: &[usize], figures: &Figures) {
    let lab = Lab::start(Flavor::default(), Flavor::default()).await.unwrap();
    let site = Site::prepare(lab.virt.admin(), lab.host.admin(), "shop", "team").await;
    crate::install(&site.host).await;
    let (virt, host) =
        (lab.virt.write_kubeconfig("syncer", "shop"), lab.host.write_kubeconfig("syncer", "team"));
    let flags = ["--sole-writer", "--status-resource=bench"];
    let start = || Daemon::spawn(daemon::command(&*BINARY, "run", &virt, &host).args(flags));
    let (floor, first) = (floor_pairs(&site).await, start());
    let template = Template::new(&lab, &site, "True").await;
    drop(first);
    let (host_pod, mut pairs) = (template.pair.h.get().await, vec![template.pair.clone()]);
    plugin_calls(&host_pod, figures).await;

    for &size in sizes {
        pairs.extend(template.copy(pairs.len()..size).await);
        figures.begin(&format!("The daemon alone, {size} pairs"));
        println!("  {flags:?} and JSON logs; a host pod is {} bytes of JSON", host_pod.to_string().len());
        lists::weigh(&lab.host, &site, size, figures).await;

        let (floor_before, began, daemon) = (lists::floor(&site).await, Instant::now(), start());
        let (admin, pid) = (daemon.admin().await, daemon.process.id());
        within(PATIENCE, "/readyz", async || admin.try_get("/readyz").await.ok()).await;
        let start_up = began.elapsed();
        let refreshed = async || daemon.logged("summary").pop().filter(|summary| summary["pairs"] == size);
        within(PATIENCE, "the first whole refresh", refreshed).await;
        let listing = (floor_before + lists::floor(&site).await) / 2;
        figures.record("start-up to /readyz ÷ reading both lists", Figure::Ratio(start_up, listing));

        let processes = vec![("the daemon", pid)];
        let bench =
            Bench { site: &site, pairs: &pairs, floor: &floor, processes, daemon: Some(&daemon), figures };
        let lags = bench.both_directions().await.map(|measured| measured.lag);
        more_bursts(&bench).await;
        let relay = relay::cpu_a_change(&lab, &site, &floor[0]).await;
        figures.record("CPU a change of a relay that decodes nothing, one at a time", Figure::Time(relay));
        bench.under_flood(text(&daemon.logs_once("starting").await["admin_address"])).await;
        at_rest(&bench, &daemon).await;
        relist::measure(&bench, &daemon, &lab, lags).await;
        figures.peak_memory("the daemon", pid);
    }
}

/// One garbage collection of a large server takes as long as a burst, and decides that burst's ratio.
async fn more_bursts(bench: &Bench<'_>) {
    for _ in 1..BURSTS {
        for direction in Direction::BOTH {
            sleep(BURST_PAUSE).await;
            bench.all_at_once(direction, BURST_WRITERS).await;
        }
    }
}

async fn at_rest(bench: &Bench<'_>, daemon: &Daemon) {
    let (host, pid, size) = (&bench.site.host, daemon.process.id(), bench.pairs.len());
    let status = async |field: &str, wanted: &Value| {
        let shown = async || (host.get(STATUS_RESOURCE).await["status"][field] == *wanted).then_some(());
        within(PATIENCE, field, shown).await;
    };
    // Any new interval brings a refresh, and these are the default to within milliseconds.
    let refresh = async |interval: &str| {
        let changed = host.merge(STATUS_RESOURCE, json!({"spec": {"interval": interval}})).await;
        status("observedGeneration", &changed["metadata"]["generation"]).await;
    };
    let writes = bench.writes().await;
    refresh("1m1ms").await;
    let cpu = cpu_time(pid);
    refresh("1m").await;
    bench.figures.record("CPU of a refresh with nothing changed", Figure::Time(cpu_time(pid) - cpu));

    let request = Value::from(size.to_string());
    let annotated = json!({"metadata": {"annotations": {"pod-status-syncer.dev/requestedAt": request}}});
    host.merge(STATUS_RESOURCE, annotated).await;
    status("lastHandledReconcileAt", &request).await;
    sleep(2 * SECOND).await;
    let writes = Figure::Number(bench.writes().await - writes);
    bench.figures.record("writes at rest, through refreshes and a relist of both clusters", writes);
}

async fn plugin_calls(pod: &Value, figures: &Figures) {
    figures.begin("The plugin alone");
    let (plugin, mut pod) = (Plugin::start(&BINARY).await, pod.clone());
    let calls = [
        ("GetVirtual", "a read"),
        ("GetVirtual", "a read of the same version"),
        ("UpdateVirtual", "an update"),
    ];
    let mut times = calls.map(|_| Vec::new());
    for version in 0..2000 {
        // As Go orders the keys, which this JSON library does not.
        let metadata = pod["metadata"].as_object_mut().unwrap();
        metadata.retain(|key, _| !["name", "namespace", "uid", "resourceVersion"].contains(&key.as_str()));
        let head = format!(r#""name":"n","namespace":"n","uid":"{version}","resourceVersion":"{version}","#);
        let object = format!(
            r#"{{"metadata":{{{head}{},"spec":{},"status":{}}}"#,
            &pod["metadata"].to_string()[1..],
            pod["spec"],
            pod["status"]
        );
        for ((hook, _), times) in calls.iter().zip(&mut times) {
            let (object, began) = (object.clone(), Instant::now());
            plugin.mutate(hook, object).await.unwrap();
            times.push(began.elapsed());
        }
    }
    for ((_, name), times) in calls.into_iter().zip(times) {
        figures.record(&format!("median gRPC call for {name}"), Figure::Time(percentile(50, times)));
    }
}
