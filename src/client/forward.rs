//! A port on this machine that leads to a pod, as `kubectl port-forward` makes one.

use std::net::{Ipv4Addr, SocketAddr};

use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{ListParams, Portforwarder},
};
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::{Cluster, call::TIMEOUT, causes};

/// One port of whichever Ready pod has these labels.
#[derive(Clone)]
struct PodPort {
    pods: Api<Pod>,
    selector: String,
    port: u16,
}

impl PodPort {
    /// The pod is chosen anew for each connection, since a rollout may have replaced the pod. `None` if none is Ready.
    async fn open(&self) -> Result<Option<Portforwarder>, kube::Error> {
        let is_ready = |pod: &Pod| {
            let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
            pod.metadata.deletion_timestamp.is_none()
                && conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
        };
        let pods = self.pods.list(&ListParams::default().labels(&self.selector)).await?;
        let Some(name) = pods.into_iter().find(is_ready).and_then(|pod| pod.metadata.name) else {
            return Ok(None);
        };
        self.pods.portforward(&name, &[self.port]).await.map(Some)
    }

    async fn carry(self, mut socket: TcpStream) -> Option<()> {
        socket.set_nodelay(true).ok();
        let mut forwarder = self.open().await.ok()??;
        copy_bidirectional(&mut socket, &mut forwarder.take_stream(self.port)?).await.ok();
        forwarder.abort();
        Some(())
    }
}

/// The port lasts until the process ends, and carries TLS from end to end. `None` if no pod is Ready.
pub async fn forward(
    cluster: &Cluster,
    namespace: &str,
    selector: String,
    port: u16,
) -> Result<Option<SocketAddr>, String> {
    let pod_port = PodPort { pods: Api::namespaced(cluster.client(), namespace), selector, port };
    // One trial comes first, since a connection that fails later can only be closed.
    let trial = timeout(TIMEOUT, pod_port.open()).await.map_err(|_| "no answer in time")?;
    let Some(trial) = trial.map_err(|error| causes::describe(&error))? else { return Ok(None) };
    trial.abort();

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(|error| error.to_string())?;
    let address = listener.local_addr().map_err(|error| error.to_string())?;
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(pod_port.clone().carry(socket));
        }
    });
    Ok(Some(address))
}
