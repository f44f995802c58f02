//! What vcluster's own values say about its pods.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Scope;

/// A vcluster, and where its pods are on the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Site {
    pub vcluster: String,
    pub namespace: String,
    /// None at all if it runs no pods there.
    pub host_scopes: Vec<Scope>,
    pub virtual_scheduler: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Values {
    /// Only in what a plugin is given.
    pub name: String,
    pub plugins: Option<BTreeMap<String, Plugin>>,
    private_nodes: Feature,
    sync: SyncValues,
    control_plane: ControlPlane,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ControlPlane {
    distro: Distros,
    advanced: Advanced,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Distros {
    k8s: Distro,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Distro {
    scheduler: Feature,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Advanced {
    virtual_scheduler: Feature,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Plugin {
    pub config: serde_json::Value,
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
    patches: Option<Vec<Patch>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Patch {
    path: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Mappings {
    /// From virtual namespaces to the host's.
    by_name: Option<BTreeMap<String, String>>,
}

impl Values {
    pub fn host_scopes(&self, vcluster: &str, namespace: &str) -> Vec<Scope> {
        let ToHost { pods, namespaces } = &self.sync.to_host;
        let mapped =
            namespaces.mappings.by_name.iter().flat_map(BTreeMap::values).filter(|_| namespaces.enabled);
        let mut names: BTreeSet<_> = mapped.map(|host| host.replace("${name}", vcluster)).collect();
        names.insert(namespace.to_owned());
        if self.private_nodes.enabled || pods.as_ref().is_some_and(|pods| !pods.enabled) {
            Vec::new()
        } else if names.iter().any(|name| name.contains('*')) {
            vec![Scope::All]
        } else {
            names.into_iter().map(Scope::Namespace).collect()
        }
    }

    /// vcluster then makes a host pod only for a pod that has a node.
    pub fn has_virtual_scheduler(&self) -> bool {
        let ControlPlane { distro, advanced } = &self.control_plane;
        distro.k8s.scheduler.enabled || advanced.virtual_scheduler.enabled
    }

    /// The paths of `sync.toHost.pods.patches` that are in a pod's status.
    pub fn status_patches(&self) -> impl Iterator<Item = &str> {
        let patches = self.sync.to_host.pods.iter().flat_map(|pods| pods.patches.iter().flatten());
        patches
            .map(|patch| patch.path.as_str())
            .filter(|path| path.split(['.', '[']).next() == Some("status"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn either_of_two_values_switches_the_virtual_scheduler_on() {
        for (control_plane, expected) in [
            (json!({"distro": {"k8s": {"scheduler": {"enabled": true}}}}), true),
            (json!({"advanced": {"virtualScheduler": {"enabled": true}}}), true),
            (json!({"distro": {"k8s": {"enabled": true, "scheduler": {}}}}), false),
        ] {
            let values: Values = serde_json::from_value(json!({"controlPlane": control_plane})).unwrap();
            assert_eq!(values.has_virtual_scheduler(), expected, "{control_plane}");
        }
    }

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
            let scopes = serde_json::from_value::<Values>(values).unwrap().host_scopes("demo", "team");
            assert_eq!(scopes.iter().map(Scope::name).collect::<Vec<_>>(), expected, "{to_host}");
        }
    }
}
