use fastrand::Rng;
use serde_json::{Value, json};

use crate::{
    sync::{
        Pair, Side,
        plan::tests::{pair, wanted},
    },
    testing::fixture::Fixture,
};

fn pod(generation: usize, observed: usize, image: &str) -> Fixture {
    let pod = Fixture::new().metadata("generation", json!(generation));
    pod.field("observedGeneration", json!(observed))
        .spec("containers", json!([{"name": "app", "image": image}]))
}

fn shown(pair: &Pair) -> usize {
    wanted(pair, Side::Virtual).field("observedGeneration").unwrap()
}

/// The pair after each version of the virtual pod was seen in turn, beside the host pod `first`.
fn after_seeing(versions: &[Fixture], first: &Fixture, last: &Fixture) -> Pair {
    let mut pair = pair(&versions[versions.len() - 1], last);
    for (index, v) in versions.iter().enumerate() {
        let before = || Some(versions[index.checked_sub(1)?].pod());
        pair.history.virtual_pod_changed(&v.pod(), before, None, || Some(first.pod()));
    }
    pair
}

#[test]
fn edits_that_were_seen_decide() {
    // The virtual pod's images in turn, the host pod's first and last, and the generation to show.
    for case @ (images, first, last, expected) in [
        (&["a", "b"][..], "a", "a", 1),
        (&["a", "b"], "a", "b", 2),
        (&["a", "b", "c"], "a", "b", 1),
        (&["a", "b", "c"], "a", "c", 3),
        (&["a", "b"], "a", "translated b", 2),
        (&["a", "b"], "translated a", "translated a", 1),
        (&["a", "b", "c"], "mirror/a", "mirror/b", 1),
        (&["a", "b", "c"], "mirror/a", "mirror/c", 3),
        (&["a", "one/c", "two/c"], "mirror/a", "mirror/c", 1),
        // Nothing tells "translated c" from a translation of "b".
        (&["a", "b", "c"], "translated a", "translated c", 1),
    ] {
        let versions: Vec<_> = images.iter().enumerate().map(|(n, image)| pod(n + 1, 1, image)).collect();
        assert_eq!(
            shown(&after_seeing(&versions, &pod(1, 1, first), &pod(2, 2, last))),
            expected,
            "{case:?}"
        );
    }
}

#[test]
fn a_host_pod_that_is_first_seen_after_an_edit_may_still_be_behind() {
    for (on_host, expected) in [("mirror/a", 1), ("mirror/b", 2)] {
        let versions = [pod(1, 1, "a"), pod(2, 1, "b")];
        let mut pair = pair(&versions[1], &pod(1, 1, on_host));
        pair.history.virtual_pod_changed(&versions[0].pod(), || None, None, || None);
        pair.history.virtual_pod_changed(&versions[1].pod(), || Some(versions[0].pod()), None, || None);
        assert_eq!(shown(&pair), expected, "{on_host}");
    }
}

#[test]
fn after_a_restart_a_value_that_differs_is_held_only_if_vcluster_copied_every_generation() {
    // The host pod's generation, whether it is deleted, the managers of its spec, and the generation to show.
    for case @ (generation, deleted, managers, expected) in [
        (3, false, &["vcluster"][..], 3),
        (2, false, &["vcluster"], 1),
        (4, false, &["vcluster"], 1),
        (3, true, &["vcluster"], 1),
        (3, false, &["vcluster", "injector"], 1),
        (3, false, &[], 1),
    ] {
        let mut h = pod(generation, generation, "other");
        for manager in managers {
            h = h.spec_written_by(manager);
        }
        let h = if deleted { h.deleted(30) } else { h };
        assert_eq!(shown(&pair(&pod(3, 1, "c"), &h)), expected, "{case:?}");
    }
}

/// vcluster copies some generations late, and the daemon misses some, or starts in between.
#[test]
fn no_generation_is_ever_shown_before_the_host_pod_holds_it() {
    let translations: [fn(&str) -> String; 3] =
        [str::to_owned, |image| format!("mirror/{image}"), |image| format!("{image}@digest")];
    let mut observed = 0;
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let translate = rng.choice(translations).unwrap();
        let mut images = vec!["a", "b", "c", "one/c", "two/c"];
        rng.shuffle(&mut images);
        images.truncate(rng.usize(2..=5));
        let copied: Vec<_> = (0..images.len()).filter(|index| *index == 0 || rng.bool()).collect();
        let host_pod = |copies: usize| {
            pod(copies, copies, &translate(images[copied[copies - 1]])).spec_written_by("vcluster")
        };
        let seen = (0..images.len()).filter(|index| index + 1 == images.len() || rng.u8(..4) > 0);
        let versions: Vec<_> = seen.map(|index| pod(index + 1, 1, images[index])).collect();
        let pair = after_seeing(&versions, &host_pod(1), &host_pod(copied.len()));
        if shown(&pair) > 1 {
            assert_eq!(copied[copied.len() - 1] + 1, images.len(), "seed {seed}: {images:?}, {copied:?}");
            observed += 1;
        }
    }
    assert!(observed > 1000, "{observed}");
}

#[test]
fn every_kind_of_edit_is_waited_for() {
    let limits = json!({"limits": {"cpu": "2"}});
    let container = |member: &str, value: &Value| json!([{"name": "app", "image": "a", member: value}]);
    let policy = json!([{"resourceName": "cpu", "restartPolicy": "RestartContainer"}]);
    let edits: [&dyn Fn(Fixture) -> Fixture; 9] = [
        &|pod| pod.spec("activeDeadlineSeconds", json!(9)),
        &|pod| pod.spec("tolerations", json!([{"key": "a"}])),
        &|pod| pod.spec("ephemeralContainers", json!([{"name": "debug"}])),
        &|pod| pod.spec("containers", container("resources", &limits)),
        &|pod| pod.spec("containers", container("resizePolicy", &policy)),
        &|pod| pod.spec("resources", limits.clone()),
        &|pod| pod.spec("resources", json!({"requests": {"cpu": "2"}})),
        &|pod| pod.spec("schedulingGates", Value::Null),
        &|pod| pod.deleted(30),
    ];
    let gated =
        |generation, observed| pod(generation, observed, "a").spec("schedulingGates", json!([{"name": "g"}]));
    for (index, edit) in edits.into_iter().enumerate() {
        let v = edit(gated(2, 1));
        for (h, expected) in [(gated(5, 5), 1), (edit(gated(5, 4)), 1), (edit(gated(5, 5)), 2)] {
            assert_eq!(shown(&pair(&v, &h)), expected, "edit {index}, after a restart");
            let seen = after_seeing(&[gated(1, 1), v.clone()], &gated(4, 4), &h);
            assert_eq!(shown(&seen), expected, "edit {index}");
        }
    }
}
