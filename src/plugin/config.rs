//! `plugins.pod-status-syncer.config` in vcluster's values. Its keys are the chart's, and its values are read by the
//! parsers of the daemon's flags.

use std::num::NonZeroU16;

use clap::ValueEnum;
use serde_json::{Map, Value};
use tracing_appender::non_blocking::ErrorCounter;

use crate::{
    client::values::from_go_yaml,
    controller::{Config, parse},
    report::logging::{self, LogFlags, LogFormat, LogLevel},
    sync::{
        duration,
        plan::{Pattern, Rules},
        text::printable,
    },
};

const DEFAULT_MEMORY_LIMIT: u64 = 512 << 20;
/// The keys that hold further keys.
const SECTIONS: [&str; 4] = ["statusResource", "controlPlane", "resources", "resources.limits"];
/// Each rule's key has one of these, and no other key has.
const MARKS_OF_A_RULE: [&str; 5] = ["condi", "reser", "tenant", "upward", "only"];

/// What the keys say. A key that is not given, or is bad, has the default of the daemon's flag.
#[derive(Debug, Default, PartialEq)]
pub struct PluginKeys {
    pub config: Config,
    logs: LogFlags,
    pub admin_port: Option<NonZeroU16>,
    pub memory_limit: u64,
    /// Each problem names its key.
    pub problems: Vec<String>,
    has_status_resource: bool,
    has_bad_rule: bool,
}

/// A value as it would stand on a command line.
fn text(value: &Value) -> Result<String, &'static str> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(_) | Value::Number(_) => Ok(value.to_string()),
        _ => Err("write a single value"),
    }
}

fn patterns(value: &Value) -> Result<Vec<Pattern>, &'static str> {
    let mut patterns = Vec::new();
    for item in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
        patterns
            .extend(parse::list(&text(item).map_err(|_| "write a list of condition types")?, str::parse)?);
    }
    Ok(patterns)
}

/// vcluster could not start if the fallback took one of its ports first. The chart refuses the same ports.
fn admin_port(text: &str) -> Result<NonZeroU16, &'static str> {
    let port: NonZeroU16 = text.parse().map_err(|_| "write a port from 1 to 65535")?;
    match port.get() {
        1053 | 2379..=2381 | 6443 | 8443 | 9001 | 9153 | 10099 | 10257 | 10259 | 13370..=13379 => {
            Err("vcluster uses that port in the same pod; choose another, such as 8089")
        }
        _ => Ok(port),
    }
}

/// Whether a bad key may be a rule: also one that is misspelled, or that a later release adds.
fn may_be_a_rule(key: &str, value: &Value) -> bool {
    let is_marked = MARKS_OF_A_RULE.iter().any(|mark| key.to_lowercase().contains(mark));
    match value {
        // Only rules are lists.
        Value::Array(_) => true,
        Value::Object(keys) => is_marked || keys.iter().any(|(key, value)| may_be_a_rule(key, value)),
        _ => is_marked,
    }
}

impl PluginKeys {
    pub fn from_environment() -> Self {
        Self::parse(&std::env::var_os("PLUGIN_CONFIG").unwrap_or_default().to_string_lossy())
    }

    pub fn differ_only_in_rules(&self, other: &Self) -> bool {
        let settings = |keys: &Self| {
            (Config { rules: None, ..keys.config.clone() }, keys.logs, keys.admin_port, keys.memory_limit)
        };
        settings(self) == settings(other)
    }

    /// Starts the log of a process in vcluster's container, and returns the count of dropped lines.
    pub fn start_log(&self) -> ErrorCounter {
        if let Ok(name) = std::env::var("VCLUSTER_NAME") {
            logging::name_vcluster(&name);
        }
        LogFlags { is_in_vcluster: true, ..self.logs }.start_without_blocking()
    }

    pub fn parse(yaml: &str) -> Self {
        let mut keys = Self { memory_limit: DEFAULT_MEMORY_LIMIT, ..Self::default() };
        keys.config.status_resource = Some(env!("CARGO_PKG_NAME").to_owned());
        match from_go_yaml::<Option<Map<String, Value>>>(yaml) {
            Some(given) => keys.set_all("", &given.unwrap_or_default()),
            None => {
                keys.problems.push("it is not a YAML map".to_owned());
                keys.has_bad_rule = true;
            }
        }
        if keys.has_bad_rule {
            keys.config.rules = None;
        }
        if !keys.has_status_resource {
            keys.config.status_resource = None;
        }
        keys
    }

    fn set_all(&mut self, prefix: &str, keys: &Map<String, Value>) {
        for (key, value) in keys {
            let key = format!("{prefix}{key}");
            // As in the chart, an empty string is no value.
            if value.is_null() || value == "" {
                continue;
            }
            if let Value::Object(keys) = value
                && SECTIONS.contains(&key.as_str())
            {
                self.set_all(&format!("{key}."), keys);
            } else if let Err(problem) = self.set(&key, value) {
                self.problems.push(printable(&format!("{key}: {problem}")));
                self.has_bad_rule |= may_be_a_rule(&key, value);
            }
        }
    }

    fn set(&mut self, key: &str, value: &Value) -> Result<(), String> {
        if SECTIONS.contains(&key) {
            return Err("write a map of further keys".to_owned());
        }
        let config = &mut self.config;
        let rules = config.rules.get_or_insert_with(Rules::default);
        match key {
            "hostConditions" => rules.host_conditions = patterns(value)?,
            "reservedConditions" => rules.reserved_conditions = patterns(value)?,
            "tenantConditions" => rules.tenant_conditions = patterns(value)?,
            "upwardOnly" => rules.upward_only = parse::switch(&text(value)?)?,
            "refreshInterval" => config.refresh_interval = duration::parse(&text(value)?)?,
            "workers" => config.workers = parse::workers(&text(value)?)?,
            "hostQps" => config.host_qps = parse::requests(&text(value)?)?,
            "hostBurst" => config.host_burst = parse::requests(&text(value)?)?,
            "logLevel" => {
                self.logs.log_level = LogLevel::from_str(&text(value)?, true)
                    .map_err(|_| "write error, warn, info, debug or trace")?;
            }
            "logFormat" => {
                self.logs.log_format =
                    LogFormat::from_str(&text(value)?, true).map_err(|_| "write text or json")?;
            }
            "adminPort" => self.admin_port = Some(admin_port(&text(value)?)?),
            "statusResource.enabled" => self.has_status_resource = parse::switch(&text(value)?)?,
            "statusResource.name" => config.status_resource = Some(parse::name(&text(value)?)?),
            "controlPlane.selector" => config.custom_selector = Some(parse::selector(&text(value)?)?),
            "resources.limits.memory" => self.memory_limit = parse::size(&text(value)?)? as u64,
            _ => return Err("there is no such key; docs/reference/fallback.md lists them".to_owned()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_config_is_no_rules() {
        for yaml in ["", "null\n", "{}\n", "hostConditions: null\nstatusResource: {name: ''}"] {
            assert_eq!(
                PluginKeys::parse(yaml),
                PluginKeys { memory_limit: 512 << 20, ..PluginKeys::default() },
                "{yaml}"
            );
        }
    }

    #[test]
    fn what_a_flag_takes_is_taken() {
        for (as_a_flag, plain) in [
            ("resources: {limits: {memory: 1G}}", "resources: {limits: {memory: 1000000000}}"),
            ("resources: {limits: {memory: 1.5Gi}}", "resources: {limits: {memory: 1536Mi}}"),
            ("logLevel: DEBUG", "logLevel: debug"),
            ("logFormat: JSON", "logFormat: json"),
            ("workers: '4'\nhostQps: '5'\nadminPort: '9000'", "workers: 4\nhostQps: 5\nadminPort: 9000"),
            (
                "upwardOnly: 'On'\nstatusResource: {enabled: 1}",
                "upwardOnly: true\nstatusResource: {enabled: true}",
            ),
            (
                "reservedConditions: 'a, b,'\ntenantConditions: c",
                "reservedConditions: [a, b]\ntenantConditions: [c]",
            ),
        ] {
            let config = PluginKeys::parse(as_a_flag);
            assert!(config.problems.is_empty() && config != PluginKeys::parse(""), "{config:?}");
            assert_eq!(config, PluginKeys::parse(plain));
        }
    }

    #[test]
    fn a_bad_rule_costs_the_rules_and_any_other_mistake_only_its_key() {
        let rest = "adminPort: 9000\nhostConditions: [b]\n";
        for (yaml, named, costs_the_rules) in [
            ("reservedCondition: [a]", "reservedCondition: there is no such key", true),
            ("ReserverdTypes: [a]", "ReserverdTypes: there is no such key", true),
            ("hostCondtions: [a]", "hostCondtions: there is no such key", true),
            ("rules: {deny: [a]}", "rules: there is no such key", true),
            ("reservedConditions: {a: b}", "reservedConditions: write a list", true),
            ("tenantConditions: [a b]", "tenantConditions: write a condition type", true),
            ("upwardOnly: maybe", "upwardOnly: write true or false", true),
            ("worker: 4", "worker: there is no such key", false),
            ("refreshIntervalSeconds: 4", "refreshIntervalSeconds: there is no such key", false),
            ("refreshInterval: 0s", "refreshInterval: write a duration", false),
            ("workers: 0", "workers: write a number", false),
            ("logLevel: {of: all}", "logLevel: write a single value", false),
            ("statusResource: {name: ../x}", "statusResource.name: use lower-case", false),
            ("statusResource: true", "statusResource: write a map", false),
            ("resources: {limits: {memory: 1GB}}", "resources.limits.memory: write a size", false),
        ] {
            let config = PluginKeys::parse(&format!("{rest}{yaml}"));
            assert!(config.problems.len() == 1 && config.problems[0].starts_with(named), "{config:?}");
            let mut expected = PluginKeys::parse(rest);
            (expected.problems, expected.has_bad_rule) = (config.problems.clone(), costs_the_rules);
            if costs_the_rules {
                expected.config.rules = None;
            }
            assert_eq!(config, expected, "{yaml}");
        }
        let taken = PluginKeys::parse("adminPort: 8443");
        assert!(taken.admin_port.is_none() && taken.problems[0].contains("vcluster uses that port"));
        assert_eq!(PluginKeys::parse("[a").config.rules, None);
        assert_eq!(PluginKeys::parse("resources: {limits: {cpu: 1, memory: 1Gi}}").memory_limit, 1 << 30);
    }
}
