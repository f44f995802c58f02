//! Which of a kubeconfig's credentials are sent, where client-go decides otherwise than kube.

use std::fs;

use http::{HeaderValue, header::AUTHORIZATION};
use kube::Config;
use secrecy::ExposeSecret;

pub fn as_client_go(mut config: Config) -> Result<Config, String> {
    let user = &mut config.auth_info;
    match config.cluster_url.scheme_str() {
        Some("https") if config.accept_invalid_certs && config.root_cert.is_some() => {
            return Err("it has insecure-skip-tls-verify and a certificate authority; remove one".into());
        }
        Some("https") => {}
        // No credential is sent in the clear. Impersonation goes along, for a proxy that adds its own.
        Some("http") => {
            let given = std::mem::take(user);
            user.impersonate = given.impersonate;
            user.impersonate_uid = given.impersonate_uid;
            user.impersonate_groups = given.impersonate_groups;
            user.impersonate_user_extra = given.impersonate_user_extra;
        }
        _ => return Err("its server is not a URL such as https://host:6443".to_owned()),
    }

    // kube would send a token file's last newline, and panics on a token that cannot be a header.
    let inline = user.token.take().map(|token| token.expose_secret().to_owned());
    let token = match (user.token_file.take().map(|file| (fs::read_to_string(&file), file)), inline) {
        (Some((Ok(token), _)), _) | (_, Some(token)) => token,
        (Some((Err(cause), file)), None) => return Err(format!("cannot read {file}: {cause}")),
        (None, None) => String::new(),
    };
    let token = token.trim_start_matches('\u{feff}').trim();
    if !token.is_empty() {
        let mut header = HeaderValue::from_bytes(format!("Bearer {token}").as_bytes())
            .map_err(|_| "its token has a line break or another control character")?;
        header.set_sensitive(true);
        config.headers.push((AUTHORIZATION, header));
        user.password = None;
        user.auth_provider = None;
    }
    if !token.is_empty() || user.client_certificate.is_some() || user.client_certificate_data.is_some() {
        user.exec = None;
    }
    Ok(config)
}
