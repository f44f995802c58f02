//! The daemon's Deployment on the host, and its flags as the daemon's own parser reads them.

use clap::{Args, Command, FromArgMatches};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Container, PodSpec},
    rbac::v1::RoleBinding,
};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::workload::WorkloadObject;
use crate::{
    cli::{
        Result,
        environment::{self, variable},
        flags::Run,
    },
    client::{Cluster, Collection, chart_release},
    sync::{ApiError, Rules, Scope, parse, printable},
};

/// The annotation on the chart's Deployment that holds [`FallbackSettings`].
const FALLBACK_SETTINGS: &str = "pod-status-syncer.dev/fallback";

#[derive(Deserialize)]
pub struct FallbackSettings {
    pub enabled: bool,
    /// The chart is not part of a parent chart.
    #[serde(default, rename = "ownRelease")]
    pub has_own_release: bool,
    /// The keys of the plugin's `config`, but for the rules.
    pub config: Map<String, Value>,
}

pub struct Daemon {
    pub workload: WorkloadObject,
    pub flags: Result<Run>,
}

impl Daemon {
    pub async fn find(host: &Cluster, namespace: &str, vcluster: &str) -> Result<Option<Self>> {
        if let Some(daemon) = Self::all_in(host, namespace, vcluster).await?.into_iter().next() {
            return Ok(Some(daemon));
        }
        // A release in another namespace binds its service account in vcluster's.
        let release = format!("release={}", chart_release(vcluster));
        let bindings = Collection::inside::<RoleBinding>(namespace).labels(release);
        let bindings: Vec<RoleBinding> = bindings.items(host).await?;
        // One namespace may have daemons for several vclusters of the same name.
        let serves_this_one = |daemon: &Self| match &daemon.flags {
            Ok(flags) => flags.control_plane.control_plane_namespace.as_deref() == Some(namespace),
            Err(_) => true,
        };
        let subjects = bindings.into_iter().flat_map(|binding| binding.subjects).flatten();
        for elsewhere in subjects.filter_map(|subject| parse::namespace(&subject.namespace?).ok()) {
            let daemons = Self::all_in(host, &elsewhere, vcluster).await?;
            if let Some(daemon) = daemons.into_iter().find(serves_this_one) {
                return Ok(Some(daemon));
            }
        }
        Ok(None)
    }

    /// The releases of our chart.
    pub async fn of_charts(host: &Cluster, scope: &Scope) -> Result<Vec<Self>, ApiError> {
        let candidates = Collection::of::<Deployment>(scope).labels("release,app!=vcluster");
        let mut workloads = candidates.items::<WorkloadObject>(host).await?;
        workloads.retain(|workload| workload.annotation(FALLBACK_SETTINGS).is_some());
        let daemon = |workload: WorkloadObject| Some(Self { flags: parse_flags(workload.pod()?), workload });
        Ok(workloads.into_iter().filter_map(daemon).collect())
    }

    /// The namespace and the name of the vcluster that it serves.
    pub fn vcluster(&self) -> Option<(&str, &str)> {
        let flags = self.flags.as_ref().ok()?;
        Some((flags.control_plane.control_plane_namespace.as_ref()?, flags.common.vcluster_name.as_ref()?))
    }

    pub fn rules(&self) -> Result<Rules> {
        Ok(self.flags.as_ref()?.common.rules.over(Rules::default()))
    }

    pub fn container(&self) -> Option<&Container> {
        self.workload.pod()?.containers.iter().find(|container| arguments(container).is_some())
    }

    pub fn image(&self) -> Option<&str> {
        self.container()?.image.as_deref()
    }

    /// `None` for a daemon that no chart of this release has made.
    pub fn fallback_settings(&self) -> Result<Option<FallbackSettings>> {
        let Some(json) = self.workload.annotation(FALLBACK_SETTINGS) else { return Ok(None) };
        serde_json::from_str(json).map_err(|_| {
            format!("the annotation {FALLBACK_SETTINGS} on the daemon's Deployment is damaged; upgrade its release").into()
        })
    }

    /// A daemon that does harm comes first, and then one that may.
    async fn all_in(host: &Cluster, namespace: &str, vcluster: &str) -> Result<Vec<Self>> {
        let mut daemons = Vec::new();
        for workload in Collection::inside::<Deployment>(namespace).items::<WorkloadObject>(host).await? {
            let Some(pod) = workload.pod() else { continue };
            let flags = parse_flags(pod);
            // A daemon that our chart did not make has only its flags to say which vcluster it serves.
            let may_serve_it = match &flags {
                Ok(flags) => flags.common.vcluster_name.as_deref() == Some(vcluster),
                Err(_) => looks_like_a_daemon(pod) && !workload.release().ends_with(&chart_release("")),
            };
            if may_serve_it || workload.release() == chart_release(vcluster) {
                daemons.push(Self { workload, flags });
            }
        }
        daemons.sort_by_key(|daemon| {
            (!daemon.flags.as_ref().is_ok_and(|flags| flags.config.writes_alone()), daemon.flags.is_ok())
        });
        Ok(daemons)
    }
}

fn looks_like_a_daemon(pod: &PodSpec) -> bool {
    pod.containers.iter().any(|container| {
        container.image.iter().any(|image| image.contains(env!("CARGO_PKG_NAME")))
            || container.env.iter().flatten().any(|set| set.name.starts_with(&variable("")))
    })
}

/// The flags that the commands look at. Any other variable may have a value that only the kubelet can work out.
const FLAGS_READ: [&str; 11] = [
    "vcluster-name",
    "control-plane-namespace",
    "host-namespace",
    "all-host-namespaces",
    "host-condition",
    "reserved-condition",
    "tenant-condition",
    "upward-only",
    "sole-writer",
    "dry-run",
    "leader-elect",
];

/// The arguments from `run` on, if the container runs that command.
fn arguments(container: &Container) -> Option<Vec<&String>> {
    let after_program = container.command.iter().flatten().skip(1);
    let arguments: Vec<_> = after_program.chain(container.args.iter().flatten()).collect();
    (*arguments.first()? == "run").then_some(arguments)
}

fn parse_flags(pod: &PodSpec) -> Result<Run> {
    let daemon = pod.containers.iter().find_map(|container| Some((container, arguments(container)?)));
    let (container, arguments) = daemon.ok_or("no container of the daemon's pod has the command `run`")?;
    if container.env_from.iter().flatten().next().is_some() {
        return Err("the daemon's container has envFrom, which may set any flag".into());
    }

    let mut command = environment::accept_yes_and_no(Run::augment_args(Command::new("run")));
    for flag in FLAGS_READ {
        let name = variable(flag);
        let Some(set) = container.env.iter().flatten().rfind(|set| set.name == name) else { continue };
        if set.value_from.is_some() {
            return Err(format!("the daemon's container takes {name} from another object").into());
        }
        // A variable acts as its flag's default, and an empty one is not set.
        if let Some(value) = set.value.clone().filter(|value| !value.trim().is_empty()) {
            command = command.mut_arg(flag.replace('-', "_"), |arg| arg.default_value(value));
        }
    }
    let run = command.try_get_matches_from(arguments).and_then(|matches| Run::from_arg_matches(&matches));
    run.map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().next().unwrap_or_default().trim_start_matches("error: ");
        format!("the daemon's flags cannot be read: {}", printable(cause)).into()
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn read(container: Value) -> Result<Run> {
        let pod = json!({"containers": [{"name": "mesh", "args": ["proxy"]}, container]});
        parse_flags(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn every_variable_that_is_read_belongs_to_a_flag_and_a_bad_value_is_an_error() {
        for flag in FLAGS_READ {
            let env = json!([{"name": variable(flag), "value": "$(ELSEWHERE)"}]);
            let error = read(json!({"name": "d", "args": ["run"], "env": env})).err().unwrap();
            assert!(error.to_string().contains(flag), "{error}");
        }
    }

    #[test]
    fn a_sole_writer_is_found_however_it_is_spelled() {
        let set = |value: &str| json!({"name": variable("sole-writer"), "value": value});
        let address = json!({"name": variable("admin-address"), "value": "$(POD_IP):8080"});
        let from_map = json!({"name": variable("sole-writer"), "valueFrom": {"configMapKeyRef": {"name": "m", "key": "k"}}});
        for (mut container, expected) in [
            (json!({"args": ["run"], "env": [address]}), Some(false)),
            (json!({"args": ["run"], "env": [set("1")]}), Some(true)),
            (json!({"args": ["run"], "env": [set("off"), set("Yes")]}), Some(true)),
            (json!({"args": ["run"], "env": [set("true"), set(" ")]}), Some(false)),
            (json!({"args": ["run", "--sole-writer"], "env": [set("0")]}), Some(true)),
            (json!({"args": ["run", "--dry-run"], "env": [set("on")]}), Some(false)),
            (json!({"command": ["/pod-status-syncer", "run", "--sole-writer"]}), Some(true)),
            (json!({"command": ["/pod-status-syncer"], "args": ["run", "--sole-writer"]}), Some(true)),
            (json!({"args": ["run"], "env": [from_map]}), None),
            (json!({"args": ["run"], "envFrom": [{"configMapRef": {"name": "m"}}]}), None),
            (json!({"command": ["sh", "-c", "pod-status-syncer run --sole-writer"]}), None),
        ] {
            container["name"] = "d".into();
            assert_eq!(
                read(container.clone()).ok().map(|flags| flags.config.writes_alone()),
                expected,
                "{container}"
            );
        }
    }
}
