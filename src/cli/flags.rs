//! The flags that commands share.

use std::path::PathBuf;

use clap::{Args, builder::BoolishValueParser};

use super::{Fatal, logging::LogFlags, values};
use crate::{
    cluster::{
        Cluster, Scope, Source,
        control_plane::{ControlPlane, Namespaced, Workload},
    },
    plan::{Pattern, Rules},
    pod::{MANAGED_BY, PerSide, Side},
    runtime::Clusters,
};

#[derive(Args)]
#[command(next_help_heading = "Clusters")]
pub struct CommonFlags {
    /// The vcluster's name, as in its host pods' managed-by label
    #[arg(long, value_name = "NAME", value_parser = values::vcluster_name)]
    vcluster_name: String,

    /// The virtual cluster's kubeconfig
    #[arg(long, value_name = "FILE")]
    virtual_kubeconfig: PathBuf,

    /// A context in it, instead of the current one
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

    /// A host condition that tenants may see; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    host_condition: Vec<Pattern>,

    /// A host condition that tenants can neither see nor set; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    reserved_condition: Vec<Pattern>,

    #[command(flatten)]
    pub logs: LogFlags,
}

impl CommonFlags {
    /// Reads both kubeconfigs.
    pub async fn open(&self) -> Result<Clusters, Fatal> {
        let virtual_cluster = Cluster::new(Source {
            side: Side::Virtual,
            kubeconfig: Some(self.virtual_kubeconfig.clone()),
            inline: None,
            context: self.virtual_context.clone(),
            server: self.virtual_server.clone(),
            tls_server_name: self.virtual_tls_server_name.clone(),
        })
        .await?;
        let host = Cluster::new(Source {
            side: Side::Host,
            kubeconfig: self.host_kubeconfig.clone(),
            inline: None,
            context: self.host_context.clone(),
            server: None,
            tls_server_name: None,
        })
        .await?;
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
            rules: Rules {
                host_conditions: self.host_condition.clone(),
                reserved_conditions: self.reserved_condition.clone(),
            },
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
        let selector =
            self.control_plane_selector.clone().unwrap_or_else(|| format!("app=vcluster,release={name}"));
        ControlPlane {
            namespace: namespace.unwrap_or(&clusters.api[Side::Host].namespace).clone(),
            workload: (self.control_plane_workload.clone())
                .unwrap_or_else(|| Workload { kinds: Workload::ANY_KIND, name: name.clone() }),
            // Tenant pods keep their labels, and must not pass for the control plane.
            selector: format!("{selector},{MANAGED_BY}!={name}"),
            lease: (!self.skip_control_plane_lease).then(|| self.control_plane_lease.clone()),
            last_renewal: None,
        }
    }

    /// Unless told where it is, the guard looks everywhere it may: a wrong guess would be unsafe.
    pub fn guarded_scopes(&self, clusters: &Clusters) -> Vec<Scope> {
        let told = self.control_plane_namespace.clone().map(|namespace| vec![Scope::Namespace(namespace)]);
        told.unwrap_or_else(|| clusters.host_scopes.clone())
    }
}
