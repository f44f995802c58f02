//! Whether sync is healthy, and if not, why.

use strum::{IntoStaticStr, VariantArray};

use crate::{cluster::ApiError, pod::Side};

#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// The caches are not whole yet.
    Starting,
    Writing,
    /// A watch broke, and the hand-over is not confirmed again yet.
    Paused,
    /// Something else may be writing pod status.
    Observing,
    Standby,
    DryRun,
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
    WritesRefused,
    WritesFailing,
    LastingDrift,
    InvalidSpec,
}

impl Reason {
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Nothing will change until a person acts.
    pub fn is_stalled(self) -> bool {
        use Reason::*;
        matches!(self, AccessDenied | HandoverMissing | PluginDead | WritesRefused | InvalidSpec)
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

    pub fn cannot_read(error: &ApiError) -> Self {
        let reason = match error.side {
            _ if error.is_denied() => Reason::AccessDenied,
            Side::Host => Reason::HostUnreachable,
            Side::Virtual => Reason::VirtualUnreachable,
        };
        Self::new(reason, error.to_string())
    }

    pub fn cannot_write(error: &ApiError) -> Self {
        match error.code() {
            Some(_) if error.is_refusal() => Self::new(Reason::WritesRefused, error.to_string()),
            Some(_) => Self::new(Reason::WritesFailing, error.to_string()),
            None => Self::cannot_read(error),
        }
    }
}
