//! What the engine reads but does not own.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::sync::{Now, Rules, plan::USUAL_COPY, watch::PodWatchers};

/// Whether pods may be written now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Permit {
    Denied,
    LogOnly,
    Granted {
        /// When this replica took over. The previous leader may have written until then.
        leading_since: Option<Instant>,
        /// Some host namespaces are not watched, so a host pod that is not seen may well exist.
        misses_namespaces: bool,
    },
}

/// What the plugin says of itself. Anyone who can reach vcluster can ask, so this says nothing of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PluginInfo {
    /// The plugin writes each pod's first and final status. If not, the daemon does.
    pub writes_in_step: bool,
    pub fallback: bool,
    /// With a virtual scheduler, vcluster creates a host pod only for a virtual pod that has a node.
    pub virtual_scheduler: bool,
    /// Of the rules in the plugin's `config`. A daemon writes only once it has read those from the Lease.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules_checksum: Option<u16>,
}

pub struct Context<'a> {
    pub rules: &'a Rules,
    pub watchers: &'a PodWatchers,
    /// Whether vcluster syncs the same pods. False for a sole writer.
    pub beside_vcluster: bool,
    pub plugin: PluginInfo,
    /// A standby sees the same pods, and each line of a pod's story is to stand once.
    pub leads: bool,
    pub permit: Permit,
    pub now: Now,
}

impl Context<'_> {
    /// How long a status waits for vcluster to copy metadata. The fallback times that from vcluster's own reconcile, so
    /// beside one the daemon can wait for as long as vcluster is busy. A daemon that may not write yet may not know
    /// of the fallback either, and must not give up for that.
    pub(super) fn patience_for_metadata(&self) -> Duration {
        let has_fallback = self.plugin.writes_in_step && self.plugin.fallback;
        if has_fallback || self.permit == Permit::Denied { Duration::from_secs(30) } else { USUAL_COPY }
    }
}
