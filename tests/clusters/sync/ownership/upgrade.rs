//! Pods that release 0.2.0 and stock vcluster wrote. The files in support/recorded hold their real records, and an
//! opt-in test holds stock vcluster's file to the real program.

use super::{at_rest, with_gates};
use crate::{
    scene::*,
    support::{
        daemon,
        vcluster::{Vcluster, setting},
    },
};

const NOTE: &str = "shop.io/note";
const HOST_GATE: &str = "lb.io/in";
const HOST_ONLY: &str = "platform.io/audited";
const OVERRULED: &str = "platform.io/approved";

fn pod() -> Value {
    with_gates("web", &[GATE, HOST_GATE])
}

/// What a tenant and the host did under the former writer.
async fn live(Pair { v, h }: &Pair) {
    // Stock vcluster loses a write that meets another.
    let settle = async || sleep(SECOND).await;
    settle().await;
    for (kind, status) in [(GATE, "False"), (GATE, "True"), (NOTE, "True")] {
        v.set("tenant", kind, status).await;
        h.shows(kind, status).await;
        settle().await;
    }
    for (manager, kind) in [("lb", HOST_GATE), ("auditor", HOST_ONLY), ("approver", OVERRULED)] {
        h.set(manager, kind, "False").await;
        settle().await;
    }
    v.set("tenant", OVERRULED, "True").await;
    h.shows(OVERRULED, "True").await;
    settle().await;
}

/// With `RECORD_PODS=1` it writes the file instead.
async fn hold_to_file(pair: &Pair) {
    let essentials = |pod: Value| {
        let mut records = pod["metadata"]["managedFields"].as_array().unwrap().clone();
        records.retain(|record| record["subresource"] == "status");
        records.iter_mut().for_each(|record| record["time"] = TIME.into());
        records.sort_by_key(|record| text(&record["manager"]).to_owned());
        json!({"managedFields": records, "conditions": pod["status"]["conditions"]})
    };
    let mut pods = json!({"virtual": essentials(pair.v.get().await), "host": essentials(pair.h.get().await)});
    let file = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/recorded/written-by-stock-vcluster.json");
    if std::env::var_os("RECORD_PODS").is_some() {
        std::fs::write(file, format!("{pods}\n")).unwrap();
    }
    let recorded: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(pods.take(), recorded);
}

#[tokio::test]
#[ignore = "needs root, VCLUSTER_BIN and VCLUSTER_CHART"]
async fn a_real_vcluster_writes_the_recorded_pods() {
    let vcluster = Vcluster::start(None, json!({})).await;
    let pair = vcluster.run(vcluster.site.virtual_only(&pod()).await.0).await;
    sleep(2 * SECOND).await;
    // Stock vcluster may have overwritten the first report.
    pair.h.patch("kubelet", running("False")).await;
    pair.v.shows("Ready", "False").await;
    live(&pair).await;
    hold_to_file(&pair).await;
}

async fn restore(pod: &PodRef, recorded: &Value) {
    let mut status = running("False");
    status["conditions"] = recorded["conditions"].clone();
    pod.try_patch("restore", MERGE, status).await.unwrap();
    let stored =
        pod.api.merge(&pod.path(), json!({"metadata": {"managedFields": recorded["managedFields"]}})).await;
    assert_eq!(
        stored["metadata"]["managedFields"].as_array().map(Vec::len),
        recorded["managedFields"].as_array().map(Vec::len)
    );
}

#[tokio::test]
async fn each_condition_keeps_its_owner_and_check_lists_those_that_change_hands() {
    for recorded in [
        include_str!("../../../support/recorded/written-by-0.2.0.json"),
        include_str!("../../../support/recorded/written-by-stock-vcluster.json"),
    ] {
        let (scene, recorded) = (Scene::bare().await, serde_json::from_str::<Value>(recorded).unwrap());
        install_vcluster(&scene, &scene.virt_proxy.url, None).await;
        let pair = scene.custom_pair(&pod(), |_| {}).await;
        restore(&pair.v, &recorded["virtual"]).await;
        restore(&pair.h, &recorded["host"]).await;

        let report = check_as(&scene, "admin", &[]).await;
        let listed: Vec<_> =
            report["findings"].as_array().unwrap().iter().filter(|f| f["result"] == "attention").collect();
        assert!(
            listed.len() == 1
                && text(&listed[0]["message"]).starts_with(&format!("{OVERRULED} changes hands")),
            "{report}"
        );
        assert_eq!(listed[0]["pods"], json!([pair.v.id()]));
        assert_eq!(report["values"]["reservedConditions"], json!([HOST_GATE, OVERRULED, HOST_ONLY]));
        let settled = check_as(&scene, "admin", &["--tenant-condition", OVERRULED]).await;
        assert_eq!(problems(&settled), [""; 0]);
        scene.hand_over().await;
        let exposed = check_as(&scene, "admin", &["--tenant-condition=*"]).await;
        assert_eq!(
            [&exposed["safe"], &exposed["values"]["reservedConditions"]],
            [&json!(false), &report["values"]["reservedConditions"]]
        );

        let _daemon = scene.daemon(&[]).await;
        pair.v.loses(HOST_ONLY).await;
        assert_eq!(scene.at_rest().await[1], 0);
        let Pair { v, h } = &pair;
        h.unset("lb", HOST_GATE).await;
        v.set("tenant", OVERRULED, "Changed").await;
        // Records that are about to be merged bring the receipt.
        h.annotate(6).await;
        h.shows("pod-status-syncer.dev/pushed", "True").await;
        h.merge_records().await;
        v.set("tenant", GATE, "False").await;
        v.unset("tenant", NOTE).await;
        for (kind, expected) in [
            (GATE, ["False"; 2]),
            (NOTE, [""; 2]),
            (HOST_GATE, [""; 2]),
            (HOST_ONLY, ["", "False"]),
            (OVERRULED, ["Changed", "True"]),
        ] {
            assert_eq!(at_rest(&pair, kind).await, expected, "{kind}");
        }
    }
}

fn last_release(scene: &Scene, flags: &[&str]) -> Daemon {
    let mut command =
        daemon::command(setting("LAST_RELEASE_BIN"), "run", &scene.file("virtual"), &scene.file("host"));
    Daemon::spawn(command.args(flags))
}

#[tokio::test]
#[ignore = "needs LAST_RELEASE_BIN; see docs/contributing/testing.md"]
async fn a_failover_to_the_last_release_and_back_loses_no_write() {
    const ELECT: &[&str] = &["--leader-elect"];
    let scene = Scene::new().await;
    let mut leader = last_release(&scene, ELECT);
    assert!(std::fs::read(setting("LAST_RELEASE_BIN")).unwrap() != std::fs::read(under_test()).unwrap());
    leader.in_mode("writing").await;
    let pairs = [
        super::gated(&scene, "plain", &[GATE, HOST_GATE]).await,
        super::gated(&scene, "crowded", &[GATE, HOST_GATE]).await,
    ];
    pairs[1].h.annotate(6).await;
    let busy = scene.synced("busy").await;

    let failovers = async {
        for turn in 0..4 {
            let standby = match turn % 2 {
                0 => scene.spawn(&[]),
                _ => last_release(&scene, ELECT),
            };
            standby.in_mode("standby").await;
            // One release creates each of these, and the other must change the first and remove the second.
            let [kept, removed] = ["kept", "removed"].map(|kind| format!("{kind}-{turn}"));
            for pair in &pairs {
                pair.h.set("lb", HOST_GATE, "Before").await;
                pair.h.set("auditor", HOST_ONLY, &kept).await;
                for kind in [&kept, &removed] {
                    pair.v.set("tenant", kind, "Before").await;
                }
                assert_eq!(at_rest(pair, &removed).await, ["Before"; 2]);
            }
            leader.process.signal(Signal::KILL);
            for pair in &pairs {
                pair.h.set("lb", HOST_GATE, "After").await;
                pair.v.set("tenant", &kept, "After").await;
                pair.v.unset("tenant", &removed).await;
            }
            standby.in_mode("writing").await;
            for pair in &pairs {
                for (kind, expected) in [
                    (&*kept, ["After"; 2]),
                    (&removed, [""; 2]),
                    (HOST_GATE, ["After"; 2]),
                    (HOST_ONLY, ["", &kept]),
                ] {
                    assert_eq!(
                        at_rest(pair, kind).await,
                        expected,
                        "{kind} on {} in turn {turn}",
                        pair.v.name
                    );
                }
            }
            leader = standby;
        }
    };
    crate::plugin::fallback::daemon_faults::while_counting(&busy, failovers).await;
}
