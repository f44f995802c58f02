//! `/healthz`, `/readyz` and `/metrics`.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};
use tokio::net::TcpListener;

use crate::sync::Syncer;

/// `[::]` serves both families, and falls back to IPv4 on a node without IPv6.
pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    match TcpListener::bind(address).await {
        Err(_) if address.ip() == Ipv6Addr::UNSPECIFIED => {
            TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await
        }
        result => result,
    }
}

pub fn routes(syncer: Arc<Syncer>) -> Router {
    let ready = async |State(syncer): State<Arc<Syncer>>| match syncer.caches_are_whole() {
        true => (StatusCode::OK, "ok\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the caches are not whole yet\n"),
    };
    let metrics = async |State(syncer): State<Arc<Syncer>>| {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], syncer.encode_metrics())
    };
    Router::new()
        // Served by the sync loop's own thread, so an answer shows that the loop is not stuck.
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(syncer)
}
