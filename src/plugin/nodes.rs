//! Spares vcluster the reconcile of a Node that cannot change anything.
//!
//! vcluster reconciles a Node at each change of one of its pods, and lists those pods to see whether the Node is still
//! needed. Each pod of that list costs a call of the read hook. A Node that is shown with the label `controlled-by` ends
//! the reconcile before the list, so the plugin shows that label while both of these hold:
//!
//! - The Node has a *resident*: a host pod that keeps it needed. Each deletion that vcluster makes or reads removes
//!   the resident first, so the reconcile that follows the last pod's deletion is a true one.
//! - Nothing is left to do for the Node itself: it has not changed lately, and no update of it has failed.
//!
//! The reconcile of a real Node reads the virtual Node and then the host's, so there the host's gets the label.
//!
//! Both halves of a pod can also vanish with no hook being called. So a minute after a spared reconcile, the plugin
//! checks that a resident exists. If none does, it touches the Node, which brings a true reconcile.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::NodeAddress;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};

use super::servers::{ServerError, Servers};
use crate::sync::pod::{PerSide, PodId, RawObject, Side};

const CONTROLLED_BY: &str = "vcluster.loft.sh/controlled-by";
/// A hook cannot tell the reconcile from a Node's other readers, so a Node is shown as it is for a time, not once.
const TRUE_READS_FOR: Duration = Duration::from_secs(2);
/// A true reconcile also restores the Node's Service on the host, whose deletion no hook shows. So a new pod brings a
/// true reconcile too, unless the Node has had one within this time.
const NEW_POD_RECONCILES_AFTER: Duration = Duration::from_secs(300);
const CHECK_AFTER: Duration = Duration::from_secs(60);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Node {
    metadata: NodeMetadata,
    status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeMetadata {
    pub name: String,
    pub uid: String,
    resource_version: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct NodeStatus {
    addresses: Vec<NodeAddress>,
}

impl NodeStatus {
    /// vcluster leaves a Node so if it cannot create the Node's Service, and tries again at each reconcile.
    fn lacks_address(&self) -> bool {
        self.addresses.is_empty() || self.addresses.iter().any(|address| address.address.is_empty())
    }
}

struct NodeState {
    /// The virtual pods of the residents, by UID.
    residents: BTreeMap<String, PodId>,
    last_read: PerSide<NodeMetadata>,
    true_reads_since: Instant,
    /// vcluster will go on trying to update the version of the virtual Node that it last read.
    awaits_update: bool,
    /// Set if a reconcile may have been spared since the last check.
    check_at: Option<Instant>,
}

#[derive(Default)]
struct Table {
    nodes: BTreeMap<String, NodeState>,
    /// The node of each resident, by the UID of its virtual pod.
    homes: BTreeMap<String, String>,
    /// Pods that are being deleted, with the time of the deletion. vcluster can still read an older version of one, which
    /// must not make it a resident again.
    deleted: BTreeMap<String, Instant>,
}

impl Table {
    fn remove_resident(&mut self, virtual_uid: &str, now: Instant) {
        let Some(node) = self.homes.remove(virtual_uid) else { return };
        let Some(state) = self.nodes.get_mut(&node) else { return };
        state.residents.remove(virtual_uid);
        if state.residents.is_empty() {
            // vcluster normally deletes the Node in the meantime, and then the check finds nothing to touch.
            state.check_at = Some(now + CHECK_AFTER);
        }
    }
}

pub trait VirtualNodes {
    async fn has_node(&self, name: &str) -> Result<bool, ServerError>;
    /// Changes the virtual Node and changes it back, unless it has gone.
    async fn touch_node(&self, node: &NodeMetadata) -> Result<(), ServerError>;
}

pub struct Nodes {
    /// The side whose Node is shown with the label.
    pub labelled_side: Side,
    table: Mutex<Table>,
}

impl Nodes {
    pub fn new(labelled_side: Side) -> Self {
        Self { labelled_side, table: Mutex::default() }
    }

    pub(super) fn add_resident(&self, node: &str, virtual_pod: &PodId, now: Instant) {
        let mut table = self.table.lock();
        let is_at_home = table.homes.get(&virtual_pod.uid).is_some_and(|home| home == node);
        if is_at_home || table.deleted.contains_key(&virtual_pod.uid) {
            return;
        }
        table.remove_resident(&virtual_pod.uid, now);
        table.homes.insert(virtual_pod.uid.clone(), node.to_owned());
        let state = table.nodes.entry(node.to_owned()).or_insert_with(|| NodeState {
            residents: BTreeMap::new(),
            last_read: PerSide::default(),
            true_reads_since: now,
            awaits_update: false,
            check_at: None,
        });
        state.residents.insert(virtual_pod.uid.clone(), virtual_pod.clone());
        if now - state.true_reads_since >= NEW_POD_RECONCILES_AFTER {
            state.true_reads_since = now;
        }
    }

    pub(super) fn remove_resident(&self, virtual_uid: &str, now: Instant) {
        self.table.lock().remove_resident(virtual_uid, now);
    }

    pub(super) fn pod_is_being_deleted(&self, virtual_uid: &str, now: Instant) {
        let mut table = self.table.lock();
        table.remove_resident(virtual_uid, now);
        table.deleted.insert(virtual_uid.to_owned(), now);
    }

    /// The reply to vcluster's read of a Node.
    pub async fn read(
        &self,
        side: Side,
        json: &str,
        may_omit_unchanged: bool,
        servers: &impl VirtualNodes,
        now: Instant,
    ) -> Option<String> {
        let node: Node = serde_json::from_str(json).ok()?;
        if !self.spares(side, &node, now) {
            return None;
        }
        // No hook is called for a virtual Node that has been deleted, and the reconcile must create that Node again.
        if side == Side::Host && !servers.has_node(&node.metadata.name).await.ok()? {
            return None;
        }
        let mut reply: Value =
            if may_omit_unchanged { json!({"metadata": {}}) } else { json.parse().ok()? };
        let labels = reply.get_mut("metadata")?.as_object_mut()?.entry("labels").or_insert(json!({}));
        labels.as_object_mut()?.insert(CONTROLLED_BY.to_owned(), "pod-status-syncer".into());
        Some(reply.to_string())
    }

    /// Records a read, and returns whether a reconcile may end with it.
    fn spares(&self, side: Side, Node { metadata, status }: &Node, now: Instant) -> bool {
        let mut table = self.table.lock();
        let Some(state) = table.nodes.get_mut(&metadata.name) else { return false };
        if state.last_read[side] != *metadata {
            (state.last_read[side], state.true_reads_since) = (metadata.clone(), now);
            if side == Side::Virtual {
                state.awaits_update = status.lacks_address();
            }
        }
        let has_work = state.awaits_update || now < state.true_reads_since + TRUE_READS_FOR;
        if side != self.labelled_side || has_work || state.residents.is_empty() {
            return false;
        }
        state.check_at.get_or_insert(now + CHECK_AFTER);
        true
    }

    pub fn update(&self, json: &str) {
        if let Ok(Node { metadata, .. }) = serde_json::from_str(json)
            && let Some(state) = self.table.lock().nodes.get_mut(&metadata.name)
            && state.last_read[Side::Virtual] == metadata
        {
            state.awaits_update = true;
        }
    }

    /// Checks the Nodes that are due. A check that fails is repeated a minute later.
    pub async fn check_due(&self, servers: &(impl Servers + VirtualNodes), now: Instant) {
        self.table.lock().deleted.retain(|_, at| now < *at + CHECK_AFTER);
        let is_due = |state: &NodeState| state.check_at.is_some_and(|at| at <= now);
        let mut due = Vec::new();
        for (name, state) in self.table.lock().nodes.iter_mut().filter(|(_, state)| is_due(state)) {
            state.check_at = None;
            due.push(name.clone());
        }
        for name in due {
            if self.check(&name, servers, now).await.is_err()
                && let Some(state) = self.table.lock().nodes.get_mut(&name)
            {
                state.check_at = Some(now + CHECK_AFTER);
            }
        }
    }

    async fn check(
        &self,
        name: &str,
        servers: &(impl Servers + VirtualNodes),
        now: Instant,
    ) -> Result<(), ServerError> {
        let any_resident = || self.table.lock().nodes.get(name)?.residents.values().next().cloned();
        while let Some(pod) = any_resident() {
            let stored = servers.get_pod(Side::Virtual, &pod).await?;
            if stored.is_some_and(|json| RawObject::new(&json).is_ok_and(|stored| stored.id == pod)) {
                return Ok(());
            }
            self.remove_resident(&pod.uid, now);
        }
        let last_read = self.table.lock().nodes.get(name).map(|state| state.last_read[Side::Virtual].clone());
        // No reconcile was spared of a Node that was never read.
        if let Some(node) = last_read.filter(|node| !node.uid.is_empty()) {
            servers.touch_node(&node).await?;
        }
        let mut table = self.table.lock();
        if table.nodes.get(name).is_some_and(|state| state.residents.is_empty()) {
            table.nodes.remove(name);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
