//! Requests and connections between the replicas and the servers, with what faults do to them.

use std::{rc::Rc, time::Duration};

use super::{
    actors::is_control_plane,
    checker::{Verdict, Writer},
    model::{Pod, Refusal, Stored},
    world::{ProcessId, Step, Time, World},
};
use crate::{
    controller::{Effect, Input, WatchId},
    leadership::{LeaseRequest, PROBE_TIMEOUT},
    sync::{
        ApiError, Failure, Side, Verb,
        engine::PluginInfo,
        plan::Patch,
        pod::{self, FIELD_MANAGER},
        watch::{self, Frame},
    },
};

/// A server may give fewer items than were asked for. Small pages make lists last.
const PAGE_SIZE: usize = 2;

pub struct Request {
    from: ProcessId,
    side: Side,
    sent: Time,
    what: What,
}

enum What {
    /// The server acts on the request, and the reply takes so long.
    Answered(Effect, Time),
    /// The server acts on the request, and the replica has been given an error.
    UnansweredWrite {
        pod: String,
        patch: Patch,
    },
    UnansweredLease(LeaseRequest),
    Connect(WatchId, watch::Request, u64),
}

pub struct Connection {
    pub number: u64,
    silence_limit: Time,
    /// Nothing more arrives on this connection.
    dead: bool,
    lag: Time,
    /// How long the server takes to send one event.
    pace: Time,
    last_sent: Time,
    last_delivery: Time,
    /// What a watch has been sent, and when the server ends it.
    watching: Option<(u64, Time)>,
}

pub fn error(side: Side, verb: Verb, failure: Failure) -> ApiError {
    ApiError::new(side, "", verb, "", failure)
}

pub fn status(code: u16, from_admission: bool) -> Failure {
    let retry_after = (code == 429).then_some(Duration::from_secs(if from_admission { 8 } else { 1 }));
    Failure::Status { code, message: String::new(), invalid_fields: Vec::new(), retry_after, from_admission }
}

pub fn refused(refusal: Refusal) -> Failure {
    let mut failure = status(refusal.code(), false);
    if let (Refusal::OtherUid, Failure::Status { invalid_fields, .. }) = (refusal, &mut failure) {
        invalid_fields.push("metadata.uid".to_owned());
    }
    failure
}

pub fn unreachable() -> Failure {
    Failure::Unreachable(String::new())
}

fn selects(watch: WatchId, pod: &Pod) -> bool {
    match watch {
        WatchId::Pods(_) => !is_control_plane(pod),
        WatchId::ControlPlane => is_control_plane(pod),
    }
}

fn decode(stored: &Stored) -> Box<pod::Pod> {
    Box::new(pod::Pod::decode(&stored.json).unwrap())
}

/// The input that answers a request with a failure.
fn failed(effect: Effect, side: Side, failure: Failure) -> Input {
    match effect {
        Effect::Write(write) => Input::Written(write, Err(error(side, Verb::JsonPatch, failure))),
        Effect::Read(read) => Input::Read(read, Err(error(side, Verb::Get, failure))),
        Effect::Probe(probe) => match error(side, Verb::Get, failure) {
            error if matches!(error.code(), Some(403 | 404)) => Input::Probed(probe, Ok(None)),
            error => Input::Probed(probe, Err(error)),
        },
        Effect::Lease(_) => Input::Lease(Err(error(side, Verb::Update, failure))),
        Effect::ReadScale => Input::ScaleRead(None),
        _ => unreachable!("the simulated pods have no claims"),
    }
}

impl World {
    pub fn send(&mut self, from: ProcessId, effect: Effect) -> Verdict {
        let (side, deadline) = match &effect {
            Effect::Connect(watch, request) => return self.connect(from, *watch, request.clone()),
            Effect::Write(write) => {
                self.check_write_start(from.0, write)?;
                (write.side, write.deadline.as_millis() as Time)
            }
            Effect::Read(read) => (read.side, 10_000),
            Effect::Probe(_) => (Side::Virtual, PROBE_TIMEOUT.as_millis() as Time),
            _ => (Side::Host, 4000),
        };
        let written = match &effect {
            Effect::Write(write) => Some(write.key.name.as_str()),
            _ => None,
        };
        let fate = self.processes[from.0].links[side].fate(written, self.now, &mut self.rng);
        let sent = self.now;
        let (failure, delay, acts) = match fate.failure {
            _ if fate.there + fate.back > deadline => (Failure::TimedOut, deadline, fate.reaches_server),
            Some(failure) => (failure, fate.there + fate.back, fate.reaches_server),
            None => {
                let what = What::Answered(effect, fate.back);
                self.after(fate.there, Step::Arrive(Box::new(Request { from, side, sent, what })));
                return Ok(());
            }
        };
        let unanswered = match &effect {
            Effect::Write(write) => {
                Some(What::UnansweredWrite { pod: write.target().id.name.clone(), patch: write.patch() })
            }
            Effect::Lease(request) => Some(What::UnansweredLease(request.clone())),
            _ => None,
        };
        if let Some(what) = unanswered.filter(|_| acts) {
            self.after(fate.there, Step::Arrive(Box::new(Request { from, side, sent, what })));
        }
        if !matches!(effect, Effect::Lease(_)) {
            self.log(|| {
                format!(
                    "r{}'s request to {side} will fail: {}",
                    from.0,
                    error(side, Verb::Get, failure.clone()).kind()
                )
            });
        }
        self.after(delay, Step::Deliver(from, Box::new(failed(effect, side, failure)), None));
        Ok(())
    }

    pub fn arrive(&mut self, Request { from, side, sent, what }: Request) -> Verdict {
        // No request outlives the server process that it was sent to.
        let is_down = sent < self.down_until[side];
        let (input, delay) = match what {
            What::Connect(watch, request, number) => {
                self.accept(from, watch, request, number, is_down);
                return Ok(());
            }
            What::Answered(effect, _) if is_down => (failed(effect, side, unreachable()), 1),
            What::Answered(effect, back) => (self.answer(from.0, side, effect)?, back),
            _ if is_down => return Ok(()),
            What::UnansweredWrite { pod, patch } => {
                return self.patch(Writer::Daemon(from.0), side, &pod, &patch).map(drop);
            }
            What::UnansweredLease(request) => {
                return self.answer(from.0, side, Effect::Lease(request)).map(drop);
            }
        };
        self.after(delay, Step::Deliver(from, Box::new(input), None));
        Ok(())
    }

    fn answer(&mut self, slot: usize, side: Side, effect: Effect) -> Result<Input, String> {
        let server = &mut self.servers[side];
        Ok(match effect {
            Effect::Write(write) => {
                match self.patch(Writer::Daemon(slot), side, &write.target().id.name, &write.patch())? {
                    Ok(stored) => Input::Written(write, Ok(decode(&stored))),
                    Err(refusal) => failed(Effect::Write(write), side, refused(refusal)),
                }
            }
            Effect::Read(read) => {
                let pod = server
                    .get(&read.pod.name)
                    .filter(|stored| stored.pod.uid == read.pod.uid)
                    .map(|stored| decode(stored));
                self.checker.counts.note("reads");
                self.log(|| {
                    format!(
                        "r{slot} reads {side} {}: {:?}",
                        read.pod.name,
                        pod.as_ref().map(|pod| pod.resource_version)
                    )
                });
                Input::Read(read, Ok(pod))
            }
            Effect::Probe(_) if !self.actors.plugin_answers => failed(effect, side, status(404, false)),
            Effect::Probe(probe) => Input::Probed(
                probe,
                Ok(Some(PluginInfo {
                    writes_in_step: true,
                    fallback: self.plugin.has_fallback,
                    virtual_scheduler: false,
                    rules_checksum: None,
                })),
            ),
            Effect::ReadScale => Input::ScaleRead(Some(1)),
            Effect::Lease(request) => Input::Lease(
                self.request_lease(request).map_err(|refusal| error(side, Verb::Update, refused(refusal))),
            ),
            _ => unreachable!("the simulated pods have no claims"),
        })
    }

    pub fn patch(
        &mut self,
        writer: Writer,
        side: Side,
        name: &str,
        patch: &Patch,
    ) -> Result<Result<Rc<Stored>, Refusal>, String> {
        let before = self.servers[side].get(name).cloned();
        let result = self.servers[side].patch_status(name, FIELD_MANAGER, &patch.0);
        match (&result, before) {
            (Ok(after), Some(before)) => {
                self.log(|| format!("{writer:?} writes {side} {}", super::actors::describe(&after.pod)));
                self.check_write(writer, side, &before.pod, &after.pod)?;
                self.changed(side, name);
            }
            (result, _) => {
                self.checker.counts.note("conflicts");
                self.log(|| {
                    format!("{writer:?}'s write to {side} {name} is refused: {:?}", result.as_ref().err())
                });
            }
        }
        Ok(result)
    }

    fn connect(&mut self, from: ProcessId, watch: WatchId, request: watch::Request) -> Verdict {
        let (side, number, sent) = (watch.side(), self.steps, self.now);
        let (header_limit, silence_limit) = request.timeouts();
        let fate = self.processes[from.0].links[side].fate(None, self.now, &mut self.rng);
        let connection = Connection {
            number,
            silence_limit: silence_limit.as_millis() as Time,
            dead: false,
            lag: fate.back,
            pace: fate.pace,
            last_sent: 0,
            last_delivery: sent,
            watching: None,
        };
        self.log(|| format!("r{} asks {watch:?} for {request:?}", from.0));
        self.processes[from.0].connections.insert(watch, connection);
        let header_limit = header_limit.as_millis() as Time;
        match fate.failure {
            _ if fate.there + fate.back > header_limit => {
                self.break_connection(from.0, watch, Failure::TimedOut, header_limit)
            }
            Some(failure) => self.break_connection(from.0, watch, failure, fate.there),
            None => self.after(
                fate.there,
                Step::Arrive(Box::new(Request {
                    from,
                    side,
                    sent,
                    what: What::Connect(watch, request, number),
                })),
            ),
        }
        Ok(())
    }

    fn accept(
        &mut self,
        from: ProcessId,
        watch: WatchId,
        request: watch::Request,
        number: u64,
        is_down: bool,
    ) {
        let (slot, now) = (from.0, self.now);
        let Some(connection) =
            self.processes[slot].connections.get_mut(&watch).filter(|open| open.number == number)
        else {
            return;
        };
        let server = &self.servers[watch.side()];
        match request {
            _ if is_down => self.break_connection(slot, watch, unreachable(), 1),
            watch::Request::Version => {
                let one_item = watch::Request::List { limit: 1, token: String::new() };
                self.accept(from, watch, one_item, number, is_down);
            }
            watch::Request::List { limit, token } => {
                match server.list(|pod| selects(watch, pod), PAGE_SIZE.min(limit as usize), &token) {
                    Ok(page) => {
                        self.push(slot, watch, Frame::Opened);
                        page.items
                            .iter()
                            .for_each(|item| self.push(slot, watch, Frame::Object(item.json.clone())));
                        self.push(slot, watch, Frame::PageEnd { version: page.revision, token: page.token });
                        self.close(slot, watch);
                    }
                    Err(refusal) => self.break_connection(slot, watch, refused(refusal), 1),
                }
            }
            watch::Request::Watch { from: version, seconds } => {
                let expired = server.changes_after(version).err();
                connection.watching = Some((version, now + seconds * 1000));
                self.push(slot, watch, Frame::Opened);
                if let Some(refusal) = expired {
                    self.checker.counts.note("expired watches");
                    return self.break_connection(slot, watch, refused(refusal), 1);
                }
                self.send_changes(slot, watch);
                self.after(seconds * 1000, Step::WatchTimeout(from, watch, number));
            }
        }
    }

    /// Sends a watch what it has not had, for as long as the server keeps it open.
    pub fn send_changes(&mut self, slot: usize, watch: WatchId) {
        let Some(open) = self.processes[slot].connections.get_mut(&watch).filter(|open| !open.dead) else {
            return;
        };
        let Some((version, ends)) = &mut open.watching else { return };
        let mut frames = Vec::new();
        for stored in self.servers[watch.side()].changes_since(*version) {
            if selects(watch, &stored.pod) {
                if open.last_sent.max(self.now) + open.pace >= *ends {
                    break;
                }
                open.last_sent = open.last_sent.max(self.now) + open.pace;
                let frame = if stored.deleted { Frame::Deleted } else { Frame::Object };
                frames.push((open.last_sent - self.now, frame(stored.json.clone())));
            }
            *version = stored.pod.version;
        }
        frames.into_iter().for_each(|(delay, frame)| self.push_after(slot, watch, frame, delay));
    }

    pub fn end_watch(&mut self, from: ProcessId, watch: WatchId, number: u64) {
        let open = self.processes[from.0].connections.get(&watch).filter(|open| open.number == number);
        let Some((version, _)) = open.and_then(|open| open.watching) else { return };
        // Servers send no bookmark on a watch that is too short for one.
        if open.is_some_and(|open| open.silence_limit > 10_000) {
            let bookmark = format!(r#"{{"metadata":{{"resourceVersion":"{version}"}}}}"#);
            self.push(from.0, watch, Frame::Bookmark(bookmark.into()));
        }
        self.push(from.0, watch, Frame::WatchEnd);
        self.close(from.0, watch);
    }

    /// The connection stays open and carries no further byte, until the replica gives up on it.
    pub fn silence(&mut self, slot: usize, watch: WatchId) {
        let Some(open) = self.processes[slot].connections.get(&watch) else { return };
        let delay = (open.last_delivery + open.silence_limit).saturating_sub(self.now + open.lag);
        self.break_connection(slot, watch, Failure::TimedOut, delay);
    }

    pub fn break_connection(&mut self, slot: usize, watch: WatchId, failure: Failure, delay: Time) {
        self.push_after(slot, watch, Frame::Failed(error(watch.side(), Verb::Watch, failure)), delay);
        self.close(slot, watch);
    }

    pub fn delay_connection(&mut self, slot: usize, watch: WatchId, lag: Time) {
        self.processes[slot].connections.entry(watch).and_modify(|open| open.lag = lag);
    }

    fn close(&mut self, slot: usize, watch: WatchId) {
        self.processes[slot].connections.entry(watch).and_modify(|open| open.dead = true);
    }

    fn push(&mut self, slot: usize, watch: WatchId, frame: Frame) {
        self.push_after(slot, watch, frame, 0);
    }

    fn push_after(&mut self, slot: usize, watch: WatchId, frame: Frame, delay: Time) {
        let process = &mut self.processes[slot];
        let Some(open) = process.connections.get_mut(&watch).filter(|open| !open.dead) else { return };
        open.last_delivery = open.last_delivery.max(self.now + delay + open.lag);
        let step = Step::Deliver(process.id, Box::new(Input::Frame(watch, frame)), Some(open.number));
        let delay = open.last_delivery - self.now;
        self.after(delay, step);
    }

    pub fn frame_delivered(&mut self, slot: usize, watch: WatchId, frame: &Frame) {
        match frame {
            Frame::PageEnd { token, .. } if token.is_empty() && matches!(watch, WatchId::Pods(_)) => {
                self.processes[slot].has_listed[watch.side()] = true;
                self.checker.last_start = self.now;
            }
            Frame::Failed(error) => self.log(|| format!("r{slot}'s {watch:?} fails: {}", error.kind())),
            _ => {}
        }
    }
}
