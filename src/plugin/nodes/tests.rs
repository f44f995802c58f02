use std::cell::{Cell, RefCell};

use bytes::Bytes;
use futures::FutureExt;

use super::*;
use crate::{plugin::hooks::Hooks, sync::plan::Patch};

/// A Node that has had the resident `a` for a while.
struct Lab {
    hooks: Hooks,
    nodes: PerSide<Value>,
    has_virtual_node: bool,
    now: Instant,
    /// The UID that the virtual server has under each name.
    stored_uid: &'static str,
    is_down: Cell<bool>,
    touched: RefCell<Vec<String>>,
}

fn host_pod(name: &str) -> Value {
    let annotations = json!({"vcluster.loft.sh/object-namespace": "ns", "vcluster.loft.sh/object-name": name,
        "vcluster.loft.sh/object-uid": name});
    json!({"metadata": {"name": name, "uid": "h", "resourceVersion": "1", "annotations": annotations}, "spec": {"nodeName": "n1"}})
}

fn virtual_pod(name: &str, uid: &str) -> String {
    json!({"metadata": {"namespace": "ns", "name": name, "uid": uid, "resourceVersion": "1"}, "spec": {}})
        .to_string()
}

impl Lab {
    fn new(labelled_side: Side) -> Self {
        let hooks = Hooks::new(true);
        hooks.nodes.get_or_init(|| Nodes::new(labelled_side));
        let node = json!({"metadata": {"name": "n1", "uid": "n", "resourceVersion": "1", "labels": {"a": "b"}},
            "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}});
        let mut lab = Self {
            hooks,
            nodes: PerSide::new(|_| node.clone()),
            has_virtual_node: true,
            now: Instant::now(),
            stored_uid: "a",
            is_down: false.into(),
            touched: RefCell::default(),
        };
        lab.read_host_pod(&host_pod("a"));
        assert!(!lab.is_spared());
        lab.wait(2);
        assert!(lab.is_spared());
        lab
    }

    fn nodes(&self) -> &Nodes {
        self.hooks.nodes.get().unwrap()
    }

    fn wait(&mut self, seconds: u64) {
        self.now += Duration::from_secs(seconds);
        self.nodes().check_due(self, self.now).now_or_never().unwrap();
    }

    fn next_version(&mut self, side: Side) -> &mut Value {
        self.nodes[side]["metadata"]["resourceVersion"] = "2".into();
        &mut self.nodes[side]
    }

    fn read_host_pod(&self, pod: &Value) {
        self.hooks.read(Side::Host, &pod.to_string(), self.now);
    }

    fn read_a_with(&self, path: [&str; 2], value: Value) {
        let mut pod = host_pod("a");
        match &mut pod[path[0]][path[1]] {
            Value::Object(members) => members.extend(value.as_object().unwrap().clone()),
            other => *other = value,
        }
        self.read_host_pod(&pod);
    }

    fn read_node(&self, side: Side, is_alone: bool) -> Option<String> {
        self.nodes()
            .read(side, &self.nodes[side].to_string(), is_alone, self, self.now)
            .now_or_never()
            .unwrap()
    }

    /// Reads as a reconcile does.
    fn is_spared(&self) -> bool {
        let ends_at_virtual_node = self.has_virtual_node && self.read_node(Side::Virtual, true).is_some();
        if self.nodes().labelled_side == Side::Virtual {
            return ends_at_virtual_node;
        }
        assert!(!ends_at_virtual_node);
        self.read_node(Side::Host, true).is_some()
    }

    fn answer<T>(&self, answer: T) -> Result<T, ServerError> {
        if self.is_down.get() { Err(ServerError::NoCredentials) } else { Ok(answer) }
    }
}

impl Servers for Lab {
    async fn get_pod(&self, _: Side, pod: &PodId) -> Result<Option<Bytes>, ServerError> {
        self.answer(Some(virtual_pod(&pod.name, self.stored_uid).into()))
    }

    async fn patch_virtual_status(&self, _: &PodId, patch: Patch) -> Result<(), ServerError> {
        panic!("a write: {}", patch.body)
    }

    fn host_pod_names(&self, _: &PodId) -> Vec<PodId> {
        Vec::new()
    }
}

impl VirtualNodes for Lab {
    async fn has_node(&self, _: &str) -> Result<bool, ServerError> {
        self.answer(self.has_virtual_node)
    }

    async fn touch_node(&self, node: &NodeMetadata) -> Result<(), ServerError> {
        self.answer(()).map(|()| self.touched.borrow_mut().push(node.name.clone()))
    }
}

#[test]
fn a_reconcile_is_spared_only_while_it_could_change_nothing() {
    type Change = fn(&mut Lab);
    // Whether the reconcile is spared at once, and whether it is 2 s later.
    let cases: [(Change, [bool; 2]); 12] = [
        (|lab| lab.read_host_pod(&host_pod("b")), [true, true]),
        (|lab| (lab.wait(300), lab.read_host_pod(&host_pod("a"))).1, [true, true]),
        (|lab| (lab.wait(300), lab.read_host_pod(&host_pod("b"))).1, [false, true]),
        (|lab| _ = lab.next_version(Side::Virtual), [false, true]),
        (|lab| _ = lab.next_version(lab.nodes().labelled_side), [false, true]),
        (|lab| lab.has_virtual_node = false, [false, false]),
        (|lab| lab.next_version(Side::Virtual)["status"] = json!({}), [false, false]),
        (
            |lab| lab.next_version(Side::Virtual)["status"]["addresses"][0]["address"] = "".into(),
            [false, false],
        ),
        (|lab| lab.nodes().update(&lab.nodes[Side::Virtual].to_string()), [false, false]),
        (|lab| lab.read_a_with(["metadata", "labels"], json!({CONTROLLED_BY: "other"})), [false, false]),
        (|lab| lab.read_a_with(["spec", "nodeName"], json!("n2")), [false, false]),
        (
            |lab| {
                lab.read_a_with(
                    ["metadata", "annotations"],
                    json!({"vcluster.loft.sh/owner-set-kind": "DaemonSet"}),
                )
            },
            [false, false],
        ),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        for side in Side::BOTH {
            let mut lab = Lab::new(side);
            change(&mut lab);
            assert_eq!(
                [lab.is_spared(), (lab.wait(2), lab.is_spared()).1],
                expected,
                "case {index}, {side:?}"
            );
        }
    }
}

#[test]
fn a_late_read_does_not_bring_a_deleted_resident_back() {
    let deletions: [fn(&Lab); 3] = [
        |lab| lab.hooks.before_deletion(Side::Host, &host_pod("a").to_string(), lab.now),
        |lab| lab.hooks.before_deletion(Side::Virtual, &virtual_pod("a", "a"), lab.now),
        |lab| lab.read_a_with(["metadata", "deletionTimestamp"], json!("2030-01-01T00:00:00Z")),
    ];
    for delete in deletions {
        let mut lab = Lab::new(Side::Virtual);
        delete(&lab);
        assert!(!lab.is_spared());
        lab.wait(1);
        lab.read_host_pod(&host_pod("a"));
        assert!(!lab.is_spared());
        lab.wait(60);
        assert!(lab.nodes().table.lock().deleted.is_empty());
    }
}

#[test]
fn the_next_plugin_in_the_chain_gets_the_whole_node() {
    let lab = Lab::new(Side::Virtual);
    let mut expected = lab.nodes[Side::Virtual].clone();
    expected["metadata"]["labels"][CONTROLLED_BY] = "pod-status-syncer".into();
    assert_eq!(lab.read_node(Side::Virtual, false).unwrap().parse::<Value>().unwrap(), expected);
}

#[test]
fn a_node_whose_residents_have_vanished_unseen_is_touched_once() {
    let mut lab = Lab::new(Side::Virtual);
    lab.wait(60);
    assert!(lab.is_spared() && lab.touched.borrow().is_empty());

    (lab.stored_uid, lab.is_down) = ("another", true.into());
    lab.wait(60);
    lab.is_down.set(false);
    for _ in 0..3 {
        lab.wait(60);
        assert_eq!((lab.is_spared(), &*lab.touched.borrow()), (false, &vec!["n1".to_owned()]));
    }
    let table = lab.nodes().table.lock();
    assert!(table.nodes.is_empty() && table.homes.is_empty());
}
