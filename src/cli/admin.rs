//! `/healthz`, `/readyz` and `/metrics`.

use std::sync::Arc;

use axum::{Router, extract::State, routing::get};
use http::{StatusCode, header::CONTENT_TYPE};

use crate::sync::Syncer;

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
