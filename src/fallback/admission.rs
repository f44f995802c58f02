//! Whether the plugin may tell a daemon to go ahead that does not say it uses the Lease, as those of the
//! first release do not. Anyone can send such a probe, so only what the host shows counts.

use std::time::Instant;

use k8s_openapi::api::coordination::v1::Lease;

use crate::leadership::{DaemonPod, LastRules, LeaseExt};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Admission {
    Admitted,
    Refused,
    /// And the fallback is to be asked for the Lease, since that daemon cannot ask.
    RefusedForNow,
    /// If the Lease's holder renews it. Otherwise it may be dead, and the asker another daemon.
    OnRenewal,
}

#[derive(Default)]
pub struct Admissions {
    /// The Lease, and since when it has been so.
    sighting: Option<(Lease, Instant)>,
}

impl Admissions {
    /// The Lease must have been read after the pods.
    pub fn decide(&mut self, daemons: &[DaemonPod], lease: Option<&Lease>, now: Instant) -> Admission {
        if let Some(lease) =
            lease.filter(|lease| self.sighting.as_ref().is_none_or(|(seen, _)| seen != *lease))
        {
            self.sighting = Some((lease.clone(), now));
        }
        let held = self.sighting.as_ref().filter(|(lease, since)| now - *since < lease.duration());
        let held = held.and_then(|(lease, _)| Some((lease, lease.holder()?)));
        let has_pod = daemons.iter().any(|daemon| daemon.of_first_release);
        match held {
            Some((lease, holder)) if holder.is_fallback() => {
                let may_exist = has_pod || lease.last_rules() == LastRules::Unknown;
                if may_exist && !lease.is_wanted() { Admission::RefusedForNow } else { Admission::Refused }
            }
            // Either it uses the Lease, or every fallback stays away from its pod.
            _ if has_pod => Admission::Admitted,
            Some((lease, _)) if lease.holder_writes().is_none() => Admission::OnRenewal,
            _ => Admission::Refused,
        }
    }
}
