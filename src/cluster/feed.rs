//! List, then watch, for ever. Each feed backs off by itself, so one outage pauses no other.

use std::time::Duration;

use serde::Deserialize;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};
use tracing::warn;

use super::{
    ApiError, Call, Cluster, Failure, Verb, retry,
    split::{Items, Lines, watch_event},
};
use crate::pod::RawObject;

const PAGE: &str = "500";
const LIST_SILENCE: Duration = Duration::from_secs(20);
/// The server ends each watch after this long, which is the only heartbeat that it offers.
const WATCH_SECONDS: u64 = 20;
const WATCH_GRACE: Duration = Duration::from_secs(5);
/// A watch that lasted this long was healthy, and the next failure starts a new backoff.
const HEALTHY: Duration = Duration::from_secs(5);
/// A resource that is not installed may stay so for good.
const ABSENT_RETRY: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Collection {
    pub resource: &'static str,
    pub path: String,
    /// A query parameter: a label or field selector.
    pub selector: Option<(&'static str, String)>,
    /// The last state of a deleted object matters, and a list cannot give it.
    pub replays_deletions: bool,
}

impl Collection {
    fn call(&self, verb: Verb, parameters: &[(&str, &str)]) -> Call {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query
            .extend_pairs(&self.selector)
            .extend_pairs(parameters.iter().filter(|(_, value)| !value.is_empty()));
        Call::read(verb, self.resource, format!("{}?{}", self.path, query.finish()))
    }

    /// The cheapest request that needs the same rights as the feed.
    pub fn trial(&self) -> Call {
        self.call(Verb::List, &[("limit", "1")])
    }
}

pub enum Event<'a> {
    /// What is not `Listed` between this and `ListDone` no longer exists.
    ListStarted,
    Listed(&'a RawObject<'a>),
    ListDone,
    /// Changes arrive from now on.
    Watching,
    Changed(&'a RawObject<'a>),
    Deleted(&'a RawObject<'a>),
    /// Changes no longer arrive. There is no error where the server merely ended the watch.
    Interrupted(Option<&'a ApiError>),
}

#[derive(Deserialize)]
struct Page {
    metadata: PageMetadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageMetadata {
    resource_version: String,
    #[serde(default)]
    r#continue: String,
}

impl Cluster {
    /// Passes on each object of one consistent list, and returns the list's resource version.
    pub async fn list(
        &self,
        collection: &Collection,
        mut each: impl FnMut(&RawObject),
    ) -> Result<String, ApiError> {
        let mut token = String::new();
        loop {
            let call =
                collection.call(Verb::List, &[("limit", PAGE), ("continue", &token)]).within(LIST_SILENCE);
            let mut body = self.open(&call).await?;
            let mut items = Items::default();
            while let Some(chunk) = self.next_chunk(&call, &mut body, LIST_SILENCE).await? {
                items.push(&chunk, |item| match RawObject::new(item) {
                    Ok(object) => each(&object),
                    Err(_) => self.skipped(collection),
                });
            }
            let page: Page =
                serde_json::from_slice(&items.envelope).map_err(|_| self.error(&call, Failure::Malformed))?;
            token = page.metadata.r#continue;
            if token.is_empty() {
                return Ok(page.metadata.resource_version);
            }
        }
    }

    fn skipped(&self, collection: &Collection) {
        warn!(
            cluster = self.side.name(),
            resource = collection.resource,
            "skipping an object that cannot be decoded"
        );
    }

    /// Runs for ever. Any change of `relist` starts over with a list.
    pub async fn follow(
        &self,
        collection: &Collection,
        mut relist: watch::Receiver<()>,
        sink: impl FnMut(Event),
    ) {
        let mut feed =
            Feed { cluster: self, collection, sink, resume_at: None, replay_from: None, failures: 0 };
        loop {
            tokio::select! {
                () = feed.run_once() => {}
                Ok(()) = relist.changed() => {
                    feed.start_over();
                    (feed.sink)(Event::Interrupted(None));
                }
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Start,
    Renew,
    /// Only the deletions that were missed.
    Replay,
}

struct Feed<'a, F> {
    cluster: &'a Cluster,
    collection: &'a Collection,
    sink: F,
    resume_at: Option<String>,
    /// Where the watch stood when it was given up for a list.
    replay_from: Option<String>,
    failures: u32,
}

impl<F: FnMut(Event)> Feed<'_, F> {
    fn start_over(&mut self) {
        let position = self.resume_at.take().filter(|_| self.collection.replays_deletions);
        self.replay_from = position.or(self.replay_from.take());
    }

    async fn run_once(&mut self) {
        let error = self.list_and_watch().await.err();
        let mut delay = retry::WATCH.delay(self.failures);
        self.failures = self.failures.saturating_add(1);
        if let Some(error) = &error {
            // A server that was away may have been restored from a backup. A watch resumed on it
            // would report no error and miss changes, so only a server that stayed up is trusted.
            if !matches!(error.code(), Some(401 | 403 | 429)) {
                self.start_over();
            }
            let asked = if error.is_not_found() { Some(ABSENT_RETRY) } else { error.retry_after() };
            delay = delay.max(asked.unwrap_or_default());
        }
        (self.sink)(Event::Interrupted(error.as_ref().filter(|error| error.code() != Some(410))));
        if error.is_some_and(|error| error.failure == Failure::TimedOut) {
            self.cluster.fresh_connections().await;
        }
        sleep(delay).await;
    }

    async fn list_and_watch(&mut self) -> Result<(), ApiError> {
        if self.resume_at.is_none() {
            if let Some(version) = self.replay_from.clone() {
                // A server that answers but has lost that history leaves the list to do what it can.
                let replayed = self.watch(Purpose::Replay, &version).await;
                replayed.or_else(|error| if error.code().is_some() { Ok(()) } else { Err(error) })?;
            }
            (self.sink)(Event::ListStarted);
            let version =
                self.cluster.list(self.collection, |object| (self.sink)(Event::Listed(object))).await?;
            (self.resume_at, self.replay_from) = (Some(version), None);
            (self.sink)(Event::ListDone);
        }
        let mut purpose = Purpose::Start;
        loop {
            let started = Instant::now();
            let version = self.resume_at.clone().unwrap_or_default();
            let result = self.watch(purpose, &version).await;
            if started.elapsed() >= HEALTHY {
                self.failures = 0;
            }
            if result.is_err() || started.elapsed() < Duration::from_secs(WATCH_SECONDS - 1) {
                return result;
            }
            purpose = Purpose::Renew;
        }
    }

    async fn watch(&mut self, purpose: Purpose, version: &str) -> Result<(), ApiError> {
        let seconds = if purpose == Purpose::Replay { 1 } else { WATCH_SECONDS };
        let silence = Duration::from_secs(seconds) + WATCH_GRACE;
        let cluster = self.cluster;
        let parameters = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds.to_string()),
            ("resourceVersion", version),
        ];
        let call = self.collection.call(Verb::Watch, &parameters);
        let mut body = cluster.open(&call).await?;
        if purpose == Purpose::Start {
            (self.sink)(Event::Watching);
        }
        let (mut lines, mut failure) = (Lines::default(), None);
        while let Some(chunk) = cluster.next_chunk(&call, &mut body, silence).await? {
            lines.push(&chunk, |line| failure = failure.take().or_else(|| self.deliver(purpose, line).err()));
            if let Some(failure) = failure {
                return Err(cluster.error(&call, failure));
            }
        }
        Ok(())
    }

    fn deliver(&mut self, purpose: Purpose, line: &[u8]) -> Result<(), Failure> {
        let (kind, json) = watch_event(line).ok_or(Failure::Malformed)?;
        if kind == "ERROR" {
            let status: kube::core::Status = serde_json::from_slice(json).map_err(|_| Failure::Malformed)?;
            return Err(Failure::from_status(status.code, None, json));
        }
        let Ok(object) = RawObject::new(json) else {
            self.cluster.skipped(self.collection);
            return Ok(());
        };
        match kind {
            "ADDED" | "MODIFIED" if purpose != Purpose::Replay => (self.sink)(Event::Changed(&object)),
            "DELETED" => (self.sink)(Event::Deleted(&object)),
            _ => {}
        }
        if purpose != Purpose::Replay {
            self.resume_at = Some(object.resource_version);
        }
        Ok(())
    }
}
