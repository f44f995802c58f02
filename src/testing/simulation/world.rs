//! The clock, the agenda, and the daemons as processes that can crash and pause.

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
    plugin::{self, Plugin},
    vcluster::{self, Vcluster},
};
use crate::{
    controller::{Config, Controller, Effect, Input, WatchId},
    leadership::Identity,
    sync::{
        Now, PerSide, Scope,
        health::{Mode, Report},
    },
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
    Plugin(plugin::Event),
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
    /// Until when no daemon starts.
    pub scaled_down_until: Time,
    pub actors: Actors,
    pub vcluster: Vcluster,
    pub plugin: Plugin,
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
        let (daemons, has_fallback) =
            rng.choice([(0, true), (1, true), (1, true), (1, true), (2, true), (2, false)]).unwrap();
        let process = |slot| Process {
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
            processes: (0..daemons).map(process).collect(),
            scaled_down_until: 0,
            rng,
            servers: PerSide::default(),
            down_until: PerSide::default(),
            actors: Actors::default(),
            vcluster: Vcluster::default(),
            plugin: Plugin::default(),
            checker: Checker::default(),
            calm_from: BUSY_UNTIL,
            trace: tracing.then(Vec::new),
            steps: 0,
            agenda: BTreeMap::new(),
            start: Instant::now(),
            effects: Vec::new(),
        };
        (0..world.processes.len()).for_each(|slot| world.after(slot as Time * 100, Step::Start(slot)));
        world.plugin.has_fallback = has_fallback;
        world.checker.rules_in_force = actors::configured_rules();
        world.replace_plugin(0);
        let first_round = world.rng.u64(..vcluster::ROUND);
        world.after(first_round, Step::Vcluster(vcluster::Event::Round));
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

    pub fn second(&self) -> i64 {
        START_SECOND + (self.now / 1000) as i64
    }

    pub fn instant(&self) -> Instant {
        self.start + Duration::from_millis(self.now)
    }

    pub fn clock(&self) -> Now {
        Now { instant: self.instant(), wall: Timestamp::from_second(self.second()).unwrap() }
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
                Step::Plugin(event) => self.run_plugin(event)?,
                Step::Fault(fault) => self.cause(fault),
                Step::CheckConvergence => {
                    let unrest = self.unrest().or_else(|| {
                        resting
                            .is_some_and(|(_, sent)| sent != self.checker.writes_sent)
                            .then(|| "writes go on".to_owned())
                    });
                    match (unrest, resting) {
                        (Some(why), _) if time > self.calm_from + CONVERGENCE_LIMIT => {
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

    fn start(&mut self, slot: usize) -> Verdict {
        self.kill(slot);
        let (id, instant) = (self.processes[slot].id, self.instant());
        if self.now < self.scaled_down_until {
            self.after(self.scaled_down_until - self.now, Step::Start(slot));
            return Ok(());
        }
        let process = &mut self.processes[slot];
        let config = Config {
            identity: Identity(format!("r{slot}_{}", id.1)),
            host_scopes: vec![Scope::All],
            rules: actors::rules_of_daemon(self.rng.bool()),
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
        let process = &mut self.processes[slot];
        process.id.1 += 1;
        process.connections.clear();
        process.wake_at = 0;
        (process.replica, process.paused_until, process.has_listed) = (None, 0, PerSide::default());
    }

    fn deliver(&mut self, id: ProcessId, input: Box<Input>, connection: Option<u64>) -> Verdict {
        let (time, instant, now) = (self.now, self.instant(), self.clock());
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
        let led = replica.leads(instant);
        let wake = replica.handle(*input, now, &mut effects);
        let took_lease = !led && replica.leads(instant);
        let wake = wake.unwrap_or(instant + Duration::from_secs(60));
        let wake_at = ((wake - self.start).as_nanos() as Time).div_ceil(1_000_000).max(time);
        let process = &mut self.processes[id.0];
        // As in the runtime, a timer that is early enough is left alone.
        if process.wake_at <= time || wake_at < process.wake_at {
            process.wake_at = wake_at;
            self.after(wake_at - time, Step::Wake(id));
        }
        if took_lease {
            self.checker.counts.note("terms");
            self.check_one_leader(id.0)?;
        }
        for effect in effects.drain(..) {
            match effect {
                Effect::Report(news) => self.heard(id.0, &news)?,
                Effect::Exit => {
                    self.log(|| format!("r{} exits", id.0));
                    self.kill(id.0);
                    let delay = self.rng.u64(..3000);
                    self.after(delay, Step::Start(id.0));
                }
                request => self.send(id, request)?,
            }
        }
        self.effects = effects;
        Ok(())
    }

    fn heard(&mut self, slot: usize, report: &Report) -> Verdict {
        if let Report::Standing(now) = report {
            self.log(|| format!("r{slot} is {:?}, and sees {:?}", now.mode, now.state));
            if now.mode == Mode::Writing {
                return self.check_one_leader(slot);
            }
        }
        Ok(())
    }
}
