use std::time::Instant;

use k8s_openapi::jiff::Timestamp;
use serde_json::{Value, json};

use super::SECOND;
use crate::{
    leadership::{Elector, Goal, Identity, Lease, LeaseRequest},
    sync::{ApiError, Failure, Now, Rules, Side, Verb},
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

fn elector() -> Elector {
    let rules = Rules { reserved_conditions: vec!["a/*".parse().unwrap()], ..Rules::default() };
    Elector::new(Identity("me_1".to_owned()), &rules, true)
}

/// Shows the elector a Lease, and lets it write if it wants to. Returns whether it then leads.
fn show(elector: &mut Elector, found: Option<Box<Lease>>, now: Instant) -> bool {
    elector.set_goal(Goal::Lead);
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
        json!({"writing": true, "rules": rules, "version": env!("CARGO_PKG_VERSION")})
    );
    assert_eq!([&lease["spec"]["leaseDurationSeconds"], &lease["spec"]["leaseTransitions"]], [15, 0]);
}

#[test]
fn a_lease_is_taken_once_released_or_seen_unchanged_for_15_seconds() {
    let start = Instant::now();
    for sightings in [
        vec![(0, None)],
        vec![(0, lease("demo-0_fallback_1", 1))],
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
fn a_conflict_ends_the_term_only_if_the_lease_has_another_holder() {
    for (holder, since) in [("me_1", true), ("other", false)] {
        let (mut elector, start) = (elector(), Instant::now());
        show(&mut elector, None, start);
        assert!(elector.poll(at(start + 2 * SECOND)).is_some());
        let conflict = ApiError::new(Side::Host, "", Verb::Update, "", Failure::from_status(409, None, b""));
        elector.answered(Err(conflict), start + 2 * SECOND);
        show(&mut elector, lease(holder, 2), start + 3 * SECOND);
        assert_eq!(elector.leading_since(start + 3 * SECOND), since.then_some(start));
    }
}

#[test]
fn a_goal_that_changes_during_a_renewal_is_recorded_at_once() {
    for (before, after) in [(Goal::LeadImpaired, Goal::Lead), (Goal::Lead, Goal::LeadImpaired)] {
        let (mut elector, start) = (elector(), Instant::now());
        show(&mut elector, None, start);
        let now = start + 2 * SECOND;
        elector.set_goal(before);
        let Some(LeaseRequest::Update(renewal)) = elector.poll(at(now)) else { panic!("no renewal") };
        elector.set_goal(after);
        elector.answered(Ok(Some(renewal)), now);
        assert_eq!(write(&mut elector, now).record.writing, Some(after == Goal::Lead));
        assert!(elector.poll(at(now)).is_none());
    }
}

#[test]
fn standing_down_ends_the_term_first_and_then_releases() {
    let (mut elector, now) = (elector(), Instant::now());
    show(&mut elector, None, now);
    elector.set_goal(Goal::Leave);
    assert_eq!((elector.leading_since(now), elector.may_hold_lease), (None, true));
    assert_eq!(write(&mut elector, now).holder, None);
    assert!(!elector.may_hold_lease && elector.poll(at(now + SECOND)).is_none());
}
