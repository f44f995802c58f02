//! Keeps another reader's newer virtual pod from coming between the pod syncer's two reads. The host pod
//! would show that newer status, and the pod syncer would try to copy it.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::object::Object;
use crate::pod::Side;

/// Both reads come from vcluster's cache, so they are normally well under a millisecond apart.
const PATIENCE: Duration = Duration::from_millis(20);

/// A read of a virtual pod that no read of its host pod has followed yet.
struct OpenRead {
    at: Instant,
    uid: String,
    resource_version: String,
}

#[derive(Default)]
pub struct Turns {
    open: Mutex<VecDeque<OpenRead>>,
    closed: Notify,
}

impl Turns {
    /// Returns when this read may be passed to the hook, which must happen before the next `await`.
    pub async fn take(&self, side: Side, pod: &Object<'_>) {
        if side == Side::Host {
            if let Some(virtual_pod) = &pod.belongs_to {
                self.open.lock().retain(|read| read.uid != virtual_pod.uid);
                self.closed.notify_waiters();
            }
            return;
        }
        let others_are_done = async {
            while self.is_open_at_another_version(pod) {
                self.closed.notified().await;
            }
        };
        timeout(PATIENCE, others_are_done).await.ok();
        let (uid, resource_version) = (pod.id.uid.clone(), pod.resource_version.clone());
        self.open.lock().push_back(OpenRead { at: Instant::now(), uid, resource_version });
    }

    fn is_open_at_another_version(&self, pod: &Object) -> bool {
        let (mut open, now) = (self.open.lock(), Instant::now());
        while open.pop_front_if(|read| now - read.at >= PATIENCE).is_some() {}
        open.iter().any(|read| read.uid == pod.id.uid && read.resource_version != pod.resource_version)
    }
}
