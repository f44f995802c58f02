//! The requests and limits of a pod's containers. No I/O.
//!
//! On a host of 1.35 or later, vcluster resizes a host pod at every reconcile in which a container's resources differ
//! from the virtual pod's. No hook sees the server's reply, so vcluster gets the true status and tries to copy it. A
//! LimitRange's defaults make the resources differ for good, though the resize changes nothing.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

/// By container.
#[derive(Clone, Debug, PartialEq)]
pub struct Resources(pub BTreeMap<String, Value>);

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    resources: Value,
}

impl Resources {
    pub fn of(spec: &str) -> Self {
        let Spec { containers } = serde_json::from_str(spec).unwrap_or_default();
        Self(containers.into_iter().map(|container| (container.name, container.resources)).collect())
    }

    /// A host pod's resources as vcluster is to see them. Each container shows the virtual pod's resources if a resize
    /// to those would change nothing.
    pub fn shown_beside(&self, virtual_pod: &Self) -> Self {
        let mut shown = self.clone();
        for (name, asked) in &virtual_pod.0 {
            if let Some(on_host) = shown.0.get_mut(name).filter(|on_host| is_part_of(asked, on_host)) {
                on_host.clone_from(asked);
            }
        }
        shown
    }
}

fn is_part_of(part: &Value, whole: &Value) -> bool {
    match part {
        Value::Null => true,
        Value::Object(members) => members.iter().all(|(name, member)| is_part_of(member, &whole[name])),
        _ => part == whole,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_what_the_host_added_is_hidden() {
        let injected = json!({"name": "mesh", "resources": {"limits": {"cpu": "2"}}});
        let of = |resources: &Value, more: &Value| {
            Resources::of(&json!({"containers": [{"name": "app", "resources": resources}, more]}).to_string())
        };
        let on_host = json!({"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "1"}});
        for (asked, is_shown) in [
            (json!({}), true),
            (json!({"requests": {"cpu": "1"}}), true),
            (json!({"requests": {"cpu": "2"}}), false),
            (json!({"limits": {"memory": "1Gi"}}), false),
            (json!({"claims": [{"name": "gpu"}]}), false),
        ] {
            let shown = of(&on_host, &injected).shown_beside(&of(&asked, &json!({"name": "absent"})));
            assert_eq!(shown, of(if is_shown { &asked } else { &on_host }, &injected), "{asked}");
        }
    }
}
