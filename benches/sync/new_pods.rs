//! Starts pods in a real vcluster, and plays the host's scheduler and kubelets for them.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{
    changes::{between, events},
    support::pods::{Pair, PodRef, Site, running, status_of, text, virtual_pod},
};

/// As many as a controller and the kubelets may have under way.
const AT_ONCE: usize = 16;

/// One pod for each name, on its node. Returns the time until the last was Ready and had its node in the vcluster.
pub async fn start(site: &Site, nodes_by_name: HashMap<String, String>) -> (Vec<Pair>, Duration) {
    let host_events = events(&site.host, site.host_pods()).await;
    let virtual_events = events(&site.virt, site.virtual_pods()).await;
    let (count, began) = (nodes_by_name.len(), Instant::now());
    let create = stream::iter(nodes_by_name.keys()).for_each_concurrent(AT_ONCE, async |name| {
        site.virtual_only(&virtual_pod(name)).await;
    });
    let added = host_events.filter(|line| std::future::ready(between(line, r#""type":""#) == Some("ADDED")));
    let run = added.take(count).map(async |line| {
        let pod = object(&line);
        let annotation =
            |key| text(&pod["metadata"]["annotations"][format!("vcluster.loft.sh/object-{key}")]);
        let [namespace, name, uid] = ["namespace", "name", "uid"].map(|key| annotation(key).to_owned());
        let h = PodRef::of(&site.host, &pod);
        let binding = json!({"metadata": {"name": h.name}, "target": {"name": nodes_by_name[&name]}});
        site.host.create(&format!("{}/binding", h.path()), binding).await;
        h.patch("kubelet", running("True")).await;
        Pair { v: PodRef { api: site.virt.clone(), namespace, name, uid }, h }
    });
    let ready = async {
        let (mut waiting, mut lines) = (nodes_by_name.clone(), std::pin::pin!(virtual_events));
        while !waiting.is_empty() {
            let pod = object(&lines.next().await.unwrap());
            if status_of(&pod, "Ready") == Some("True") && pod["spec"]["nodeName"].is_string() {
                waiting.remove(text(&pod["metadata"]["name"]));
            }
        }
        began.elapsed()
    };
    let all = async { tokio::join!(create, run.buffer_unordered(AT_ONCE).collect(), ready) };
    let ((), pairs, took) =
        tokio::time::timeout(crate::PATIENCE, all).await.expect("a pod never became Ready");
    (pairs, took)
}

fn object(event: &str) -> Value {
    serde_json::from_str::<Value>(event).unwrap()["object"].take()
}
