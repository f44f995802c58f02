//! What the plugin does between vcluster's calls: three small watches, the turns of its backlog, and a round a minute.

use std::{
    ops::ControlFlow,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::join_all, stream::FuturesUnordered};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::Pod};
use serde_json::json;
use tokio::time::{sleep, sleep_until};
use tracing::{info, warn};

use super::{clients::Clients, hooks::Hooks, writer::Writer};
use crate::{
    client::{Cluster, Collection, control_plane_selector, values::Site},
    controller::task::now,
    leadership::{HOST_NAMESPACES, lease_name},
    report::set_level,
    sync::{
        Scope, Verb,
        pod::{Json, Side},
        retry,
        watch::{Event, Watcher},
    },
};

const ROUND: Duration = Duration::from_secs(60);
const FINISHED: &str = "status.phase!=Pending,status.phase!=Running,status.phase!=Unknown";
const LEASE_UNREADABLE: &str = "cannot watch the Lease, so the plugin cannot know the rules, and copies no custom \
    condition; if it lacks rights, upgrade vcluster with the output of `pod-status-syncer plugin values -n NAMESPACE`";

/// Runs for ever.
pub async fn run(hooks: &Hooks, clients: &Clients, own_pod: &str, custom_selector: Option<&str>) {
    let writer = &hooks.writer;
    let (Some(site), Ok(host)) = (&clients.site, clients.cluster(Side::Host).await) else {
        return warn!(
            "the plugin writes no status: vcluster gave no name, namespace or credentials; use a supported release"
        );
    };
    let round = async {
        loop {
            sleep(ROUND).await;
            writer.backlog.lock().forget_old_pods(Instant::now());
            writer.log.repeats.sweep();
            writer.log.stories.sweep();
            if let Some(nodes) = &hooks.nodes {
                nodes.check_all(clients).await;
            }
        }
    };
    let control_plane = Collection::inside::<Pod>(&site.namespace)
        .labels(control_plane_selector(&site.vcluster, custom_selector));
    let watch_control_plane = host.follow(&control_plane, |event| {
        if let Event::Interrupted(Some(error)) = event {
            writer.log.repeats.warn(
                error,
                "cannot watch vcluster's pods, so a replica without the plugin would go unnoticed",
            );
        }
        writer.surroundings.lock().control_plane_watched(&event);
        writer.follow_policy(now());
        ControlFlow::<()>::Continue(())
    });
    tokio::join!(
        watch_control_plane,
        watch_lease(writer, host, site),
        join_all(site.host_scopes.iter().map(|scope| watch_finished_pods(
            writer,
            host,
            scope,
            &site.vcluster
        ))),
        host.follow_kubeconfig(control_plane.clone()),
        announce_host_namespaces(clients, site, own_pod),
        take_turns(writer, clients),
        round,
    );
}

async fn take_turns(writer: &Writer, clients: &Clients) {
    let mut turns = FuturesUnordered::new();
    loop {
        let now = Instant::now();
        turns.extend(
            std::iter::from_fn(|| writer.backlog.lock().take_due(now))
                .map(|turn| writer.catch_up(turn, clients)),
        );
        let next = writer.backlog.lock().next_due(now).unwrap_or(now + ROUND);
        tokio::select! {
            Some(()) = turns.next() => {}
            () = writer.noted.notified() => {}
            () = sleep_until(next.into()) => {}
        }
    }
}

async fn watch_lease(writer: &Writer, host: &Cluster, site: &Site) {
    let lease = Collection::inside::<Lease>(&site.namespace).named(&lease_name(&site.vcluster));
    let (mut logged_rules, mut log_level) = (None, None);
    let sink = |event: Event| {
        if let Event::Interrupted(Some(error)) = event {
            writer.log.repeats.warn(error, LEASE_UNREADABLE);
        }
        let mut surroundings = writer.surroundings.lock();
        surroundings.lease_watched(&event, Instant::now());
        let level = surroundings.lease().and_then(|lease| lease.log_level());
        if level != log_level.as_deref() {
            log_level = level.map(str::to_owned);
            set_level(level);
        }
        if matches!(event, Event::Connected(_) | Event::Changed(_) | Event::Deleted(_)) {
            let (rules, from) = surroundings.rules();
            match (logged_rules.replace(rules.cloned()).is_some_and(|logged| logged.as_ref() == rules), rules)
            {
                (true, _) => {}
                (false, Some(rules)) => {
                    info!(event = "rules", rules = %Json::of(rules).text(), from, "these rules are in force")
                }
                (false, None) => {
                    warn!(from, "the rules cannot be read, so the plugin copies no custom condition")
                }
            }
        }
        drop(surroundings);
        writer.follow_policy(now());
        ControlFlow::<()>::Continue(())
    };
    host.follow(&lease, sink).await;
}

async fn watch_finished_pods(writer: &Writer, host: &Cluster, scope: &Scope, vcluster: &str) {
    let sink = |event: Event| {
        writer.finished_pod_watched(scope.name(), &event, Instant::now());
        ControlFlow::<()>::Continue(())
    };
    let finished = Collection::host_pods(scope, vcluster).fields(FINISHED);
    host.follow_with(Watcher::of_host_pods(fastrand::Rng::new()), &finished, sink).await;
}

/// With namespace sync, tells daemons where the host pods are, in a place that only the host's side can read.
async fn announce_host_namespaces(clients: &Clients, site: &Site, own_pod: &str) {
    let names: Vec<_> = site.host_scopes.iter().map(Scope::name).collect();
    if names.iter().all(|name| *name == site.namespace) {
        return;
    }
    let metadata = json!({"name": own_pod, "annotations": {HOST_NAMESPACES: names.join(",")}});
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata});
    let call = Collection::inside::<Pod>(&site.namespace).call(Verb::Apply, own_pod).with(&pod);
    for failures in 0.. {
        let Err(error) = clients.send(Side::Host, &call).await else { return };
        if failures == 0 {
            warn!(%error, "cannot annotate vcluster's pod, so no daemon would notice a namespace that it misses");
        }
        sleep(retry::POD.delay(failures, &mut fastrand::Rng::new())).await;
    }
}
