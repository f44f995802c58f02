//! Real servers on loopback, for the tests, the demo and the benchmark.
//! Each of those uses a part of this module only.
#![allow(dead_code, unused_imports)]

pub mod api;
pub mod binaries;
pub mod daemon;
pub mod envtest;
pub mod lab;
pub mod pki;
pub mod plugin;
pub mod pods;
pub mod process;
pub mod proxy;
pub mod tunnels;
pub mod vcluster;

use std::time::{Duration, Instant};

pub const SECOND: Duration = Duration::from_secs(1);

/// Polls until `check` gives a value. The limit only keeps a broken test from hanging.
pub async fn within<T>(limit: Duration, what: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = check().await {
            return value;
        }
        let waited = started.elapsed();
        assert!(waited < limit, "timed out after {limit:?} waiting for {what}");
        // A long wait polls less often, which leaves the cores to the tests that run beside it.
        tokio::time::sleep((waited / 10).clamp(SECOND / 25, SECOND / 4)).await;
    }
}

pub async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    within(60 * SECOND, what, async || check().await.then_some(())).await;
}
