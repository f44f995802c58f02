//! The one place that says whether a pod may be written now. No I/O; time is passed in.

use std::collections::{BTreeMap, BTreeSet};

use tokio::{sync::watch, time::Instant};

use super::{Settings, store::Feed};
use crate::{
    cluster::{
        ApiError,
        handover::{INIT_CONTAINER, Probe},
    },
    report::{Mode, Reason, Verdict},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Link {
    #[default]
    Connecting,
    Live,
    /// Stays so through the retries, so that reports do not flap.
    Broken(ApiError),
}

impl Link {
    pub fn interrupt(&mut self, error: Option<&ApiError>) {
        match error {
            Some(error) => *self = Self::Broken(error.clone()),
            None if *self == Self::Live => *self = Self::Connecting,
            None => {}
        }
    }

    pub fn error(&self) -> Option<&ApiError> {
        match self {
            Self::Broken(error) => Some(error),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ControlPlanePods {
    pub link: Link,
    pub without_plugin: BTreeSet<String>,
}

/// Leave to write, until the end of the leader's term if there is one.
pub struct Permit {
    pub until: Option<Instant>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct State {
    sole_writer: bool,
    dry_run: bool,
    elects: bool,
    pub feeds: BTreeMap<Feed, Link>,
    pub control_plane: Vec<ControlPlanePods>,
    /// Counts virtual watches. A new one may be served by another vcluster process.
    pub epoch: u64,
    /// The last answer, and the epoch in which it was asked for.
    pub probe: Option<(Probe, u64)>,
    pub term: Option<Instant>,
    pub lease_error: Option<ApiError>,
    pub stopping: bool,
    whole: bool,
    /// All feeds were live during this term, so our caches are no older than the last leader's.
    caught_up: bool,
}

impl State {
    pub fn is_live(&self, feed: Feed) -> bool {
        self.feeds.get(&feed) == Some(&Link::Live)
    }

    pub fn all_live(&self) -> bool {
        self.feeds.values().all(|link| *link == Link::Live)
    }

    pub fn leads(&self, now: Instant) -> bool {
        !self.dry_run && (!self.elects || self.term.is_some_and(|until| now < until))
    }

    pub fn handed_over(&self) -> bool {
        self.sole_writer
            || (self.probe == Some((Probe::Present, self.epoch))
                && self.is_live(Feed::Virtual)
                && self
                    .control_plane
                    .iter()
                    .all(|pods| pods.link == Link::Live && pods.without_plugin.is_empty()))
    }

    pub fn mode(&self, now: Instant) -> Mode {
        if !self.whole {
            Mode::Starting
        } else if self.dry_run {
            Mode::DryRun
        } else if !self.leads(now) {
            Mode::Standby
        } else if self.handed_over() && self.caught_up {
            Mode::Writing
        } else if self.handover_fault().is_some() {
            Mode::Observing
        } else {
            Mode::Paused
        }
    }

    pub fn permit(&self, target: Feed, now: Instant) -> Option<Permit> {
        let open = self.mode(now) == Mode::Writing && self.is_live(target) && !self.stopping;
        open.then_some(Permit { until: self.term })
    }

    pub fn handover_fault(&self) -> Option<Verdict> {
        let stock_pod = self.control_plane.iter().flat_map(|pods| &pods.without_plugin).next();
        let (reason, message) = match (self.probe.as_ref().map(|(probe, _)| probe), stock_pod) {
            (Some(Probe::PluginDead), _) => {
                (Reason::PluginDead, "the hand-over plugin has died; restart vcluster".to_owned())
            }
            (Some(Probe::Absent), _) => (
                Reason::HandoverMissing,
                format!(
                    "vcluster has not handed pod status over; enable the plugin by adding plugins.{INIT_CONTAINER} \
                     to vcluster's values (docs/install.md), or pass --sole-writer if nothing else copies pod status"
                ),
            ),
            (_, Some(pod)) => (
                Reason::HandoverMissing,
                format!(
                    "control-plane pod {pod} lacks the init container {INIT_CONTAINER}; \
                     finish rolling out the plugin"
                ),
            ),
            _ => return None,
        };
        Some(Verdict::new(reason, message))
    }

    /// What keeps sync from working, whatever the pods look like.
    pub fn obstacle(&self) -> Option<Verdict> {
        let links = self.feeds.values().chain(self.control_plane.iter().map(|pods| &pods.link));
        let unanswered = match &self.probe {
            Some((Probe::Unanswered(error), _)) => Some(error),
            _ => None,
        };
        let error = links.filter_map(Link::error).chain(unanswered).chain(&self.lease_error).next();
        let starting = || (!self.whole).then(|| Verdict::new(Reason::Starting, "listing pods"));
        error.map(Verdict::cannot_read).or_else(starting).or_else(|| self.handover_fault())
    }
}

pub struct Gate(watch::Sender<State>);

impl Gate {
    pub fn new(settings: &Settings, host_feeds: usize) -> Self {
        let feeds = (0..host_feeds).map(Feed::Host).chain([Feed::Virtual]);
        let guarded = if settings.sole_writer { 0 } else { settings.control_plane_scopes.len() };
        Self(watch::Sender::new(State {
            sole_writer: settings.sole_writer,
            dry_run: settings.dry_run,
            elects: settings.leader_elect,
            feeds: feeds.map(|feed| (feed, Link::Connecting)).collect(),
            control_plane: vec![ControlPlanePods::default(); guarded],
            epoch: 0,
            probe: None,
            term: None,
            lease_error: None,
            stopping: false,
            whole: false,
            caught_up: false,
        }))
    }

    pub fn read(&self) -> watch::Ref<'_, State> {
        self.0.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }

    pub async fn wait_for(&self, condition: impl FnMut(&State) -> bool) {
        self.subscribe().wait_for(condition).await.ok();
    }

    /// Subscribers hear of every change but the plain extension of a term.
    pub fn update(&self, now: Instant, change: impl FnOnce(&mut State)) {
        self.0.send_if_modified(|state| {
            let before = state.clone();
            change(state);
            state.whole |= state.all_live();
            state.caught_up =
                state.leads(now) && (state.all_live() || (state.caught_up && before.leads(now)));
            let extended = before.leads(now) && state.leads(now);
            *state != State { term: if extended { state.term } else { before.term }, ..before }
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::cluster::{Scope, pace::Rate};

    const HOST: Feed = Feed::Host(0);

    fn open_gate(sole_writer: bool, now: Instant) -> Gate {
        let settings = Settings {
            sole_writer,
            dry_run: false,
            leader_elect: true,
            refresh_interval: Duration::ZERO,
            workers: 1,
            host_rate: Rate::new(1, 1),
            status_resource: None,
            home_namespace: String::new(),
            control_plane_scopes: vec![Scope::All],
            control_plane_selector: String::new(),
        };
        let gate = Gate::new(&settings, 1);
        gate.update(now, |state| {
            state.feeds.values_mut().for_each(|link| *link = Link::Live);
            state.control_plane.iter_mut().for_each(|pods| pods.link = Link::Live);
            state.probe = Some((Probe::Present, 0));
            state.term = Some(now + Duration::from_secs(10));
        });
        gate
    }

    #[test]
    fn any_doubt_about_the_hand_over_closes_the_gate() {
        let now = Instant::now();
        type Change = fn(&mut State);
        let cases: [(Change, Mode); 8] = [
            (|_| {}, Mode::Writing),
            (|state| state.epoch += 1, Mode::Paused),
            (|state| drop(state.feeds.insert(Feed::Virtual, Link::Connecting)), Mode::Paused),
            (|state| state.control_plane[0].link.interrupt(None), Mode::Paused),
            (|state| state.control_plane[0].without_plugin = ["demo-1".to_owned()].into(), Mode::Observing),
            (|state| state.probe = Some((Probe::Absent, 0)), Mode::Observing),
            (|state| state.probe = Some((Probe::PluginDead, 0)), Mode::Observing),
            (|state| state.term = None, Mode::Standby),
        ];
        for (index, (change, mode)) in cases.into_iter().enumerate() {
            let gate = open_gate(false, now);
            gate.update(now, change);
            assert_eq!(gate.read().mode(now), mode, "case {index}");
            assert_eq!(gate.read().permit(HOST, now).is_some(), mode == Mode::Writing, "case {index}");
        }
    }

    #[test]
    fn a_term_ends_by_itself_and_the_next_needs_current_caches() {
        let now = Instant::now();
        let gate = open_gate(true, now);
        gate.update(now, |state| drop(state.feeds.insert(HOST, Link::Connecting)));
        assert!(gate.read().permit(Feed::Virtual, now).is_some() && gate.read().permit(HOST, now).is_none());

        let later = now + Duration::from_secs(10);
        assert!(gate.read().permit(Feed::Virtual, later).is_none());
        gate.update(later, |state| state.term = Some(later + Duration::from_secs(10)));
        assert!(gate.read().permit(Feed::Virtual, later).is_none());
        gate.update(later, |state| drop(state.feeds.insert(HOST, Link::Live)));
        assert!(gate.read().permit(Feed::Virtual, later).is_some());
    }
}
