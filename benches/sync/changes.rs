//! Makes changes on one side, and times their arrival on the other.

use std::{
    collections::HashSet,
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt, stream};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncWriteExt, copy, sink},
    net::TcpStream,
    sync::mpsc,
    task::JoinSet,
    time::sleep,
};

use crate::support::{
    SECOND,
    api::Api,
    daemon::Daemon,
    pods::{GATE, Pair, PodRef, Site, text},
    process::cpu_time,
};

const SAMPLES: usize = 300;
const BURST: usize = 1000;
/// Twice the daemon's workers, so that the burst is not paced to suit it.
const BURST_WRITERS: usize = 32;
/// Lets the reply and the echo of one change pass before the next begins.
const GAP: Duration = Duration::from_millis(10);

pub fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times[times.len() / 2]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Direction {
    Down,
    Up,
}

impl Direction {
    /// The source, then the target.
    fn ends(self, pair: &Pair) -> [&PodRef; 2] {
        if self == Self::Down { [&pair.v, &pair.h] } else { [&pair.h, &pair.v] }
    }

    async fn write(self, pod: &PodRef, mark: &str) -> Value {
        let (manager, kind) = if self == Self::Down { ("tenant", GATE) } else { ("kubelet", "Ready") };
        pod.patch(manager, json!({"conditions": [{"type": kind, "status": "True", "reason": mark}]})).await
    }
}

fn between<'a>(line: &'a str, start: &str) -> Option<&'a str> {
    line.split_once(start)?.1.split('"').next()
}

/// Sends the number after `prefix` in each change, with the time that it was seen.
async fn report_arrivals(
    api: Api,
    pods: String,
    mut version: String,
    prefix: String,
    to: mpsc::UnboundedSender<(usize, Instant)>,
) {
    loop {
        let mut lines = std::pin::pin!(api.watch(&format!("{pods}?"), &version).await.unwrap());
        while let Some(line) = lines.next().await {
            let seen = Instant::now();
            version = between(&line, r#""resourceVersion":""#).expect(&line).to_owned();
            between(&line, &prefix).and_then(|number| to.send((number.parse().unwrap(), seen)).ok());
        }
    }
}

pub struct Bench<'a> {
    pub site: &'a Site,
    pub pairs: &'a [Pair],
    pub floor: &'a [Pair],
    /// Those whose CPU time counts.
    pub processes: Vec<(&'static str, u32)>,
    pub daemon: Option<&'a Daemon>,
}

struct Arrivals {
    prefix: String,
    seen: mpsc::UnboundedReceiver<(usize, Instant)>,
    _watch: JoinSet<()>,
}

impl Arrivals {
    async fn next(&mut self) -> (usize, Instant) {
        tokio::time::timeout(120 * SECOND, self.seen.recv()).await.expect("a change never arrived").unwrap()
    }
}

impl Bench<'_> {
    pub async fn both_directions(&self) {
        for direction in [Direction::Down, Direction::Up] {
            self.one_at_a_time(direction).await;
            // The default --host-burst is whole again after ten quiet seconds.
            sleep(12 * SECOND).await;
            self.all_at_once(direction).await;
            sleep(2 * SECOND).await;
        }
    }

    /// While as many connections as the admin port takes ask for `/metrics` as fast as they can.
    pub async fn under_flood(&self, admin_address: &str) {
        let flood = stream::iter(0..128).for_each_concurrent(None, async |_| {
            let mut socket = TcpStream::connect(admin_address).await.unwrap();
            socket.write_all(&b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n".repeat(1000)).await.unwrap();
            // Our own scrape pushes one of these out.
            copy(&mut socket, &mut sink()).await.ok();
        });
        println!("  With 128 connections that pipeline /metrics:");
        tokio::select! {
            () = flood => panic!("the connections were closed"),
            () = sleep(SECOND).then(|()| self.one_at_a_time(Direction::Up)) => {}
        }
    }

    /// Attempts, whatever their outcome.
    pub async fn writes(&self) -> u64 {
        let Some(daemon) = self.daemon else { return 0 };
        daemon.writes().await as u64
    }

    fn cpu(&self) -> Vec<Duration> {
        self.processes.iter().map(|(_, pid)| cpu_time(*pid)).collect()
    }

    fn add_cpu_since(&self, before: &[Duration], total: &mut [Duration]) {
        for ((total, now), before) in total.iter_mut().zip(self.cpu()).zip(before) {
            *total += now.saturating_sub(*before);
        }
    }

    async fn costs(&self, cpu: &[Duration], writes_before: u64, changes: usize) -> String {
        let each = self
            .processes
            .iter()
            .zip(cpu)
            .map(|((name, _), time)| format!("{name} {:.2?}", *time / changes as u32));
        let writes = (self.writes().await - writes_before) as f64 / changes as f64;
        let writes = self.daemon.map(|_| format!("{writes:.3} writes, ")).unwrap_or_default();
        format!("a change: {writes}CPU of {}", each.collect::<Vec<_>>().join(", "))
    }

    async fn arrivals(&self, direction: Direction) -> Arrivals {
        let site = self.site;
        let (api, pods) = if direction == Direction::Down {
            (&site.host, site.host_pods())
        } else {
            (&site.virt, site.virtual_pods())
        };
        let version =
            text(&api.get(&format!("{pods}?limit=1")).await["metadata"]["resourceVersion"]).to_owned();
        let (prefix, (sender, seen), mut watch) =
            (format!("Run{}x", fastrand::u32(..)), mpsc::unbounded_channel(), JoinSet::new());
        watch.spawn(report_arrivals(api.clone(), pods, version, prefix.clone(), sender));
        sleep(SECOND / 2).await;
        Arrivals { prefix, seen, _watch: watch }
    }

    fn spread(&self, count: usize) -> impl Iterator<Item = (usize, &Pair)> {
        self.pairs.iter().step_by((self.pairs.len() / count).max(1)).take(count).enumerate()
    }

    /// Samples of the lag and of the floor alternate, so that both meet the same noise.
    async fn one_at_a_time(&self, direction: Direction) {
        let mut arrivals = self.arrivals(direction).await;
        let (mut lags, mut floors, writes) = (Vec::new(), Vec::new(), self.writes().await);
        let mut cpu = vec![Duration::ZERO; self.processes.len()];
        for (number, pair) in self.spread(SAMPLES) {
            let (cpu_before, began) = (self.cpu(), Instant::now());
            direction.write(direction.ends(pair)[0], &format!("{}{number}", arrivals.prefix)).await;
            loop {
                if let (arrived, at) = arrivals.next().await
                    && arrived == number
                {
                    break lags.push(at - began);
                }
            }
            sleep(GAP).await;
            self.add_cpu_since(&cpu_before, &mut cpu);

            let (mark, began) = (format!("Floor{}", fastrand::u32(..)), Instant::now());
            for pod in direction.ends(&self.floor[number % self.floor.len()]) {
                direction.write(pod, &mark).await;
            }
            floors.push(began.elapsed());
            sleep(GAP).await;
        }
        let costs = self.costs(&cpu, writes, lags.len()).await;
        let (lag, floor) = (median(lags), median(floors));
        println!(
            "  {direction:?}, one at a time: median lag {lag:.2?} / two direct writes {floor:.2?} = {:.2}; {costs}",
            lag.div_duration_f64(floor)
        );
    }

    async fn all_at_once(&self, direction: Direction) {
        let mut arrivals = self.arrivals(direction).await;
        let (writes, cpu_before, began) = (self.writes().await, self.cpu(), Instant::now());
        let prefix = arrivals.prefix.clone();
        let write = async |(number, pair)| {
            direction.write(direction.ends(pair)[0], &format!("{prefix}{number}")).await
        };
        let count = stream::iter(self.spread(BURST)).map(write).buffer_unordered(BURST_WRITERS).count().await;
        let made = began.elapsed();
        let (mut arrived, mut last) = (HashSet::new(), began);
        while arrived.len() < count {
            let (number, at) = arrivals.next().await;
            arrived.insert(number);
            last = at;
        }
        sleep(10 * GAP).await;
        let mut cpu = vec![Duration::ZERO; self.processes.len()];
        self.add_cpu_since(&cpu_before, &mut cpu);
        let (all, costs) = (last - began, self.costs(&cpu, writes, count).await);
        println!(
            "  {direction:?}, {count} at once: all arrived {all:.2?} / made {made:.2?} = {:.2}; {costs}",
            all.div_duration_f64(made)
        );
    }
}
