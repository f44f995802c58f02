use futures::FutureExt;

use super::*;
use crate::{
    plugin::hooks::Hooks,
    testing::servers::{OnePod, hooks},
};

/// A Node on which the pod `a` has run for a while.
struct Lab {
    hooks: Hooks,
    node: Value,
    servers: OnePod,
}

fn host_pod(name: &str) -> Value {
    let annotations = json!({"vcluster.loft.sh/object-namespace": "ns", "vcluster.loft.sh/object-name": name,
        "vcluster.loft.sh/object-uid": name});
    json!({"metadata": {"name": name, "uid": "h", "resourceVersion": "1", "annotations": annotations}, "spec": {"nodeName": "n1"}})
}

fn virtual_pod(uid: &str) -> Value {
    json!({"metadata": {"namespace": "ns", "name": "a", "uid": uid, "resourceVersion": "1"}, "spec": {}})
}

impl Lab {
    fn new() -> Self {
        let node = json!({"metadata": {"name": "n1", "uid": "n", "resourceVersion": "1", "labels": {"a": "b"}},
            "status": {"addresses": [{"type": "InternalIP", "address": "192.0.2.1"}]}});
        let mut lab = Self { hooks: hooks(), node, servers: OnePod::new(Some(&virtual_pod("a"))) };
        lab.read_host_pod(&host_pod("a"));
        assert!(!lab.is_labelled());
        lab.wait(2);
        assert!(lab.is_labelled());
        lab
    }

    fn nodes(&self) -> &Nodes {
        self.hooks.nodes.as_ref().unwrap()
    }

    fn wait(&mut self, seconds: u64) {
        self.servers.now.instant += Duration::from_secs(seconds);
        if seconds >= 60 {
            self.nodes().check_labelled_nodes(&self.servers).now_or_never().unwrap();
        }
    }

    fn next_version(&mut self) -> &mut Value {
        self.node["metadata"]["resourceVersion"] = "2".into();
        &mut self.node
    }

    fn read_host_pod(&self, pod: &Value) {
        self.hooks.read_host(&pod.to_string(), ReplyForm::Short, self.servers.now);
    }

    fn read_a_with(&self, edit: impl FnOnce(&mut Value)) {
        let mut pod = host_pod("a");
        edit(&mut pod["metadata"]);
        self.read_host_pod(&pod);
    }

    fn delete(&self, side: Side, pod: &Value) {
        self.hooks.delete(side, &pod.to_string(), &self.servers).now_or_never().unwrap();
    }

    fn read_node(&self, form: ReplyForm) -> Option<String> {
        self.nodes().read(&self.node.to_string(), form, self.servers.now.instant)
    }

    fn is_labelled(&self) -> bool {
        self.read_node(ReplyForm::Short).is_some()
    }
}

#[test]
fn a_node_is_labelled_only_while_its_reconcile_could_change_nothing() {
    type Change = fn(&mut Lab);
    // Whether the Node is labelled at once, and whether it is 2 s later.
    let cases: [(Change, [bool; 2]); 8] = [
        (|lab| lab.read_host_pod(&host_pod("b")), [true, true]),
        (|lab| (lab.wait(300), lab.read_host_pod(&host_pod("a"))).1, [true, true]),
        (|lab| (lab.wait(300), lab.read_host_pod(&host_pod("b"))).1, [false, true]),
        (|lab| _ = lab.next_version(), [false, true]),
        (|lab| lab.next_version()["status"] = json!({}), [false, false]),
        (|lab| lab.next_version()["status"]["addresses"][0]["address"] = "".into(), [false, false]),
        (|lab| lab.nodes().update(&lab.node.to_string()), [false, false]),
        (
            |lab| {
                lab.read_a_with(|a| a["annotations"]["vcluster.loft.sh/owner-set-kind"] = "DaemonSet".into())
            },
            [false, false],
        ),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        let mut lab = Lab::new();
        change(&mut lab);
        assert_eq!([lab.is_labelled(), (lab.wait(2), lab.is_labelled()).1], expected, "case {index}");
    }
}

#[test]
fn a_late_read_does_not_bring_a_deleted_pod_back() {
    let deletions: [fn(&Lab); 3] = [
        |lab| lab.delete(Side::Host, &host_pod("a")),
        |lab| lab.delete(Side::Virtual, &virtual_pod("a")),
        |lab| lab.read_a_with(|a| a["deletionTimestamp"] = "2030-01-01T00:00:00Z".into()),
    ];
    for delete in deletions {
        let mut lab = Lab::new();
        delete(&lab);
        assert!(!lab.is_labelled());
        lab.wait(1);
        lab.read_host_pod(&host_pod("a"));
        assert!(!lab.is_labelled());
        lab.wait(60);
        assert!(lab.nodes().dropped.lock().is_empty());
    }
}

#[test]
fn the_next_plugin_in_the_chain_gets_the_whole_node() {
    let lab = Lab::new();
    let mut expected = lab.node.clone();
    expected["metadata"]["labels"]["vcluster.loft.sh/controlled-by"] = "pod-status-syncer".into();
    assert_eq!(lab.read_node(ReplyForm::Whole).unwrap().parse::<Value>().unwrap(), expected);
}

#[test]
fn a_node_whose_pods_have_vanished_unseen_is_touched_once() {
    let mut lab = Lab::new();
    lab.wait(60);
    assert!(lab.is_labelled() && lab.servers.touched_nodes.borrow().is_empty());

    (lab.servers.pod, lab.servers.is_down) = (Some(virtual_pod("another")), true.into());
    lab.wait(60);
    lab.servers.is_down.set(false);
    for _ in 0..3 {
        lab.wait(60);
        assert_eq!(
            (lab.is_labelled(), &*lab.servers.touched_nodes.borrow()),
            (false, &vec!["n1".to_owned()])
        );
    }
    assert!(lab.nodes().nodes.lock().is_empty());
}
