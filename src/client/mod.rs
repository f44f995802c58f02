//! Talking to API servers: credentials, requests with deadlines, watches and the Lease.
//!
//! Requests go through kube's client, but replies are decoded here: kube fails a whole list for
//! one odd object, and logs replies that it cannot parse, pod specs included.

mod connect;
mod context;
pub mod control_plane;
mod credentials;
mod exec;
pub mod forward;
pub mod handover;
mod kubeconfig;
mod lease;
pub mod lookout;
mod pods;
mod proxy;
pub mod secret;
pub mod split;
mod tls;
pub mod values;
pub mod watch;
pub mod writer;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{Method, header};
use http_body_util::BodyExt;
use k8s_openapi::jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use kube::client::Body;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{sync::Notify, time::timeout};

pub use kubeconfig::{ConfigError, Inline, Source};
pub use pods::{Scope, chart_release};

use crate::sync::{
    ApiError, Failure, Verb,
    pod::{FIELD_MANAGER, Json, Side},
    retry,
};

const DEADLINE: Duration = Duration::from_secs(10);
/// How often a command tries again after a server has shed its request.
const THROTTLED_RETRIES: u32 = 5;

/// One request. `resource` is what an error message names.
#[derive(Clone, Debug)]
pub struct Call {
    verb: Verb,
    resource: &'static str,
    path: String,
    body: Bytes,
    deadline: Duration,
}

impl Call {
    pub fn read(verb: Verb, resource: &'static str, path: String) -> Self {
        Self { verb, resource, path, body: Bytes::new(), deadline: DEADLINE }
    }

    pub fn get(resource: &'static str, path: String) -> Self {
        Self::read(Verb::Get, resource, path)
    }

    pub fn write(verb: Verb, resource: &'static str, path: &str, object: &impl Serialize) -> Self {
        Self::write_text(verb, resource, path, Json::of(object).text().to_owned())
    }

    pub fn write_text(verb: Verb, resource: &'static str, path: &str, body: String) -> Self {
        // Unknown fields are expected, and checking for them costs the server a second decode.
        let mut path = format!("{path}?fieldManager={FIELD_MANAGER}&fieldValidation=Ignore");
        // Our own patches, and merged records, count as other managers.
        if verb == Verb::Apply {
            path += "&force=true";
        }
        Self { body: body.into(), ..Self::read(verb, resource, path) }
    }

    pub fn within(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    fn request(&self) -> Result<http::Request<Body>, http::Error> {
        let (method, content_type) = match self.verb {
            Verb::Get | Verb::List | Verb::Watch => (Method::GET, "application/json"),
            Verb::Create => (Method::POST, "application/json"),
            Verb::Update => (Method::PUT, "application/json"),
            Verb::JsonPatch => (Method::PATCH, "application/json-patch+json"),
            Verb::Apply => (Method::PATCH, "application/apply-patch+yaml"),
        };
        http::Request::builder()
            .method(method)
            .uri(&self.path)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::ACCEPT, "application/json, */*")
            .header(header::USER_AGENT, concat!("pod-status-syncer/", env!("CARGO_PKG_VERSION")))
            .body(Body::from(self.body.clone()))
    }
}

pub struct Cluster {
    pub side: Side,
    /// The server's URL, without any user name or password.
    pub server: String,
    /// For errors: with the way there, if that is not direct.
    described: String,
    /// The namespace of the kubeconfig's context.
    pub namespace: String,
    source: Source,
    loaded: Mutex<kubeconfig::Loaded>,
    client: Mutex<kube::Client>,
    /// Raised when pooled connections or cached credentials may have gone bad.
    suspect: Notify,
    /// Raised once that has been acted on.
    renewed: Notify,
    /// A request timed out, and the connections have not been replaced since.
    timed_out: AtomicBool,
    /// When the server last answered with success, in seconds since the Unix epoch.
    pub last_contact: Arc<AtomicI64>,
}

impl Cluster {
    /// Reads credentials. It does not contact the server, which may well be down.
    pub async fn new(source: Source) -> Result<Self, ConfigError> {
        let loaded = source.load().await?;
        let client =
            connect::client(loaded.connection.clone()).await.map_err(|cause| source.error(&cause))?;
        let via = source.via.clone().or_else(|| loaded.connection.proxy.as_ref().map(ToString::to_string));
        Ok(Self {
            side: source.side,
            server: loaded.server(),
            described: via
                .map_or_else(|| loaded.server(), |via| format!("{} (through {via})", loaded.server())),
            namespace: loaded.connection.config.default_namespace.clone(),
            source,
            loaded: Mutex::new(loaded),
            client: Mutex::new(client),
            suspect: Notify::new(),
            renewed: Notify::new(),
            timed_out: AtomicBool::new(false),
            last_contact: Arc::default(),
        })
    }

    /// Runs for ever if its kubeconfig is in a Secret on `host`, and keeps that text current.
    pub async fn follow_own_secret(&self, host: &Self) {
        if let (Some(secret), Some(inline)) = (&self.source.secret, &self.source.inline) {
            host.follow_secret(secret, inline).await;
        }
    }

    pub async fn send(&self, call: &Call) -> Result<Bytes, ApiError> {
        let client = self.client.lock().clone();
        self.finish(call, call.deadline, whole_reply(&client, call)).await
    }

    pub async fn fetch<T: DeserializeOwned>(&self, call: &Call) -> Result<T, ApiError> {
        serde_json::from_slice(&self.send(call).await?).map_err(|_| self.error(call, Failure::Malformed))
    }

    /// By the server's clock, which is closer to its nodes' than a laptop's is.
    pub async fn time(&self) -> Result<Timestamp, ApiError> {
        let (call, client) = (Call::get("/version", "/version".to_owned()), self.client.lock().clone());
        let date = async {
            let reply = client.send(call.request().map_err(|_| Failure::Malformed)?).await?;
            let date =
                reply.headers().get(header::DATE).map(|date| DateTimeParser::new().parse_timestamp(date));
            Ok(date.and_then(Result::ok).unwrap_or_else(Timestamp::now))
        };
        self.finish(&call, call.deadline, date).await
    }

    /// For long replies: the call's deadline covers the headers, and [`Self::next_chunk`] the rest.
    async fn open(&self, call: &Call) -> Result<Body, ApiError> {
        let client = self.client.lock().clone();
        self.finish(call, call.deadline, reply(&client, call)).await
    }

    async fn next_chunk(
        &self,
        call: &Call,
        body: &mut Body,
        within: Duration,
    ) -> Result<Option<Bytes>, ApiError> {
        let chunk = async {
            let frame = body.frame().await.transpose()?;
            Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
        };
        self.finish(call, within, chunk).await
    }

    async fn finish<T>(
        &self,
        call: &Call,
        within: Duration,
        work: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, ApiError> {
        let result = timeout(within, work).await.unwrap_or(Err(Failure::TimedOut));
        match &result {
            Ok(_) => self.last_contact.store(Timestamp::now().as_second(), Ordering::Relaxed),
            Err(Failure::TimedOut | Failure::Unreachable(_) | Failure::Status { code: 401, .. }) => {
                self.timed_out.fetch_or(matches!(result, Err(Failure::TimedOut)), Ordering::Relaxed);
                self.suspect.notify_one();
            }
            Err(_) => {}
        }
        result.map_err(|failure| self.error(call, failure))
    }

    fn error(&self, call: &Call, failure: Failure) -> ApiError {
        ApiError::new(self.side, &self.described, call.verb, call.resource, failure)
    }
}

/// For commands, which have no later turn to try again in.
pub async fn retry_if_throttled<T>(request: impl AsyncFn() -> Result<T, ApiError>) -> Result<T, ApiError> {
    for earlier in 0..THROTTLED_RETRIES {
        match request().await {
            Err(error) if error.is_throttled() => {
                let delay = retry::WATCH.delay(earlier, &mut fastrand::Rng::new());
                tokio::time::sleep(delay.max(error.retry_after().unwrap_or_default())).await;
            }
            result => return result,
        }
    }
    request().await
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        Self::Unreachable(connect::describe(&error))
    }
}

async fn reply(client: &kube::Client, call: &Call) -> Result<Body, Failure> {
    let request = call.request().map_err(|error| Failure::Unreachable(error.to_string()))?;
    let (head, body) = client.send(request).await?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let retry_after =
        head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Err(Failure::from_status(head.status.as_u16(), retry_after, &body.collect_bytes().await?))
}

async fn whole_reply(client: &kube::Client, call: &Call) -> Result<Bytes, Failure> {
    Ok(reply(client, call).await?.collect_bytes().await?)
}
