//! The flags that commands share. Those of `run` are here too, since `check` reads them from a daemon's pod.

use std::{collections::BTreeSet, net::SocketAddr, path::PathBuf, sync::Arc};

use clap::{Args, builder::BoolishValueParser};

use super::{Result, environment::CommaList, parsers};
use crate::{
    client::{Cluster, NamespacedName, Source, Workload},
    controller::Config,
    report::logging::LogFlags,
    sync::{Rules, Scope, Side, parse, plan::Pattern},
};

#[derive(Args)]
pub struct RuleFlags {
    /// A host condition that tenants may see; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN")]
    host_condition: Vec<CommaList<Pattern>>,

    /// A condition that tenants can neither see nor set, even before the host has written it; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN")]
    reserved_condition: Vec<CommaList<Pattern>>,

    /// A condition that tenants may set even over a host controller's value; a type or a glob; repeatable
    #[arg(long, value_name = "PATTERN")]
    tenant_condition: Vec<CommaList<Pattern>>,

    /// Write no host pod, so that tenants' conditions stay in the virtual cluster
    #[arg(long, value_name = "BOOL", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    upward_only: Option<bool>,
}

impl RuleFlags {
    pub fn give_host_and_reserved_lists(&self) -> bool {
        !self.host_condition.is_empty() && !self.reserved_condition.is_empty()
    }

    /// The flags that turn the rules `from` into the rules `to`.
    pub fn between(from: &Rules, to: &Rules) -> Vec<String> {
        let mut arguments = Vec::new();
        for (flag, from, to) in [
            ("--host-condition", &from.host_conditions, &to.host_conditions),
            ("--reserved-condition", &from.reserved_conditions, &to.reserved_conditions),
            ("--tenant-condition", &from.tenant_conditions, &to.tenant_conditions),
        ] {
            if from != to {
                arguments.extend([flag.to_owned(), Pattern::join(to)]);
            }
        }
        if from.upward_only != to.upward_only {
            arguments.push(format!("--upward-only={}", to.upward_only));
        }
        arguments
    }

    /// Each flag that is given replaces that rule.
    pub fn over(&self, rules: Rules) -> Rules {
        Rules {
            host_conditions: CommaList::join(&self.host_condition).unwrap_or(rules.host_conditions),
            reserved_conditions: CommaList::join(&self.reserved_condition)
                .unwrap_or(rules.reserved_conditions),
            tenant_conditions: CommaList::join(&self.tenant_condition).unwrap_or(rules.tenant_conditions),
            upward_only: self.upward_only.unwrap_or(rules.upward_only),
        }
    }
}

#[derive(Args, Clone)]
pub struct HostFlags {
    /// The host's kubeconfig; by default as kubectl finds it, but `run` first tries its pod's own credentials
    #[arg(long, value_name = "FILE", alias = "kubeconfig")]
    pub host_kubeconfig: Option<PathBuf>,

    /// A context in the host's kubeconfig, instead of the current one
    #[arg(long, value_name = "NAME", alias = "context")]
    pub host_context: Option<String>,

    #[arg(skip)]
    pub prefers_in_cluster: bool,
}

impl HostFlags {
    pub async fn open(&self) -> Result<Arc<Cluster>> {
        let source = Source {
            side: Side::Host,
            kubeconfig: self.host_kubeconfig.clone(),
            context: self.host_context.clone(),
            prefers_in_cluster: self.prefers_in_cluster,
            ..Source::default()
        };
        Ok(Arc::new(Cluster::new(source).await?))
    }

    /// A command for a person to paste, which reaches the same host. `words` start with the program.
    pub fn command_line(&self, words: &[&str]) -> String {
        // Only a NUL cannot be quoted, and no flag or name has one.
        let quoted = |word: &str| shlex::try_quote(word).unwrap_or_default().into_owned();
        let mut line: Vec<_> = words.iter().map(|word| quoted(word)).collect();
        if let Some(context) = &self.host_context {
            let flag = if words.first() == Some(&"helm") { "--kube-context" } else { "--context" };
            line.extend([flag.to_owned(), quoted(context)]);
        }
        // Only the variable takes a list of files.
        if let Some(files) = &self.host_kubeconfig {
            line.insert(0, format!("KUBECONFIG={}", quoted(&files.to_string_lossy())));
        }
        line.join(" ")
    }

    pub fn kubectl(&self, namespace: &str, words: &[&str]) -> String {
        self.command_line(&[&["kubectl", "-n", namespace], words].concat())
    }
}

#[derive(Args)]
pub struct NamespaceFlag {
    /// The vcluster's namespace on the host, where to look up whatever no other flag gives
    #[arg(short, long, value_name = "NAME", value_parser = parse::namespace)]
    pub namespace: Option<String>,
}

#[derive(Args)]
#[command(next_help_heading = "Clusters")]
pub struct CommonFlags {
    /// The vcluster's name, as in its host pods' managed-by label
    #[arg(long, value_name = "NAME", value_parser = parse::vcluster_name)]
    pub vcluster_name: Option<String>,

    /// The virtual cluster's kubeconfig
    #[arg(long, value_name = "FILE")]
    pub virtual_kubeconfig: Option<PathBuf>,

    /// A Secret on the host that holds the virtual cluster's kubeconfig, instead of a file
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parsers::namespaced)]
    pub virtual_kubeconfig_secret: Option<NamespacedName>,

    /// The kubeconfig's key in that Secret
    #[arg(long, value_name = "KEY", default_value = "config")]
    pub virtual_kubeconfig_key: String,

    /// A context in the virtual cluster's kubeconfig or, if none is given, in the host's
    #[arg(long, value_name = "NAME")]
    pub virtual_context: Option<String>,

    /// The virtual API server, instead of the kubeconfig's
    #[arg(long, value_name = "URL", value_parser = parsers::server)]
    pub virtual_server: Option<http::Uri>,

    /// The name to expect in the virtual API server's certificate
    #[arg(long, value_name = "NAME")]
    pub virtual_tls_server_name: Option<String>,

    /// Reach the virtual API server without any proxy that the environment names
    #[arg(long)]
    pub virtual_no_proxy: bool,

    #[command(flatten)]
    pub host: HostFlags,

    /// Where the host pods are; repeatable; by default the context's namespace
    #[arg(long, value_name = "NAME", value_parser = |text: &str| CommaList::parse(text, parse::namespace))]
    host_namespace: Vec<CommaList<String>>,

    /// Look for host pods in every namespace
    #[arg(long)]
    all_host_namespaces: bool,

    #[command(flatten)]
    pub rules: RuleFlags,

    #[command(flatten)]
    pub logs: LogFlags,
}

impl CommonFlags {
    pub fn first_host_namespace(&self) -> Option<String> {
        CommaList::join(&self.host_namespace)?.into_iter().next()
    }

    /// `None` if no flag names any.
    pub fn host_scopes(&self) -> Option<Vec<Scope>> {
        if self.all_host_namespaces {
            return Some(vec![Scope::All]);
        }
        let names: BTreeSet<String> = CommaList::join(&self.host_namespace)?.into_iter().collect();
        if names.is_empty() { None } else { Some(names.into_iter().map(Scope::Namespace).collect()) }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Control plane")]
pub struct ControlPlaneFlags {
    /// vcluster's namespace, which also has our Lease and the PodStatusSync; by default the first host namespace
    #[arg(long, value_name = "NAME", value_parser = parse::namespace)]
    pub control_plane_namespace: Option<String>,

    /// vcluster's workload: NAME, statefulset/NAME or deployment/NAME; by default the vcluster's name
    #[arg(long, value_name = "WORKLOAD", value_parser = parsers::workload)]
    control_plane_workload: Option<Workload>,

    /// The labels of vcluster's pods; by default app=vcluster and release set to the vcluster's name
    #[arg(long, value_name = "SELECTOR", value_parser = parse::selector)]
    control_plane_selector: Option<String>,

    /// The Lease that vcluster's controller manager renews in the virtual cluster
    #[arg(long, value_name = "NAMESPACE/NAME", value_parser = parsers::namespaced)]
    #[arg(default_value = "kube-system/kube-controller-manager")]
    pub control_plane_lease: NamespacedName,

    /// Do not wait for the controller manager's Lease
    #[arg(long)]
    pub skip_control_plane_lease: bool,
}

impl ControlPlaneFlags {
    pub fn apply_to(&self, config: &mut Config) {
        if let Some(namespace) = &self.control_plane_namespace {
            config.namespace.clone_from(namespace);
        }
        config.custom_workload.clone_from(&self.control_plane_workload);
        config.custom_selector.clone_from(&self.control_plane_selector);
    }
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub config: Config,

    /// Start once the virtual control plane is active, as `wait` defines it
    #[arg(long)]
    pub wait_for_control_plane: bool,

    /// Where /healthz, /readyz and /metrics are served
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:8080", value_parser = parsers::address)]
    pub admin_address: SocketAddr,

    #[command(flatten)]
    pub common: CommonFlags,

    #[command(flatten)]
    pub control_plane: ControlPlaneFlags,
}
