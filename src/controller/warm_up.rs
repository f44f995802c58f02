//! When the fallback starts to list pods, and when it gives up again.
//!
//! ```text
//! Cold ── the Lease is vacant or stale ─▶ Warm ── a daemon is back, or the rules change ─▶ Exit
//! ```
//!
//! A fallback never turns cold again. It exits, which gives all its memory back, and the plugin starts another.

use std::time::{Duration, Instant};

use super::{Controller, Effect, Lifecycle};
use crate::{
    leadership::{Lease, RecordedRules, Role, TERM},
    report::{Report, StandDown},
    sync::watch::PodWatchers,
};

/// How long a released Lease is left to the daemon that has asked for it.
const WANTED_DELAY: Duration = Duration::from_secs(3);
/// Daemons spread their lists after an outage of the host, and a fallback that came first would add its own.
/// This counts from the last read that failed, which may be 5 s before the host is back.
const OUTAGE_DELAY: Duration = Duration::from_secs(12);

pub enum WarmUp {
    /// A daemon lists pods from its start.
    Daemon,
    Cold {
        not_before: Instant,
    },
    /// With the Lease as the fallback found it.
    Warm(Option<Box<Lease>>),
}

impl WarmUp {
    pub fn is_cold(&self) -> bool {
        matches!(self, Self::Cold { .. })
    }
}

impl Controller {
    /// After each reply about the Lease. Only a read shows that the Lease is still as it was seen.
    pub(super) fn warm_up_if_due(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        let (WarmUp::Cold { not_before }, Lifecycle::Running) = (&self.warm_up, self.lifecycle) else {
            return;
        };
        match &self.leadership.elector.error {
            Some(error) if error.code().is_none() => {
                self.warm_up = WarmUp::Cold { not_before: now + OUTAGE_DELAY }
            }
            None if now >= *not_before && self.warm_up_at() <= Some(now) => self.start_listing(effects),
            _ => {}
        }
    }

    /// Whenever the Lease may have changed, and before the elector acts on that.
    pub(super) fn stand_down_if_due(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        if let (WarmUp::Warm(found), Lifecycle::Running) = (&self.warm_up, self.lifecycle)
            && let Some(cause) = self.cause_to_stand_down(found.as_deref())
        {
            effects.push(Effect::Report(Report::StandingDown(cause)));
            self.stop(now);
        }
    }

    /// `None` if there is no Lease to wait for.
    fn warm_up_at(&self) -> Option<Instant> {
        let sighting = self.leadership.elector.sighting.as_ref()?;
        let delay = Role::Fallback.takeover_delay();
        Some(match (&sighting.lease.holder, &sighting.lease.wanted_by) {
            (None, Some(_)) => sighting.since + WANTED_DELAY,
            (None, None) => sighting.since + delay,
            // The plugin restarts a fallback that has crashed under the same identity.
            (Some(holder), _) if *holder == self.config.identity => sighting.since,
            // A holder stops writing when its term ends, so the pods can be listed while its Lease runs out.
            (Some(_), _) => (sighting.since + TERM).min(sighting.runs_out() + delay),
        })
    }

    fn start_listing(&mut self, effects: &mut Vec<Effect>) {
        let found = self.leadership.elector.lease().cloned();
        let record = found.clone().unwrap_or_default().record;
        self.rules = record.rules.or(self.config.rules.as_ref());
        self.watchers = PodWatchers::new(self.config.host_scopes.len(), record.delivered, &mut self.rng);
        self.warm_up = WarmUp::Warm(found.map(Box::new));
        effects.push(Effect::Report(Report::WarmingUp {
            rules: self.rules.clone(),
            are_recorded: record.rules != RecordedRules::NoDaemon,
            differ_from_config: self.rules != self.config.rules,
        }));
    }

    fn cause_to_stand_down(&self, found: Option<&Lease>) -> Option<StandDown> {
        let lease = self.leadership.elector.lease().filter(|lease| Some(*lease) != found)?;
        if lease.holder.as_ref() != Some(&self.config.identity) {
            Some(StandDown::LeaseChanged)
        } else if lease.wanted_by.is_some() {
            Some(StandDown::LeaseWanted)
        } else if lease.record.rules.or(self.config.rules.as_ref()) != self.rules {
            Some(StandDown::RulesChanged)
        } else {
            None
        }
    }
}
