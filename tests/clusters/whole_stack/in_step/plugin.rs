//! vcluster does not notice that its plugin has died or hangs, so the plugin must replace itself.

use std::time::Instant;

use crate::{
    scene::*,
    support::process::signal,
    whole_stack::{processes, scenario::pod, stack::Stack},
};

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn a_plugin_that_dies_or_hangs_is_replaced() {
    let stack = Stack::with_syncer("plugin", "").await;
    stack.virtual_only(&pod("before")).await.0.shows("Ready", "True").await;
    let vcluster = processes::vcluster(&stack).await;

    for (name, how, seconds) in [
        ("killed", Signal::KILL, 30),
        ("killed-again", Signal::KILL, 30),
        ("stopped", Signal::STOP, 60),
        ("stopped-again", Signal::STOP, 60),
    ] {
        let serving = processes::serving_plugin(&stack).await;
        signal(serving, how);
        let started = Instant::now();
        let (v, _) = stack.virtual_only(&pod(name)).await;
        let what = format!("a pod to start after the plugin was {name}");
        within((SECOND * seconds).saturating_sub(started.elapsed()), &what, async || {
            (v.status_of("Ready").await.as_deref() == Some("True")).then_some(())
        })
        .await;
        println!("  {name}: a new pod is Ready after {:.1?}", started.elapsed());
        assert_ne!(processes::serving_plugin(&stack).await, serving, "{name}: the old process still serves");
        assert_eq!(processes::vcluster(&stack).await, vcluster, "{name}: vcluster has restarted");
    }
    stack.uninstall().await;
}
