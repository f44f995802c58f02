//! An HTTP and a SOCKS5 proxy on one port. Whatever they are asked for, they lead to one server on loopback.

use std::sync::{Arc, Mutex};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    task::JoinHandle,
};

pub struct Tunnels {
    pub address: String,
    /// The start of each connection, as text.
    requests: Arc<Mutex<Vec<String>>>,
    task: JoinHandle<()>,
}

impl Tunnels {
    pub async fn start(server: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, requests) = (listener.local_addr().unwrap().to_string(), Arc::new(Mutex::default()));
        let (server, seen) = (server.trim_start_matches("https://").to_owned(), Arc::clone(&requests));
        let task = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(carry(client, server.clone(), seen.clone()));
            }
        });
        Self { address, requests, task }
    }

    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

impl Drop for Tunnels {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn carry(mut client: TcpStream, server: String, seen: Arc<Mutex<Vec<String>>>) -> std::io::Result<()> {
    // Each step of either handshake is one small write that waits for its answer.
    let mut step = async |reply: &[u8]| {
        let mut request = vec![0; 1024];
        client.write_all(reply).await?;
        let length = client.read(&mut request).await?;
        Ok::<_, std::io::Error>(request[..length].to_vec())
    };
    let mut request = step(b"").await?;
    let done: &[u8] = if request.first() == Some(&5) {
        let has_password = request[2..].contains(&2);
        request = step(&[5, if has_password { 2 } else { 0 }]).await?;
        if has_password {
            request.extend(step(&[1, 0]).await?);
        }
        &[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]
    } else {
        b"HTTP/1.1 200 OK\r\n\r\n"
    };
    seen.lock().unwrap().push(String::from_utf8_lossy(&request).into_owned());
    client.write_all(done).await?;
    copy_bidirectional(&mut client, &mut TcpStream::connect(server).await?).await.map(drop)
}
