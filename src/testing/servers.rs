//! Servers for the plugin's unit tests.

use std::{
    cell::{Cell, RefCell},
    time::{Duration, Instant},
};

use bytes::Bytes;
use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use crate::{
    plugin::{hooks::Hooks, servers::Servers, surroundings::Surroundings, writer::Writer},
    sync::{ApiError, Failure, Now, PodId, Side, Verb, plan::Patch, rate_limit::Rate},
};

pub fn hooks() -> Hooks {
    Hooks::new(Writer::new(true, Surroundings::default(), Rate::new(1, 1), fastrand::Rng::with_seed(1)), true)
}

/// Each server has this one pod under any name, and takes no write of a pod.
pub struct OnePod {
    pub pod: Option<Value>,
    pub now: Now,
    pub is_down: Cell<bool>,
    pub touched_nodes: RefCell<Vec<String>>,
}

impl OnePod {
    pub fn new(pod: Option<&Value>) -> Self {
        let now = Now { instant: Instant::now(), wall: Timestamp::UNIX_EPOCH };
        Self { pod: pod.cloned(), now, is_down: false.into(), touched_nodes: RefCell::default() }
    }

    fn answer<T>(&self, answer: T) -> Result<T, ApiError> {
        if self.is_down.get() {
            Err(ApiError::new(Side::Virtual, "", Verb::Get, "", Failure::TimedOut))
        } else {
            Ok(answer)
        }
    }
}

impl Servers for OnePod {
    fn now(&self) -> Now {
        self.now
    }

    async fn get_pod(&self, _: Side, _: &PodId, _: Duration) -> Result<Option<Bytes>, ApiError> {
        self.answer(self.pod.as_ref().map(|pod| pod.to_string().into()))
    }

    async fn patch_status(&self, _: Side, _: &PodId, patch: Patch, _: Duration) -> Result<Bytes, ApiError> {
        panic!("a write: {}", patch.0)
    }

    async fn claim_virtual_name(&self, _: &str, name: &str) -> Result<Option<String>, ApiError> {
        panic!("a read of the claim {name}")
    }

    async fn touch_node(&self, name: &str, _: &str) -> Result<(), ApiError> {
        self.answer(()).map(|()| self.touched_nodes.borrow_mut().push(name.to_owned()))
    }

    fn host_pod_names(&self, _: &PodId) -> Vec<PodId> {
        Vec::new()
    }
}
