//! The one task that owns a controller: it feeds in the inputs and the time, and carries out the effects.

use std::{pin::pin, sync::Arc, time::Instant};

use futures::{
    FutureExt, StreamExt,
    future::LocalBoxFuture,
    stream::{FuturesUnordered, LocalBoxStream},
};
use k8s_openapi::{api::core::v1::Pod, jiff::Timestamp};
use tokio_stream::StreamMap;
use tracing::info;

use super::{Config, Controller, Effect, Input, WatchId};
use crate::{
    client::{Call, Cluster, Collection},
    report::{HEARTBEAT, Metrics, Publisher, Reporter, logging::apply_log_level},
    sync::{
        Now, PerSide, Scope, Side,
        watch::{Frame, PodWatch},
    },
};

/// The two clusters, and what is to be done with them.
pub struct Clusters {
    pub api: PerSide<Arc<Cluster>>,
    pub config: Config,
}

pub fn now() -> Now {
    Now { instant: Instant::now(), wall: Timestamp::now() }
}

impl Clusters {
    pub fn collection(&self, id: WatchId) -> Collection {
        let Config { vcluster, namespace, host_scopes, .. } = &self.config;
        match id {
            WatchId::Pods(PodWatch::Virtual) => Collection::of::<Pod>(&Scope::All),
            WatchId::Pods(PodWatch::Host(index)) => Collection::host_pods(&host_scopes[index], vcluster),
            WatchId::ControlPlane => {
                Collection::inside::<Pod>(namespace).labels(self.config.control_plane_selector())
            }
        }
    }

    /// The reply to a request. `None` for the effects that are no such request.
    async fn reply_to(&self, effect: Effect) -> Option<Input> {
        let Self { api, config } = self;
        let host = &api[Side::Host];
        let namespace = &config.namespace;
        Some(match effect {
            Effect::Write(write) => {
                let call = Call::patch_status(&write.target().id, write.patch()).within(write.deadline);
                let stored = api[write.side].fetch_pod(&call).await;
                Input::Written(write, stored)
            }
            Effect::Read(read) => {
                let found = api[read.side].get_pod(&read.pod.namespace, &read.pod.name).await;
                // Another pod of the same name counts as none.
                let pod = found.map(|pod| pod.filter(|pod| pod.id == read.pod));
                Input::Read(read, pod)
            }
            Effect::ReadClaim(read) => {
                let name = host.claim_virtual_name(&read.namespace, &read.name).await;
                Input::ClaimRead(read, name)
            }
            Effect::Probe(probe) => Input::Probed(probe, api[Side::Virtual].probe().await),
            Effect::ReadScale => Input::ScaleRead(
                host.replicas(namespace, &config.control_plane_workload()).await.unwrap_or_default(),
            ),
            Effect::Lease(request) => {
                let reply = host.lease(namespace, &config.vcluster, request).await;
                if let Ok(Some(lease)) = &reply {
                    apply_log_level(lease.log_level());
                }
                Input::Lease(reply)
            }
            Effect::Connect(..) | Effect::Report(_) | Effect::Exit => return None,
        })
    }

    /// Runs until `stop` completes and the queues are drained.
    pub async fn run(&self, metrics: Arc<Metrics>, stop: impl Future<Output = ()>) {
        let Self { api, config } = self;
        metrics.attach(api, &config.vcluster, &config.namespace);
        let reporter = Reporter::new(metrics);
        let host = &api[Side::Host];
        let namespace = &config.namespace;
        let identity = &config.identity;
        let publisher =
            config.status_resource.as_ref().map(|name| Publisher { host, namespace, name, identity });
        tokio::select! {
            () = self.drive_controller(&reporter, stop) => {}
            () = aside(reporter.run(&api[Side::Virtual], publisher)) => {}
        }
    }

    async fn drive_controller(&self, reporter: &Reporter, stop: impl Future<Output = ()>) {
        let mut controller = Controller::new(self.config.clone(), fastrand::u64(..), Instant::now());
        let mut requests = FuturesUnordered::<LocalBoxFuture<Option<Input>>>::new();
        let mut connections = StreamMap::<WatchId, LocalBoxStream<Frame>>::new();
        let mut reconcile_requests = reporter.requests.subscribe();
        let mut stop = pin!(stop.fuse());
        let mut timer = pin!(tokio::time::sleep(HEARTBEAT));
        let mut input = Input::Wake;
        let mut effects = Vec::new();
        loop {
            let now = now();
            let heartbeat_at = now.instant + HEARTBEAT;
            let wake_at =
                controller.handle(input, now, &mut effects).map_or(heartbeat_at, |at| at.min(heartbeat_at));
            reporter.metrics.observe(&controller.engine.queue_depths(), now.instant);
            reporter.leads.set(controller.leads(now.instant));
            for effect in effects.drain(..) {
                match effect {
                    Effect::Connect(id, request) => {
                        let frames = self.collection(id).connect(&self.api[id.side()], request);
                        connections.insert(id, frames.boxed_local());
                    }
                    Effect::Report(report) => reporter.report(report),
                    Effect::Exit => return,
                    request => requests.push(self.reply_to(request).boxed_local()),
                }
            }
            // Setting a timer costs a system call, so a timer that is early enough is left alone.
            if timer.is_elapsed() || wake_at < timer.deadline().into_std() {
                timer.as_mut().reset(wake_at.into());
            }
            // The connections' own tasks must get their turn, however much there is to do here.
            tokio::task::consume_budget().await;
            input = tokio::select! {
                Some(reply) = requests.next() => reply.unwrap_or(Input::Wake),
                Some((id, frame)) = connections.next() => Input::Frame(id, frame),
                () = tokio::task::yield_now(), if wake_at <= now.instant => Input::Wake,
                () = &mut timer => Input::Wake,
                Ok(()) = reconcile_requests.changed() => {
                    Input::ReconcileRequest(reconcile_requests.borrow_and_update().clone())
                }
                () = &mut stop => {
                    info!("draining");
                    Input::Stop
                }
            };
        }
    }
}

/// Polls `work` only when it is woken itself, and not with every change that shares its task.
pub async fn aside(work: impl Future<Output = ()>) {
    FuturesUnordered::from_iter([work]).next().await;
}
