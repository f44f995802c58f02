//! The flags that commands share.

use std::{path::PathBuf, time::Duration};

use clap::{Args, builder::BoolishValueParser};
use tracing::warn;

use super::{Fatal, logging::LogFlags, values};
use crate::{
    cluster::{
        Cluster, Inline, Scope, Source,
        control_plane::{self, ControlPlane, Namespaced, Renewals, Workload},
        secret::{SecretError, SecretKey},
    },
    plan::{Pattern, Rules},
    pod::{PerSide, Side},
    runtime::Clusters,
};

const SECRET_POLL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct RuleFlags {
    /// A host condition that tenants may see; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    host_condition: Vec<Pattern>,

    /// A host condition that tenants can neither see nor set; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    reserved_condition: Vec<Pattern>,

    /// Write no host pod, so that tenants' conditions stay in the virtual cluster
    #[arg(long, value_parser = BoolishValueParser::new())]
    upward_only: bool,
}

impl RuleFlags {
    pub fn rules(&self) -> Rules {
        let (host_conditions, reserved_conditions) =
            (self.host_condition.clone(), self.reserved_condition.clone());
        Rules { host_conditions, reserved_conditions, upward_only: self.upward_only, unknown: false }
    }
}

/// What to do while the kubeconfig's Secret is absent, or the host is.
#[derive(Clone, Copy, PartialEq)]
pub enum NoSecret {
    Fail,
    Wait,
}

#[derive(Args)]
#[command(next_help_heading = "Clusters")]
pub struct CommonFlags {
    /// The vcluster's name, as in its host pods' managed-by label
    #[arg(long, value_name = "NAME", value_parser = values::vcluster_name)]
    vcluster_name: String,

    /// The virtual cluster's kubeconfig
    #[arg(long, value_name = "FILE", required_unless_present = "virtual_kubeconfig_secret")]
    virtual_kubeconfig: Option<PathBuf>,

    /// A Secret on the host that holds it, instead of a file
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = values::namespaced)]
    virtual_kubeconfig_secret: Option<Namespaced>,

    /// The key in that Secret
    #[arg(long, value_name = "KEY", default_value = "config")]
    virtual_kubeconfig_key: String,

    /// A context in that kubeconfig, instead of the current one
    #[arg(long, value_name = "NAME")]
    virtual_context: Option<String>,

    /// The virtual API server, instead of the kubeconfig's
    #[arg(long, value_name = "URL", value_parser = values::server)]
    virtual_server: Option<http::Uri>,

    /// The name to expect in its certificate
    #[arg(long, value_name = "NAME")]
    virtual_tls_server_name: Option<String>,

    /// The host's kubeconfig; by default in-cluster credentials, else kubectl's rules
    #[arg(long, value_name = "FILE")]
    host_kubeconfig: Option<PathBuf>,

    /// A context in it, instead of the current one
    #[arg(long, value_name = "NAME")]
    host_context: Option<String>,

    /// Where the host pods are; repeatable; by default the context's namespace
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = values::namespace)]
    host_namespace: Vec<String>,

    /// Look for host pods in every namespace
    #[arg(long, value_parser = BoolishValueParser::new())]
    all_host_namespaces: bool,

    #[command(flatten)]
    rules: RuleFlags,

    #[command(flatten)]
    pub logs: LogFlags,
}

impl CommonFlags {
    fn virtual_source(&self) -> Source {
        Source {
            kubeconfig: self.virtual_kubeconfig.clone(),
            context: self.virtual_context.clone(),
            server: self.virtual_server.clone(),
            tls_server_name: self.virtual_tls_server_name.clone(),
            ..Source::new(Side::Virtual)
        }
    }

    async fn read_secret(
        &self,
        host: &Cluster,
        secret: &Namespaced,
        no_secret: NoSecret,
    ) -> Result<Source, Fatal> {
        let secret = SecretKey { secret: secret.clone(), key: self.virtual_kubeconfig_key.clone() };
        let mut told = String::new();
        loop {
            let error = match host.read_secret(&secret).await {
                Ok(text) => {
                    return Ok(Source {
                        inline: Some(Inline::new(text)),
                        secret: Some(secret),
                        ..self.virtual_source()
                    });
                }
                Err(error) => error,
            };
            let is_hopeless = match &error {
                SecretError::NoKey(_) => true,
                SecretError::Api(error) => error.is_denied(),
                SecretError::Absent => false,
            };
            if no_secret == NoSecret::Fail || is_hopeless {
                return Err(format!("{secret}: {error}").into());
            }
            if std::mem::replace(&mut told, format!("{secret}: {error}")) != told {
                warn!(error = told, "waiting for the virtual cluster's kubeconfig");
            }
            tokio::time::sleep(SECRET_POLL).await;
        }
    }

    /// Reads both kubeconfigs.
    pub async fn open(&self, no_secret: NoSecret) -> Result<Clusters, Fatal> {
        let (kubeconfig, context) = (self.host_kubeconfig.clone(), self.host_context.clone());
        let host = Cluster::new(Source { kubeconfig, context, ..Source::new(Side::Host) });
        let (virtual_cluster, host) = match (&self.virtual_kubeconfig, &self.virtual_kubeconfig_secret) {
            (Some(_), Some(_)) => {
                return Err("give either --virtual-kubeconfig or --virtual-kubeconfig-secret".into());
            }
            (None, Some(secret)) => {
                let host = host.await?;
                (Cluster::new(self.read_secret(&host, secret, no_secret).await?).await?, host)
            }
            (_, None) => (Cluster::new(self.virtual_source()).await?, host.await?),
        };
        let address = |cluster: &Cluster| cluster.server.replace("://localhost:", "://127.0.0.1:");
        if address(&host) == address(&virtual_cluster) {
            return Err(format!(
                "--host-kubeconfig and --virtual-kubeconfig both lead to {}; point one at the other cluster, \
                 with --host-context, --virtual-context or --virtual-server if need be",
                host.server
            )
            .into());
        }

        let mut host_scopes: Vec<_> = match &self.host_namespace[..] {
            _ if self.all_host_namespaces => vec![Scope::All],
            [] => vec![Scope::Namespace(host.namespace.clone())],
            listed => listed.iter().cloned().map(Scope::Namespace).collect(),
        };
        host_scopes.sort();
        host_scopes.dedup();
        Ok(Clusters {
            api: PerSide::of(virtual_cluster, host),
            vcluster: self.vcluster_name.clone(),
            host_scopes,
            rules: self.rules.rules(),
        })
    }
}

#[derive(Args)]
#[command(next_help_heading = "Control plane")]
pub struct ControlPlaneFlags {
    /// Where vcluster runs, and our Lease and PodStatusSync are; by default the first host namespace
    #[arg(long, value_name = "NAME", value_parser = values::namespace)]
    control_plane_namespace: Option<String>,

    /// Its workload: NAME, statefulset/NAME or deployment/NAME; by default the vcluster's name
    #[arg(long, value_name = "WORKLOAD", value_parser = values::workload)]
    control_plane_workload: Option<Workload>,

    /// Its pods' labels; by default app=vcluster and release set to the vcluster's name
    #[arg(long, value_name = "SELECTOR", value_parser = values::selector)]
    control_plane_selector: Option<String>,

    /// The Lease that it renews in the virtual cluster
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = values::namespaced)]
    #[arg(default_value = "kube-system/kube-controller-manager")]
    control_plane_lease: Namespaced,

    /// Do not wait for that Lease
    #[arg(long, value_parser = BoolishValueParser::new())]
    skip_control_plane_lease: bool,
}

impl ControlPlaneFlags {
    pub fn resolve(&self, common: &CommonFlags, clusters: &Clusters) -> ControlPlane {
        let name = &clusters.vcluster;
        let namespace = self.control_plane_namespace.as_ref().or(common.host_namespace.first());
        ControlPlane {
            namespace: namespace.unwrap_or(&clusters.api[Side::Host].namespace).clone(),
            workload: self.control_plane_workload.clone().unwrap_or_else(|| Workload::any(name)),
            selector: control_plane::selector(name, self.control_plane_selector.as_deref()),
            lease: (!self.skip_control_plane_lease).then(|| self.control_plane_lease.clone()),
            renewals: Renewals::default(),
        }
    }

    /// Unless told where it is, the guard looks everywhere it may: a wrong guess would be unsafe.
    pub fn guarded_scopes(&self, clusters: &Clusters) -> Vec<Scope> {
        let told = self.control_plane_namespace.clone().map(|namespace| vec![Scope::Namespace(namespace)]);
        told.unwrap_or_else(|| clusters.host_scopes.clone())
    }
}
