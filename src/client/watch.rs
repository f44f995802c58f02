//! The connections of lists and watches. [`Watcher`] decides what to ask for.

use std::{ops::ControlFlow, time::Instant};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use http_body_util::BodyExt;
use kube::core::ListMeta;
use serde::{Deserialize, de::DeserializeOwned};

use super::{
    Cluster, Collection, reply,
    split::{Items, Lines, watch_event},
};
use crate::sync::{
    ApiError, Failure,
    pod::RawObject,
    watch::{Event, Frame, Request, Watcher},
};

/// How often a command lists again after a server has throttled it.
const THROTTLED_RETRIES: u32 = 5;

#[derive(Deserialize)]
struct Page {
    metadata: ListMeta,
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
    /// One reply, cut into frames as it arrives.
    pub fn connect<'a>(&self, cluster: &'a Cluster, request: Request) -> impl Stream<Item = Frame> + use<'a> {
        let call = self.list_or_watch(&request);
        let is_watch = matches!(request, Request::Watch { .. });
        let (_, silence) = request.timeouts();
        let mut items = Items::default();
        let mut lines = Lines::default();
        let frames = async_stream::try_stream! {
            let mut body = cluster.finish(&call, call.timeout, reply(&cluster.client(), &call)).await?;
            yield Frame::Opened;
            while let Some(chunk) =
                cluster.finish(&call, silence, async { Ok(body.frame().await.transpose()?) }).await?
            {
                let chunk = chunk.into_data().unwrap_or_default();
                let mut frames = Vec::new();
                if is_watch {
                    lines.push(&chunk, |line| frames.push(frame(line)));
                } else {
                    items.push(&chunk, |item| frames.push(Ok(Frame::Object(Bytes::copy_from_slice(item)))));
                }
                for frame in frames {
                    yield frame.map_err(|failure| cluster.error(&call, failure))?;
                }
            }
            let end = if is_watch { Some(Frame::WatchEnd) } else { page_end(&items.envelope) };
            yield end.ok_or_else(|| cluster.error(&call, Failure::Malformed))?;
        };
        frames.map(|frame| frame.unwrap_or_else(Frame::Failed))
    }

    /// Lists and then watches, until `sink` has had enough.
    pub async fn follow<T>(&self, cluster: &Cluster, sink: impl FnMut(Event) -> ControlFlow<T>) -> T {
        self.follow_with(Watcher::new(fastrand::Rng::new()), cluster, drop, sink).await
    }

    /// `reached` is told the watcher's position once `sink` has had all events up to there.
    pub async fn follow_with<T>(
        &self,
        mut watcher: Watcher,
        cluster: &Cluster,
        reached: impl Fn(u64),
        mut sink: impl FnMut(Event) -> ControlFlow<T>,
    ) -> T {
        loop {
            if let Some(at) = watcher.wake_at() {
                tokio::time::sleep_until(at.into()).await;
            }
            let Some(request) = watcher.poll(Instant::now()) else { continue };
            let mut frames = std::pin::pin!(self.connect(cluster, request));
            while let Some(frame) = frames.next().await {
                if let Some(event) = watcher.receive(&frame, Instant::now())
                    && let ControlFlow::Break(result) = sink(event)
                {
                    return result;
                }
                reached(watcher.position().unwrap_or(0));
            }
        }
    }

    /// Leaves out an object that cannot be decoded.
    pub async fn items<T: DeserializeOwned>(&self, cluster: &Cluster) -> Result<Vec<T>, ApiError> {
        self.collect(cluster, |raw| serde_json::from_slice(raw.json).ok()).await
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
