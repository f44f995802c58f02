//! `plugins.pod-status-syncer.config` in vcluster's values. Its keys are the chart's, and its values are read by the
//! parsers of the daemon's flags.

use clap::ValueEnum;
use serde_json::{Map, Value};

use crate::{
    client::values::from_go_yaml,
    controller::{DEFAULT_HOST_BURST, DEFAULT_HOST_QPS},
    report::logging::{LogFlags, LogFormat, LogLevel},
    sync::{Rules, parse, plan::Pattern, printable},
};

/// Values that 0.3.0 printed have these keys, which do nothing.
pub const IGNORED_KEYS: [&str; 5] =
    ["refreshInterval", "workers", "adminPort", "statusResource", "resources"];
/// The pull secrets that `plugin values` has added to vcluster's values. Only the uninstall reads this key.
pub const ADDED_PULL_SECRETS: &str = "addedPullSecrets";
/// Each rule's key has one of these, and no other key has.
const MARKS_OF_A_RULE: [&str; 5] = ["condi", "reser", "tenant", "upward", "only"];

/// What the keys say. A key that is not given, or is bad, has the default of the daemon's flag.
#[derive(Clone, Debug, PartialEq)]
pub struct PluginKeys {
    /// `None` if a rule is bad, since to go on without that rule could drop a guard.
    pub rules: Option<Rules>,
    pub host_qps: u32,
    pub host_burst: u32,
    pub custom_selector: Option<String>,
    pub logs: LogFlags,
    /// Each problem names its key.
    pub problems: Vec<String>,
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

    pub fn parse(yaml: &str) -> Self {
        let mut keys = Self {
            rules: Some(Rules::default()),
            host_qps: DEFAULT_HOST_QPS,
            host_burst: DEFAULT_HOST_BURST,
            custom_selector: None,
            logs: LogFlags::default(),
            problems: Vec::new(),
        };
        let Some(given) = from_go_yaml::<Option<Map<String, Value>>>(yaml) else {
            return Self { rules: None, problems: vec!["it is not a YAML map".to_owned()], ..keys };
        };
        for (key, value) in &given.unwrap_or_default() {
            if let Err(problem) = keys.set(key, value) {
                keys.problems.push(printable(&format!("{key}: {problem}")));
                keys.rules.take_if(|_| may_be_a_rule(key, value));
            }
        }
        keys
    }

    fn set(&mut self, key: &str, value: &Value) -> Result<(), &'static str> {
        let mut discarded = Rules::default();
        let rules = self.rules.as_mut().unwrap_or(&mut discarded);
        match key {
            // As in the chart, an empty string is no value.
            _ if value.is_null() || value == "" || IGNORED_KEYS.contains(&key) => {}
            ADDED_PULL_SECRETS => {}
            "hostConditions" => rules.host_conditions = patterns(value)?,
            "reservedConditions" => rules.reserved_conditions = patterns(value)?,
            "tenantConditions" => rules.tenant_conditions = patterns(value)?,
            "upwardOnly" => rules.upward_only = parse::switch(&text(value)?)?,
            "hostQps" => self.host_qps = parse::request_count(&text(value)?)?,
            "hostBurst" => self.host_burst = parse::request_count(&text(value)?)?,
            "logLevel" => {
                let level = LogLevel::from_str(&text(value)?, true);
                self.logs.log_level = level.map_err(|_| "write error, warn, info, debug or trace")?;
            }
            "logFormat" => {
                self.logs.log_format =
                    LogFormat::from_str(&text(value)?, true).map_err(|_| "write text or json")?;
            }
            "controlPlane" => {
                match value.as_object().filter(|keys| keys.len() == 1).and_then(|keys| keys.get("selector")) {
                    Some(selector) if selector.is_null() || selector == "" => {}
                    Some(selector) => self.custom_selector = Some(parse::selector(&text(selector)?)?),
                    None => return Err("write a map with the one key selector"),
                }
            }
            _ => return Err("there is no such key; docs/reference/plugin.md lists them"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_config_is_no_rules_and_the_other_keys_of_0_3_0_are_ignored() {
        let printed = "{refreshInterval: 1m, workers: 16, adminPort: '', resources: {limits: {memory: 512Mi}}, \
            controlPlane: {selector: ''}, statusResource: {enabled: true, name: s}, hostConditions: []}";
        let none = PluginKeys::parse("");
        assert_eq!((&none.rules, none.host_qps, none.problems.len()), (&Some(Rules::default()), 100, 0));
        for yaml in ["null\n", "{}\n", "hostConditions: null", printed] {
            assert_eq!(PluginKeys::parse(yaml), none, "{yaml}");
        }
    }

    #[test]
    fn what_a_flag_takes_is_taken() {
        for (as_a_flag, plain) in [
            ("logLevel: DEBUG", "logLevel: debug"),
            ("logFormat: JSON", "logFormat: json"),
            ("hostBurst: '4'\nhostQps: '5'", "hostBurst: 4\nhostQps: 5"),
            ("upwardOnly: 'On'", "upwardOnly: true"),
            ("controlPlane: {selector: 'a=b'}", "controlPlane:\n  selector: a=b"),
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
        let rest = "hostBurst: 9000\nhostConditions: [b]\n";
        for (yaml, named, costs_the_rules) in [
            ("reservedCondition: [a]", "reservedCondition: there is no such key", true),
            ("ReserverdTypes: [a]", "ReserverdTypes: there is no such key", true),
            ("hostCondtions: [a]", "hostCondtions: there is no such key", true),
            ("rules: {deny: [a]}", "rules: there is no such key", true),
            ("reservedConditions: {a: b}", "reservedConditions: write a list", true),
            ("tenantConditions: [a b]", "tenantConditions: write a condition type", true),
            ("upwardOnly: maybe", "upwardOnly: write true or false", true),
            ("worker: 4", "worker: there is no such key", false),
            ("hostQps: 0", "hostQps: write a number", false),
            ("logLevel: {of: all}", "logLevel: write a single value", false),
            ("controlPlane: true", "controlPlane: write a map", false),
        ] {
            let config = PluginKeys::parse(&format!("{rest}{yaml}"));
            assert!(config.problems.len() == 1 && config.problems[0].starts_with(named), "{config:?}");
            let mut expected = PluginKeys::parse(rest);
            expected.problems.clone_from(&config.problems);
            expected.rules.take_if(|_| costs_the_rules);
            assert_eq!(config, expected, "{yaml}");
        }
        assert_eq!(PluginKeys::parse("[a").rules, None);
    }
}
