//! What the virtual pod should have: the host's status, less what is not the tenant's business.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Pair, Rules, claims, containers,
    generation::Generations,
    kubelet_text,
    ownership::{self, Owner, Owners},
    ready_message, stranded,
};
use crate::sync::{
    Json, Side,
    pod::{Author, COPIED_FROM_HOST, Condition, OBSERVED_GENERATION, RECEIPT, Status},
};

const READY: &str = "Ready";

/// `None` while the virtual pod is to keep the status that it has.
pub(super) fn wanted(pair: &Pair, rules: Option<&Rules>) -> Option<Status> {
    let v = &pair.virtual_pod;
    if pair.awaits_binding() || pair.is_outdated_run() {
        return None;
    }
    if !pair.was_cut_short() {
        return Some(status(pair, rules));
    }
    // While the host pod exists, vcluster may yet delete the virtual pod in step with it.
    if !pair.host_gone || v.status.is_finished() {
        return None;
    }
    stranded::fail(status(pair, rules), v, &pair.history)
}

pub(super) fn status(pair: &Pair, rules: Option<&Rules>) -> Status {
    let (v, h) = (&pair.virtual_pod, &pair.host_pod);
    let owners = ownership::of(pair, rules);

    // Controllers have acted on a finished pod, so the pod must neither run again nor get another final status.
    let ended = v.status.is_finished() && (!v.authors.someone_else_set_phase || v.is_terminating());
    if ended && (!h.status.is_finished() || pair.is_another_run()) {
        let mut status = v.status.clone();
        status.conditions.retain(|condition| owners.get(condition.type_.as_str()) != Some(&Owner::Leaked));
        return status;
    }

    let generations = Generations::of(pair);
    let mut status =
        Status { conditions: conditions(pair, &owners, &generations), fields: h.status.fields.clone() };
    let mut keep = |field| status.set_field(field, v.status.fields.get(field).cloned());
    keep("qosClass");
    // The host's scheduler makes the extended resource claim, which has no name in the virtual cluster.
    keep("extendedResourceClaimStatus");
    if ended && v.is_terminating() {
        keep("phase");
    }
    if status.is_ready() && !v.status.is_ready() && waits_for_a_gate(pair, &owners, &status) {
        hold_ready(&mut status, &v.status);
    }
    if v.bound {
        status.set_field("nominatedNodeName", None);
    }
    let [source, current] = [h, v].map(|pod| pod.status.field(OBSERVED_GENERATION).unwrap_or(0));
    let generation = generations.translate(source, current);
    status.set_field(OBSERVED_GENERATION, (generation > 0).then(|| Json::of(&generation)));
    containers::translate(pair, &mut status);
    claims::translate(pair, &mut status);
    if let Some(message) =
        h.status.field::<String>("message").and_then(|text| kubelet_text::redacted(&text, &v.declared))
    {
        status.set_field("message", Some(Json::of(&message)));
    }
    status
}

/// Whether the virtual pod, given `wanted`, would have an unmet readiness gate. If so, the kubelet set the host pod's
/// `Ready` before it saw that gate's value.
fn waits_for_a_gate(pair: &Pair, owners: &Owners, wanted: &Status) -> bool {
    let v = &pair.virtual_pod;
    let values: BTreeMap<_, _> =
        wanted.distinct_conditions().map(|c| (c.type_.as_str(), c.is_true())).collect();
    let host_gates: BTreeSet<_> = pair.host_pod.declared.readiness_gates.iter().collect();
    let ready_was_taken_back = v.status.condition(READY).is_some() && v.authors.someone_else_wrote(READY);
    let mut gates = v.declared.readiness_gates.iter().filter(|gate| host_gates.contains(gate));
    gates.any(|gate| match (owners.get(gate.as_str()), values.get(gate.as_str())) {
        // The kubelet reads a value that the virtual pod does not show.
        (Some(Owner::Reserved | Owner::Revoked | Owner::Leaked), _) => false,
        (Some(Owner::Undecided), value) => {
            value == Some(&false) && v.authors.of(gate, Side::Virtual) != Author::Syncer
        }
        (Some(Owner::Withdrawn), _) => true,
        (_, Some(is_true)) => !is_true,
        // A virtual kubelet may ignore gates, and a pod whose gate nobody ever sets is Ready there.
        (_, None) => ready_was_taken_back,
    })
}

pub(super) fn hold_ready(wanted: &mut Status, current: &Status) {
    let Some(index) = wanted.conditions.iter().position(|condition| condition.type_ == READY) else { return };
    wanted.conditions.splice(index..=index, current.condition(READY).cloned());
}

/// The host pod's conditions in the host's order, and then the virtual pod's own.
fn conditions(pair: &Pair, owners: &Owners, generations: &Generations) -> Vec<Condition> {
    let v = &pair.virtual_pod;
    let owner = |condition: &Condition| owners.get(condition.type_.as_str()).copied();
    let copy = |source: &Condition| {
        let current = v.status.condition(&source.type_).map_or(0, |current| current.observed_generation);
        let mut copy = match owner(source) {
            Some(Owner::HostGate) => status_alone(source, pair),
            Some(Owner::HostShared) => source.clone(),
            _ => {
                let message = kubelet_text::redacted(&source.message, &v.declared);
                Condition { message: message.unwrap_or_else(|| source.message.clone()), ..source.clone() }
            }
        };
        copy.observed_generation = generations.translate(source.observed_generation, current);
        if source.type_ == READY && !source.is_true() {
            hide_host_gates(&mut copy, pair, owners);
            keep_message_without_rules(&mut copy, pair, owners);
        }
        copy
    };
    let mut sources: Vec<_> = pair.host_pod.status.distinct_conditions().collect();
    sources.retain(|source| owner(source).is_some_and(Owner::goes_up));
    let copied: BTreeSet<_> = sources.iter().map(|source| &source.type_).collect();
    let own = v.status.conditions.iter().filter(|condition| match owner(condition) {
        // A copy of the host pod's `DisruptionTarget` is not the virtual pod's own.
        Some(Owner::Disruption) => {
            let is_copy = condition.reason != stranded::REASON
                && v.authors.of(&condition.type_, Side::Virtual) == Author::Syncer;
            !copied.contains(&condition.type_) && !is_copy
        }
        Some(Owner::BuiltIn | Owner::HostShared | Owner::HostGate | Owner::Leaked) => false,
        // Stock vcluster has copied the host pod's receipt. Any other is that of a vcluster inside this one.
        None if condition.type_ == RECEIPT => !v.authors.vcluster_is_the_syncer_of(RECEIPT),
        _ => true,
    });
    sources.iter().copied().map(copy).chain(own.cloned()).collect()
}

/// Controllers name the host's load balancers, zones and accounts in reasons and messages.
fn status_alone(gate: &Condition, Pair { virtual_pod: v, .. }: &Pair) -> Condition {
    // A time that the tenant has written stays, and with it the record by which `check` finds a second writer.
    let tenants = v.status.condition(&gate.type_).filter(|_| v.authors.someone_else_wrote(&gate.type_));
    Condition {
        type_: gate.type_.clone(),
        status: gate.status.clone(),
        last_probe_time: Some(COPIED_FROM_HOST.to_owned()),
        last_transition_time: tenants.and_then(|tenants| tenants.last_transition_time.clone()),
        ..Condition::default()
    }
}

/// A writer that knows the rules may name more gates in the message, and the two writers must not undo each other.
fn keep_message_without_rules(ready: &mut Condition, pair: &Pair, owners: &Owners) {
    let v = &pair.virtual_pod;
    if owners.values().any(|owner| *owner == Owner::Undecided)
        && ready.reason == ready_message::GATES_NOT_READY
        && let Some(current) = v.status.condition(READY)
        && (&current.reason, &current.last_transition_time) == (&ready.reason, &ready.last_transition_time)
    {
        ready.message.clone_from(&current.message);
    }
}

fn hide_host_gates(ready: &mut Condition, pair: &Pair, owners: &Owners) {
    let h = &pair.host_pod;
    let declared: BTreeSet<_> =
        pair.virtual_pod.declared.readiness_gates.iter().map(String::as_str).collect();
    let is_visible = |gate: &str| match owners.get(gate) {
        Some(Owner::BuiltIn | Owner::Disruption | Owner::HostShared) => true,
        Some(Owner::Reserved | Owner::Revoked | Owner::Leaked) => false,
        // Without the rules, a gate that the host pod has a value for may be reserved.
        Some(Owner::Undecided) if h.status.condition(gate).is_some() => {
            declared.contains(gate) && h.authors.of(gate, Side::Host) == Author::Syncer
        }
        _ => declared.contains(gate),
    };
    if !h.declared.readiness_gates.iter().all(|gate| is_visible(gate)) {
        ready_message::redact(ready, is_visible);
    }
}
