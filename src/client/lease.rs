//! The elector's requests.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::coordination::v1::Lease;

use super::{Call, Cluster, pods::optional};
use crate::{
    leadership::LeaseRequest,
    sync::{ApiError, Verb},
};

const DEADLINE: Duration = Duration::from_secs(4);

pub fn collection(namespace: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
}

impl Cluster {
    /// `None` if the Lease was to be read and does not exist.
    pub async fn lease(
        &self,
        namespace: &str,
        name: &str,
        request: LeaseRequest,
    ) -> Result<Option<Arc<Lease>>, ApiError> {
        let path = format!("{}/{name}", collection(namespace));
        let call = match request {
            LeaseRequest::Get => {
                return optional(self.fetch(&Call::get("leases", path).within(DEADLINE)).await);
            }
            LeaseRequest::Create(lease) => {
                Call::write(Verb::Create, "leases", &collection(namespace), &lease)
            }
            LeaseRequest::Update(lease) => Call::write(Verb::Update, "leases", &path, &lease),
        };
        self.fetch(&call.within(DEADLINE)).await
    }
}
