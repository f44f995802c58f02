//! Which status fields a server can store. Older servers drop newer fields and still answer 200.

use std::collections::BTreeMap;

/// Stored by every supported server. If one of these fields goes missing on one pod, admission control removed it,
/// which says nothing about other pods.
const POD_FIELDS: [&str; 11] = [
    "phase",
    "reason",
    "message",
    "nominatedNodeName",
    "hostIP",
    "podIP",
    "podIPs",
    "startTime",
    "initContainerStatuses",
    "containerStatuses",
    "ephemeralContainerStatuses",
];
const CONDITION_FIELDS: [&str; 5] = ["status", "reason", "message", "lastProbeTime", "lastTransitionTime"];
const CONTAINER_FIELDS: [&str; 8] =
    ["state", "lastState", "ready", "restartCount", "image", "imageID", "containerID", "started"];

/// Whether one server stores a field, by path such as `containerStatuses[].user`.
#[derive(Clone, Debug, Default)]
pub struct Storable(BTreeMap<String, bool>);

impl Storable {
    /// `None` until a write or a pod has shown whether the server stores `path`.
    pub fn stores(&self, path: &str) -> Option<bool> {
        let everywhere = match path.split_once("[].") {
            None => POD_FIELDS.contains(&path),
            Some(("conditions", field)) => CONDITION_FIELDS.contains(&field),
            Some((list, field)) => {
                POD_FIELDS.contains(&list)
                    && CONTAINER_FIELDS.contains(&field.split('.').next().unwrap_or(field))
            }
        };
        if everywhere { Some(true) } else { self.0.get(path).copied() }
    }

    pub fn record(&mut self, path: &str, stored: bool) {
        self.0.insert(path.to_owned(), stored);
    }
}
