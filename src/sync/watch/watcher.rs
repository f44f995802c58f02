//! The state machine of one list and watch.
//!
//! ```text
//!                ┌─▶ Listing ───────┐  a page, if a list is pending
//! Waiting ─poll──┼─▶ AskingVersion ─┤  after a gap, or if catch-up watches stay busy
//!    ▲           └─▶ Watching ──────┤  for 20 s, or for 1 s while catching up
//!    └── the reply ends, or fails ──┘
//! ```

use std::time::{Duration, Instant};

use fastrand::Rng;

use super::{Event, Frame, Request, backoff::WatchBackoff};
use crate::sync::{ApiError, pod::RawObject};

const PAGE_SIZE: u32 = 500;
const WATCH_SECONDS: u64 = 20;
/// A watch this short that brings no change proves that the watcher has caught up.
const CATCH_UP_SECONDS: u64 = 1;
/// After this many catch-up watches that did bring changes, the server is asked for its version instead.
const BUSY_CATCH_UPS: u32 = 3;
/// A watch that lasted this long was healthy, and the next failure starts a new backoff.
const HEALTHY: Duration = Duration::from_secs(5);
/// A resource that is not installed may stay so for good.
const ABSENT_RETRY: Duration = Duration::from_secs(10);
/// A server that throttles answers some requests with a 5xx. A server that is down answers every request with one.
const SERVER_ERRORS_TOLERATED: u32 = 2;
/// A server may have been restored from a backup while it was out of reach. A resumed watch would report no error, and
/// miss changes. So after a short absence the server is asked whether its version went back.
const SHORT_ABSENCE: Duration = Duration::from_secs(4);
/// After a long absence a restored server may have passed its old version again, and only a list helps.
const LONG_ABSENCE: Duration = Duration::from_secs(25);
/// A watch that misses its requested duration by more than this may have been ended by a server's shutdown.
const ON_TIME: Duration = Duration::from_secs(1);

pub struct Watcher {
    activity: Activity,
    list: Option<PendingList>,
    relists: u64,
    cursor: Cursor,
    server: Reachability,
    catch_up: CatchUp,
    restore_check: RestoreCheck,
    backoff: WatchBackoff,
}

/// Which request is under way. `Waiting` holds when the next is due, or `None` for at once.
enum Activity {
    Waiting(Option<Instant>),
    Listing { sent: Instant },
    Watching { sent: Instant, seconds: u64, quiet: bool },
    AskingVersion { sent: Instant },
}

/// A list that is due or under way.
struct PendingList {
    limit: u32,
    token: String,
    started: Option<Instant>,
}

/// Where the watcher stands in the server's history.
#[derive(Default)]
struct Cursor {
    /// The version of the last list.
    listed: u64,
    /// Where the next watch starts. Below `listed`, deletions are being replayed.
    position: Option<u64>,
    replays_deletions: bool,
}

/// Whether the server answers.
#[derive(Default)]
struct Reachability {
    contact: Contact,
    contacts: u64,
    has_been_live: bool,
    /// The latest error, and when the first came. Kept until a watch opens, so that reports do not flap.
    broken: Option<(ApiError, Instant)>,
    errors_in_a_row: u32,
}

#[derive(Default, PartialEq)]
enum Contact {
    #[default]
    Lost,
    /// A relist of several pages is arriving, or has just arrived.
    Paging,
    Live,
}

impl Reachability {
    fn make_contact(&mut self, contact: Contact) {
        self.contacts += u64::from(self.contact == Contact::Lost);
        self.contact = contact;
    }
}

/// How recent the watcher's view is known to be, and how recent a caller needs it.
#[derive(Default)]
struct CatchUp {
    /// Everything that happened before this time has been delivered.
    as_of: Option<Instant>,
    wanted_as_of: Option<Instant>,
    /// A version that the server had, and when. A watch that reaches the version has caught up as of that time.
    milestone: Option<(u64, Instant)>,
    busy_watches: u32,
}

impl CatchUp {
    fn reach(&mut self, time: Instant) {
        self.as_of = self.as_of.max(Some(time));
        self.milestone = None;
        self.busy_watches = 0;
    }
}

/// Whether the server must show, before a watch resumes, that it was not restored from a backup.
#[derive(Default)]
struct RestoreCheck {
    last_answer: Option<Instant>,
    is_due: bool,
}

fn identify(json: &[u8]) -> Option<RawObject<'_>> {
    RawObject::new(json).inspect_err(|_| tracing::warn!("skipping an object that cannot be decoded")).ok()
}

impl Watcher {
    pub fn new(rng: Rng) -> Self {
        Self {
            activity: Activity::Waiting(None),
            list: Some(PendingList { limit: PAGE_SIZE, token: String::new(), started: None }),
            relists: 0,
            cursor: Cursor::default(),
            server: Reachability::default(),
            catch_up: CatchUp::default(),
            restore_check: RestoreCheck::default(),
            backoff: WatchBackoff::new(rng),
        }
    }

    /// A list cannot give the final status of a deleted host pod. So after a list, this watcher resumes where its
    /// previous watch stood, and replays what happened up to the list's version.
    pub fn of_host_pods(rng: Rng) -> Self {
        let mut watcher = Self::new(rng);
        watcher.cursor.replays_deletions = true;
        watcher.backoff.spreads_lists = true;
        watcher
    }

    /// The version up to which all has been delivered.
    pub fn position(&self) -> Option<u64> {
        self.cursor.position
    }

    /// Whether the change with this version should have been delivered by now.
    pub fn has_passed(&self, version: u64) -> bool {
        self.is_live() && self.cursor.position.is_some_and(|position| position >= version)
    }

    /// For a new watcher of host pods: it replays what has happened since another stood at `position`.
    pub fn resume_from(&mut self, position: u64) {
        self.cursor.position = Some(position);
    }

    pub fn is_live(&self) -> bool {
        self.server.contact == Contact::Live
    }

    /// The server answers: on the watch, or with the pages of a relist.
    pub fn is_in_contact(&self) -> bool {
        self.server.contact != Contact::Lost
    }

    pub fn has_been_live(&self) -> bool {
        self.server.has_been_live
    }

    pub fn error(&self) -> Option<&ApiError> {
        self.broken().map(|(error, _)| error)
    }

    /// The latest error, and since when there have been errors.
    pub fn broken(&self) -> Option<(&ApiError, Instant)> {
        self.server.broken.as_ref().map(|(error, since)| (error, *since))
    }

    pub fn is_caught_up(&self, time: Instant) -> bool {
        self.catch_up.as_of.is_some_and(|as_of| as_of >= time)
    }

    /// Changes whenever work that waits for this watcher may be able to go on.
    pub fn progress(&self) -> (u64, bool, Option<Instant>) {
        (self.server.contacts, self.is_live(), self.catch_up.as_of)
    }

    /// How often the watcher has come into contact. Each time, another server process may be answering.
    pub fn contacts(&self) -> u64 {
        self.server.contacts
    }

    /// How often the watcher has given up its view for a new list.
    pub fn relists(&self) -> u64 {
        self.relists
    }

    /// Works towards [`Self::is_caught_up`]. A long watch is replaced, as its connection may have gone silent.
    pub fn catch_up(&mut self, time: Instant) {
        self.catch_up.wanted_as_of = self.catch_up.wanted_as_of.max(Some(time));
        if self.is_behind() && matches!(self.activity, Activity::Watching { seconds: WATCH_SECONDS, .. }) {
            self.activity = Activity::Waiting(None);
            self.restore_check.is_due = true;
        }
    }

    pub fn relist(&mut self) {
        self.start_over(PAGE_SIZE);
        self.activity = Activity::Waiting(None);
    }

    pub fn wake_at(&self) -> Option<Instant> {
        match self.activity {
            Activity::Waiting(until) => until,
            _ => None,
        }
    }

    /// The next request, if one is due.
    pub fn poll(&mut self, now: Instant) -> Option<Request> {
        if !matches!(self.activity, Activity::Waiting(until) if until.is_none_or(|until| until <= now)) {
            return None;
        }
        let absence = self.restore_check.last_answer.map_or(Duration::ZERO, |answered| now - answered);
        self.restore_check.is_due |= absence > SHORT_ABSENCE;
        if absence > LONG_ABSENCE {
            self.start_over(PAGE_SIZE);
        }
        if let Some(list) = &mut self.list {
            list.started.get_or_insert(now);
            self.activity = Activity::Listing { sent: now };
            return Some(Request::List { limit: list.limit, token: list.token.clone() });
        }
        let stays_busy = self.is_behind()
            && self.catch_up.milestone.is_none()
            && self.catch_up.busy_watches >= BUSY_CATCH_UPS;
        if stays_busy || self.restore_check.is_due {
            self.activity = Activity::AskingVersion { sent: now };
            return Some(Request::Version);
        }
        let seconds = if self.is_behind() { CATCH_UP_SECONDS } else { WATCH_SECONDS };
        self.activity = Activity::Watching { sent: now, seconds, quiet: true };
        Some(Request::Watch { from: self.cursor.position.unwrap_or(self.cursor.listed), seconds })
    }

    pub fn receive<'a>(&mut self, frame: &'a Frame, now: Instant) -> Option<Event<'a>> {
        if matches!(self.activity, Activity::Watching { sent, .. } if self.is_live() && now - sent >= HEALTHY)
        {
            self.backoff.succeeded();
        }
        if let Frame::Failed(error) = frame {
            return self.failed(error, now);
        }
        self.restore_check.last_answer = Some(now);
        match (&self.activity, frame) {
            (Activity::Listing { .. }, Frame::Opened) if self.is_at_first_page() => Some(Event::ListStarted),
            (Activity::Listing { .. }, Frame::Object(json)) => identify(json).map(Event::Listed),
            (&Activity::Listing { sent }, Frame::PageEnd { version, token }) => {
                self.page_ended(*version, token, sent, now)
            }
            (Activity::Watching { .. }, Frame::Opened) if !self.is_live() => {
                self.server.make_contact(Contact::Live);
                self.server.has_been_live = true;
                Some(Event::Connected(self.server.broken.take().map(|(error, _)| error)))
            }
            (
                Activity::Watching { .. },
                Frame::Object(json) | Frame::Deleted(json) | Frame::Bookmark(json),
            ) => self.watched(frame, json),
            (_, Frame::WatchEnd) => self.watch_ended(now),
            (&Activity::AskingVersion { sent }, &Frame::PageEnd { version, .. }) => {
                self.version_answered(version, sent)
            }
            _ => None,
        }
    }

    /// Whether a catch-up is under way.
    pub fn is_behind(&self) -> bool {
        self.catch_up.wanted_as_of.is_some_and(|wanted| !self.is_caught_up(wanted))
    }

    fn is_at_first_page(&self) -> bool {
        self.list.as_ref().is_some_and(|list| list.token.is_empty())
    }

    fn page_ended(
        &mut self,
        version: u64,
        token: &str,
        sent: Instant,
        now: Instant,
    ) -> Option<Event<'static>> {
        self.activity = Activity::Waiting(None);
        self.succeeded();
        if !token.is_empty() {
            token.clone_into(&mut self.list.as_mut()?.token);
            if self.server.has_been_live {
                self.server.make_contact(Contact::Paging);
                self.activity =
                    Activity::Waiting(self.backoff.after_page(now - sent).map(|pause| now + pause));
            }
            return None;
        }
        let started = self.list.take()?.started?;
        // A position beyond the list is from before a restore.
        let replays =
            self.cursor.replays_deletions && self.cursor.position.is_some_and(|position| position < version);
        if !replays {
            self.cursor.position = Some(version);
        }
        self.cursor.listed = version;
        self.catch_up.milestone = Some((version, started));
        self.check_milestone();
        Some(Event::ListDone)
    }

    fn version_answered(&mut self, version: u64, asked: Instant) -> Option<Event<'static>> {
        self.activity = Activity::Waiting(None);
        self.restore_check.is_due = false;
        if version < self.cursor.listed.max(self.cursor.position.unwrap_or(0)) {
            self.start_over(PAGE_SIZE);
            return Some(Event::Interrupted(None));
        }
        self.catch_up.milestone.get_or_insert((version, asked));
        self.check_milestone();
        None
    }

    fn watched<'a>(&mut self, frame: &Frame, json: &'a [u8]) -> Option<Event<'a>> {
        if let Activity::Watching { quiet, .. } = &mut self.activity {
            *quiet &= matches!(frame, Frame::Bookmark(_));
        }
        let object = identify(json)?;
        let version = object.version()?;
        self.advance(version);
        self.succeeded();
        match frame {
            Frame::Deleted(_) => Some(Event::Deleted(object)),
            Frame::Object(_) if version > self.cursor.listed => Some(Event::Changed(object)),
            Frame::Object(_) => Some(Event::Replayed(object)),
            _ => None,
        }
    }

    fn advance(&mut self, version: u64) {
        self.cursor.position = self.cursor.position.max(Some(version));
        self.check_milestone();
    }

    fn check_milestone(&mut self) {
        if let Some((milestone, time)) = self.catch_up.milestone
            && self.cursor.position.is_some_and(|position| position >= milestone)
        {
            self.catch_up.reach(time);
        }
    }

    fn watch_ended(&mut self, now: Instant) -> Option<Event<'static>> {
        let Activity::Watching { sent, seconds, quiet } = self.activity else { return None };
        let asked = Duration::from_secs(seconds);
        let lasted = now - sent;
        let is_early = lasted < asked.mul_f32(0.9);
        self.restore_check.is_due = is_early || lasted.abs_diff(asked) > ON_TIME;
        if is_early {
            self.back_off(Duration::ZERO, now);
            self.server.contact = Contact::Lost;
            return Some(Event::Interrupted(None));
        }
        self.activity = Activity::Waiting(None);
        self.succeeded();
        if quiet {
            self.catch_up.reach(sent);
        } else if self.is_behind() {
            self.catch_up.busy_watches += 1;
        }
        // If this process was paused, the server ended the watch earlier than now.
        self.restore_check.last_answer = Some(now.min(sent + asked));
        None
    }

    fn succeeded(&mut self) {
        self.server.errors_in_a_row = 0;
        self.backoff.succeeded();
    }

    fn failed<'a>(&mut self, error: &'a ApiError, now: Instant) -> Option<Event<'a>> {
        if self.server.contact == Contact::Paging {
            self.server.contact = Contact::Lost;
        }
        if error.code() == Some(410) {
            return self.expired(now);
        }
        self.server.errors_in_a_row += 1;
        let is_tolerated = self.server.errors_in_a_row <= SERVER_ERRORS_TOLERATED;
        let server_stayed_up = match error.code() {
            Some(401 | 403 | 429) => true,
            Some(500..) => is_tolerated,
            _ => false,
        };
        if server_stayed_up {
            self.restore_check.last_answer = Some(now);
            // A load balancer also answers with a 5xx, for a server that is down.
            self.restore_check.is_due |= error.is_server_error();
        } else {
            self.start_over(PAGE_SIZE);
        }
        let asked = if error.is_not_found() { Some(ABSENT_RETRY) } else { error.retry_after() };
        self.back_off(asked.unwrap_or_default(), now);
        // A long list is expected to have some of its pages throttled.
        if is_tolerated && self.list.as_ref().is_some_and(|list| !list.token.is_empty()) {
            return None;
        }
        let since = self.broken().map_or(now, |(_, since)| since);
        self.server.broken = Some((error.clone(), since));
        self.server.contact = Contact::Lost;
        Some(Event::Interrupted(Some(error)))
    }

    /// The server has discarded the history that was asked for.
    fn expired(&mut self, now: Instant) -> Option<Event<'static>> {
        self.restore_check.last_answer = Some(now);
        if self.list.is_some() {
            // As in client-go, list in one piece: pages that expired once would expire again.
            self.start_over(0);
        } else if self.cursor.position.is_none_or(|position| position < self.cursor.listed) {
            self.activity = Activity::Waiting(None);
            self.advance(self.cursor.listed);
            return None;
        } else {
            self.cursor.position = None;
            self.start_over(PAGE_SIZE);
        }
        self.back_off(Duration::ZERO, now);
        Some(Event::Interrupted(None))
    }

    fn start_over(&mut self, limit: u32) {
        self.list = Some(PendingList { limit, token: String::new(), started: None });
        self.relists += 1;
        self.catch_up.milestone = None;
        self.restore_check = RestoreCheck::default();
        self.server.contact = Contact::Lost;
    }

    fn back_off(&mut self, at_least: Duration, now: Instant) {
        let relists = self.server.has_been_live && self.is_at_first_page();
        self.activity = Activity::Waiting(Some(now + self.backoff.after_failure(relists, at_least)));
    }
}
