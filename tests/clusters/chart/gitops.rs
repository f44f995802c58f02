//! The chart under a parent chart, Argo CD, Flux and `kubectl apply`, and the examples of those.

use std::{fs, path::Path};

use super::*;
use crate::support::process::scratch;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn example(file: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(&fs::read_to_string(format!("{ROOT}/examples/{file}")).unwrap()).unwrap()
}

async fn shell(directory: &Path, script: &str) -> String {
    let mut bash = command("bash", &["-euo", "pipefail", "-c", script]);
    bash.current_dir(directory).env("ROOT", ROOT);
    let Output { code, stdout, stderr } = run(bash).await;
    assert_eq!(code, 0, "{script}: {stderr}");
    stdout
}

/// As Flux does, hooks included. Two objects of one name fail.
async fn render_through_kustomize(release: &str, chart: &str, values: &Value) -> Vec<Value> {
    let directory = scratch();
    fs::write(directory.path().join("values.json"), values.to_string()).unwrap();
    fs::write(directory.path().join("kustomization.yaml"), "resources: [all.yaml]").unwrap();
    let script = format!(
        "helm template {release} '{chart}' -n team -f values.json --kube-version 1.34.0 --api-versions v1/Pod >all.yaml
        kubectl kustomize ."
    );
    serde_saphyr::from_multiple(&shell(directory.path(), &script).await).unwrap()
}

/// The daemon must serve `demo`, and vcluster's values must be what `plugin values` prints for the daemon's image.
async fn assert_in_step(ours: &[Value], vclusters_values: &Value) {
    assert!(environment(ours).contains(&("POD_STATUS_SYNCER_VCLUSTER_NAME".into(), "demo".into())));
    let image =
        &of_kind(ours, "Deployment").next().unwrap()["spec"]["template"]["spec"]["containers"][0]["image"];
    let printed = run(command(BINARY, &["plugin", "values", "--image", text(image)])).await.stdout;
    assert_eq!(vclusters_values["plugins"], serde_saphyr::from_str::<Value>(&printed).unwrap()["plugins"]);
}

#[tokio::test]
#[ignore = "needs helm and kubectl; .ci/run runs it"]
async fn tools_the_umbrella_example_renders() {
    let directory = scratch();
    // In place of vcluster's chart stands one that shows its values. The whole stack has the real one.
    let script = r#"cp -r "$ROOT/examples/umbrella" . && cd umbrella && mkdir -p charts/vcluster/templates
        cp -r "$ROOT/charts/pod-status-syncer" charts/
        echo '{apiVersion: v2, name: vcluster, version: 0.36.1}' >charts/vcluster/Chart.yaml
        echo '{apiVersion: v1, kind: Values, metadata: {name: v}, values: {{ toJson .Values }} }' >charts/vcluster/templates/v.yaml"#;
    shell(directory.path(), script).await;
    let chart = directory.path().join("umbrella").display().to_string();
    let objects = render_through_kustomize("demo", &chart, &json!({})).await;
    assert_in_step(&objects, &of_kind(&objects, "Values").next().unwrap()["values"]).await;

    let mirrored =
        render_through_kustomize("demo", &chart, &json!({"global": {"imageRegistry": "mirror.io"}})).await;
    let image = concat!(r#""image":"mirror.io/pod-status-syncer:"#, env!("CARGO_PKG_VERSION"));
    assert!(of_kind(&mirrored, "Deployment").next().unwrap().to_string().contains(image));
    let off =
        render_through_kustomize("demo", &chart, &json!({"pod-status-syncer": {"enabled": false}})).await;
    assert_eq!(off.len(), 1);
}

#[tokio::test]
#[ignore = "needs helm and kubectl; .ci/run runs it"]
async fn tools_the_argo_cd_and_flux_examples_render_with_one_status_resource() {
    let [vclusters, ours] =
        [0, 1].map(|index| example("argocd/application.yaml")[0]["spec"]["sources"][index].clone());
    let argo_cd = (
        &ours["helm"]["releaseName"],
        &ours["path"],
        &ours["helm"]["valuesObject"],
        &vclusters["helm"]["valuesObject"],
    );
    let releases = example("flux/helmreleases.yaml");
    let releases: Vec<_> = of_kind(&releases, "HelmRelease").collect();
    let (vclusters, ours) = (&releases[0]["spec"], &releases[1]["spec"]);
    let flux = (
        &releases[1]["metadata"]["name"],
        &ours["chart"]["spec"]["chart"],
        &ours["values"],
        &vclusters["values"],
    );

    for (release, path, values, vclusters_values) in [argo_cd, flux] {
        let (chart, mut values) = (format!("{ROOT}/{}", text(path)), values.clone());
        assert_in_step(&render_through_kustomize(text(release), &chart, &values).await, vclusters_values)
            .await;
        values["statusResource"]["enabled"] = true.into();
        let objects = render_through_kustomize(text(release), &chart, &values).await;
        let hooks = of_kind(&objects, "PodStatusSync")
            .map(|object| &object["metadata"]["annotations"]["helm.sh/hook"]);
        assert_eq!(hooks.collect::<Vec<_>>(), ["pre-install,pre-upgrade"]);
    }
}

#[tokio::test]
#[ignore = "needs helm and kubectl; .ci/run runs it"]
async fn tools_the_rendered_chart_applies_again_with_a_changed_value() {
    let mut scene = Scene::new().await;
    let (namespace, status) = (scene.host_namespace.clone(), install_status_resource(&scene).await);
    let kubeconfig = scene.lab().host.write_kubeconfig("admin", &namespace).display().to_string();
    for workers in [4, 8] {
        let script = format!(
            "helm template s '{CHART}' -n {namespace} --set vcluster.name=demo,statusResource.enabled=true,workers={workers} |
            kubectl --kubeconfig '{kubeconfig}' --cache-dir cache apply -f -"
        );
        shell(&scene.file(""), &script).await;
    }
    let deployment = format!("/apis/apps/v1/namespaces/{namespace}/deployments/s-pod-status-syncer");
    let mut deployment = scene.host.get(&deployment).await;
    deployment["kind"] = "Deployment".into();
    assert!(environment(&[deployment]).contains(&("POD_STATUS_SYNCER_WORKERS".into(), "8".into())));
    scene.host.get(&status.replace("/main", "/s-pod-status-syncer")).await;
}

#[tokio::test]
#[ignore = "needs helm and kubectl; .ci/run runs it"]
async fn tools_monitors_and_rules_take_the_labels_that_prometheus_selects_by() {
    let values = "commonLabels.release=kps,commonLabels.team=a,prometheusRule.labels.team=b";
    for object in render(&format!("{EVERYTHING},{values}")).await {
        let expected = match text(&object["kind"]) {
            "PrometheusRule" => ["kps", "b"],
            "ServiceMonitor" | "ConfigMap" => ["kps", "a"],
            _ => ["demo-syncer", "a"],
        };
        let labels = &object["metadata"]["labels"];
        assert_eq!([&labels["release"], &labels["team"]], expected, "{}", object["kind"]);
    }

    let documented = crate::manual::commands("docs/tasks.md", "Monitor it").remove(1);
    let labelled = shell(ROOT.as_ref(), documented.split_once(" | ").unwrap().0).await;
    let rules: Value = serde_json::from_str(&labelled).unwrap();
    assert_eq!(rules["metadata"]["labels"]["release"], "kube-prometheus-stack");
}

/// `helm upgrade --reuse-values` gives no default to a value that the last release lacked.
#[tokio::test]
#[ignore = "needs helm; .ci/run runs it"]
async fn tools_it_renders_without_the_values_that_are_new() {
    let without = format!("{EVERYTHING},global=null,commonLabels=null,fallback=null,tenantConditions=null");
    assert_eq!(render(&without).await, render(EVERYTHING).await);
}

#[test]
fn the_charts_readme_has_every_value() {
    fn assert_described(path: &str, value: &Value) {
        if include_str!("../../../charts/pod-status-syncer/README.md").contains(&format!("| `{path}` |")) {
            return;
        }
        let members =
            value.as_object().filter(|members| !members.is_empty()).unwrap_or_else(|| panic!("{path}"));
        for (key, inner) in members {
            assert_described(format!("{path}.{key}").trim_start_matches('.'), inner);
        }
    }
    assert_described(
        "",
        &serde_saphyr::from_str(&fs::read_to_string(format!("{CHART}/values.yaml")).unwrap()).unwrap(),
    );
}
