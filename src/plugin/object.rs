//! A pod as vcluster passes it to a hook, and the reply that changes it. No I/O.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::resources::{self, Container};
use crate::sync::{
    PodId,
    pod::{Digest, Marks},
};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum HookError {
    /// Omits the parser's message, which may quote the pod.
    #[error("pod-status-syncer: the object is not a pod in JSON")]
    Malformed,
    #[error("pod-status-syncer: the status of this version of the pod is not known; read the pod again")]
    Forgotten,
}

impl From<serde_json::Error> for HookError {
    fn from(_: serde_json::Error) -> Self {
        Self::Malformed
    }
}

/// How much of an object a reply has. vcluster decodes the reply over the object that it sent, and that costs it more
/// than the rest of a call.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplyForm {
    Whole,
    /// Only the members that change.
    Short,
}

impl ReplyForm {
    /// The next plugin in a chain gets a reply in place of the object. An unstructured object is replaced by the reply
    /// too. Go writes that with its members sorted, so with `apiVersion` before these two.
    pub fn for_object(json: &str, is_only_plugin: bool) -> Self {
        let is_typed = json.starts_with(r#"{"kind":"#) || json.starts_with(r#"{"metadata":"#);
        if is_only_plugin && is_typed { Self::Short } else { Self::Whole }
    }
}

/// The short reply to a read that changes nothing else. `managedFields` are half of a pod, and vcluster has no use for
/// them, but would copy and compare them at each reconcile. A server keeps its own when an update has none.
pub const NO_MANAGED_FIELDS: &str = r#"{"metadata":{"managedFields":null}}"#;

type Members<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Deserialize)]
struct Wire<'a> {
    metadata: Metadata,
    spec: Option<Spec>,
    #[serde(borrow)]
    status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
    deletion_timestamp: Option<String>,
    labels: Option<Marks>,
    annotations: Option<Marks>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    containers: Option<Vec<Container>>,
}

pub struct HookPod<'a> {
    pub json: &'a str,
    pub id: PodId,
    pub version: u64,
    /// The virtual pod that this pod's annotations name.
    pub belongs_to: Option<PodId>,
    pub controlled_by_another: bool,
    pub node: Option<String>,
    pub is_of_daemon_set: bool,
    pub is_terminating: bool,
    /// A JSON object.
    status: &'a str,
    containers: Vec<Container>,
}

impl<'a> HookPod<'a> {
    /// `None` where metadata alone was read or is patched: there is no status to hide, or to lose.
    pub fn parse(json: &'a str) -> Result<Option<Self>, HookError> {
        let Wire { metadata, spec, status } = serde_json::from_str(json)?;
        if spec.is_none() && status.is_none() {
            return Ok(None);
        }
        let id = PodId { namespace: metadata.namespace, name: metadata.name, uid: metadata.uid };
        let status = status.map_or("{}", RawValue::get);
        if id.uid.is_empty() || !status.starts_with('{') {
            return Err(HookError::Malformed);
        }
        let Spec { node_name, containers } = spec.unwrap_or_default();
        let annotations = metadata.annotations.unwrap_or_default();
        Ok(Some(Self {
            json,
            version: metadata.resource_version.parse().map_err(|_| HookError::Malformed)?,
            controlled_by_another: Marks::name_another_controller(
                &metadata.labels.unwrap_or_default(),
                &annotations,
            ),
            node: (!node_name.is_empty()).then_some(node_name),
            is_of_daemon_set: annotations.name_a_daemon_set(),
            is_terminating: metadata.deletion_timestamp.is_some(),
            belongs_to: annotations.virtual_pod(&id),
            id,
            status,
            containers: containers.unwrap_or_default(),
        }))
    }

    /// Tells one version from another. The number alone would not do, since a restored server hands it out again.
    pub fn digest(&self) -> Digest {
        Digest::of((self.version, self.status, self.json.len()))
    }

    /// Whether nothing but status writes lie between the two versions.
    pub fn differs_only_in_status(&self, other: &HookPod) -> bool {
        // Parsed, because vcluster and the server need not spell a value alike.
        let without_status = |json: &str| {
            let mut pod: Value = json.parse().ok()?;
            let metadata = pod.get_mut("metadata")?.as_object_mut()?;
            metadata.retain(|name, _| name != "resourceVersion" && name != "managedFields");
            Some([pod["metadata"].take(), pod["spec"].take()])
        };
        without_status(self.json).is_some_and(|own| without_status(other.json) == Some(own))
    }

    /// The reply that shows this host pod with nothing for vcluster to copy or to resize. `None` if it is so already.
    pub fn shown_beside(&self, v: &HookPod, form: ReplyForm) -> Result<Option<String>, HookError> {
        let containers = resources::shown_beside(&self.containers, &v.containers);
        if v.status == self.status && containers == self.containers {
            return Ok(None);
        }
        let base = if form == ReplyForm::Whole { self.json } else { NO_MANAGED_FIELDS };
        self.reply(base, v.status, &containers).map(Some)
    }

    /// The reply that makes this an update of `truth`'s version, with `truth`'s status and resources.
    pub fn as_update_of(&self, truth: &HookPod) -> Result<String, HookError> {
        if truth.version == self.version {
            return self.reply(self.json, truth.status, &truth.containers);
        }
        let mut pod: Value = self.json.parse()?;
        pod["metadata"]["resourceVersion"] = truth.version.to_string().into();
        // A server stores the `managedFields` that it is sent, and vcluster's lack the writes since its read.
        pod["metadata"]["managedFields"] = Value::Null;
        self.reply(&pod.to_string(), truth.status, &truth.containers)
    }

    /// `base`, and the members that give this pod another status and other resources.
    fn reply(&self, base: &str, status: &str, containers: &[Container]) -> Result<String, HookError> {
        let status = overwrite(self.status, status)?;
        let spec = if containers == self.containers { None } else { Some(self.spec_with(containers)?) };
        let mut members: Members = serde_json::from_str(base)?;
        members.insert("status".to_owned(), &status);
        members.extend(spec.as_deref().map(|spec| ("spec".to_owned(), spec)));
        Ok(serde_json::to_string(&members)?)
    }

    fn spec_with(&self, wanted: &[Container]) -> serde_json::Result<Box<RawValue>> {
        let pod: Members = serde_json::from_str(self.json)?;
        let mut spec: Members = serde_json::from_str(pod.get("spec").map_or("{}", |spec| spec.get()))?;
        let mut containers: Vec<BTreeMap<String, Box<RawValue>>> =
            serde_json::from_str(spec.get("containers").map_or("[]", |containers| containers.get()))?;
        for (container, Container { name, .. }) in containers.iter_mut().zip(&self.containers) {
            if let Some(wanted) =
                wanted.iter().find(|wanted| wanted.name == *name && wanted.resources.is_object())
            {
                let current = container.get("resources").map_or("{}", |resources| resources.get());
                container.insert("resources".to_owned(), overwrite(current, &wanted.resources.to_string())?);
            }
        }
        let containers = to_raw_value(&containers)?;
        spec.insert("containers".to_owned(), &containers);
        to_raw_value(&spec)
    }
}

/// JSON that leaves the object `wanted` when Go decodes it over `current`, as vcluster does with our reply.
fn overwrite(current: &str, wanted: &str) -> serde_json::Result<Box<RawValue>> {
    let current: Members = serde_json::from_str(current)?;
    let wanted: Members = serde_json::from_str(wanted)?;
    let mut members = Vec::new();
    for (name, current) in &current {
        // Go would merge into an old list or object, so that key comes twice: first as null, to drop the old value.
        let is_nested = current.get().starts_with(['[', '{']);
        if wanted.get(name).is_some_and(|wanted| !is_nested || wanted.get() == current.get()) {
            continue;
        }
        let cleared = match current.get().bytes().next() {
            // Null clears a pointer such as a time, but leaves a plain string or number as it is.
            Some(b'"') if !name.ends_with("Time") => r#""""#,
            Some(b'-' | b'0'..=b'9') => "0",
            Some(b't') => "false",
            _ => "null",
        };
        members.push(format!("{}:{cleared}", Value::from(name.as_str())));
    }
    members.extend(wanted.iter().map(|(name, value)| format!("{}:{value}", Value::from(name.as_str()))));
    RawValue::from_string(format!("{{{}}}", members.join(",")))
}
