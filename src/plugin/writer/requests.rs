//! The reads and the patch of one write.
//!
//! The daemon may write the same pods. That is safe, since each write names its target's version, and has a source
//! that is at least as new as whatever the target holds. So `catch_up` reads the target first, and the source second.

use std::time::{Duration, Instant};

use super::{DELAY, WRITE_PATIENCE, Writer};
use crate::{
    plugin::{backlog::Turn, servers::Servers},
    sync::{
        ApiError, Pair, PerSide, Pod, PodId, Side,
        engine::cache::Key,
        log,
        plan::{Update, claims, stranded},
        pod::Digest,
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

async fn get_pod(side: Side, id: &PodId, servers: &impl Servers) -> Result<Option<Pod>, ApiError> {
    let json = servers.get_pod(side, id, READ_TIMEOUT).await?;
    Ok(json.and_then(|json| Pod::decode(&json).ok()))
}

impl Writer {
    /// Writes a first or final status from the host pod that vcluster has read, so never earlier than stock vcluster.
    pub async fn in_step(&self, mut pair: Pair, servers: &impl Servers) {
        let id = &Key::new(pair.virtual_pod.id.clone());
        let until = servers.now().instant + WRITE_PATIENCE;
        let mut attempts = 0;
        let write = async {
            while attempts < ATTEMPTS {
                match self.send(id, &mut pair, Side::Virtual, servers).await? {
                    Outcome::Again => {}
                    outcome => return Ok(outcome),
                }
                let Some(v) = self.read_virtual_pod(id, servers).await? else { return Ok(Outcome::Done) };
                // Before a deletion no later turn comes, so lost races do not count while vcluster waits.
                let has_lost_race = v.resource_version != pair.virtual_pod.resource_version;
                if !(has_lost_race && pair.host_gone && servers.now().instant < until) {
                    attempts += 1;
                }
                pair.virtual_pod = v;
                let is_superseded = pair.host_pod.resource_version < self.known(id).newest[Side::Host];
                if (is_superseded && !pair.host_gone) || !pair.needs_first_or_final_status() {
                    break;
                }
            }
            Ok(Outcome::Again)
        };
        self.finish(id, Side::Virtual, write.await, servers.now().instant);
    }

    /// vcluster is about to delete `v`. A Job counts a pod that is deleted before it has succeeded as failed, for good.
    pub async fn before_deletion(&self, v: &Pod, servers: &impl Servers) {
        let id = &Key::new(v.id.clone());
        if v.resource_version >= self.known(id).newest[Side::Virtual] {
            self.known(id).saw_virtual_pod(v);
        }
        // A tenant's deletion need not wait for a write that has failed before.
        let is_worth_waiting = !v.is_terminating() || !self.known(id).final_status_has_failed;
        let final_status = self.known(id).final_status().filter(|_| is_worth_waiting);
        // vcluster's copy of the pod has lost its managedFields to the read hook.
        if let Some(h) = final_status
            && let Ok(Some(v)) = self.read_virtual_pod(id, servers).await
        {
            let pair = self.known(id).pair(v, h, true);
            self.in_step(pair, servers).await;
        }
        // A finalizer may keep the pod after the deletion, and then it may be stranded, or lack its final status.
        if !self.known(id).has_finished {
            self.note(id, Side::Virtual, servers.now().instant + DELAY / 2);
        }
    }

    /// A turn from the backlog.
    pub async fn catch_up(&self, turn: Turn, servers: &impl Servers) {
        let mut result = Ok(Outcome::Again);
        for _ in 0..ATTEMPTS {
            if result == Ok(Outcome::Again) {
                result = self.read_and_send(&turn.0, turn.1, servers).await;
            }
        }
        self.backlog.lock().queue.done(&turn);
        self.finish(&turn.0, turn.1, result, servers.now().instant);
    }

    fn finish(&self, id: &Key, side: Side, result: Result<Outcome, ApiError>, now: Instant) {
        let least_pause = match result {
            Ok(Outcome::Done) => return self.known(id).failures[side] = 0,
            Ok(Outcome::Again) => Duration::ZERO,
            Ok(Outcome::Later(pause)) => pause,
            Err(error) => {
                log::write_failed(side, id, self.known(id).host_pod.as_ref(), &error);
                self.known(id).final_status_has_failed |= side == Side::Virtual;
                error.retry_after().unwrap_or_default()
            }
        };
        let earlier = self.known(id).failures[side];
        self.known(id).failures[side] = earlier.saturating_add(1);
        let pause = retry::POD.delay(earlier, &mut self.rng.lock()).max(least_pause);
        self.backlog.lock().queue.add_at(&(id.clone(), side), now + pause);
        self.backlog_changed.notify_one();
    }

    async fn read_virtual_pod(&self, id: &Key, servers: &impl Servers) -> Result<Option<Pod>, ApiError> {
        let v =
            get_pod(Side::Virtual, id, servers).await?.filter(|v| v.id == **id && !v.controlled_by_another);
        Ok(v.inspect(|v| self.known(id).saw_virtual_pod(v)))
    }

    async fn read_host_pod(&self, id: &Key, servers: &impl Servers) -> Result<Option<Pod>, ApiError> {
        let known = self.known(id).host_pod.clone();
        for name in known.map_or_else(|| servers.host_pod_names(id), |known| vec![known]) {
            if let Some(h) =
                get_pod(Side::Host, &name, servers).await?.filter(|h| h.belongs_to.as_ref() == Some(id))
            {
                self.backlog.lock().saw_host_pod(id, &h);
                return Ok(Some(h));
            }
        }
        Ok(None)
    }

    async fn read_and_send(&self, id: &Key, side: Side, servers: &impl Servers) -> Result<Outcome, ApiError> {
        let mut h = if side == Side::Host { self.read_host_pod(id, servers).await? } else { None };
        let Some(v) = self.read_virtual_pod(id, servers).await? else { return Ok(Outcome::Done) };
        if side == Side::Virtual {
            h = self.read_host_pod(id, servers).await?;
        }
        let mut pair = match h {
            Some(h) if h.controlled_by_another => return Ok(Outcome::Done),
            Some(h) => {
                let mut known = self.known(id);
                let now = servers.now().instant;
                // vcluster will read this version soon, and a first status or new metadata must not come before that.
                let is_unread = h.resource_version > known.newest[Side::Host];
                let has_unread_metadata = is_unread && known.metadata_copy.has_missed(&h);
                if side == Side::Virtual && (has_unread_metadata || (is_unread && !v.has_started())) {
                    return Ok(Outcome::Done);
                }
                let pair = known.pair(v, h, false);
                if !has_unread_metadata {
                    known.metadata_copy.observe(&pair, DELAY, now);
                }
                if let Some(until) = known.metadata_copy.awaited_until(&pair, side, DELAY, now) {
                    return Ok(Outcome::Later(until - now));
                }
                pair
            }
            None if side == Side::Host => return Ok(Outcome::Done),
            None => {
                let final_status = self.known(id).final_status();
                let pair = final_status.map(|h| self.known(id).pair(v.clone(), h, true));
                let Some(pair) = pair.filter(|pair| !pair.is_outdated_run()) else {
                    return self.end_if_stranded(id, &v, servers).await;
                };
                pair
            }
        };
        self.send(id, &mut pair, side, servers).await
    }

    async fn end_if_stranded(&self, id: &Key, v: &Pod, servers: &impl Servers) -> Result<Outcome, ApiError> {
        let now = servers.now();
        if !self.has_fallback || stranded::from(v).is_none_or(|from| from > now.wall.as_second()) {
            return Ok(Outcome::Done);
        }
        // A daemon, or a watch that has yet to catch up, may bring the pod's true end.
        let has_just_gone = self.known(id).host_pod.take().is_some();
        let watched_since = self.surroundings.lock().sees_finished_pods_since();
        let may_lag = has_just_gone || watched_since.is_none_or(|since| now.instant < since + DELAY);
        if may_lag || self.daemon_leads(now.instant) {
            return Ok(Outcome::Later(DELAY / 2));
        }
        let update = stranded::plan(v, &self.known(id).history, &self.storable.lock()[Side::Virtual]);
        let Some(update) = update else { return Ok(Outcome::Done) };
        if self.patch(id, Side::Virtual, v, &update, servers).await?.is_none() {
            return Ok(Outcome::Again);
        }
        log::ended_stranded_pod(id);
        Ok(Outcome::Done)
    }

    /// Makes the one write that `side` of the pair needs, if any.
    async fn send(
        &self,
        id: &Key,
        pair: &mut Pair,
        side: Side,
        servers: &impl Servers,
    ) -> Result<Outcome, ApiError> {
        // Status goes up without the claims that cannot be read now, rather than wait for them.
        let mut outcome = Ok(Outcome::Done);
        for claim in claims::unresolved(pair).into_iter().filter(|_| side == Side::Virtual) {
            match servers.claim_virtual_name(&pair.host_pod.id.namespace, &claim).await {
                Ok(name) => drop(pair.claims.insert(claim, name)),
                Err(error) => outcome = Err(error),
            }
        }
        let must_wait = !pair.host_gone && self.surroundings.lock().may_have_missed_end_of_rollout();
        let policy = self.surroundings.lock().policy(servers.now()).filter(|_| !must_wait);
        let Some(policy) = policy else { return Ok(Outcome::Later(Duration::ZERO)) };
        let update = {
            let mut known = self.known(id);
            // A claim that has no virtual name yet is read again next time.
            known.claims.extend(pair.claims.clone().into_iter().filter(|(_, name)| name.is_some()));
            pair.history.clone_from(&known.history);
            // What is left out for lack of the rules is due once they are back.
            if policy.rules.is_none() {
                known.planned_under = Some(policy.clone());
            }
            self.plan(pair, side, &policy, &known)
        };
        let Some(update) = update else { return outcome };
        self.known(id).planned = PerSide::default();
        let stored = match self.patch(id, side, pair.pod(side), &update, servers).await {
            Ok(Some(stored)) => stored,
            Ok(None) => return Ok(Outcome::Again),
            Err(error) if side == Side::Host => return Err(error),
            // One field that the virtual cluster's server calls invalid must not hold back the rest.
            Err(error) => {
                let v = &pair.virtual_pod;
                let invalid = error.invalid_fields();
                if !self.known(id).history.refuse(invalid, &update.wanted, v) {
                    let valid_part = update.without(invalid, &v.status, &self.storable.lock()[side]);
                    self.patch(id, side, v, &valid_part.ok_or(error)?, servers).await?;
                }
                return Ok(Outcome::Again);
            }
        };
        log::wrote(side, pair, &update, policy.rules.as_ref(), None);
        update.learn_fields(&stored.status, &mut self.storable.lock()[side]);
        *pair.pod_mut(side) = stored;
        // Admission control may rewrite a value, and would do so again.
        let leftover = policy.plan(pair, side, &self.storable.lock()[side]);
        self.known(id).no_op[side] =
            leftover.map(|leftover| Digest::of((leftover.intent, pair.pod(side).resource_version)));
        outcome
    }

    /// `None` if the pod has changed since it was read.
    async fn patch(
        &self,
        id: &Key,
        side: Side,
        pod: &Pod,
        update: &Update,
        servers: &impl Servers,
    ) -> Result<Option<Pod>, ApiError> {
        let deadline = retry::write_deadline(self.known(id).failures[side]);
        let stored = match servers.patch_status(side, &pod.id, update.patch(pod), deadline).await {
            Err(error) if error.is_stale() => None,
            reply => Pod::decode(&reply?).ok(),
        };
        if let Some(v) = stored.as_ref().filter(|_| side == Side::Virtual) {
            self.known(id).saw_virtual_pod(v);
        }
        Ok(stored)
    }
}
