//! Every condition type in a vcluster: who writes it, and what the rules do to it.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::batch::v1::Job;
use serde::Serialize;

use crate::{
    cli::Result,
    client::{Cluster, Collection},
    sync::{
        Owner, Pair, Pod, Rules, Scope, Side,
        plan::{
            Rule,
            ownership::{self, is_custom},
        },
        pod::Author,
        printable,
        watch::Event,
    },
};

/// A tenant can make up any number of types and of managers. The host's types count against a limit of their own.
pub(super) const MAX_TYPES: usize = 500;
const MAX_WRITERS: usize = 4;
const MAX_LISTED_PODS: usize = 1000;

/// How pods use one condition type. The JSON is a public interface.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub r#type: String,
    /// `host/MANAGER` or `tenant/MANAGER`.
    pub writers: BTreeSet<String>,
    pub pods: usize,
    /// On how many of those pods the type is a readiness gate.
    pub gate_on: usize,
    /// How many pods fall under each row of the ownership table.
    pub owners: BTreeMap<Owner, usize>,
    #[serde(skip)]
    pub(super) by_host: bool,
    #[serde(skip)]
    pub(super) injected: bool,
    /// Pods with this gate whose tenant's value does not reach the host.
    #[serde(skip)]
    pub(super) blocked: usize,
    /// Pods with this gate where the rules leave the gate to the host, and nobody has set it yet.
    #[serde(skip)]
    pub(super) unset: usize,
    /// The rules keep the type for the host, and yet the host pod has a tenant's value.
    #[serde(skip)]
    pub(super) forged: PodList,
    /// The tenant's value has been reaching the host pod, but the type now counts as the host's on that pod.
    #[serde(skip)]
    pub(super) changing_hands: PodList,
    /// One and the same manager writes this gate on both pods.
    #[serde(skip)]
    pub(super) contested: PodList,
}

#[derive(Default)]
pub(super) struct PodList {
    pub count: usize,
    pub names: Vec<String>,
}

#[derive(Default)]
pub struct Census {
    pub(super) types: BTreeMap<String, Usage>,
    /// How many of `types` a tenant brought in.
    tenant_types: usize,
    pub(super) overflowed: bool,
    pub(super) awaited_by_jobs: BTreeMap<String, String>,
}

impl PodList {
    fn add(&mut self, pod: &Pod) {
        self.count += 1;
        if self.names.len() < MAX_LISTED_PODS {
            self.names.push(pod.id.to_string());
        }
    }
}

/// The manager that wrote the condition on `side`. `None` if the condition is absent or a syncer's copy.
fn writer<'a>(pair: &'a Pair, side: Side, type_: &str) -> Option<&'a str> {
    let pod = pair.pod(side);
    let is_original = pod.status.condition(type_).is_some() && pod.authors.of(type_, side) != Author::Syncer;
    is_original.then(|| pod.authors.condition_editor(type_).unwrap_or("unknown"))
}

/// The host pod has the tenant's value, and its records allow that a syncer put the value there.
fn tenants_value_got_through(Pair { virtual_pod: v, host_pod: h, .. }: &Pair, type_: &str) -> bool {
    let [on_virtual, on_host] = [v, h].map(|pod| pod.status.condition(type_).map(|c| (&c.status, &c.reason)));
    on_virtual.is_some()
        && on_virtual == on_host
        && v.authors.of(type_, Side::Virtual) != Author::Syncer
        && (h.authors.syncer_wrote(type_) || h.authors.of(type_, Side::Host) == Author::Unknown)
}

impl Usage {
    pub(super) fn is_the_hosts(&self) -> bool {
        self.by_host || self.injected
    }

    fn add(&mut self, pair: &Pair, type_: &str, owner: Owner, rules: &Rules) {
        let (v, h) = (&pair.virtual_pod, &pair.host_pod);
        let [tenant, host] = Side::BOTH.map(|side| writer(pair, side, type_));
        for (side, name) in [("host", host), ("tenant", tenant)] {
            if let Some(name) = name
                && self.writers.len() < MAX_WRITERS
            {
                self.writers.insert(format!("{side}/{}", printable(name)));
            }
        }
        self.pods += 1;
        self.gate_on += usize::from(v.has_gate(type_) || h.has_gate(type_));
        *self.owners.entry(ownership::shown(pair, type_, owner)).or_default() += 1;
        if matches!(owner, Owner::BuiltIn | Owner::Disruption) {
            return;
        }

        let may_be_a_push = tenant.is_some() && h.authors.of(type_, Side::Host) == Author::Unknown;
        self.by_host |= host.is_some() && !may_be_a_push;
        self.injected |= h.has_gate(type_) && !v.has_gate(type_);
        if h.status.is_finished() {
            return;
        }
        let is_kept_for_host = matches!(owner, Owner::Reserved | Owner::Revoked | Owner::HostShared);
        if v.has_gate(type_) && (is_kept_for_host || rules.upward_only) && host.is_none() {
            if tenant.is_some() {
                self.blocked += 1;
            } else {
                self.unset += 1;
            }
        }
        let has_two_writers = host.is_some()
            && v.authors.someone_else_wrote(type_)
            && v.authors.condition_editor(type_) == h.authors.condition_editor(type_);
        if owner == Owner::HostGate && has_two_writers {
            return self.contested.add(v);
        }
        let got_through = tenants_value_got_through(pair, type_);
        if is_kept_for_host {
            let may_be_forged =
                (may_be_a_push && got_through) || (host.is_some() && h.authors.syncer_set_status(type_));
            if owner == Owner::Revoked || may_be_forged {
                self.forged.add(v);
            }
        } else if !matches!(owner, Owner::Tenant | Owner::Withdrawn)
            && rules.rule_for(type_) != Some(Rule::Tenant)
            && (got_through || h.authors.syncer_overwrote(type_))
        {
            self.changing_hands.add(v);
        }
    }
}

impl Census {
    pub fn add(&mut self, pair: &Pair, rules: &Rules) {
        for (type_, owner) in ownership::of(pair, Some(rules)) {
            if !self.types.contains_key(type_) {
                let is_tenants = writer(pair, Side::Host, type_).is_none()
                    && (!pair.host_pod.has_gate(type_) || pair.virtual_pod.has_gate(type_));
                let counted =
                    if is_tenants { self.tenant_types } else { self.types.len() - self.tenant_types };
                if counted == MAX_TYPES {
                    self.overflowed = true;
                    continue;
                }
                self.tenant_types += usize::from(is_tenants);
            }
            let new = || Usage { r#type: printable(type_), ..Usage::default() };
            self.types.entry(type_.to_owned()).or_insert_with(new).add(pair, type_, owner, rules);
        }
    }

    pub fn into_usages(self) -> Vec<Usage> {
        self.types.into_values().collect()
    }
}

/// The custom types that a `podFailurePolicy` names, each with one such Job.
pub async fn awaited_by_jobs(virtual_cluster: &Cluster) -> Result<BTreeMap<String, String>> {
    let mut awaited = BTreeMap::new();
    let add = |event: &Event| {
        let Event::Listed(raw) = event else { return };
        let job: Job = serde_json::from_slice(raw.json).unwrap_or_default();
        let policy = job.spec.and_then(|spec| spec.pod_failure_policy).unwrap_or_default();
        for pattern in policy.rules.into_iter().flat_map(|rule| rule.on_pod_conditions).flatten() {
            if is_custom(&pattern.type_) && awaited.len() < MAX_TYPES {
                awaited.entry(pattern.type_).or_insert_with(|| raw.id.to_string());
            }
        }
    };
    Collection::of::<Job>(&Scope::All).list(virtual_cluster, add).await?;
    Ok(awaited)
}
