//! What the virtual pod should have: the host's status, less what is not the tenant's business.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, value::RawValue};

use super::{Owner, Pair, Rules, distinct, merge_conditions, observed_generation};
use crate::pod::{Json, Status};

const CLAIMS: &str = "resourceClaimStatuses";
const OBSERVED_GENERATION: &str = "observedGeneration";

pub(super) fn status(pair: &Pair, rules: &Rules) -> Status {
    let (v, h) = (&pair.virtual_pod, &pair.host_pod);
    let owners = pair.owners(rules);
    let owner = |kind: &str| owners.get(kind).copied();

    // Controllers have acted on the end of this pod, so it must not come back to life.
    if v.status.is_finished() && v.authors.syncer_set_phase && !h.status.is_finished() {
        let conditions = merge_conditions(v, Vec::new(), |kind| owner(kind) == Some(Owner::Leaked));
        return Status { conditions, fields: v.status.fields.clone() };
    }

    let copies =
        distinct(&h.status).filter(|c| owner(&c.kind).is_some_and(Owner::goes_up)).cloned().collect();
    let conditions = merge_conditions(v, copies, |kind| match owner(kind) {
        Some(Owner::BuiltIn | Owner::HostShared | Owner::Leaked) => true,
        // A mere copy of the host's is not the virtual pod's own.
        Some(Owner::Disruption) => v.authors.only_syncers_wrote(kind),
        _ => false,
    });

    let mut status = Status { conditions, fields: h.status.fields.clone() };
    status.set_field("qosClass", v.status.fields.get("qosClass").cloned());
    if v.bound {
        status.set_field("nominatedNodeName", None);
    }
    for (field, names) in [
        ("initContainerStatuses", &v.declared.init_containers),
        ("containerStatuses", &v.declared.containers),
        ("ephemeralContainerStatuses", &v.declared.ephemeral_containers),
    ] {
        status.set_field(field, declared_containers(&h.status, field, names));
    }
    let [source, current] = [h, v].map(|pod| pod.status.field(OBSERVED_GENERATION).unwrap_or(0));
    let generation = observed_generation(source, current, v);
    status.set_field(OBSERVED_GENERATION, (generation > 0).then(|| Json::of(&generation)));
    status.set_field(CLAIMS, virtual_claims(pair));
    status
}

fn list(entries: &[impl Serialize]) -> Option<Json> {
    (!entries.is_empty()).then(|| Json::of(&entries))
}

fn declared_containers(host: &Status, field: &str, declared: &[String]) -> Option<Json> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
    }
    let mut entries: Vec<&RawValue> = host.field(field)?;
    entries.retain(|entry| {
        serde_json::from_str(entry.get()).is_ok_and(|Named { name }| declared.contains(&name))
    });
    list(&entries)
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimStatus {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_claim_name: Option<String>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

/// A claim whose virtual name is unknown keeps the virtual pod's entry: a host name never goes up.
fn virtual_claims(pair: &Pair) -> Option<Json> {
    let current: Vec<ClaimStatus> = pair.virtual_pod.status.field(CLAIMS).unwrap_or_default();
    let translate = |claim: ClaimStatus| {
        let Some(host_name) = &claim.resource_claim_name else { return Some(claim) };
        match pair.claims.get(host_name) {
            Some(Some(name)) => Some(ClaimStatus { resource_claim_name: Some(name.clone()), ..claim }),
            _ => current.iter().find(|entry| entry.name == claim.name).cloned(),
        }
    };
    list(&pair.declared_claims().filter_map(translate).collect::<Vec<_>>())
}

impl Pair {
    fn declared_claims(&self) -> impl Iterator<Item = ClaimStatus> {
        let claims: Vec<ClaimStatus> = self.host_pod.status.field(CLAIMS).unwrap_or_default();
        claims.into_iter().filter(|claim| self.virtual_pod.declared.resource_claims.contains(&claim.name))
    }

    /// The host claims that must be read before their entries can go up.
    pub fn unresolved_claims(&self) -> Vec<String> {
        let names = self.declared_claims().filter_map(|claim| claim.resource_claim_name);
        names.filter(|name| !self.claims.contains_key(name)).collect()
    }
}
