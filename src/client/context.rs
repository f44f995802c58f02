//! From one context of a kubeconfig to all that a connection needs, as client-go reads it.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderName, HeaderValue, Uri, header::AUTHORIZATION};
use kube::{
    Config,
    config::{AuthInfo, Cluster, ExecConfig},
};
use rustls::sign::CertifiedKey;
use secrecy::ExposeSecret;

use super::{
    proxy::{self, Proxy},
    tls,
};

#[derive(Clone)]
pub struct Connection {
    pub config: Config,
    pub identity: Option<Arc<CertifiedKey>>,
    pub exec: Option<ExecConfig>,
    pub proxy: Option<Proxy>,
}

/// A context's parts. Each error completes "the kubeconfig: …".
pub struct Context {
    pub cluster: Cluster,
    /// Or the name of one that the kubeconfig lacks.
    pub user: Result<AuthInfo, String>,
    pub namespace: Option<String>,
    /// The environment's proxy does not apply.
    pub direct: bool,
}

/// Go has no absent strings, only empty ones.
fn given(field: &Option<String>) -> Option<&str> {
    field.as_deref().filter(|text| !text.is_empty())
}

pub fn read_file(file: &Path) -> Result<Vec<u8>, String> {
    fs::read(file).map_err(|cause| format!("cannot read {}: {cause}", file.display()))
}

fn data_or_file(field: &str, data: Option<&str>, file: &Option<String>) -> Result<Option<Vec<u8>>, String> {
    let decode = |data: &str| {
        BASE64_STANDARD
            .decode(data.replace(['\r', '\n'], ""))
            .map_err(|_| format!("its {field}-data is not base64"))
    };
    data.filter(|data| !data.is_empty())
        .map(decode)
        .or_else(|| given(file).map(|file| read_file(file.as_ref())))
        .transpose()
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<std::net::IpAddr>().is_ok_and(|address| address.is_loopback())
}

impl Context {
    /// Those that it names, which are followed for changes.
    pub fn files(&self) -> impl Iterator<Item = PathBuf> {
        let of_user =
            self.user.iter().flat_map(|user| [&user.client_certificate, &user.client_key, &user.token_file]);
        of_user.chain([&self.cluster.certificate_authority]).filter_map(given).map(PathBuf::from)
    }

    pub fn connection(&self) -> Result<Connection, String> {
        let Self { cluster, .. } = self;
        let authority = cluster.certificate_authority_data.as_deref();
        let authority = data_or_file("certificate-authority", authority, &cluster.certificate_authority)?;
        let insecure = cluster.insecure_skip_tls_verify == Some(true);
        let has_certificate = self
            .user
            .iter()
            .any(|user| given(&user.client_certificate).or(given(&user.client_certificate_data)).is_some());
        let server = self.server(authority.is_some() || insecure || has_certificate)?;
        let is_tls = server.scheme_str() == Some("https");
        if is_tls && insecure && authority.is_some() {
            return Err(
                "it has both insecure-skip-tls-verify and a certificate authority; remove one".to_owned()
            );
        }

        let environment = |name: &str| proxy::environment(name).filter(|_| !self.direct);
        let proxy = proxy::choose(&server, given(&cluster.proxy_url), environment)?;
        // client-go sends no credentials in the clear. On this machine nobody else can read them.
        let is_private = is_tls || (is_loopback(&server) && proxy.is_none());
        let mut config = Config::new(server);
        config.default_namespace = given(&self.namespace).unwrap_or("default").to_owned();
        config.root_cert = authority.filter(|_| is_tls).as_deref().map(tls::authorities).transpose()?;
        config.accept_invalid_certs = insecure;
        config.tls_server_name = given(&cluster.tls_server_name).map(str::to_owned);
        let mut connection = Connection { config, identity: None, exec: None, proxy };
        match &self.user {
            Ok(user) if is_private => connection.authenticate(user, cluster)?,
            Err(name) if is_tls => {
                return Err(format!("its context names the user {name:?}, which it does not have"));
            }
            _ => {}
        }
        self.user.iter().try_for_each(|user| connection.impersonate(user))?;
        Ok(connection)
    }

    fn server(&self, implies_tls: bool) -> Result<Uri, String> {
        let text = given(&self.cluster.server).ok_or("its cluster has no server")?;
        let url = match text.contains("://") {
            true => text.to_owned(),
            false if implies_tls => format!("https://{text}"),
            false if text.contains(':') => format!("http://{text}"),
            false => String::new(),
        };
        let url = url.split(['?', '#']).next().and_then(|url| url.parse::<Uri>().ok());
        url.filter(|url| matches!(url.scheme_str(), Some("https" | "http")))
            .ok_or_else(|| "its server is not a URL such as https://host:6443".to_owned())
    }
}

impl Connection {
    fn authenticate(&mut self, user: &AuthInfo, cluster: &Cluster) -> Result<(), String> {
        let certificate = user.client_certificate_data.as_deref();
        if let Some(certificate) = data_or_file("client-certificate", certificate, &user.client_certificate)?
        {
            let key = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
            let key = data_or_file("client-key", key, &user.client_key)?;
            self.identity =
                Some(tls::identity(&certificate, &key.ok_or("it has a client certificate and no key")?)?);
        }
        // Not through kube, which would send a file's last newline, and panics on all but ASCII.
        let header = authorization(user)?;
        let is_identified = header.is_some() || self.identity.is_some();
        self.config.headers.extend(header.map(|header| (AUTHORIZATION, header)));

        let mut exec = user.exec.clone().filter(|_| !is_identified);
        if let Some(exec) = exec.as_mut().filter(|exec| exec.provide_cluster_info) {
            exec.cluster = Some(
                cluster.try_into().map_err(|_| "its cluster cannot be passed to the credential plugin")?,
            );
        }
        self.exec = exec;
        self.config.auth_info.auth_provider =
            user.auth_provider.clone().filter(|_| self.config.headers.is_empty());
        Ok(())
    }

    /// Also without TLS, where a proxy adds credentials that may be stronger.
    fn impersonate(&mut self, user: &AuthInfo) -> Result<(), String> {
        let groups =
            user.impersonate_groups.iter().flatten().map(|group| ("impersonate-group", Some(group.as_str())));
        let single = [
            ("impersonate-user", given(&user.impersonate)),
            ("impersonate-uid", given(&user.impersonate_uid)),
        ];
        for (name, value) in single.into_iter().chain(groups).filter_map(|(name, value)| Some((name, value?)))
        {
            let value = HeaderValue::from_bytes(value.as_bytes())
                .map_err(|_| "a name that it impersonates has a control character")?;
            self.config.headers.push((HeaderName::from_static(name), value));
        }
        self.config.auth_info.impersonate_user_extra.clone_from(&user.impersonate_user_extra);
        Ok(())
    }
}

fn authorization(user: &AuthInfo) -> Result<Option<HeaderValue>, String> {
    let inline = user.token.as_ref().map(ExposeSecret::expose_secret).unwrap_or_default();
    let token = match given(&user.token_file).map(|file| read_file(file.as_ref())) {
        Some(Ok(bytes)) => String::from_utf8_lossy(&bytes).into_owned(),
        Some(Err(error)) if inline.is_empty() => return Err(error),
        _ => inline.to_owned(),
    };
    let password = user.password.as_ref().map(ExposeSecret::expose_secret).unwrap_or_default();
    let basic = |name| sensitive(&format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))));
    bearer(&token).transpose().or_else(|| given(&user.username).map(basic)).transpose()
}

/// `None` for an empty token.
pub fn bearer(token: &str) -> Result<Option<HeaderValue>, String> {
    let token = token.trim_start_matches('\u{feff}').trim();
    (!token.is_empty()).then(|| sensitive(&format!("Bearer {token}"))).transpose()
}

fn sensitive(value: &str) -> Result<HeaderValue, String> {
    let mut header = HeaderValue::from_bytes(value.as_bytes())
        .map_err(|_| "its token has a line break or another control character")?;
    header.set_sensitive(true);
    Ok(header)
}
