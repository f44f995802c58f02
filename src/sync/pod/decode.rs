//! Server JSON to [`Pod`], in one pass. The echo of our own write is not even read to its end.

use std::{
    borrow::Cow,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::{
    Deserialize, Deserializer,
    de::{Error as _, IgnoredAny, MapAccess},
};
use serde_json::value::RawValue;

use super::{
    Authors, Deletion, Pod, PodId, Status,
    authorship::ManagedFieldsEntry,
    members::{ByMember, Members},
    spec::Spec,
    status::seconds,
};

/// On a host object: its name in the virtual cluster.
pub const OBJECT_NAME: &str = "vcluster.loft.sh/object-name";

/// Any API object, with its identity read and the rest left as text.
pub struct RawObject<'a> {
    pub id: PodId,
    pub resource_version: String,
    pub json: &'a [u8],
}

#[derive(Deserialize)]
struct Head {
    metadata: Identity,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Identity {
    namespace: String,
    name: String,
    uid: String,
    resource_version: String,
}

impl<'a> RawObject<'a> {
    pub fn new(json: &'a [u8]) -> serde_json::Result<Self> {
        let Head { metadata } = Self::head(json).map_or_else(|| serde_json::from_slice(json), Ok)?;
        let Identity { namespace, name, uid, resource_version } = metadata;
        Ok(Self { id: PodId { namespace, name, uid }, resource_version, json })
    }

    /// Servers write a pod's name, namespace and UID first, and then its resource version. So only the text up to the
    /// version is parsed, closed with two braces. `None` if the members come in any other order.
    fn head(json: &[u8]) -> Option<Head> {
        const VERSION: &[u8] = br#""resourceVersion":""#;
        let value = memchr::memmem::find(json, VERSION)? + VERSION.len();
        let end = value + memchr::memchr(b'"', &json[value..])?;
        let head: Head = serde_json::from_slice(&[&json[..=end], b"}}"].concat()).ok()?;
        let Identity { namespace, name, uid, resource_version } = &head.metadata;
        [namespace, name, uid, resource_version].iter().all(|part| !part.is_empty()).then_some(head)
    }

    pub fn version(&self) -> Option<u64> {
        self.resource_version.parse().ok()
    }

    pub fn to_pod(&self) -> serde_json::Result<Pod> {
        Pod::decode(self.json)
    }
}

#[derive(Deserialize)]
struct WirePod<'a, M: Default> {
    #[serde(borrow)]
    metadata: Metadata<'a, M>,
    #[serde(default, borrow)]
    spec: Spec<'a>,
    #[serde(default)]
    status: ByMember<Status>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata<'a, M: Default> {
    namespace: String,
    name: String,
    uid: String,
    #[serde(borrow)]
    resource_version: Cow<'a, str>,
    generation: i64,
    creation_timestamp: Option<&'a str>,
    deletion_timestamp: Option<&'a str>,
    deletion_grace_period_seconds: Option<i64>,
    labels: Option<Marks>,
    annotations: Option<Marks>,
    managed_fields: M,
}

/// vcluster's keys among a pod's labels or annotations. A tenant controls the similar keys without `object-`, so those
/// must never pair pods.
#[derive(Default)]
pub struct Marks {
    namespace: Option<String>,
    name: Option<String>,
    uid: Option<String>,
    host_namespace: Option<String>,
    host_name: Option<String>,
    controlled_by: Option<String>,
    owner_kind: Option<String>,
    /// The sum of the hashes of all other keys with their values.
    others: u32,
}

impl<'de> Members<'de> for Marks {
    fn read<A: MapAccess<'de>>(&mut self, key: &str, map: &mut A) -> Result<(), A::Error> {
        match key.strip_prefix("vcluster.loft.sh/") {
            Some("object-namespace") => self.namespace = map.next_value()?,
            Some("object-name") => self.name = map.next_value()?,
            Some("object-uid") => self.uid = map.next_value()?,
            Some("object-host-namespace") => self.host_namespace = map.next_value()?,
            Some("object-host-name") => self.host_name = map.next_value()?,
            Some("controlled-by") => self.controlled_by = map.next_value()?,
            Some("owner-set-kind") => self.owner_kind = map.next_value()?,
            Some(_) => drop(map.next_value::<IgnoredAny>()?),
            // vcluster renames the key `release` on host pods. It sets the autoscaler's keys there, and never copies them.
            None if key == "release" || key.starts_with("cluster-autoscaler.kubernetes.io/") => {
                map.next_value::<IgnoredAny>()?;
            }
            None => {
                let mut hasher = DefaultHasher::new();
                (key, map.next_value::<&RawValue>()?.get()).hash(&mut hasher);
                self.others = self.others.wrapping_add(hasher.finish() as u32);
            }
        }
        Ok(())
    }
}

impl<'de> Deserialize<'de> for Marks {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        ByMember::deserialize(deserializer).map(|ByMember(marks)| marks)
    }
}

impl Marks {
    /// The virtual pod that `host_pod` runs, if these are its annotations. A copy of a host pod has the annotations of the
    /// original, which name the original.
    pub fn virtual_pod(self, host_pod: &PodId) -> Option<PodId> {
        if self.host_name.is_some_and(|name| name != host_pod.name)
            || self.host_namespace.is_some_and(|namespace| namespace != host_pod.namespace)
        {
            return None;
        }
        Some(PodId { namespace: self.namespace?, name: self.name?, uid: self.uid? })
    }

    /// Whether a host pod with these annotations runs a DaemonSet's pod.
    pub fn name_a_daemon_set(&self) -> bool {
        self.owner_kind.as_deref() == Some("DaemonSet")
    }

    /// vcluster's own test: any `controlled-by` label, or an annotation of that name with a value other than `pod`.
    pub fn name_another_controller(labels: &Self, annotations: &Self) -> bool {
        !matches!(labels.controlled_by.as_deref(), None | Some(""))
            || !matches!(annotations.controlled_by.as_deref(), None | Some("" | "pod"))
    }
}

impl<M: Default> WirePod<'_, M> {
    fn into_pod(self, authors: impl FnOnce(M) -> Authors) -> serde_json::Result<Pod> {
        let Self { metadata, spec, status: ByMember(status) } = self;
        let [labels, annotations] = [metadata.labels, metadata.annotations].map(Option::unwrap_or_default);
        let grace = metadata.deletion_grace_period_seconds.unwrap_or(0);
        let deletion = metadata.deletion_timestamp.map(seconds).map(|deadline| Deletion {
            requested: deadline.saturating_sub(grace),
            deadline,
            forced: grace <= 0,
        });
        let id = PodId { namespace: metadata.namespace, name: metadata.name, uid: metadata.uid };
        let mut authors = authors(metadata.managed_fields);
        authors.read_marks(&id.uid, &status);
        Ok(Pod {
            resource_version: metadata.resource_version.parse().map_err(serde_json::Error::custom)?,
            generation: metadata.generation,
            created: metadata.creation_timestamp.map_or(0, seconds),
            deletion,
            bound: !spec.node_name.is_empty(),
            controlled_by_another: Marks::name_another_controller(&labels, &annotations),
            metadata: labels.others.wrapping_add(annotations.others),
            belongs_to: annotations.virtual_pod(&id),
            id,
            declared: spec.into(),
            status,
            authors,
        })
    }
}

impl Pod {
    pub fn decode(json: &[u8]) -> serde_json::Result<Self> {
        let json = str::from_utf8(json).map_err(serde_json::Error::custom)?;
        match serde_json::from_str::<WirePod<Vec<ManagedFieldsEntry>>>(json) {
            Ok(pod) => pod.into_pod(Authors::from),
            // A tenant can write `managedFields`, so malformed ones count as absent.
            Err(_) => serde_json::from_str::<WirePod<IgnoredAny>>(json)?.into_pod(|_| Authors::default()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{sync::pod::Packed, testing::fixture::Fixture};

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
    fn a_copy_of_a_host_pod_belongs_to_no_virtual_pod() {
        for (key, value, is_paired) in [
            ("name", "web", true),
            ("name", "other", false),
            ("namespace", "ns", true),
            ("namespace", "other", false),
        ] {
            let pod = Fixture::host("h").annotation(&format!("vcluster.loft.sh/object-host-{key}"), value);
            assert_eq!(pod.pod().belongs_to.is_some(), is_paired, "{key}: {value}");
        }
    }

    #[test]
    fn a_pod_is_another_controllers_exactly_where_vcluster_thinks_so() {
        for (map, value, expected) in [
            ("labels", "pod", true),
            ("labels", "", false),
            ("annotations", "other", true),
            ("annotations", "pod", false),
            ("annotations", "", false),
        ] {
            let pod = Fixture::new().metadata(map, json!({"vcluster.loft.sh/controlled-by": value})).pod();
            assert_eq!(pod.controlled_by_another, expected, "{map}: {value}");
        }
    }

    #[test]
    fn the_identity_is_found_in_any_order() {
        let identity = r#""name":"n","namespace":"ns","uid":"u","resourceVersion":"7""#;
        let decoy = r#""labels":{"resourceVersion":"9"}"#;
        for metadata in [
            format!("{identity},{decoy}"),
            format!("{decoy},{identity}"),
            r#""name":"n","namespace":"ns","resourceVersion":"7","uid":"u""#.to_owned(),
        ] {
            let json = format!(r#"{{"kind":"Pod","metadata":{{{metadata}}},"spec":{{}}}}"#);
            let raw = RawObject::new(json.as_bytes()).unwrap();
            assert_eq!(
                (raw.id.to_string().as_str(), raw.id.uid.as_str(), raw.version()),
                ("ns/n", "u", Some(7))
            );
        }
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
