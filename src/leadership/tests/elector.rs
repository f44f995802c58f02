use std::time::{Duration, Instant};

use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::SECOND;
use crate::{
    leadership::{Elector, Goal, Identity, Lease, LeaseRequest, Role},
    sync::{Now, plan::Rules, watch::Frame},
    testing::fixture::Fixture,
};

const ACQUIRED: &str = "2026-01-01T00:00:10.500000Z";

fn at(instant: Instant) -> Now {
    Now { instant, wall: Timestamp::UNIX_EPOCH }
}

fn lease(holder: &str, version: u32) -> Option<Box<Lease>> {
    let spec = json!({"holderIdentity": holder, "acquireTime": ACQUIRED, "leaseDurationSeconds": 86_400});
    serde_json::from_value(json!({"metadata": {"resourceVersion": version.to_string()}, "spec": spec}))
        .unwrap()
}

fn elector_as(role: Role) -> Elector {
    let rules = Rules { reserved_conditions: vec!["a/*".parse().unwrap()], ..Rules::default() };
    Elector::new(Identity::new(role, "me", 1), Some(rules), Rng::with_seed(1))
}

fn elector() -> Elector {
    elector_as(Role::Daemon)
}

/// Shows the elector a Lease, and lets it write if it wants to. Returns whether it then leads.
fn show(elector: &mut Elector, found: Option<Box<Lease>>, now: Instant) -> bool {
    elector.set_goal(Goal::Hold, now);
    assert!(matches!(elector.poll(at(now)), Some(LeaseRequest::Get)));
    elector.answered(Ok(found), now);
    if let Some(LeaseRequest::Create(lease) | LeaseRequest::Update(lease)) = elector.poll(at(now)) {
        elector.answered(Ok(Some(lease)), now);
    }
    elector.leading_since(now).is_some()
}

fn write(elector: &mut Elector, now: Instant) -> Box<Lease> {
    let Some(LeaseRequest::Update(lease)) = elector.poll(at(now)) else { panic!("no update") };
    elector.answered(Ok(Some(lease.clone())), now);
    lease
}

#[test]
fn the_record_on_the_lease_has_a_fixed_form() {
    let (mut elector, now) = (elector(), Instant::now());
    show(&mut elector, None, now);
    let lease = json!(write(&mut elector, now + 2 * SECOND));
    let record = lease["metadata"]["annotations"]["pod-status-syncer.dev/record"].as_str().unwrap();
    let rules = json!({"known": {"hostConditions": [], "reservedConditions": ["a/*"], "upwardOnly": false}});
    assert_eq!(
        serde_json::from_str::<Value>(record).unwrap(),
        json!({"transition": 0, "writing": true, "rules": rules, "delivered": null,
            "version": env!("CARGO_PKG_VERSION"), "unreleasedTerms": 1})
    );
    assert_eq!([&lease["spec"]["leaseDurationSeconds"], &lease["spec"]["leaseTransitions"]], [15, 0]);
}

#[test]
fn daemons_count_the_terms_that_none_has_no_claim() {
    let after_deaths = |role, now| {
        let (mut elector, mut found) = (elector_as(role), lease("", 1));
        found.as_mut().unwrap().record.unreleased_terms = 3;
        assert!(show(&mut elector, found, now));
        elector
    };
    let count = |elector: &Elector| elector.lease().unwrap().record.unreleased_terms;
    let now = Instant::now();
    for (role, taken, held_for_long, released) in [(Role::Daemon, 4, 1, 0), (Role::Fallback, 3, 3, 3)] {
        let mut elector = after_deaths(role, now);
        for second in (2..600).step_by(2) {
            write(&mut elector, now + SECOND * second);
        }
        assert_eq!(count(&elector), taken);
        write(&mut elector, now + SECOND * 600);
        assert_eq!(count(&elector), held_for_long);
        elector.set_goal(Goal::Leave, now + SECOND * 600);
        write(&mut elector, now + SECOND * 600);
        assert_eq!(count(&elector), released);
    }
}

#[test]
fn only_a_daemon_that_could_write_asks_and_only_a_fallback_is_asked() {
    let [daemon, fallback] = [Role::Daemon, Role::Fallback].map(|role| Identity::new(role, "a", 1));
    for (holder, role, goal, asks) in [
        (&fallback, Role::Daemon, Goal::Hold, true),
        (&fallback, Role::Daemon, Goal::HoldImpaired, false),
        (&fallback, Role::Fallback, Goal::Hold, false),
        (&daemon, Role::Daemon, Goal::Hold, false),
    ] {
        let (mut elector, now) = (elector_as(role), Instant::now());
        elector.set_goal(goal, now);
        elector.poll(at(now));
        elector.answered(Ok(lease(&holder.text, 1)), now);
        let asked = elector.poll(at(now)).map(|request| match request {
            LeaseRequest::Update(lease) => (lease.wanted_by, lease.holder),
            _ => panic!("no update"),
        });
        assert_eq!(asked, asks.then(|| (Some("me".to_owned()), Some(holder.clone()))));
    }
}

#[test]
fn a_lease_is_taken_once_released_or_seen_unchanged_for_15_seconds() {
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
fn only_a_holder_that_is_seen_to_have_ended_is_not_waited_out() {
    let exited = |container: &str, state: &str, time: &str| {
        let statuses = json!([{"name": container, state: {"terminated": {"finishedAt": time}}}]);
        Some(Fixture::new().field("containerStatuses", statuses).pod())
    };
    let (before, after, runs) =
        ("2026-01-01T00:00:10Z", "2026-01-01T00:00:11Z", || Some(Fixture::new().pod()));
    for (index, (role, holder, pods, millis)) in [
        (Role::Daemon, "s_2", vec![], 15_000),
        (Role::Daemon, "s_2", vec![runs()], 15_000),
        (Role::Daemon, "s_2", vec![None], 15_000),
        (Role::Daemon, "s_2", vec![runs(), None], 2500),
        (Role::Daemon, "s_2", vec![exited("daemon", "state", after)], 2500),
        (Role::Daemon, "s_2", vec![exited("daemon", "lastState", after)], 2500),
        // The container that ended was the holder's predecessor, or a sidecar.
        (Role::Daemon, "s_2", vec![exited("daemon", "state", before)], 15_000),
        (Role::Daemon, "s_2", vec![exited("mesh", "state", after)], 15_000),
        (Role::Daemon, "me_2", vec![], 15_000),
        (Role::Daemon, "demo-0_fallback_2", vec![exited("syncer", "lastState", after)], 2500),
        (Role::Fallback, "s_2", vec![None], 16_000),
        (Role::Fallback, "s_2", vec![exited("daemon", "state", after)], 3500),
        (Role::Fallback, "demo-1_fallback_2", vec![runs()], 16_000),
        (Role::Fallback, "demo-1_fallback_2", vec![None], 3500),
        (Role::Fallback, "me_fallback_2", vec![], 3500),
    ]
    .into_iter()
    .enumerate()
    {
        let (mut elector, start) = (elector_as(role), Instant::now());
        show(&mut elector, lease(holder, 1), start);
        for pod in pods {
            elector
                .sighting
                .as_mut()
                .unwrap()
                .holder_pod_read(&Identity::parse(holder.to_owned()), pod.as_ref());
        }
        let is_held =
            [millis - 1, millis].map(|after| elector.rival(start + Duration::from_millis(after)).is_some());
        assert_eq!(is_held, [true, false], "case {index}");
    }
}

#[test]
fn a_holder_that_renews_after_its_pod_has_gone_is_waited_out() {
    let (mut elector, start) = (elector(), Instant::now());
    let holder = Identity::parse("demo-0_fallback_2".to_owned());
    for version in [1, 2] {
        let mut renewal = lease(&holder.text, version).unwrap();
        renewal.renewed = Some(k8s_openapi::jiff::Timestamp::from_second(version.into()).unwrap());
        show(&mut elector, Some(renewal), start + Duration::from_secs(version.into()));
        elector.sighting.as_mut().unwrap().holder_pod_read(&holder, None);
    }
    assert!(elector.rival(start + Duration::from_secs(16)).is_some());
}

fn watch(elector: &mut Elector, lease: Option<Box<Lease>>, now: Instant) {
    for frame in [Frame::PageEnd { version: 1, token: String::new() }, Frame::Opened] {
        elector.watcher.poll(now);
        elector.receive(&frame, now);
    }
    let json = |lease| serde_json::to_vec(&lease).unwrap().into();
    let frame = lease.map_or_else(
        || Frame::Deleted(json(self::lease("", 9).unwrap())),
        |lease| Frame::Object(json(lease)),
    );
    elector.receive(&frame, now);
}

#[test]
fn a_watched_renewal_puts_the_next_read_off_and_anything_else_brings_it_forward() {
    for (watched, read_after) in
        [(lease("other", 2), 2500), (lease("", 2), 0), (lease("third", 2), 0), (None, 0)]
    {
        let (mut elector, start) = (elector(), Instant::now());
        show(&mut elector, lease("other", 1), start);
        watch(&mut elector, watched, start);
        assert_eq!(elector.wake_at(start).unwrap_or(start) - start, Duration::from_millis(read_after));
        // The watch may have been out of date.
        assert!(!show(&mut elector, None, start + 14 * SECOND));
    }
    let (mut elector, start) = (elector(), Instant::now());
    show(&mut elector, lease("other", 1), start);
    watch(&mut elector, lease("other", 2), start + 2 * SECOND);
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
        elector.answered(Ok(Some(renewal)), start + SECOND * answered);
        assert_eq!(elector.leading_since(start + SECOND * (sent + 9)), Some(start + SECOND * since));
        assert_eq!(elector.leading_since(start + SECOND * (sent + 10)), None);
    }
}

#[test]
fn standing_down_ends_the_term_first_and_then_releases() {
    let (mut elector, now) = (elector(), Instant::now());
    show(&mut elector, None, now);
    elector.set_goal(Goal::Leave, now);
    assert_eq!((elector.leading_since(now), elector.has_no_claim()), (None, false));
    assert_eq!(write(&mut elector, now).holder, None);
    assert!(elector.has_no_claim() && elector.poll(at(now + SECOND)).is_none());
}
