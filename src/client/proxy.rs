//! The route through a proxy. kube's own exceptions refuse a `NO_PROXY` with an empty entry, and proxy loopback.

use std::{env, net::IpAddr};

use http::Uri;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

pub fn port(url: &Uri) -> u16 {
    url.port_u16().unwrap_or(match url.scheme_str() {
        Some("http") => 80,
        Some("socks5" | "socks5h") => 1080,
        _ => 443,
    })
}

fn is_loopback(server: &Uri) -> bool {
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// Splits a proxy's URL into its address and its credentials. The error does not quote the URL, for their sake.
pub fn route(proxy: &Uri, server: &Uri) -> Result<Intercept, &'static str> {
    let route = Matcher::builder().all(proxy.to_string()).build().intercept(server);
    route
        .filter(|route| matches!(route.uri().scheme_str(), Some("http" | "https" | "socks5" | "socks5h")))
        .ok_or("HTTPS_PROXY or its proxy-url is not an http, https or socks5 URL")
}

pub fn no_proxy() -> String {
    let mut values = ["NO_PROXY", "no_proxy"].into_iter().filter_map(|name| env::var(name).ok());
    values.find(|value| !value.is_empty()).unwrap_or_default()
}

/// Whether `HTTPS_PROXY` does not apply to the server.
pub fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    // The matcher knows no ports and no `*.`, and its `*` does not cover addresses.
    let own_port = format!(":{}", port(server));
    let entries = no_proxy.split(',').map(|entry| entry.trim().trim_end_matches(&own_port));
    let entries: Vec<_> = entries.map(|entry| entry.trim_start_matches("*.")).collect();
    let matcher = Matcher::builder().https("http://proxy").no(entries.join(",")).build();
    is_loopback(server) || entries.contains(&"*") || matcher.intercept(server).is_none()
}

#[cfg(test)]
mod tests {
    #[test]
    fn loopback_and_what_no_proxy_names_are_exempt() {
        for (server, no_proxy, is_exempt) in [
            ("https://api.example.com", "", false),
            ("http://api.example.com", "", true),
            ("https://127.0.0.2:6443", "", true),
            ("https://[::1]:6443", "", true),
            ("https://localhost:6443", "", true),
            ("https://api.example.com", "other,, example.com,", true),
            ("https://api.example.com", "*.example.com", true),
            ("https://notexample.com", "example.com", false),
            ("https://api.example.com", "example.com:443", true),
            ("https://api.example.com", "example.com:6443", false),
            ("https://10.1.2.3:6443", "10.0.0.0/8", true),
            ("https://10.1.2.3:6443", "*", true),
            ("https://[fd00::1]:6443", "fd00::1", true),
        ] {
            assert_eq!(
                super::is_exempt(&server.parse().unwrap(), no_proxy),
                is_exempt,
                "{server} {no_proxy}"
            );
        }
    }
}
