//! Servers that die, go silent, forget or go back in time. The limits here are the promised ones.

use std::time::{Duration, Instant};

use crate::scene::*;

async fn syncs_within(limit: Duration, pair: &Pair, status: &str) {
    let started = Instant::now();
    round_trip(pair, status).await;
    assert!(started.elapsed() < limit, "it took {:?}", started.elapsed());
}

#[tokio::test]
async fn either_server_is_killed_and_restarted() {
    let mut scene = Scene::new().await;
    // No proxy where it can be helped: the daemon meets the refused connections itself.
    let (namespace, virt_url) = (scene.host_namespace.clone(), scene.virt_proxy.url.clone());
    let host = &scene.lab().host;
    let (host, host_url) = (host.write_kubeconfig("syncer", &namespace), host.url());
    let daemon = Daemon::spawn(&mut scene.command_with(&host, "run", &[]));
    let pair = scene.synced("web").await;

    let lab = scene.lab();
    for (server, url, reason, status) in [
        (&mut lab.host, host_url, "HostUnreachable", "True"),
        (&mut lab.virt, virt_url, "VirtualUnreachable", "False"),
    ] {
        server.kill();
        daemon.summary(|summary| summary["reason"] == reason).await;
        // Long enough for the backoff to reach its cap.
        sleep(5 * SECOND).await;
        let named = daemon.warnings().into_iter().filter(|entry| text(&entry["error"]).contains(&url));
        assert_eq!(named.count(), 1);
        server.revive().await.unwrap();
        syncs_within(10 * SECOND, &pair, status).await;
    }
    daemon.summary(|summary| summary["healthy"] == true).await;
}

#[tokio::test]
async fn a_server_that_is_down_at_the_start_is_waited_for() {
    let scene = Scene::new().await;
    scene.virt_proxy.inject(|_| Some(Fault::LoseReply));
    let daemon = scene.spawn(&["--refresh-interval=200ms"]);
    daemon
        .summary(|summary| summary["reason"] == "VirtualUnreachable" && summary["repeated_errors"] != 0)
        .await;
    assert!(text(&daemon.warnings()[0]["error"]).contains(&scene.virt_proxy.url));
    scene.virt_proxy.heal();
    round_trip(&scene.pair("web").await, "True").await;
    assert_eq!(daemon.warnings().len(), 1);
}

#[tokio::test]
async fn every_connection_goes_silent() {
    let scene = Scene::new().await;
    // Many pods at once leave many idle connections, and those go silent too.
    let pairs = scene.pairs(20).await;
    for pair in &pairs {
        tokio::join!(pair.v.set("tenant", GATE, "True"), pair.h.set("kubelet", "Ready", "True"));
    }
    let _daemon = scene.daemon(&[]).await;
    scene.at_rest().await;
    scene.virt_proxy.silence();
    scene.host_proxy.silence();
    syncs_within(45 * SECOND, &pairs[0], "False").await;
}

#[tokio::test]
async fn a_list_and_then_a_write_go_silent() {
    let scene = Scene::new().await;
    let pair = scene.pair("web").await;
    pair.v.set("tenant", GATE, "True").await;
    scene.virt_proxy.inject(|_| Some(Fault::Hang));
    scene.host_proxy.inject(|_| Some(Fault::HangInBody));
    let _daemon = scene.spawn(&[]);
    let proxies = [&scene.virt_proxy, &scene.host_proxy];
    eventually("both lists", async || proxies.iter().all(|proxy| !proxy.seen(|_| true).is_empty())).await;

    proxies.iter().for_each(|proxy| proxy.on_pod_writes(Fault::Hang));
    within(45 * SECOND, "both writes", async || (scene.writes() == [1, 1]).then_some(())).await;
    proxies.iter().for_each(|proxy| proxy.heal());
    let arrived = async { tokio::join!(pair.h.shows(GATE, "True"), pair.v.shows("Ready", "False")) };
    tokio::time::timeout(45 * SECOND, arrived).await.unwrap();
}

#[tokio::test]
async fn a_compacted_history_is_relisted_with_its_deletions() {
    let mut scene =
        Scene::private(Flavor::default(), Flavor { minor: None, flags: &["--watch-cache=false"] }).await;
    let [kept, deleted] = scene.pairs(2).await.try_into().ok().unwrap();
    for pair in [&kept, &deleted] {
        pair.h.set("kubelet", "Ready", "True").await;
    }
    // The daemon keeps its place in the history through a 429, and so has to meet the 410.
    scene
        .host_proxy
        .inject(|request| (request.verb == "watch").then_some(Fault::TooManyRequests { retry_after: 1 }));
    let daemon = scene.spawn(&["--refresh-interval=200ms"]);
    daemon.logs_once("cannot watch").await;
    deleted.h.delete().await;
    kept.h.set("kubelet", "ContainersReady", "False").await;
    let latest = kept.h.patch("kubelet", json!({"message": "in the gap"})).await;
    scene.lab().host.compact(text(&latest["metadata"]["resourceVersion"])).await;
    assert_eq!(scene.host_proxy.seen(Seen::is_pod_list).len(), 1);

    scene.host_proxy.heal();
    kept.v.until("the change in the gap", |pod| pod["status"]["message"] == "in the gap").await;
    daemon.summary(|summary| summary["pairs"] == 1 && summary["healthy"] == true).await;
    assert_eq!(scene.host_proxy.seen(Seen::is_pod_list).len(), 2);
}

#[tokio::test]
async fn either_etcd_is_restored_to_an_older_snapshot() {
    let mut scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let old = scene.synced("old").await;
    round_trip(&old, "False").await;
    let lab = scene.spoil();
    tokio::try_join!(lab.virt.back_up(), lab.host.back_up()).unwrap();
    round_trip(&old, "True").await;
    round_trip(&scene.pair("new").await, "True").await;
    daemon.summary(|summary| summary["pairs"] == 2).await;

    scene.lab().host.restore().await.unwrap();
    tokio::join!(old.v.shows("Ready", "False"), old.h.shows(GATE, "True"));
    daemon.summary(|summary| summary["pairs"] == 1 && summary["healthy"] == true).await;
    round_trip(&old, "Unknown").await;

    scene.lab().virt.restore().await.unwrap();
    tokio::join!(old.v.shows("Ready", "Unknown"), old.h.shows(GATE, "False"));
    round_trip(&old, "True").await;
}

#[tokio::test]
async fn with_host_writes_denied_status_still_comes_up_and_one_message_says_why() {
    let scene = Scene::new().await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    let pairs = scene.pairs(5).await;
    scene.host.grant("syncer", Some(&scene.host_namespace), &POD_RIGHTS[..1]).await;
    for pair in &pairs {
        tokio::join!(pair.v.set("tenant", GATE, "True"), pair.h.set("kubelet", "Ready", "True"));
    }
    scene.all_virtual("Ready", "True").await;
    daemon.summary(|summary| summary["reason"] == "WritesRefused" && summary["failing"] == 5).await;

    scene.grant_on_host(&[]).await;
    scene.all_host(GATE, "True").await;
    daemon.summary(|summary| summary["healthy"] == true && summary["failing"] == 0).await;
    let warnings = daemon.logged("cannot write");
    assert!(
        warnings.len() == 1 && text(&warnings[0]["error"]).contains("forbids patch pods/status"),
        "{warnings:?}"
    );
}

#[tokio::test]
async fn all_rights_are_revoked_and_returned() {
    let scene = Scene::new().await;
    let pair = scene.pair("web").await;
    pair.h.set("kubelet", "Ready", "True").await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    scene.at_rest().await;
    scene.virt.grant("syncer", None, &[]).await;
    scene.virt_proxy.cut();
    daemon.summary(|summary| summary["reason"] == "AccessDenied" && summary["repeated_errors"] != 0).await;
    scene.virt.grant("syncer", None, POD_RIGHTS).await;
    round_trip(&pair, "False").await;
    let denials =
        daemon.warnings().into_iter().filter(|entry| text(&entry["error"]).contains("forbids list pods"));
    assert_eq!(denials.count(), 1);
}
