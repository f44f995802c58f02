//! The reads of vcluster's pod syncer: after each change of either pod, the virtual pod and then the host pod.

use std::collections::BTreeMap;

use futures::StreamExt;
use tokio::task::JoinHandle;

use crate::{scene::*, support::plugin::PluginClient};

pub struct Reconciler(JoinHandle<()>);

impl Reconciler {
    pub fn start(plugin: &PluginClient, site: &Site) -> Self {
        Self(tokio::spawn(reconcile(plugin.clone(), site.clone())))
    }
}

impl Drop for Reconciler {
    fn drop(&mut self) {
        self.0.abort();
    }
}

async fn reconcile(plugin: PluginClient, site: Site) {
    let host_pods = "/api/v1/pods?labelSelector=vcluster.loft.sh/managed-by&";
    let virt = site.virt.watch("/api/v1/pods?", "0").await.unwrap().map(|line| (0, line));
    let host = site.host.watch(host_pods, "0").await.unwrap().map(|line| (1, line));
    // A server ends a watch whose reader is slow.
    let (queue, mut events) = futures::channel::mpsc::unbounded();
    tokio::spawn(futures::stream::select(virt, host).map(Ok).forward(queue));
    let mut caches: BTreeMap<String, [Option<Value>; 2]> = BTreeMap::new();
    while let Some((side, line)) = events.next().await {
        let Ok(mut event) = serde_json::from_str::<Value>(&line) else { continue };
        let pod = event["object"].take();
        let metadata = &pod["metadata"];
        let uid = [&metadata["uid"], &metadata["annotations"]["vcluster.loft.sh/object-uid"]][side];
        let pods = caches.entry(text(uid).to_owned()).or_default();
        pods[side] = (event["type"] != "DELETED").then_some(pod);
        // The servers are shared, so the host still has pods of other tests.
        let [Some(v), h] = &*pods else { continue };
        let read = async || {
            plugin.hook("GetVirtual", v).await?;
            match h {
                Some(h) => plugin.hook("GetPhysical", h).await.map(drop),
                None => Ok(()),
            }
        };
        while read().await.is_err() {
            sleep(SECOND / 10).await;
        }
    }
}
