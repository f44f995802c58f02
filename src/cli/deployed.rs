//! The flags of a daemon that is deployed on the host, read by the daemon's own parser.

use clap::{Args, Command, FromArgMatches};
use k8s_openapi::api::core::v1::{Container, PodSpec};

use super::run::Run;
use crate::{controller::parse::variable, inspect::DaemonFlags, sync::text::printable};

/// Those behind [`DaemonFlags`]. Any other variable may have a value that only the kubelet can work out.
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

/// From `run` on, if the container runs that command.
fn arguments(container: &Container) -> Option<Vec<&String>> {
    let after_program = container.command.iter().flatten().skip(1);
    let arguments: Vec<_> = after_program.chain(container.args.iter().flatten()).collect();
    (*arguments.first()? == "run").then_some(arguments)
}

pub fn daemon_flags(pod: &PodSpec) -> Result<DaemonFlags, String> {
    let daemon = pod.containers.iter().find_map(|container| Some((container, arguments(container)?)));
    let (container, arguments) = daemon.ok_or("no container of the daemon's pod has the command `run`")?;
    if container.env_from.iter().flatten().next().is_some() {
        return Err("the daemon's container has envFrom, which may set any flag".to_owned());
    }

    let mut command = Run::augment_args(Command::new("run"));
    for flag in FLAGS_READ {
        let name = variable(flag);
        let Some(set) = container.env.iter().flatten().rfind(|set| set.name == name) else { continue };
        if set.value_from.is_some() {
            return Err(format!("the daemon's container takes {name} from another object"));
        }
        // A variable acts as its flag's default, and an empty one is not set.
        if let Some(value) = set.value.clone().filter(|value| !value.trim().is_empty()) {
            command = command.mut_arg(flag.replace('-', "_"), |arg| arg.default_value(value));
        }
    }
    let run = command.try_get_matches_from(arguments).and_then(|matches| Run::from_arg_matches(&matches));
    run.map(Run::into_daemon_flags).map_err(|error| {
        let error = error.to_string();
        let cause = error.lines().next().unwrap_or_default().trim_start_matches("error: ");
        format!("the daemon's flags cannot be read: {}", printable(cause))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn read(container: Value) -> Result<DaemonFlags, String> {
        let pod = json!({"containers": [{"name": "mesh", "args": ["proxy"]}, container]});
        daemon_flags(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn every_variable_that_is_read_belongs_to_a_flag_and_a_bad_value_is_an_error() {
        for flag in FLAGS_READ {
            let env = json!([{"name": variable(flag), "value": "$(ELSEWHERE)"}]);
            let error = read(json!({"name": "d", "args": ["run"], "env": env})).err().unwrap();
            assert!(error.contains(flag), "{error}");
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
                read(container.clone()).ok().map(|flags| flags.is_sole_writer),
                expected,
                "{container}"
            );
        }
    }
}
