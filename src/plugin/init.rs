//! What vcluster tells a plugin when it starts. It holds credentials, so no error quotes it.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};

use crate::{
    cluster::{Inline, Scope, Source},
    pod::Side,
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Init {
    pub port: u16,
    #[serde(flatten)]
    pub credentials: Credentials,
    current_namespace: Option<String>,
    /// vcluster's values, as JSON in base64.
    config: Option<String>,
}

/// Kubeconfigs in base64.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    syncer_config: Option<String>,
    workload_config: Option<String>,
}

impl Credentials {
    pub fn source(&self, side: Side) -> Option<Source> {
        let encoded = if side == Side::Virtual { &self.syncer_config } else { &self.workload_config };
        let text = String::from_utf8(BASE64_STANDARD.decode(encoded.as_ref()?).ok()?).ok()?;
        Some(Source { inline: Some(Inline::new(text.into())), ..Source::new(side) })
    }
}

/// A vcluster, and where its pods are on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub vcluster: String,
    pub namespace: String,
    /// None at all if it runs no pods there.
    pub host_scopes: Vec<Scope>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Values {
    name: String,
    private_nodes: Feature,
    sync: SyncValues,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SyncValues {
    to_host: ToHost,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToHost {
    pods: Option<Feature>,
    namespaces: Feature,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Feature {
    enabled: bool,
    mappings: Mappings,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Mappings {
    /// From virtual namespaces to the host's.
    by_name: BTreeMap<String, String>,
}

impl Init {
    pub fn site(&self) -> Option<Site> {
        let values = serde_json::from_slice(&BASE64_STANDARD.decode(self.config.as_ref()?).ok()?).ok()?;
        Site::of(values, self.current_namespace.clone()?)
    }
}

impl Site {
    fn of(Values { name, private_nodes, sync }: Values, namespace: String) -> Option<Self> {
        let ToHost { pods, namespaces } = sync.to_host;
        let mapped = namespaces.mappings.by_name.into_values().filter(|_| namespaces.enabled);
        let mut names: BTreeSet<_> = mapped.map(|host| host.replace("${name}", &name)).collect();
        names.insert(namespace.clone());
        let host_scopes = if private_nodes.enabled || pods.is_some_and(|pods| !pods.enabled) {
            Vec::new()
        } else if names.iter().any(|name| name.contains('*')) {
            vec![Scope::All]
        } else {
            names.into_iter().map(Scope::Namespace).collect()
        };
        (!name.is_empty()).then_some(Self { vcluster: name, namespace, host_scopes })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_host_namespaces_are_those_of_vclusters_values() {
        let mapped =
            |enabled, host| json!({"namespaces": {"enabled": enabled, "mappings": {"byName": {"a": host}}}});
        for (to_host, private_nodes, expected) in [
            (json!({"pods": {"enabled": true}}), false, vec!["team"]),
            (mapped(false, "x"), false, vec!["team"]),
            (mapped(true, "${name}-a"), false, vec!["demo-a", "team"]),
            (mapped(true, "${name}-*"), false, vec!["*"]),
            (json!({"pods": {}}), false, vec![]),
            (json!({}), true, vec![]),
        ] {
            let values = json!({"name": "demo", "sync": {"toHost": to_host}, "privateNodes": {"enabled": private_nodes}});
            let site = Site::of(serde_json::from_value(values).unwrap(), "team".to_owned()).unwrap();
            assert_eq!(site.host_scopes.iter().map(Scope::name).collect::<Vec<_>>(), expected, "{to_host}");
        }
    }
}
