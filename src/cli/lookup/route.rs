//! Finds a route from this machine to a vcluster's API: a direct one, or else a port-forward.

use std::time::Duration;

use k8s_openapi::api::core::v1::Service;

use crate::{
    cli::{Error, Result},
    client::{Call, Cluster, Source, control_plane_selector, forward},
    sync::Verb,
};

/// A Service's address usually swallows packets from outside the cluster.
const TIMEOUT: Duration = Duration::from_millis(1500);
/// vcluster's certificate always has this name, and its pods this port.
const NAME: &str = "localhost";
const PORT: u16 = 8443;

async fn answers(cluster: &Cluster) -> bool {
    let reply = cluster.send(&Call::new(Verb::Get, "/version", "/version").within(TIMEOUT)).await;
    reply.err().is_none_or(|error| error.code().is_some())
}

/// `source` is the kubeconfig from vcluster's Secret.
pub async fn find(host: &Cluster, namespace: &str, vcluster: &str, source: Source) -> Result<Cluster> {
    // By default the kubeconfig names a port-forward that the user is to make. Another program may have that port.
    let exported = Cluster::new(source.clone()).await?;
    if !exported.server.ends_with(&format!("://{NAME}:{PORT}")) && answers(&exported).await {
        return Ok(exported);
    }
    let through = async |address: String, via: String| {
        let server = format!("https://{address}").parse().ok();
        let tls_server_name = source.tls_server_name.clone().or(Some(NAME.to_owned()));
        Cluster::new(Source { server, tls_server_name, direct: true, via: Some(via), ..source.clone() }).await
    };

    let service = host.get::<Service>(namespace, vcluster).await.unwrap_or_default();
    let address = service.and_then(|service| service.spec?.cluster_ip?.parse().ok());
    if let Some(address) = address.map(|ip| std::net::SocketAddr::new(ip, 443)) {
        let by_service = through(address.to_string(), format!("the Service {namespace}/{vcluster}")).await?;
        if answers(&by_service).await {
            return Ok(by_service);
        }
    }

    let forwarded = forward(host, namespace, control_plane_selector(vcluster, None), PORT).await.map_err(|cause| {
        Error::Invalid(format!(
            "the vcluster cannot be reached directly, nor by a port-forward: {cause}. Or give --virtual-context or --virtual-server"
        ))
    })?;
    let address = forwarded.ok_or_else(|| {
        Error::NotYet(format!("the vcluster {namespace}/{vcluster} has no pod that is Ready; start it"))
    })?;
    Ok(through(address.to_string(), format!("a port-forward to {namespace}/{vcluster}")).await?)
}
