//! The probe, which anyone who can reach vcluster can ask.

use futures::future::join_all;

use super::daemon_faults::while_counting;
use crate::scene::*;

#[tokio::test]
async fn it_tells_nothing_about_the_host_and_calls_no_server() {
    let mapping = json!({"enabled": true, "mappings": {"byName": {"a": "secret-name"}}});
    let bench = BesidePlugin::with(
        scene_for_plugin().await,
        "",
        json!({"sync": {"toHost": {"namespaces": mapping}}}),
        "",
    )
    .await;
    let own = &bench.host_namespace;
    let annotated = async || {
        bench.host.get(&format!("{}/demo-0", bench.host_pods())).await["metadata"]["annotations"].clone()
    };
    let expected = json!({"pod-status-syncer.dev/host-namespaces": format!("secret-name,{own}")});
    eventually("the annotation that only the host's side can read", async || annotated().await == expected)
        .await;

    let requests =
        || bench.proxies.iter().map(|proxy| proxy.seen(|request| request.verb == "get").len()).sum::<usize>();
    let before = requests();
    let right = format!("namespace={own}&namespace=secret-name");
    for guess in ["", "namespace=wrong", &format!("namespace={own}"), &right, "namespace=*", "lease=true"] {
        let answer = bench.probe(&format!("?{guess}")).await.unwrap();
        let checksum = u16::try_from(answer["rulesChecksum"].as_u64().unwrap()).unwrap();
        assert_eq!(
            answer,
            json!({"writesInStep": true, "fallback": false, "virtualScheduler": false, "rulesChecksum": checksum}),
            "{guess}"
        );
    }
    assert_eq!(requests(), before);
}

#[tokio::test]
async fn a_flood_of_keep_alive_connections_stops_no_write() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let daemon = bench.leading_daemon(&[]).await;
    let (pair, holder) = (bench.synced("web").await, bench.holder().await);
    // Each of these keeps one connection, and takes a dropped connection for a failure.
    let ask = async |_| {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        let mut connection = tokio::net::TcpStream::connect(("127.0.0.1", bench.plugin.port)).await.unwrap();
        for _ in 0..12 {
            connection
                .write_all(b"GET /pod-status-syncer/handover?lease=true HTTP/1.1\r\nHost: x\r\n\r\n")
                .await
                .unwrap();
            let mut reply = Vec::new();
            while !reply.ends_with(b"}") {
                assert_ne!(connection.read_buf(&mut reply).await.unwrap(), 0);
            }
            assert!(reply.starts_with(b"HTTP/1.1 200"));
            sleep(SECOND).await;
        }
    };
    while_counting(&pair, async { drop(join_all((0..1000).map(ask)).await) }).await;
    assert_eq!((bench.holder().await, daemon.warnings()), (holder, Vec::new()));
    assert_eq!(daemon.logged("syncing pod status").len(), 1);
}
