//! Both caches, joined by virtual pod. No I/O; time is passed in.

use std::{cmp::Reverse, collections::BTreeMap, ops::Bound, sync::Arc, time::Duration};

use k8s_openapi::jiff::Timestamp;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use super::lane::Lane;
use crate::{
    plan::{ClaimNames, History, Pair, Storable},
    pod::{Packed, PerSide, Pod, PodId, Side},
};

/// How long vcluster has to create or delete a pod's counterpart before its absence is reported.
const GRACE: Duration = Duration::from_secs(15);

/// A tenant can give each of its pods a status of over a megabyte. Pods beyond the ordinary size
/// share one budget, and those that do not fit are left out, rather than end sync for all.
const ORDINARY_BYTES: usize = 8 << 10;
const EXCESS_BUDGET_BYTES: usize = 32 << 20;
const HUGE_UNPACKED_BYTES: usize = 128 << 10;

/// The virtual pod, whether or not it exists.
pub type Key = Arc<PodId>;

/// One of the pod watches: the virtual cluster's, or one host namespace's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feed {
    Virtual,
    Host(usize),
}

impl Feed {
    pub fn side(self) -> Side {
        match self {
            Self::Virtual => Side::Virtual,
            Self::Host(_) => Side::Host,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}

impl Now {
    pub fn read() -> Self {
        Self { instant: Instant::now(), wall: Timestamp::now() }
    }
}

struct Cached {
    packed: Packed,
    version: u64,
    feed: Feed,
    /// The list under way has not shown this pod yet.
    unlisted: bool,
    _excess: Option<OwnedSemaphorePermit>,
}

struct HostPod {
    cached: Cached,
    uid: Box<str>,
    created: i64,
    terminating: bool,
    /// Deleted, and kept until its last status has reached the virtual pod.
    gone: bool,
}

pub struct Record {
    virtual_pod: Option<Cached>,
    virtual_deleted: bool,
    /// The one to follow comes first.
    hosts: Vec<HostPod>,
    /// From when a pod without its counterpart is worth reporting.
    pub alone_from: Instant,
    /// By the side written to.
    pub lanes: PerSide<Lane>,
    pub claims: ClaimNames,
    pub history: History,
    /// Failed reads of claims in a row, and when to try again.
    pub claims_retry: Option<(u32, Instant)>,
    pub warned_of_limits: bool,
}

impl Record {
    fn cached(&self, side: Side) -> Option<&Cached> {
        match side {
            Side::Virtual => self.virtual_pod.as_ref(),
            Side::Host => self.hosts.first().map(|host| &host.cached),
        }
    }

    pub fn pod(&self, side: Side) -> Option<Pod> {
        self.cached(side)?.packed.unpack()
    }

    pub fn feed(&self, side: Side) -> Option<Feed> {
        self.cached(side).map(|cached| cached.feed)
    }

    pub fn is_huge(&self) -> bool {
        let mut pods = Side::BOTH.into_iter().filter_map(|side| self.cached(side));
        pods.any(|cached| cached.packed.unpacked_bytes() > HUGE_UNPACKED_BYTES)
    }

    pub fn live_hosts(&self) -> usize {
        self.hosts.iter().filter(|host| !host.gone).count()
    }

    pub fn pair(&self) -> Option<Pair> {
        self.pair_with(None)
    }

    /// Saves unpacking a pod that has just been put.
    pub fn pair_with(&self, fresh: Option<(Side, Pod)>) -> Option<Pair> {
        let host = self.hosts.first()?;
        let host_gone = host.gone;
        let (virtual_pod, host_pod) = match fresh {
            Some((Side::Virtual, pod)) => (pod, self.pod(Side::Host)?),
            Some((Side::Host, pod)) if *host.uid == pod.id.uid => (self.pod(Side::Virtual)?, pod),
            _ => (self.pod(Side::Virtual)?, self.pod(Side::Host)?),
        };
        let (claims, history, now) =
            (self.claims.clone(), self.history.clone(), Timestamp::now().as_second());
        Some(Pair { virtual_pod, host_pod, host_gone, claims, history, now }).filter(Pair::is_ours)
    }
}

struct Budget(Arc<Semaphore>);

impl Default for Budget {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(EXCESS_BUDGET_BYTES)))
    }
}

#[derive(Debug)]
pub struct NoRoom;

#[derive(Default)]
pub struct Store {
    excess: Budget,
    records: BTreeMap<Key, Box<Record>>,
    keys_by_host_uid: BTreeMap<Box<str>, Key>,
    pub storable: PerSide<Storable>,
}

impl Store {
    pub fn record(&self, key: &PodId) -> Option<&Record> {
        self.records.get(key).map(|record| &**record)
    }

    pub fn record_mut(&mut self, key: &PodId) -> Option<&mut Record> {
        self.records.get_mut(key).map(|record| &mut **record)
    }

    pub fn pair(&self, key: &PodId) -> Option<Pair> {
        self.record(key)?.pair()
    }

    pub fn with_lane<T>(&mut self, side: Side, key: &PodId, act: impl FnOnce(&mut Lane) -> T) -> Option<T> {
        self.record_mut(key).map(|record| act(&mut record.lanes[side]))
    }

    /// In order of namespace and name, so that a long walk can pause and resume.
    pub fn keys_after(&self, after: Option<&PodId>) -> impl Iterator<Item = &Key> {
        let from = after.map_or(Bound::Unbounded, Bound::Excluded);
        self.records.range::<PodId, _>((from, Bound::Unbounded)).map(|(key, _)| key)
    }

    pub fn key_of(&self, side: Side, id: &PodId) -> Option<Key> {
        match side {
            Side::Virtual => self.records.get_key_value(id).map(|(key, _)| key.clone()),
            Side::Host => self.keys_by_host_uid.get(id.uid.as_str()).cloned(),
        }
    }

    /// The resource version and feed of a cached pod that is not known to be deleted.
    pub fn version(&self, side: Side, id: &PodId) -> Option<(u64, Feed)> {
        let record = self.record(&*self.key_of(side, id)?)?;
        let cached = match side {
            Side::Virtual => record.virtual_pod.as_ref()?,
            Side::Host => &record.hosts.iter().find(|host| *host.uid == id.uid && !host.gone)?.cached,
        };
        Some((cached.version, cached.feed))
    }

    /// Returns the pod's key, and its former key if its annotations now name another pod.
    pub fn put(&mut self, feed: Feed, pod: &Pod, now: Now) -> Result<(Key, Option<Key>), NoRoom> {
        let packed = Packed::new(pod);
        let excess = u32::try_from(packed.bytes().saturating_sub(ORDINARY_BYTES)).unwrap_or(u32::MAX);
        let _excess = (excess > 0)
            .then(|| self.excess.0.clone().try_acquire_many_owned(excess))
            .transpose()
            .map_err(|_| NoRoom)?;
        let cached = Cached { packed, version: pod.resource_version, feed, unlisted: false, _excess };

        // A host pod that names no virtual pod is an orphan, under a key that none can have.
        let nobody = || PodId { uid: pod.id.uid.clone(), ..PodId::default() };
        let id = if feed == Feed::Virtual {
            pod.id.clone()
        } else {
            pod.belongs_to.clone().unwrap_or_else(nobody)
        };
        let key = self.key_of(Side::Virtual, &id).unwrap_or_else(|| Arc::new(id));
        let age = Duration::from_secs(now.wall.as_second().saturating_sub(pod.created).max(0).unsigned_abs());
        let record = self.records.entry(key.clone()).or_insert_with(|| {
            Box::new(Record {
                virtual_pod: None,
                virtual_deleted: false,
                hosts: Vec::new(),
                alone_from: now.instant + GRACE.saturating_sub(age),
                lanes: PerSide::default(),
                claims: ClaimNames::new(),
                history: History::default(),
                claims_retry: None,
                warned_of_limits: false,
            })
        });

        if feed == Feed::Virtual {
            let (before, host) = (record.virtual_pod.replace(cached), record.hosts.first());
            record.history.virtual_pod_changed(
                pod,
                || before?.packed.unpack(),
                host.map(|host| &*host.uid),
                || host?.cached.packed.unpack(),
            );
            record.virtual_deleted = false;
            return Ok((key, None));
        }
        let uid: Box<str> = pod.id.uid.as_str().into();
        let host = HostPod {
            cached,
            uid: uid.clone(),
            created: pod.created,
            terminating: pod.is_terminating(),
            gone: false,
        };
        // A living host pod also supersedes the last status of a deleted one.
        let superseded = record.hosts.extract_if(.., |other| other.gone || other.uid == uid);
        superseded
            .filter(|other| other.uid != uid)
            .for_each(|other| drop(self.keys_by_host_uid.remove(&other.uid)));
        record.hosts.reserve_exact(1);
        record.hosts.push(host);
        record.hosts.sort_by(|a, b| {
            (a.terminating, Reverse(a.created), &a.uid).cmp(&(b.terminating, Reverse(b.created), &b.uid))
        });

        record.history.host_pod_changed(pod, || record.virtual_pod.as_ref()?.packed.unpack());

        let former = self.keys_by_host_uid.insert(uid, key.clone()).filter(|former| *former != key);
        if let Some(former) = &former
            && let Some(record) = self.records.get_mut(former)
        {
            record.hosts.retain(|host| *host.uid != pod.id.uid);
            record.alone_from = now.instant + GRACE;
            self.drop_hosts(former, |_| false);
        }
        Ok((key, former))
    }

    pub fn delete(&mut self, side: Side, id: &PodId, now: Instant) -> Option<Key> {
        let key = self.key_of(side, id)?;
        let record = self.record_mut(&key)?;
        record.alone_from = now + GRACE;
        match side {
            Side::Virtual => (record.virtual_pod, record.virtual_deleted) = (None, true),
            Side::Host => record.hosts.iter_mut().for_each(|host| host.gone |= *host.uid == id.uid),
        }
        // A virtual pod that is merely not cached yet may still need the last status.
        let unneeded = record.virtual_deleted || record.live_hosts() > 0;
        self.drop_hosts(&key, |host| host.gone && unneeded);
        Some(key)
    }

    /// Nothing is left to write to `side`.
    pub fn in_sync(&mut self, side: Side, key: &PodId) {
        self.with_lane(side, key, Lane::in_sync);
        if side == Side::Virtual {
            self.forget_last_status(key);
        }
    }

    pub fn unpaired(&mut self, key: &PodId) {
        for side in Side::BOTH {
            self.with_lane(side, key, Lane::in_sync);
        }
    }

    pub fn forget_last_status(&mut self, key: &PodId) {
        self.drop_hosts(key, |host| host.gone);
    }

    fn drop_hosts(&mut self, key: &PodId, doomed: impl Fn(&HostPod) -> bool) {
        let Some(record) = self.records.get_mut(key) else { return };
        for host in record.hosts.extract_if(.., |host| doomed(host)) {
            self.keys_by_host_uid.remove(&host.uid);
        }
        if record.virtual_pod.is_none() && record.hosts.is_empty() {
            self.records.remove(key);
        }
    }

    fn cached_from(&mut self, feed: Feed) -> impl Iterator<Item = &mut Cached> {
        let all = self.records.values_mut().flat_map(|record| {
            let hosts = record.hosts.iter_mut().filter(|host| !host.gone).map(|host| &mut host.cached);
            record.virtual_pod.iter_mut().chain(hosts)
        });
        all.filter(move |cached| cached.feed == feed)
    }

    /// A list replaces pods in place, so that a relist needs no second cache.
    pub fn begin_list(&mut self, feed: Feed) {
        self.cached_from(feed).for_each(|cached| cached.unlisted = true);
        // The server may have been upgraded meanwhile.
        self.storable[feed.side()] = Storable::default();
    }

    /// The pods that vanished while nobody was watching.
    pub fn unlisted(&mut self, feed: Feed) -> Vec<PodId> {
        let unlisted = self.cached_from(feed).filter(|cached| cached.unlisted);
        unlisted.filter_map(|cached| Some(cached.packed.unpack()?.id)).collect()
    }

    /// Lifts every hold on writes to `side`, and returns the pairs that had one.
    pub fn forgive(&mut self, side: Side) -> Vec<Key> {
        let records = self.records.iter_mut();
        records.filter_map(|(key, record)| record.lanes[side].forgive().then(|| key.clone())).collect()
    }
}

#[cfg(test)]
mod tests;
