//! Reads single pods from both API servers, with vcluster's own credentials.

use std::{
    io::{self, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::Deserialize;

use crate::{
    cluster::{Cluster, Source},
    pod::{PerSide, PodId, Side},
};

/// An update goes ahead without the answer after this long.
const DEADLINE: Duration = Duration::from_secs(1);

/// Kubeconfigs in base64.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    syncer_config: Option<String>,
    workload_config: Option<String>,
}

struct Server {
    source: Source,
    /// Made on first use, and anew after an error: tokens expire, and connections go bad.
    cluster: Mutex<Option<Arc<Cluster>>>,
    warned: AtomicBool,
}

pub struct Servers(Option<PerSide<Server>>);

impl Servers {
    pub fn new(credentials: Credentials) -> Self {
        let server = |side, encoded: Option<String>| {
            let kubeconfig = String::from_utf8(BASE64_STANDARD.decode(encoded?).ok()?).ok()?;
            let source = Source::inline(side, kubeconfig.into());
            Some(Server { source, cluster: Mutex::default(), warned: AtomicBool::new(false) })
        };
        let both = server(Side::Virtual, credentials.syncer_config)
            .zip(server(Side::Host, credentials.workload_config));
        Self(both.map(|(virtual_server, host)| PerSide::of(virtual_server, host)))
    }

    pub async fn read(&self, side: Side, pod: &PodId) -> Option<Bytes> {
        let server = &self.0.as_ref()?[side];
        let result = server.read(pod).await;
        let warned = server.warned.swap(result.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&result, warned) {
            // vcluster passes on only lines that start with a level.
            let effect = "its update may conflict, and vcluster then tries again";
            writeln!(io::stderr(), "[WARN] pod-status-syncer: cannot read a pod, so {effect}: {error}").ok();
        }
        result.ok()?
    }
}

impl Server {
    async fn read(&self, pod: &PodId) -> Result<Option<Bytes>, String> {
        loop {
            let known = self.cluster.lock().clone();
            let cluster = match &known {
                Some(cluster) => cluster.clone(),
                None => Arc::new(Cluster::new(self.source.clone()).await.map_err(|error| error.to_string())?),
            };
            let result = cluster.get_pod_json(pod, DEADLINE).await;
            *self.cluster.lock() = result.is_ok().then_some(cluster);
            match result {
                Err(error) if error.code() == Some(401) && known.is_some() => {}
                result => return result.map_err(|error| error.to_string()),
            }
        }
    }
}
