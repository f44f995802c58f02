//! What `status`, `check` and `list` find out. All of it only reads.
//!
//! ```text
//! host ─▶ Installation ─▶ reach ─▶ snapshot ─▶ Summary, conditions ─┐
//!              └─▶ setup, rights, quota, network ───────────────────┴─▶ Findings
//! ```

mod advice;
pub mod conditions;
mod installation;
pub mod memory;
pub mod network;
pub mod overview;
pub mod quota;
mod reach;
pub mod rights;
pub mod setup;
pub mod snapshot;

use serde::Serialize;
use strum::IntoStaticStr;

pub use installation::{DaemonFlags, Installation};
pub use reach::reach;

use crate::{
    client::{
        control_plane::{LookupError, Renewals},
        writer::WriterCheck,
    },
    controller::task::Clusters,
};

/// Longer than the time between two renewals of the Lease.
const SECOND_LOOK: std::time::Duration = std::time::Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, IntoStaticStr)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Outcome {
    Ok,
    Attention,
    Unchecked,
}

/// Its JSON is a public interface.
#[derive(Debug, Serialize)]
pub struct Finding {
    pub result: Outcome,
    pub message: String,
    pub cure: Option<String>,
    /// The virtual pods that it is about, where those matter.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pods: Vec<String>,
}

impl Finding {
    pub fn ok(message: impl Into<String>) -> Self {
        Self { result: Outcome::Ok, message: message.into(), cure: None, pods: Vec::new() }
    }

    pub fn attention(message: impl Into<String>, cure: impl Into<String>) -> Self {
        Self {
            result: Outcome::Attention,
            message: message.into(),
            cure: Some(cure.into()),
            pods: Vec::new(),
        }
    }

    pub fn unchecked(cause: impl ToString) -> Self {
        let cure = "check this by hand, or run check again as a user who can read that".to_owned();
        Self { result: Outcome::Unchecked, message: cause.to_string(), cure: Some(cure), pods: Vec::new() }
    }
}

/// What a check found, or why it could not look.
pub type Checked = Result<Vec<Finding>, String>;

/// Who writes pod status, or why nothing does.
pub async fn writer(clusters: &Clusters) -> Result<String, LookupError> {
    let Clusters { api, vcluster, namespace, host_scopes, .. } = clusters;
    let mut check = WriterCheck { api, vcluster, namespace, host_scopes, renewals: Renewals::default() };
    match check.run().await {
        // This machine's clock may be off, and then only a renewal shows that the Lease is alive.
        Err(LookupError::Retryable(_)) => tokio::time::sleep(SECOND_LOOK).await,
        result => return result,
    }
    check.run().await
}
