//! Whether sync is healthy, and if not, why.

use std::time::Duration;

use strum::{IntoStaticStr, VariantArray};

use crate::sync::{ApiError, Failure, Side};

/// Shown as the message that is logged when the mode begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray, derive_more::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    #[display("listing pods")]
    Starting,
    #[display("syncing pod status")]
    Writing,
    #[display("writes wait until the watches are up and the hand-over is confirmed")]
    Paused,
    /// Something else may be writing pod status.
    #[display("observing only: no pod is written")]
    Observing,
    #[display("standing by with warm caches")]
    Standby,
    #[display("dry run: writes are only logged")]
    DryRun,
}

/// Whether the vcluster's pod status flows, as far as one replica can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray, serde::Serialize)]
#[strum(serialize_all = "kebab-case")]
#[serde(rename_all = "kebab-case")]
pub enum State {
    /// This daemon writes.
    Syncing,
    /// No daemon writes, so the plugin does.
    Fallback,
    /// Another replica leads, and it is that one's to tell.
    Standby,
    /// vcluster syncs status itself.
    NotAdopted,
    /// vcluster once had the plugin, and syncs status itself again.
    Lost,
    /// vcluster has replicas with the plugin and without.
    RollingOut,
    ScaledToZero,
    Frozen,
}

/// Whether a replica writes, and whether pod status flows.
#[derive(Clone, Copy, PartialEq)]
pub struct Standing {
    pub mode: Mode,
    pub state: State,
    pub misses_namespaces: bool,
}

impl Standing {
    pub const AT_START: Self = Self { mode: Mode::Starting, state: State::Frozen, misses_namespaces: false };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
pub enum Reason {
    InSync,
    Starting,
    HostUnreachable,
    VirtualUnreachable,
    AccessDenied,
    HandoverMissing,
    PluginDead,
    RulesUnknown,
    NamespacesMissing,
    WritesRefused,
    WritesFailing,
    WritesSlow,
    LastingDrift,
    PodsSkipped,
    InvalidSpec,
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn cannot_read(error: &ApiError) -> Self {
        if error.is_denied() {
            return Self::AccessDenied;
        }
        match error.side {
            Side::Host => Self::HostUnreachable,
            Side::Virtual => Self::VirtualUnreachable,
        }
    }

    /// Nothing will change until a person acts.
    pub fn is_stalled(self) -> bool {
        use Reason::*;
        matches!(
            self,
            AccessDenied | HandoverMissing | PluginDead | NamespacesMissing | WritesRefused | InvalidSpec
        )
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub reason: Reason,
    pub message: String,
}

impl Verdict {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into() }
    }

    pub fn is_ready(&self) -> bool {
        self.reason == Reason::InSync
    }

    pub fn cannot_write(error: &ApiError) -> Self {
        let reason = match error.code() {
            Some(_) if error.is_write() && error.is_refusal() => Reason::WritesRefused,
            Some(_) if error.is_write() => Reason::WritesFailing,
            None if error.is_write() && error.failure == Failure::TimedOut => Reason::WritesSlow,
            _ => Reason::cannot_read(error),
        };
        Self::new(reason, error.to_string())
    }

    pub fn slow_writes(side: Side, limit: Duration) -> Self {
        let message = format!(
            "writes to the {side} cluster are slow: they take over {}s; check its admission webhooks on pods/status, and its load",
            limit.as_secs()
        );
        Self::new(Reason::WritesSlow, message)
    }
}
