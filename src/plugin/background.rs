//! The plugin's tasks beside vcluster's hook calls. They watch vcluster's own pods, the Lease and the finished host
//! pods, and make the status writes that the hooks have put off.

use std::{
    ops::ControlFlow,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use tokio::time::{sleep, sleep_until};
use tracing::warn;

use super::{announce, clients::Clients, hooks::Hooks, surroundings::Surroundings, writer::Writer};
use crate::{
    client::{Cluster, Collection, control_plane_selector, follow_kubeconfig},
    controller::task::now,
    leadership::lease_name,
    report::{limits, logging::apply_log_level},
    sync::{
        Scope, Side, log,
        watch::{Event, Watcher},
    },
};

const MINUTE: Duration = Duration::from_secs(60);
const FINISHED: &str = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown";
const PODS_UNREADABLE: &str =
    "cannot watch vcluster's pods, so a replica without the plugin would go unnoticed";
const LEASE_UNREADABLE: &str = "cannot watch the Lease, so the plugin cannot know the rules, and copies no custom \
    condition; if it lacks rights, upgrade vcluster with the output of `pod-status-syncer plugin values -n NAMESPACE`";

/// The resource version that the watches of finished host pods have reached. If this process is replaced, `process`
/// passes the version to the next one, which then misses no final status.
pub static FINISHED_PODS_VERSION: AtomicU64 = AtomicU64::new(0);

/// Runs for ever, unless vcluster gave the plugin too little to work with.
pub async fn run(hooks: &Hooks, clients: &Clients, own_pod: String, custom_selector: Option<String>) {
    let (Some(site), Ok(host)) = (&clients.site, clients.cluster(Side::Host).await) else {
        return warn!(
            "the plugin writes no status: vcluster gave no name, namespace or credentials; use a supported release"
        );
    };
    let control_plane = Collection::inside::<Pod>(&site.namespace)
        .labels(control_plane_selector(&site.vcluster, custom_selector.as_deref()));
    let lease = Collection::inside::<Lease>(&site.namespace).named(&lease_name(&site.vcluster));
    let writer = &hooks.writer;
    let finished_pods = |scope| watch_finished_pods(writer, host, scope, &site.vcluster);
    tokio::join!(
        watch(writer, host, &control_plane, PODS_UNREADABLE, Surroundings::control_plane_watched),
        watch(writer, host, &lease, LEASE_UNREADABLE, |surroundings, event| {
            surroundings.lease_watched(event, Instant::now());
            apply_log_level(surroundings.lease().and_then(|lease| lease.log_level()));
        }),
        join_all(site.host_scopes.iter().map(finished_pods)),
        follow_kubeconfig(host, control_plane.clone()),
        // Tells daemons and commands the plugin's rules, on the Lease.
        announce::run(writer, host, site, &own_pod),
        make_due_writes(writer, clients),
        each_minute(hooks, clients),
    );
}

async fn each_minute(Hooks { writer, nodes, .. }: &Hooks, clients: &Clients) {
    loop {
        sleep(MINUTE).await;
        writer.backlog.lock().end_minute();
        // A daemon does this at each refresh: it logs what the log's limits have left out.
        limits::sweep();
        if let Some(nodes) = nodes {
            nodes.check_labelled_nodes(clients).await;
        }
    }
}

async fn make_due_writes(writer: &Writer, clients: &Clients) {
    let mut turns = FuturesUnordered::new();
    loop {
        let now = Instant::now();
        let due = std::iter::from_fn(|| writer.backlog.lock().take_due(now));
        turns.extend(due.map(|turn| writer.catch_up(turn, clients)));
        let next = writer.backlog.lock().next_due(now).unwrap_or(now + MINUTE);
        tokio::select! {
            Some(()) = turns.next() => {}
            () = writer.backlog_changed.notified() => {}
            () = sleep_until(next.into()) => {}
        }
    }
}

async fn watch(
    writer: &Writer,
    host: &Cluster,
    collection: &Collection,
    warning: &'static str,
    apply: fn(&mut Surroundings, &Event),
) {
    let sink = |event: Event| {
        if let Event::Interrupted(Some(error)) = event {
            log::failed(error, warning);
        }
        apply(&mut writer.surroundings.lock(), &event);
        writer.apply_policy(now());
        ControlFlow::Continue(())
    };
    collection.follow(host, sink).await
}

async fn watch_finished_pods(writer: &Writer, host: &Cluster, scope: &Scope, vcluster: &str) {
    let mut watcher = Watcher::of_host_pods(fastrand::Rng::new());
    if let former @ 1.. = FINISHED_PODS_VERSION.load(Relaxed) {
        watcher.resume_from(former);
    }
    let reached = |version| FINISHED_PODS_VERSION.store(version, Relaxed);
    let sink = |event: Event| {
        writer.finished_pod_watched(scope.name(), &event, Instant::now());
        ControlFlow::Continue(())
    };
    Collection::host_pods(scope, vcluster).fields(FINISHED).follow_with(watcher, host, reached, sink).await
}
