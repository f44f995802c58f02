//! Keeps another reader's newer virtual pod from coming between the pod syncer's two reads. The host pod would show
//! that newer status, and the pod syncer would try to copy it.

use std::{collections::VecDeque, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use super::memory::PodVersion;

/// Both reads come from vcluster's cache, so they are normally well under a millisecond apart.
const TURN_TIMEOUT: Duration = Duration::from_millis(20);

/// A read of a virtual pod that no read of its host pod has followed yet.
struct OpenRead {
    at: Instant,
    version: PodVersion,
}

#[derive(Default)]
pub struct Turns {
    open: Mutex<VecDeque<OpenRead>>,
    closed: Notify,
}

impl Turns {
    /// Returns when this read of a virtual pod may go to the hook. The caller must call the hook before its next
    /// `await`.
    pub async fn take(&self, version: &PodVersion) {
        let others_are_done = async {
            while self.is_open_at_another_version(version) {
                self.closed.notified().await;
            }
        };
        timeout(TURN_TIMEOUT, others_are_done).await.ok();
        self.open.lock().push_back(OpenRead { at: Instant::now(), version: version.clone() });
    }

    /// Closes the open reads of the virtual pod `uid`, since its host pod is being read.
    pub fn close(&self, uid: &str) {
        self.open.lock().retain(|read| read.version.uid != uid);
        self.closed.notify_waiters();
    }

    fn is_open_at_another_version(&self, version: &PodVersion) -> bool {
        let mut open = self.open.lock();
        let now = Instant::now();
        while open.pop_front_if(|read| now - read.at >= TURN_TIMEOUT).is_some() {}
        open.iter().any(|read| read.version.uid == version.uid && read.version != *version)
    }
}
