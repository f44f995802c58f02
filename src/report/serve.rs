//! Serves HTTP on a thread of its own, so that no flood of requests delays the real work.

use std::{cell::Cell, collections::VecDeque, io, time::Duration};

use axum::Router;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::{TcpListener, TcpStream},
    task::{JoinHandle, LocalSet},
    time::{Instant, sleep, sleep_until},
};
use tower::ServiceExt;

const MAX_CONNECTIONS: usize = 128;
const MAX_HEADER_BYTES: usize = 16 * 1024;
/// The least time between two requests on one connection. A flood would otherwise use up the container's CPU limit.
const SPACING: Duration = Duration::from_millis(250);

/// For a port that tenants can connect to: memory and CPU are bounded. Returns once the thread has started.
pub fn serve_untrusted(listener: std::net::TcpListener, routes: Router) -> io::Result<()> {
    serve_with(listener, async |listener| accept(listener, routes).await)
}

/// For a loopback port behind vcluster's proxy. It has no limits, since the proxy turns a dropped connection into an error.
pub fn serve_behind_proxy(listener: std::net::TcpListener, routes: Router) -> io::Result<()> {
    serve_with(listener, async |listener| axum::serve(listener, routes).await.unwrap_or_default())
}

fn serve_with(
    listener: std::net::TcpListener,
    serve: impl AsyncFnOnce(TcpListener) + Send + 'static,
) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let listener = {
        let _inside = runtime.enter();
        TcpListener::from_std(listener)?
    };
    let thread = std::thread::Builder::new().name("http".to_owned());
    thread.spawn(move || LocalSet::new().block_on(&runtime, serve(listener))).map(drop)
}

/// At the limit it closes the oldest connection, so that a client which hoards them cannot block the kubelet's probes.
async fn accept(listener: TcpListener, routes: Router) {
    let mut open = VecDeque::<JoinHandle<()>>::new();
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        open.retain(|connection| !connection.is_finished());
        if open.len() == MAX_CONNECTIONS
            && let Some(oldest) = open.pop_front()
        {
            oldest.abort();
        }
        open.push_back(tokio::task::spawn_local(answer(socket, routes.clone())));
    }
}

async fn answer(socket: TcpStream, routes: Router) {
    let next_turn = Cell::new(Instant::now());
    let service = service_fn(|request| {
        let turn = next_turn.get().max(Instant::now());
        next_turn.set(turn + SPACING);
        let reply = routes.clone().oneshot(request);
        async move {
            sleep_until(turn).await;
            reply.await
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new())
        .max_buf_size(MAX_HEADER_BYTES)
        .serve_connection(TokioIo::new(socket), service)
        .await
        .ok();
}
