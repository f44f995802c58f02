//! The state machine of one list and watch.

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Event, Frame, Request, pace::Pace};
use crate::sync::{ApiError, pod::RawObject};

const PAGE_SIZE: u32 = 500;
const WATCH_SECONDS: u64 = 20;
/// A watch this short that brings nothing shows that nothing was left to bring.
const CATCH_UP_SECONDS: u64 = 1;
/// After this many that did bring something, the server is asked for its version instead.
const BUSY_CATCH_UPS: u32 = 3;
/// A watch that lasted this long was healthy, and the next failure starts a new backoff.
const HEALTHY: Duration = Duration::from_secs(5);
/// A resource that is not installed may stay so for good.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
/// A server that sheds load answers some requests with a 5xx. One that is down answers all so.
const SERVER_ERRORS_TOLERATED: u32 = 2;
/// A server may have been restored from a backup while nobody heard it. A watch resumed there would report
/// no error, and miss changes. So after a short absence the server is asked whether its version went back.
const SHORT_ABSENCE: Duration = Duration::from_secs(4);
/// After a long one it may have passed its old version again, and only a list helps.
const LONG_ABSENCE: Duration = Duration::from_secs(25);
/// A watch that ends further from its time than this may have been ended by a server's shutdown.
const ON_TIME: Duration = Duration::from_secs(1);

enum Phase {
    /// Until the next request, which `None` makes at once.
    Waiting(Option<Instant>),
    Listing {
        sent: Instant,
    },
    Watching {
        sent: Instant,
        seconds: u64,
        quiet: bool,
    },
    AskingVersion {
        sent: Instant,
    },
}

enum Link {
    Connecting,
    Live,
    /// Stays so through the retries, so that reports do not flap.
    Broken {
        error: ApiError,
        since: Instant,
    },
}

/// A list that is due or under way.
struct List {
    limit: u32,
    token: String,
    started: Option<Instant>,
}

pub struct Watcher {
    replays_deletions: bool,
    phase: Phase,
    link: Link,
    list: Option<List>,
    /// The version of the last list.
    listed: u64,
    /// Where the next watch starts. Below `listed`, deletions are being replayed.
    position: Option<u64>,
    /// Everything that happened before this has been delivered.
    caught_up_as_of: Option<Instant>,
    /// The version that the server had at some time: to reach it is to be current as of then.
    milestone: Option<(u64, Instant)>,
    wanted_as_of: Option<Instant>,
    busy_catch_ups: u32,
    last_answer: Option<Instant>,
    /// Nothing shows that the server which gave `position` is still the one that answers.
    may_be_restored: bool,
    /// A long list is arriving, or has just arrived.
    is_paging: bool,
    errors_in_a_row: u32,
    lists: u64,
    contacts: u64,
    has_been_live: bool,
    pace: Pace,
}

impl Watcher {
    pub fn new(rng: Rng) -> Self {
        Self {
            replays_deletions: false,
            phase: Phase::Waiting(None),
            link: Link::Connecting,
            list: Some(List { limit: PAGE_SIZE, token: String::new(), started: None }),
            listed: 0,
            position: None,
            caught_up_as_of: None,
            milestone: None,
            wanted_as_of: None,
            busy_catch_ups: 0,
            last_answer: None,
            may_be_restored: false,
            is_paging: false,
            errors_in_a_row: 0,
            lists: 0,
            contacts: 0,
            has_been_live: false,
            pace: Pace::new(rng),
        }
    }

    /// For the host's pods. A list cannot give the last state of a deleted one. So after a list, the watch
    /// starts where the last one stood, and replays what happened up to the list's version.
    pub fn of_host_pods(rng: Rng, position: Option<u64>) -> Self {
        let mut watcher = Self { replays_deletions: true, position, ..Self::new(rng) };
        watcher.pace.spreads_lists = true;
        watcher
    }

    pub fn is_live(&self) -> bool {
        matches!(self.link, Link::Live)
    }

    /// The server answers: on the watch, or with the pages of a relist.
    pub fn is_in_contact(&self) -> bool {
        self.is_live() || self.is_paging
    }

    pub fn has_been_live(&self) -> bool {
        self.has_been_live
    }

    pub fn error(&self) -> Option<&ApiError> {
        self.broken().map(|(error, _)| error)
    }

    /// The latest error, and since when there have been errors.
    pub fn broken(&self) -> Option<(&ApiError, Instant)> {
        match &self.link {
            Link::Broken { error, since } => Some((error, *since)),
            _ => None,
        }
    }

    pub fn is_caught_up(&self, time: Instant) -> bool {
        self.caught_up_as_of >= Some(time)
    }

    /// All deletions up to this version have been delivered.
    pub fn position(&self) -> Option<u64> {
        self.position
    }

    pub fn caught_up_as_of(&self) -> Option<Instant> {
        self.caught_up_as_of
    }

    /// Changes whenever work that waits for this watcher may be able to go on.
    pub fn progress(&self) -> (u64, bool, Option<Instant>) {
        (self.contacts, self.is_live(), self.caught_up_as_of)
    }

    /// How often it has come into contact. Each time, another server process may be answering.
    pub fn contacts(&self) -> u64 {
        self.contacts
    }

    /// How often it has given up its view for a new list.
    pub fn lists(&self) -> u64 {
        self.lists
    }

    /// Works towards [`Self::is_caught_up`]. The connection is replaced, as it may have gone silent.
    pub fn catch_up(&mut self, time: Instant) {
        self.wanted_as_of = self.wanted_as_of.max(Some(time));
        if self.is_behind() && matches!(self.phase, Phase::Watching { seconds: WATCH_SECONDS, .. }) {
            (self.phase, self.may_be_restored) = (Phase::Waiting(None), true);
        }
    }

    pub fn relist(&mut self) {
        self.start_over(PAGE_SIZE);
        self.phase = Phase::Waiting(None);
    }

    pub fn wake_at(&self) -> Option<Instant> {
        match self.phase {
            Phase::Waiting(until) => until,
            _ => None,
        }
    }

    /// The next request, if one is due.
    pub fn poll(&mut self, now: Instant) -> Option<Request> {
        if !matches!(self.phase, Phase::Waiting(until) if until <= Some(now)) {
            return None;
        }
        let absence = self.last_answer.map(|answered| now - answered);
        self.may_be_restored |= absence > Some(SHORT_ABSENCE);
        if absence > Some(LONG_ABSENCE) {
            self.start_over(PAGE_SIZE);
        }
        if let Some(list) = &mut self.list {
            list.started.get_or_insert(now);
            self.phase = Phase::Listing { sent: now };
            return Some(Request::List { limit: list.limit, token: list.token.clone() });
        }
        let stays_busy =
            self.is_behind() && self.milestone.is_none() && self.busy_catch_ups >= BUSY_CATCH_UPS;
        if stays_busy || self.may_be_restored {
            self.phase = Phase::AskingVersion { sent: now };
            return Some(Request::Version);
        }
        let seconds = if self.is_behind() { CATCH_UP_SECONDS } else { WATCH_SECONDS };
        self.phase = Phase::Watching { sent: now, seconds, quiet: true };
        Some(Request::Watch { from: self.position.unwrap_or(self.listed), seconds })
    }

    pub fn receive<'a>(&mut self, frame: &'a Frame, now: Instant) -> Option<Event<'a>> {
        if let Frame::Failed(error) = frame {
            return self.failed(error, now);
        }
        self.last_answer = Some(now);
        match (&self.phase, frame) {
            (Phase::Listing { .. }, Frame::Opened) => {
                self.list.as_ref().filter(|list| list.token.is_empty()).map(|_| Event::ListStarted)
            }
            (Phase::Listing { .. }, Frame::Object(json)) => {
                Some(RawObject::new(json).map_or(Event::Undecodable, Event::Listed))
            }
            (&Phase::Listing { sent }, Frame::PageEnd { version, token }) => {
                self.page_ended(*version, token, sent, now)
            }
            (Phase::Watching { .. }, Frame::Opened) if !self.is_live() => {
                let error = self.error().cloned();
                self.contacts += u64::from(!self.is_in_contact());
                (self.link, self.is_paging, self.has_been_live) = (Link::Live, false, true);
                Some(Event::Connected(error))
            }
            (Phase::Watching { .. }, Frame::Object(json) | Frame::Deleted(json) | Frame::Bookmark(json)) => {
                self.watched(frame, json)
            }
            (&Phase::Watching { sent, seconds, quiet }, Frame::WatchEnd) => {
                self.watch_ended(sent, Duration::from_secs(seconds), quiet, now)
            }
            (&Phase::AskingVersion { sent }, &Frame::PageEnd { version, .. }) => {
                self.version_answered(version, sent)
            }
            _ => None,
        }
    }

    /// Whether a catch-up is under way.
    pub fn is_behind(&self) -> bool {
        self.wanted_as_of > self.caught_up_as_of
    }

    fn page_ended(
        &mut self,
        version: u64,
        token: &str,
        sent: Instant,
        now: Instant,
    ) -> Option<Event<'static>> {
        self.phase = Phase::Waiting(None);
        self.succeeded();
        if !token.is_empty() {
            token.clone_into(&mut self.list.as_mut()?.token);
            if self.has_been_live {
                self.contacts += u64::from(!std::mem::replace(&mut self.is_paging, true));
                self.phase = Phase::Waiting(self.pace.after_page(now - sent).map(|pause| now + pause));
            }
            return None;
        }
        let started = self.list.take()?.started?;
        // A position beyond the list is from before a restore.
        let replay_from = self.position.filter(|position| self.replays_deletions && *position < version);
        (self.listed, self.milestone) = (version, Some((version, started)));
        self.position = Some(replay_from.unwrap_or(version));
        self.advance(0);
        Some(Event::ListDone)
    }

    fn version_answered(&mut self, version: u64, asked: Instant) -> Option<Event<'static>> {
        (self.phase, self.may_be_restored) = (Phase::Waiting(None), false);
        if Some(version) < self.position.max(Some(self.listed)) {
            self.start_over(PAGE_SIZE);
            return self.interrupted();
        }
        self.milestone.get_or_insert((version, asked));
        self.advance(0);
        None
    }

    fn watched<'a>(&mut self, frame: &Frame, json: &'a [u8]) -> Option<Event<'a>> {
        if let Phase::Watching { quiet, .. } = &mut self.phase {
            *quiet &= matches!(frame, Frame::Bookmark(_));
        }
        let Some((version, object)) = RawObject::new(json).ok().and_then(|raw| Some((raw.version()?, raw)))
        else {
            return Some(Event::Undecodable);
        };
        self.advance(version);
        self.succeeded();
        match frame {
            Frame::Deleted(_) => Some(Event::Deleted(object)),
            Frame::Object(_) if version > self.listed => Some(Event::Changed(object)),
            Frame::Object(_) => Some(Event::Replayed(object)),
            _ => None,
        }
    }

    fn advance(&mut self, version: u64) {
        self.position = self.position.max(Some(version));
        if let Some((_, time)) = self.milestone.take_if(|(milestone, _)| Some(*milestone) <= self.position) {
            self.caught_up(time);
        }
    }

    fn caught_up(&mut self, time: Instant) {
        (self.caught_up_as_of, self.milestone, self.busy_catch_ups) =
            (self.caught_up_as_of.max(Some(time)), None, 0);
    }

    fn watch_ended(
        &mut self,
        sent: Instant,
        asked: Duration,
        quiet: bool,
        now: Instant,
    ) -> Option<Event<'static>> {
        let lasted = now - sent;
        let is_early = lasted < asked.mul_f32(0.9);
        self.may_be_restored = is_early || lasted.abs_diff(asked) > ON_TIME;
        if is_early {
            self.back_off(Duration::ZERO, now);
            return self.interrupted();
        }
        self.phase = Phase::Waiting(None);
        self.succeeded();
        if quiet {
            self.caught_up(sent);
        } else if self.is_behind() {
            self.busy_catch_ups += 1;
        }
        // If this process was paused, the end that it reads now is old news.
        self.last_answer = Some(now.min(sent + asked));
        None
    }

    fn succeeded(&mut self) {
        self.errors_in_a_row = 0;
        self.pace.succeeded();
    }

    fn failed<'a>(&mut self, error: &'a ApiError, now: Instant) -> Option<Event<'a>> {
        self.is_paging = false;
        if error.code() == Some(410) {
            return self.expired(now);
        }
        self.errors_in_a_row += 1;
        let is_shed = self.errors_in_a_row <= SERVER_ERRORS_TOLERATED;
        let server_stayed_up = match error.code() {
            Some(401 | 403 | 429) => true,
            Some(500..) => is_shed,
            _ => false,
        };
        if server_stayed_up {
            self.last_answer = Some(now);
            // A load balancer also answers so, for a server that is down.
            self.may_be_restored |= error.code() >= Some(500);
        } else {
            self.start_over(PAGE_SIZE);
        }
        let asked = if error.is_not_found() { Some(ABSENT_RETRY) } else { error.retry_after() };
        self.back_off(asked.unwrap_or_default(), now);
        // A long list is expected to have some of its pages shed.
        if is_shed && self.list.as_ref().is_some_and(|list| !list.token.is_empty()) {
            return None;
        }
        let since = self.broken().map_or(now, |(_, since)| since);
        self.link = Link::Broken { error: error.clone(), since };
        Some(Event::Interrupted(Some(error)))
    }

    /// The server has discarded the history that was asked for.
    fn expired(&mut self, now: Instant) -> Option<Event<'static>> {
        self.last_answer = Some(now);
        if self.list.is_some() {
            // As in client-go: pages that took too long once would do so again.
            self.start_over(0);
        } else if self.position < Some(self.listed) {
            self.phase = Phase::Waiting(None);
            self.advance(self.listed);
            return None;
        } else {
            self.position = None;
            self.start_over(PAGE_SIZE);
        }
        self.back_off(Duration::ZERO, now);
        self.interrupted()
    }

    fn start_over(&mut self, limit: u32) {
        self.list = Some(List { limit, token: String::new(), started: None });
        (self.milestone, self.last_answer, self.lists) = (None, None, self.lists + 1);
        self.may_be_restored = false;
        self.interrupted();
    }

    fn interrupted(&mut self) -> Option<Event<'static>> {
        self.is_paging = false;
        if self.is_live() {
            self.link = Link::Connecting;
        }
        Some(Event::Interrupted(None))
    }

    fn back_off(&mut self, at_least: Duration, now: Instant) {
        if matches!(self.phase, Phase::Watching { sent, .. } if self.is_live() && now - sent >= HEALTHY) {
            self.pace.succeeded();
        }
        let relists = self.has_been_live && self.list.as_ref().is_some_and(|list| list.token.is_empty());
        self.phase = Phase::Waiting(Some(now + self.pace.after_failure(relists, at_least)));
    }
}
