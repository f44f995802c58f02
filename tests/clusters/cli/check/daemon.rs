//! `check` judges the daemon by what it does.

use super::stock;
use crate::scene::*;

#[tokio::test]
async fn a_daemon_that_is_never_ready_gives_its_own_reason_and_only_then_are_policies_and_quotas_named() {
    let scene = stock().await;
    install_daemon(&scene, &[("HOST_NAMESPACE", &scene.host_namespace)]).await;
    add_daemon_pod(&scene, "s-0", json!({"state": {"running": {}}})).await;
    let policy = json!({"metadata": {"name": "closed"}, "spec": {"podSelector": {}}});
    put(&scene, "apis/networking.k8s.io/v1", "networkpolicies", "NetworkPolicy", policy).await;
    let quota = json!({"metadata": {"name": "vc"}, "spec": {"hard": {"services": "9"}}});
    put(&scene, "api/v1", "resourcequotas", "ResourceQuota", quota).await;
    let of_the_daemon = async || {
        let mut found = problems(&check_as(&scene, "admin", &[]).await);
        found.retain(|problem| !problem.starts_with("rights"));
        found
    };

    for format in ["text", "json"] {
        let flags = ["--virtual-server=https://127.0.0.1:1", "--refresh-interval=1s", "--log-format", format];
        let cut_off = scene.spawn(&flags);
        for last_line in ["cannot watch", "VirtualUnreachable"] {
            eventually(last_line, async || cut_off.process.log().contains(last_line)).await;
            scene.host_proxy.serve_logs(cut_off.process.log());
            let found = of_the_daemon().await;
            let expected = [
                ["daemon attention the daemon is not Ready; its log says", "is unreachable"],
                ["quota attention", "/vc;"],
                ["network attention", "/closed;"],
            ];
            let agree = found
                .iter()
                .zip(expected)
                .all(|(found, [start, part])| found.starts_with(start) && found.contains(part));
            assert!(agree && found.len() == 3, "{found:#?}");
        }
    }

    scene.host.delete(&format!("{}/s-0", scene.host_pods())).await;
    add_daemon_pod(&scene, "s-1", json!({"ready": true, "state": {"running": {}}})).await;
    assert!(of_the_daemon().await[0].contains("does not renew its Lease"));
    scene.spawn(&[]).in_mode("observing").await;
    assert_eq!(of_the_daemon().await, [""; 0]);
}
