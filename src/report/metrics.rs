//! Prometheus metrics. Labels are `&'static str`, so none can hold a pod name or tenant text.

use std::time::Duration;

use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};
use strum::{IntoStaticStr, VariantArray};

use super::{Mode, Reason, Summary, Verdict};
use crate::pod::{PerSide, Side};

type Labelled<M, const N: usize = 1> = Family<[(&'static str, &'static str); N], M>;

#[derive(Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Outcome {
    Success,
    Conflict,
    Refused,
    Error,
}

/// What is read at the moment of a scrape.
pub struct Readings {
    pub mode: Mode,
    pub queue_depth: PerSide<usize>,
    pub last_contact: PerSide<i64>,
}

pub struct Metrics {
    registry: Registry,
    lag: Labelled<Histogram>,
    writes: Labelled<Counter, 2>,
    watch_restarts: Labelled<Counter>,
    stranded: Counter,
    queue_depth: Labelled<Gauge>,
    last_contact: Labelled<Gauge>,
    mode: Labelled<Gauge>,
    pairs: Gauge,
    pods: Labelled<Gauge>,
    ready: Gauge,
    reason: Labelled<Gauge>,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

impl Metrics {
    pub fn new() -> Self {
        let mut registry = Registry::with_prefix("pod_status_syncer");
        let r = &mut registry;
        let lag = Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(0.002, 2.0, 16)));
        r.register("sync_lag_seconds", "Time from a watch event to the finished write", lag.clone());
        let build: Labelled<Gauge> = add(r, "build_info", "Always 1, labelled with the version");
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        let metrics = Self {
            lag,
            writes: add(r, "writes", "Pod status writes by direction and outcome"),
            watch_restarts: add(r, "watch_restarts", "Pod watches that broke or could not start"),
            stranded: add(
                r,
                "stranded_pods_ended",
                "Deleted virtual pods that were failed for lack of a host pod",
            ),
            queue_depth: add(r, "queue_depth", "Pods waiting for a worker or being written"),
            last_contact: add(
                r,
                "last_contact_timestamp_seconds",
                "When the cluster last answered with success",
            ),
            mode: add(r, "mode", "1 for the current mode"),
            pairs: add(r, "pairs", "Virtual pods that have a host pod, at the last refresh"),
            pods: add(r, "pods", "Pods by state, at the last refresh"),
            ready: add(r, "ready", "1 if sync was healthy at the last refresh"),
            reason: add(r, "ready_reason", "1 for the reason behind ready"),
            registry,
        };
        // Series exist from the start, so that rate() sees the first failure.
        for side in Side::BOTH {
            metrics.lag.get_or_create_owned(&[("direction", side.direction())]);
            metrics.watch_restarts.get_or_create_owned(&[("cluster", side.name())]);
            Outcome::VARIANTS.iter().for_each(|outcome| drop(metrics.writes(side, *outcome)));
        }
        metrics.refreshed(&Summary::default(), &Verdict::new(Reason::Starting, ""));
        metrics
    }

    pub fn writes(&self, target: Side, outcome: Outcome) -> Counter {
        self.writes.get_or_create_owned(&[("direction", target.direction()), ("outcome", outcome.into())])
    }

    pub fn synced(&self, target: Side, lag: Duration) {
        self.lag.get_or_create(&[("direction", target.direction())]).observe(lag.as_secs_f64());
    }

    pub fn stranded_pod_ended(&self) {
        self.stranded.inc();
    }

    pub fn watch_restarted(&self, side: Side) {
        self.watch_restarts.get_or_create(&[("cluster", side.name())]).inc();
    }

    pub fn refreshed(&self, summary: &Summary, verdict: &Verdict) {
        self.pairs.set(summary.pairs);
        for (state, count) in summary.states() {
            self.pods.get_or_create(&[("state", state)]).set(count);
        }
        self.ready.set(verdict.is_ready().into());
        set_one_of(&self.reason, "reason", verdict.reason);
    }

    pub fn encode(&self, readings: &Readings) -> String {
        set_one_of(&self.mode, "mode", readings.mode);
        for side in Side::BOTH {
            let depth = readings.queue_depth[side].try_into().unwrap_or(i64::MAX);
            self.queue_depth.get_or_create(&[("direction", side.direction())]).set(depth);
            self.last_contact.get_or_create(&[("cluster", side.name())]).set(readings.last_contact[side]);
        }
        let mut text = String::new();
        // Writing to a string cannot fail.
        prometheus_text::encode(&mut text, &self.registry).ok();
        text
    }
}

fn set_one_of<T>(family: &Labelled<Gauge>, label: &'static str, current: T)
where
    T: VariantArray + Copy + PartialEq + Into<&'static str>,
{
    for &variant in T::VARIANTS {
        family.get_or_create(&[(label, variant.into())]).set((variant == current).into());
    }
}
