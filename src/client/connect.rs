//! Builds a kube client with no hidden retries, on sockets tuned for small requests.

use std::{sync::Arc, time::Duration};

use http::{Uri, header::AUTHORIZATION};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{
        self,
        connect::{
            Connect, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{AuthError, Body, ConfigExt},
};
use rustls::{ClientConfig, pki_types::ServerName};
use tower::ServiceBuilder;

use super::{
    context::Connection,
    exec::{self, Token},
    tls,
};
use crate::sync::text::root_cause;

/// Short, so that a server that is back is not kept waiting behind a lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(15);
const CREDENTIAL_PLUGIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs apart from the sync loop, because it may wait for a credential plugin.
pub async fn client(connection: Connection) -> Result<Client, String> {
    // A person who is logging in may take any time.
    let is_interactive = connection.exec.as_ref().is_some_and(exec::is_interactive);
    let timeouts = if is_interactive { Duration::MAX } else { CREDENTIAL_PLUGIN_TIMEOUT };
    let building = tokio::task::spawn_blocking(move || {
        let credential = connection.exec.as_ref().map(exec::run).transpose()?;
        let identity = credential.as_ref().and_then(|credential| credential.identity.clone());
        let token = connection
            .exec
            .clone()
            .zip(credential)
            .map(|(exec, credential)| Arc::new(Token::new(exec, credential)));
        build(Connection { identity: identity.or(connection.identity), ..connection }, token)
            .map_err(|error| describe(&error))
    });
    match tokio::time::timeout(timeouts, building).await {
        Ok(Ok(result)) => result,
        Ok(Err(_)) => Err("its credentials cannot be used".to_owned()),
        Err(_) => Err("its credential plugin did not finish in 60s".to_owned()),
    }
}

fn build(
    Connection { config, identity, proxy, .. }: Connection,
    token: Option<Arc<Token>>,
) -> Result<Client, kube::Error> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    let tls = tls::client_config(&config, identity)?;
    let name = config.tls_server_name.clone().map(ServerName::try_from).transpose();
    let name = name.map_err(|_| kube::Error::Service("its tls-server-name is no host name".into()))?;
    let Some(route) = proxy.map(|proxy| proxy.route) else {
        return finish(config, token, with_tls(tcp, tls, name));
    };

    if route.uri().scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
        let mut socks = SocksV5::new(with_default_port(route.uri(), 1080), tcp);
        if let Some((user, password)) = route.raw_auth() {
            socks = socks.with_auth(user.to_owned(), password.to_owned());
        }
        return finish(config, token, with_tls(socks, tls, name));
    }
    // As in Go, an HTTPS proxy is verified with the cluster's authorities.
    let mut tunnel = Tunnel::new(route.uri().clone(), with_tls(tcp, tls.clone(), None));
    if let Some(authorization) = route.basic_auth() {
        tunnel = tunnel.with_auth(authorization.clone());
    }
    finish(config, token, with_tls(tunnel, tls, name))
}

fn with_default_port(url: &Uri, port: u16) -> Uri {
    let with_port = format!("socks5://{}:{}", url.host().unwrap_or_default(), url.port_u16().unwrap_or(port));
    with_port.parse().unwrap_or_else(|_| url.clone())
}

fn with_tls<C>(connector: C, tls: ClientConfig, name: Option<ServerName<'static>>) -> HttpsConnector<C> {
    let mut builder = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
    if let Some(name) = name {
        builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    builder.enable_http1().wrap_connector(connector)
}

fn finish(
    config: Config,
    token: Option<Arc<Token>>,
    connector: impl Connect + Clone + Send + Sync + 'static,
) -> Result<Client, kube::Error> {
    let http: legacy::Client<_, Body> = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        // Otherwise every connection that once carried a list keeps a buffer of 400 KiB.
        .http1_max_buf_size(64 * 1024)
        .build(connector);
    let authorize = move |mut request: http::Request<Body>| {
        let token = token.clone();
        async move {
            if let Some(token) = token {
                request.headers_mut().extend(token.header().await?.map(|header| (AUTHORIZATION, header)));
            }
            Ok::<_, String>(request)
        }
    };
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .filter_async(authorize)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

/// kube's own text for an auth-provider's failure may quote its output.
pub fn describe(error: &kube::Error) -> String {
    let auth = match error {
        kube::Error::Auth(auth) => Some(auth),
        kube::Error::Service(inner) => inner.downcast_ref(),
        _ => None,
    };
    match auth {
        Some(AuthError::ReadTokenFile(cause, path)) => format!("cannot read {}: {cause}", path.display()),
        Some(_) => "its auth-provider gave no usable credential; renew it by running kubectl once, or use a \
                    credential plugin"
            .to_owned(),
        None => tls::explain(root_cause(error)),
    }
}
