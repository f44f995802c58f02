//! The sync engine: pods and replies go in, requests come out. No I/O, locks or clock.
//!
//! ```text
//! watch event ─▶ cache ─▶ review ─▶ outbox (up)   ─┬─ queue ─▶ decide ─▶ Action
//!                  ▲            └─▶ outbox (down) ─┘                       │
//!                  └────────────────────── reply ◀─────────────────────────┘
//! ```

mod action;
pub mod cache;
mod context;
mod decide;
mod inputs;
mod outbox;
pub mod queue;
mod recheck;
pub mod scan;
mod work;
mod write_state;

use std::time::Instant;

use fastrand::Rng;

pub use action::{Action, ClaimRead, Read, Write};
pub use context::{Context, Permit, PluginInfo};

use self::{
    cache::{Cache, EntryState, Key, PodVersion},
    outbox::{Outbox, TurnOutcome},
    recheck::Rechecks,
    work::Work,
};
use crate::sync::{
    Pair, PerSide, Pod, PodId, Side,
    health::{Report, story::Story},
    log::{self, about_pair, about_pod},
    plan::{self, History, MAX_CONDITIONS, MAX_TEXT_BYTES, refusals},
    rate_limit::{Limiter, Rate},
    watch::PodWatch,
};

/// A long run of pods that need no request must not hold up the watches.
const TURNS_AT_ONCE: usize = 256;

pub struct Engine {
    cache: Cache,
    /// By the side written to.
    outboxes: PerSide<Outbox>,
    host_limiter: Limiter,
    /// The side whose outbox last used the host's rate limit. The other comes first, so that neither can use it all.
    asked_host_last: Side,
    rechecks: Rechecks,
    /// Cached pods that a read did not find. A watch that catches up without deleting one has missed the deletion.
    not_found: Vec<(PodWatch, PodId, Instant)>,
    actions: Vec<Action>,
}

impl Engine {
    pub fn new(workers: u16, host_rate: Rate, rng: &mut Rng) -> Self {
        Self {
            cache: Cache::default(),
            outboxes: PerSide::from_fn(|side| Outbox::new(side, workers, rng.fork())),
            host_limiter: Limiter::new(host_rate),
            asked_host_last: Side::Host,
            rechecks: Rechecks::default(),
            not_found: Vec::new(),
            actions: Vec::new(),
        }
    }

    pub fn take_actions(&mut self) -> impl Iterator<Item = Action> {
        self.actions.drain(..)
    }

    pub fn queue_depths(&self) -> PerSide<usize> {
        PerSide::from_fn(|side| self.outboxes[side].queue.depth())
    }

    /// Whether a server lets no write through, for lack of rights.
    pub fn writes_lack_rights(&self, now: Instant) -> bool {
        self.outboxes.values().any(|outbox| outbox.lacks_rights(now))
    }

    fn put(&mut self, version: &PodVersion, context: &Context) -> Key {
        let side = version.watch.side();
        let id = version.id;
        let is_new_host = side == Side::Host && !version.deleted && self.cache.get(side, id).is_none();
        let put = self.cache.put(version, context.now);
        if is_new_host && let Some(entry) = self.cache.entry(&put.key).filter(|entry| entry.live_hosts() > 1)
        {
            let followed = entry.cached(side).and_then(|cached| cached.id()).map(|id| id.to_string());
            about_pod!(warn, put.key, Some(id), followed, "more than one host pod claims this pod");
        }
        if let Some(former) = &put.former {
            self.review(former, None, context);
        }
        put.key
    }

    /// Plans both directions after a change. `fresh` saves unpacking a pod that has just been put.
    fn review(&mut self, key: &Key, fresh: Option<(Side, Pod)>, context: &Context) {
        let Some(entry) = self.cache.entry_mut(key) else {
            return self.outboxes.values_mut().for_each(|outbox| outbox.remove(key));
        };
        let state = entry.state(fresh, context.beside_vcluster);
        tell_story(&state, &mut entry.story, context);
        if let EntryState::Pair(pair) = &state {
            entry.saw_host_pod_go = pair.host_gone;
            entry.history.pair_changed(&pair.virtual_pod, &pair.host_pod, pair.host_gone);
            entry.metadata_copy.observe(pair, context.patience_for_metadata(), context.now.instant);
            report_refusals(key, pair, &mut entry.history, context, &mut self.actions);
            if !entry.over_limits
                && let Some(withheld) = plan::withheld(pair, context.rules)
            {
                entry.over_limits = true;
                let (left_out, text_cut) = (withheld.over_limit, withheld.text_cut);
                let message = format!(
                    "this pod is over the limit of {MAX_CONDITIONS} conditions, or of {MAX_TEXT_BYTES} bytes for a reason or message"
                );
                about_pair!(warn, pair, left_out, text_cut, "{message}");
            }
        }
        // Reported when the cache shows the ended pod, and not on the write's reply, which can be lost.
        if let EntryState::VirtualOnly(pod) = &state
            && pod.status.is_finished()
            && self.outboxes[Side::Virtual].take_ending(key)
            && !pod.authors.someone_else_set_phase
        {
            log::ended_stranded_pod(key);
            self.actions.push(Action::Report(Report::StrandedPodEnded(key.clone())));
        }
        let work = Work::of(state, entry, context.now);
        let [needs_up, needs_down] =
            Side::BOTH.map(|side| self.outboxes[side].review(key, work.as_ref(), context));
        if let Some(pair) = work.as_ref().and_then(Work::pair) {
            entry.compared(pair, Side::Virtual, needs_up);
            entry.compared(pair, Side::Host, needs_down);
        }
        if !needs_up && work.as_ref().is_some_and(Work::is_final_status) {
            self.delivered_final_status(key, context);
        }
    }

    fn delivered_final_status(&mut self, key: &Key, context: &Context) {
        self.cache.forget_final_status(key);
        self.review(key, None, context);
    }

    /// Queues the parked pods again after the permit or a watch has changed, and relists a watch that missed a
    /// deletion.
    pub fn resume(&mut self, context: &Context) {
        self.outboxes.values_mut().for_each(|outbox| outbox.queue.unpark_all());
        let decided =
            self.not_found.extract_if(.., |(watch, _, since)| context.watchers[*watch].is_caught_up(*since));
        let missed = decided.filter(|(watch, pod, _)| self.cache.get(watch.side(), pod).is_some());
        self.actions.extend(missed.map(|(watch, ..)| Action::Relist(watch)));
    }

    /// Starts the requests that are due and have room, and returns when to call again.
    pub fn dispatch(&mut self, context: &Context) -> Option<Instant> {
        let now = context.now.instant;
        let sides = [self.asked_host_last.other(), self.asked_host_last];
        let more = sides.map(|side| (0..TURNS_AT_ONCE).all(|_| self.next_turn(side, context)));
        let Self { rechecks, cache, outboxes, host_limiter, actions, .. } = self;
        let recheck_at = rechecks.start_due(cache, outboxes, host_limiter, context, actions);
        let host_at = self.host_limiter.ready_at(now);
        let has_waiting = self.outboxes.values().any(|outbox| outbox.queue.has_waiting());
        let host_wake = (has_waiting && host_at > now).then_some(host_at);
        let queue_wakes = Side::BOTH.map(|side| self.outboxes[side].queue.wake_at(now));
        let at_once = more.contains(&true).then_some(now);
        queue_wakes.into_iter().chain([host_wake, recheck_at, at_once]).flatten().min()
    }

    /// Returns whether a pod had its turn.
    fn next_turn(&mut self, side: Side, context: &Context) -> bool {
        let outbox = &mut self.outboxes[side];
        let now = context.now;
        let may_ask_host = self.host_limiter.ready_at(now.instant) <= now.instant;
        outbox.queue.fire_timers(now.instant);
        if side == Side::Host && !may_ask_host {
            return false;
        }
        let Some(key) = outbox.queue.next(may_ask_host, now.instant) else { return false };
        let found = self.cache.entry_mut(&key).and_then(|entry| {
            let work = Work::of(entry.state(None, context.beside_vcluster), entry, now)?;
            Some((entry, work))
        });
        let Some((entry, work)) = found else {
            self.review(&key, None, context);
            return true;
        };
        // The tenant may have written a refused condition while no replica led, and this turn may overwrite it.
        if side == Side::Virtual
            && let Some(pair) = work.pair()
        {
            report_refusals(&key, pair, &mut entry.history, context, &mut self.actions);
        }
        let is_final_status = side == Side::Virtual && work.is_final_status();
        match outbox.take_turn(&key, (entry, work), may_ask_host, context, &mut self.actions) {
            TurnOutcome::Done if is_final_status => self.delivered_final_status(&key, context),
            TurnOutcome::Asked(Side::Host) => {
                self.host_limiter.take(now.instant);
                self.asked_host_last = side;
            }
            _ => {}
        }
        true
    }
}

/// Only the leader reports, so that the tenant gets one Event however many replicas run.
fn report_refusals(
    key: &Key,
    pair: &Pair,
    history: &mut History,
    context: &Context,
    actions: &mut Vec<Action>,
) {
    if !matches!(context.permit, Permit::Granted { .. }) {
        return;
    }
    let refusals = refusals::take_new(pair, Some(context.rules), history);
    if !refusals.is_empty() {
        log::refused(pair, &refusals);
        let types = refusals.into_iter().map(|refusal| refusal.type_).collect();
        actions.push(Action::Report(Report::ConditionsRefused(key.clone(), types)));
    }
}

fn tell_story(state: &EntryState, story: &mut Story, context: &Context) {
    let (v, pair) = match state {
        EntryState::Pair(pair) => (&pair.virtual_pod, Some(&**pair)),
        EntryState::VirtualOnly(v) => (&**v, None),
        _ => return,
    };
    let may_write = matches!(context.permit, Permit::Granted { .. });
    let now = context.now.wall.as_second();
    let before = *story;
    story.advance(v, pair, may_write, now);
    if context.leads {
        story.log_since(before, v, pair, context.rules, now);
    }
}
