//! From the flags to both clusters. What no flag gives is looked up on the host.

pub mod access;
mod control_plane;
mod daemon;
mod route;
pub mod trouble;
mod vcluster;
mod workload;

use std::{sync::Arc, time::Duration};

use tracing::warn;

pub use control_plane::{ControlPlane, REMOVABLE};
pub use daemon::Daemon;
pub use vcluster::Vcluster;
pub use workload::WorkloadObject;

use super::{Error, Result, flags::CommonFlags};
use crate::{
    client::{Cluster, NamespacedName, SecretKey, Source},
    controller::{Config, task::Clusters},
    leadership::{HandoverFault, LeaseRequest, lease_name},
    report::logging,
    sync::{PerSide, Rules, Scope, Side},
};

const POLL: Duration = Duration::from_secs(2);

/// What to do while the host is away, or while vcluster's Secret or pod does not exist.
#[derive(Clone, Copy, PartialEq)]
pub enum IfAbsent {
    Fail,
    Wait,
}

impl IfAbsent {
    async fn retry<T>(self, message: &str, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) if error.may_pass() && self == Self::Wait => {
                    warn!(error = error.to_string(), "{message}");
                    tokio::time::sleep(POLL).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}

/// Who writes pod status, or why nothing does.
pub async fn writer(Clusters { api, config }: &Clusters) -> Result<String> {
    let (host, Config { namespace, vcluster, .. }) = (&api[Side::Host], config);
    let (plugin, lease, now) = tokio::join!(
        api[Side::Virtual].probe(),
        host.lease(namespace, vcluster, LeaseRequest::Get),
        host.time()
    );
    let plugin = match plugin {
        Ok(Some(plugin)) => plugin,
        Ok(None) => {
            // The chart gives a sole writer no rights on Leases.
            let lease = lease.or_else(|error| if error.lacks_rights() { Ok(None) } else { Err(error) })?;
            return match lease.and_then(|lease| lease.plugin) {
                Some(_) => Err(Error::NotYet(HandoverFault::Lost.to_string())),
                None => Ok("vcluster, which has not handed over".to_owned()),
            };
        }
        Err(error) if error.is_server_error() => {
            return Err(Error::NotYet(format!("{error}; if that lasts, {}", HandoverFault::PluginDead)));
        }
        Err(error) => return Err(error.into()),
    };
    if let Some(daemon) = lease?.unwrap_or_default().writer(now?) {
        return Ok(daemon.to_string());
    }
    if plugin.fallback {
        let fallback = ControlPlane::of(host, namespace, vcluster).await?.fallback();
        return Ok(fallback.unwrap_or_else(|| "fallback".to_owned()));
    }
    Err(Error::NotYet(format!(
        "vcluster has handed pod status over, and nothing writes it: the fallback is off, and no daemon that can write \
         all pods renews the Lease {namespace}/{}; see the daemon's log",
        lease_name(vcluster)
    )))
}

/// One failed probe proves nothing, so this takes several.
pub async fn is_plugin_dead(virtual_cluster: &Cluster) -> bool {
    for delay in [Duration::ZERO, POLL, POLL] {
        tokio::time::sleep(delay).await;
        if !virtual_cluster.probe().await.is_err_and(|error| error.is_server_error()) {
            return false;
        }
    }
    true
}

impl CommonFlags {
    /// Whether a flag applies to one vcluster only.
    pub fn names_one_vcluster(&self) -> bool {
        self.names_kubeconfig()
            || self.virtual_server.is_some()
            || self.vcluster_name.is_some()
            || self.host_scopes().is_some()
    }

    fn names_kubeconfig(&self) -> bool {
        self.names_virtual_file() || self.virtual_kubeconfig_secret.is_some()
    }

    fn names_virtual_file(&self) -> bool {
        self.virtual_kubeconfig.is_some()
            || (self.virtual_context.is_some() && self.virtual_kubeconfig_secret.is_none())
    }

    /// The vcluster's name, if the flags give both that and the vcluster's kubeconfig.
    fn explicit_vcluster(&self) -> Option<&String> {
        if self.names_kubeconfig() { self.vcluster_name.as_ref() } else { None }
    }

    /// By the flags alone, as the daemon runs.
    pub async fn open(&self, mut config: Config, if_absent: IfAbsent) -> Result<Clusters> {
        let required = "--vcluster-name is required, and --virtual-kubeconfig or --virtual-kubeconfig-secret";
        config.vcluster.clone_from(self.explicit_vcluster().ok_or(required)?);
        logging::name_vcluster(&config.vcluster);
        let host = self.host.open().await?;
        config.namespace = self.first_host_namespace().unwrap_or_else(|| host.namespace.clone());
        config.host_scopes =
            self.host_scopes().unwrap_or_else(|| vec![Scope::Namespace(config.namespace.clone())]);
        config.rules = self.rules.over(Rules::default());
        self.with_virtual_cluster(host, config, false, if_absent).await
    }

    /// For the commands that people run.
    pub async fn find(&self, namespace: Option<&str>, if_absent: IfAbsent) -> Result<Clusters> {
        if namespace.is_none() && self.explicit_vcluster().is_some() {
            let mut clusters = self.open(Config::default(), if_absent).await?;
            let Config { namespace, vcluster, rules, .. } = &mut clusters.config;
            // As in the daemon, the plugin's rules add to the flags.
            if let Ok(Some(lease)) =
                clusters.api[Side::Host].lease(namespace, vcluster, LeaseRequest::Get).await
            {
                *rules = rules.clone().plus(&lease.plugins_rules().read().unwrap_or_default());
            }
            return Ok(clusters);
        }
        let vcluster = self.locate(namespace, if_absent).await?;
        let rules = vcluster.rules().inspect_err(|cause| {
            warn!(
                cause = cause.to_string(),
                "the rules in force cannot be read; give them with --host-condition, --reserved-condition and --tenant-condition"
            );
        });
        let config = self.config_for(&vcluster, rules.unwrap_or_default());
        self.with_virtual_cluster(vcluster.host, config, true, if_absent).await
    }

    pub async fn locate(&self, namespace: Option<&str>, if_absent: IfAbsent) -> Result<Vcluster> {
        let host = self.host.open().await?;
        let namespace = namespace.map(str::to_owned).or_else(|| self.first_host_namespace());
        let namespace = namespace.unwrap_or_else(|| host.namespace.clone());
        let name = self.vcluster_name.as_deref();
        let may_be_absent = self.explicit_vcluster().is_some();
        let read = async || Vcluster::read(&host, &self.host, &namespace, name, may_be_absent).await;
        let vcluster = if_absent.retry("waiting for the host", read).await?;
        logging::name_vcluster(&vcluster.name);
        Ok(vcluster)
    }

    /// The flags win over what was found.
    pub fn config_for(&self, vcluster: &Vcluster, rules: Rules) -> Config {
        Config {
            vcluster: vcluster.name.clone(),
            namespace: vcluster.namespace.clone(),
            host_scopes: self.host_scopes().unwrap_or_else(|| vcluster.host_scopes()),
            rules: self.rules.over(rules),
            ..Config::default()
        }
    }

    /// If the vcluster `was_located` on the host, the route to its API is looked up too.
    pub async fn with_virtual_cluster(
        &self,
        host: Arc<Cluster>,
        config: Config,
        was_located: bool,
        if_absent: IfAbsent,
    ) -> Result<Clusters> {
        if self.virtual_kubeconfig.is_some() && self.virtual_kubeconfig_secret.is_some() {
            return Err("give either --virtual-kubeconfig or --virtual-kubeconfig-secret".into());
        }
        let virtual_cluster = if self.names_virtual_file() {
            let kubeconfig = self.virtual_kubeconfig.clone().or_else(|| self.host.host_kubeconfig.clone());
            Cluster::new(Source { kubeconfig, ..self.virtual_source() }).await?
        } else {
            let open = async || self.open_secret(&host, &config, was_located).await;
            if_absent.retry("waiting for the virtual cluster's kubeconfig", open).await?
        };
        let address = |cluster: &Cluster| cluster.server.replace("://localhost:", "://127.0.0.1:");
        if address(&host) == address(&virtual_cluster) {
            return Err(Error::Invalid(format!(
                "--host-kubeconfig and --virtual-kubeconfig both lead to {}; point one at the other cluster, \
                 with --host-context, --virtual-context or --virtual-server if need be",
                host.server
            )));
        }
        Ok(Clusters { api: PerSide::from_array([virtual_cluster.into(), host]), config })
    }

    fn virtual_source(&self) -> Source {
        Source {
            context: self.virtual_context.clone(),
            server: self.virtual_server.clone(),
            tls_server_name: self.virtual_tls_server_name.clone(),
            direct: self.virtual_no_proxy,
            side: Side::Virtual,
            ..Source::default()
        }
    }

    async fn open_secret(&self, host: &Cluster, config: &Config, was_located: bool) -> Result<Cluster> {
        let Config { vcluster, namespace, .. } = config;
        let default = NamespacedName { namespace: namespace.clone(), name: format!("vc-{vcluster}") };
        let secret = self.virtual_kubeconfig_secret.clone().unwrap_or(default);
        let flag = format!("--virtual-kubeconfig-secret {secret}");
        let secret = SecretKey { secret, key: self.virtual_kubeconfig_key.clone() };
        let text = match host.get(&secret.secret.namespace, &secret.secret.name).await {
            Ok(Some(found)) => secret.text(found).map_err(|keys| {
                format!("{flag}: it has no such key; give --virtual-kubeconfig-key one of: {keys}").into()
            }),
            Ok(None) => Err(Error::NotYet(format!(
                "{flag}: there is no such Secret; vcluster creates vc-<name> once it is up"
            ))),
            Err(error) if error.is_denied() => Err(Error::Invalid(format!("{flag}: {error}"))),
            Err(error) => Err(Error::NotYet(format!("{flag}: {error}"))),
        };
        let source = Source { text: Some(text?), secret: Some(secret), ..self.virtual_source() };
        if !was_located || self.virtual_server.is_some() {
            return Ok(Cluster::new(source).await?);
        }
        route::find(host, namespace, vcluster, source).await
    }
}
