//! The sync engine: pods and replies go in, requests come out. No I/O, locks or clock.
//!
//! ```text
//! watch event ─▶ cache ─▶ review ─▶ writer (up)   ─┬─ queue ─▶ decide ─▶ Action
//!                  ▲            └─▶ writer (down) ─┘                       │
//!                  └────────────────────── reply ◀─────────────────────────┘
//! ```

mod action;
mod authors;
pub mod cache;
mod decide;
mod events;
mod queue;
mod recheck;
mod refresh;
mod replies;
pub mod scan;
mod work;
mod write_state;
mod writer;

use std::{collections::BTreeSet, time::Instant};

use fastrand::Rng;

pub use action::{Action, ClaimRead, PodReport, Read, Write};

use self::{
    cache::{Cache, Key, State, Version},
    recheck::Rechecks,
    work::Work,
    writer::{Turn, Writer},
};
use crate::sync::{
    Now,
    plan::Rules,
    pod::{PerSide, Pod, PodId, Side},
    rate_limit::{Limiter, Rate},
    watch::{PodWatch, PodWatchers},
};

/// A long run of pods that need no request must not hold up the watches.
const TURNS_AT_ONCE: usize = 256;

/// Whether pods may be written now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permit {
    Denied,
    LogOnly,
    Granted {
        /// Another replica may have written until then.
        leading_since: Option<Instant>,
        /// Some host namespaces are not watched, so a host pod that is not seen may well exist.
        misses_namespaces: bool,
    },
}

/// What the engine reads but does not own.
pub struct Context<'a> {
    /// `None` if the fallback cannot know them. Then only what no rule affects is copied.
    pub rules: Option<&'a Rules>,
    pub watchers: &'a PodWatchers,
    /// Not so for a sole writer.
    pub beside_vcluster: bool,
    /// vcluster then makes a host pod only for a pod that has a node.
    pub virtual_scheduler: bool,
    pub permit: Permit,
    pub now: Now,
}

pub struct Engine {
    cache: Cache,
    /// By the side written to.
    writers: PerSide<Writer>,
    host_limiter: Limiter,
    rechecks: Rechecks,
    /// Cached pods that a server did not find. If a current watch has not deleted them, it has missed that.
    not_found: Vec<(PodWatch, PodId, Instant)>,
    /// What each server could not store when pairs were last settled.
    dropped_paths: PerSide<Vec<String>>,
    /// The pods whose host pod has finished and still exists, and that may yet need its status.
    final_statuses_due: BTreeSet<Key>,
    actions: Vec<Action>,
}

impl Engine {
    pub fn new(workers: u16, host_rate: Rate, rng: &mut Rng) -> Self {
        Self {
            cache: Cache::default(),
            writers: PerSide::new(|side| Writer::new(side, workers, rng.fork())),
            host_limiter: Limiter::new(host_rate),
            rechecks: Rechecks::default(),
            not_found: Vec::new(),
            dropped_paths: Default::default(),
            final_statuses_due: BTreeSet::new(),
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> impl Iterator<Item = Action> {
        self.actions.drain(..)
    }

    pub fn queue_depth(&self, side: Side) -> usize {
        self.writers[side].queue.depth()
    }

    /// Since when a server has let no write through, for lack of rights.
    pub fn denied_since(&self, now: Instant) -> Option<Instant> {
        Side::BOTH.into_iter().filter_map(|side| self.writers[side].denied_since(now)).min()
    }

    /// Whether a successor would have to replay the host's history from before now, to see how a pod ended.
    pub fn has_undelivered_ends(&self) -> bool {
        self.cache.has_last_statuses() || !self.final_statuses_due.is_empty()
    }

    fn put(&mut self, version: &Version, context: &Context) -> Key {
        let (side, id) = (version.watch.side(), version.id);
        let is_new_host = side == Side::Host && !version.deleted && self.cache.get(side, id).is_none();
        let put = self.cache.put(version, context.now);
        self.actions
            .extend(put.skip.map(|why| Action::Report(PodReport::Skipped { side, pod: id.clone(), why })));
        if is_new_host
            && let Some(record) = self.cache.record(&put.key).filter(|record| record.live_hosts() > 1)
        {
            let followed = record.cached(side).and_then(|cached| cached.id());
            self.actions.push(Action::Report(PodReport::DuplicateHost {
                key: put.key.clone(),
                host_pod: id.clone(),
                followed,
            }));
        }
        put.former.inspect(|former| self.review(former, None, context));
        put.key
    }

    /// Plans both directions after a change. `fresh` saves unpacking a pod that has just been put.
    fn review(&mut self, key: &Key, fresh: Option<(Side, Pod)>, context: &Context) {
        self.final_statuses_due.remove(key);
        let Some(record) = self.cache.record_mut(key) else {
            return Side::BOTH.into_iter().for_each(|side| self.writers[side].remove(key));
        };
        let now = context.now.wall.as_second();
        let state = record.state(fresh, context.beside_vcluster);
        if let State::Pair(pair) = &state {
            record.history.pair_changed(pair);
            authors::report_untraced(key, pair, context, &mut self.actions);
            authors::report_refusals(key, pair, &mut record.history, context, &mut self.actions);
        }
        match &state {
            State::Pair(pair) if !record.over_limits && pair.may_exceed_limits() => {
                let withheld = pair.withheld(context.rules);
                record.over_limits = withheld.hit_a_limit();
                self.actions.extend(
                    record
                        .over_limits
                        .then(|| Action::Report(PodReport::OverLimits { key: key.clone(), withheld })),
                );
            }
            // Noted when it shows and not on the reply, which can be lost.
            State::VirtualOnly(pod) if pod.status.is_finished() => {
                let ended =
                    self.writers[Side::Virtual].take_ending(key) && !pod.authors.someone_else_set_phase;
                self.actions.extend(ended.then(|| Action::Report(PodReport::StrandedPodEnded(key.clone()))));
            }
            _ => {}
        }
        let is_skipped = matches!(state, State::Skipped);
        let (has_finished, awaits_virtual_pod) =
            (record.has_finished_host_pod(), record.awaits_virtual_pod());
        let work = Work::of(state, now);
        let [needs_up, needs_down] =
            Side::BOTH.map(|side| self.writers[side].review(key, work.as_ref(), context));
        if has_finished && (needs_up || awaits_virtual_pod) {
            self.final_statuses_due.insert(key.clone());
        }
        let is_stranded = matches!(work, Some(Work::Stranded { .. }));
        if !needs_up && work.as_ref().and_then(Work::pair).is_some_and(|pair| pair.host_gone) {
            self.delivered_last_status(key, context);
        } else if !is_skipped && !is_stranded && !needs_up && !needs_down && self.cache.guest() == Some(key) {
            self.cache.dismiss_guest(false);
        }
    }

    fn delivered_last_status(&mut self, key: &Key, context: &Context) {
        self.cache.forget_last_status(key);
        self.review(key, None, context);
    }

    /// The permit or a watch has changed, so what waited for that is looked at again.
    pub fn resume(&mut self, context: &Context) {
        Side::BOTH.into_iter().for_each(|side| self.writers[side].queue.unpark_all());
        let decided =
            self.not_found.extract_if(.., |(watch, _, since)| context.watchers[*watch].is_caught_up(*since));
        let missed = decided.filter(|(watch, pod, _)| self.cache.get(watch.side(), pod).is_some());
        self.actions.extend(missed.map(|(watch, ..)| Action::Relist(watch)));
    }

    /// Starts what is due and has room, and returns when more will be.
    pub fn dispatch(&mut self, context: &Context) -> Option<Instant> {
        let now = context.now.instant;
        let more = Side::BOTH.map(|side| (0..TURNS_AT_ONCE).all(|_| self.next_turn(side, context)));
        let recheck_at = self.recheck(context);
        let host_at = Some(self.host_limiter.ready_at(now)).filter(|at| *at > now);
        let queue_wakes = Side::BOTH.into_iter().flat_map(|side| {
            let queue = &self.writers[side].queue;
            [queue.wake_at(now), host_at.filter(|_| queue.has_waiting())]
        });
        queue_wakes.chain([recheck_at, more.contains(&true).then_some(now)]).flatten().min()
    }

    /// Returns whether a pod had its turn.
    fn next_turn(&mut self, side: Side, context: &Context) -> bool {
        let (writer, now) = (&mut self.writers[side], context.now);
        let may_ask_host = self.host_limiter.ready_at(now.instant) <= now.instant;
        writer.queue.release_timers(now.instant);
        if side == Side::Host && !may_ask_host {
            return false;
        }
        let Some(key) = writer.queue.next(may_ask_host, now.instant) else { return false };
        let second = now.wall.as_second();
        let found = self.cache.record_mut(&key).and_then(|record| {
            let work = Work::of(record.state(None, context.beside_vcluster), second)?;
            Some((record, work))
        });
        let Some((record, work)) = found else {
            self.review(&key, None, context);
            return true;
        };
        // The tenant may have written while nobody led, and this turn may overwrite that.
        if let Some(pair) = work.pair().filter(|_| side == Side::Virtual) {
            authors::report_refusals(&key, pair, &mut record.history, context, &mut self.actions);
        }
        let is_last_status = side == Side::Virtual && work.pair().is_some_and(|pair| pair.host_gone);
        match writer.take_turn(&key, (record, work), may_ask_host, context, &mut self.actions) {
            Turn::Done if is_last_status => self.delivered_last_status(&key, context),
            Turn::Asked(Side::Host) => self.host_limiter.take(now.instant),
            _ => {}
        }
        true
    }
}
