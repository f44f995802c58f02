//! Parsers for flag values. Each error is the cure, since clap names the flag and the value.

use std::net::SocketAddr;

use crate::client::control_plane::{Namespaced, Workload};
pub use crate::controller::parse::{name, namespace, selector, vcluster_name};

pub fn namespaced(text: &str) -> Result<Namespaced, &'static str> {
    let (first, second) = text.split_once('/').ok_or("write NAMESPACE/NAME")?;
    Ok(Namespaced { namespace: namespace(first)?, name: name(second)? })
}

pub fn workload(text: &str) -> Result<Workload, &'static str> {
    let (kinds, rest): (&[&str], _) = match text.split_once('/') {
        None => (Workload::ANY_KIND, text),
        Some((kind, rest)) => match kind.to_lowercase().trim_end_matches('s') {
            "statefulset" | "st" => (&["statefulsets"], rest),
            "deployment" | "deploy" => (&["deployments"], rest),
            _ => return Err("write NAME, statefulset/NAME or deployment/NAME"),
        },
    };
    Ok(Workload { kinds, name: name(rest)? })
}

pub fn server(text: &str) -> Result<http::Uri, &'static str> {
    let url = text.parse::<http::Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("https" | "http")));
    url.ok_or("write a URL such as https://demo.team:443")
}

/// `:8080` means every address, as it does for Kubernetes' own components.
pub fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let text = match text.split_once(':') {
        Some(("", port)) => format!("[::]:{port}"),
        Some(("localhost", port)) => format!("127.0.0.1:{port}"),
        _ => text.to_owned(),
    };
    text.parse().map_err(|_| "write an address and a port, such as 127.0.0.1:8080 or [::]:8080")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workloads_are_written_as_for_kubectl() {
        for (text, kinds) in [
            ("x", Some(Workload::ANY_KIND)),
            ("sts/x", Some(&["statefulsets"][..])),
            ("StatefulSet/x", Some(&["statefulsets"])),
            ("deployments/x", Some(&["deployments"])),
            ("job/x", None),
        ] {
            assert_eq!(workload(text).ok().map(|workload| workload.kinds), kinds, "{text}");
        }
    }
}
