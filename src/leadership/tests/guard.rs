use std::time::Instant;

use fastrand::Rng;
use serde_json::{Value, json};

use super::{SECOND, error};
use crate::{
    leadership::{ControlPlanePod, Evidence, Guard, Handover, HandoverFault, ProbeReply},
    sync::{
        Scope,
        engine::PluginInfo,
        pod::RawObject,
        watch::{Frame, Watcher},
    },
    testing::fixture::Fixture,
};

struct Lab {
    guard: Guard,
    virtual_pods: Watcher,
    now: Instant,
}

fn first_frames() -> [Frame; 2] {
    [Frame::PageEnd { version: 1, token: String::new() }, Frame::Opened]
}

impl Lab {
    fn handed_over() -> Self {
        let (rng, now) = (&mut Rng::with_seed(1), Instant::now());
        let guard = Guard::new(vec![Scope::All], rng);
        let mut lab = Self { guard, virtual_pods: Watcher::new(rng.fork()), now };
        lab.connect();
        first_frames().into_iter().for_each(|frame| lab.control_plane(frame));
        lab.answer(Ok(Some(PluginInfo::default())));
        lab
    }

    fn connect(&mut self) {
        for frame in first_frames() {
            self.virtual_pods.poll(self.now);
            self.virtual_pods.receive(&frame, self.now);
        }
    }

    fn control_plane(&mut self, frame: Frame) {
        self.now += SECOND;
        self.guard.watcher.poll(self.now);
        self.guard.receive(&frame, self.now);
    }

    fn answer(&mut self, reply: ProbeReply) {
        self.now = self.guard.probe_at(&self.virtual_pods, self.now).unwrap().max(self.now);
        let probe = self.guard.poll(&self.virtual_pods, self.now).unwrap();
        self.guard.probed(probe, reply, self.now);
    }

    fn reconnect(&mut self) {
        self.virtual_pods.relist();
        self.connect();
    }
}

#[test]
fn any_doubt_about_the_hand_over_stops_writes_but_a_failed_probe_is_none() {
    const STOCK: &[u8] = br#"{"metadata":{"name":"demo-1","resourceVersion":"2"},"spec":{"nodeName":"n1"}}"#;
    type Change = fn(&mut Lab);
    let cases: [(Change, Evidence); 10] = [
        (|_| {}, Evidence::Confirmed),
        (|lab| lab.virtual_pods.relist(), Evidence::Unconfirmed),
        (Lab::reconnect, Evidence::Unconfirmed),
        (|lab| (lab.reconnect(), lab.answer(Err(error(502)))).1, Evidence::Unconfirmed),
        (|lab| lab.control_plane(Frame::Failed(error(500))), Evidence::Unconfirmed),
        (
            |lab| (lab.control_plane(Frame::Failed(error(429))), lab.control_plane(Frame::Opened)).1,
            Evidence::Unconfirmed,
        ),
        (|lab| lab.control_plane(Frame::Object(STOCK.into())), Evidence::Refuted),
        (|lab| lab.answer(Ok(None)), Evidence::Refuted),
        (|lab| lab.answer(Err(error(429))), Evidence::Confirmed),
        (|lab| (0..60).for_each(|_| lab.answer(Err(error(503)))), Evidence::Confirmed),
    ];
    for (index, (change, expected)) in cases.into_iter().enumerate() {
        let mut lab = Lab::handed_over();
        change(&mut lab);
        assert_eq!(lab.guard.evidence(&lab.virtual_pods), expected, "case {index}");
    }
}

#[test]
fn failed_probes_are_reported_only_after_ten_seconds_without_an_answer() {
    for (code, fault, is_cut_off) in [(503, Some(HandoverFault::PluginDead), false), (429, None, true)] {
        let mut lab = Lab::handed_over();
        for _ in 0..2 {
            lab.answer(Ok(Some(PluginInfo::default())));
            (0..10).for_each(|_| lab.answer(Err(error(code))));
            assert!(lab.guard.fault().is_none() && lab.guard.probe_failure().is_none());
        }
        lab.answer(Err(error(code)));
        assert_eq!((lab.guard.fault(), lab.guard.probe_failure().is_some()), (fault, is_cut_off));
    }
}

#[test]
fn two_failed_probes_a_minute_apart_are_no_lasting_failure() {
    let mut lab = Lab::handed_over();
    for _ in 0..2 {
        lab.answer(Err(error(503)));
        lab.now += std::time::Duration::from_secs(60);
    }
    assert_eq!(lab.guard.fault(), None);
}

fn control_plane_pod(json: &str, watched: &[Scope]) -> ControlPlanePod {
    ControlPlanePod::of(&RawObject::new(json.as_bytes()).unwrap(), watched)
}

#[test]
fn a_pod_without_the_plugin_counts_unless_it_cannot_run() {
    let bound = || Fixture::new().spec("nodeName", json!("n1"));
    let waiting = |reason| json!([{"state": {"waiting": {"reason": reason}}}]);
    let with = |init: Value, main: Value| {
        bound().field("initContainerStatuses", init).field("containerStatuses", main)
    };
    for (index, (pod, counts)) in [
        (bound(), true),
        (bound().deleted(30), true),
        (with(Value::Null, waiting("CrashLoopBackOff")), true),
        (with(waiting("ImagePullBackOff"), json!([{"state": {"running": {}}}])), true),
        (with(waiting("ImagePullBackOff"), waiting("PodInitializing")), false),
        (with(Value::Null, waiting("CreateContainerConfigError")), false),
        (Fixture::new(), false),
        (bound().deleted(30).metadata("deletionTimestamp", json!("2029-12-31T23:59:59Z")), false),
        (bound().phase("Failed", "kubelet"), false),
        (bound().spec("initContainers", json!([{"name": "pod-status-syncer"}])), false),
    ]
    .into_iter()
    .enumerate()
    {
        assert_eq!(
            control_plane_pod(&pod.json(), &[]).handover("2030-01-01T00:00:30Z".parse().unwrap())
                == Some(Handover::None),
            counts,
            "case {index}"
        );
    }
}

#[test]
fn a_pod_with_the_plugin_shows_which_host_namespaces_must_be_watched() {
    for (annotation, watched, is_missed) in [
        (None, "team", false),
        (None, "other", true),
        (Some("a,team"), "team,a,b", false),
        (Some("a,team"), "team,b", true),
        (Some("*"), "team,a", true),
        (Some("*"), "*", false),
    ] {
        let annotations =
            annotation.map_or(json!({}), |names| json!({"pod-status-syncer.dev/host-namespaces": names}));
        let pod = json!({"metadata": {"name": "demo-0", "namespace": "team", "resourceVersion": "1", "annotations": annotations},
            "spec": {"nodeName": "n1", "initContainers": [{"name": "pod-status-syncer"}]}});
        let watched: Vec<_> = watched.split(',').map(Scope::named).collect();
        assert_eq!(
            control_plane_pod(&pod.to_string(), &watched).uses_unwatched_namespace,
            is_missed,
            "{annotation:?} {watched:?}"
        );
    }
}
