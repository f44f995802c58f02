//! Server JSON to [`Pod`], in two steps, so that the echo of our own write costs only the first.

use std::borrow::Cow;

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, de::Error as _};
use serde_json::value::RawValue;

use super::{Authors, Declared, Pod, PodId, Status};

/// On a host object: its name in the virtual cluster.
pub const OBJECT_NAME: &str = "vcluster.loft.sh/object-name";

/// Any API object, with its identity read and the rest left as text.
#[derive(Deserialize)]
pub struct RawObject<'a> {
    #[serde(borrow, default)]
    pub metadata: RawMetadata<'a>,
    #[serde(borrow)]
    pub spec: Option<&'a RawValue>,
    #[serde(borrow)]
    pub status: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RawMetadata<'a> {
    #[serde(borrow)]
    pub namespace: Cow<'a, str>,
    #[serde(borrow)]
    pub name: Cow<'a, str>,
    #[serde(borrow)]
    pub uid: Cow<'a, str>,
    #[serde(borrow)]
    pub resource_version: Cow<'a, str>,
    pub generation: i64,
    creation_timestamp: Option<&'a str>,
    deletion_timestamp: Option<&'a RawValue>,
    pub annotations: Option<&'a RawValue>,
    managed_fields: Option<&'a RawValue>,
}

/// The similar annotations without `object-` are tenant-controlled, and must never pair pods.
#[derive(Default, Deserialize)]
struct Pairing {
    #[serde(rename = "vcluster.loft.sh/object-namespace")]
    namespace: Option<String>,
    #[serde(rename = "vcluster.loft.sh/object-name")]
    name: Option<String>,
    #[serde(rename = "vcluster.loft.sh/object-uid")]
    uid: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    node_name: String,
    readiness_gates: Option<Vec<Named>>,
    init_containers: Option<Vec<Named>>,
    containers: Option<Vec<Named>>,
    ephemeral_containers: Option<Vec<Named>>,
    resource_claims: Option<Vec<Named>>,
}

#[derive(Deserialize)]
struct Named {
    #[serde(default, alias = "conditionType")]
    name: String,
}

fn names(list: Option<Vec<Named>>) -> Vec<String> {
    list.into_iter().flatten().map(|named| named.name).collect()
}

impl<'a> RawObject<'a> {
    /// One of the raw parts, with an absent part read as the default.
    pub fn part<T: Default + Deserialize<'a>>(raw: Option<&'a RawValue>) -> serde_json::Result<T> {
        raw.map_or_else(|| Ok(T::default()), |raw| serde_json::from_str(raw.get()))
    }

    pub fn id(&self) -> PodId {
        let RawMetadata { namespace, name, uid, .. } = &self.metadata;
        PodId { namespace: namespace.to_string(), name: name.to_string(), uid: uid.to_string() }
    }

    pub fn resource_version(&self) -> Option<u64> {
        self.metadata.resource_version.parse().ok()
    }

    pub fn to_pod(&self) -> serde_json::Result<Pod> {
        let metadata = &self.metadata;
        let spec: Spec = Self::part(self.spec)?;
        let belongs_to = match Self::part(metadata.annotations)? {
            Pairing { namespace: Some(namespace), name: Some(name), uid: Some(uid) } => {
                Some(PodId { namespace, name, uid })
            }
            _ => None,
        };
        let created = metadata.creation_timestamp.and_then(|time| time.parse::<Timestamp>().ok());
        Ok(Pod {
            id: self.id(),
            resource_version: self
                .resource_version()
                .ok_or_else(|| serde_json::Error::custom("resourceVersion is not a number"))?,
            generation: metadata.generation,
            created: created.map_or(0, Timestamp::as_second),
            terminating: metadata.deletion_timestamp.is_some(),
            bound: !spec.node_name.is_empty(),
            belongs_to,
            declared: Declared {
                readiness_gates: names(spec.readiness_gates),
                init_containers: names(spec.init_containers),
                containers: names(spec.containers),
                ephemeral_containers: names(spec.ephemeral_containers),
                resource_claims: names(spec.resource_claims),
            },
            status: self.status.map_or(Ok(Status::default()), |raw| Status::decode(raw.get()))?,
            authors: metadata.managed_fields.map(Authors::decode).unwrap_or_default(),
        })
    }
}

impl Pod {
    pub fn decode(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice::<RawObject>(json)?.to_pod()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::{Packed, fixture::Fixture};

    #[test]
    fn unknown_fields_and_odd_values_survive_the_cache() {
        let condition = json!({"type": "a", "status": "\u{0}?", "lastProbeTime": null,
            "lastTransitionTime": "0000-12-31T23:00:00Z", "future": {"x": [1]}});
        let pod = Fixture::new().raw_condition(condition.clone()).field("future", json!([{"y": 1}])).pod();
        let status = Packed::new(&pod).unpack().unwrap().status;
        assert_eq!(status.conditions_json().value(), json!([condition]));
        assert_eq!(status.field("future"), Some(json!([{"y": 1}])));
    }

    #[test]
    fn only_the_object_annotations_pair() {
        let annotated = |prefix: &str| {
            let annotations: serde_json::Map<_, _> = ["namespace", "name", "uid"]
                .into_iter()
                .map(|key| (format!("vcluster.loft.sh/{prefix}{key}"), json!(key)))
                .collect();
            Fixture::new().metadata("annotations", annotations.into()).pod().belongs_to
        };
        assert_eq!(annotated("object-").unwrap().to_string(), "namespace/name");
        assert_eq!(annotated(""), None);
    }

    #[test]
    fn senseless_managed_fields_are_no_record() {
        let entry = json!({"manager": "vcluster", "fieldsV1": {"f:status": {"f:conditions": {"k:{": 1}}}});
        for managed_fields in [json!(7), json!([{"fieldsV1": []}]), json!([entry])] {
            let pod = Fixture::new().metadata("managedFields", managed_fields).pod();
            assert_eq!(pod.authors, Authors::default());
        }
    }
}
