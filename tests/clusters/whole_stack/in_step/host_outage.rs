//! After an outage of the host's API, vcluster's cache of the host is behind ours. vcluster deletes a pod
//! that has a `startTime` and no host pod in that cache.

use crate::{
    scene::*,
    whole_stack::{
        faults::{briefly, create_patiently, take_host_away},
        scenario::pod,
        stack::{Stack, VIRTUAL_SCHEDULER},
    },
};

const PODS: usize = 25;

/// Also checks which scheduler is at work: after the virtual one, vcluster names the host pod's node.
async fn first_pair(stack: &Stack, has_virtual_scheduler: bool) -> Pair {
    stack.virtual_only(&pod("before")).await;
    let pair = stack.running("before", 1).await.remove(0);
    let h = pair.h.get().await;
    let vcluster_named_the_node = h["metadata"]["managedFields"].as_array().unwrap().iter().any(|record| {
        record["manager"] == "vcluster" && record["fieldsV1"]["f:spec"]["f:nodeName"].is_object()
    });
    assert_eq!(vcluster_named_the_node, has_virtual_scheduler, "in {}", stack.host_namespace);
    pair
}

/// Creates a pod a second, of which every third names its node. Returns those that were deleted.
async fn pods_lost(stack: &Stack, older: &Pair) -> Vec<String> {
    let mut names = Vec::new();
    for number in 0..PODS {
        let (mut pod, mut name) = (pod("after"), format!("after-{number}"));
        if number % 3 == 1 {
            pod["spec"]["nodeName"] = "n1".into();
            name += "-on-n1";
        }
        pod["metadata"]["name"] = name.as_str().into();
        create_patiently(stack, &stack.virtual_pods(), &pod).await;
        names.push(name);
        sleep(SECOND).await;
    }

    let path = format!("{}?labelSelector=app=after", stack.virtual_pods());
    let all_run = async || {
        sleep(SECOND).await;
        let mut list = briefly(stack.virt.try_get(&path)).await.ok()?;
        let mut kept = std::mem::take(list["items"].as_array_mut().unwrap());
        kept.retain(|pod| pod["metadata"]["deletionTimestamp"].is_null());
        kept.iter().all(|pod| status_of(pod, "Ready") == Some("True")).then_some(kept)
    };
    within(180 * SECOND, "each pod to run or to be deleted", all_run).await;

    // Only vcluster copies an annotation up, so its cache has every older host pod once this one arrives.
    let annotation = json!({"metadata": {"annotations": {"example.com/mark": "set"}}});
    older.h.api.merge(&older.h.path(), annotation).await;
    within(180 * SECOND, "vcluster to catch up with the host", async || {
        let pod = briefly(stack.virt.try_get(&older.v.path())).await.ok()?;
        pod["metadata"]["annotations"]["example.com/mark"].is_string().then_some(())
    })
    .await;

    let kept = within(60 * SECOND, "the pods to keep running", all_run).await;
    names.retain(|name| !kept.iter().any(|pod| pod["metadata"]["name"] == *name));
    println!("  {}: {} of {PODS} pods were deleted", stack.host_namespace, names.len());
    names
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART; run tests/stack/run.sh"]
async fn pods_that_are_created_after_an_outage_all_run() {
    let (plain, scheduling) = tokio::join!(
        Stack::with_syncer("host-scheduler", ""),
        Stack::with_syncer("virtual-scheduler", VIRTUAL_SCHEDULER)
    );
    let older = (first_pair(&plain, false).await, first_pair(&scheduling, true).await);
    take_host_away(&plain.host, 30 * SECOND).await;
    let lost = tokio::join!(pods_lost(&plain, &older.0), pods_lost(&scheduling, &older.1));
    assert_eq!(lost, (vec![], vec![]), "deleted with the host's scheduler, and with the virtual one");
    tokio::join!(plain.uninstall(), scheduling.uninstall());
}
