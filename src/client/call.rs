//! One request as a value, and the collection of objects that it is about.

use std::time::Duration;

use bytes::Bytes;
use http::{Method, header};
use k8s_openapi::api::core::v1::Pod;
use kube::{Resource, client::Body};
use serde::Serialize;

use crate::sync::{
    Failure, Json, PodId, Scope, Verb,
    plan::Patch,
    pod::{FIELD_MANAGER, MANAGED_BY},
    watch::Request,
};

pub const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug)]
pub struct Call {
    pub(super) verb: Verb,
    /// What an error message names.
    pub(super) resource: String,
    path: String,
    body: Bytes,
    pub(super) timeout: Duration,
    impersonated: Option<&'static str>,
}

impl Call {
    pub fn new(verb: Verb, resource: &str, path: impl Into<String>) -> Self {
        let resource = resource.to_owned();
        let path = path.into();
        Self { verb, resource, path, body: Bytes::new(), timeout: TIMEOUT, impersonated: None }
    }

    pub fn get_pod(namespace: &str, name: &str) -> Self {
        Collection::inside::<Pod>(namespace).call(Verb::Get, name)
    }

    pub fn patch_status(pod: &PodId, patch: Patch) -> Self {
        Collection::inside::<Pod>(&pod.namespace).call(Verb::JsonPatch, &pod.name).status().with_text(patch.0)
    }

    /// The same call on the `status` subresource.
    pub fn status(self) -> Self {
        Self { resource: self.resource + "/status", path: self.path + "/status", ..self }
    }

    /// The call must be about a pod.
    pub fn end_of_log(self, container: &str) -> Self {
        let path = format!("{}/log?container={container}&tailLines=200", self.path);
        Self { resource: self.resource + "/log", path, ..self }
    }

    pub fn impersonating(self, user: &'static str) -> Self {
        Self { impersonated: Some(user), ..self }
    }

    pub fn with(self, body: &impl Serialize) -> Self {
        self.with_text(Json::of(body).text().to_owned())
    }

    pub fn with_text(self, body: String) -> Self {
        // Unknown fields are expected, and checking for them costs the server a second decode.
        let mut path = format!("{}?fieldManager={FIELD_MANAGER}&fieldValidation=Ignore", self.path);
        // An apply would conflict with our own patches and with merged records, which count as other managers.
        if self.verb == Verb::Apply {
            path += "&force=true";
        }
        Self { path, body: body.into(), ..self }
    }

    /// The call must have a body.
    pub(super) fn dry_run(self) -> Self {
        Self { path: self.path + "&dryRun=All", ..self }
    }

    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    pub(super) fn request(&self) -> Result<http::Request<Body>, Failure> {
        let (method, content_type) = match self.verb {
            Verb::Get | Verb::List | Verb::Watch => (Method::GET, "application/json"),
            Verb::Create => (Method::POST, "application/json"),
            Verb::Update => (Method::PUT, "application/json"),
            Verb::JsonPatch => (Method::PATCH, "application/json-patch+json"),
            Verb::Apply => (Method::PATCH, "application/apply-patch+yaml"),
            Verb::Delete => (Method::DELETE, "application/json"),
        };
        let mut request = http::Request::builder();
        if let Some(user) = self.impersonated {
            request = request.header("impersonate-user", user);
        }
        request
            .method(method)
            .uri(&self.path)
            .header(header::CONTENT_TYPE, content_type)
            .header(header::ACCEPT, "application/json, */*")
            .header(header::USER_AGENT, concat!("pod-status-syncer/", env!("CARGO_PKG_VERSION")))
            // Otherwise vcluster's auto sleep takes our requests for a user's, and never puts the vcluster to sleep.
            .header("x-sleep-mode-ignore", "true")
            .body(Body::from(self.body.clone()))
            .map_err(|error| Failure::Unreachable(error.to_string()))
    }
}

#[derive(Clone, Debug)]
pub struct Collection {
    pub(super) resource: String,
    path: String,
    /// Query parameters: a label selector, a field selector, or both.
    selectors: Vec<(&'static str, String)>,
}

impl Collection {
    pub fn of<K: Resource<DynamicType = ()>>(scope: &Scope) -> Self {
        let path = K::url_path(&(), scope.namespace());
        Self { resource: K::plural(&()).into(), path, selectors: Vec::new() }
    }

    pub fn inside<K: Resource<DynamicType = ()>>(namespace: &str) -> Self {
        Self::of::<K>(&Scope::Namespace(namespace.to_owned()))
    }

    pub fn host_pods(scope: &Scope, vcluster: &str) -> Self {
        Self::of::<Pod>(scope).labels(format!("{MANAGED_BY}={vcluster}"))
    }

    pub fn labels(mut self, selector: impl Into<String>) -> Self {
        self.selectors.push(("labelSelector", selector.into()));
        self
    }

    pub fn fields(mut self, selector: impl Into<String>) -> Self {
        self.selectors.push(("fieldSelector", selector.into()));
        self
    }

    /// With this selector, rights that name the one object are enough to list and watch it.
    pub fn named(self, name: &str) -> Self {
        self.fields(format!("metadata.name={name}"))
    }

    /// A call about one object.
    pub fn call(&self, verb: Verb, name: &str) -> Call {
        Call::new(verb, &self.resource, format!("{}/{name}", self.path))
    }

    pub fn create(&self, object: &impl Serialize) -> Call {
        Call::new(Verb::Create, &self.resource, &self.path).with(object)
    }

    pub(super) fn list_or_watch(&self, request: &Request) -> Call {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(&self.selectors);
        let verb = match request {
            Request::List { limit, token } => {
                query.append_pair("limit", &limit.to_string());
                if !token.is_empty() {
                    query.append_pair("continue", token);
                }
                Verb::List
            }
            Request::Version => {
                query.append_pair("limit", "1");
                Verb::List
            }
            Request::Watch { from, seconds } => {
                query.extend_pairs([("watch", "true"), ("allowWatchBookmarks", "true")]);
                query.append_pair("timeoutSeconds", &seconds.to_string());
                query.append_pair("resourceVersion", &from.to_string());
                Verb::Watch
            }
        };
        Call::new(verb, &self.resource, format!("{}?{}", self.path, query.finish()))
            .within(request.timeouts().0)
    }
}
