//! Serves HTTP on a port that tenants can reach, in bounded memory.

use std::{collections::VecDeque, time::Duration};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, task::JoinHandle};

const CONNECTIONS: usize = 128;
const HEADER_BYTES: usize = 16 * 1024;

/// Runs for ever. The oldest connection makes room, so that hoarding them cannot lock probes out.
pub async fn serve(listener: TcpListener, routes: Router) {
    let mut open = VecDeque::<JoinHandle<_>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == CONNECTIONS {
            open.pop_front().inspect(JoinHandle::abort);
        }
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).max_buf_size(HEADER_BYTES);
        let service = TowerToHyperService::new(routes.clone());
        open.push_back(tokio::spawn(http.serve_connection(TokioIo::new(socket), service)));
    }
}
