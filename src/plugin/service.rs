//! The gRPC services that vcluster calls.
//!
//! The messages are few and flat, so they are declared here and building needs no protoc.

use std::{
    future::ready,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use axum::{
    extract::Request,
    routing::{MethodRouter, post},
};
use futures::TryFutureExt;
use prost::Message;
use serde_json::json;
use tokio::sync::Notify;
use tonic::{Response, Status, server::Grpc, service::Routes};
use tonic_health::ServingStatus;
use tonic_prost::ProstCodec;
use tracing::{error, warn};

use super::{
    config,
    hooks::{HOOKS, Hook, Hooks},
    init::{Credentials, Init},
    install::{has_fallback, is_only_plugin},
    memory::Version,
    object::HookError,
    probe::serve_probe,
    servers::{Clients, Server},
    spare::{Post, Succession},
    supervisor::{Child, Launch, supervise},
    times,
    turns::Turns,
};
use crate::{
    client::{handover::PROBE_PATH, values::Site},
    leadership::Identity,
    sync::pod::Side,
};

/// How often the final statuses are looked through for those that are due.
const DELIVERY_POLL: Duration = Duration::from_millis(200);
/// etcd holds 1.5 MiB of protobuf, which JSON escapes can make six times as long.
const LARGEST_MESSAGE: usize = 32 << 20;

/// The request of `Initialize`, and the response of `GetPluginConfig`.
#[derive(Message)]
struct Config {
    #[prost(string, tag = "1")]
    json: String,
}

#[derive(Message)]
struct MutateRequest {
    #[prost(string, tag = "1")]
    api_version: String,
    #[prost(string, tag = "2")]
    kind: String,
    #[prost(string, tag = "3")]
    object: String,
    #[prost(string, tag = "4")]
    hook: String,
}

#[derive(Message)]
struct MutateResponse {
    #[prost(string, tag = "1")]
    object: String,
    #[prost(bool, tag = "2")]
    mutated: bool,
}

pub struct Plugin {
    post: Post,
    hooks: Hooks,
    turns: Turns,
    clients: OnceLock<Clients>,
    pub shutdown: Notify,
}

impl Plugin {
    pub fn new(post: Post) -> Arc<Self> {
        let (turns, clients, shutdown) = Default::default();
        Arc::new(Self { post, hooks: Hooks::new(is_only_plugin()), turns, clients, shutdown })
    }

    pub async fn routes(self: &Arc<Self>) -> Routes {
        let (reporter, health) = tonic_health::server::health_reporter();
        reporter.set_service_status("plugin", ServingStatus::Serving).await;
        let shut_down = |plugin: Arc<Self>, ()| {
            plugin.shutdown.notify_one();
            ready(Ok(()))
        };
        Routes::new(health)
            .into_axum_router()
            .route("/pluginv2.Plugin/Initialize", self.unary(Self::initialize))
            .route("/pluginv2.Plugin/GetPluginConfig", self.unary(|_, ()| ready(Ok(registration()))))
            .route("/pluginv2.Plugin/SetLeader", self.unary(|_, ()| ready(Ok(()))))
            .route("/pluginv2.Plugin/Mutate", self.unary(Self::mutate))
            .route("/plugin.GRPCController/Shutdown", self.unary(shut_down))
            .into()
    }

    fn unary<In, Out, Reply>(self: &Arc<Self>, handle: fn(Arc<Self>, In) -> Reply) -> MethodRouter
    where
        In: Message + Default + 'static,
        Out: Message + 'static,
        Reply: Future<Output = Result<Out, Status>> + Send + 'static,
    {
        let plugin = self.clone();
        post(move |request: Request| async move {
            let service = tower::service_fn(|request: tonic::Request<In>| {
                handle(plugin.clone(), request.into_inner()).map_ok(Response::new)
            });
            let mut grpc =
                Grpc::new(ProstCodec::<Out, In>::default()).max_decoding_message_size(LARGEST_MESSAGE);
            grpc.unary(service, request).await
        })
    }

    /// The configuration also holds kubeconfigs, so no error quotes it.
    async fn initialize(self: Arc<Self>, config: Config) -> Result<(), Status> {
        let init: Init = serde_json::from_str(&config.json).map_err(|_| {
            Status::invalid_argument("pod-status-syncer: the configuration is not JSON with a port")
        })?;
        self.start(init).map_err(Status::internal)
    }

    /// vcluster initializes a plugin once. A spare that takes over calls this itself.
    pub fn start(self: &Arc<Self>, init: Init) -> Result<(), String> {
        let (Init { port, credentials, .. }, site) = (&init, init.site());
        if self.clients.set(Clients::new(credentials, site.clone())).is_err() {
            return Ok(());
        }
        tokio::spawn(self.clone().deliver_final_statuses());
        tokio::spawn(supervise(Child::Spare(Succession { post: self.post.clone(), init: init.clone() })));
        let launch = has_fallback().then(|| launch(site.clone(), credentials)).flatten();
        let host = launch.as_ref().and_then(|_| Server::new(credentials, Side::Host));
        if let Some(launch) = launch {
            start_fallback(launch);
        }
        serve_probe(*port, site, host)
            .map_err(|error| format!("pod-status-syncer: cannot listen on port {port}: {error}"))
    }

    async fn deliver_final_statuses(self: Arc<Self>) {
        let (Some(clients), mut rng) = (self.clients.get(), fastrand::Rng::new()) else { return };
        loop {
            tokio::time::sleep(DELIVERY_POLL).await;
            self.hooks.final_statuses.deliver_due(clients, Instant::now(), &mut rng).await;
            self.hooks.forget_old_holds(Instant::now());
        }
    }

    async fn mutate(self: Arc<Self>, request: MutateRequest) -> Result<MutateResponse, Status> {
        let hook = HOOKS.into_iter().find(|(name, _)| *name == request.hook);
        let (Some((_, hook)), "v1", "Pod") = (hook, &*request.api_version, &*request.kind) else {
            return Ok(MutateResponse::default());
        };
        let uninitialized = Clients::default();
        let (json, clients) = (&request.object, self.clients.get().unwrap_or(&uninitialized));
        let reply = match hook {
            Hook::Get(side) => self.read(side, json).await,
            Hook::Update(side) => {
                self.hooks.update(side, json, clients).await.map_err(|error| match error {
                    HookError::Malformed => Status::invalid_argument(error.to_string()),
                    HookError::Forgotten => Status::aborted(error.to_string()),
                })?
            }
            Hook::DeleteVirtual => {
                let verdict = self.hooks.delete_virtual(json, clients, Instant::now()).await;
                verdict.map_err(|hold| Status::aborted(hold.to_string()))?;
                times::repair(json)
            }
        };
        // vcluster decodes the reply over its pod, or else all that it sent, which costs it far more.
        let reply = reply.or_else(|| self.hooks.is_alone.then(|| "{}".to_owned()));
        Ok(MutateResponse { mutated: reply.is_some(), object: reply.unwrap_or_default() })
    }

    async fn read(&self, side: Side, json: &str) -> Option<String> {
        if side == Side::Virtual
            && let Some(version) = Version::of_virtual_pod(json)
        {
            self.turns.take(&version).await;
        }
        let shown = self.hooks.read(side, json, Instant::now());
        if let Some(virtual_pod) = shown.virtual_pod {
            self.turns.close(&virtual_pod.uid);
        }
        shown.reply
    }
}

fn registration() -> Config {
    let config = json!({
        "clientHooks": [{"apiVersion": "v1", "kind": "Pod", "types": HOOKS.map(|(name, _)| name)}],
        "interceptors": {"pod-status-syncer": [{"nonResourceURLs": [PROBE_PATH], "verbs": ["get"]}]},
    });
    Config { json: config.to_string() }
}

/// Whatever is wrong here, vcluster goes on.
fn launch(site: Option<Site>, credentials: &Credentials) -> Option<Launch> {
    match site.filter(|_| Side::BOTH.into_iter().all(|side| credentials.source(side).is_some())) {
        None => error!(
            "the fallback is off: vcluster gave no name, namespace or credentials; use a supported release"
        ),
        Some(site) if site.host_scopes.is_empty() => {
            warn!("the fallback is off: this vcluster runs no pods on the host; remove the plugin");
        }
        Some(site) => {
            let pod = ["POD_NAME", "HOSTNAME"].into_iter().find_map(|name| std::env::var(name).ok());
            let identity = Identity::fallback(pod.as_ref().unwrap_or(&site.vcluster), fastrand::u64(..));
            return Some(Launch { identity, site, credentials: credentials.clone() });
        }
    }
    None
}

fn start_fallback(launch: Launch) {
    let config = config::Config::from_environment();
    for problem in &config.problems {
        error!(problem, "plugins.pod-status-syncer.config is bad; correct it in vcluster's values");
    }
    if config.has_bad_rule {
        warn!(
            "the rules in that config cannot be read, so the fallback copies no custom condition unless it has a daemon's rules"
        );
    }
    tokio::spawn(supervise(Child::Fallback { launch, memory_limit: config.memory_limit() }));
}
