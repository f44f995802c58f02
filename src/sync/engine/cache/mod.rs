//! Both clusters' pods, joined by virtual pod.

mod budget;
mod entry;

#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use entry::HostPod;
pub use entry::{Cached, Entry, EntryState, Key, PodVersion, Settled};

use crate::sync::{Now, Pod, PodId, Side, watch::PodWatch};

/// How long vcluster has to create or delete a pod's counterpart before its absence is reported.
const GRACE: Duration = Duration::from_secs(15);

pub struct Put {
    pub key: Key,
    /// The host pod's former key, if its annotations now name another pod.
    pub former: Option<Key>,
}

#[derive(Default)]
pub struct Cache {
    entries: BTreeMap<Key, Box<Entry>>,
    keys_by_host_uid: BTreeMap<Arc<str>, Key>,
    /// What the held pods take beyond the ordinary size.
    budget_used: usize,
}

impl Cache {
    pub fn entry(&self, key: &PodId) -> Option<&Entry> {
        self.entries.get(key).map(|entry| &**entry)
    }

    /// The entry may change, so the next scan looks at it.
    pub fn entry_mut(&mut self, key: &Key) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(key)?;
        entry.settled = None;
        Some(entry)
    }

    /// Spares the entry from scans until it next changes.
    pub fn settle(&mut self, key: &Key, settled: Settled) {
        if let Some(entry) = self.entries.get_mut(key) {
            entry.settled = Some(settled);
        }
    }

    /// In order of namespace and name.
    pub fn entries(&self) -> impl Iterator<Item = (&Key, &Entry)> {
        self.entries.iter().map(|(key, entry)| (key, &**entry))
    }

    pub fn key_of(&self, side: Side, id: &PodId) -> Option<&Key> {
        match side {
            Side::Virtual => self.entries.get_key_value(id).map(|(key, _)| key),
            Side::Host => self.keys_by_host_uid.get(id.uid.as_str()),
        }
    }

    /// A pod that is not known to be deleted.
    pub fn get(&self, side: Side, id: &PodId) -> Option<&Cached> {
        match side {
            Side::Virtual => self.entry(id)?.virtual_pod.as_ref(),
            Side::Host => self.host_pod(id).filter(|host| !host.gone).map(|host| &host.cached),
        }
    }

    /// The cached version of a pod, even of a deleted host pod that is kept for its final status.
    pub fn version(&self, side: Side, id: &PodId) -> Option<u64> {
        let cached = if side == Side::Host { &self.host_pod(id)?.cached } else { self.get(side, id)? };
        Some(cached.version)
    }

    fn host_pod(&self, id: &PodId) -> Option<&HostPod> {
        self.entry(self.key_of(Side::Host, id)?)?.hosts.iter().find(|host| *host.uid == id.uid)
    }

    pub fn put(&mut self, version: &PodVersion, now: Now) -> Put {
        let &PodVersion { watch, id, number, pod, deleted } = version;
        let known = self.key_of(watch.side(), id).cloned();
        let key = match (watch, pod.and_then(|pod| pod.belongs_to.as_ref()), &known) {
            (PodWatch::Virtual, ..) => self.key_for(id),
            (_, Some(virtual_pod), _) => self.key_for(virtual_pod),
            (_, None, Some(known)) if pod.is_none() => known.clone(),
            // An orphan, under a key that no virtual pod can have.
            _ => self.key_for(&PodId { uid: id.uid.clone(), ..PodId::default() }),
        };
        let cached = Cached {
            body: budget::admit(version, self.get(watch.side(), id), self.budget_used),
            version: number,
            watch,
            unlisted: false,
        };
        let former = known.filter(|known| *known != key);
        if let Some(former) = &former {
            self.change(former, |entry| {
                entry.hosts.retain(|host| *host.uid != id.uid);
                entry.alone_from = now.instant + GRACE;
            });
        }

        let created = pod.map_or(0, |pod| pod.created);
        self.entries.entry(key.clone()).or_insert_with(|| {
            let since =
                if watch == PodWatch::Virtual { pod.map_or(0, Pod::schedulable_since) } else { created };
            let age = Duration::from_secs(now.wall.as_second().saturating_sub(since).max(0).unsigned_abs());

            Box::new(Entry::new(now.instant + GRACE.saturating_sub(age)))
        });
        self.change(&key, |entry| {
            if deleted || pod.is_some_and(Pod::is_restored) {
                entry.alone_from = now.instant + GRACE;
            }
            if watch == PodWatch::Virtual {
                let before = entry.virtual_pod.replace(cached);
                entry.virtual_deleted = false;
                let Some(pod) = pod else { return };
                // vcluster may have waited for the gates to go or for a node, so its time to create the host pod starts
                // anew.
                let scheduling = (pod.declared.has_scheduling_gates, pod.bound);
                if entry.scheduling.is_some_and(|before| before != scheduling) {
                    entry.alone_from = now.instant + GRACE;
                }
                entry.scheduling = Some(scheduling);
                let host = entry.hosts.first();
                let host_uid = host.map(|host| &*host.uid);
                entry.history.virtual_pod_changed(pod, || before?.pod(), host_uid, || host?.cached.pod());
            } else {
                let terminating = pod.is_some_and(Pod::is_terminating);
                let before = entry.hosts.extract_if(.., |host| *host.uid == id.uid).next();
                let uid = before.map_or_else(|| id.uid.as_str().into(), |before| before.uid);
                entry.hosts.reserve_exact(1);
                let created = created.try_into().unwrap_or(0);
                entry.hosts.push(HostPod { cached, uid, created, terminating, gone: deleted });
                let Some(pod) = pod else { return };
                entry.history.host_pod_changed(pod, || entry.virtual_pod.as_ref()?.pod());
            }
        });
        Put { key, former }
    }

    fn key_for(&self, id: &PodId) -> Key {
        self.key_of(Side::Virtual, id).cloned().unwrap_or_else(|| Arc::new(id.clone()))
    }

    /// Removes a virtual pod, or a host pod whose deletion was not seen. The host pod's cached status is kept as its
    /// final status only if it is finished: any other status may be older than what another replica has written.
    pub fn remove(&mut self, side: Side, id: &PodId, now: Now) -> Option<Key> {
        let key = self.key_of(side, id)?.clone();
        self.change(&key, |entry| {
            entry.alone_from = now.instant + GRACE;
            if side == Side::Virtual {
                entry.virtual_pod = None;
                entry.virtual_deleted = true;
                return;
            }
            entry.hosts.retain_mut(|host| {
                host.gone |= *host.uid == id.uid;
                *host.uid != id.uid || host.cached.pod().is_some_and(|pod| pod.status.is_finished())
            });
        });
        Some(key)
    }

    pub fn forget(&mut self, key: &Key) {
        self.change(key, |entry| {
            entry.virtual_pod = None;
            entry.hosts.clear();
        });
    }

    pub fn forget_final_status(&mut self, key: &Key) {
        self.change(key, |entry| entry.hosts.retain(|host| !host.gone));
    }

    /// Every change of an entry's pods passes through here, which keeps the indexes and the budget true.
    fn change(&mut self, key: &Key, change: impl FnOnce(&mut Entry)) {
        let Some(entry) = self.entries.get_mut(key) else { return };
        entry.settled = None;
        self.budget_used -= entry.excess();
        let before: Vec<_> = entry.hosts.iter().map(|host| host.uid.clone()).collect();
        change(entry);
        entry.order_hosts();
        self.budget_used += entry.excess();
        for uid in before.iter().filter(|uid| !entry.hosts.iter().any(|host| host.uid == **uid)) {
            self.keys_by_host_uid.remove(uid);
        }
        for host in entry.hosts.iter().filter(|host| !before.contains(&host.uid)) {
            self.keys_by_host_uid.insert(host.uid.clone(), key.clone());
        }
        if entry.all().next().is_none() {
            self.entries.remove(key);
        }
    }

    fn cached_from(&mut self, watch: PodWatch) -> impl Iterator<Item = &mut Cached> {
        let all = self.entries.values_mut().flat_map(|entry| {
            let hosts = entry.hosts.iter_mut().filter(|host| !host.gone).map(|host| &mut host.cached);
            entry.virtual_pod.iter_mut().chain(hosts)
        });
        all.filter(move |cached| cached.watch == watch)
    }

    /// A list replaces pods in place, so that a relist needs no second cache.
    pub fn begin_list(&mut self, watch: PodWatch) {
        self.cached_from(watch).for_each(|cached| cached.unlisted = true);
    }

    /// Removes the pods that vanished while nobody was watching, and returns their keys.
    pub fn end_list(&mut self, watch: PodWatch, now: Now) -> Vec<Key> {
        let unlisted = self.cached_from(watch).filter(|cached| cached.unlisted);
        let ids: Vec<_> = unlisted.filter_map(|cached| cached.id()).collect();
        ids.iter().filter_map(|id| self.remove(watch.side(), id, now)).collect()
    }
}
