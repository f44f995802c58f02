//! Reads all pods and decodes none: the floor of a start, and what each way to list costs the server.

use std::time::{Duration, Instant};

use futures::{StreamExt, TryStreamExt};
use http_body_util::BodyExt;
use kube::client::Body;

use crate::{
    figures::{Figure, Figures, percentile},
    support::{api::Api, lab::Server, pods::Site, process::cpu_time},
};

/// Beyond this, a list in one piece would strain the machine.
const WEIGHED_UP_TO: usize = 50_000;

async fn read(api: &Api, url: &str, encoding: &str) -> Body {
    let request = http::Request::get(url).header("accept-encoding", encoding).body(Body::empty()).unwrap();
    let reply = api.0.send(request).await.unwrap();
    assert!(reply.status().is_success(), "{url}: {}", reply.status());
    reply.into_body()
}

async fn discard(body: Body) {
    body.into_data_stream().try_for_each(async |_| Ok(())).await.unwrap();
}

/// Returns the address of each page.
async fn read_pages(api: &Api, path: &str) -> Vec<String> {
    let mut pages = vec![format!("{path}?limit=500")];
    loop {
        let mut body = read(api, &pages[pages.len() - 1], "identity").await;
        let mut head = Vec::new();
        while memchr::memmem::find(&head, br#""items":"#).is_none() {
            head.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
        }
        discard(body).await;
        let head = String::from_utf8_lossy(&head);
        let Some(token) = crate::changes::between(&head, r#""continue":""#) else { return pages };
        pages.push(format!("{path}?limit=500&continue={token}"));
    }
}

pub async fn floor(site: &Site) -> Duration {
    let (virtual_pods, host_pods, began) = (site.virtual_pods(), site.host_pods(), Instant::now());
    tokio::join!(read_pages(&site.virt, &virtual_pods), read_pages(&site.host, &host_pods));
    began.elapsed()
}

/// The median of several tries, as the server's garbage collector falls into some.
async fn cost(server: &Server, work: impl AsyncFn()) -> Duration {
    let (cpu, mut costs) = (|| server.pids().map(cpu_time).sum::<Duration>(), Vec::new());
    for _ in 0..3 {
        let before = cpu();
        work().await;
        costs.push(cpu() - before);
    }
    percentile(50, costs)
}

pub async fn weigh(host: &Server, site: &Site, pods: usize, figures: &Figures) {
    if pods > WEIGHED_UP_TO {
        return;
    }
    let (api, path) = (&site.host, site.host_pods());
    let pages = read_pages(api, &path).await;
    let read_each = async |urls: &[String], encoding| {
        for url in urls {
            discard(read(api, url, encoding).await).await;
        }
    };
    let paged = cost(host, async || read_each(&pages, "identity").await).await;
    let compressed = cost(host, async || read_each(&pages, "gzip").await).await;
    let cached =
        cost(host, async || read_each(&[format!("{path}?resourceVersion=0")], "identity").await).await;
    // What a streaming list sends, but for its last bookmark. That needs a newer etcd.
    let stream_all = async || {
        let events = api.watch(&format!("{path}?"), "0").await.unwrap();
        assert_eq!(events.take(pods).count().await, pods);
    };
    let streamed = cost(host, stream_all).await;
    figures.record("the host's CPU for a list, gzip ÷ plain", Figure::Ratio(compressed, paged));
    figures.record("the same, streamed ÷ in pages from etcd", Figure::Ratio(streamed, paged));
    figures.record("the same, streamed ÷ from the watch cache", Figure::Ratio(streamed, cached));
}
