//! Leader election on a Lease. Every write is a compare-and-swap, and no clocks are compared:
//! each replica times what it has itself seen, on its own monotonic clock.

use std::time::Duration;

use k8s_openapi::{
    api::coordination::v1::Lease,
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use tokio::time::Instant;

use super::{ApiError, Call, Cluster, Verb, pods::optional};

const LEASE_SECONDS: i32 = 15;
/// How long a renewal lets the leader write. The rest of the lease is the margin for a successor.
const TERM: Duration = Duration::from_secs(10);
const RENEW_EVERY: Duration = Duration::from_secs(2);
const STANDBY_POLL: Duration = Duration::from_millis(500);
const REQUEST_DEADLINE: Duration = Duration::from_secs(4);

pub fn collection(namespace: &str) -> String {
    format!("/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases")
}

pub struct Elector<'a> {
    cluster: &'a Cluster,
    namespace: String,
    name: String,
    pub identity: String,
    /// The Lease as we last wrote it, which saves reading it before each renewal.
    held: Option<Lease>,
    /// The last version that another replica held, and when it runs out.
    rival: Option<(Option<String>, Instant)>,
}

fn holder(lease: &Lease) -> &str {
    lease.spec.as_ref().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
}

impl<'a> Elector<'a> {
    pub fn new(cluster: &'a Cluster, namespace: String, name: String) -> Self {
        let host = std::env::var("HOSTNAME").unwrap_or_else(|_| "pod-status-syncer".to_owned());
        // The suffix keeps a restarted container from taking its former self's term for its own.
        let identity = format!("{host}_{:016x}", fastrand::u64(..));
        Self { cluster, namespace, name, identity, held: None, rival: None }
    }

    /// How long to wait before the next [`Self::campaign`].
    pub fn pause(&self) -> Duration {
        if self.held.is_some() { RENEW_EVERY } else { STANDBY_POLL }
    }

    /// Takes or renews the Lease. Returns the end of our term, or `None` if another replica leads.
    pub async fn campaign(&mut self) -> Result<Option<Instant>, ApiError> {
        let current = match self.held.take() {
            Some(lease) => Some(lease),
            None => self.read().await?,
        };
        if !self.may_take(current.as_ref()) {
            return Ok(None);
        }

        let verb = if current.is_some() { Verb::Update } else { Verb::Create };
        let metadata = ObjectMeta { name: Some(self.name.clone()), ..ObjectMeta::default() };
        let mut lease = current.unwrap_or(Lease { metadata, spec: None });
        let renewing = holder(&lease) == self.identity;
        let now = Some(MicroTime(Timestamp::now()));
        let spec = lease.spec.get_or_insert_default();
        if !renewing {
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(LEASE_SECONDS);

        // The term counts from before the request: others may see the Lease from that moment on.
        let sent = Instant::now();
        match self.write(verb, &lease).await {
            Ok(stored) => self.held = Some(stored),
            Err(error) if error.code() == Some(409) => return Ok(None),
            Err(error) => return Err(error),
        }
        Ok(Some(sent + TERM))
    }

    fn may_take(&mut self, lease: Option<&Lease>) -> bool {
        let now = Instant::now();
        match lease {
            Some(lease) if holder(lease).is_empty() || holder(lease) == self.identity => self.rival = None,
            Some(lease)
                if self.rival.as_ref().is_none_or(|(seen, _)| *seen != lease.metadata.resource_version) =>
            {
                let seconds = lease.spec.as_ref().and_then(|spec| spec.lease_duration_seconds);
                let lasts = Duration::from_secs(seconds.unwrap_or(LEASE_SECONDS).unsigned_abs().into());
                self.rival = Some((lease.metadata.resource_version.clone(), now + lasts));
            }
            // Also where the Lease was deleted: its holder does not know that yet.
            _ => {}
        }
        self.rival.as_ref().is_none_or(|(_, runs_out)| now >= *runs_out)
    }

    /// Lets a standby take over at once. Call it only once no write can start.
    pub async fn release(&mut self) -> Result<(), ApiError> {
        self.held = None;
        if let Some(mut lease) = self.read().await?.filter(|lease| holder(lease) == self.identity) {
            lease.spec.get_or_insert_default().holder_identity = None;
            self.write(Verb::Update, &lease).await?;
        }
        Ok(())
    }

    fn path(&self) -> String {
        format!("{}/{}", collection(&self.namespace), self.name)
    }

    async fn read(&self) -> Result<Option<Lease>, ApiError> {
        optional(self.cluster.fetch(&Call::get("leases", self.path()).within(REQUEST_DEADLINE)).await)
    }

    async fn write(&self, verb: Verb, lease: &Lease) -> Result<Lease, ApiError> {
        let path = if verb == Verb::Create { collection(&self.namespace) } else { self.path() };
        self.cluster.fetch(&Call::write(verb, "leases", &path, lease).within(REQUEST_DEADLINE)).await
    }
}
