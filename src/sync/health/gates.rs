//! Which readiness gates hold a pod whose containers are ready, and whose gates those are.

use crate::sync::{Owner, Pair, Rules, plan::ownership, pod::Condition, printable};

const MAX_NAMED: usize = 3;

#[derive(Debug, PartialEq)]
pub struct Wait {
    /// Since when nothing else has kept the pod from being Ready, in Unix seconds.
    pub since: i64,
    pub gate_of: GateOf,
}

#[derive(Debug, PartialEq)]
pub enum GateOf {
    /// The host's gates may be unmet too.
    Tenant,
    /// With those of the unmet gates that `hostConditions` shows, each with its message.
    Host { shown: Vec<String> },
}

/// `owner` is the gate's.
pub fn is_hosts_gate(pair: &Pair, gate: &str, owner: Option<&Owner>) -> bool {
    let is_tenants = matches!(owner, Some(Owner::Tenant | Owner::Withdrawn | Owner::HostOnly));
    !(is_tenants && pair.virtual_pod.has_gate(gate))
}

pub fn wait(pair: &Pair, rules: &Rules) -> Option<Wait> {
    let h = &pair.host_pod;
    let containers = h.status.condition("ContainersReady").filter(|containers| containers.is_true())?;
    if h.status.is_ready() || h.status.is_finished() || h.is_terminating() {
        return None;
    }
    let ready = h.status.condition("Ready").and_then(Condition::changed_at);
    let unready_since = containers.changed_at().max(ready).unwrap_or(h.created);
    let owners = ownership::of(pair, Some(rules));
    let mut since = unready_since;
    let mut is_held_by_host = false;
    let mut shown = Vec::new();
    for gate in &h.declared.readiness_gates {
        let condition = h.status.condition(gate);
        let owner = owners.get(gate.as_str());
        let is_met = condition.is_some_and(Condition::is_true);
        match (is_hosts_gate(pair, gate, owner), is_met) {
            (false, false) => return Some(Wait { since: unready_since, gate_of: GateOf::Tenant }),
            (false, true) => since = since.max(condition.and_then(Condition::changed_at).unwrap_or(0)),
            (true, true) => {}
            (true, false) => {
                is_held_by_host = true;
                if owner == Some(&Owner::HostShared) && shown.len() < MAX_NAMED {
                    let message =
                        condition.map(|condition| &*condition.message).filter(|text| !text.is_empty());
                    shown.push(printable(&message.map_or(gate.clone(), |text| format!("{gate} ({text})"))));
                }
            }
        }
    }
    is_held_by_host.then_some(Wait { since, gate_of: GateOf::Host { shown } })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{sync::plan::tests::pair, testing::fixture::Fixture};

    #[test]
    fn the_host_holds_a_pod_only_once_the_tenant_has_done_its_part_and_only_a_shared_gate_is_named() {
        let own = || Fixture::new().gate("own");
        let met = || own().condition("own", "True", "tenant");
        let running = |h: Fixture| h.condition("ContainersReady", "True", "kubelet");
        let closed = json!({"type": "lb", "status": "False", "message": "2 left"});
        let behind = |h: Fixture| running(h.gate("lb").raw_condition(closed.clone()).created_by("lb", "lb"));
        let pushed = || own().condition("own", "True", "pod-status-syncer");
        let host =
            |shown: &[&str]| Some(GateOf::Host { shown: shown.iter().map(ToString::to_string).collect() });
        for (index, (v, h, rules, expected)) in [
            (own(), own(), json!({}), None),
            (own(), running(own()), json!({}), Some(GateOf::Tenant)),
            (own(), behind(own()), json!({}), Some(GateOf::Tenant)),
            (met(), running(pushed()), json!({}), None),
            (met(), behind(pushed()), json!({}), host(&[])),
            (met().gate("lb"), behind(pushed()), json!({}), host(&[])),
            (met(), behind(pushed()), json!({"reservedConditions": ["lb"]}), host(&[])),
            (met(), behind(pushed()), json!({"hostConditions": ["lb"]}), host(&["lb (2 left)"])),
            (met(), running(pushed().gate("lb")), json!({"hostConditions": ["lb"]}), host(&["lb"])),
            (met(), running(own()), json!({"reservedConditions": ["own"]}), host(&[])),
            (met(), behind(pushed()).deleted(30), json!({}), None),
        ]
        .into_iter()
        .enumerate()
        {
            let rules = serde_json::from_value(rules).unwrap();
            assert_eq!(wait(&pair(&v, &h), &rules).map(|held| held.gate_of), expected, "case {index}");
        }
    }
}
