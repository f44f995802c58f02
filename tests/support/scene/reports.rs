//! What the commands, the Events and the PodStatusSync say.

use super::*;

/// As on a laptop: one kubeconfig, which is the host's.
pub fn from_laptop(scene: &Scene, user: &str, args: &[&str]) -> Command {
    let config = kubeconfig(proxied(&scene.host_proxy.url), token(user), "default");
    let mut command = command(&under_test(), args);
    command.env_clear().env("KUBECONFIG", scene.write("laptop", config.to_string()));
    command
}

pub fn words(table: &str) -> Vec<String> {
    table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect()
}

pub async fn check_as(scene: &Scene, user: &str, flags: &[&str]) -> Value {
    let args = [&["check", "-n", &scene.host_namespace, "-o", "json"], flags].concat();
    let Output { code, stdout, stderr } = run(from_laptop(scene, user, &args)).await;
    let report: Value = serde_json::from_str(&stdout).expect(&stderr);
    let findings = report["findings"].as_array().unwrap();
    assert!(
        findings.iter().all(|finding| (finding["result"] == "ok") == finding["cure"].is_null()),
        "{report}"
    );
    let is_safe = findings.iter().all(|finding| finding["result"] == "ok");
    assert_eq!((code, &report["safe"]), (i32::from(!is_safe), &json!(is_safe)));
    report
}

/// All that is not ok, as `CHECK RESULT MESSAGE; CURE`. No kubelet runs an image here, and plugin_values/ tests that finding.
pub fn problems(report: &Value) -> Vec<String> {
    let findings = report["findings"].as_array().unwrap().iter().filter(|finding| finding["result"] != "ok");
    findings
        .filter(|finding| !text(&finding["message"]).starts_with("no pod has run"))
        .map(|f| {
            format!(
                "{} {} {}; {}",
                text(&f["check"]),
                text(&f["result"]),
                text(&f["message"]),
                text(&f["cure"])
            )
        })
        .collect()
}

pub const EVENT_RIGHTS: (&str, &str, &str) = ("", "events", "create get patch");

pub async fn events_on(pod: &PodRef) -> Vec<Value> {
    pod.api
        .items(&format!(
            "/api/v1/namespaces/{}/events?fieldSelector=involvedObject.uid={}",
            pod.namespace, pod.uid
        ))
        .await
}

pub async fn event_on(pod: &PodRef, reason: &str) -> Value {
    within(60 * SECOND, reason, async || {
        events_on(pod).await.into_iter().find(|event| event["reason"] == reason)
    })
    .await
}

pub async fn with_reason(scene: &Scene, path: &str, reason: &str) -> Value {
    let has_reason = |object: &Value| find(object, "Ready").is_some_and(|ready| ready["reason"] == reason);
    within(60 * SECOND, reason, async || Some(scene.host.get(path).await).filter(has_reason)).await
}
