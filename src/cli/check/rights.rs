//! Checks the rights of the daemon and the plugin on the host.

use super::finding::{Checked, Finding};
use crate::{
    cli::lookup::{Daemon, Vcluster, access},
    leadership::{Handover, lease_name},
};

#[derive(Clone, Copy, strum::Display)]
enum Account {
    #[strum(to_string = "the daemon")]
    Daemon,
    #[strum(to_string = "the plugin")]
    Plugin,
    #[strum(to_string = "your user, which would install the chart,")]
    Installer,
}

impl Account {
    fn lacks(self, rights: &str, vcluster: &Vcluster) -> Finding {
        let message = format!("{self} may not {rights}");
        match self {
            Self::Daemon => Finding::attention(message, "upgrade the release with rbac.create=true, or grant that"),
            Self::Plugin => Finding::outdated_values(message).extend_hint(&format!(
                "the present ones lack the rights on the Lease {}, or name another vcluster's Lease, as after a \
                 restore under another name",
                lease_name(&vcluster.name)
            )),
            Self::Installer => Finding::attention(
                message,
                "install as someone who has that, or with upwardOnly=true if only pods/status is lacking",
            ),
        }
    }
}

pub async fn check(vcluster: &Vcluster, upward_only: bool) -> Checked {
    let workload = vcluster.workload()?;
    let to_sync = |uses_lease: bool| {
        let mut needed = access::to_sync(vcluster, upward_only);
        if uses_lease {
            needed.extend(access::to_lead(vcluster));
        }
        needed
    };

    let mut accounts = Vec::new();
    if let Some(Daemon { workload, flags }) = &vcluster.daemon {
        let needed = to_sync(flags.iter().all(|flags| flags.config.uses_lease()));
        accounts.push((Account::Daemon, Some(workload.service_account()), needed));
    }
    if workload.handover() != Handover::None {
        let needed = [to_sync(false), access::to_share_rules(vcluster)].concat();
        accounts.push((Account::Plugin, Some(workload.service_account()), needed));
    }
    if accounts.is_empty() {
        accounts.push((Account::Installer, None, to_sync(true)));
    }
    let mut findings = Vec::new();
    for (account, user, needed) in accounts {
        findings.push(match access::lacking(&vcluster.host, user.as_deref(), needed).await {
            Ok(None) => Finding::ok(format!("{account} has the rights that sync needs on the host")),
            Ok(Some(lacking)) => account.lacks(&lacking, vcluster),
            Err(cause) => Finding::unchecked(cause),
        });
    }
    Ok(findings)
}
