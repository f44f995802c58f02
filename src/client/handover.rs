//! The probe, which asks a vcluster whether it has handed pod status over.

use super::{Call, Cluster, Scope};
use crate::leadership::{Identity, Probe};

pub const PROBE_PATH: &str = "/pod-status-syncer/handover";

/// What the asker says of itself. Daemons of the first release say nothing, and its plugin reads nothing.
#[derive(Debug, Default, PartialEq)]
pub struct Query {
    pub uses_lease: bool,
    pub host_scopes: Vec<Scope>,
    /// It has stopped writing, and could not release the Lease that it holds under this name.
    pub hands_back: Option<Identity>,
}

impl Query {
    fn call(&self) -> Call {
        let mut query = form_urlencoded::Serializer::new(String::new());
        query.extend_pairs(self.uses_lease.then_some(("lease", "true")));
        query.extend_pairs(self.host_scopes.iter().map(|scope| ("namespace", scope.name())));
        query.extend_pairs(self.hands_back.iter().map(|identity| ("release", &identity.0)));
        Call::get(PROBE_PATH, format!("{PROBE_PATH}?{}", query.finish()))
    }

    pub fn parse(text: &str) -> Self {
        let mut query = Self::default();
        for (name, value) in form_urlencoded::parse(text.as_bytes()) {
            match &*name {
                "lease" => query.uses_lease = value == "true",
                "namespace" if value == Scope::All.name() => query.host_scopes.push(Scope::All),
                "namespace" => query.host_scopes.push(Scope::Namespace(value.into_owned())),
                "release" => query.hands_back = Some(Identity(value.into_owned())),
                _ => {}
            }
        }
        query
    }
}

impl Cluster {
    pub async fn probe_handover(&self, uses_lease: bool, host_scopes: &[Scope]) -> Probe {
        let query = Query { uses_lease, host_scopes: host_scopes.to_vec(), hands_back: None };
        Probe::of(
            self.send(&query.call()).await.map(|body| serde_json::from_slice(&body).unwrap_or_default()),
        )
    }

    /// Returns whether the plugin has released the Lease.
    pub async fn hand_back(&self, identity: &Identity) -> bool {
        self.send(&Query { hands_back: Some(identity.clone()), ..Query::default() }.call()).await.is_ok()
    }
}
