//! Random sequences of the documented operations, with the real daemon, plugin and commands. The test plays Helm.
//! `WALK_SEED` runs another sequence.

use std::collections::BTreeSet;

use super::*;

const TYPES: [&str; 3] = ["a.io/one", "a.io/two", "a.io/three"];

#[derive(Clone, Copy, Debug)]
enum Operation {
    HandOver,
    HandOverWithRules,
    InstallOrUpgradeChart,
    UninstallChart,
    LiftChartsRules,
    UpgradeWithoutOurValues,
    RefusedUpgradeAndRestart,
    Restart,
    Uninstall,
}

struct Host {
    bench: BesidePlugin,
    daemon: Option<Daemon>,
    /// In vcluster's Secret.
    values: Value,
    has_plugin: bool,
    /// The reserved types that nobody has lifted.
    of_plugin: BTreeSet<&'static str>,
    of_chart: BTreeSet<&'static str>,
    rng: fastrand::Rng,
}

impl Host {
    fn some_types(&mut self) -> (BTreeSet<&'static str>, String) {
        let types: BTreeSet<_> = TYPES.into_iter().filter(|_| self.rng.bool()).collect();
        let list = Vec::from_iter(types.clone()).join(",");
        (types, list)
    }

    async fn upgrade_vcluster(&mut self, values: Value, has_plugin: bool) {
        let bench = &mut self.bench;
        install_vcluster(bench, &bench.virt_proxy.url, has_plugin.then_some(&["--fallback"])).await;
        put_values(bench, values.clone()).await;
        if values["plugins"].is_object() {
            grant_printed_rights(bench, &bench.host_namespace).await;
        } else {
            bench.host.grant("other", Some(&bench.host_namespace), VCLUSTERS_RIGHTS).await;
        }
        if has_plugin {
            bench.restart(values.clone()).await
        } else {
            bench.restart_as_stock().await
        }
        (self.values, self.has_plugin) = (values, has_plugin);
    }

    async fn hand_over(&mut self, flags: &[&str]) {
        let args = ["plugin", "values", "-n", &self.bench.host_namespace, "--image=x", "--skip-image-trial"];
        let output = run(from_laptop(&self.bench, "admin", &[&args, flags].concat())).await;
        assert_eq!(output.code, 0, "{}", output.stderr);
        self.upgrade_vcluster(serde_saphyr::from_str(&output.stdout).unwrap(), true).await;
    }

    async fn uninstall_chart(&mut self) {
        let Some(mut daemon) = self.daemon.take() else { return };
        daemon.process.signal(Signal::TERM);
        daemon.process.exited().await;
        self.bench
            .host
            .delete(&format!("/apis/apps/v1/namespaces/{}/deployments/s", self.bench.host_namespace))
            .await;
        self.bench.host.delete(&format!("{}/s-0", self.bench.host_pods())).await;
    }

    async fn apply(&mut self, operation: Operation) {
        match operation {
            Operation::HandOver => self.hand_over(&[]).await,
            Operation::HandOverWithRules => {
                let list;
                (self.of_plugin, list) = self.some_types();
                self.hand_over(&["--reserved-condition", &list]).await;
            }
            Operation::InstallOrUpgradeChart => {
                self.uninstall_chart().await;
                let list;
                (self.of_chart, list) = self.some_types();
                install_daemon(&self.bench, &[("RESERVED_CONDITION", &list)]).await;
                add_daemon_pod(&self.bench, "s-0", json!({"ready": true})).await;
                let daemon = self.bench.spawn(&["--reserved-condition", &list]);
                daemon.logs_once("took the Lease").await;
                self.daemon = Some(daemon);
            }
            Operation::UninstallChart => self.uninstall_chart().await,
            Operation::LiftChartsRules => {
                self.uninstall_chart().await;
                let lifted = json!({"metadata": {"annotations": {"pod-status-syncer.dev/record": null}}});
                self.bench
                    .host
                    .call(http::Method::PATCH, &lease_path(&self.bench), MERGE, &lifted)
                    .await
                    .ok();
                self.of_chart.clear();
            }
            Operation::UpgradeWithoutOurValues => self.upgrade_vcluster(json!({}), false).await,
            Operation::RefusedUpgradeAndRestart => self.upgrade_vcluster(json!({}), self.has_plugin).await,
            Operation::Restart => self.upgrade_vcluster(self.values.clone(), self.has_plugin).await,
            Operation::Uninstall => {
                self.upgrade_vcluster(json!({}), false).await;
                self.uninstall_chart().await;
                self.bench.host.try_delete(&lease_path(&self.bench), 0).await.ok();
                (self.of_plugin, self.of_chart) = Default::default();
            }
        }
    }

    /// Returns the state that `list` shows.
    async fn judge(&self, pair: &Pair, was_handed_over: bool) -> String {
        let reserved = &self.of_plugin | &self.of_chart;
        if self.has_plugin && self.values["plugins"].is_object() {
            let shows_the_rules = async || {
                let (code, row) = list(&self.bench).await;
                let shown = row["rules"]["reservedConditions"].as_array().into_iter().flatten().map(text);
                (code == 0 && shown.collect::<BTreeSet<_>>() == reserved)
                    .then(|| text(&row["state"]).to_owned())
            };
            until_recorded(&self.bench).await;
            let state = within(60 * SECOND, "list to show the rules", shows_the_rules).await;
            for type_ in TYPES {
                assert_eq!(goes_down(pair, type_).await, !reserved.contains(type_), "{type_}");
            }
            return state;
        }
        if !was_handed_over {
            let (code, row) = list(&self.bench).await;
            assert_eq!((code, &row["state"]), (0, &json!("not-adopted")));
            return "not-adopted".to_owned();
        }
        let cause = if self.has_plugin { "cannot read the rules" } else { "has lost the plugin" };
        let fails = async || {
            Some(list(&self.bench).await)
                .filter(|(code, row)| *code == 1 && text(&row["cause"]).contains(cause))
        };
        within(60 * SECOND, "list to fail", fails).await;
        let found = problems(&check_as(&self.bench, "admin", &[]).await);
        assert!(found.iter().any(|problem| problem.contains(cause)), "{found:#?}");
        // Whatever still writes keeps the rules.
        for type_ in &reserved {
            pair.v.set("tenant", type_, "Forged").await;
        }
        sleep(SECOND).await;
        assert!(!pair.h.get().await.to_string().contains("Forged"));
        for type_ in &reserved {
            pair.v.set("tenant", type_, "Withdrawn").await;
        }
        cause.to_owned()
    }
}

#[tokio::test]
async fn after_each_operation_every_rule_holds_or_list_and_check_say_why_not() {
    use Operation::*;
    let seed = std::env::var("WALK_SEED").map_or(1, |seed| seed.parse().unwrap());
    let bench = BesidePlugin::start(scene_for_plugin().await, "").await;
    let pair = bench.synced("web").await;
    let binding = json!({"metadata": {"name": "all"}, "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "name": "vc-demo"}, {"kind": "ServiceAccount", "name": "s"}]});
    put(&bench, "apis/rbac.authorization.k8s.io/v1", "rolebindings", "RoleBinding", binding).await;
    let (of_plugin, of_chart, rng) = (BTreeSet::new(), BTreeSet::new(), fastrand::Rng::with_seed(seed));
    let mut host =
        Host { bench, daemon: None, values: json!({}), has_plugin: true, of_plugin, of_chart, rng };
    host.apply(Uninstall).await;

    let mut operations = [
        [HandOver, HandOverWithRules, InstallOrUpgradeChart].repeat(4),
        [UninstallChart, UpgradeWithoutOurValues, RefusedUpgradeAndRestart, Restart].repeat(2),
        vec![LiftChartsRules, Uninstall],
    ]
    .concat();
    host.rng.shuffle(&mut operations);
    let mut was_handed_over = false;
    for operation in operations {
        host.apply(operation).await;
        was_handed_over = host.has_plugin || (was_handed_over && !matches!(operation, Uninstall));
        print!("{operation:?} with {:?} and {:?}: ", host.of_plugin, host.of_chart);
        println!("{}", host.judge(&pair, was_handed_over).await);
    }
}
