//! The flags that commands share.

use std::path::PathBuf;

use clap::{Args, builder::BoolishValueParser};

use super::{Fatal, environment::List, logging::LogFlags, values};
use crate::{
    client::{
        Cluster, Scope, Source, control_plane,
        control_plane::{ControlPlane, Namespaced, Renewals, Workload},
    },
    controller::task::Clusters,
    sync::{
        plan::{Pattern, Rules},
        pod::Side,
    },
};

#[derive(Args)]
pub struct RuleFlags {
    /// A host condition that tenants may see; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN")]
    host_condition: Vec<List<Pattern>>,

    /// A condition that tenants can neither see nor set, even before the host has written it; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN")]
    reserved_condition: Vec<List<Pattern>>,

    /// A condition that tenants may set even over a host controller's value; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN")]
    tenant_condition: Vec<List<Pattern>>,

    /// Write no host pod, so that tenants' conditions stay in the virtual cluster
    #[arg(long, value_parser = BoolishValueParser::new())]
    upward_only: bool,
}

impl RuleFlags {
    pub fn give_both_lists(&self) -> bool {
        !self.host_condition.is_empty() && !self.reserved_condition.is_empty()
    }

    /// Each flag that is given replaces that rule.
    pub fn over(&self, rules: Rules) -> Rules {
        Rules {
            host_conditions: List::join(&self.host_condition).unwrap_or(rules.host_conditions),
            reserved_conditions: List::join(&self.reserved_condition).unwrap_or(rules.reserved_conditions),
            tenant_conditions: List::join(&self.tenant_condition).unwrap_or(rules.tenant_conditions),
            upward_only: self.upward_only || rules.upward_only,
        }
    }
}

#[derive(Args)]
pub struct HostFlags {
    /// The host's kubeconfig; by default in-cluster credentials, else kubectl's rules
    #[arg(long, value_name = "FILE", alias = "kubeconfig")]
    pub host_kubeconfig: Option<PathBuf>,

    /// A context in it, instead of the current one
    #[arg(long, value_name = "NAME", alias = "context")]
    host_context: Option<String>,
}

impl HostFlags {
    pub async fn open(&self) -> Result<Cluster, Fatal> {
        let (kubeconfig, context) = (self.host_kubeconfig.clone(), self.host_context.clone());
        Ok(Cluster::new(Source { kubeconfig, context, ..Source::new(Side::Host) }).await?)
    }
}

#[derive(Args)]
pub struct NamespaceFlag {
    /// The vcluster's namespace on the host, in which to find all that no other flag gives
    #[arg(short, long, value_name = "NAME", value_parser = values::namespace)]
    pub namespace: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Clusters")]
pub struct CommonFlags {
    /// The vcluster's name, as in its host pods' managed-by label
    #[arg(long, value_name = "NAME", value_parser = values::vcluster_name)]
    pub vcluster_name: Option<String>,

    /// The virtual cluster's kubeconfig
    #[arg(long, value_name = "FILE")]
    pub virtual_kubeconfig: Option<PathBuf>,

    /// A Secret on the host that holds it, instead of a file
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = values::namespaced)]
    pub virtual_kubeconfig_secret: Option<Namespaced>,

    /// The key in that Secret
    #[arg(long, value_name = "KEY", default_value = "config")]
    pub virtual_kubeconfig_key: String,

    /// A context in that kubeconfig, or with neither of those in the host's
    #[arg(long, value_name = "NAME")]
    pub virtual_context: Option<String>,

    /// The virtual API server, instead of the kubeconfig's
    #[arg(long, value_name = "URL", value_parser = values::server)]
    pub virtual_server: Option<http::Uri>,

    /// The name to expect in its certificate
    #[arg(long, value_name = "NAME")]
    pub virtual_tls_server_name: Option<String>,

    /// Reach it past any proxy that the environment names
    #[arg(long, value_parser = BoolishValueParser::new())]
    pub virtual_no_proxy: bool,

    #[command(flatten)]
    pub host: HostFlags,

    /// Where the host pods are; repeatable; by default the context's namespace
    #[arg(long, value_name = "NAME", value_parser = |text: &str| List::parse(text, values::namespace))]
    host_namespace: Vec<List<String>>,

    /// Look for host pods in every namespace
    #[arg(long, value_parser = BoolishValueParser::new())]
    all_host_namespaces: bool,

    #[command(flatten)]
    pub rules: RuleFlags,

    #[command(flatten)]
    pub logs: LogFlags,
}

impl CommonFlags {
    pub fn host_namespaces(&self) -> Vec<String> {
        List::join(&self.host_namespace).unwrap_or_default()
    }

    /// `None` if no flag says.
    pub fn host_scopes(&self) -> Option<Vec<Scope>> {
        let mut scopes: Vec<_> = match self.all_host_namespaces {
            true => vec![Scope::All],
            false => self.host_namespaces().into_iter().map(Scope::Namespace).collect(),
        };
        scopes.sort();
        scopes.dedup();
        Some(scopes).filter(|scopes| !scopes.is_empty())
    }
}

#[derive(Args)]
#[command(next_help_heading = "Control plane")]
pub struct ControlPlaneFlags {
    /// Where vcluster runs, and our Lease and PodStatusSync are; by default the first host namespace
    #[arg(long, value_name = "NAME", value_parser = values::namespace)]
    pub control_plane_namespace: Option<String>,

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
    pub fn resolve(&self, clusters: &Clusters) -> ControlPlane {
        let name = &clusters.vcluster;
        ControlPlane {
            namespace: self.control_plane_namespace.as_ref().unwrap_or(&clusters.namespace).clone(),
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
