//! Stock vcluster and ours side by side on one host, under the same workloads and the same seeded faults.
//! `FAULT_SEED` fixes the choices, though not the timing. `FAULT_MINUTES` is how long faults keep coming.
//! With `FAULT_DAEMONS=0` the plugin is alone.

mod side;
mod tally;

use std::{
    env,
    time::{Duration, Instant},
};

use futures::future::join_all;
use side::Side;
use tally::Tally;

use super::{
    faults, processes,
    scenario::JOBS,
    stack::{FAKE_NODES, Stack},
};
use crate::{scene::*, support::process::signal};

/// The default. A run of this length goes on, if need be, until it has had every kind of fault.
const FULL_MINUTES: u64 = 10;
/// Between two bare pods, and between two Jobs.
const TRICKLE: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug)]
enum Kind {
    HostAway,
    VclusterKilled,
    VclusterDeleted,
    DaemonsKilled,
    PluginKilled,
    PluginStopped,
    Drain,
    Pause,
}

impl Kind {
    const ALL: [Self; 8] = [
        Self::HostAway,
        Self::VclusterKilled,
        Self::VclusterDeleted,
        Self::DaemonsKilled,
        Self::PluginKilled,
        Self::PluginStopped,
        Self::Drain,
        Self::Pause,
    ];

    /// Whether stock vcluster, too, loses sight of the host. A fault of our own processes excuses nothing.
    fn blinds_vcluster(self) -> bool {
        matches!(self, Self::HostAway | Self::VclusterKilled | Self::VclusterDeleted | Self::Pause)
    }
}

struct Run {
    stock: Side,
    ours: Side,
    start: Instant,
}

fn number_in(variable: &str, default: u64) -> u64 {
    env::var(variable).map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{variable}={value}")))
}

/// Whether `holds` came true in time.
async fn comes_true(limit: Duration, holds: impl AsyncFn() -> bool) -> bool {
    let start = Instant::now();
    while !holds().await {
        if start.elapsed() > limit {
            return false;
        }
        sleep(SECOND).await;
    }
    true
}

impl Run {
    async fn on_both<T>(&self, act: impl AsyncFn(&Side) -> T) -> Vec<T> {
        join_all([act(&self.stock), act(&self.ours)]).await
    }

    fn set_blind(&self, blind: bool) {
        self.stock.blind.set(blind);
        self.ours.blind.set(blind);
    }

    /// Each object is on both sides before the next is made, so that both get the same workloads.
    async fn trickle(&self, mut random: fastrand::Rng) {
        for number in 0.. {
            self.on_both(async |side| side.create_bare_pod(&format!("bare-{number}")).await).await;
            sleep(TRICKLE / 2).await;
            let policy = if random.bool() { "Failed" } else { "TerminatingOrFailed" };
            let backoff_limit = if random.bool() { 0 } else { 4 };
            let spec = json!({"backoffLimit": backoff_limit, "podReplacementPolicy": policy});
            let seconds = random.u32(2..=10);
            self.on_both(async |side| {
                let job = side.ledger.job(&format!("job-{number}"), seconds, spec.clone());
                faults::create_patiently(&side.stack, JOBS, &job).await;
            })
            .await;
            sleep(TRICKLE / 2).await;
        }
    }

    async fn inject(&self, kind: Kind, random: &mut fastrand::Rng) {
        let ours = &self.ours.stack;
        match kind {
            Kind::HostAway => faults::take_host_away(&ours.host, SECOND * random.u32(10..=30)).await,
            Kind::VclusterKilled => {
                for pid in self.on_both(async |side| processes::vcluster(&side.stack).await).await {
                    signal(pid, Signal::KILL);
                }
            }
            Kind::VclusterDeleted => {
                self.on_both(async |side| faults::delete_control_plane_pod(&side.stack).await).await;
            }
            Kind::DaemonsKilled if ours.daemon_pods().await.is_empty() => {}
            Kind::DaemonsKilled => {
                faults::signal_daemons(ours, Signal::KILL).await;
            }
            Kind::PluginKilled => signal(processes::serving_plugin(ours).await, Signal::KILL),
            Kind::PluginStopped => signal(processes::serving_plugin(ours).await, Signal::STOP),
            Kind::Drain => {
                self.on_both(async |side| {
                    let pods = faults::drain(&side.stack).await;
                    side.disrupted.borrow_mut().extend(pods);
                })
                .await;
            }
            Kind::Pause => {
                self.on_both(async |side| {
                    let before = side.ledger.quitters();
                    let pods = side
                        .ledger
                        .during(async {
                            // No work ends from here on, so the Jobs that start now are running at the pause.
                            sleep(3 * TRICKLE).await;
                            faults::pause(&side.stack).await
                        })
                        .await;
                    assert!(side.ledger.quitters() > before, "the pause interrupted no Job");
                    side.disrupted.borrow_mut().extend(pods);
                })
                .await;
                self.on_both(async |side| faults::resume(&side.stack).await).await;
            }
        }
    }

    /// Waits until a new pod has run on both sides. Returns whether one did.
    async fn recovers(&self, after: &str) -> bool {
        // After an outage of the host, the informers there back off for up to a minute, twice.
        let limit = SECOND * if self.ours.blind.get() { 180 } else { 60 };
        let now = Instant::now();
        let sides = [&self.stock, &self.ours];
        let recovered = comes_true(limit, async || {
            if sides.iter().all(|side| side.has_bound_a_pod_newer_than(now)) {
                self.set_blind(false);
            }
            !self.ours.blind.get() && sides.iter().all(|side| side.has_run_a_pod_newer_than(now))
        })
        .await;
        for side in sides {
            if !side.has_run_a_pod_newer_than(now) || !side.has_bound_a_pod_newer_than(now) {
                side.stalls.borrow_mut().push(after.to_owned());
            }
        }
        recovered
    }

    async fn suffer(&self, kind: Kind, random: &mut fastrand::Rng) {
        let (began, name) = (Instant::now(), format!("{kind:?} at {:.0?}", self.start.elapsed()));
        self.set_blind(kind.blinds_vcluster());
        self.inject(kind, random).await;
        let lasted = began.elapsed();
        if self.recovers(&name).await {
            println!("  {name}, for {lasted:.0?}: pods start again {:.0?} later", began.elapsed() - lasted);
            return;
        }
        // The run has failed. A restart lets the remaining faults show what else goes wrong.
        println!("  {name}: no pod starts, so both vclusters are restarted");
        self.set_blind(true);
        self.inject(Kind::VclusterDeleted, random).await;
        assert!(self.recovers(&name).await, "no pod starts even after a restart");
    }

    /// One fault at a time, in rounds that have each kind once.
    async fn faults(&self, minutes: u64, mut random: fastrand::Rng) {
        assert!(self.recovers("the start").await, "no pod starts before the first fault");
        let least = if minutes >= FULL_MINUTES { Kind::ALL.len() } else { 1 };
        let mut round = Vec::new();
        for count in 0.. {
            sleep(SECOND * random.u32(5..=12)).await;
            if count >= least && self.start.elapsed() > Duration::from_secs(60 * minutes) {
                return;
            }
            if round.is_empty() {
                round.extend(Kind::ALL);
                random.shuffle(&mut round);
            }
            self.suffer(round.pop().unwrap(), &mut random).await;
        }
    }

    async fn tallies(&self) -> (Tally, Tally) {
        tokio::join!(Tally::of(&self.stock, self.start), Tally::of(&self.ours, self.start))
    }

    /// The tallies show what has not settled by the limit. A Job backs off for 10 s, doubled at each failure.
    async fn settle(&self) {
        comes_true(180 * SECOND, async || {
            sleep(2 * SECOND).await;
            let (stock, ours) = self.tallies().await;
            stock.has_nearly_settled() && ours.has_settled()
        })
        .await;
    }
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn under_the_same_faults_we_lose_no_more_work_than_stock() {
    let (seed, minutes) = (number_in("FAULT_SEED", 1), number_in("FAULT_MINUTES", FULL_MINUTES));
    println!("FAULT_SEED={seed} FAULT_MINUTES={minutes}");
    let mut random = fastrand::Rng::with_seed(seed);
    let (stock, ours) = tokio::join!(
        Stack::install("faults-stock", FAKE_NODES),
        Stack::with_syncer("faults-ours", FAKE_NODES)
    );
    ours.scale_daemon(number_in("FAULT_DAEMONS", 1) as usize).await;
    let run = Run { stock: Side::new(stock).await, ours: Side::new(ours).await, start: Instant::now() };

    let controllers = run.on_both(async |side| tokio::join!(side.play_the_tenant(), side.play_the_cleaner()));
    let play = async {
        tokio::select! {
            () = run.trickle(random.fork()) => unreachable!(),
            () = run.faults(minutes, random.fork()) => run.settle().await,
        }
    };
    tokio::select! {
        _ = controllers => unreachable!(),
        () = play => {}
    }

    let (stock, ours) = run.tallies().await;
    tally::print_table(&stock, &ours);
    let complaints = tally::complaints(&stock, &ours);
    // After a failure the stacks stay, as tests/stack/run.sh then prints their logs.
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    tokio::join!(run.stock.stack.uninstall(), run.ours.stack.uninstall());
}
