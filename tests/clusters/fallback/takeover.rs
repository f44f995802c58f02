//! The Lease between daemons and the fallback.

use std::{cell::Cell, time::Instant};

use futures::StreamExt;

use super::{RESERVED, bench::*, goes_down};
use crate::{failover::LEASE_RIGHTS, scene::*, support::process::signal};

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
    let scene = scene().await;
    let release = mark_release(&scene).await;
    let bench = Bench::start(scene, "reservedConditions: [older]").await;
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

    assert!(!goes_down(&pair, RESERVED).await);
    bench.host.delete(&release).await;
    eventually("the config's rules", async || goes_down(&pair, RESERVED).await).await;
    assert!(!goes_down(&pair, "older").await);
    // The next release's daemon has not led yet.
    mark_release(&bench).await;
    sleep(3 * SECOND).await;
    assert!(goes_down(&pair, RESERVED).await && !goes_down(&pair, "older").await);
}

#[tokio::test]
async fn it_writes_within_5s_of_an_uninstall_that_takes_the_rights_first() {
    let (bench, mut daemon, pair) = with_daemon().await;
    let holder = bench.holder().await;
    let guess = format!("?release={}_0000000000000000", holder.split('_').next().unwrap());
    assert_eq!((bench.probe(&guess).await, bench.holder().await), (409, holder));

    bench.host.grant("syncer", Some(&bench.host_namespace), &[]).await;
    let stopped = Instant::now();
    daemon.process.signal(Signal::TERM);
    daemon.process.exited().await;
    assert!(time_round_trip(&pair, "Uninstalled", stopped).await < 5 * SECOND);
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
        let (stopped, v) = (Instant::now(), pair.v.get().await);
        signal(bench.plugin.child().unwrap(), how);
        assert_eq!(bench.plugin.hook("GetVirtual", &v).await.unwrap(), v);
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
        bench.grant_on_host(&[]).await;
        let without_rights = bench.spawn(&[]);
        without_rights.logs_once("cannot take or renew the Lease").await;
        let summary = without_rights
            .summary(|summary| summary["mode"] == "standby" && summary["state"] == "fallback")
            .await;
        assert_eq!(summary["reason"], "AccessDenied");
        assert_eq!(bench.writers(), ["fallback"]);
        drop(without_rights);

        bench.grant_on_host(&[crate::failover::LEASE_RIGHTS]).await;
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
