//! The gRPC services that vcluster calls.
//!
//! The messages are few and flat, so they are declared here and building needs no protoc.

use std::{
    future::ready,
    io::Write,
    net::{Ipv4Addr, TcpListener},
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use axum::{
    Router,
    extract::Request,
    routing::{MethodRouter, get, post},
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
    background,
    clients::Clients,
    config::PluginKeys,
    hooks::{Hooks, ReadOutcome},
    init::Init,
    install::{has_fallback, is_only_plugin},
    object::{HookError, NO_MANAGED_FIELDS, ReplyForm},
    surroundings::Surroundings,
    times,
    writer::Writer,
};
use crate::{
    client::PROBE_PATH,
    controller::task::now,
    report::{logging, serve::serve_behind_proxy},
    sync::{
        engine::PluginInfo,
        pod::{Json, Side},
        rate_limit::Rate,
    },
};

/// Nearly all of the 10 s that vcluster gives a hook. Stock vcluster waits for a slow write too.
const WRITE_PATIENCE: Duration = Duration::from_millis(9500);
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

/// What exists once vcluster has initialized the plugin.
struct Session {
    hooks: Hooks,
    clients: Clients,
    is_only_plugin: bool,
}

#[derive(Default)]
pub struct Plugin {
    session: OnceLock<Arc<Session>>,
    pub shutdown: Notify,
}

impl Plugin {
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

    async fn initialize(self: Arc<Self>, request: JsonMessage) -> Result<(), Status> {
        self.start(&request.json)?;
        // For the parent, since vcluster initializes a plugin only once.
        writeln!(std::io::stdout(), "{}", request.json.trim().replace('\n', " ")).ok();
        Ok(())
    }

    /// `init` holds kubeconfigs, so no error quotes it.
    pub fn start(&self, init: &str) -> Result<(), Status> {
        let init: Init = serde_json::from_str(init).map_err(|_| {
            Status::invalid_argument("pod-status-syncer: the configuration is not JSON with a port")
        })?;
        let (port, clients, keys) = (init.port, Clients::new(init), PluginKeys::from_environment());
        let site = clients.site.clone().unwrap_or_default();
        logging::name_vcluster(&site.vcluster);
        for problem in &keys.problems {
            tracing::error!(
                problem,
                "plugins.pod-status-syncer.config is bad; correct it in vcluster's values"
            );
        }
        let own_pod = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME")).unwrap_or_default();
        let info = PluginInfo {
            writes_in_step: clients.site.is_some(),
            fallback: has_fallback() && clients.site.is_some(),
            virtual_scheduler: site.virtual_scheduler,
        };
        let (surroundings, host_rate) =
            (Surroundings::new(keys.rules, &own_pod), Rate::new(keys.host_qps, keys.host_burst));
        let writer = Writer::new(info.fallback, surroundings, host_rate, fastrand::Rng::new());
        let hooks = Hooks::new(writer, site.may_label_nodes);
        let session = Arc::new(Session { hooks, clients, is_only_plugin: is_only_plugin() });
        if self.session.set(session.clone()).is_err() {
            return Ok(());
        }
        tokio::spawn(async move {
            background::run(&session.hooks, &session.clients, &own_pod, keys.custom_selector.as_deref())
                .await;
        });
        // vcluster forwards the probe before authentication. So the answer is a constant, and names nothing of the host.
        let probe = Router::new().route(PROBE_PATH, get(Json::of(&info).text().to_owned()));
        TcpListener::bind((Ipv4Addr::LOCALHOST, port))
            .and_then(|listener| serve_behind_proxy(listener, probe))
            .map_err(|error| {
                Status::internal(format!("pod-status-syncer: cannot listen on port {port}: {error}"))
            })
    }

    async fn mutate(self: Arc<Self>, request: MutateRequest) -> Result<MutateResponse, Status> {
        let ("v1", Ok(kind), Ok(hook), Some(session)) = (
            &*request.api_version,
            request.kind.parse::<Kind>(),
            request.hook.parse::<Hook>(),
            self.session.get(),
        ) else {
            return Ok(MutateResponse::default());
        };
        let repaired = times::repaired(&request.object);
        let json = repaired.as_deref().unwrap_or(&request.object);
        let form = ReplyForm::for_object(json, session.is_only_plugin && repaired.is_none());
        let (Session { hooks, clients, .. }, side) = (&**session, hook.side());
        let reply = match (kind, hook, &hooks.nodes) {
            (Kind::Pod, GetVirtual, _) => {
                while hooks.read_virtual(json, Instant::now()) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
                None
            }
            (Kind::Pod, GetPhysical, _) => {
                let ReadOutcome { reply, in_step } = hooks.read_host(json, form, now()).unwrap_or_default();
                if let Some(pair) = in_step {
                    let session = session.clone();
                    wait_for_write(async move { session.hooks.writer.in_step(pair, &session.clients).await })
                        .await;
                }
                reply
            }
            // An update of the status or of the rest of the pod: vcluster does not say which.
            (Kind::Pod, UpdateVirtual | UpdatePhysical, _) => {
                hooks.update(side, json, clients).await.map_err(|error| match error {
                    HookError::Malformed => Status::invalid_argument(error.to_string()),
                    HookError::Forgotten => Status::aborted(error.to_string()),
                })?
            }
            (Kind::Pod, DeleteVirtual | DeletePhysical, _) => {
                let (session, json) = (session.clone(), json.to_string());
                wait_for_write(async move { session.hooks.delete(side, &json, &session.clients).await })
                    .await;
                None
            }
            (Kind::Node, GetVirtual, Some(nodes)) => nodes.read(json, form, Instant::now()),
            (Kind::Node, UpdateVirtual, Some(nodes)) => {
                nodes.update(json);
                None
            }
            (Kind::Node, ..) => None,
        };
        let unchanged = match (form, kind, hook) {
            (ReplyForm::Whole, ..) => repaired,
            (_, Kind::Pod, GetVirtual | GetPhysical) => Some(NO_MANAGED_FIELDS.to_owned()),
            _ => Some("{}".to_owned()),
        };
        let reply = reply.or(unchanged);
        Ok(MutateResponse { mutated: reply.is_some(), object: reply.unwrap_or_default() })
    }

    /// vcluster asks for this after `Initialize`.
    fn registration(&self) -> JsonMessage {
        let on = |kind: Kind, types: &[Hook]| json!({"apiVersion": "v1", "kind": kind, "types": types});
        let mut hooks =
            vec![on(Kind::Pod, &[GetVirtual, GetPhysical, UpdateVirtual, UpdatePhysical, DeleteVirtual])];
        if self.session.get().is_some_and(|session| session.hooks.nodes.is_some()) {
            hooks.extend([on(Kind::Pod, &[DeletePhysical]), on(Kind::Node, &[GetVirtual, UpdateVirtual])]);
        }
        let interceptors =
            json!({"pod-status-syncer": [{"nonResourceURLs": [PROBE_PATH], "verbs": ["get"]}]});
        JsonMessage { json: json!({"clientHooks": hooks, "interceptors": interceptors}).to_string() }
    }
}

/// A write that outlasts the hook goes on, since a server gives up a request whose client has gone.
async fn wait_for_write(write: impl Future<Output = ()> + Send + 'static) {
    tokio::time::timeout(WRITE_PATIENCE, tokio::spawn(write)).await.ok();
}
