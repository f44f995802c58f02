//! One replica of the daemon, whole: an input and the time go in, effects come out. No I/O, locks or clock.
//! The runtime drives it against real servers, and the simulation against modelled ones.
//!
//! ```text
//!           ┌─ watchers ─▶ engine ◀─ Permit ─ guard, elector ─┐
//! Input ────┤                │                                ├──▶ Effect
//!           └─ refresher ─▶ scan ─────────────────────────────┘
//! ```

mod io;
pub mod parse;
mod refresher;
pub mod task;

use std::{
    mem::discriminant,
    time::{Duration, Instant},
};

use fastrand::Rng;

pub use io::{Cause, Effect, Input, Lookout, Machine, Origin, Refresh, Report, WatchId};

use self::refresher::{Due, Headline, Refresher, Situation};
use crate::{
    leadership,
    leadership::{Goal, Guard, HandoverFault, LeaseOutcome, Permission, Probe},
    sync::{
        Now,
        engine::{
            Action, Context, Engine, Permit,
            scan::{Findings, IN_TRANSIT},
        },
        health::{Mode, RefreshResult, State, TenantEvent},
        plan::Rules,
        pod::Side,
        rate_limit::Rate,
        watch::{Event, Frame, PodWatch, PodWatchers},
    },
};

const DRAIN: Duration = Duration::from_secs(10);
/// A standby has the same work queued, and is waiting to do it.
const DRAIN_WITH_STANDBY: Duration = Duration::from_millis(300);
/// The fallback may hold last statuses that a daemon which has just started never saw.
const DRAIN_OF_FALLBACK: Duration = Duration::from_secs(4);
const LAST_REPLIES: Duration = Duration::from_millis(300);
const RELEASE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Settings {
    pub rules: Option<Rules>,
    pub host_namespaces: usize,
    /// Known to be on. A daemon learns that from the plugin instead.
    pub virtual_scheduler: bool,
    /// A version of the host from which on deleted pods may have a last status to deliver.
    pub replay_from: Option<u64>,
    pub permission: leadership::Settings,
    pub refresh_interval: Duration,
    pub workers: u16,
    pub host_rate: Rate,
}

/// The steps of a stop, each with its limit.
#[derive(Clone, Copy, PartialEq)]
enum Life {
    Running,
    Draining(Instant),
    /// No write starts any more.
    Finishing(Instant),
    Releasing(Instant),
    HandingBack(Instant),
    Stopped,
}

/// What was last acted on or told, so that a change is noticed.
struct Seen {
    permit: Permit,
    mode: Mode,
    state: Option<State>,
    misses_namespaces: bool,
    fault: Option<HandoverFault>,
    no_control_plane_pods: bool,
}

pub struct Replica {
    rules: Option<Rules>,
    virtual_scheduler: bool,
    watchers: PodWatchers,
    permission: Permission,
    engine: Engine,
    refresher: Refresher,
    life: Life,
    /// The Lease may still name this replica, although it has stood down.
    release_failed: bool,
    seen: Seen,
}

impl Machine for Replica {
    fn handle(&mut self, input: Input, now: Now, effects: &mut Vec<Effect>) -> Instant {
        self.take(input, now, effects);
        let stop_at = self.advance_stop(now.instant, effects);
        let permission_at = self.advance_permission(now, effects);
        self.advance_refresh(now, effects);
        let (engine, context) = self.engine(now);
        let engine_at = engine.dispatch(&context);
        self.forward_actions(effects);
        let watch_at = self.advance_watchers(now.instant, effects);
        let refresh_at = self.refresher.wake_at(now.instant);
        effects.extend((self.life == Life::Stopped).then_some(Effect::Exit));
        // The last pod may have left the queues only just now.
        let drained = matches!(self.life, Life::Draining(_) | Life::Finishing(_)) && self.queues_are_empty();
        let wakes = [stop_at, permission_at, engine_at, watch_at, drained.then_some(now.instant)];
        wakes.into_iter().flatten().fold(refresh_at, Instant::min)
    }

    fn leads(&self, now: Instant) -> bool {
        self.permission.leads(now)
    }

    fn queue_depth(&self, side: Side) -> usize {
        self.engine.queue_depth(side)
    }
}

impl Replica {
    /// The seed fixes all jitter.
    pub fn new(settings: Settings, seed: u64, now: Instant) -> Self {
        let rng = &mut Rng::with_seed(seed);
        Self {
            rules: settings.rules,
            virtual_scheduler: settings.virtual_scheduler,
            watchers: PodWatchers::new(settings.host_namespaces, settings.replay_from, rng),
            permission: Permission::new(settings.permission, rng),
            engine: Engine::new(settings.workers, settings.host_rate, rng),
            refresher: Refresher::new(settings.refresh_interval, now),
            life: Life::Running,
            release_failed: false,
            seen: Seen {
                permit: Permit::Denied,
                mode: Mode::Starting,
                state: None,
                misses_namespaces: false,
                fault: None,
                no_control_plane_pods: false,
            },
        }
    }

    pub fn permission(&mut self) -> &mut Permission {
        &mut self.permission
    }

    /// Takes effect with the next input.
    pub fn stop(&mut self, now: Instant) {
        let limit = match self.permission.uses_lease() {
            _ if self.permission.elector.is_fallback() && self.leads(now) => DRAIN_OF_FALLBACK,
            true => DRAIN_WITH_STANDBY,
            false => DRAIN,
        };
        if self.life == Life::Running {
            self.life = Life::Draining(now + limit);
        }
    }

    fn engine(&mut self, now: Now) -> (&mut Engine, Context<'_>) {
        let permit = self.permit(now.instant);
        let beside_vcluster = self.permission.guard.is_some();
        (
            &mut self.engine,
            Context {
                rules: self.rules.as_ref(),
                watchers: &self.watchers,
                beside_vcluster,
                virtual_scheduler: self.virtual_scheduler,
                permit,
                now,
            },
        )
    }

    fn permit(&self, now: Instant) -> Permit {
        match self.life {
            Life::Running | Life::Draining(_) => self.permission.permit(&self.watchers, now),
            _ => Permit::Denied,
        }
    }

    fn queues_are_empty(&self) -> bool {
        Side::BOTH.into_iter().all(|side| self.engine.queue_depth(side) == 0)
    }

    fn take(&mut self, input: Input, now: Now, effects: &mut Vec<Effect>) {
        let (engine, context) = self.engine(now);
        match input {
            Input::Wake => {}
            Input::Frame(id, frame) => self.take_frame(id, &frame, now, effects),
            Input::Written(write, result) => engine.written(write, result.map(|pod| *pod), &context),
            Input::Read(read, result) => engine.read(&read, result.map(|pod| pod.map(|pod| *pod)), &context),
            Input::ClaimRead(read, result) => engine.claim_read(read, result, &context),
            Input::Probed(question, probe) => {
                if let (Probe::Unanswered(error), false) = (&probe, probe.demands_lease()) {
                    effects.push(Effect::Report(Report::ProbeFailed(error.clone())));
                }
                if let Some(guard) = &mut self.permission.guard {
                    guard.probed(question, probe, now.instant);
                }
            }
            Input::Scale(replicas) => self.permission.scale.answered(replicas),
            Input::HandedBack(released) => {
                effects.extend(released.then_some(Effect::Report(Report::HandedBack)));
                self.life = Life::Stopped;
            }
            Input::Lease(reply) => {
                let outcome = self.permission.elector.answered(reply, now.instant);
                match outcome {
                    Some(LeaseOutcome::Took) => {
                        self.release_failed = false;
                        self.watchers.iter_mut().for_each(|(_, watcher)| watcher.catch_up(now.instant));
                    }
                    Some(LeaseOutcome::NotReleased) => self.release_failed = true,
                    _ => {}
                }
                effects.extend(outcome.map(|outcome| Effect::Report(Report::Lease(outcome))));
            }
            Input::ReconcileRequest(demand) => self.refresher.demand(demand),
            Input::Stop => self.stop(now.instant),
        }
    }

    fn take_frame(&mut self, id: WatchId, frame: &Frame, now: Now, effects: &mut Vec<Effect>) {
        let event = match id {
            WatchId::Pods(watch) => {
                let progress = self.watchers[watch].progress();
                let event = self.watchers[watch].receive(frame, now.instant);
                let (engine, context) = self.engine(now);
                event.as_ref().inspect(|event| engine.watched(watch, event, &context));
                if context.watchers[watch].progress() != progress {
                    engine.resume(&context);
                }
                event
            }
            WatchId::ControlPlane(namespace) => {
                self.permission.guard.as_mut().and_then(|guard| guard.receive(namespace, frame, now.instant))
            }
            WatchId::Lookout(_) => {
                let Permission { lease_watch, elector, .. } = &mut self.permission;
                return lease_watch.receive(frame, elector, now.instant);
            }
        };
        effects.push(Effect::Report(match (id, event) {
            (WatchId::Pods(watch), Some(Event::Connected(error))) => Report::Connected(watch, error),
            (_, Some(Event::Interrupted(error))) => Report::WatchInterrupted(id, error.cloned()),
            (_, Some(Event::Undecodable)) => Report::UndecodableObject(id.side()),
            _ => return,
        }));
    }

    fn advance_stop(&mut self, now: Instant, effects: &mut Vec<Effect>) -> Option<Instant> {
        loop {
            let let_go = self.permission.elector.has_let_go();
            self.life = match self.life {
                Life::Running | Life::Stopped => return None,
                Life::Draining(until) if now >= until || self.queues_are_empty() => {
                    Life::Finishing(now + LAST_REPLIES)
                }
                Life::Finishing(until) if now >= until || self.queues_are_empty() => {
                    Life::Releasing(now + RELEASE)
                }
                Life::Releasing(until) if now >= until || let_go => {
                    effects.extend(
                        (!let_go).then_some(Effect::Report(Report::Lease(LeaseOutcome::NotReleased))),
                    );
                    // An uninstall takes the daemon's rights away before it stops the daemon.
                    let is_daemon = !self.permission.elector.is_fallback();
                    if (self.release_failed || !let_go) && is_daemon && self.permission.sees_fallback() {
                        effects.push(Effect::HandBack);
                        Life::HandingBack(now + RELEASE)
                    } else {
                        Life::Stopped
                    }
                }
                Life::HandingBack(until) if now >= until => Life::Stopped,
                Life::Draining(until)
                | Life::Finishing(until)
                | Life::Releasing(until)
                | Life::HandingBack(until) => {
                    return Some(until);
                }
            };
        }
    }

    fn advance_permission(&mut self, now: Now, effects: &mut Vec<Effect>) -> Option<Instant> {
        let is_leaving = matches!(self.life, Life::Releasing(_) | Life::HandingBack(_) | Life::Stopped);
        let (permission, virtual_pods) = (&mut self.permission, &self.watchers[PodWatch::Virtual]);
        permission.join_or_leave_election(now.instant);
        let has_no_pod = permission.guard.as_ref().is_some_and(|guard| guard.count_pods() == Some(0));
        let is_scale_due = permission.scale.poll(has_no_pod && virtual_pods.error().is_some(), now.instant);
        effects.extend(is_scale_due.then_some(Effect::ReadScale));

        // A replica that is about to stop must not take a Lease that it would only hold up.
        let may_stand = self.life == Life::Running || (!is_leaving && permission.leads(now.instant));
        let denied_since = self.engine.denied_since(now.instant);
        let goal =
            if may_stand { permission.goal(&self.watchers, denied_since, now.instant) } else { Goal::Leave };
        let elector = &mut permission.elector;
        elector.set_goal(goal);
        if let Some(version) = self.watchers.host_position().filter(|_| !self.engine.has_undelivered_ends()) {
            elector.delivered_up_to(version);
        }
        effects.extend(elector.poll(now).map(Effect::Lease));
        let is_done = matches!(self.life, Life::Releasing(_)) && elector.has_let_go();
        let elector_at = if is_done { Some(now.instant) } else { elector.wake_at(now.instant) };
        let (request, lease_watch_at) = permission.lease_watch.poll(elector, now.instant);
        effects.extend(request.map(|request| Effect::Connect(WatchId::Lookout(Lookout::Lease), request)));
        let uses_lease = permission.uses_lease();
        let guard_at = permission.guard.as_mut().and_then(|guard| {
            effects.extend(guard.poll(virtual_pods, uses_lease, now.instant).map(Effect::Probe));
            guard.probe_at(virtual_pods, now.instant)
        });

        let permit = self.permit(now.instant);
        if std::mem::replace(&mut self.seen.permit, permit) != permit && permit != Permit::Denied {
            let (engine, context) = self.engine(now);
            engine.resume(&context);
        }
        if !is_leaving {
            self.tell_changes(now.instant, effects);
        }
        [elector_at, lease_watch_at, guard_at].into_iter().flatten().min()
    }

    fn tell_changes(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        let mode = self.permission.mode(&self.watchers, now);
        if std::mem::replace(&mut self.seen.mode, mode) != mode {
            effects.push(Effect::Report(Report::Mode(mode)));
        }
        let state = self.permission.state(&self.watchers, self.engine.denied_since(now), now);
        if self.seen.state.replace(state) != Some(state) {
            effects.push(Effect::Report(Report::State(state)));
        }
        let misses_namespaces = self.permission.misses_namespaces();
        if !std::mem::replace(&mut self.seen.misses_namespaces, misses_namespaces) && misses_namespaces {
            effects.push(Effect::Report(Report::NamespacesMissing));
        }
        let fault = self.permission.guard.as_ref().and_then(Guard::fault);
        if fault.as_ref().map(discriminant) != self.seen.fault.as_ref().map(discriminant) {
            effects.extend(fault.clone().map(|fault| Effect::Report(Report::HandoverFault(fault))));
            self.seen.fault = fault;
        }
        if let Some(pods) = self.control_plane_pods()
            && !std::mem::replace(&mut self.seen.no_control_plane_pods, pods == 0)
            && pods == 0
        {
            effects.push(Effect::Report(Report::NoControlPlanePods));
        }
    }

    fn control_plane_pods(&self) -> Option<usize> {
        self.permission.guard.as_ref()?.control_plane_pods(&self.watchers[PodWatch::Virtual])
    }

    fn headline(&self, now: Instant) -> Headline {
        let Self { permission, watchers, .. } = self;
        let reason = permission.obstacle(watchers).map(|obstacle| obstacle.reason());
        (
            permission.mode(watchers, now),
            reason,
            permission.state(watchers, self.engine.denied_since(now), now),
        )
    }

    fn advance_refresh(&mut self, now: Now, effects: &mut Vec<Effect>) {
        let situation = Situation {
            headline: self.headline(now.instant),
            watches_are_live: self.watchers.all_live(),
            queues_are_empty: self.queues_are_empty(),
        };
        match self.refresher.poll(&situation, now.instant) {
            Some(Due::Relist) => {
                effects.push(Effect::Report(Report::Relisting));
                self.watchers.iter_mut().for_each(|(_, watcher)| watcher.relist());
                self.permission
                    .guard
                    .iter_mut()
                    .flat_map(Guard::watchers)
                    .for_each(|watcher| watcher.relist());
            }
            Some(Due::Scan) => {
                self.refresher.begin(self.engine.begin_scan());
                self.permission.guard.iter_mut().for_each(Guard::ask_again);
            }
            None => {
                let Some(scan) = self.refresher.scan() else { return };
                let virtual_scheduler = self.virtual_scheduler
                    || self.permission.guard.as_ref().is_some_and(Guard::sees_virtual_scheduler);
                // Half a list would show pods as missing.
                let findings = match self.watchers.have_synced() {
                    true => {
                        let beside_vcluster = self.permission.guard.is_some();
                        self.engine.step_scan(
                            scan,
                            &Context {
                                rules: self.rules.as_ref(),
                                watchers: &self.watchers,
                                beside_vcluster,
                                virtual_scheduler,
                                permit: self.seen.permit,
                                now,
                            },
                        )
                    }
                    false => Some(Findings::default()),
                };
                if let Some(findings) = findings {
                    let refresh = self.conclude_refresh(findings, situation.headline, now);
                    effects.push(Effect::Report(Report::Refreshed(Box::new(refresh))));
                }
            }
        }
    }

    fn conclude_refresh(
        &mut self,
        mut findings: Findings,
        headline @ (mode, _, state): Headline,
        now: Now,
    ) -> Refresh {
        // Nothing will end the drift that a dry run finds.
        let lasting = if mode == Mode::DryRun { IN_TRANSIT } else { self.refresher.lasting_drift() };
        findings.summary.control_plane_pods = self.control_plane_pods().and_then(|pods| pods.try_into().ok());
        let obstacle = self.permission.obstacle(&self.watchers);
        let verdict = obstacle.map_or_else(|| findings.verdict(lasting), |obstacle| obstacle.verdict());
        let (engine, context) = self.engine(now);
        engine.heal(&mut findings, mode != Mode::Standby, &context);
        // A pod that is missing from a cache that is not current may well exist.
        let mut tenant_events = if mode == Mode::Writing && self.watchers.all_live() {
            findings.tenant_events
        } else {
            Vec::new()
        };
        if self.permission.misses_namespaces() {
            tenant_events.retain(|(_, notice)| *notice != TenantEvent::HostPodMissing);
        }
        let stamp = self.refresher.finish(headline, now.instant);
        let (summary, interval) = (findings.summary, self.refresher.interval());
        Refresh {
            report: RefreshResult { stamp, summary, verdict, state, time: now.wall, interval },
            mode,
            tenant_events,
        }
    }

    fn forward_actions(&mut self, effects: &mut Vec<Effect>) {
        for action in self.engine.take_actions() {
            match action {
                Action::Write(write) => effects.push(Effect::Write(write)),
                Action::Read(read) => effects.push(Effect::Read(read)),
                Action::ReadClaim(read) => effects.push(Effect::ReadClaim(read)),
                Action::Report(note) => effects.push(Effect::Report(Report::Pod(note))),
                Action::Relist(watch) => self.watchers[watch].relist(),
                Action::CatchUp(side, time) => {
                    let watchers = self.watchers.iter_mut().filter(|(watch, _)| watch.side() == side);
                    watchers.for_each(|(_, watcher)| watcher.catch_up(time));
                }
            }
        }
    }

    fn advance_watchers(&mut self, now: Instant, effects: &mut Vec<Effect>) -> Option<Instant> {
        let pods = self.watchers.iter_mut().map(|(watch, watcher)| (WatchId::Pods(watch), watcher));
        let control_planes = self.permission.guard.iter_mut().flat_map(Guard::watchers).enumerate();
        let control_planes = control_planes.map(|(index, watcher)| (WatchId::ControlPlane(index), watcher));
        let wakes = pods.chain(control_planes).filter_map(|(id, watcher)| {
            effects.extend(watcher.poll(now).map(|request| Effect::Connect(id, request)));
            watcher.wake_at()
        });
        wakes.min()
    }
}
