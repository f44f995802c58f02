//! A proxy in front of a real API server, which records requests and can break them. It answers the probe as a
//! vcluster with the plugin does.

use std::{
    sync::{
        Arc, LazyLock, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use futures::StreamExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Frame, Incoming};
use hyper_util::rt::TokioIo;
use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use serde_json::{Value, json};
use tokio::{
    net::TcpListener,
    sync::watch,
    task::{JoinHandle, JoinSet},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tower::BoxError;

use super::{
    api::Api,
    lab::{Server, kubeconfig},
    pki::Authority,
};

type Reply = Response<UnsyncBoxBody<Bytes, BoxError>>;
type Rule = Arc<dyn Fn(&Seen) -> Option<Fault> + Send + Sync>;

/// One for all proxies, so that `--virtual-server` can name any of them.
static AUTHORITY: LazyLock<Authority> = LazyLock::new(Authority::new);
const TLS_HANDSHAKE: u8 = 0x16;

/// The `cluster` part of a kubeconfig, for the proxy at `url`.
pub fn proxied(url: &str) -> Value {
    json!({"server": url, "certificate-authority-data": BASE64_STANDARD.encode(AUTHORITY.pem())})
}

#[allow(deprecated, reason = "ring is the provider that the product is built with")]
fn acceptor() -> TlsAcceptor {
    let identity = AUTHORITY.issue("proxy");
    let certificate = CertificateDer::from_pem_slice(identity.certificate.as_bytes()).unwrap();
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes()).unwrap();
    let tls = ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    Arc::new(
        tls.with_safe_default_protocol_versions()
            .unwrap()
            .with_no_client_auth()
            .with_single_cert(vec![certificate], key)
            .unwrap(),
    )
    .into()
}

#[derive(Clone, Debug)]
pub struct Seen {
    /// As RBAC spells it.
    pub verb: &'static str,
    pub path: String,
    pub at: Instant,
    /// The real server's answer, where it was asked.
    pub code: Option<u16>,
    /// About vcluster's own pods, the probe or our Lease.
    of_leadership: bool,
    of_one_item: bool,
    pub is_later_page: bool,
    pub is_dry_run: bool,
    /// As vcluster's auto sleep judges it.
    pub counts_as_activity: bool,
}

impl Seen {
    pub fn is_pod_write(&self) -> bool {
        self.verb == "patch" && self.path.contains("/pods/")
    }

    /// Not the request for one item that only asks for the server's version.
    pub fn is_pod_list(&self) -> bool {
        self.verb == "list" && self.path.ends_with("/pods") && !self.of_one_item
    }

    pub fn is_probe(&self) -> bool {
        self.path == "/pod-status-syncer/handover"
    }
}

#[derive(Clone)]
pub enum Fault {
    Answer(u16),
    TooManyRequests {
        retry_after: u32,
    },
    /// With a Status object, as a server passes on a webhook's refusal.
    Refuse {
        code: u16,
        retry_after: u32,
        body: Value,
    },
    Text(String),
    /// Goes to this address instead, as vcluster passes the probe to its plugin.
    Forward(String),
    /// No answer, ever.
    Hang,
    /// The headers and the start of a list, and then nothing.
    HangInBody,
    /// The server acts on the request, and the connection closes.
    LoseReply,
    /// Reaches the server once the value is true, even if the client has given up.
    HoldUntil(watch::Receiver<bool>),
}

#[derive(Clone, Copy)]
enum Line {
    Silence,
    Cut,
}

struct Shared {
    upstream: Api,
    rule: Mutex<Rule>,
    seen: Mutex<Vec<Seen>>,
    lines: watch::Sender<Line>,
    has_plugin: AtomicBool,
}

pub struct Proxy {
    pub url: String,
    shared: Arc<Shared>,
    task: JoinHandle<()>,
}

impl Proxy {
    /// Passes the client's own token on.
    pub async fn start(upstream: &Server) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("https://{}", listener.local_addr().unwrap());
        let shared = Arc::new(Shared {
            upstream: Api::new(kubeconfig(upstream.address(), json!({}), "")),
            rule: Mutex::new(Arc::new(|_| None)),
            seen: Mutex::default(),
            lines: watch::Sender::new(Line::Cut),
            has_plugin: AtomicBool::new(true),
        });
        Self { url, task: tokio::spawn(accept(listener, shared.clone())), shared }
    }

    pub fn inject(&self, rule: impl Fn(&Seen) -> Option<Fault> + Send + Sync + 'static) {
        *self.shared.rule.lock().unwrap() = Arc::new(rule);
    }

    pub fn on_pod_writes(&self, fault: Fault) {
        self.inject(move |request| request.is_pod_write().then(|| fault.clone()));
    }

    /// In place of a kubelet.
    pub fn serve_logs(&self, log: String) {
        self.inject(move |request| request.path.ends_with("/log").then(|| Fault::Text(log.clone())));
    }

    pub fn heal(&self) {
        self.inject(|_| None);
    }

    /// Every open connection stays open and never carries another byte. New ones work.
    pub fn silence(&self) {
        self.shared.lines.send_replace(Line::Silence);
    }

    pub fn cut(&self) {
        self.shared.lines.send_replace(Line::Cut);
    }

    /// Without the plugin the probe goes to the server, as it does in a stock vcluster.
    pub fn set_plugin(&self, has_plugin: bool) {
        self.shared.has_plugin.store(has_plugin, Ordering::Relaxed);
    }

    /// Leaves out the requests that decide who writes, which go on at rest too.
    pub fn seen(&self, filter: impl Fn(&Seen) -> bool) -> Vec<Seen> {
        self.all_seen(|seen| !seen.of_leadership && filter(seen))
    }

    pub fn all_seen(&self, filter: impl Fn(&Seen) -> bool) -> Vec<Seen> {
        self.shared.seen.lock().unwrap().iter().filter(|seen| filter(seen)).cloned().collect()
    }

    pub fn pod_writes(&self) -> usize {
        self.seen(Seen::is_pod_write).len()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn accept(listener: TcpListener, shared: Arc<Shared>) {
    let (mut connections, acceptor) = (JoinSet::new(), acceptor());
    while let Ok((socket, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        socket.set_nodelay(true).unwrap();
        let (shared, mut lines, acceptor) = (shared.clone(), shared.lines.subscribe(), acceptor.clone());
        connections.spawn(async move {
            // One test shows what a client sends without TLS.
            let mut first = [0];
            let socket = if socket.peek(&mut first).await.is_ok() && first == [TLS_HANDSHAKE] {
                let Ok(socket) = acceptor.accept(socket).await else { return };
                Either::Left(socket)
            } else {
                Either::Right(socket)
            };
            let service = hyper::service::service_fn(|request| handle(shared.clone(), request));
            let connection =
                hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(socket), service);
            tokio::pin!(connection);
            tokio::select! {
                _ = &mut connection => return,
                _ = lines.changed() => {}
            }
            lines.wait_for(|line| matches!(line, Line::Cut)).await.map(drop).ok();
        });
    }
}

fn answer(code: u16) -> Reply {
    Response::builder().status(code).body(Full::default().map_err(BoxError::from).boxed_unsync()).unwrap()
}

async fn handle(shared: Arc<Shared>, request: Request<Incoming>) -> Result<Reply, BoxError> {
    let (head, body) = request.into_parts();
    let query = head.uri.query().unwrap_or_default();
    let verb = match head.method.as_str() {
        "GET" if query.contains("watch=true") => "watch",
        "GET" if query.contains("limit=") => "list",
        "GET" => "get",
        "POST" => "create",
        "PUT" => "update",
        "PATCH" => "patch",
        _ => "delete",
    };
    let seen = Seen {
        verb,
        path: head.uri.path().to_owned(),
        at: Instant::now(),
        code: None,
        of_one_item: query.split('&').any(|parameter| parameter == "limit=1"),
        is_later_page: query.contains("continue="),
        is_dry_run: query.contains("dryRun=All"),
        counts_as_activity: head.headers.get("x-sleep-mode-ignore").is_none_or(|value| value != "true"),
        of_leadership: query.contains("app%3Dvcluster")
            || ["/leases", "/pod-status-syncer/handover"].iter().any(|part| head.uri.path().contains(part)),
    };
    let as_plugin =
        (shared.has_plugin.load(Ordering::Relaxed) && seen.is_probe()).then_some(Fault::Answer(200));
    let fault = shared.rule.lock().unwrap()(&seen).or(as_plugin);
    let index = {
        let mut all = shared.seen.lock().unwrap();
        all.push(seen);
        all.len() - 1
    };
    let request = Request::from_parts(head, body.collect().await?.to_bytes().into());
    let upstream = match &fault {
        Some(Fault::Forward(url)) => Api::plain(url),
        _ => shared.upstream.clone(),
    };
    let forward = async move {
        let response = upstream.0.send(request).await?;
        shared.seen.lock().unwrap()[index].code = Some(response.status().as_u16());
        Ok::<_, BoxError>(response.map(|body| body.map_err(BoxError::from).boxed_unsync()))
    };
    match fault {
        None | Some(Fault::Forward(_)) => forward.await,
        Some(Fault::Answer(code)) => Ok(answer(code)),
        Some(Fault::TooManyRequests { retry_after }) => {
            let mut reply = answer(429);
            reply.headers_mut().insert("retry-after", retry_after.into());
            Ok(reply)
        }
        Some(Fault::Refuse { code, retry_after, body }) => {
            let body = Full::from(body.to_string()).map_err(BoxError::from).boxed_unsync();
            Ok(Response::builder().status(code).header("retry-after", retry_after).body(body)?)
        }
        Some(Fault::Text(text)) => Ok(Response::new(Full::from(text).map_err(BoxError::from).boxed_unsync())),
        Some(Fault::Hang) => std::future::pending().await,
        Some(Fault::HangInBody) => {
            let start = futures::stream::iter([Ok(Frame::data(Bytes::from(r#"{"items":[{"metadata":"#)))]);
            Ok(Response::new(StreamBody::new(start.chain(futures::stream::pending())).boxed_unsync()))
        }
        Some(Fault::LoseReply) => forward.await.and(Err("the reply is lost".into())),
        Some(Fault::HoldUntil(mut released)) => {
            let late = async move {
                released.wait_for(|released| *released).await.map(drop)?;
                forward.await
            };
            tokio::spawn(late).await?
        }
    }
}
