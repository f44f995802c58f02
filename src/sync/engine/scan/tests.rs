use fastrand::Rng;
use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::*;
use crate::{
    sync::{Pod, engine::cache::PodVersion, watch::PodWatch},
    testing::fixture::Fixture,
};

const PAIRS: usize = 3 * STRIDE;

struct Lab {
    cache: Cache,
    rules: Rules,
    now: Now,
}

fn pod(side: Side, number: usize, ready: &str) -> Fixture {
    let name = format!("pod-{number:03}");
    let pod = Fixture::new().metadata("name", json!(name)).metadata("uid", json!(format!("{side}-{number}")));
    let pairing = json!({"vcluster.loft.sh/object-namespace": "ns",
        "vcluster.loft.sh/object-name": name, "vcluster.loft.sh/object-uid": format!("virtual-{number}")});
    let pod = if side == Side::Host { pod.metadata("annotations", pairing) } else { pod };
    pod.field("phase", json!("Running")).condition("Ready", ready, "kubelet")
}

impl Lab {
    fn in_sync() -> Self {
        let rules = Rules { reserved_conditions: vec!["reserved".parse().unwrap()], ..Rules::default() };
        let now = Now { instant: Instant::now(), wall: Timestamp::now() };
        let mut lab = Self { cache: Cache::default(), rules, now };
        for number in 0..PAIRS {
            Side::BOTH.into_iter().for_each(|side| lab.put(side, &pod(side, number, "True").pod(), false));
        }
        lab
    }

    fn put(&mut self, side: Side, pod: &Pod, deleted: bool) {
        let watch = if side == Side::Host { PodWatch::Host(0) } else { PodWatch::Virtual };
        self.cache.put(&PodVersion { watch, id: &pod.id, number: 1, pod: Some(pod), deleted }, self.now);
    }

    fn change_at_random(&mut self, rng: &mut Rng) {
        let (side, number) = (rng.choice(Side::BOTH).unwrap(), rng.usize(..PAIRS / 8));
        let usual = pod(side, number, "True");
        let changed = match rng.u8(..12) {
            0 => pod(side, number, "False"),
            1 => usual.field("phase", json!("Succeeded")),
            2 => usual.condition(rng.choice(["reserved", "custom"]).unwrap(), "True", "someone"),
            3 => usual.field("future", json!(1)),
            4 if side == Side::Host => usual.metadata("uid", json!(format!("duplicate-{number}"))),
            5 => return drop(self.cache.remove(side, &usual.pod().id, self.now)),
            6 if side == Side::Host => return self.put(side, &usual.pod(), true),
            _ => usual,
        };
        self.put(side, &changed.pod(), false);
    }

    fn scan(&mut self, mut between_strides: impl FnMut(&mut Self)) -> Findings {
        let mut scan = Scan::new(&self.cache, Summary::default());
        loop {
            let Self { cache, rules, now } = self;
            let findings = scan.step(&View {
                cache,
                outboxes: None,
                rules,
                beside_vcluster: true,
                virtual_scheduler: false,
                now: *now,
            });
            scan.settled.iter().for_each(|(key, settled)| cache.settle(key, *settled));
            match findings {
                Some(findings) => return findings,
                None => between_strides(self),
            }
        }
    }
}

#[test]
fn a_scan_of_the_unsettled_finds_what_one_of_all_finds() {
    let outcome = |found: Findings| {
        (found.summary, found.tenant_events, found.doubtful, found.overlooked, found.undeliverable)
    };
    for seed in 0..20 {
        let (rng, mut lab) = (&mut Rng::with_seed(seed), Lab::in_sync());
        for round in 0..5 {
            for _ in 0..3 {
                (0..rng.u8(..8)).for_each(|_| lab.change_at_random(rng));
                lab.scan(|lab| lab.change_at_random(rng));
                lab.now.instant += Duration::from_secs(rng.u64(..20));
            }
            let partial = outcome(lab.scan(|_| {}));
            let keys: Vec<_> = lab.cache.entries().map(|(key, _)| key.clone()).collect();
            // Whatever may change an entry unsettles it.
            keys.iter().for_each(|key| assert!(lab.cache.entry_mut(key).is_some()));
            assert_eq!(partial, outcome(lab.scan(|_| {})), "seed {seed}, round {round}");
        }
    }
}

#[test]
fn only_pairs_that_changed_or_are_not_well_are_looked_at_again() {
    let mut lab = Lab::in_sync();
    let unsettled = |lab: &Lab| {
        Scan::new(&lab.cache, Summary::default()).keys.map(|key| key.name.clone()).collect::<Vec<_>>()
    };
    lab.scan(|_| {});
    lab.put(Side::Host, &pod(Side::Host, 1, "True").pod(), false);
    lab.put(Side::Host, &pod(Side::Host, 2, "False").pod(), false);
    assert_eq!(unsettled(&lab), ["pod-001", "pod-002"]);
    assert_eq!(lab.scan(|_| {}).summary.pairs, PAIRS as i64);
    assert_eq!(unsettled(&lab), ["pod-002"]);
}

#[test]
fn a_pair_that_changes_during_a_scan_counts_once() {
    let mut lab = Lab::in_sync();
    let touch = |lab: &mut Lab, step| {
        (0..PAIRS)
            .step_by(step)
            .for_each(|number| lab.put(Side::Host, &pod(Side::Host, number, "True").pod(), false));
    };
    for _ in 0..2 {
        assert_eq!(lab.scan(|lab| touch(lab, 1)).summary.ready, PAIRS as i64);
        lab.scan(|_| {});
        touch(&mut lab, 2);
    }
}
