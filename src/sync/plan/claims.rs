//! Resource claims in a status. Their names on the host never go up.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Pair;
use crate::sync::pod::Status;

const CLAIMS: &str = "resourceClaimStatuses";
const NODE_CLAIMS: &str = "nodeAllocatableResourceClaimStatuses";
pub(super) const FIELDS: [&str; 2] = [CLAIMS, NODE_CLAIMS];

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClaimStatus {
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    resource_claim_name: Option<String>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct NodeClaimStatus {
    resource_claim_name: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    containers: Vec<String>,
    #[serde(flatten)]
    unknown: Map<String, Value>,
}

pub(super) fn translate(pair: &Pair, status: &mut Status) {
    let v = &pair.virtual_pod;
    let virtual_name = |host_name: &str| pair.claims.get(host_name).cloned().flatten();

    let current: Vec<ClaimStatus> = v.status.field(CLAIMS).unwrap_or_default();
    let claims = declared_claims(pair).filter_map(|claim| {
        let Some(host_name) = &claim.resource_claim_name else { return Some(claim) };
        match virtual_name(host_name) {
            None => current.iter().find(|entry| entry.name == claim.name).cloned(),
            name => Some(ClaimStatus { resource_claim_name: name, ..claim }),
        }
    });
    status.set_list(CLAIMS, &claims.collect::<Vec<_>>());

    let translated = node_claims(pair).into_iter().filter_map(|mut claim| {
        claim.resource_claim_name = virtual_name(&claim.resource_claim_name)?;
        claim
            .containers
            .retain(|name| v.declared.containers.contains(name) || v.declared.init_containers.contains(name));
        Some(claim)
    });
    // Another writer may have known a name that this one has yet to read.
    let lacks_a_name =
        node_claims(pair).iter().any(|claim| !pair.claims.contains_key(&claim.resource_claim_name));
    match v.status.fields.get(NODE_CLAIMS) {
        Some(current) if lacks_a_name => status.set_field(NODE_CLAIMS, Some(current.clone())),
        _ => status.set_list(NODE_CLAIMS, &translated.collect::<Vec<_>>()),
    }
}

fn declared_claims(pair: &Pair) -> impl Iterator<Item = ClaimStatus> {
    let claims: Vec<ClaimStatus> = pair.host_pod.status.field(CLAIMS).unwrap_or_default();
    claims.into_iter().filter(|claim| pair.virtual_pod.declared.resource_claims.contains(&claim.name))
}

fn node_claims(pair: &Pair) -> Vec<NodeClaimStatus> {
    // If the tenant asked for no claim, the host has injected all of them.
    if pair.virtual_pod.declared.resource_claims.is_empty() {
        return Vec::new();
    }
    pair.host_pod.status.field(NODE_CLAIMS).unwrap_or_default()
}

/// The host claims that must be read before their entries can go up.
pub fn unresolved(pair: &Pair) -> Vec<String> {
    let names = declared_claims(pair).filter_map(|claim| claim.resource_claim_name);
    let names = names.chain(node_claims(pair).into_iter().map(|claim| claim.resource_claim_name));
    let mut names: Vec<_> = names.filter(|name| !pair.claims.contains_key(name)).collect();
    names.sort();
    names.dedup();
    names
}
