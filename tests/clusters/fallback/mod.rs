//! The fallback as a process, started by the plugin. The limits here are the promised ones.

pub mod bench;
mod probe;
mod stale_leases;
pub mod takeover;

use self::bench::*;
use crate::{
    scene::*,
    support::process::{free_port, plugin_process, proportional_kib, signal},
};

const RESERVED: &str = "platform.example.com/approved";

/// Whether a tenant's condition of this type reaches the host.
async fn goes_down(pair: &Pair, kind: &str) -> bool {
    let value = format!("Value{}", fastrand::u32(..));
    pair.v.set("tenant", kind, &value).await;
    round_trip(pair, &value).await;
    pair.h.status_of(kind).await == Some(value)
}

#[tokio::test]
async fn with_no_chart_it_is_the_whole_product() {
    let (scene, port) = (scene().await, free_port());
    let path = crate::resource::install(&scene).await;
    let config = format!(
        "reservedConditions: [{RESERVED}]\nadminPort: {port}\nlogLevel: trace\nstatusResource: {{enabled: true, name: main}}"
    );
    let bench = Bench::start(scene, &config).await;
    let pair = bench.synced("web").await;
    assert!(!goes_down(&pair, RESERVED).await && goes_down(&pair, "example.com/other").await);
    let line = bench.plugin.logs_once("the fallback starts").await;
    assert!(line.contains(RESERVED) && line.contains("plugins.pod-status-syncer.config"), "{line}");

    let status = within(60 * SECOND, "a report", async || {
        Some(bench.host.get(&path).await).filter(|object| status_of(object, "Ready") == Some("True"))
    });
    let status = status.await["status"].take();
    assert_eq!([&status["writer"], &status["state"]], ["fallback/demo-0", "fallback"]);
    let metrics = Api::plain(&format!("http://127.0.0.1:{port}")).get("/metrics").await;
    let info = format!(
        r#"vcluster_info{{name="demo",control_plane_namespace="{}",role="fallback"}} 1"#,
        bench.host_namespace
    );
    assert!(
        text(&metrics).contains(r#"state{state="fallback"} 1"#) && text(&metrics).contains(&info),
        "{metrics}"
    );

    let child = bench.plugin.child().unwrap();
    let read =
        |file| String::from_utf8_lossy(&std::fs::read(format!("/proc/{child}/{file}")).unwrap()).into_owned();
    assert!(read("cmdline").ends_with("/plugin\0plugin\0fallback\0"));
    let visible = read("environ") + &bench.plugin.logged("").concat();
    // The last is how each kubeconfig starts in base64.
    assert_eq!(
        ["admin-token", "other-token", SECRET, "eyJhcGlWZXJzaW9u"]
            .iter()
            .find(|secret| visible.contains(**secret)),
        None
    );

    // It goes with its plugin, and the spare's fallback takes over.
    let first = bench.holder().await;
    signal(bench.plugin.pid(), Signal::KILL);
    eventually("another fallback to lead", async || ![&*first, ""].contains(&&*bench.holder().await)).await;
    round_trip(&bench.pair("later").await, "True").await;
    assert!(std::fs::read(format!("/proc/{child}/cmdline")).unwrap_or_default().is_empty());
}

#[tokio::test]
async fn without_its_argument_there_is_none() {
    let bench = Bench::with(scene().await, "", json!({}), "workers: 2").await;
    assert_eq!(bench.probe("?lease=true").await.unwrap()["fallback"], false);
    let daemon = bench.leading_daemon(&[]).await;
    round_trip(&bench.pair("web").await, "True").await;
    assert_eq!(bench.plugin.child(), None);
    assert_eq!(daemon.logs_once("took the Lease").await["identity"], bench.holder().await);
    assert_eq!(bench.proxies[1].all_seen(|_| true).len(), 0);
}

#[tokio::test]
async fn while_a_daemon_leads_it_is_cold() {
    let scene = scene().await;
    let daemon = scene.spawn(&["--leader-elect"]);
    daemon.in_mode("writing").await;
    let bench = Bench::start(scene, "").await;
    bench.pairs(50).await;
    bench.all_virtual("Ready", "False").await;
    sleep(5 * SECOND).await;
    let reads = || bench.proxies[1].all_seen(|request| request.verb == "get").len();
    let before = reads();
    sleep(11 * SECOND).await;
    // It polls only while a renewal is overdue.
    assert!(reads() - before <= 4, "{}", reads() - before);
    let others = |request: &Seen| !request.path.contains("/leases") && request.verb != "get";
    let writes = |request: &Seen| !["get", "list", "watch"].contains(&request.verb);
    assert_eq!(bench.proxies[1].all_seen(|request| others(request) || writes(request)).len(), 0);
    assert_eq!(bench.proxies[0].all_seen(|_| true).len(), 0);
}

#[tokio::test]
#[ignore = "needs the optimised image's binary in SYNCER_UNDER_TEST"]
async fn image_the_plugin_and_a_cold_fallback_take_25_mib_at_most() {
    let bench = Bench::start(scene().await, "").await;
    bench.pairs(50).await;
    bench.all_virtual("Ready", "False").await;
    let (warm, _daemon) = (bench.plugin.child(), bench.leading_daemon(&["--leader-elect"]).await);
    eventually("a cold fallback", async || bench.plugin.child().is_some_and(|child| Some(child) != warm))
        .await;
    // Enough to fill all that the plugin remembers.
    let mut pod = bench.virt.items(&bench.virtual_pods()).await.remove(0);
    for version in 0..8000 {
        (pod["metadata"]["uid"], pod["metadata"]["resourceVersion"]) =
            (version.to_string().into(), "1".into());
        bench.plugin.mutate("GetVirtual", pod.to_string()).await.unwrap();
    }
    // The three run the same file, whose pages are in memory once.
    let spare = plugin_process(bench.plugin.pid(), "spare").unwrap();
    let [plugin, spare, fallback] =
        [bench.plugin.pid(), spare, bench.plugin.child().unwrap()].map(proportional_kib);
    println!("the plugin takes {plugin} KiB, the spare {spare} KiB, and the cold fallback {fallback} KiB");
    assert!(plugin + spare + fallback <= 25 << 10);
}

#[tokio::test]
async fn a_daemon_with_too_few_namespaces_leads_if_no_fallback_does() {
    let scene = scene().await;
    scene.host.grant("other", Some(&scene.host_namespace), VCLUSTERS_RIGHTS).await;
    let namespaces = json!({"namespaces": {"enabled": true, "mappings": {"byName": {"*": "team-*"}}}});
    let bench = Bench::with(scene, "--fallback", json!({"sync": {"toHost": namespaces}}), "").await;
    let daemon = bench.spawn(&["--leader-elect"]);
    daemon.logs_once("does not watch").await;
    eventually("the daemon to stand aside", async || daemon.is_in_mode("standby").await).await;
    // Its host pod may still run, in a namespace that the daemon does not see.
    let mut pod = virtual_pod("unseen");
    pod["metadata"]["finalizers"] = json!(["example.com/hold"]);
    let (unseen, _) = bench.virtual_only(&pod).await;
    unseen.delete().await;
    round_trip(&bench.pair("web").await, "True").await;
    daemon.summary(|summary| summary["mode"] == "writing" && summary["state"] == "frozen").await;
    sleep(5 * SECOND).await;
    assert_eq!(unseen.get().await["status"]["phase"], "Pending");
}

#[tokio::test]
async fn with_a_virtual_scheduler_no_pod_without_a_node_is_missing() {
    let values = json!({"controlPlane": {"distro": {"k8s": {"scheduler": {"enabled": true}}}}});
    let bench = Bench::with(scene().await, "--fallback", values, "refreshInterval: 200ms").await;
    let (waiting, _) = bench.virtual_only(&virtual_pod("waiting")).await;
    eventually("the fallback's summary", async || {
        bench.plugin.logged("summary").iter().any(|line| line.contains("unscheduled=1"))
    })
    .await;
    let daemon = bench.leading_daemon(&["--leader-elect"]).await;
    daemon.summary(|summary| summary["unscheduled"] == 1).await;
    let Output { code, stdout, .. } = bench.run("status", &[&waiting.id()]).await;
    assert!(code == 0 && stdout.contains("no scheduler has looked at it yet"), "{stdout}");
}

#[tokio::test]
async fn a_bad_config_gets_one_message_and_stops_custom_conditions_alone() {
    let bench = Bench::start(scene().await, &format!("reservedCondition: [{RESERVED}]")).await;
    let pair = bench.synced("web").await;
    pair.v.set("tenant", RESERVED, "True").await;
    pair.h.set("lb", GATE, "True").await;
    pair.h.set("kubelet", "Ready", "True").await;
    let v = pair.v.shows("Ready", "True").await;
    assert_eq!([status_of(&v, GATE), status_of(&v, RESERVED)], [None, Some("True")]);
    assert_eq!(bench.proxies[1].pod_writes(), 0);
    let errors = bench.plugin.logged("[ERROR]");
    assert!(errors.len() == 1 && errors[0].contains("reservedCondition: there is no such key"), "{errors:?}");
}

#[tokio::test]
async fn the_config_takes_what_the_flags_take_and_a_bad_tuning_key_costs_only_that_key() {
    let config = "reservedConditions: '*'\ntenantConditions: [example.com/*]\nlogLevel: DEBUG\n\
        resources: {limits: {memory: 1G}}\nworkers: many\nhostQSP: 5";
    let bench = Bench::start(scene().await, config).await;
    let pair = bench.synced("web").await;
    assert!(!goes_down(&pair, RESERVED).await && goes_down(&pair, "example.com/other").await);
    bench.plugin.logs_once("copied status up").await;
    let errors = bench.plugin.logged("[ERROR]");
    assert!(
        errors.len() == 2 && errors[0].contains("hostQSP") && errors[1].contains("workers"),
        "{errors:?}"
    );
}

#[tokio::test]
async fn missing_rights_get_one_message_and_keep_no_daemon_from_writing() {
    let scene = scene().await;
    scene.host.grant("other", Some(&scene.host_namespace), VCLUSTERS_RIGHTS).await;
    let bench = Bench::start(scene, "").await;
    assert!(bench.plugin.logs_once("the fallback lacks rights").await.contains("get leases"));
    let mut daemon = bench.leading_daemon(&[]).await;
    let pair = bench.synced("web").await;
    sleep(3 * SECOND).await;
    assert_eq!((bench.plugin.logged("[WARN]").len(), bench.plugin.logged("[ERROR]").len()), (1, 0));

    daemon.process.signal(Signal::TERM);
    daemon.process.exited().await;
    grant_printed_rights(&bench, &bench.host_namespace).await;
    round_trip(&pair, "True").await;
}

#[tokio::test]
async fn it_covers_vclusters_namespaces_and_a_daemon_that_does_not_is_not_ready() {
    let scene = scene().await;
    let more = format!("{}-demo", scene.host_namespace);
    let there =
        Site::prepare(scene.virt.clone(), scene.host.clone(), &format!("{}-b", scene.namespace), &more).await;
    grant_printed_rights(&scene, &more).await;
    let mapping = json!({"b": format!("{}-${{name}}", scene.host_namespace)});
    let bench = Bench::with(
        scene,
        "--fallback",
        json!({"sync": {"toHost": {"namespaces": {"enabled": true, "mappings": {"byName": mapping}}}}}),
        "",
    )
    .await;
    let pairs = [bench.synced("here").await, there.pair("there").await];

    let daemon = bench.spawn(&["--leader-elect"]);
    assert_eq!(daemon.logs_once("does not watch").await["level"], "ERROR");
    daemon
        .summary(|summary| summary["reason"] == "NamespacesMissing" && summary["state"] == "fallback")
        .await;
    assert_eq!(daemon.admin().await.try_get("/readyz").await.unwrap_err().0, 503);
    for pair in &pairs {
        round_trip(pair, "True").await;
    }
    assert_eq!(bench.writers(), ["fallback"]);

    let both = format!("--host-namespace={},{more}", bench.host_namespace);
    let _daemon = bench.leading_daemon(&["--leader-elect", &both]).await;
    round_trip(&pairs[1], "False").await;
    assert_eq!(bench.writers(), ["fallback", "daemon"]);
    pairs[1].v.delete().await;
}

#[tokio::test]
async fn nothing_of_ours_keeps_a_vcluster_from_its_auto_sleep() {
    let bench = Bench::start(scene().await, "").await;
    let pair = bench.pair("web").await;
    round_trip(&pair, "True").await;
    let _daemon = bench.leading_daemon(&[]).await;
    round_trip(&pair, "False").await;
    bench.run("status", &[]).await;
    assert_eq!(bench.writers(), ["fallback", "daemon"]);
    for proxy in bench.proxies.iter().chain([&bench.virt_proxy, &bench.host_proxy]) {
        let activity = proxy.all_seen(|request| request.counts_as_activity);
        assert!(activity.is_empty(), "{activity:?}");
    }
}

#[tokio::test]
async fn plugin_values_are_valid_and_bad_ones_are_refused() {
    let values = async |flags: &[&str]| run(command(BINARY, &[&["plugin", "values"], flags].concat())).await;
    let output =
        values(&["--image=r.example:5000/s:1", "--reserved-condition=*.io/*,b", "--host-condition=c"]).await;
    let lines =
        serde_saphyr::from_str::<Value>(&output.stdout).unwrap()["plugins"]["pod-status-syncer"].take();
    assert_eq!((output.code, &lines["image"]), (0, &json!("r.example:5000/s:1")));
    assert_eq!(lines["config"], json!({"hostConditions": ["c"], "reservedConditions": ["*.io/*", "b"]}));
    let lines: Value =
        serde_saphyr::from_str(&values(&["--image=a", "--tenant-condition=*"]).await.stdout).unwrap();
    assert_eq!(lines["plugins"]["pod-status-syncer"]["config"]["tenantConditions"], json!(["*"]));
    for (flags, named) in [
        (&[][..], "--image"),
        (&["--image=a b"], "write an image"),
        (&["--image=a", "--host-condition=a b"], "a glob"),
    ] {
        let Output { code, stdout, stderr } = values(flags).await;
        assert!(code == 2 && stdout.is_empty() && stderr.contains(named), "{stderr}");
    }
}
