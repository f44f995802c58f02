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
    client::{Cluster, ConfigError, Source, values::Site},
    sync::{
        ApiError,
        plan::Patch,
        pod::{PerSide, PodId, Side},
    },
};

/// A hook goes on without the answer after this long. vcluster gives a whole hook 10 s.
const READ_DEADLINE: Duration = Duration::from_secs(1);
const WRITE_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error("vcluster gave the plugin no credentials")]
    NoCredentials,
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Api(#[from] ApiError),
}

impl ServerError {
    /// Waiting would not help. A denial is not among these: a server that has just started may deny anyone.
    pub fn is_lasting(&self) -> bool {
        matches!(self, Self::NoCredentials | Self::Config(_))
    }
}

/// What the hooks ask of the two clusters.
pub trait Servers {
    /// Whichever pod has that name now.
    async fn get_pod(&self, side: Side, pod: &PodId) -> Result<Option<Bytes>, ServerError>;
    async fn patch_virtual_status(&self, pod: &PodId, patch: Patch) -> Result<(), ServerError>;
    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId>;
}

/// The default has neither credentials nor a site, as before vcluster has initialized the plugin.
#[derive(Default)]
pub struct Clients {
    servers: PerSide<Option<Server>>,
    site: Option<Site>,
}

impl Clients {
    pub fn new(credentials: &Credentials, site: Option<Site>) -> Self {
        Self { servers: PerSide::new(|side| Server::new(credentials, side)), site }
    }

    fn server(&self, side: Side) -> Result<&Server, ServerError> {
        self.servers[side].as_ref().ok_or(ServerError::NoCredentials)
    }
}

impl Servers for Clients {
    async fn get_pod(&self, side: Side, pod: &PodId) -> Result<Option<Bytes>, ServerError> {
        let server = self.server(side)?;
        let result =
            server.request(|cluster| async move { cluster.get_pod_json(pod, READ_DEADLINE).await }).await;
        let warned = server.warned.swap(result.is_err(), Ordering::Relaxed);
        if let (Err(error), false) = (&result, warned) {
            warn!(%error, "cannot read a pod, so vcluster may have to repeat its update or its deletion");
        }
        result
    }

    async fn patch_virtual_status(&self, pod: &PodId, patch: Patch) -> Result<(), ServerError> {
        let patch = &patch;
        let send = |cluster: Arc<Cluster>| async move {
            cluster.patch_status(pod, patch.clone(), WRITE_DEADLINE).await
        };
        self.server(Side::Virtual)?.request(send).await.map(drop)
    }

    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId> {
        self.site.as_ref().map(|site| site.host_pod_names(virtual_pod)).unwrap_or_default()
    }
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
            let is_sound = result.as_ref().err().is_none_or(ApiError::is_stale);
            *self.cluster.lock() = is_sound.then_some(cluster);
            match result {
                Err(error) if error.code() == Some(401) && known.is_some() => {}
                result => return Ok(result?),
            }
        }
    }
}
