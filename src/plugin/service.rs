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
use serde::Serialize;
use serde_json::json;
use tokio::sync::Notify;
use tonic::{Response, Status, server::Grpc, service::Routes};
use tonic_health::ServingStatus;
use tonic_prost::ProstCodec;

use self::Hook::*;
use super::{
    fallback,
    hooks::Hooks,
    init::Init,
    install::{has_fallback, is_only_plugin},
    memory::PodVersion,
    nodes::Nodes,
    object::{HookError, NO_MANAGED_FIELDS},
    probe::serve_probe,
    servers::Clients,
    spare::{Endpoint, Succession},
    supervisor::{Child, supervise},
    times,
    turns::Turns,
};
use crate::{client::PROBE_PATH, leadership::PluginInfo, report::logging, sync::pod::Side};

/// How often the final statuses are looked through for those that are due.
const DELIVERY_POLL: Duration = Duration::from_millis(200);
const NODE_CHECK_POLL: Duration = Duration::from_secs(1);
/// etcd holds 1.5 MiB of protobuf, which JSON escapes can make six times as long.
const LARGEST_MESSAGE: usize = 32 << 20;

#[derive(Clone, Copy, Serialize, strum::EnumString)]
enum Kind {
    Pod,
    Node,
}

/// Named as vcluster names them. "Physical" is the host.
#[derive(Clone, Copy, Serialize, strum::EnumString)]
enum Hook {
    GetVirtual,
    GetPhysical,
    UpdateVirtual,
    UpdatePhysical,
    DeleteVirtual,
    DeletePhysical,
}

impl Hook {
    fn side(self) -> Side {
        match self {
            GetVirtual | UpdateVirtual | DeleteVirtual => Side::Virtual,
            GetPhysical | UpdatePhysical | DeletePhysical => Side::Host,
        }
    }
}

/// The request of `Initialize`, and the response of `GetPluginConfig`.
#[derive(Message)]
struct JsonMessage {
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
    endpoint: Endpoint,
    hooks: Hooks,
    turns: Turns,
    clients: OnceLock<Clients>,
    pub shutdown: Notify,
}

impl Plugin {
    pub fn new(endpoint: Endpoint) -> Arc<Self> {
        let (turns, clients, shutdown) = Default::default();
        Arc::new(Self { endpoint, hooks: Hooks::new(is_only_plugin()), turns, clients, shutdown })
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
            .route(
                "/pluginv2.Plugin/GetPluginConfig",
                self.unary(|plugin, ()| ready(Ok(plugin.registration()))),
            )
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

    /// The request holds kubeconfigs, so no error quotes it.
    async fn initialize(self: Arc<Self>, request: JsonMessage) -> Result<(), Status> {
        let init: Init = serde_json::from_str(&request.json).map_err(|_| {
            Status::invalid_argument("pod-status-syncer: the configuration is not JSON with a port")
        })?;
        self.start(init).map_err(Status::internal)
    }

    /// vcluster initializes a plugin once. A spare that takes over calls this itself.
    pub fn start(self: &Arc<Self>, init: Init) -> Result<(), String> {
        let site = init.site();
        if let Some(site) = &site {
            logging::name_vcluster(&site.vcluster);
        }
        if self.clients.set(Clients::new(init.credentials.clone(), site.clone())).is_err() {
            return Ok(());
        }
        if let Some(side) = init.values().and_then(|values| values.node_read_before_pod_list()) {
            self.hooks.nodes.get_or_init(|| Nodes::new(side));
        }
        let own_pod = ["POD_NAME", "HOSTNAME"].into_iter().find_map(|name| std::env::var(name).ok());
        let own_pod = own_pod.unwrap_or_else(|| "vcluster".to_owned());
        let info = PluginInfo {
            virtual_scheduler: site.as_ref().is_some_and(|site| site.virtual_scheduler),
            fallback: has_fallback() && fallback::start(site, &init.credentials, &own_pod),
        };
        tokio::spawn(self.clone().work_in_background(own_pod));
        let port = init.port;
        tokio::spawn(supervise(Child::Spare(Succession { endpoint: self.endpoint.clone(), init })));
        serve_probe(port, info)
            .map_err(|error| format!("pod-status-syncer: cannot listen on port {port}: {error}"))
    }

    /// Runs for ever.
    async fn work_in_background(self: Arc<Self>, own_pod: String) {
        let Some(clients) = self.clients.get() else { return };
        let deliver_final_statuses = async {
            let mut rng = fastrand::Rng::new();
            loop {
                tokio::time::sleep(DELIVERY_POLL).await;
                self.hooks.final_statuses.deliver_due(clients, Instant::now(), &mut rng).await;
                self.hooks.forget_old_holds(Instant::now());
            }
        };
        let check_nodes = async {
            while let Some(nodes) = self.hooks.nodes.get() {
                tokio::time::sleep(NODE_CHECK_POLL).await;
                nodes.check_due(clients, Instant::now()).await;
            }
        };
        tokio::join!(clients.announce_host_namespaces(&own_pod), deliver_final_statuses, check_nodes);
    }

    async fn mutate(self: Arc<Self>, request: MutateRequest) -> Result<MutateResponse, Status> {
        let ("v1", Ok(kind), Ok(hook)) =
            (&*request.api_version, request.kind.parse::<Kind>(), request.hook.parse::<Hook>())
        else {
            return Ok(MutateResponse::default());
        };
        let uninitialized = Clients::default();
        let clients = self.clients.get().unwrap_or(&uninitialized);
        let (json, side, now) = (&request.object, hook.side(), Instant::now());
        let reply = match (kind, hook, self.hooks.nodes.get()) {
            (Kind::Pod, GetVirtual | GetPhysical, _) => self.read(side, json).await,
            // An update of the status or of the rest of the pod: vcluster does not say which.
            (Kind::Pod, UpdateVirtual | UpdatePhysical, _) => {
                self.hooks.update(side, json, clients).await.map_err(|error| match error {
                    HookError::Malformed => Status::invalid_argument(error.to_string()),
                    HookError::Forgotten => Status::aborted(error.to_string()),
                })?
            }
            (Kind::Pod, DeleteVirtual | DeletePhysical, _) => {
                if side == Side::Virtual {
                    let verdict = self.hooks.delete_virtual(json, clients, now).await;
                    verdict.map_err(|hold| Status::aborted(hold.to_string()))?;
                }
                self.hooks.before_deletion(side, json, now);
                times::repair(json)
            }
            (Kind::Node, GetVirtual | GetPhysical, Some(nodes)) => {
                let repaired = times::repair(json);
                let may_omit_unchanged = repaired.is_none() && self.hooks.is_alone;
                let json = repaired.as_deref().unwrap_or(json);
                nodes.read(side, json, may_omit_unchanged, clients, now).await.or(repaired)
            }
            (Kind::Node, UpdateVirtual, Some(nodes)) => {
                nodes.update(json);
                times::repair(json)
            }
            (Kind::Node, ..) => return Ok(MutateResponse::default()),
        };
        // vcluster decodes the reply over its pod. With no reply it decodes the whole pod again, which costs far more.
        let reply = reply.or_else(|| self.hooks.is_alone.then(|| "{}".to_owned()));
        Ok(MutateResponse { mutated: reply.is_some(), object: reply.unwrap_or_default() })
    }

    async fn read(&self, side: Side, json: &str) -> Option<String> {
        if side == Side::Virtual
            && let Some(version) = PodVersion::of_virtual_pod(json)
        {
            self.turns.take(&version).await;
        }
        let shown = self.hooks.read(side, json, Instant::now());
        if let Some(virtual_pod) = shown.virtual_pod {
            self.turns.close(&virtual_pod.uid);
        }
        shown.reply.or_else(|| self.hooks.is_alone.then(|| format!("{{{NO_MANAGED_FIELDS}}}")))
    }

    /// vcluster asks for this after `Initialize`.
    fn registration(&self) -> JsonMessage {
        let on = |kind: Kind, types: &[Hook]| json!({"apiVersion": "v1", "kind": kind, "types": types});
        let mut hooks =
            vec![on(Kind::Pod, &[GetVirtual, GetPhysical, UpdateVirtual, UpdatePhysical, DeleteVirtual])];
        if let Some(nodes) = self.hooks.nodes.get() {
            hooks.push(on(Kind::Pod, &[DeletePhysical]));
            hooks.push(match nodes.labelled_side {
                Side::Virtual => on(Kind::Node, &[GetVirtual, UpdateVirtual]),
                Side::Host => on(Kind::Node, &[GetVirtual, UpdateVirtual, GetPhysical]),
            });
        }
        let interceptors =
            json!({"pod-status-syncer": [{"nonResourceURLs": [PROBE_PATH], "verbs": ["get"]}]});
        JsonMessage { json: json!({"clientHooks": hooks, "interceptors": interceptors}).to_string() }
    }
}
