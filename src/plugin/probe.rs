//! Answers the probe. vcluster forwards it before authentication, so nothing in it is believed, no answer
//! names anything, and a flood of it costs the host a request or two a second.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, Uri};
use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;
use tokio::{sync::Mutex, time::sleep};

use super::servers::{Server, ServerError};
use crate::{
    client::{
        handover::{PROBE_PATH, Query},
        values::Site,
    },
    fallback::admission::{Admission, Admissions},
    leadership::{Answer, FIRST_RELEASE, Identity, LeaseExt, LeaseRequest, lease_name},
    report::serve::serve,
    sync::pod::Json,
};

/// How long what the host said is used for.
const FRESH: Duration = Duration::from_secs(1);
const RENEWAL_POLL: Duration = Duration::from_millis(500);
const RENEWAL_POLLS: u32 = 6;
/// Each request for the Lease stops the fallback for some seconds, and no daemon may be behind it.
const ASK_EVERY: Duration = Duration::from_secs(30);

type Reply = (StatusCode, String);
type KnownHolder = Option<(Option<Identity>, Instant)>;

/// The host, as far as it is needed where there is a fallback.
pub struct Host {
    server: Server,
    site: Site,
    door: Arc<Mutex<Door>>,
    holder: Arc<Mutex<KnownHolder>>,
}

#[derive(Default)]
struct Door {
    admissions: Admissions,
    last_reply: Option<(Reply, Instant)>,
    last_asked: Option<Instant>,
}

struct Probes {
    site: Option<Site>,
    host: Option<Arc<Host>>,
}

/// `host` is given if there is a fallback.
pub fn serve_probe(port: u16, site: Option<Site>, host: Option<Server>) -> io::Result<()> {
    let (door, holder) = Default::default();
    let host = host.zip(site.clone()).map(|(server, site)| Arc::new(Host { server, site, door, holder }));
    let routes = Router::new().route(PROBE_PATH, get(answer)).with_state(Arc::new(Probes { site, host }));
    serve(TcpListener::bind((Ipv4Addr::LOCALHOST, port))?, routes)
}

fn yes() -> Reply {
    (StatusCode::OK, String::new())
}

/// As a Status object, whose message daemons log.
fn no(code: StatusCode, message: &str) -> Reply {
    (code, json!({"kind": "Status", "code": code.as_u16(), "message": message}).to_string())
}

fn not_released() -> Reply {
    no(StatusCode::CONFLICT, "the Lease was not released")
}

fn undecided() -> Reply {
    no(StatusCode::TOO_MANY_REQUESTS, "the plugin cannot read the Lease")
}

async fn answer(State(probes): State<Arc<Probes>>, uri: Uri) -> Reply {
    let Query { uses_lease, host_scopes, hands_back } = Query::parse(uri.query().unwrap_or_default());
    // What has begun to ask the host is not cancelled with its client, or hanging up would get past the caches.
    let reply = match (probes.host.clone(), hands_back) {
        (Some(host), Some(identity)) => {
            let mut known = host.holder.clone().lock_owned().await;
            let released = tokio::spawn(async move { host.release(&mut known, &identity).await }).await;
            return if matches!(released, Ok(Ok(true))) { yes() } else { not_released() };
        }
        (None, Some(_)) => not_released(),
        (Some(host), None) if !uses_lease => {
            let mut door = host.door.clone().lock_owned().await;
            tokio::spawn(async move { host.admit(&mut door).await }).await.unwrap_or_else(|_| undecided())
        }
        _ => yes(),
    };
    if reply.0 != StatusCode::OK || host_scopes.is_empty() {
        return reply;
    }
    let mut needed = probes.site.iter().flat_map(|site| &site.host_scopes);
    let namespaces_missing = !needed.all(|scope| scope.is_within(&host_scopes));
    let virtual_scheduler = probes.site.as_ref().is_some_and(|site| site.virtual_scheduler);
    let answer = Answer { fallback: probes.host.is_some(), namespaces_missing, virtual_scheduler };
    (StatusCode::OK, Json::of(&answer).text().to_owned())
}

impl Host {
    async fn lease(&self, request: LeaseRequest) -> Result<Option<Arc<Lease>>, ServerError> {
        let (namespace, name, request) = (&self.site.namespace, &lease_name(&self.site.vcluster), &request);
        self.server.request(|host| async move { host.lease(namespace, name, request.clone()).await }).await
    }

    async fn update(&self, lease: &Lease, change: impl FnOnce(&mut Lease)) -> Result<(), ServerError> {
        let mut lease = Box::new(lease.clone());
        change(&mut lease);
        self.lease(LeaseRequest::Update(lease)).await.map(drop)
    }

    /// The identity has a random part that only the host's side can see, so to know it is proof enough.
    async fn release(&self, known: &mut KnownHolder, identity: &Identity) -> Result<bool, ServerError> {
        if known
            .as_ref()
            .is_some_and(|(holder, at)| at.elapsed() < FRESH && holder.as_ref() != Some(identity))
        {
            return Ok(false);
        }
        let lease = self.lease(LeaseRequest::Get).await;
        let holder = lease.iter().flatten().find_map(|lease| lease.holder());
        let is_theirs = holder.as_ref() == Some(identity);
        *known = Some((holder, Instant::now()));
        let Some(lease) = lease?.filter(|_| is_theirs) else { return Ok(false) };
        self.update(&lease, Lease::release).await.map(|()| true)
    }

    async fn admit(&self, door: &mut Door) -> Reply {
        if let Some((reply, _)) = door.last_reply.as_ref().filter(|(_, at)| at.elapsed() < FRESH) {
            return reply.clone();
        }
        let reply = match self.is_admitted(door).await {
            Ok(true) => yes(),
            Ok(false) => no(
                StatusCode::CONFLICT,
                "vcluster has a fallback, so a daemon may write only while it holds the Lease; \
                 pass --leader-elect, and grant get, create and update on Leases",
            ),
            // No fallback can lead with these credentials either.
            Err(ServerError::Config(_) | ServerError::NoCredentials) => yes(),
            Err(ServerError::Api(error)) if error.code() == Some(403) => yes(),
            Err(ServerError::Api(_)) => undecided(),
        };
        door.last_reply = Some((reply.clone(), Instant::now()));
        reply
    }

    async fn is_admitted(&self, door: &mut Door) -> Result<bool, ServerError> {
        let Site { vcluster, namespace, .. } = &self.site;
        let daemons =
            self.server.request(|host| async move { host.daemon_pods(namespace, vcluster).await }).await?;
        let lease = self.lease(LeaseRequest::Get).await?;
        match (door.admissions.decide(&daemons, lease.as_deref(), Instant::now()), lease) {
            (Admission::Admitted, _) => return Ok(true),
            (Admission::RefusedForNow, Some(lease))
                if door.last_asked.is_none_or(|at| at.elapsed() >= ASK_EVERY) =>
            {
                self.update(&lease, |lease| lease.ask_for(&format!("a daemon of {FIRST_RELEASE}"))).await?;
                door.last_asked = Some(Instant::now());
            }
            (Admission::OnRenewal, Some(lease)) => {
                for _ in 0..RENEWAL_POLLS {
                    sleep(RENEWAL_POLL).await;
                    if let Some(changed) = self.lease(LeaseRequest::Get).await?.filter(|now| *now != lease) {
                        return Ok(changed.holder() == lease.holder());
                    }
                }
            }
            _ => {}
        }
        Ok(false)
    }
}
