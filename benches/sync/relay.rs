//! The floor of the daemon's CPU: the same watches and write on the same libraries, with nothing decoded or planned.

use std::time::Duration;

use futures::{StreamExt, stream};
use http_body_util::BodyExt;
use kube::client::Body;
use serde_json::{Value, json};
use tokio::{sync::oneshot, time::sleep};

use crate::{
    changes::{between, events},
    support::{
        api::Api,
        lab::{Lab, kubeconfig, token},
        pods::{GATE, Pair, Site},
    },
};

/// In the reason of each change that is to be relayed.
const MARK: &str = "Relay";
const CHANGES: usize = 100;
/// About as far apart as the daemon's changes come.
const GAP: Duration = Duration::from_millis(45);

pub async fn cpu_a_change(lab: &Lab, site: &Site, Pair { v, h }: &Pair) -> Duration {
    let kubeconfigs =
        [&lab.virt, &lab.host].map(|server| kubeconfig(server.address(), token("admin"), "default"));
    let (site, host_pod, (ready, is_ready)) = (site.clone(), h.path(), oneshot::channel());
    let relay = tokio::task::spawn_blocking(move || run(kubeconfigs, &site, &host_pod, ready));
    is_ready.await.unwrap();
    for number in 0..CHANGES {
        let condition = json!({"type": GATE, "status": "True", "reason": format!("{MARK}{number}")});
        v.patch("tenant", json!({"conditions": [condition]})).await;
        sleep(GAP).await;
    }
    relay.await.unwrap()
}

/// On a thread of its own, answers each marked change with a write to `host_pod`.
fn run(kubeconfigs: [Value; 2], site: &Site, host_pod: &str, ready: oneshot::Sender<()>) -> Duration {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let [virt, host] = kubeconfigs.map(Api::new);
        let watches = [events(&virt, site.virtual_pods()).await, events(&host, site.host_pods()).await];
        let changes = stream::select_all(watches.map(StreamExt::boxed)).filter_map(async |line| {
            between(&line, MARK)
                .map(|number| format!(r#"[{{"op":"add","path":"/status/reason","value":"{number}"}}]"#))
        });
        ready.send(()).unwrap();
        let before = thread_cpu();
        let write = async |patch: String| {
            let request = http::Request::patch(format!("{host_pod}/status"))
                .header("content-type", "application/json-patch+json")
                .body(Body::from(patch.into_bytes()));
            let reply = host.0.send(request.unwrap()).await.unwrap();
            assert!(reply.status().is_success());
            reply.into_body().collect().await.unwrap();
        };
        changes.take(CHANGES).for_each_concurrent(None, write).await;
        (thread_cpu() - before) / CHANGES as u32
    })
}

fn thread_cpu() -> Duration {
    let stat = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap();
    Duration::from_nanos(stat.split(' ').next().unwrap().parse().unwrap())
}
