//! Builds a kube client with no hidden retries, on sockets tuned for small requests.

use std::time::Duration;

use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use kube::{
    Client, Config,
    client::{AuthError, Body, ConfigExt},
};
use tower::{BoxError, ServiceBuilder};

use crate::text::root_cause;

/// Short, so that a server that is back is not kept waiting behind a lost SYN.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const KEEPALIVE: Duration = Duration::from_secs(15);
const CREDENTIAL_PLUGIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Runs apart from the sync loop, because it may wait for a credential plugin.
pub async fn client(config: Config) -> Result<Client, String> {
    let building = tokio::task::spawn_blocking(|| build(config).map_err(|error| describe(&error)));
    match tokio::time::timeout(CREDENTIAL_PLUGIN_TIMEOUT, building).await {
        Ok(Ok(result)) => result,
        Ok(Err(_)) => Err("its credentials cannot be used".to_owned()),
        Err(_) => Err("its credential plugin did not finish in 60s".to_owned()),
    }
}

fn build(mut config: Config) -> Result<Client, kube::Error> {
    config.default_retry = false;
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    if config.proxy_url.is_some() {
        return Client::try_from(config);
    }
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_connect_timeout(config.connect_timeout);
    let http: legacy::Client<_, Body> = legacy::Builder::new(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        // Otherwise every connection that once carried a list keeps a buffer of 400 KiB.
        .http1_max_buf_size(64 * 1024)
        .build(config.rustls_https_connector_with_connector(tcp)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(http);
    Ok(Client::new(service, config.default_namespace))
}

/// kube's own text for a credential plugin's failure quotes the plugin's environment and output.
pub fn describe(error: &kube::Error) -> String {
    let auth = match error {
        kube::Error::Auth(auth) => Some(auth),
        kube::Error::Service(inner) => inner.downcast_ref(),
        _ => None,
    };
    match auth {
        Some(AuthError::AuthExecRun { out, .. }) => format!("its credential plugin failed ({})", out.status),
        Some(AuthError::AuthExecStart(cause)) => format!("its credential plugin cannot start: {cause}"),
        Some(AuthError::ReadTokenFile(cause, path)) => format!("cannot read {}: {cause}", path.display()),
        Some(_) => "its credential plugin or provider gave no usable credential".to_owned(),
        None => root_cause(error),
    }
}
