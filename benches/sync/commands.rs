//! `status` and `check` beside listing both clusters' pods, and `list -A` and `check -A` on a host with many vclusters.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use serde_json::json;
use tokio::process::Command;

use crate::{
    BINARY,
    figures::{Figure, Figures, percentile},
    fill::Template,
    lists,
    support::{
        api::Api,
        daemon::{self, Daemon},
        lab::{Flavor, Lab, Server},
        pods::Site,
    },
};

const SIZES: [usize; 2] = [100, 10_000];
const VCLUSTERS: usize = 200;
const TRIES: usize = 5;

async fn median(work: impl AsyncFn()) -> Duration {
    let mut times = Vec::new();
    for _ in 0..TRIES {
        let began = Instant::now();
        work().await;
        times.push(began.elapsed());
    }
    percentile(50, times)
}

/// Returns standard output. An exit code of 1 is a verdict, and no failure.
async fn run(program: &str, args: &[&str], kubeconfig: &Path) -> String {
    let output = Command::new(program).args(args).env("KUBECONFIG", kubeconfig).output().await.unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// What vcluster's chart and vcluster put on the host. It has yet to hand over, so `check` makes its dry run too.
async fn install_vcluster(host: &Api, namespace: &str, virt: &Server) {
    let labels = json!({"app": "vcluster", "release": "demo"});
    let pod = json!({"containers": [{"name": "syncer", "image": "vcluster:0.36.1"}]});
    let spec = json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
    let set = json!({"metadata": {"name": "demo", "labels": labels}, "spec": spec});
    host.create(&format!("/apis/apps/v1/namespaces/{namespace}/statefulsets"), set).await;
    let objects = format!("/api/v1/namespaces/{namespace}");
    host.create(
        &format!("{objects}/pods"),
        json!({"metadata": {"name": "demo-0", "labels": labels}, "spec": pod}),
    )
    .await;
    let kubeconfig = std::fs::read_to_string(virt.write_kubeconfig("admin", "default")).unwrap();
    for (name, data) in
        [("vc-demo", json!({"config": kubeconfig})), ("vc-config-demo", json!({"config.yaml": "{}"}))]
    {
        host.create(&format!("{objects}/secrets"), json!({"metadata": {"name": name}, "stringData": data}))
            .await;
    }
}

pub async fn measure(figures: &Figures) {
    let lab = Lab::start(Flavor::default(), Flavor::default()).await.unwrap();
    let site = Site::prepare(lab.virt.admin(), lab.host.admin(), "shop", "team").await;
    let host = lab.host.write_kubeconfig("admin", "team");
    install_vcluster(&site.host, "team", &lab.virt).await;
    let add = async |number| {
        site.host.create_namespace(&format!("team-{number}")).await;
        install_vcluster(&site.host, &format!("team-{number}"), &lab.virt).await;
    };
    stream::iter(1..VCLUSTERS).for_each_concurrent(8, add).await;
    figures.begin(&format!("Commands, {VCLUSTERS} vclusters with no pods"));
    for command in ["list", "check"] {
        let time = median(async || {
            let report: serde_json::Value =
                run(&BINARY, &[command, "-A", "-o", "json"], &host).await.parse().unwrap();
            assert_eq!(report["vclusters"].as_array().unwrap().len(), VCLUSTERS);
        });
        figures.record(&format!("{command} -A"), Figure::Time(time.await));
    }

    let virt = lab.virt.write_kubeconfig("admin", "shop");
    let daemon = Daemon::spawn(daemon::command(&*BINARY, "run", &virt, &host).arg("--sole-writer"));
    let template = Template::new(&lab, &site, "True").await;
    drop(daemon);
    let mut pairs = 1;
    for size in SIZES {
        template.copy(pairs..size).await;
        pairs = size;
        figures.begin(&format!("Commands, {size} pairs"));
        let raw = median(async || _ = lists::floor(&site).await).await;
        let get_pods = async |kubeconfig| drop(run("kubectl", &["get", "pods"], kubeconfig).await);
        let kubectl = median(async || _ = tokio::join!(get_pods(&virt), get_pods(&host))).await;
        for command in ["status", "check"] {
            let time = median(async || {
                let report = run(&BINARY, &[command, "-n", "team", "-o", "json"], &host).await;
                assert!(report.contains(&format!(": {size},")), "{report}");
            });
            let time = time.await;
            figures.record(&format!("{command} ÷ kubectl get pods on both"), Figure::Ratio(time, kubectl));
            figures.record(&format!("{command} ÷ reading both lists"), Figure::Ratio(time, raw));
        }
    }
}
