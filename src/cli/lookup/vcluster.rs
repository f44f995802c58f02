//! One vcluster and what is installed in it, as the host shows it.

use std::sync::Arc;

use secrecy::ExposeSecret;

use super::{control_plane::ControlPlane, daemon::Daemon, workload::WorkloadObject};
use crate::{
    cli::{Error, Result, flags::HostFlags},
    client::{
        Cluster, NamespacedName, SecretKey,
        values::{Values, from_go_yaml},
    },
    leadership::{Lease, LeaseRequest, PLUGIN_NAME},
    plugin::PluginKeys,
    sync::{Rules, Scope},
};

const UNREADABLE: &str = "this release cannot read the rules on the Lease";

pub struct Vcluster {
    pub host: Arc<Cluster>,
    /// For the commands that are printed for a person to run.
    pub host_flags: HostFlags,
    pub name: String,
    pub namespace: String,
    /// `None` until [`Self::find_daemon`] has found one.
    pub daemon: Option<Daemon>,
    workload: Result<WorkloadObject>,
    values: Result<Values>,
    lease: Result<Lease>,
    control_plane: Result<ControlPlane>,
}

impl Vcluster {
    /// With `may_be_absent`, a vcluster that is named need not look like one from vcluster's chart.
    pub async fn read(
        host: &Arc<Cluster>,
        host_flags: &HostFlags,
        namespace: &str,
        name: Option<&str>,
        may_be_absent: bool,
    ) -> Result<Self> {
        let found = WorkloadObject::of_vclusters(host, &Scope::Namespace(namespace.to_owned())).await;
        let (name, workload) = match (found, name) {
            (Err(error), Some(name)) if error.code() == Some(403) => (name.to_owned(), Err(error.into())),
            (Err(error), None) if error.code() == Some(403) => {
                return Err(Error::Invalid(format!("{error}; or give --vcluster-name")));
            }
            (Err(error), _) => return Err(error.into()),
            (Ok(found), Some(name)) if found.is_empty() && may_be_absent => (
                name.to_owned(),
                Err(format!("no workload in {namespace} has the labels app=vcluster,release={name}").into()),
            ),
            (Ok(found), name) => {
                let workload = choose(found, namespace, name)?;
                (workload.release().to_owned(), Ok(workload))
            }
        };
        Ok(Self::of(host, host_flags, namespace.to_owned(), name, workload).await)
    }

    pub async fn of(
        host: &Arc<Cluster>,
        host_flags: &HostFlags,
        namespace: String,
        name: String,
        workload: Result<WorkloadObject>,
    ) -> Self {
        let (values, lease, control_plane) = tokio::join!(
            read_values(host, &namespace, &name),
            host.lease(&namespace, &name, LeaseRequest::Get),
            ControlPlane::of(host, &namespace, &name)
        );
        let lease = lease.map(|lease| *lease.unwrap_or_default()).map_err(Error::from);
        let control_plane = control_plane.map_err(Error::from);
        let host = host.clone();
        let host_flags = host_flags.clone();
        Self { host, host_flags, name, namespace, daemon: None, workload, values, lease, control_plane }
    }

    pub async fn find_daemon(&mut self) -> Result<()> {
        self.daemon = Daemon::find(&self.host, &self.namespace, &self.name).await?;
        Ok(())
    }

    pub fn workload(&self) -> Result<&WorkloadObject> {
        Ok(self.workload.as_ref()?)
    }

    pub fn values(&self) -> Result<&Values> {
        Ok(self.values.as_ref()?)
    }

    /// Empty if there is none.
    pub fn lease(&self) -> Result<&Lease> {
        Ok(self.lease.as_ref()?)
    }

    pub fn control_plane(&self) -> Result<&ControlPlane> {
        Ok(self.control_plane.as_ref()?)
    }

    /// Where vcluster puts its pods.
    pub fn host_scopes(&self) -> Vec<Scope> {
        let scopes = self.values.as_ref().map(|values| values.host_scopes(&self.name, &self.namespace));
        let scopes = scopes.unwrap_or_default();
        if scopes.is_empty() { vec![Scope::Namespace(self.namespace.clone())] } else { scopes }
    }

    /// The plugin's `config`, if vcluster's values have the plugin.
    pub fn plugin_keys(&self) -> Result<Option<PluginKeys>> {
        let plugins = self.values()?.plugins();
        Ok(plugins.get(PLUGIN_NAME).map(|plugin| PluginKeys::parse(&plugin.config.to_string())))
    }

    /// Those of the plugin's `config`. Once vcluster's values have lost the plugin, those that it last recorded.
    pub fn plugins_rules(&self) -> Result<Rules> {
        match self.plugin_keys() {
            Ok(Some(PluginKeys { rules, problems, .. })) => {
                rules.ok_or_else(|| format!("the plugin's config is bad: {}", problems.join("; ")).into())
            }
            Err(cause) if self.lease()?.plugin.is_none() => Err(cause),
            _ => self.lease()?.plugins_rules().read().ok_or_else(|| UNREADABLE.into()),
        }
    }

    /// Those that the last daemon has recorded.
    pub fn daemons_rules(&self) -> Result<Rules> {
        self.lease()?.record.rules.read().ok_or_else(|| UNREADABLE.into())
    }

    /// The rules in force.
    pub fn rules(&self) -> Result<Rules> {
        Ok(self.daemons_rules()?.plus(&self.plugins_rules()?))
    }
}

fn choose(mut found: Vec<WorkloadObject>, namespace: &str, name: Option<&str>) -> Result<WorkloadObject> {
    if found.is_empty() {
        let hint = "`list -A` shows where they are";
        return Err(format!("the host has no vcluster in the namespace {namespace}; {hint}").into());
    }
    let names = found.iter().map(WorkloadObject::release).collect::<Vec<_>>().join(", ");
    found.retain(|workload| name.is_none_or(|name| workload.release() == name));
    let problem = match (found.pop(), name) {
        (Some(workload), _) if found.is_empty() || name.is_some() => return Ok(workload),
        (_, Some(name)) => format!("no vcluster {name}"),
        (_, None) => "several vclusters".to_owned(),
    };
    Err(format!("the namespace {namespace} has {problem}; give --vcluster-name one of: {names}").into())
}

async fn read_values(host: &Cluster, namespace: &str, vcluster: &str) -> Result<Values> {
    let secret = NamespacedName { namespace: namespace.to_owned(), name: format!("vc-config-{vcluster}") };
    let source = SecretKey { secret, key: "config.yaml".to_owned() };
    let found = host.get(namespace, &source.secret.name).await?;
    let text = found.and_then(|secret| source.text(secret).ok());
    let text =
        text.ok_or_else(|| format!("the Secret {} with vcluster's values is absent", source.secret))?;
    // The parser's own words would quote the values, which may hold credentials.
    from_go_yaml(text.expose_secret())
        .ok_or_else(|| format!("the values in the Secret {} cannot be read", source.secret).into())
}
