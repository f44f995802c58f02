//! Fits the plugin's values to one vcluster. An init container that cannot start takes the tenant's whole API down,
//! so whatever would keep ours from starting is an error here.

use serde_json::Value;

use super::{image::ImageFlags, values::HelmValues};
use crate::{
    cli::{
        flags::{HostFlags, RuleFlags},
        lookup::{Daemon, Installation, LookupError, access},
    },
    client::Cluster,
    leadership::{PLUGIN_NAME, RecordedRules},
    sync::{ApiError, plan::Rules},
};

/// Before this release, vcluster crashes on a plugin that registers the probe.
const FIRST_WITH_PROBE: (u32, u32) = (0, 21);

#[derive(derive_more::From)]
pub enum FitError {
    /// The plugin would not start or not work in this vcluster.
    Unfit { cause: String, fix: String },
    /// Something that the answer depends on was not given, or could not be read.
    #[from(String, &String, &str)]
    Failed(String),
}

impl FitError {
    pub(super) fn unfit(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self::Unfit { cause: cause.into(), fix: fix.into() }
    }
}

impl From<ApiError> for FitError {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<LookupError> for FitError {
    fn from((LookupError::Retryable(cause) | LookupError::Fatal(cause)): LookupError) -> Self {
        Self::Failed(cause)
    }
}

pub struct Target<'a> {
    pub host: &'a Cluster,
    pub host_flags: &'a HostFlags,
    pub installation: &'a Installation,
    pub daemon: Option<&'a Daemon>,
}

impl Target<'_> {
    /// `image` is what the node is to pull.
    pub async fn fit(
        &self,
        image: &str,
        flags: &ImageFlags,
        rules: &RuleFlags,
    ) -> Result<HelmValues, FitError> {
        self.require_support()?;
        let mut values = HelmValues::new(image);
        self.fit_fallback(&mut values, rules).await?;
        self.fit_image(&mut values, flags).await?;
        self.fit_container(&mut values, image).await?;
        Ok(values)
    }

    fn require_support(&self) -> Result<(), FitError> {
        let (values, Installation { vcluster, namespace, .. }) =
            (self.installation.values.as_ref()?, self.installation);
        if values.host_scopes(vcluster, namespace).is_empty() {
            return Err(FitError::unfit(
                "this vcluster runs no pods on the host",
                "leave it without the plugin",
            ));
        }
        if self.installation.workload.as_ref()?.is_scaled_to_zero() {
            return Err(FitError::unfit(
                "vcluster is paused, and an upgrade would wake it or fail",
                "resume it first",
            ));
        }
        if self
            .installation
            .workload
            .as_ref()?
            .vcluster_version()
            .is_some_and(|version| version.number < FIRST_WITH_PROBE)
        {
            return Err(FitError::unfit(
                "this release of vcluster crashes on the plugin",
                "upgrade vcluster first",
            ));
        }
        if values.has_under_older_key(PLUGIN_NAME) {
            return Err(FitError::unfit(
                format!(
                    "vcluster's values have {PLUGIN_NAME} under the older key `plugin`, so it would be there twice"
                ),
                "move it to `plugins` first",
            ));
        }
        Ok(())
    }

    async fn fit_fallback(&self, values: &mut HelmValues, flags: &RuleFlags) -> Result<(), FitError> {
        let (plugin, vcluster_values) = (&mut values.plugin, self.installation.values.as_ref()?);
        if let Some(Value::Object(config)) =
            vcluster_values.plugins().get(PLUGIN_NAME).map(|ours| &ours.config)
        {
            plugin.config.clone_from(config);
        }
        let settings = self.daemon.map(Daemon::fallback_settings).transpose()?.flatten();
        let has_fallback = settings.as_ref().is_none_or(|settings| settings.enabled);
        plugin.config.extend(settings.map(|settings| settings.config).unwrap_or_default());
        plugin.config.retain(|key, _| !crate::plugin::IGNORED_KEYS.contains(&key.as_str()));

        let rules = match self.installation.plugins_rules() {
            Err(_) if flags.give_host_and_reserved_lists() => Default::default(),
            rules => rules.map_err(|cause| {
                format!(
                    "{cause}; correct that, or give the rules with --host-condition and --reserved-condition"
                )
            })?,
        };
        self.require_no_revived_rule(&rules, flags)?;
        plugin.set_rules(&flags.over(rules));
        if has_fallback {
            plugin.switch_fallback_on();
        } else {
            self.require_writing_daemon()?;
        }
        let keys = plugin.keys();
        if keys.rules.is_none() {
            let cause = format!("the plugin's config is bad: {}", keys.problems.join("; "));
            return Err(FitError::unfit(cause, "correct it in vcluster's values"));
        }
        // With namespace sync, vcluster's chart puts these rights into a ClusterRole. Otherwise they reach vcluster's
        // own namespace only, and name no Lease, so that they still hold after a restore under another name.
        let vcluster = self.installation.vcluster.as_str();
        plugin.grant_lease(if vcluster_values.syncs_namespaces() { Some(vcluster) } else { None });
        self.require_lease_rights().await
    }

    /// A plugin that records no rules goes by the daemon's alone. What its `config` permits beyond those may be a copy
    /// of a rule that was lifted long ago, and would come into force with this plugin.
    fn require_no_revived_rule(&self, config: &Rules, flags: &RuleFlags) -> Result<(), FitError> {
        let lease = self.installation.lease.as_ref()?;
        if *lease.plugins_rules() != RecordedRules::Absent || lease.record.rules == RecordedRules::Absent {
            return Ok(());
        }
        let in_force = self.installation.daemons_rules()?;
        let mut dormant = Rules { reserved_conditions: Vec::new(), ..config.clone() };
        dormant.host_conditions.retain(|pattern| !in_force.host_conditions.contains(pattern));
        dormant.tenant_conditions.retain(|pattern| !in_force.tenant_conditions.contains(pattern));
        dormant.upward_only &= !in_force.upward_only;
        let unconfirmed = RuleFlags::between(&flags.over(Rules::default()), &flags.over(dormant));
        if unconfirmed.is_empty() {
            return Ok(());
        }
        Err(FitError::unfit(
            format!(
                "the plugin's config has rules that the daemon lacks, and that would come into force: {}",
                unconfirmed.join(" ")
            ),
            "give those flags to keep the rules, or give each flag an empty list or false to drop them",
        ))
    }

    fn require_writing_daemon(&self) -> Result<(), FitError> {
        let can_write = |daemon: &Daemon| {
            daemon.workload.status.ready_replicas > 0
                && !daemon.flags.as_ref().is_ok_and(|flags| flags.config.dry_run)
        };
        if self.daemon.is_some_and(can_write) {
            return Ok(());
        }
        Err(FitError::unfit(
            "the fallback is off, and the daemon has no Ready pod or is a dry run, so nothing would write pod status",
            "set fallback.enabled=true, or have the daemon write",
        ))
    }

    async fn require_lease_rights(&self) -> Result<(), FitError> {
        if self.installation.values.as_ref()?.grants_rights_of_plugins() {
            return Ok(());
        }
        let (account, needed) = (
            self.installation.workload.as_ref()?.service_account(),
            access::to_share_rules(self.installation),
        );
        match access::lacking(self.host, Some(&account), needed).await? {
            None => Ok(()),
            Some(lacking) => Err(FitError::unfit(
                format!(
                    "with this `rbac.role`, vcluster's chart grants a plugin nothing, and the plugin may not {lacking}"
                ),
                format!("grant that to {account}"),
            )),
        }
    }
}
