//! The clock, the agenda, and the replicas as processes that can crash and pause.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;

use super::{
    actors::{self, Actors},
    checker::{Checker, Verdict},
    faults::{self, Fault, Link},
    model::Server,
    network::{Connection, Request},
    vcluster::{self, Vcluster},
};
use crate::{
    controller::{Config, Controller, Effect, Input, WatchId},
    leadership::{Identity, Role},
    report::Report,
    sync::{Now, Scope, health::Mode, plan::Rules, pod::PerSide},
};

/// Milliseconds since the start.
pub type Time = u64;

/// When the actors stop, and no new fault begins.
pub const BUSY_UNTIL: Time = 20_000;
/// After the last fault: the longest deadline of a write, the longest backoff, and a takeover.
const CONVERGENCE_LIMIT: Time = 120_000;
const REFRESH_INTERVAL: Time = 10_000;
const START_SECOND: i64 = 1_800_000_000;

pub enum Step {
    Wake(ProcessId),
    /// With the connection that it came on, if it is a frame.
    Deliver(ProcessId, Box<Input>, Option<u64>),
    Arrive(Box<Request>),
    WatchTimeout(ProcessId, WatchId, u64),
    Start(usize),
    Act(actors::Act),
    Vcluster(vcluster::Event),
    Fault(Fault),
    CheckConvergence,
}

/// A slot, and which of the processes that have run in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProcessId(pub usize, u32);

pub struct Process {
    pub id: ProcessId,
    /// `None` while it is not running.
    pub replica: Option<Box<Controller>>,
    pub is_fallback: bool,
    pub identity: Identity,
    /// The second in which a daemon's process last ended.
    pub container_ended: Option<i64>,
    /// The rules that a fallback writes by.
    pub rules: Option<Rules>,
    wake_at: Time,
    pub paused_until: Time,
    pub connections: BTreeMap<WatchId, Connection>,
    pub links: PerSide<Link>,
    /// Until when the view of this process may lag, for a fault that the process cannot notice.
    pub unaware_until: Time,
    pub has_listed: PerSide<bool>,
}

pub struct World {
    pub now: Time,
    pub rng: Rng,
    pub servers: PerSide<Server>,
    /// Until when each server is down.
    pub down_until: PerSide<Time>,
    pub processes: Vec<Process>,
    /// In another namespace, where no other replica can see their pods.
    pub daemons_run_elsewhere: bool,
    /// Until when no daemon starts.
    pub scaled_down_until: Time,
    pub actors: Actors,
    pub vcluster: Vcluster,
    pub checker: Checker,
    /// When the last fault will be over.
    pub calm_from: Time,
    pub trace: Option<Vec<String>>,
    /// Also numbers connections.
    pub steps: u64,
    agenda: BTreeMap<(Time, u64), Step>,
    start: Instant,
    effects: Vec<Effect>,
}

impl World {
    pub fn new(seed: u64, tracing: bool) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (daemons, fallbacks) =
            rng.choice([(2, 0), (3, 0), (2, 1), (1, 1), (1, 1), (1, 2), (0, 2)]).unwrap();
        let process = |slot| Process {
            is_fallback: slot >= daemons,
            identity: Identity::new(Role::Fallback, &format!("r{slot}"), 0),
            container_ended: None,
            rules: None,
            id: ProcessId(slot, 0),
            replica: None,
            wake_at: 0,
            paused_until: 0,
            connections: BTreeMap::new(),
            links: PerSide::default(),
            unaware_until: 0,
            has_listed: PerSide::default(),
        };
        let mut world = Self {
            now: 0,
            processes: (0..daemons + fallbacks).map(process).collect(),
            daemons_run_elsewhere: rng.u8(..3) == 0,
            scaled_down_until: 0,
            rng,
            servers: PerSide::default(),
            down_until: PerSide::default(),
            actors: Actors::default(),
            vcluster: Vcluster::default(),
            checker: Checker::default(),
            calm_from: BUSY_UNTIL,
            trace: tracing.then(Vec::new),
            steps: 0,
            agenda: BTreeMap::new(),
            start: Instant::now(),
            effects: Vec::new(),
        };
        (0..world.processes.len()).for_each(|slot| world.after(slot as Time * 100, Step::Start(slot)));
        world.replace_plugin(0);
        faults::plan(&mut world);
        actors::plan(&mut world);
        world.after(BUSY_UNTIL, Step::CheckConvergence);
        world
    }

    pub fn after(&mut self, delay: Time, step: Step) {
        self.steps += 1;
        self.agenda.insert((self.now + delay, self.steps), step);
    }

    pub fn log(&mut self, line: impl FnOnce() -> String) {
        if let Some(trace) = &mut self.trace {
            trace.push(format!("{:>7.3} {}", self.now as f64 / 1000.0, line()));
        }
    }

    pub fn has_fallback(&self) -> bool {
        self.processes.iter().any(|process| process.is_fallback)
    }

    pub fn second(&self) -> i64 {
        START_SECOND + (self.now / 1000) as i64
    }

    pub fn instant(&self) -> Instant {
        self.start + Duration::from_millis(self.now)
    }

    pub fn run(&mut self) -> Verdict {
        // Since when both sides have agreed, and how many writes had been sent by then.
        let mut resting: Option<(Time, u64)> = None;
        while let Some(((time, _), step)) = self.agenda.pop_first() {
            self.now = time;
            match step {
                Step::Wake(id) if self.processes[id.0].wake_at == time => {
                    self.deliver(id, Box::new(Input::Wake), None)?
                }
                Step::Wake(_) => {}
                Step::Deliver(id, input, connection) => self.deliver(id, input, connection)?,
                Step::Arrive(request) => self.arrive(*request)?,
                Step::WatchTimeout(id, watch, connection) => self.end_watch(id, watch, connection),
                Step::Start(slot) => self.start(slot)?,
                Step::Act(act) => self.act(act)?,
                Step::Vcluster(event) => self.run_vcluster(event)?,
                Step::Fault(fault) => self.cause(fault),
                Step::CheckConvergence => {
                    let unrest = self.unrest().or_else(|| self.fallback_unrest()).or_else(|| {
                        resting
                            .is_some_and(|(_, sent)| sent != self.checker.writes_sent)
                            .then(|| "writes go on".to_owned())
                    });
                    let probation = if self.unrest().is_none() { self.longest_probation() } else { 0 };
                    match (unrest, resting) {
                        (Some(why), _) if time > self.calm_from + CONVERGENCE_LIMIT + probation => {
                            return Err(format!("no convergence: {why}"));
                        }
                        (None, Some((since, _))) if time > since + REFRESH_INTERVAL => return Ok(()),
                        (None, None) if time >= self.calm_from => {
                            resting = Some((time, self.checker.writes_sent))
                        }
                        (None, _) => {}
                        (Some(_), _) => resting = None,
                    }
                    self.after(self.calm_from.saturating_sub(time).max(1500), Step::CheckConvergence);
                }
            }
            if self.steps > 200_000 {
                return Err("the replicas spin".to_owned());
            }
        }
        Err("the world ran out of steps".to_owned())
    }

    /// How long a daemon may leave the Lease to the fallback, after others have died with it.
    fn longest_probation(&self) -> Time {
        self.lease().map_or(0, |lease| 15_000 << lease.record.unreleased_terms.min(6))
    }

    fn start(&mut self, slot: usize) -> Verdict {
        self.kill(slot);
        let (id, is_fallback, instant) =
            (self.processes[slot].id, self.processes[slot].is_fallback, self.instant());
        if !is_fallback && self.now < self.scaled_down_until {
            self.after(self.scaled_down_until - self.now, Step::Start(slot));
            return Ok(());
        }
        let process = &mut self.processes[slot];
        if !is_fallback {
            process.identity = Identity::new(Role::Daemon, &format!("r{slot}"), id.1.into());
        }
        let rules =
            if is_fallback { actors::configured_rules() } else { actors::rules_of(&process.identity) };
        let config = Config {
            identity: process.identity.clone(),
            host_scopes: vec![Scope::All],
            rules: Some(rules),
            refresh_interval: Duration::from_millis(REFRESH_INTERVAL),
            workers: 4,
            host_qps: 20,
            host_burst: 5,
            ..Config::default()
        };
        process.replica = Some(Box::new(Controller::new(config, self.rng.u64(..), instant)));
        self.log(|| format!("r{slot} starts"));
        self.deliver(id, Box::new(Input::Wake), None)
    }

    /// What the process has sent still arrives.
    pub fn kill(&mut self, slot: usize) {
        let second = self.second();
        let process = &mut self.processes[slot];
        if process.replica.is_some() && !process.is_fallback {
            process.container_ended = Some(second);
        }
        process.id.1 += 1;
        process.connections.clear();
        process.wake_at = 0;
        (process.replica, process.paused_until, process.has_listed) = (None, 0, PerSide::default());
    }

    fn deliver(&mut self, id: ProcessId, input: Box<Input>, connection: Option<u64>) -> Verdict {
        let (time, instant, second) = (self.now, self.instant(), self.second());
        let process = &mut self.processes[id.0];
        if process.id != id {
            return Ok(());
        }
        if time < process.paused_until {
            let delay = process.paused_until - time;
            self.after(delay, Step::Deliver(id, input, connection));
            return Ok(());
        }
        if let Input::Frame(watch, frame) = &*input {
            if process.connections.get(watch).map(|open| open.number) != connection {
                return Ok(());
            }
            self.frame_delivered(id.0, *watch, frame);
        }

        let Some(replica) = &mut self.processes[id.0].replica else { return Ok(()) };
        let mut effects = std::mem::take(&mut self.effects);
        let wake = replica.handle(
            *input,
            Now { instant, wall: Timestamp::from_second(second).unwrap() },
            &mut effects,
        );
        let wake = wake.unwrap_or(instant + Duration::from_secs(60));
        let wake_at = ((wake - self.start).as_nanos() as Time).div_ceil(1_000_000).max(time);
        let process = &mut self.processes[id.0];
        // As in the runtime, a timer that is early enough is left alone.
        if process.wake_at <= time || wake_at < process.wake_at {
            process.wake_at = wake_at;
            self.after(wake_at - time, Step::Wake(id));
        }
        for effect in effects.drain(..) {
            match effect {
                Effect::Report(news) => self.heard(id.0, &news)?,
                Effect::Exit => {
                    self.log(|| format!("r{} exits", id.0));
                    self.kill(id.0);
                    let delay = if self.processes[id.0].is_fallback { 100 } else { self.rng.u64(..3000) };
                    self.after(delay, Step::Start(id.0));
                }
                request => self.send(id, request)?,
            }
        }
        self.effects = effects;
        Ok(())
    }

    fn heard(&mut self, slot: usize, report: &Report) -> Verdict {
        match report {
            Report::Standing { now, .. } => {
                self.log(|| format!("r{slot} is {:?}, and sees {:?}", now.mode, now.state));
                if now.mode == Mode::Writing {
                    return self.check_one_leader(slot);
                }
            }
            Report::WarmingUp { rules, are_recorded, .. } => {
                self.log(|| format!("r{slot} warms up; a daemon's rules: {are_recorded}"));
                self.processes[slot].rules.clone_from(rules);
            }
            Report::StandingDown(cause) => self.log(|| format!("r{slot} stands down: {cause:?}")),
            Report::TookLease => {
                self.checker.counts.note("terms");
                return self.check_one_leader(slot);
            }
            _ => {}
        }
        Ok(())
    }
}
