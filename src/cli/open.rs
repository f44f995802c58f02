//! From the flags to both clusters. What no flag gives is looked up on the host.

use std::time::Duration;

use tracing::warn;

use super::{Fatal, deployed::daemon_flags, flags::CommonFlags};
use crate::{
    client::{
        Cluster, Inline, Scope, Source,
        control_plane::{LookupError, Namespaced},
        secret::{SecretError, SecretKey},
    },
    controller::task::Clusters,
    inspect::{Installation, reach},
    sync::{
        plan::Rules,
        pod::{PerSide, Side},
    },
};

const POLL: Duration = Duration::from_secs(2);

/// What to do while the host is away, or vcluster's Secret or pod is.
#[derive(Clone, Copy, PartialEq)]
pub enum Absent {
    Fail,
    Wait,
}

impl Absent {
    async fn retry<T>(
        self,
        message: &str,
        attempt: impl AsyncFn() -> Result<T, LookupError>,
    ) -> Result<T, Fatal> {
        let mut told = String::new();
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(LookupError::Retryable(error)) if self == Self::Wait => {
                    if std::mem::replace(&mut told, error) != told {
                        warn!(error = told, "{message}");
                    }
                    tokio::time::sleep(POLL).await;
                }
                Err(LookupError::Retryable(error) | LookupError::Fatal(error)) => return Err(error.into()),
            }
        }
    }
}

/// The vcluster, before anything is asked of it.
pub struct Target {
    pub host: Cluster,
    pub vcluster: String,
    pub namespace: String,
    pub host_scopes: Vec<Scope>,
    pub rules: Rules,
    /// It was looked up, and so is the way to it.
    is_located: bool,
}

impl Target {
    pub fn with(self, virtual_cluster: Cluster) -> Clusters {
        let Self { host, vcluster, namespace, host_scopes, rules, .. } = self;
        Clusters { api: PerSide::of(virtual_cluster, host), vcluster, namespace, host_scopes, rules }
    }
}

fn check_apart(host: &Cluster, virtual_cluster: &Cluster) -> Result<(), Fatal> {
    let address = |cluster: &Cluster| cluster.server.replace("://localhost:", "://127.0.0.1:");
    if address(host) != address(virtual_cluster) {
        return Ok(());
    }
    Err(format!(
        "--host-kubeconfig and --virtual-kubeconfig both lead to {}; point one at the other cluster, \
         with --host-context, --virtual-context or --virtual-server if need be",
        host.server
    )
    .into())
}

impl CommonFlags {
    fn names_virtual_file(&self) -> bool {
        self.virtual_kubeconfig.is_some()
            || (self.virtual_context.is_some() && self.virtual_kubeconfig_secret.is_none())
    }

    fn is_explicit(&self) -> bool {
        self.vcluster_name.is_some()
            && (self.names_virtual_file() || self.virtual_kubeconfig_secret.is_some())
    }

    /// By the flags alone, as the daemon runs.
    pub async fn open(&self, absent: Absent) -> Result<Clusters, Fatal> {
        let Some(vcluster) = self.vcluster_name.clone().filter(|_| self.is_explicit()) else {
            return Err(
                "--vcluster-name is required, and --virtual-kubeconfig or --virtual-kubeconfig-secret".into(),
            );
        };
        let from_file = self.open_virtual_file().await?;
        let host = self.host.open().await?;
        let namespace = self.host_namespaces().into_iter().next().unwrap_or_else(|| host.namespace.clone());
        let host_scopes = self.host_scopes().unwrap_or_else(|| vec![Scope::Namespace(namespace.clone())]);
        let target = Target {
            host,
            vcluster,
            namespace,
            host_scopes,
            rules: self.rules.over(Rules::default()),
            is_located: false,
        };
        let virtual_cluster = match from_file {
            Some(cluster) => check_apart(&target.host, &cluster).map(|()| cluster)?,
            None => self.open_virtual(&target, absent).await?,
        };
        Ok(target.with(virtual_cluster))
    }

    /// For the commands that people run.
    pub async fn find(&self, namespace: Option<&str>, absent: Absent) -> Result<Clusters, Fatal> {
        if namespace.is_none() && self.is_explicit() {
            return self.open(absent).await;
        }
        let (target, installation) = self.locate(namespace, absent).await?;
        if let Err(cause) = installation.rules() {
            warn!(
                cause,
                "the rules in force cannot be read; give them with --host-condition, --reserved-condition and --tenant-condition"
            );
        }
        let virtual_cluster = self.open_virtual(&target, absent).await?;
        Ok(target.with(virtual_cluster))
    }

    pub async fn locate(
        &self,
        namespace: Option<&str>,
        absent: Absent,
    ) -> Result<(Target, Installation), Fatal> {
        let host = self.host.open().await?;
        let namespace = namespace.map(str::to_owned).or_else(|| self.host_namespaces().into_iter().next());
        let namespace = namespace.unwrap_or_else(|| host.namespace.clone());
        let read = async || {
            Installation::read(
                &host,
                &namespace,
                self.vcluster_name.as_deref(),
                self.is_explicit(),
                daemon_flags,
            )
            .await
        };
        let installation = absent.retry("waiting for the host", read).await?;
        let target = Target {
            host,
            vcluster: installation.vcluster.clone(),
            namespace,
            host_scopes: self.host_scopes().unwrap_or_else(|| installation.host_scopes()),
            rules: self.rules.over(installation.rules().unwrap_or_default()),
            is_located: true,
        };
        Ok((target, installation))
    }

    fn virtual_source(&self) -> Source {
        Source {
            context: self.virtual_context.clone(),
            server: self.virtual_server.clone(),
            tls_server_name: self.virtual_tls_server_name.clone(),
            direct: self.virtual_no_proxy,
            ..Source::new(Side::Virtual)
        }
    }

    async fn open_virtual_file(&self) -> Result<Option<Cluster>, Fatal> {
        if self.virtual_kubeconfig.is_some() && self.virtual_kubeconfig_secret.is_some() {
            return Err("give either --virtual-kubeconfig or --virtual-kubeconfig-secret".into());
        }
        if !self.names_virtual_file() {
            return Ok(None);
        }
        let kubeconfig = self.virtual_kubeconfig.clone().or_else(|| self.host.host_kubeconfig.clone());
        Ok(Some(Cluster::new(Source { kubeconfig, ..self.virtual_source() }).await?))
    }

    pub async fn open_virtual(&self, target: &Target, absent: Absent) -> Result<Cluster, Fatal> {
        let cluster = match self.open_virtual_file().await? {
            Some(cluster) => cluster,
            None => {
                absent
                    .retry("waiting for the virtual cluster's kubeconfig", async || {
                        self.open_secret(target).await
                    })
                    .await?
            }
        };
        check_apart(&target.host, &cluster).map(|()| cluster)
    }

    async fn open_secret(
        &self,
        Target { host, vcluster, namespace, is_located, .. }: &Target,
    ) -> Result<Cluster, LookupError> {
        let vclusters = || Namespaced { namespace: namespace.clone(), name: format!("vc-{vcluster}") };
        let secret = self.virtual_kubeconfig_secret.clone().unwrap_or_else(vclusters);
        let secret = SecretKey { secret, key: self.virtual_kubeconfig_key.clone() };
        let text = host.read_secret(&secret).await.map_err(|error| match &error {
            SecretError::Absent => LookupError::Retryable(format!("{secret}: {error}")),
            SecretError::Api(api) if !api.is_denied() => LookupError::Retryable(format!("{secret}: {error}")),
            _ => LookupError::Fatal(format!("{secret}: {error}")),
        })?;
        let source =
            Source { inline: Some(Inline::new(text)), secret: Some(secret), ..self.virtual_source() };
        if !is_located || self.virtual_server.is_some() {
            return Ok(Cluster::new(source).await?);
        }
        reach(host, namespace, vcluster, source).await
    }
}
