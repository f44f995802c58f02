//! A client that speaks plain JSON, so that tests can send and see what typed clients cannot.

use futures::{AsyncBufReadExt, Stream, StreamExt};
use http::Method;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioExecutor,
};
use kube::{
    Client, Config,
    client::{Body, ConfigExt},
    config::Kubeconfig,
};
use serde_json::{Value, json};

pub const STRATEGIC: &str = "application/strategic-merge-patch+json";
pub const APPLY: &str = "application/apply-patch+yaml";
pub const MERGE: &str = "application/merge-patch+json";

/// The status code, or 0 where there was no answer, and the text.
pub type Refusal = (u16, String);

#[derive(Clone)]
pub struct Api(pub Client);

impl Api {
    pub fn new(kubeconfig: Value) -> Self {
        Self::from_yaml(&kubeconfig.to_string())
    }

    pub fn from_yaml(kubeconfig: &str) -> Self {
        Self::with(Config::try_from(Kubeconfig::from_yaml(kubeconfig).unwrap()).unwrap())
    }

    pub fn plain(url: &str) -> Self {
        Self::with(Config::new(url.parse().unwrap()))
    }

    /// Without Nagle's delay or retries, as the daemon's client is: the benchmark's floor depends on it.
    fn with(config: Config) -> Self {
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        tcp.enforce_http(false);
        let tls = config.rustls_https_connector_with_connector(tcp).unwrap();
        let layers = tower::ServiceBuilder::new()
            .layer(config.base_uri_layer())
            .option_layer(config.auth_layer().unwrap());
        let http = legacy::Builder::new(TokioExecutor::new()).build::<_, Body>(tls);
        Self(Client::new(layers.map_err(tower::BoxError::from).service(http), "default"))
    }

    pub async fn call(&self, method: Method, path: &str, kind: &str, body: &Value) -> Result<Value, Refusal> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request = http::Request::builder().method(method).uri(path).header("content-type", kind);
        let request = request.header("user-agent", "test").body(Body::from(body)).unwrap();
        let unanswered = |error: kube::Error| (0, error.to_string());
        let (head, body) = self.0.send(request).await.map_err(unanswered)?.into_parts();
        let bytes = body.collect_bytes().await.map_err(unanswered)?;
        let text = || String::from_utf8_lossy(&bytes).into_owned();
        if !head.status.is_success() {
            return Err((head.status.as_u16(), text()));
        }
        Ok(serde_json::from_slice(&bytes).unwrap_or_else(|_| text().into()))
    }

    pub async fn try_get(&self, path: &str) -> Result<Value, Refusal> {
        self.call(Method::GET, path, "application/json", &Value::Null).await
    }

    pub async fn get(&self, path: &str) -> Value {
        self.try_get(path).await.unwrap()
    }

    pub async fn items(&self, path: &str) -> Vec<Value> {
        serde_json::from_value(self.get(path).await["items"].take()).unwrap()
    }

    pub async fn try_create(&self, path: &str, object: &Value) -> Result<Value, Refusal> {
        self.call(Method::POST, path, "application/json", object).await
    }

    pub async fn create(&self, path: &str, object: Value) -> Value {
        self.try_create(path, &object).await.unwrap()
    }

    pub async fn merge(&self, path: &str, patch: Value) -> Value {
        self.call(Method::PATCH, path, MERGE, &patch).await.unwrap()
    }

    pub async fn apply(&self, path: &str, object: Value) -> Value {
        let path = format!("{path}?fieldManager=test&force=true");
        self.call(Method::PATCH, &path, APPLY, &object).await.unwrap()
    }

    pub async fn try_delete(&self, path: &str, grace: u32) -> Result<Value, Refusal> {
        self.call(Method::DELETE, path, "application/json", &json!({"gracePeriodSeconds": grace})).await
    }

    pub async fn delete(&self, path: &str) {
        self.try_delete(path, 0).await.unwrap();
    }

    pub async fn create_namespace(&self, name: &str) {
        self.create("/api/v1/namespaces", json!({"metadata": {"name": name}})).await;
    }

    /// Gives `user` exactly these rules, in a namespace or everywhere, and waits until they hold.
    pub async fn grant(&self, user: &str, namespace: Option<&str>, rules: &[(&str, &str, &str)]) {
        const GROUP: &str = "rbac.authorization.k8s.io";
        let (scope, kind) =
            namespace.map_or((String::new(), "ClusterRole"), |name| (format!("/namespaces/{name}"), "Role"));
        let object = |kind: &str| json!({"apiVersion": format!("{GROUP}/v1"), "kind": kind, "metadata": {"name": user}});
        let rule = |group: &str, resource: &str, verbs: &str| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs.split(' ').collect::<Vec<_>>()});
        // A rule that nothing needs shows when this very version has reached the authorizer.
        let marker = format!("marker{}", fastrand::u32(..));
        let mut role = object(kind);
        role["rules"] = rules.iter().chain([&("", &*marker, "get")]).map(|(g, r, v)| rule(g, r, v)).collect();
        let mut binding = object(&format!("{kind}Binding"));
        binding["roleRef"] = json!({"apiGroup": GROUP, "kind": kind, "name": user});
        binding["subjects"] = json!([{"apiGroup": GROUP, "kind": "User", "name": user}]);
        for object in [role, binding] {
            let resource = object["kind"].as_str().unwrap().to_lowercase();
            self.apply(&format!("/apis/{GROUP}/v1{scope}/{resource}s/{user}"), object).await;
        }
        let review = json!({"spec": {"user": user,
            "resourceAttributes": {"namespace": namespace, "verb": "get", "resource": marker}}});
        super::eventually("rights to take effect", async || {
            let answer =
                self.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review.clone()).await;
            answer["status"]["allowed"] == true
        })
        .await;
    }

    /// The lines of a watch, until it breaks. `path` ends in `?` or `&`.
    pub async fn watch(&self, path: &str, version: &str) -> Option<impl Stream<Item = String> + use<>> {
        let request = http::Request::get(format!("{path}watch=true&resourceVersion={version}"))
            .body(Vec::new())
            .unwrap();
        let lines = self.0.request_stream(request).await.ok()?.lines();
        Some(lines.take_while(|line| std::future::ready(line.is_ok())).map(Result::unwrap))
    }
}
