//! Starts pods in a real vcluster, and plays the host's scheduler and kubelets for them.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{
    changes::events,
    support::pods::{Pair, PodRef, Site, running, status_of, text},
};

/// As many as a controller and the kubelets may have under way.
const AT_ONCE: usize = 16;
const PATIENCE: Duration = Duration::from_secs(600);

pub struct Started {
    pub pairs: Vec<Pair>,
    /// Until the last was Ready and had its node in the vcluster.
    pub took: Duration,
    /// How often a host pod lost the status that its kubelet had written.
    pub lost: u32,
}

/// One pod for each name, on its node.
pub async fn start(site: &Site, nodes_by_name: HashMap<String, String>, pod: fn(&str) -> Value) -> Started {
    let host_events = events(&site.host, site.host_pods()).await;
    let virtual_events = events(&site.virt, site.virtual_pods()).await;
    let (pairs, lost, began) = (RefCell::new(Vec::new()), Cell::new(0), Instant::now());
    let create = stream::iter(nodes_by_name.keys()).for_each_concurrent(AT_ONCE, async |name| {
        site.virtual_only(&pod(name)).await;
    });
    let run = host_events.for_each_concurrent(AT_ONCE, async |line| {
        let event: Value = serde_json::from_str(&line).unwrap();
        let pod = &event["object"];
        let h = PodRef::of(&site.host, pod);
        if event["type"] == "ADDED" {
            let v = virtual_side(site, pod);
            let binding = json!({"metadata": {"name": h.name}, "target": {"name": nodes_by_name[&v.name]}});
            pairs.borrow_mut().push(Pair { v, h: h.clone() });
            site.host.create(&format!("{}/binding", h.path()), binding).await;
            h.patch("kubelet", running("True")).await;
        } else if pod["status"]["phase"] == "Running" && !is_ready(pod) {
            // Stock vcluster can overwrite it. A real kubelet would take seconds to notice.
            lost.set(lost.get() + 1);
            h.patch("kubelet", running("True")).await;
        }
    });
    let ready = async {
        let (mut waiting, mut lines) = (nodes_by_name.clone(), std::pin::pin!(virtual_events));
        while !waiting.is_empty() {
            let event: Value = serde_json::from_str(&lines.next().await.unwrap()).unwrap();
            let pod = &event["object"];
            if is_ready(pod) && pod["spec"]["nodeName"].is_string() {
                waiting.remove(text(&pod["metadata"]["name"]));
            }
        }
        began.elapsed()
    };
    let ((), took) = tokio::select! {
        done = futures::future::join(create, ready) => done,
        _ = tokio::time::timeout(PATIENCE, run) => panic!("a pod never became Ready"),
    };
    Started { pairs: pairs.into_inner(), took, lost: lost.get() }
}

fn virtual_side(site: &Site, host_pod: &Value) -> PodRef {
    let annotations = &host_pod["metadata"]["annotations"];
    let [namespace, name, uid] = ["namespace", "name", "uid"]
        .map(|key| text(&annotations[format!("vcluster.loft.sh/object-{key}")]).to_owned());
    PodRef { api: site.virt.clone(), namespace, name, uid }
}

fn is_ready(pod: &Value) -> bool {
    status_of(pod, "Ready") == Some("True")
}
