use std::time::Duration;

use bytes::Bytes;
use futures::FutureExt;
use serde_json::{Value, json};

use super::*;
use crate::{
    plugin::{deletions::Hold, servers::ServerError, turns::Turns},
    sync::plan::Patch,
};

const V: Side = Side::Virtual;
const H: Side = Side::Host;

fn virtual_pod(version: u32, message: &str) -> Value {
    json!({"metadata": {"namespace": "ns", "name": "web", "uid": "v", "resourceVersion": version.to_string(),
        "managedFields": [{"manager": message}]}, "spec": {"nodeName": ""}, "status": {"message": message}})
}

fn host_pod(version: u32, message: &str) -> Value {
    let mut pod = virtual_pod(version, message);
    pod["metadata"]["uid"] = "h".into();
    pod["metadata"]["annotations"] = json!({"vcluster.loft.sh/object-namespace": "ns",
        "vcluster.loft.sh/object-name": "web", "vcluster.loft.sh/object-uid": "v"});
    pod
}

fn with(mut pod: Value, key: &str, value: Value) -> Value {
    pod["metadata"][key] = value;
    pod
}

/// Each server has this one pod.
struct Stored<'a>(Option<&'a Value>);

impl Servers for Stored<'_> {
    async fn get_pod(&self, _: Side, _: &PodId) -> Result<Option<Bytes>, ServerError> {
        Ok(self.0.map(|pod| pod.to_string().into()))
    }

    async fn patch_virtual_status(&self, _: &PodId, patch: Patch) -> Result<(), ServerError> {
        panic!("a write: {}", patch.body)
    }

    fn host_pod_names(&self, virtual_pod: &PodId) -> Vec<PodId> {
        vec![virtual_pod.clone()]
    }
}

fn replied(pod: &Value, reply: Option<String>) -> Value {
    reply.map_or_else(|| pod.clone(), |reply| reply.parse().unwrap())
}

fn get(hooks: &Hooks, side: Side, pod: &Value) -> Value {
    replied(pod, hooks.read(side, &pod.to_string(), Instant::now()).reply)
}

fn put(hooks: &Hooks, side: Side, pod: &Value, stored: Option<&Value>) -> Result<Value, HookError> {
    Ok(replied(pod, hooks.update(side, &pod.to_string(), &Stored(stored)).now_or_never().unwrap()?))
}

#[test]
fn only_the_status_of_a_tenants_host_pod_is_shown_falsely() {
    let (hooks, v, h) = (&Hooks::default(), virtual_pod(1, "virtual"), host_pod(1, "host"));
    assert_eq!(get(hooks, H, &h), h, "no virtual pod was read");
    assert_eq!(get(hooks, V, &v), v);
    let mut shown = h.clone();
    shown["status"] = v["status"].clone();
    assert_eq!(get(hooks, H, &h), shown);

    let control_plane = with(host_pod(2, "host"), "annotations", Value::Null);
    assert_eq!(get(hooks, H, &control_plane), control_plane);
    // A virtual pod has these annotations in a nested vcluster, or if a tenant forges them.
    let annotated = with(host_pod(3, "another virtual pod"), "uid", json!("other"));
    assert_eq!(get(hooks, V, &annotated), annotated);
}

#[test]
fn a_slow_list_does_not_bring_an_old_status_back_but_a_restore_does() {
    let hooks = &Hooks::default();
    get(hooks, V, &virtual_pod(10, "new"));
    get(hooks, V, &virtual_pod(9, "old"));
    assert_eq!(get(hooks, H, &host_pod(1, "host"))["status"]["message"], "new");
    put(hooks, V, &virtual_pod(9, "new"), None).unwrap();
    assert_eq!(get(hooks, H, &host_pod(1, "host"))["status"]["message"], "old");
}

#[test]
fn a_list_of_huge_pods_does_not_push_out_what_a_reconcile_has_just_read() {
    for (seconds_later, expected) in [(0, "virtual"), (2, "host")] {
        let (hooks, now) = (&Hooks::default(), Instant::now());
        hooks.read(V, &virtual_pod(1, "virtual").to_string(), now);
        for number in 0..8 {
            let huge = with(virtual_pod(1, &"x".repeat(1 << 20)), "uid", json!(number.to_string()));
            hooks.read(V, &huge.to_string(), now + Duration::from_secs(seconds_later));
        }
        let h = host_pod(1, "host");
        let reply = hooks.read(H, &h.to_string(), now + Duration::from_secs(seconds_later)).reply;
        assert_eq!(replied(&h, reply)["status"]["message"], expected);
    }
}

#[test]
fn another_controllers_pod_is_read_and_written_as_it_is() {
    let marked = |pod| with(pod, "labels", json!({"vcluster.loft.sh/controlled-by": "other"}));
    let hooks = &Hooks::default();
    get(hooks, V, &virtual_pod(1, "virtual"));
    for (side, pod) in [(H, marked(host_pod(1, "host"))), (V, marked(virtual_pod(2, "virtual")))] {
        assert_eq!(get(hooks, side, &pod), pod);
        let mut written = pod.clone();
        written["status"]["message"] = "by the other controller".into();
        assert_eq!(put(hooks, side, &written, Some(&pod)).unwrap(), written);
    }
    assert_eq!(get(hooks, H, &host_pod(2, "host")), host_pod(2, "host"));
}

#[test]
fn an_update_follows_status_writes_and_nothing_else() {
    let labelled = |pod| with(pod, "labels", json!({"by": "vcluster"}));
    let mut bound = virtual_pod(2, "second");
    bound["spec"]["nodeName"] = "n1".into();
    let followed = with(labelled(virtual_pod(2, "second")), "managedFields", Value::Null);
    let unchanged = labelled(virtual_pod(1, "first"));
    for (stored, expected) in [
        (None, &unchanged),
        (Some(virtual_pod(1, "first")), &unchanged),
        (Some(virtual_pod(2, "second")), &followed),
        (Some(with(virtual_pod(2, "second"), "labels", json!({"by": "tenant"}))), &unchanged),
        (
            Some(with(virtual_pod(2, "second"), "deletionTimestamp", json!("2030-01-01T00:00:00Z"))),
            &unchanged,
        ),
        (Some(with(virtual_pod(2, "second"), "uid", json!("recreated"))), &unchanged),
        (Some(bound), &unchanged),
    ] {
        for side in Side::BOTH {
            let hooks = &Hooks::default();
            let mut held = labelled(get(hooks, side, &virtual_pod(1, "first")));
            held["status"]["message"] = "false".into();
            assert_eq!(&put(hooks, side, &held, stored.as_ref()).unwrap(), expected, "{stored:?}");
        }
    }
}

#[test]
fn a_version_that_was_never_read_needs_the_server_to_vouch_for_it() {
    let (hooks, held) = (&Hooks::default(), host_pod(5, "false"));
    assert_eq!(put(hooks, H, &held, None), Err(HookError::Forgotten));
    assert_eq!(put(hooks, H, &held, Some(&host_pod(6, "true"))), Err(HookError::Forgotten));
    assert_eq!(put(hooks, H, &held, Some(&host_pod(5, "true"))).unwrap()["status"]["message"], "true");
}

#[test]
fn in_any_order_of_reads_an_update_carries_the_status_of_the_version_that_it_names() {
    for seed in 0..200 {
        let (mut rng, hooks) = (fastrand::Rng::with_seed(seed), &Hooks::default());
        let mut held = Vec::new();
        for _ in 0..40 {
            let side = rng.choice(Side::BOTH).unwrap();
            let at = |side, version: u32| {
                let pod = if side == V { virtual_pod } else { host_pod };
                pod(version, &format!("{side} {version}"))
            };
            held.push((side, get(hooks, side, &at(side, rng.u32(1..12)))));
            let (side, pod) = rng.choice(&held).unwrap().clone();
            // A read of the false status that we showed must not replace the true status.
            get(hooks, side, &pod);
            let stored = rng.bool().then(|| at(side, rng.u32(1..12)));
            let sent = put(hooks, side, &pod, stored.as_ref()).unwrap();
            let version = sent["metadata"]["resourceVersion"].as_str().unwrap();
            assert_eq!(sent["status"]["message"], format!("{side} {version}"), "seed {seed}");
        }
    }
}

#[test]
fn a_deletion_waits_only_for_a_reason_and_only_until_its_deadline() {
    let with_policy = |policy: &str| {
        let mut v = virtual_pod(1, "");
        v["spec"]["restartPolicy"] = policy.into();
        v
    };
    let deleted = |pod| with(pod, "deletionTimestamp", json!("2030-01-01T00:00:00Z"));
    let (server, job, h) = (with_policy("Always"), with_policy("Never"), host_pod(1, ""));
    let mut on_another_node = server.clone();
    on_another_node["spec"]["nodeName"] = "n2".into();
    let mut anothers = h.clone();
    anothers["metadata"]["annotations"]["vcluster.loft.sh/object-uid"] = "earlier".into();
    // The virtual pod, the host pod that vcluster has read, and the one that the host has.
    for case @ (v, read, on_host, expected) in [
        (&server, None, Some(&h), Some((Hold::HostPodUnseen, 600))),
        (&server, None, Some(&anothers), None),
        (&server, None, None, None),
        (&server, Some(&h), Some(&h), Some((Hold::HostPodUnseen, 600))),
        (&on_another_node, Some(&h), Some(&h), None),
        (&deleted(server.clone()), None, Some(&h), None),
        (&job, Some(&h), None, Some((Hold::FinalStatusUnseen, 5))),
        (&job, None, None, Some((Hold::FinalStatusUnseen, 5))),
        (&job, Some(&deleted(h.clone())), Some(&h), None),
        (&json!({"spec": 7}), None, Some(&h), None),
    ] {
        let (hooks, start) = (Hooks::default(), Instant::now());
        get(&hooks, V, v);
        if let Some(h) = read {
            get(&hooks, H, h);
        }
        let hold_after = |seconds| {
            let now = start + Duration::from_secs(seconds);
            hooks.forget_old_holds(now);
            hooks.delete_virtual(&v.to_string(), &Stored(on_host), now).now_or_never().unwrap().err()
        };
        assert_eq!(hold_after(0), expected.map(|(hold, _)| hold), "{case:?}");
        if let Some((hold, deadline)) = expected {
            assert_eq!([hold_after(deadline - 1), hold_after(deadline)], [Some(hold), None], "{case:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_newer_virtual_pod_waits_for_the_read_of_the_host_pod_but_not_for_long() {
    let [old, new] =
        [1, 2].map(|version| PodVersion::of_virtual_pod(&virtual_pod(version, "").to_string()).unwrap());
    let turns = Turns::default();
    assert_eq!([(); 2].map(|()| turns.take(&old).now_or_never()), [Some(()); 2]);
    let mut waiting = Box::pin(turns.take(&new));
    assert_eq!(waiting.as_mut().now_or_never(), None);
    turns.close("v");
    assert_eq!(waiting.now_or_never(), Some(()));

    let start = tokio::time::Instant::now();
    turns.take(&old).await;
    assert_eq!(start.elapsed().as_millis(), 20, "no host pod was read");
}
