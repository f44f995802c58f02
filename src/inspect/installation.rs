//! One vcluster and what is installed beside it, as the host shows it.

use std::sync::Arc;

use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{Container, PodSpec, PodTemplateSpec},
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use secrecy::ExposeSecret;
use serde::Deserialize;

use crate::{
    client::{
        Cluster, Scope, chart_release,
        control_plane::{LookupError, Namespaced},
        lookout,
        secret::SecretKey,
        values::Values,
        watch::Collection,
    },
    controller::{Lookout, parse},
    leadership::{FALLBACK_FLAG, LastRules, LeaseExt, LeaseRequest, PLUGIN_NAME, lease_name},
    plugin::Config,
    sync::{ApiError, plan::Rules},
};

/// Or why it could not be read.
pub type Read<T> = Result<T, String>;

/// A StatefulSet or a Deployment.
#[derive(Deserialize)]
pub struct Workload {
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

impl Workload {
    pub async fn of_vclusters(host: &Cluster, scope: &Scope) -> Result<Vec<Self>, ApiError> {
        let [sets, deployments] = ["statefulsets", "deployments"].map(|resource| {
            Collection::of("apis/apps/v1", resource, scope, Some("app=vcluster,release".to_owned()))
        });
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

    pub fn plugin(&self) -> Option<&Container> {
        self.pod()?.init_containers.iter().flatten().find(|container| container.name == PLUGIN_NAME)
    }

    fn seems_to_be_a_daemon(&self) -> bool {
        self.pod().iter().flat_map(|pod| &pod.containers).any(|container| {
            container.image.iter().any(|image| image.contains(env!("CARGO_PKG_NAME")))
                || container.env.iter().flatten().any(|set| set.name.starts_with(&parse::variable("")))
        })
    }

    pub fn has_fallback(&self) -> bool {
        self.plugin().iter().flat_map(|plugin| plugin.args.iter().flatten()).any(|arg| arg == FALLBACK_FLAG)
    }
}

/// What a deployed daemon has been told.
pub struct DaemonFlags {
    pub vcluster: Option<String>,
    pub control_plane_namespace: Option<String>,
    pub watched_scopes: Vec<Scope>,
    pub rules: Rules,
    /// It writes without the hand-over.
    pub is_sole_writer: bool,
    pub leader_elect: bool,
}

/// The daemon's own parser, which is the command line's.
pub type FlagParser = fn(&PodSpec) -> Read<DaemonFlags>;

pub struct Installation {
    pub vcluster: String,
    pub namespace: String,
    pub workload: Read<Workload>,
    pub values: Read<Values>,
    /// The daemon's Deployment, wherever it is.
    pub daemon: Read<Option<Workload>>,
    pub daemon_flags: Read<Option<DaemonFlags>>,
    lease: Read<Option<Arc<Lease>>>,
}

impl Installation {
    /// With `may_be_absent`, a named vcluster need not look like one from vcluster's chart.
    pub async fn read(
        host: &Cluster,
        namespace: &str,
        name: Option<&str>,
        may_be_absent: bool,
        parse: FlagParser,
    ) -> Result<Self, LookupError> {
        let found = Workload::of_vclusters(host, &Scope::Namespace(namespace.to_owned())).await;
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
        let lease_name = lease_name(&vcluster);
        let (values, daemon, lease) = tokio::join!(
            read_values(host, namespace, &vcluster),
            read_daemon(host, namespace, &vcluster, parse),
            host.lease(namespace, &lease_name, LeaseRequest::Get)
        );
        let (daemon, lease) =
            (daemon.map_err(|error| error.to_string()), lease.map_err(|error| error.to_string()));
        let daemon_flags = match &daemon {
            Ok(daemon) => daemon.as_ref().and_then(Workload::pod).map(parse).transpose(),
            Err(cause) => Err(cause.clone()),
        };
        Ok(Self { vcluster, namespace: namespace.to_owned(), workload, values, daemon, daemon_flags, lease })
    }

    /// Where vcluster puts its pods.
    pub fn host_scopes(&self) -> Vec<Scope> {
        let scopes = match (&self.values, &self.daemon_flags) {
            (Ok(values), _) => values.host_scopes(&self.vcluster, &self.namespace),
            (_, Ok(Some(daemon))) => daemon.watched_scopes.clone(),
            _ => Vec::new(),
        };
        if scopes.is_empty() { vec![Scope::Namespace(self.namespace.clone())] } else { scopes }
    }

    /// The plugin's `config`.
    pub fn config(&self) -> Read<Option<Config>> {
        let plugin = self.values.as_ref()?.plugins.as_ref().and_then(|plugins| plugins.get(PLUGIN_NAME));
        Ok(plugin.map(|plugin| Config::parse(&plugin.config.to_string())))
    }

    /// Those that are in force, as a fallback would choose them. A daemon that has recorded none has its flags.
    pub fn rules(&self) -> Read<Rules> {
        let recorded = self.lease.iter().flatten().map(|lease| lease.last_rules()).next();
        match (&self.daemon, recorded) {
            (Ok(None), _) => match self.config()? {
                Some(config) if config.has_bad_rule => {
                    Err(format!("the plugin's config is bad: {}", config.problems.join("; ")))
                }
                config => Ok(config.map(|config| config.rules).unwrap_or_default()),
            },
            (_, Some(LastRules::Known(rules))) => Ok(rules),
            _ => {
                Ok(self.daemon_flags.as_ref()?.as_ref().map(|flags| flags.rules.clone()).unwrap_or_default())
            }
        }
    }
}

fn choose(mut found: Vec<Workload>, namespace: &str, name: Option<&str>) -> Read<Workload> {
    let names = found.iter().map(Workload::release).collect::<Vec<_>>().join(", ");
    found.retain(|workload| name.is_none_or(|name| workload.release() == name));
    match (found.pop(), name) {
        _ if names.is_empty() => Err(format!(
            "the host has no vcluster in the namespace {namespace}; `list -A` shows where they are"
        )),
        (Some(workload), _) if found.is_empty() || name.is_some() => Ok(workload),
        (_, Some(name)) => Err(format!(
            "the namespace {namespace} has no vcluster {name}; give --vcluster-name one of: {names}"
        )),
        (_, None) => Err(format!(
            "the namespace {namespace} has several vclusters; give --vcluster-name one of: {names}"
        )),
    }
}

async fn read_values(host: &Cluster, namespace: &str, vcluster: &str) -> Read<Values> {
    let name = format!("vc-config-{vcluster}");
    let secret = SecretKey {
        secret: Namespaced { namespace: namespace.to_owned(), name: name.clone() },
        key: "config.yaml".to_owned(),
    };
    let text = host.read_secret(&secret).await.map_err(|error| match error.api() {
        Some(error) => error.to_string(),
        None => format!("the Secret {namespace}/{name} with vcluster's values is absent"),
    })?;
    // The parser's own words would quote the values, which may hold credentials.
    serde_saphyr::from_str(text.expose_secret())
        .map_err(|_| format!("the values in the Secret {namespace}/{name} cannot be read"))
}

async fn read_daemon(
    host: &Cluster,
    namespace: &str,
    vcluster: &str,
    parse: FlagParser,
) -> Result<Option<Workload>, ApiError> {
    let flags = |workload: &Workload| parse(workload.pod()?).ok();
    // One that the chart did not make has only its flags to say which vcluster it serves.
    let read = async |namespace: &str| {
        let scope = Scope::Namespace(namespace.to_owned());
        let mut daemons: Vec<Workload> =
            host.items(&Collection::of("apis/apps/v1", "deployments", &scope, None)).await?;
        daemons.retain(|workload| match flags(workload) {
            _ if workload.release() == chart_release(vcluster) => true,
            Some(flags) => flags.vcluster.as_deref() == Some(vcluster),
            None => workload.seems_to_be_a_daemon() && !workload.release().ends_with(&chart_release("")),
        });
        // Of several, the one that does harm is the one to judge, and then one that may.
        daemons.sort_by_key(|daemon| match flags(daemon) {
            Some(flags) if flags.is_sole_writer => 0,
            None => 1,
            Some(_) => 2,
        });
        Ok::<_, ApiError>(daemons)
    };
    // A namespace of the platform's may have daemons for several vclusters of one name.
    let is_ours = |daemon: &Workload| {
        flags(daemon).is_none_or(|flags| flags.control_plane_namespace.as_deref() == Some(namespace))
    };
    if let Some(daemon) = read(namespace).await?.into_iter().next() {
        return Ok(Some(daemon));
    }
    // A release in another namespace has left that namespace's name here.
    for marker in host.items::<Lease>(&lookout::collection(Lookout::Release, namespace, vcluster)).await? {
        let elsewhere =
            marker.metadata.name.as_deref().and_then(|name| parse::namespace(name.split('.').nth(1)?).ok());
        if let Some(daemon) =
            read(&elsewhere.unwrap_or_else(|| namespace.to_owned())).await?.into_iter().find(is_ours)
        {
            return Ok(Some(daemon));
        }
    }
    Ok(None)
}
