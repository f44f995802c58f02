//! The requests and limits of a pod's containers. No I/O.
//!
//! On a host of 1.35 or later, vcluster resizes a host pod at every reconcile in which a container's resources differ
//! from the virtual pod's. No hook sees the server's reply, so vcluster gets the true status and tries to copy it. A
//! LimitRange's defaults make the resources differ for good, though the resize changes nothing.

use serde::Deserialize;
use serde_json::Value;

/// A container as far as a resize concerns it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Container {
    pub name: String,
    pub resources: Value,
}

/// A host pod's containers as vcluster is to see them. Each shows the virtual pod's resources if a resize to those would
/// change nothing.
pub fn shown_beside(on_host: &[Container], in_virtual_pod: &[Container]) -> Vec<Container> {
    let mut shown = Vec::new();
    for container in on_host {
        let asked = in_virtual_pod.iter().find(|asked| asked.name == container.name);
        let granted = asked.filter(|asked| is_part_of(&asked.resources, &container.resources));
        shown.push(granted.unwrap_or(container).clone());
    }
    shown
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
            Vec::<Container>::deserialize(json!([{"name": "app", "resources": resources}, more])).unwrap()
        };
        let on_host = json!({"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "1"}});
        for (asked, is_shown) in [
            (json!({}), true),
            (json!({"requests": {"cpu": "1"}}), true),
            (json!({"requests": {"cpu": "2"}}), false),
            (json!({"limits": {"memory": "1Gi"}}), false),
            (json!({"claims": [{"name": "gpu"}]}), false),
        ] {
            let shown = shown_beside(&of(&on_host, &injected), &of(&asked, &json!({"name": "absent"})));
            assert_eq!(shown, of(if is_shown { &asked } else { &on_host }, &injected), "{asked}");
        }
    }
}
