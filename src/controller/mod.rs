//! One daemon: an input and the time go in, and effects come out. No I/O, locks or clock.
//! [`task`] drives a controller against real servers, and the simulation against modelled ones.
//!
//! ```text
//!           ┌─ watchers ─▶ engine ◀─ Permit ─ leadership ─┐
//! Input ────┤                │                            ├──▶ Effect
//!           └─ refresher ─▶ scan ─────────────────────────┘
//! ```

mod config;
mod io;
mod refresh;
mod refresher;
#[allow(clippy::disallowed_methods, reason = "it does the controller's I/O")]
pub mod task;

use std::time::{Duration, Instant};

use fastrand::Rng;
use tracing::info;

pub use config::{Config, DEFAULT_HOST_BURST, DEFAULT_HOST_QPS};
pub use io::{Effect, Input, WatchId};

use self::refresher::Refresher;
use crate::{
    leadership::{Elector, Goal, Guard, HandoverFault, Leadership, Lease, ScaleCheck, Situation},
    sync::{
        Now, Rules,
        engine::{Action, Context, Engine, Permit},
        health::{Report, Standing},
        log,
        rate_limit::Rate,
        watch::{Event, Frame, PodWatch, PodWatchers},
    },
};

/// Without the Lease there is no standby to leave the queued work to.
const DRAIN_WITHOUT_LEASE: Duration = Duration::from_secs(10);
/// A standby or the fallback has the same work to do, and is waiting to do it.
const DRAIN_WITH_LEASE: Duration = Duration::from_millis(300);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

/// Each step of a stop has a deadline.
#[derive(Clone, Copy, PartialEq)]
enum Lifecycle {
    Running,
    Draining(Instant),
    /// No write starts any more. One that lands late is harmless, since it names its pod's version.
    Releasing(Instant),
}

pub struct Controller {
    config: Config,
    /// The daemon's own and the plugin's.
    rules: Rules,
    lifecycle: Lifecycle,
    watchers: PodWatchers,
    leadership: Leadership,
    engine: Engine,
    refresher: Refresher,
    /// The permit that the engine last had, so that parked work is resumed when the permit changes.
    last_permit: Permit,
    standing: Standing,
    logged_fault: Option<HandoverFault>,
    /// Since the rules last changed, or this replica last stood by.
    has_logged_rules: bool,
}

impl Controller {
    /// The seed fixes all jitter.
    pub fn new(config: Config, seed: u64, now: Instant) -> Self {
        let mut rng = Rng::with_seed(seed);
        let guard = Guard::new(config.host_scopes.clone(), &mut rng);
        let leadership = Leadership {
            is_dry_run: config.dry_run,
            uses_lease: config.uses_lease(),
            guard: if config.sole_writer { None } else { Some(guard) },
            elector: Elector::new(config.identity.clone(), &config.rules, !config.sole_writer),
            scale: ScaleCheck::default(),
        };
        Self {
            rules: config.rules.clone(),
            lifecycle: Lifecycle::Running,
            watchers: PodWatchers::new(config.host_scopes.len(), &mut rng),
            leadership,
            engine: Engine::new(config.workers, Rate::new(config.host_qps, config.host_burst), &mut rng),
            refresher: Refresher::new(config.refresh_interval, now),
            last_permit: Permit::Denied,
            standing: Standing::AT_START,
            logged_fault: None,
            has_logged_rules: false,
            config,
        }
    }

    /// Returns when to call again with [`Input::Wake`], if nothing else has happened by then.
    pub fn handle(&mut self, input: Input, now: Now, effects: &mut Vec<Effect>) -> Option<Instant> {
        if let Some(guard) = &mut self.leadership.guard {
            guard.now = now.wall;
        }
        self.take(input, now, effects);
        let is_due =
            |controller: &Self| controller.next_stop_step(now.instant).is_some_and(|at| at <= now.instant);
        if matches!(self.lifecycle, Lifecycle::Draining(_)) && is_due(self) {
            self.lifecycle = Lifecycle::Releasing(now.instant + RELEASE_TIMEOUT);
        }
        if is_due(self) {
            self.leadership.elector.abandon_claim();
            effects.push(Effect::Exit);
            return None;
        }
        let elector_at = self.advance_elector(now, effects);
        self.report_standing(now.instant, effects);
        let probe_at = self.advance_guard(now.instant, effects);
        self.advance_refresh(now, effects);
        let engine_at = self.advance_engine(now, effects);
        let watch_at = self.advance_watchers(now.instant, effects);
        let stop_at = self.next_stop_step(now.instant);
        let refresh_at = Some(self.refresher.wake_at(now.instant));
        [stop_at, elector_at, probe_at, engine_at, watch_at, refresh_at].into_iter().flatten().min()
    }

    pub fn leads(&self, now: Instant) -> bool {
        !self.config.dry_run && self.leadership.leads(now)
    }

    fn queues_are_empty(&self) -> bool {
        self.engine.queue_depths().as_array() == &[0, 0]
    }

    fn situation(&self, now: Instant) -> Situation<'_> {
        Situation { watchers: &self.watchers, writes_lack_rights: self.engine.writes_lack_rights(now), now }
    }

    fn engine(&mut self, now: Now) -> (&mut Engine, Context<'_>) {
        let is_releasing = matches!(self.lifecycle, Lifecycle::Releasing(_));
        let permit =
            if is_releasing { Permit::Denied } else { self.leadership.permit(&self.situation(now.instant)) };
        let plugin = self.leadership.guard.as_ref().and_then(|guard| guard.plugin).unwrap_or_default();
        let context = Context {
            rules: &self.rules,
            leads: self.leads(now.instant),
            watchers: &self.watchers,
            beside_vcluster: !self.config.sole_writer,
            plugin,
            permit,
            now,
        };
        (&mut self.engine, context)
    }

    fn take(&mut self, input: Input, now: Now, effects: &mut Vec<Effect>) {
        let (engine, context) = self.engine(now);
        match input {
            Input::Wake => {}
            Input::Frame(id, frame) => self.take_frame(id, &frame, now, effects),
            Input::Written(write, result) => engine.written(write, result.map(|pod| *pod), &context),
            Input::Read(read, result) => engine.read(&read, result.map(|pod| pod.map(|pod| *pod)), &context),
            Input::ClaimRead(read, result) => engine.claim_read(read, result, &context),
            Input::Probed(probe, reply) => {
                let Some(guard) = &mut self.leadership.guard else { return };
                guard.probed(probe, reply, now.instant);
                if let Some(error) = guard.probe_failure() {
                    log::failed(error, "cannot confirm the hand-over; retrying");
                }
            }
            Input::ScaleRead(replicas) => self.leadership.scale.answered(replicas),
            Input::Lease(reply) => {
                if let Ok(Some(lease)) = &reply {
                    self.add_plugins_rules(lease, now);
                }
                let led = self.leads(now.instant);
                if let Some(error) = self.leadership.elector.answered(reply, now.instant) {
                    log::failed(&error, "cannot take or renew the Lease; retrying");
                } else if !led && self.leads(now.instant) {
                    // The last leader may have seen changes that these watches have not brought yet.
                    self.watchers.iter_mut().for_each(|(_, watcher)| watcher.catch_up(now.instant));
                }
            }
            Input::ReconcileRequest(request) => self.refresher.next_request = Some(request),
            Input::Stop => self.stop(now.instant),
        }
    }

    fn add_plugins_rules(&mut self, lease: &Lease, now: Now) {
        let Some(guard) = &mut self.leadership.guard else { return };
        let Some(of_plugin) = guard.lease_read(lease) else { return };
        let rules = self.config.rules.clone().plus(&of_plugin);
        if rules != self.rules {
            self.rules = rules;
            self.has_logged_rules = false;
            let (engine, context) = self.engine(now);
            engine.review_all(&context);
        }
    }

    fn take_frame(&mut self, id: WatchId, frame: &Frame, now: Now, effects: &mut Vec<Effect>) {
        let event = match id {
            WatchId::Pods(watch) => {
                let progress = self.watchers[watch].progress();
                let event = self.watchers[watch].receive(frame, now.instant);
                let (engine, context) = self.engine(now);
                if let Some(event) = &event {
                    engine.watched(watch, event, &context);
                }
                if context.watchers[watch].progress() != progress {
                    engine.resume(&context);
                }
                event
            }
            WatchId::ControlPlane => {
                self.leadership.guard.as_mut().and_then(|guard| guard.receive(frame, now.instant))
            }
        };
        let side = id.side();
        let is_of_pods = id != WatchId::ControlPlane;
        match event {
            Some(Event::Connected(earlier_error)) if is_of_pods => {
                let namespace = match id {
                    WatchId::Pods(PodWatch::Host(index)) => self.config.host_scopes[index].name(),
                    _ => "*",
                };
                info!(cluster = side.name(), server = self.config.servers[side], namespace, "connected");
                effects.extend(earlier_error.map(|error| Effect::Report(Report::Recovered(error))));
            }
            Some(Event::Interrupted(error)) => {
                if let Some(error) = error {
                    log::failed(error, "cannot watch; retrying");
                }
                effects.extend(is_of_pods.then_some(Effect::Report(Report::PodWatchInterrupted(side))));
            }
            _ => {}
        }
    }

    fn stop(&mut self, now: Instant) {
        if self.lifecycle != Lifecycle::Running {
            return;
        }
        let drain = match (self.leadership.uses_lease, self.leads(now)) {
            (true, true) => DRAIN_WITH_LEASE,
            (true, false) => Duration::ZERO,
            (false, _) => DRAIN_WITHOUT_LEASE,
        };
        self.lifecycle = Lifecycle::Draining(now + drain);
    }

    fn next_stop_step(&self, now: Instant) -> Option<Instant> {
        match self.lifecycle {
            Lifecycle::Running => None,
            Lifecycle::Draining(_) if self.queues_are_empty() => Some(now),
            Lifecycle::Releasing(_) if !self.leadership.elector.may_hold_lease => Some(now),
            Lifecycle::Draining(deadline) | Lifecycle::Releasing(deadline) => Some(deadline),
        }
    }

    fn advance_elector(&mut self, now: Now, effects: &mut Vec<Effect>) -> Option<Instant> {
        // A replica that is about to stop must not take a Lease that it would only hold up.
        let may_lead = match self.lifecycle {
            Lifecycle::Running => true,
            Lifecycle::Draining(_) => self.leads(now.instant),
            Lifecycle::Releasing(_) => false,
        };
        let goal = if may_lead { self.leadership.goal(&self.situation(now.instant)) } else { Goal::Leave };
        let elector = &mut self.leadership.elector;
        elector.set_goal(goal);
        effects.extend(elector.poll(now).map(Effect::Lease));
        elector.wake_at(now.instant)
    }

    fn advance_guard(&mut self, now: Instant, effects: &mut Vec<Effect>) -> Option<Instant> {
        let virtual_pods = &self.watchers[PodWatch::Virtual];
        // A sole writer does not watch vcluster's pods.
        let may_have_no_pod = self.leadership.guard.as_ref().is_none_or(|guard| guard.pod_count() == Some(0));
        if self.leadership.scale.poll(may_have_no_pod && virtual_pods.error().is_some(), now) {
            effects.push(Effect::ReadScale);
        }
        let guard = self.leadership.guard.as_mut()?;
        effects.extend(guard.poll(virtual_pods, now).map(Effect::Probe));
        guard.probe_at(virtual_pods, now)
    }

    fn advance_engine(&mut self, now: Now, effects: &mut Vec<Effect>) -> Option<Instant> {
        let last_permit = self.last_permit;
        let (engine, context) = self.engine(now);
        if context.permit != last_permit && context.permit != Permit::Denied {
            engine.resume(&context);
        }
        let wake_at = engine.dispatch(&context);
        self.last_permit = context.permit;
        for action in self.engine.take_actions() {
            match action {
                Action::Write(write) => effects.push(Effect::Write(write)),
                Action::Read(read) => effects.push(Effect::Read(read)),
                Action::ReadClaim(read) => effects.push(Effect::ReadClaim(read)),
                Action::Report(report) => effects.push(Effect::Report(report)),
                Action::Relist(watch) => self.watchers[watch].relist(),
                Action::CatchUp(side, time) => {
                    for (_, watcher) in self.watchers.iter_mut().filter(|(watch, _)| watch.side() == side) {
                        watcher.catch_up(time);
                    }
                }
            }
        }
        wake_at
    }

    fn advance_watchers(&mut self, now: Instant, effects: &mut Vec<Effect>) -> Option<Instant> {
        let pods = self.watchers.iter_mut().map(|(watch, watcher)| (WatchId::Pods(watch), watcher));
        let guard = self.leadership.guard.as_mut();
        let control_plane = guard.map(|guard| (WatchId::ControlPlane, &mut guard.watcher));
        let wakes = pods.chain(control_plane).filter_map(|(id, watcher)| {
            effects.extend(watcher.poll(now).map(|request| Effect::Connect(id, request)));
            watcher.wake_at()
        });
        wakes.min()
    }
}
