//! Pods as a tenant, vcluster and the kubelet would write them.

use http::Method;
use serde_json::{Value, json};

use super::{
    SECOND,
    api::{APPLY, Api, Refusal, STRATEGIC},
};

pub const VCLUSTER: &str = "demo";
pub const GATE: &str = "example.com/gate";
/// In every pod's environment, and never in a log.
pub const SECRET: &str = "s3cr3t-in-the-spec";
pub const TIME: &str = "2026-01-02T03:04:05Z";

/// All that the daemon needs, on either side.
pub const POD_RIGHTS: &[(&str, &str, &str)] = &[("", "pods", "get list watch"), ("", "pods/status", "patch")];
pub const LEASE_RIGHTS: (&str, &str, &str) = ("coordination.k8s.io", "leases", "get create update");

/// A typical web server. As a host pod with its status, it is about 8 KB of JSON.
pub fn virtual_pod(name: &str) -> Value {
    let env = [
        "DATABASE_URL",
        "CACHE_URL",
        "QUEUE_URL",
        "LOG_LEVEL",
        "REGION",
        "API_KEY",
        "FEATURES",
        "TRACE_URL",
        "AUTH_URL",
        "MAIL_URL",
        "SEARCH_URL",
        "POOL_SIZE",
        "LOCALE",
        "CURRENCY",
        "CDN_URL",
    ];
    let probe = json!({"httpGet": {"path": "/healthz", "port": 8080}});
    json!({
        "metadata": {"name": name, "labels": {"app": "shop", "tier": "web", "pod-template-hash": "7c9d8f6b54"}},
        "spec": {
            "automountServiceAccountToken": false,
            "readinessGates": [{"conditionType": GATE}],
            "containers": [{
                "name": "app", "image": "registry.example.com/shop/web:1.42.0",
                "env": env.map(|name| json!({"name": name, "value": SECRET})),
                "ports": [{"name": "http", "containerPort": 8080}],
                "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
                "readinessProbe": probe, "livenessProbe": probe,
                "volumeMounts": [{"name": "cache", "mountPath": "/var/cache/app"}],
            }],
            "volumes": [{"name": "cache", "emptyDir": {}}],
        },
    })
}

/// What vcluster makes of a stored virtual pod.
pub fn host_pod(v: &Value) -> Value {
    let meta = &v["metadata"];
    let mut labels = meta["labels"].clone();
    labels["vcluster.loft.sh/managed-by"] = VCLUSTER.into();
    labels["vcluster.loft.sh/namespace"] = meta["namespace"].clone();
    let mut spec = v["spec"].clone();
    spec["nodeName"] = "n1".into();
    json!({"spec": spec, "metadata": {
        "name": format!("{}-x-{}-x-{VCLUSTER}", text(&meta["name"]), text(&meta["namespace"])),
        "labels": labels,
        "annotations": {
            "vcluster.loft.sh/object-namespace": meta["namespace"], "vcluster.loft.sh/namespace": meta["namespace"],
            "vcluster.loft.sh/object-name": meta["name"], "vcluster.loft.sh/name": meta["name"],
            "vcluster.loft.sh/object-uid": meta["uid"], "vcluster.loft.sh/uid": meta["uid"],
        },
    }})
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn condition(kind: &str, status: &str) -> Value {
    json!({"type": kind, "status": status, "lastTransitionTime": TIME})
}

pub fn find<'a>(object: &'a Value, kind: &str) -> Option<&'a Value> {
    object["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == kind)
}

pub fn status_of<'a>(object: &'a Value, kind: &str) -> Option<&'a str> {
    find(object, kind).map(|condition| text(&condition["status"]))
}

pub fn container_status(name: &str) -> Value {
    let digest = || std::iter::repeat_with(|| fastrand::digit(16)).take(64).collect::<String>();
    json!({"name": name, "ready": true, "started": true, "restartCount": 0,
        "image": "registry.example.com/shop/web:1.42.0",
        "imageID": format!("registry.example.com/shop/web@sha256:{}", digest()),
        "containerID": format!("containerd://{}", digest()),
        "state": {"running": {"startedAt": TIME}},
        "allocatedResources": {"cpu": "100m", "memory": "128Mi"},
        "resources": {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "256Mi"}},
        "user": {"linux": {"uid": 1000, "gid": 1000, "supplementalGroups": [1000]}},
        "volumeMounts": [{"name": "cache", "mountPath": "/var/cache/app"}]})
}

/// A 1.34 kubelet's report on a running pod.
pub fn running(ready: &str) -> Value {
    let kinds = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let conditions = kinds.map(|kind| {
        let mut condition = condition(kind, if kind == "Ready" { ready } else { "True" });
        condition["observedGeneration"] = 1.into();
        condition
    });
    json!({"phase": "Running", "observedGeneration": 1, "startTime": TIME, "conditions": conditions,
        "hostIP": "192.0.2.1", "hostIPs": [{"ip": "192.0.2.1"}],
        "podIP": "198.51.100.7", "podIPs": [{"ip": "198.51.100.7"}],
        "containerStatuses": [container_status("app")]})
}

/// One incarnation of a pod on one cluster.
#[derive(Clone)]
pub struct PodRef {
    pub api: Api,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl PodRef {
    pub fn of(api: &Api, pod: &Value) -> Self {
        let [namespace, name, uid] =
            ["namespace", "name", "uid"].map(|key| text(&pod["metadata"][key]).to_owned());
        Self { api: api.clone(), namespace, name, uid }
    }

    pub async fn try_create(
        api: &Api,
        namespace: &str,
        manager: &str,
        pod: &Value,
    ) -> Result<(Self, Value), Refusal> {
        let stored = api
            .try_create(&format!("/api/v1/namespaces/{namespace}/pods?fieldManager={manager}"), pod)
            .await?;
        Ok((Self::of(api, &stored), stored))
    }

    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    pub fn path(&self) -> String {
        format!("/api/v1/namespaces/{}/pods/{}", self.namespace, self.name)
    }

    pub async fn get(&self) -> Value {
        self.api.get(&self.path()).await
    }

    pub async fn try_patch(&self, manager: &str, kind: &str, status: Value) -> Result<Value, Refusal> {
        let patch = json!({"metadata": {"uid": self.uid}, "status": status});
        self.api
            .call(Method::PATCH, &format!("{}/status?fieldManager={manager}", self.path()), kind, &patch)
            .await
    }

    /// A strategic merge patch, as the kubelet and most controllers send.
    pub async fn patch(&self, manager: &str, status: Value) -> Value {
        self.try_patch(manager, STRATEGIC, status).await.unwrap()
    }

    pub async fn set(&self, manager: &str, kind: &str, status: &str) -> Value {
        self.patch(manager, json!({"conditions": [condition(kind, status)]})).await
    }

    /// By a server-side apply.
    pub async fn apply(&self, manager: &str, kind: &str, status: &str) -> Value {
        let body = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": self.name},
            "status": {"conditions": [condition(kind, status)]}});
        let path = format!("{}/status?fieldManager={manager}&force=true", self.path());
        self.api.call(Method::PATCH, &path, APPLY, &body).await.unwrap()
    }

    pub async fn unset(&self, manager: &str, kind: &str) -> Value {
        self.patch(manager, json!({"conditions": [{"type": kind, "$patch": "delete"}]})).await
    }

    /// So many new managers annotate the pod. Their names sort last, which decides among records of one second.
    pub async fn annotate(&self, managers: usize) -> Value {
        for _ in 0..managers {
            let manager = format!("zz-tool-{}", fastrand::u32(..));
            let patch = json!({"metadata": {"annotations": {&manager: "here"}}});
            self.api.merge(&format!("{}?fieldManager={manager}", self.path()), patch).await;
        }
        self.get().await
    }

    /// Makes the server merge every record of an update that the pod has.
    pub async fn merge_records(&self) {
        assert!(self.annotate(10).await["metadata"]["managedFields"].to_string().contains("ancient-changes"));
    }

    pub async fn wipe_records(&self) {
        let pod = self.api.merge(&self.path(), json!({"metadata": {"managedFields": [{}]}})).await;
        assert_eq!(pod["metadata"]["managedFields"], Value::Null);
    }

    pub async fn status_of(&self, kind: &str) -> Option<String> {
        status_of(&self.get().await, kind).map(str::to_owned)
    }

    pub async fn until(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let what = format!("{what} on {}", self.id());
        super::within(60 * SECOND, &what, async || Some(self.get().await).filter(&holds)).await
    }

    pub async fn shows(&self, kind: &str, status: &str) -> Value {
        self.until(&format!("{kind}={status}"), |pod| status_of(pod, kind) == Some(status)).await
    }

    pub async fn loses(&self, kind: &str) -> Value {
        self.until(&format!("{kind} to go"), |pod| find(pod, kind).is_none()).await
    }

    /// As vcluster does once it has seen the host pod. Until then a virtual pod gets no status.
    pub async fn bind(&self) {
        let binding = json!({"metadata": {"name": self.name}, "target": {"name": "n1"}});
        self.api.create(&format!("{}/binding", self.path()), binding).await;
    }

    pub async fn delete(&self) {
        self.api.delete(&self.path()).await;
    }
}

#[derive(Clone)]
pub struct Pair {
    pub v: PodRef,
    pub h: PodRef,
}

/// The two places where pairs live.
#[derive(Clone)]
pub struct Site {
    pub virt: Api,
    pub host: Api,
    pub namespace: String,
    pub host_namespace: String,
}

impl Site {
    /// Makes both namespaces, and gives the user `syncer` the least rights.
    pub async fn prepare(virt: Api, host: Api, namespace: &str, host_namespace: &str) -> Self {
        let host_rights = [POD_RIGHTS, &[LEASE_RIGHTS]].concat();
        tokio::join!(virt.create_namespace(namespace), host.create_namespace(host_namespace));
        tokio::join!(
            virt.grant("syncer", None, POD_RIGHTS),
            host.grant("syncer", Some(host_namespace), &host_rights)
        );
        Self { virt, host, namespace: namespace.to_owned(), host_namespace: host_namespace.to_owned() }
    }

    pub async fn virtual_only(&self, pod: &Value) -> (PodRef, Value) {
        PodRef::try_create(&self.virt, &self.namespace, "tenant", pod).await.unwrap()
    }

    pub async fn host_only(&self, pod: &Value) -> PodRef {
        PodRef::try_create(&self.host, &self.host_namespace, "vcluster", pod).await.unwrap().0
    }

    /// A pair with no status yet, whose virtual pod vcluster has yet to bind.
    pub async fn unbound_pair(&self, pod: &Value, edit_host: impl FnOnce(&mut Value)) -> Pair {
        let (v, stored) = self.virtual_only(pod).await;
        let mut host = host_pod(&stored);
        edit_host(&mut host);
        Pair { v, h: self.host_only(&host).await }
    }

    /// A pair with no status yet. If the host pod is bound, so is the virtual pod.
    pub async fn custom_pair(&self, pod: &Value, edit_host: impl FnOnce(&mut Value)) -> Pair {
        let mut is_bound = false;
        let edit = |host: &mut Value| {
            edit_host(host);
            is_bound = host["spec"]["nodeName"].is_string();
        };
        let pair = self.unbound_pair(pod, edit).await;
        if is_bound && pod["spec"]["nodeName"].is_null() {
            pair.v.bind().await;
        }
        pair
    }

    /// A running pair that waits for its gate.
    pub async fn pair(&self, name: &str) -> Pair {
        let pair = self.custom_pair(&virtual_pod(name), |_| {}).await;
        pair.h.patch("kubelet", running("False")).await;
        pair
    }

    pub async fn pairs(&self, count: usize) -> Vec<Pair> {
        use futures::StreamExt;
        let pairs = futures::stream::iter(0..count).map(async |n| self.pair(&format!("pod-{n:05}")).await);
        pairs.buffered(16).collect().await
    }

    pub fn virtual_pods(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", self.namespace)
    }

    pub fn host_pods(&self) -> String {
        format!("/api/v1/namespaces/{}/pods", self.host_namespace)
    }
}
