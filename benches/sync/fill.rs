//! Many pairs, quickly: one is made through the API servers, and its stored bytes are copied inside etcd.

use std::ops::Range;

use base64::{Engine, prelude::BASE64_STANDARD};
use futures::{StreamExt, stream};
use memchr::memmem;
use serde_json::{Value, json};

use crate::{
    PATIENCE,
    support::{
        api::Api,
        lab::Lab,
        pods::{Pair, PodRef, Site, running, text, virtual_pod},
        within,
    },
};

/// etcd takes 128 operations and 1.5 MiB in one transaction.
const BATCH: usize = 100;
const FLOOR_PAIRS: usize = 20;

/// All of one length, as are the UIDs, so that replacing them leaves valid protobuf.
pub fn name(number: usize) -> String {
    format!("pod-{number:06}")
}

/// Pods like all others, which no syncer acts on.
pub async fn floor_pairs(site: &Site) -> Vec<Pair> {
    let mut pairs = Vec::new();
    for number in 0..FLOOR_PAIRS {
        let mut pod = virtual_pod(&format!("floor-{number}"));
        pod["metadata"]["labels"]["vcluster.loft.sh/controlled-by"] = "nobody".into();
        let disown = |h: &mut Value| h["metadata"]["labels"]["vcluster.loft.sh/managed-by"] = "nobody".into();
        let pair = site.custom_pair(&pod, disown).await;
        tokio::join!(pair.v.patch("kubelet", running("False")), pair.h.patch("kubelet", running("False")));
        pairs.push(pair);
    }
    pairs
}

pub struct Template {
    pub pair: Pair,
    /// For the virtual cluster and the host: its etcd, and the pod as that stores it.
    stored: [(Api, Vec<u8>); 2],
}

fn key(pod: &PodRef) -> String {
    BASE64_STANDARD.encode(format!("/registry/pods/{}", pod.id()))
}

impl Template {
    /// A daemon must be running.
    pub async fn new(lab: &Lab, site: &Site, ready: &str) -> Self {
        let pair = site.custom_pair(&virtual_pod(&name(0)), |_| {}).await;
        pair.h.patch("kubelet", running(ready)).await;
        pair.v.shows("Ready", ready).await;
        let read = async |etcd: Api, pod| {
            let reply = etcd.create("/v3/kv/range", json!({"key": key(pod)})).await;
            (etcd, BASE64_STANDARD.decode(text(&reply["kvs"][0]["value"])).unwrap())
        };
        let stored = [read(lab.virt.etcd(), &pair.v).await, read(lab.host.etcd(), &pair.h).await];
        Self { pair, stored }
    }

    /// Returns once both API servers have all of them in their caches.
    pub async fn copy(&self, numbers: Range<usize>) -> Vec<Pair> {
        let copy_of = |pod: &PodRef, number| PodRef {
            name: pod.name.replace(&name(0), &name(number)),
            uid: pod.uid.chars().map(|c| if c == '-' { c } else { fastrand::digit(16) }).collect(),
            ..pod.clone()
        };
        let pairs: Vec<_> =
            numbers.map(|n| Pair { v: copy_of(&self.pair.v, n), h: copy_of(&self.pair.h, n) }).collect();
        let store = async |batch: &[Pair]| {
            for (side, (etcd, stored)) in self.stored.iter().enumerate() {
                let puts = batch.iter().map(|pair| {
                    let (key, value) = (key([&pair.v, &pair.h][side]), self.renamed(stored, pair));
                    json!({"request_put": {"key": key, "value": BASE64_STANDARD.encode(value)}})
                });
                etcd.create("/v3/kv/txn", json!({"success": puts.collect::<Value>()})).await;
            }
        };
        if let Some((last, rest)) = pairs.split_last() {
            stream::iter(rest.chunks(BATCH)).for_each_concurrent(4, store).await;
            store(std::slice::from_ref(last)).await;
            for pod in [&last.v, &last.h] {
                let cached = format!("{}?resourceVersion=0", pod.path());
                within(PATIENCE, "the watch cache", async || pod.api.try_get(&cached).await.ok()).await;
            }
        }
        pairs
    }

    fn renamed(&self, stored: &[u8], to: &Pair) -> Vec<u8> {
        let (from, mut copy) = (&self.pair, stored.to_vec());
        for (old, new) in [(&from.v.name, &to.v.name), (&from.v.uid, &to.v.uid), (&from.h.uid, &to.h.uid)] {
            memmem::find_iter(stored, old)
                .for_each(|at| copy[at..][..old.len()].copy_from_slice(new.as_bytes()));
        }
        copy
    }
}
