//! From flags and files to a client configuration.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::{
    Config,
    config::{Kubeconfig, KubeconfigError},
};
use parking_lot::Mutex;
use secrecy::{ExposeSecret, SecretString};

use super::{
    context::{self, Connection, Context},
    secret::SecretKey,
};
use crate::sync::{pod::Side, text::printable};

/// Names the flag at fault and the cure.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(pub String);

/// A kubeconfig's text, which takes the place of any file. It can be replaced, as a file can.
#[derive(Clone, Debug)]
pub struct Inline(Arc<Mutex<SecretString>>);

impl Inline {
    pub fn new(text: SecretString) -> Self {
        Self(Arc::new(Mutex::new(text)))
    }

    pub fn replace(&self, text: SecretString) {
        *self.0.lock() = text;
    }
}

/// Where one cluster's address and credentials come from.
#[derive(Clone, Debug)]
pub struct Source {
    pub side: Side,
    /// A file, or a list in the style of `KUBECONFIG`.
    pub kubeconfig: Option<PathBuf>,
    pub inline: Option<Inline>,
    /// Where `inline` came from.
    pub secret: Option<SecretKey>,
    pub context: Option<String>,
    pub server: Option<http::Uri>,
    pub tls_server_name: Option<String>,
    /// The environment's proxy does not apply.
    pub direct: bool,
    /// What `server` stands for, if it is only a way there.
    pub via: Option<String>,
}

#[derive(Clone)]
pub(super) struct Loaded {
    pub connection: Connection,
    /// Every file that it came from.
    pub files: Vec<PathBuf>,
    pub fingerprint: u64,
}

impl Loaded {
    /// In one spelling, so that two URLs for one server compare equal.
    pub fn server(&self) -> String {
        let url = &self.connection.config.cluster_url;
        let scheme = url.scheme_str().unwrap_or("https");
        let host = url.host().unwrap_or_default().to_ascii_lowercase();
        let port = url.port_u16().unwrap_or(if scheme == "http" { 80 } else { 443 });
        format!("{scheme}://{host}:{port}{}", url.path().trim_end_matches('/'))
    }
}

impl Source {
    pub fn new(side: Side) -> Self {
        let (kubeconfig, inline, secret, context, server, tls_server_name, direct, via) = Default::default();
        Self { side, kubeconfig, inline, secret, context, server, tls_server_name, direct, via }
    }

    pub(super) fn fingerprint(&self, files: &[PathBuf]) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.inline.iter().for_each(|inline| inline.0.lock().expose_secret().hash(&mut hasher));
        files.iter().for_each(|file| fs::read(file).ok().hash(&mut hasher));
        hasher.finish()
    }

    pub(super) async fn load(&self) -> Result<Loaded, ConfigError> {
        let source = self.clone();
        let loading = tokio::task::spawn_blocking(move || source.read()).await;
        loading.unwrap_or_else(|_| Err(self.error("it cannot be read")))
    }

    pub(super) fn error(&self, cause: &str) -> ConfigError {
        let file = self.kubeconfig.as_ref().map(|path| format!(" {}", path.display())).unwrap_or_default();
        let side = self.side;
        let flag = self.secret.as_ref().map_or(format!("--{side}-kubeconfig{file}"), ToString::to_string);
        ConfigError(format!("{flag}: {cause}; give a kubeconfig that kubectl can use for the {side} cluster"))
    }

    fn read(&self) -> Result<Loaded, ConfigError> {
        if self.kubeconfig.is_none()
            && self.inline.is_none()
            && self.context.is_none()
            && let Ok(config) = Config::incluster()
        {
            // kube itself follows the service account's token and CA.
            let connection = Connection { config, identity: None, exec: None, proxy: None };
            return Ok(Loaded { connection, files: Vec::new(), fingerprint: self.fingerprint(&[]) });
        }

        let mut files = self.kubeconfig_files();
        let before = self.fingerprint(&files);
        let kubeconfig = match &self.inline {
            Some(Inline(text)) => Kubeconfig::from_yaml(text.lock().expose_secret())
                .map_err(|_| self.error("it is malformed"))?,
            None => self.merge(&files)?,
        };
        if self.secret.is_some() && !is_self_contained(&kubeconfig) {
            return Err(self.error("it names a file or a program, which a kubeconfig from a Secret may not"));
        }
        let context = self.select_context(kubeconfig)?;
        let replaced_meanwhile = self.fingerprint(&files) != before;
        files.extend(context.files());
        // A fingerprint that matches nothing has the files read again.
        let fingerprint = if replaced_meanwhile { 0 } else { self.fingerprint(&files) };
        Ok(Loaded {
            connection: context.connection().map_err(|cause| self.error(&cause))?,
            files,
            fingerprint,
        })
    }

    fn kubeconfig_files(&self) -> Vec<PathBuf> {
        let listed = self.kubeconfig.clone().or_else(|| env::var_os("KUBECONFIG").map(PathBuf::from));
        match listed.filter(|list| !list.as_os_str().is_empty()) {
            _ if self.inline.is_some() => Vec::new(),
            Some(file) if file.exists() => vec![file],
            Some(list) => env::split_paths(&list).filter(|file| !file.as_os_str().is_empty()).collect(),
            None => env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        }
    }

    /// As in kubectl, the first file to set something wins, and a list may name absent files.
    fn merge(&self, files: &[PathBuf]) -> Result<Kubeconfig, ConfigError> {
        let present: Vec<_> = files.iter().filter(|file| !matches!(file.try_exists(), Ok(false))).collect();
        if present.is_empty() {
            let tried: Vec<_> = files.iter().map(|file| file.display().to_string()).collect();
            return Err(self.error(&format!("no such file ({})", tried.join(", "))));
        }
        present.into_iter().try_fold(Kubeconfig::default(), |merged, file| {
            let next = read_file(file).map_err(|cause| self.error(&cause))?;
            merged.merge(next).map_err(|error| self.error(&describe(&error)))
        })
    }

    fn select_context(&self, kubeconfig: Kubeconfig) -> Result<Context, ConfigError> {
        let names: Vec<_> = kubeconfig.contexts.iter().map(|named| named.name.as_str()).collect();
        if names.is_empty() {
            return Err(self.error("it has no contexts"));
        }
        let wanted = self.context.clone().or(kubeconfig.current_context);
        let found = kubeconfig.contexts.iter().find(|named| Some(&named.name) == wanted.as_ref());
        let Some(context) = found.and_then(|named| named.context.as_ref()) else {
            let problem =
                wanted.map_or("no current context".to_owned(), |name| format!("no context {name:?}"));
            let (side, names) = (self.side, printable(&names.join(", ")));
            return Err(ConfigError(format!(
                "--{side}-context: the kubeconfig has {problem}; choose one of: {names}"
            )));
        };
        let cluster = kubeconfig.clusters.into_iter().find(|named| named.name == context.cluster);
        let mut cluster = (cluster.and_then(|named| named.cluster))
            .ok_or_else(|| self.error(&format!("it has no cluster {:?}", context.cluster)))?;
        cluster.server = self.server.as_ref().map(http::Uri::to_string).or(cluster.server);
        cluster.tls_server_name = self.tls_server_name.clone().or(cluster.tls_server_name);
        cluster.proxy_url.take_if(|_| self.via.is_some());
        let user = match context.user.clone().filter(|name| !name.is_empty()) {
            Some(name) => {
                let user = kubeconfig.auth_infos.into_iter().find(|named| named.name == name);
                user.map(|named| named.auth_info.unwrap_or_default()).ok_or(name)
            }
            None => Ok(Default::default()),
        };
        Ok(Context { cluster, user, namespace: context.namespace.clone(), direct: self.direct })
    }
}

/// Whoever can write the Secret must not get to run programs here, or have our files sent to a server.
fn is_self_contained(kubeconfig: &Kubeconfig) -> bool {
    let mut clusters = kubeconfig.clusters.iter().filter_map(|named| named.cluster.as_ref());
    let mut users = kubeconfig.auth_infos.iter().filter_map(|named| named.auth_info.as_ref());
    clusters.all(|cluster| cluster.certificate_authority.is_none())
        && users.all(|user| {
            let files = [&user.token_file, &user.client_certificate, &user.client_key];
            user.exec.is_none() && user.auth_provider.is_none() && files.iter().all(|file| file.is_none())
        })
}

fn read_file(file: &Path) -> Result<Kubeconfig, String> {
    let bytes = context::read_file(file)?;
    // kube panics on this, too.
    if matches!(bytes[..], [0xFF, 0xFE, ..] | [0xFE, 0xFF, ..]) && bytes.len() % 2 == 1 {
        return Err(format!("{} is UTF-16 text that was cut short", file.display()));
    }
    let mut kubeconfig = Kubeconfig::read_from(file).map_err(|error| match error {
        // The parser's own message quotes the file, which holds credentials.
        KubeconfigError::Parse(cause) => {
            let line = cause.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
            format!("{} is malformed{line}", file.display())
        }
        other => describe(&other),
    })?;
    kubeconfig.current_context.take_if(|name| name.is_empty());
    Ok(kubeconfig)
}

fn describe(error: &KubeconfigError) -> String {
    printable(&error.to_string())
}
