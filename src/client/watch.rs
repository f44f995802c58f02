//! The connections of lists and watches. [`Watcher`] decides what to ask for.

use std::{
    collections::VecDeque,
    ops::ControlFlow,
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use kube::{client::Body, core::ListMeta};
use serde::{Deserialize, de::DeserializeOwned};
use tracing::warn;

use super::{
    Call, Cluster, Collection, THROTTLED_RETRIES,
    split::{Items, Lines, watch_event},
};
use crate::sync::{
    ApiError, Failure,
    pod::RawObject,
    watch::{Event, Frame, Request, Watcher},
};

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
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
    let version = metadata.resource_version?.parse().ok()?;
    Some(Frame::PageEnd { version, token: metadata.continue_.unwrap_or_default() })
}

fn frame(line: &[u8]) -> Result<Frame, Failure> {
    let (event_type, json) = watch_event(line).ok_or(Failure::Malformed)?;
    let frame = match &*event_type {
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

impl Collection {
    pub fn connect<'a>(&self, cluster: &'a Cluster, request: Request) -> impl Stream<Item = Frame> + use<'a> {
        let (items, lines, frames) = Default::default();
        let call = self.list_or_watch(&request);
        let connection =
            Connection { cluster, call, request, body: None, items, lines, frames, ended: false };
        futures::stream::unfold(connection, async |mut connection| {
            Some((connection.next().await?, connection))
        })
    }

    /// Lists in one request, for a collection that is known to be small.
    pub async fn items<T: DeserializeOwned>(&self, cluster: &Cluster) -> Result<Vec<T>, ApiError> {
        #[derive(Deserialize)]
        struct List<T> {
            items: Option<Vec<T>>,
        }
        let call = self.list_or_watch(&Request::List { limit: 0, token: String::new() });
        Ok(cluster.fetch::<List<T>>(&call).await?.items.unwrap_or_default())
    }

    /// Lists and then watches, until `sink` has had enough.
    pub async fn follow<T>(&self, cluster: &Cluster, sink: impl FnMut(Event) -> ControlFlow<T>) -> T {
        self.follow_with(Watcher::new(fastrand::Rng::new()), cluster, &AtomicU64::default(), sink).await
    }

    /// Runs for ever. `position` says where a former process stood, or is 0, and is kept up to date.
    pub async fn follow_host_pods(
        &self,
        cluster: &Cluster,
        position: &AtomicU64,
        mut sink: impl FnMut(&Event),
    ) {
        let mut watcher = Watcher::of_host_pods(fastrand::Rng::new());
        if let former @ 1.. = position.load(Ordering::Relaxed) {
            watcher.resume_from(former);
        }
        let sink = |event: Event| {
            sink(&event);
            ControlFlow::Continue(())
        };
        self.follow_with(watcher, cluster, position, sink).await
    }

    async fn follow_with<T>(
        &self,
        mut watcher: Watcher,
        cluster: &Cluster,
        position: &AtomicU64,
        mut sink: impl FnMut(Event) -> ControlFlow<T>,
    ) -> T {
        loop {
            if let Some(at) = watcher.wake_at() {
                tokio::time::sleep_until(at.into()).await;
            }
            let Some(request) = watcher.poll(Instant::now()) else { continue };
            let mut frames = std::pin::pin!(self.connect(cluster, request));
            while let Some(frame) = frames.next().await {
                match watcher.receive(&frame, Instant::now()) {
                    Some(Event::Undecodable) => {
                        warn!(
                            cluster = cluster.side.name(),
                            resource = self.resource,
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
                position.store(watcher.position().unwrap_or(0), Ordering::Relaxed);
            }
        }
    }

    /// Lists in pages, and keeps only what `keep` takes from each object.
    pub async fn collect<T>(
        &self,
        cluster: &Cluster,
        keep: impl Fn(&RawObject) -> Option<T>,
    ) -> Result<Vec<T>, ApiError> {
        let mut kept = Vec::new();
        let sink = |event: &Event| match event {
            Event::ListStarted => kept.clear(),
            Event::Listed(raw) => kept.extend(keep(raw)),
            _ => {}
        };
        self.list(cluster, sink).await?;
        Ok(kept)
    }

    /// Passes on one consistent list, from its last `ListStarted` to `ListDone`.
    pub async fn list(&self, cluster: &Cluster, mut sink: impl FnMut(&Event)) -> Result<(), ApiError> {
        let mut retries = 0..THROTTLED_RETRIES;
        self.follow(cluster, |event| {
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
