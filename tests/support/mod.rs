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
    let deadline = Instant::now() + limit;
    loop {
        if let Some(value) = check().await {
            return value;
        }
        assert!(Instant::now() < deadline, "timed out after {limit:?} waiting for {what}");
        tokio::time::sleep(Duration::from_millis(40)).await;
    }
}

pub async fn eventually(what: &str, mut check: impl AsyncFnMut() -> bool) {
    within(60 * SECOND, what, async || check().await.then_some(())).await;
}
