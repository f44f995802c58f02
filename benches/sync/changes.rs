//! Makes changes on one side, and times their arrival on the other.

use std::{
    cell::Cell,
    collections::HashSet,
    time::{Duration, Instant},
};

use futures::{FutureExt, Stream, StreamExt, stream};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncWriteExt, copy, sink},
    net::TcpStream,
    sync::mpsc,
    task::JoinSet,
    time::sleep,
};

use crate::{
    figures::{Figure, Figures, percentile},
    support::{
        SECOND,
        api::Api,
        daemon::Daemon,
        pods::{GATE, Pair, PodRef, Site, text},
        process::cpu_time,
    },
};

pub const SAMPLES: usize = 300;
const BURST: usize = 1000;
/// Twice the daemon's workers, so that the burst is not paced to suit it.
pub const BURST_WRITERS: usize = 32;
/// Lets the reply and the echo of one change pass before the next begins.
const GAP: Duration = Duration::from_millis(10);
/// Lets vcluster finish all that a change makes it do.
const QUIET: Duration = Duration::from_millis(100);
/// Every minute vcluster reads all pods, whether or not any has changed. The median batch leaves that round out.
const BATCHES: usize = 5;
/// In each batch. Enough to take in Go's garbage collections.
const LONE_CHANGES: usize = 25;
/// Long enough for a renewal of each watch.
const STEADY: Duration = Duration::from_secs(20);
/// One renewal of the Lease.
const REST: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Direction {
    Down,
    Up,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Down, Self::Up];

    /// The source, then the target.
    fn ends(self, pair: &Pair) -> [&PodRef; 2] {
        if self == Self::Down { [&pair.v, &pair.h] } else { [&pair.h, &pair.v] }
    }

    async fn write(self, pod: &PodRef, mark: &str) -> Value {
        let (manager, kind) = if self == Self::Down { ("tenant", GATE) } else { ("kubelet", "Ready") };
        pod.patch(manager, json!({"conditions": [{"type": kind, "status": "True", "reason": mark}]})).await
    }
}

/// The rest of a JSON string that begins with `start`.
pub fn between<'a>(line: &'a str, start: &str) -> Option<&'a str> {
    line.split_once(start)?.1.split('"').next()
}

/// The lines of a watch from now on, which is resumed whenever it ends.
pub async fn events(api: &Api, pods: String) -> impl Stream<Item = String> + use<> {
    let version = text(&api.get(&format!("{pods}?limit=1")).await["metadata"]["resourceVersion"]).to_owned();
    let (api, path) = (api.clone(), format!("{pods}?"));
    let lines = api.watch(&path, &version).await.unwrap().boxed();
    stream::unfold((api, path, version, lines), async |(api, path, version, mut lines)| {
        loop {
            let Some(line) = lines.next().await else {
                lines = api.watch(&path, &version).await.unwrap().boxed();
                continue;
            };
            let version = between(&line, r#""resourceVersion":""#).expect(&line).to_owned();
            return Some((line, (api, path, version, lines)));
        }
    })
}

#[derive(Clone)]
pub struct Bench<'a> {
    pub site: &'a Site,
    pub pairs: &'a [Pair],
    /// Empty beside vcluster, where lag is judged against stock.
    pub floor: &'a [Pair],
    /// Those whose CPU time counts.
    pub processes: Vec<(&'static str, u32)>,
    pub daemon: Option<&'a Daemon>,
    pub figures: &'a Figures,
}

#[derive(Clone, Copy)]
pub struct Measured {
    pub lag: Duration,
    /// A change, of all processes.
    pub cpu_in_burst: Duration,
}

#[derive(Clone, Copy)]
pub struct Lone {
    pub cpu: Duration,
    pub lag: Duration,
}

pub struct Usage {
    /// Of each process.
    pub cpu: Vec<Duration>,
    took: Duration,
}

impl Usage {
    pub fn total(&self) -> Duration {
        self.cpu.iter().sum()
    }
}

#[derive(Clone, Copy)]
pub struct Sample {
    pub began: Instant,
    pub lag: Duration,
    pub floor: Duration,
}

/// Numbered changes in one direction.
pub struct Changes<'a> {
    bench: &'a Bench<'a>,
    direction: Direction,
    prefix: String,
    made: usize,
    arrivals: mpsc::UnboundedReceiver<(usize, Instant)>,
    /// Of each process, while a change was under way.
    cpu: Vec<Duration>,
    _watch: JoinSet<()>,
}

impl Changes<'_> {
    async fn make(&self, number: usize, spread_over: usize) {
        let pairs = self.bench.pairs;
        let pair = &pairs[number * (pairs.len() / spread_over).max(1) % pairs.len()];
        self.direction.write(self.direction.ends(pair)[0], &format!("{}{number}", self.prefix)).await;
    }

    async fn next_arrival(&mut self) -> (usize, Instant) {
        let next = tokio::time::timeout(120 * SECOND, self.arrivals.recv());
        next.await.expect("a change never arrived").unwrap()
    }

    async fn arrival_of(&mut self, number: usize) -> Instant {
        loop {
            if let (arrived, at) = self.next_arrival().await
                && arrived == number
            {
                return at;
            }
        }
    }

    fn add_cpu_since(&mut self, before: &[Duration]) {
        for ((total, now), before) in self.cpu.iter_mut().zip(self.bench.cpu()).zip(before) {
            *total += now.saturating_sub(*before);
        }
    }

    /// Samples of the lag and of the floor alternate, so that both meet the same noise.
    pub async fn sample(&mut self) -> Sample {
        let (number, cpu, began) = (self.made, self.bench.cpu(), Instant::now());
        self.make(number, SAMPLES).await;
        self.made += 1;
        let lag = self.arrival_of(number).await - began;
        sleep(GAP).await;
        self.add_cpu_since(&cpu);

        let (mark, floor_began) = (format!("Floor{}", fastrand::u32(..)), Instant::now());
        if let Some(pair) = self.bench.floor.iter().cycle().nth(number) {
            for pod in self.direction.ends(pair) {
                self.direction.write(pod, &mark).await;
            }
        }
        let floor = floor_began.elapsed();
        sleep(GAP).await;
        Sample { began, lag, floor }
    }

    pub async fn sample_during<T>(&mut self, work: impl Future<Output = T>) -> (Vec<Sample>, T) {
        let (done, mut samples) = (Cell::new(false), Vec::new());
        let sampling = async {
            while !done.get() {
                samples.push(self.sample().await);
            }
        };
        let ((), result) = tokio::join!(sampling, work.inspect(|_| done.set(true)));
        (samples, result)
    }

    /// Of all processes.
    pub fn cpu_a_change(&self) -> Duration {
        self.cpu.iter().sum::<Duration>() / self.made as u32
    }

    async fn record_costs(&self, how: &str, writes_before: f64) {
        let (bench, direction, changes) = (self.bench, self.direction, self.made as u32);
        if bench.daemon.is_some() {
            let writes = (bench.writes().await - writes_before) / f64::from(changes);
            bench.figures.record(&format!("{direction}, {how}, writes a change"), Figure::Number(writes));
        }
        for ((name, _), cpu) in bench.processes.iter().zip(&self.cpu) {
            let name = format!("{direction}, {how}, CPU of {name} a change");
            bench.figures.record(&name, Figure::Time(*cpu / changes));
        }
    }
}

impl Bench<'_> {
    pub async fn both_directions(&self) -> [Measured; 2] {
        let measure = async |direction| {
            let lag = self.one_at_a_time(direction, "one at a time").await;
            // Changes one at a time stay below --host-qps, so the burst allowance is whole.
            sleep(2 * SECOND).await;
            let cpu_in_burst = self.all_at_once(direction, BURST_WRITERS).await;
            sleep(2 * SECOND).await;
            Measured { lag, cpu_in_burst }
        };
        [measure(Direction::Down).await, measure(Direction::Up).await]
    }

    /// While as many connections as the admin port takes ask for `/metrics` as fast as they can.
    pub async fn under_flood(&self, admin_address: &str) {
        let flood = stream::iter(0..128).for_each_concurrent(None, async |_| {
            let mut socket = TcpStream::connect(admin_address).await.unwrap();
            socket.write_all(&b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n".repeat(1000)).await.unwrap();
            // Our own scrape pushes one of these out.
            copy(&mut socket, &mut sink()).await.ok();
        });
        tokio::select! {
            () = flood => panic!("the connections were closed"),
            _ = sleep(SECOND).then(|()| self.one_at_a_time(Direction::Up, "under a flood of /metrics")) => {}
        }
    }

    /// Changes that have the cluster to themselves. The CPU is that of all processes, less what they use at rest.
    pub async fn lone_changes(&self, direction: Direction, place: &str) -> Lone {
        let (mut changes, mut lags) = (self.changes(direction).await, Vec::new());
        let change = async |number| {
            let (began, window) = (Instant::now(), sleep(QUIET));
            changes.make(number, BATCHES * LONE_CHANGES).await;
            lags.push(changes.arrival_of(number).await - began);
            window.await;
        };
        let used = self.cpu_beyond_rest(LONE_CHANGES, change).await;
        for ((name, _), cpu) in self.processes.iter().zip(&used) {
            let name = format!("{direction}, CPU of {name} for a lone change, {place}");
            self.figures.record(&name, Figure::Time(*cpu));
        }
        Lone { cpu: used.iter().sum(), lag: percentile(50, lags) }
    }

    /// All CPU for each of the changes that come at this `interval`, with nothing taken off.
    pub async fn steady_changes(&self, direction: Direction, interval: Duration, place: &str) -> Duration {
        let count = STEADY.div_duration_f64(interval) as usize;
        let mut changes = self.changes(direction).await;
        let work = async {
            for number in 0..count {
                let window = sleep(interval);
                changes.make(number, count).await;
                changes.arrival_of(number).await;
                window.await;
            }
        };
        let used = self.cpu_during(work).await;
        for ((name, _), cpu) in self.processes.iter().zip(&used.cpu) {
            let name = format!("{direction}, CPU of {name} a change, {place}");
            self.figures.record(&name, Figure::Time(*cpu / count as u32));
        }
        used.total() / count as u32
    }

    /// What each process uses for one `step` in the median batch of steps, less what it uses in as long a rest.
    pub async fn cpu_beyond_rest(&self, steps: usize, mut step: impl AsyncFnMut(usize)) -> Vec<Duration> {
        let mut batches = Vec::new();
        for batch in 0..BATCHES {
            let work = async {
                for number in batch * steps..(batch + 1) * steps {
                    step(number).await;
                }
            };
            batches.push(self.cpu_during(work).await);
        }
        batches.sort_by_key(Usage::total);
        let busy = &batches[BATCHES / 2];
        let rest = self.cpu_at_rest().await;
        let scale = busy.took.div_duration_f64(rest.took);
        let by_process = busy.cpu.iter().zip(&rest.cpu);
        by_process.map(|(busy, rest)| busy.saturating_sub(rest.mul_f64(scale)) / steps as u32).collect()
    }

    /// The quietest of three rests, since vcluster's round of all pods can fall into two.
    async fn cpu_at_rest(&self) -> Usage {
        let mut quietest = self.cpu_during(sleep(REST)).await;
        for _ in 0..2 {
            quietest = std::cmp::min_by_key(quietest, self.cpu_during(sleep(REST)).await, Usage::total);
        }
        quietest
    }

    pub async fn cpu_during(&self, work: impl Future<Output = ()>) -> Usage {
        let (before, began) = (self.cpu(), Instant::now());
        work.await;
        let cpu = self.cpu().into_iter().zip(before).map(|(after, before)| after.saturating_sub(before));
        Usage { cpu: cpu.collect(), took: began.elapsed() }
    }

    /// Attempts, whatever their outcome.
    pub async fn writes(&self) -> f64 {
        let Some(daemon) = self.daemon else { return 0.0 };
        daemon.writes().await
    }

    fn cpu(&self) -> Vec<Duration> {
        self.processes.iter().map(|(_, pid)| cpu_time(*pid)).collect()
    }

    pub async fn changes(&self, direction: Direction) -> Changes<'_> {
        let site = self.site;
        let lines = match direction {
            Direction::Down => events(&site.host, site.host_pods()).await,
            Direction::Up => events(&site.virt, site.virtual_pods()).await,
        };
        let (prefix, (sender, arrivals)) = (format!("Run{}x", fastrand::u32(..)), mpsc::unbounded_channel());
        let (mut watch, wanted) = (JoinSet::new(), prefix.clone());
        watch.spawn(lines.for_each(move |line| {
            between(&line, &wanted).map(|number| sender.send((number.parse().unwrap(), Instant::now())));
            std::future::ready(())
        }));
        let cpu = vec![Duration::ZERO; self.processes.len()];
        Changes { bench: self, direction, prefix, made: 0, arrivals, cpu, _watch: watch }
    }

    async fn one_at_a_time(&self, direction: Direction, how: &str) -> Duration {
        let (mut changes, writes, mut samples) =
            (self.changes(direction).await, self.writes().await, Vec::new());
        for _ in 0..SAMPLES {
            samples.push(changes.sample().await);
        }
        let lag = percentile(50, samples.iter().map(|sample| sample.lag));
        let floor = percentile(50, samples.iter().map(|sample| sample.floor));
        if !self.floor.is_empty() {
            let name = format!("{direction}, {how}, median lag ÷ two direct writes");
            self.figures.record(&name, Figure::Ratio(lag, floor));
        }
        changes.record_costs(how, writes).await;
        lag
    }

    pub async fn all_at_once(&self, direction: Direction, writers: usize) -> Duration {
        let mut changes = self.changes(direction).await;
        let count = BURST.min(self.pairs.len());
        let (writes, cpu, began) = (self.writes().await, self.cpu(), Instant::now());
        stream::iter(0..count).for_each_concurrent(writers, |number| changes.make(number, count)).await;
        let made = began.elapsed();
        let (mut arrived, mut last) = (HashSet::new(), began);
        while arrived.len() < count {
            let (number, at) = changes.next_arrival().await;
            arrived.insert(number);
            last = at;
        }
        sleep(10 * GAP).await;
        changes.made = count;
        changes.add_cpu_since(&cpu);
        let how = format!("a burst from {writers} writers");
        self.figures
            .record(&format!("{direction}, {how}, all arrived ÷ made"), Figure::Ratio(last - began, made));
        changes.record_costs(&how, writes).await;
        changes.cpu_a_change()
    }
}
