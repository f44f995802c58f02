//! Bounds the log lines about pods that keep changing, and counts what is left out.

use std::{
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use lru::LruCache;

use crate::sync::{
    pod::Digest,
    rate_limit::{Rate, TokenBucket},
};

/// The burst holds the whole start of a pod with many gates.
const EACH_POD: Rate = Rate::every(Duration::from_secs(10), 20);
/// Twice what 1,000 flapping pods get, so that they do not silence the others. The burst holds a rollout of as many.
const ALL_PODS: Rate = Rate::new(200, 4000);
const PODS_REMEMBERED: NonZeroUsize = NonZeroUsize::new(2048).unwrap();

/// The fields by which a pod's lines are found.
#[derive(Debug, Default, PartialEq)]
pub struct PodNames {
    pub pod: String,
    pub uid: String,
    pub host_pod: String,
}

#[derive(Debug, PartialEq)]
pub struct LeftOut {
    pub names: PodNames,
    pub lines: u64,
}

#[derive(Default)]
struct Allowance {
    bucket: TokenBucket,
    left_out: Option<Box<LeftOut>>,
}

pub struct Flapping {
    pods: LruCache<Digest, Allowance>,
    all_pods: TokenBucket,
    left_out: u64,
}

impl Default for Flapping {
    fn default() -> Self {
        Self { pods: LruCache::new(PODS_REMEMBERED), all_pods: TokenBucket::default(), left_out: 0 }
    }
}

impl Flapping {
    /// Whether to log a line about this pod. A rare line, such as that of its end, passes the pod's own limit.
    pub fn admits(&mut self, names: PodNames, is_rare: bool, now: Instant) -> bool {
        let allowance = self.pods.get_or_insert_mut(Digest::of(&names.uid), Allowance::default);
        if (is_rare || allowance.bucket.next(EACH_POD, now) <= now)
            && self.all_pods.next(ALL_PODS, now) <= now
        {
            allowance.bucket.take(EACH_POD, now);
            self.all_pods.take(ALL_PODS, now);
            return true;
        }
        allowance.left_out.get_or_insert_with(|| Box::new(LeftOut { names, lines: 0 })).lines += 1;
        self.left_out += 1;
        false
    }

    /// All the lines that were left out since the last sweep, and those of each pod, as far as the limit allows.
    pub fn sweep(&mut self, now: Instant) -> (u64, Vec<LeftOut>) {
        let mut by_pod = Vec::new();
        for (_, allowance) in &mut self.pods {
            if self.all_pods.next(ALL_PODS, now) <= now
                && let Some(left_out) = allowance.left_out.take()
            {
                self.all_pods.take(ALL_PODS, now);
                by_pod.push(*left_out);
            }
        }
        (std::mem::take(&mut self.left_out), by_pod)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(number: u32) -> PodNames {
        PodNames { uid: number.to_string(), ..PodNames::default() }
    }

    /// Each pod changes ten times a second. Returns the lines of each second.
    fn flap(flapping: &mut Flapping, pods: u32, start: Instant, seconds: u32) -> Vec<usize> {
        let mut lines = vec![0; seconds as usize];
        for step in 0..seconds * pods * 10 {
            let since = Duration::from_millis(100) * step / pods;
            lines[since.as_secs() as usize] +=
                usize::from(flapping.admits(pod(step % pods), false, start + since));
        }
        lines
    }

    #[test]
    fn any_number_of_flapping_pods_cost_a_bounded_number_of_lines_and_the_rest_is_counted() {
        for pods in [1000, 5000] {
            let (mut flapping, start) = (Flapping::default(), Instant::now());
            let lines = flap(&mut flapping, pods, start, 5);
            assert!(lines[0] <= 4200 && lines[1..].iter().all(|lines| *lines <= 201), "{lines:?}");
            let (left_out, _) = flapping.sweep(start + Duration::from_secs(5));
            assert_eq!(left_out as usize + lines.iter().sum::<usize>(), pods as usize * 50);
        }
    }

    #[test]
    fn a_flapping_pod_silences_neither_another_pod_nor_its_own_end() {
        let (mut flapping, start) = (Flapping::default(), Instant::now());
        assert_eq!(flap(&mut flapping, 1, start, 25).iter().sum::<usize>(), 22);
        let now = start + Duration::from_secs(25);
        assert!(flapping.admits(pod(1), false, now) && flapping.admits(pod(0), true, now));
        assert_eq!(flapping.sweep(now), (228, vec![LeftOut { names: pod(0), lines: 228 }]));
        assert_eq!(flapping.sweep(now), (0, Vec::new()));
    }
}
