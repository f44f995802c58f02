//! From the last release to this one, in either order.

use std::cell::Cell;

use super::{
    faults::briefly,
    outages::{SHARED, exchange, gated_pair, install_crd, status_path},
    stack::{CHART, DAEMON, Stack, plugin_values, succeed},
};
use crate::{
    scene::*,
    support::{api::STRATEGIC, vcluster::setting},
};

const HOST_ONLY: &str = "audit.example.com/scanned";

async fn upgrade(namespace: &str, values: &str, chart_first: bool) {
    println!("{namespace}:");
    let last = setting("LAST_RELEASE_CHART").display().to_string();
    let values = format!("{values},hostConditions={{{SHARED}}}");
    let last_program = setting("LAST_RELEASE_BIN").display().to_string();
    let flags = ["plugin", "values", "--image=pod-status-syncer:last", "--host-condition", SHARED];
    let old_lines = succeed(&last_program, &flags).await;
    let stack = Stack::install(namespace, &old_lines).await;
    stack.release(&last, namespace, &format!("{values},image.tag=last")).await;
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
                stack.release(CHART, namespace, &format!("{values},image.tag=")).await;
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
        // The last release's values start this plugin.
        stack.upgrade_vcluster(&old_lines.replace(":last", concat!(":", env!("CARGO_PKG_VERSION")))).await;
        exchange(&pair).await;
        // The last release's fallback takes over what this one has stored.
        stack.upgrade_vcluster(&old_lines).await;
        exchange(&pair).await;
        assert!(stack.helm_test_passes(namespace).await);
        assert_eq!(pair.h.status_of(HOST_ONLY).await.as_deref(), Some("True"));
    }
    stack.uninstall().await;
}

#[tokio::test]
#[ignore = "also needs LAST_RELEASE_BIN and LAST_RELEASE_CHART; see docs/contributing/testing.md"]
async fn the_last_release_upgrades_in_either_order() {
    install_crd().await;
    upgrade("chart-first", "statusResource.enabled=true", true).await;
    upgrade("plugin-first", "statusResource.enabled=true", false).await;
}

/// In each rollout a stock replica runs beside ours, and deletes from a host pod whatever its virtual pod lacks.
#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn rolling_the_plugin_out_and_back_loses_no_host_condition() {
    let stack = Stack::install("rollout", "").await;
    let Pair { v, h } = gated_pair(&stack).await;
    h.set("auditor", HOST_ONLY, "True").await;
    v.shows(HOST_ONLY, "True").await;
    let tenants_writes = async {
        for status in ["True", "False"].into_iter().cycle() {
            briefly(v.try_patch("tenant", STRATEGIC, json!({"conditions": [condition(GATE, status)]})))
                .await
                .ok();
            sleep(SECOND).await;
            assert_eq!(h.status_of(HOST_ONLY).await.as_deref(), Some("True"));
        }
    };
    let is_shown = async |expected: bool| {
        let holds = async || {
            Some(briefly(v.api.try_get(&v.path())).await.ok()?)
                .filter(|v| find(v, HOST_ONLY).is_some() == expected)
        };
        within(120 * SECOND, "the virtual pod to follow", holds).await;
    };
    let roll_out = async {
        stack.upgrade_vcluster(&plugin_values(&[]).await).await;
        stack.wait_for_rollout().await;
        is_shown(false).await;
    };
    tokio::select! {
        () = tenants_writes => unreachable!(),
        () = roll_out => {}
    }
    stack.upgrade_vcluster("").await;
    stack.wait_for_rollout().await;
    is_shown(true).await;
    assert_eq!(h.status_of(HOST_ONLY).await.as_deref(), Some("True"));
    stack.uninstall().await;
}
