//! The plugin with `--fallback`, as a process. The limits here are the promised ones.

pub mod daemon_faults;
mod probe;

mod stale_leases;

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use futures::StreamExt;

use crate::{
    scene::*,
    support::{plugin::as_go_sends, process::proportional_kib},
};

const RESERVED: &str = "platform.example.com/approved";

/// Whether a tenant's condition of this type reaches the host.
pub async fn goes_down(pair: &Pair, kind: &str) -> bool {
    let value = format!("Value{}", fastrand::u32(..));
    pair.v.set("tenant", kind, &value).await;
    round_trip(pair, &value).await;
    pair.h.status_of(kind).await == Some(value)
}

#[tokio::test]
async fn with_no_chart_it_syncs_by_its_own_rules_and_takes_no_lease() {
    let config = format!("reservedConditions: [{RESERVED}]\nlogLevel: trace");
    let bench = BesidePlugin::start(scene_for_plugin().await, &config).await;
    let pair = bench.synced("web").await;
    assert!(!goes_down(&pair, RESERVED).await && goes_down(&pair, "example.com/other").await);
    let line = bench.plugin.logs_once("these rules are in force").await;
    assert!(line.contains(RESERVED) && line.contains("the plugin's config"), "{line}");
    assert!(bench.plugin.logs_once("example.com/other").await.starts_with("[INFO]"));
    assert!(bench.plugin.logged(RESERVED).iter().any(|line| line.contains(&pair.v.name)));
    eventually("its record", async || bench.host.try_get(&lease_path(&bench)).await.is_ok()).await;
    assert_eq!(bench.holder().await, "");

    let child = bench.plugin.child().await;
    let read =
        |file| String::from_utf8_lossy(&std::fs::read(format!("/proc/{child}/{file}")).unwrap()).into_owned();
    let visible = read("environ") + &read("cmdline") + &bench.plugin.logged("").concat();
    // The last is how each kubeconfig starts in base64.
    let secrets = ["admin-token", "other-token", SECRET, "eyJhcGlWZXJzaW9u"];
    assert_eq!(secrets.iter().find(|secret| visible.contains(**secret)), None);
}

#[tokio::test]
async fn a_config_that_an_earlier_release_printed_starts_it_without_a_message() {
    let config = format!(
        "reservedConditions: [{RESERVED}]\nadminPort: 9091\nworkers: 2\nrefreshInterval: 1m\n\
         statusResource: {{enabled: true, name: main}}\nresources: {{limits: {{memory: 512Mi}}}}"
    );
    let bench = BesidePlugin::start(scene_for_plugin().await, &config).await;
    assert!(!goes_down(&bench.synced("web").await, RESERVED).await);
    assert_eq!([bench.plugin.logged("[WARN]"), bench.plugin.logged("[ERROR]")].concat(), [""; 0]);
}

#[tokio::test]
async fn without_its_argument_it_writes_the_first_status_and_no_other() {
    let bench = BesidePlugin::with(scene_for_plugin().await, "", json!({}), "").await.reconciling();
    assert_eq!(bench.probe("").await.unwrap()["fallback"], false);
    let pair = bench.synced("web").await;
    let first_writes = bench.proxies[0].pod_writes();
    tokio::join!(pair.v.set("tenant", GATE, "True"), pair.h.set("kubelet", "Ready", "True"));
    sleep(3 * SECOND).await;
    assert_eq!(bench.proxies.each_ref().map(Proxy::pod_writes), [first_writes, 0]);
    let _daemon = bench.leading_daemon(&[]).await;
    tokio::join!(pair.h.shows(GATE, "True"), pair.v.shows("Ready", "True"));
}

#[tokio::test]
async fn while_a_daemon_leads_it_writes_first_statuses_and_asks_for_nothing_else() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let _daemon = bench.leading_daemon(&[]).await;
    let pair = bench.synced("web").await;
    bench.until_daemon_writes(&pair).await;
    // The plugin writes its record a second after its start, and again if the daemon's renewal came between.
    eventually("the plugin's record on the Lease", async || {
        let writes = bench.proxies[1].all_seen(|request| ["create", "update"].contains(&request.verb));
        writes.iter().any(|request| matches!(request.code, Some(200 | 201)))
    })
    .await;
    let requests = || {
        let seen = bench.proxies.iter().flat_map(|proxy| proxy.all_seen(|request| request.verb != "watch"));
        seen.map(|request| (request.verb, request.path)).collect::<Vec<_>>()
    };
    let before = requests();
    for status in ["True", "False", "True"] {
        round_trip(&pair, status).await;
    }
    sleep(3 * SECOND).await;
    assert_eq!(requests(), before);

    let by_daemon = bench.writes();
    bench.synced("later").await;
    assert_eq!(bench.at_rest().await, by_daemon);
}

/// Another writer brings the target up to date between the plugin's two reads.
#[tokio::test]
async fn a_source_that_changes_between_its_two_reads_takes_no_status_back() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let pair = bench.synced("web").await;
    let down = (&pair.v, &pair.h, GATE, "tenant");
    let up = (&pair.h, &pair.v, "Ready", "kubelet");
    pair.v.set("tenant", GATE, "True").await;
    for (source, target, kind, manager) in [up, down] {
        sleep(SECOND).await;
        let (release, held) = tokio::sync::watch::channel(false);
        let reads = Arc::new(AtomicUsize::new(0));
        for proxy in &bench.proxies {
            let (reads, held) = (reads.clone(), held.clone());
            proxy.inject(move |request| {
                let is_second = request.verb == "get" && reads.fetch_add(1, Ordering::Relaxed) == 1;
                is_second.then(|| Fault::HoldUntil(held.clone()))
            });
        }
        source.set(manager, kind, "Old").await;
        eventually("the second read", async || reads.load(Ordering::Relaxed) > 1).await;
        source.set(manager, kind, "New").await;
        let by_daemon = target.set("pod-status-syncer", kind, "New").await;
        release.send_replace(true);
        let path = format!("{}?timeoutSeconds=2&", target.path().rsplit_once('/').unwrap().0);
        let later = target.api.watch(&path, text(&by_daemon["metadata"]["resourceVersion"])).await.unwrap();
        assert!(!later.any(async |version| version.contains(r#""Old""#)).await, "{kind}");
    }
}

#[tokio::test]
#[ignore = "needs the optimised image's binary in SYNCER_UNDER_TEST"]
async fn image_the_plugins_processes_take_under_30_mib_with_10_000_pods() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let pair = bench.synced("web").await;
    let pods = [("GetVirtual", pair.v.get().await), ("GetPhysical", pair.h.get().await)];
    let pods = pods.map(|(hook, pod)| (hook, as_go_sends(&pod)));
    for number in 0..10_000 {
        for (hook, pod) in &pods {
            let pod = pod
                .replace(&pair.v.uid, &format!("{number:036}"))
                .replace(&pair.h.uid, &format!("h{number:035}"));
            bench.plugin.mutate(hook, pod).await.unwrap();
        }
    }
    // The two run the same file, whose pages are in memory once.
    let [parent, child] = [bench.plugin.pid(), bench.plugin.child().await].map(proportional_kib);
    println!("the parent takes {parent} KiB, and the child {child} KiB");
    assert!(parent + child < 30 << 10);
}

#[tokio::test]
async fn a_daemon_with_too_few_namespaces_leads_if_there_is_no_fallback() {
    let scene = scene_for_plugin().await;
    let namespaces = json!({"namespaces": {"enabled": true, "mappings": {"byName": {"*": "team-*"}}}});
    let bench =
        BesidePlugin::with(scene, "", json!({"sync": {"toHost": namespaces}}), "").await.reconciling();
    let daemon = bench.spawn(&["--leader-elect"]);
    daemon.logs_once("does not watch").await;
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
    let bench = BesidePlugin::with(scene_for_plugin().await, "--fallback", values, "").await;
    let (waiting, _) = bench.virtual_only(&virtual_pod("waiting")).await;
    let daemon = bench.leading_daemon(&["--leader-elect"]).await;
    daemon.summary(|summary| summary["unscheduled"] == 1).await;
    let Output { code, stdout, .. } = bench.run("status", &[&waiting.id()]).await;
    assert!(code == 0 && stdout.contains("no scheduler has looked at it yet"), "{stdout}");
}

#[tokio::test]
async fn a_bad_config_gets_one_message_and_stops_custom_conditions_alone() {
    let bench =
        BesidePlugin::start(scene_for_plugin().await, &format!("reservedCondition: [{RESERVED}]")).await;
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
        resources: {limits: {memory: 1G}}\nhostBurst: many\nhostQSP: 5";
    let bench = BesidePlugin::start(scene_for_plugin().await, config).await;
    let pair = bench.synced("web").await;
    assert!(!goes_down(&pair, RESERVED).await && goes_down(&pair, "example.com/other").await);
    bench.plugin.logs_once("copied status up").await;
    let errors = bench.plugin.logged("[ERROR]");
    assert!(
        errors.len() == 2 && errors[0].contains("hostBurst") && errors[1].contains("hostQSP"),
        "{errors:?}"
    );
}

#[tokio::test]
async fn a_selector_that_the_server_refuses_stops_no_status() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "controlPlane: {selector: 'app in ('}").await;
    round_trip(&bench.synced("web").await, "True").await;
    bench.plugin.logs_once("cannot watch vcluster's pods").await;
}

#[tokio::test]
async fn missing_rights_get_one_message_and_keep_no_daemon_from_writing() {
    let scene = scene_for_plugin().await;
    scene.host.grant("other", Some(&scene.host_namespace), VCLUSTERS_RIGHTS).await;
    let bench = BesidePlugin::start(scene, "").await;
    assert!(bench.plugin.logs_once("cannot watch the Lease").await.contains("leases"));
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
    let scene = scene_for_plugin().await;
    let more = format!("{}-demo", scene.host_namespace);
    let there =
        Site::prepare(scene.virt.clone(), scene.host.clone(), &format!("{}-b", scene.namespace), &more).await;
    grant_printed_rights(&scene, &more).await;
    let mapping = json!({"b": format!("{}-${{name}}", scene.host_namespace)});
    let bench = BesidePlugin::with(
        scene,
        "--fallback",
        json!({"sync": {"toHost": {"namespaces": {"enabled": true, "mappings": {"byName": mapping}}}}}),
        "",
    )
    .await
    .reconciling();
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
    drop(daemon);

    let both = format!("--host-namespace={},{more}", bench.host_namespace);
    let _daemon = bench.leading_daemon(&["--leader-elect", &both]).await;
    bench.until_daemon_writes(&pairs[1]).await;
    pairs[1].v.delete().await;
}

#[tokio::test]
async fn nothing_of_ours_keeps_a_vcluster_from_its_auto_sleep() {
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let pair = bench.pair("web").await;
    round_trip(&pair, "True").await;
    let _daemon = bench.leading_daemon(&[]).await;
    bench.until_daemon_writes(&pair).await;
    bench.run("status", &[]).await;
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
