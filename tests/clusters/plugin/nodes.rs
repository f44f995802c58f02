//! The plugin's hook on Nodes, with this test in vcluster's place.

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::StreamExt;

use crate::{
    scene::*,
    support::plugin::{Mutate, Mutated, Plugin, Text, as_go_sends},
};

async fn plugin(scene: &mut Scene, mut values: Value) -> Plugin {
    let lab = scene.lab();
    let kubeconfigs = [&lab.virt, &lab.host]
        .map(|server| std::fs::read_to_string(server.write_kubeconfig("admin", "")).unwrap());
    values["name"] = VCLUSTER.into();
    let init = json!({"currentNamespace": scene.host_namespace, "config": BASE64_STANDARD.encode(values.to_string())});
    Plugin::launch(BINARY, "", Some(kubeconfigs), init, "").await
}

async fn read(plugin: &Plugin, node: &Value) -> String {
    let (kind, object, hook) = ("Node".into(), as_go_sends(node), "GetVirtual".into());
    let request = Mutate { api_version: "v1".into(), kind, object, hook };
    let reply: Mutated = plugin.call("/pluginv2.Plugin/Mutate", request).await.unwrap();
    reply.object
}

async fn is_spared(plugin: &Plugin, node: &Value) -> bool {
    read(plugin, node).await.contains("vcluster.loft.sh/controlled-by")
}

#[tokio::test]
async fn only_fake_nodes_are_hooked_and_only_where_the_label_cannot_get_out() {
    let mut scene = Scene::new().await;
    for (values, expected) in [
        (json!({}), json!(["GetVirtual", "UpdateVirtual"])),
        (json!({"sync": {"fromHost": {"nodes": {"enabled": true}}}}), Value::Null),
        (json!({"integrations": {"metricsServer": {"enabled": true}}}), Value::Null),
        (json!({"privateNodes": {"enabled": true}}), Value::Null),
    ] {
        let plugin = plugin(&mut scene, values.clone()).await;
        let Text(config) = plugin.call("/pluginv2.Plugin/GetPluginConfig", ()).await.unwrap();
        let config: Value = config.parse().unwrap();
        let on_nodes = config["clientHooks"].as_array().unwrap().iter().find(|hook| hook["kind"] == "Node");
        assert_eq!(on_nodes.unwrap_or(&Value::Null)["types"], expected, "{values}");
    }
}

#[tokio::test]
async fn a_spared_node_with_a_time_out_of_range_can_be_decoded() {
    let mut scene = Scene::new().await;
    let plugin = plugin(&mut scene, json!({})).await;
    let pair = scene.custom_pair(&virtual_pod("web"), |h| h["spec"]["nodeName"] = "n1".into()).await;
    plugin.hook("GetPhysical", &pair.h.get().await).await.unwrap();
    let node = json!({"metadata": {"name": "n1"}, "status": {"addresses": [{"address": "192.0.2.1"}],
        "conditions": [{"lastHeartbeatTime": "10000-01-01T00:59:59Z"}]}});
    eventually("a spared reconcile", async || is_spared(&plugin, &node).await).await;
    assert!(read(&plugin, &node).await.contains("9999-12-31T23:59:59Z"));
}

#[tokio::test]
async fn a_node_that_was_emptied_unseen_is_touched_and_one_that_has_gone_is_not_made_again() {
    let mut scene = Scene::new().await;
    let plugin = plugin(&mut scene, json!({})).await;
    let (mut nodes, status) =
        (Vec::new(), json!({"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}));
    for name in ["gone", "stays"].map(|name| format!("{}-{name}", scene.namespace)) {
        let node = scene
            .virt
            .create(
                "/api/v1/nodes",
                json!({"metadata": {"name": name, "labels": {"a": "b"}}, "status": status}),
            )
            .await;
        let pair = scene.custom_pair(&virtual_pod(&name), |h| h["spec"]["nodeName"] = json!(name)).await;
        plugin.hook("GetPhysical", &pair.h.get().await).await.unwrap();
        eventually("a spared reconcile", async || is_spared(&plugin, &node).await).await;
        pair.v.delete().await;
        nodes.push((format!("/api/v1/nodes/{name}"), node));
    }
    let [(gone, _), (stays, before)] = &nodes[..] else { unreachable!() };
    scene.virt.delete(gone).await;

    let query = format!("/api/v1/nodes?fieldSelector=metadata.name={}&", text(&before["metadata"]["name"]));
    let events = scene.virt.watch(&query, text(&before["metadata"]["resourceVersion"])).await.unwrap();
    let touches = tokio::time::timeout(120 * SECOND, events.take(2).count()).await.unwrap();
    let mut after = scene.virt.get(stays).await;
    after["metadata"]["resourceVersion"] = before["metadata"]["resourceVersion"].clone();
    assert_eq!((touches, &after), (2, before));
    assert!(!is_spared(&plugin, before).await && scene.virt.try_get(gone).await.is_err());
}
