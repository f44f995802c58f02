//! What is kept of a spec: the names that it declares, and digests of what can be edited in it.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

/// The names in a spec. Images are kept only as digests, and commands and environment not at all.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Declared {
    pub readiness_gates: Vec<String>,
    pub init_containers: Vec<String>,
    pub containers: Vec<String>,
    pub ephemeral_containers: Vec<String>,
    pub resource_claims: Vec<String>,
    pub volumes: Vec<String>,
    pub has_scheduling_gates: bool,
    pub mutable: MutableFields,
}

/// Stands for a value where only equality matters. A digest means nothing outside this process.
#[derive(Clone, Copy, Debug, Default, Hash, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Digest([u8; 6]);

impl Digest {
    pub fn of(value: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        value.hash(&mut hasher);
        let [digest @ .., _, _] = hasher.finish().to_le_bytes();
        Self(digest)
    }
}

/// A field of the spec that can change while the pod lives. Requests and limits with no container are the pod's own.
#[derive(Hash)]
enum MutableField<'a> {
    Image { container: &'a str },
    Request { container: Option<&'a str>, resource: &'a str },
    Limit { container: Option<&'a str>, resource: &'a str },
    ResizePolicy { container: &'a str },
    Toleration(&'a str),
    ActiveDeadline,
    SchedulingGates,
}

/// The value of a [`MutableField`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FieldValue {
    whole: Digest,
    /// For an image: its name and tag, which a mirror keeps.
    pub image_name: Option<Digest>,
}

impl FieldValue {
    fn of(value: impl Hash) -> Self {
        Self { whole: Digest::of(value), image_name: None }
    }

    fn of_image(image: &str) -> Self {
        Self { whole: Digest::of(image), image_name: Some(Digest::of(image.rsplit('/').next())) }
    }
}

/// Each [`MutableField`] of a spec with its value, sorted for binary search.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MutableFields(Vec<(Digest, FieldValue)>);

impl MutableFields {
    pub fn iter(&self) -> impl Iterator<Item = (Digest, FieldValue)> {
        self.0.iter().copied()
    }

    pub fn get(&self, field: Digest) -> Option<FieldValue> {
        self.0.binary_search_by_key(&field, |(field, _)| *field).ok().map(|index| self.0[index].1)
    }

    /// Whether the pod has requests or limits of its own, beside its containers'.
    pub fn has_pod_resources(&self) -> bool {
        let fields = ["cpu", "memory"].map(|resource| {
            [
                MutableField::Request { container: None, resource },
                MutableField::Limit { container: None, resource },
            ]
        });
        fields.iter().flatten().any(|field| self.get(Digest::of(field)).is_some())
    }

    pub fn requests(&self, container: &str, resource: &str) -> bool {
        self.get(Digest::of(MutableField::Request { container: Some(container), resource })).is_some()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
pub(super) struct Spec<'a> {
    pub node_name: String,
    readiness_gates: Option<Vec<Named>>,
    init_containers: Option<Vec<Container<'a>>>,
    containers: Option<Vec<Container<'a>>>,
    ephemeral_containers: Option<Vec<Container<'a>>>,
    resource_claims: Option<Vec<Named>>,
    volumes: Option<Vec<Named>>,
    scheduling_gates: Option<Vec<Named>>,
    tolerations: Option<Vec<&'a RawValue>>,
    active_deadline_seconds: Option<i64>,
    resources: Option<Resources<'a>>,
}

#[derive(Deserialize)]
struct Named {
    #[serde(default, alias = "conditionType")]
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container<'a> {
    name: String,
    #[serde(borrow)]
    image: Cow<'a, str>,
    #[serde(borrow)]
    resources: Option<Resources<'a>>,
    #[serde(borrow)]
    resize_policy: Option<&'a RawValue>,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Resources<'a> {
    requests: Option<BTreeMap<String, &'a RawValue>>,
    limits: Option<BTreeMap<String, &'a RawValue>>,
}

fn names(list: Option<Vec<Named>>) -> Vec<String> {
    list.into_iter().flatten().map(|named| named.name).collect()
}

impl Spec<'_> {
    fn mutable(&self) -> MutableFields {
        let mut fields = Vec::new();
        let mut add = |field: MutableField, value: FieldValue| fields.push((Digest::of(field), value));
        let lists = [&self.init_containers, &self.containers, &self.ephemeral_containers];
        let containers = lists.into_iter().flatten().flatten();
        for Container { name: container, image, resize_policy, .. } in containers.clone() {
            add(MutableField::Image { container }, FieldValue::of_image(image));
            if let Some(policy) = resize_policy {
                add(MutableField::ResizePolicy { container }, FieldValue::of(policy.get()));
            }
        }
        let by_container = containers.map(|container| (Some(container.name.as_str()), &container.resources));
        for (container, resources) in by_container.chain([(None, &self.resources)]) {
            let Some(Resources { requests, limits }) = resources else { continue };
            for (resource, quantity) in requests.iter().flatten() {
                add(MutableField::Request { container, resource }, FieldValue::of(quantity.get()));
            }
            for (resource, quantity) in limits.iter().flatten() {
                add(MutableField::Limit { container, resource }, FieldValue::of(quantity.get()));
            }
        }
        for toleration in self.tolerations.iter().flatten() {
            add(MutableField::Toleration(toleration.get()), FieldValue::of(()));
        }
        if let Some(seconds) = self.active_deadline_seconds {
            add(MutableField::ActiveDeadline, FieldValue::of(seconds));
        }
        // Present even with no gates, since removing the last one is an edit.
        let gates: Vec<_> = self.scheduling_gates.iter().flatten().map(|gate| &gate.name).collect();
        add(MutableField::SchedulingGates, FieldValue::of(gates));
        fields.sort_unstable();
        MutableFields(fields)
    }
}

impl From<Spec<'_>> for Declared {
    fn from(spec: Spec<'_>) -> Self {
        let containers = |list: Option<Vec<Container>>| list.into_iter().flatten().map(|c| c.name).collect();
        Self {
            mutable: spec.mutable(),
            has_scheduling_gates: spec.scheduling_gates.is_some_and(|gates| !gates.is_empty()),
            readiness_gates: names(spec.readiness_gates),
            init_containers: containers(spec.init_containers),
            containers: containers(spec.containers),
            ephemeral_containers: containers(spec.ephemeral_containers),
            resource_claims: names(spec.resource_claims),
            volumes: names(spec.volumes),
        }
    }
}
