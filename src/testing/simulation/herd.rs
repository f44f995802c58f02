//! 200 daemons lose one host together. Their real watchers run against a model of its capacity.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::sync::{
    ApiError, Failure, Side, Verb,
    watch::{Frame, Request, Watcher},
};

const DAEMONS: usize = 200;
const TICKS_A_SECOND: usize = 100;
const TICK: Duration = Duration::from_millis(10);
/// Shared equally among the pages under way.
const PODS_A_SECOND: f64 = 20_000.0;
/// By then every daemon has listed once, and watches.
const LOST_AT: usize = 70 * TICKS_A_SECOND;

#[derive(Clone, Copy, Debug)]
enum Outage {
    /// Every connection breaks, and new ones are refused for this many seconds.
    Down(usize),
    /// Every watch has expired, and for this many seconds the answer is 429 with `Retry-After: 8`.
    Shedding(usize),
}

/// From the host's return on.
#[derive(Debug, Default)]
struct Load {
    most_lists_in_a_second: usize,
    /// Over the time that any page is under way.
    mean_pages_under_way: f64,
    last_list_begun: Duration,
    all_watching: Duration,
}

struct Daemon {
    watcher: Watcher,
    /// The page under way: the pods still to be sent, and where the next begins.
    page: Option<(f64, usize)>,
}

fn failed(failure: Failure) -> Frame {
    Frame::Failed(ApiError::new(Side::Host, "", Verb::List, "pods", failure))
}

fn run(seed: u64, watcher: fn(Rng) -> Watcher, pods_each: usize, outage: Outage) -> Load {
    let rng = &mut Rng::with_seed(seed);
    let mut daemons: Vec<_> =
        (0..DAEMONS).map(|_| Daemon { watcher: watcher(rng.fork()), page: None }).collect();
    let unreachable = || failed(Failure::Unreachable(String::new()));
    let (Outage::Down(seconds) | Outage::Shedding(seconds)) = outage;
    let (start, back_at) = (Instant::now(), LOST_AT + seconds * TICKS_A_SECOND);
    let (mut lists_begun, mut under_way) = (Vec::new(), Vec::new());
    for tick in 0.. {
        let now = start + TICK * tick as u32;
        let pages = daemons.iter().filter(|daemon| daemon.page.is_some()).count();
        under_way.extend((tick >= back_at && pages > 0).then_some(pages));
        for Daemon { watcher, page } in &mut daemons {
            let mut frames = Vec::new();
            if tick == LOST_AT {
                assert!(watcher.is_live());
                frames.push(match outage {
                    Outage::Down(_) => unreachable(),
                    Outage::Shedding(_) => failed(Failure::from_status(410, None, b"")),
                });
            }
            match (watcher.poll(now), outage) {
                (None, _) => {}
                (Some(_), Outage::Down(_)) if (LOST_AT..back_at).contains(&tick) => {
                    frames.push(unreachable())
                }
                (Some(_), Outage::Shedding(_)) if (LOST_AT..back_at).contains(&tick) => {
                    frames.push(failed(Failure::from_status(429, Some(8), b"")));
                }
                (Some(Request::List { limit, token }), _) => {
                    lists_begun.extend((tick >= back_at && token.is_empty()).then_some(tick));
                    let from = token.parse().unwrap_or(0);
                    let to = pods_each.min(from + limit as usize);
                    *page = Some(((to - from) as f64, to));
                    frames.push(Frame::Opened);
                }
                (Some(Request::Version), _) => {
                    frames.push(Frame::PageEnd { version: 1, token: String::new() })
                }
                (Some(Request::Watch { .. }), _) => frames.push(Frame::Opened),
            }
            if let Some((left, _)) = page {
                *left -= PODS_A_SECOND / (TICKS_A_SECOND * pages.max(1)) as f64;
            }
            if let Some((_, to)) = page.take_if(|(left, _)| *left <= 0.0) {
                let token = if to < pods_each { to.to_string() } else { String::new() };
                frames.push(Frame::PageEnd { version: 1, token });
            }
            frames.iter().for_each(|frame| drop(watcher.receive(frame, now)));
        }
        if tick > back_at && daemons.iter().all(|daemon| daemon.watcher.is_live()) {
            assert_eq!(lists_begun.len(), DAEMONS, "each lists once");
            let within_a_second = |from: &usize| {
                lists_begun.iter().filter(|begun| (*from..from + TICKS_A_SECOND).contains(begun)).count()
            };
            return Load {
                most_lists_in_a_second: lists_begun.iter().map(within_a_second).max().unwrap(),
                mean_pages_under_way: under_way.iter().sum::<usize>() as f64 / under_way.len() as f64,
                last_list_begun: TICK * (lists_begun[DAEMONS - 1] - back_at) as u32,
                all_watching: TICK * (tick - back_at) as u32,
            };
        }
    }
    unreachable!()
}

/// Ours, and for comparison watchers that only back off, as that of the virtual cluster does.
fn compare(seed: u64, pods_each: usize, outage: Outage) -> [Load; 2] {
    let watchers: [fn(Rng) -> Watcher; 2] = [Watcher::of_host_pods, Watcher::new];
    let loads = watchers.map(|watcher| run(seed, watcher, pods_each, outage));
    println!("{outage:?}, {pods_each} pods each, seed {seed}: {loads:.1?}");
    loads
}

#[test]
fn daemons_do_not_relist_in_step_and_are_back_within_ten_seconds() {
    for (seconds, most) in [(0, 130), (1, 130), (5, 85), (60, 65)] {
        for seed in 0..3 {
            let [ours, plain] = compare(seed, 300, Outage::Down(seconds));
            assert!(ours.most_lists_in_a_second <= most.min(plain.most_lists_in_a_second));
            assert!(ours.all_watching < Duration::from_secs(10));
        }
    }
}

#[test]
fn daemons_that_are_told_the_same_wait_do_not_return_together() {
    for seed in 0..3 {
        let [ours, _] = compare(seed, 300, Outage::Shedding(5));
        assert!(ours.most_lists_in_a_second <= 70);
        assert!(ours.last_list_begun < Duration::from_secs(10));
    }
}

#[test]
fn a_host_that_is_saturated_has_fewer_pages_under_way_and_is_done_as_soon() {
    for seed in 0..3 {
        let [ours, plain] = compare(seed, 5000, Outage::Down(60));
        assert!(ours.mean_pages_under_way < 0.6 * plain.mean_pages_under_way);
        assert!(ours.all_watching < plain.all_watching.mul_f64(1.15));
    }
}
