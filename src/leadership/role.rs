//! The two kinds of replica, and how a replica names itself on the Lease.

use std::{fmt, time::Duration};

/// Both roles run the same controller.
#[derive(Clone, Copy, Debug, Default, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    /// Runs in a pod of its own, and leads whenever it can.
    #[default]
    Daemon,
    /// Runs in vcluster's pod, and leads only while no daemon does.
    Fallback,
}

impl Role {
    /// The container that this role runs in, as our chart and vcluster's name it.
    pub fn container(self) -> &'static str {
        match self {
            Self::Daemon => "daemon",
            Self::Fallback => "syncer",
        }
    }

    /// How long this role leaves a vacant Lease to others, so that a standby daemon gets the Lease first.
    pub fn takeover_delay(self) -> Duration {
        match self {
            Self::Daemon => Duration::ZERO,
            Self::Fallback => Duration::from_secs(1),
        }
    }

    /// How long the Lease's holder goes on writing after it was told to stop.
    pub fn drain(self) -> Duration {
        match self {
            // A standby has the same work queued, and is waiting to do it.
            Self::Daemon => Duration::from_millis(300),
            // The fallback may hold final statuses that a daemon which has just started never saw.
            Self::Fallback => Duration::from_secs(4),
        }
    }
}

/// A Lease's `holderIdentity`, which is a stored format: `POD_RANDOM`, or `POD_fallback_RANDOM`.
/// The random part keeps a restarted container from taking its predecessor's term for its own.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Identity {
    pub role: Role,
    pub text: String,
}

impl Identity {
    pub fn new(role: Role, pod: &str, random: u64) -> Self {
        let text = match role {
            Role::Daemon => format!("{pod}_{random:016x}"),
            Role::Fallback => format!("{pod}_fallback_{random:016x}"),
        };
        Self { role, text }
    }

    /// No pod's name has an underscore, so no daemon can pass for a fallback.
    pub fn parse(text: String) -> Self {
        Self { role: if text.contains("_fallback_") { Role::Fallback } else { Role::Daemon }, text }
    }

    pub fn pod(&self) -> &str {
        self.text.split('_').next().unwrap_or_default()
    }
}

/// For people: `daemon/POD` or `fallback/POD`.
impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", <&str>::from(self.role), crate::sync::text::printable(self.pod()))
    }
}
