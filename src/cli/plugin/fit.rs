//! Fits the plugin's values to one vcluster. An init container that cannot start takes the tenant's whole API down,
//! so whatever would keep ours from starting is an error here.

use serde_json::Value;

use super::{
    admission::fit_container,
    image::{ImageFlags, fit_image},
    values::HelmValues,
};
use crate::{
    cli::{
        Error, Result,
        flags::RuleFlags,
        lookup::{Daemon, Vcluster, access},
    },
    leadership::{PLUGIN_NAME, RecordedRules},
    sync::Rules,
};

/// Before this release, vcluster crashes on a plugin that registers the probe.
const FIRST_WITH_PROBE: (u32, u32) = (0, 21);

/// `image` is what the node is to pull.
pub async fn fit(
    vcluster: &Vcluster,
    image: &str,
    flags: &ImageFlags,
    rules: &RuleFlags,
) -> Result<HelmValues> {
    require_support(vcluster)?;
    let mut values = HelmValues::new(image);
    fit_fallback(vcluster, &mut values, rules).await?;
    fit_image(vcluster, &mut values, flags).await?;
    fit_container(vcluster, &mut values, image).await?;
    Ok(values)
}

fn require_support(vcluster: &Vcluster) -> Result<()> {
    let values = vcluster.values()?;
    let workload = vcluster.workload()?;
    if values.host_scopes(&vcluster.name, &vcluster.namespace).is_empty() {
        return Err(Error::unfit("this vcluster runs no pods on the host", "leave it without the plugin"));
    }
    if workload.is_scaled_to_zero() {
        let cause = "vcluster is paused, and an upgrade would wake it or fail";
        return Err(Error::unfit(cause, "resume it first"));
    }
    if workload.vcluster_version().is_some_and(|version| version.number < FIRST_WITH_PROBE) {
        return Err(Error::unfit("this release of vcluster crashes on the plugin", "upgrade vcluster first"));
    }
    if values.has_under_older_key(PLUGIN_NAME) {
        let cause = format!("{PLUGIN_NAME} is under vcluster's older key `plugin`, and would be there twice");
        return Err(Error::unfit(cause, "move it to `plugins` first"));
    }
    Ok(())
}

async fn fit_fallback(vcluster: &Vcluster, values: &mut HelmValues, flags: &RuleFlags) -> Result<()> {
    let plugin = &mut values.plugin;
    let vcluster_values = vcluster.values()?;
    if let Some(Value::Object(config)) = vcluster_values.plugins().get(PLUGIN_NAME).map(|ours| &ours.config) {
        plugin.config.clone_from(config);
    }
    let settings = vcluster.daemon.as_ref().map(Daemon::fallback_settings).transpose()?.flatten();
    let has_fallback = settings.as_ref().is_none_or(|settings| settings.enabled);
    plugin.config.extend(settings.map(|settings| settings.config).unwrap_or_default());
    plugin.config.retain(|key, _| !crate::plugin::IGNORED_KEYS.contains(&key.as_str()));

    let rules = match vcluster.plugins_rules() {
        Err(_) if flags.give_host_and_reserved_lists() => Default::default(),
        rules => rules.map_err(|cause| {
            format!("{cause}; correct that, or give the rules with --host-condition and --reserved-condition")
        })?,
    };
    require_no_revived_rule(vcluster, &rules, flags)?;
    plugin.set_rules(&flags.over(rules));
    if has_fallback {
        plugin.switch_fallback_on();
    } else {
        require_writing_daemon(vcluster)?;
    }
    let keys = plugin.keys();
    if keys.rules.is_none() {
        let cause = format!("the plugin's config is bad: {}", keys.problems.join("; "));
        return Err(Error::unfit(cause, "correct it in vcluster's values"));
    }
    // With namespace sync, vcluster's chart puts these rights into a ClusterRole. Otherwise they reach vcluster's
    // own namespace only, and name no Lease, so that they still hold after a restore under another name.
    plugin.grant_lease(if vcluster_values.syncs_namespaces() { Some(&vcluster.name) } else { None });
    require_lease_rights(vcluster).await
}

/// A plugin that records no rules goes by the daemon's alone. What its `config` permits beyond those may be a copy
/// of a rule that was lifted long ago, and would come into force with this plugin.
fn require_no_revived_rule(vcluster: &Vcluster, config: &Rules, flags: &RuleFlags) -> Result<()> {
    let lease = vcluster.lease()?;
    if *lease.plugins_rules() != RecordedRules::Absent || lease.record.rules == RecordedRules::Absent {
        return Ok(());
    }
    let in_force = vcluster.daemons_rules()?;
    let mut dormant = Rules { reserved_conditions: Vec::new(), ..config.clone() };
    dormant.host_conditions.retain(|pattern| !in_force.host_conditions.contains(pattern));
    dormant.tenant_conditions.retain(|pattern| !in_force.tenant_conditions.contains(pattern));
    dormant.upward_only &= !in_force.upward_only;
    let unconfirmed = RuleFlags::between(&flags.over(Rules::default()), &flags.over(dormant));
    if unconfirmed.is_empty() {
        return Ok(());
    }
    let flags = unconfirmed.join(" ");
    Err(Error::unfit(
        format!(
            "the plugin's config has rules that the daemon lacks, and that would come into force: {flags}"
        ),
        "give those flags to keep the rules, or give each flag an empty list or false to drop them",
    ))
}

fn require_writing_daemon(vcluster: &Vcluster) -> Result<()> {
    let can_write = |daemon: &Daemon| {
        daemon.workload.status.ready_replicas > 0
            && !daemon.flags.as_ref().is_ok_and(|flags| flags.config.dry_run)
    };
    if vcluster.daemon.as_ref().is_some_and(can_write) {
        return Ok(());
    }
    Err(Error::unfit(
        "the fallback is off, and the daemon has no Ready pod or is a dry run, so nothing would write pod status",
        "set fallback.enabled=true, or have the daemon write",
    ))
}

async fn require_lease_rights(vcluster: &Vcluster) -> Result<()> {
    if vcluster.values()?.grants_rights_of_plugins() {
        return Ok(());
    }
    let account = vcluster.workload()?.service_account();
    let needed = access::to_share_rules(vcluster);
    let Some(lacking) = access::lacking(&vcluster.host, Some(&account), needed).await? else { return Ok(()) };
    Err(Error::unfit(
        format!(
            "with this `rbac.role`, vcluster's chart grants a plugin nothing, and the plugin may not {lacking}"
        ),
        format!("grant that to {account}"),
    ))
}
