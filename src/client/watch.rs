//! The connections of lists and watches. [`Watcher`] decides what to ask for.

use std::{collections::VecDeque, ops::ControlFlow, time::Instant};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use kube::client::Body;
use serde::{Deserialize, de::DeserializeOwned};
use tracing::warn;

use super::{
    Call, Cluster, Scope, THROTTLED_RETRIES,
    split::{Items, Lines, watch_event},
};
use crate::sync::{
    ApiError, Failure, Verb,
    watch::{Event, Frame, Request, Watcher},
};

#[derive(Clone, Debug)]
pub struct Collection {
    pub resource: &'static str,
    pub path: String,
    /// A query parameter: a label or field selector.
    pub selector: Option<(&'static str, String)>,
}

impl Collection {
    /// One object. With this selector, rights that name it are enough to list and watch it.
    pub fn named(resource: &'static str, path: String, name: &str) -> Self {
        Self { resource, path, selector: Some(("fieldSelector", format!("metadata.name={name}"))) }
    }

    /// `group` is such as `apis/apps/v1`.
    pub fn of(group: &str, resource: &'static str, scope: &Scope, labels: Option<String>) -> Self {
        let path = match scope {
            Scope::Namespace(namespace) => format!("/{group}/namespaces/{namespace}/{resource}"),
            Scope::All => format!("/{group}/{resource}"),
        };
        Self { resource, path, selector: labels.map(|labels| ("labelSelector", labels)) }
    }

    fn call(&self, request: &Request) -> Call {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(&self.selector);
        let verb = match request {
            Request::List { limit, token } => {
                query.append_pair("limit", &limit.to_string());
                query.extend_pairs((!token.is_empty()).then_some(("continue", token)));
                Verb::List
            }
            Request::Version => {
                query.append_pair("limit", "1");
                Verb::List
            }
            Request::Watch { from, seconds } => {
                query.extend_pairs([("watch", "true"), ("allowWatchBookmarks", "true")]);
                query.extend_pairs([
                    ("timeoutSeconds", seconds.to_string()),
                    ("resourceVersion", from.to_string()),
                ]);
                Verb::Watch
            }
        };
        Call::read(verb, self.resource, format!("{}?{}", self.path, query.finish()))
            .within(request.timeouts().0)
    }

    /// The cheapest request that needs the same rights as a list.
    pub fn trial(&self) -> Call {
        self.call(&Request::List { limit: 1, token: String::new() })
    }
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

/// One reply, cut into frames as it arrives.
struct Connection<'a> {
    cluster: &'a Cluster,
    call: Call,
    request: Request,
    body: Option<Body>,
    items: Items,
    lines: Lines,
    frames: VecDeque<Frame>,
    ended: bool,
}

impl Connection<'_> {
    async fn next(&mut self) -> Option<Frame> {
        while self.frames.is_empty() && !self.ended {
            if let Err(error) = self.read().await {
                self.frames.push_back(Frame::Failed(error));
                self.ended = true;
            }
        }
        self.frames.pop_front()
    }

    async fn read(&mut self) -> Result<(), ApiError> {
        let Self { cluster, call, frames, .. } = self;
        let Some(body) = &mut self.body else {
            cluster.fresh_connections().await;
            self.body = Some(cluster.open(call).await?);
            frames.push_back(Frame::Opened);
            return Ok(());
        };
        let chunk = cluster.next_chunk(call, body, self.request.timeouts().1).await?;
        self.ended = chunk.is_none();
        let mut failure = None;
        match (&self.request, chunk) {
            (Request::List { .. } | Request::Version, Some(chunk)) => {
                self.items.push(&chunk, |item| frames.push_back(Frame::Object(Bytes::copy_from_slice(item))));
            }
            (Request::List { .. } | Request::Version, None) => match page_end(&self.items.envelope) {
                Some(end) => frames.push_back(end),
                None => failure = Some(Failure::Malformed),
            },
            (Request::Watch { .. }, Some(chunk)) => self.lines.push(&chunk, |line| {
                failure = failure.take().or_else(|| frame(line).map(|frame| frames.push_back(frame)).err());
            }),
            (Request::Watch { .. }, None) => frames.push_back(Frame::WatchEnd),
        }
        failure.map_or(Ok(()), |failure| Err(cluster.error(call, failure)))
    }
}

fn page_end(envelope: &[u8]) -> Option<Frame> {
    let Page { metadata } = serde_json::from_slice(envelope).ok()?;
    Some(Frame::PageEnd { version: metadata.resource_version.parse().ok()?, token: metadata.r#continue })
}

fn frame(line: &[u8]) -> Result<Frame, Failure> {
    let (kind, json) = watch_event(line).ok_or(Failure::Malformed)?;
    let frame = match &*kind {
        "ADDED" | "MODIFIED" => Frame::Object,
        "DELETED" => Frame::Deleted,
        "BOOKMARK" => Frame::Bookmark,
        _ => {
            let status: kube::core::Status = serde_json::from_slice(json).map_err(|_| Failure::Malformed)?;
            return Err(Failure::from_status(status.code, None, json));
        }
    };
    Ok(frame(Bytes::copy_from_slice(json)))
}

impl Cluster {
    pub fn connect<'a>(
        &'a self,
        collection: &Collection,
        request: Request,
    ) -> impl Stream<Item = Frame> + use<'a> {
        let (items, lines, frames) = Default::default();
        let call = collection.call(&request);
        let connection =
            Connection { cluster: self, call, request, body: None, items, lines, frames, ended: false };
        futures::stream::unfold(connection, async |mut connection| {
            Some((connection.next().await?, connection))
        })
    }

    /// In one request, for a collection that is known to be small.
    pub async fn items<T: DeserializeOwned>(&self, collection: &Collection) -> Result<Vec<T>, ApiError> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Option<Vec<T>>,
        }
        let call = collection.call(&Request::List { limit: 0, token: String::new() });
        Ok(self.fetch::<List<T>>(&call).await?.items.unwrap_or_default())
    }

    /// Lists and then watches, until `sink` has had enough.
    pub async fn follow<T>(
        &self,
        collection: &Collection,
        mut sink: impl FnMut(Event) -> ControlFlow<T>,
    ) -> T {
        let mut watcher = Watcher::new(fastrand::Rng::new());
        loop {
            if let Some(at) = watcher.wake_at() {
                tokio::time::sleep_until(at.into()).await;
            }
            let Some(request) = watcher.poll(Instant::now()) else { continue };
            let mut frames = std::pin::pin!(self.connect(collection, request));
            while let Some(frame) = frames.next().await {
                match watcher.receive(&frame, Instant::now()) {
                    Some(Event::Undecodable) => {
                        warn!(
                            cluster = self.side.name(),
                            resource = collection.resource,
                            "skipping an object that cannot be decoded"
                        );
                    }
                    Some(event) => {
                        if let ControlFlow::Break(result) = sink(event) {
                            return result;
                        }
                    }
                    None => {}
                }
            }
        }
    }

    /// Passes on one consistent list, from its last `ListStarted` to `ListDone`.
    pub async fn list(&self, collection: &Collection, mut sink: impl FnMut(&Event)) -> Result<(), ApiError> {
        let mut retries = 0..THROTTLED_RETRIES;
        self.follow(collection, |event| {
            sink(&event);
            match event {
                Event::ListDone => ControlFlow::Break(Ok(())),
                Event::Interrupted(Some(error)) if !error.is_throttled() || retries.next().is_none() => {
                    ControlFlow::Break(Err(error.clone()))
                }
                _ => ControlFlow::Continue(()),
            }
        })
        .await
    }
}
