//! Prometheus metrics. Labels are `&'static str` but for the vcluster's own name, so no label can hold tenant text.

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicI64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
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
use tracing_appender::non_blocking::ErrorCounter;

use crate::{
    client::Cluster,
    sync::{
        ApiError, PerSide, Side,
        health::{Reason, Standing, Summary, Verdict},
    },
};

type Labelled<M, const N: usize = 1> = Family<[(&'static str, &'static str); N], M>;

#[derive(Clone, Copy, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
enum WriteOutcome {
    Success,
    Conflict,
    Refused,
    Error,
}

/// Written by the controller, and read by the admin port's thread.
pub struct Metrics {
    registry: Registry,
    /// `log_lines` and `contacts` are read at the moment of a scrape.
    log_lines: ErrorCounter,
    contacts: OnceLock<PerSide<Arc<AtomicI64>>>,
    vcluster: Family<[(&'static str, String); 3], Gauge>,
    last_turn: Mutex<Option<Instant>>,
    pub standing: Mutex<Standing>,
    dropped_log_lines: Counter,
    lag: Labelled<Histogram>,
    writes: Labelled<Counter, 2>,
    watch_restarts: Labelled<Counter>,
    pub stranded: Counter,
    pub refused: Counter,
    queue_depth: PerSide<Gauge>,
    last_contact: Labelled<Gauge>,
    mode: Labelled<Gauge>,
    state: Labelled<Gauge>,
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
    pub fn new(dropped_log_lines: ErrorCounter) -> Self {
        let mut registry = Registry::with_prefix("pod_status_syncer");
        let r = &mut registry;
        let lag = Labelled::new_with_constructor(|| Histogram::new(exponential_buckets(0.002, 2.0, 16)));
        r.register("sync_lag_seconds", "Time from a watch event to the finished write", lag.clone());
        let build: Labelled<Gauge> = add(r, "build_info", "Always 1, labelled with the version");
        build.get_or_create(&[("version", env!("CARGO_PKG_VERSION"))]).set(1);
        let queue_depth: Labelled<Gauge> = add(r, "queue_depth", "Pods that are queued or being written");
        let metrics = Self {
            log_lines: dropped_log_lines,
            contacts: OnceLock::new(),
            vcluster: add(r, "vcluster_info", "Always 1, labelled with the vcluster and our role"),
            last_turn: Mutex::default(),
            standing: Standing::AT_START.into(),
            dropped_log_lines: add(r, "log_lines_dropped", "Log lines dropped because nothing read them"),
            lag,
            writes: add(r, "writes", "Pod status writes by direction and outcome"),
            watch_restarts: add(r, "watch_restarts", "Pod watches that broke or could not start"),
            stranded: add(r, "stranded_pods_ended", "Deleted virtual pods failed for lack of a host pod"),
            refused: add(r, "conditions_refused", "Tenants' writes of a host's type, once per pod and type"),
            queue_depth: PerSide::from_fn(|side| {
                queue_depth.get_or_create_owned(&[("direction", side.direction())])
            }),
            last_contact: add(r, "last_contact_timestamp_seconds", "The cluster's last successful answer"),
            mode: add(r, "mode", "1 for the current mode"),
            state: add(r, "state", "1 for whether the vcluster's pod status flows, as this replica sees it"),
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
            WriteOutcome::VARIANTS.iter().for_each(|outcome| drop(metrics.writes(side, *outcome)));
        }
        metrics.refreshed(&Summary::default(), &Verdict::new(Reason::Starting, ""));
        metrics.set_standing(Standing::AT_START);
        metrics
    }

    /// Once the clusters are known. The admin port is served before that.
    pub fn attach(&self, api: &PerSide<Arc<Cluster>>, vcluster: &str, namespace: &str) {
        let labels = [("name", vcluster), ("control_plane_namespace", namespace), ("role", "daemon")];
        self.vcluster.get_or_create(&labels.map(|(name, value)| (name, value.to_owned()))).set(1);
        self.contacts.get_or_init(|| PerSide::from_fn(|side| api[side].last_contact.clone()));
    }

    fn writes(&self, target: Side, outcome: WriteOutcome) -> Counter {
        self.writes.get_or_create_owned(&[("direction", target.direction()), ("outcome", outcome.into())])
    }

    /// `lag` is the time since the change was seen.
    pub fn wrote(&self, side: Side, lag: Option<Duration>) {
        self.writes(side, WriteOutcome::Success).inc();
        if let Some(lag) = lag {
            self.lag.get_or_create(&[("direction", side.direction())]).observe(lag.as_secs_f64());
        }
    }

    pub fn write_rejected(&self, side: Side, error: &ApiError) {
        let outcome = match (error.is_stale(), error.is_refusal()) {
            (true, _) => WriteOutcome::Conflict,
            (false, true) => WriteOutcome::Refused,
            (false, false) => WriteOutcome::Error,
        };
        self.writes(side, outcome).inc();
    }

    pub fn watch_restarted(&self, side: Side) {
        self.watch_restarts.get_or_create(&[("cluster", side.name())]).inc();
    }

    /// After each turn of the controller.
    pub fn observe(&self, queue_depth: &PerSide<usize>, now: Instant) {
        *self.last_turn.lock() = Some(now);
        for side in Side::BOTH {
            self.queue_depth[side].set(queue_depth[side].try_into().unwrap_or(i64::MAX));
        }
    }

    /// `None` before the loop has begun.
    pub fn since_last_turn(&self) -> Option<Duration> {
        self.last_turn.lock().map(|turn| turn.elapsed())
    }

    pub fn dropped_log_lines(&self) -> u64 {
        self.log_lines.dropped_lines() as u64
    }

    pub fn refreshed(&self, summary: &Summary, verdict: &Verdict) {
        self.pairs.set(summary.pairs);
        for (state, count) in summary.states() {
            self.pods.get_or_create(&[("state", state)]).set(count);
        }
        self.ready.set(verdict.is_ready().into());
        set_one_of(&self.reason, "reason", verdict.reason);
    }

    pub fn set_standing(&self, standing: Standing) {
        set_one_of(&self.mode, "mode", standing.mode);
        set_one_of(&self.state, "state", standing.state);
        *self.standing.lock() = standing;
    }

    pub fn encode(&self) -> String {
        self.dropped_log_lines.inner().store(self.dropped_log_lines(), Ordering::Relaxed);
        for side in Side::BOTH {
            let second = self.contacts.get().map_or(0, |contacts| contacts[side].load(Ordering::Relaxed));
            self.last_contact.get_or_create(&[("cluster", side.name())]).set(second);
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
