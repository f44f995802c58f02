//! The dashboard's queries, asked of a real Prometheus that scrapes real daemons.

use super::*;
use crate::support::process::{Process, free_port};

#[tokio::test]
#[ignore = "needs helm and prometheus; .ci/run runs it"]
async fn tools_each_query_returns_data_and_each_vcluster_has_one_row() {
    let (scene, stock) = (Scene::new().await, Scene::bare().await);
    let mut daemons = vec![("demo", scene.daemon(&["--refresh-interval=1s"]).await)];
    daemons.extend([("demo", scene.spawn(&[])), ("stock", stock.spawn(&[]))]);
    let mut targets = Vec::new();
    for (vcluster, daemon) in &daemons {
        // The labels that the ServiceMonitor adds.
        let labels = json!({"vcluster": vcluster, "vcluster_namespace": "team"});
        targets.push(
            json!({"targets": [daemon.logs_once("starting").await["admin_address"]], "labels": labels}),
        );
    }
    let config = json!({"global": {"scrape_interval": "1s"}, "scrape_configs": [{"job_name": "s", "static_configs": targets}]});
    let address = format!("127.0.0.1:{}", free_port());
    let mut prometheus = command("prometheus", &["--web.listen-address", &address]);
    prometheus.arg("--config.file").arg(scene.write("prometheus.json", config.to_string()));
    prometheus.arg("--storage.tsdb.path").arg(scene.file("data"));
    let _prometheus = Process::start(&mut prometheus, &scene.file("prometheus.log")).unwrap();
    let ask = async |query: &str| {
        let query = query
            .replace("$namespace", "team")
            .replace("$vcluster", "demo")
            .replace("$__rate_interval", "1m");
        let query: String = form_urlencoded::byte_serialize(query.as_bytes()).collect();
        let reply =
            Api::plain(&format!("http://{address}")).try_get(&format!("/api/v1/query?query={query}")).await;
        reply.unwrap_or_default()["data"]["result"].as_array().cloned().unwrap_or_default()
    };

    let dashboard: Value =
        include_str!("../../../charts/pod-status-syncer/files/dashboard.json").parse().unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let mut queries: Vec<_> = panels
        .flat_map(|panel| panel["targets"].as_array())
        .flatten()
        .map(|target| text(&target["expr"]))
        .collect();
    for variable in &dashboard["templating"]["list"].as_array().unwrap()[1..] {
        queries
            .push(text(&variable["query"]).trim_start_matches("label_values(").rsplit_once(", ").unwrap().0);
    }
    let pair = scene.synced("web").await;
    for query in &queries {
        eventually(query, async || {
            round_trip(&pair, &format!("Value{}", fastrand::u32(..))).await;
            ask(query).await.iter().any(|series| series["value"][1] != "NaN")
        })
        .await;
    }
    eventually("a row for each", async || {
        let rows = ask(queries[0]).await;
        let mut rows: Vec<_> =
            rows.iter().map(|row| ["vcluster", "state"].map(|label| text(&row["metric"][label]))).collect();
        rows.sort();
        rows == [["demo", "syncing"], ["stock", "not-adopted"]]
    })
    .await;

    let mut uids = std::collections::BTreeSet::from([text(&dashboard["uid"]).to_owned()]);
    for namespace in ["a", "b"] {
        let mut template = helm("template", namespace, "dashboard.enabled=true");
        template.args(["--kube-version=1.34.0", "--show-only=templates/dashboard.yaml"]);
        let map: Value = serde_saphyr::from_str(&run(template).await.stdout).unwrap();
        let copy: Value = text(map["data"].as_object().unwrap().values().next().unwrap()).parse().unwrap();
        assert!(copy["panels"] == dashboard["panels"] && uids.insert(text(&copy["uid"]).to_owned()));
    }
}
