//! `/healthz`, `/readyz` and `/metrics`.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep_until},
};

use super::{metrics::Metrics, serve::serve_untrusted};
use crate::sync::health::{self, Mode, Standing};

/// The controller's loop turns at least this often, even with nothing to do.
pub const HEARTBEAT: Duration = Duration::from_secs(5);
const STUCK_AFTER: Duration = HEARTBEAT.saturating_mul(6);
/// Over all connections, since a client can open a new one for each request.
const SCRAPE_SPACING: Duration = Duration::from_millis(10);

/// Serves until the process ends, and returns the address. `[::]` means IPv4 alone on a node without IPv6.
pub fn serve(address: SocketAddr, metrics: Arc<Metrics>) -> io::Result<SocketAddr> {
    let listener = match TcpListener::bind(address) {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port()))?
        }
        result => result?,
    };
    let address = listener.local_addr()?;
    serve_untrusted(listener, routes(metrics))?;
    Ok(address)
}

fn routes(metrics: Arc<Metrics>) -> Router {
    let healthy = async |State(metrics): State<Arc<Metrics>>| match metrics.since_last_turn() {
        Some(idle) if idle > STUCK_AFTER => (StatusCode::SERVICE_UNAVAILABLE, "the sync loop is stuck\n"),
        _ => (StatusCode::OK, "ok\n"),
    };
    let ready = async |State(metrics): State<Arc<Metrics>>| match *metrics.standing.lock() {
        // A rollout must not wait for a vcluster that is meant to be off.
        Standing { state: health::State::ScaledToZero, .. } => (StatusCode::OK, "ok\n"),
        Standing { mode: Mode::Starting, .. } => {
            (StatusCode::SERVICE_UNAVAILABLE, "the caches have not synced yet\n")
        }
        Standing { misses_namespaces: true, .. } => {
            (StatusCode::SERVICE_UNAVAILABLE, "vcluster uses host namespaces that are not watched\n")
        }
        _ => (StatusCode::OK, "ok\n"),
    };
    let turn = Arc::new(Mutex::new(Instant::now()));
    let encoded = async move |State(metrics): State<Arc<Metrics>>| {
        let mut next_turn = turn.lock().await;
        sleep_until(*next_turn).await;
        *next_turn = Instant::now() + SCRAPE_SPACING;
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics.encode())
    };
    Router::new()
        .route("/healthz", get(healthy))
        .route("/readyz", get(ready))
        .route("/metrics", get(encoded))
        .with_state(metrics)
}
