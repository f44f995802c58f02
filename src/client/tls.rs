//! TLS that accepts what Go's does, as far as rustls can, and says so where it cannot.

use std::{fs, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use kube::{Config, client::ConfigExt, config::AuthInfo};
use rustls::{
    ClientConfig, Error,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::{CertifiedKey, SingleCertAndKey},
};
use secrecy::ExposeSecret;

use super::causes::{SUPPORTED, WAY_AROUND, describe};

/// kube brings the system's authorities, a service account's changing authority, and a credential plugin's certificate.
pub fn client_config(mut config: Config) -> Result<ClientConfig, String> {
    let identity = take_identity(&mut config.auth_info)?;
    let mut tls = config.rustls_client_config().map_err(|error| describe(&error))?;
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    Ok(tls)
}

/// The client certificate is kept from kube, which refuses X.509 v1. Only the server has to read a certificate.
fn take_identity(user: &mut AuthInfo) -> Result<Option<CertifiedKey>, String> {
    let read = |data: Option<&str>, file: Option<String>| match (data, file) {
        (Some(data), _) => {
            BASE64_STANDARD.decode(data).map_err(|_| "its client certificate or key is not base64".into())
        }
        (None, Some(file)) => fs::read(&file).map_err(|cause| format!("cannot read {file}: {cause}")),
        (None, None) => Ok(Vec::new()),
    };
    let certificate = read(user.client_certificate_data.take().as_deref(), user.client_certificate.take())?;
    let key =
        read(user.client_key_data.take().as_ref().map(ExposeSecret::expose_secret), user.client_key.take())?;
    if certificate.is_empty() {
        return Ok(None);
    }
    let chain: Vec<_> = CertificateDer::pem_slice_iter(&certificate).flatten().collect();
    if chain.is_empty() {
        return Err("its client certificate holds no PEM certificate".to_owned());
    }
    let key = PrivateKeyDer::from_pem_slice(&key)
        .map_err(|_| "its client key is absent, or no unencrypted PEM key")?;
    let key = rustls::crypto::ring::sign::any_supported_type(&key).map_err(|_| {
        format!(
            "its client key is not in the format that its PEM label names, which `openssl pkey` corrects; or else \
             the key's type is not supported: {SUPPORTED}. Issue another, {WAY_AROUND}"
        )
    })?;
    let identity = CertifiedKey::new(chain, key);
    match identity.keys_match() {
        Err(Error::InconsistentKeys(_)) => Err("its client key is not that of its client certificate".into()),
        _ => Ok(Some(identity)),
    }
}
