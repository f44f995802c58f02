//! Whether vcluster has labels or annotations to copy between two pods.
//!
//! Stock vcluster copies a host pod's metadata before its status, and tenants' controllers rely on that order. A status
//! write can also make vcluster's update conflict, and the tenant would get a Warning for that.

use std::time::{Duration, Instant};

use super::Pair;
use crate::sync::{PerSide, Pod, Side};

/// vcluster normally copies a label or an annotation within tens of milliseconds.
pub const USUAL_COPY: Duration = Duration::from_millis(250);

/// Follows the two pods' sums of metadata. They need not be equal, as vcluster does not copy everything.
#[derive(Clone, Debug, Default)]
pub struct MetadataCopy {
    /// The sums when vcluster last had nothing to copy.
    in_step: Option<PerSide<u32>>,
    last_seen: PerSide<u32>,
    behind_since: Option<Instant>,
    host_changed_at: Option<Instant>,
}

fn difference(sums: &PerSide<u32>) -> u32 {
    sums[Side::Host].wrapping_sub(sums[Side::Virtual])
}

impl MetadataCopy {
    /// For each new version of either pod. A copy that has not come within `patience` never will.
    pub fn observe(&mut self, pair: &Pair, patience: Duration, now: Instant) {
        // A copy has come, so vcluster gets the whole time again for the host's latest change.
        if self.behind_since.is_some() && self.last_seen[Side::Virtual] != pair.virtual_pod.metadata {
            self.behind_since = self.behind_since.max(self.host_changed_at);
        }
        if self.has_missed(&pair.host_pod) {
            self.host_changed_at = Some(now);
        }
        if self.behind_since.take_if(|since| now >= *since + patience).is_some() {
            self.in_step = Some(self.last_seen);
        }
        let v = &pair.virtual_pod;
        self.last_seen = PerSide::from_fn(|side| pair.pod(side).metadata);
        // vcluster makes a host pod with the virtual pod's metadata, and copies back what the host's admission adds.
        let at_first = if v.has_started() { self.last_seen } else { PerSide::from_fn(|_| v.metadata) };
        let in_step = self.in_step.get_or_insert(at_first);
        // Equal sums show a copy that has come after all, later than `patience`.
        if [0, difference(in_step)].contains(&difference(&self.last_seen)) {
            in_step.clone_from(&self.last_seen);
            self.behind_since = None;
        } else if pair.awaits_binding() {
            // vcluster copies nothing until it has bound the virtual pod, and that can take a while.
            self.behind_since = None;
        } else {
            self.behind_since.get_or_insert(now);
        }
    }

    /// Whether this version of the host pod has other metadata than the last one that was observed.
    pub fn has_missed(&self, h: &Pod) -> bool {
        self.last_seen[Side::Host] != h.metadata
    }

    /// Until when a write to `target` leaves the pod to vcluster. A final status waits for nothing.
    pub fn awaited_until(
        &self,
        pair: &Pair,
        target: Side,
        patience: Duration,
        now: Instant,
    ) -> Option<Instant> {
        let source = target.other();
        let source_has_changed = self.in_step.as_ref()?[source] != self.last_seen[source];
        // vcluster copies no metadata of a pod that is being deleted.
        let is_ending = pair.host_gone
            || pair.host_pod.status.is_finished()
            || Side::BOTH.into_iter().any(|side| pair.pod(side).is_terminating());
        let until = self.behind_since? + if target == Side::Virtual { patience } else { USUAL_COPY };
        (source_has_changed && !is_ending && now < until).then_some(until)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{sync::plan::tests::pair, testing::fixture::Fixture};

    #[test]
    fn keys_that_vcluster_sets_or_renames_are_nothing_to_copy() {
        let labelled = |key: &str| Fixture::new().metadata("labels", json!({key: "x"})).pod().metadata;
        for key in ["release", "vcluster.loft.sh/namespace", "cluster-autoscaler.kubernetes.io/safe-to-evict"]
        {
            assert_eq!(labelled(key), Fixture::new().pod().metadata, "{key}");
        }
        assert_ne!(labelled("kubernetes.io/limit-ranger"), Fixture::new().pod().metadata);
    }

    #[test]
    fn a_status_waits_while_a_change_of_metadata_is_not_copied() {
        let pod = |keys: &str, has_started: bool| {
            let pod = keys.chars().fold(Fixture::new(), |pod, key| pod.annotation(&key.to_string(), "set"));
            if has_started { pod.field("startTime", json!("2030-01-01T00:00:00Z")) } else { pod }
        };
        // Each step has its second, the annotations of V and of H, and the pod to which a write waits.
        for (has_started, steps) in [
            (false, vec![(0, "a", "ab", Some(Side::Virtual)), (1, "ab", "ab", None)]),
            (true, vec![(0, "a", "ab", None), (1, "a", "abc", Some(Side::Virtual)), (1, "ac", "abc", None)]),
            (
                true,
                vec![
                    (0, "", "", None),
                    (0, "", "a", Some(Side::Virtual)),
                    (3, "a", "a", None),
                    (4, "a", "ab", Some(Side::Virtual)),
                    (5, "a", "ab", Some(Side::Virtual)),
                ],
            ),
            (
                false,
                vec![
                    (0, "", "a", Some(Side::Virtual)),
                    (1, "", "ab", Some(Side::Virtual)),
                    (2, "a", "ab", Some(Side::Virtual)),
                    (3, "a", "ab", None),
                ],
            ),
            (true, vec![(0, "", "", None), (1, "a", "", Some(Side::Host)), (2, "a", "", None)]),
            (
                true,
                vec![
                    (0, "", "", None),
                    (0, "", "ab", Some(Side::Virtual)),
                    (1, "a", "ab", Some(Side::Virtual)),
                ],
            ),
            (
                false,
                vec![
                    (0, "", "a", Some(Side::Virtual)),
                    (2, "", "a", None),
                    (9, "", "ab", Some(Side::Virtual)),
                ],
            ),
            (
                false,
                vec![
                    (0, "", "a", Some(Side::Virtual)),
                    (9, "", "ab", Some(Side::Virtual)),
                    (9, "b", "ab", None),
                ],
            ),
        ] {
            let (mut copy, start, patience) =
                (MetadataCopy::default(), Instant::now(), Duration::from_secs(2));
            for &(second, v, h, expected) in &steps {
                let (pair, now) =
                    (pair(&pod(v, has_started), &pod(h, true)), start + Duration::from_secs(second));
                copy.observe(&pair, patience, now);
                let waits = |side: &Side| copy.awaited_until(&pair, *side, patience, now).is_some();
                assert_eq!(Side::BOTH.into_iter().find(waits), expected, "{v} and {h} in {steps:?}");
            }
        }
    }
}
