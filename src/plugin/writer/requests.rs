//! The reads and the patch of one write.
//!
//! The daemon may write the same pods. That is safe, since each write names its target's version, and has a source
//! that is at least as new as whatever the target holds. So `catch_up` reads the target first, and the source second.

use std::time::{Duration, Instant};

use super::{DELAY, Writer};
use crate::{
    plugin::{backlog::Turn, servers::Servers},
    sync::{
        ApiError, Failure,
        plan::{Pair, Update, stranded},
        pod::{Digest, Pod, PodId, Side},
        retry,
    },
};

const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// In one turn. A conflict means that someone has just written the pod, and an invalid field takes a write or two.
const ATTEMPTS: u32 = 4;

/// How a write has ended, if not in an error.
#[derive(PartialEq)]
enum Outcome {
    Done,
    /// The virtual pod has changed, or a part of the status is still due.
    Again,
    Later(Duration),
}

impl Writer {
    /// Writes a first or final status from the host pod that vcluster has read, so never earlier than stock vcluster.
    pub async fn in_step(&self, mut pair: Pair, servers: &impl Servers) {
        let turn = (pair.virtual_pod.id.clone(), Side::Virtual);
        let write = async {
            for _ in 0..ATTEMPTS {
                match self.send(&mut pair, Side::Virtual, servers).await? {
                    Outcome::Again => {}
                    outcome => return Ok(outcome),
                }
                let Some(v) = self.read_virtual_pod(&turn.0, servers).await? else {
                    return Ok(Outcome::Done);
                };
                pair.virtual_pod = v;
                let newest = self.backlog.lock().known(&turn.0, servers.now().instant).newest[Side::Host];
                let is_superseded = !pair.host_gone && pair.host_pod.resource_version < newest;
                if is_superseded || !pair.needs_first_or_final_status() {
                    break;
                }
            }
            Ok(Outcome::Again)
        };
        let result = write.await;
        self.finish(turn, result, servers.now().instant);
    }

    /// vcluster is about to delete `v`. A Job counts a pod that is deleted before it has succeeded as failed, for good.
    pub async fn before_deletion(&self, v: &Pod, servers: &impl Servers) {
        let (turn, now) = ((v.id.clone(), Side::Virtual), servers.now().instant);
        let final_status = {
            let mut backlog = self.backlog.lock();
            if v.resource_version >= backlog.known(&v.id, now).newest[Side::Virtual] {
                backlog.saw_virtual_pod(v, now);
            }
            // A tenant's deletion need not wait for a write that has just failed.
            let is_worth_waiting = !v.is_terminating() || backlog.failures(&turn) == 0;
            backlog.known(&v.id, now).final_status().filter(|_| is_worth_waiting)
        };
        // vcluster's copy of the pod has lost its managedFields to the read hook.
        if let Some(h) = final_status
            && let Ok(Some(v)) = self.read_virtual_pod(&v.id, servers).await
        {
            let pair = self.backlog.lock().known(&v.id, now).pair(v, h, true);
            self.backlog.lock().begin(turn.clone());
            self.in_step(pair, servers).await;
        }
        // A finalizer may keep the pod after the deletion, and then it may be stranded, or lack its final status.
        let mut backlog = self.backlog.lock();
        if !backlog.known(&v.id, now).has_finished {
            backlog.note(turn, servers.now().instant + DELAY / 2);
            self.noted.notify_one();
        }
    }

    /// A turn from the backlog.
    pub async fn catch_up(&self, turn: Turn, servers: &impl Servers) {
        let mut result = Ok(Outcome::Again);
        for _ in 0..ATTEMPTS {
            if result == Ok(Outcome::Again) {
                result = self.read_and_send(&turn, servers).await;
            }
        }
        self.finish(turn, result, servers.now().instant);
    }

    fn finish(&self, turn: Turn, result: Result<Outcome, ApiError>, now: Instant) {
        let mut backlog = self.backlog.lock();
        let retry_after = match result {
            Ok(Outcome::Done) => None,
            Ok(Outcome::Again) => Some(Duration::ZERO),
            Ok(Outcome::Later(pause)) => Some(pause),
            Err(error) => {
                self.log.write_failed(turn.1, &turn.0, backlog.known(&turn.0, now).host_pod.as_ref(), &error);
                Some(error.retry_after().unwrap_or_default())
            }
        };
        backlog.finish(turn, retry_after, now);
        self.noted.notify_one();
    }

    async fn read_virtual_pod(&self, id: &PodId, servers: &impl Servers) -> Result<Option<Pod>, ApiError> {
        let stored =
            servers.get_pod(Side::Virtual, id, READ_TIMEOUT).await?.and_then(|json| Pod::decode(&json).ok());
        let v = stored.filter(|v| v.id == *id && !v.controlled_by_another);
        Ok(v.inspect(|v| self.backlog.lock().saw_virtual_pod(v, servers.now().instant)))
    }

    async fn read_host_pod(&self, id: &PodId, servers: &impl Servers) -> Result<Option<Pod>, ApiError> {
        let known = self.backlog.lock().known(id, servers.now().instant).host_pod.clone();
        for name in known.map_or_else(|| servers.host_pod_names(id), |known| vec![known]) {
            let stored = servers
                .get_pod(Side::Host, &name, READ_TIMEOUT)
                .await?
                .and_then(|json| Pod::decode(&json).ok());
            if let Some(h) = stored.filter(|h| h.belongs_to.as_ref() == Some(id)) {
                self.backlog.lock().saw_host_pod(id, &h, servers.now().instant);
                return Ok(Some(h));
            }
        }
        Ok(None)
    }

    async fn read_and_send(
        &self,
        &(ref id, side): &Turn,
        servers: &impl Servers,
    ) -> Result<Outcome, ApiError> {
        let mut h = if side == Side::Host { self.read_host_pod(id, servers).await? } else { None };
        let Some(v) = self.read_virtual_pod(id, servers).await? else { return Ok(Outcome::Done) };
        if side == Side::Virtual {
            h = self.read_host_pod(id, servers).await?;
        }
        let now = servers.now().instant;
        let mut pair = match h {
            Some(h) if h.controlled_by_another => return Ok(Outcome::Done),
            Some(h) => {
                let mut backlog = self.backlog.lock();
                let known = backlog.known(id, now);
                // vcluster will read this version soon, and a first status or new metadata must not come before that.
                let is_unread = h.resource_version > known.newest[Side::Host];
                let must_be_read = !v.has_started() || known.metadata_copy.has_missed(&h);
                if side == Side::Virtual && is_unread && must_be_read {
                    return Ok(Outcome::Done);
                }
                let pair = known.pair(v, h, false);
                if let Some(until) = known.metadata_copy.awaited_until(&pair, side, DELAY, now) {
                    return Ok(Outcome::Later(until - now));
                }
                pair
            }
            None if side == Side::Host => return Ok(Outcome::Done),
            None => {
                let final_status = self.backlog.lock().known(id, now).final_status();
                let Some(h) = final_status else { return self.end_if_stranded(&v, servers).await };
                self.backlog.lock().known(id, now).pair(v, h, true)
            }
        };
        self.send(&mut pair, side, servers).await
    }

    async fn end_if_stranded(&self, v: &Pod, servers: &impl Servers) -> Result<Outcome, ApiError> {
        let now = servers.now();
        if !self.has_fallback || stranded::from(v).is_none_or(|from| from > now.wall.as_second()) {
            return Ok(Outcome::Done);
        }
        // A daemon, or a watch that has yet to catch up, may bring the pod's true end.
        let watched_since = self.surroundings.lock().sees_finished_pods_since();
        if self.situation(now).1 || watched_since.is_none_or(|since| now.instant < since + DELAY) {
            return Ok(Outcome::Later(Duration::ZERO));
        }
        let history = self.backlog.lock().known(&v.id, now.instant).history.clone();
        let Some(update) = stranded::plan(v, &history, &self.storable.lock()[Side::Virtual]) else {
            return Ok(Outcome::Done);
        };
        let is_written = self.patch(Side::Virtual, &v.id, v, &update, servers).await?.is_some();
        if is_written {
            self.log.ended_stranded_pod(&v.id);
        }
        Ok(if is_written { Outcome::Done } else { Outcome::Again })
    }

    /// Makes the one write that `side` of the pair needs, if any.
    async fn send(&self, pair: &mut Pair, side: Side, servers: &impl Servers) -> Result<Outcome, ApiError> {
        // Status goes up without the claims that cannot be read now, rather than wait for them.
        let mut outcome = Ok(Outcome::Done);
        for claim in pair.unresolved_claims().into_iter().filter(|_| side == Side::Virtual) {
            match servers.claim_virtual_name(&pair.host_pod.id.namespace, &claim).await {
                Ok(name) => drop(pair.claims.insert(claim, name)),
                Err(error) => outcome = Err(error),
            }
        }
        let (id, now) = (pair.virtual_pod.id.clone(), servers.now());
        let Some(policy) = self.situation(now).0 else { return Ok(Outcome::Later(Duration::ZERO)) };
        let update = {
            let mut backlog = self.backlog.lock();
            let known = backlog.known(&id, now.instant);
            // A claim that has no virtual name yet is read again next time.
            known.claims.extend(pair.claims.clone().into_iter().filter(|(_, name)| name.is_some()));
            pair.history = known.history.clone();
            // What is left out for lack of the rules is due once they are back.
            if let Some((_, under)) = known.planned.as_mut().filter(|_| policy.rules.is_none()) {
                under.clone_from(&policy);
            }
            self.plan(pair, side, &policy, known)
        };
        let Some(update) = update else { return outcome };
        let stored = match self.patch(side, &id, pair.pod(side), &update, servers).await {
            Ok(Some(stored)) => stored,
            Ok(None) => return Ok(Outcome::Again),
            Err(error) if side == Side::Virtual => {
                return self.send_valid_part(pair, &update, error, servers).await;
            }
            Err(error) => return Err(error),
        };
        self.log.wrote(side, pair, &update, policy.rules.as_ref(), None);
        update.learn_fields(&stored.status, &mut self.storable.lock()[side]);
        *pair.pod_mut(side) = stored;
        // Admission control may rewrite a value, and would do so again.
        let leftover = policy.plan(pair, side, &self.storable.lock()[side]);
        let leftover = leftover.filter(|leftover| update.is_pin() || !leftover.is_pin());
        let no_op = leftover.map(|leftover| Digest::of((leftover.intent, pair.pod(side).resource_version)));
        self.backlog.lock().known(&id, now.instant).no_op[side] = no_op;
        outcome
    }

    /// One field that the virtual cluster's server calls invalid must not hold back the rest.
    async fn send_valid_part(
        &self,
        pair: &Pair,
        update: &Update,
        error: ApiError,
        servers: &impl Servers,
    ) -> Result<Outcome, ApiError> {
        let (v, invalid) = (&pair.virtual_pod, error.invalid_fields());
        if self.backlog.lock().known(&v.id, servers.now().instant).history.refuse(invalid, &update.wanted, v)
        {
            return Ok(Outcome::Again);
        }
        let valid_part = update.without(invalid, &v.status, &self.storable.lock()[Side::Virtual]);
        let Some(valid_part) = valid_part else { return Err(error) };
        self.patch(Side::Virtual, &v.id, v, &valid_part, servers).await?;
        Ok(Outcome::Again)
    }

    /// `None` if the pod has changed since it was read.
    async fn patch(
        &self,
        side: Side,
        id: &PodId,
        pod: &Pod,
        update: &Update,
        servers: &impl Servers,
    ) -> Result<Option<Pod>, ApiError> {
        let timeouts = self.backlog.lock().known(id, servers.now().instant).timeouts[side];
        let reply =
            servers.patch_status(side, &pod.id, update.patch(pod), retry::write_deadline(timeouts)).await;
        let has_timed_out = reply.as_ref().is_err_and(|error| error.failure == Failure::TimedOut);
        self.backlog.lock().known(id, servers.now().instant).timeouts[side] =
            if has_timed_out { timeouts + 1 } else { 0 };
        let stored = match reply {
            Err(error) if error.is_stale() => None,
            reply => Pod::decode(&reply?).ok(),
        };
        if let Some(v) = stored.as_ref().filter(|_| side == Side::Virtual) {
            self.backlog.lock().saw_virtual_pod(v, servers.now().instant);
        }
        Ok(stored)
    }
}
