//! Logs a repeating problem once, and then counts it.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;
use tracing::{info, warn};

use crate::sync::ApiError;

/// A problem ends after this long without a repeat. Longer than any backoff, so that a retry counts as a repeat.
const QUIET: Duration = Duration::from_secs(90);
/// A problem that is back this soon after a recovery counts as a repeat.
const QUIET_AFTER_RECOVERY: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Repeats(Mutex<Problems>);

#[derive(Default)]
struct Problems {
    open: HashMap<String, Problem>,
    since_sweep: u64,
}

struct Problem {
    repeats: u64,
    over_at: Instant,
}

impl Repeats {
    /// Whether `key` names a new problem. If not, the repeat is counted.
    pub fn is_first(&self, key: String) -> bool {
        let mut problems = self.0.lock();
        let now = Instant::now();
        let earlier = problems.open.get(&key).filter(|problem| problem.over_at > now);
        let repeats = earlier.map_or(0, |problem| problem.repeats + 1);
        problems.open.insert(key, Problem { repeats, over_at: now + QUIET });
        problems.since_sweep += u64::from(repeats > 0);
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

    /// Closes the problems that have stopped, and returns the number of repeats since the last sweep.
    pub fn sweep(&self) -> u64 {
        let mut problems = self.0.lock();
        let now = Instant::now();
        for (key, problem) in problems.open.extract_if(|_, problem| problem.over_at <= now) {
            if problem.repeats > 0 {
                info!(problem = key, repeats = problem.repeats, "a repeating problem has stopped");
            }
        }
        std::mem::take(&mut problems.since_sweep)
    }
}
