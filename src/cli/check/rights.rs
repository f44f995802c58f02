//! Checks the rights of the daemon and the fallback on the host.

use super::{Checked, Daemon, Finding, Installation, NEW_VALUES, Readable};
use crate::{
    cli::lookup::access,
    client::Cluster,
    leadership::{Handover, lease_name},
};

pub async fn check(
    host: &Cluster,
    installation: &Installation,
    daemon: &Readable<Option<Daemon>>,
    upward_only: bool,
) -> Checked {
    let (workload, daemon) = (installation.workload.as_ref()?, daemon.as_ref()?);
    let to_sync = |uses_lease: bool| {
        let mut needed = access::to_sync(installation, upward_only);
        if uses_lease {
            needed.extend(access::to_lead(installation));
        }
        needed
    };
    let fallbacks_hint = format!(
        "{NEW_VALUES}; the present ones lack the rights on the Lease {}, or name another vcluster's Lease, as after a \
         restore under another name",
        lease_name(&installation.vcluster)
    );

    let mut subjects = Vec::new();
    if let Some(Daemon { workload, flags }) = daemon {
        let needed = to_sync(flags.iter().all(|flags| flags.config.uses_lease()));
        let hint = "upgrade the release with rbac.create=true, or grant that";
        subjects.push(("the daemon", Some(workload.service_account()), needed, hint));
    }
    if workload.handover() == Handover::WithFallback {
        subjects.push(("the fallback", Some(workload.service_account()), to_sync(true), &fallbacks_hint));
    }
    if subjects.is_empty() {
        let hint = "install as someone who has that, or with upwardOnly=true if only pods/status is lacking";
        subjects.push(("your user, which would install the chart,", None, to_sync(true), hint));
    }
    let mut findings = Vec::new();
    for (who, user, needed, hint) in subjects {
        findings.push(match access::lacking(host, user.as_deref(), needed).await {
            Ok(None) => Finding::ok(format!("{who} has the rights that sync needs on the host")),
            Ok(Some(lacking)) => Finding::attention(format!("{who} may not {lacking}"), hint),
            Err(cause) => Finding::unchecked(cause),
        });
    }
    Ok(findings)
}
