//! What vcluster's own values say.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::LocalObjectReference;
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_saphyr::{DuplicateKeyPolicy, MergeKeyPolicy, NonFiniteFloatPolicy};
use sha2::{Digest, Sha256};

use crate::{
    leadership::PLUGIN_NAME,
    sync::{Scope, pod::PodId},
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

/// An entry is null where a user has removed that plugin.
type Plugins = Option<BTreeMap<String, Option<Plugin>>>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Values {
    /// Set only in the values that vcluster gives a plugin.
    pub name: String,
    /// Helm adds this to the values of each chart that has a parent.
    pub global: Option<IgnoredAny>,
    plugins: Plugins,
    #[serde(rename = "plugin")]
    older_plugins: Plugins,
    rbac: Rbac,
    private_nodes: Feature,
    sync: SyncValues,
    control_plane: ControlPlane,
    integrations: Integrations,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Integrations {
    metrics_server: Feature,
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
    default_image_registry: Option<String>,
    service_account: ServiceAccount,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceAccount {
    pub enabled: Option<bool>,
    pub image_pull_secrets: Option<Vec<LocalObjectReference>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Rbac {
    role: Role,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Role {
    enabled: Option<bool>,
    overwrite_rules: Option<Vec<IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Plugin {
    pub config: serde_json::Value,
    version: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SyncValues {
    to_host: ToHost,
    from_host: FromHost,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FromHost {
    nodes: Feature,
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
    /// `None` unless these are the values that vcluster gives a plugin.
    pub fn site(&self, namespace: &str) -> Option<Site> {
        (!self.name.is_empty()).then(|| Site {
            vcluster: self.name.clone(),
            namespace: namespace.to_owned(),
            host_scopes: self.host_scopes(&self.name, namespace),
            synced_namespaces: self.synced_namespaces(&self.name),
            virtual_scheduler: self.has_virtual_scheduler(),
            may_label_nodes: self.may_label_nodes(),
            has_plugin_in_values: self.plugins().contains_key(PLUGIN_NAME),
        })
    }

    /// The plugins that vcluster starts from its folder, in the order in which it calls them. Under the older key, one
    /// that is not of `version: v2` is a sidecar, and is called before all of these.
    pub fn plugins(&self) -> BTreeMap<&str, &Plugin> {
        fn entries(plugins: &Plugins) -> impl Iterator<Item = (&str, &Plugin)> {
            plugins.iter().flatten().filter_map(|(name, plugin)| Some((name.as_str(), plugin.as_ref()?)))
        }
        let older =
            entries(&self.older_plugins).filter(|(_, plugin)| plugin.version.as_deref() == Some("v2"));
        older.chain(entries(&self.plugins)).collect()
    }

    pub fn has_under_older_key(&self, plugin: &str) -> bool {
        self.older_plugins.as_ref().and_then(|plugins| plugins.get(plugin)).is_some_and(Option::is_some)
    }

    pub fn default_image_registry(&self) -> Option<&str> {
        self.control_plane.advanced.default_image_registry.as_deref().filter(|registry| !registry.is_empty())
    }

    pub fn service_account(&self) -> &ServiceAccount {
        &self.control_plane.advanced.service_account
    }

    /// Whether vcluster's chart adds a plugin's `rbac.role.extraRules` to vcluster's role.
    pub fn grants_rights_of_plugins(&self) -> bool {
        let Role { enabled, overwrite_rules } = &self.rbac.role;
        *enabled != Some(false) && overwrite_rules.as_ref().is_none_or(Vec::is_empty)
    }

    /// Whether that role is a ClusterRole.
    pub fn has_cluster_wide_role(&self) -> bool {
        self.sync.to_host.namespaces.enabled
    }

    pub fn synced_namespaces(&self, vcluster: &str) -> BTreeMap<String, String> {
        let Feature { enabled: true, mappings: Mappings { by_name: Some(by_name) }, .. } =
            &self.sync.to_host.namespaces
        else {
            return BTreeMap::new();
        };
        let named = |text: &String| text.replace("${name}", vcluster);
        by_name.iter().map(|(from, to)| (named(from), named(to))).collect()
    }

    pub fn host_scopes(&self, vcluster: &str, namespace: &str) -> Vec<Scope> {
        let pods = &self.sync.to_host.pods;
        let mut names: BTreeSet<_> = self.synced_namespaces(vcluster).into_values().collect();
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

    /// Whether vcluster has fake Nodes, and a label that is added to one on a read cannot get out. The metrics server's
    /// integration copies a Node's labels to its metrics.
    fn may_label_nodes(&self) -> bool {
        let has_fake_nodes = !self.private_nodes.enabled && !self.sync.from_host.nodes.enabled;
        has_fake_nodes && !self.integrations.metrics_server.enabled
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
