//! The one layer that bounds the log. A repeating warning is logged once, and then counted. Lines about a pod at
//! `info` are rationed by [`Flapping`].

use std::{
    collections::HashMap,
    fmt::Debug,
    sync::LazyLock,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tracing::{Event, Level, Subscriber, field::Field, info, level_filters::LevelFilter};
use tracing_subscriber::{Layer, layer::Context};

use super::flapping::{Flapping, LeftOut, PodNames};
use crate::sync::ApiError;

/// A problem ends after this long without a repeat. Longer than any backoff, so that a retry counts as a repeat.
const QUIET: Duration = Duration::from_secs(90);
/// A problem that is back this soon after a recovery counts as a repeat.
const QUIET_AFTER_RECOVERY: Duration = Duration::from_secs(3);
/// These pass a pod's own limit.
const RARE_EVENTS: [&str; 3] = ["condition_refused", "disrupted", "finished"];

static COUNTS: LazyLock<Mutex<Counts>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Counts {
    problems: HashMap<String, Problem>,
    repeats_since_sweep: u64,
    flapping: Flapping,
}

struct Problem {
    repeats: u64,
    over_at: Instant,
}

pub struct Limits;

impl<S: Subscriber> Layer<S> for Limits {
    fn event_enabled(&self, event: &Event, _: Context<S>) -> bool {
        let mut fields = HashMap::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            fields.insert(field.name(), format!("{value:?}").trim_matches('"').to_owned());
        });
        let mut take = |name| fields.remove(name).unwrap_or_default();
        let pod = PodNames { pod: take("pod"), uid: take("uid"), host_pod: take("host_pod") };
        let now = Instant::now();
        match *event.metadata().level() {
            // The field `problem` says which warnings are the same. Without it, those that name the same things are.
            Level::WARN => match take("problem") {
                none if none.is_empty() => {
                    is_new([take("message"), take("cluster"), take("error"), pod.uid].join(" "), now)
                }
                problem => is_new(problem, now),
            },
            // Whoever has raised the level to `debug` wants every line.
            Level::INFO if !pod.uid.is_empty() && LevelFilter::current() < Level::DEBUG => {
                match &*take("event") {
                    "lines_left_out" => true,
                    event => COUNTS.lock().flapping.admits(pod, RARE_EVENTS.contains(&event), now),
                }
            }
            _ => true,
        }
    }
}

fn is_new(problem: String, now: Instant) -> bool {
    let mut counts = COUNTS.lock();
    let earlier = counts.problems.get(&problem).filter(|problem| problem.over_at > now);
    let repeats = earlier.map_or(0, |problem| problem.repeats + 1);
    counts.problems.insert(problem, Problem { repeats, over_at: now + QUIET });
    counts.repeats_since_sweep += u64::from(repeats > 0);
    repeats == 0
}

/// The request that failed with this error has now succeeded.
pub fn recovered(error: &ApiError) {
    if let Some(problem) = COUNTS.lock().problems.get_mut(&error.kind()) {
        problem.over_at = problem.over_at.min(Instant::now() + QUIET_AFTER_RECOVERY);
    }
}

/// Logs the problems that have stopped, and the pods that had lines left out. Returns the number of repeated warnings
/// and of such lines since the last sweep.
pub fn sweep() -> (u64, u64) {
    let mut counts = COUNTS.lock();
    let now = Instant::now();
    let stopped: Vec<_> = counts.problems.extract_if(|_, problem| problem.over_at <= now).collect();
    let (left_out, by_pod) = counts.flapping.sweep(now);
    let repeats = std::mem::take(&mut counts.repeats_since_sweep);
    // The lines below pass through this layer.
    drop(counts);
    for (problem, Problem { repeats, .. }) in stopped.into_iter().filter(|(_, problem)| problem.repeats > 0) {
        info!(problem = problem.trim_end(), repeats, "a repeating problem has stopped");
    }
    for LeftOut { names: PodNames { pod, uid, host_pod }, lines } in by_pod {
        info!(%pod, %uid, %host_pod, event = "lines_left_out", lines, "the pod changes too often to log all of it");
    }
    (repeats, left_out)
}
