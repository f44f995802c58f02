//! The real daemons and the real plugin against modelled API servers, in a world that a seed fixes. See docs/contributing/testing.md.
//!
//! ```text
//! actors, workloads ─▶ servers ◀─▶ network (faults) ◀─▶ daemons
//! vcluster ◀─▶ plugin ◀──▶ │ └─────────▶ checker ◀─────────┘
//! ```

mod actors;
mod checker;
mod contest;
mod faults;
mod herd;
mod in_step;
mod leases;
#[path = "../../../tests/model/mod.rs"]
mod model;
mod network;
mod plugin;
mod plugin_watches;
mod replies;
mod stale_lists;
mod two_writers;
mod vcluster;
mod workloads;
mod world;

use std::{
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::atomic::{AtomicU64, Ordering},
};

use checker::Counts;
use world::World;

/// As in the program.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const TRACE_LINES: usize = 60;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().expect(name))
}

/// Returns the world as it ended, and the broken invariant if there is one.
fn run(seed: u64, tracing: bool) -> (World, Option<String>) {
    let mut world = World::new(seed, tracing);
    let outcome =
        catch_unwind(AssertUnwindSafe(|| world.run())).unwrap_or_else(|_| Err("a panic".to_owned()));
    (world, outcome.err())
}

#[test]
fn the_invariants_hold_in_every_seed() {
    let (first, count) = (setting("SIMULATION_FIRST_SEED", 0), setting("SIMULATION_SEEDS", 300));
    let (next, started) = (AtomicU64::new(first), std::time::Instant::now());
    let work = || {
        let (mut counts, mut failures) = (Counts::default(), Vec::new());
        for seed in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .take_while(|seed| *seed < first + count)
        {
            let (world, failure) = run(seed, false);
            counts.add(&world.checker.counts);
            if let Some(failure) = failure {
                println!("seed {seed}: {failure}");
                failures.push((seed, failure));
            }
        }
        (counts, failures)
    };
    let (mut counts, mut failures) = (Counts::default(), BTreeMap::new());
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..std::thread::available_parallelism().map_or(1, usize::from))
            .map(|_| scope.spawn(work))
            .collect();
        for (more, failed) in threads.into_iter().map(|thread| thread.join().unwrap()) {
            counts.add(&more);
            failures.extend(failed);
        }
    });
    println!("{count} seeds in {:.1?}: {counts:?}", started.elapsed());

    if let Some((seed, failure)) = failures.first_key_value() {
        let trace = run(*seed, true).0.trace.unwrap_or_default();
        let shown = usize::try_from(setting("SIMULATION_TRACE_LINES", TRACE_LINES as u64)).unwrap();
        trace[trace.len().saturating_sub(shown)..].iter().for_each(|line| println!("{line}"));
        panic!(
            "{} seeds failed. Seed {seed}: {failure}\nReplay it with SIMULATION_FIRST_SEED={seed} SIMULATION_SEEDS=1",
            failures.len()
        );
    }
    // A world in which nothing happens would pass too.
    assert!(count < 100 || counts.0.len() == Counts::KINDS, "some things never happened: {counts:?}");
}

#[test]
fn the_invariants_hold_in_rare_races() {
    // A new daemon finds a stranded pod whose true end only the plugin has.
    assert_eq!(run(458_754, false).1, None);
    // A restore brings a deleted host pod back while the daemon's watch is down.
    assert_eq!(run(906_147, false).1, None);
    // A tenant wins four races in a row against the final status, just before the deletion.
    assert_eq!(run(840_135, false).1, None);
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..20 {
        let [first, second] = [(); 2].map(|()| run(seed, true).0.trace.unwrap());
        assert!(first.len() > 20 && first == second, "seed {seed}");
    }
}
