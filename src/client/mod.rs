//! Talking to API servers: kubeconfigs, requests with timeouts, lists and watches.
//!
//! Requests go through kube's client, but replies are decoded here: kube fails a whole list for
//! one odd object, and logs replies that it cannot parse, pod specs included.

mod call;
mod causes;
mod connector;
mod credentials;
mod forward;
mod kubeconfig;
mod objects;
mod proxy;
mod reload;
mod source;
pub mod split;
mod tls;
pub mod values;
mod watch;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicI64, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use http::header;
use k8s_openapi::jiff::{Timestamp, fmt::rfc2822::DateTimeParser};
use kube::client::Body;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

pub use call::{Call, Collection};
pub use connector::silence_token_panics;
pub use forward::forward;
pub use objects::{Admission, PROBE_PATH, Workload, chart_release, control_plane_selector, optional};
pub use reload::{follow_kubeconfig, follow_secret};
pub use source::{ConfigError, NamespacedName, SecretKey, Source};

use self::source::Loaded;
use crate::sync::{ApiError, Failure, Side, Verb};

pub struct Cluster {
    pub side: Side,
    /// The server's URL, without any user name or password.
    pub server: String,
    /// For errors: the URL, with the route to it if that is not direct.
    described: String,
    /// The namespace of the kubeconfig's context.
    pub namespace: String,
    loaded: Mutex<Loaded>,
    /// The server has answered 401 since the credentials were last read.
    was_rejected: AtomicBool,
    /// When the server last answered with success, in seconds since the Unix epoch.
    pub last_contact: Arc<AtomicI64>,
}

impl Cluster {
    /// Reads the credentials. The server is not contacted, since it may well be down.
    pub async fn new(source: Source) -> Result<Self, ConfigError> {
        let loaded = source.load().await?;
        let server = loaded.connector.server();
        let proxy = loaded.connector.proxy().map(|url| format!("the proxy {url}"));
        let route = loaded.source.via.clone().or(proxy);
        Ok(Self {
            side: loaded.source.side,
            described: route.map_or_else(|| server.clone(), |route| format!("{server} (through {route})")),
            server,
            namespace: loaded.client.default_namespace().to_owned(),
            loaded: Mutex::new(loaded),
            was_rejected: AtomicBool::new(false),
            last_contact: Arc::default(),
        })
    }

    fn client(&self) -> kube::Client {
        self.loaded.lock().client.clone()
    }

    pub async fn send(&self, call: &Call) -> Result<Bytes, ApiError> {
        let body = async { Ok(reply(&self.client(), call).await?.collect_bytes().await?) };
        self.finish(call, call.timeout, body).await
    }

    pub async fn fetch<T: DeserializeOwned>(&self, call: &Call) -> Result<T, ApiError> {
        serde_json::from_slice(&self.send(call).await?).map_err(|_| self.error(call, Failure::Malformed))
    }

    /// The time by the server's clock, which is closer to its nodes' clocks than a laptop's is.
    pub async fn time(&self) -> Result<Timestamp, ApiError> {
        let call = Call::new(Verb::Get, "/version", "/version");
        let date = async {
            let reply = self.client().send(call.request()?).await?;
            let date =
                reply.headers().get(header::DATE).map(|date| DateTimeParser::new().parse_timestamp(date));
            Ok(date.and_then(Result::ok).unwrap_or_else(Timestamp::now))
        };
        self.finish(&call, call.timeout, date).await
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
            // When one connection has gone bad, the idle ones usually have too, and each would cost a timeout.
            Err(Failure::TimedOut | Failure::Unreachable(_) | Failure::Misconfigured(_)) => {
                let mut loaded = self.loaded.lock();
                loaded.client = loaded.connector.client();
            }
            Err(Failure::Status { code: 401, .. }) => self.was_rejected.store(true, Ordering::Relaxed),
            Err(_) => {}
        }
        result.map_err(|failure| self.error(call, failure))
    }

    fn error(&self, call: &Call, failure: Failure) -> ApiError {
        ApiError::new(self.side, &self.described, call.verb, &call.resource, failure)
    }
}

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        let cause = causes::describe(&error);
        if causes::needs_action(&error) { Self::Misconfigured(cause) } else { Self::Unreachable(cause) }
    }
}

async fn reply(client: &kube::Client, call: &Call) -> Result<Body, Failure> {
    let (head, body) = client.send(call.request()?).await?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    let retry_after =
        head.headers.get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Err(Failure::from_status(head.status.as_u16(), retry_after, &body.collect_bytes().await?))
}
