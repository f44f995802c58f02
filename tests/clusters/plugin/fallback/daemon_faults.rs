//! Whatever befalls the daemon, status crosses both ways within 3 s, by the same rules.

use std::{cell::Cell, time::Instant};

use futures::StreamExt;

use super::{RESERVED, goes_down};
use crate::{scene::*, support::process::signal};

const RECORD: &str = "pod-status-syncer.dev/record";
const FLAGS: &[&str] = &["--leader-elect", "--reserved-condition", RESERVED];

async fn with_daemon() -> (BesidePlugin, Daemon, Pair) {
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let daemon = bench.leading_daemon(FLAGS).await;
    let pair = bench.synced("web").await;
    bench.until_daemon_writes(&pair).await;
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

async fn crosses_by_the_daemons_rules(pair: &Pair) {
    assert!(time_round_trip(pair, "Crossed", Instant::now()).await < 3 * SECOND);
    assert!(!goes_down(pair, RESERVED).await);
}

#[tokio::test]
async fn the_daemon_stops_and_comes_back_and_nothing_goes_back() {
    let (bench, mut daemon, pair) = with_daemon().await;
    let changes = async {
        daemon.process.signal(Signal::TERM);
        daemon.process.exited().await;
        crosses_by_the_daemons_rules(&pair).await;
        assert!(bench.plugin.logs_once("these rules are in force").await.contains("the last daemon"));
        let _daemon = bench.leading_daemon(FLAGS).await;
        bench.until_daemon_writes(&pair).await;
    };
    while_counting(&bench.synced("busy").await, changes).await;
}

#[tokio::test]
async fn the_daemon_hangs_and_wakes_and_nothing_goes_back() {
    let (bench, daemon, pair) = with_daemon().await;
    let hangs = async {
        // Once within its term, and once beyond it.
        for pause in [0, 12] {
            daemon.process.signal(Signal::STOP);
            crosses_by_the_daemons_rules(&pair).await;
            sleep(pause * SECOND).await;
            daemon.process.signal(Signal::CONT);
            sleep(2 * SECOND).await;
        }
    };
    while_counting(&bench.synced("busy").await, hangs).await;
}

#[tokio::test]
async fn no_lease_can_be_renewed() {
    let (bench, daemon, pair) = with_daemon().await;
    let is_lease_write = |request: &Seen| request.path.contains("/leases") && request.verb != "get";
    bench.host_proxy.inject(move |request| is_lease_write(request).then_some(Fault::Hang));
    crosses_by_the_daemons_rules(&pair).await;
    eventually("the daemon's term to end", async || !daemon.is_in_mode("writing").await).await;
    crosses_by_the_daemons_rules(&pair).await;
}

#[tokio::test]
async fn an_uninstall_lifts_no_rule_until_the_record_is_removed() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "reservedConditions: [older]").await;
    let mut daemon = bench.leading_daemon(&["--reserved-condition", RESERVED]).await;
    let pair = bench.synced("web").await;
    assert!(!goes_down(&pair, RESERVED).await);
    daemon.process.signal(Signal::TERM);
    daemon.process.exited().await;
    assert!(!goes_down(&pair, RESERVED).await && !goes_down(&pair, "older").await);
    // Nor does a restart of the plugin.
    signal(bench.plugin.child().await, Signal::KILL);
    assert!(!goes_down(&pair, RESERVED).await);

    bench.host.merge(&lease_path(&bench), json!({"metadata": {"annotations": {RECORD: null}}})).await;
    eventually("the config's rules", async || goes_down(&pair, RESERVED).await).await;
    assert!(!goes_down(&pair, "older").await);
}

#[tokio::test]
async fn the_daemon_is_killed_and_a_job_ends_unread() {
    let (bench, daemon, pair) = with_daemon().await;
    let job = bench.synced("job").await;
    drop(daemon);
    job.h.patch("kubelet", json!({"phase": "Succeeded"})).await;
    job.h.delete().await;
    crosses_by_the_daemons_rules(&pair).await;
    job.v.until("the last status", |pod| pod["status"]["phase"] == "Succeeded").await;
}

#[tokio::test]
async fn the_daemon_is_cut_off_in_silence() {
    let (bench, daemon, pair) = with_daemon().await;
    bench.virt_proxy.inject(|_| Some(Fault::Hang));
    bench.virt_proxy.silence();
    crosses_by_the_daemons_rules(&pair).await;
    daemon
        .summary(|summary| summary["state"] == "fallback" && summary["reason"] == "VirtualUnreachable")
        .await;

    bench.forward_probes();
    bench.virt_proxy.cut();
    daemon.in_mode("writing").await;
    bench.until_daemon_writes(&pair).await;
}

#[tokio::test]
async fn the_daemon_loses_the_right_to_write() {
    let (bench, _daemon, pair) = with_daemon().await;
    bench.host.grant("syncer", Some(&bench.host_namespace), &[POD_RIGHTS[0], LEASE_RIGHTS]).await;
    crosses_by_the_daemons_rules(&pair).await;
}

#[tokio::test]
async fn a_daemon_without_leader_elect_uses_the_lease_or_does_not_write() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let pair = bench.synced("web").await;
    bench.host.grant("syncer", Some(&bench.host_namespace), POD_RIGHTS).await;
    let without_rights = bench.spawn(&[]);
    without_rights.logs_once("cannot take or renew the Lease").await;
    let summary = without_rights.summary(|summary| summary["mode"] == "standby").await;
    assert_eq!(summary["reason"], "AccessDenied");
    round_trip(&pair, "True").await;
    assert_eq!(bench.writers(), ["fallback"]);
    drop(without_rights);

    bench.grant_on_host(&[]).await;
    let daemon = bench.leading_daemon(&[]).await;
    assert_eq!(daemon.logs_once("took the Lease").await["identity"], bench.holder().await);
}
