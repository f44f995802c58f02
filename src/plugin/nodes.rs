//! Ends the reconcile of a fake Node that cannot change anything.
//!
//! vcluster reconciles a Node at each change of one of its pods, and lists those pods to see whether the Node is still
//! needed. Each pod of that list costs a call of the read hook. A Node that is shown with the label `controlled-by` ends
//! the reconcile before the list, so the plugin shows that label while both of these hold:
//!
//! - A pod is known to run there. Each deletion that vcluster makes or reads drops that pod first, so the reconcile that
//!   follows the last pod's deletion is a true one.
//! - Nothing is left to do for the Node itself: it has not changed lately, and no update of it has failed.
//!
//! Both halves of a pod can also vanish with no hook being called. So once a minute the plugin checks that a pod exists
//! for each Node that it has labelled. If none does, it touches the Node, which brings a true reconcile.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::NodeAddress;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    object::{HookPod, ReplyForm},
    servers::Servers,
};
use crate::sync::{ApiError, PodId, Side, pod::RawObject};

/// A hook cannot tell the reconcile from a Node's other readers, so a Node is shown as it is for a time, not once.
const TRUE_READS_FOR: Duration = Duration::from_secs(2);
/// A true reconcile also restores the Node's Service on the host, whose deletion no hook shows. So a new pod brings a
/// true reconcile too, unless the Node has had one within this time.
const NEW_POD_RECONCILES_AFTER: Duration = Duration::from_secs(300);
/// vcluster can still read an older version of a pod for this long after its deletion.
const DROPPED_FOR: Duration = Duration::from_secs(60);
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct NodeState {
    /// The virtual pods that keep the Node needed, by UID.
    pods: BTreeMap<String, PodId>,
    last_read: PodId,
    last_read_version: String,
    /// `None` until the Node has been read.
    true_reads_since: Option<Instant>,
    /// vcluster will go on trying to update the version of the Node that it last read.
    awaits_update: bool,
    /// Since the last check.
    was_labelled: bool,
}

#[derive(Default)]
pub struct Nodes {
    nodes: Mutex<BTreeMap<String, NodeState>>,
    /// When each pod was dropped, by the UID of its virtual pod.
    dropped: Mutex<BTreeMap<String, Instant>>,
}

impl Nodes {
    pub fn host_pod_read(&self, h: &HookPod, virtual_pod: &PodId, now: Instant) {
        // vcluster keeps no Node for the sake of a DaemonSet's pod.
        if h.is_terminating || h.is_of_daemon_set {
            return self.drop_pod(virtual_pod, now);
        }
        let Some(node) = h.node.as_ref().filter(|_| !self.dropped.lock().contains_key(&virtual_pod.uid))
        else {
            return;
        };
        let mut nodes = self.nodes.lock();
        let state = nodes.entry(node.to_owned()).or_default();
        let is_new = state.pods.insert(virtual_pod.uid.clone(), virtual_pod.clone()).is_none();
        if is_new && state.true_reads_since.is_some_and(|since| now - since >= NEW_POD_RECONCILES_AFTER) {
            state.true_reads_since = Some(now);
        }
    }

    pub fn drop_pod(&self, virtual_pod: &PodId, now: Instant) {
        if self.dropped.lock().insert(virtual_pod.uid.clone(), now).is_none() {
            self.nodes.lock().values_mut().for_each(|state| drop(state.pods.remove(&virtual_pod.uid)));
        }
    }

    pub fn read(&self, json: &str, form: ReplyForm, now: Instant) -> Option<String> {
        let node = RawObject::new(json.as_bytes()).ok()?;
        let mut nodes = self.nodes.lock();
        let state = nodes.get_mut(&node.id.name)?;
        if state.last_read != node.id || state.last_read_version != node.resource_version {
            let whole: Value = json.parse().ok()?;
            let addresses =
                Vec::<NodeAddress>::deserialize(&whole["status"]["addresses"]).unwrap_or_default();
            state.last_read = node.id;
            state.last_read_version = node.resource_version;
            state.true_reads_since = Some(now);
            // vcluster leaves a Node without an address if it cannot create the Node's Service, and tries again later.
            state.awaits_update = addresses.is_empty() || addresses.iter().any(|at| at.address.is_empty());
        }
        if state.awaits_update || now < state.true_reads_since? + TRUE_READS_FOR || state.pods.is_empty() {
            return None;
        }
        state.was_labelled = true;
        let mut reply: Value =
            if form == ReplyForm::Short { json!({"metadata": {}}) } else { json.parse().ok()? };
        let labels = reply.get_mut("metadata")?.as_object_mut()?.entry("labels").or_insert(json!({}));
        labels
            .as_object_mut()?
            .insert("vcluster.loft.sh/controlled-by".to_owned(), "pod-status-syncer".into());
        Some(reply.to_string())
    }

    pub fn update(&self, json: &str) {
        if let Ok(node) = RawObject::new(json.as_bytes())
            && let Some(state) = self.nodes.lock().get_mut(&node.id.name)
        {
            state.awaits_update |= state.last_read_version == node.resource_version;
        }
    }

    /// Call this once a minute. A check that fails is repeated next time.
    pub async fn check_labelled_nodes(&self, servers: &impl Servers) {
        let now = servers.now().instant;
        self.dropped.lock().retain(|_, at| now < *at + DROPPED_FOR);
        self.nodes.lock().retain(|_, state| state.was_labelled || !state.pods.is_empty());
        let labelled = |state: &&NodeState| state.was_labelled;
        let due: Vec<_> =
            self.nodes.lock().values().filter(labelled).map(|state| state.last_read.clone()).collect();
        for node in due {
            let has_failed = self.check(&node, servers).await.is_err();
            self.nodes.lock().entry(node.name).and_modify(|state| state.was_labelled = has_failed);
        }
    }

    async fn check(&self, node: &PodId, servers: &impl Servers) -> Result<(), ApiError> {
        let any_pod = || self.nodes.lock().get(&node.name)?.pods.values().next().cloned();
        while let Some(pod) = any_pod() {
            let stored = servers.get_pod(Side::Virtual, &pod, READ_TIMEOUT).await?;
            if stored.is_some_and(|json| RawObject::new(&json).is_ok_and(|stored| stored.id == pod)) {
                return Ok(());
            }
            self.drop_pod(&pod, servers.now().instant);
        }
        servers.touch_node(&node.name, &node.uid).await
    }
}

#[cfg(test)]
mod tests;
