//! What the operator says about condition types.

use std::str::FromStr;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use wildmatch::WildMatch;

use crate::sync::Json;

/// With [`MAX_TEXT_BYTES`], keeps a tenant from filling the host pod until the kubelet cannot write.
pub const MAX_CONDITIONS: usize = 64;
pub const MAX_TEXT_BYTES: usize = 4096;

/// A condition type, or a glob over types.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Pattern(WildMatch);

impl Pattern {
    pub fn matches(&self, type_: &str) -> bool {
        self.0.matches(type_)
    }

    /// As a flag takes a list.
    pub fn join(patterns: &[Self]) -> String {
        patterns.iter().map(|pattern| pattern.0.to_string()).collect::<Vec<_>>().join(",")
    }

    fn literal_characters(&self) -> usize {
        self.0.pattern_chars().iter().filter(|character| !matches!(character, '*' | '?')).count()
    }
}

impl From<Pattern> for String {
    fn from(pattern: Pattern) -> Self {
        pattern.0.to_string()
    }
}

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./*?".contains(c);
        if text.is_empty() || !text.chars().all(allowed) || text.matches('/').count() > 1 {
            return Err("write a condition type such as example.com/ready, or a glob with * and ? \
                        such as 'example.com/*'");
        }
        Ok(Self(WildMatch::new(text)))
    }
}

/// Stored on the Lease. If a later release adds a rule, this build must fail to read the rules, not apply a part.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rules {
    pub host_conditions: Vec<Pattern>,
    pub reserved_conditions: Vec<Pattern>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tenant_conditions: Vec<Pattern>,
    pub upward_only: bool,
}

/// The list that decides a type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Host,
    Reserved,
    Tenant,
}

impl Rules {
    /// The rules of two sources together. Neither source can take a pattern of the other away.
    pub fn plus(mut self, other: &Self) -> Self {
        for (patterns, more) in [
            (&mut self.host_conditions, &other.host_conditions),
            (&mut self.reserved_conditions, &other.reserved_conditions),
            (&mut self.tenant_conditions, &other.tenant_conditions),
        ] {
            for pattern in more {
                if !patterns.contains(pattern) {
                    patterns.push(pattern.clone());
                }
            }
        }
        self.upward_only |= other.upward_only;
        self
    }

    /// The same in every process. Anyone who can reach vcluster can read it, so it is too short to prove a guess.
    pub fn checksum(&self) -> u16 {
        let digest = Sha256::digest(Json::of(self).text());
        u16::from_be_bytes([digest[0], digest[1]])
    }

    /// `None` if no list names the type.
    pub fn rule_for(&self, type_: &str) -> Option<Rule> {
        let closest = |patterns: &[Pattern]| {
            patterns.iter().filter(|pattern| pattern.matches(type_)).map(Pattern::literal_characters).max()
        };
        if closest(&self.host_conditions).is_some() {
            return Some(Rule::Host);
        }
        let reserved = closest(&self.reserved_conditions);
        if closest(&self.tenant_conditions) > reserved {
            Some(Rule::Tenant)
        } else {
            reserved.and(Some(Rule::Reserved))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pattern_with_more_literal_characters_wins_and_a_tie_is_reserved() {
        let list = |text: &str| text.split_whitespace().map(|item| item.parse().unwrap()).collect();
        for case @ (host, reserved, tenant, expected) in [
            ("", "", "", None),
            ("", "b.io/*", "b.io/*", None),
            ("", "", "*", Some(Rule::Tenant)),
            ("", "*", "", Some(Rule::Reserved)),
            ("", "*", "*", Some(Rule::Reserved)),
            ("", "*", "a.io/*", Some(Rule::Tenant)),
            ("", "* a.io/gate", "a.io/*", Some(Rule::Reserved)),
            ("", "a.io/*", "* a.io/g*", Some(Rule::Tenant)),
            ("", "a.io/*", "a.io/????", Some(Rule::Reserved)),
            ("", "a.io/gate", "a.io/gate", Some(Rule::Reserved)),
            ("*", "a.io/*", "a.io/gate", Some(Rule::Host)),
        ] {
            let rules = Rules {
                host_conditions: list(host),
                reserved_conditions: list(reserved),
                tenant_conditions: list(tenant),
                ..Rules::default()
            };
            assert_eq!(rules.rule_for("a.io/gate"), expected, "{case:?}");
        }
    }

    #[test]
    fn a_sum_of_rules_has_each_pattern_once_and_keeps_every_switch() {
        let rules = |json| serde_json::from_str::<Rules>(json).unwrap();
        let chart = rules(r#"{"reservedConditions": ["a", "b"], "hostConditions": ["h"]}"#);
        let config =
            rules(r#"{"reservedConditions": ["b", "c"], "tenantConditions": ["t"], "upwardOnly": true}"#);
        let sum = r#"{"reservedConditions": ["a", "b", "c"], "hostConditions": ["h"], "tenantConditions": ["t"],
            "upwardOnly": true}"#;
        assert_eq!(chart.clone().plus(&config), rules(sum));
        assert_eq!(config.clone().plus(&Rules::default()), config);
        // A daemon and a plugin of different releases compare this.
        assert_eq!(Rules::default().checksum(), 0x6766);
        assert_ne!(chart.checksum(), config.checksum());
    }

    #[test]
    fn patterns_take_types_and_globs_only() {
        for (text, valid) in
            [("a.io/b", true), ("*.io/?", true), ("", false), ("[ab]", false), ("a/b/c", false)]
        {
            assert_eq!(text.parse::<Pattern>().is_ok(), valid, "{text}");
        }
    }
}
