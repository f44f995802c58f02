//! The plugin as a process, through its handshake and gRPC.

use tonic::Code;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse};

use crate::{
    scene::*,
    support::{
        plugin::{Mutate, Mutated, Plugin, Text},
        process::signal,
    },
};

const NO_MANAGED_FIELDS: &str = r#"{"metadata":{"managedFields":null}}"#;

fn pod(uid: &str, version: u32) -> Value {
    let mut pod = virtual_pod("web");
    pod["metadata"]["uid"] = uid.into();
    pod["metadata"]["resourceVersion"] = version.to_string().into();
    pod["status"] = running("True");
    pod["status"]["qosClass"] = "Burstable".into();
    pod["status"]["future"] = json!({"a": 1});
    pod
}

#[tokio::test]
async fn it_registers_its_hooks_and_answers_the_probe() {
    let plugin = Plugin::start(BINARY).await;
    let check = HealthCheckRequest { service: "plugin".into() };
    let health: HealthCheckResponse = plugin.call("/grpc.health.v1.Health/Check", check).await.unwrap();
    assert_eq!(health.status().as_str_name(), "SERVING");
    plugin.call::<(), ()>("/pluginv2.Plugin/SetLeader", ()).await.unwrap();
    let unknown = plugin.call::<(), ()>("/plugin.GRPCStdio/StreamStdio", ()).await;
    assert_eq!(unknown.unwrap_err().code(), Code::Unimplemented);

    let Text(config) = plugin.call("/pluginv2.Plugin/GetPluginConfig", ()).await.unwrap();
    let hooks = ["GetVirtual", "GetPhysical", "UpdateVirtual", "UpdatePhysical", "DeleteVirtual"];
    let expected = json!({"clientHooks": [{"apiVersion": "v1", "kind": "Pod", "types": hooks}],
        "interceptors": {"pod-status-syncer": [{"nonResourceURLs": ["/pod-status-syncer/handover"], "verbs": ["get"]}]}});
    assert_eq!(serde_json::from_str::<Value>(&config).unwrap(), expected);
    let probe = Api::plain(&format!("http://127.0.0.1:{}", plugin.port));
    assert_eq!(probe.get("/pod-status-syncer/handover").await["fallback"], false);
}

#[tokio::test]
async fn a_host_pod_shows_its_virtual_pods_status_and_writes_get_the_true_one_back() {
    let plugin = Plugin::start(BINARY).await;
    let mut v = pod("v", 7);
    (v["metadata"]["namespace"], v["status"]) =
        ("ns".into(), json!({"phase": "Pending", "reason": "Virtual"}));
    let mut h = pod("u", 7);
    h["metadata"]["annotations"] = host_pod(&v)["metadata"]["annotations"].take();
    for (side, mut stored) in [("Virtual", v.clone()), ("Physical", h)] {
        let (get, update) = (format!("Get{side}"), format!("Update{side}"));
        let mut seen = plugin.hook(&get, &stored).await.unwrap();
        assert_eq!([&seen["status"], &seen["spec"]], [&v["status"], &stored["spec"]]);
        // Reading what we showed must not replace the truth.
        plugin.hook(&get, &seen).await.unwrap();

        let forged = json!({"phase": "Failed", "reason": "Forged", "observedGeneration": 9, "future": {"b": 2},
            "conditions": [{"type": "Ready", "status": "False", "reason": "Forged"}]});
        for status in [seen["status"].clone(), forged] {
            seen["status"] = status;
            for pod in [&mut seen, &mut stored] {
                pod["metadata"]["labels"]["new"] = "label".into();
            }
            assert_eq!(plugin.hook(&update, &seen).await.unwrap(), stored);
        }

        let mut pending = pod("u", 8);
        pending["status"] = json!({"phase": "Pending"});
        plugin.hook(&get, &pending).await.unwrap();
        assert_eq!(plugin.hook(&update, &pod("u", 8)).await.unwrap(), pending);
    }
}

#[tokio::test]
async fn a_reply_is_short_unless_another_plugin_is_in_the_chain() {
    let mut v = pod("v", 7);
    (v["metadata"]["namespace"], v["status"]) = ("ns".into(), json!({"phase": "Pending"}));
    let mut h = pod("u", 7);
    h["metadata"]["annotations"] = host_pod(&v)["metadata"]["annotations"].take();
    for (plugin, unchanged, members) in [
        (Plugin::start(BINARY).await, Some(NO_MANAGED_FIELDS), &["metadata", "status"][..]),
        (Plugin::beside_another(BINARY).await, None, &["metadata", "spec", "status"]),
    ] {
        for _ in 0..2 {
            let reply = plugin.mutate("GetVirtual", v.to_string()).await.unwrap();
            assert_eq!(reply.mutated.then_some(&*reply.object), unchanged);
        }
        let reply = plugin.mutate("GetPhysical", h.to_string()).await.unwrap();
        let reply: serde_json::Map<_, _> = serde_json::from_str(&reply.object).unwrap();
        assert_eq!(reply.keys().collect::<Vec<_>>(), members);
        assert_eq!(plugin.hook("GetPhysical", &h).await.unwrap()["status"], v["status"]);
    }
}

#[tokio::test]
async fn vclusters_update_does_not_conflict_with_a_status_write_but_does_with_an_edit() {
    let scene = Scene::new().await;
    let kubeconfigs = ["virtual", "host"].map(|name| std::fs::read_to_string(scene.file(name)).unwrap());
    let plugin = Plugin::with_credentials(BINARY, Some(kubeconfigs)).await;
    let Pair { v, h } = scene.pair("web").await;
    for (side, pod) in [("Virtual", &v), ("Physical", &h)] {
        let update = async |meanwhile: &str| {
            let mut held = plugin.hook(&format!("Get{side}"), &pod.get().await).await.unwrap();
            held["metadata"]["labels"]["by"] = "vcluster".into();
            let written = pod.set("someone", "meanwhile", meanwhile).await;
            if meanwhile == "Edited" {
                pod.api.merge(&pod.path(), json!({"metadata": {"labels": {"by": "tenant"}}})).await;
            }
            let sent = plugin.hook(&format!("Update{side}"), &held).await.unwrap();
            (written, pod.api.call(http::Method::PUT, &pod.path(), "application/json", &sent).await)
        };
        let (written, stored) = update("True").await;
        let stored = stored.unwrap();
        assert_eq!(
            [&stored["status"], &stored["metadata"]["labels"]["by"]],
            [&written["status"], &json!("vcluster")]
        );
        assert!(stored["metadata"]["managedFields"].to_string().contains("someone"));
        assert_eq!(update("Edited").await.1.unwrap_err().0, 409);
    }

    let before = h.get().await;
    let sent =
        plugin.hook("UpdatePhysical", &plugin.hook("GetPhysical", &before).await.unwrap()).await.unwrap();
    let stored = h.api.call(http::Method::PUT, &h.path(), "application/json", &sent).await.unwrap();
    assert_eq!((&sent["metadata"]["managedFields"], &stored), (&Value::Null, &before));

    scene.virt_proxy.inject(|_| Some(Fault::Hang));
    let held = plugin.hook("GetVirtual", &v.get().await).await.unwrap();
    for _ in 0..2 {
        assert_eq!(plugin.hook("UpdateVirtual", &held).await.unwrap(), held);
    }
    let log = plugin.parent.log();
    assert!(log.matches("cannot read a pod").count() == 1 && !log.contains("syncer-token"), "{log}");
}

#[tokio::test]
async fn a_write_whose_true_status_is_unknown_fails() {
    let plugin = Plugin::start(BINARY).await;
    plugin.hook("GetVirtual", &pod("u", 7)).await.unwrap();
    for (hook, uid, version) in
        [("UpdateVirtual", "u", 8), ("UpdateVirtual", "other", 7), ("UpdatePhysical", "u", 7)]
    {
        assert_eq!(plugin.hook(hook, &pod(uid, version)).await.unwrap_err().code(), Code::Aborted);
    }
}

#[tokio::test]
async fn malformed_input_fails_only_an_update_and_is_never_quoted() {
    let plugin = Plugin::start(BINARY).await;
    let mut numeric = pod("u", 1);
    numeric["status"] = SECRET.into();
    let inputs = [
        String::new(),
        "null".into(),
        "{}".into(),
        "[".repeat(100_000),
        numeric.to_string(),
        pod("", 1).to_string(),
    ];
    for input in inputs {
        let error = plugin.mutate("UpdatePhysical", input.clone()).await.unwrap_err();
        assert!(error.code() == Code::InvalidArgument && !error.message().contains(SECRET), "{error}");
        for hook in ["GetVirtual", "GetPhysical", "DeleteVirtual"] {
            let reply = plugin.mutate(hook, input.clone()).await.unwrap().object;
            assert!(["", "{}", NO_MANAGED_FIELDS].contains(&&*reply), "{reply}");
        }
    }
    let error =
        plugin.call::<_, ()>("/pluginv2.Plugin/Initialize", Text(format!(r#"{{"port": "{SECRET}"}}"#))).await;
    assert!(!error.unwrap_err().message().contains(SECRET));

    let service = Mutate {
        api_version: "v1".into(),
        kind: "Service".into(),
        object: "{".into(),
        hook: "GetVirtual".into(),
    };
    assert!(!plugin.call::<_, Mutated>("/pluginv2.Plugin/Mutate", service).await.unwrap().mutated);
    let mut huge = pod("u", 2);
    huge["status"]["message"] = "<".repeat(9 << 20).into();
    plugin.hook("GetVirtual", &huge).await.unwrap();
    assert_eq!(plugin.hook("UpdateVirtual", &pod("u", 2)).await.unwrap()["status"], huge["status"]);
    assert_eq!(plugin.logged(""), plugin.logged("credentials"), "this plugin has no credentials");
    assert!(!plugin.parent.log().contains(SECRET));
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn memory_is_bounded_under_churn_and_what_it_forgot_fails() {
    let plugin = Plugin::start(BINARY).await;
    let template = json!({"metadata": {"uid": "UID", "resourceVersion": "1"}, "spec": {}, "status": {"message": "x".repeat(64 << 10)}});
    let template = template.to_string();
    let numbered = |number: u32| template.replacen("UID", &number.to_string(), 1);
    let child = plugin.child().await;
    let resident = || crate::support::process::memory_kib(child, "VmRSS");
    let before = resident();
    for number in 0..2000 {
        plugin.mutate("GetVirtual", numbered(number)).await.unwrap();
    }
    assert!(
        resident() < before + (20 << 10),
        "from {before} to {} KiB, with 125 MiB of statuses",
        resident()
    );
    assert_eq!(plugin.mutate("UpdateVirtual", numbered(0)).await.unwrap_err().code(), Code::Aborted);
    assert!(plugin.mutate("UpdateVirtual", numbered(1999)).await.unwrap().mutated);
}

async fn ended(pid: u32) {
    let command_line = || std::fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    eventually("a process to end", async || command_line().is_empty()).await;
}

#[tokio::test]
async fn it_exits_with_vcluster_or_when_asked() {
    let mut orphan = Plugin::start(BINARY).await;
    let child = orphan.child().await;
    orphan.parent.signal(Signal::KILL);
    orphan.parent.exited().await;
    tokio::join!(ended(orphan.pid()), ended(child));
    assert!(!orphan.socket.exists());

    let mut asked = Plugin::start(BINARY).await;
    let child = asked.child().await;
    // Like go-plugin's own servers, it may be gone before it has answered.
    asked.call::<(), ()>("/plugin.GRPCController/Shutdown", ()).await.ok();
    assert!(asked.parent.exited().await.success() && !asked.socket.exists());
    ended(child).await;
}

#[tokio::test]
async fn a_child_that_is_killed_or_hangs_is_replaced_however_often() {
    let plugin = Plugin::start(BINARY).await;
    let probe = Api::plain(&format!("http://127.0.0.1:{}", plugin.port));
    for how in [Signal::KILL, Signal::STOP, Signal::TERM] {
        let child = plugin.child().await;
        signal(child, how);
        ended(child).await;
        eventually("a hook", async || {
            plugin.mutate("GetVirtual", pod("u", 1).to_string()).await.is_ok_and(|reply| reply.mutated)
        })
        .await;
        eventually("the probe", async || probe.try_get("/pod-status-syncer/handover").await.is_ok()).await;
    }
    assert_eq!(plugin.logged("the plugin has stopped, and is started again").len(), 3);
}

#[tokio::test]
async fn a_pause_of_the_whole_container_kills_nothing_and_the_child_outlives_its_parent() {
    let plugin = Plugin::start(BINARY).await;
    let (parent, child) = (plugin.pid(), plugin.child().await);
    for order in [[parent, child], [child, parent]] {
        order.into_iter().for_each(|pid| signal(pid, Signal::STOP));
        sleep(7 * SECOND).await;
        order.into_iter().for_each(|pid| signal(pid, Signal::CONT));
        sleep(2 * SECOND).await;
        assert_eq!(plugin.child().await, child);
    }
    signal(parent, Signal::KILL);
    sleep(2 * SECOND).await;
    plugin.hook("GetVirtual", &pod("u", 1)).await.unwrap();
}

/// vcluster's own manifests are applied through the hooks. Go replaces a map with the reply, where it merges into a struct.
#[tokio::test]
async fn an_unstructured_object_is_never_answered_with_a_part_of_it() {
    let plugin = Plugin::start(BINARY).await;
    let mut pod = pod("u", 1);
    (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
    let only_a_name =
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "old", "namespace": "a"}});
    for object in [pod, only_a_name] {
        for hook in ["GetVirtual", "GetPhysical", "DeleteVirtual"] {
            assert!(!plugin.mutate(hook, object.to_string()).await.unwrap().mutated, "{hook} of {object}");
        }
    }
}
