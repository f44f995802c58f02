//! The plugin's part, with no daemon.

use super::{exit_code, job_pod, phase, running_job, success, terminated};
use crate::{scene::*, support::plugin::Plugin};

async fn plugin_alone() -> BesidePlugin {
    ready(BesidePlugin::with(scene_for_plugin().await, "--fallback", json!({}), "").await).await
}

/// vcluster's controllers start seconds after the plugin does.
async fn ready(bench: BesidePlugin) -> BesidePlugin {
    bench.plugin.logs_once("these rules are in force").await;
    eventually("the plugin's watches", async || {
        bench.proxies[1].all_seen(|request| request.verb == "watch").len() >= 3
    })
    .await;
    bench
}

/// As a reconcile begins. Returns both pods as vcluster then holds them.
async fn read(plugin: &Plugin, Pair { v, h }: &Pair) -> [Value; 2] {
    [
        plugin.hook("GetVirtual", &v.get().await).await.unwrap(),
        plugin.hook("GetPhysical", &h.get().await).await.unwrap(),
    ]
}

/// As vcluster deletes a pod whose host pod has gone.
async fn delete(plugin: &Plugin, v: &PodRef) {
    plugin.hook("DeleteVirtual", &plugin.hook("GetVirtual", &v.get().await).await.unwrap()).await.unwrap();
    v.delete().await;
}

async fn started_job(bench: &BesidePlugin, name: &str) -> Pair {
    let pair = running_job(bench, name).await;
    read(&bench.plugin, &pair).await;
    assert_eq!(phase(&pair.v).await, "Running");
    pair
}

#[tokio::test]
async fn a_first_status_is_written_inside_the_read_that_follows_the_binding() {
    let bench = plugin_alone().await;
    let pair = bench.unbound_pair(&virtual_pod("web"), |_| {}).await;
    pair.h.patch("kubelet", running("True")).await;
    read(&bench.plugin, &pair).await;
    sleep(3 * SECOND).await;
    assert_eq!(bench.proxies[0].pod_writes(), 0);
    pair.v.bind().await;
    read(&bench.plugin, &pair).await;
    assert_eq!(pair.v.get().await["status"]["podIP"], "198.51.100.7");
}

#[tokio::test]
async fn a_first_status_waits_until_vcluster_has_copied_the_hosts_annotation() {
    let bench = plugin_alone().await;
    let _daemon = bench.leading_daemon(&[]).await;
    let pair @ Pair { v, h } = &bench.custom_pair(&virtual_pod("web"), |_| {}).await;
    let annotation = json!({"metadata": {"annotations": {"example.com/network": "ready"}}});
    h.api.merge(&h.path(), annotation.clone()).await;
    h.patch("kubelet", running("True")).await;
    // vcluster is busy, and has yet to read the pod.
    sleep(3 * SECOND).await;
    read(&bench.plugin, pair).await;
    assert_eq!(phase(v).await, "Pending");
    v.api.merge(&v.path(), annotation).await;
    read(&bench.plugin, pair).await;
    assert_eq!(phase(v).await, "Running");
}

#[tokio::test]
async fn a_final_status_is_written_inside_the_read_and_brings_no_host_condition() {
    let bench = plugin_alone().await;
    let pair @ Pair { v, h } = &started_job(&bench, "job").await;
    v.set("tenant", GATE, "True").await;
    h.set("auditor", "host/only", "True").await;
    let on_h = h.patch("kubelet", success()).await;
    // vcluster's cache lags, so the first write conflicts.
    let outdated = v.get().await;
    v.set("tenant", "example.com/other", "True").await;
    bench.plugin.hook("GetVirtual", &outdated).await.unwrap();
    bench.plugin.hook("GetPhysical", &on_h).await.unwrap();
    let on_v = pair.v.get().await;
    assert_eq!(on_v["status"]["containerStatuses"], on_h["status"]["containerStatuses"]);
    assert_eq!(
        [GATE, "host/only", "Ready"].map(|kind| status_of(&on_v, kind)),
        [Some("True"), None, Some("False")]
    );
}

#[tokio::test]
async fn a_job_that_succeeds_and_goes_while_the_child_hangs_gets_its_end_from_the_next_child() {
    let bench = plugin_alone().await;
    let Pair { v, h } = &started_job(&bench, "job").await;
    // The parent learns of the watch with the next pulse.
    sleep(2 * SECOND).await;
    crate::support::process::signal(bench.plugin.child().await, Signal::STOP);
    h.patch("kubelet", success()).await;
    h.delete().await;
    let on_v = v.get().await;
    eventually("the next child", async || bench.plugin.hook("DeleteVirtual", &on_v).await.is_ok()).await;
    v.until("the final status", |pod| pod["status"]["phase"] == "Succeeded").await;
}

#[tokio::test]
async fn a_final_status_outlasts_a_webhook_that_takes_7s() {
    let bench = plugin_alone().await;
    let pair @ Pair { v, h } = &started_job(&bench, "job").await;
    let (release, released) = tokio::sync::watch::channel(false);
    bench.proxies[0].on_pod_writes(Fault::HoldUntil(released));
    h.patch("kubelet", success()).await;
    let reconcile = async {
        read(&bench.plugin, pair).await;
        phase(v).await
    };
    let meanwhile = async {
        sleep(4 * SECOND).await;
        h.delete().await;
        sleep(3 * SECOND).await;
        release.send_replace(true);
    };
    assert_eq!(tokio::join!(reconcile, meanwhile).0, "Succeeded");
}

#[tokio::test]
async fn no_deletion_is_refused_though_no_status_can_be_written() {
    let bench = plugin_alone().await;
    let pair @ Pair { v, h } = &started_job(&bench, "job").await;
    bench.proxies[0].on_pod_writes(Fault::Answer(500));
    v.api.try_delete(&v.path(), 30).await.unwrap();
    h.api.try_delete(&h.path(), 30).await.unwrap();
    h.patch("kubelet", success()).await;
    read(&bench.plugin, pair).await;
    h.delete().await;
    bench.proxies[1].inject(|_| Some(Fault::Answer(503)));
    delete(&bench.plugin, v).await;
    assert_eq!(v.get().await["metadata"]["deletionGracePeriodSeconds"], 0);
}

/// vcluster's migration from k3s deletes such pods as it starts, and ends at any error.
#[tokio::test]
async fn no_deletion_is_refused_though_the_host_pod_runs() {
    let bench = plugin_alone().await;
    let Pair { v, .. } = running_job(&bench, "job").await;
    let started = v.patch("vcluster", running("True")).await;
    assert_eq!(bench.plugin.hook("DeleteVirtual", &started).await.unwrap(), started);
}

#[tokio::test]
async fn a_final_status_that_vcluster_never_read_is_written_before_the_deletion() {
    let bench = plugin_alone().await;
    let (done, cut_short) = (started_job(&bench, "done").await, started_job(&bench, "cut-short").await);
    done.h.patch("kubelet", success()).await;
    cut_short.h.api.try_delete(&cut_short.h.path(), 30).await.unwrap();
    cut_short.h.patch("kubelet", terminated()).await;
    tokio::join!(done.h.delete(), cut_short.h.delete());
    sleep(SECOND).await;

    bench.plugin.hook("DeleteVirtual", &done.v.get().await).await.unwrap();
    assert_eq!(phase(&done.v).await, "Succeeded");
    delete(&bench.plugin, &cut_short.v).await;
    let ended = cut_short.v.shows("DisruptionTarget", "True").await;
    assert_eq!([&ended["status"]["phase"], exit_code(&ended)], [&json!("Failed"), &json!(143)]);
}

#[tokio::test]
async fn a_final_status_outlasts_a_burst_of_writes_before_the_deletion() {
    let bench = plugin_alone().await;
    let Pair { v, h } = &started_job(&bench, "job").await;
    h.patch("kubelet", success()).await;
    h.delete().await;
    sleep(SECOND).await;
    let (hold, mut held) = tokio::sync::mpsc::unbounded_channel();
    bench.proxies[0].inject(move |request| {
        let (release, released) = tokio::sync::watch::channel(false);
        (request.is_pod_write() && hold.send(release).is_ok()).then_some(Fault::HoldUntil(released))
    });
    let deletion = async {
        bench.plugin.hook("DeleteVirtual", &v.get().await).await.unwrap();
        assert_eq!(phase(v).await, "Succeeded");
    };
    // The tenant gets in before each of the plugin's first eight writes.
    let tenant = async {
        for writes_left in (0..8).rev() {
            let release = held.recv().await.unwrap();
            v.set("tenant", &format!("example.com/burst-{writes_left}"), "True").await;
            if writes_left == 0 {
                bench.proxies[0].heal();
            }
            release.send_replace(true);
        }
    };
    tokio::join!(deletion, tenant);
}

#[tokio::test]
async fn a_stranded_pod_is_ended_after_its_deletion() {
    let bench = plugin_alone().await;
    let Pair { v, h } = started_job(&bench, "job").await;
    h.delete().await;
    sleep(BETWEEN_DELETIONS).await;
    delete(&bench.plugin, &v).await;
    assert_eq!(v.shows("DisruptionTarget", "True").await["status"]["phase"], "Failed");
}

#[tokio::test]
async fn a_pod_that_is_made_again_under_its_name_gets_nothing_of_the_first_ones() {
    let bench = plugin_alone().await;
    let first = bench.pair("web").await;
    read(&bench.plugin, &first).await;
    first.h.patch("kubelet", success()).await;
    tokio::join!(first.h.delete(), first.v.delete());
    let (v, stored) = bench.virtual_only(&virtual_pod("web")).await;
    bench.plugin.hook("DeleteVirtual", &stored).await.unwrap();
    sleep(2 * SECOND).await;
    assert_eq!(v.get().await, stored);
}

#[tokio::test]
async fn a_copy_of_the_host_pod_for_debugging_is_not_followed() {
    let bench = plugin_alone().await;
    let _daemon = bench.leading_daemon(&[]).await;
    let name_itself = |h: &mut Value| {
        h["metadata"]["annotations"]["vcluster.loft.sh/object-host-name"] = h["metadata"]["name"].clone();
    };
    let pair = bench.custom_pair(&job_pod("job"), name_itself).await;
    let h = pair.h.patch("kubelet", running("True")).await;
    read(&bench.plugin, &pair).await;
    sleep(SECOND).await;

    let metadata = json!({"name": "debug", "labels": h["metadata"]["labels"], "annotations": h["metadata"]["annotations"]});
    let copy = bench.host_only(&json!({"metadata": metadata, "spec": h["spec"]})).await;
    let finished = copy.patch("kubelet", success()).await;
    assert_eq!(bench.plugin.hook("GetPhysical", &finished).await.unwrap()["status"], finished["status"]);
    copy.delete().await;
    round_trip(&pair, "False").await;
    sleep(2 * SECOND).await;
    assert_eq!(phase(&pair.v).await, "Running");
}

#[tokio::test]
async fn a_job_completes_though_its_host_pod_is_removed_and_the_first_writes_fail() {
    let mut scene = scene_for_plugin().await;
    let _controllers = scene.spoil().virt.start_controller_manager("job").unwrap();
    let bench = ready(BesidePlugin::with(scene, "", json!({}), "").await).await;
    let mut template = job_pod("");
    template["metadata"] = json!({});
    let jobs = format!("/apis/batch/v1/namespaces/{}/jobs", bench.namespace);
    bench
        .virt
        .create(
            &jobs,
            json!({"metadata": {"name": "job"}, "spec": {"template": template, "backoffLimit": 0}}),
        )
        .await;
    let v =
        within(60 * SECOND, "its pod", async || bench.virt.items(&bench.virtual_pods()).await.pop()).await;
    let mut on_host = host_pod(&v);
    on_host["metadata"]["labels"] = json!({"vcluster.loft.sh/managed-by": VCLUSTER});
    let pair = Pair { v: PodRef::of(&bench.virt, &v), h: bench.host_only(&on_host).await };

    bench.proxies[0].on_pod_writes(Fault::Answer(500));
    pair.h.patch("kubelet", success()).await;
    let [held, _] = read(&bench.plugin, &pair).await;
    pair.h.delete().await;
    bench.proxies[0].heal();
    bench.plugin.hook("DeleteVirtual", &held).await.unwrap();
    assert_eq!(phase(&pair.v).await, "Succeeded");
    pair.v.delete().await;
    let job = format!("{jobs}/job");
    eventually("the Job to complete", async || {
        status_of(&bench.virt.get(&job).await, "Complete") == Some("True")
    })
    .await;
}

#[tokio::test]
async fn the_end_of_a_deleted_host_pod_waits_until_vcluster_has_deleted_the_virtual_pod() {
    let bench = plugin_alone().await;
    let pair @ Pair { v, h } = &started_job(&bench, "job").await;
    h.api.try_delete(&h.path(), 600).await.unwrap();
    h.patch("kubelet", success()).await;
    let [held, _] = read(&bench.plugin, pair).await;
    bench.plugin.hook("DeleteVirtual", &held).await.unwrap();
    assert_eq!(phase(v).await, "Running");

    v.api.try_delete(&v.path(), 600).await.unwrap();
    read(&bench.plugin, pair).await;
    v.until("the final status", |pod| pod["status"]["phase"] == "Succeeded").await;
}

#[tokio::test]
async fn every_reply_can_be_decoded_whatever_time_a_tenant_has_stored() {
    let bench = plugin_alone().await;
    let beside_another = Plugin::beside_another(BINARY).await;
    for (name, time) in [("late", "9999-12-31T23:59:59-01:00"), ("early", "0000-01-01T00:00:00+01:00")] {
        let pair = bench.pair(name).await;
        let odd = json!({"type": GATE, "status": "True", "lastTransitionTime": time});
        let stored = pair.v.patch("tenant", json!({"conditions": [odd]})).await;
        assert_ne!(text(&find(&stored, GATE).unwrap()["lastTransitionTime"]).find('-'), Some(4));
        // Twice, since the plugin has a shorter way for a version that it knows. `hook` fails as Go would.
        for plugin in [&bench.plugin, &bench.plugin, &beside_another] {
            let [v, h] = read(plugin, &pair).await;
            assert_eq!(v["status"], h["status"]);
            plugin.hook("UpdateVirtual", &v).await.unwrap();
        }
        pair.h.delete().await;
        for plugin in [&bench.plugin, &beside_another] {
            plugin.hook("DeleteVirtual", &stored).await.unwrap();
        }
    }
}

#[tokio::test]
async fn vcluster_finds_no_resize_in_a_limit_ranges_defaults_and_its_updates_keep_them() {
    let bench = plugin_alone().await;
    let limits = json!([{"type": "Container", "default": {"cpu": "1", "ephemeral-storage": "1Gi"}}]);
    let ranges = format!("/api/v1/namespaces/{}/limitranges", bench.host_namespace);
    bench.host.create(&ranges, json!({"metadata": {"name": "defaults"}, "spec": {"limits": limits}})).await;
    let resources = |pod: &Value| pod["spec"]["containers"][0]["resources"].clone();
    let mut bare = virtual_pod("bare");
    bare["spec"]["containers"][0]["resources"] = json!({});
    for pod in [virtual_pod("web"), bare] {
        let pair = bench.custom_pair(&pod, |_| {}).await;
        let stored = pair.h.get().await;
        assert_eq!(resources(&stored)["limits"]["cpu"], "1");
        let [v, mut h] = read(&bench.plugin, &pair).await;
        assert_eq!(resources(&h), resources(&v));

        h["metadata"]["labels"]["new"] = "label".into();
        let sent = bench.plugin.hook("UpdatePhysical", &h).await.unwrap();
        let updated =
            bench.host.call(http::Method::PUT, &pair.h.path(), "application/json", &sent).await.unwrap();
        assert_eq!(
            [&updated["spec"], &updated["metadata"]["labels"]["new"]],
            [&stored["spec"], &json!("label")]
        );

        let mut resized = v;
        resized["spec"]["containers"][0]["resources"]["limits"]["cpu"] = "2".into();
        resized["metadata"]["resourceVersion"] = u32::MAX.to_string().into();
        bench.plugin.hook("GetVirtual", &resized).await.unwrap();
        assert_eq!(resources(&bench.plugin.hook("GetPhysical", &updated).await.unwrap()), resources(&stored));
    }
}
