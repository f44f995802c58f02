//! Translates `observedGeneration`. The two pods count generations apart, so their specs decide:
//! the virtual pod's generation is observed once the host pod holds its edits, and is itself observed.

use super::{Pair, up::OBSERVED_GENERATION};
use crate::pod::{Digest, Pod};

/// vcluster copies an edit at once. A difference that lasts this long may be its translation.
const PATIENCE_SECONDS: i64 = 15;
/// Times in `managedFields` have whole seconds, and come from two servers' clocks.
const CLOCK_TOLERANCE_SECONDS: i64 = 1;
const EARLIER_VALUES_KEPT: usize = 8;

/// The edits of a virtual pod that were seen since its generation was last observed.
#[derive(Clone, Debug, Default)]
pub(super) struct Edits {
    /// None was missed, so a field that is not listed differs only by translation.
    complete: bool,
    list: Vec<Edit>,
}

#[derive(Clone, Debug)]
struct Edit {
    field: Digest,
    /// A host pod that has one of these values is behind.
    earlier: Vec<Option<Digest>>,
    /// The host pod's value when the edit was seen.
    on_host: Option<Digest>,
}

fn has_no_unobserved_edit(v: &Pod) -> bool {
    v.generation <= v.status.field(OBSERVED_GENERATION).unwrap_or(0).max(1)
}

impl Edits {
    /// Takes note of a new version of the virtual pod. The other two pods are asked for only if needed.
    pub fn record(&mut self, v: &Pod, before: impl FnOnce() -> Option<Pod>, h: impl FnOnce() -> Option<Pod>) {
        if has_no_unobserved_edit(v) {
            *self = Self { complete: true, list: Vec::new() };
            return;
        }
        let Some(before) = before().filter(|before| before.generation != v.generation) else { return };
        let (mut known, h) = (std::mem::take(&mut self.list), h());
        for (field, value) in v.declared.mutable.iter() {
            let edit = known.extract_if(.., |edit| edit.field == field).next();
            let former = before.declared.mutable.get(field);
            if former == Some(value) {
                self.list.extend(edit);
                continue;
            }
            let on_host = h.as_ref().and_then(|h| h.declared.mutable.get(field));
            // Taken back before the host pod got it.
            if edit.as_ref().is_some_and(|edit| edit.earlier == [Some(value)] && edit.on_host == on_host) {
                continue;
            }
            let mut earlier = edit.map(|edit| edit.earlier).unwrap_or_default();
            earlier.insert(0, former);
            earlier.truncate(EARLIER_VALUES_KEPT);
            self.list.push(Edit { field, earlier, on_host });
        }
    }
}

/// Whether the host pod holds the virtual pod's edits, from the best case to the worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Held {
    Yes,
    /// Presumed from this second on.
    From(i64),
    No,
}

impl Pair {
    fn edits_held(&self) -> Held {
        let (v, h, edits) = (&self.virtual_pod, &self.host_pod, &self.history.edits);
        if has_no_unobserved_edit(v) {
            return Held::Yes;
        }
        // Deletion counts as a generation too.
        if v.is_terminating() && !h.is_terminating() {
            return Held::No;
        }
        let verdicts = v.declared.mutable.iter().map(|(field, value)| {
            let on_host = h.declared.mutable.get(field);
            match edits.list.iter().find(|edit| edit.field == field) {
                _ if on_host == Some(value) => Held::Yes,
                None if edits.complete => Held::Yes,
                Some(edit) if edit.earlier.contains(&on_host) => Held::No,
                Some(edit) if edit.on_host != on_host => Held::Yes,
                _ => self.held_by_time(),
            }
        });
        verdicts.max().unwrap_or(Held::Yes)
    }

    /// For values that cannot be compared. Each of vcluster's writes brings the whole spec along.
    fn held_by_time(&self) -> Held {
        let (v, h) = (&self.virtual_pod.authors, &self.host_pod.authors);
        let edited = v.spec_written_by_others.max(v.spec_written_by_vcluster).unwrap_or_default();
        let copied = h.spec_written_by_vcluster.or(h.spec_written_by_others).unwrap_or_default();
        // Each of the host pod's generations is then a copy of at least one of the virtual pod's.
        let only_copies = h.spec_written_by_vcluster.is_some() && h.spec_written_by_others.is_none();
        if copied > edited || (only_copies && self.host_pod.generation >= self.virtual_pod.generation) {
            Held::Yes
        } else if edited - copied > CLOCK_TOLERANCE_SECONDS {
            Held::No
        } else {
            Held::From(edited + PATIENCE_SECONDS)
        }
    }

    /// When the plan will change although neither pod does.
    pub fn changes_at(&self) -> Option<i64> {
        match self.edits_held() {
            Held::From(second) if second > self.now => Some(second),
            _ => None,
        }
    }
}

pub(super) struct Generations {
    edits_held: bool,
    virtual_pod: i64,
    host_pod: i64,
}

impl Generations {
    pub fn of(pair: &Pair) -> Self {
        Self {
            edits_held: pair.edits_held() <= Held::From(pair.now),
            virtual_pod: pair.virtual_pod.generation,
            host_pod: pair.host_pod.generation,
        }
    }

    /// What the virtual pod, which shows `current`, should show for the host's `observed`.
    /// API servers put the old value back when a write clears it, so that is not attempted.
    pub fn translate(&self, observed: i64, current: i64) -> i64 {
        let translated = match observed {
            ..=0 => current,
            _ if self.edits_held && observed >= self.host_pod => self.virtual_pod,
            // Every host pod holds the first generation.
            _ => current.max(1),
        };
        translated.min(self.virtual_pod)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use crate::{
        plan::tests::{pair, wanted},
        pod::{Side, fixture::Fixture},
    };

    const EDITED: &str = "2030-01-01T00:00:10Z";
    const EDITED_SECOND: i64 = 1_893_456_010;

    fn pod(generation: usize, observed: usize, image: &str) -> Fixture {
        let pod = Fixture::new().metadata("generation", json!(generation));
        pod.field("observedGeneration", json!(observed))
            .spec("containers", json!([{"name": "app", "image": image}]))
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
            (&["a", "b", "c"], "translated a", "translated c", 3),
            (&["a", "b", "a"], "translated a", "translated a", 3),
        ] {
            let versions: Vec<_> = images.iter().enumerate().map(|(n, image)| pod(n + 1, 1, image)).collect();
            let mut pair =
                pair(&versions[images.len() - 1].clone().spec_written_at(EDITED), &pod(2, 2, last));
            for (n, v) in versions.iter().enumerate() {
                let before = || Some(versions[n.checked_sub(1)?].pod());
                pair.history.virtual_pod_changed(&v.pod(), before, None, || Some(pod(1, 1, first).pod()));
            }
            assert_eq!(wanted(&pair, Side::Virtual).field("observedGeneration"), Some(expected), "{case:?}");
        }
    }

    #[test]
    fn after_a_restart_the_times_of_the_edits_decide() {
        for case @ (copied, waited, expected) in
            [(8, 3600, 1), (9, 14, 1), (10, 14, 1), (10, 15, 2), (11, 0, 2)]
        {
            let h = pod(2, 2, "other").spec_written_at(&format!("2030-01-01T00:00:{copied:02}Z"));
            let mut pair = pair(&pod(2, 1, "b").spec_written_at(EDITED), &h);
            pair.now = EDITED_SECOND + waited;
            assert_eq!(wanted(&pair, Side::Virtual).field("observedGeneration"), Some(expected), "{case:?}");
            assert_eq!(pair.changes_at(), (waited == 14).then_some(EDITED_SECOND + 15), "{case:?}");
        }
    }

    #[test]
    fn after_a_restart_only_vclusters_writes_count_as_copies() {
        // The host pod's generation, who wrote its spec in which second, and the generation to show.
        for case @ (generation, writes, expected) in [
            (2, &[("vcluster", 2)][..], 2),
            (1, &[("vcluster", 2)], 1),
            (2, &[("vcluster", 2), ("injector", 5)], 1),
            (2, &[("vcluster", 2), ("injector", 10)], 1),
            (2, &[("vcluster", 2), ("injector", 30)], 1),
            (3, &[("vcluster", 30), ("injector", 5)], 2),
        ] {
            let h = writes.iter().fold(pod(generation, generation, "other"), |h, (manager, second)| {
                h.spec_written_by(manager, &format!("2030-01-01T00:00:{second:02}Z"))
            });
            let mut pair = pair(&pod(2, 1, "b").spec_written_at(EDITED), &h);
            pair.now = EDITED_SECOND + 3600;
            assert_eq!(wanted(&pair, Side::Virtual).field("observedGeneration"), Some(expected), "{case:?}");
        }
    }

    #[test]
    fn every_kind_of_edit_is_waited_for() {
        let resized = json!([{"name": "app", "image": "a", "resources": {"limits": {"cpu": "2"}}}]);
        let edits: [&dyn Fn(Fixture) -> Fixture; 6] = [
            &|pod| pod.spec("activeDeadlineSeconds", json!(9)),
            &|pod| pod.spec("tolerations", json!([{"key": "a"}])),
            &|pod| pod.spec("ephemeralContainers", json!([{"name": "debug"}])),
            &|pod| pod.spec("containers", resized.clone()),
            &|pod| pod.spec("schedulingGates", Value::Null),
            &|pod| pod.deleted(30),
        ];
        let gated = |generation, observed| {
            pod(generation, observed, "a").spec("schedulingGates", json!([{"name": "g"}]))
        };
        for (index, edit) in edits.into_iter().enumerate() {
            let v = edit(gated(2, 1)).spec_written_at(EDITED);
            for (h, expected) in [(gated(5, 5), 1), (edit(gated(5, 4)), 1), (edit(gated(5, 5)), 2)] {
                let shown = wanted(&pair(&v, &h), Side::Virtual).field("observedGeneration");
                assert_eq!(shown, Some(expected), "edit {index}");
            }
        }
    }
}
