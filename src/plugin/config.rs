//! `plugins.pod-status-syncer.config` in vcluster's values. Its keys are the chart's.

use std::{
    num::{NonZeroU16, NonZeroU32},
    time::Duration,
};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Map, Value};

use crate::{
    duration, names,
    plan::{Pattern, Rules},
    report::LogLevel,
    text::printable,
};

const DEFAULT_MEMORY_LIMIT: u64 = 512 << 20;

/// What is not given has the default of the daemon's flag.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Config {
    host_conditions: Vec<Pattern>,
    reserved_conditions: Vec<Pattern>,
    upward_only: bool,
    #[serde(deserialize_with = "interval")]
    pub refresh_interval: Option<Duration>,
    pub workers: Option<NonZeroU16>,
    pub host_qps: Option<NonZeroU32>,
    pub host_burst: Option<NonZeroU32>,
    pub log_level: LogLevel,
    pub admin_port: Option<NonZeroU16>,
    status_resource: StatusResource,
    pub control_plane: ControlPlane,
    resources: Resources,
    #[serde(skip)]
    is_bad: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct StatusResource {
    enabled: bool,
    #[serde(deserialize_with = "name")]
    name: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ControlPlane {
    #[serde(deserialize_with = "selector")]
    pub selector: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Resources {
    limits: Limits,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Limits {
    #[serde(deserialize_with = "bytes")]
    memory: Option<u64>,
}

/// As in the chart, an empty string is no value.
fn parsed<'de, D: Deserializer<'de>, T, E: std::fmt::Display>(
    input: D,
    parse: fn(&str) -> Result<T, E>,
) -> Result<Option<T>, D::Error> {
    let text = String::deserialize(input)?;
    (!text.is_empty()).then(|| parse(&text).map_err(D::Error::custom)).transpose()
}

fn interval<'de, D: Deserializer<'de>>(input: D) -> Result<Option<Duration>, D::Error> {
    parsed(input, duration::parse)
}

fn name<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    parsed(input, names::name)
}

fn selector<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    parsed(input, names::selector)
}

fn bytes<'de, D: Deserializer<'de>>(input: D) -> Result<Option<u64>, D::Error> {
    parsed(input, |text| {
        let mut units = [("Mi", 20), ("Gi", 30)].into_iter();
        let bytes = units.find_map(|(unit, shift)| {
            Some(u64::from(text.strip_suffix(unit)?.parse::<u32>().ok()?) << shift)
        });
        bytes.filter(|bytes| *bytes > 0).ok_or("write a whole number of Mi or Gi, such as 512Mi")
    })
}

impl Config {
    /// With what is wrong with it. What is right in a bad one still applies, but for the rules.
    pub fn from_environment() -> (Self, Option<String>) {
        Self::parse(&std::env::var_os("PLUGIN_CONFIG").unwrap_or_default().to_string_lossy())
    }

    pub fn parse(yaml: &str) -> (Self, Option<String>) {
        let mut problems = Vec::new();
        let mut keys = serde_saphyr::from_str::<Option<Map<String, Value>>>(yaml)
            .map_err(|_| problems.push("it is not a YAML map".to_owned()))
            .unwrap_or_default()
            .unwrap_or_default();
        // One at a time, so that each error can name its key.
        keys.retain(|key, value| {
            let alone = Value::Object(Map::from_iter([(key.clone(), value.clone())]));
            !value.is_null()
                && Self::deserialize(alone).map_err(|error| problems.push(format!("{key}: {error}"))).is_ok()
        });
        let config = Self {
            is_bad: !problems.is_empty(),
            ..Self::deserialize(Value::Object(keys)).unwrap_or_default()
        };
        (config, problems.first().map(|problem| printable(problem)))
    }

    pub fn rules(&self) -> Rules {
        if self.is_bad {
            return Rules::unknown();
        }
        let (host_conditions, reserved_conditions) =
            (self.host_conditions.clone(), self.reserved_conditions.clone());
        Rules { host_conditions, reserved_conditions, upward_only: self.upward_only, unknown: false }
    }

    pub fn status_resource(&self) -> Option<String> {
        let StatusResource { enabled, name } = &self.status_resource;
        enabled.then(|| name.clone().unwrap_or_else(|| env!("CARGO_PKG_NAME").to_owned()))
    }

    pub fn memory_limit(&self) -> u64 {
        self.resources.limits.memory.unwrap_or(DEFAULT_MEMORY_LIMIT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_config_is_no_rules() {
        for yaml in ["", "null\n", "{}\n", "hostConditions: null\nstatusResource: {name: ''}"] {
            let (config, problem) = Config::parse(yaml);
            assert_eq!(
                (config.rules(), config.status_resource(), problem),
                (Rules::default(), None, None),
                "{yaml}"
            );
        }
    }

    #[test]
    fn a_mistake_is_named_and_leaves_the_rules_unknown_but_the_rest_in_force() {
        for (yaml, named) in [
            ("reservedCondition: [a]", "reservedCondition: unknown field"),
            ("reservedConditions: a", "reservedConditions: invalid type"),
            ("reservedConditions: [a b]", "reservedConditions: write a condition type"),
            ("refreshInterval: 0s", "refreshInterval: write a duration"),
            ("workers: 0", "workers: invalid value"),
            ("statusResource: {name: ../x}", "statusResource: use lower-case"),
            ("resources: {limits: {memory: 1GB}}", "resources: write a whole number"),
        ] {
            let (config, problem) = Config::parse(&format!("adminPort: 9000\nhostConditions: [b]\n{yaml}"));
            assert!(problem.as_ref().unwrap().starts_with(named), "{problem:?}");
            assert_eq!((config.rules(), config.admin_port), (Rules::unknown(), NonZeroU16::new(9000)));
        }
        assert_eq!(Config::parse("[a").0.rules(), Rules::unknown());
    }
}
