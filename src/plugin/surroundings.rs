//! What the plugin's watches show of the rules and of the other writers: a daemon, and replicas without the plugin. No I/O.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use tracing::{info, warn};

use crate::{
    leadership::{ControlPlanePod, Handover, Lease, Record, RecordedRules, TERM},
    sync::{
        Json, Now, Pair, Rules, Side,
        plan::{Storable, Update, beside_stock},
        watch::{Event, Mirror},
    },
};

const NO_RIGHTS: &str = "it may not watch the Lease";
const BAD_CONFIG: &str = "its config has a bad rule";
const BAD_RECORD: &str = "the daemon's record on the Lease is damaged, or is of a later release";

/// All that a plan depends on, other than the two pods.
#[derive(Default, PartialEq)]
pub struct Policy {
    /// `None` while the rules in force cannot be read. Then only what no rule affects is copied.
    pub rules: Option<Rules>,
    pub is_beside_stock: bool,
}

impl Policy {
    pub fn plan(&self, pair: &Pair, target: Side, storable: &Storable) -> Option<Update> {
        if self.is_beside_stock {
            beside_stock::plan(pair, target, self.rules.as_ref(), storable)
        } else {
            pair.plan(target, self.rules.as_ref(), storable)
        }
    }
}

#[derive(Default)]
pub struct Surroundings {
    /// From the plugin's `config`. Absent if vcluster's values lack the plugin, as after an upgrade that was refused.
    configured_rules: RecordedRules,
    own_pod: String,
    leases: Mirror<Lease>,
    lease_changed_at: Option<Instant>,
    pub rules: Option<Rules>,
    logged_rules: Option<Option<Rules>>,
    /// Why the rules cannot be read, unless the host is only away.
    pub problem: Option<&'static str>,
    control_plane: Mirror<ControlPlanePod>,
    has_listed_control_plane: bool,
    lost_control_plane: bool,
    /// Since when the watch of each host namespace's finished pods has been connected.
    finished_pods: BTreeMap<String, Option<Instant>>,
    policy: Arc<Policy>,
}

impl Surroundings {
    pub fn new(configured_rules: RecordedRules, own_pod: &str) -> Self {
        Self { configured_rules, own_pod: own_pod.to_owned(), ..Self::default() }
    }

    pub fn lease(&self) -> Option<&Lease> {
        self.leases.items.values().next()
    }

    pub fn lease_watched(&mut self, event: &Event, now: Instant) {
        self.leases.apply(event, |raw| serde_json::from_slice(raw.json).unwrap_or_default());
        match event {
            Event::ListDone | Event::Changed(_) | Event::Deleted(_) => self.lease_changed_at = Some(now),
            Event::Connected(_) => {}
            // A daemon may record other rules while the Lease cannot be watched.
            Event::Interrupted(Some(error)) => {
                self.problem = if error.lacks_rights() { Some(NO_RIGHTS) } else { self.problem };
                return self.rules = None;
            }
            _ => return,
        }
        let of_daemon = self.lease().map_or(Some(Rules::default()), |lease| lease.record.rules.read());
        (self.rules, self.problem) = match (of_daemon, self.own_rules().read()) {
            (Some(of_daemon), Some(own)) => (Some(of_daemon.plus(&own)), None),
            (_, None) => (None, Some(BAD_CONFIG)),
            (None, _) => (None, Some(BAD_RECORD)),
        };
        if self.logged_rules.replace(self.rules.clone()).as_ref() == Some(&self.rules) {
            return;
        }
        let from = "the plugin's config and the last daemon";
        match &self.rules {
            Some(rules) => {
                info!(event = "rules", rules = %Json::of(rules).text(), from, "these rules are in force")
            }
            None => warn!(
                cause = self.problem,
                "the rules cannot be read, so the plugin copies no custom condition"
            ),
        }
    }

    fn own_rules(&self) -> &RecordedRules {
        match (&self.configured_rules, self.lease()) {
            (RecordedRules::Absent, Some(lease)) => lease.plugins_rules(),
            (configured, _) => configured,
        }
    }

    /// What the Lease should say of the plugin. `None` until the Lease has been read.
    pub fn own_record(&self) -> Option<Record> {
        let version = Some(env!("CARGO_PKG_VERSION").to_owned());
        self.lease_changed_at.map(|_| Record { writing: None, rules: self.own_rules().clone(), version })
    }

    pub fn own_pod(&self) -> Option<&ControlPlanePod> {
        self.control_plane.items.iter().find(|(id, _)| id.name == self.own_pod).map(|(_, pod)| pod)
    }

    /// Whether each other pod of vcluster is being deleted. False if the selector does not even match this pod.
    pub fn is_only_replica(&self) -> bool {
        let staying = self.control_plane.items.iter().filter(|(_, pod)| pod.deletion.is_none());
        staying.map(|(id, _)| &id.name).eq([&self.own_pod])
    }

    pub fn control_plane_watched(&mut self, event: &Event) {
        self.control_plane.apply(event, |raw| ControlPlanePod::of(raw, &[]));
        // A selector that the server refuses matches no pod, and must not stop status for good.
        let is_refused =
            matches!(event, Event::Interrupted(Some(error)) if matches!(error.code(), Some(400 | 403)));
        self.has_listed_control_plane |= is_refused || matches!(event, Event::ListDone);
        if let Event::Connected(_) | Event::Interrupted(Some(_)) = event {
            self.lost_control_plane = !matches!(event, Event::Connected(_));
        }
    }

    /// The stock replica may have gone, and then the host's conditions must stay off the virtual pods.
    pub fn may_have_missed_end_of_rollout(&self) -> bool {
        self.policy.is_beside_stock && self.lost_control_plane
    }

    pub fn finished_pods_watched(&mut self, namespace: &str, event: &Event, now: Instant) {
        if matches!(event, Event::Connected(_) | Event::Interrupted(_) | Event::ListStarted) {
            self.finished_pods
                .insert(namespace.to_owned(), matches!(event, Event::Connected(_)).then_some(now));
        }
    }

    /// `None` while a watch of finished host pods is not connected.
    pub fn sees_finished_pods_since(&self) -> Option<Instant> {
        self.finished_pods.values().copied().collect::<Option<Vec<_>>>()?.into_iter().max()
    }

    /// A daemon stops writing one term after its last renewal.
    pub fn daemon_leads(&self, now: Instant) -> bool {
        let is_renewed = self.lease_changed_at.is_some_and(|changed| now < changed + TERM);
        is_renewed && self.lease().and_then(Lease::writing_daemon).is_some()
    }

    /// `None` until vcluster's pods have been listed.
    pub fn policy(&mut self, now: Now) -> Option<Arc<Policy>> {
        let mut others = self.control_plane.items.iter().filter(|(id, _)| id.name != self.own_pod);
        let is_beside_stock = others.any(|(_, pod)| pod.handover(now.wall) == Some(Handover::None));
        if self.policy.is_beside_stock != is_beside_stock || self.policy.rules != self.rules {
            self.policy = Arc::new(Policy { rules: self.rules.clone(), is_beside_stock });
        }
        self.has_listed_control_plane.then(|| self.policy.clone())
    }
}
