use futures::FutureExt;
use serde_json::{Value, json};

use super::*;
use crate::testing::servers::{OnePod, hooks};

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

fn replied(pod: &Value, reply: Option<String>) -> Value {
    reply.map_or_else(|| pod.clone(), |reply| reply.parse().unwrap())
}

fn get(hooks: &Hooks, side: Side, pod: &Value) -> Value {
    if side == V {
        let mut at = Instant::now();
        while hooks.read_virtual(&pod.to_string(), at) {
            at += Duration::from_millis(20);
        }
        return pod.clone();
    }
    let outcome = hooks.read_host(&pod.to_string(), ReplyForm::Whole, OnePod::new(None).now);
    replied(pod, outcome.and_then(|outcome| outcome.reply))
}

fn put(hooks: &Hooks, side: Side, pod: &Value, stored: Option<&Value>) -> Result<Value, HookError> {
    Ok(replied(pod, hooks.update(side, &pod.to_string(), &OnePod::new(stored)).now_or_never().unwrap()?))
}

#[test]
fn only_the_status_of_a_tenants_host_pod_is_shown_falsely() {
    let (hooks, v, h) = (&hooks(), virtual_pod(1, "virtual"), host_pod(1, "host"));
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
    let hooks = &hooks();
    get(hooks, V, &virtual_pod(10, "new"));
    get(hooks, V, &virtual_pod(9, "old"));
    assert_eq!(get(hooks, H, &host_pod(1, "host"))["status"]["message"], "new");
    put(hooks, V, &virtual_pod(9, "new"), None).unwrap();
    assert_eq!(get(hooks, H, &host_pod(1, "host"))["status"]["message"], "old");
}

#[test]
fn a_list_of_huge_pods_does_not_push_out_what_a_reconcile_has_just_read() {
    for (small_pods, expected) in [(0, "virtual"), (64, "host")] {
        let hooks = &hooks();
        get(hooks, V, &virtual_pod(1, "virtual"));
        for number in 0..8 + small_pods {
            let message = "x".repeat(if number < 8 { 1 << 20 } else { 1 });
            get(hooks, V, &with(virtual_pod(1, &message), "uid", json!(number.to_string())));
        }
        assert_eq!(get(hooks, H, &host_pod(1, "host"))["status"]["message"], expected);
    }
}

#[test]
fn the_lists_of_a_starting_vcluster_cost_no_reads_but_a_later_round_is_followed_up() {
    let hooks = &hooks();
    let turn_after_read = || {
        get(hooks, H, &host_pod(1, "host"));
        hooks.writer.backlog.lock().take_due(Instant::now())
    };
    hooks.writer.backlog.lock().vcluster_is_starting = true;
    assert_eq!([turn_after_read(), turn_after_read()], [None, None]);
    hooks.writer.backlog.lock().end_minute();
    assert!(turn_after_read().is_some());
}

#[test]
fn a_read_of_the_metadata_alone_is_not_taken_for_the_pod() {
    let (hooks, v) = (&hooks(), virtual_pod(1, "virtual"));
    get(hooks, V, &json!({"metadata": v["metadata"]}));
    get(hooks, V, &v);
    assert_eq!(get(hooks, H, &host_pod(1, "host"))["status"], v["status"]);
}

#[test]
fn another_controllers_pod_is_read_and_written_as_it_is() {
    let marked = |pod| with(pod, "labels", json!({"vcluster.loft.sh/controlled-by": "other"}));
    let hooks = &hooks();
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
            let hooks = &hooks();
            let mut held = labelled(get(hooks, side, &virtual_pod(1, "first")));
            held["status"]["message"] = "false".into();
            assert_eq!(&put(hooks, side, &held, stored.as_ref()).unwrap(), expected, "{stored:?}");
        }
    }
}

#[test]
fn a_version_that_was_never_read_needs_the_server_to_vouch_for_it() {
    let (hooks, held) = (&hooks(), host_pod(5, "false"));
    assert_eq!(put(hooks, H, &held, None), Err(HookError::Forgotten));
    assert_eq!(put(hooks, H, &held, Some(&host_pod(6, "true"))), Err(HookError::Forgotten));
    assert_eq!(put(hooks, H, &held, Some(&host_pod(5, "true"))).unwrap()["status"]["message"], "true");
}

#[test]
fn in_any_order_of_reads_an_update_carries_the_status_of_the_version_that_it_names() {
    for seed in 0..200 {
        let (mut rng, hooks) = (fastrand::Rng::with_seed(seed), &hooks());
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
fn a_newer_virtual_pod_waits_for_the_read_of_the_host_pod_but_not_for_long() {
    let (hooks, start) = (&hooks(), Instant::now());
    let must_wait = |version, milliseconds| {
        hooks.read_virtual(
            &virtual_pod(version, &version.to_string()).to_string(),
            start + Duration::from_millis(milliseconds),
        )
    };
    assert_eq!(
        [must_wait(2, 0), must_wait(2, 0), must_wait(1, 0), must_wait(3, 0)],
        [false, false, false, true]
    );
    assert_eq!(get(hooks, H, &host_pod(1, "host"))["status"]["message"], "2");
    assert!(!must_wait(3, 0));
    assert_eq!([must_wait(4, 19), must_wait(4, 20)], [true, false], "no host pod was read");
}
