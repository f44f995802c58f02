//! What vcluster's own values say.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::LocalObjectReference;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, NonFiniteFloatPolicy};
use sha2::{Digest, Sha256};

use crate::{
    leadership::PLUGIN_NAME,
    sync::{PodId, Scope},
};

/// A vcluster, and where its pods are on the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    pub vcluster: String,
    pub namespace: String,
    /// Empty if the vcluster runs no pods on the host.
    pub host_scopes: Vec<Scope>,
    /// From virtual namespaces to the host's. Both may have one `*`.
    pub synced_namespaces: BTreeMap<String, String>,
    pub virtual_scheduler: bool,
    pub may_label_nodes: bool,
    pub has_plugin_in_values: bool,
}

impl Site {
    /// The names under which vcluster may have made a pod's host pod. The results have no UID.
    pub fn host_pod_names(&self, v: &PodId) -> Vec<PodId> {
        let id = |namespace: &str, name: &str| PodId {
            namespace: namespace.into(),
            name: name.into(),
            uid: String::new(),
        };
        let translated = within_63_bytes(format!("{}-x-{}-x-{}", v.name, v.namespace, self.vcluster));
        let mut names = vec![id(&self.namespace, &translated)];
        for (from, to) in &self.synced_namespaces {
            let rest = match from.split_once('*') {
                Some((start, end)) => v.namespace.strip_prefix(start).and_then(|rest| rest.strip_suffix(end)),
                None => (*from == v.namespace).then_some(""),
            };
            if let Some(rest) = rest {
                names.extend([&v.name, &translated].map(|name| id(&to.replace('*', rest), name)));
            }
        }
        names
    }
}

/// vcluster ends a longer name with a part of its hash.
fn within_63_bytes(name: String) -> String {
    if name.len() <= 63 {
        return name;
    }
    let Some(start) = name.get(..52) else { return name };
    let hash: String = Sha256::digest(&name).iter().take(5).map(|byte| format!("{byte:02x}")).collect();
    format!("{start}-{hash}").replace(".-", "-")
}

/// Reads YAML that Helm or vcluster has written. Go writes it from JSON, so whatever is not one of JSON's own scalars
/// is a string, and `<<` is a key like any other.
pub fn from_go_yaml<T: DeserializeOwned>(text: &str) -> Option<T> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        merge_keys: MergeKeyPolicy::AsOrdinary,
        duplicate_keys: DuplicateKeyPolicy::LastWins,
    };
    serde_saphyr::from_str_with_options(text, options).ok()
}

/// The whole of them, since only a few are read, and those lie deep.
#[derive(Default, Deserialize)]
pub struct Values(Value);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Plugin {
    pub config: Value,
    version: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceAccount {
    pub enabled: Option<bool>,
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
}

impl Values {
    /// `path` is written as in vcluster's docs. A value that is absent, null or of another type counts as the default.
    fn get<T: DeserializeOwned + Default>(&self, path: &str) -> T {
        T::deserialize(path.split('.').fold(&self.0, |value, key| &value[key])).unwrap_or_default()
    }

    /// `None` unless these are the values that vcluster gives a plugin. Only those have a name.
    pub fn site(&self, namespace: &str) -> Option<Site> {
        let vcluster = self.get::<Option<String>>("name").filter(|name| !name.is_empty())?;
        Some(Site {
            namespace: namespace.to_owned(),
            host_scopes: self.host_scopes(&vcluster, namespace),
            synced_namespaces: self.synced_namespaces(&vcluster),
            virtual_scheduler: self.has_virtual_scheduler(),
            may_label_nodes: self.may_label_nodes(),
            has_plugin_in_values: self.plugins().contains_key(PLUGIN_NAME),
            vcluster,
        })
    }

    /// Helm adds `global` to the values of each chart that has a parent.
    pub fn are_of_a_parent_chart(&self) -> bool {
        !self.0["global"].is_null()
    }

    /// An entry is null where a user has removed that plugin.
    fn plugins_under(&self, key: &str) -> impl Iterator<Item = (String, Plugin)> {
        let entries: BTreeMap<String, Option<Plugin>> = self.get(key);
        entries.into_iter().filter_map(|(name, plugin)| Some((name, plugin?)))
    }

    /// The plugins that vcluster starts from its folder, in the order in which it calls them. Under the older key, one
    /// that is not of `version: v2` is a sidecar, and is called before all of these.
    pub fn plugins(&self) -> BTreeMap<String, Plugin> {
        let older =
            self.plugins_under("plugin").filter(|(_, plugin)| plugin.version.as_deref() == Some("v2"));
        older.chain(self.plugins_under("plugins")).collect()
    }

    pub fn has_under_older_key(&self, plugin: &str) -> bool {
        self.plugins_under("plugin").any(|(name, _)| name == plugin)
    }

    /// Empty if there is none.
    pub fn default_image_registry(&self) -> String {
        self.get("controlPlane.advanced.defaultImageRegistry")
    }

    pub fn service_account(&self) -> ServiceAccount {
        self.get("controlPlane.advanced.serviceAccount")
    }

    /// Whether vcluster's chart adds a plugin's `rbac.role.extraRules` to vcluster's role.
    pub fn grants_rights_of_plugins(&self) -> bool {
        let overwritten: Vec<Value> = self.get("rbac.role.overwriteRules");
        self.get::<Option<bool>>("rbac.role.enabled") != Some(false) && overwritten.is_empty()
    }

    /// vcluster's role is then a ClusterRole.
    pub fn syncs_namespaces(&self) -> bool {
        self.get("sync.toHost.namespaces.enabled")
    }

    fn synced_namespaces(&self, vcluster: &str) -> BTreeMap<String, String> {
        let mut by_name: BTreeMap<String, String> = self.get("sync.toHost.namespaces.mappings.byName");
        by_name.retain(|_, _| self.syncs_namespaces());
        let named = |text: &String| text.replace("${name}", vcluster);
        by_name.iter().map(|(from, to)| (named(from), named(to))).collect()
    }

    pub fn host_scopes(&self, vcluster: &str, namespace: &str) -> Vec<Scope> {
        let mut names: BTreeSet<_> = self.synced_namespaces(vcluster).into_values().collect();
        names.insert(namespace.to_owned());
        // Go leaves out a switch that is off.
        let syncs_pods = self.get("sync.toHost.pods.enabled") || self.0["sync"]["toHost"]["pods"].is_null();
        if self.get("privateNodes.enabled") || !syncs_pods {
            Vec::new()
        } else if names.iter().any(|name| name.contains('*')) {
            vec![Scope::All]
        } else {
            names.into_iter().map(Scope::Namespace).collect()
        }
    }

    /// vcluster then makes a host pod only for a pod that has a node.
    fn has_virtual_scheduler(&self) -> bool {
        self.get("controlPlane.distro.k8s.scheduler.enabled")
            || self.get("controlPlane.advanced.virtualScheduler.enabled")
    }

    /// Whether vcluster has fake Nodes, and a label that is added to one on a read cannot get out. The metrics server's
    /// integration copies a Node's labels to its metrics.
    fn may_label_nodes(&self) -> bool {
        let features =
            ["privateNodes.enabled", "sync.fromHost.nodes.enabled", "integrations.metricsServer.enabled"];
        !features.into_iter().any(|path| self.get(path))
    }

    pub fn status_patches(&self) -> Vec<String> {
        let patches: Vec<Value> = self.get("sync.toHost.pods.patches");
        let paths = patches.iter().filter_map(|patch| patch["path"].as_str());
        paths.filter(|path| path.split(['.', '[']).next() == Some("status")).map(str::to_owned).collect()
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
    fn a_host_pod_is_looked_for_under_each_name_that_vcluster_may_give_it() {
        let site = Site {
            vcluster: "demo".into(),
            namespace: "team".into(),
            host_scopes: Vec::new(),
            synced_namespaces: [("a-*", "host-*"), ("b", "other")]
                .map(|(from, to)| (from.into(), to.into()))
                .into(),
            ..Site::default()
        };
        let names = |namespace: &str, name: &str| {
            let v = PodId { namespace: namespace.into(), name: name.into(), uid: "u".into() };
            site.host_pod_names(&v).iter().map(PodId::to_string).collect::<Vec<_>>()
        };
        assert_eq!(names("shop", "web"), ["team/web-x-shop-x-demo"]);
        assert_eq!(names("a-1", "web"), ["team/web-x-a-1-x-demo", "host-1/web", "host-1/web-x-a-1-x-demo"]);
        assert_eq!(names("b", "web")[1], "other/web");
        let start = "a".repeat(51);
        assert_eq!(names("shop", &format!("{start}.bbbbbbbbbb")), [format!("team/{start}-811fbe59fb")]);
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
