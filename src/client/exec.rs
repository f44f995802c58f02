//! Credential plugins. kube would run one twice for each client, and panic on a token that is not ASCII.

use std::{
    io::{IsTerminal, stdin},
    process::{Command, Stdio},
    sync::Arc,
};

use http::HeaderValue;
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::config::{ExecConfig, ExecInteractiveMode};
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use super::{context::bearer, tls};
use crate::sync::text::printable;

/// So that no token expires on its way to the server.
const RENEW_BEFORE: SignedDuration = SignedDuration::from_secs(10);

#[derive(Deserialize)]
struct ExecCredential {
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    token: String,
    client_certificate_data: String,
    client_key_data: String,
    expiration_timestamp: Option<Timestamp>,
}

pub struct Credential {
    /// It is replaced with the client, once the server rejects it.
    pub identity: Option<Arc<CertifiedKey>>,
    token: Option<HeaderValue>,
    expires: Option<Timestamp>,
}

pub fn is_interactive(exec: &ExecConfig) -> bool {
    exec.interactive_mode != Some(ExecInteractiveMode::Never) && stdin().is_terminal()
}

/// Blocks. No error quotes the plugin's output or environment.
pub fn run(exec: &ExecConfig) -> Result<Credential, String> {
    let may_ask = exec.interactive_mode != Some(ExecInteractiveMode::Never);
    let interactive = is_interactive(exec);
    let mut spec = json!({"interactive": interactive});
    if let Some(cluster) = &exec.cluster {
        spec["cluster"] = json!(cluster);
    }
    let info = json!({"apiVersion": exec.api_version, "kind": "ExecCredential", "spec": spec});
    let variables =
        exec.env.iter().flatten().filter_map(|variable| variable.get("name").zip(variable.get("value")));
    let mut command = Command::new(exec.command.as_deref().unwrap_or_default());
    command.args(exec.args.iter().flatten()).envs(variables).env("KUBERNETES_EXEC_INFO", info.to_string());
    let shared = |is_shared| if is_shared { Stdio::inherit() } else { Stdio::null() };
    let output = command.stdin(shared(interactive)).stderr(shared(may_ask)).output().map_err(|cause| {
        let hint = exec.install_hint.as_deref().map(|hint| format!(". {}", printable(hint.trim())));
        format!("its credential plugin cannot start: {cause}{}", hint.unwrap_or_default())
    })?;
    if !output.status.success() {
        return Err(format!("its credential plugin failed ({})", output.status));
    }

    let status =
        serde_saphyr::from_slice(&output.stdout).map(|ExecCredential { status }| status).unwrap_or_default();
    let (certificate, key) = (status.client_certificate_data.as_bytes(), status.client_key_data.as_bytes());
    let identity = (!certificate.is_empty()).then(|| tls::identity(certificate, key)).transpose()?;
    let token = bearer(&status.token)?;
    if identity.is_none() && token.is_none() {
        return Err("its credential plugin gave no usable credential".to_owned());
    }
    Ok(Credential { identity, token, expires: status.expiration_timestamp })
}

/// A plugin's token, which is asked for again when it expires.
pub struct Token {
    exec: ExecConfig,
    credential: Arc<Mutex<Credential>>,
}

impl Token {
    pub fn new(exec: ExecConfig, credential: Credential) -> Self {
        Self { exec, credential: Arc::new(credential.into()) }
    }

    pub async fn header(&self) -> Result<Option<HeaderValue>, String> {
        let mut credential = self.credential.clone().lock_owned().await;
        if credential.token.is_none()
            || credential.expires.is_none_or(|at| at.duration_since(Timestamp::now()) > RENEW_BEFORE)
        {
            return Ok(credential.token.clone());
        }
        // The lock goes along, so that a request that gives up does not have the next start a second plugin.
        let exec = self.exec.clone();
        let renewal = tokio::task::spawn_blocking(move || {
            *credential = run(&exec)?;
            Ok(credential.token.clone())
        });
        renewal.await.map_err(|error| error.to_string())?
    }
}
