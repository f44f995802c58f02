//! Logs a repeating problem once, and then counts it.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::sync::ApiError;

/// Longer than any backoff, so that the next retry still counts as a repeat.
const QUIET: Duration = Duration::from_secs(90);
/// A recovery that does not last this long is none.
const QUIET_AFTER_RECOVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Repeats(Mutex<State>);

#[derive(Default)]
struct State {
    open: HashMap<String, Problem>,
    since_sweep: u64,
}

struct Problem {
    repeats: u64,
    over_at: Instant,
}

impl Repeats {
    /// Whether `key` is news. Otherwise it has been counted.
    pub fn is_first(&self, key: String) -> bool {
        let (mut state, now) = (self.0.lock(), Instant::now());
        let earlier = state.open.get(&key).filter(|problem| problem.over_at > now);
        let repeats = earlier.map_or(0, |problem| problem.repeats + 1);
        state.open.insert(key, Problem { repeats, over_at: now + QUIET });
        state.since_sweep += u64::from(repeats > 0);
        repeats == 0
    }

    pub fn warn(&self, error: &ApiError, message: &'static str) {
        if self.is_first(error.kind()) {
            warn!(cluster = error.side.name(), error = error.to_string(), "{message}");
        }
    }

    pub fn recovered(&self, error: &ApiError) {
        if let Some(problem) = self.0.lock().open.get_mut(&error.kind()) {
            problem.over_at = problem.over_at.min(Instant::now() + QUIET_AFTER_RECOVERY);
        }
    }

    /// Closes what has stopped, and returns the number of repeats since the last sweep.
    pub fn sweep(&self) -> u64 {
        let (mut state, now) = (self.0.lock(), Instant::now());
        for (key, problem) in state.open.extract_if(|_, problem| problem.over_at <= now) {
            if problem.repeats > 0 {
                info!(problem = key, repeats = problem.repeats, "a repeating problem has stopped");
            }
        }
        std::mem::take(&mut state.since_sweep)
    }
}
