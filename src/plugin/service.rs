//! The gRPC services that vcluster calls.
//!
//! The messages are few and flat, so they are declared here and building needs no protoc.

use std::{
    io::Write,
    net::{Ipv4Addr, TcpListener},
    sync::OnceLock,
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
use tonic::{Response, Status, server::Grpc, service::Routes};
use tonic_health::ServingStatus;
use tonic_prost::ProstCodec;
use tracing::error;

use self::Hook::*;
use super::{
    background,
    clients::{Clients, Init},
    config::PluginKeys,
    hooks::{Hooks, ReadOutcome},
    install::{has_fallback, is_only_plugin},
    object::{HookError, NO_MANAGED_FIELDS, ReplyForm},
    surroundings::Surroundings,
    times,
    writer::{WRITE_PATIENCE, Writer},
};
use crate::{
    client::PROBE_PATH,
    controller::task::now,
    leadership::RecordedRules,
    report::{logging, serve::serve_behind_proxy},
    sync::{Json, Rules, Side, engine::PluginInfo, rate_limit::Rate},
};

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

static SESSION: OnceLock<Session> = OnceLock::new();

pub async fn routes() -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_service_status("plugin", ServingStatus::Serving).await;
    Routes::new(health)
        .into_axum_router()
        .route("/pluginv2.Plugin/Initialize", unary(initialize))
        .route("/pluginv2.Plugin/GetPluginConfig", unary(registration))
        .route("/pluginv2.Plugin/SetLeader", unary(|()| async { Ok(()) }))
        .route("/pluginv2.Plugin/Mutate", unary(mutate))
        .route("/plugin.GRPCController/Shutdown", unary::<(), (), _>(|()| async { std::process::exit(0) }))
        .into()
}

fn unary<In, Out, Reply>(handle: fn(In) -> Reply) -> MethodRouter
where
    In: Message + Default + 'static,
    Out: Message + 'static,
    Reply: Future<Output = Result<Out, Status>> + Send + 'static,
{
    post(move |request: Request| async move {
        let service =
            tower::service_fn(|call: tonic::Request<In>| handle(call.into_inner()).map_ok(Response::new));
        let mut grpc = Grpc::new(ProstCodec::<Out, In>::default()).max_decoding_message_size(LARGEST_MESSAGE);
        grpc.unary(service, request).await
    })
}

async fn initialize(request: JsonMessage) -> Result<(), Status> {
    start(&request.json)?;
    if let Some(session) = SESSION.get() {
        session.hooks.writer.backlog.lock().vcluster_is_starting = true;
    }
    // For the parent, since vcluster initializes a plugin only once.
    writeln!(std::io::stdout(), "{}", request.json.trim().replace('\n', " ")).ok();
    Ok(())
}

/// `init` holds kubeconfigs, so no error quotes it.
pub fn start(init: &str) -> Result<(), Status> {
    let not_json =
        |_| Status::invalid_argument("pod-status-syncer: the configuration is not JSON with a port");
    let init: Init = serde_json::from_str(init).map_err(not_json)?;
    if SESSION.get().is_some() {
        return Ok(());
    }
    let port = init.port;
    let clients = Clients::new(init);
    let keys = PluginKeys::from_environment();
    let site = clients.site.clone().unwrap_or_default();
    logging::name_vcluster(&site.vcluster);
    for problem in &keys.problems {
        error!(problem, "plugins.pod-status-syncer.config is bad; correct it in vcluster's values");
    }
    let own_pod = std::env::var("POD_NAME").or_else(|_| std::env::var("HOSTNAME")).unwrap_or_default();
    let info = PluginInfo {
        rules_checksum: keys.rules.as_ref().filter(|_| site.has_plugin_in_values).map(Rules::checksum),
        writes_in_step: clients.site.is_some(),
        fallback: has_fallback() && clients.site.is_some(),
        virtual_scheduler: site.virtual_scheduler,
    };
    let rules = match site.has_plugin_in_values {
        true => RecordedRules::of(keys.rules.as_ref()),
        false => RecordedRules::Absent,
    };
    let surroundings = Surroundings::new(rules, &own_pod);
    let host_rate = Rate::new(keys.host_qps, keys.host_burst);
    let writer = Writer::new(info.fallback, surroundings, host_rate, fastrand::Rng::new());
    let hooks = Hooks::new(writer, site.may_label_nodes);
    let session = SESSION.get_or_init(|| Session { hooks, clients, is_only_plugin: is_only_plugin() });
    tokio::spawn(background::run(&session.hooks, &session.clients, own_pod, keys.custom_selector));
    // vcluster forwards the probe before authentication. So the answer is a constant, and names nothing of the host.
    let probe = Router::new().route(PROBE_PATH, get(Json::of(&info).text().to_owned()));
    TcpListener::bind((Ipv4Addr::LOCALHOST, port))
        .and_then(|listener| serve_behind_proxy(listener, probe))
        .map_err(|error| {
            Status::internal(format!("pod-status-syncer: cannot listen on port {port}: {error}"))
        })
}

async fn mutate(request: MutateRequest) -> Result<MutateResponse, Status> {
    let (Ok(kind), Ok(hook), Some(session)) = (request.kind.parse(), request.hook.parse(), SESSION.get())
    else {
        return Ok(MutateResponse::default());
    };
    let Session { hooks, clients, is_only_plugin } = session;
    let repaired = times::repaired(&request.object);
    let json = repaired.as_deref().unwrap_or(&request.object);
    let form = ReplyForm::for_object(json, *is_only_plugin && repaired.is_none());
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
                wait_for_write(hooks.writer.in_step(pair, clients)).await;
            }
            reply
        }
        // An update of the status or of the rest of the pod: vcluster does not say which.
        (Kind::Pod, UpdateVirtual | UpdatePhysical, _) => {
            hooks.update(hook.side(), json, clients).await.map_err(|error| match error {
                HookError::Malformed => Status::invalid_argument(error.to_string()),
                HookError::Forgotten => Status::aborted(error.to_string()),
            })?
        }
        (Kind::Pod, DeleteVirtual | DeletePhysical, _) => {
            let json = json.to_owned();
            wait_for_write(async move { hooks.delete(hook.side(), &json, clients).await }).await;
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

/// vcluster asks for this after `Initialize`. It then calls no other hook, and none for another group's kind.
async fn registration((): ()) -> Result<JsonMessage, Status> {
    let on = |kind: Kind, types: &[Hook]| json!({"apiVersion": "v1", "kind": kind, "types": types});
    let mut hooks =
        vec![on(Kind::Pod, &[GetVirtual, GetPhysical, UpdateVirtual, UpdatePhysical, DeleteVirtual])];
    if SESSION.get().is_some_and(|session| session.hooks.nodes.is_some()) {
        hooks.extend([on(Kind::Pod, &[DeletePhysical]), on(Kind::Node, &[GetVirtual, UpdateVirtual])]);
    }
    let interceptors = json!({"pod-status-syncer": [{"nonResourceURLs": [PROBE_PATH], "verbs": ["get"]}]});
    Ok(JsonMessage { json: json!({"clientHooks": hooks, "interceptors": interceptors}).to_string() })
}

/// A write that outlasts the hook goes on, since a server gives up a request whose client has gone.
async fn wait_for_write(write: impl Future<Output = ()> + Send + 'static) {
    tokio::time::timeout(WRITE_PATIENCE, tokio::spawn(write)).await.ok();
}
