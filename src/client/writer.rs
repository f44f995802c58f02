//! Tells whether anything writes pod status.

use super::{
    Cluster, Scope,
    control_plane::{LookupError, Renewals},
};
use crate::{
    leadership::{HandoverFault, LeaseExt, LeaseRequest, NAMESPACES_MISSING, Probe, lease_name},
    sync::pod::{PerSide, Side},
};

pub struct WriterCheck<'a> {
    pub api: &'a PerSide<Cluster>,
    pub vcluster: &'a str,
    /// vcluster's own.
    pub namespace: &'a str,
    pub host_scopes: &'a [Scope],
    pub renewals: Renewals,
}

impl WriterCheck<'_> {
    /// Returns who writes.
    pub async fn run(&mut self) -> Result<String, LookupError> {
        let answer = match self.api[Side::Virtual].probe_handover(true, self.host_scopes).await {
            Probe::Present(answer) => answer,
            Probe::Absent => return Ok("vcluster, which has not handed over".to_owned()),
            Probe::PluginDead => return Err(LookupError::Retryable(HandoverFault::PluginDead.to_string())),
            Probe::Unanswered(error) => return Err(error.into()),
        };
        let (host, name) = (&self.api[Side::Host], lease_name(self.vcluster));
        let lease = host.lease(self.namespace, &name, LeaseRequest::Get).await;
        let writer = lease.iter().flatten().find_map(|lease| {
            let is_renewed = self.renewals.are_going_on(lease.spec.as_ref()?.renew_time.as_ref()?.0);
            lease.holder().filter(|_| is_renewed && lease.holder_writes() != Some(false))
        });
        match writer {
            Some(writer) if writer.is_fallback() || !answer.namespaces_missing => {
                return Ok(crate::sync::text::printable(&writer.describe()));
            }
            _ if answer.namespaces_missing => {
                return Err(LookupError::Retryable(NAMESPACES_MISSING.to_owned()));
            }
            _ => {}
        }

        let daemons = host.daemon_pods(self.namespace, self.vcluster).await?;
        if daemons.iter().any(|daemon| daemon.writes_unelected(answer.fallback)) {
            return Ok("a daemon without leader election".to_owned());
        }
        lease?;
        Err(LookupError::Retryable(format!(
            "vcluster has handed pod status over, and nothing writes it: no replica that is able to renews the \
             Lease {}/{name}; see the daemon's log, and vcluster's for the fallback",
            self.namespace
        )))
    }
}
