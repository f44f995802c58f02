//! Checks the rights of the daemon and the plugin on the host.

use super::finding::{Checked, Finding};
use crate::{
    cli::{
        Result,
        lookup::{Daemon, Installation, access},
    },
    client::Cluster,
    leadership::{Handover, lease_name},
};

#[derive(Clone, Copy, strum::Display)]
enum Subject {
    #[strum(to_string = "the daemon")]
    Daemon,
    #[strum(to_string = "the plugin")]
    Plugin,
    #[strum(to_string = "your user, which would install the chart,")]
    Installer,
}

impl Subject {
    fn lacks(self, rights: &str, installation: &Installation) -> Finding {
        let message = format!("{self} may not {rights}");
        match self {
            Self::Daemon => Finding::attention(message, "upgrade the release with rbac.create=true, or grant that"),
            Self::Plugin => Finding::outdated_values(message).extend_hint(&format!(
                "the present ones lack the rights on the Lease {}, or name another vcluster's Lease, as after a \
                 restore under another name",
                lease_name(&installation.vcluster)
            )),
            Self::Installer => Finding::attention(
                message,
                "install as someone who has that, or with upwardOnly=true if only pods/status is lacking",
            ),
        }
    }
}

pub async fn check(
    host: &Cluster,
    installation: &Installation,
    daemon: &Result<Option<Daemon>>,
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

    let mut subjects = Vec::new();
    if let Some(Daemon { workload, flags }) = daemon {
        let needed = to_sync(flags.iter().all(|flags| flags.config.uses_lease()));
        subjects.push((Subject::Daemon, Some(workload.service_account()), needed));
    }
    if workload.handover() != Handover::None {
        let needed = [to_sync(false), access::to_share_rules(installation)].concat();
        subjects.push((Subject::Plugin, Some(workload.service_account()), needed));
    }
    if subjects.is_empty() {
        subjects.push((Subject::Installer, None, to_sync(true)));
    }
    let mut findings = Vec::new();
    for (subject, user, needed) in subjects {
        findings.push(match access::lacking(host, user.as_deref(), needed).await {
            Ok(None) => Finding::ok(format!("{subject} has the rights that sync needs on the host")),
            Ok(Some(lacking)) => subject.lacks(&lacking, installation),
            Err(cause) => Finding::unchecked(cause),
        });
    }
    Ok(findings)
}
