//! What goes wrong, and when.

use fastrand::Rng;

use super::{
    actors::{Act, SLOTS},
    model::Server,
    network::{status, unreachable},
    world::{BUSY_UNTIL, Step, Time, World},
};
use crate::{
    controller::{Input, WatchId},
    sync::{Failure, Side, watch::PodWatch},
};

/// Longer than a watch takes to notice silence. These servers would soon pass their old version again,
/// which hides a faster restore.
const RESTORE_TAKES: Time = 30_000;
/// Less than the time by which a watch may be overdue.
const LONGEST_LAG: Time = 2000;
/// A silent watch, or a Lease that runs out and a relist.
const DAEMONS_RECOVER_IN: Time = 30_000;
const NEVER: Time = 3_600_000;

/// Whom a fault strikes.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    Leader,
    Standby,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    Lag,
    /// This many of ten requests get this answer.
    Refusals(u16, u8),
    LostReplies,
    Partition,
    /// Writes take up to twice their first deadline, as behind a webhook that hangs.
    SlowWrites,
    /// A webhook refuses the writes for one pod, and asks for a pause.
    Webhook(usize),
}

#[derive(Debug)]
pub enum Fault {
    Link(Target, Side, Trouble, Time),
    Silence(Target, Side),
    Cut(Target, Side),
    Pause(Target, Time),
    Crash(Target, Time),
    Sigterm(Target),
    /// All daemons stop for so long. An uninstall takes their rights away first.
    ScaleDown {
        lasts: Time,
        uninstall: bool,
    },
    /// The host's API server is away for so long, and vcluster's cache for longer.
    HostOutage(Time, Time),
    CacheLag(Side, Time),
    /// With its API and the plugin. A pause also deletes the host pods.
    VclusterDown {
        lasts: Time,
        pause: bool,
    },
    PluginKilled(Time),
    PluginLink(Side, Trouble, Time),
    Compact(Side),
    BackUp(Side, Time),
    Restore(Side, Backup),
    Restored(Side, Backup),
}

pub struct Backup(Box<Server>);

impl std::fmt::Debug for Backup {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "revision {}", self.0.revision)
    }
}

/// The path from one daemon, or the plugin, to one server.
#[derive(Default)]
pub struct Link {
    troubles: Vec<(Trouble, Time)>,
    /// Idle connections that went silent, each of which swallows one request.
    silent_connections: u8,
}

/// What will become of one request.
pub struct Fate {
    pub there: Time,
    pub back: Time,
    /// For a watch: how long the server takes over each event.
    pub pace: Time,
    pub failure: Option<Failure>,
    pub reaches_server: bool,
}

pub fn plan(world: &mut World) {
    let mut rng = world.rng.fork();
    let only_webhooks = rng.u8(..12) == 0;
    world.checker.only_first_pod_fails = only_webhooks;
    let mut at = 0;
    for _ in 0..rng.u8(2..=7) {
        // Faults come in clusters, since it is their overlaps that are hard.
        at = if at > 0 && rng.bool() { at + rng.u64(..4000) } else { rng.u64(2000..BUSY_UNTIL) }
            .min(BUSY_UNTIL);
        let target = rng.choice([Target::Leader, Target::Standby, Target::All]).unwrap();
        let (side, lasts) = (rng.choice(Side::BOTH).unwrap(), rng.u64(500..14_000));
        let trouble = match rng.u8(..7) {
            0 => Trouble::Lag,
            1 | 2 => Trouble::Refusals(
                rng.choice([403, 429, 429, 500, 503]).unwrap(),
                rng.choice([2, 5, 10]).unwrap(),
            ),
            3 => Trouble::LostReplies,
            4 => Trouble::Partition,
            5 => Trouble::SlowWrites,
            _ => Trouble::Webhook(rng.usize(..SLOTS)),
        };
        let fault = match rng.u8(..27) {
            _ if only_webhooks => {
                world.after(at, Step::Fault(Fault::PluginLink(side, Trouble::Webhook(0), lasts)));
                Fault::Link(Target::All, side, Trouble::Webhook(0), lasts)
            }
            0..=6 => Fault::Link(target, side, trouble, lasts),
            7 | 8 => Fault::Silence(target, side),
            9 => Fault::Cut(target, side),
            10 => Fault::Pause(target, 2 * lasts),
            11 => {
                world.after(at, Step::Act(Act::BeginRollout));
                continue;
            }
            12 => Fault::HostOutage(lasts / 2, rng.u64(..20_000)),
            13 => Fault::CacheLag(rng.choice([side, Side::Host]).unwrap(), lasts),
            14 => Fault::PluginKilled(lasts / 2),
            15 | 25 | 26 => Fault::PluginLink(side, trouble, lasts / 2),
            16 | 17 => Fault::Crash(target, lasts),
            18 | 19 => Fault::ScaleDown { lasts: 2 * lasts, uninstall: rng.bool() },
            20 => Fault::Sigterm(rng.choice([Target::Leader, target]).unwrap()),
            21 | 22 => Fault::VclusterDown { lasts, pause: rng.bool() },
            23 => Fault::Compact(side),
            _ => Fault::BackUp(side, lasts),
        };
        world.after(at, Step::Fault(fault));
    }
}

fn watches(side: Side) -> &'static [WatchId] {
    match side {
        Side::Virtual => &[WatchId::Pods(PodWatch::Virtual)],
        Side::Host => &[WatchId::Pods(PodWatch::Host(0)), WatchId::ControlPlane],
    }
}

impl World {
    fn slots(&self, target: Target) -> Vec<usize> {
        let leads = |slot: &usize| {
            self.processes[*slot].replica.as_ref().is_some_and(|replica| replica.leads(self.instant()))
        };
        let struck = |slot: &usize| match target {
            Target::Leader => leads(slot),
            Target::Standby => !leads(slot),
            Target::All => true,
        };
        (0..self.processes.len()).filter(struck).collect()
    }

    pub fn lasts_for(&mut self, time: Time) {
        self.calm_from = self.calm_from.max(self.now + time);
    }

    pub fn cut(&mut self, target: Target, side: Side) {
        for slot in self.slots(target) {
            watches(side).iter().for_each(|watch| self.break_connection(slot, *watch, unreachable(), 0));
        }
    }

    pub fn cause(&mut self, fault: Fault) {
        self.log(|| format!("FAULT {fault:?}"));
        let now = self.now;
        let lasts = match fault {
            Fault::Link(.., lasts) | Fault::Pause(_, lasts) | Fault::Crash(_, lasts) => Some(lasts),
            Fault::ScaleDown { lasts, .. }
            | Fault::VclusterDown { lasts, .. }
            | Fault::HostOutage(lasts, _) => Some(lasts),
            Fault::Restore(..) => Some(RESTORE_TAKES),
            Fault::Silence(..) | Fault::Cut(..) | Fault::Sigterm(_) | Fault::Compact(_) => Some(0),
            _ => None,
        };
        if let Some(lasts) = lasts {
            self.checker.daemons_hindered_until =
                self.checker.daemons_hindered_until.max(now + lasts + DAEMONS_RECOVER_IN);
        }
        match fault {
            Fault::Link(target, side, trouble, lasts) => {
                self.lasts_for(lasts + if trouble == Trouble::SlowWrites { 30_000 } else { 0 });
                if trouble == Trouble::Partition {
                    self.cut(target, side);
                }
                for slot in self.slots(target) {
                    self.processes[slot].links[side].troubles.push((trouble, now + lasts));
                    if trouble == Trouble::Lag {
                        self.unaware(slot, lasts + 25_000);
                        let lag = self.rng.u64(..LONGEST_LAG);
                        watches(side).iter().for_each(|watch| self.delay_connection(slot, *watch, lag));
                    }
                }
            }
            Fault::Silence(target, side) => {
                for slot in self.slots(target) {
                    self.unaware(slot, 26_000);
                    self.processes[slot].links[side].silent_connections = self.rng.u8(..3);
                    watches(side).iter().for_each(|watch| self.silence(slot, *watch));
                }
            }
            Fault::Cut(target, side) => self.cut(target, side),
            Fault::Pause(target, lasts) => {
                self.lasts_for(lasts);
                for slot in self.slots(target) {
                    self.unaware(slot, lasts + 1000);
                    let process = &mut self.processes[slot];
                    // Extending a pause would reorder the inputs that wait for its end.
                    process.paused_until =
                        if process.paused_until < now { now + lasts } else { process.paused_until };
                }
            }
            Fault::Crash(target, lasts) => {
                self.lasts_for(lasts);
                for slot in self.slots(target) {
                    self.kill(slot);
                    self.after(lasts, Step::Start(slot));
                }
            }
            Fault::Sigterm(target) => {
                self.lasts_for(7000);
                for slot in self.slots(target) {
                    self.after(0, Step::Deliver(self.processes[slot].id, Box::new(Input::Stop), None));
                }
            }
            Fault::ScaleDown { lasts, uninstall } => {
                self.lasts_for(lasts + 7000);
                self.scaled_down_until = now + lasts;
                for slot in 0..self.processes.len() {
                    let no_rights = (Trouble::Refusals(403, 10), now + lasts);
                    self.processes[slot].links[Side::Host].troubles.extend(uninstall.then_some(no_rights));
                    self.after(300, Step::Deliver(self.processes[slot].id, Box::new(Input::Stop), None));
                }
            }
            Fault::HostOutage(..) if !self.is_up(Side::Host) => {}
            Fault::HostOutage(lasts, lag) => {
                self.take_down(Side::Host, lasts);
                self.freeze_cache(Side::Host, lasts + lag);
            }
            Fault::CacheLag(side, lasts) => self.freeze_cache(side, lasts),
            Fault::VclusterDown { .. } if !self.is_up(Side::Virtual) => {}
            Fault::VclusterDown { lasts, pause } => {
                self.take_down(Side::Virtual, lasts);
                let controllers_start_in = lasts + self.rng.u64(..8000);
                self.restart_vcluster(lasts, controllers_start_in);
                if pause && self.is_up(Side::Host) {
                    self.delete_host_pods();
                }
            }
            Fault::PluginKilled(lasts) => self.replace_plugin(lasts),
            Fault::PluginLink(side, trouble, lasts) => {
                self.lasts_for(lasts + if trouble == Trouble::SlowWrites { 30_000 } else { 0 });
                self.plugin.links[side].troubles.push((trouble, now + lasts));
                self.inform_plugin();
            }
            Fault::Compact(side) => {
                self.servers[side].compact();
                self.cut(Target::Standby, side);
            }
            Fault::BackUp(side, until_restore) => {
                self.lasts_for(until_restore + RESTORE_TAKES);
                self.after(
                    until_restore,
                    Step::Fault(Fault::Restore(side, Backup(Box::new(self.servers[side].clone())))),
                );
            }
            Fault::Restore(side, _) if now <= self.down_until[side] => {}
            Fault::Restore(side, backup) => {
                self.take_down(side, RESTORE_TAKES);
                self.after(RESTORE_TAKES - 1, Step::Fault(Fault::Restored(side, backup)));
            }
            Fault::Restored(side, Backup(server)) => {
                self.mark_pods_as_restored();
                self.servers[side] = *server;
                self.restored(side);
            }
        }
    }

    fn take_down(&mut self, side: Side, lasts: Time) {
        self.down_until[side] = self.now + lasts;
        self.lasts_for(lasts);
        self.cut(Target::All, side);
        self.hinder_plugin(None, lasts);
        self.inform_plugin();
    }

    fn unaware(&mut self, slot: usize, lasts: Time) {
        let until = &mut self.processes[slot].unaware_until;
        *until = (self.now + lasts).max(*until);
    }
}

impl Link {
    pub fn is_partitioned(&self, now: Time) -> bool {
        self.troubles.iter().any(|(trouble, until)| *trouble == Trouble::Partition && now < *until)
    }

    /// `written` names the pod, if the request is a write.
    pub fn fate(&mut self, written: Option<&str>, now: Time, rng: &mut Rng) -> Fate {
        let mut fate =
            Fate { there: rng.u64(1..8), back: rng.u64(1..8), pace: 0, failure: None, reaches_server: true };
        self.troubles.retain(|(_, until)| now < *until);
        for (trouble, _) in &self.troubles {
            let refusal = match *trouble {
                Trouble::Refusals(code, of_ten) if rng.u8(..10) < of_ten => status(code, false),
                Trouble::Webhook(pod) if written == Some(super::actors::NAMES[pod]) => status(429, true),
                Trouble::Partition => unreachable(),
                Trouble::Lag => {
                    (fate.there, fate.back, fate.pace) =
                        (rng.u64(1..LONGEST_LAG), rng.u64(1..LONGEST_LAG), rng.u64(..400));
                    continue;
                }
                Trouble::LostReplies if rng.bool() => {
                    fate.failure.get_or_insert_with(unreachable);
                    continue;
                }
                Trouble::SlowWrites if written.is_some() => {
                    fate.there = rng.u64(5000..30_000);
                    continue;
                }
                _ => continue,
            };
            (fate.failure, fate.reaches_server) = (Some(refusal), false);
        }
        if let Some(left) = self.silent_connections.checked_sub(1) {
            // A timeout has all connections replaced.
            self.silent_connections = if rng.bool() { left } else { 0 };
            (fate.there, fate.reaches_server) = (NEVER, false);
        }
        fate
    }
}
