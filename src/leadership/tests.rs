use std::sync::Arc;

use fastrand::Rng;
use k8s_openapi::{api::coordination::v1::Lease, jiff::Timestamp};
use serde_json::{Value, json};

use super::*;
use crate::{
    sync::{
        Failure, Now, Verb,
        plan::Rules,
        pod::{RawObject, Side},
        watch::Frame,
    },
    testing::fixture::Fixture,
};

const SECOND: Duration = Duration::from_secs(1);

fn at(instant: Instant) -> Now {
    Now { instant, wall: Timestamp::UNIX_EPOCH }
}

fn error(code: u16) -> ApiError {
    ApiError::new(Side::Host, "", Verb::Get, "", Failure::from_status(code, None, b""))
}

fn lease(holder: &str, version: u32) -> Option<Arc<Lease>> {
    let lease =
        json!({"metadata": {"resourceVersion": version.to_string()}, "spec": {"holderIdentity": holder}});
    Some(serde_json::from_value(lease).unwrap())
}

/// Shows the elector a Lease, and lets it write if it wants to. Returns whether it then leads.
fn show(elector: &mut Elector, found: Option<Arc<Lease>>, now: Instant) -> bool {
    elector.set_goal(Goal::Write);
    assert!(matches!(elector.poll(at(now)), Some(LeaseRequest::Get)));
    elector.answered(Ok(found), now);
    if let Some(LeaseRequest::Create(lease) | LeaseRequest::Update(lease)) = elector.poll(at(now)) {
        elector.answered(Ok(Some(lease.into())), now);
    }
    elector.leading_since(now).is_some()
}

fn candidate() -> Candidate {
    let rules =
        LastRules::Known(Rules { reserved_conditions: vec!["a/*".parse().unwrap()], ..Rules::default() });
    Candidate { lease: "lease".to_owned(), identity: Identity::daemon("me", 1), rules, rival: None }
}

fn elector() -> Elector {
    Elector::new(candidate())
}

#[test]
fn the_record_on_the_lease_has_a_fixed_form_and_a_takeover_by_the_first_release_outdates_it() {
    let (mut elector, now) = (elector(), Instant::now());
    show(&mut elector, None, now);
    let Some(LeaseRequest::Update(mut lease)) = elector.poll(at(now + 2 * SECOND)) else {
        panic!("no renewal")
    };
    assert_eq!(
        json!(lease.metadata.annotations),
        json!({"pod-status-syncer.dev/record": concat!(r#"{"transition":0,"writing":true,"rules":{"known":"#,
            r#"{"hostConditions":[],"reservedConditions":["a/*"],"upwardOnly":false}}}"#)})
    );
    assert_eq!((lease.last_rules(), lease.holder_writes()), (candidate().rules, Some(true)));
    lease.spec.as_mut().unwrap().lease_transitions = Some(1);
    assert_eq!((lease.last_rules(), lease.holder_writes()), (LastRules::Unknown, None));
}

#[test]
fn only_a_daemon_that_could_write_asks_and_only_a_fallback_is_asked() {
    let [daemon, fallback] = [Identity::daemon("a", 1), Identity::fallback("a", 1)];
    for (holder, identity, goal, asks) in [
        (&fallback, Identity::daemon("b", 1), Goal::Write, true),
        (&fallback, Identity::daemon("b", 1), Goal::Lead, false),
        (&fallback, Identity::fallback("b", 1), Goal::Write, false),
        (&daemon, Identity::daemon("b", 1), Goal::Write, false),
    ] {
        let (mut elector, now) = (Elector::new(Candidate { identity, ..candidate() }), Instant::now());
        elector.set_goal(goal);
        elector.poll(at(now));
        elector.answered(Ok(lease(&holder.0, 1)), now);
        let asked = elector.poll(at(now)).map(|request| match request {
            LeaseRequest::Update(lease) => (lease.is_wanted(), lease.holder()),
            _ => panic!("no update"),
        });
        assert_eq!(asked, asks.then(|| (true, Some(holder.clone()))));
    }
}

#[test]
fn a_lease_is_taken_once_released_or_seen_unchanged_for_its_duration() {
    let start = Instant::now();
    for sightings in [
        vec![(0, None)],
        vec![(0, lease("other", 1)), (1, lease("", 2))],
        vec![
            (0, lease("other", 1)),
            (14, lease("other", 2)),
            (28, lease("other", 2)),
            (29, lease("other", 2)),
        ],
        vec![(0, lease("other", 1)), (30, lease("after a restore", 1)), (45, lease("after a restore", 1))],
        vec![(0, lease("other", 1)), (14, None), (15, None)],
    ] {
        let (mut elector, count) = (elector(), sightings.len());
        for (index, (second, found)) in sightings.into_iter().enumerate() {
            assert_eq!(
                show(&mut elector, found, start + SECOND * second),
                index + 1 == count,
                "second {second}"
            );
        }
    }
}

#[test]
fn a_watched_renewal_puts_the_next_read_off_and_anything_else_brings_it_forward() {
    for (watched, read_after) in
        [(lease("other", 2), 2500), (lease("", 2), 0), (lease("third", 2), 0), (None, 0)]
    {
        let (mut elector, start) = (elector(), Instant::now());
        show(&mut elector, lease("other", 1), start);
        elector.watched(watched, start);
        assert_eq!(elector.wake_at(start).unwrap_or(start) - start, Duration::from_millis(read_after));
        // The watch may have been out of date.
        assert!(!show(&mut elector, None, start + 14 * SECOND));
    }
    let (mut elector, start) = (elector(), Instant::now());
    show(&mut elector, lease("other", 1), start);
    elector.watched(lease("other", 2), start + 2 * SECOND);
    assert!(!show(&mut elector, lease("other", 2), start + 16 * SECOND));
    assert!(show(&mut elector, lease("other", 2), start + 17 * SECOND));
}

#[test]
fn a_term_counts_from_the_request_and_a_gap_starts_a_new_one() {
    let (mut elector, start) = (elector(), Instant::now());
    show(&mut elector, None, start);
    for (sent, answered, since) in [(2, 5, 0), (11, 13, 13)] {
        let Some(LeaseRequest::Update(renewal)) = elector.poll(at(start + SECOND * sent)) else {
            panic!("no renewal")
        };
        elector.answered(Ok(Some(renewal.into())), start + SECOND * answered);
        assert_eq!(elector.leading_since(start + SECOND * (sent + 9)), Some(start + SECOND * since));
        assert_eq!(elector.leading_since(start + SECOND * (sent + 10)), None);
    }
}

#[test]
fn standing_down_ends_the_term_first_and_then_releases() {
    let (mut elector, now) = (elector(), Instant::now());
    show(&mut elector, None, now);
    elector.set_goal(Goal::Leave);
    assert_eq!((elector.leading_since(now), elector.has_let_go()), (None, false));
    let Some(LeaseRequest::Update(released)) = elector.poll(at(now)) else { panic!("no release") };
    assert_eq!(released.spec.as_ref().unwrap().holder_identity, None);
    elector.answered(Ok(Some(released.into())), now);
    assert!(elector.has_let_go() && elector.poll(at(now + SECOND)).is_none());
}

fn connect(watcher: &mut Watcher, now: Instant) {
    for frame in [Frame::PageEnd { version: 1, token: String::new() }, Frame::Opened] {
        watcher.poll(now);
        watcher.receive(&frame, now);
    }
}

#[test]
fn any_doubt_about_the_hand_over_stops_writes() {
    type Change = fn(&mut Permission, &mut PodWatchers, Instant);
    fn answer(permission: &mut Permission, watchers: &PodWatchers, probe: Probe, now: Instant) {
        let guard = permission.guard.as_mut().unwrap();
        guard.ask_again();
        let connection = guard.poll(&watchers[PodWatch::Virtual], false, now).unwrap();
        guard.probed(connection, probe, now);
    }
    fn control_plane(permission: &mut Permission, frame: Frame, now: Instant) {
        permission.guard.as_mut().unwrap().receive(0, &frame, now);
    }
    const STOCK: &[u8] = br#"{"metadata":{"name":"demo-1","resourceVersion":"2"},"spec":{"nodeName":"n1"}}"#;
    let cases: [(Change, Mode); 10] = [
        (|_, _, _| {}, Mode::Writing),
        (|_, watchers, _| watchers[PodWatch::Virtual].relist(), Mode::Paused),
        (
            |_, watchers, now| {
                (watchers[PodWatch::Virtual].relist(), connect(&mut watchers[PodWatch::Virtual], now)).1
            },
            Mode::Paused,
        ),
        (|permission, _, now| control_plane(permission, Frame::Failed(error(500)), now), Mode::Paused),
        (
            |permission, _, now| {
                control_plane(permission, Frame::Failed(error(429)), now + SECOND);
                let guard = permission.guard.as_mut().unwrap();
                assert!(guard.watchers().all(|watcher| watcher.poll(now + 2 * SECOND).is_some()));
                control_plane(permission, Frame::Opened, now + 2 * SECOND);
            },
            Mode::Paused,
        ),
        (|permission, _, now| control_plane(permission, Frame::Object(STOCK.into()), now), Mode::Observing),
        (
            |permission, watchers, now| answer(permission, watchers, Probe::Unanswered(error(429)), now),
            Mode::Paused,
        ),
        (|permission, watchers, now| answer(permission, watchers, Probe::Absent, now), Mode::Observing),
        (|permission, watchers, now| answer(permission, watchers, Probe::PluginDead, now), Mode::Observing),
        (|permission, _, _| permission.election = Election::Required, Mode::Standby),
    ];
    for (index, (change, mode)) in cases.into_iter().enumerate() {
        let (rng, now) = (&mut Rng::with_seed(1), Instant::now());
        let mut watchers = PodWatchers::new(1, None, rng);
        let settings = Settings {
            control_plane_namespaces: Some(1),
            dry_run: false,
            leader_elect: false,
            candidate: candidate(),
        };
        let mut permission = Permission::new(settings, rng);
        assert_eq!(permission.mode(&watchers, now), Mode::Starting);
        watchers.iter_mut().for_each(|(_, watcher)| connect(watcher, now));
        let guard = permission.guard.as_mut().unwrap();
        for frame in [Frame::PageEnd { version: 1, token: String::new() }, Frame::Opened] {
            guard.watchers().for_each(|watcher| drop(watcher.poll(now)));
            guard.receive(0, &frame, now);
        }
        answer(&mut permission, &watchers, Probe::Present(Answer::default()), now);
        change(&mut permission, &mut watchers, now);
        assert_eq!(permission.mode(&watchers, now), mode, "case {index}");
        assert_eq!(
            permission.permit(&watchers, now) != Permit::Denied,
            mode == Mode::Writing,
            "case {index}"
        );
    }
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
        (bound().phase("Failed", "kubelet"), false),
        (bound().spec("initContainers", json!([{"name": "pod-status-syncer"}])), false),
    ]
    .into_iter()
    .enumerate()
    {
        let json = pod.json();
        let found = ControlPlanePod::of(&RawObject::new(json.as_bytes()).unwrap());
        assert_eq!(found == ControlPlanePod::Stock, counts, "case {index}");
    }
}
