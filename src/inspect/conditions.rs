//! Every condition type in a vcluster: who writes it, and what the rules do to it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::Finding;
use crate::{
    plan::{Owner, Pair, Pattern, Rules},
    pod::{Pod, Side},
    text::printable,
};

/// A tenant can make up any number of types and of managers.
const MOST_TYPES: usize = 500;
const MOST_WRITERS: usize = 4;

/// Its JSON is a public interface.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub r#type: String,
    /// `host/MANAGER` or `tenant/MANAGER`.
    pub writers: BTreeSet<String>,
    pub pods: usize,
    /// On how many of them it is a readiness gate.
    pub gate_on: usize,
    /// How many fall under each row of the ownership table.
    pub owners: BTreeMap<Owner, usize>,
    #[serde(skip)]
    by_host: bool,
    #[serde(skip)]
    by_tenant: bool,
    /// Pods with this gate whose tenant's value does not reach the host.
    #[serde(skip)]
    blocked: usize,
    /// Pods with this gate where the rules leave it to the host, and nobody has set it yet.
    #[serde(skip)]
    unset: usize,
    #[serde(skip)]
    injected: bool,
}

#[derive(Default)]
pub struct Census {
    types: BTreeMap<String, Usage>,
    overflowed: bool,
}

impl Usage {
    fn is_the_hosts(&self) -> bool {
        self.by_host || self.injected
    }
}

impl Owner {
    pub fn effect(self) -> &'static str {
        match self {
            Self::BuiltIn | Self::Disruption | Self::HostShared => "goes up",
            Self::HostGate => "goes up without its message",
            Self::Leaked => "is removed from the virtual pod",
            Self::Reserved | Self::Undecided => "is copied neither way",
            Self::Tenant => "goes down",
            Self::Withdrawn => "is removed from the host pod",
            Self::HostOnly => "stays on the host",
        }
    }
}

/// Who wrote it there, unless it is a syncer's copy.
fn author<'a>(pod: &'a Pod, kind: &str) -> Option<&'a str> {
    pod.status.condition(kind).filter(|_| !pod.authors.only_syncers_wrote(kind))?;
    Some(pod.authors.condition_editor(kind).unwrap_or("unknown"))
}

/// Such as `*.io/*`. A pattern within one domain was more likely meant for what it matches.
fn spans_domains(pattern: &str) -> bool {
    pattern.split('/').next().is_some_and(|domain| domain.contains(['*', '?']))
}

impl Census {
    pub fn add(&mut self, pair: &Pair, rules: &Rules) {
        let (v, h) = (&pair.virtual_pod, &pair.host_pod);
        for (kind, owner) in pair.owners(rules) {
            if self.types.len() == MOST_TYPES && !self.types.contains_key(kind) {
                self.overflowed = true;
                continue;
            }
            let usage = self
                .types
                .entry(kind.to_owned())
                .or_insert_with(|| Usage { r#type: printable(kind), ..Usage::default() });
            let [tenant, host] = Side::BOTH.map(|side| author(pair.pod(side), kind));
            let writers = [("host", host), ("tenant", tenant)]
                .map(|(side, name)| Some(format!("{side}/{}", printable(name?))));
            let room = MOST_WRITERS.saturating_sub(usage.writers.len());
            usage.writers.extend(writers.into_iter().flatten().take(room));
            usage.pods += 1;
            usage.gate_on += usize::from(v.has_gate(kind) || h.has_gate(kind));
            *usage.owners.entry(pair.shown_owner(kind, owner)).or_default() += 1;
            if matches!(owner, Owner::BuiltIn | Owner::Disruption) {
                continue;
            }
            usage.by_host |= host.is_some();
            usage.by_tenant |= tenant.is_some();
            usage.injected |= h.has_gate(kind) && !v.has_gate(kind);
            let stays_up = matches!(owner, Owner::Reserved | Owner::HostShared) || rules.upward_only;
            if v.has_gate(kind) && stays_up && host.is_none() && !h.status.is_finished() {
                *if tenant.is_some() { &mut usage.blocked } else { &mut usage.unset } += 1;
            }
        }
    }

    /// The findings, and the rules that would settle them.
    pub fn judge(&self, rules: &Rules) -> (Vec<Finding>, Rules) {
        let (mut findings, mut advised) = (Vec::new(), rules.clone());
        for (kind, usage) in &self.types {
            let shown = &usage.r#type;
            let stuck = usage.blocked + if usage.is_the_hosts() { 0 } else { usage.unset };
            let patterns = rules.host_conditions.iter().chain(&rules.reserved_conditions);
            let patterns = patterns.filter(|pattern| pattern.matches(kind)).cloned().map(String::from);
            let matching = patterns.min_by_key(|pattern| spans_domains(pattern));
            let is_guard = |pattern: &&String| usage.is_the_hosts() || !spans_domains(pattern);
            if let Some(pattern) = matching.as_ref().filter(is_guard).filter(|_| stuck > 0) {
                // One tenant's pod must not talk the operator out of a guard.
                let message = format!(
                    "{stuck} pods wait for their tenant to set {shown}, which the rule {pattern} keeps for the host"
                );
                findings.push(Finding::attention(
                    message,
                    "if that type is the host's, keep the rule, and have the tenant use a gate of another name; \
                     otherwise narrow the rule",
                ));
            } else if stuck > 0 {
                let (rule, cure) = match &matching {
                    Some(pattern) => (
                        format!("the rule {pattern}"),
                        "narrow it to the host's own types: those in the values below, and any that no pod has now",
                    ),
                    None => ("upwardOnly".to_owned(), "switch that off, which takes rights on pods/status"),
                };
                let message = format!(
                    "{rule} keeps tenants from setting the readiness gate {shown}, which would leave {stuck} pods unready"
                );
                findings.push(Finding::attention(message, cure));
                advised.upward_only = false;
                for patterns in [&mut advised.host_conditions, &mut advised.reserved_conditions] {
                    self.narrow(patterns, kind);
                }
            } else if matching.is_none() && (usage.injected || (usage.by_host && usage.by_tenant)) {
                let why = if usage.injected {
                    "the host injects it as a readiness gate"
                } else {
                    "both the host and a tenant write it"
                };
                let message = format!(
                    "{shown} is not reserved, though {why}, so a tenant can overwrite the host's value"
                );
                findings.push(Finding::attention(message, "reserve it, as in the values below"));
                advised.reserved_conditions.extend(kind.parse::<Pattern>());
            } else if let Some(pods) = usage.owners.get(&Owner::Leaked).filter(|_| matching.is_none()) {
                findings.push(Finding::ok(format!(
                    "tenants see the host's {shown} on {pods} pods, and will not any more; add it to hostConditions if they rely on it"
                )));
            }
        }
        if self.overflowed {
            findings.push(Finding::unchecked(format!(
                "there are over {MOST_TYPES} condition types, and the rest were left out"
            )));
        }
        if findings.is_empty() {
            findings.push(Finding::ok(format!("the rules suit all {} condition types", self.types.len())));
        }
        (findings, advised)
    }

    /// Replaces each pattern that matches a tenant's gate by the types that it was needed for.
    fn narrow(&self, patterns: &mut Vec<Pattern>, gate: &str) {
        let wide: Vec<_> = patterns.extract_if(.., |pattern| pattern.matches(gate)).collect();
        let hosts = self.types.iter().filter(|(_, usage)| usage.is_the_hosts());
        let needed =
            hosts.map(|(kind, _)| kind).filter(|kind| wide.iter().any(|pattern| pattern.matches(kind)));
        patterns.extend(needed.filter_map(|kind| kind.parse().ok()));
    }

    pub fn into_usages(self) -> Vec<Usage> {
        self.types.into_values().collect()
    }
}
