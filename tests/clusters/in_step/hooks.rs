//! The plugin's part, with no writer at all.

use std::time::Instant;

use tonic::Code;

use super::{job_pod, phase, running_job, success};
use crate::{
    fallback::bench::{Bench, scene},
    scene::*,
    support::plugin::Plugin,
};

async fn plugin_alone() -> Bench {
    Bench::with(scene().await, "", json!({}), "").await
}

/// As a reconcile begins. Returns both pods as vcluster then holds them.
async fn read(plugin: &Plugin, Pair { v, h }: &Pair) -> [Value; 2] {
    [
        plugin.hook("GetVirtual", &v.get().await).await.unwrap(),
        plugin.hook("GetPhysical", &h.get().await).await.unwrap(),
    ]
}

async fn may_delete(plugin: &Plugin, v: &Value) -> bool {
    let reply = plugin.hook("DeleteVirtual", v).await;
    assert!(reply.as_ref().err().is_none_or(|error| error.code() == Code::Aborted), "{reply:?}");
    reply.is_ok()
}

#[tokio::test]
async fn vcluster_cannot_delete_a_pod_whose_host_pod_it_has_yet_to_see() {
    let bench = plugin_alone().await;
    let mut pod = virtual_pod("web");
    pod["spec"]["nodeName"] = "n1".into();
    let pair = bench.custom_pair(&pod, |_| {}).await;
    let started = pair.v.patch("pod-status-syncer", running("True")).await;
    assert!(!may_delete(&bench.plugin, &started).await);

    pair.h.delete().await;
    for code in [503, 401, 403] {
        bench.proxies[1].inject(move |_| Some(Fault::Answer(code)));
        assert!(!may_delete(&bench.plugin, &started).await, "the host answers {code}");
    }
    bench.proxies[1].heal();
    assert!(may_delete(&bench.plugin, &started).await);
}

#[tokio::test]
async fn a_final_status_arrives_within_3s_and_brings_no_custom_condition() {
    let bench = plugin_alone().await;
    let pair @ Pair { v, h } = &running_job(&bench, "job").await;
    v.set("tenant", GATE, "True").await;
    h.set("auditor", "host/only", "True").await;
    let on_h = h.patch("kubelet", success()).await;
    let started = Instant::now();
    read(&bench.plugin, pair).await;
    let on_v = v.until("the final status", |pod| pod["status"]["phase"] == "Succeeded").await;
    assert!((SECOND..3 * SECOND).contains(&started.elapsed()), "{:?}", started.elapsed());
    assert_eq!(on_v["status"]["containerStatuses"], on_h["status"]["containerStatuses"]);
    assert_eq!(
        [GATE, "host/only", "Ready"].map(|kind| status_of(&on_v, kind)),
        [Some("True"), None, Some("False")]
    );
    assert_eq!(h.get().await, on_h);
}

#[tokio::test]
async fn a_final_status_that_a_writer_brings_costs_the_plugin_no_request() {
    let bench = plugin_alone().await;
    let pair = running_job(&bench, "job").await;
    let unfinished = pair.v.get().await;
    let on_h = pair.h.patch("kubelet", success()).await;
    let finished = pair.v.patch("pod-status-syncer", success()).await;
    for (hook, pod) in [("GetVirtual", &unfinished), ("GetPhysical", &on_h), ("GetVirtual", &finished)] {
        bench.plugin.hook(hook, pod).await.unwrap();
    }
    sleep(2 * SECOND).await;
    assert_eq!(bench.proxies.each_ref().map(|proxy| proxy.seen(|_| true).len()), [0, 0]);
}

#[tokio::test]
async fn a_job_completes_though_its_host_pod_is_removed_and_the_first_writes_fail() {
    let mut scene = scene().await;
    let _controllers = scene.spoil().virt.start_controller_manager("job").unwrap();
    let bench = Bench::with(scene, "", json!({}), "").await;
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
    assert!(!may_delete(&bench.plugin, &held).await);
    bench.proxies[0].heal();
    assert!(may_delete(&bench.plugin, &held).await);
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
    let pair @ Pair { v, h } = &running_job(&bench, "job").await;
    h.api.try_delete(&h.path(), 600).await.unwrap();
    h.patch("kubelet", success()).await;
    let [held, _] = read(&bench.plugin, pair).await;
    eventually("the deletion to pass", async || may_delete(&bench.plugin, &held).await).await;
    assert_eq!(phase(v).await, "Pending");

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
            plugin.hook("UpdateVirtual", &stored).await.unwrap();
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
