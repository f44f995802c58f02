//! Tells whether the virtual control plane is active.

use k8s_openapi::{
    api::coordination::v1::Lease,
    jiff::{SignedDuration, Timestamp},
};
use serde::Deserialize;

use super::{ApiError, Call, Cluster, ConfigError, Scope, lease, pods::optional};
use crate::sync::{pod::MANAGED_BY, watch::Event};

const FRESH: SignedDuration = SignedDuration::from_secs(4);

#[derive(Clone, Debug)]
pub struct Workload {
    /// The resources to look in, in order.
    pub kinds: &'static [&'static str],
    pub name: String,
}

impl Workload {
    pub const ANY_KIND: &[&str] = &["statefulsets", "deployments"];

    pub fn any(name: &str) -> Self {
        Self { kinds: Self::ANY_KIND, name: name.to_owned() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Namespaced {
    pub namespace: String,
    pub name: String,
}

pub enum LookupError {
    /// Worth asking again.
    Retryable(String),
    /// Waiting cannot help.
    Fatal(String),
}

impl From<ApiError> for LookupError {
    fn from(error: ApiError) -> Self {
        if error.is_denied() || error.code() == Some(400) {
            Self::Fatal(error.to_string())
        } else {
            Self::Retryable(error.to_string())
        }
    }
}

impl From<ConfigError> for LookupError {
    fn from(error: ConfigError) -> Self {
        Self::Fatal(error.0)
    }
}

/// Tells a Lease that is being renewed, with or without a clock that agrees with its holder's.
#[derive(Default)]
pub struct Renewals(Option<Timestamp>);

impl Renewals {
    pub fn are_going_on(&mut self, renewed: Timestamp) -> bool {
        let advanced = self.0.replace(renewed).is_some_and(|before| renewed > before);
        advanced || Timestamp::now().duration_since(renewed).abs() <= FRESH
    }
}

pub struct ControlPlane {
    pub namespace: String,
    pub workload: Workload,
    pub selector: String,
    pub lease: Option<Namespaced>,
    pub renewals: Renewals,
}

#[derive(Deserialize)]
struct Scaled {
    spec: Scale,
}

#[derive(Deserialize)]
struct Scale {
    replicas: Option<usize>,
}

impl Cluster {
    /// How many the workload is to have. `None` if there is no such workload.
    pub async fn replicas(&self, namespace: &str, workload: &Workload) -> Result<Option<usize>, ApiError> {
        for kind in workload.kinds {
            let call =
                Call::get(kind, format!("/apis/apps/v1/namespaces/{namespace}/{kind}/{}", workload.name));
            if let Some(Scaled { spec }) = optional(self.fetch(&call).await)? {
                return Ok(Some(spec.replicas.unwrap_or(1)));
            }
        }
        Ok(None)
    }
}

/// `custom` replaces the labels that vcluster's chart gives its pods.
pub fn selector(vcluster: &str, custom: Option<&str>) -> String {
    let labels = custom.map_or_else(|| format!("app=vcluster,release={vcluster}"), str::to_owned);
    // Tenant pods keep their labels, and must not pass for the control plane.
    format!("{labels},{MANAGED_BY}!={vcluster}")
}

impl ControlPlane {
    pub async fn check(&mut self, host: &Cluster, virtual_cluster: &Cluster) -> Result<(), LookupError> {
        let wanted = self.wanted_replicas(host).await?;
        self.check_pods(host, wanted).await?;
        self.check_lease(virtual_cluster).await
    }

    async fn wanted_replicas(&self, host: &Cluster) -> Result<usize, LookupError> {
        let Self { namespace, workload: Workload { kinds, name }, .. } = self;
        if let Some(replicas) = host.replicas(namespace, &self.workload).await? {
            return Ok(replicas);
        }
        Err(LookupError::Fatal(format!(
            "the host has no {namespace}/{name} among its {}; check --vcluster-name, \
             --control-plane-namespace and --control-plane-workload",
            kinds.join(" or ")
        )))
    }

    async fn check_pods(&self, host: &Cluster, wanted: usize) -> Result<(), LookupError> {
        let mut pods = Vec::new();
        let collection = Scope::Namespace(self.namespace.clone()).pods(Some(self.selector.clone()));
        let collect = |event: &Event| match event {
            Event::ListStarted => pods.clear(),
            Event::Listed(object) => pods.extend(object.to_pod()),
            _ => {}
        };
        host.list(&collection, collect).await?;
        // An evicted pod of a Deployment stays until someone deletes it, and is no replica.
        pods.retain(|pod| pod.is_terminating() || !pod.status.is_finished());
        Err(LookupError::Retryable(match pods.iter().find(|pod| pod.is_terminating()) {
            _ if wanted == 0 => format!("{} is scaled to 0 replicas", self.workload.name),
            Some(pod) => format!("control-plane pod {} is terminating", pod.id),
            None if pods.len() != wanted => {
                format!("{} control-plane pods exist, {wanted} wanted", pods.len())
            }
            None => return Ok(()),
        }))
    }

    async fn check_lease(&mut self, virtual_cluster: &Cluster) -> Result<(), LookupError> {
        let Some(Namespaced { namespace, name }) = &self.lease else { return Ok(()) };
        let call = Call::get("leases", format!("{}/{name}", lease::collection(namespace)));
        let lease: Option<Lease> = optional(virtual_cluster.fetch(&call).await)?;
        let Some(renewed) = lease.and_then(|lease| lease.spec?.renew_time).map(|time| time.0) else {
            return Err(LookupError::Retryable(format!(
                "Lease {namespace}/{name} does not exist or was never renewed \
                 (--skip-control-plane-lease if this vcluster keeps none)"
            )));
        };
        if self.renewals.are_going_on(renewed) {
            return Ok(());
        }
        Err(LookupError::Retryable(format!(
            "Lease {namespace}/{name} has not been renewed since {renewed:.0}"
        )))
    }
}
