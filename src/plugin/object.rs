//! A pod as vcluster passes it to a hook, and the reply that changes it. No I/O.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize, Serializer, ser::SerializeMap};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

use super::resources::Resources;
use crate::sync::pod::{Marks, PodId};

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

/// A member of the short reply to a read. `managedFields` are half of a pod, and vcluster has no use for them, but would
/// copy and compare them at each reconcile. A server keeps its own when an update has none.
pub const NO_MANAGED_FIELDS: &str = r#""metadata":{"managedFields":null}"#;

type Fields<'a> = BTreeMap<String, &'a RawValue>;

pub struct HookPod<'a> {
    pub id: PodId,
    pub resource_version: String,
    /// The virtual pod that this pod's annotations name.
    pub belongs_to: Option<PodId>,
    pub controlled_by_another: bool,
    pub is_terminating: bool,
    pub is_of_daemon_set: bool,
    /// A JSON object.
    pub status: &'a str,
    fields: Fields<'a>,
    metadata: Fields<'a>,
}

fn member<'a, T: Default + Deserialize<'a>>(fields: &Fields<'a>, name: &str) -> serde_json::Result<T> {
    let value = fields.get(name).map(|json| serde_json::from_str::<Option<T>>(json.get())).transpose()?;
    Ok(value.flatten().unwrap_or_default())
}

impl<'a> HookPod<'a> {
    /// `None` where metadata alone was read or is patched: there is no status to hide, or to lose.
    pub fn parse(json: &'a str) -> Result<Option<Self>, HookError> {
        let fields: Fields = serde_json::from_str(json)?;
        let metadata: Fields =
            serde_json::from_str(fields.get("metadata").ok_or(HookError::Malformed)?.get())?;
        if !fields.contains_key("status") && !fields.contains_key("spec") {
            return Ok(None);
        }
        let text = |name| member::<String>(&metadata, name);
        let id = PodId { namespace: text("namespace")?, name: text("name")?, uid: text("uid")? };
        let resource_version = text("resourceVersion")?;
        let status = member::<Option<&RawValue>>(&fields, "status")?.map_or("{}", RawValue::get);
        if id.uid.is_empty() || resource_version.is_empty() || !status.starts_with('{') {
            return Err(HookError::Malformed);
        }
        let labels: Marks = member(&metadata, "labels")?;
        let annotations: Marks = member(&metadata, "annotations")?;
        let controlled_by_another = Marks::name_another_controller(&labels, &annotations);
        let is_of_daemon_set = annotations.name_a_daemon_set();
        let belongs_to = annotations.virtual_pod(&id);
        let is_terminating = member::<Option<&RawValue>>(&metadata, "deletionTimestamp")?.is_some();
        Ok(Some(Self {
            id,
            resource_version,
            belongs_to,
            controlled_by_another,
            is_terminating,
            is_of_daemon_set,
            status,
            fields,
            metadata,
        }))
    }

    /// Whether more than the metadata was read, without parsing it. Inside a JSON string, the quotes would be escaped.
    pub fn is_whole(json: &str) -> bool {
        memchr::memmem::find(json.as_bytes(), br#"},"spec":{"#).is_some()
    }

    pub fn resources(&self) -> Resources {
        Resources::of(self.fields.get("spec").map_or("{}", |spec| spec.get()))
    }

    pub fn node(&self) -> Option<&'a str> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Spec<'a> {
            node_name: &'a str,
        }
        let Spec { node_name } = serde_json::from_str(self.fields.get("spec")?.get()).ok()?;
        if node_name.is_empty() { None } else { Some(node_name) }
    }

    /// Equal for two versions of a pod that differ only by status writes.
    pub fn without_status(&self) -> Vec<(&String, Option<Value>)> {
        let changes_with_status = |name: &str| matches!(name, "resourceVersion" | "managedFields");
        let metadata = self.metadata.iter().filter(|(name, _)| !changes_with_status(name));
        // Parsed, because vcluster and the server need not spell a value alike.
        let members = metadata.chain(self.fields.get_key_value("spec"));
        members.map(|(name, json)| (name, json.get().parse().ok())).collect()
    }

    /// The reply that gives this pod another status and other resources, and possibly makes it an update of another
    /// version. The reply is a complete pod, because the next plugin in the chain gets it in place of the original.
    pub fn reply(
        &self,
        status: &str,
        resources: &Resources,
        resource_version: &str,
    ) -> Result<String, HookError> {
        let status = overwrite(self.status, status)?;
        let spec = if *resources == self.resources() { None } else { Some(self.spec_with(resources)?) };
        let mut fields = self.fields.clone();
        fields.insert("status".to_owned(), &status);
        if let Some(spec) = &spec {
            fields.insert("spec".to_owned(), spec);
        }
        let metadata;
        if resource_version != self.resource_version {
            let version = to_raw_value(resource_version)?;
            let mut members = self.metadata.clone();
            members.insert("resourceVersion".to_owned(), &version);
            // A server stores the `managedFields` that it is sent, and vcluster's lack the writes since its read.
            members.insert("managedFields".to_owned(), RawValue::NULL);
            metadata = to_raw_value(&members)?;
            fields.insert("metadata".to_owned(), &metadata);
        }
        Ok(serde_json::to_string(&fields)?)
    }

    /// The reply that shows this host pod with nothing for vcluster to copy or to resize. `None` if it is so already.
    pub fn shown_beside(&self, v: &HookPod, form: ReplyForm) -> Result<Option<String>, HookError> {
        let own = self.resources();
        let resources = own.shown_beside(&v.resources());
        if v.status == self.status && resources == own {
            return Ok(None);
        }
        if form == ReplyForm::Whole {
            return self.reply(v.status, &resources, &self.resource_version).map(Some);
        }
        let status = overwrite(self.status, v.status)?;
        let spec = if resources == own {
            String::new()
        } else {
            format!(r#""spec":{},"#, self.spec_with(&resources)?)
        };
        Ok(Some(format!(r#"{{{NO_MANAGED_FIELDS},{spec}"status":{status}}}"#)))
    }

    fn spec_with(&self, resources: &Resources) -> serde_json::Result<Box<RawValue>> {
        let mut spec: Fields = member(&self.fields, "spec")?;
        let mut containers = Vec::new();
        for mut container in member::<Vec<Fields>>(&spec, "containers")? {
            let overwritten;
            if let Some(wanted @ Value::Object(_)) = resources.0.get(&member::<String>(&container, "name")?) {
                let current =
                    member::<Option<&RawValue>>(&container, "resources")?.map_or("{}", RawValue::get);
                overwritten = overwrite(current, &wanted.to_string())?;
                container.insert("resources".to_owned(), &overwritten);
            }
            containers.push(to_raw_value(&container)?);
        }
        let containers = to_raw_value(&containers)?;
        spec.insert("containers".to_owned(), &containers);
        to_raw_value(&spec)
    }
}

fn overwrite(current: &str, wanted: &str) -> serde_json::Result<Box<RawValue>> {
    let (current, wanted) = (serde_json::from_str(current)?, serde_json::from_str(wanted)?);
    to_raw_value(&Overwrite { current: &current, wanted: &wanted })
}

/// JSON that leaves `wanted` when Go decodes it over `current`, as vcluster does with our reply.
struct Overwrite<'a> {
    current: &'a Fields<'a>,
    wanted: &'a Fields<'a>,
}

impl Serialize for Overwrite<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        for (name, current) in self.current {
            // Go would merge into an old list or object, so that key comes twice: first as null, to drop the old value.
            let is_nested = current.get().starts_with(['[', '{']);
            if self.wanted.get(name).is_some_and(|wanted| !is_nested || wanted.get() == current.get()) {
                continue;
            }
            match current.get().bytes().next() {
                // Null clears a pointer such as a time, but leaves a plain string or number as it is.
                Some(b'"') if !name.ends_with("Time") => map.serialize_entry(name, "")?,
                Some(b'-' | b'0'..=b'9') => map.serialize_entry(name, &0)?,
                Some(b't') => map.serialize_entry(name, &false)?,
                _ => map.serialize_entry(name, &())?,
            }
        }
        self.wanted.iter().try_for_each(|(name, value)| map.serialize_entry(name, value))?;
        map.end()
    }
}
