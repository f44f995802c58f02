//! One vcluster and what is installed in it, as the host shows it.

use secrecy::ExposeSecret;

use super::{LookupError, WorkloadObject};
use crate::{
    client::{
        Cluster, NamespacedName, SecretKey,
        values::{Values, from_go_yaml},
    },
    leadership::{LeaseRequest, PLUGIN_NAME, RecordedRules},
    plugin::PluginKeys,
    sync::{Scope, plan::Rules},
};

/// A value, or why it could not be read.
pub type Readable<T> = Result<T, String>;

pub struct Installation {
    pub vcluster: String,
    pub namespace: String,
    pub workload: Readable<WorkloadObject>,
    pub values: Readable<Values>,
    pub recorded_rules: Readable<RecordedRules>,
}

impl Installation {
    /// With `may_be_absent`, a vcluster that is named need not look like one from vcluster's chart.
    pub async fn read(
        host: &Cluster,
        namespace: &str,
        name: Option<&str>,
        may_be_absent: bool,
    ) -> Result<Self, LookupError> {
        let found = WorkloadObject::of_vclusters(host, &Scope::Namespace(namespace.to_owned())).await;
        let (vcluster, workload) = match (found, name) {
            (Err(error), Some(name)) if error.code() == Some(403) => {
                (name.to_owned(), Err(error.to_string()))
            }
            (Err(error), None) if error.code() == Some(403) => {
                return Err(LookupError::Fatal(format!("{error}; or give --vcluster-name")));
            }
            (Err(error), _) => return Err(error.into()),
            (Ok(found), Some(name)) if found.is_empty() && may_be_absent => (
                name.to_owned(),
                Err(format!("no workload in {namespace} has the labels app=vcluster,release={name}")),
            ),
            (Ok(found), name) => {
                let workload = choose(found, namespace, name).map_err(LookupError::Fatal)?;
                (workload.release().to_owned(), Ok(workload))
            }
        };
        let (values, lease) = tokio::join!(
            read_values(host, namespace, &vcluster),
            host.lease(namespace, &vcluster, LeaseRequest::Get)
        );
        let recorded_rules =
            lease.map(|lease| lease.unwrap_or_default().record.rules).map_err(|error| error.to_string());
        Ok(Self { vcluster, namespace: namespace.to_owned(), workload, values, recorded_rules })
    }

    /// Where vcluster puts its pods.
    pub fn host_scopes(&self) -> Vec<Scope> {
        let scopes = self.values.as_ref().map(|values| values.host_scopes(&self.vcluster, &self.namespace));
        let scopes = scopes.unwrap_or_default();
        if scopes.is_empty() { vec![Scope::Namespace(self.namespace.clone())] } else { scopes }
    }

    /// The plugin's `config`, if vcluster's values have the plugin.
    pub fn plugin_keys(&self) -> Readable<Option<PluginKeys>> {
        let plugins = self.values.as_ref()?.plugins();
        Ok(plugins.get(PLUGIN_NAME).map(|plugin| PluginKeys::parse(&plugin.config.to_string())))
    }

    /// The rules in force, as the plugin chooses them.
    pub fn rules(&self) -> Readable<Rules> {
        let recorded = self.recorded_rules.as_ref()?;
        if *recorded != RecordedRules::NoDaemon {
            return recorded
                .or(None)
                .ok_or_else(|| "this release cannot read the rules on the Lease".to_owned());
        }
        let PluginKeys { rules, problems, .. } = self.plugin_keys()?.unwrap_or_else(|| PluginKeys::parse(""));
        rules.ok_or_else(|| format!("the plugin's config is bad: {}", problems.join("; ")))
    }
}

fn choose(mut found: Vec<WorkloadObject>, namespace: &str, name: Option<&str>) -> Readable<WorkloadObject> {
    if found.is_empty() {
        return Err(format!(
            "the host has no vcluster in the namespace {namespace}; `list -A` shows where they are"
        ));
    }
    let names = found.iter().map(WorkloadObject::release).collect::<Vec<_>>().join(", ");
    found.retain(|workload| name.is_none_or(|name| workload.release() == name));
    let problem = match (found.pop(), name) {
        (Some(workload), _) if found.is_empty() || name.is_some() => return Ok(workload),
        (_, Some(name)) => format!("no vcluster {name}"),
        (_, None) => "several vclusters".to_owned(),
    };
    Err(format!("the namespace {namespace} has {problem}; give --vcluster-name one of: {names}"))
}

async fn read_values(host: &Cluster, namespace: &str, vcluster: &str) -> Readable<Values> {
    let secret = NamespacedName { namespace: namespace.to_owned(), name: format!("vc-config-{vcluster}") };
    let source = SecretKey { secret, key: "config.yaml".to_owned() };
    let found = host.get_secret(&source).await.map_err(|error| error.to_string())?;
    let text = found.and_then(|secret| source.text(secret).ok());
    let text =
        text.ok_or_else(|| format!("the Secret {} with vcluster's values is absent", source.secret))?;
    // The parser's own words would quote the values, which may hold credentials.
    from_go_yaml(text.expose_secret())
        .ok_or_else(|| format!("the values in the Secret {} cannot be read", source.secret))
}
