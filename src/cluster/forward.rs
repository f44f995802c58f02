//! A port on this machine that leads to a pod, as `kubectl port-forward` makes one.

use std::net::{Ipv4Addr, SocketAddr};

use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpStream},
    time::timeout,
};

use super::{Cluster, DEADLINE, connect};

impl Cluster {
    /// It lasts until the process ends. What passes is TLS from end to end.
    pub async fn forward(&self, namespace: &str, pod: &str, port: u16) -> Result<SocketAddr, String> {
        let pods: Api<Pod> = Api::namespaced(self.client.lock().clone(), namespace);
        // Once beforehand, since a connection that fails later can only be closed.
        let trial =
            timeout(DEADLINE, pods.portforward(pod, &[port])).await.map_err(|_| "no answer in time")?;
        trial.map_err(|error| describe(&error))?.abort();

        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.map_err(|error| error.to_string())?;
        let (address, pod) = (listener.local_addr().map_err(|error| error.to_string())?, pod.to_owned());
        tokio::spawn(async move {
            while let Ok((socket, _)) = listener.accept().await {
                tokio::spawn(carry(socket, pods.clone(), pod.clone(), port));
            }
        });
        Ok(address)
    }
}

async fn carry(mut socket: TcpStream, pods: Api<Pod>, pod: String, port: u16) -> Option<()> {
    socket.set_nodelay(true).ok();
    let mut forwarder = pods.portforward(&pod, &[port]).await.ok()?;
    copy_bidirectional(&mut socket, &mut forwarder.take_stream(port)?).await.ok();
    forwarder.abort();
    Some(())
}

fn describe(error: &kube::Error) -> String {
    match connect::describe(error) {
        text if text.contains("403") => {
            "it is forbidden (403); grant get and create on pods/portforward".to_owned()
        }
        text => text,
    }
}
