//! Why a request got no answer, in words that a person can act on.

use std::{error::Error, io};

use kube::client::AuthError;
use rustls::{AlertDescription, CertificateError};

use crate::sync::printable;

pub const SUPPORTED: &str =
    "this program's TLS library takes RSA of 2048 bits or more, P-256, P-384 and Ed25519, but not P-521";
const OTHER_AUTHORITY: &str = "its certificate is not from the kubeconfig's certificate-authority, as after the cluster \
    was recreated; get a current kubeconfig, which has the authority and not the server's own certificate";
pub const WAY_AROUND: &str = "or run `kubectl proxy` and use its address";

fn root_cause<'a>(error: &'a (dyn Error + 'static)) -> &'a (dyn Error + 'static) {
    // `io::Error::source` passes over the error that it wraps.
    match error.downcast_ref().and_then(io::Error::get_ref) {
        Some(wrapped) if wrapped.is::<io::Error>() || wrapped.is::<rustls::Error>() => root_cause(wrapped),
        _ => error.source().map_or(error, root_cause),
    }
}

fn auth_error(error: &kube::Error) -> Option<&AuthError> {
    match error {
        kube::Error::Auth(auth) => Some(auth),
        kube::Error::Service(inner) => inner.downcast_ref(),
        _ => None,
    }
}

/// Whether the cause would outlast an outage of the server.
pub fn needs_action(error: &kube::Error) -> bool {
    let root = root_cause(error);
    let is_failed_lookup = root.downcast_ref::<io::Error>().is_some_and(|error| {
        error.raw_os_error().is_none()
            && !matches!(error.kind(), io::ErrorKind::TimedOut | io::ErrorKind::UnexpectedEof)
    });
    is_failed_lookup || root.is::<rustls::Error>() || auth_error(error).is_some()
}

/// kube's own text for a failure to authenticate may quote a plugin's output.
pub fn describe(error: &kube::Error) -> String {
    let root = root_cause(error);
    match auth_error(error) {
        Some(AuthError::ReadTokenFile(cause, path)) => format!("cannot read {}: {cause}", path.display()),
        Some(AuthError::AuthExecStart(cause)) => format!("its credential plugin cannot start: {cause}"),
        Some(AuthError::AuthExecRun { out, .. }) => format!("its credential plugin failed ({})", out.status),
        Some(_) => {
            "its credential plugin or auth-provider gave no usable credential; run kubectl once".to_owned()
        }
        None if root.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::UnexpectedEof) => {
            "it closed the connection".to_owned()
        }
        None => root.downcast_ref().and_then(describe_tls).unwrap_or_else(|| printable(&root.to_string())),
    }
}

fn describe_tls(error: &rustls::Error) -> Option<String> {
    let cause = match error {
        rustls::Error::AlertReceived(AlertDescription::HandshakeFailure) => {
            format!("it refused the TLS handshake, perhaps for its key: {SUPPORTED}. Give it another key")
        }
        rustls::Error::InvalidCertificate(error) => match error {
            CertificateError::UnknownIssuer => return Some(OTHER_AUTHORITY.to_owned()),
            // A recreated cluster's authority has the old name, and so is found.
            CertificateError::BadSignature => {
                format!("{OTHER_AUTHORITY}. Otherwise, {SUPPORTED}. Check the authority")
            }
            CertificateError::UnsupportedSignatureAlgorithmContext { .. }
            | CertificateError::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
                format!(
                    "the signature on its certificate is of a kind that cannot be checked: {SUPPORTED}. Check the authority"
                )
            }
            CertificateError::Other(other) => match other.0.downcast_ref()? {
                webpki::Error::CaUsedAsEndEntity => {
                    "its certificate is marked as an authority, which the TLS library refuses; issue another"
                        .to_owned()
                }
                webpki::Error::UnsupportedCertVersion => {
                    "the server or its credential plugin gave an X.509 v1 certificate. Have it issue v3"
                        .to_owned()
                }
                _ => return None,
            },
            _ => return None,
        },
        _ => return None,
    };
    Some(format!("{cause}, {WAY_AROUND}"))
}
