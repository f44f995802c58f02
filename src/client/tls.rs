//! TLS that accepts what Go's does, as far as rustls can, and says so where it cannot.

use std::sync::Arc;

use kube::{Config, client::ConfigExt};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::{CertifiedKey, SingleCertAndKey},
};

const SUPPORTED: &str =
    "this program's TLS library takes RSA of 2048 bits or more, P-256, P-384 and Ed25519, but not P-521";
const WAY_AROUND: &str = "or run `kubectl proxy` and use its address";

/// As Go does, it passes over what is not a certificate that it can read.
pub fn authorities(pem: &[u8]) -> Result<Vec<Vec<u8>>, String> {
    let is_usable = |der: &CertificateDer| RootCertStore::empty().add(der.clone()).is_ok();
    let usable: Vec<_> =
        CertificateDer::pem_slice_iter(pem).flatten().filter(is_usable).map(|der| der.to_vec()).collect();
    if usable.is_empty() {
        Err("its certificate authority holds no PEM certificate".to_owned())
    } else {
        Ok(usable)
    }
}

pub fn identity(certificate: &[u8], key: &[u8]) -> Result<Arc<CertifiedKey>, String> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(certificate).flatten().collect();
    if chain.is_empty() {
        return Err("its client certificate holds no PEM certificate".to_owned());
    }
    let key =
        PrivateKeyDer::from_pem_slice(key).map_err(|_| "its client key holds no unencrypted PEM key")?;
    let key = rustls::crypto::ring::sign::any_supported_type(&key)
        .map_err(|_| format!("its client key cannot be used: {SUPPORTED}. Issue another, {WAY_AROUND}"))?;
    let identity = CertifiedKey::new(chain, key);
    match identity.keys_match() {
        Err(Error::InconsistentKeys(_)) => {
            Err("its client key is not that of its client certificate".to_owned())
        }
        // Only the server has to read the certificate, and it can read X.509 v1.
        _ => Ok(Arc::new(identity)),
    }
}

/// kube brings the system's authorities, and a service account's changing authority.
pub fn client_config(
    config: &Config,
    identity: Option<Arc<CertifiedKey>>,
) -> Result<ClientConfig, kube::Error> {
    let mut tls = config.rustls_client_config()?;
    if let Some(identity) = identity {
        tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
    }
    if let (Some(authorities), None) = (&config.root_cert, &config.root_cert_file) {
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(authorities.iter().map(|der| CertificateDer::from(&der[..])));
        let chains = WebPkiServerVerifier::builder_with_provider(store.into(), tls.crypto_provider().clone())
            .build()
            .map_err(|error| kube::Error::Service(error.into()))?;
        tls.dangerous()
            .set_certificate_verifier(Arc::new(Verifier { chains, authorities: authorities.clone() }));
    }
    Ok(tls)
}

/// Also accepts a certificate that is itself among the authorities.
#[derive(Debug)]
struct Verifier {
    chains: Arc<WebPkiServerVerifier>,
    authorities: Vec<Vec<u8>>,
}

/// The library does not get this far with a certificate that says it is an authority. These bytes are the user's own.
fn is_for_servers(certificate: &[u8]) -> bool {
    const EXTENDED_KEY_USAGE: &[u8] = &[6, 3, 0x55, 0x1d, 0x25];
    const SERVER_AUTH: &[u8] = &[6, 8, 0x2b, 6, 1, 5, 5, 7, 3, 1];
    let has = |identifier| memchr::memmem::find(certificate, identifier).is_some();
    !has(EXTENDED_KEY_USAGE) || has(SERVER_AUTH)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verdict = self.chains.verify_server_cert(certificate, intermediates, name, ocsp, now);
        // The library checks the dates before either of these.
        let lacks_only_an_issuer = match &verdict {
            Err(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => true,
            Err(Error::InvalidCertificate(CertificateError::Other(other))) => {
                other.to_string().contains("CaUsedAsEndEntity") && is_for_servers(certificate)
            }
            _ => false,
        };
        if !lacks_only_an_issuer
            || !self.authorities.iter().any(|authority| authority == certificate.as_ref())
        {
            return verdict;
        }
        verify_server_name(&ParsedCertificate::try_from(certificate)?, name)
            .map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.chains.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.chains.supported_verify_schemes()
    }
}

/// Turns the library's words for a failed handshake into a cause and a cure.
pub fn explain(error: String) -> String {
    let says = |word| error.contains(word);
    if says("UnsupportedSignatureAlgorithm") || says("BadSignature") {
        format!(
            "the signature on its certificate is wrong, or of a kind that cannot be checked: {SUPPORTED}. Check the authority, {WAY_AROUND}"
        )
    } else if says("HandshakeFailure") {
        format!(
            "it refused the TLS handshake, perhaps for its key: {SUPPORTED}. Give it another key, {WAY_AROUND}"
        )
    } else if says("CaUsedAsEndEntity") {
        format!(
            "its certificate is marked as an authority; give that very certificate as certificate-authority, {WAY_AROUND}"
        )
    } else if says("UnknownIssuer") {
        "its certificate is not from the kubeconfig's certificate-authority; get a current kubeconfig"
            .to_owned()
    } else {
        error
    }
}
