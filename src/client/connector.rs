//! Makes kube clients with no hidden retries, on sockets tuned for small requests.

use std::time::Duration;

use http::Uri;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            self,
            connect::{
                Connect, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::Intercept,
    },
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{
        AuthError, Body, ConfigExt,
        middleware::{AuthLayer, ExtraHeadersLayer},
    },
};
use rustls::{ClientConfig, pki_types::ServerName};
use tower::{BoxError, ServiceBuilder};

use super::{causes::describe, proxy, tls};
use crate::sync::printable;

/// Short, so that a server that is back is not kept waiting behind a lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(15);

/// The credentials and the route to one server. Each client that it makes has connections of its own.
pub struct Connector {
    config: Config,
    auth: Option<AuthLayer>,
    headers: ExtraHeadersLayer,
    tls: ClientConfig,
    server_name: Option<ServerName<'static>>,
    proxy: Option<Intercept>,
}

impl Connector {
    /// Blocks while a credential plugin runs.
    pub fn new(mut config: Config) -> Result<Self, String> {
        let hint = config.auth_info.exec.as_ref().and_then(|exec| exec.install_hint.as_deref());
        let auth = config.auth_layer().map_err(|error| match (&error, hint) {
            (kube::Error::Auth(AuthError::AuthExecStart(_)), Some(hint)) => {
                format!("{}. {}", describe(&error), printable(hint.trim()))
            }
            _ => describe(&error),
        })?;
        // The plugin has given a token, so kube need not run it again for a client certificate.
        if auth.is_some() {
            config.auth_info.exec = None;
        }
        let server_name = config.tls_server_name.clone().map(ServerName::try_from).transpose();
        Ok(Self {
            auth,
            headers: config.extra_headers_layer().map_err(|_| "a name that it impersonates is not ASCII")?,
            tls: tls::client_config(config.clone())?,
            server_name: server_name.map_err(|_| "its tls-server-name is no host name")?,
            proxy: config.proxy_url.as_ref().map(|url| proxy::route(url, &config.cluster_url)).transpose()?,
            config,
        })
    }

    /// In one spelling, so that two URLs for one server compare equal.
    pub fn server(&self) -> String {
        let url = &self.config.cluster_url;
        let scheme = url.scheme_str().unwrap_or("https");
        let host = url.host().unwrap_or_default().to_ascii_lowercase();
        format!("{scheme}://{host}:{}{}", proxy::port(url), url.path().trim_end_matches('/'))
    }

    /// Without any user name or password.
    pub fn proxy(&self) -> Option<&Uri> {
        self.proxy.as_ref().map(Intercept::uri)
    }

    pub fn client(&self) -> Client {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_keepalive(Some(KEEPALIVE));
        tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let name = self.server_name.clone();
        let Some(proxy) = &self.proxy else { return self.client_over(self.with_tls(tcp, name)) };

        let url = proxy.uri();
        if url.scheme_str().is_some_and(|scheme| scheme.starts_with("socks")) {
            let with_port = format!("socks5://{}:{}", url.host().unwrap_or_default(), proxy::port(url));
            let mut socks = SocksV5::new(with_port.parse().unwrap_or_default(), tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            return self.client_over(self.with_tls(socks, name));
        }
        // As in Go, an HTTPS proxy is verified with the cluster's authorities.
        let mut tunnel = Tunnel::new(url.clone(), self.with_tls(tcp, None));
        if let Some(authorization) = proxy.basic_auth() {
            tunnel = tunnel.with_auth(authorization.clone());
        }
        self.client_over(self.with_tls(tunnel, name))
    }

    fn with_tls<C>(&self, connector: C, name: Option<ServerName<'static>>) -> HttpsConnector<C> {
        let mut builder = HttpsConnectorBuilder::new().with_tls_config(self.tls.clone()).https_or_http();
        if let Some(name) = name {
            builder = builder.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        builder.enable_http1().wrap_connector(connector)
    }

    fn client_over(&self, connector: impl Connect + Clone + Send + Sync + 'static) -> Client {
        let http: legacy::Client<_, Body> = legacy::Builder::new(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            // Otherwise every connection that once carried a list keeps a buffer of 400 KiB.
            .http1_max_buf_size(64 * 1024)
            .build(connector);
        let service = ServiceBuilder::new()
            .layer(self.config.base_uri_layer())
            .option_layer(self.auth.as_ref())
            .layer(&self.headers)
            .map_err(BoxError::from)
            .service(http);
        Client::new(service, &self.config.default_namespace)
    }
}

/// kube panics on a credential plugin's token that cannot be a header. `Source::load` reports that as an error.
pub fn silence_token_panics() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic.location().is_some_and(|place| place.file().ends_with("add_authorization.rs")) {
            report(panic);
        }
    }));
}
