//! Checks that network policies let the daemon reach vcluster's API.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::networking::v1::{NetworkPolicy, NetworkPolicyPeer, NetworkPolicyPort},
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::core::{Selector, SelectorExt};

use super::{Checked, Daemon, Finding, Installation, Readable};
use crate::{
    cli::lookup::WorkloadObject,
    client::{Cluster, Collection, chart_release},
    leadership::Handover,
};

const PORT: i32 = 8443;
const PORT_NAME: &str = "https";
const NAMESPACE_LABEL: &str = "kubernetes.io/metadata.name";

type Labels = BTreeMap<String, String>;

struct Endpoint {
    namespace: String,
    labels: Labels,
}

/// The variants are in order, so that the best of several rules is their maximum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Passes {
    No,
    /// The answer depends on addresses, or on a namespace's labels.
    Perhaps,
    Yes,
}

impl Endpoint {
    fn of(workload: &WorkloadObject) -> Self {
        let labels = workload.spec.template.metadata.as_ref().and_then(|metadata| metadata.labels.clone());
        Self { namespace: workload.namespace().to_owned(), labels: labels.unwrap_or_default() }
    }
}

fn selects(selector: Option<&LabelSelector>, labels: &Labels) -> bool {
    selector.is_none_or(|selector| {
        Selector::try_from(selector.clone()).is_ok_and(|selector| selector.matches(labels))
    })
}

fn admits(peer: &NetworkPolicyPeer, home: &str, other: &Endpoint) -> Passes {
    if peer.ip_block.is_some() {
        return Passes::Perhaps;
    }
    if !selects(peer.pod_selector.as_ref(), &other.labels) {
        return Passes::No;
    }
    let Some(selector) = &peer.namespace_selector else {
        return if other.namespace == home { Passes::Yes } else { Passes::No };
    };
    let expressions = selector.match_expressions.iter().flatten().map(|requirement| &requirement.key);
    if selector
        .match_labels
        .iter()
        .flat_map(Labels::keys)
        .chain(expressions)
        .any(|key| key != NAMESPACE_LABEL)
    {
        return Passes::Perhaps;
    }
    let by_name = Labels::from([(NAMESPACE_LABEL.to_owned(), other.namespace.clone())]);
    if selects(Some(selector), &by_name) { Passes::Yes } else { Passes::No }
}

fn is_api_port(port: &NetworkPolicyPort) -> bool {
    port.protocol.as_deref().is_none_or(|protocol| protocol == "TCP")
        && match &port.port {
            None => true,
            Some(IntOrString::String(name)) => name == PORT_NAME,
            Some(IntOrString::Int(first)) => (*first..=port.end_port.unwrap_or(*first)).contains(&PORT),
        }
}

/// Whether the policies of `own`'s namespace let traffic with `other` through, and the first policy that selects `own`.
fn passes<'a>(
    policies: &'a [NetworkPolicy],
    direction: &str,
    own: &Endpoint,
    other: &Endpoint,
) -> (Passes, &'a str) {
    let (mut best, mut isolated_by) = (Passes::No, None);
    for (policy, spec) in policies.iter().filter_map(|policy| Some((policy, policy.spec.as_ref()?))) {
        if !spec.policy_types.iter().flatten().any(|policy_type| policy_type == direction)
            || !selects(spec.pod_selector.as_ref(), &own.labels)
        {
            continue;
        }
        isolated_by = isolated_by.or(policy.metadata.name.as_deref());
        let rules: Vec<_> = match direction {
            "Ingress" => spec.ingress.iter().flatten().map(|rule| (&rule.from, &rule.ports)).collect(),
            _ => spec.egress.iter().flatten().map(|rule| (&rule.to, &rule.ports)).collect(),
        };
        for (peers, ports) in rules {
            let ports = ports.as_deref().unwrap_or_default();
            if ports.is_empty() || ports.iter().any(is_api_port) {
                let by_peer = peers.iter().flatten().map(|peer| admits(peer, &own.namespace, other));
                best = best.max(by_peer.max().unwrap_or(Passes::Yes));
            }
        }
    }
    isolated_by.map_or((Passes::Yes, ""), |name| (best, name))
}

pub async fn check(
    host: &Cluster,
    installation: &Installation,
    daemon: &Readable<Option<Daemon>>,
) -> Checked {
    let (workload, daemon) = (installation.workload.as_ref()?, daemon.as_ref()?);
    if daemon.is_none() && workload.handover() == Handover::WithFallback {
        return Ok(vec![Finding::ok("the fallback needs no network path of its own")]);
    }
    let release = chart_release(&installation.vcluster);
    let daemon = daemon.as_ref().map(|daemon| Endpoint::of(&daemon.workload)).unwrap_or_else(|| {
        let labels = [
            ("release", &*release),
            ("app.kubernetes.io/name", env!("CARGO_PKG_NAME")),
            ("app.kubernetes.io/component", "daemon"),
        ];
        Endpoint {
            namespace: installation.namespace.clone(),
            labels: labels.map(|(key, value)| (key.to_owned(), value.to_owned())).into(),
        }
    });
    let vcluster = Endpoint::of(workload);
    let admit = format!(
        "admit pods with the label release={release} to port {PORT}, as with vcluster's policies.networkPolicy.controlPlane.ingress"
    );
    let mut findings = Vec::new();
    for (direction, own, other, hint) in [
        ("Ingress", &vcluster, &daemon, &*admit),
        ("Egress", &daemon, &vcluster, "set networkPolicy.enabled=true in the chart"),
    ] {
        let collection = Collection::inside::<NetworkPolicy>(&own.namespace);
        let policies: Vec<NetworkPolicy> =
            host.items(&collection).await.map_err(|error| error.to_string())?;
        match passes(&policies, direction, own, other) {
            (Passes::Yes, _) => {}
            (Passes::No, name) => findings.push(Finding::attention(format!("the network policy {name} keeps the daemon from vcluster's API"), hint)),
            (Passes::Perhaps, name) => findings.push(Finding::unchecked(format!(
                "whether the network policy {name} lets the daemon through depends on addresses or on a namespace's labels"
            ))),
        }
    }
    if findings.is_empty() {
        findings.push(Finding::ok("no network policy keeps the daemon from vcluster's API"));
    }
    Ok(findings)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{Passes::*, *};

    #[test]
    fn a_policy_is_read_as_kubernetes_defines_it() {
        let endpoint = |namespace: &str, app: &str| Endpoint {
            namespace: namespace.to_owned(),
            labels: [("app".to_owned(), app.to_owned())].into(),
        };
        let (ours, by_name) = (
            json!({"matchLabels": {"app": "daemon"}}),
            |name| json!({"matchLabels": {NAMESPACE_LABEL: name}}),
        );
        for (rule, from, expected) in [
            (json!({}), "other", Yes),
            (json!({"from": [{"podSelector": ours}]}), "team", Yes),
            (json!({"from": [{"podSelector": ours}]}), "other", No),
            (json!({"from": [{"podSelector": {"matchLabels": {"app": "x"}}}]}), "team", No),
            (json!({"from": [{"podSelector": ours, "namespaceSelector": by_name("other")}]}), "other", Yes),
            (json!({"from": [{"namespaceSelector": by_name("third")}]}), "other", No),
            (json!({"from": [{"namespaceSelector": {}}]}), "other", Yes),
            (json!({"from": [{"namespaceSelector": {"matchLabels": {"tier": "x"}}}]}), "other", Perhaps),
            (json!({"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}), "team", Perhaps),
            (json!({"ports": [{"port": 443}, {"port": 8443, "protocol": "UDP"}]}), "team", No),
            (json!({"ports": [{"port": 8000, "endPort": 9000}]}), "team", Yes),
            (json!({"ports": [{"port": "https"}]}), "team", Yes),
        ] {
            let spec = json!({"podSelector": {}, "policyTypes": ["Ingress"], "ingress": [rule]});
            let policies =
                [serde_json::from_value(json!({"metadata": {"name": "p"}, "spec": spec})).unwrap()];
            let (own, other) = (endpoint("team", "vcluster"), endpoint(from, "daemon"));
            assert_eq!(passes(&policies, "Ingress", &own, &other).0, expected, "{rule}");
            assert_eq!(passes(&policies, "Egress", &own, &other).0, Yes);
        }
    }
}
