//! Parsers for flag values. Each error says only what to write, since clap names the flag and the value.

use std::net::SocketAddr;

use crate::{
    client::{NamespacedName, Workload},
    sync::parse::{self, name, namespace},
};

pub fn namespaced(text: &str) -> Result<NamespacedName, &'static str> {
    let (first, second) = text.split_once('/').ok_or("write NAMESPACE/NAME")?;
    Ok(NamespacedName { namespace: namespace(first)?, name: name(second)? })
}

pub fn workload(text: &str) -> Result<Workload, &'static str> {
    let Some((kind, rest)) = text.split_once('/') else { return name(text).map(Workload::Either) };
    match kind.to_lowercase().trim_end_matches('s') {
        "statefulset" | "st" => name(rest).map(Workload::StatefulSet),
        "deployment" | "deploy" => name(rest).map(Workload::Deployment),
        _ => Err("write NAME, statefulset/NAME or deployment/NAME"),
    }
}

pub fn server(text: &str) -> Result<http::Uri, &'static str> {
    let url = text.parse::<http::Uri>().ok().filter(|url| matches!(url.scheme_str(), Some("https" | "http")));
    url.ok_or("write a URL such as https://demo.team:443")
}

pub fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse::quantity(text).filter(|bytes| *bytes >= 65536.0);
    bytes.map(|bytes| bytes as usize).ok_or("write a size of 64Ki or more, such as 32Mi")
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
        let x = || "x".to_owned();
        for (text, expected) in [
            ("x", Some(Workload::Either(x()))),
            ("sts/x", Some(Workload::StatefulSet(x()))),
            ("StatefulSet/x", Some(Workload::StatefulSet(x()))),
            ("deployments/x", Some(Workload::Deployment(x()))),
            ("job/x", None),
        ] {
            assert_eq!(workload(text).ok(), expected, "{text}");
        }
    }
}
