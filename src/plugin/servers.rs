//! Requests to both API servers, with vcluster's own credentials.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;
use tracing::warn;

use super::init::Credentials;
use crate::{
    api::ApiError,
    cluster::{Cluster, ConfigError, Source},
    pod::{PodId, Side},
};

/// An update goes ahead without the answer after this long.
const DEADLINE: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Api(#[from] ApiError),
}

pub struct Server {
    source: Source,
    /// Made on first use, and anew after an error: tokens expire, and connections go bad.
    cluster: Mutex<Option<Arc<Cluster>>>,
    warned: AtomicBool,
}

impl Server {
    pub fn new(credentials: &Credentials, side: Side) -> Option<Self> {
        Some(Self {
            source: credentials.source(side)?,
            cluster: Mutex::default(),
            warned: AtomicBool::new(false),
        })
    }

    pub async fn request<T, F>(&self, send: impl Fn(Arc<Cluster>) -> F) -> Result<T, ServerError>
    where
        F: Future<Output = Result<T, ApiError>>,
    {
        loop {
            let known = self.cluster.lock().clone();
            let cluster = match &known {
                Some(cluster) => cluster.clone(),
                None => Arc::new(Cluster::new(self.source.clone()).await?),
            };
            let result = send(cluster.clone()).await;
            *self.cluster.lock() = result.is_ok().then_some(cluster);
            match result {
                Err(error) if error.code() == Some(401) && known.is_some() => {}
                result => return Ok(result?),
            }
        }
    }

    pub async fn read_pod(&self, pod: &PodId) -> Option<Bytes> {
        let result = self.request(|cluster| async move { cluster.get_pod_json(pod, DEADLINE).await }).await;
        let warned = self.warned.swap(result.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&result, warned) {
            warn!(%error, "cannot read a pod, so its update may conflict, and vcluster then tries again");
        }
        result.ok()?
    }
}
