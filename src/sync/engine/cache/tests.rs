use std::time::Instant;

use k8s_openapi::jiff::Timestamp;
use serde_json::json;

use super::*;
use crate::testing::fixture::Fixture;

const VIRTUAL: PodWatch = PodWatch::Virtual;
const HOST: PodWatch = PodWatch::Host(0);

fn now() -> Now {
    Now { instant: Instant::now(), wall: Timestamp::now() }
}

fn change(cache: &mut Cache, watch: PodWatch, pod: &Pod, deleted: bool) -> Put {
    cache
        .put(&PodVersion { watch, id: &pod.id, number: pod.resource_version, pod: Some(pod), deleted }, now())
}

fn put(cache: &mut Cache, watch: PodWatch, pod: &Pod) -> Put {
    change(cache, watch, pod, false)
}

fn is_packed(cache: &mut Cache, v: &Pod) -> bool {
    put(cache, VIRTUAL, v);
    cache.get(Side::Virtual, &v.id).unwrap().is_packed()
}

fn followed(cache: &Cache) -> Option<(String, bool)> {
    match cache.entry(&Fixture::new().pod().id)?.state(None, true) {
        EntryState::Pair(pair) => Some((pair.host_pod.id.uid, pair.host_gone)),
        _ => None,
    }
}

fn huge_pods() -> impl Fn(usize) -> Pod {
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(1 << 20).collect();
    let huge = Fixture::new().field("message", json!(noise)).pod();
    move |n| Pod { id: PodId { uid: n.to_string(), ..PodId::default() }, ..huge.clone() }
}

fn host_from(year: u32, uid: &str) -> Fixture {
    Fixture::host(uid).metadata("creationTimestamp", json!(format!("{year}-01-01T00:00:00Z")))
}

#[test]
fn of_two_host_pods_the_living_and_then_the_newer_is_followed() {
    for (other, expected) in [(host_from(2021, "new"), "new"), (host_from(2021, "new").deleted(30), "old")] {
        for hosts in [[&host_from(2020, "old"), &other], [&other, &host_from(2020, "old")]] {
            let cache = &mut Cache::default();
            put(cache, VIRTUAL, &Fixture::new().pod());
            hosts.iter().for_each(|host| drop(put(cache, HOST, &host.pod())));
            assert_eq!(followed(cache), Some((expected.to_owned(), false)));
        }
    }
}

#[test]
fn a_final_status_waits_for_a_virtual_pod_that_is_not_cached_yet() {
    let cache = &mut Cache::default();
    let key = change(cache, HOST, &Fixture::host("h").pod(), true).key;
    put(cache, VIRTUAL, &Fixture::new().pod());
    assert_eq!(followed(cache), Some(("h".to_owned(), true)));
    cache.forget_final_status(&key);
    assert_eq!(followed(cache), None);
}

#[test]
fn a_replayed_final_status_does_not_follow_its_successors() {
    let (cache, new) = (&mut Cache::default(), host_from(2021, "new").pod());
    put(cache, VIRTUAL, &Fixture::new().pod());
    put(cache, HOST, &new);
    cache.remove(Side::Host, &new.id, now());
    change(cache, HOST, &host_from(2020, "old").pod(), true);
    assert_eq!(followed(cache), None);
}

#[test]
fn a_list_finds_what_vanished_from_its_own_watch_and_keeps_only_an_end() {
    for (phase, expected) in [("Running", None), ("Failed", Some(("vanishes".to_owned(), true)))] {
        let (cache, orphan) = (&mut Cache::default(), |uid| Fixture::new().metadata("uid", json!(uid)).pod());
        put(cache, VIRTUAL, &Fixture::new().pod());
        put(cache, HOST, &Fixture::host("vanishes").phase(phase, "kubelet").pod());
        put(cache, HOST, &orphan("stays"));
        put(cache, PodWatch::Host(1), &orphan("elsewhere"));
        cache.begin_list(HOST);
        put(cache, HOST, &orphan("stays"));
        assert_eq!(cache.end_list(HOST, now()), [Key::new(Fixture::new().pod().id)]);
        assert_eq!(followed(cache), expected);
    }
}

#[test]
fn any_history_leaves_nothing_behind() {
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(9 << 10).collect();
    let virtual_pods = ["u1", "u2"].map(|uid| Fixture::new().metadata("uid", json!(uid)).pod());
    let host_pods = ["a", "b", "c"].map(|uid| Fixture::host(uid).field("message", json!(noise)).pod());
    for seed in 0..100 {
        let (mut rng, cache) = (fastrand::Rng::with_seed(seed), &mut Cache::default());
        for _ in 0..30 {
            let v = rng.choice(&virtual_pods).unwrap();
            let h = Pod {
                belongs_to: rng.bool().then(|| v.id.clone()),
                ..rng.choice(&host_pods).unwrap().clone()
            };
            match rng.u8(..6) {
                0 => drop(put(cache, VIRTUAL, v)),
                1 | 2 => drop(change(cache, HOST, &h, rng.u8(..3) == 0)),
                3 => drop(cache.put(
                    &PodVersion { watch: HOST, id: &h.id, number: 1, pod: None, deleted: false },
                    now(),
                )),
                4 => drop(cache.remove(Side::Virtual, &v.id, now())),
                _ => drop(cache.remove(Side::Host, &h.id, now())),
            }
            let hosts: usize = cache.entries.values().map(|entry| entry.hosts.len()).sum();
            assert_eq!(hosts, cache.keys_by_host_uid.len(), "seed {seed}");
        }
        virtual_pods.iter().for_each(|pod| drop(cache.remove(Side::Virtual, &pod.id, now())));
        host_pods.iter().for_each(|pod| drop(cache.remove(Side::Host, &pod.id, now())));
        assert!(
            cache.entries.is_empty() && cache.keys_by_host_uid.is_empty() && cache.budget_used == 0,
            "seed {seed}"
        );
    }
}

#[test]
fn huge_pods_share_a_budget_and_one_that_is_held_stays() {
    let numbered = huge_pods();
    let cache = &mut Cache::default();
    assert_eq!((0..40).take_while(|n| is_packed(cache, &numbered(*n))).count(), 32);
    assert!(is_packed(cache, &Fixture::new().pod()));
    assert!(is_packed(cache, &numbered(1)));
    assert!(!is_packed(cache, &numbered(32)));
    cache.remove(Side::Virtual, &numbered(0).id, now());
    assert!(is_packed(cache, &numbered(32)));
}

/// The allocator's next size is 320 bytes, which would cost 9 MiB more at 150,000 pairs.
#[test]
fn a_record_fits_in_256_bytes() {
    assert!(size_of::<Entry>() <= 256, "{} bytes", size_of::<Entry>());
}
