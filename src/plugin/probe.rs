//! Answers the probe. vcluster forwards it before authentication, so the answer is a constant: it names nothing of
//! the host, and no request changes anything or reaches a server.

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
};

use axum::{Router, routing::get};
use http::{StatusCode, Uri};

use crate::{client::PROBE_PATH, leadership::PluginInfo, report::serve::serve_behind_proxy, sync::pod::Json};

/// A Status object, whose message the asker logs. A daemon of 0.2.0 starts to use the Lease on this answer.
const LEASE_REQUIRED: &str = r#"{"kind":"Status","code":409,"message":"a daemon may write only while it holds the Lease; upgrade it, and grant get, create and update on Leases"}"#;

pub fn serve_probe(port: u16, info: PluginInfo) -> io::Result<()> {
    let answer = async move |uri: Uri| {
        if uri.query().unwrap_or_default().split('&').any(|parameter| parameter == "lease=true") {
            (StatusCode::OK, Json::of(&info).text().to_owned())
        } else {
            (StatusCode::CONFLICT, LEASE_REQUIRED.to_owned())
        }
    };
    serve_behind_proxy(
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))?,
        Router::new().route(PROBE_PATH, get(answer)),
    )
}
