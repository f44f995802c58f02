//! `/metrics`, and the docs, rules and dashboard that speak of it.

use std::collections::BTreeSet;

use crate::scene::*;

fn names_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':');
    words
        .filter(|word| word.len() > "pod_status_syncer_".len() && word.starts_with("pod_status_syncer_"))
        .collect()
}

#[tokio::test]
async fn metrics_tell_what_happened_and_name_no_pod() {
    let scene = Scene::new().await;
    let pair = scene.pair("telltale").await;
    let daemon = scene.daemon(&["--refresh-interval=200ms"]).await;
    scene.at_rest().await;
    pair.v.set("tenant", GATE, "Telltale").await;
    pair.h.shows(GATE, "Telltale").await;
    scene.at_rest().await;
    scene.host_proxy.cut();
    eventually("a new watch", async || daemon.logged("connected").len() == 3).await;
    daemon.refreshes(2).await;

    for (series, expected) in [
        (r#"writes_total{direction="up",outcome="success"}"#, 1.0),
        (r#"writes_total{direction="down",outcome="success"}"#, 1.0),
        (r#"writes_total{direction="down",outcome="refused"}"#, 0.0),
        (r#"sync_lag_seconds_count{direction="down"}"#, 1.0),
        (r#"queue_depth{direction="up"}"#, 0.0),
        (r#"watch_restarts_total{cluster="host"}"#, 1.0),
        (r#"watch_restarts_total{cluster="virtual"}"#, 0.0),
        (r#"pods{state="not_ready"}"#, 1.0),
        (r#"mode{mode="writing"}"#, 1.0),
        (r#"mode{mode="observing"}"#, 0.0),
        (r#"ready_reason{reason="InSync"}"#, 1.0),
        (concat!(r#"build_info{version=""#, env!("CARGO_PKG_VERSION"), r#""}"#), 1.0),
        ("pairs", 1.0),
        ("ready", 1.0),
    ] {
        assert_eq!(daemon.metric(series).await, expected, "{series}");
    }
    assert!(daemon.metric(r#"sync_lag_seconds_sum{direction="down"}"#).await > 0.0);
    let contact = daemon.metric(r#"last_contact_timestamp_seconds{cluster="virtual"}"#).await;
    assert!((std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - contact).abs() < 60.0);
    assert!(!daemon.metrics().await.to_lowercase().contains("telltale"));
}

#[tokio::test]
async fn the_dashboard_and_rules_use_real_metrics_and_the_docs_cover_all() {
    let scene = Scene::new().await;
    let metrics = scene.daemon(&[]).await.metrics().await;
    for user in [
        include_str!("../../../charts/pod-status-syncer/files/dashboard.json"),
        include_str!("../../../charts/alerts.yaml"),
    ] {
        assert!(
            names_in(user).len() > 3 && names_in(user).is_subset(&names_in(&metrics)),
            "{:?}",
            names_in(user)
        );
    }
    for family in
        metrics.lines().filter_map(|line| line.strip_prefix("# TYPE pod_status_syncer_")?.split(' ').next())
    {
        assert!(
            include_str!("../../../docs/reference/health.md").contains(&format!("`{family}`")),
            "{family}"
        );
    }
}
