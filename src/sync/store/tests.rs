use serde_json::json;

use super::*;
use crate::pod::fixture::Fixture;

const HOST: Feed = Feed::Host(0);

fn followed(store: &Store) -> Option<(String, bool)> {
    store.pair(&Fixture::new().pod().id).map(|pair| (pair.host_pod.id.uid, pair.host_gone))
}

#[test]
fn of_two_host_pods_the_living_and_then_the_newer_is_followed() {
    let at = |uid, year: u32| {
        Fixture::host(uid).metadata("creationTimestamp", json!(format!("{year}-01-01T00:00:00Z")))
    };
    let terminating = at("new", 2021).metadata("deletionTimestamp", json!("2022-01-01T00:00:00Z"));
    for (other, expected) in [(at("new", 2021), "new"), (terminating, "old")] {
        for hosts in [[&at("old", 2020), &other], [&other, &at("old", 2020)]] {
            let mut store = Store::default();
            store.put(Feed::Virtual, &Fixture::new().pod(), Now::read()).unwrap();
            hosts.iter().for_each(|host| drop(store.put(HOST, &host.pod(), Now::read())));
            assert_eq!(followed(&store), Some((expected.to_owned(), false)));
        }
    }
}

#[test]
fn a_last_status_waits_for_a_virtual_pod_that_is_not_cached_yet() {
    let (mut store, host) = (Store::default(), Fixture::host("h").pod());
    let (key, _) = store.put(HOST, &host, Now::read()).unwrap();
    store.delete(Side::Host, &host.id, Instant::now());
    store.put(Feed::Virtual, &Fixture::new().pod(), Now::read()).unwrap();
    assert_eq!(followed(&store), Some(("h".to_owned(), true)));
    store.in_sync(Side::Virtual, &key);
    assert_eq!(followed(&store), None);
}

#[test]
fn a_list_finds_what_vanished_from_its_own_feed() {
    let mut store = Store::default();
    for (feed, uid) in [(HOST, "stays"), (HOST, "vanishes"), (Feed::Host(1), "elsewhere")] {
        store.put(feed, &Fixture::host(uid).pod(), Now::read()).unwrap();
    }
    store.begin_list(HOST);
    store.put(HOST, &Fixture::host("stays").pod(), Now::read()).unwrap();
    assert_eq!(store.unlisted(HOST), [Fixture::host("vanishes").pod().id]);
}

#[test]
fn any_history_leaves_nothing_behind() {
    let virtual_pods = ["u1", "u2"].map(|uid| Fixture::new().metadata("uid", json!(uid)).pod());
    let host_pods = ["a", "b", "c"].map(|uid| Fixture::host(uid).pod());
    for seed in 0..200 {
        let (mut rng, mut store) = (fastrand::Rng::with_seed(seed), Store::default());
        for _ in 0..30 {
            let v = rng.choice(&virtual_pods).unwrap();
            let h = Pod {
                belongs_to: rng.bool().then(|| v.id.clone()),
                ..rng.choice(&host_pods).unwrap().clone()
            };
            match rng.u8(..5) {
                0 => drop(store.put(Feed::Virtual, v, Now::read())),
                1 | 2 => drop(store.put(HOST, &h, Now::read())),
                3 => drop(store.delete(Side::Virtual, &v.id, Instant::now())),
                _ => drop(store.delete(Side::Host, &h.id, Instant::now())),
            }
            let hosts: usize = store.records.values().map(|record| record.hosts.len()).sum();
            assert_eq!(hosts, store.keys_by_host_uid.len(), "seed {seed}");
        }
        virtual_pods.iter().for_each(|pod| drop(store.delete(Side::Virtual, &pod.id, Instant::now())));
        host_pods.iter().for_each(|pod| drop(store.delete(Side::Host, &pod.id, Instant::now())));
        let keys: Vec<_> = store.keys_after(None).cloned().collect();
        keys.iter().for_each(|key| store.forget_last_status(key));
        assert!(store.records.is_empty() && store.keys_by_host_uid.is_empty(), "seed {seed}");
    }
}

#[test]
fn huge_pods_share_a_budget_that_ordinary_pods_do_not_need() {
    let noise: String = std::iter::repeat_with(fastrand::alphanumeric).take(1 << 20).collect();
    let huge = Fixture::new().field("message", json!(noise)).pod();
    let numbered = |n: usize| Pod { id: PodId { uid: n.to_string(), ..PodId::default() }, ..huge.clone() };
    let mut store = Store::default();
    let fitted = (0..40).take_while(|n| store.put(Feed::Virtual, &numbered(*n), Now::read()).is_ok()).count();
    assert_eq!(fitted, 32);
    assert!(store.put(Feed::Virtual, &Fixture::new().pod(), Now::read()).is_ok());
    store.delete(Side::Virtual, &numbered(0).id, Instant::now());
    assert!(store.put(Feed::Virtual, &numbered(40), Now::read()).is_ok());
}
