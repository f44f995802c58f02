//! Seeded property tests. A failure names its seed.

use fastrand::Rng;
use serde_json::json;

use super::{
    tests::{pair, rules},
    *,
};
use crate::{
    sync::{
        Pod,
        pod::{Condition, FIELD_MANAGER, RECEIPT, Status},
    },
    testing::fixture::Fixture,
};

const FROM_HOST: [&str; 4] = ["Ready", "PodScheduled", "DisruptionTarget", "shared/a"];
const CUSTOM: [&str; 4] = ["reserved/a", "a", "b", "c"];
const MANAGERS: [&str; 5] = [FIELD_MANAGER, "vcluster", "kubelet", "controller", "ancient-changes"];

/// Every text on the pod holds `mark`, so that a copy on the other pod can be traced.
fn random_pod(rng: &mut Rng, mark: &str) -> Fixture {
    let mut pod = Fixture::new()
        .metadata("generation", json!(rng.i64(0..3)))
        .phase(
            rng.choice(["Pending", "Running", "Running", "Failed"]).unwrap(),
            rng.choice(if mark == "tenant" { &MANAGERS[..] } else { &MANAGERS[2..] }).unwrap(),
        )
        .field("observedGeneration", json!(rng.bool().then(|| rng.i64(1..4))))
        .field("containerStatuses", json!([{"name": "app", "restartCount": rng.u8(..2)}, {"name": mark}]));
    let mut types: Vec<_> = FROM_HOST.iter().chain(&CUSTOM).map(|type_| type_.to_string()).collect();
    if rng.u8(..30) == 0 {
        types.extend((0..110).map(|n| format!("many{n}")));
    }
    rng.shuffle(&mut types);
    for type_ in types {
        let is_gate = rng.u8(..5) == 0;
        if is_gate {
            pod = pod.gate(&type_);
        }
        // A syncer's value of a type that is kept for the host is revoked first, which takes a round of its own.
        let may_be_kept_for_host = mark == "secret" && (is_gate || type_.contains('/'));
        let managers = if may_be_kept_for_host { &MANAGERS[2..] } else { &MANAGERS };
        let copies = rng.choice([0, 0, 1, 1, 1, 1, 2]).unwrap();
        for _ in 0..copies {
            let message = format!("{mark}:{type_};").repeat(if rng.u8(..50) == 0 { 900 } else { 1 });
            pod = pod.raw_condition(json!({"type": type_, "status": rng.choice(["True", "False"]),
                "message": message, "observedGeneration": rng.i64(0..4)}));
        }
        if copies > 0 {
            pod = pod.created_by(&type_, rng.choice(managers).unwrap());
        }
    }
    pod
}

/// The pod as a server stores it after our write: we are the creator of what we added.
fn written(pod: &Fixture, wanted: Status) -> Pod {
    let before = pod.pod().status;
    let added = wanted.conditions.iter().filter(|c| before.condition(&c.type_).is_none());
    let pod = added.fold(pod.clone(), |pod, condition| pod.created_by(&condition.type_, FIELD_MANAGER));
    Pod { authors: pod.clone().with_conditions(&wanted).pod().authors, status: wanted, ..pod.pod() }
}

fn plan(pair: &Pair, side: Side) -> Option<Update> {
    pair.plan(side, Some(&rules()), &Storable::default())
}

/// Calls `check` with random pairs before and after one write to each side.
fn for_random_pairs(check: impl Fn(u64, &Pair, &Pair)) {
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let pods =
            crate::sync::pod::PerSide::from_array([random_pod(rng, "tenant"), random_pod(rng, "secret")]);
        let before = pair(&pods[Side::Virtual], &pods[Side::Host]);
        let mut after = before.clone();
        for side in Side::BOTH {
            if let Some(update) = plan(&before, side) {
                *after.pod_mut(side) = written(&pods[side], update.wanted);
            }
        }
        check(seed, &before, &after);
    }
}

#[test]
fn one_write_to_each_side_converges() {
    for_random_pairs(|seed, _, after| {
        for side in Side::BOTH {
            assert_eq!(plan(after, side).map(|update| update.describe()), None, "seed {seed}, {side}");
        }
    });
}

#[test]
fn planning_is_idempotent() {
    for_random_pairs(|seed, _, after| {
        // Order alone is no reason for a write, so the pod's conditions may be in another order.
        let [wanted, current] =
            [up::status(after, Some(&rules())), after.virtual_pod.status.clone()].map(|mut status| {
                status.conditions.sort_by(|a, b| a.type_.cmp(&b.type_));
                status
            });
        assert_eq!(wanted, current, "seed {seed}");
        // A push from before receipts gets one only with the next change.
        let mut wanted = down::status(after, &ownership::of(after, Some(&rules())));
        wanted
            .conditions
            .retain(|c| c.type_ != RECEIPT || after.host_pod.status.condition(RECEIPT).is_some());
        assert_eq!(wanted, after.host_pod.status, "seed {seed}");
    });
}

#[test]
fn nothing_of_the_hosts_own_goes_up() {
    for_random_pairs(|seed, _, after| {
        let status = &after.virtual_pod.status;
        for condition in status.conditions.iter().filter(|c| c.message.contains("secret")) {
            assert!(FROM_HOST.contains(&condition.type_.as_str()), "seed {seed}: {}", condition.type_);
        }
        assert!(status.fields.values().all(|json| !json.text().contains("secret")), "seed {seed}");
    });
}

#[test]
fn an_upward_write_has_the_hosts_order_and_then_the_virtual_pods_own() {
    for_random_pairs(|seed, before, _| {
        if before.virtual_pod.status.is_finished() {
            return;
        }
        let update = plan(before, Side::Virtual);
        let (owners, host) = (ownership::of(before, Some(&rules())), &before.host_pod.status.conditions);
        let place = |condition: &Condition| {
            let on_host = host.iter().position(|source| source.type_ == condition.type_);
            let goes_up = owners[condition.type_.as_str()].goes_up();
            if goes_up { on_host.unwrap_or(usize::MAX) } else { usize::MAX }
        };
        assert!(update.is_none_or(|update| update.wanted.conditions.is_sorted_by_key(place)), "seed {seed}");
    });
}

#[test]
fn built_in_and_reserved_conditions_never_go_down() {
    for_random_pairs(|seed, before, after| {
        let the_hosts = |pair: &Pair| {
            let mut status = pair.host_pod.status.clone();
            status.conditions.retain(|c| {
                FROM_HOST.contains(&c.type_.as_str())
                    || c.type_.starts_with("reserved/")
                    || (pair.host_pod.has_gate(&c.type_) && !pair.virtual_pod.has_gate(&c.type_))
            });
            status
        };
        assert_eq!(the_hosts(before), the_hosts(after), "seed {seed}");
    });
}

#[test]
fn no_write_loses_what_another_writer_created() {
    for_random_pairs(|seed, before, after| {
        for side in Side::BOTH {
            let (old, new) = (before.pod(side), after.pod(side));
            for type_ in CUSTOM.into_iter().filter(|type_| !old.authors.syncer_created(type_)) {
                let shows_the_hosts = side == Side::Virtual
                    && old.has_gate(type_)
                    && before.host_pod.status.condition(type_).is_some()
                    && !before.host_pod.authors.syncer_created(type_);
                if old.status.condition(type_).is_some() && !shows_the_hosts {
                    assert_eq!(
                        old.status.condition(type_),
                        new.status.condition(type_),
                        "seed {seed}, {side}"
                    );
                }
            }
        }
    });
}

#[test]
fn what_is_copied_keeps_within_the_limits() {
    for_random_pairs(|seed, _, after| {
        let copied =
            |side, mark| after.pod(side).status.conditions.iter().filter(move |c| c.message.contains(mark));
        assert!(copied(Side::Host, "tenant").count() <= MAX_CONDITIONS, "seed {seed}");
        assert!(copied(Side::Host, "tenant").all(|c| c.message.len() <= MAX_TEXT_BYTES), "seed {seed}");
        for (side, mark) in [(Side::Host, "tenant"), (Side::Virtual, "secret")] {
            assert!(
                copied(side, mark).all(|c| c.observed_generation <= after.pod(side).generation),
                "seed {seed}"
            );
        }
    });
}

#[test]
fn no_virtual_pod_changes_what_a_host_controller_has_written() {
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let (mut v, mut h) = (random_pod(rng, "tenant"), random_pod(rng, "host"));
        let edited: Vec<_> = CUSTOM.into_iter().filter(|_| rng.bool()).collect();
        for type_ in &edited {
            h = h.edited_by(type_, "controller");
            v = if rng.bool() {
                v.applied(FIELD_MANAGER, &[type_])
            } else {
                v.edited_by(type_, rng.choice(MANAGERS).unwrap())
            };
        }
        let pair = pair(&v, &h);
        let wanted = down::status(&pair, &ownership::of(&pair, Some(&rules())));
        for type_ in edited.into_iter().filter(|type_| pair.host_pod.status.condition(type_).is_some()) {
            assert_eq!(wanted.condition(type_), pair.host_pod.status.condition(type_), "seed {seed}");
        }
    }
}
