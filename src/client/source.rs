//! Where one cluster's address and credentials come from, and how they become a client.

use std::{
    env, fmt, fs,
    io::ErrorKind,
    path::{Path, PathBuf},
    time::Duration,
};

use k8s_openapi::api::core::v1::Secret;
use kube::{Config, config::Kubeconfig};
use secrecy::{ExposeSecret, SecretString};

use super::{connector::Connector, kubeconfig, proxy};
use crate::sync::{Side, pod::Digest, printable};

const CREDENTIAL_PLUGIN_TIMEOUT: Duration = Duration::from_secs(60);

/// Names the flag at fault, and what to do.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

#[derive(Clone, Debug, PartialEq, derive_more::Display)]
#[display("{namespace}/{name}")]
pub struct NamespacedName {
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Debug)]
pub struct SecretKey {
    pub secret: NamespacedName,
    pub key: String,
}

impl SecretKey {
    /// The error lists the keys that the Secret has instead.
    pub fn text(&self, secret: Secret) -> Result<SecretString, String> {
        let data = secret.data.unwrap_or_default();
        match data.get(&self.key) {
            Some(bytes) => Ok(String::from_utf8_lossy(&bytes.0).into_owned().into()),
            None => Err(printable(&data.into_keys().collect::<Vec<_>>().join(", "))),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Source {
    pub side: Side,
    /// A file, or a list in the style of `KUBECONFIG`.
    pub kubeconfig: Option<PathBuf>,
    /// A kubeconfig's text, which takes the place of any file.
    pub text: Option<SecretString>,
    /// Where `text` came from.
    pub secret: Option<SecretKey>,
    pub context: Option<String>,
    pub server: Option<http::Uri>,
    pub tls_server_name: Option<String>,
    /// A pod's own credentials go before the usual kubeconfig. For kubectl they come last.
    pub prefers_in_cluster: bool,
    /// The environment's proxy does not apply.
    pub direct: bool,
    /// What `server` stands for, if that is only a route to the real server.
    pub via: Option<String>,
}

pub(super) struct Loaded {
    pub source: Source,
    pub connector: Connector,
    pub client: kube::Client,
    /// Every file that was read, and the digest of those files and of the source's text.
    pub files: Vec<PathBuf>,
    pub digest: Digest,
}

impl Source {
    pub(super) fn digest(&self, files: &[PathBuf]) -> Digest {
        let contents: Vec<_> = files.iter().map(|file| fs::read(file).ok()).collect();
        Digest::of((self.text.as_ref().map(ExposeSecret::expose_secret), contents))
    }

    /// Runs apart from the controller's task, because it may wait for a credential plugin.
    pub(super) async fn load(self) -> Result<Loaded, ConfigError> {
        // A person who is logging in may take any time.
        let is_interactive = std::io::IsTerminal::is_terminal(&std::io::stdin());
        let timeout = if is_interactive { Duration::MAX } else { CREDENTIAL_PLUGIN_TIMEOUT };
        let source = self.clone();
        match tokio::time::timeout(timeout, tokio::task::spawn_blocking(|| source.read())).await {
            Ok(Ok(result)) => result,
            Ok(Err(_)) => Err(self.error("its credential plugin's token has a line break or odd character")),
            Err(_) => Err(self.error("its credential plugin did not finish in 60s")),
        }
    }

    pub fn error(&self, cause: impl fmt::Display) -> ConfigError {
        let side = self.side;
        let flag = match (&self.secret, &self.kubeconfig) {
            (Some(SecretKey { secret, .. }), _) => format!("--{side}-kubeconfig-secret {secret}"),
            (None, Some(file)) => format!("--{side}-kubeconfig {}", file.display()),
            (None, None) => format!("--{side}-kubeconfig"),
        };
        ConfigError(format!("{flag}: {cause}; give a kubeconfig that kubectl can use for the {side} cluster"))
    }

    fn read(self) -> Result<Loaded, ConfigError> {
        let is_unspecified = self.kubeconfig.is_none() && self.text.is_none() && self.context.is_none();
        let mut files = self.kubeconfig_files();
        let has_usual_kubeconfig = files.iter().any(|file| file.metadata().is_ok_and(|file| file.len() > 0));
        let (connector, digest) = if is_unspecified
            && (self.prefers_in_cluster || !has_usual_kubeconfig)
            && let Ok(config) = Config::incluster()
        {
            // kube itself follows the service account's token and authority.
            files.clear();
            (Connector::new(config), self.digest(&[]))
        } else {
            let before = self.digest(&files);
            let kubeconfig = self.select_context(self.merge(&files).map_err(|cause| self.error(cause))?)?;
            let was_replaced = self.digest(&files) != before;
            files.extend(kubeconfig::named_files(&kubeconfig).map(PathBuf::from));
            // A digest that matches nothing has the files read again.
            let digest = if was_replaced { Digest::default() } else { self.digest(&files) };
            (self.connector(kubeconfig), digest)
        };
        let connector = connector.map_err(|cause| self.error(cause))?;
        Ok(Loaded { client: connector.client(), connector, files, digest, source: self })
    }

    fn kubeconfig_files(&self) -> Vec<PathBuf> {
        if self.text.is_some() {
            return Vec::new();
        }
        let listed = self.kubeconfig.clone().or_else(|| env::var_os("KUBECONFIG").map(PathBuf::from));
        match listed.filter(|list| !list.as_os_str().is_empty()) {
            Some(file) if file.exists() => vec![file],
            Some(list) => env::split_paths(&list).filter(|file| !file.as_os_str().is_empty()).collect(),
            None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        }
    }

    fn merge(&self, files: &[PathBuf]) -> Result<Kubeconfig, String> {
        if let Some(text) = &self.text {
            let merged =
                kubeconfig::merge(Kubeconfig::default(), text.expose_secret().as_bytes(), Path::new(""));
            let merged = merged.map_err(|cause| format!("it {cause}"))?;
            if self.secret.is_some() && !kubeconfig::is_self_contained(&merged) {
                return Err("it names a file or a program, which a kubeconfig from a Secret may not".into());
            }
            return Ok(merged);
        }
        let mut merged = None;
        for file in files {
            let text = match fs::read(file) {
                Ok(text) => text,
                // As for kubectl, a list may name files that do not exist.
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(error) => return Err(format!("cannot read {}: {error}", file.display())),
            };
            let next = kubeconfig::merge(merged.unwrap_or_default(), &text, file.parent().unwrap_or(file));
            merged = Some(next.map_err(|cause| format!("{} {cause}", file.display()))?);
        }
        let tried: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
        merged.ok_or_else(|| format!("no such file ({})", tried.join(", ")))
    }

    /// Leaves only the wanted context, with its cluster and its user.
    fn select_context(&self, mut kubeconfig: Kubeconfig) -> Result<Kubeconfig, ConfigError> {
        let names: Vec<_> = kubeconfig.contexts.iter().map(|named| named.name.as_str()).collect();
        if names.is_empty() {
            return Err(self.error("it has no contexts"));
        }
        let wanted = self.context.clone().or(kubeconfig.current_context);
        let found = kubeconfig.contexts.iter().find(|named| Some(&named.name) == wanted.as_ref());
        let Some(context) = found.and_then(|named| named.context.as_ref()) else {
            let problem =
                wanted.map_or("no current context".to_owned(), |name| format!("no context {name:?}"));
            let side = self.side;
            let names = printable(&names.join(", "));
            return Err(ConfigError(format!(
                "--{side}-context: the kubeconfig has {problem}; choose one of: {names}"
            )));
        };
        kubeconfig.current_context = wanted;
        kubeconfig.clusters.retain(|named| named.name == context.cluster);
        kubeconfig.auth_infos.retain(|named| Some(&named.name) == context.user.as_ref());
        let Some(cluster) = kubeconfig.clusters.first_mut().and_then(|named| named.cluster.as_mut()) else {
            return Err(self.error(format!("it has no cluster {:?}", context.cluster)));
        };
        cluster.server = self.server.as_ref().map(http::Uri::to_string).or(cluster.server.take());
        cluster.tls_server_name = self.tls_server_name.clone().or(cluster.tls_server_name.take());
        let is_tls = cluster.server.as_ref().is_some_and(|server| server.starts_with("https://"));
        match &context.user {
            Some(user) if is_tls && kubeconfig.auth_infos.is_empty() => {
                Err(self.error(format!("its context names the user {user:?}, which it does not have")))
            }
            _ => Ok(kubeconfig),
        }
    }

    fn connector(&self, kubeconfig: Kubeconfig) -> Result<Connector, String> {
        let has_proxy_url =
            kubeconfig.clusters.iter().any(|named| named.cluster.iter().any(|it| it.proxy_url.is_some()));
        let mut config = Config::try_from(kubeconfig).map_err(|error| printable(&error.to_string()))?;
        // kube takes `proxy-url` or else `HTTPS_PROXY`, and knows of no exception.
        let is_exempt =
            !has_proxy_url && (self.direct || proxy::is_exempt(&config.cluster_url, &proxy::no_proxy()));
        if is_exempt || self.via.is_some() {
            config.proxy_url = None;
        }
        Connector::new(super::credentials::as_client_go(config)?)
    }
}
