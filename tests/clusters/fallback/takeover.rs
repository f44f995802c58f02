//! The Lease between daemons and the fallback.

use std::{cell::Cell, time::Instant};

use futures::StreamExt;

use super::{RESERVED, bench::*, goes_down};
use crate::{scene::*, support::process::signal};

const RECORD: &str = "pod-status-syncer.dev/record";
const ELECT: &[&str] = &["--leader-elect"];

async fn with_daemon() -> (Bench, Daemon, Pair) {
    let bench = Bench::start(scene().await, "").await;
    let daemon = bench.leading_daemon(ELECT).await;
    let pair = bench.synced("web").await;
    (bench, daemon, pair)
}

/// Counts up on both sides during `work`. No copy may ever go back, and the last must arrive.
pub async fn while_counting(pair: &Pair, work: impl Future<Output = ()>) {
    let (done, count) = (Cell::new(false), Cell::new(0_u32));
    let write = async {
        while !done.get() {
            count.set(count.get() + 1);
            let value = count.get().to_string();
            tokio::join!(pair.v.set("tenant", GATE, &value), pair.h.set("kubelet", "Ready", &value));
            sleep(SECOND / 10).await;
        }
        round_trip(pair, "Done").await;
    };
    let follow = async |pod: &PodRef, kind: &str| {
        let path =
            format!("/api/v1/namespaces/{}/pods?fieldSelector=metadata.name={}&", pod.namespace, pod.name);
        let (mut lines, mut newest) = (Box::pin(pod.api.watch(&path, "0").await.unwrap()), None);
        loop {
            let event: Value = serde_json::from_str(&lines.next().await.unwrap()).unwrap();
            let value = status_of(&event["object"], kind);
            if value == Some("Done") {
                return assert!(newest.is_some());
            }
            let number = value.and_then(|value| value.parse::<u32>().ok());
            assert!(number >= newest, "{kind} went from {newest:?} to {value:?}");
            newest = number;
        }
    };
    let work = async {
        work.await;
        done.set(true);
    };
    tokio::join!(write, work, follow(&pair.h, GATE), follow(&pair.v, "Ready"));
}

#[tokio::test]
async fn it_writes_within_5s_of_a_stop_by_the_daemons_rules_and_yields_within_10s() {
    let bench = Bench::start(scene().await, "reservedConditions: [older]").await;
    let flags = ["--leader-elect", "--reserved-condition=*", "--tenant-condition=older,example.com/*"];
    let daemons = [bench.leading_daemon(&flags).await, bench.spawn(&flags)];
    daemons[1].in_mode("standby").await;
    let (pair, busy) = (bench.synced("web").await, bench.synced("busy").await);

    let changes = async {
        let stopped = Instant::now();
        daemons.iter().for_each(|daemon| daemon.process.signal(Signal::TERM));
        bench.fallback_leads().await;
        assert!(time_round_trip(&pair, "Stopped", stopped).await < 5 * SECOND);
        assert!(!goes_down(&pair, RESERVED).await && goes_down(&pair, "older").await);
        assert!(bench.plugin.logs_once("the fallback starts").await.contains("the last daemon"));

        let (warm, started) = (bench.plugin.child(), Instant::now());
        let daemon = bench.leading_daemon(&flags).await;
        assert!(time_round_trip(&pair, "Back", started).await < 10 * SECOND);
        eventually("a cold fallback", async || bench.plugin.child().is_some_and(|child| Some(child) != warm))
            .await;
        daemon.process.signal(Signal::TERM);
        bench.fallback_leads().await;
    };
    while_counting(&busy, changes).await;
    assert_eq!(bench.writers(), ["daemon", "fallback", "daemon", "fallback"]);
}

#[tokio::test]
async fn an_uninstall_lifts_no_rule_until_the_record_is_removed_as_the_log_says() {
    let bench = Bench::start(scene().await, "reservedConditions: [older]").await;
    let mut daemon = bench.leading_daemon(&["--reserved-condition", RESERVED]).await;
    let pair = bench.synced("web").await;
    assert!(!goes_down(&pair, RESERVED).await);
    daemon.process.signal(Signal::TERM);
    daemon.process.exited().await;
    bench.fallback_leads().await;
    assert!(!goes_down(&pair, RESERVED).await && goes_down(&pair, "older").await);
    // Nor does a restart of the fallback.
    signal(bench.plugin.child().unwrap(), Signal::KILL);
    assert!(!goes_down(&pair, RESERVED).await);

    let command =
        format!("kubectl -n {} annotate lease pod-status-syncer-demo {RECORD}-", bench.host_namespace);
    assert!(bench.plugin.logs_once("stay in force").await.contains(&command));
    bench.host.merge(&lease_path(&bench), json!({"metadata": {"annotations": {RECORD: null}}})).await;
    eventually("the config's rules", async || goes_down(&pair, RESERVED).await).await;
    assert!(!goes_down(&pair, "older").await);
}

/// A daemon that leads, and its pod as the kubelet reports it.
async fn daemon_in_pod(bench: &Bench, name: &str) -> (Daemon, PodRef) {
    let pod = json!({"metadata": {"name": name}, "spec": {"containers": [{"name": "daemon", "image": "x"}]}});
    let pod = bench.host_only(&pod).await;
    (Daemon::spawn(bench.command("run", &[]).env("HOSTNAME", name)), pod)
}

async fn report_exit(pod: &PodRef) {
    let mut container = container_status("daemon");
    let now = format!("{:.0}", k8s_openapi::jiff::Timestamp::now());
    container["lastState"] = json!({"terminated": {"exitCode": 137, "finishedAt": now}});
    pod.patch("kubelet", json!({"containerStatuses": [container]})).await;
}

#[tokio::test]
async fn it_writes_within_5s_of_an_uninstall_that_takes_the_rights_first() {
    let bench = Bench::start(scene().await, "").await;
    let (mut daemon, pod) = daemon_in_pod(&bench, "s-1").await;
    daemon.in_mode("writing").await;
    let pair = bench.synced("web").await;
    eventually("the fallback to look at the daemon's pod", async || {
        !bench.proxies[1].seen(|request| request.path.ends_with("/pods/s-1")).is_empty()
    })
    .await;

    bench.host.grant("syncer", Some(&bench.host_namespace), &[]).await;
    let stopped = Instant::now();
    daemon.process.signal(Signal::TERM);
    daemon.process.exited().await;
    pod.delete().await;
    assert!(time_round_trip(&pair, "Uninstalled", stopped).await < 5 * SECOND);
}

#[tokio::test]
async fn a_holder_whose_container_has_ended_is_replaced_within_5s_by_a_standby_or_the_fallback() {
    let bench = Bench::with(scene().await, "", json!({}), "").await;
    let (leader, first) = daemon_in_pod(&bench, "s-1").await;
    leader.in_mode("writing").await;
    let (standby, second) = daemon_in_pod(&bench, "s-2").await;
    standby.in_mode("standby").await;
    let pair = bench.synced("web").await;
    let kill = async |daemon: Daemon, pod: &PodRef, status: &str| {
        // A kubelet's times have no fraction, so a term of under a second would not show as ended.
        sleep(2 * SECOND).await;
        let killed = Instant::now();
        drop(daemon);
        report_exit(pod).await;
        assert!(time_round_trip(&pair, status, killed).await < 5 * SECOND);
    };
    kill(leader, &first, "Standby").await;
    let Bench { scene, .. } = bench;
    let bench = Bench::start(scene, "").await;
    bench.plugin.logs_once("the fallback is cold").await;
    kill(standby, &second, "Fallback").await;
}

#[tokio::test]
async fn a_daemon_in_a_crash_loop_costs_one_takeover() {
    let bench = Bench::start(scene().await, "").await;
    let pair = bench.synced("web").await;
    let crash_loop = async {
        let daemon = bench.leading_daemon(&[]).await;
        round_trip(&pair, "Daemon").await;
        drop(daemon);
        for _ in 0..7 {
            let daemon = bench.spawn(&[]);
            sleep(6 * SECOND).await;
            assert_eq!(daemon.logged("took the Lease").len(), 0);
        }
    };
    while_counting(&bench.synced("busy").await, crash_loop).await;
    assert_eq!(bench.writers(), ["fallback", "daemon", "fallback"]);
    // One that stays up gets the Lease back.
    let started = Instant::now();
    let _daemon = bench.leading_daemon(&[]).await;
    assert!(started.elapsed() >= 30 * SECOND);
}

#[tokio::test]
async fn it_writes_within_25s_of_kill_9_and_delivers_a_last_status_from_the_gap() {
    let (bench, daemon, pair) = with_daemon().await;
    let job = bench.synced("job").await;
    let killed = Instant::now();
    drop(daemon);
    job.h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    job.h.delete().await;
    let took = time_round_trip(&pair, "Killed", killed).await;
    assert!((10 * SECOND..25 * SECOND).contains(&took));
    job.v.until("the last status", |pod| pod["status"]["phase"] == "Succeeded").await;
}

#[tokio::test]
async fn it_writes_within_25s_of_every_daemon_being_cut_off_in_silence() {
    let (bench, leader, pair) = with_daemon().await;
    let standby = bench.spawn(ELECT);
    standby.summary(|summary| summary["state"] == "standby").await;
    let cut = Instant::now();
    bench.virt_proxy.inject(|_| Some(Fault::Hang));
    bench.virt_proxy.silence();
    assert!(time_round_trip(&pair, "CutOff", cut).await < 25 * SECOND);
    leader
        .summary(|summary| summary["state"] == "fallback" && summary["reason"] == "VirtualUnreachable")
        .await;

    bench.forward_probes();
    bench.virt_proxy.cut();
    let healed = Instant::now();
    eventually("a daemon to lead", async || {
        leader.is_in_mode("writing").await || standby.is_in_mode("writing").await
    })
    .await;
    assert!(time_round_trip(&pair, "Healed", healed).await < 10 * SECOND);
}

#[tokio::test]
async fn after_its_crash_or_a_hang_it_writes_within_25s_and_the_hooks_never_notice() {
    let bench = Bench::start(scene().await, "").await;
    let pair = bench.synced("web").await;
    for (how, said) in [(Signal::KILL, "signal: 9"), (Signal::STOP, "stood still")] {
        let (stopped, mut v) = (Instant::now(), pair.v.get().await);
        signal(bench.plugin.child().unwrap(), how);
        let read = bench.plugin.hook("GetVirtual", &v).await.unwrap();
        v["metadata"].as_object_mut().unwrap().remove("managedFields");
        assert_eq!(read, v);
        assert!(time_round_trip(&pair, &format!("Signal{}", how.as_raw()), stopped).await < 25 * SECOND);
        assert_eq!(bench.plugin.logged(said).len(), 1);
    }
}

#[tokio::test]
async fn over_its_memory_limit_it_is_ended_and_a_daemon_goes_on() {
    let bench = Bench::start(scene().await, "resources: {limits: {memory: 1Mi}}").await;
    bench.plugin.logs_once("raise resources.limits.memory").await;
    let _daemon = bench.leading_daemon(ELECT).await;
    round_trip(&bench.pair("web").await, "True").await;
    assert_eq!(bench.plugin.logged("[ERROR]").len(), 1);
}

#[tokio::test]
async fn a_daemon_without_leader_elect_shares_the_lease_or_does_not_write() {
    let bench = Bench::start(scene().await, "").await;
    let pair = bench.synced("web").await;
    let changes = async {
        bench.host.grant("syncer", Some(&bench.host_namespace), POD_RIGHTS).await;
        let without_rights = bench.spawn(&[]);
        without_rights.logs_once("cannot take or renew the Lease").await;
        let summary = without_rights.summary(|summary| summary["mode"] == "standby").await;
        assert_eq!(summary["reason"], "AccessDenied");
        assert_eq!(bench.writers(), ["fallback"]);
        drop(without_rights);

        bench.grant_on_host(&[]).await;
        let daemon = bench.leading_daemon(&[]).await;
        assert_eq!(daemon.logs_once("took the Lease").await["identity"], bench.holder().await);
        sleep(SECOND).await;
        daemon.process.signal(Signal::TERM);
        bench.fallback_leads().await;
    };
    while_counting(&pair, changes).await;
    assert_eq!(bench.writers(), ["fallback", "daemon", "fallback"]);
}

#[tokio::test]
async fn it_writes_within_25s_for_a_daemon_that_has_lost_the_right_to() {
    let (bench, _daemon, pair) = with_daemon().await;
    bench.host.grant("syncer", Some(&bench.host_namespace), &[POD_RIGHTS[0], LEASE_RIGHTS]).await;
    sleep(SECOND).await;
    assert!(time_round_trip(&pair, "Denied", Instant::now()).await < 25 * SECOND);
    assert!(bench.proxies[1].pod_writes() > 0);
}
