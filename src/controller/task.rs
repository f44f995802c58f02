//! The one task that owns a replica: it feeds it inputs and the time, and carries out its effects.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{
    FutureExt, StreamExt,
    future::{LocalBoxFuture, join, join_all},
    stream::{FuturesUnordered, LocalBoxStream},
};
use k8s_openapi::jiff::Timestamp;
use tokio_stream::StreamMap;
use tracing::info;

use crate::{
    client::{Cluster, Scope, control_plane::Workload, lookout, watch::Collection},
    controller,
    controller::{Effect, Input, Machine, Replica, WatchId},
    fallback::Fallback,
    leadership,
    leadership::{Candidate, Identity, LastRules, lease_name},
    report::{Reporter, Subjects, metrics::Metrics},
    sync::{
        Now,
        plan::Rules,
        pod::{PerSide, Side},
        watch::{Frame, PodWatch},
    },
};

/// The loop shows this often that it is alive, even with nothing to do.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

/// The two clusters, and which of their pods and conditions are whose.
pub struct Clusters {
    pub api: PerSide<Cluster>,
    pub vcluster: String,
    /// vcluster's own, on the host.
    pub namespace: String,
    pub host_scopes: Vec<Scope>,
    pub rules: Rules,
}

impl Clusters {
    pub fn pods(&self, watch: PodWatch) -> Collection {
        match watch {
            PodWatch::Virtual => Scope::All.pods(None),
            PodWatch::Host(index) => self.host_scopes[index].host_pods_of(&self.vcluster),
        }
    }

    /// Runs for ever.
    pub async fn keep_clients_fresh(&self) {
        let watches = [PodWatch::Virtual, PodWatch::Host(0)];
        let clients = watches.map(|watch| self.api[watch.side()].keep_client_fresh(self.pods(watch).trial()));
        let secret = self.api[Side::Virtual].follow_own_secret(&self.api[Side::Host]);
        aside(join(join_all(clients), secret).map(drop)).await;
    }
}

pub struct Settings {
    /// It also says whether this is a daemon or the fallback.
    pub identity: Identity,
    pub rules_are_known: bool,
    pub sole_writer: bool,
    pub dry_run: bool,
    pub leader_elect: bool,
    /// Known to be on. A daemon learns that from the plugin instead.
    pub virtual_scheduler: bool,
    pub refresh_interval: Duration,
    pub workers: u16,
    pub host_rate: crate::sync::rate_limit::Rate,
    pub status_resource: Option<String>,
    /// Where the Lease and the PodStatusSync are.
    pub home_namespace: String,
    pub control_plane_scopes: Vec<Scope>,
    pub control_plane_selector: String,
    pub control_plane_workload: Workload,
}

pub fn now() -> Now {
    Now { instant: Instant::now(), wall: Timestamp::now() }
}

/// The requests and connections that are under way.
struct Network<'a> {
    clusters: &'a Clusters,
    settings: &'a Settings,
    lease: &'a str,
    requests: FuturesUnordered<LocalBoxFuture<'a, Input>>,
    connections: StreamMap<WatchId, LocalBoxStream<'a, Frame>>,
}

impl Network<'_> {
    /// Returns the effect if it is not a request.
    fn start(&mut self, effect: Effect) -> Option<Effect> {
        let Self { clusters: Clusters { api, host_scopes, .. }, settings, lease, .. } = *self;
        let request = match effect {
            Effect::Connect(id, request) => {
                let collection = match id {
                    WatchId::Pods(watch) => self.clusters.pods(watch),
                    WatchId::ControlPlane(index) => settings.control_plane_scopes[index]
                        .pods(Some(settings.control_plane_selector.clone())),
                    WatchId::Lookout(what) => {
                        lookout::collection(what, &settings.home_namespace, &self.clusters.vcluster)
                    }
                };
                self.connections.insert(id, api[id.side()].connect(&collection, request).boxed_local());
                return None;
            }
            Effect::Write(write) => async move {
                let stored =
                    api[write.side].patch_status(&write.target().id, write.patch(), write.deadline).await;
                Input::Written(write, stored.map(Box::new))
            }
            .boxed_local(),
            Effect::Read(read) => async move {
                let pod = api[read.side].get_pod(&read.pod).await;
                Input::Read(read, pod.map(|pod| pod.map(Box::new)))
            }
            .boxed_local(),
            Effect::ReadClaim(read) => async move {
                let name = api[Side::Host].claim_virtual_name(&read.namespace, &read.name).await;
                Input::ClaimRead(read, name)
            }
            .boxed_local(),
            Effect::Probe(question) => api[Side::Virtual]
                .probe_handover(question.uses_lease, host_scopes)
                .map(move |probe| Input::Probed(question, probe))
                .boxed_local(),
            Effect::ReadScale => api[Side::Host]
                .replicas(&settings.home_namespace, &settings.control_plane_workload)
                .map(|replicas| Input::Scale(replicas.unwrap_or_default()))
                .boxed_local(),
            Effect::HandBack => {
                api[Side::Virtual].hand_back(&settings.identity).map(Input::HandedBack).boxed_local()
            }
            Effect::Lease(request) => api[Side::Host]
                .lease(&settings.home_namespace, lease, request)
                .map(Input::Lease)
                .boxed_local(),
            Effect::Report(_) | Effect::Exit => return Some(effect),
        };
        self.requests.push(request);
        None
    }
}

fn machine(clusters: &Clusters, settings: &Settings, lease: &str) -> Box<dyn Machine> {
    let (identity, rules) = (settings.identity.clone(), clusters.rules.clone());
    let candidate =
        Candidate { lease: lease.to_owned(), identity, rules: LastRules::Known(rules.clone()), rival: None };
    let replica = controller::Settings {
        rules: settings.rules_are_known.then_some(rules),
        host_namespaces: clusters.host_scopes.len(),
        virtual_scheduler: settings.virtual_scheduler,
        replay_from: None,
        permission: leadership::Settings {
            control_plane_namespaces: (!settings.sole_writer).then_some(settings.control_plane_scopes.len()),
            dry_run: settings.dry_run,
            leader_elect: settings.leader_elect,
            candidate,
        },
        refresh_interval: settings.refresh_interval,
        workers: settings.workers,
        host_rate: settings.host_rate,
    };
    let (seed, now) = (fastrand::u64(..), Instant::now());
    if settings.identity.is_fallback() {
        Box::new(Fallback::new(replica, seed, now))
    } else {
        Box::new(Replica::new(replica, seed, now))
    }
}

/// Runs until `stop` completes and the queues are drained.
pub async fn run(
    clusters: &Clusters,
    settings: &Settings,
    metrics: Arc<Metrics>,
    stop: impl Future<Output = ()>,
) {
    let lease = lease_name(&clusters.vcluster);
    let mut replica = machine(clusters, settings, &lease);
    let last_contact = PerSide::new(|side| clusters.api[side].last_contact.clone());
    metrics.attach(&clusters.vcluster, &settings.home_namespace, &settings.identity, last_contact);
    let mut network = Network {
        clusters,
        settings,
        lease: &lease,
        requests: FuturesUnordered::new(),
        connections: StreamMap::new(),
    };
    let subjects = Subjects {
        api: &clusters.api,
        host_scopes: &clusters.host_scopes,
        identity: &settings.identity,
        control_plane_selector: &settings.control_plane_selector,
    };
    let reporter = Reporter::new(subjects, clusters.rules.clone(), metrics);
    let mut demands = reporter.demands();
    let mut stop = pin!(stop.fuse());

    let sync = async {
        let (mut input, mut effects) = (Input::Wake, Vec::new());
        let mut timer = pin!(tokio::time::sleep(HEARTBEAT));
        loop {
            let now = now();
            let wake_at = replica.handle(input, now, &mut effects);
            reporter.observe(replica.leads(now.instant), PerSide::new(|side| replica.queue_depth(side)), now);
            for effect in effects.drain(..) {
                match network.start(effect) {
                    Some(Effect::Report(news)) => reporter.tell(news),
                    Some(_) => return,
                    None => {}
                }
            }
            // Setting a timer costs a system call, so one that is early enough is left alone.
            if timer.is_elapsed() || wake_at < timer.deadline().into_std() {
                timer.as_mut().reset(wake_at.min(now.instant + HEARTBEAT).into());
            }
            // The connections' own tasks must get their turn, however much there is to do here.
            tokio::task::consume_budget().await;
            input = tokio::select! {
                Some(input) = network.requests.next() => input,
                Some((id, frame)) = network.connections.next() => Input::Frame(id, frame),
                () = tokio::task::yield_now(), if wake_at <= now.instant => Input::Wake,
                () = &mut timer => Input::Wake,
                Ok(()) = demands.changed() => Input::ReconcileRequest(demands.borrow_and_update().clone()),
                () = &mut stop => {
                    info!("draining");
                    Input::Stop
                }
            };
        }
    };
    tokio::select! {
        () = sync => {}
        () = aside(reporter.run(&settings.home_namespace, settings.status_resource.as_deref())) => {}
    }
}

/// Polls `work` only when it is woken itself, and not with every change that shares its task.
async fn aside(work: impl Future<Output = ()>) {
    FuturesUnordered::from_iter([work]).next().await;
}
