//! Turns plans into writes. Each is planned from the cache at the last moment, so changes coalesce.

use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::{
    Syncer, changelog,
    gate::Permit,
    lane::{Admission, Attempt},
    store::{Feed, Key, Store},
    turnstile::Costly,
};
use crate::{
    cluster::{ApiError, retry},
    plan::{Pair, Update},
    pod::{Pod, Side},
    report::{Mode, metrics::Outcome},
};

struct Write {
    side: Side,
    key: Key,
    pair: Pair,
    update: Update,
    attempt: Attempt,
    drifted_since: Option<Instant>,
    cost: Option<Costly>,
}

impl Write {
    fn target(&self) -> &Pod {
        self.pair.pod(self.side)
    }
}

enum Step {
    Write(Box<Write>, Permit),
    Reread,
    ReadClaims(Box<Pair>),
}

impl Step {
    fn cost(&self) -> Option<Costly> {
        match self {
            Self::Write(write, _) => write.cost,
            Self::ReadClaims(_) => Some(Costly::Claims),
            Self::Reread => None,
        }
    }
}

impl Syncer {
    /// Runs for ever.
    pub(super) async fn work(&self, side: Side) {
        let queue = &self.queues[side];
        loop {
            let key = queue.next().await;
            self.sync(side, &key).await;
            queue.done(&key);
            // A long run of pods that need no write must not hold up the watches.
            tokio::task::consume_budget().await;
        }
    }

    async fn sync(&self, side: Side, key: &Key) {
        let (queue, mut needs_turn, mut _entered) = (&self.queues[side], side == Side::Host, None);
        // After any wait, both the plan and the permit are made anew.
        while let Some(step) = self.next_step(side, key) {
            _entered = None;
            match step.cost().map(|work| self.turnstiles[side].enter(work)).transpose() {
                Ok(permit) => _entered = permit,
                Err(_) => return queue.push_at(key, Instant::now() + retry::BUSY.delay(0)),
            }
            if let Some(until) = queue.paused_until(Instant::now()) {
                sleep_until(until).await;
                continue;
            }
            if std::mem::take(&mut needs_turn) && self.host_limiter.turn().await {
                continue;
            }
            match step {
                Step::ReadClaims(pair) => self.read_claims(key, &pair).await,
                Step::Reread => return self.reread_outdated(side, key).await,
                Step::Write(write, permit) => return self.write(&write, permit).await,
            }
        }
    }

    fn next_step(&self, side: Side, key: &Key) -> Option<Step> {
        let (store, queue, now) = (&mut *self.store.lock(), &self.queues[side], Instant::now());
        let record = store.record(key)?;
        let pair = record.pair()?;
        if side == Side::Virtual && self.claims_are_due(key, record, &pair, now) {
            return Some(Step::ReadClaims(Box::new(pair)));
        }
        let Some(update) = pair.plan(side, &self.clusters.rules, &store.storable[side]) else {
            store.in_sync(side, key);
            return None;
        };
        let attempt = Attempt { intent: update.intent, version: pair.pod(side).resource_version };
        let lane = &record.lanes[side];
        let permit = self.gate.read().permit(record.feed(side)?, now);
        match (lane.admit(attempt, now), permit) {
            (Admission::Settled, _) if side == Side::Virtual => store.forget_last_status(key),
            (Admission::Settled, _) => {}
            (_, None) if self.mode() == Mode::DryRun => {
                changelog::would_write(side, &pair, &update);
                store.with_lane(side, key, |lane| lane.settle(attempt));
            }
            (_, None) => queue.park(key),
            (Admission::Wait(at), _) => queue.push_at(key, at),
            (Admission::Retry(at), _) => queue.retry_at(key, at),
            (Admission::Rival(at), _) => {
                self.warn_of_rival(side, &pair, &update);
                queue.push_at(key, at);
            }
            (Admission::Reread, _) => return Some(Step::Reread),
            (Admission::Write, Some(permit)) => {
                let costs = [
                    (record.is_huge(), Costly::Huge),
                    (update.subjects.is_empty(), Costly::Trial),
                    (lane.slow, Costly::Slow),
                ];
                let write = Write {
                    cost: costs.into_iter().find_map(|(applies, cost)| applies.then_some(cost)),
                    side,
                    key: key.clone(),
                    pair,
                    update,
                    attempt,
                    drifted_since: lane.drifted_since,
                };
                return Some(Step::Write(Box::new(write), permit));
            }
        }
        None
    }

    async fn write(&self, write: &Write, permit: Permit) {
        let Write { side, ref key, ref update, attempt, .. } = *write;
        let began = Instant::now();
        self.store.lock().with_lane(side, key, |lane| lane.begin(attempt, began));
        let error = match self.send(write, update, permit).await {
            Ok(stored) => return self.written(write, stored, began),
            Err(error) => error,
        };
        if error.is_stale() {
            self.store.lock().with_lane(side, key, |lane| lane.outdated(attempt, Instant::now()));
        } else if !self.write_the_valid_part(write, &error).await {
            return self.failed(write, error, began);
        }
        self.queues[side].push(key);
    }

    async fn send(&self, write: &Write, update: &Update, permit: Permit) -> Result<Pod, ApiError> {
        let (side, target) = (write.side, write.target());
        let limit = permit.until.map(|until| until.saturating_duration_since(Instant::now()));
        let result = self.clusters.api[side].patch_status(&target.id, update.patch(target), limit).await;
        let outcome = match &result {
            Ok(_) => Outcome::Success,
            Err(error) if error.is_stale() => Outcome::Conflict,
            Err(error) if error.is_refusal() => Outcome::Refused,
            Err(_) => Outcome::Error,
        };
        self.metrics.writes(side, outcome).inc();
        result
    }

    fn written(&self, write: &Write, stored: Pod, began: Instant) {
        let Write { side, ref key, ref pair, ref update, attempt, .. } = *write;
        let store = &mut *self.store.lock();
        self.queues[side].succeeded();
        write.drifted_since.inspect(|since| self.metrics.synced(side, since.elapsed()));
        changelog::wrote(side, pair, update, &self.clusters.rules, &self.repeats);
        store.with_lane(side, key, |lane| {
            lane.failure().inspect(|(error, _)| self.repeats.recovered(error));
            lane.wrote(attempt, began);
        });
        if stored.status != update.wanted || !update.unproven.is_empty() {
            self.learn(store, write, &stored);
        }
        if stored.resource_version == attempt.version {
            // Nothing was stored, so no event will follow.
            return self.review(store, key);
        }
        self.absorb(store, side, &write.target().id, attempt.version, Some(stored));
    }

    /// Compares what was sent with what was stored, so that the same write is not sent for ever.
    fn learn(&self, store: &mut Store, write: &Write, stored: &Pod) {
        let Write { side, ref key, ref update, .. } = *write;
        let storable = &mut store.storable[side];
        let lost = Update::between(&stored.status, update.wanted.clone(), storable);
        if lost.as_ref().is_none_or(|lost| lost.subjects.is_empty()) {
            update.unproven.iter().for_each(|path| storable.record(path, true));
            for path in lost.iter().flat_map(|lost| &lost.unproven) {
                storable.record(path, false);
                changelog::unstorable(side, path);
            }
        }

        let mut pair = write.pair.clone();
        pair.pod_mut(side).clone_from(stored);
        if let Some(leftover) = pair.plan(side, &self.clusters.rules, storable) {
            if self.repeats.is_first(format!("{side} rewrites {key}")) {
                let fields = leftover.describe();
                warn!(cluster = side.name(), pod = %key, fields, "the server stored something else than it was sent");
            }
            let leftover = Attempt { intent: leftover.intent, version: stored.resource_version };
            store.with_lane(side, key, |lane| lane.settle(leftover));
        }
    }

    /// Only upwards: the host takes nothing but conditions, and those stand or fall together.
    async fn write_the_valid_part(&self, write: &Write, error: &ApiError) -> bool {
        let Write { side, ref update, attempt, .. } = *write;
        if side == Side::Host || error.invalid_fields().is_empty() {
            return false;
        }
        let refuse = |record: &mut super::store::Record| {
            record.history.refuse(error.invalid_fields(), &update.wanted, write.target())
        };
        if self.store.lock().record_mut(&write.key).is_some_and(refuse) {
            warn!(pod = %write.key, error = error.to_string(), "leaving a refused field out of a container's status");
            return true;
        }
        let part =
            update.without(error.invalid_fields(), &write.target().status, &self.store.lock().storable[side]);
        let permit = self.gate.read().permit(Feed::Virtual, Instant::now());
        let (Some(part), Some(permit)) = (part, permit) else { return false };
        let Ok(stored) = self.send(write, &part, permit).await else { return false };
        let store = &mut *self.store.lock();
        let lost = Update::between(&stored.status, part.wanted, &store.storable[side]);
        self.absorb(store, side, &write.target().id, attempt.version, Some(stored));
        lost.is_none_or(|lost| lost.subjects.is_empty())
    }

    fn failed(&self, write: &Write, error: ApiError, began: Instant) {
        let Write { side, ref key, attempt, .. } = *write;
        let now = Instant::now();
        let pause = error.retry_after().filter(|_| error.is_overload());
        self.queues[side].failed(pause.map(|pause| now + pause));
        // Anything but a verdict on this very pod is one problem, however many pods it stops.
        let pod_specific = error.is_refusal() && !error.is_denied();
        if self.repeats.is_first(if pod_specific { format!("{} {key}", error.kind()) } else { error.kind() })
        {
            warn!(cluster = side.name(), pod = %key, error = error.to_string(), "cannot write pod status; retrying");
        }
        // Not queued now: in a long queue its backoff would pass unseen, and with it the limit on retries.
        let retry_at = self.store.lock().with_lane(side, key, |lane| lane.failed(attempt, error, began, now));
        retry_at.inspect(|at| self.queues[side].retry_at(key, *at));
    }
}
