//! From the last release to this one, in either order.

use std::cell::Cell;

use super::{
    outages::{SHARED, exchange, gated_pair, install_crd, status_path},
    stack::{CHART, DAEMON, Stack, succeed},
};
use crate::{scene::*, support::vcluster::setting};

const HOST_ONLY: &str = "audit.example.com/scanned";

async fn upgrade(namespace: &str, values: &str, chart_first: bool) {
    println!("{namespace}:");
    let last = setting("LAST_RELEASE_CHART").display().to_string();
    let values = format!("{values},hostConditions={{{SHARED}}}");
    // The last release prints the plugin's values in its notes.
    let flags = ["--dry-run=client", "-n", namespace, "--set=vcluster.name=demo", "--set", &values];
    let notes = succeed("helm", &[&["install", "s", &last][..], &flags].concat()).await;
    let from_plugins = notes.lines().skip_while(|line| *line != "plugins:");
    let old_lines = from_plugins.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
    let stack = Stack::install(namespace, &old_lines).await;
    stack.release(&last, namespace, &values).await;
    let pair = gated_pair(&stack).await;
    pair.h.set("auditor", HOST_ONLY, "True").await;
    let stored = stack.host.merge(&status_path(&stack), json!({"spec": {"interval": "20s"}})).await;

    let (done, exchanges) = (Cell::new(false), Cell::new(0));
    let writes = async {
        while !done.get() {
            exchange(&pair).await;
            exchanges.set(exchanges.get() + 1);
            sleep(SECOND / 5).await;
        }
    };
    let steps = async {
        for is_chart in [chart_first, !chart_first] {
            if is_chart {
                stack.release(CHART, namespace, &values).await;
            } else {
                stack.hand_over(&[concat!("--image=pod-status-syncer:", env!("CARGO_PKG_VERSION"))]).await;
            }
            // Custom conditions flow in between, too.
            let before = exchanges.get();
            within(120 * SECOND, "writes", async || (exchanges.get() > before + 10).then_some(())).await;
        }
        done.set(true);
    };
    tokio::join!(writes, steps);
    println!("  {} simultaneous writes, all arrived", exchanges.get());

    stack.led_by(DAEMON).await;
    assert_eq!(
        (pair.h.status_of(HOST_ONLY).await, pair.v.status_of(HOST_ONLY).await),
        (Some("True".into()), None)
    );
    let object = stack.host.get(&status_path(&stack)).await;
    assert_eq!([&object["metadata"]["uid"], &object["spec"]], [&stored["metadata"]["uid"], &stored["spec"]]);
    stack.scale_daemon(0).await;
    exchange(&pair).await;

    if chart_first {
        // The last release's fallback takes over what this one has stored.
        stack.upgrade_vcluster(&old_lines).await;
        exchange(&pair).await;
        assert!(stack.helm_test_passes(namespace).await);
    }
    stack.uninstall().await;
}

#[tokio::test]
#[ignore = "also needs LAST_RELEASE_BIN and LAST_RELEASE_CHART; see docs/contributing/testing.md"]
async fn the_last_release_upgrades_in_either_order() {
    install_crd().await;
    upgrade("chart-first", "statusResource.enabled=true", true).await;
    upgrade("plugin-first", "statusResource.enabled=true", false).await;
    upgrade("unelected", "statusResource.enabled=true,leaderElect=false,replicaCount=1", false).await;
}
