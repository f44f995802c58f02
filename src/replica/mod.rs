//! One replica of the daemon, whole: an input and the time go in, effects come out. No I/O, locks or clock.
//! The runtime drives it against real servers, and the simulation against modelled ones.
//!
//! ```text
//!           ┌─ watchers ─▶ engine ◀─ Permit ─ guard, elector ─┐
//! Input ────┤                │                                ├──▶ Effect
//!           └─ refresher ─▶ scan ─────────────────────────────┘
//! ```

mod io;
mod refresher;

use std::time::{Duration, Instant};

use fastrand::Rng;

pub use io::{Effect, Input, News, Refresh, WatchId};

use self::refresher::{Due, Headline, Refresher, Situation};
use crate::{
    api::{Now, pace::Rate},
    engine::{
        Action, Context, Engine, Permit,
        scan::{Findings, IN_TRANSIT},
    },
    health::{Mode, Report},
    permission::{Elector, Guard, HandoverFault, LeaseOutcome, Permission, Probe},
    plan::Rules,
    pod::Side,
    watch::{Event, Frame, PodWatch, PodWatchers},
};

const DRAIN: Duration = Duration::from_secs(10);
/// A standby has the same work queued, and is waiting to do it.
const DRAIN_WITH_STANDBY: Duration = Duration::from_millis(300);
const LAST_REPLIES: Duration = Duration::from_millis(300);
const RELEASE: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub struct Settings {
    pub rules: Rules,
    pub host_namespaces: usize,
    /// In how many namespaces to look for vcluster's pods. `None` for the sole writer.
    pub control_plane_namespaces: Option<usize>,
    pub dry_run: bool,
    /// The Lease's name, and this replica's identity.
    pub election: Option<(String, String)>,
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
    Stopped,
}

/// What was last acted on or told, so that a change is noticed.
struct Seen {
    permit: Permit,
    mode: Mode,
    fault: Option<HandoverFault>,
    no_control_plane_pods: bool,
}

pub struct Replica {
    rules: Rules,
    watchers: PodWatchers,
    permission: Permission,
    engine: Engine,
    refresher: Refresher,
    life: Life,
    seen: Seen,
}

impl Replica {
    /// The seed fixes all jitter.
    pub fn new(settings: Settings, seed: u64, now: Instant) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let election = settings.election.filter(|_| !settings.dry_run);
        Self {
            rules: settings.rules,
            watchers: PodWatchers::new(settings.host_namespaces, rng),
            permission: Permission {
                dry_run: settings.dry_run,
                guard: settings.control_plane_namespaces.map(|namespaces| Guard::new(namespaces, rng)),
                elector: election.map(|(lease, identity)| Elector::new(lease, identity)),
            },
            engine: Engine::new(settings.workers, settings.host_rate, rng),
            refresher: Refresher::new(settings.refresh_interval, now),
            life: Life::Running,
            seen: Seen {
                permit: Permit::Denied,
                mode: Mode::Starting,
                fault: None,
                no_control_plane_pods: false,
            },
        }
    }

    pub fn leads(&self, now: Instant) -> bool {
        self.permission.leads(now)
    }

    pub fn queue_depth(&self, side: Side) -> usize {
        self.engine.queue_depth(side)
    }

    /// Returns when to call again with [`Input::Wake`], if nothing else has happened by then.
    pub fn handle(&mut self, input: Input, now: Now, effects: &mut Vec<Effect>) -> Instant {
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

    fn engine(&mut self, now: Now) -> (&mut Engine, Context<'_>) {
        let permit = self.permit(now.instant);
        (&mut self.engine, Context { rules: &self.rules, watchers: &self.watchers, permit, now })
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
            Input::Probed(connection, probe) => {
                if let Probe::Unanswered(error) = &probe {
                    effects.push(Effect::Tell(News::ProbeFailed(error.clone())));
                }
                if let Some(guard) = &mut self.permission.guard {
                    guard.probed(connection, probe, now.instant);
                }
            }
            Input::Lease(reply) => {
                let outcome =
                    self.permission.elector.as_mut().and_then(|elector| elector.answered(reply, now.instant));
                if let Some(LeaseOutcome::Took) = outcome {
                    self.watchers.iter_mut().for_each(|(_, watcher)| watcher.catch_up(now.instant));
                }
                effects.extend(outcome.map(|outcome| Effect::Tell(News::Lease(outcome))));
            }
            Input::Demand(demand) => self.refresher.demand(demand),
            Input::Stop if self.life == Life::Running => {
                let limit = if self.permission.elector.is_some() { DRAIN_WITH_STANDBY } else { DRAIN };
                self.life = Life::Draining(now.instant + limit);
            }
            Input::Stop => {}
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
        };
        effects.push(Effect::Tell(match (id, event) {
            (WatchId::Pods(watch), Some(Event::Connected(error))) => News::Connected(watch, error),
            (_, Some(Event::Interrupted(error))) => News::WatchInterrupted(id, error.cloned()),
            (_, Some(Event::Undecodable)) => News::UndecodableObject(id.side()),
            _ => return,
        }));
    }

    fn advance_stop(&mut self, now: Instant, effects: &mut Vec<Effect>) -> Option<Instant> {
        loop {
            let let_go = self.permission.elector.as_ref().is_none_or(Elector::has_let_go);
            self.life = match self.life {
                Life::Running | Life::Stopped => return None,
                Life::Draining(until) if now >= until || self.queues_are_empty() => {
                    Life::Finishing(now + LAST_REPLIES)
                }
                Life::Finishing(until) if now >= until || self.queues_are_empty() => {
                    Life::Releasing(now + RELEASE)
                }
                Life::Releasing(until) if now >= until || let_go => {
                    effects.extend((!let_go).then_some(Effect::Tell(News::Lease(LeaseOutcome::NotReleased))));
                    Life::Stopped
                }
                Life::Draining(until) | Life::Finishing(until) | Life::Releasing(until) => {
                    return Some(until);
                }
            };
        }
    }

    fn advance_permission(&mut self, now: Now, effects: &mut Vec<Effect>) -> Option<Instant> {
        let is_leaving = matches!(self.life, Life::Releasing(_) | Life::Stopped);
        let fit = self.permission.is_fit_to_lead(&self.watchers, now.instant);
        // A replica that is about to stop must not take a Lease that it would only hold up.
        let wants_lease = fit && !is_leaving && (self.life == Life::Running || self.leads(now.instant));
        let virtual_pods = &self.watchers[PodWatch::Virtual];
        let elector_at = self.permission.elector.as_mut().and_then(|elector| {
            elector.set_goal(wants_lease);
            effects.extend(elector.poll(now).map(Effect::Lease));
            let is_done = is_leaving && elector.has_let_go() && self.life != Life::Stopped;
            if is_done { Some(now.instant) } else { elector.wake_at(now.instant) }
        });
        let guard_at = self.permission.guard.as_mut().and_then(|guard| {
            effects.extend(guard.poll(virtual_pods, now.instant).map(Effect::Probe));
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
        elector_at.into_iter().chain(guard_at).min()
    }

    fn tell_changes(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        let mode = self.permission.mode(&self.watchers, now);
        if std::mem::replace(&mut self.seen.mode, mode) != mode {
            effects.push(Effect::Tell(News::Mode(mode)));
        }
        let fault = self.permission.guard.as_ref().and_then(Guard::fault);
        if fault != self.seen.fault {
            effects.extend(fault.clone().map(|fault| Effect::Tell(News::HandoverFault(fault))));
            self.seen.fault = fault;
        }
        if let Some(pods) = self.control_plane_pods()
            && !std::mem::replace(&mut self.seen.no_control_plane_pods, pods == 0)
            && pods == 0
        {
            effects.push(Effect::Tell(News::NoControlPlanePods));
        }
    }

    fn control_plane_pods(&self) -> Option<usize> {
        self.permission.guard.as_ref()?.control_plane_pods(&self.watchers[PodWatch::Virtual])
    }

    fn headline(&self, now: Instant) -> Headline {
        let obstacle = self.permission.obstacle(&self.watchers);
        (self.permission.mode(&self.watchers, now), obstacle.map(|obstacle| obstacle.reason()))
    }

    fn advance_refresh(&mut self, now: Now, effects: &mut Vec<Effect>) {
        let situation = Situation {
            headline: self.headline(now.instant),
            watches_are_live: self.watchers.all_live(),
            queues_are_empty: self.queues_are_empty(),
        };
        match self.refresher.poll(&situation, now.instant) {
            Some(Due::Relist) => {
                effects.push(Effect::Tell(News::Relisting));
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
                // Half a list would show pods as missing.
                let findings = match self.watchers.have_synced() {
                    true => scan.step(&self.engine.view(&self.rules, now)),
                    false => Some(Findings::default()),
                };
                if let Some(findings) = findings {
                    let refresh = self.conclude_refresh(findings, situation.headline, now);
                    effects.push(Effect::Tell(News::Refreshed(Box::new(refresh))));
                }
            }
        }
    }

    fn conclude_refresh(
        &mut self,
        mut findings: Findings,
        headline @ (mode, _): Headline,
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
        let notices =
            if mode == Mode::Writing && self.watchers.all_live() { findings.notices } else { Vec::new() };
        let stamp = self.refresher.finish(headline, now.instant);
        let report = Report { stamp, summary: findings.summary, verdict };
        Refresh { report, mode, notices, interval: self.refresher.interval() }
    }

    fn forward_actions(&mut self, effects: &mut Vec<Effect>) {
        for action in self.engine.take_actions() {
            match action {
                Action::Write(write) => effects.push(Effect::Write(write)),
                Action::Read(read) => effects.push(Effect::Read(read)),
                Action::ReadClaim(read) => effects.push(Effect::ReadClaim(read)),
                Action::Note(note) => effects.push(Effect::Tell(News::Pod(note))),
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
