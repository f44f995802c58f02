//! A model of an API server, as far as the daemon uses one. The simulation runs against it, and
//! tests/clusters/harness/model.rs holds its answers to a real server's. Each uses a part of it only.
#![allow(dead_code, unused_imports)]

mod pod;
mod records;

use std::{collections::BTreeMap, rc::Rc, sync::Arc};

use bytes::Bytes;
use k8s_openapi::api::coordination::v1::Lease;
pub use pod::{Condition, Pod, Status};
pub use records::Records;
use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    NotFound,
    Conflict,
    /// 410: that history is compacted.
    Gone,
    /// 422 on `metadata.uid`.
    OtherUid,
}

impl Refusal {
    pub fn code(self) -> u16 {
        match self {
            Self::NotFound => 404,
            Self::Conflict => 409,
            Self::Gone => 410,
            Self::OtherUid => 422,
        }
    }
}

/// One version of a pod.
#[derive(Debug)]
pub struct Stored {
    pub pod: Pod,
    pub json: Bytes,
    pub deleted: bool,
}

pub struct Page {
    pub items: Vec<Rc<Stored>>,
    pub revision: u64,
    pub token: String,
}

#[derive(Clone, Default)]
pub struct Server {
    pub revision: u64,
    compacted: u64,
    pods: BTreeMap<String, Rc<Stored>>,
    history: Vec<Rc<Stored>>,
    lease: Option<Arc<Lease>>,
}

fn check_guards(pod: &Pod, uid: Option<String>, version: Option<String>) -> Result<(), Refusal> {
    if version.is_some_and(|version| version != pod.version.to_string()) {
        return Err(Refusal::Conflict);
    }
    if uid.is_some_and(|uid| uid != pod.uid) {
        return Err(Refusal::OtherUid);
    }
    Ok(())
}

impl Server {
    pub fn get(&self, name: &str) -> Option<&Rc<Stored>> {
        self.pods.get(name)
    }

    pub fn pod(&self, name: &str) -> Option<&Pod> {
        self.get(name).map(|stored| &stored.pod)
    }

    pub fn store(&mut self, mut pod: Pod, deleted: bool) -> Rc<Stored> {
        self.revision += 1;
        pod.version = self.revision;
        let stored = Rc::new(Stored { json: pod.json().into(), pod, deleted });
        self.history.push(stored.clone());
        if deleted {
            self.pods.remove(&stored.pod.name);
        } else {
            self.pods.insert(stored.pod.name.clone(), stored.clone());
        }
        stored
    }

    /// A write that changes nothing stores nothing.
    pub fn update_status(
        &mut self,
        name: &str,
        manager: &'static str,
        change: impl FnOnce(&mut Status),
    ) -> Result<Rc<Stored>, Refusal> {
        let current = self.get(name).ok_or(Refusal::NotFound)?;
        let mut status = current.pod.status.clone();
        change(&mut status);
        if status == current.pod.status {
            return Ok(current.clone());
        }
        Ok(self.store(current.pod.updated(status, manager), false))
    }

    /// What other managers do to a pod's records when they annotate it.
    pub fn change_records(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut Records),
    ) -> Result<Rc<Stored>, Refusal> {
        let mut pod = self.pod(name).ok_or(Refusal::NotFound)?.clone();
        change(&mut pod.records);
        Ok(self.store(pod, false))
    }

    /// A JSON patch of `pods/status` that adds whole fields.
    pub fn patch_status(
        &mut self,
        name: &str,
        manager: &'static str,
        patch: &str,
    ) -> Result<Rc<Stored>, Refusal> {
        #[derive(Deserialize)]
        struct Operation<'a> {
            op: &'a str,
            path: &'a str,
            value: &'a RawValue,
        }
        let current = self.pod(name).ok_or(Refusal::NotFound)?;
        let (mut status, mut uid, mut version) = (current.status.clone(), None, None);
        for Operation { op, path, value } in serde_json::from_str::<Vec<Operation>>(patch).unwrap() {
            let text = || serde_json::from_str::<Option<String>>(value.get()).unwrap();
            match (op, path) {
                ("add", "/metadata/uid") => uid = text(),
                ("add", "/metadata/resourceVersion") => version = text(),
                ("add", "/status/conditions") => {
                    status.conditions = serde_json::from_str(value.get()).unwrap()
                }
                ("add", "/status/phase") => status.phase = text(),
                ("add", "/status/startTime") => status.start_time = text(),
                other => panic!("the model has no {other:?}"),
            }
        }
        check_guards(current, uid, version)?;
        self.update_status(name, manager, |current| *current = status)
    }

    /// With no grace period. A finalizer keeps the pod.
    pub fn delete(&mut self, name: &str, second: i64) -> Result<(), Refusal> {
        self.delete_with_grace(name, second, 0)
    }

    /// Only a pod that may be running gets a grace period, and a later deletion can only shorten that.
    pub fn delete_with_grace(&mut self, name: &str, second: i64, grace: i64) -> Result<(), Refusal> {
        let mut pod = self.pod(name).ok_or(Refusal::NotFound)?.clone();
        let grace =
            if pod.deleted_at.is_some() || (pod.bound && !pod.status.is_finished()) { grace } else { 0 };
        if pod.deleted_at.is_none() || grace < pod.grace {
            (pod.deleted_at, pod.grace) = (Some(second + grace), grace);
            self.store(pod.clone(), false);
        }
        if !pod.finalizer && pod.grace == 0 {
            self.store(pod, true);
        }
        Ok(())
    }

    pub fn remove_finalizer(&mut self, name: &str) {
        let pod = Pod { finalizer: false, ..self.pod(name).unwrap().clone() };
        let is_deleted = pod.deleted_at.is_some() && pod.grace == 0;
        self.store(pod, is_deleted);
    }

    /// All pages show the pods as they were at the first.
    pub fn list(&self, selects: impl Fn(&Pod) -> bool, limit: usize, token: &str) -> Result<Page, Refusal> {
        let (revision, after) = token
            .split_once('/')
            .map_or((self.revision, ""), |(revision, after)| (revision.parse().unwrap(), after));
        if revision < self.compacted {
            return Err(Refusal::Gone);
        }
        let earlier: BTreeMap<_, _>;
        let pods: Box<dyn Iterator<Item = &Rc<Stored>>> = if revision == self.revision {
            Box::new(self.pods.values())
        } else {
            let versions = self.history.iter().take_while(|stored| stored.pod.version <= revision);
            earlier = versions.map(|stored| (&stored.pod.name, stored)).collect();
            Box::new(earlier.values().copied().filter(|stored| !stored.deleted))
        };
        let mut items: Vec<_> =
            pods.filter(|stored| *stored.pod.name > *after && selects(&stored.pod)).cloned().collect();
        let has_more = limit > 0 && items.len() > limit;
        items.truncate(if has_more { limit } else { usize::MAX });
        let token = items.last().filter(|_| has_more).map(|last| format!("{revision}/{}", last.pod.name));
        Ok(Page { items, revision, token: token.unwrap_or_default() })
    }

    /// What a watch from `version` has to send. One from the future gets no error, and waits.
    pub fn changes_after(&self, version: u64) -> Result<&[Rc<Stored>], Refusal> {
        if version + 1 < self.compacted {
            return Err(Refusal::Gone);
        }
        Ok(self.changes_since(version))
    }

    /// For a watch that is open already, which compaction does not end.
    pub fn changes_since(&self, version: u64) -> &[Rc<Stored>] {
        &self.history[self.history.partition_point(|stored| stored.pod.version <= version)..]
    }

    pub fn compact(&mut self) {
        self.compacted = self.revision;
    }

    pub fn lease(&self) -> Option<Arc<Lease>> {
        self.lease.clone()
    }

    pub fn create_lease(&mut self, lease: Lease) -> Result<Arc<Lease>, Refusal> {
        if self.lease.is_some() { Err(Refusal::Conflict) } else { Ok(self.store_lease(lease)) }
    }

    pub fn update_lease(&mut self, lease: Lease) -> Result<Arc<Lease>, Refusal> {
        match &self.lease {
            Some(current) if current.metadata.resource_version == lease.metadata.resource_version => {
                Ok(self.store_lease(lease))
            }
            // Also for a Lease that is gone, since the update names its UID.
            _ => Err(Refusal::Conflict),
        }
    }

    pub fn delete_lease(&mut self) {
        (self.lease, self.revision) = (None, self.revision + 1);
    }

    fn store_lease(&mut self, mut lease: Lease) -> Arc<Lease> {
        self.revision += 1;
        lease.metadata.resource_version = Some(self.revision.to_string());
        self.lease.insert(Arc::new(lease)).clone()
    }
}
