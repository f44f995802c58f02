//! The gRPC services that vcluster calls.
//!
//! The messages are few and flat, so they are declared here and building needs no protoc.

use std::{
    future::ready,
    sync::{Arc, OnceLock},
};

use axum::{
    extract::Request,
    routing::{MethodRouter, post},
};
use futures::TryFutureExt;
use parking_lot::Mutex;
use prost::Message;
use serde_json::json;
use tokio::sync::Notify;
use tonic::{Response, Status, server::Grpc, service::Routes};
use tonic_health::ServingStatus;
use tonic_prost::ProstCodec;
use tracing::{error, warn};

use super::{
    config,
    hooks::{self, HOOKS, Hook},
    init::{Credentials, Init},
    install::{has_fallback, is_only_plugin},
    memory::{Memory, Version},
    object::{HookError, Object},
    probe::serve_probe,
    servers::Server,
    supervisor::{Launch, supervise},
    turns::Turns,
};
use crate::{
    cluster::{handover::PROBE_PATH, values::Site},
    permission::Identity,
    pod::{PerSide, Side},
};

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

#[derive(Default)]
pub struct Plugin {
    /// No other plugin gets our reply, and none has changed the pod before us.
    is_alone: bool,
    memory: Mutex<Memory>,
    turns: Turns,
    servers: OnceLock<Option<PerSide<Server>>>,
    probe_port: Mutex<Option<u16>>,
    pub shutdown: Notify,
}

impl Plugin {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { is_alone: is_only_plugin(), ..Self::default() })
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
        let (Init { port, credentials, .. }, site) = (&init, init.site());
        let mut serving = self.probe_port.lock();
        if *serving == Some(*port) {
            return Ok(());
        }
        let launch = has_fallback().then(|| launch(site.clone(), credentials)).flatten();
        serve_probe(*port, site, launch.as_ref().and_then(|_| Server::new(credentials, Side::Host)))
            .map_err(|error| {
                Status::internal(format!("pod-status-syncer: cannot listen on port {port}: {error}"))
            })?;
        if let (None, Some(launch)) = (serving.replace(*port), launch) {
            start_fallback(launch);
        }
        let [virtual_server, host] = Side::BOTH.map(|side| Server::new(credentials, side));
        self.servers.get_or_init(|| Some(PerSide::of(virtual_server?, host?)));
        Ok(())
    }

    async fn mutate(self: Arc<Self>, request: MutateRequest) -> Result<MutateResponse, Status> {
        let hook =
            Hook::named(&request.hook).filter(|_| request.api_version == "v1" && request.kind == "Pod");
        let Some(hook) = hook else { return Ok(MutateResponse::default()) };
        let reply = match hook {
            Hook::Get(side) => self.read(side, &request.object).await,
            Hook::Update(side) => self.update(side, &request.object).await,
        };
        match reply {
            Ok(object) => {
                // vcluster decodes the reply over its pod, or else all that it sent, which costs it far more.
                let object = object.or_else(|| self.is_alone.then(|| "{}".to_owned()));
                Ok(MutateResponse { mutated: object.is_some(), object: object.unwrap_or_default() })
            }
            Err(error @ HookError::Malformed) => Err(Status::invalid_argument(error.to_string())),
            Err(error @ HookError::Forgotten) => Err(Status::aborted(error.to_string())),
        }
    }

    async fn read(&self, side: Side, json: &str) -> Result<Option<String>, HookError> {
        if side == Side::Virtual
            && let Some(version) = Version::of_virtual_pod(json)
        {
            self.turns.take(&version).await;
            // At each change of a pod, vcluster's node syncer reads all the others on that node.
            if self.memory.lock().read_again(&version) {
                return Ok(None);
            }
        }
        let Some(pod) = Object::parse(json)? else { return Ok(None) };
        if let (Side::Host, Some(virtual_pod)) = (side, &pod.belongs_to) {
            self.turns.close(&virtual_pod.uid);
        }
        let reply = |shown| match self.is_alone {
            true => pod.short_reply(shown),
            false => pod.reply(shown, &pod.resource_version),
        };
        hooks::read(&mut self.memory.lock(), side, &pod).map(reply).transpose()
    }

    async fn update(&self, side: Side, json: &str) -> Result<Option<String>, HookError> {
        let Some(pod) = Object::parse(json)? else { return Ok(None) };
        let stored = match self.servers.get().and_then(Option::as_ref) {
            Some(servers) => servers[side].read_pod(&pod.id).await,
            None => None,
        };
        let stored = stored.as_deref().and_then(|json| Object::parse(str::from_utf8(json).ok()?).ok()?);
        hooks::update(&mut self.memory.lock(), side, &pod, stored.as_ref())
    }
}

fn registration() -> Config {
    let config = json!({
        "clientHooks": [{"apiVersion": "v1", "kind": "Pod", "types": HOOKS}],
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
    let (config, problem) = config::Config::from_environment();
    if let Some(problem) = problem {
        error!(
            problem,
            "plugins.pod-status-syncer.config is bad; correct it in vcluster's values. Until then the fallback \
             copies no custom condition, unless it has a daemon's rules"
        );
    }
    tokio::spawn(supervise(launch, config.memory_limit()));
}
