//! Which proxy leads to a server, by Go's rules, so that it is the one that kubectl takes.

use std::{fmt, net::IpAddr};

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

#[derive(Clone)]
pub struct Proxy {
    pub route: Intercept,
    /// The setting that names it.
    origin: &'static str,
}

/// Without any user name or password.
impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let url = self.route.uri().to_string();
        write!(f, "the proxy {} from {}", url.trim_end_matches('/'), self.origin)
    }
}

pub fn environment(name: &str) -> Option<String> {
    let mut values =
        [name.to_owned(), name.to_lowercase()].into_iter().filter_map(|name| std::env::var(name).ok());
    values.find(|value| !value.is_empty())
}

/// `configured` is the kubeconfig's `proxy-url`, which wins over all of the environment.
pub fn choose(
    server: &Uri,
    configured: Option<&str>,
    environment: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>, String> {
    let is_tls = server.scheme_str() == Some("https");
    let variable = if is_tls { "HTTPS_PROXY" } else { "HTTP_PROXY" };
    let (origin, url) = match (configured, environment(variable)) {
        (Some(url), _) => ("proxy-url", url.to_owned()),
        (None, Some(url)) if !is_exempt(server, is_tls, &environment("NO_PROXY").unwrap_or_default()) => {
            (variable, url)
        }
        _ => return Ok(None),
    };
    let route = Matcher::builder().all(url).build().intercept(server);
    let route = route
        .filter(|route| matches!(route.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")));
    // Not quoted, as it may hold a password.
    let route = route.ok_or_else(|| format!("{origin} is not an http, https or socks5 URL"))?;
    Ok(Some(Proxy { route, origin }))
}

fn is_exempt(server: &Uri, is_tls: bool, no_proxy: &str) -> bool {
    let host = server.host().unwrap_or_default();
    let is_loopback =
        host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok_and(|address| address.is_loopback());
    let port = server.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
    // The matcher knows addresses, networks and domains, but no ports and no `*.`.
    let entries = no_proxy.split(',').map(str::trim).filter_map(|entry| match entry.rsplit_once(':') {
        Some((name, only)) if !name.contains(':') || name.ends_with(']') => {
            (only.parse() == Ok(port)).then(|| name.trim_matches(['[', ']']))
        }
        _ => Some(entry),
    });
    let entries: Vec<_> = entries.collect();
    // In Go, a leading dot leaves the domain itself out.
    let domains = entries
        .iter()
        .map(|entry| entry.trim_start_matches('*'))
        .filter(|entry| entry.strip_prefix('.') != Some(host));
    let matcher = Matcher::builder().all("http://proxy").no(domains.collect::<Vec<_>>().join(",")).build();
    is_loopback || host == "localhost" || entries.contains(&"*") || matcher.intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rules_are_gos() {
        for (server, configured, no_proxy, expected) in [
            ("https://api.example.com", None, "", Some("http://secure:1 from HTTPS_PROXY")),
            ("http://api.example.com", None, "", Some("http://plain:1 from HTTP_PROXY")),
            ("https://127.0.0.2:6443", None, "", None),
            ("https://[::1]:6443", None, "", None),
            ("https://localhost:6443", None, "", None),
            (
                "https://localhost",
                Some("socks5://u:hunter2@own:1"),
                "*",
                Some("socks5://own:1 from proxy-url"),
            ),
            ("https://api.example.com", None, "other,, example.com,", None),
            ("https://api.example.com", None, "*.example.com", None),
            ("https://example.com", None, ".example.com", Some("HTTPS_PROXY")),
            ("https://notexample.com", None, "example.com", Some("HTTPS_PROXY")),
            ("https://api.example.com", None, "example.com:443", None),
            ("https://api.example.com", None, "example.com:6443", Some("HTTPS_PROXY")),
            ("https://10.1.2.3:6443", None, "10.0.0.0/8", None),
            ("https://10.1.2.3:6443", None, "*", None),
            ("https://[fd00::1]:6443", None, "fd00::1", None),
            ("https://[fd00::1]:6443", None, "[fd00::1]:6443", None),
        ] {
            let environment = |name: &str| {
                let values =
                    [("HTTPS_PROXY", "secure:1"), ("HTTP_PROXY", "http://plain:1"), ("NO_PROXY", no_proxy)];
                values.into_iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_owned())
            };
            let found = choose(&server.parse().unwrap(), configured, environment)
                .unwrap()
                .map(|proxy| proxy.to_string());
            assert_eq!(found.is_some(), expected.is_some(), "{server} {no_proxy}");
            assert!(
                found.iter().zip(expected).all(|(found, expected)| found.ends_with(expected)),
                "{found:?}"
            );
        }
    }
}
