//! The memory that huge pods share. A tenant can give each of its pods a status of over a megabyte.
//!
//! A pod that does not fit is skipped: only its name and version are kept. When it or its counterpart changes,
//! the pair is read again and held as the cache's one *guest*, until its writes are done.

use std::{collections::BTreeSet, ops::Bound};

use super::{
    Cache, Cached, Key, PodVersion, Record, Skip,
    record::{Body, excess},
};
use crate::sync::pod::Packed;

const BUDGET_BYTES: usize = 32 << 20;
/// The limit for pods that are held already: a small change must not push a pod out.
const LIMIT_FOR_SMALL_CHANGES: usize = BUDGET_BYTES + (2 << 20);
const SMALL_CHANGE_BYTES: usize = 16 << 10;
/// The limit for deleted host pods, which cannot be read again.
const LIMIT_FOR_FINAL_STATUSES: usize = LIMIT_FOR_SMALL_CHANGES + (2 << 20);

#[derive(Default)]
pub(super) struct Budget {
    /// What the held pods take beyond the ordinary size.
    pub used: usize,
    /// The records with a skipped pod, by how much room that pod needs.
    pub waiting_for_room: BTreeSet<(usize, Key)>,
    /// The records with a skipped pod that may need a write. They become the guest in rotation.
    pub to_invite: BTreeSet<Key>,
    guest: Option<Key>,
    last_guest: Option<Key>,
}

impl Budget {
    /// Before a change of the record.
    pub fn refund(&mut self, key: &Key, record: &Record) {
        self.used -= record.all().map(Cached::excess).sum::<usize>();
        if let Some((needed, _)) = record.smallest_skipped() {
            self.waiting_for_room.remove(&(needed, key.clone()));
        }
    }

    /// After a change of the record.
    pub fn charge(&mut self, key: &Key, record: &Record) {
        self.used += record.all().map(Cached::excess).sum::<usize>();
        match record.smallest_skipped() {
            Some((needed, _)) => self.waiting_for_room.insert((needed, key.clone())),
            None => self.to_invite.remove(key),
        };
    }
}

impl Cache {
    pub(super) fn admit(&self, key: &Key, version: &PodVersion) -> Body {
        let skipped = |skip| Body::Skipped(Box::new(version.id.clone()), skip);
        let Some(packed) = version.pod.map(Packed::new) else { return skipped(Skip::Undecodable) };
        let needed = excess(&packed);
        if needed == 0 || self.guest() == Some(key) {
            return Body::Held(packed);
        }
        let held = self.get(version.watch.side(), version.id).filter(|cached| cached.skip().is_none());
        let limit = if version.deleted {
            LIMIT_FOR_FINAL_STATUSES
        } else if held.is_some_and(|held| needed <= held.excess() + SMALL_CHANGE_BYTES) {
            LIMIT_FOR_SMALL_CHANGES
        } else {
            BUDGET_BYTES
        };
        if self.budget.used - held.map_or(0, Cached::excess) + needed <= limit {
            Body::Held(packed)
        } else {
            skipped(Skip::NoRoom(needed))
        }
    }

    /// A skipped pod that there is room for now.
    pub fn readmissible(&self) -> Option<(&Key, &Cached)> {
        let room = BUDGET_BYTES.saturating_sub(self.budget.used);
        let (_, key) = self.budget.waiting_for_room.first().filter(|(needed, _)| *needed <= room)?;
        Some((key, self.record(key)?.smallest_skipped()?.1))
    }

    pub(super) fn invite_if_skipped(&mut self, key: &Key) {
        if self.record(key).is_some_and(|record| record.smallest_skipped().is_some()) {
            self.budget.to_invite.insert(key.clone());
        }
    }

    pub fn has_pods_to_invite(&self) -> bool {
        !self.budget.to_invite.is_empty()
    }

    pub fn guest(&self) -> Option<&Key> {
        self.budget.guest.as_ref()
    }

    /// Picks the next guest, whose pods are held from now on whatever their size. The caller reads those pods.
    pub fn invite_guest(&mut self) -> Option<(Key, &Record)> {
        let Budget { to_invite, guest, last_guest, .. } = &mut self.budget;
        let after = last_guest.clone().map_or(Bound::Unbounded, Bound::Excluded);
        let key = to_invite.range((after, Bound::Unbounded)).next().or(to_invite.first())?.clone();
        to_invite.remove(&key);
        *guest = Some(key.clone());
        *last_guest = Some(key.clone());
        let record = self.record(&key)?;
        Some((key, record))
    }

    /// Skips the guest's pods again, unless they fit by now.
    pub fn dismiss_guest(&mut self, needs_another_turn: bool) {
        let Some(key) = self.budget.guest.take() else { return };
        let mut used = self.budget.used;
        self.change(&key, |record| {
            let hosts = record.hosts.iter_mut().map(|host| (&mut host.cached, host.gone));
            for (cached, is_gone) in record.virtual_pod.iter_mut().map(|cached| (cached, false)).chain(hosts)
            {
                if used > if is_gone { LIMIT_FOR_FINAL_STATUSES } else { BUDGET_BYTES } {
                    used -= cached.evict();
                }
            }
        });
        if needs_another_turn {
            self.invite_if_skipped(&key);
        }
    }
}
