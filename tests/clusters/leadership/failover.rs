//! Leader election. The limits here are the promised ones.

use std::time::Instant;

use tokio::sync::watch;

use crate::scene::*;

const FLAGS: [&str; 1] = ["--leader-elect"];

/// The leader has a proxy to the host of its own, so that it alone can be cut off.
async fn leader_and_standby(scene: &mut Scene) -> (Daemon, Proxy, Daemon, Pair) {
    let proxy = Proxy::start(&scene.lab().host).await;
    let leader = Daemon::spawn(&mut scene.command_with(&scene.kubeconfig("leader", &proxy), "run", &FLAGS));
    leader.in_mode("writing").await;
    let standby = scene.spawn(&FLAGS);
    standby.in_mode("standby").await;
    let pair = scene.synced("web").await;
    round_trip(&pair, "True").await;
    (leader, proxy, standby, pair)
}

#[tokio::test]
async fn a_warm_standby_takes_over_within_2s_of_sigterm() {
    let mut scene = Scene::new().await;
    let (mut leader, _proxy, standby, pair) = leader_and_standby(&mut scene).await;
    assert_eq!(standby.admin().await.get("/readyz").await, "ok\n");
    assert_eq!(standby.writes().await, 0.0);

    let signalled = Instant::now();
    leader.process.signal(Signal::TERM);
    standby.logs_once("syncing pod status").await;
    assert!(signalled.elapsed() < 2 * SECOND, "it took {:?}", signalled.elapsed());
    assert_eq!(leader.process.exited().await.code(), Some(0));
    round_trip(&pair, "False").await;
    assert_eq!(scene.host_proxy.seen(Seen::is_pod_list).len(), 1);

    // Replicas of different releases meet in this Lease, so its name and meaning are fixed.
    let path = format!(
        "/apis/coordination.k8s.io/v1/namespaces/{}/leases/pod-status-syncer-demo",
        scene.host_namespace
    );
    let lease = scene.host.get(&path).await["spec"].take();
    assert_eq!(lease["holderIdentity"], standby.logs_once("took the Lease").await["identity"]);
    assert_eq!([&lease["leaseDurationSeconds"], &lease["leaseTransitions"]], [15, 1]);
}

#[tokio::test]
async fn a_standby_takes_over_within_20s_of_kill_9_and_delivers_a_last_status() {
    let mut scene = Scene::new().await;
    let (leader, _proxy, _standby, pair) = leader_and_standby(&mut scene).await;
    let killed = Instant::now();
    drop(leader);
    pair.h.patch("kubelet", json!({"phase": "Failed"})).await;
    pair.h.delete().await;
    pair.v.until("the last status", |pod| pod["status"]["phase"] == "Failed").await;
    assert!(killed.elapsed() < 20 * SECOND, "it took {:?}", killed.elapsed());
}

#[tokio::test]
async fn a_standby_that_takes_over_notices_a_restore_behind_its_silent_watch() {
    let mut scene = Scene::new().await;
    let (leader, _proxy, standby, pair) = leader_and_standby(&mut scene).await;
    round_trip(&pair, "False").await;
    scene.spoil().virt.back_up().await.unwrap();
    // Far more versions than the restored server makes by itself.
    for count in 0..200 {
        pair.v.set("tenant", GATE, &count.to_string()).await;
    }
    // A pod that is ready and in sync is never read again, which would also show the restore.
    round_trip(&pair, "True").await;
    eventually("the standby to reconnect", async || standby.logged("connected").len() > 2).await;
    sleep(SECOND).await;
    scene.virt_proxy.silence();
    scene.lab().virt.restore().await.unwrap();

    leader.process.signal(Signal::TERM);
    pair.h.shows(GATE, "False").await;
}

#[tokio::test]
async fn a_leader_cut_off_from_its_lease_stops_before_the_standby_starts() {
    let mut scene = Scene::new().await;
    let (leader, proxy, standby, pair) = leader_and_standby(&mut scene).await;
    proxy.inject(|request| request.path.contains("/leases").then_some(Fault::Hang));
    leader.in_mode("standby").await;
    assert!(standby.is_in_mode("standby").await);
    let before = leader.writes().await;
    round_trip(&pair, "False").await;
    assert_eq!(leader.writes().await, before);

    proxy.heal();
    standby.process.signal(Signal::TERM);
    leader.in_mode("writing").await;
    round_trip(&pair, "True").await;
}

#[tokio::test]
async fn a_paused_leader_starts_no_write_and_its_late_one_undoes_nothing() {
    let mut scene = Scene::new().await;
    let (leader, proxy, _standby, pair) = leader_and_standby(&mut scene).await;
    let (release, released) = watch::channel(false);
    proxy.on_pod_writes(Fault::HoldUntil(released));
    let before = proxy.pod_writes();
    pair.v.set("tenant", GATE, "Late").await;
    eventually("the write to be under way", async || proxy.pod_writes() == before + 1).await;
    leader.process.signal(Signal::STOP);

    round_trip(&pair, "False").await;
    let (successors, up) = (pair.h.get().await, scene.at_rest().await[0]);
    release.send_replace(true);
    leader.process.signal(Signal::CONT);
    let late =
        within(30 * SECOND, "the late write", async || proxy.seen(Seen::is_pod_write)[before].code).await;
    leader.in_mode("standby").await;
    assert_eq!((late, scene.at_rest().await[0], proxy.pod_writes()), (409, up, before + 1));
    assert_eq!(pair.h.get().await, successors);
}

#[tokio::test]
async fn a_leader_cut_off_from_the_virtual_cluster_steps_down() {
    let mut scene = Scene::new().await;
    let proxy = Proxy::start(&scene.lab().virt).await;
    let leader = scene.spawn(&[&FLAGS[..], &["--virtual-server", &proxy.url]].concat());
    leader.in_mode("writing").await;
    let _standby = scene.spawn(&FLAGS);
    proxy.inject(|_| Some(Fault::LoseReply));
    proxy.cut();
    round_trip(&scene.pair("web").await, "True").await;
    assert!(leader.is_in_mode("standby").await);
}

#[tokio::test]
async fn a_new_leader_whose_watches_are_silent_undoes_nothing() {
    let mut scene = Scene::new().await;
    let proxy = Proxy::start(&scene.lab().virt).await;
    let leader = scene.spawn(&[&FLAGS[..], &["--virtual-server", &proxy.url]].concat());
    leader.in_mode("writing").await;
    let standby = scene.spawn(&FLAGS);
    standby.in_mode("standby").await;
    let (changed, added) = (scene.synced("changed").await, scene.synced("added").await);
    round_trip(&changed, "False").await;
    scene.at_rest().await;

    scene.virt_proxy.silence();
    for Pair { v, h } in [&changed, &added] {
        v.set("tenant", GATE, "True").await;
        h.shows(GATE, "True").await;
    }
    let copied = (changed.h.get().await, added.h.get().await);
    leader.process.signal(Signal::TERM);
    standby.logs_once("took the Lease").await;
    round_trip(&scene.pair("later").await, "True").await;
    assert_eq!((changed.h.get().await, added.h.get().await), copied);
}

#[tokio::test]
#[ignore = "needs LAST_RELEASE_BIN; see docs/contributing/testing.md"]
async fn a_replica_of_the_last_release_shares_the_lease() {
    let scene = Scene::new().await;
    let binaries = [crate::support::vcluster::setting("LAST_RELEASE_BIN"), BINARY.into()];
    let spawn = |release: usize| {
        let mut command = crate::support::daemon::command(
            &binaries[release],
            "run",
            &scene.file("virtual"),
            &scene.file("host"),
        );
        Daemon::spawn(command.args(FLAGS))
    };
    let mut leader = spawn(0);
    assert_ne!(leader.logs_once("starting").await["version"], env!("CARGO_PKG_VERSION"));
    leader.in_mode("writing").await;
    let pair = scene.synced("web").await;
    // Each way of losing a leader, from each release to the other.
    for (turn, signal) in
        [Signal::TERM, Signal::KILL, Signal::STOP].into_iter().flat_map(|signal| [signal; 2]).enumerate()
    {
        let standby = spawn((turn + 1) % 2);
        standby.in_mode("standby").await;
        sleep(3 * SECOND).await;
        round_trip(&pair, &format!("Before{turn}")).await;
        assert!(standby.is_in_mode("standby").await && standby.writes().await == 0.0, "turn {turn}");

        let (written, lost) = (leader.writes().await, Instant::now());
        leader.process.signal(signal);
        standby.in_mode("writing").await;
        let takeover = if signal == Signal::TERM { 0..2 } else { 10..20 };
        assert!(takeover.contains(&lost.elapsed().as_secs()), "turn {turn}: {:?}", lost.elapsed());
        round_trip(&pair, &format!("After{turn}")).await;
        if signal == Signal::STOP {
            leader.process.signal(Signal::CONT);
            leader.in_mode("standby").await;
            assert_eq!(leader.writes().await, written, "turn {turn}");
        }
        leader = standby;
    }
}
