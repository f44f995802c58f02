//! Runs the plugin's real hooks and its real fallback. Each of their requests takes time, and can meet a fault.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use futures::future::LocalBoxFuture;

use super::{
    actors::{NAMES, SLOTS, configured_rules},
    checker::{Verdict, Writer},
    faults::Link,
    network::{error, refused, unreachable},
    plugin_watches::Watches,
    vcluster::AfterHook,
    world::{Step, Time, World},
};
use crate::{
    plugin::{hooks::Hooks, object::HookError, servers::Servers, surroundings::Surroundings, writer},
    sync::{ApiError, Failure, Now, PerSide, PodId, Side, Verb, plan::Patch, rate_limit::Rate},
};

/// How long a hook waits for its write.
const HOOK_PATIENCE: Time = 9500;
pub const OWN_POD: &str = "vcluster";

type Reply = Result<Option<Bytes>, ApiError>;
pub type HookResult = Result<Option<String>, HookError>;

pub struct Request {
    side: Side,
    name: String,
    patch: Option<Patch>,
    timeout: Duration,
}

pub enum Event {
    /// A request reaches its server. Its task gets the reply so much later, unless it has been given an error.
    Arrive {
        request: Request,
        sent: Time,
        lacks_rules: bool,
        reply_to: Option<(u64, Time)>,
    },
    Reply(u64, Reply),
    HookTimesOut(u64),
    Wake,
    Watch,
    Start,
}

/// The servers as one task reaches them. A task has one request under way at a time.
pub struct Line {
    now: Rc<Cell<Now>>,
    request: RefCell<Option<Request>>,
    reply: RefCell<Option<Reply>>,
}

impl Line {
    async fn ask(&self, request: Request) -> Reply {
        self.request.replace(Some(request));
        std::future::poll_fn(|_| self.reply.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl Servers for Line {
    fn now(&self) -> Now {
        self.now.get()
    }

    async fn get_pod(&self, side: Side, pod: &PodId, timeout: Duration) -> Reply {
        self.ask(Request { side, name: pod.name.clone(), patch: None, timeout }).await
    }

    async fn patch_status(
        &self,
        side: Side,
        pod: &PodId,
        patch: Patch,
        timeout: Duration,
    ) -> Result<Bytes, ApiError> {
        self.ask(Request { side, name: pod.name.clone(), patch: Some(patch), timeout })
            .await
            .map(Option::unwrap)
    }

    async fn claim_virtual_name(&self, _: &str, _: &str) -> Result<Option<String>, ApiError> {
        unreachable!("the simulated pods have no claims")
    }

    async fn touch_node(&self, _: &str, _: &str) -> Result<(), ApiError> {
        unreachable!("the simulation has no Nodes")
    }

    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId> {
        vec![virtual_pod.clone()]
    }
}

struct Task {
    work: LocalBoxFuture<'static, HookResult>,
    line: Rc<Line>,
    /// What vcluster does next, if it still waits for this task.
    after: Option<AfterHook>,
}

#[derive(Default)]
pub struct Plugin {
    /// `None` while its process does not run.
    pub hooks: Option<Rc<Hooks>>,
    pub has_fallback: bool,
    pub links: PerSide<Link>,
    pub watches: Watches,
    starts_at: Time,
    tasks: BTreeMap<u64, Task>,
    clock: Option<Rc<Cell<Now>>>,
    wake_at: Time,
}

impl World {
    /// What the old process has sent still arrives.
    pub fn replace_plugin(&mut self, takes: Time) {
        let plugin = &mut self.plugin;
        (plugin.hooks, plugin.watches, plugin.wake_at) = (None, Watches::default(), 0);
        plugin.starts_at = plugin.starts_at.max(self.now + takes);
        for after in std::mem::take(&mut plugin.tasks).into_values().filter_map(|task| task.after) {
            self.hook_failed(&after);
        }
        self.checker.plugin_forgot(self.now);
        self.hinder_plugin(None, takes + 100);
        self.lasts_for(takes);
        self.after(takes, Step::Plugin(Event::Start));
    }

    /// For one pod, or for all.
    pub fn hinder_plugin(&mut self, slot: Option<usize>, lasts: Time) {
        for slot in slot.map_or(0..SLOTS, |slot| slot..slot + 1) {
            let until = &mut self.checker.plugin_hindered_until[slot];
            *until = (self.now + lasts).max(*until);
        }
    }

    pub fn run_plugin(&mut self, event: Event) -> Verdict {
        match event {
            Event::Start if self.now < self.plugin.starts_at || self.plugin.hooks.is_some() => {}
            Event::Start => {
                self.log(|| "the plugin starts".to_owned());
                let surroundings = Surroundings::new(
                    crate::leadership::RecordedRules::of(Some(&configured_rules())),
                    OWN_POD,
                );
                let writer = writer::Writer::new(
                    self.plugin.has_fallback,
                    surroundings,
                    Rate::new(20, 5),
                    self.rng.fork(),
                );
                writer.backlog.lock().vcluster_is_starting = !self.controllers_run();
                self.plugin.hooks = Some(Rc::new(Hooks::new(writer, false)));
                self.inform_plugin();
            }
            Event::Arrive { request, sent, lacks_rules, reply_to } => {
                let reply = if sent < self.down_until[request.side] {
                    Err(error(request.side, Verb::Get, unreachable()))
                } else {
                    self.checker.write_lacks_rules = lacks_rules;
                    let reply = self.serve(&request)?;
                    self.checker.write_lacks_rules = false;
                    reply
                };
                if let Some((task, delay)) = reply_to {
                    self.after(delay, Step::Plugin(Event::Reply(task, reply)));
                }
            }
            Event::Reply(id, reply) => {
                if let Some(task) = self.plugin.tasks.get(&id) {
                    task.line.reply.replace(Some(reply));
                    self.poll_task(id)?;
                }
            }
            Event::HookTimesOut(id) => {
                if let Some(after) = self.plugin.tasks.get_mut(&id).and_then(|task| task.after.take()) {
                    self.checker.counts.note("writes that outlasted their hook");
                    self.hook_returned(after, Ok(None))?;
                }
            }
            Event::Wake => {}
            Event::Watch => self.run_plugin_watches(),
        }
        self.take_due_turns()
    }

    fn serve(&mut self, Request { side, name, patch, .. }: &Request) -> Result<Reply, String> {
        let Some(patch) = patch else {
            return Ok(Ok(self.servers[*side].get(name).map(|stored| stored.json.clone())));
        };
        let stored = self.patch(Writer::Plugin, *side, name, patch)?;
        Ok(stored
            .map(|stored| Some(stored.json.clone()))
            .map_err(|refusal| error(*side, Verb::JsonPatch, refused(refusal))))
    }

    pub fn take_due_turns(&mut self) -> Verdict {
        let (Some(hooks), now) = (self.plugin.hooks.clone(), self.instant()) else { return Ok(()) };
        while let Some(turn) = { hooks.writer.backlog.lock().take_due(now) } {
            self.checker.counts.note("turns of the fallback");
            self.start_task(None, async |hooks, line| {
                hooks.writer.catch_up(turn, line).await;
                Ok(None)
            })?;
        }
        let Some(due) = hooks.writer.backlog.lock().next_due(now) else { return Ok(()) };
        let at = self.now + due.saturating_duration_since(now).as_millis() as Time + 1;
        if self.plugin.wake_at <= self.now || at < self.plugin.wake_at {
            self.plugin.wake_at = at;
            self.after(at - self.now, Step::Plugin(Event::Wake));
        }
        Ok(())
    }

    pub fn start_task(
        &mut self,
        after: Option<AfterHook>,
        work: impl AsyncFnOnce(&Hooks, &Line) -> HookResult + 'static,
    ) -> Verdict {
        let Some(hooks) = self.plugin.hooks.clone() else {
            after.iter().for_each(|after| self.hook_failed(after));
            return Ok(());
        };
        let now = self.clock();
        let now = self.plugin.clock.get_or_insert_with(|| Rc::new(Cell::new(now))).clone();
        let line = Rc::new(Line { now, request: None.into(), reply: None.into() });
        let own_line = line.clone();
        let work = Box::pin(async move { work(&hooks, &own_line).await });
        self.steps += 1;
        let (id, is_hook) = (self.steps, after.is_some());
        self.plugin.tasks.insert(id, Task { work, line, after });
        self.poll_task(id)?;
        if is_hook && self.plugin.tasks.contains_key(&id) {
            self.after(HOOK_PATIENCE, Step::Plugin(Event::HookTimesOut(id)));
        }
        Ok(())
    }

    fn poll_task(&mut self, id: u64) -> Verdict {
        let now = self.clock();
        let task = self.plugin.tasks.get_mut(&id).unwrap();
        task.line.now.set(now);
        match task.work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => match self.plugin.tasks.remove(&id).unwrap().after {
                Some(after) => self.hook_returned(after, result),
                None => Ok(()),
            },
            Poll::Pending => {
                let request = task.line.request.take().unwrap();
                self.send_for_plugin(id, request)
            }
        }
    }

    fn send_for_plugin(&mut self, task: u64, request: Request) -> Verdict {
        let (side, sent, deadline) = (request.side, self.now, request.timeout.as_millis() as Time);
        let lacks_rules = request.patch.is_some() && self.check_plugins_write_start()?;
        // A write that was planned beside a stock replica may land after that has gone.
        if request.patch.is_some() && self.stock_replica_may_run() {
            self.checker
                .beside_stock
                .extend(self.servers[Side::Virtual].pod(&request.name).map(|v| v.uid.clone()));
        }
        let written = request.patch.as_ref().map(|_| request.name.as_str());
        let fate = self.plugin.links[side].fate(written, self.now, &mut self.rng);
        let took = fate.there + fate.back;
        let failure = if took > deadline { Some(Failure::TimedOut) } else { fate.failure };
        if failure.is_some() || took > 100 || !self.is_up(side) {
            self.hinder_plugin(NAMES.iter().position(|name| *name == request.name), took.min(deadline));
        }
        let reply_to = failure.is_none().then_some((task, fate.back));
        if let Some(failure) = failure {
            self.log(|| format!("the plugin's request for {side} {} will fail", request.name));
            let reply = Err(error(side, Verb::JsonPatch, failure));
            self.after(took.min(deadline), Step::Plugin(Event::Reply(task, reply)));
        }
        if fate.reaches_server {
            self.after(fate.there, Step::Plugin(Event::Arrive { request, sent, lacks_rules, reply_to }));
        }
        Ok(())
    }
}
