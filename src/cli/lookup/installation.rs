//! One vcluster and what is installed in it, as the host shows it.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, StatefulSet},
        core::v1::{Container, Pod, PodSpec, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::core::PartialObjectMeta;
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::LookupError;
use crate::{
    client::{Cluster, Collection, NamespacedName, SecretKey, values::Values},
    controller::parse,
    leadership::{ControlPlanePod, Handover, LeaseRequest, PLUGIN_NAME, RecordedRules},
    plugin::PluginKeys,
    sync::{
        ApiError, Scope,
        plan::Rules,
        pod::{MANAGED_BY, RawObject},
    },
};

/// A value, or why it could not be read.
pub type Readable<T> = Result<T, String>;

/// A StatefulSet or a Deployment.
#[derive(Deserialize)]
pub struct WorkloadObject {
    pub metadata: ObjectMeta,
    pub spec: WorkloadSpec,
    #[serde(default)]
    pub status: WorkloadStatus,
}

#[derive(Deserialize)]
pub struct WorkloadSpec {
    pub replicas: Option<u32>,
    pub template: PodTemplateSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct WorkloadStatus {
    /// The pods that exist.
    pub replicas: u32,
}

pub fn label<'a>(metadata: &'a ObjectMeta, key: &str) -> &'a str {
    metadata.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str)
}

impl WorkloadObject {
    pub async fn of_vclusters(host: &Cluster, scope: &Scope) -> Result<Vec<Self>, ApiError> {
        let sets = Collection::of::<StatefulSet>(scope).labels("app=vcluster,release");
        let deployments = Collection::of::<Deployment>(scope).labels("app=vcluster,release");
        let (mut all, more) = tokio::try_join!(host.items::<Self>(&sets), host.items::<Self>(&deployments))?;
        all.extend(more);
        all.retain(|workload| parse::vcluster_name(workload.release()).is_ok());
        Ok(all)
    }

    pub fn release(&self) -> &str {
        label(&self.metadata, "release")
    }

    pub fn namespace(&self) -> &str {
        self.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn pod(&self) -> Option<&PodSpec> {
        self.spec.template.spec.as_ref()
    }

    pub fn service_account(&self) -> String {
        let name = self.pod().and_then(|pod| pod.service_account_name.as_deref()).unwrap_or("default");
        format!("system:serviceaccount:{}:{name}", self.namespace())
    }

    fn plugin(&self) -> Option<&Container> {
        self.pod()?.init_containers.iter().flatten().find(|container| container.name == PLUGIN_NAME)
    }

    /// By the pod template.
    pub fn handover(&self) -> Handover {
        Handover::of_pod(self.plugin().map(|plugin| plugin.args.as_deref().unwrap_or_default()))
    }
}

/// The hand-over of each vcluster that has a pod which can run, by the vcluster's namespace and name.
pub async fn handovers(
    host: &Cluster,
    scope: &Scope,
) -> Result<BTreeMap<(String, String), Handover>, ApiError> {
    let collection = Collection::of::<Pod>(scope).labels(format!("app=vcluster,release,!{MANAGED_BY}"));
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for json in host.items::<Box<RawValue>>(&collection).await? {
        let Ok(raw) = RawObject::new(json.get().as_bytes()) else { continue };
        let Ok(pod) = serde_json::from_slice::<PartialObjectMeta>(raw.json) else { continue };
        let vcluster = (raw.id.namespace.clone(), label(&pod.metadata, "release").to_owned());
        pods.entry(vcluster).or_default().push(ControlPlanePod::of(&raw, &[]));
    }
    Ok(pods.into_iter().filter_map(|(vcluster, pods)| Some((vcluster, Handover::of_pods(&pods)?))).collect())
}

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
        let plugin = self.values.as_ref()?.plugins.as_ref().and_then(|plugins| plugins.get(PLUGIN_NAME));
        Ok(plugin.map(|plugin| PluginKeys::parse(&plugin.config.to_string())))
    }

    /// The rules in force, as the fallback chooses them.
    pub fn rules(&self) -> Readable<Rules> {
        let recorded = self.recorded_rules.as_ref()?;
        if *recorded != RecordedRules::NoDaemon {
            return recorded
                .or(None)
                .ok_or_else(|| "this release cannot read the rules on the Lease".to_owned());
        }
        let PluginKeys { config, problems, .. } = self.plugin_keys()?.unwrap_or_default();
        config.rules.ok_or_else(|| format!("the plugin's config is bad: {}", problems.join("; ")))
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
    serde_saphyr::from_str(text.expose_secret())
        .map_err(|_| format!("the values in the Secret {} cannot be read", source.secret))
}
