use std::time::Instant;

use fastrand::Rng;

use super::*;
use crate::sync::{Failure, Side, Verb};

const LIST: Request = Request::List { limit: 500, token: String::new() };
const VERSION: Request = Request::Version;

/// A watcher, and the clock that drives it.
struct Driver(Watcher, Instant);

fn object(version: u64) -> Bytes {
    format!(r#"{{"metadata":{{"name":"a","resourceVersion":"{version}"}}}}"#).into()
}

fn page(version: u64, token: &str) -> Frame {
    Frame::PageEnd { version, token: token.to_owned() }
}

fn failure(code: u16) -> Frame {
    let failure = if code == 0 { Failure::TimedOut } else { Failure::from_status(code, None, b"") };
    Frame::Failed(ApiError::new(Side::Host, "", Verb::Watch, "pods", failure))
}

fn watch(from: u64, seconds: u64) -> Request {
    Request::Watch { from, seconds }
}

impl Driver {
    fn new() -> Self {
        Self(Watcher::of_host_pods(Rng::with_seed(1)), Instant::now())
    }

    fn watching_from(version: u64) -> Self {
        let mut driver = Self::new();
        driver.next();
        driver.feed([Frame::Opened, page(version, "")]);
        assert_eq!(driver.next(), watch(version, 20));
        assert_eq!(driver.feed([Frame::Opened]), ["connected"]);
        driver
    }

    fn wait(&mut self, seconds: u64) {
        self.1 += Duration::from_secs(seconds);
    }

    fn next(&mut self) -> Request {
        self.1 = self.0.wake_at().unwrap_or(self.1).max(self.1);
        self.0.poll(self.1).unwrap()
    }

    fn feed<const N: usize>(&mut self, frames: [Frame; N]) -> Vec<&'static str> {
        let name = |event| match event {
            Event::ListStarted => "list",
            Event::Listed(_) => "listed",
            Event::ListDone => "done",
            Event::Connected(_) => "connected",
            Event::Changed(_) => "changed",
            Event::Deleted(_) => "deleted",
            Event::Replayed(_) => "replayed",
            Event::Interrupted(_) => "interrupted",
        };
        frames.iter().filter_map(|frame| self.0.receive(frame, self.1)).map(name).collect()
    }
}

#[test]
fn only_a_server_that_stayed_up_is_resumed_on() {
    for (codes, expected) in [
        (&[429, 429, 429, 403, 401][..], watch(5, 20)),
        (&[503, 500], VERSION),
        (&[503, 500, 502], LIST),
        (&[0], LIST),
        (&[410], LIST),
    ] {
        let mut driver = Driver::watching_from(5);
        let requests = codes.iter().map(|code| (driver.feed([failure(*code)]), driver.next()).1);
        assert_eq!(requests.collect::<Vec<_>>().pop(), Some(expected), "{codes:?}");
    }
    let mut paused = Driver::watching_from(5);
    paused.wait(60);
    paused.feed([Frame::WatchEnd]);
    assert_eq!(paused.next(), LIST);
}

#[test]
fn after_any_gap_a_watch_resumes_only_if_the_servers_version_has_not_gone_back() {
    type Gap = fn(&mut Driver);
    fn ended_after(driver: &mut Driver, seconds: u64) {
        driver.wait(seconds);
        driver.feed([Frame::WatchEnd]);
    }
    let gaps: [(&str, Gap); 6] = [
        ("replaced", |driver| driver.0.catch_up(driver.1)),
        ("ended early", |driver| ended_after(driver, 10)),
        ("read late", |driver| ended_after(driver, 22)),
        ("5xx", |driver| drop(driver.feed([failure(502)]))),
        ("told to wait", |driver| {
            driver.feed([failure(429)]);
            driver.wait(5);
        }),
        ("the question is refused", |driver| {
            ended_after(driver, 3);
            driver.next();
            driver.feed([failure(429)]);
        }),
    ];
    for ((name, gap), version) in gaps.iter().flat_map(|gap| [4, 5, 6].map(|version| (gap, version))) {
        let mut driver = Driver::watching_from(5);
        driver.wait(1);
        gap(&mut driver);
        assert_eq!(driver.next(), VERSION, "{name}");
        driver.feed([Frame::Opened, page(version, "more")]);
        match driver.next() {
            Request::Watch { from, .. } => assert!(from == 5 && version >= 5, "{name}"),
            list => assert_eq!((list, version), (LIST, 4), "{name}"),
        }
    }
    let mut on_time = Driver::watching_from(5);
    ended_after(&mut on_time, 20);
    assert_eq!(on_time.next(), watch(5, 20));
    assert_eq!(VERSION.timeouts().0, watch(5, 20).timeouts().0);
}

#[test]
fn a_throttled_page_is_asked_for_again_and_an_expired_list_in_one_piece() {
    let (mut driver, second) = (Driver::new(), Request::List { limit: 500, token: "next".to_owned() });
    driver.next();
    assert_eq!(driver.feed([Frame::Opened, Frame::Object(object(1)), page(5, "next")]), ["list", "listed"]);
    for code in [429, 503] {
        assert_eq!((driver.next(), driver.feed([failure(code)])), (second.clone(), vec![]));
    }
    assert_eq!((driver.next(), driver.feed([failure(410)])), (second, vec!["interrupted"]));
    assert_eq!(driver.next(), Request::List { limit: 0, token: String::new() });
}

#[test]
fn deletions_are_replayed_through_any_failure_but_lost_history() {
    let relisted = |version| {
        let mut driver = Driver::watching_from(5);
        driver.feed([failure(0)]);
        driver.next();
        driver.feed([Frame::Opened, page(version, "")]);
        driver
    };
    assert_eq!(relisted(3).next(), watch(3, 20), "the server was restored");

    let mut driver = relisted(20);
    for code in [429, 500] {
        assert_eq!(driver.next(), watch(5, 20));
        driver.feed([failure(code)]);
    }
    assert_eq!(driver.next(), VERSION);
    driver.feed([Frame::Opened, page(20, "")]);
    driver.next();
    let events = driver.feed([Frame::Opened, Frame::Object(object(6)), Frame::Deleted(object(7))]);
    assert_eq!(events, ["connected", "replayed", "deleted"]);
    driver.wait(20);
    driver.feed([Frame::WatchEnd]);
    assert_eq!(driver.next(), watch(7, 20));
    assert_eq!(driver.feed([Frame::Opened, failure(410)]), [] as [&str; 0]);
    assert_eq!(driver.next(), watch(20, 20));
    assert_eq!(driver.feed([Frame::Opened, Frame::Object(object(21))]), ["changed"]);
}

#[test]
fn a_watcher_has_caught_up_after_a_quiet_watch_or_on_reaching_the_servers_version() {
    for busy in [false, true] {
        let mut driver = Driver::watching_from(5);
        driver.wait(20);
        driver.feed([Frame::WatchEnd]);
        let asked = driver.1;
        driver.0.catch_up(asked);
        if busy {
            for version in 5..8 {
                assert_eq!(driver.next(), watch(version, 1));
                driver.wait(1);
                driver.feed([Frame::Opened, Frame::Object(object(version + 1)), Frame::WatchEnd]);
            }
            assert_eq!(driver.next(), VERSION);
            assert_eq!(
                driver.feed([Frame::Opened, Frame::Object(object(1)), page(10, "more")]),
                [] as [&str; 0]
            );
        }
        driver.next();
        driver.wait(1);
        assert!(driver.0.is_live() && !driver.0.is_caught_up(asked));
        driver.feed([Frame::Opened, if busy { Frame::Object(object(10)) } else { Frame::WatchEnd }]);
        assert!(driver.0.is_caught_up(asked), "busy: {busy}");
    }
}

#[test]
fn a_long_relist_is_one_contact_from_its_first_page_on_until_anything_fails() {
    let mut first = Driver::new();
    first.next();
    first.feed([Frame::Opened, page(5, "more")]);
    assert!(!first.0.is_in_contact(), "nothing is written before the caches have synced");

    let mut driver = Driver::watching_from(5);
    driver.feed([failure(410)]);
    let mut after = |frames| {
        driver.next();
        driver.feed(frames);
        (driver.0.is_in_contact(), driver.0.contacts())
    };
    assert_eq!(after([Frame::Opened, page(9, "more")]), (true, 2));
    assert_eq!(after([Frame::Opened, failure(429)]), (false, 2));
    assert_eq!(after([Frame::Opened, page(9, "more")]), (true, 3));
    assert_eq!(after([Frame::Opened, page(9, "")]), (true, 3));
    assert_eq!(after([Frame::Opened, Frame::Object(object(10))]), (true, 3));
    assert_eq!((driver.feed([Frame::WatchEnd]), driver.0.is_in_contact()), (vec!["interrupted"], false));
}
