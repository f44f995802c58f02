//! Builds pods for unit tests, through the real decoder.

use serde_json::{Value, json};

use crate::sync::{
    Pod,
    pod::{Receipt, Status},
};

#[derive(Clone)]
pub struct Fixture(Value);

impl Fixture {
    pub fn new() -> Self {
        Self(json!({
            "metadata": {"namespace": "ns", "name": "web", "uid": "u1", "resourceVersion": "1",
                         "generation": 1, "managedFields": []},
            "spec": {"containers": [{"name": "app"}], "readinessGates": []},
            "status": {"phase": "Pending", "conditions": []},
        }))
    }

    /// A host pod that belongs to [`Fixture::new`].
    pub fn host(uid: &str) -> Self {
        let pairing = json!({"vcluster.loft.sh/object-namespace": "ns",
            "vcluster.loft.sh/object-name": "web", "vcluster.loft.sh/object-uid": "u1"});
        Self::new().metadata("uid", json!(uid)).metadata("annotations", pairing)
    }

    pub fn metadata(mut self, name: &str, value: Value) -> Self {
        self.0["metadata"][name] = value;
        self
    }

    pub fn annotation(mut self, key: &str, value: &str) -> Self {
        self.0["metadata"]["annotations"][key] = value.into();
        self
    }

    pub fn spec(mut self, name: &str, value: Value) -> Self {
        self.0["spec"][name] = value;
        self
    }

    pub fn field(mut self, name: &str, value: Value) -> Self {
        self.0["status"][name] = value;
        self
    }

    fn push(mut self, pointer: &str, value: Value) -> Self {
        self.0.pointer_mut(pointer).unwrap().as_array_mut().unwrap().push(value);
        self
    }

    fn owned_by(self, manager: &str, status: Value) -> Self {
        self.push("/metadata/managedFields", json!({"manager": manager, "fieldsV1": {"f:status": status}}))
    }

    pub fn condition_owned_by(self, manager: &str, type_: &str, fields: Value) -> Self {
        self.owned_by(manager, json!({"f:conditions": {format!("k:{}", json!({"type": type_})): fields}}))
    }

    pub fn spec_written_by(self, manager: &str) -> Self {
        self.push("/metadata/managedFields", json!({"manager": manager, "fieldsV1": {"f:spec": {}}}))
    }

    /// With a grace period that ends at the start of 2030.
    pub fn deleted(self, grace_seconds: i64) -> Self {
        self.metadata("deletionTimestamp", json!("2030-01-01T00:00:00Z"))
            .metadata("deletionGracePeriodSeconds", json!(grace_seconds))
    }

    pub fn gate(self, type_: &str) -> Self {
        self.push("/spec/readinessGates", json!({"conditionType": type_}))
    }

    pub fn phase(self, phase: &str, manager: &str) -> Self {
        self.field("phase", json!(phase)).owned_by(manager, json!({"f:phase": {}}))
    }

    pub fn raw_condition(self, condition: Value) -> Self {
        self.push("/status/conditions", condition)
    }

    pub fn condition(self, type_: &str, status: &str, creator: &str) -> Self {
        self.raw_condition(json!({"type": type_, "status": status})).created_by(type_, creator)
    }

    pub fn created_by(self, type_: &str, manager: &str) -> Self {
        self.condition_owned_by(manager, type_, json!({".": {}, "f:type": {}}))
    }

    pub fn edited_by(self, type_: &str, manager: &str) -> Self {
        self.condition_owned_by(manager, type_, json!({"f:status": {}}))
    }

    /// A server-side apply by `manager` holds these types with their status.
    pub fn applied(self, manager: &str, types: &[&str]) -> Self {
        let fields = json!({".": {}, "f:type": {}, "f:status": {}});
        let held = types.iter().map(|type_| (format!("k:{}", json!({"type": type_})), fields.clone()));
        let mut pod = self.owned_by(manager, json!({"f:conditions": held.collect::<Value>()}));
        let entries = pod.0["metadata"]["managedFields"].as_array_mut().unwrap();
        entries.last_mut().unwrap()["operation"] = "Apply".into();
        pod
    }

    /// With a receipt for this condition, which the pod need not have.
    pub fn receipt_for(self, condition: Value) -> Self {
        let pushed = Self::new().raw_condition(condition).pod().status.conditions;
        let receipt = Receipt::of(&self.pod().id.uid, &pushed).condition().unwrap();
        self.raw_condition(json!(receipt.wire()))
    }

    /// As a server stores it after a write of these conditions, but for the records.
    pub fn with_conditions(self, status: &Status) -> Self {
        self.field("conditions", status.conditions_json().value())
    }

    pub fn pod(&self) -> Pod {
        Pod::decode(self.json().as_bytes()).unwrap()
    }

    pub fn json(&self) -> String {
        self.0.to_string()
    }
}
