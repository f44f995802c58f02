//! The Helm values for vcluster that install the plugin. No I/O.

use std::{collections::BTreeSet, io};

use k8s_openapi::{
    api::{
        core::v1::{
            Capabilities, Container, LocalObjectReference, ResourceRequirements, SeccompProfile,
            SecurityContext, VolumeMount,
        },
        rbac::v1::PolicyRule,
    },
    apimachinery::pkg::api::resource::Quantity,
};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::{
    cli::output::yaml,
    leadership::{FALLBACK_FLAG, PLUGIN_NAME, lease_name},
    plugin::{ADDED_PULL_SECRETS, PluginKeys},
    sync::Rules,
};

/// The volume in which vcluster looks for plugins.
pub const VOLUME: &str = "plugins";

#[derive(Default)]
pub struct HelmValues {
    pub plugin: PluginValues,
    /// Of vcluster's service account. Helm replaces the whole list.
    pub pull_secrets: Vec<LocalObjectReference>,
    /// Whether a pod has run the image where vcluster runs.
    pub is_image_proven: bool,
    /// Why vcluster's pod was tried as the caller, and not as the controller that will make it.
    pub tried_as_caller: Option<String>,
    /// What the operator should know before using these values.
    pub warnings: Vec<String>,
}

/// `plugins.pod-status-syncer` in vcluster's values.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PluginValues {
    pub image: String,
    pub image_pull_policy: String,
    command: Vec<String>,
    args: Vec<String>,
    pub resources: ResourceRequirements,
    pub security_context: SecurityContext,
    /// Keys that [`PluginKeys`] reads. Those that vcluster's values have already keep their value.
    pub config: Map<String, Value>,
    #[serde(skip)]
    rights: Vec<PolicyRule>,
}

/// Those of vcluster's own init container by default, so that a LimitRange which admits that one admits ours.
fn default_resources() -> ResourceRequirements {
    let amounts = |cpu: &str, memory: &str| {
        Some([("cpu".into(), Quantity(cpu.into())), ("memory".into(), Quantity(memory.into()))].into())
    };
    ResourceRequirements { requests: amounts("40m", "64Mi"), limits: amounts("100m", "256Mi"), claims: None }
}

/// Meets the restricted Pod Security Standard. It names no user, since OpenShift refuses a fixed one.
fn restricted() -> SecurityContext {
    SecurityContext {
        run_as_non_root: Some(true),
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".to_owned()]), add: None }),
        seccomp_profile: Some(SeccompProfile { type_: "RuntimeDefault".to_owned(), localhost_profile: None }),
        ..SecurityContext::default()
    }
}

impl PluginValues {
    pub fn set_rules(&mut self, rules: &Rules) {
        // A key that is there must be overwritten, as `--reuse-values` would keep its value.
        for (key, value, is_wanted) in [
            ("hostConditions", json!(rules.host_conditions), true),
            ("reservedConditions", json!(rules.reserved_conditions), true),
            ("tenantConditions", json!(rules.tenant_conditions), !rules.tenant_conditions.is_empty()),
            ("upwardOnly", json!(rules.upward_only), rules.upward_only),
        ] {
            if is_wanted || self.config.contains_key(key) {
                self.config.insert(key.to_owned(), value);
            }
        }
    }

    pub fn keys(&self) -> PluginKeys {
        PluginKeys::parse(&json!(self.config).to_string())
    }

    pub fn switch_fallback_on(&mut self) {
        self.args.push(FALLBACK_FLAG.to_owned());
    }

    /// The plugin reads the daemon's rules from the Lease, and records its own. `only_for` names the one vcluster.
    pub fn grant_lease(&mut self, only_for: Option<&str>) {
        let rule = PolicyRule {
            api_groups: Some(vec!["coordination.k8s.io".to_owned()]),
            resources: Some(vec!["leases".to_owned()]),
            resource_names: only_for.map(|vcluster| vec![lease_name(vcluster)]),
            verbs: ["list", "watch", "update"].map(str::to_owned).into(),
            ..PolicyRule::default()
        };
        // RBAC cannot limit create to a name.
        let create = PolicyRule { resource_names: None, verbs: vec!["create".to_owned()], ..rule.clone() };
        self.rights = vec![rule, create];
    }

    /// The init container that vcluster's chart makes of these values. `image` is what the node will pull.
    pub fn container(&self, image: &str) -> Container {
        let mount = VolumeMount {
            name: VOLUME.to_owned(),
            mount_path: format!("/{VOLUME}"),
            ..VolumeMount::default()
        };
        Container {
            name: PLUGIN_NAME.to_owned(),
            image: Some(image.to_owned()),
            image_pull_policy: Some(self.image_pull_policy.clone()),
            command: Some(self.command.clone()),
            args: Some(self.args.clone()),
            resources: Some(self.resources.clone()),
            security_context: Some(self.security_context.clone()),
            volume_mounts: Some(vec![mount]),
            ..Container::default()
        }
    }
}

impl HelmValues {
    /// Without the fallback, and with no `config`.
    pub fn new(image: &str) -> Self {
        let plugin = PluginValues {
            image: image.to_owned(),
            image_pull_policy: "IfNotPresent".to_owned(),
            command: vec!["/pod-status-syncer".to_owned()],
            args: vec!["plugin".to_owned(), "install".to_owned(), format!("/{VOLUME}/{PLUGIN_NAME}")],
            resources: default_resources(),
            security_context: restricted(),
            ..PluginValues::default()
        };
        Self { plugin, ..Self::default() }
    }

    /// `present` are those that vcluster's values list already.
    pub fn add_pull_secrets(&mut self, given: &BTreeSet<String>, present: &BTreeSet<String>) {
        if given.is_empty() {
            return;
        }
        let names = given.iter().cloned().collect::<Vec<_>>().join(", ");
        self.warnings.push(format!(
            "vcluster gives the pull secrets of its service account to tenants' pods too: {names}"
        ));
        self.pull_secrets = (given | present).into_iter().map(|name| LocalObjectReference { name }).collect();
        let earlier = self.plugin.config.remove(ADDED_PULL_SECRETS).unwrap_or_default();
        let earlier: BTreeSet<String> = serde_json::from_value(earlier).unwrap_or_default();
        self.plugin.config.insert(ADDED_PULL_SECRETS.to_owned(), json!(&earlier | &(given - present)));
    }

    pub fn yaml(&self) -> io::Result<String> {
        let mut values = json!({"plugins": {PLUGIN_NAME: self.plugin}});
        values["plugins"][PLUGIN_NAME]["rbac"]["role"]["extraRules"] = json!(self.plugin.rights);
        if !self.pull_secrets.is_empty() {
            values["controlPlane"]["advanced"]["serviceAccount"]["imagePullSecrets"] =
                json!(self.pull_secrets);
        }
        yaml(&values)
    }
}
